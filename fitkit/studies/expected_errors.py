"""The expected sensitivity of an experiment: the Fisher information and Asimov data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fitkit.errors import FitError
from fitkit.estimates import Covariance, Estimate
from fitkit.estimates.covariance import set_read_only
from fitkit.fitting.covariances import compute_expected_point
from fitkit.fitting.curvature import analyse_hessian
from fitkit.fitting.problem import Problem
from fitkit.fitting.template_errors import find_terms_with_shared_simulations
from fitkit.graph import Array, At
from fitkit.studies.pseudo_experiments import (
    PseudoExperiment,
    Source,
    build_problem,
    get_named_values,
    resample_terms,
)
from fitkit.studies.template_scaling import compute_total_variance


class FisherInformation(Estimate):
    """The true values with the Cramér-Rao covariance I⁻¹, the minimum for an unbiased estimator.

    Returned by `fisher_information`.

    Parameters
    ----------
    values : mapping of str to float
        The true values of all parameters.
    covariance : Covariance
        I⁻¹, with zero variance for fixed parameters.
    free : sequence of str
        The names of the free parameters.
    matrix : ndarray
        I = E[∇ln L ∇ln Lᵀ], with rows and columns in the order of `free`.

    Examples
    --------
    >>> import fitkit as fk
    >>> model = fk.Parameter("n", 400.0) * fk.Uniform(fk.Observable("x", 0, 1))
    >>> information = fk.fisher_information(model)
    >>> information.free, information.matrix, round(information.errors["n"], 6)
    (('n',), array([[0.0025]]), 20.0)
    """

    def __init__(
        self, values: Mapping[str, float], covariance: Covariance, free: Sequence[str], matrix: Array
    ) -> None:
        super().__init__(values, covariance)
        self._free, self.matrix = tuple(free), set_read_only(matrix)

    @property
    def free(self) -> tuple[str, ...]:
        """The names of the free parameters."""
        return self._free

    def format_summary(self) -> list[str]:
        """Return the lines that are printed above the table."""
        return ["Expected errors, from the Fisher information."]


def _compute_shared_hessian(problem: Problem) -> Array:
    """Compute 2 H Var(gradient)⁻¹ H on Asimov data, in which a template that terms share counts once."""
    asimov = problem.replace_terms(resample_terms(problem.terms, get_named_values(problem), None))
    point, variance = asimov.evaluate_point(asimov.start), compute_total_variance(asimov, asimov.start)
    scales = np.outer(point.diagonal_scale, point.diagonal_scale)
    return np.asarray(
        2 * point.dense_hessian @ (np.linalg.pinv(variance / scales) / scales) @ point.dense_hessian
    )


def compute_information(problem: Problem) -> FisherInformation:
    """Compute the Fisher information of `problem` at its start values."""
    names = [parameter.name for parameter in problem.free]
    if not names:
        raise FitError(
            "The Fisher information requires a free parameter, but all of "
            f"{[p.name for p in problem.parameters]} are fixed. Release one."
        )
    point = compute_expected_point(problem, problem.start)
    if find_terms_with_shared_simulations(problem.terms):
        point = point._replace(hessian=_compute_shared_hessian(problem), hessian_factor=None)
    curvature = analyse_hessian(point, problem.get_resolution(point))
    if not curvature.is_positive_definite:
        singular = [name for name, row in zip(names, curvature.factor, strict=True) if np.isnan(row).any()]
        raise FitError(f"The Fisher information is singular in {singular}. Fix or constrain some of them.")
    factor = np.zeros((len(problem.parameters), curvature.factor.shape[1]))
    factor[problem.is_free] = curvature.factor
    values, covariance = get_named_values(problem), Covariance.from_factor(factor)
    return FisherInformation(values, covariance, names, point.dense_hessian / 2).record_blind_parameters(
        problem.parameters
    )


def fisher_information(
    model: Source, *, events: Any = None, at: At = None, ranges: Any = None
) -> FisherInformation:
    """Compute the expected information I = E[∇ln L ∇ln Lᵀ] and the covariance I⁻¹, constraints included.

    Parameters
    ----------
    model : PDF, CostFunction or FitResult
        The experiment. A cost or a result also defines its bins, points and fit ranges.
    events : int or mapping, optional
        The number of events. Required for a PDF without yields.
    at : mapping or Estimate, optional
        The true parameter values. The default is the values of `model`.
    ranges : optional
        The fit ranges of an extended PDF, as in `fit`.

    Returns
    -------
    FisherInformation
        I as `matrix`, with the errors and covariance that follow from it.

    Raises
    ------
    FitError
        If no parameter is free, or I is singular.

    Examples
    --------
    >>> import fitkit as fk
    >>> t, tau = fk.Observable("t", 0, 1000), fk.Parameter("tau", 2.0)
    >>> round(fk.fisher_information(fk.Exponential(t, -1 / tau), events=400).errors["tau"], 6)
    0.1
    """
    return compute_information(build_problem(model, at, events, ranges))


def asimov(model: Source, *, events: Any = None, at: At = None, ranges: Any = None) -> PseudoExperiment:
    """Build the cost for Asimov data, in which every measurement equals its expectation.

    The fit of this cost gives the median significance and limit.

    Parameters
    ----------
    model : PDF, CostFunction or FitResult
        The experiment.
    events, at, ranges : optional
        As in `fisher_information`.

    Returns
    -------
    CostFunction
        The cost, with the Asimov data as its `data`.

    Examples
    --------
    >>> import fitkit as fk
    >>> x, signal = fk.Observable("x", 0, 1), fk.Parameter("signal", 200)
    >>> round(fk.significance(fk.fit(fk.asimov((signal + 100) * fk.Uniform(x))), "signal").z, 3)
    16.099
    """
    problem = build_problem(model, at, events, ranges)
    return PseudoExperiment(resample_terms(problem.terms, get_named_values(problem), None))
