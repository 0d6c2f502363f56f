"""Validation and defaults for the arguments that several studies share."""

import math
from typing import Any

from fitkit.costs.protocols import CovarianceTerm
from fitkit.errors import FitError, InputError
from fitkit.fitting import FitResult
from fitkit.pdfs.sampling import validate_count

#: The probability within one standard deviation of the mean of a Gaussian.
ONE_SIGMA = math.erf(0.5**0.5)
_METHODS = ("auto", "asymptotic", "exact", "toys")
_MAX_SAMPLE_COUNT = 100_000_000


def validate_result(result: Any, caller_name: str) -> FitResult:
    if not isinstance(result, FitResult):
        raise InputError(f"{caller_name} requires a FitResult, but got {result!r:.60}. Call fk.fit first.")
    return result


def validate_sample_count(count: Any, label: str) -> int:
    value = validate_count(count, f"The number of {label}")
    if not 1 <= value <= _MAX_SAMPLE_COUNT:
        raise InputError(f"The number of {label} must be from 1 to {_MAX_SAMPLE_COUNT:,}, but got {count!r}.")
    return value


def validate_method(method: str, allowed_methods: tuple[str, ...] = _METHODS) -> str:
    if not isinstance(method, str) or method not in allowed_methods:
        raise InputError(f"method must be one of {allowed_methods}, but got {method!r}.")
    return method


def reject_weighted_fit(result: FitResult, caller_name: str) -> None:
    """Raise if a term of `result` is not a likelihood. `template_scaling` handles the other sandwiches."""
    problem = result.problem
    if result.is_weighted and any(
        isinstance(term, CovarianceTerm)
        and term.compute_gradient_variance(
            problem.select_free_parameters(term), problem.get_term_values(term, problem.start)
        )
        is not None
        for term in problem.terms
    ):
        raise FitError(
            f"{caller_name} requires a true likelihood, but result has a sandwich covariance (weighted data, "
            "a robust loss or a template in a mixture or product). "
            "Use result.errors, MINOS or fk.bootstrap."
        )
