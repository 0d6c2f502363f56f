"""The trust-region subproblem with parameter bounds, for one fit or for a batch.

Lengths are in units of 1 / `scale`, which is about one standard deviation of each parameter. A `free_mask`
of None selects all parameters. All functions can be traced: see `batched_linalg`.
"""

from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from fitkit.estimates.hessian_operator import MIN_OPERATOR_SIZE
from fitkit.estimates.validation import Mask
from fitkit.fitting.batched_linalg import (
    PerFit,
    dot,
    expand_dims,
    is_all_true,
    is_any_true,
    iterate_update,
    matvec,
    select,
    update_fits,
)
from fitkit.fitting.cholesky import solve_batch_systems
from fitkit.fitting.curvature import WEAK_EIGENVALUE
from fitkit.fitting.point import Point
from fitkit.fitting.problem import ACTIVE_BOUND_DISTANCE, FRACTION_TO_BOUND, Bounds
from fitkit.fitting.solvers.large_subproblem import MAX_RADIUS_RATIO, solve_large_subproblem
from fitkit.graph import Array

_MIN_PARAMETERS_FOR_GROUPING, _GROUPING_RATIO = 20, 3
_SINGULAR_EIGENVALUE, _EIGENVALUE_FLOOR_RATIO = 1e-6, 0.1
#: Below this scaled eigenvalue, a step `needs_factor`.
_MIN_UNFACTORED_EIGENVALUE = 1e-7
_SADDLE_EIGENVALUE, _SADDLE_STEP_RATIO = -1e-5, 0.1
#: Both are well above the rounding errors of eigenvalues and of steps.
_EIGENSPACE_TOLERANCE, _ESCAPE_BIAS = 1e-9, 1e-9


class StepProblem(Protocol):
    """The members of `Problem` on which a step depends."""

    @property
    def bounds(self) -> Bounds: ...
    @property
    def is_linear(self) -> bool: ...
    @property
    def is_least_squares(self) -> bool: ...
    def get_resolution(self, point: Point) -> float: ...


class Step(NamedTuple):
    """A solution of the subproblem.

    `target` is x + `delta`, exactly on each bound that the step ends at. `trust_radius` replaces an infinite
    radius once a finite one is needed. `is_full_step` is false if the radius damped the Newton step.
    With `needs_factor`, the Hessian is so ill-conditioned that a step from its factor is more accurate.
    """

    delta: Array
    target: Array
    trust_radius: PerFit
    is_full_step: PerFit
    is_positive_definite: PerFit
    needs_factor: PerFit = np.True_


def compute_bounded_step(
    problem: StepProblem, point: Point, scale: Array, free_mask: Mask | None, radius: PerFit
) -> Step:
    """Return the step of the parameters in `free_mask` that stays inside their bounds.

    A step covers at most `FRACTION_TO_BOUND` of the distance to a bound that is open or more than one unit
    away, because a yield that jumped to 0 would make the gradient of its shape parameters 0.
    """
    if scale.ndim == 1 and len(scale) >= MIN_OPERATOR_SIZE:
        # A parameter whose gradient points out of its bound is active, which saves one factorisation.
        is_inactive = point.x != np.where(point.gradient > 0, problem.bounds.low, problem.bounds.high)
        is_inactive |= point.gradient == 0
        free_mask = is_inactive if free_mask is None else free_mask & is_inactive
    step = compute_unbounded_step(problem, point, scale, free_mask, radius)
    extended_target = point.x + step.delta * (1 / FRACTION_TO_BOUND)
    is_interior = (extended_target > problem.bounds.low) & (extended_target < problem.bounds.high)
    if is_all_true(is_interior):
        return step
    free_mask = np.ones(scale.shape, dtype=bool) if free_mask is None else free_mask
    is_near_bound, arguments = ~is_interior.all(axis=-1), (point, scale, free_mask, step)
    return update_fits(is_near_bound, step, partial(_apply_active_set, problem), *arguments)


