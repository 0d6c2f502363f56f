"""CLs limits from the asymptotic formulae of Cowan, Cranmer, Gross and Vitells, with Asimov data."""

import functools
import math
from collections.abc import Sequence

import attrs
import numpy as np

from fitkit.graph import Array
from fitkit.studies.hypothesis_tests.limit_result import BANDS, Curves, UpperLimit, build_curves
from fitkit.studies.hypothesis_tests.root_finding import find_positive_root
from fitkit.studies.hypothesis_tests.signal_strength import Signal
from fitkit.studies.hypothesis_tests.tail_probabilities import compute_student_logcdf

_SCAN_POINT_COUNT = 25
#: Newton's method ends at a relative step below the tolerance, which leaves an error of about its cube.
_MAX_NEWTON_STEPS, _STEP_TOLERANCE, _MAX_STEP_GROWTH = 10, 4e-2, 3.0


def compute_asymptotic_limit(signal: Signal, cl: float) -> UpperLimit:
    """Compute the observed and expected limits. A limit is inf if CLs > 1 - cl in the whole domain."""
    expected, guess = [], 0.0
    for band in BANDS:
        expected.append(solve_asymptotic_cls(signal, 1 - cl, band, guess))
        guess = expected[-1] - signal.null if math.isfinite(expected[-1]) else guess
    observed = solve_asymptotic_cls(signal, 1 - cl)
    # The copy of `signal` has no cached fits, whose Hessians would stay in memory with the result.
    curves = functools.partial(_compute_curves, attrs.evolve(signal), [observed, *expected])
    return UpperLimit(signal.parameter, cl, "asymptotic", observed, tuple(expected), curves)


def _compute_curves(signal: Signal, limits: Sequence[float]) -> Curves:
    values = build_scan_values(signal, limits)
    return build_curves(values, [compute_all_log_cls(signal, value) for value in values.tolist()])


def compute_all_log_cls(signal: Signal, strength: float) -> list[float]:
    """Compute ln CLs for the observed data, and then for each band."""
    return [_compute_log_cls(signal, strength, band) for band in (None, *BANDS)]


def solve_asymptotic_cls(signal: Signal, alpha: float, band: int | None = None, guess: float = 0.0) -> float:
    """Find the strength at which CLs = alpha in the expected `band`, or for the observed data if None.

    Each Newton step solves the equation for the Taylor expansions of the profiles, and refits there. The
    first is from strength = null + `guess`. A profile without derivatives needs a bracketing search.
    """
    null, log_alpha = signal.null, math.log(alpha)
    best_excess = 0.0 if band is not None else float(signal.best_fit.x[signal.index]) - null
    excess = guess or best_excess
    for step_index in range(0 if signal.needs_scaling else _MAX_NEWTON_STEPS):
        root = _solve_expanded_cls(signal, log_alpha, band, null + excess, max(excess, signal.scale))
        if not 0 < root < math.inf:
            break
        if step_index and abs(root - excess) < _STEP_TOLERANCE * (excess - best_excess):
            return null + root
        excess = min(root, excess + _MAX_STEP_GROWTH * max(excess - best_excess, signal.scale))
        profiles = [signal.asimov_profile, *[signal.observed_profile] * (band is None)]
        if not all(math.isfinite(profile.try_fit_at_value(null + excess).cost) for profile in profiles):
            break
    return null + find_positive_root(
        lambda excess: log_alpha - _compute_log_cls(signal, null + excess, band), signal.scale
    )


def _solve_expanded_cls(
    signal: Signal, log_alpha: float, band: int | None, strength: float, guess: float
) -> float:
    """Return the limit minus `null` for the expansions nearest to `strength`; NaN without derivatives."""
    null, asimov_minimum = signal.null, signal.asimov_profile.fit_at_value(signal.null).cost
    best_fit = signal.best_fit
    asimov = signal.asimov_profile.get_nearest_model(strength)
    observed = signal.observed_profile.get_nearest_model(strength) if band is None else asimov
    if asimov is None or observed is None or math.isnan(asimov.curvature + observed.curvature):
        return math.nan

    def compute_residual(excess: float) -> float:
        is_above_fit = band is None and null + excess > best_fit.x[signal.index]
        q = observed.predict_cost(null + excess) - best_fit.cost if is_above_fit else 0.0
        asimov_q = asimov.predict_cost(null + excess) - asimov_minimum
        # The square root makes the residual nearly linear in `excess`.
        log_cls = _evaluate_cls_formula(max(q, 0.0), asimov_q, band, signal.residual_ndf)
        return math.sqrt(max(-log_cls, 0.0)) - math.sqrt(-log_alpha)

    return find_positive_root(compute_residual, guess)


def compute_limit_statistic(signal: Signal, strength: float) -> float:
    """Compute the observed one-sided q: the profiled delta cost above the fitted strength, and 0 below."""
    if strength > signal.best_fit.x[signal.index]:
        return max(signal.observed_profile.fit_at_value(strength).cost - signal.best_fit.cost, 0.0)
    return 0.0


def build_scan_values(signal: Signal, limits: Sequence[float]) -> Array:
    """Build the strengths of the CLs curves, up to 1.2 times the largest limit if that is in the domain."""
    max_limit = max(filter(math.isfinite, limits), default=signal.null)
    stop = signal.null + 1.2 * (max_limit - signal.null)
    return np.linspace(signal.null, stop if signal.is_feasible(stop) else max_limit, _SCAN_POINT_COUNT)


def _compute_log_cls(signal: Signal, strength: float, band: int | None) -> float:
    """Compute ln CLs from refits at `strength`; NaN outside the model's domain."""
    asimov_minimum = signal.asimov_profile.fit_at_value(signal.null).cost
    asimov_q = signal.asimov_profile.fit_at_value(strength).cost - asimov_minimum
    if not math.isfinite(asimov_q):
        return math.nan
    scale, q = signal.get_statistic_scale(strength), 0.0
    if band is None and asimov_q > 0:
        q = compute_limit_statistic(signal, strength)
    return _evaluate_cls_formula(scale * q, scale * asimov_q, band, signal.residual_ndf)


def _evaluate_cls_formula(q: float, asimov_q: float, band: int | None, ndf: float) -> float:
    """Compute ln[Φ(-distance) / Φ(sensitivity - distance)], for the observed `q` if `band` is None.

    The strength is `sensitivity` standard deviations above the null value, and `distance` above the estimate.
    """
    if asimov_q <= 0:
        return 0.0
    sensitivity = math.sqrt(asimov_q)
    distance = compute_estimate_distance(q, sensitivity) if band is None else sensitivity - band
    return compute_student_logcdf(-distance, ndf) - compute_student_logcdf(sensitivity - distance, ndf)


def compute_estimate_distance(q: float, bound_distance: float) -> float:
    """Compute the distance from a tested value to the unbounded estimate at which the statistic is `q`.

    Distances are in standard deviations. The estimate is on the side of a bound at `bound_distance`.
    """
    if q <= bound_distance**2:
        return math.sqrt(q)
    return (q + bound_distance**2) / (2 * bound_distance) if bound_distance else math.inf
