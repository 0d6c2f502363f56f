"""Starts at the other sign of a constrained parameter.

If both variations of a nuisance parameter change the model in the same direction, the cost can have a minimum
at each sign. Its curvature is then lower between them, where a fit starts, than at either minimum.
"""

from collections.abc import Iterator

import numpy as np

from fitkit.fitting.diagnostics import Minimum
from fitkit.fitting.multistart import Candidate, SearchState
from fitkit.fitting.nuisances import get_constrained_mask
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem
from fitkit.fitting.solvers.subproblem import compute_bounded_step

#: The number of signs that are tested, at one pass each, and the limit on the minimisations that follow.
_MIN_TESTS, _MAX_TESTS, _MAX_CANDIDATES = 2, 8, 3
#: Beyond `_MIN_TESTS`, a sign is tested if the ratio of its initial to its final curvature is below this.
_MAX_CURVATURE_RATIO = 0.7
#: The range of the Hessian's prediction for the delta cost at the other sign. Below it the signs are within
#: one error, and above it 0 is no plausible value. A candidate has less than this fraction of the prediction.
_MIN_DELTA_COST, _MAX_DELTA_COST, _MAX_DELTA_FRACTION = 0.5, 1e4, 0.5
#: The cost decreases by this multiple of Newton's predicted reduction if it is quartic instead of quadratic.
_MAX_REDUCTION_RATIO = 1.5


def _can_reach_cost(problem: Problem, point: Point, cost: float) -> bool:
    """Return False if the quadratic model at `point` has a minimum that is well above `cost`."""
    step = compute_bounded_step(problem, point, point.diagonal_scale, None, np.float64(np.inf))
    reduction = point.value - point.extrapolate_point(step.delta).value
    return bool(not step.is_full_step or point.value - _MAX_REDUCTION_RATIO * reduction < cost)


def generate_sign_flips(
    start: Point, is_exhaustive: bool, problem: Problem, state: SearchState[Minimum]
) -> Iterator[Candidate[Point]]:
    """Yield the best minimum with one sign changed. With `is_exhaustive`, every sign is tested."""
    if len(problem.data_terms) == len(problem.terms) or not state.best.is_converged:
        return
    x, curvatures = state.best.point.x, state.best.point.hessian.diagonal()
    delta_costs, ratios = 2 * curvatures * x**2, start.hessian.diagonal() / curvatures
    is_tested = get_constrained_mask(problem) & (-x > problem.bounds.low) & (-x < problem.bounds.high)
    is_tested &= (delta_costs > _MIN_DELTA_COST * problem.min_weight_scale) & (delta_costs < _MAX_DELTA_COST)
    indices, candidate_count = np.flatnonzero(is_tested), 0
    test_count = min(max(int((ratios[indices] < _MAX_CURVATURE_RATIO).sum()), _MIN_TESTS), _MAX_TESTS)
    for index in indices[np.argsort(ratios[indices])][: None if is_exhaustive else test_count]:
        best, flipped = state.best.point, state.best.point.x.copy()
        flipped[index] *= -1
        is_plausible = problem.compute_cost(flipped) < best.value + _MAX_DELTA_FRACTION * delta_costs[index]
        point = problem.search_problem.try_evaluate_point(flipped) if is_plausible else None
        if point and (is_exhaustive or _can_reach_cost(problem, point, best.value)):
            yield Candidate(point, requires_convergence=True)
            if (candidate_count := candidate_count + 1) == _MAX_CANDIDATES and not is_exhaustive:
                return
