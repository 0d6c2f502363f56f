"""The search in each toy over the parameters that are unidentified without a signal, such as a peak mean."""

import itertools
import math

import numpy as np

from fitkit.errors import FitError
from fitkit.fitting.batch import Batch
from fitkit.graph import Array
from fitkit.studies.hypothesis_tests.signal_strength import Signal

_CANDIDATES_PER_PARAMETER = 64


class PeakSearch:
    """A search over the points of a Kronecker sequence between the limits of the unidentified parameters."""

    def __init__(self, signal: Signal) -> None:
        self._strength_index, self._search_mask = signal.index, signal.unidentified_mask
        low = signal.problem.bounds.low[self._search_mask]
        high = signal.problem.bounds.high[self._search_mask]
        names = signal.unidentified_names
        if unbounded_names := list(itertools.compress(names, np.isinf(high - low))):
            raise FitError(
                f"The global p-value depends on the search range, but {unbounded_names} are unbounded. Give "
                "them lower and upper limits, or fix them."
            )
        count = _CANDIDATES_PER_PARAMETER * len(names)
        increments = np.array([1 / count, *np.sqrt(np.arange(1, len(names)) ** 2 + 1)])
        self._candidates = low + (high - low) * ((np.arange(count)[:, None] + 0.5) * increments % 1)

    def compute_statistics(self, batch: Batch, null_values: Array) -> Array:
        """Compute q0 of each toy: the null cost minus the lowest cost with a signal; NaN if a fit fails."""
        is_strength = np.arange(len(null_values)) == self._strength_index
        null_fits = batch.refit_experiments([null_values], is_strength | self._search_mask)
        local_fits = batch.refit_experiments([self._select_starts(batch, null_fits.x)], self._search_mask)
        global_fits = batch.refit_experiments([local_fits.x], np.zeros_like(self._search_mask))
        statistics = np.maximum(null_fits.value - np.fmin(global_fits.value, local_fits.value), 0.0)
        return np.asarray(np.where(np.isfinite(null_fits.value), statistics, math.nan))

    def _select_starts(self, batch: Batch, null_values: Array) -> Array:
        """Take a Newton step in the strength at each toy's candidate with the largest predicted reduction."""
        max_reductions, starts, index = np.zeros(len(null_values)), null_values.copy(), self._strength_index
        for candidate in self._candidates:
            x = null_values.copy()
            x[:, self._search_mask] = candidate
            points = batch.evaluate_points(x)
            gradient, curvature = points.gradient[:, index], points.dense_hessian[:, index, index]
            with np.errstate(all="ignore"):
                x[:, index] -= np.where((gradient < 0) & (curvature > 0), gradient / curvature, 0.0)
                reductions = np.where(gradient < 0, gradient**2 / curvature, 0.0)
            is_better = (reductions > max_reductions) & np.isfinite(x[:, index])
            max_reductions[is_better], starts[is_better] = reductions[is_better], x[is_better]
        return starts
