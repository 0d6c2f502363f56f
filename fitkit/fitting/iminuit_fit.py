"""Fits by iminuit alone: `minimiser="minuit"` and `Fit.minuit`."""

import math
from typing import NamedTuple

import attrs
import numpy as np
from iminuit import Minuit
from numpy.typing import ArrayLike

from fitkit.errors import DomainError, FitError
from fitkit.fitting.curvature import Curvature, compute_covariance_factor
from fitkit.fitting.diagnostics import Minimum, classify_result
from fitkit.fitting.finite_differences import find_sigma_steps
from fitkit.fitting.local_minimisation import SEARCH_PASS_COUNT
from fitkit.fitting.minimisation import find_start
from fitkit.fitting.problem import Problem
from fitkit.fitting.profiling import Crossing, reject_lower_cost
from fitkit.fitting.solvers.interface import SolverResult, Status
from fitkit.graph import Array

#: Outside the domain the cost is this much above the highest one so far. A line search cannot interpolate
#: an infinite or huge value.
_INFEASIBLE_PENALTY = 1e3
#: iminuit's `tol`. It converges to about 0.001 standard deviations, and MINOS crossings to 0.1%.
_TOLERANCE = 1e-3
_CALLS_PER_PARAMETER = 2000
#: A parameter within this many errors of a bound is not decorrelated, so that Minuit applies its limits.
_MIN_BOUND_DISTANCE = 2.0
#: MIGRAD starts at least this fraction of a first step inside the limits.
_LIMIT_MARGIN = 0.01
#: HESSE's steps grow with |cost|. With this fraction of it they are short, but exceed its rounding errors.
_RETAINED_COST_FRACTION = 1e-4


class _Coordinates(NamedTuple):
    """Minuit's variables u, with x = origin + basis u^exponents, and their starts, steps, limits and names.

    Minuit receives the cost minus `cost_offset`, and a penalty outside `x_limits`, the limits of x that
    `limits` cannot express.
    """

    origin: Array
    basis: Array
    start: Array
    steps: Array
    limits: Array
    names: list[str]
    x_limits: Array
    cost_offset: float = 0.0
    exponents: Array | float = 1.0

    @classmethod
    def create_identity_transform(cls, problem: Problem, steps: Array, limits: Array) -> _Coordinates:
        names, size = [parameter.name for parameter in problem.free], len(problem.free)
        x_limits = np.tile([-np.inf, np.inf], (size, 1))
        return cls(np.zeros(size), np.eye(size), problem.start, steps, limits, names, x_limits)

    def rescale_variables(self) -> _Coordinates:
        """Divide each variable by the power of 2 nearest its step, as Minuit's one-sided limits assume."""
        scales = 2 ** np.round(np.log2(np.where((self.steps > 0) & (self.steps < np.inf), self.steps, 1.0)))
        start, steps, limits = self.start / scales, self.steps / scales, self.limits / scales[:, None]
        return self._replace(basis=self.basis * scales, start=start, steps=steps, limits=limits)

    def apply_quadratic_transform(self, index: int, limit: float, other_limit: float) -> _Coordinates:
        """Substitute x[index] = limit ± step u², so that a minimum on `limit` is at an interior u."""
        mask, step = np.arange(len(self.start)) == index, self.basis[index, index]
        max_value = math.sqrt(abs(other_limit - limit) / step)
        return self._replace(
            origin=np.where(mask, limit, self.origin),
            basis=self.basis * np.where(mask, math.copysign(1.0, other_limit - limit), 1.0),
            start=np.where(mask, 0.0, self.start),
            limits=np.where(mask[:, None], [-max_value, max_value], self.limits),
            exponents=1.0 + mask,
        )

    def compute_parameter_values(self, values: ArrayLike) -> Array:
        return np.asarray(self.origin + self.basis @ np.ravel(values) ** self.exponents)

    def transform_gradient(self, values: ArrayLike, gradient: Array) -> Array:
        return np.asarray(gradient @ self.basis * self.exponents * np.ravel(values) ** (self.exponents - 1))


def create_minuit(problem: Problem, errors: Array) -> Minuit:
    """Return an iminuit object at `problem.values`, with the user's names and limits and the exact gradient.

    It receives no Hessian, with which Minuit's errors of parameters that have limits are wrong.
    """
    all_free = attrs.evolve(problem, is_free=np.ones_like(problem.is_free))
    coordinates = _Coordinates.create_identity_transform(all_free, errors, problem.limits)
    minuit = _build_minuit(all_free, coordinates, has_gradient=not problem.has_derivative_discontinuities)
    minuit.fixed = ~problem.is_free
    return minuit


