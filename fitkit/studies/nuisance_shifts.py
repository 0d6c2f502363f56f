"""The refits behind `impacts`: the shift of one parameter when others are fixed."""

import math
import threading
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from fitkit.errors import DomainError
from fitkit.estimates.hessian_operator import MIN_OPERATOR_SIZE
from fitkit.fitting import FitResult
from fitkit.fitting.problem import Problem
from fitkit.fitting.profiling import Profiler, reject_lower_cost
from fitkit.fitting.scans import find_interval
from fitkit.graph import Array
from fitkit.studies.hypothesis_tests.refits import BestFit, ProfileCurve
from fitkit.studies.pseudo_experiments import fit_experiment, fix_parameters

#: The tolerance of a refit, in the cost. Its last step leaves an error of about 1e-4 standard deviations.
_REFIT_TOLERANCE = 1e-3
#: Newton's method for an end of an interval stops at a step below this fraction of the offset.
_STEP_TOLERANCE, _MAX_NEWTON_STEPS, _MAX_STEP_GROWTH = 0.02, 6, 2.0
#: The chord method ends at this predicted reduction, which each step must decrease by the factor.
_CHORD_TOLERANCE, _MIN_CHORD_CONTRACTION = 1e-5, 4

#: Multiplies a vector by the inverse Hessian of the parameters that are not at a bound.
type _Solver = Callable[[Array], Array]


@attrs.frozen(eq=False)
class ShiftJob:
    """Computes the two shifts of `target` for each of `nuisances`."""

    result: FitResult
    target: str
    nuisances: Sequence[str]
    #: The two values at which each nuisance parameter is fixed; None for the ends of its MINOS interval.
    ends: Sequence[tuple[float, float] | None]
    #: The problem of each thread, because a bound cost must not be shared.
    _problems: dict[int, Problem] = attrs.field(factory=dict, init=False)

    def __call__(self, indices: range) -> list[list[float]]:
        result = self.result
        problem = self._problems.setdefault(
            threading.get_ident(), result.problem.replace_terms(result.problem.terms)
        )
        position = result.free.index(self.target)
        solve = _factorise_hessian(result.create_profiler(self.target))
        minima = (self._find_minima(problem, solve, self.nuisances[k], self.ends[k]) for k in indices)
        value = result.values[self.target]
        return [[math.nan if x is None else float(x[position]) - value for x in pair] for pair in minima]

    def _find_minima(
        self, problem: Problem, solve: _Solver | None, name: str, ends: Sequence[float] | None
    ) -> list[Array | None]:
        """Return the conditional minimum at each end; None if the end is infinite or the refit fails."""
        shared = self.result.create_profiler(name)
        minimum, (index,) = shared.minimum, shared.indices.tolist()
        profiler = type(shared)(problem, minimum, [index], shared.one_sigma_delta)
        is_regular = not (minimum.is_nonsmooth or minimum.is_on_boundary or minimum.is_from_minuit)
        if (
            ends is None
            and is_regular
            and minimum.point.hessian_factor is None
            and not problem.candidate_counts
        ):
            curve = ProfileCurve(problem, index, _REFIT_TOLERANCE * profiler.one_sigma_delta)
            curve.add_fit(BestFit(float(minimum.point.value), minimum.point.x, minimum.point))
            minima = [_solve_crossing_by_chords(profiler, solve, sign) if solve else None for sign in (-1, 1)]
            pairs = zip(minima, (-1, 1), strict=True)
            minima = [_solve_crossing(profiler, curve, sign) if x is None else x for x, sign in pairs]
            if all(x is not None for x in minima):
                return minima
        low, high = problem.bounds.low[index], problem.bounds.high[index]
        points = (
            profiler.find_minimum(np.clip([end], low, high), minimum.point) if math.isfinite(end) else None
            for end in ends or find_interval(profiler, None, problem).ends
        )
        return [None if point is None else point.x for point in points]


def _factorise_hessian(profiler: Profiler) -> _Solver | None:
    """Return the solver at the minimum; None if a Hessian is about as cheap as a gradient, or indefinite."""
    point = profiler.minimum.point
    if len(point.x) < MIN_OPERATOR_SIZE:
        return None
    scale, free_mask = point.diagonal_scale, profiler.problem.bounds.compute_distances(point.x) > 0
    factorisation = point.build_scaled_operator(scale, free_mask).factorise_matrix()
    if factorisation is None:
        return None
    weights = free_mask / scale
    return lambda vector: weights * factorisation.solve_system(weights * vector)


