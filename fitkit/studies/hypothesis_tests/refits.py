"""The refits that studies need: of one dataset with a parameter fixed, and of toys."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from fitkit.errors import DomainError, FitError
from fitkit.estimates.validation import Mask
from fitkit.fitting.batch import Batch, Terms
from fitkit.fitting.envelope import Trial, refit_envelope
from fitkit.fitting.minimisation import minimise_problem
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem
from fitkit.fitting.profiling import find_conditional_start
from fitkit.fitting.solvers.barrier import FINAL_STRENGTH, run_barrier_method
from fitkit.fitting.solvers.interface import SolverOptions, Status
from fitkit.fitting.solvers.subproblem import compute_unbounded_step
from fitkit.fitting.solvers.trust_region import minimise_trust_region
from fitkit.graph import Array
from fitkit.studies.batch import split_experiments

#: The last Newton step is applied to the quadratic model, which leaves an error of about tolerance^1.5.
_PROFILE_TOLERANCE = 1e-4
#: A refit that exceeds these limits is replaced by a full fit.
_MAX_ITERATIONS, _MAX_INFEASIBLE_STEPS = 60, 4
#: A predicted start whose cost exceeds the predicted cost by more than this needs a shorter step.
_MAX_PREDICTION_ERROR, _MAX_STEP_HALVINGS, _MAX_CONTINUATION_STEPS = 100.0, 4, 12
#: Toys with more free parameters are fitted individually, because a batch has dense Hessians.
MAX_BATCH_PARAMETERS = 30


class BestFit(NamedTuple):
    #: inf outside the model's domain, and NaN if the fit did not converge.
    cost: float
    #: The values of the free parameters.
    x: Array
    #: The derivatives at `x`, if the cost is smooth. On a domain boundary they include its barrier.
    point: Point | None = None


class ProfileModel(NamedTuple):
    """The Taylor expansion of a profile around the conditional `fit` at `value`."""

    value: float
    fit: BestFit
    #: The derivative of the conditional minimum by the profiled parameter.
    tangent: Array
    #: The first and second derivatives of the profile; NaN if they are unknown.
    derivative: float = math.nan
    curvature: float = math.nan

    def predict_cost(self, value: float) -> float:
        step = value - self.value
        return self.fit.cost + step * (self.derivative + 0.5 * step * self.curvature)

    def predict_minimum(self, value: float) -> Array:
        return self.fit.x + (value - self.value) * self.tangent


class ProfileCurve:
    """The cost of `problem`, minimised over all free parameters except the one at `index`."""

    def __init__(self, problem: Problem, index: int, tolerance: float = _PROFILE_TOLERANCE) -> None:
        self._problem, self._index = problem, index
        self._fixed_mask = np.arange(len(problem.free)) == index
        self._options = SolverOptions(tolerance, _MAX_ITERATIONS, _MAX_INFEASIBLE_STEPS)
        self._fits: dict[float, BestFit] = {}
        self._models: dict[float, ProfileModel] = {}

    def fit_at_value(self, value: float) -> BestFit:
        """Fit with the parameter fixed at `value`. Raise `FitError` if the fit does not converge."""
        fit = self.try_fit_at_value(value)
        if math.isnan(fit.cost):
            raise FitError(
                f"The fit with {self._problem.free[self._index].name!r} fixed at {value:g} did not converge. "
                "Limit the free parameters."
            )
        return fit

    def try_fit_at_value(self, value: float) -> BestFit:
        """Fit with the parameter fixed at `value`, from the nearest cached fit or else the initial start."""
        if value not in self._fits:
            problem, predicted = self._problem, self._run_continuation(value)
            model = self.get_nearest_model(value)
            origin = problem.start if model is None else model.fit.x
            starts = [np.where(self._fixed_mask, value, x) for x in (origin, problem.start)]
            fit = self._run_fit(starts[: 1 + bool(model)], self._fixed_mask, predicted)
            if fit.cost == math.inf and problem.try_evaluate_point(origin):
                x = find_conditional_start(problem.replace_start(origin), [self._index], np.array([value]))
                fit = fit if x is None else self._run_fit([x], self._fixed_mask)
            self._fits[value] = fit
        return self._fits[value]

    def fit_all_parameters(self) -> BestFit:
        """Fit with the profiled parameter free too."""
        fit = self._run_fit([self._problem.start], np.zeros_like(self._fixed_mask))
        self.add_fit(fit)
        return fit

    def add_fit(self, fit: BestFit) -> None:
        """Cache a known minimum, from which later fits start."""
        if math.isfinite(fit.cost):
            self._fits.setdefault(float(fit.x[self._index]), fit)

    def get_nearest_model(self, value: float) -> ProfileModel | None:
        """Return the expansion around the feasible cached fit nearest to `value`, if there is one."""
        feasible_values = (cached for cached, fit in self._fits.items() if math.isfinite(fit.cost))
        if (nearest := min(feasible_values, key=lambda cached: abs(cached - value), default=None)) is None:
            return None
        if nearest not in self._models:
            self._models[nearest] = self._build_model(nearest, self._fits[nearest])
        return self._models[nearest]

    def find_unidentified_parameters(self, x: Array) -> Mask:
        """Return the mask of the other parameters whose first and second derivatives at `x` are 0."""
        try:
            point = self._problem.evaluate_point(x)
        except DomainError:
            return np.zeros_like(self._fixed_mask)
        is_used = self._problem.replace_start(x).select_candidates({}).is_free[self._problem.is_free]
        is_flat = (point.gradient == 0) & (point.hessian.diagonal() == 0)
        return np.asarray(is_flat & is_used & ~self._fixed_mask)

    @np.errstate(all="ignore")
    def _build_model(self, value: float, fit: BestFit) -> ProfileModel:
        """Solve H_ff t_f = -H_fi for the tangent t, where f are the other parameters not at a bound."""
        tangent = self._fixed_mask.astype(float)
        if (point := fit.point) is None:
            return ProfileModel(value, fit, tangent)
        free_mask = ~self._fixed_mask & (self._problem.bounds.compute_distances(point.x) > 0)
        if free_mask.any():
            column = point._replace(gradient=point.apply_hessian(tangent))
            step = compute_unbounded_step(
                self._problem, column, point.diagonal_scale, free_mask, np.float64(np.inf)
            )
            if not step.is_full_step:
                return ProfileModel(value, fit, tangent)
            tangent = np.where(free_mask, step.delta, tangent)
        curvature = float(tangent @ point.apply_hessian(tangent))
        return ProfileModel(value, fit, tangent, float(tangent @ point.gradient), curvature)

    def _run_continuation(self, value: float) -> Point | None:
        """Return a predicted start at `value`, after fits at intermediate values if the step is too long."""
        for _ in range(_MAX_CONTINUATION_STEPS):
            if (model := self.get_nearest_model(value)) is None or math.isnan(model.curvature):
                break
            if start := self._predict_start(model, value):
                return start
            targets = model.value + (value - model.value) * 0.5 ** np.arange(1, _MAX_STEP_HALVINGS + 1)
            if not (start := next(filter(None, (self._predict_start(model, t) for t in targets)), None)):
                break
            result = minimise_trust_region(self._problem, start, self._options, self._fixed_mask)
            if not result.is_converged:
                break
            self.add_fit(BestFit(float(result.point.value), result.point.x, result.point))
        return None

    def _predict_start(self, model: ProfileModel, value: float) -> Point | None:
        """Evaluate at the predicted minimum; None if that is infeasible or its cost is not as predicted."""
        x = self._problem.bounds.clip_target(model.fit.x, model.predict_minimum(value))
        point = self._problem.try_evaluate_point(np.where(self._fixed_mask, value, x))
        is_accurate = point and point.value < model.predict_cost(value) + _MAX_PREDICTION_ERROR
        return point if is_accurate else None

    def _run_fit(self, starts: Sequence[Array], fixed_mask: Mask, point: Point | None = None) -> BestFit:
        """Run `_run_solvers`, for each choice of candidates if the problem has discrete profiles."""

        def refit_choice(choice_starts: Sequence[Array], mask: Mask) -> Trial:
            return Trial(*self._run_solvers(choice_starts, mask)[:2])

        if not self._problem.candidate_counts:
            return self._run_solvers(starts, fixed_mask, point)
        return BestFit(*refit_envelope(self._problem, starts, fixed_mask, refit_choice))

    def _run_solvers(self, starts: Sequence[Array], fixed_mask: Mask, point: Point | None = None) -> BestFit:
        """Run Newton's method from `point` or the first of `starts`, then full fits until one converges."""
        problem = self._problem
        is_smooth = problem.has_exact_derivatives and not problem.has_derivative_discontinuities
        if is_smooth and (point := point or problem.try_evaluate_point(starts[0])):
            if fixed_mask.all():
                return BestFit(float(point.value), point.x, point)
            result = run_barrier_method(problem, point, self._options, fixed_mask)
            point = result.point
            if result.status == Status.CONVERGED_ON_BOUNDARY:
                penalised = problem.add_barriers(FINAL_STRENGTH) or problem
                return BestFit(float(point.value), point.x, penalised.try_evaluate_point(point.x))
            if result.is_converged:
                return BestFit(float(point.value), point.x, point)
            starts = [point.x, *starts[1:]]
        fit = BestFit(math.inf, starts[0])
        for start in starts:
            if math.isfinite((attempt := self._run_full_fit(start, fixed_mask)).cost):
                return attempt
            fit = attempt if math.isnan(attempt.cost) else fit
        return fit

    def _run_full_fit(self, start: Array, fixed_mask: Mask) -> BestFit:
        problem, x = self._problem, start.copy()
        if fixed_mask.all():
            return BestFit(problem.compute_cost(x), x)
        is_free = problem.is_free.copy()
        is_free[problem.is_free] = ~fixed_mask
        try:
            restricted = attrs.evolve(problem, values=problem.expand_values(x), is_free=is_free)
            minimum = minimise_problem(restricted, is_warm_start=True)
        except DomainError:
            return BestFit(math.inf, x)
        x[~fixed_mask] = minimum.point.x
        return BestFit(float(minimum.point.value) if minimum.is_converged else math.nan, x)


def refit_toys(problem: Problem, toys: Iterable[Terms]) -> Iterator[tuple[Terms, BestFit]]:
    """Yield each toy with its fit from `problem.start`. The cost of a failed fit is NaN."""
    fixed_mask = np.zeros(len(problem.free), dtype=bool)
    for experiments in split_experiments(toys):
        fits: Iterable[tuple[float, Array]]
        if len(problem.free) > MAX_BATCH_PARAMETERS:
            curves = (ProfileCurve(problem.replace_terms(terms), 0) for terms in experiments)
            fits = (curve.fit_all_parameters()[:2] for curve in curves)
        else:
            minima = Batch(problem, experiments).refit_experiments([problem.start], fixed_mask)
            fits = zip(minima.value.tolist(), minima.x, strict=True)
        for terms, (cost, x) in zip(experiments, fits, strict=True):
            yield terms, BestFit(cost if math.isfinite(cost) else math.nan, x)
