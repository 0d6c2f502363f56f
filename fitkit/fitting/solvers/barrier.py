"""An interior-point method for minima on a domain boundary that is not a bound of a single parameter."""

from fitkit.estimates.validation import Mask
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem
from fitkit.fitting.solvers.interface import SolverOptions, SolverResult, Status
from fitkit.fitting.solvers.trust_region import StepFunction, evaluate_target, minimise_trust_region

FINAL_STRENGTH = 1e-7
_STRENGTHS, _STRENGTH_RATIO = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, FINAL_STRENGTH), 0.1
_TOLERANCE_PER_STRENGTH, _MAX_INFEASIBLE_STEPS_PER_STAGE = 1e-3, 60
_MAX_INFEASIBLE_STEPS_WITHOUT_BARRIER, _MAX_INTERIOR_ITERATIONS = 100, 10
#: A Python function may have undeclared kinks, where Newton's method is slower than a derivative-free one.
_MAX_ITERATIONS_WITH_NUMERICAL_DERIVATIVES = 100


def run_barrier_method(
    problem: Problem,
    start: Point,
    options: SolverOptions,
    fixed_mask: Mask | None = None,
    take_step: StepFunction = evaluate_target,
) -> SolverResult:
    """Run the trust-region solver and, if it stops at a domain boundary, follow the central path.

    The minimum with a barrier is displaced in proportion to the barrier's strength, so each stage starts
    from a linear extrapolation. A final run without barriers detects a minimum in the interior.
    """
    first_options = options
    if not (problem.has_exact_derivatives or problem.is_least_squares):
        first_options = options._replace(max_iterations=_MAX_ITERATIONS_WITH_NUMERICAL_DERIVATIVES)
    result = minimise_trust_region(problem, start, first_options, fixed_mask, take_step)
    if result.status != Status.INFEASIBLE:
        return result
    if problem.add_barriers(1.0) is None:
        options = options._replace(max_infeasible_steps=_MAX_INFEASIBLE_STEPS_WITHOUT_BARRIER)
        return minimise_trust_region(problem, result.point, options, fixed_mask)
    x, is_converged = result.point.x, False
    stage_starts = [x + _STRENGTH_RATIO * (start.x - x), x]
    stage_options = options._replace(max_infeasible_steps=_MAX_INFEASIBLE_STEPS_PER_STAGE)
    for strength in _STRENGTHS:
        penalised = problem.add_barriers(strength) or problem
        if (point := next(filter(None, map(penalised.try_evaluate_point, stage_starts)), None)) is None:
            return result
        stage_options = stage_options._replace(tolerance=_TOLERANCE_PER_STRENGTH * strength)
        stage = minimise_trust_region(penalised, point, stage_options, fixed_mask)
        extrapolated = stage.point.x + _STRENGTH_RATIO * (stage.point.x - x)
        can_extrapolate = is_converged and problem.bounds.is_within_bounds(extrapolated)
        x, is_converged = stage.point.x, stage.is_converged
        stage_starts = [extrapolated, x] if can_extrapolate else [x]
    point = problem.evaluate_point(x)
    options = options._replace(max_infeasible_steps=1, max_iterations=_MAX_INTERIOR_ITERATIONS)
    if (interior := minimise_trust_region(problem, point, options, fixed_mask)).is_converged:
        return interior
    return SolverResult(point, Status.CONVERGED_ON_BOUNDARY if is_converged else Status.INFEASIBLE)
