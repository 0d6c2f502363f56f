"""Conversion of one toy or resample to its row in a study, by a fit or by a user's estimator."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fitkit.costs.protocols import get_residual_std
from fitkit.errors import InputError
from fitkit.estimates import Estimate
from fitkit.estimates.hessian_operator import MIN_OPERATOR_SIZE
from fitkit.fitting import FitResult
from fitkit.fitting.batch import Batch, Terms
from fitkit.fitting.covariances import compute_gradient_variance
from fitkit.fitting.problem import Problem
from fitkit.graph import Array
from fitkit.graph.parameter import get_name
from fitkit.studies.batch import split_experiments
from fitkit.studies.pseudo_experiments import count_rows, fit_experiment

#: The name of the estimate if an estimator returns a scalar.
_SCALAR_NAME = "estimate"


class Outcome(NamedTuple):
    """One row of a study. `names` is empty if the estimator raised an exception."""

    names: tuple[str, ...]
    values: Array
    errors: Array
    valid: bool
    message: str = ""
    minimum: float = math.nan
    entries: float = math.nan
    #: The MINOS offsets: the lower ones in row 0, and the upper ones in row 1.
    offsets: Array | None = None


def convert_error(error: Exception) -> Outcome:
    return Outcome((), np.zeros(0), np.zeros(0), False, f"{type(error).__name__}: {error}")


def convert_estimate(estimate: Any, minos: bool = False) -> Outcome:
    """Convert the return value of an estimator to an `Outcome`."""
    if isinstance(estimate, Estimate):
        names = _list_fitted_names(estimate) if isinstance(estimate, FitResult) else estimate.free
        valid = estimate.valid
        values, errors = (
            np.array([column[n] for n in names]) for column in (estimate.values, estimate.errors)
        )
        if not isinstance(estimate, FitResult):
            return Outcome(names, values, errors, valid)
        offsets = None
        is_continuous = np.isin(names, estimate.free)
        errors = np.where(is_continuous, errors, math.nan)
        if minos and valid:
            offsets = np.full((2, len(names)), math.nan)
            for index in np.flatnonzero(is_continuous).tolist():
                interval = estimate.minos(names[index])
                offsets[:, index] = interval.lower, interval.upper
        message = "" if valid else estimate.message
        return Outcome(names, values, errors, valid, message, estimate.minimum, estimate.entries, offsets)
    by_name = estimate if isinstance(estimate, Mapping) else {_SCALAR_NAME: estimate}
    values, errors = (
        np.array([_extract_value_and_error(entry) for entry in by_name.values()]).reshape(-1, 2).T
    )
    valid = bool(np.isfinite(values).all())
    message = "" if valid else "The estimate is not finite."
    return Outcome(tuple(map(get_name, by_name)), values, errors, valid, message)


def _list_fitted_names(result: FitResult) -> tuple[str, ...]:
    """Return the free parameters. With discrete profiles: the indices, and those of all their candidates."""
    problem = result.problem.release_suspended()
    optional = {
        parameter
        for index, count in problem.candidate_counts.items()
        for candidate in range(count)
        for parameter in set(problem.free).difference(problem.select_candidates({index: candidate}).free)
    }
    return tuple(p.name for p in problem.free if p not in optional or p in problem.candidate_counts)


def _extract_value_and_error(estimate: Any) -> tuple[float, float]:
    if hasattr(estimate, "value") and hasattr(estimate, "error"):
        estimate = estimate.value, estimate.error
    try:
        value, error = estimate if isinstance(estimate, tuple) else (estimate, math.nan)
        if np.ndim(value) == np.ndim(error) == 0:
            return float(value), float(error)
    except TypeError, ValueError:
        pass
    raise InputError(
        "estimator must return a number, a pair (value, error), a mapping from names to those, or a "
        f"result, but returned {estimate!r:.60}."
    )


def run_estimator(estimator: Callable[[Any], Any], data: Any, minos: bool = False) -> Outcome:
    """Call `estimator(data)`. A numerical exception gives an invalid outcome; any other one propagates."""
    try:
        estimate = estimator(data)
        if isinstance(estimate, FitResult):
            return convert_estimate(estimate, minos)
    except (ValueError, ArithmeticError, RuntimeError) as error:
        return convert_error(error)
    return convert_estimate(estimate)


def fit_samples(
    problem: Problem, experiments: Iterable[Terms], get_reference: Callable[[], Problem], minos: bool = False
) -> list[Outcome]:
    """Fit `problem` to each experiment: in batches where possible, and otherwise individually.

    `get_reference` returns the fit of a typical experiment, which is the same for all chunks of a study.
    """
    outcomes = []
    for group in split_experiments(experiments):
        batched = (
            _fit_batch(problem, group, get_reference)
            if not minos and _can_fit_batch(problem, group[0])
            else {}
        )
        outcomes += [
            batched.get(index) or run_estimator(fit_experiment, problem.replace_terms(terms), minos)
            for index, terms in enumerate(group)
        ]
    return outcomes


def _can_fit_batch(problem: Problem, terms: Terms) -> bool:
    """Return whether the covariance is 2 H⁻¹ with an exact Hessian H that is small enough to be dense."""
    if len(problem.free) >= MIN_OPERATOR_SIZE or problem.selection is not None:
        return False
    if problem.has_derivative_discontinuities or not (problem.has_exact_derivatives and problem.free):
        return False
    if any(get_residual_std(term) is not None for term in terms):
        return False
    try:
        return compute_gradient_variance(problem.replace_terms(terms), problem.start)[0] is None
    except InputError:
        return False


def _fit_batch(
    problem: Problem, experiments: Sequence[Terms], get_reference: Callable[[], Problem]
) -> dict[int, Outcome]:
    """Return the outcomes, by index, of the experiments whose batched fit equals their individual fit."""
    indices, minima, errors = Batch(problem, experiments).fit_regular_experiments(get_reference)
    names = tuple(parameter.name for parameter in problem.free)
    return {
        index: Outcome(names, values, row_errors, True, "", cost, count_rows(experiments[index]))
        for index, values, row_errors, cost in zip(
            indices, minima.x, errors, minima.value.tolist(), strict=True
        )
    }