def _build_minuit(problem: Problem, coordinates: _Coordinates, *, has_gradient: bool) -> Minuit:
    """Return an iminuit object for the free parameters of `problem`. Invalid steps keep Minuit's default."""
    max_cost = cost if (cost := problem.compute_cost(problem.start)) < math.inf else 0.0
    low_bounds, high_bounds = coordinates.x_limits.T

    def evaluate_cost(*values: float) -> float:
        nonlocal max_cost
        x = coordinates.compute_parameter_values(values)
        is_feasible = np.isfinite(x).all() and ((x >= low_bounds) & (x <= high_bounds)).all()
        if not (is_feasible and math.isfinite(cost := problem.compute_cost(x))):
            return max_cost + _INFEASIBLE_PENALTY - coordinates.cost_offset
        max_cost = max(max_cost, cost)
        return cost - coordinates.cost_offset

    def evaluate_gradient(*values: float) -> Array:
        x = coordinates.compute_parameter_values(values)
        try:
            gradient = problem.objective.compute_expansion(problem.expand_values(x), 1).gradient
        except DomainError:
            return np.zeros_like(x)
        return coordinates.transform_gradient(values, np.nan_to_num(gradient))

    gradient_function = evaluate_gradient if has_gradient else None
    minuit = Minuit(evaluate_cost, *coordinates.start, grad=gradient_function, name=coordinates.names)
    minuit.errordef = 1.0
    for index, ((low, high), step) in enumerate(zip(coordinates.limits, coordinates.steps, strict=True)):
        minuit.limits[index] = low, high
        if 0 < step < math.inf:
            minuit.errors[index] = step
    return minuit


def _select_parameter_coordinates(problem: Problem) -> _Coordinates:
    """Return the free parameters, limited also by the model's bounds. Raise if the start is infeasible."""
    problem.objective.select_executors(SEARCH_PASS_COUNT * len(problem.free))
    start = problem.evaluate_point(problem.start)
    steps = find_sigma_steps(problem, start, np.ones(len(start.x), dtype=bool))
    limits = np.column_stack([problem.bounds.low, problem.bounds.high])
    return _Coordinates.create_identity_transform(problem, steps, limits)


def _select_interior_coordinates(problem: Problem) -> _Coordinates:
    """Return the free parameters, moved off the limits, where Minuit's transformation has a gradient of 0."""
    coordinates = _select_parameter_coordinates(problem)
    low, high = coordinates.limits.T
    margins = _LIMIT_MARGIN * np.nan_to_num(np.minimum(coordinates.steps, high - low), posinf=0.0)
    start = np.clip(problem.start, low + margins, high - margins)
    start = start if problem.compute_cost(start) < math.inf else problem.start
    return coordinates._replace(start=start).rescale_variables()


def _select_decorrelated_coordinates(problem: Problem) -> _Coordinates:
    """Replace the parameters far from their bounds by linear combinations with a unit covariance.

    With strongly correlated parameters, MIGRAD stops several errors before the minimum, and the finite
    differences of HESSE give errors that are wrong by 20%.
    """
    coordinates, x = _select_parameter_coordinates(problem), problem.start
    point = problem.search_problem.try_evaluate_point(x) if problem.has_exact_derivatives else None
    if (
        problem.has_derivative_discontinuities
        or point is None
        or (factor := compute_covariance_factor(point)) is None
    ):
        return coordinates.rescale_variables()
    sigma_scale = math.sqrt(problem.min_weight_scale)
    errors = np.linalg.norm(factor, axis=1) * sigma_scale
    is_far = problem.bounds.compute_distances(x) > _MIN_BOUND_DISTANCE * errors
    if not is_far.any() or (factor := compute_covariance_factor(point, ~is_far)) is None:
        return coordinates.rescale_variables()
    basis = coordinates.basis.copy()
    basis[:, is_far] = factor * sigma_scale
    return coordinates._replace(
        origin=np.where(is_far, x, 0.0),
        basis=basis,
        start=np.where(is_far, 0.0, x),
        steps=np.where(is_far, 1.0, coordinates.steps),
        limits=np.where(is_far[:, None], coordinates.x_limits, coordinates.limits),
        x_limits=np.where(is_far[:, None], coordinates.limits, coordinates.x_limits),
        cost_offset=(1 - _RETAINED_COST_FRACTION) * float(point.value),
    ).rescale_variables()


def _prepare_minuit(problem: Problem, coordinates: _Coordinates) -> Minuit:
    minuit = _build_minuit(problem, coordinates, has_gradient=not problem.has_derivative_discontinuities)
    minuit.tol, minuit.errordef = _TOLERANCE, problem.min_weight_scale
    return minuit


