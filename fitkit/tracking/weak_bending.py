"""The scattering estimate for a track whose curvature does not determine its momentum.

The errors of a track depend on its scattering, which depends on q/p. If the fitted q/p is mostly noise, a
track that fluctuates towards zero curvature gets errors that are far too small. But the scattering angles
between the hits also measure |q/p|. The filter is therefore run for a grid of assumed values s, which gives

    L(q/p = ±s) = exp(-cost(s) / 2) · Normal(±s; fitted q/p(s), its error(s)),

where cost is -2 ln L of the hits with the five track parameters integrated out. The track is then fitted with
the scattering at a quantile of |q/p| under L. For a well-measured curvature, that is the fitted |q/p|.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
lazy from scipy.interpolate import CubicSpline

from fitkit.estimates.validation import Mask
from fitkit.graph import Array

#: The fitted q/p determines the scattering if |q/p| / σ(q/p) >= MIN_SIGNIFICANCE.
MIN_SIGNIFICANCE = 10.0
#: The filter runs at the |q/p| of _COARSE_GRID, in 1/GeV (10 TeV to 10 MeV). Its results are interpolated to
#: _FINE_GRID, which resolves a likelihood of 5% relative width.
_COARSE_GRID, _FINE_GRID = np.geomspace(1e-4, 1e2, 16), np.geomspace(1e-4, 1e2, 200)
#: The likelihood quantile at which |q/p| is taken. Underestimated scattering widens the pulls more than
#: overestimated scattering narrows them, so unit pull width needs a quantile above the median.
_SCATTERING_QUANTILE = 0.6
#: With few hits, the likelihood has a long tail towards low momentum, and the pulls follow Student's t. Their
#: width is about 1 if σ(q/p) is at least its value at this quantile of |q/p|, divided by a factor.
#: The factor is calibrated by simulation, and interpolated in the degrees of freedom of the track.
_TAIL_QUANTILE, _TAIL_FACTORS = 0.9, frozendict({1: 1.27, 3: 1.22, 5: 1.22, 15: 1.5})
#: The minimum ratio of σ(q/p) with and without scattering at which scattering is significant.
_MIN_SCATTERING_EFFECT = 1.1
#: σ(q/p) / |q/p| grows as 1 / β, so the curvature never excludes a particle that is slow enough. The
#: likelihood is truncated where that ratio exceeds its value at the maximum by this factor.
_MAX_ERROR_GROWTH = 1.6
#: Below this value of σ(q/p) / |q/p| at the maximum of the likelihood, the curvature bounds the momentum.
_MAX_BOUNDING_ERROR = 0.4
#: Above this value of σ(q/p) / |q/p|, energy loss gives the pulls non-Gaussian tails.
_MAX_RELATIVE_ERROR = 1.4


class Trial(NamedTuple):
    """The filter's results per track, with the scattering evaluated at an assumed |q/p|."""

    qop: Array
    error: Array
    chi2: Array
    cost: Array


def is_sensitive_to_scattering(qop: Array, error: Array, run_filter: Callable[[Array], Trial]) -> Mask:
    """Test whether `error` grows by more than 10% with the scattering at |qop| + 3 · error."""
    return run_filter(np.abs(qop) + 3 * error).error > _MIN_SCATTERING_EFFECT * error


def estimate_scattering_qop(run_filter: Callable[[Array], Trial], ndf: Array) -> tuple[Array, Mask]:
    """Return the |q/p| for each track's scattering (NaN if unbounded), and whether q/p is unmeasured.

    q/p is unmeasured if its relative error exceeds _MAX_RELATIVE_ERROR. The fitted momentum may then be far
    too low, which matters only if the energy loss at that momentum is significant.
    """
    probabilities, error = _compute_likelihood(run_filter)
    relative_errors, mode = error / _FINE_GRID, np.nan_to_num(probabilities).argmax(axis=1)[:, None]
    error_at_mode = np.take_along_axis(relative_errors, mode, axis=1)
    is_bounded = _compute_quantile(probabilities, 0.95) < _COARSE_GRID[-2]
    is_bounded |= error_at_mode[:, 0] < _MAX_BOUNDING_ERROR
    is_truncated = (np.arange(len(_FINE_GRID)) > mode) & (relative_errors > _MAX_ERROR_GROWTH * error_at_mode)
    with np.errstate(all="ignore"):
        probabilities = np.where(is_truncated, 0.0, probabilities)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        relative_error = np.exp(np.sum(probabilities * np.log(relative_errors), axis=1))
    central, upper_limit = (
        _compute_quantile(probabilities, x) for x in (_SCATTERING_QUANTILE, _TAIL_QUANTILE)
    )
    upper_index = np.minimum(np.searchsorted(_FINE_GRID, upper_limit), len(_FINE_GRID) - 1)[:, None]
    tail_factor = np.interp(ndf[:, None], list(_TAIL_FACTORS), list(_TAIL_FACTORS.values()))
    is_above = error * tail_factor > np.take_along_axis(error, upper_index, axis=1)
    qop = np.maximum(central, _FINE_GRID[np.maximum(is_above.argmax(axis=1) - 1, 0)])
    return np.where(is_bounded, qop, np.nan), relative_error > _MAX_RELATIVE_ERROR


def _compute_quantile(probabilities: Array, level: float) -> Array:
    """Return the |q/p| at which each track's cumulative probability equals `level`."""
    with np.errstate(all="ignore"):
        cell_count = np.clip((level - probabilities.cumsum(axis=1)) / probabilities + 1, 0, 1).sum(axis=1)
    return np.asarray(np.interp(cell_count - 0.5, np.arange(len(_FINE_GRID)), _FINE_GRID))


def _compute_likelihood(run_filter: Callable[[Array], Trial]) -> tuple[Array, Array]:
    """Return the normalised likelihood and the error of q/p, for each track and point of _FINE_GRID."""
    trials = [np.array(run_filter(np.asarray(assumed_qop))) for assumed_qop in _COARSE_GRID]
    qop, error, chi2, cost = np.stack(trials, axis=-1)
    spline = CubicSpline(np.log(_COARSE_GRID), np.eye(len(_COARSE_GRID)), axis=1)(np.log(_FINE_GRID))
    with np.errstate(all="ignore"):
        # error and chi2 follow power laws in s, so their logarithms are interpolated.
        qop, error = qop @ spline, np.exp(np.log(error) @ spline)
        cost = (cost - chi2) @ spline + np.expm1(np.log1p(chi2) @ spline) + 2 * np.log(error)
        costs = [cost + ((sign * _FINE_GRID - qop) / error) ** 2 for sign in (1, -1)]
        min_cost = np.minimum(*costs).min(axis=1, keepdims=True)
        weights = sum(np.exp(0.5 * (min_cost - branch)) for branch in costs) * _FINE_GRID  # ds = s d(ln s)
        return weights / weights.sum(axis=1, keepdims=True), error
