"""Confidence intervals near a bound, by the likelihood-ratio ordering of Feldman and Cousins."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from fitkit.errors import FitError
from fitkit.fitting import FitResult
from fitkit.fitting.intervals import Interval, validate_confidence_level
from fitkit.graph import Parameter
from fitkit.graph.parameter import find_parameter_index
from fitkit.pdfs.sampling import Seed
from fitkit.studies.arguments import ONE_SIGMA, validate_method, validate_result
from fitkit.studies.hypothesis_tests.asymptotic_limits import compute_estimate_distance
from fitkit.studies.hypothesis_tests.exact_counting import CountingExperiment, detect_counting_experiment
from fitkit.studies.hypothesis_tests.low_counts import bound_yields_at_zero, has_low_counts
from fitkit.studies.hypothesis_tests.p_values import TIE_TOLERANCE
from fitkit.studies.hypothesis_tests.pooled_toys import PooledToys, ToyOptions
from fitkit.studies.hypothesis_tests.root_finding import find_positive_root
from fitkit.studies.hypothesis_tests.signal_strength import Signal, build_signal
from fitkit.studies.hypothesis_tests.tail_probabilities import (
    compute_poisson_log_tail,
    compute_student_logcdf,
)
from fitkit.studies.hypothesis_tests.unified_counts import compute_unified_ends

#: Toys are generated at these multiples of the offset of each asymptotic end.
_TOY_OFFSET_FACTORS = (0.7, 1.0, 1.3, 1.8)
#: Above this count or background the sums take long, and the asymptotic formulae are accurate.
_MAX_EXACT_COUNT = 1000
_MAX_TRUNCATED_LOG_PROBABILITY = math.log(1e-4)
#: A bound affects the distribution of the statistic only within this many MINOS offsets of the estimate.
_MAX_BOUND_DISTANCE = 5.0

type Ends = tuple[float, float]


def compute_interval(
    result: FitResult,
    name: str | Parameter,
    *,
    cl: float | None = None,
    method: str = "feldman-cousins",
    toys: int | None = None,
    seed: Seed = 0,
    executor: Any = None,
    progress: bool | None = None,
) -> Interval:
    """Compute a confidence interval that keeps its coverage near the limits of the parameter.

    The interval holds the values μ with P(t >= observed | μ) > 1 - cl, for t = -2 ln[L(μ) / L(best fit)]
    profiled, and the best fit inside the parameter's limits. Near a limit it becomes one-sided.

    Parameters
    ----------
    result : FitResult
        An unweighted fit.
    name : str or Parameter
        A free parameter, whose limits define the physical region.
    cl : float, optional
        The confidence level. The default is one standard deviation.
    method : {"feldman-cousins", "minos"}
        "minos" gives `result.minos(name, cl=cl)`.
    toys : int, optional
        Take the distribution of t from this many toys. By default it is exact for pure counting, from 2,000
        toys at low counts, and otherwise asymptotic.
    seed, executor, progress : optional
        As in `significance`.

    Returns
    -------
    Interval
        Its `ends` are the two bounds.

    Examples
    --------
    >>> import fitkit as fk
    >>> model = (fk.Parameter("signal", 1, limits=(0, None)) + 3) * fk.Uniform(fk.Observable("x", 0, 1))
    >>> interval = fk.compute_interval(fk.fit(model, fk.Histogram([6], [0, 1])), "signal", cl=0.9)
    >>> [round(end, 2) for end in interval.ends]
    [0.15, 8.47]
    """
    validate_method(method, ("feldman-cousins", "minos"))
    minos = validate_result(result, "compute_interval").minos(name, cl=cl)
    if method == "minos":
        return minos
    cl = ONE_SIGMA if cl is None else validate_confidence_level(cl)
    problem = result.problem.release_suspended()
    index = find_parameter_index(problem.free, name)
    low, high = float(problem.bounds.low[index]), float(problem.bounds.high[index])
    signal = build_signal(result, name, low if math.isfinite(low) else minos.value, "compute_interval")
    counting = detect_counting_experiment(signal, "auto") if toys is None and math.isfinite(low) else None
    if (ends := _compute_exact_ends(counting, high, cl) if counting else None) is None:
        # The copy has the limits of the fit, in place of (null, inf).
        signal = attrs.evolve(signal, problem=problem)
        ends = _compute_asymptotic_ends(signal, minos, cl)
        if toys is not None or _has_low_counts_at_end(signal, ends[0]):
            ends = _compute_toy_ends(signal, ends, cl, ToyOptions(toys, seed, executor, progress))
    lower, upper = max(ends[0], low), min(ends[1], high)
    is_at_low, is_at_high = lower == low > -math.inf, upper == high < math.inf
    return Interval(minos.name, minos.value, lower - minos.value, upper - minos.value, is_at_low, is_at_high)


def _compute_exact_ends(counting: CountingExperiment, high: float, cl: float) -> Ends | None:
    """Return None if the counts are too large for sums, or their distribution is truncated."""
    background, count = counting.background, counting.observed_count
    if max(count, background) > _MAX_EXACT_COUNT or count != round(count):
        return None
    max_signal = counting.compute_mean(high) - background if math.isfinite(high) else math.inf
    lower, upper = compute_unified_ends(count, background, max_signal, cl)
    if math.isfinite(counting.max_count) and (
        compute_poisson_log_tail(counting.max_count + 1, background + upper) > _MAX_TRUNCATED_LOG_PROBABILITY
    ):
        return None
    return (
        counting.solve_strength(background + lower) if lower else -math.inf,
        counting.solve_strength(background + upper) if upper < max_signal else high,
    )


def _has_low_counts_at_end(signal: Signal, end: float) -> bool:
    """Return whether the asymptotic formulae fail at the lower `end`, or at the estimate if that is empty."""
    is_usable = math.isfinite(end) and signal.is_feasible(end)
    return has_low_counts(attrs.evolve(signal, null=end if is_usable else signal.best_fit.x[signal.index]))


def _compute_statistic(signal: Signal, value: float) -> float:
    return max(signal.observed_profile.fit_at_value(value).cost - signal.best_fit.cost, 0.0)


def _solve_ends(signal: Signal, compute_excess: Callable[[float], float], guesses: Sequence[float]) -> Ends:
    """Find the root of `compute_excess` on each side of the estimate. It is negative inside the interval."""
    best, bounds = float(signal.best_fit.x[signal.index]), signal.problem.bounds

    def solve_end(sign: int, bound: float, guess: float) -> float:
        def compute_residual(offset: float) -> float:
            # The value is clipped, so there is no root if the bound is accepted.
            value = best + sign * offset if offset < sign * (bound - best) else bound
            return compute_excess(value) if signal.is_feasible(value) else 1.0

        if bound == best:
            return bound
        offset = abs(guess - best) if 0 < abs(guess - best) < math.inf else signal.scale
        offset = find_positive_root(compute_residual, offset, 1e-5)
        return best + sign * offset if offset < sign * (bound - best) else bound

    low, high = float(bounds.low[signal.index]), float(bounds.high[signal.index])
    return solve_end(-1, low, guesses[0]), solve_end(1, high, guesses[1])


def _compute_asymptotic_ends(signal: Signal, minos: Interval, cl: float) -> Ends:
    """Treat the unbounded estimate as Gaussian. Asimov data at a bound give its distance from a value."""
    bounds, max_distance = signal.problem.bounds, _MAX_BOUND_DISTANCE * (minos.upper - minos.lower)
    profiles = []
    for bound in (float(bounds.low[signal.index]), float(bounds.high[signal.index])):
        if abs(bound - minos.value) < max_distance and signal.is_feasible(bound):
            profile = signal.build_asimov_profile(signal.observed_profile.fit_at_value(bound).x)
            if math.isfinite(minimum := profile.try_fit_at_value(bound).cost):
                profiles.append((profile, minimum))
    if not profiles and not signal.needs_scaling:
        return minos.ends
    # The square root makes the excess nearly linear in the value.
    threshold, ndf = math.sqrt(-math.log1p(-cl)), signal.residual_ndf

    def compute_excess(value: float) -> float:
        scale = signal.get_statistic_scale(value)
        if (statistic := scale * _compute_statistic(signal, value)) < 1e-9:
            return -threshold
        deltas = [max(scale * (profile.fit_at_value(value).cost - cost), 0.0) for profile, cost in profiles]
        distances = [compute_estimate_distance(statistic, d**0.5) for d in [*deltas, math.inf, math.inf][:2]]
        log_p = np.logaddexp(*(compute_student_logcdf(-distance, ndf) for distance in distances))
        return math.sqrt(max(-log_p, 0.0)) - threshold

    return _solve_ends(signal, compute_excess, minos.ends)


def _compute_toy_ends(signal: Signal, asymptotic: Ends, cl: float, options: ToyOptions) -> Ends:
    """Find where the statistic crosses its quantile, which is interpolated between the generated values."""
    best, bounds = float(signal.best_fit.x[signal.index]), signal.problem.bounds
    candidates = best + np.outer(np.subtract(asymptotic, best), _TOY_OFFSET_FACTORS).ravel()
    candidates = np.unique(np.clip(candidates, bounds.low[signal.index], bounds.high[signal.index]))
    values = [value for value in candidates.tolist() if math.isfinite(value) and signal.is_feasible(value)]
    if not values:
        raise FitError(f"The data do not constrain {signal.parameter.name!r}. Give it limits, or add data.")
    signal = bound_yields_at_zero(attrs.evolve(signal, null=values[0]))
    truths = [signal.best_fit.x, *(signal.observed_profile.fit_at_value(value).x for value in values)]
    tested = range(1, len(truths))
    toys = PooledToys(signal, np.array(truths), tested, options, is_two_sided=True)
    quantiles = [math.sqrt(toys.compute_quantile(column, cl) + TIE_TOLERANCE) for column in tested]

    def compute_excess(value: float) -> float:
        return math.sqrt(_compute_statistic(signal, value)) - float(np.interp(value, values, quantiles))

    return _solve_ends(signal, compute_excess, asymptotic)
