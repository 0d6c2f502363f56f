"""The pre-fit covariance from the constraints, and the pulls of constrained parameters."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fitkit.costs import Constraint, CostFunction, PoissonConstraint
from fitkit.costs.evaluation import Objective
from fitkit.errors import FitError, import_extra
from fitkit.estimates import Covariance, Estimate, Measurement
from fitkit.estimates.block_factor import BlockFactor, Factor, expand_rows
from fitkit.estimates.formatting import Tabular
from fitkit.estimates.hessian_operator import HessianOperator
from fitkit.fitting import FitResult
from fitkit.graph.parameter import ByName, resolve_values
from fitkit.studies.arguments import validate_result
from fitkit.studies.systematics import collect_priors

#: Below this eigenvalue of the information, scaled to a unit diagonal, a direction is unconstrained.
_MIN_EIGENVALUE = 1e-10


def compute_prefit_estimate(cost: CostFunction) -> Estimate:
    """Return the current values, with the pseudo-inverse of the constraints' information as covariance."""
    parameters = cost.parameters
    terms = [
        _build_asimov_constraint(term)
        for term in cost.terms
        if isinstance(term, Constraint | PoissonConstraint) and not all(p.fixed for p in term.own_parameters)
    ]
    constrained = {parameter for term in terms for parameter in term.own_parameters if not parameter.fixed}
    free = [parameter for parameter in parameters if parameter in constrained]
    factor: Factor = np.zeros((0, 1))
    if free:
        hessian = Objective(terms, parameters, free).compute_expansion(resolve_values(parameters)).hessian
        factor = _invert_hessian(HessianOperator.from_dense(hessian))
    factor = expand_rows(factor, np.array([p in constrained for p in parameters], dtype=bool))
    covariance = Covariance.from_factor(factor, [parameter.name for parameter in parameters])
    return Estimate({p: p.value for p in parameters}, covariance).record_blind_parameters(parameters)


def _build_asimov_constraint(term: Constraint | PoissonConstraint) -> Constraint | PoissonConstraint:
    """Return `term` for a measurement that equals its expectation, whose Hessian is the expected one."""
    asimov = term.remeasured(None, None)
    if isinstance(term, PoissonConstraint) and not asimov.mean.all():
        # The Hessian for a count of 0 is 0, although the information is infinite, so this raises.
        term.compute_positive_expectations(resolve_values(term.own_parameters))
    return asimov


def _invert_hessian(hessian: HessianOperator) -> BlockFactor:
    """Return a factor of the pseudo-inverse of `hessian` / 2. Only its coupled rows are decomposed."""
    diagonal, size = hessian.diagonal(), len(hessian)
    errors = np.sqrt(2 / np.where(diagonal > 0, diagonal, np.inf))
    probe = np.cos(np.arange(size)) * errors  # Its entries are incommensurate, so couplings do not cancel.
    is_coupled = hessian.multiply_vector(probe) != diagonal * probe
    basis = errors[:, None] * (np.arange(size)[:, None] == np.flatnonzero(is_coupled))
    eigenvalues, eigenvectors = np.linalg.eigh(basis.T @ hessian.multiply_vector(basis) / 2)
    dense = basis @ eigenvectors / np.sqrt(np.where(eigenvalues > _MIN_EIGENVALUE, eigenvalues, np.inf))
    return BlockFactor.from_dense(dense).add_variances(np.where(is_coupled, 0.0, errors**2))


def fix_errorless_parameters(estimate: Estimate) -> Estimate:
    """Set the NaN error of each parameter on a limit to 0. The other errors already treat it as fixed."""
    if not isinstance(estimate, FitResult) or not estimate.valid:
        return estimate
    rows = [estimate.names.index(name) for name in estimate.at_limit if np.isnan(estimate.errors[name])]
    if not rows:
        return estimate
    factor = np.array(estimate.covariance.factor)
    factor[rows] = 0.0
    covariance = Covariance.from_factor(factor, estimate.names)
    return Estimate(estimate.values, covariance).record_blind_parameters(estimate.parameters)


class NuisancePulls(Tabular, ByName[Measurement]):
    """A mapping from constrained parameters to their pull and its error, in units of the constraint's width.

    Parameters
    ----------
    pulls : mapping of str to Measurement
        The pull of each parameter.
    parameter_labels : mapping of str to str, optional
        The text that replaces a name in plots.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.NuisancePulls({"jes": fk.Measurement(0.5, 0.8)})
    parameter   pull  error
    -----------------------
    jes        +0.50   0.80
    """

    def __init__(
        self, pulls: Mapping[str, Measurement], parameter_labels: Mapping[str, str] = frozendict()
    ) -> None:
        super().__init__(pulls.items())
        self.parameter_labels = dict(parameter_labels)

    def to_pandas(self) -> Any:
        """Convert to a pandas data frame.

        Returns
        -------
        pandas.DataFrame
            One row per parameter, with the columns "pull" and "error".

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.NuisancePulls({"jes": fk.Measurement(0.5, 0.8)}).to_pandas()["pull"].tolist()
        [0.5]
        """
        rows = [(pull.value, pull.error) for pull in self.values()]
        frame = import_extra("pandas", "to_pandas").DataFrame(rows, list(self), ["pull", "error"])
        return frame.rename_axis("name")

    def _format_table(self) -> tuple[list[str], list[list[str]]]:
        rows = [[name, f"{pull.value:+.2f}", f"{pull.error:.2f}"] for name, pull in self.items()]
        return ["parameter", "pull", "error"], rows


def compute_nuisance_pulls(result: FitResult) -> NuisancePulls:
    """Compute (fitted - measured) / width for each free parameter that has its own constraint.

    For a log-normal constraint the pull is that of the logarithm, and for a Poisson constraint the width is
    √observed. An error well below 1 means that the data constrain the parameter.

    Parameters
    ----------
    result : FitResult
        A valid fit.

    Returns
    -------
    NuisancePulls
        The pulls by parameter, without blind ones.

    Examples
    --------
    >>> import fitkit as fk
    >>> shift = fk.Parameter("shift")
    >>> x = fk.Observable("x", -10, 10)
    >>> result = fk.fit(fk.Gaussian(x, shift, 1).constrained(fk.Constraint(shift, 0, 1)), [2.0])
    >>> fk.compute_nuisance_pulls(result)["shift"]
    1.00 ± 0.71
    """
    if not validate_result(result, "compute_nuisance_pulls").valid:
        raise FitError(f"compute_nuisance_pulls requires a valid fit, but this one is not: {result.message}")
    priors = collect_priors(result)
    pulls = {n: Measurement(priors[n].pull, priors[n].error_ratio) for n in result.free if n in priors}
    return NuisancePulls(pulls, result.parameter_labels)
