"""The immutable result of a fit, with its intervals, scans and tests."""

import math
from typing import overload

import attrs
import numpy as np
from numpy.typing import ArrayLike

from fitkit.errors import FitError
from fitkit.estimates.covariance import set_read_only
from fitkit.fitting import scans
from fitkit.fitting.goodness import GoodnessOfFit, compute_goodness_of_fit
from fitkit.fitting.intervals import Interval, Intervals
from fitkit.fitting.local_minimisation import classify_start
from fitkit.fitting.profiling import Profiler, compute_sigma_step
from fitkit.fitting.result_state import ResultState
from fitkit.fitting.scans import Contour, Profile
from fitkit.graph import Parameter
from fitkit.graph.parameter import ByName, find_parameter_index, get_name
lazy from fitkit.fitting.envelope_profiling import EnvelopeProfiler
lazy from fitkit.fitting.information_criteria import compute_likelihood_cost, count_observations


class FitResult(ResultState):
    """Fitted values with their covariance and validity, as returned by `fit` and `Fit.migrad`.

    The covariance is 2 H⁻¹ for the Hessian H of the cost, or H⁻¹ Var(gradient) H⁻¹ for weighted data and
    robust losses. Fixed parameters are included, with an error of 0. An undetermined error is NaN. A result
    is immutable: later fits, changes to the parameters and its own scans do not affect it.

    Examples
    --------
    >>> import fitkit as fk
    >>> model = fk.Parameter("n", 1.0) * fk.Uniform(fk.Observable("x", 0, 1))
    >>> result = fk.fit(model, fk.Dataset({"x": [0.2, 0.5, 0.7]}))
    >>> result.valid, result.minos("n")
    (True, n = 3.0 -1.4 +2.1)
    """

    @overload
    def minos(self, name: str | Parameter, /, *, cl: float | None = None) -> Interval: ...
    @overload
    def minos(self, *names: str | Parameter, cl: float | None = None) -> Intervals: ...
    def minos(self, *names: str | Parameter, cl: float | None = None) -> Interval | Intervals:
        """Find where the cost, minimised over all other parameters, has increased by 1 or to the level `cl`.

        For weighted data the increase is scaled by the ratio of the corrected to the uncorrected variance.
        For points without errors, `cl` uses Student's t.

        Parameters
        ----------
        *names : str or Parameter
            The default is all free parameters.
        cl : float, optional
            The confidence level. The default is one standard deviation.

        Returns
        -------
        Interval or Intervals
            One interval for one name, and otherwise a mapping by name.

        Raises
        ------
        LowerMinimumError
            If the search finds a cost below the minimum.

        Examples
        --------
        >>> import fitkit as fk
        >>> result = fk.fit(fk.Constraint(fk.Parameter("a"), 3, 0.5))
        >>> result.minos("a")
        a = 3.00 -0.50 +0.50
        """
        profilers = [self.create_profiler(name) for name in names or self.free]
        intervals = [scans.find_interval(profiler, cl, self._problem) for profiler in profilers]
        return intervals[0] if len(names) == 1 else Intervals((i.name, i) for i in intervals)

    def profile(
        self,
        name: str | Parameter,
        values: ArrayLike | None = None,
        *,
        points: int = 41,
        profiled: bool = True,
    ) -> Profile:
        """Scan the increase of the cost along one parameter.

        Parameters
        ----------
        name : str or Parameter
            A free parameter.
        values : array_like, optional
            The values to scan. The default range is three standard deviations on each side.
        points : int
            The number of values in the default range.
        profiled : bool
            Whether the other parameters are refitted at each value, or fixed at their fitted values.

        Returns
        -------
        Profile

        Examples
        --------
        >>> import fitkit as fk
        >>> result = fk.fit(fk.Constraint(fk.Parameter("a"), 3, 0.5))
        >>> result.profile("a", points=3).rise.round(3)
        array([9., 0., 9.])
        """
        profiler = self._create_scan_profiler(name, profiled)
        parameter = profiler.problem.free[profiler.indices[0]]
        scan_values = scans.select_scan_values(profiler, values, points)
        deltas, minima = scans.compute_profile(profiler, scan_values)
        table = np.where(np.isfinite(deltas)[:, None], self._problem.start, math.nan)
        table[:, slice(None) if profiled else [self.free.index(parameter.name)]] = minima
        fitted_values = ByName(zip(self.free, set_read_only(table).T, strict=True))
        finder = IntervalFinder(self, parameter.name, profiled)
        return Profile(
            parameter, scan_values, deltas, profiled, finder, self.scatter_ndf(name), fitted_values
        )

    def _create_scan_profiler(self, name: str | Parameter, profiled: bool) -> Profiler:
        profiler = self.create_profiler(name)
        if profiled:
            return profiler
        problem = attrs.evolve(
            self._problem, is_free=np.array([p.name == get_name(name) for p in self.parameters])
        )
        return Profiler(problem, classify_start(problem), [0], profiler.one_sigma_delta)

    def contour(
        self,
        first: str | Parameter,
        second: str | Parameter,
        *,
        cl: float | None = None,
        rise: float | None = None,
        points: int = 48,
    ) -> Contour:
        """Trace the joint confidence region of two parameters, minimised over all others.

        For weighted data, the increase in each direction is scaled to the sandwich covariance.

        Parameters
        ----------
        first, second : str or Parameter
            Two different free parameters.
        cl : float, optional
            The probability that the region contains both true values. The default is 68.27%.
        rise : float, optional
            The increase of the cost, instead of `cl`. At 1, the extent in each parameter is its 1σ interval.
        points : int
            The number of rays from the minimum. More points are added where they miss a part of the region.

        Returns
        -------
        Contour

        Examples
        --------
        >>> import fitkit as fk
        >>> cost = fk.Constraint([fk.Parameter("a"), fk.Parameter("b")], [0, 0], [1, 3])
        >>> round(fk.fit(cost).contour("a", "b", cl=0.95).rise, 2)
        5.99
        """
        profiler, ndf = self.create_profiler(first, second), self.scatter_ndf(first, second)
        (i, j), delta_cost = profiler.indices, scans.compute_contour_level(cl, rise, ndf)
        if i == j:
            raise FitError(
                f"contour({get_name(first)!r}, {get_name(second)!r}) needs two different parameters."
            )
        curve = scans.trace_contour(profiler, delta_cost, points)
        parameters = self._problem.free[i], self._problem.free[j]
        return Contour(parameters, self._minimum.point.x[[i, j]], curve, delta_cost, ndf)

    def create_profiler(self, *names: str | Parameter) -> Profiler:
        """Create a `Profiler` that fixes the free parameters `names` and minimises over the others."""
        if not self._minimum.is_converged or self._failure_reason:
            raise FitError(f"A scan needs a converged fit, but: {self.message}")
        for name in names:
            if not self._problem.is_free[index := find_parameter_index(self.parameters, name)]:
                if self._problem.release_suspended().is_free[index]:
                    raise FitError(
                        f"{get_name(name)!r} is the index of a DiscreteProfile, or belongs to a candidate "
                        "that is not selected. Fix the index at the candidate of interest and fit again."
                    )
                raise FitError(f"{get_name(name)!r} is fixed in this fit. Release it and fit again.")
        indices = [find_parameter_index(self._problem.free, name) for name in names]
        ratio = 1.0
        if self._is_weighted:
            ratio = self.errors[names[0]] / compute_sigma_step(self._problem, self._minimum, indices[0])
        profiler_class = EnvelopeProfiler if self._problem.candidate_counts else Profiler
        profiler = profiler_class(self._problem, self._minimum, indices, ratio**2 if ratio > 0 else 1.0)
        if self._is_weighted:
            profiler.sandwich_factor = self.covariance.factor[self._problem.is_free][indices]
        return profiler

    @property
    def aic(self) -> float:
        """Akaike's information criterion, -2 ln L + 2 k for k free parameters. Lower is better.

        -2 ln L is `minimum`, or n ln(RSS / n) for n points without errors. It omits a constant, so compare
        only fits of one kind of cost to the same data. Raises `FitError` if the cost is not a likelihood.

        Examples
        --------
        >>> import fitkit as fk
        >>> round(fk.fit(fk.Parameter("a", 1), fk.Points([0, 1, 2], [2, 3, 4], error=1)).aic, 6)
        4.0
        """
        return self._compute_likelihood_cost("aic") + 2 * len(self.free)

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, -2 ln L + k ln n, with -2 ln L and k as for `aic`.

        n is the number of events, also if they are binned, plus that of points and constraints.

        Examples
        --------
        >>> import fitkit as fk
        >>> round(fk.fit(fk.Parameter("a", 1), fk.Points([0, 1, 2], [2, 3, 4], error=1)).bic, 4)
        3.0986
        """
        cost = self._compute_likelihood_cost("bic")
        return cost + len(self.free) * math.log(count_observations(self._problem))

    def _compute_likelihood_cost(self, caller_name: str) -> float:
        if not self.valid:
            raise FitError(f"{caller_name} needs a valid fit, but: {self.message}")
        cost = compute_likelihood_cost(self._problem, caller_name)
        if self._is_weighted:
            raise FitError(
                f"{caller_name} needs a likelihood, but the cost of a fit with sandwich errors, as for "
                "weighted data, is not one. Compare the models by a bootstrap or on held-out data."
            )
        return cost

    def goodness_of_fit(self) -> GoodnessOfFit:
        """Compute the chi-square or deviance, with its degrees of freedom, p-value and residuals.

        Returns
        -------
        GoodnessOfFit

        Raises
        ------
        FitError
            If the fit has not converged, or a term has no residuals, as an unbinned likelihood.

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.fit(fk.Parameter("a"), fk.Points([0, 1, 2], [2, 3, 4], error=1)).goodness_of_fit().ndf
        2
        """
        if not self._minimum.is_converged:
            raise FitError(f"goodness_of_fit() needs a converged fit, but: {self.message}")
        return compute_goodness_of_fit(self._problem)


@attrs.frozen(eq=False)
class IntervalFinder:
    """Finds the interval of a `Profile` at any level."""

    result: FitResult
    name: str
    profiled: bool

    def __call__(self, cl: float | None) -> Interval:
        profiler = self.result._create_scan_profiler(self.name, self.profiled)
        return scans.find_interval(profiler, cl, self.result.problem)