def _apply_active_set(problem: StepProblem, point: Point, scale: Array, free_mask: Mask, step: Step) -> Step:
    """Fix parameters at their bounds in the order that the step reaches them, and solve again for the rest.

    Only the first bound reached is certainly active. With many parameters, the bounds reached within
    `_GROUPING_RATIO` times its step fraction are activated with it.
    """
    bounds = problem.bounds
    below, above = bounds.low - point.x, bounds.high - point.x
    min_delta = np.where(bounds.low_is_open | (below * scale < -1), FRACTION_TO_BOUND * below, below)
    max_delta = np.where(bounds.high_is_open | (above * scale > 1), FRACTION_TO_BOUND * above, above)
    # A bound within ACTIVE_BOUND_DISTANCE that `diagonal_step` crosses is in the initial active set.
    diagonal_step = -0.5 * point.gradient / scale**2
    is_low_active = (below * scale > -ACTIVE_BOUND_DISTANCE) & (diagonal_step < min_delta)
    is_high_active = (above * scale < ACTIVE_BOUND_DISTANCE) & (diagonal_step > max_delta)
    is_active = free_mask & (is_low_active | is_high_active)
    active_delta = np.where(is_active, np.where(diagonal_step < 0, min_delta, max_delta), 0.0)
    grouping_ratio = 1 if len(bounds.low) < _MIN_PARAMETERS_FOR_GROUPING else _GROUPING_RATIO

    def activate_bounds(state: tuple[Array, Mask, Step]) -> tuple[tuple[Array, Mask, Step], PerFit]:
        active_delta, is_active, step = state
        if not is_all_true(~is_active):
            model = point.extrapolate_point(active_delta)
            step = compute_unbounded_step(problem, model, scale, free_mask & ~is_active, step.trust_radius)
            step = Step(active_delta + step.delta, *step[1:])
        is_outside = ((delta := step.delta) < min_delta) | (delta > max_delta)
        if is_all_true(~is_outside):
            return (active_delta, is_active, step), False
        clipped_delta = np.minimum(np.maximum(delta, min_delta), max_delta)
        step_fraction = np.where(is_outside, clipped_delta / np.where(is_outside, delta, 1.0), np.inf)
        max_fraction = expand_dims(np.minimum.reduce(step_fraction, axis=-1)) * grouping_ratio
        is_first = is_outside & (step_fraction <= max_fraction)
        active_delta = np.where(is_first, clipped_delta, active_delta)
        return (active_delta, is_active | is_first, step), is_first.any(axis=-1)

    delta = (step := iterate_update(activate_bounds, (active_delta, is_active, step))[2]).delta
    target = np.where(delta <= below, bounds.low, np.where(delta >= above, bounds.high, point.x + delta))
    return step._replace(delta=delta, target=target)


def compute_unbounded_step(
    problem: StepProblem, point: Point, scale: Array, free_mask: Mask | None, radius: PerFit
) -> Step:
    """Return the step of the parameters in `free_mask`, ignoring their bounds.

    Cholesky factorisation is tried first, except for one small NumPy matrix: there the eigendecomposition,
    which handles every case, is as fast.
    """
    descent_direction = point.gradient / -scale
    if free_mask is not None:
        descent_direction = np.where(free_mask, descent_direction, 0.0)
    if scale.ndim == 1 and type(scale) is np.ndarray:
        is_large = len(scale) >= MIN_OPERATOR_SIZE
        if is_large and (
            solution := solve_large_subproblem(point, scale, free_mask, descent_direction, radius)
        ):
            delta = solution[0] / scale
            return Step(delta, point.x + delta, *solution[1:])
        return _compute_damped_step(problem, point, scale, free_mask, descent_direction, radius)
    matrices = point.scale_hessian(scale, free_mask)
    scaled_step, is_positive_definite = solve_batch_systems(matrices, descent_direction)
    needs_damping = ~(is_positive_definite & (dot(scaled_step, scaled_step) <= radius * radius))
    delta = scaled_step / scale
    step = Step(delta, point.x + delta, radius.copy(), ~needs_damping, is_positive_definite, radius < 0)
    arguments = point, scale, free_mask, descent_direction, radius
    return update_fits(needs_damping, step, partial(_compute_damped_step, problem), *arguments)


