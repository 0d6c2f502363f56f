"""The profile of the cost, minimised over all other parameters, and its level crossings, as in MINOS."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import attrs
import numpy as np

from fitkit.errors import FitError
from fitkit.estimates.validation import Mask
from fitkit.fitting.batched_linalg import is_all_true
from fitkit.fitting.diagnostics import Minimum
from fitkit.fitting.local_minimisation import classify_start
from fitkit.fitting.multistart import REFIT_TOLERANCE, Candidate, SearchState, run_multistart, run_refit
from fitkit.fitting.point import Point
from fitkit.fitting.problem import EQUAL_COST_TOLERANCE, Problem
from fitkit.fitting.solvers.barrier import run_barrier_method
from fitkit.fitting.solvers.derivative_free import DERIVATIVE_FREE_OPTIONS, run_derivative_free_minimisation
from fitkit.fitting.solvers.interface import SolverOptions, SolverResult, Status
from fitkit.fitting.solvers.subproblem import compute_unbounded_step
from fitkit.fitting.solvers.trust_region import minimise_trust_region
from fitkit.graph import Array
lazy from fitkit.fitting.feasibility import find_feasible_point
lazy from fitkit.fitting.finite_differences import find_sigma_steps

#: A continuation divides its step fraction by the first after a failure, and multiplies it by the second.
_STEP_SHRINK, _STEP_GROWTH = 3, 2
#: The expected number of passes, from which the engine decides whether to compile.
_PROFILE_PASS_COUNT = 25
_MAX_CONTINUATION_STEPS, _MIN_STEP_FRACTION, _MAX_FREE_GRADIENT = 40, 0.02, 0.01
_BARRIER_STRENGTH, _MAX_BARRIER_STEPS, _MIN_BARRIER_STEP_FRACTION = 0.01, 30, 1e-3
_BARRIER_OPTIONS = SolverOptions(tolerance=1e-2, max_iterations=40)
_MAX_CROSSING_ITERATIONS, _CROSSING_TOLERANCE, _MAX_DISTANCE = 200, 5e-4, 1e9
_BRACKET_TOLERANCE, _MIN_BRACKET_SCALE, _MAX_WARM_START_RATIO = 1e-6, 1e-3, 3
_DISTANCE_GROWTH, _SHORT_STEP_GROWTH, _FIRST_SHORT_STEP = 2.0, 1.3, 1 / 8


class LowerMinimumError(FitError):
    """Raised if MINOS, a profile or a contour finds a cost below the fit's minimum.

    Attributes
    ----------
    values : dict
        The free parameters at the lower cost. Pass them as `start=` to a new fit.

    Examples
    --------
    >>> import fitkit as fk
    >>> a = fk.Parameter("a", 1)
    >>> result = fk.fit(fk.CustomCost(0.5 * (a**2 - 1) ** 2 + 0.2 * a))
    >>> try:
    ...     result.minos()
    ... except fk.LowerMinimumError as error:
    ...     result = fk.fit(result.cost, start=error.values)
    >>> round(result.values["a"])
    -1
    """

    values: dict[str, float]


def reject_lower_cost(
    problem: Problem, minimum: Point, x: Array, cost: float, one_sigma_delta: float
) -> None:
    """Raise `LowerMinimumError` if the `cost` at `x` is significantly below that of `minimum`."""
    if (reduction := minimum.value - cost) > EQUAL_COST_TOLERANCE * one_sigma_delta:
        start = {p.name: float(value) for p, value in zip(problem.free, x, strict=True)}
        error = LowerMinimumError(
            f"The scan found a lower minimum, {reduction:.3g} below the fit's cost, so an interval "
            f"around the fitted values is not valid. Fit again with start={start}."
        )
        error.values = start
        raise error


def compute_sigma_step(problem: Problem, minimum: Minimum, index: int) -> float:
    """Return the step in the free parameter at `index` that increases the profile by about 1.

    It is measured from cost values if the curvature gives no error, as for a yield at its limit.
    """
    if 0 < (error := float(minimum.curvature.errors[index])) < math.inf:
        return error
    return float(find_sigma_steps(problem, minimum.point, np.arange(len(problem.free)) == index)[0])


class Crossing(NamedTuple):
    """The distance at which a profile reaches a level, or at which a bound truncates it."""

    distance: float
    is_at_limit: bool


class Profiler:
    """Fixes the free parameters at `indices` and minimises over the others.

    Attributes
    ----------
    one_sigma_delta
        The increase of the cost at one standard deviation. It differs from 1 for weighted data.
    sandwich_factor
        For weighted data, the rows at `indices` of the factor of the corrected covariance.
    has_failed
        Whether the latest refit did not converge although it stayed inside the domain.
    """

    sandwich_factor: Array | None = None

    def __init__(
        self, problem: Problem, minimum: Minimum, indices: Sequence[int], one_sigma_delta: float = 1.0
    ) -> None:
        self.problem = problem if minimum.point.hessian_factor is None else problem.factored_problem
        self.minimum, self.indices, self.one_sigma_delta = minimum, np.array(indices), one_sigma_delta
        self._fixed_mask = np.zeros(len(problem.free), dtype=bool)
        self._fixed_mask[self.indices] = True
        self._is_all_fixed, self.has_failed = len(indices) == len(problem.free), False
        self._is_smooth_profile = not (self._is_all_fixed or minimum.is_nonsmooth)
        self._minimiser = run_derivative_free_minimisation if minimum.is_nonsmooth else run_barrier_method
        options = SolverOptions(REFIT_TOLERANCE * min(one_sigma_delta, 1.0))
        self._options = DERIVATIVE_FREE_OPTIONS if minimum.is_nonsmooth else options
        self.problem.objective.select_executors(_PROFILE_PASS_COUNT)

    @cached_property
    def sigma_steps(self) -> Array:
        """The result of `compute_sigma_step` for each of `indices`."""
        return np.array([compute_sigma_step(self.problem, self.minimum, i) for i in self.indices.tolist()])

    def get_level_scale(self, offset: Array) -> float:
        """Return the factor on the levels of the cost in the direction `offset` from the minimum.

        It is dᵀC⁻¹d / dᵀS⁻¹d for d = `offset`, the covariance C = 2 H⁻¹ and the sandwich covariance S. A cost
        increase divided by it is asymptotically a chi-square (Chandler and Bate's vertical adjustment).
        """
        if self.sandwich_factor is None or len(offset) == 1 or not offset.any():
            return self.one_sigma_delta
        factors = np.asarray(self.minimum.curvature.stored_factor[self.indices]), self.sandwich_factor
        steps = self.sigma_steps[:, None]
        if not all(np.isfinite(factor).all() for factor in factors):
            return self.one_sigma_delta
        nominal, corrected = (
            np.square(np.linalg.pinv(f / steps) @ (offset / steps[:, 0])).sum() for f in factors
        )
        return float(nominal / corrected) if nominal > 0 and corrected > 0 else self.one_sigma_delta

    @np.errstate(all="ignore")
    def find_minimum(self, values: Array, previous: Point) -> Point | None:
        """Return the conditional minimum at `values`, by continuation from `previous`, or None.

        If the continuation ends at a domain boundary, the refit starts from a repaired point.
        """
        values, fraction = np.asarray(values, dtype=float), 1.0
        for _ in range(_MAX_CONTINUATION_STEPS):
            origin = previous.x[self.indices]
            target = values if fraction == 1 else origin + fraction * (values - origin)
            start = self._predict_start(target, previous) or self._find_interior_start(target, previous)
            point = self._refit_point(start, previous)
            if point is not None and fraction == 1:
                return point
            previous, fraction = point or previous, _update_step_fraction(fraction, point)
            if fraction < _MIN_STEP_FRACTION or self._is_all_fixed:
                break
        if self.has_failed or self._is_all_fixed:
            return None
        x = previous.x.copy()
        x[self.indices] = values
        return self._refit_point(find_feasible_point(self.problem, x, self._fixed_mask), previous)

    def _refit_point(self, point: Point | None, previous: Point) -> Point | None:
        """Minimise from `point`, which is None if there is no feasible start."""
        if point is None or self._is_all_fixed:
            result = SolverResult(point or previous, Status.CONVERGED if point else Status.INFEASIBLE)
        else:
            result = run_refit(self.problem, [point], self._options, self._fixed_mask, self._minimiser)
        point, self.has_failed = result.point, result.status == Status.NOT_CONVERGED
        reject_lower_cost(self.problem, self.minimum.point, point.x, point.value, self.one_sigma_delta)
        return point if result.is_converged else None

    def _predict_start(self, values: Array, previous: Point) -> Point | None:
        """Move the other parameters as the quadratic model predicts, unless that increases the cost."""
        x = previous.x.copy()
        x[self.indices] = values
        predicted = self._predict_minimum(self.problem, x, previous)
        max_cost = previous.extrapolate_point(x - previous.x).value + self.one_sigma_delta
        if predicted and predicted.value < max_cost:
            return predicted
        starts = filter(None, (predicted, self.problem.try_evaluate_point(x)))
        return min(starts, key=lambda start: start.value, default=None)

    def _find_interior_start(self, values: Array, previous: Point) -> Point | None:
        """Run the continuation with a barrier, because most steps from a domain boundary are infeasible."""
        if not self._is_smooth_profile or (problem := self._barrier_problem) is None:
            return None
        interior, fraction = problem.try_evaluate_point(previous.x), 1.0
        for _ in range(_MAX_BARRIER_STEPS):
            if interior is None or fraction < _MIN_BARRIER_STEP_FRACTION:
                break
            result = run_refit(problem, [interior], _BARRIER_OPTIONS, self._fixed_mask, minimise_trust_region)
            interior, x = result.point, result.point.x.copy()
            x[self.indices] = values - (1 - fraction) * (values - x[self.indices])
            point = self._predict_minimum(problem, x, interior)
            if point is not None and fraction == 1:
                return self.problem.try_evaluate_point(point.x)
            interior, fraction = point or interior, _update_step_fraction(fraction, point)
        return None

    @cached_property
    def _barrier_problem(self) -> Problem | None:
        return self.problem.add_barriers(_BARRIER_STRENGTH * self.one_sigma_delta)

    def _find_free_mask(self, point: Point) -> Mask:
        return ~self._fixed_mask & (self.problem.bounds.compute_distances(point.x) > 0)

    def _has_active_constraint(self, point: Point) -> bool:
        """Return whether a domain boundary is active, so that the gradient is not that of the profile."""
        is_stationary = np.abs(point.gradient) <= _MAX_FREE_GRADIENT * point.diagonal_scale
        return not is_all_true(is_stationary[self._find_free_mask(point)])

    def _predict_minimum(self, problem: Problem, x: Array, previous: Point) -> Point | None:
        """Evaluate at the conditional minimum of the quadratic model around `previous`."""
        free_mask = self._find_free_mask(previous)
        if self.minimum.is_nonsmooth or not np.count_nonzero(free_mask):
            return None
        model = previous.extrapolate_point(x - previous.x)
        step = compute_unbounded_step(problem, model, previous.diagonal_scale, free_mask, np.float64(np.inf))
        return problem.try_evaluate_point(problem.bounds.clip_target(x, x + step.delta))

    def find_crossing(self, direction: Array, delta_cost: float) -> Crossing:
        """Return the multiple of `direction` at which the profile reaches `delta_cost` or a bound.

        `direction` should be about one standard deviation. A long step can move the other parameters to a
        higher local minimum. The profile then decreases outwards or is discontinuous, so the search is
        invalid, and the driver's next candidate is one with short steps.
        """

        def generate_short_steps(state: SearchState[SolverResult]) -> Iterator[Candidate[bool]]:
            if not state.best.is_valid:
                yield Candidate(True, cost_tolerance=math.inf)

        search_crossing = partial(self._search_crossing, direction, delta_cost)
        point, status, *_ = run_multistart(search_crossing(False), search_crossing, generate_short_steps)
        return Crossing(float(point.x[0]), status == Status.CONVERGED_ON_BOUNDARY)

    def _search_crossing(self, direction: Array, delta_cost: float, has_short_steps: bool) -> SolverResult:
        """Solve for the distance, which is the `x` of the result.

        The significance, √(cost - minimum), is nearly linear in the distance, so a bracketed Newton iteration
        on it needs two or three points. The distance grows more slowly while the profile decreases, so that
        a second minimum is not skipped. With `has_short_steps`, each refit starts from below the level.
        """
        best, origin = self.minimum.point, self.minimum.point.x[self.indices]
        low, high = self.problem.bounds.low[self.indices], self.problem.bounds.high[self.indices]
        with np.errstate(divide="ignore", invalid="ignore"):
            distances = np.where(direction > 0, high - origin, low - origin) / direction
        distance_to_bound = float(np.min(distances, where=direction != 0, initial=math.inf))
        inner, outer, previous, target = 0.0, math.inf, best, math.sqrt(delta_cost)
        distance = min(target * _FIRST_SHORT_STEP if has_short_steps else target, distance_to_bound)
        last_distance, last_delta, outer_significance = 0.0, 0.0, math.inf
        is_undefined = has_failed = False
        checks_consistency = self._is_smooth_profile and not has_short_steps
        for _ in range(_MAX_CROSSING_ITERATIONS):
            point = (
                self.find_minimum((origin + distance * direction).clip(low, high), previous)
                if distance
                else best
            )
            significance = math.inf if point is None else math.sqrt(max(point.value - best.value, 0.0))
            if significance < target:
                if distance >= distance_to_bound or distance > _MAX_DISTANCE:
                    return _build_crossing(distance_to_bound, math.isfinite(distance_to_bound))
                inner = distance
            elif checks_consistency and outer_significance < significance < math.inf:
                return _build_crossing(distance)._replace(status=Status.NOT_CONVERGED)
            else:
                outer, outer_significance = distance, significance
                is_undefined, has_failed = point is None, self.has_failed
            if outer - inner < _BRACKET_TOLERANCE * max(inner, _MIN_BRACKET_SCALE):
                if checks_consistency and not is_undefined:
                    return _build_crossing(distance)._replace(status=Status.NOT_CONVERGED)
                if has_failed:
                    break
                return _build_crossing(
                    outer if outer == distance_to_bound and is_undefined else inner, is_undefined
                )
            proposal, growth = math.nan, _DISTANCE_GROWTH
            if point is not None:
                if significance < (target if has_short_steps else _MAX_WARM_START_RATIO * target):
                    previous = point
                derivative = float(point.gradient[self.indices] @ direction)
                if distance != last_distance and self._has_active_constraint(point):
                    derivative = (significance**2 - last_delta) / (distance - last_distance)
                last_distance, last_delta = distance, significance**2
                growth = _SHORT_STEP_GROWTH if derivative < 0 or has_short_steps else growth
                if derivative > 0 and significance > 0 and not self.minimum.is_nonsmooth:
                    proposal = distance + (target - significance) * 2 * significance / derivative
                    is_close = abs(significance - target) < _CROSSING_TOLERANCE * self.one_sigma_delta**0.5
                    if is_close and inner <= proposal <= min(outer, distance_to_bound):
                        return _build_crossing(proposal)
            if not inner < proposal < outer:
                proposal = (inner + outer) / 2
            distance = min(proposal, growth * distance, distance_to_bound)
        names = [self.problem.free[index].name for index in self.indices]
        raise FitError(
            f"The profile of {names} does not converge beyond {origin + inner * direction}: the cost has no "
            "minimum in the other parameters there. Set limits on the poorly determined ones, or fix them."
        )


def find_conditional_start(problem: Problem, indices: Sequence[int], values: Array) -> Array | None:
    """Return a feasible `x` with `values` at `indices`, by continuation from the feasible `problem.start`."""
    origin = classify_start(problem)
    # `origin` need not be a minimum, so a reference cost of -inf prevents a `LowerMinimumError`.
    reference = attrs.evolve(origin, point=origin.point._replace(value=-math.inf))
    point = Profiler(problem, reference, indices).find_minimum(values, origin.point)
    return None if point is None else point.x


def _build_crossing(distance: float, is_at_limit: bool = False) -> SolverResult:
    point = Point(np.array([distance]), 0.0, np.zeros(1), np.zeros((1, 1)))
    return SolverResult(point, Status.CONVERGED_ON_BOUNDARY if is_at_limit else Status.CONVERGED)


def _update_step_fraction(fraction: float, point: Point | None) -> float:
    return fraction / _STEP_SHRINK if point is None else min(_STEP_GROWTH * fraction, 1.0)
