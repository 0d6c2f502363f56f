"""Newton's method in a trust region: the loops that apply the `rules` to one fit and to a batch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fitkit.estimates.validation import Mask
from fitkit.fitting.batched_linalg import Indices, assign_rows, concatenate_batches, select, take
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem
from fitkit.fitting.solvers.compiled_rules import select_rules
from fitkit.fitting.solvers.interface import SolverOptions, SolverResult, Status
from fitkit.fitting.solvers.rules import Proposal, Rules, State
from fitkit.graph import Array

#: Takes the proposed step from the point, and returns the evaluated point at or near its target; None if that
#: is infeasible.
type StepFunction = Callable[[Problem, Point, Proposal, State], Point | None]

_STATUSES = tuple(Status)


def evaluate_target(problem: Problem, point: Point, proposal: Proposal, state: State) -> Point | None:
    return problem.try_evaluate_point(proposal.target)


@np.errstate(all="ignore")
def minimise_trust_region(
    problem: Problem,
    start: Point,
    options: SolverOptions,
    fixed_mask: Mask | None = None,
    take_step: StepFunction = evaluate_target,
) -> SolverResult:
    """Take Newton steps until the predicted reduction is below `options.tolerance`."""
    free_mask = None if fixed_mask is None else ~fixed_mask
    interpreted = Rules(free_mask, problem, options, start.hessian_factor is not None)
    rules, point, checkpoint = select_rules(problem, start, interpreted), start, start
    state: Any = rules.create_state(start)
    for iteration in range(1, options.max_iterations + 1):
        proposal = rules.propose_step(state, cost_scale := problem.get_cost_scale(point))
        if point.hessian_factor is not None and rules is not interpreted and proposal.needs_factor:
            rules, state = interpreted, state.unpack_fields()._replace(point=point)
            proposal = rules.propose_step(state, cost_scale)
        if proposal.is_final:
            break
        if iteration % options.progress_interval == 0:
            if not _has_progressed(problem, checkpoint, point, options):
                break
            checkpoint = point
        trial = take_step(problem, point, proposal, state) if proposal.predicted_reduction > 0 else None
        trial = trial or start._replace(x=proposal.target, value=math.inf)
        state = rules.update_state(state, proposal, trial)
        point = trial if state.is_accepted else point
    prediction, minimum = rules.predict_minimum(state, proposal), point
    if proposal.is_converged and (
        not prediction.is_unverified or problem.compute_cost(proposal.target) <= prediction.max_cost
    ):
        minimum = Point(proposal.target, prediction.value, prediction.gradient, *point[3:])
    statistics = state.infeasible_step_count, state.unsuccessful_step_count, proposal.is_positive_definite
    return SolverResult(minimum, _STATUSES[int(prediction.status)], *statistics, point)


@np.errstate(all="ignore")
def minimise_trust_region_batch(
    problem: Problem,
    starts: Point,
    options: SolverOptions,
    fixed_mask: Mask,
    evaluate: Callable[[Array, Indices], Point],
) -> SolverResult:
    """Run `minimise_trust_region` on independent fits that differ only in their data.

    `evaluate(x, indices)` returns the points of the fits with these indices.
    """
    count, active = len(starts.x), np.flatnonzero(starts.is_finite)
    statistics = np.zeros(count), np.zeros(count), np.zeros(count, dtype=bool)
    results = SolverResult(take(starts, np.arange(count)), np.full(count, Status.NOT_CONVERGED), *statistics)
    if not (len(active) and options.max_iterations):
        return results
    rules = select_rules(
        problem, starts, Rules(~fixed_mask if fixed_mask.any() else None, problem, options, False)
    )
    state, cost_scale = rules.create_state(take(starts, active)), problem.get_cost_scale(starts)
    finished: list[tuple[Indices, State, Proposal]] = []
    for remaining in reversed(range(options.max_iterations)):
        proposal = rules.propose_step(state, np.full(len(active), cost_scale))
        is_final = proposal.is_final | (remaining == 0)
        if is_final.all():
            finished.append((active, state, proposal))
            break
        if is_final.any():
            finished.append(take((active, state, proposal), is_final))
            active, state, proposal = take((active, state, proposal), ~is_final)
        trial = evaluate(proposal.target, active)
        trial.value[~(trial.is_finite & (proposal.predicted_reduction > 0))] = math.inf
        state = rules.update_state(state, proposal, trial)
    indices, state, proposal = concatenate_batches(finished)
    prediction, is_applied = rules.predict_minimum(state, proposal), proposal.is_converged.copy()
    if (mask := prediction.is_unverified).any():
        is_applied[mask] = evaluate(proposal.target[mask], indices[mask]).value <= prediction.max_cost[mask]
    predicted = Point(proposal.target, prediction.value, prediction.gradient, state.point.hessian)
    statistics = state.infeasible_step_count, state.unsuccessful_step_count, proposal.is_positive_definite
    minima = SolverResult(select(is_applied, predicted, state.point), prediction.status, *statistics)
    return assign_rows(results, indices, minima)


def _has_progressed(problem: Problem, before: Point, after: Point, options: SolverOptions) -> bool:
    """Return whether the cost fell noticeably, or a parameter is converging to a bound, as `a` does in √a."""
    distances_before, distances = (problem.bounds.compute_distances(point.x) for point in (before, after))
    is_lower = before.value - after.value >= options.min_progress * problem.get_cost_scale(after)
    return bool(is_lower or (distances < distances_before / 2).any())