def _compute_crossing_step(profiler: Profiler, cost: float, derivative: float, sign: int) -> float:
    """Return Newton's step on √(cost - minimum) to the end of the interval; NaN if there is none."""
    significance = math.sqrt(max(cost - profiler.minimum.point.value, 0.0))
    if not (significance and sign * derivative > 0):
        return math.nan
    return 2 * significance * (math.sqrt(profiler.one_sigma_delta) - significance) / derivative


def _solve_crossing_by_chords(profiler: Profiler, solve: _Solver, sign: int) -> Array | None:
    """Like `_solve_crossing`, from gradients and the Hessian at the minimum; None unless that is quick."""
    problem, best, (index,) = profiler.problem, profiler.minimum.point, profiler.indices.tolist()
    bounds, column = problem.bounds, solve((np.arange(len(best.x)) == index).astype(float))
    if not column[index] > 0:
        return None
    tangent, at_bound = column / column[index], bounds.compute_distances(best.x) == 0
    x, reduction = best.x + sign * math.sqrt(2 * column[index] * profiler.one_sigma_delta) * tangent, math.inf
    for _ in range(_MAX_NEWTON_STEPS):
        if not bounds.is_within_bounds(x):
            break
        try:
            cost, gradient = problem.objective.compute_expansion(problem.expand_values(x), 1)[:2]
        except DomainError:
            break
        newton_step = solve(gradient)
        correction = newton_step[index] * tangent - newton_step
        previous_reduction, reduction = reduction, -0.5 * float(gradient @ correction)
        tolerance = _CHORD_TOLERANCE * profiler.one_sigma_delta
        step = _compute_crossing_step(profiler, cost - reduction, float(gradient @ tangent), sign)
        is_slow = not reduction < max(previous_reduction / _MIN_CHORD_CONTRACTION, tolerance)
        if is_slow or math.isnan(step) or (gradient * best.gradient)[at_bound].min(initial=0) < 0:
            break
        x, offset = x + correction, x[index] - best.x[index]
        # The tangent at x is that of the parabola which leaves the minimum along `tangent`.
        x += step * (2 * (x - best.x) / offset - tangent)
        if reduction < tolerance and abs(step) < _STEP_TOLERANCE * abs(offset):
            return x if bounds.is_within_bounds(x) else None
    return None


def _solve_crossing(profiler: Profiler, curve: ProfileCurve, sign: int) -> Array | None:
    """Return the conditional minimum at one end of the MINOS interval, usually after one refit.

    Newton's method runs on √(cost - minimum), and its last step is extrapolated. Return None where that does
    not apply, as at a bound, which needs the bracketing search of `Profiler`.
    """
    problem, best, (index,) = profiler.problem, profiler.minimum.point, profiler.indices.tolist()
    origin = float(best.x[index])
    offset = sign * float(profiler.sigma_steps[0]) * math.sqrt(profiler.one_sigma_delta)
    for _ in range(_MAX_NEWTON_STEPS):
        if not problem.bounds.low[index] < origin + offset < problem.bounds.high[index]:
            break
        if (fit := curve.try_fit_at_value(origin + offset)).point is None:
            break
        reject_lower_cost(problem, best, fit.x, fit.cost, profiler.one_sigma_delta)
        step = _compute_crossing_step(profiler, fit.cost, float(fit.point.gradient[index]), sign)
        if math.isnan(step):
            break
        if abs(step) < _STEP_TOLERANCE * abs(offset):
            model = curve.get_nearest_model(origin + offset)
            assert model is not None
            return np.asarray(np.clip(fit.x + step * model.tangent, problem.bounds.low, problem.bounds.high))
        offset *= min(max(1 + step / offset, 1 / _MAX_STEP_GROWTH), _MAX_STEP_GROWTH)
    return None


@attrs.frozen(eq=False)
class GroupJob:
    """Computes the MINOS offsets of `target` with each of `groups` fixed; NaN if the refit fails."""

    result: FitResult
    target: str
    groups: Sequence[Sequence[str]]

    def __call__(self, indices: range) -> list[list[float]]:
        fits = (fit_experiment(fix_parameters(self.result.problem, self.groups[index])) for index in indices)
        intervals = (fit.minos(self.target) if fit.valid else None for fit in fits)
        return [[math.nan] * 2 if i is None else [i.lower, i.upper] for i in intervals]
