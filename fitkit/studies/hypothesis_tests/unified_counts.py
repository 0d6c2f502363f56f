"""Feldman and Cousins' interval for the signal in a Poisson count with a known background."""

import math

import numpy as np
lazy from scipy.special import gammaincc, xlogy

from fitkit.estimates.validation import Mask
from fitkit.graph import Array

#: The backgrounds above the true one over which the upper end is maximised. Its maxima are about 1 apart.
_BACKGROUND_OFFSETS = np.linspace(0.0, 2.0, 1001)
_BISECTION_COUNT = 35
#: Means that differ by less than this are equal up to rounding.
_RESOLUTION = 1e-8


def compute_unified_ends(
    count: float, background: float, max_signal: float, cl: float
) -> tuple[float, float]:
    """Compute the smallest and the largest signal in [0, `max_signal`] whose acceptance set has `count`.

    As in the published tables, the upper end is lengthened where a larger background would give a larger one.
    """
    offsets = _BACKGROUND_OFFSETS if count < background + _BACKGROUND_OFFSETS[-1] else np.zeros(1)
    lower = _compute_ends(count, np.array([background]), max_signal, cl, -1)
    upper = _compute_ends(count, background + offsets, max_signal, cl, 1)
    return float(lower[0]), float(upper.max())


def _compute_ends(count: float, backgrounds: Array, max_signal: float, cl: float, sign: int) -> Array:
    """Compute the end on the side `sign` for each background.

    As the mean moves away from its estimate, the counts m = count ± 1, ± 2, ... outrank `count` in turn,
    each at the mean where the two likelihood ratios are equal. `count` is accepted while the counts that
    outrank it have a probability below `cl`. That probability has no interior minimum between two such
    means, so the end is in the last segment that has an accepted bound.
    """
    low, high = backgrounds[:, None], backgrounds[:, None] + max_signal
    max_count = max(count, backgrounds.max())
    margin = (8 + 2 * math.sqrt(-2 * math.log1p(-cl))) * math.sqrt(max_count + 10)
    stop = max_count + margin if sign > 0 else -0.5
    others = np.arange(count + sign, stop, sign, dtype=float)

    def compute_max_log_likelihood(n: Array) -> Array:
        return np.asarray(xlogy(n, mean := np.clip(n, low, high)) - mean)

    differences = compute_max_log_likelihood(others) - compute_max_log_likelihood(np.array([count]))
    ties = np.clip(np.exp(differences / (others - count)), low, high)
    # In segment k, from edges[k] to edges[k + 1], the counts up to last[k] outrank `count`.
    edges = np.hstack([np.clip(count, low, high), ties, np.minimum(high, stop) if sign > 0 else low])
    last = np.append(count, others)
    last[-1] = 2 * stop if sign > 0 else last[-1]  # The final segment stands for all later ones.

    def is_accepted(mean: Array, last_count: Array) -> Mask:
        first, final = (count + 1, last_count) if sign > 0 else (last_count, count - 1)
        return np.asarray(_compute_cdf(final, mean) - _compute_cdf(first - 1, mean) < cl)

    is_outer_accepted = is_accepted(edges[:, 1:], last)
    # A segment of no length lies between tied counts, which do not outrank each other.
    is_candidate = (is_accepted(edges[:, :-1], last) | is_outer_accepted) & (
        sign * np.diff(edges) > _RESOLUTION
    )
    is_candidate[:, 0] = True
    rows, segments = np.arange(len(edges)), len(last) - 1 - np.argmax(is_candidate[:, ::-1], axis=1)
    outer = edges[rows, segments + 1]
    inner = np.where(is_outer_accepted[rows, segments], outer, edges[rows, segments])
    for _ in range(_BISECTION_COUNT):
        is_inside = is_accepted(middle := (inner + outer) / 2, last[segments])
        inner, outer = np.where(is_inside, middle, inner), np.where(is_inside, outer, middle)
    return np.minimum(np.where(inner - backgrounds > _RESOLUTION, inner - backgrounds, 0.0), max_signal)


def _compute_cdf(count: Array | float, mean: Array) -> Array:
    return np.where(np.greater_equal(count, 0), gammaincc(np.maximum(count, 0) + 1, mean), 0.0)
