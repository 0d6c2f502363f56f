"""The rules of the trust-region method: step acceptance, radius update and termination.

Each rule is written once. It runs on one fit, on a batch with a leading axis, and on the traced arrays from
which `compiled_rules` generates machine code.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np

from fitkit.estimates.hessian_operator import Hessian, HessianOperator
from fitkit.estimates.validation import Mask
from fitkit.fitting.batched_linalg import PerFit, dot, expand_dims, is_any_true, matvec, select
from fitkit.fitting.point import Point
from fitkit.fitting.solvers.interface import SolverOptions, Status
from fitkit.fitting.solvers.subproblem import StepProblem, compute_bounded_step
from fitkit.graph import Array

_MAX_EXTRAPOLATION_LENGTH, _MAX_EXTRAPOLATED_CHANGE = 1.5, 0.5


class RuleProblem(StepProblem, Protocol):
    """The members of `Problem` on which the rules depend."""

    @property
    def row_count(self) -> int: ...
    @property
    def has_own_constraint(self) -> Mask: ...


class State(NamedTuple):
    """The latest accepted point, and what the solver has derived from its steps so far.

    Attributes
    ----------
    model_hessian
        The Hessian from which the next step is computed.
    previous_reduction
        The predicted reduction of the step to `point`; infinite if that step was damped.
    is_accepted
        Whether the latest trial became `point`.
    """

    point: Point
    model_hessian: Hessian
    diagonal_scale: Array
    previous_scale: Array
    previous_reduction: PerFit
    trust_radius: PerFit
    infeasible_step_count: PerFit
    unsuccessful_step_count: PerFit
    is_accepted: PerFit


class Proposal(NamedTuple):
    """The fields of a `Step`, with its predicted reduction and the termination criteria."""

    delta: Array
    target: Array
    trust_radius: PerFit
    is_full_step: PerFit
    is_positive_definite: PerFit
    needs_factor: PerFit
    predicted_reduction: PerFit
    rounding_error: PerFit
    is_converged: PerFit
    is_final: PerFit


class Prediction(NamedTuple):
    """The quadratic model at the target of the final step, and the `Status` of the solver.

    A parameter with a curvature near 0 can take a long step, which may raise the cost or leave the domain.
    With `is_unverified`, the step is valid only if the cost at its target is at most `max_cost`.
    """

    value: PerFit
    gradient: Array
    is_unverified: PerFit
    max_cost: PerFit
    status: PerFit


class Rules(NamedTuple):
    """The rules for one run of the solver. A `free_mask` of None selects all parameters.

    `is_linearised` is true for a Gauss-Newton Hessian, which is not extrapolated.
    """

    free_mask: Mask | None
    problem: RuleProblem
    options: SolverOptions
    is_linearised: bool

    def create_state(self, start: Point) -> State:
        zero, scale = np.zeros(start.x.shape[:-1])[()], start.diagonal_scale
        radius = zero + self.options.initial_trust_radius
        return State(start, start.hessian, scale, scale, zero + math.inf, radius, zero, zero, zero == 0)

    def propose_step(self, state: State, cost_scale: PerFit) -> Proposal:
        """Solve the subproblem and apply the termination criteria. `cost_scale` is the unit of tolerances."""
        (free_mask, problem, options, _), point, scale = self, state.point, state.diagonal_scale
        if free_mask is not None and scale.ndim > 1:
            free_mask = np.tile(free_mask, (len(scale), 1))
        model = Point(point.x, point.value, point.gradient, state.model_hessian, point.hessian_factor)
        step = compute_bounded_step(problem, model, scale, free_mask, state.trust_radius)
        predicted = -dot(step.delta, point.gradient) - 0.5 * dot(step.delta, point.apply_hessian(step.delta))
        x_error = options.parameter_resolution * dot(np.abs(point.x), scale)  # in standard deviations
        cost_error = options.cost_resolution * (abs(point.value) + problem.row_count + 1)
        size, resolution = abs(predicted), x_error * x_error
        is_near_floor = size < options.stall_tolerance * cost_scale + resolution
        has_stalled = is_near_floor & (size > options.stall_ratio * state.previous_reduction)
        is_converged = step.is_full_step & ((size <= options.tolerance * cost_scale) | has_stalled)
        is_negligible = size < options.min_reduction + options.min_resolution_fraction * resolution
        is_final = (
            select(step.is_full_step, is_converged, is_negligible & (state.unsuccessful_step_count > 0))
            | (state.infeasible_step_count >= options.max_infeasible_steps)
            | (point.value <= options.unbounded_cost)
        )
        return Proposal(*step, predicted, cost_error + x_error * (1 + x_error), is_converged, is_final)

    def update_state(self, state: State, proposal: Proposal, trial: Point) -> State:
        """Accept or reject `trial`, which is at or near the target, and update the trust radius.

        `trial.value` is infinite if the trial is infeasible or the predicted reduction is not positive.
        """
        options, point, scale, delta = self.options, state.point, state.diagonal_scale, proposal.delta
        if trial.x is not proposal.target:
            delta = np.where(trial.x == proposal.target, delta, trial.x - point.x)
        predicted, rounding_error = proposal.predicted_reduction, proposal.rounding_error
        actual, scaled_step = point.value - trial.value, delta * scale
        reduction_ratio = (actual + rounding_error) / (abs(predicted) + rounding_error)
        if is_any_true(predicted < options.small_reduction):
            gradient_ratio = -dot(delta, point.gradient + trial.gradient) / (2 * predicted)
            is_small = np.maximum(predicted, abs(actual)) < options.small_reduction
            uses_gradients = proposal.is_full_step & is_small & (gradient_ratio > reduction_ratio)
            reduction_ratio = select(uses_gradients, gradient_ratio, reduction_ratio)
        step_norm, is_infinite = dot(scaled_step, scaled_step) ** 0.5, actual == -math.inf
        radius, expanded_radius = proposal.trust_radius, options.expand_factor * step_norm
        is_expanding = (reduction_ratio > options.expand_threshold) & (expanded_radius > radius)
        radius = select(is_expanding, expanded_radius, radius)
        iterate = (
            trial,
            self._extrapolate_hessian(trial, point, delta),
            np.maximum(trial.diagonal_scale, options.min_scale_ratio * scale),
            scale,
            select(proposal.is_full_step, predicted, math.inf),
        )
        infeasible_count, unsuccessful_count = state.infeasible_step_count, state.unsuccessful_step_count
        is_unsuccessful = (reduction_ratio < options.shrink_threshold) | is_infinite
        is_accepted = ~is_unsuccessful | (reduction_ratio > options.eta)
        if is_any_true(is_unsuccessful):
            iterate = select(is_accepted, iterate, state[: len(iterate)])
            radius = select(is_unsuccessful, options.shrink_factor * step_norm, radius)
            unsuccessful_count = unsuccessful_count + is_unsuccessful
            infeasible_count = infeasible_count + ((predicted > 0) & is_infinite)
        return State(*iterate, radius, infeasible_count, unsuccessful_count, is_accepted)

    def _extrapolate_hessian(self, point: Point, previous: Point, step: Array) -> Hessian:
        """Return the Hessian at the midpoint of the next step from `point`, as in Halley's method.

        This saves about one pass. The next step is assumed parallel to `step`, along which the change of the
        Hessian is known. Its length in units of `step`, and the relative change of the curvature over it,
        must be below `_MAX_EXTRAPOLATION_LENGTH` and `_MAX_EXTRAPOLATED_CHANGE`.
        """
        if point.hessian_factor is not None or isinstance(point.hessian, HessianOperator):
            return point.hessian
        change, curvature = point.hessian - previous.dense_hessian, dot(step, matvec(point.hessian, step))
        length = -dot(step, point.gradient) / curvature
        is_small_change = abs(length * dot(step, matvec(change, step))) < _MAX_EXTRAPOLATED_CHANGE * curvature
        is_reliable = select(
            self.is_linearised, False, is_small_change & (abs(length) < _MAX_EXTRAPOLATION_LENGTH)
        )
        change *= expand_dims(expand_dims(0.5 * length))
        hessian: Array = select(is_reliable, point.hessian + change, point.hessian)
        return hessian

    def predict_minimum(self, state: State, proposal: Proposal) -> Prediction:
        """Apply the converged step with the quadratic model, which saves a pass, and set the status."""
        options, point, predicted = self.options, state.point, proposal.predicted_reduction
        is_long_entry = np.abs(proposal.delta) > options.max_unverified_step * np.abs(point.x)
        if is_any_true(is_long := is_long_entry.any(axis=-1)):
            is_long = (is_long_entry & ~self.problem.has_own_constraint).any(axis=-1)
        is_unverified = proposal.is_converged & (is_long | ~proposal.is_positive_definite)
        if is_any_true(is_unverified):  # The model of a linear problem is exact, up to rounding errors.
            is_unverified = select(
                self.problem.is_linear, is_unverified & proposal.needs_factor, is_unverified
            )
        max_cost = point.value + abs(predicted) + proposal.rounding_error + options.small_reduction
        has_drifted = np.abs(state.diagonal_scale / state.previous_scale - 1) > options.max_scale_drift
        is_slow = predicted > options.slow_reduction_ratio * state.previous_reduction
        success = select(is_slow | has_drifted.any(axis=-1), Status.CONVERGED_SLOWLY, Status.CONVERGED)
        failure = select(state.infeasible_step_count > 0, Status.INFEASIBLE, Status.NOT_CONVERGED)
        _, value, gradient, _, _ = point.extrapolate_point(proposal.delta)
        return Prediction(
            value, gradient, is_unverified, max_cost, select(proposal.is_converged, success, failure)
        )
