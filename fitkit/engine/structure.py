"""Canonicalisation of a request, so that models that differ only in names and numbers share one program."""

import functools
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from fitkit.engine.constant_hoisting import find_hoistable_terms
from fitkit.engine.program import Program, ProgramKey, get_program
from fitkit.graph.caching import weak_cache
from fitkit.graph.expression import (
    ARRAY_OPERATIONS,
    REDUCTIONS,
    Expression,
    create_constant,
    sort_nodes_topologically,
)
from fitkit.graph.rewriting import can_be_infinite
from fitkit.graph.tables import AdaptiveAxis, Axis, Column, reduce_max_all_axes
lazy from fitkit.engine.arrays.program import get_array_program

#: Constants that simplify derivatives. All others are inputs, so a new value needs no recompilation.
_STRUCTURAL_CONSTANTS = frozenset(map(create_constant, [0, 1, -1, 2, 0.5, -0.5]))


class Request(NamedTuple):
    """The outputs, then the derivatives by `by` of each of the first `differentiated_count` outputs."""

    outputs: tuple[Expression, ...]
    by: tuple[Expression, ...]
    order: int
    differentiated_count: int
    #: The axes whose columns the caller binds. Adaptive ones among them are neither checked nor refined.
    bound_axes: frozenset[Axis]
    hoists_constants: bool


class Structure(NamedTuple):
    """The program of a request, and the request's nodes and axes in the order of the program's signature."""

    #: For a graph with array nodes, an `ArrayProgram`, which has the members that interpretation needs.
    program: Program
    #: Parameters, slots, constants and hoisted scalars.
    inputs: list[Expression]
    #: Columns, and hoisted terms with one axis.
    columns: list[Expression]
    axes: list[Axis]
    #: The adaptive axes, whose checks are the last scalar outputs.
    grids: list[AdaptiveAxis]
    hoisted_terms: list[Expression]
    #: The columns on which the hoisted terms depend.
    hoisted_sources: list[Any]
    #: Whether a hoisted term calls a Python function, whose result may change between fits.
    has_hoisted_calls: bool
    #: Whether there are grids and a Python function, to whose results they may have been adapted.
    has_grids_and_calls: bool


@functools.lru_cache(maxsize=256)
def get_structure(request: Request) -> Structure:
    """Return a cached structure. Beyond the LRU cache, it lives as long as the first output does."""
    if not (request.outputs and request.outputs[0].args):  # The structure would keep a leaf output alive.
        return _build_structure(request)
    return _get_structure_by_output(request.outputs[0], request.outputs[1:], *request[1:])


@weak_cache
def _get_structure_by_output(first: Expression, others: tuple[Expression, ...], *options: Any) -> Structure:
    return _build_structure(Request((first, *others), *options))


def _build_structure(request: Request) -> Structure:
    checks, nodes = _collect_grid_checks(request)
    has_grids_and_calls = bool(checks) and any(node.op == "call" for node in nodes)
    root_groups = request.outputs, request.by, tuple(checks.values())
    hoistable: set[Expression] = set()
    has_array_nodes = any(node.op in ARRAY_OPERATIONS for node in nodes)
    if request.hoists_constants and not has_array_nodes:  # An array program hoists by itself.
        hoistable = find_hoistable_terms(nodes, set(request.by), request.bound_axes)
    if hoistable:
        nodes = sort_nodes_topologically(
            sum(root_groups, ()), operands=lambda n: () if n in hoistable else n.args
        )
    indices, axes = {node: index for index, node in enumerate(nodes)}, _index_axes(nodes, hoistable)
    inputs: list[Expression] = []
    columns: list[Expression] = []
    records: list[tuple[Any, ...]] = []
    for node in nodes:
        if node in _STRUCTURAL_CONSTANTS:
            records.append(("constant", node.payload))
        elif node.args and node not in hoistable:
            payload: Any = axes[node.payload] if isinstance(node.payload, Axis) else node.payload
            if node.op == "call":
                payload = payload[0].get_canonical_instance(), payload[1]
            records.append((node.op, payload, *[indices[arg] for arg in node.args]))
        elif node.axes:
            columns.append(node)
            (axis,), may_be_zero = node.axes, not isinstance(node, Column) or node.may_be_zero
            is_unbounded = node.may_be_infinite if isinstance(node, Column) else can_be_infinite(node)
            records.append(("column", (axes[axis], may_be_zero, is_unbounded)))
        else:
            inputs.append(node)
            records.append(("slot", None))
    outputs, by, grid_checks = (tuple(indices[node] for node in group) for group in root_groups)
    key = ProgramKey(tuple(records), len(axes), outputs, by, grid_checks, *request[2:4])
    terms = [node for node in columns + inputs if node.args]
    hoisted_nodes = sort_nodes_topologically(terms)
    sources = [node for node in hoisted_nodes if isinstance(node, Column)]
    flags = any(node.op == "call" for node in hoisted_nodes), has_grids_and_calls
    program: Any = (get_array_program if has_array_nodes else get_program)(key)
    return Structure(program, inputs, columns, list(axes), list(checks), terms, sources, *flags)


def _collect_grid_checks(request: Request) -> tuple[dict[AdaptiveAxis, Expression], list[Expression]]:
    """Return the refinement check of each unbound adaptive axis, and all nodes in topological order."""
    checks: dict[AdaptiveAxis, Expression] = {}
    while True:  # A grid check can depend on additional adaptive axes.
        nodes = sort_nodes_topologically([*request.outputs, *request.by, *checks.values()])
        axes = [axis for axis in _index_axes(nodes) if axis not in request.bound_axes]
        grids = [axis for axis in axes if isinstance(axis, AdaptiveAxis)]
        if len(grids) == len(checks):
            return checks, nodes
        checks = {grid: reduce_max_all_axes(grid.refinement_increment) for grid in grids}


def _index_axes(nodes: Iterable[Expression], hoisted: Container[Expression] = ()) -> dict[Axis, int]:
    axes: dict[Axis, None] = {}
    for node in nodes:
        if node in hoisted or isinstance(node, Column):
            axes |= dict.fromkeys(node.axes)
        elif node.op in REDUCTIONS:
            axes[node.payload] = None
    return {axis: index for index, axis in enumerate(axes)}
