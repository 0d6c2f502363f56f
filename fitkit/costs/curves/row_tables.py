"""Evaluation of the Python functions of a curve on all rows of the data, in their original order.

A function such as an ODE solver or a cumulative sum depends on all rows. So each call becomes a table on the
axis `ALL_ROWS`, and a fitted point looks up its row in it.
"""

import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fitkit.engine.row_independence import collect_row_calls
from fitkit.graph import Array, Expression, Observable
from fitkit.graph.caching import identity_cache
from fitkit.graph.expression import ZERO
from fitkit.graph.substitution import substitute_nodes
from fitkit.graph.tables import Axis, Column, take

ALL_ROWS, _ROW_INDEX = Axis("all points"), Column("row index")
#: The slope of a function with coupled rows is that of the polynomial through this many adjacent points.
_NEIGHBOUR_COUNT = 5
_NEIGHBOUR_INDICES = tuple(Column(f"index of neighbour {k}") for k in range(_NEIGHBOUR_COUNT))
_NEIGHBOUR_WEIGHTS = tuple(Column(f"weight of neighbour {k}") for k in range(_NEIGHBOUR_COUNT))


@identity_cache
def _get_table_column(index: int) -> Column:
    return Column(f"all values of x {index}", ALL_ROWS)


def tabulate_calls(formula: Expression, observables: Sequence[Observable]) -> Expression:
    """Replace each Python call in `formula` by a lookup of the current row in its table."""
    replacements = _build_lookups(formula, observables, _ROW_INDEX)
    return substitute_nodes(formula, replacements) if replacements else formula


def build_neighbour_derivative(formula: Expression, x: Observable) -> Expression:
    """Build ∂formula/∂x from the values of `formula` in adjacent rows."""
    values = (
        substitute_nodes(
            formula, {x: take(_get_table_column(0), index), **_build_lookups(formula, [x], index)}
        )
        for index in _NEIGHBOUR_INDICES
    )
    return sum(map(operator.mul, _NEIGHBOUR_WEIGHTS, values, strict=True), ZERO)


def _build_lookups(
    formula: Expression, observables: Sequence[Observable], row_index: Column
) -> dict[Expression, Expression]:
    columns = {x: _get_table_column(k) for k, x in enumerate(observables)}
    return {call: take(substitute_nodes(call, columns), row_index) for call in collect_row_calls(formula)}


def bind_tables(all_xs: Sequence[Array], rows: NDArray[np.intp]) -> dict[Expression, Array]:
    """Bind the columns of `tabulate_calls`. `rows` holds the index in `all_xs` of each fitted point."""
    return {_ROW_INDEX: rows.astype(float), **{_get_table_column(k): x for k, x in enumerate(all_xs)}}


def bind_neighbours(all_x: Array, rows: NDArray[np.intp]) -> dict[Expression, Array]:
    """Bind the columns of `build_neighbour_derivative`, with the weights of barycentric differentiation."""
    nodes, node_rows, positions = np.unique(all_x, return_index=True, return_inverse=True)
    count = min(_NEIGHBOUR_COUNT, len(nodes))
    first = np.clip(positions[rows] - count // 2, 0, len(nodes) - count)
    neighbours = first[:, None] + np.arange(count)
    offsets = nodes[neighbours] - all_x[rows, None]
    is_centre, scaled = offsets == 0, offsets / np.ptp(offsets, axis=1, keepdims=True)
    products = np.prod(scaled[:, :, None] - scaled[:, None, :] + np.eye(count), axis=2)
    weights = -products[is_centre][:, None] / products / np.where(is_centre, np.inf, offsets)
    weights[is_centre] = -weights.sum(axis=1)
    padding = ((0, 0), (0, _NEIGHBOUR_COUNT - count))
    indices = np.pad(node_rows[neighbours].astype(float), padding, mode="edge")
    columns = np.vstack([indices.T, np.pad(weights, padding).T])
    return dict(zip(_NEIGHBOUR_INDICES + _NEIGHBOUR_WEIGHTS, columns, strict=True))
