"""The unnormalised log posterior of a fit, for a sampler or for quadrature."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fitkit.costs.protocols import compute_residuals, get_residual_std
from fitkit.errors import FitError, InputError
from fitkit.fitting import FitResult
from fitkit.graph import Array
from fitkit.graph.parameter import find_parameter_index
from fitkit.pdfs.sampling import Seed, create_generator, validate_count
from fitkit.studies.arguments import reject_weighted_fit, validate_result
from fitkit.studies.template_scaling import compute_likelihood_power


class LogProbability:
    """ln(likelihood × priors) as a picklable function of an array of the free parameters, as emcee requires.

    It is -inf outside the parameter limits and the model's domain. For points without errors, the residual
    standard deviation σ is marginalised with the prior 1 / σ.

    Parameters
    ----------
    result : FitResult
        An unweighted fit.
    priors : mapping, optional
        A SciPy distribution or an unnormalised density function by parameter. The default prior is flat.

    Attributes
    ----------
    names : tuple of str
        The free parameters, in the order of the array.

    Examples
    --------
    >>> import fitkit as fk
    >>> a = fk.Parameter("a", 1, limits=(0, None))
    >>> log_probability = fk.LogProbability(fk.fit(fk.Constraint(a, 2, 1)))
    >>> log_probability.names, log_probability([4.0]), log_probability([-1.0])
    (('a',), -2.0, -inf)
    """

    def __init__(self, result: FitResult, priors: Mapping[Any, Any] | None = None) -> None:
        reject_weighted_fit(validate_result(result, "A posterior"), "A posterior")
        self.problem, self.names = result.problem, result.free
        self._likelihood_power = compute_likelihood_power(result)
        if not isinstance(priors, Mapping | None):
            raise InputError(f"priors must map parameters to prior densities, but got {priors!r:.60}.")
        self.priors = {
            find_parameter_index(self.problem.free, key): prior for key, prior in (priors or {}).items()
        }
        for index, prior in self.priors.items():
            if not (hasattr(prior, "logpdf") or callable(prior)):
                raise InputError(
                    f"priors[{self.names[index]!r}] must be a function or a distribution, but got {prior!r}."
                )
        errors = np.array([result.errors[name] for name in self.names])
        #: The approximate width of the likelihood in each parameter.
        self.scales = np.where(errors > 0, errors, np.abs(self.problem.start) + (self.problem.start == 0))
        #: The terms whose residual standard deviation is marginalised.
        self.unknown_error_terms = [term for term in self.problem.terms if get_residual_std(term) is not None]

    def __call__(self, values: ArrayLike) -> float:
        x = np.asarray(values, dtype=float)
        if x.shape != (len(self.names),):
            raise InputError(
                f"values must have one element for each of {self.names}, but has shape {x.shape}."
            )
        if not self.problem.bounds.is_within_bounds(x):
            return -math.inf
        log_prior = sum(self._compute_log_prior(index, float(x[index])) for index in self.priors)
        return log_prior - self._compute_cost(x) / 2 if log_prior > -math.inf else log_prior

    def __repr__(self) -> str:
        names = [self.names[index] for index in self.priors]
        return f"<LogProbability of {self.names}, with {f'priors on {names}' if names else 'flat priors'}>"

    def _compute_cost(self, x: Array) -> float:
        """Compute the cost. Marginalising σ of N points without errors replaces their chi2 by N ln chi2."""
        cost = self._likelihood_power * self.problem.compute_cost(x)
        for term in self.unknown_error_terms if math.isfinite(cost) else ():
            residuals = compute_residuals(term, self.problem.get_term_values(term, x))
            chi2 = float(residuals @ residuals)
            cost += len(residuals) * math.log(chi2) - chi2
        return cost

    def _compute_log_prior(self, index: int, value: float) -> float:
        prior = self.priors[index]
        with np.errstate(all="ignore"):
            is_distribution = hasattr(prior, "logpdf")
            log_prior = float(prior.logpdf(value) if is_distribution else np.log(prior(np.float64(value))))
        if math.isnan(log_prior):
            raise InputError(
                f"priors[{self.names[index]!r}] is negative or NaN at {value:g}. Set limits that exclude it."
            )
        # A pole, such as that of 1 / x at a limit, is a single point and has no probability mass.
        return log_prior if log_prior < math.inf else -math.inf

    def walkers(self, count: int, seed: Seed = None) -> Array:
        """Draw initial positions for an ensemble sampler from a narrow Gaussian around the fitted values.

        Parameters
        ----------
        count : int
            The number of walkers.
        seed : int or numpy.random.Generator, optional
            The random seed.

        Returns
        -------
        ndarray of shape (count, len(names))
            Positions at which the log probability is finite.

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.LogProbability(fk.fit(fk.Constraint(fk.Parameter("a"), 2, 1))).walkers(8, seed=1).shape
        (8, 1)
        """
        rng, start, positions = create_generator(seed), self.problem.start, []
        # scale_factor=3.0 is the fallback for priors that exclude the fitted values.
        for scale_factor in np.repeat([0.1, 3.0], 100 * validate_count(count, "The number of walkers")):
            x = rng.normal(start, scale_factor * self.scales)
            x = np.where(x < self.problem.bounds.low, 2 * start - x, x)
            if self(x) > -math.inf:
                positions.append(x)
            if len(positions) == count:
                return np.array(positions)
        raise FitError(
            f"Only {len(positions)} of count={count} positions near the fitted {self.names} have a non-zero "
            "posterior. Check the support of the priors."
        )
