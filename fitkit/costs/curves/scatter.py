"""Estimation of the standard deviation of points without errors from their residuals."""

from typing import Any

import numpy as np

from fitkit.graph import Array

#: The median absolute deviation of a Gaussian, in standard deviations.
_GAUSSIAN_MAD = 0.6745
_MIN_SCALE = 1e-300


@np.errstate(all="ignore")
def estimate_stds(y: Array, deviations: Array, starts: Any, ndfs: Any, *, is_robust: bool) -> Array:
    """Estimate σ from the absolute `deviations` of `y`: by their RMS, or by their median if `is_robust`.

    There is one estimate for the rows from each of `starts` on. It is NaN unless all deviations are finite.
    """
    counts = np.subtract([*starts[1:], len(y)], starts)
    scales = np.maximum(np.maximum.reduceat(deviations, starts), _MIN_SCALE)
    if is_robust:
        # Quantised `y` can have a median deviation of 0, so the quantisation step is a lower bound.
        parts = zip(np.split(deviations, starts[1:]), np.split(y, starts[1:]), strict=True)
        stds = np.array([max(np.median(d) / _GAUSSIAN_MAD, _find_resolution(values)) for d, values in parts])
        stds = stds * np.sqrt(counts / ndfs) + 0 * scales
    else:
        stds = scales * np.sqrt(np.add.reduceat(np.square(deviations / scales.repeat(counts)), starts) / ndfs)
    rounding_errors = 1e-16 * np.add.reduceat(np.abs(y), starts) / counts
    return np.asarray(np.maximum(stds, np.where(rounding_errors, rounding_errors, 1e-100)))


def _find_resolution(y: Array) -> float:
    """Return the step of the equidistant levels on which all `y` lie, or 0 if there are no such levels."""
    levels = np.unique(y)
    gaps = np.diff(levels)
    # If `y` has a trend, the quantisation step may appear only as the difference between two `gaps`.
    candidates = np.concatenate([gaps, np.diff(np.unique(gaps))])
    candidates = candidates[candidates > 1e-6 * np.median(gaps)] if gaps.size else candidates
    if not candidates.size:
        return 0.0
    multiples = gaps / candidates.min()
    return float(candidates.min()) if np.abs(multiples - np.rint(multiples)).max() < 1e-3 else 0.0
