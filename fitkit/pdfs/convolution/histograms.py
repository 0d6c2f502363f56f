"""The convolution of two histograms, in closed form: each pair of bins gives a trapezium."""

from typing import NamedTuple

import numpy as np

from fitkit.graph import Expression, Observable
from fitkit.graph.functions import maximum, minimum
from fitkit.graph.tables import Axis, Column, sum_over
from fitkit.pdfs.convolution.factors import X_TRUE, Factor
from fitkit.pdfs.integration import substitute_expression


class _Bins(NamedTuple):
    axis: Axis
    low: Expression
    high: Expression
    density: Expression


def _build_bins(factor: Factor, start: float, end: float) -> _Bins:
    edges, axis = (
        np.unique(np.clip([start, *factor.fixed_steps, end], start, end)),
        Axis("bins of a convolution"),
    )
    low, high = Column("low", axis, edges[:-1]), Column("high", axis, edges[1:])
    return _Bins(axis, low, high, substitute_expression(factor.formula, {X_TRUE: 0.5 * (low + high)}))


class HistogramConvolution:
    """The convolution of two piecewise-constant factors."""

    def __init__(self, physics: Factor, resolution: Factor, x: Observable) -> None:
        offsets = [bound for term in resolution.terms for bound in term.support]
        self._true = _build_bins(physics, x.low - max(offsets), x.high - min(offsets))
        self._offset = _build_bins(resolution, min(offsets), max(offsets))

    def __call__(self, x: Expression) -> Expression:
        true, offset = self._true, self._offset
        overlap = minimum(true.high, x - offset.low) - maximum(true.low, x - offset.high)
        return self._sum_bin_pairs(maximum(overlap, 0))

    def integrate_interval(self, low: Expression, high: Expression) -> Expression:
        return self._sum_bin_pairs(self._compute_area_below(high) - self._compute_area_below(low))

    def _compute_area_below(self, x: Expression) -> Expression:
        """Compute the area of each pair of bins' rectangle in which true value + offset < x."""
        width, height = self._true.high - self._true.low, self._offset.high - self._offset.low
        distance = minimum(x - self._true.low - self._offset.low, width + height)
        triangle, *excess = (0.5 * maximum(distance - side, 0) ** 2 for side in (0, width, height))
        return triangle - excess[0] - excess[1]

    def _sum_bin_pairs(self, weight: Expression) -> Expression:
        true, offset = self._true, self._offset
        return sum_over(offset.axis, offset.density * sum_over(true.axis, true.density * weight))