@np.errstate(all="ignore")
def run_minuit_minimisation(problem: Problem, *, is_warm_start: bool = False) -> Minimum:
    """Run MIGRAD in the parameters and then in decorrelated coordinates, and HESSE, without a search.

    A missing or infeasible start is derived from the data.
    """
    start = problem.start if is_warm_start else find_start(problem)
    methods = [] if np.array_equal(start, problem.start) else ["automatic start"]
    current = problem = problem.replace_start(start)
    for select_coordinates in (_select_interior_coordinates, _select_decorrelated_coordinates):
        minuit = _prepare_minuit(current, coordinates := select_coordinates(current))
        is_converged = minuit.migrad(_CALLS_PER_PARAMETER * len(problem.free), use_simplex=False).valid
        x = coordinates.compute_parameter_values(np.array(minuit.values))
        if not (problem.bounds.is_within_bounds(x) and problem.try_evaluate_point(x)):
            is_converged = False
            break
        current = problem.replace_start(x)
    return run_hesse(problem, is_converged, current.start).prepend_methods(*methods, "MIGRAD")


@np.errstate(all="ignore")
def run_hesse(problem: Problem, is_converged: bool, x: Array) -> Minimum:
    """Take the covariance from HESSE at `x`. The exact Hessian names the parameters of a degenerate minimum.

    HESSE forces a singular matrix to be positive definite, and Minuit's transformation makes the error of a
    parameter at a limit meaningless. Both are reported as NaN.
    """
    current = problem.replace_start(x)
    minuit = _prepare_minuit(current, coordinates := _select_decorrelated_coordinates(current))
    minuit.strategy = 2  # Refines the finite-difference steps.
    state, status = minuit.hesse().fmin, Status.CONVERGED if is_converged else Status.NOT_CONVERGED
    assert state is not None
    minimum = classify_result(problem, SolverResult(problem.evaluate_point(x), status))
    minimum = attrs.evolve(minimum, methods=("HESSE",))
    if not (minimum.curvature.is_positive_definite or problem.has_derivative_discontinuities):
        return minimum
    free_mask, empty_mask = ~minimum.at_limit, np.zeros(len(x), dtype=bool)
    factor = np.full((len(x), len(x)), np.nan)
    if state.hesse_failed or state.has_made_posdef_covar or minuit.covariance is None:
        curvature = Curvature(factor, empty_mask, free_mask, empty_mask, 0.0)
        note = "HESSE found no positive definite covariance."
        return attrs.evolve(minimum, curvature=curvature).add_notes(note)
    block = np.ix_(free_mask, free_mask)
    covariance = np.array(minuit.covariance)[block] / minuit.errordef
    errors = np.sqrt(covariance.diagonal())
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / errors / errors[:, None])
    factor[free_mask] = 0.0
    factor[block] = coordinates.basis[block] @ (errors[:, None] * eigenvectors * np.sqrt(np.abs(eigenvalues)))
    curvature = Curvature(factor, empty_mask, empty_mask, empty_mask, minimum.curvature.min_eigenvalue)
    return attrs.evolve(minimum, curvature=curvature)


@np.errstate(all="ignore")
def run_minos(problem: Problem, minimum: Minimum, index: int, delta_cost: float) -> tuple[Crossing, Crossing]:
    """Return the distances below and above `problem.start` at which MINOS finds the rise `delta_cost`."""
    coordinates, start = _select_interior_coordinates(problem), float(problem.start[index])
    bounds = [float(problem.bounds.low[index]), float(problem.bounds.high[index])]
    active_side = int(bounds[1] - start < start - bounds[0])
    if is_reflected := minimum.at_limit[index] and not minimum.is_on_boundary:
        # MINOS often fails from a minimum on one of Minuit's own limits.
        coordinates = coordinates.apply_quadratic_transform(
            index, bounds[active_side], bounds[1 - active_side]
        )
    minuit, name = _prepare_minuit(problem, coordinates), problem.free[index].name
    minuit.errordef, call_limit = delta_cost, _CALLS_PER_PARAMETER * len(problem.free)
    if not minuit.migrad(call_limit, use_simplex=False).hesse().valid:
        raise FitError(f"MINOS needs a valid minimum of MIGRAD for {name!r}. Fit without minimiser=.")
    values, errors = np.array(minuit.values), minuit.minos(name, ncall=call_limit).merrors[name]
    assert minuit.fval is not None
    reject_lower_cost(
        problem, minimum.point, coordinates.compute_parameter_values(values), minuit.fval, delta_cost
    )
    sides = [
        (errors.lower, errors.lower_valid, errors.at_lower_limit),
        (errors.upper, errors.upper_valid, errors.at_upper_limit),
    ]
    if is_reflected:
        sides[active_side] = 0.0, True, True
    crossings = []
    for bound, (offset, is_valid, is_at_limit) in zip(bounds, sides, strict=True):
        if not (is_valid or is_at_limit):
            reason = "found a lower minimum" if errors.lower_new_min or errors.upper_new_min else "failed"
            raise FitError(f"Minuit's MINOS {reason} for {name!r}. Fit without minimiser=.")
        x = coordinates.compute_parameter_values(values + offset * (np.arange(len(values)) == index))
        crossings.append(Crossing(float(abs((bound if is_at_limit else x[index]) - start)), is_at_limit))
    return crossings[0], crossings[1]
