"""Detection of event counts too low for the asymptotic formulae, and parameter limits for their toys."""

import contextlib
import functools
import math

import attrs
import numpy as np

from fitkit.costs.pdf_cost import PDFCost
from fitkit.costs.protocols import ModelTerm, compute_expected_hessian
from fitkit.engine import evaluate_expression
from fitkit.errors import DomainError
from fitkit.fitting.problem import Problem
from fitkit.graph import Array, Parameter
from fitkit.graph.parameter import collect_parameters, find_parameter_index
from fitkit.pdfs import Sum
from fitkit.pdfs.histfactory import Channel
from fitkit.studies.hypothesis_tests.root_finding import find_positive_root
from fitkit.studies.hypothesis_tests.signal_strength import Signal
from fitkit.studies.pseudo_experiments import get_named_values

#: Counts are low if the effective event count is below both thresholds: at the null fit and at the best fit.
_MIN_NULL_COUNT, _MIN_BEST_FIT_COUNT = 10, 50
#: The factor from an estimate of the signal's standard deviation to an overestimate.
_SIGMA_MARGIN = 1.2


def has_low_counts(signal: Signal) -> bool:
    """Return whether there are too few events for the asymptotic formulae.

    HistFactory models with nuisance parameters keep the convention of their formats, which is asymptotic.
    """
    models = [term.model for term in signal.problem.terms if isinstance(term, PDFCost)]
    if not models or (len(signal.problem.free) > 1 and all(isinstance(m, Channel) for m in models)):
        return False
    null_values = signal.null_fit.x if len(signal.problem.free) > 1 else np.array([signal.null])
    is_low_at_null = _is_count_below_threshold(signal, null_values, _MIN_NULL_COUNT)
    return is_low_at_null and _is_count_below_threshold(signal, signal.best_fit.x, _MIN_BEST_FIT_COUNT)


def _is_count_below_threshold(signal: Signal, x: Array, threshold: float) -> bool:
    """Return whether the effective number of events under the signal at `x` is below `threshold`.

    For a count with mean N, the information on an additional signal s is 1 / (N + s). The ratio of the
    information at s = sigma / 2 and at s = sigma therefore defines an effective N for any model.
    """
    problem, strength = signal.problem, signal.parameter

    @functools.cache
    def compute_information(excess: float) -> float:
        values = signal.replace_strength(x, x[signal.index] + excess)
        return sum(
            float(compute_expected_hessian(term, [strength], problem.get_term_values(term, values))[0, 0]) / 2
            for term in problem.terms
            if strength in set(term.own_parameters)
        )

    def has_low_ratio(sigma: float) -> bool:
        threshold_sigma = 0.5 + math.sqrt(0.25 + threshold)
        max_log_ratio = math.log((threshold + threshold_sigma) / (threshold + threshold_sigma / 2))
        return abs(math.log(compute_information(sigma / 2) / compute_information(sigma))) <= max_log_ratio

    def compute_residual(excess: float) -> float:
        return excess**2 * compute_information(excess) - 1

    # The ratio grows with sigma, so an overestimate of sigma usually decides without a root search.
    with contextlib.suppress(DomainError):
        overestimate = _SIGMA_MARGIN * signal.scale
        if -1 < compute_residual(overestimate) < 0:  # At a bound, `signal.scale` is smaller than sigma.
            overestimate = _SIGMA_MARGIN / math.sqrt(compute_information(overestimate))
        if compute_residual(overestimate) >= 0 and has_low_ratio(overestimate):
            return False
    sigma = find_positive_root(compute_residual, signal.scale, 1e-3)
    return math.isinf(sigma) or not has_low_ratio(sigma)


def bound_yields_at_zero(signal: Signal) -> Signal:
    """Set a lower limit of 0 on each yield that is non-negative in the null fit.

    Toys calibrate any statistic, and at low counts the limit avoids slow fits along the domain boundary.
    """
    problem, limits = signal.problem, signal.problem.limits.copy()
    null_values = problem.expand_values(signal.null_fit.x)
    for parameter in _find_yield_factors(problem) - {signal.parameter}:
        index = find_parameter_index(problem.parameters, parameter)
        if limits[index, 0] < 0 <= null_values[index] and limits[index, 1] > 0:
            limits[index, 0] = 0.0
    if np.array_equal(limits, problem.limits):
        return signal
    values = np.clip(problem.values, *limits.T)
    return attrs.evolve(signal, problem=attrs.evolve(problem, values=values, limits=limits))


def _find_yield_factors(problem: Problem) -> set[Parameter]:
    """Find the free parameters at whose value 0 a yield of an extended sum is 0."""
    models = (term.model for term in problem.terms if isinstance(term, ModelTerm))
    yields = [n for m in models if isinstance(m, Sum) and m.extended for n in m.coefficients if not n.axes]
    values, factors = get_named_values(problem), set()
    for expression in yields:
        at = {p: values[p] for p in collect_parameters(expression)}
        free = set(problem.free) & set(at)
        if len(free) == 1 and evaluate_expression(expression, at=at | dict.fromkeys(free, 0.0)) == 0:
            factors |= free
    return factors
