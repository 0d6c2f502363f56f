"""The posterior of one or two parameters, with its means, covariance and credible intervals."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fitkit.errors import FitError, InputError
from fitkit.estimates import Covariance, Estimate
from fitkit.estimates.covariance import set_read_only
from fitkit.fitting import FitResult
from fitkit.fitting.intervals import validate_confidence_level
from fitkit.graph import Array, Parameter
from fitkit.graph.parameter import ByName
from fitkit.pdfs.sampling import validate_count
from fitkit.studies.arguments import ONE_SIGMA
from fitkit.studies.bayesian.log_probability import LogProbability
from fitkit.studies.bayesian.marginalisation import MarginalIntegral, marginalise_posterior
from fitkit.studies.bayesian.modes import find_modes


@attrs.frozen(eq=False, repr=False)
class Marginal:
    """The marginal posterior density of one parameter.

    Attributes
    ----------
    parameter : Parameter
        The parameter.
    values, density : ndarray
        Ascending values of the parameter, and the normalised density at each.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.posterior(fk.fit(fk.Constraint(fk.Parameter("a"), 5, 2))).marginals["a"]
    <Posterior density of 'a'>
    """

    parameter: Parameter
    values: Array
    density: Array

    @functools.cached_property
    def _cdf(self) -> Array:
        integrals = np.append(0.0, np.cumsum(np.diff(self.values) * (self.density[1:] + self.density[:-1])))
        return np.asarray(integrals / integrals[-1])

    def quantile(self, share: float) -> float:
        """Invert the cumulative distribution. The quantile at 0.95 is a Bayesian upper limit.

        Parameters
        ----------
        share : float
            The cumulative probability, between 0 and 1.

        Returns
        -------
        float
            The value below which the posterior has that probability.

        Examples
        --------
        >>> import fitkit as fk
        >>> model = (fk.Parameter("s", 1, limits=(0, None)) + 3) * fk.Uniform(fk.Observable("x", 0, 1))
        >>> round(fk.posterior(fk.fit(model, fk.Histogram([0], [0, 1]))).marginals["s"].quantile(0.95), 3)
        2.996
        """
        return float(np.interp(validate_confidence_level(share), self._cdf, self.values))

    def interval(self, cl: float = ONE_SIGMA, *, shortest: bool = False) -> tuple[float, float]:
        """Compute a credible interval.

        Parameters
        ----------
        cl : float, default 0.6827
            The probability inside the interval.
        shortest : bool, default False
            Whether to return the shortest interval instead of the one with equal tail probabilities.

        Returns
        -------
        tuple of float
            The lower and upper bounds.

        Examples
        --------
        >>> import fitkit as fk
        >>> marginal = fk.posterior(fk.fit(fk.Constraint(fk.Parameter("a"), 5, 2))).marginals["a"]
        >>> [round(bound, 2) for bound in marginal.interval(0.95)]
        [1.08, 8.92]
        """
        alpha = 1 - validate_confidence_level(cl)
        lower_tails = np.linspace(0, alpha, 2001) if shortest else np.array([alpha / 2])
        low, high = (np.interp(levels, self._cdf, self.values) for levels in (lower_tails, lower_tails + cl))
        index = np.argmin(high - low)
        return float(low[index]), float(high[index])

    def __repr__(self) -> str:
        return f"<Posterior density of {self.parameter.name!r}>"


class Posterior(Estimate):
    """The posterior of one or two parameters, with the means as `values`. Returned by `posterior`.

    Parameters
    ----------
    means : mapping of str to float
        The posterior means.
    covariance : Covariance
        The posterior covariance.
    mode : mapping of str to float
        The maximum of the posterior. With flat priors it is the maximum-likelihood estimate.
    marginals : sequence of Marginal
        The marginal densities. The attribute `marginals` has them by name.
    joint_density : callable
        Returns the normalised density on the grid of two arrays of values.

    Examples
    --------
    >>> import fitkit as fk
    >>> posterior = fk.posterior(fk.fit(fk.Constraint(fk.Parameter("a"), 5, 2)))
    >>> round(posterior.values["a"], 3), round(posterior.errors["a"], 3)
    (5.0, 2.0)
    """

    def __init__(
        self,
        means: Mapping[str, float],
        covariance: Covariance,
        mode: Mapping[str, float],
        marginals: Sequence[Marginal],
        joint_density: Callable[[Array, Array], Array],
    ) -> None:
        super().__init__(means, covariance)
        self.mode = ByName(mode.items())
        self.marginals = ByName(zip(self.names, marginals, strict=True))
        self._joint_density = joint_density
        self.record_blind_parameters(marginal.parameter for marginal in marginals)

    def interval(
        self, name: str | Parameter, cl: float = ONE_SIGMA, *, shortest: bool = False
    ) -> tuple[float, float]:
        """Compute a credible interval of one parameter.

        Parameters
        ----------
        name : str or Parameter
            The parameter.
        cl, shortest : optional
            As in `Marginal.interval`.

        Returns
        -------
        tuple of float
            The lower and upper bounds.

        Examples
        --------
        >>> import fitkit as fk
        >>> posterior = fk.posterior(fk.fit(fk.Constraint(fk.Parameter("a"), 5, 2)))
        >>> [round(bound, 2) for bound in posterior.interval("a")]
        [3.0, 7.0]
        """
        return self.marginals[name].interval(cl, shortest=shortest)

    def grid(self, points: int = 61) -> tuple[Array, Array, Array]:
        """Evaluate the joint density of two parameters over their central 99.95% intervals.

        Parameters
        ----------
        points : int, default 61
            The number of values of each parameter.

        Returns
        -------
        first, second, density : ndarray
            The values of each parameter, and the density with one row per value of the first.

        Examples
        --------
        >>> import fitkit as fk
        >>> result = fk.fit(fk.Constraint([fk.Parameter("a"), fk.Parameter("b")], [0, 0], [1, 1]))
        >>> float(fk.posterior(result).grid(3)[2][1, 1].round(2))
        0.16
        """
        if len(self.names) != 2:
            raise FitError(f"grid requires two parameters, but got one. Use marginals[{self.names[0]!r}].")
        count = validate_count(points, "The number of points")
        first, second = (np.linspace(*m.interval(0.9995), count) for m in self.marginals.values())
        return first, second, self._joint_density(first, second)

    def format_table(self) -> tuple[list[str], list[list[str]]]:
        """Return the header and the rows of the printed table as strings."""
        extras = [[f"{self.mode[n]:.6g}", "{:.6g} to {:.6g}".format(*self.interval(n))] for n in self.names]
        rows = [row + cells for row, cells in zip(super().format_table()[1], extras, strict=True)]
        return ["parameter", "mean", "deviation", "mode", "central 68%"], rows


def posterior(result: FitResult, priors: Mapping[Any, Any] | None = None) -> Posterior:
    """Compute p(θ | data) ∝ L(θ) π(θ) for one or two free parameters by adaptive quadrature over all modes.

    For more parameters, pass `LogProbability` to a sampler.

    Parameters
    ----------
    result : FitResult
        A converged, unweighted fit with one or two free parameters.
    priors : mapping, optional
        A SciPy distribution or a density function by parameter. The default is flat between the limits.

    Returns
    -------
    Posterior
        The means, covariance, mode and marginal densities.

    Raises
    ------
    FitError
        If the posterior cannot be normalised, or has more than 8 modes.

    Examples
    --------
    >>> import fitkit as fk
    >>> model = fk.Parameter("n", 1, limits=(0, None)) * fk.Uniform(fk.Observable("x", 0, 1))
    >>> posterior = fk.posterior(fk.fit(model, [0.2, 0.5, 0.7]))
    >>> round(posterior.mode["n"], 4), round(posterior.values["n"], 4), round(posterior.errors["n"], 4)
    (3.0, 4.0, 2.0)
    """
    probability = LogProbability(result, priors)
    if len(result.free) not in (1, 2):
        raise InputError(
            f"posterior integrates over one or two free parameters, but result has {list(result.free)}. "
            "Fix the others, or sample fk.LogProbability(result) with emcee."
        )
    result.create_profiler(*result.free)  # raises FitError unless result is at a minimum
    modes, names = find_modes(probability), probability.names
    integrals = [marginalise_posterior(probability, modes, index) for index in range(len(names))]
    marginals = [
        Marginal(parameter, set_read_only(integral.values), set_read_only(integral.density))
        for parameter, integral in zip(result.problem.free, integrals, strict=True)
    ]
    return Posterior(
        {name: integral.mean for name, integral in zip(names, integrals, strict=True)},
        _build_covariance(integrals),
        dict(zip(names, modes[0].tolist(), strict=True)),
        marginals,
        functools.partial(_evaluate_joint_density, probability, integrals[-1].log_normalisation),
    )


def _build_covariance(integrals: Sequence[MarginalIntegral]) -> Covariance:
    """Build the 1×1 or 2×2 covariance. The off-diagonal element is the mean of the integrals' estimates."""
    errors, size = np.array([integral.std for integral in integrals]), len(integrals)
    correlation = np.clip(np.mean([integral.covariance for integral in integrals]) / errors.prod(), -1, 1)
    factor = np.array([[1, 0], [correlation, math.sqrt(1 - correlation**2)]])[:size, :size]
    return Covariance.from_factor(errors[:, None] * factor)


def _evaluate_joint_density(
    probability: LogProbability, log_norm: float, first: Array, second: Array
) -> Array:
    return np.asarray(np.exp([[probability([a, b]) - log_norm for b in second] for a in first]))
