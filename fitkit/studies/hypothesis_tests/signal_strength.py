"""A parameter as a signal strength, and the fits to the data with and without the signal."""

import itertools
import math
from functools import cached_property

import attrs
import numpy as np

from fitkit.costs.pdf_cost import PDFCost
from fitkit.errors import FitError, InputError
from fitkit.estimates.validation import Mask
from fitkit.fitting import FitResult
from fitkit.fitting.batch import Terms
from fitkit.fitting.finite_differences import find_sigma_steps
from fitkit.fitting.problem import Problem
from fitkit.fitting.residual_std import compute_residual_std_ndf
from fitkit.graph import Array, Parameter
from fitkit.graph.expression import is_number
from fitkit.graph.parameter import find_parameter_index
from fitkit.studies.arguments import reject_weighted_fit, validate_result
from fitkit.studies.hypothesis_tests.refits import BestFit, ProfileCurve
from fitkit.studies.pseudo_experiments import get_named_values, resample_terms
from fitkit.studies.template_scaling import compute_statistic_scale


@attrs.frozen(eq=False, slots=False)
class Signal:
    """A fit in which one free parameter is a signal strength, with the limits (null, inf)."""

    problem: Problem
    #: The index of the strength among the free parameters.
    index: int
    #: The strength without a signal.
    null: float
    #: The approximate error of the strength, from which root searches start.
    scale: float
    #: The degrees of freedom of the residual variance for points without errors, and otherwise inf.
    residual_ndf: float
    #: Whether the cost has a sandwich covariance, due to shared or sparse templates.
    needs_scaling: bool

    @property
    def parameter(self) -> Parameter:
        return self.problem.free[self.index]

    @property
    def has_event_counts(self) -> bool:
        return any(isinstance(term, PDFCost) for term in self.problem.terms)

    @cached_property
    def observed_profile(self) -> ProfileCurve:
        """The profile for the observed data."""
        return ProfileCurve(self.problem, self.index)

    @cached_property
    def asimov_profile(self) -> ProfileCurve:
        """The profile for Asimov data at the values of `null_fit`."""
        return self.build_asimov_profile(self.null_fit.x)

    def build_asimov_profile(self, free_values: Array) -> ProfileCurve:
        problem = self.problem.replace_terms(self.build_asimov_terms(free_values))
        return ProfileCurve(problem.replace_start(free_values), self.index)

    @cached_property
    def best_fit(self) -> BestFit:
        """The fit with strength >= null."""
        fit = self.observed_profile.fit_all_parameters()
        if not math.isfinite(fit.cost):
            raise FitError(
                f"The fit with {self.parameter.name!r} >= {self.null:g} did not converge. Limit the other "
                "parameters."
            )
        return fit

    @cached_property
    def null_fit(self) -> BestFit:
        """The fit with strength = null."""
        self.best_fit  # noqa: B018  (the fit at null starts from its extrapolation)
        if not self.is_feasible(self.null):
            raise FitError(
                f"The likelihood of the data is 0 at {self.parameter.name} = {self.null:g}. Add a "
                "background, or pass the strength without a signal as null=."
            )
        return self.observed_profile.fit_at_value(self.null)

    @cached_property
    def unidentified_mask(self) -> Mask:
        """The free parameters that do not affect the cost at `null`, such as the mean of a peak."""
        point = self.null_fit.point
        if point is not None and point.hessian.diagonal().all():
            return np.zeros(len(point.x), dtype=bool)
        mask = self.observed_profile.find_unidentified_parameters(self.null_fit.x)
        if mask.any() and self.has_event_counts:
            return mask & self.asimov_profile.find_unidentified_parameters(self.null_fit.x)
        return mask

    @property
    def unidentified_names(self) -> list[str]:
        return [p.name for p in itertools.compress(self.problem.free, self.unidentified_mask)]

    def get_statistic_scale(self, strength: float) -> float:
        """Return the factor that gives a test statistic for `strength` its asymptotic distribution."""
        if not self.needs_scaling:
            return 1.0
        if strength not in self._statistic_scales:
            fit = self.asimov_profile.fit_at_value(strength)
            x = fit.x if math.isfinite(fit.cost) else self.null_fit.x
            self._statistic_scales[strength] = compute_statistic_scale(self.problem, x, [self.index])
        return self._statistic_scales[strength]

    @cached_property
    def _statistic_scales(self) -> dict[float, float]:
        return {}

    def is_feasible(self, strength: float) -> bool:
        """Return whether the profiled cost of the observed data is finite at `strength`."""
        return math.isfinite(self.observed_profile.fit_at_value(strength).cost)

    def build_asimov_terms(self, free_values: Array) -> Terms:
        return resample_terms(self.problem.terms, get_named_values(self.problem, free_values), None)

    def replace_strength(self, free_values: Array, strength: float) -> Array:
        return np.where(np.arange(len(free_values)) == self.index, strength, free_values)

    def reject_unidentified_signal(self, advice: str) -> None:
        if names := self.unidentified_names:
            raise FitError(
                f"{names} are unidentified at {self.parameter.name} = {self.null:g}, so the asymptotic "
                "formulae do not hold. Fix or constrain them, as in "
                f"fk.fit(model, data, start=result, fix={names}){advice}."
            )


def build_signal(result: FitResult, name: str | Parameter, null: float, caller_name: str) -> Signal:
    """Release the parameter `name` and remove its upper limit, so that a root search cannot stop there."""
    problem = validate_result(result, caller_name).problem.release_suspended()
    index = find_parameter_index(problem.parameters, name)
    if not is_number(null) or not math.isfinite(null):
        raise InputError(f"null must be the finite strength without a signal, but got {null!r}.")
    reject_weighted_fit(result, caller_name)
    if name in result.blind:
        raise FitError(
            f"{caller_name} requires the true value of {problem.parameters[index].name!r}, which is blind. "
            "After unblinding, substitute an ordinary parameter with model.replace(...) and fit again."
        )
    values, is_free, limits = problem.values.copy(), problem.is_free.copy(), problem.limits.copy()
    values[index], is_free[index], limits[index] = max(values[index], null), True, (null, math.inf)
    problem = attrs.evolve(problem, values=values, is_free=is_free, limits=limits)
    free_index = find_parameter_index(problem.free, name)
    scale = _estimate_scale(problem, free_index, result.errors[name])
    return Signal(
        problem,
        free_index,
        float(null),
        scale,
        compute_residual_std_ndf(problem, [free_index]),
        result.is_weighted,
    )


def _estimate_scale(problem: Problem, index: int, error: float) -> float:
    """Return the `error` of a strength above its bound, and otherwise a step that raises the cost by 1.

    At the bound, the cost may rise linearly, so the curvature does not give the scale.
    """
    excess = float(problem.start[index] - problem.bounds.low[index])
    if excess > 0 and 0 < error < math.inf:
        return error
    if (point := problem.try_evaluate_point(problem.start)) is None:
        return error if 0 < error < math.inf else excess or 1.0
    return float(find_sigma_steps(problem, point, np.arange(len(problem.free)) == index)[0])
