"""Splines through tabulated values, as expressions."""

import functools
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fitkit.graph import Array, Expression
from fitkit.graph.caching import identity_cache
from fitkit.graph.functions import exp, floor, stop_gradient, where
from fitkit.graph.tables import Axis, Column, sum_over, take
from fitkit.pdfs.integration import clip_bound_above, clip_bound_below

_DEGREE = 5
#: The quintic B-spline at the integers. Its inverse filter decays by a factor of 0.43 per tap.
_BSPLINE_VALUES, _FILTER_RADIUS = np.array([1, 26, 66, 26, 1]) / 120, 48


class Spline:
    """A quintic spline through equally spaced values from `low` to `high`, and constant beyond them."""

    def __init__(self, low: float, high: float, values: Array) -> None:
        self.low, self.cells = low, len(values) - 1
        self.step, self.axis = (high - low) / self.cells, Axis("spline cells")
        self.polynomials = rows = compute_cell_polynomials(values)
        self._coefficients = [Column(f"coefficient {k}", self.axis, row) for k, row in enumerate(rows)]

    def __call__(self, x: Expression) -> Expression:
        return self.evaluate_cell(*self.locate_cell(x))

    def locate_cell(self, x: Expression) -> tuple[Expression, Expression]:
        """Return the index of the cell that contains `x`, and the position in it from 0 to 1."""
        position = clip_bound_above(clip_bound_below((x - self.low) * (1 / self.step), -1e-9), self.cells)
        cell = clip_bound_above(clip_bound_below(floor(stop_gradient(position)), 0), self.cells - 1)
        return cell, position - cell

    def evaluate_cell(self, cell: Expression, fraction: Expression) -> Expression:
        total = take(self._coefficients[-1], cell)
        for coefficient in self._coefficients[-2::-1]:
            total = total * fraction + take(coefficient, cell)
        return total


def compute_cell_polynomials(values: Array) -> Array:
    """Return the not-a-knot spline through `values`, with one row per power and one column per cell.

    It equals SciPy's `make_interp_spline`, whose import takes longer than most fits.
    """
    taps, roots, basis = _build_spline_constants()
    coefficients = np.convolve(np.pad(values, _FILTER_RADIUS + 2, "edge"), taps, "valid")
    # Adding these sequences, which decay from either end, changes no value at a node.
    modes = np.zeros((2, len(coefficients)))
    modes[:, :_FILTER_RADIUS] = roots[:, None] ** np.arange(min(_FILTER_RADIUS, len(coefficients)))
    sequences = np.vstack([modes, modes[:, ::-1], coefficients])
    # The jumps of the fifth derivative at the second and third node from each end must be zero.
    jumps = np.hstack([np.diff(end, _DEGREE + 1) for end in (sequences[:, :8], sequences[:, -8:])])
    coefficients -= np.linalg.solve(jumps[:-1].T, jumps[-1]) @ sequences[:-1]
    return np.asarray(basis @ sliding_window_view(coefficients, _DEGREE + 1).T)


@functools.cache
def _build_spline_constants() -> tuple[Array, Array, Array]:
    """Return the inverse filter, its poles, and the map from six B-spline coefficients to a polynomial."""
    size = 2 * _FILTER_RADIUS + 1
    taps = np.linalg.inv(_build_banded_matrix(size, _BSPLINE_VALUES, 2))[_FILTER_RADIUS]
    roots = np.sort(np.roots(_BSPLINE_VALUES).real)[2:]
    indices = np.arange(_DEGREE + 1)
    binomials: Array = np.array([(-1) ** k * math.comb(_DEGREE + 1, k) for k in indices], dtype=float)
    differences = _build_banded_matrix(_DEGREE + 1, binomials, 0)
    powers = np.array([math.comb(_DEGREE, k) * (_DEGREE - indices) ** (_DEGREE - k) for k in indices])
    return taps, roots, powers @ differences / math.factorial(_DEGREE)


def _build_banded_matrix(size: int, diagonals: Array, main_index: int) -> Array:
    """Return the Toeplitz matrix with `diagonals` from the top down. The main one has `main_index`."""
    return np.asarray(sum(value * np.eye(size, k=main_index - k) for k, value in enumerate(diagonals)))


class ExponentialSpline:
    """A positive curve, whose logarithm is a `Spline` through the given values."""

    def __init__(self, low: float, high: float, logarithms: Array) -> None:
        self._spline = spline = Spline(low, high, logarithms)
        points, weights = _compute_cell_rule()
        areas = spline.step * weights @ np.exp(np.vander(points, _DEGREE + 1, True) @ spline.polynomials)
        #: The integral from `low` to `high`.
        self.total_area = float(areas.sum())
        # The areas below and above the start of each cell.
        self._below = Column("below", spline.axis, np.append(0.0, np.cumsum(areas[:-1])))
        self._above = Column("above", spline.axis, np.cumsum(areas[::-1])[::-1])

    def __call__(self, x: Expression) -> Expression:
        return exp(self._spline(x))

    def integral(self, low: Expression, high: Expression) -> Expression:
        (first, start), (last, end) = self._spline.locate_cell(low), self._spline.locate_cell(high)
        below, above = ([take(areas, cell) for cell in (first, last)] for areas in (self._below, self._above))
        # Subtract the smaller pair of cumulative areas, to avoid cancellation in a tail.
        between = where(below[1] < above[0], below[1] - below[0], above[0] - above[1], smooth=True)
        return between + (self._integrate_cell(last, end) - self._integrate_cell(first, start))

    def _integrate_cell(self, cell: Expression, fraction: Expression) -> Expression:
        nodes, points, weights = _get_cell_rule()
        total = sum_over(nodes, weights * exp(self._spline.evaluate_cell(cell, fraction * points)))
        return self._spline.step * fraction * total


@functools.cache
def _compute_cell_rule() -> tuple[Array, Array]:
    """Return the points and the weights of a Gauss rule on (0, 1)."""
    points, weights = np.polynomial.legendre.leggauss(6)
    return (1 + points) / 2, weights / 2


@identity_cache
def _get_cell_rule() -> tuple[Axis, Column, Column]:
    """Return that rule as an axis and its columns."""
    nodes, (points, weights) = Axis("points of a spline cell"), _compute_cell_rule()
    return nodes, Column("points", nodes, points), Column("weights", nodes, weights)
