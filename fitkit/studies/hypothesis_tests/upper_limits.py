"""CLs tests and upper limits: the selection of exact sums, asymptotic formulae or toys."""

import math
from typing import Any

from fitkit.errors import FitError, InputError
from fitkit.fitting import FitResult
from fitkit.fitting.intervals import validate_confidence_level
from fitkit.graph import Parameter
from fitkit.graph.expression import is_number
from fitkit.graph.parameter import find_parameter_index
from fitkit.pdfs.sampling import Seed
from fitkit.studies.arguments import validate_method
from fitkit.studies.hypothesis_tests.asymptotic_limits import (
    build_scan_values,
    compute_all_log_cls,
    compute_asymptotic_limit,
)
from fitkit.studies.hypothesis_tests.exact_counting import CountingExperiment, detect_counting_experiment
from fitkit.studies.hypothesis_tests.limit_result import BAND_PROBABILITIES, CLs, UpperLimit, build_curves
from fitkit.studies.hypothesis_tests.low_counts import bound_yields_at_zero, has_low_counts
from fitkit.studies.hypothesis_tests.pooled_toys import ToyOptions
from fitkit.studies.hypothesis_tests.signal_strength import Signal, build_signal
from fitkit.studies.hypothesis_tests.toy_limits import compute_toy_limit, compute_toy_log_cls


def upper_limit(
    result: FitResult,
    name: str | Parameter,
    *,
    cl: float = 0.95,
    null: float = 0.0,
    method: str = "auto",
    toys: int | None = None,
    seed: Seed = 0,
    executor: Any = None,
    progress: bool | None = None,
) -> UpperLimit:
    """Find the strength μ at which CLs = P(q >= observed | μ) / P(q >= observed | null) equals 1 - cl.

    q is the one-sided profile likelihood ratio, with the fitted strength bounded below by `null`. No scan
    range is needed.

    Parameters
    ----------
    result : FitResult
        An unweighted fit.
    name : str or Parameter
        The signal strength.
    cl : float, default 0.95
        The confidence level.
    null : float, default 0
        The strength without a signal.
    method : {"auto", "asymptotic", "exact", "toys"}
        "auto" is "exact" for pure counting, "toys" if fewer than about ten events lie under the signal, and
        otherwise "asymptotic". HistFactory models use "toys" only on request.
    toys, seed, executor, progress : optional
        As in `significance`.

    Returns
    -------
    UpperLimit
        The observed and expected limits, and their CLs curves.

    Raises
    ------
    FitError
        If no value is excluded, the limit exceeds the parameter's upper limit, or another parameter is
        unidentified at `null`.

    Examples
    --------
    >>> import fitkit as fk
    >>> model = (fk.Parameter("signal", 1) + 3) * fk.Uniform(fk.Observable("x", 0, 1))
    >>> round(fk.upper_limit(fk.fit(model, fk.Histogram([0], [0, 1])), "signal").observed, 5)
    2.99573
    """
    method, cl = validate_method(method), validate_confidence_level(cl)
    signal = build_signal(result, name, null, "upper_limit")
    if counting := detect_counting_experiment(signal, method):
        limit = _compute_exact_limit(signal, counting, cl)
    else:
        signal.reject_unidentified_signal(", and compute a limit for each of their values")
        limit = compute_asymptotic_limit(signal, cl)
        if math.isfinite(limit.observed) and (
            method == "toys" or (method == "auto" and has_low_counts(signal))
        ):
            options = ToyOptions(toys, seed, executor, progress)
            limit = compute_toy_limit(bound_yields_at_zero(signal), limit, options)
    if math.isinf(limit.observed):
        raise FitError(
            f"At cl={cl:g}, the data exclude no value of {limit.name!r} in the model's domain. Reduce cl, or "
            "add data."
        )
    parameter_limit = result.problem.limits[find_parameter_index(result.problem.parameters, name), 1]
    if limit.observed > parameter_limit:
        raise FitError(
            f"The upper limit on {limit.name!r} is near {limit.observed:.4g}, beyond the parameter's own "
            f"limit of {parameter_limit:g}. Increase or remove that limit, and fit again."
        )
    return limit


def _compute_exact_limit(signal: Signal, counting: CountingExperiment, cl: float) -> UpperLimit:
    counts = _list_counts(counting)
    limits = [counting.solve_limit(count, 1 - cl) for count in counts]
    values = build_scan_values(signal, limits)
    means = map(counting.compute_mean, values)
    log_cls = [[counting.compute_log_cls(count, mean) for count in counts] for mean in means]
    return UpperLimit(
        signal.parameter, cl, "exact", limits[0], tuple(limits[1:]), build_curves(values, log_cls)
    )


def _list_counts(counting: CountingExperiment) -> list[float]:
    """List the observed count, and then the background count of each band."""
    return [counting.observed_count, *map(counting.compute_quantile, BAND_PROBABILITIES)]


def compute_cls(
    result: FitResult,
    name: str | Parameter,
    value: float,
    *,
    null: float = 0.0,
    method: str = "auto",
    toys: int | None = None,
    seed: Seed = 0,
    executor: Any = None,
    progress: bool | None = None,
) -> CLs:
    """Compute CLs = P(q >= observed | value) / P(q >= observed | null) for one signal strength.

    q is the statistic of `upper_limit`, so CLs is 1 - cl at that limit.

    Parameters
    ----------
    result : FitResult
        An unweighted fit.
    name : str or Parameter
        The signal strength.
    value : float
        The strength to test, at least `null`.
    null, method, toys, seed, executor, progress : optional
        As in `upper_limit`.

    Returns
    -------
    CLs
        The observed value, and the five values expected without a signal.

    Examples
    --------
    >>> import fitkit as fk
    >>> model = (fk.Parameter("signal", 1) + 3) * fk.Uniform(fk.Observable("x", 0, 1))
    >>> round(fk.compute_cls(fk.fit(model, fk.Histogram([0], [0, 1])), "signal", 2).observed, 5)  # exp(-2)
    0.13534
    """
    method, signal = validate_method(method), build_signal(result, name, null, "compute_cls")
    label, relative_error = signal.parameter.name, 0.0
    if not is_number(value) or not null <= value < math.inf:
        raise InputError(f"value must be a finite {label!r} >= null={null:g}, but got {value!r}.")
    if not signal.is_feasible(value := float(value)):
        raise FitError(f"{label} = {value:g} is outside the model's domain. Test a smaller value.")
    if counting := detect_counting_experiment(signal, method):
        method, mean = "exact", counting.compute_mean(value)
        log_cls = [counting.compute_log_cls(count, mean) for count in _list_counts(counting)]
    else:
        signal.reject_unidentified_signal(", and compute CLs for each of their values")
        method = ("toys" if has_low_counts(signal) else "asymptotic") if method == "auto" else method
        if method == "toys" and value > null:
            options = ToyOptions(toys, seed, executor, progress)
            table, errors = compute_toy_log_cls(bound_yields_at_zero(signal), [signal.null, value], options)
            log_cls, relative_error = table[1].tolist(), float(errors[1])
        else:
            log_cls = compute_all_log_cls(signal, value)
    observed, *expected = (math.exp(min(entry, 0.0)) for entry in log_cls)
    return CLs(label, value, method, observed, tuple(expected), relative_error * observed)
