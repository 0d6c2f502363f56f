"""CLs limits from toys generated at a few strengths around the asymptotic limits."""

import math

import numpy as np
lazy from scipy.interpolate import PchipInterpolator

from fitkit.graph import Array
from fitkit.studies.hypothesis_tests.asymptotic_limits import compute_limit_statistic, solve_asymptotic_cls
from fitkit.studies.hypothesis_tests.limit_result import BAND_PROBABILITIES, BANDS, UpperLimit, build_curves
from fitkit.studies.hypothesis_tests.pooled_toys import PooledToys, ToyOptions, can_pool_toys
from fitkit.studies.hypothesis_tests.signal_strength import Signal
from fitkit.studies.pseudo_experiments import build_generating_likelihood

#: While CLs >= alpha at the largest strength, the scan is extended by this factor, up to `_MAX_EXTENSIONS`.
_EXTENSION_FACTOR, _MAX_EXTENSIONS = 1.7, 3


def compute_toy_limit(signal: Signal, asymptotic: UpperLimit, options: ToyOptions) -> UpperLimit:
    """Compute the limits from toys. The `asymptotic` limits determine only the tested strengths."""
    strengths, alpha = _select_strengths(signal, asymptotic), 1 - asymptotic.cl
    log_cls, errors = compute_toy_log_cls(signal, strengths, options)
    for _ in range(_MAX_EXTENSIONS):
        next_strength = signal.null + _EXTENSION_FACTOR * (strengths[-1] - signal.null)
        if (log_cls[-1] < math.log(alpha)).all() or not signal.is_feasible(next_strength):
            break
        strengths.append(next_strength)
        log_cls, errors = compute_toy_log_cls(signal, strengths, options)
    values = np.array(strengths)
    observed, *expected = (_interpolate_limit(values, curve, alpha) for curve in log_cls.T)
    expected.sort()  # at low counts, interpolation can swap two nearly equal bands
    low, high = (_interpolate_limit(values, log_cls[:, 0] + sign * errors, alpha) for sign in (-1, 1))
    is_rounding_error = not high - low > 1e-6 * (observed - signal.null)
    curves, error = build_curves(values, log_cls), 0.0 if is_rounding_error else (high - low) / 2
    return UpperLimit(signal.parameter, asymptotic.cl, "toys", observed, tuple(expected), curves, error)


def compute_toy_log_cls(signal: Signal, strengths: list[float], options: ToyOptions) -> tuple[Array, Array]:
    """Return ln CLs per strength (observed, then one column per band), and the errors of the observed."""
    truths = [_fit_true_values(signal, strength) for strength in strengths]
    tested = range(1, len(strengths))
    toys = PooledToys(
        signal, np.array(truths + _find_true_values_below_null(signal, strengths[1])), tested, options
    )
    log_cls, errors = np.zeros((len(strengths), 1 + len(BANDS))), np.zeros(len(strengths))
    for row in tested:
        statistic = compute_limit_statistic(signal, strengths[row])
        log_cls[row, 0], errors[row] = toys.compute_log_cls(row, statistic)
        log_cls[row, 1:] = toys.compute_expected_log_cls(row, BAND_PROBABILITIES)
    return log_cls, errors


def _select_strengths(signal: Signal, asymptotic: UpperLimit) -> list[float]:
    """Select the null value and ascending strengths around the `asymptotic` limits, omitting close ones."""
    null, alpha = signal.null, 1 - asymptotic.cl
    candidates = [
        *asymptotic.expected_limits,
        null + 1.35 * (asymptotic.bands[2] - null),
        asymptotic.observed,
    ]
    candidates += [solve_asymptotic_cls(signal, level) for level in (math.sqrt(alpha), alpha / 8)]
    strengths, spacing = [null], 0.25 * (min(asymptotic.expected, asymptotic.observed) - null)
    for strength in sorted(filter(math.isfinite, candidates)):
        is_separated = strength - strengths[-1] > spacing + 0.1 * min(strengths[-1] - null, 8 * spacing)
        if is_separated and signal.is_feasible(strength):
            strengths.append(strength)
    return strengths


def _fit_true_values(signal: Signal, strength: float) -> Array:
    """Return the free parameter values at which the toys for `strength` are generated.

    A strength below the fitted one affects only the expected limits. Its nuisance parameters are fitted to
    Asimov data without a signal, because in a fit to the observed data they would absorb the excess.
    """
    is_below_best_fit = signal.null < strength < signal.best_fit.x[signal.index]
    return (signal.asimov_profile if is_below_best_fit else signal.observed_profile).fit_at_value(strength).x


def _find_true_values_below_null(signal: Signal, min_strength: float) -> list[Array]:
    """Return one feasible truth below `null`, if any. Its toys reduce the variance of the lower bands."""
    if can_pool_toys(signal):
        problem = signal.problem.replace_terms(
            [build_generating_likelihood(t) or t for t in signal.problem.terms]
        )
        for deficit in (min_strength - signal.null) * 1.5 * 0.7 ** np.arange(7):
            truth = signal.replace_strength(signal.null_fit.x, signal.null - deficit)
            if math.isfinite(problem.compute_cost(truth)):
                return [truth]
    return []


def _interpolate_limit(values: Array, log_cls: Array, alpha: float) -> float:
    """Find the largest strength at which the interpolated CLs is alpha; inf if it ends at or above alpha."""
    if not log_cls[-1] < math.log(alpha):
        return math.inf
    curve = PchipInterpolator(values, np.maximum(log_cls, -700))
    return float(curve.solve(math.log(alpha), extrapolate=False)[-1])
