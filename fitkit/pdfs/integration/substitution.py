"""Substitution into formulae that contain numerical integrals."""

import copy
from collections.abc import Mapping
from typing import Any

from fitkit.graph import Argument, Expression, convert_to_expression
from fitkit.graph.expression import create_node, sort_nodes_topologically
from fitkit.graph.substitution import substitute_nodes
from fitkit.graph.tables import AdaptiveAxis, Axis, Column


def substitute_expression(root: Expression, replacements: Mapping[Any, Argument]) -> Expression:
    """Return `root` with each key of `replacements` replaced by its value.

    An adaptive grid estimates the error of its own integrand, so an integral that changes gets a new grid.
    """
    axes = dict.fromkeys(n.axis for n in sort_nodes_topologically([root]) if isinstance(n, Column))
    inner_grids = (axis for axis in axes if isinstance(axis, AdaptiveAxis) and axis not in root.axes)
    grids = [
        grid
        for grid in inner_grids
        if any(n in replacements for n in sort_nodes_topologically([grid.refinement_increment]))
    ]
    if not grids:
        return substitute_nodes(root, replacements)
    grid_axes = [*grids, *(direction.axis for grid in grids for direction in getattr(grid, "directions", ()))]
    clones: dict[Axis, Axis] = {axis: copy.copy(axis) for axis in grid_axes}
    cache = {old: convert_to_expression(value) for old, value in replacements.items()}
    for grid in grids:
        vars(clones[grid]).update(
            {k: _rewrite_value(value, cache, clones) for k, value in vars(grid).items()}
        )
    result: Expression = _rewrite_value(root, cache, clones)
    return result


def _rewrite_value(value: Any, cache: dict[Any, Expression], clones: dict[Axis, Axis]) -> Any:
    """Rewrite an expression, an axis or a sequence of them. `cache` holds the nodes rewritten so far."""
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))([_rewrite_value(v, cache, clones) for v in value])
    if not isinstance(value, Expression):
        return clones.get(value, value) if isinstance(value, Axis) else value
    for old in sort_nodes_topologically([value], skip=cache):
        if isinstance(old, Column) and old.axis in clones:
            cache[old] = type(old)(old.name, clones[old.axis], old.values)
        elif old.args:
            payload = clones.get(old.payload, old.payload) if isinstance(old.payload, Axis) else old.payload
            cache[old] = create_node(old.op, tuple(cache[arg] for arg in old.args), payload)
        else:
            cache[old] = old
    return cache[value]
