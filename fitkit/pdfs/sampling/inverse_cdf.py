"""Inverse transform sampling of any shape in one observable."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from fitkit.errors import DomainError
from fitkit.graph import Array, Expression, Observable, Parameter
from fitkit.graph.logarithms import split_exponent
from fitkit.graph.tables import Bindings
from fitkit.pdfs.integration import ORDER, Evaluate, bind_parameter_values, get_gauss_rule
from fitkit.pdfs.integration.cubature import get_full_range_cubature
from fitkit.pdfs.integration.python_functions import cache_unless_python_call
from fitkit.pdfs.integration.tails import MAX_DISTANCE

_GUIDE_TABLE_SIZE = 16384
_EVENT_CHUNK_SIZE, _POINT_CHUNK_SIZE = 32768, 300_000  # limits on the size of intermediate arrays


class InverseCDF:
    """A quantile function over about a thousand cells, each with its exact probability and a linear density.

    The density in a cell is 1 + slope (2u - 1) for u in [0, 1]. A guide table holds the first cell of each
    equal interval of probability, which is much faster than a binary search.
    """

    def __init__(
        self, shape: Expression, x: Observable, parameters: Sequence[Parameter], values: Sequence[float]
    ) -> None:
        evaluate, cubature = bind_parameter_values(parameters, values), get_full_range_cubature(shape, x)
        (panels,) = cubature.adapt_layout(evaluate)
        panel_fractions = np.abs(cubature.compute_fractions(evaluate, (panels,), 0, panels)).sum(axis=1)
        cells = panels.split_panels(np.ceil(8 + 400 * np.sqrt(panel_fractions)).astype(np.int64))
        fractions = np.maximum(cubature.compute_fractions(evaluate, (panels,), 0, cells), 0.0)
        is_nonzero = fractions.any(axis=1)
        if not is_nonzero.any():
            raise DomainError(f"The shape is zero in all of {x!r}, so it cannot be sampled. Check the range.")
        cell_widths = cells.high - cells.low
        positions = (cells.build_rule()[0] - cells.low[:, None]) / cell_widths[:, None]
        self._probability = fractions.sum(axis=1)[is_nonzero]
        centroid = (fractions * positions).sum(axis=1)[is_nonzero] / self._probability
        self._slope, self._cumulative = np.clip(6 * centroid - 3, -1, 1), np.cumsum(self._probability)
        (direction,) = cubature.directions
        self._map_tail: Callable[[Array, Array], Array] | None = None
        if math.isfinite(x.high - x.low):
            bounds = evaluate([direction.start, direction.end], direction.bind_panels(cells))
            start, end = bounds.reshape(2, -1)[:, ::ORDER]
        else:  # the map is not linear, so positions are drawn in the segments and then mapped
            (_, point), (columns,) = cubature.event_formulae
            self._map_tail = lambda *arrays: evaluate([point], dict(zip(columns, arrays, strict=True)))[0]
            start, end = np.zeros(len(cells.low)), np.ones(len(cells.low))
        self._segment = cells.segment[is_nonzero].astype(float)
        self._low = (start + (end - start) * cells.low)[is_nonzero]
        self._width, self._range = ((end - start) * cell_widths)[is_nonzero], x.range
        levels = self._cumulative[-1] * np.arange(_GUIDE_TABLE_SIZE) / _GUIDE_TABLE_SIZE
        self._guide = np.searchsorted(self._cumulative, levels).astype(
            np.min_scalar_type(len(self._cumulative))
        )

    def __call__(self, quantiles: Array) -> Array:
        starts = range(0, len(quantiles), _EVENT_CHUNK_SIZE)
        chunks = [self._invert_chunk(quantiles[start : start + _EVENT_CHUNK_SIZE]) for start in starts]
        return np.concatenate([*chunks, np.zeros(0)])

    def _invert_chunk(self, quantiles: Array) -> Array:
        level = quantiles * self._cumulative[-1]
        cell = self._guide[(quantiles * _GUIDE_TABLE_SIZE).astype(np.intp)].astype(np.intp)
        unresolved = np.flatnonzero(self._cumulative[cell] < level)
        cell[unresolved] = np.searchsorted(self._cumulative, level[unresolved])
        fraction = np.clip(1 - (self._cumulative[cell] - level) / self._probability[cell], 1e-300, 1)
        slope = self._slope[cell]
        position = 2 * fraction / (1 - slope + np.sqrt((1 - slope) ** 2 + 4 * slope * fraction))
        points = self._low[cell] + self._width[cell] * position
        if self._map_tail is not None:
            points = self._map_tail(self._segment[cell], points)
        return np.asarray(np.clip(points, *self._range))


get_inverse_cdf = cache_unless_python_call(InverseCDF)  # pseudo-experiments reuse the arguments


def invert_cdf_per_row(
    cdf: Expression,
    density: Expression | None,
    x: Observable,
    evaluate: Evaluate,
    given: Bindings,
    quantiles: Array,
) -> Array:
    """Solve cdf(x) = quantile in each row of `given`, by Newton's method safeguarded with bisection.

    If `density` is None, `x` is discrete and the solution is found by bisection over the integers.
    """
    low, high = (np.full(len(quantiles), bound) for bound in np.clip(x.range, -MAX_DISTANCE, MAX_DISTANCE))
    is_open = density is not None and math.isinf(x.high - x.low)

    def bisect_interval(low: Array, high: Array) -> Array:
        return np.sinh((np.arcsinh(low) + np.arcsinh(high)) / 2) if is_open else (low + high) / 2

    if density is None:
        low, high = np.ceil(np.maximum(low, -(2.0**52))) - 1, np.floor(np.minimum(high, 2.0**52))
    position, rows = bisect_interval(low, high), np.arange(len(quantiles))
    solution, outputs = position.copy(), [cdf] if density is None else [cdf, density]
    for iteration in range(200):
        if not len(rows):
            break
        position = np.floor(position) if density is None else position
        columns = {column: array[rows] for column, array in given.items()} | {x: position}
        probability, *derivative = evaluate(outputs, columns)
        _validate_rows(~np.isnan(probability), columns)
        residual = probability - quantiles[rows]
        low, high = np.where(residual < 0, position, low), np.where(residual < 0, high, position)
        if derivative:
            solution[rows], is_active = position, np.abs(residual) > 1e-10
            with np.errstate(all="ignore"):
                newton = position - residual / derivative[0]
            is_newton = (newton > low) & (newton < high) & (iteration % 8 < 7)
            position = np.where(is_newton, newton, bisect_interval(low, high))
            is_active &= (position > low) & (position < high)
        else:
            solution[rows], is_active, position = high, high - low > 1, (low + high) / 2
        rows, low, high, position = (array[is_active] for array in (rows, low, high, position))
    return np.asarray(solution)


def invert_quadrature_per_row(
    shape: Expression, x: Observable, evaluate: Evaluate, given: Bindings, quantiles: Array
) -> Array:
    """Solve cdf(x) = quantile in each row where the cdf is numerical, at the cost of two integrals per row.

    The values of `shape` at the quadrature nodes select a panel, in which their interpolating polynomial is
    integrated and inverted.
    """
    grid = get_full_range_cubature(shape, x)
    (direction,), (integrand, point), ((segment, position),) = grid.directions, *grid.event_formulae
    columns = grid.refine_columns(evaluate, given)
    nodes, weights = (columns[c].reshape(-1, ORDER) for c in (direction.position, direction.weight))
    chunks, chunk_size = [np.zeros(0)], max(_POINT_CHUNK_SIZE // nodes.size, 1)
    for start in range(0, len(quantiles), chunk_size):
        rows = {column: array[start : start + chunk_size] for column, array in given.items()}
        level = quantiles[start : start + chunk_size]
        table = {column: np.repeat(array, nodes.size) for column, array in rows.items()}
        table[segment] = np.tile(columns[direction.segment], len(level))
        table[position] = np.tile(nodes.ravel(), len(level))
        factor, exponent = evaluate(split_exponent(integrand), table).reshape(2, len(level), *nodes.shape)
        max_exponent = np.max(exponent, axis=(1, 2), where=factor > 0, initial=-1e300, keepdims=True)
        terms = weights * np.maximum(factor, 0) * np.exp(np.fmin(exponent - max_exponent, 0))
        cumulative = np.cumsum(terms.sum(axis=2), axis=1)
        _validate_rows(cumulative[:, -1] > 0, rows)
        level, index = level * cumulative[:, -1], np.arange(len(level))
        panel = (cumulative[:, :-1] <= level[:, None]).sum(axis=1)
        panel_terms = terms[index, panel]
        level = level - cumulative[index, panel] + panel_terms.sum(axis=1)
        rows[segment] = columns[direction.segment][ORDER * panel]
        rows[position] = _invert_panel_integral(panel_terms, level, nodes[panel])
        chunks.append(evaluate([point], rows)[0])
    return np.clip(np.concatenate(chunks), *x.range)


def _invert_panel_integral(terms: Array, level: Array, nodes: Array) -> Array:
    """Find, by bisection in each row, where the integral of the polynomial through `terms` equals `level`."""
    legendre, (unit_nodes, weights, _) = np.polynomial.legendre, get_gauss_rule()
    to_series = legendre.legvander(2 * unit_nodes - 1, ORDER - 1) * (np.arange(ORDER) + 0.5)
    antiderivative, u = legendre.legint((terms @ to_series).T, lbnd=-1), np.zeros(len(level))
    for step in 0.5 ** np.arange(1, 28):
        u += np.where(legendre.legval(u, antiderivative, tensor=False) < level, step, -step)
    return np.asarray(legendre.legval(u, (2 * (nodes * weights) @ to_series).T, tensor=False))


def _validate_rows(is_defined: NDArray[np.bool_], columns: Bindings) -> None:
    if not is_defined.all():
        event = ", ".join(f"{c.name} = {values[np.argmin(is_defined)]:g}" for c, values in columns.items())
        raise DomainError(f"sample: the shape is undefined or has a zero integral at {event}. Check `given`.")
