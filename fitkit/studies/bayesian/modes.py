"""The search for all modes of a posterior, such as both signs of a coupling that enters the model squared."""

import math
from typing import Any

import numpy as np
lazy from scipy.ndimage import maximum_filter
lazy from scipy.optimize import minimize

from fitkit.errors import FitError
from fitkit.graph import Array
from fitkit.studies.bayesian.integration import LOG_TRUNCATION_THRESHOLD
from fitkit.studies.bayesian.log_probability import LogProbability

#: The number of grid points on each side of a fitted value, by the number of free parameters.
_GRID_POINT_COUNTS = frozendict({1: 150, 2: 14})
#: The maximum number of grid maxima that are refined, and of modes that the grid resolves reliably.
_MAX_REFINEMENTS, _MAX_MODES = 40, 8
#: The positions tested for a minimum between two points. Irregular spacing avoids aliasing with a period.
_SEGMENT_FRACTIONS = (0.47, 0.29, 0.69, 0.13, 0.88)


def find_modes(probability: LogProbability) -> list[Array]:
    """Find the local maxima above the truncation threshold, in descending order of probability."""
    has_fitted_mode = not (probability.priors or probability.unknown_error_terms)
    modes, refinement_count = [probability.problem.start] if has_fitted_mode else [], 0
    for candidate in _find_grid_maxima(probability):
        if refinement_count < _MAX_REFINEMENTS and _is_distinct_mode(probability, candidate, modes):
            maximum, refinement_count = _refine_maximum(probability, candidate), refinement_count + 1
            if _is_distinct_mode(probability, maximum, modes):
                modes.append(maximum)
    if not modes:
        raise FitError(
            f"The priors are zero near the fitted values of {probability.names}. Extend the support of "
            "priors= to include them."
        )
    log_values = np.array([probability(mode) for mode in modes])
    deficits = (log_values.max() - log_values).round(6)  # rounded so that a tie selects the fitted mode
    modes = [modes[k] for k in np.argsort(deficits, kind="stable") if deficits[k] < LOG_TRUNCATION_THRESHOLD]
    if len(modes) > _MAX_MODES:
        raise FitError(
            f"The posterior of {probability.names} has more than {_MAX_MODES} peaks, as for a periodic "
            "parameter without limits. Give the parameters narrower limits, or priors."
        )
    return modes


def _find_grid_maxima(probability: LogProbability) -> Array:
    """Find the local maxima on a coarse grid, in descending order of probability."""
    axes = [_build_grid_axis(probability, index) for index in range(len(probability.names))]
    grid = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    log_values = np.apply_along_axis(probability, -1, grid)
    is_maximum = np.isfinite(log_values) & (log_values == maximum_filter(log_values, 3, mode="nearest"))
    return np.asarray(grid[is_maximum][np.argsort(-log_values[is_maximum], kind="stable")])


def _build_grid_axis(probability: LogProbability, index: int) -> Array:
    """Merge a sinh grid around the fitted value, extending past its negative, with a uniform grid."""
    region, count = probability.problem.bounds, _GRID_POINT_COUNTS[len(probability.names)]
    fitted, scale = probability.problem.start[index], probability.scales[index]
    low, high, extent = region.low[index], region.high[index], math.asinh(1000 + 4 * abs(fitted) / scale)
    values = [fitted + scale * np.sinh(extent * np.arange(-count, count + 1) / count), [-fitted]]
    if math.isfinite(high - low):
        values.append(np.linspace(low, high, count))
    prior: Any = probability.priors.get(index)
    if hasattr(prior, "median"):
        values.append([prior.median()])
    return np.unique(np.clip(np.concatenate(values), low, high))


def _is_distinct_mode(probability: LogProbability, point: Array, modes: list[Array]) -> bool:
    """Return whether the probability has a minimum on the segment from `point` to each of `modes`."""

    def has_interior_minimum(mode: Array) -> bool:
        threshold = min(probability(point), probability(mode))
        threshold -= 1e-6 + 1e-9 * abs(threshold)
        return any(probability(point + t * (mode - point)) < threshold for t in _SEGMENT_FRACTIONS)

    return all(map(has_interior_minimum, modes))


def _refine_maximum(probability: LogProbability, start: Array) -> Array:
    """Find the local maximum near `start` with Nelder-Mead, because priors have no derivatives."""
    start_log_value, scales = probability(start), probability.scales
    simplex = np.vstack([np.zeros(len(start)), 0.3 * np.eye(len(start))])
    options: Any = {"initial_simplex": simplex, "xatol": 1e-7, "fatol": 1e-10}

    def compute_objective(offset: Array) -> float:
        return min(start_log_value - probability(start + scales * offset), 1e100)

    result = minimize(compute_objective, np.zeros(len(start)), method="Nelder-Mead", options=options)
    return np.asarray(start + scales * result.x)