def _compute_damped_step(
    problem: StepProblem, point: Point, scale: Array, free_mask: Mask | None, direction: Array, radius: PerFit
) -> Step:
    """Return the Newton step with the absolute eigenvalues, damped to a length of at most `radius`.

    `direction` is the negative scaled gradient. If the Hessian is singular or indefinite, an infinite
    radius is replaced by the norm of `direction`. Near a saddle point the gradient is too small to leave
    it, so the step along the most negative eigenvector is set to `escape_length`.
    """
    if not direction.size:
        return Step(direction, point.x, radius, np.True_, np.True_)
    eigenvalues, eigenvectors = point.decompose_hessian(scale, free_mask)
    components, min_eigenvalue = matvec(eigenvectors.mT, direction), eigenvalues.T[0]
    if not is_any_true(is_singular := min_eigenvalue < _SINGULAR_EIGENVALUE):
        step, is_full_step = _solve_secular_equation(components, eigenvalues, radius)
    else:
        floor = _EIGENVALUE_FLOOR_RATIO * problem.get_resolution(point)
        if point.hessian_factor is not None and problem.is_least_squares:
            components[eigenvalues < floor] = 0.0  # Jᵀr has no component in the null space of JᵀJ.
        gradient_norm = select(problem.is_linear, np.inf, np.maximum(dot(direction, direction) ** 0.5, 1.0))
        radius = select(is_singular & (radius == np.inf), gradient_norm, radius)
        step, is_full_step = _solve_secular_equation(
            components, np.maximum(np.abs(eigenvalues), floor), radius
        )
        escape_length = np.minimum(radius, 1.0)
        is_short = dot(step, step) ** 0.5 < _SADDLE_STEP_RATIO * escape_length
        is_saddle = is_short & (min_eigenvalue < _SADDLE_EIGENVALUE)
        if is_any_true(is_saddle):
            step = select(is_saddle, _add_escape_step(step, eigenvalues, eigenvectors, escape_length), step)
            is_full_step = is_full_step & ~is_saddle
    delta = matvec(eigenvectors, step) / scale
    if free_mask is not None:
        delta = np.where(free_mask, delta, 0.0)  # Removes the rounding errors of the eigenvectors.
    conditioning = min_eigenvalue > WEAK_EIGENVALUE, min_eigenvalue < _MIN_UNFACTORED_EIGENVALUE
    return Step(delta, point.x + delta, radius, is_full_step, *conditioning)


def _add_escape_step(step: Array, eigenvalues: Array, eigenvectors: Array, length: PerFit) -> Array:
    """Scale the part of `step` in the eigenspace of the lowest, negative eigenvalue to `length`.

    At a symmetric start that part is 0. The projection of a fixed positive vector then sets the direction,
    which thus depends neither on the signs nor on the basis that the eigensolver returns. The entries of that
    vector are incommensurate, so that it is not orthogonal to a direction such as (1, -1).
    """
    is_lowest = eigenvalues <= expand_dims(eigenvalues.T[0] * (1 - _EIGENSPACE_TOLERANCE))
    bias = np.broadcast_to(_ESCAPE_BIAS / np.sqrt(np.arange(step.shape[-1]) + np.pi), step.shape)
    escape = np.where(is_lowest, step + matvec(eigenvectors.mT, bias), 0.0)
    return np.where(is_lowest, escape * expand_dims(length / dot(escape, escape) ** 0.5), step)


def _solve_secular_equation(components: Array, eigenvalues: Array, radius: PerFit) -> tuple[Array, PerFit]:
    """Return components / (eigenvalues + λ), with λ ≥ 0 that keeps it in `radius`, and whether λ = 0."""
    step, max_length = components / eigenvalues, MAX_RADIUS_RATIO * radius
    length = dot(step, step) ** 0.5
    is_full_step = length <= max_length

    def increase_damping(state: tuple[Array, PerFit, PerFit]) -> tuple[tuple[Array, PerFit, PerFit], PerFit]:
        step, length, damping = state
        increase = (length / radius - 1) * length**2 / dot(step, step / (eigenvalues + expand_dims(damping)))
        damping = damping + select(length > max_length, increase, 0.0)
        step = components / (eigenvalues + expand_dims(damping))
        length = dot(step, step) ** 0.5
        return (step, length, damping), length > max_length

    if is_any_true(length > max_length):
        step = iterate_update(increase_damping, (step, length, 0.0))[0]
    return step, is_full_step
