"""MIGRAD on the real cost with exact derivatives, as the last step of a Newton minimisation.

MIGRAD works in the coordinates z of x = start.x + basis z, in which the Hessian at the start is 2 I. It thus
receives no negative curvature and no limit. Its transformation of limits does not apply correctly to a
supplied Hessian.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from iminuit import Minuit

from fitkit.estimates.validation import Mask
from fitkit.fitting.curvature import compute_covariance_factor
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem
from fitkit.fitting.solvers.interface import SolverOptions, SolverResult, Status
from fitkit.fitting.solvers.rules import Proposal, State
from fitkit.graph import Array

#: `tolerance` is the goal for the estimated distance to the minimum (EDM), at Minuit's default value.
#: `max_iterations` limits the evaluations, and `small_reduction` is the least reduction that counts.
MIGRAD_OPTIONS = SolverOptions(tolerance=2e-4, max_iterations=40, small_reduction=1e-6)
#: Minuit's own linear algebra is dense and cubic, so above the first dimension it gets only the second.
MAX_DIMENSION, RESTRICTED_DIMENSION = 60, 8
_MIN_BASIS_EIGENVALUE = 1e-8
#: Minuit's EDM goal is this factor times `tol`, and it accepts an EDM of up to `_ACCEPTED_EDM_RATIO` goals.
_EDM_PER_TOL, _ACCEPTED_EDM_RATIO = 0.002, 10
_INFEASIBLE_PENALTY, _ROUNDING_MARGIN = 1e6, 100
#: MIGRAD takes the step after which the predicted reduction is expected to be below this.
_HANDOVER_REDUCTION = 1e-5
#: A step is unconstrained if its derivative of the cost is within this fraction of the Newton step's.
_MAX_STEP_MISMATCH = 0.05
#: Points closer than this, in standard deviations, share one pass. Their costs may differ only by rounding
#: errors, which a line search would spend many passes on.
_CACHE_RESOLUTION = 1e-4


class _Evaluation(NamedTuple):
    """The cost and its gradient in z, and the evaluated point; None outside the domain."""

    value: float
    gradient: list[float]
    point: Point | None


class _Evaluations(dict[tuple[float, ...], _Evaluation]):
    """The evaluations of one run by z. A missing one takes a pass, unless an earlier pass was very near."""

    def __init__(self, problem: Problem, start: Point, basis: Array) -> None:
        self._problem, self._origin = problem, start.x
        self._unit = unit = problem.min_weight_scale  # The cost difference at one standard deviation.
        self._basis: Array = basis if unit == 1 else basis * math.sqrt(unit)
        self._gradient_basis: Array = basis if unit == 1 else basis / math.sqrt(unit)
        gradient = start.gradient.dot(self._gradient_basis).tolist()
        self._edm = math.sumprod(gradient, gradient) / 4
        # Minuit's precision is relative to the cost, so `_offset` shifts the minimum to about 0.
        self._offset = float(start.value) - self._edm * unit
        self[(0.0,) * len(gradient)] = _Evaluation((float(start.value) - self._offset) / unit, gradient, None)
        self._passes: list[tuple[float, ...]] = []

    def __missing__(self, z: tuple[float, ...]) -> _Evaluation:
        for other in self._passes:
            if math.dist(z, other) < _CACHE_RESOLUTION:
                return self[other]
        x, problem = self._origin + self._basis.dot(z), self._problem
        if problem.bounds.is_within_bounds(x) and (point := problem.try_evaluate_point(x)):
            value = (float(point.value) - self._offset) / self._unit
            self[z] = _Evaluation(value, point.gradient.dot(self._gradient_basis).tolist(), point)
        else:
            penalty = self._edm + _INFEASIBLE_PENALTY * (1 + math.sumprod(z, z))
            self[z] = _Evaluation(penalty, [2 * _INFEASIBLE_PENALTY * entry for entry in z], None)
        self._passes.append(z)
        return self[z]


class _UnconstrainedMinuit(Minuit):
    """No parameter is fixed, so `nfit` need not query each one, which every `migrad` call would do."""

    @property
    def nfit(self) -> int:
        return int(self.npar)


class ReusableMigrad:
    """An iminuit object with a replaceable cost, because constructing one takes longer than a small fit."""

    def __init__(self, dimension: int) -> None:
        self._evaluations: Mapping[tuple[float, ...], _Evaluation] = {}
        hessian = 2 * np.eye(dimension)  # At strategy 0, MIGRAD requests it only at the start.
        self._minuit = _UnconstrainedMinuit(
            lambda *z: self._evaluations[z].value,
            *[0.0] * dimension,
            grad=lambda *z: self._evaluations[z].gradient,  # type: ignore[arg-type]
            hessian=lambda *z: hessian,
            name=[f"z{index}" for index in range(dimension)],
        )
        self._minuit.strategy = 0

    def minimise_cost(self, evaluations: _Evaluations, edm_goal: float, call_limit: int) -> bool:
        """Minimise from z = 0, and return MIGRAD's verdict."""
        self._evaluations, self._minuit.tol = evaluations, edm_goal / _EDM_PER_TOL
        try:
            return bool(self._minuit.reset().migrad(call_limit, iterate=1, use_simplex=False).valid)
        finally:
            self._evaluations = {}  # Releases the reference to the data.


#: Instances by dimension. A fit removes one while it uses it, so threads never share an instance.
_migrad_pool: dict[int, ReusableMigrad] = {}


def compute_migrad_basis(point: Point, fixed_mask: Mask | None = None) -> Array | None:
    """Return directions F with Fᵀ H F = 2 I that are 0 in `fixed_mask`; None unless H is definite.

    Above `MAX_DIMENSION` free parameters, they span only the Newton step and the profile directions H⁻¹ eᵢ of
    the parameters that it moves most, in which the quadratic model is least reliable.
    """
    if len(point.x) - (0 if fixed_mask is None else np.count_nonzero(fixed_mask)) <= MAX_DIMENSION:
        return compute_covariance_factor(point, fixed_mask)
    free_mask = np.ones(len(point.x), dtype=bool) if fixed_mask is None else ~fixed_mask
    scale = point.diagonal_scale
    if (factorisation := point.build_scaled_operator(scale, free_mask).factorise_matrix()) is None:
        return None
    loads = np.zeros((len(scale), RESTRICTED_DIMENSION))
    loads[:, 0] = np.where(free_mask, point.gradient / scale, 0.0)
    moves = np.where(free_mask, np.abs(factorisation.solve_system(loads[:, 0])), -1.0)
    loads[np.argsort(moves)[1 - RESTRICTED_DIMENSION :], np.arange(1, RESTRICTED_DIMENSION)] = 1.0
    directions = factorisation.solve_system(loads)
    gram = loads.T @ directions
    norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1.0))
    eigenvalues, vectors = np.linalg.eigh(gram / norms / norms[:, None])
    is_independent = eigenvalues > _MIN_BASIS_EIGENVALUE
    combinations = vectors[:, is_independent] * np.sqrt(2 / eigenvalues[is_independent]) / norms[:, None]
    return np.asarray(directions @ combinations / scale[:, None])


def run_migrad_solver(
    problem: Problem,
    start: Point,
    options: SolverOptions,
    fixed_mask: Mask | None = None,
    basis: Array | None = None,
) -> SolverResult:
    """Run MIGRAD from the evaluated point `start`. Each z is evaluated once, in one pass over the data.

    `basis` defaults to `compute_migrad_basis` at `start`. The result holds the lowest point that MIGRAD
    evaluated besides `start`, or `start` if there is none.
    """
    if basis is None and (basis := compute_migrad_basis(start, fixed_mask)) is None:
        return SolverResult(start, Status.NOT_CONVERGED)
    dimension, evaluations = basis.shape[1], _Evaluations(problem, start, basis)
    rounding_edm = options.parameter_resolution**2 * (start.x * start.x).dot(start.hessian.diagonal())
    edm_goal = max(
        options.tolerance, _ROUNDING_MARGIN * dimension * float(rounding_edm) / problem.min_weight_scale
    )
    migrad = _migrad_pool.pop(dimension, None) or ReusableMigrad(dimension)
    is_valid = migrad.minimise_cost(evaluations, edm_goal, options.max_iterations)
    _migrad_pool[dimension] = migrad
    points = [evaluation.point for evaluation in evaluations.values() if evaluation.point]
    lowest = min(points, key=lambda point: point.value, default=start)
    return SolverResult(lowest, Status.CONVERGED if is_valid else Status.NOT_CONVERGED)


class MigradHandover:
    """A `StepFunction` that lets MIGRAD take the last step, so that its pass replaces one of Newton's.

    MIGRAD's first step is the Newton step, and the gradient at its end decides MIGRAD's verdict. The
    trust-region solver then continues from that point, usually only to confirm its own tolerance.
    """

    def __init__(self) -> None:
        self._result: SolverResult | None = None

    @property
    def has_result(self) -> bool:
        return self._result is not None

    def __call__(self, problem: Problem, point: Point, proposal: Proposal, state: State) -> Point | None:
        if (
            self._result is None
            and _is_last_step(problem, proposal.predicted_reduction, state.previous_reduction)
            and proposal.is_full_step
        ):
            model = Point(*point[:3], state.model_hessian, point.hessian_factor)
            if trial := self.take_step(problem, model, proposal.delta):
                return trial
        return problem.try_evaluate_point(proposal.target)

    def take_step(self, problem: Problem, model: Point, delta: Array) -> Point | None:
        """Run MIGRAD from `model` and return its point, or None unless `delta` is its first step.

        The two differ if the Hessian is not positive definite or a bound clips `delta`.
        """
        fixed_mask = None
        if np.count_nonzero(delta) < len(delta):
            fixed_mask = (delta == 0) & (problem.bounds.compute_distances(model.x) == 0)
        if (basis := compute_migrad_basis(model, fixed_mask)) is None:
            return None
        gradient, descent = model.gradient.dot(basis), -model.gradient.dot(delta)
        if not abs(gradient.dot(gradient) / 2 - descent) < _MAX_STEP_MISMATCH * descent:
            return None
        self._result = run_migrad_solver(problem, model, MIGRAD_OPTIONS, basis=basis)
        return None if self._result.point is model else self._result.point

    def has_verified(self, problem: Problem, minimum: Point) -> bool:
        """Return whether MIGRAD has converged, at a cost that is within its tolerance of `minimum`."""
        result = self._result
        return result is not None and result.is_converged and is_within_edm(problem, result.point, minimum)


def _is_last_step(problem: Problem, reduction: float, previous_reduction: float) -> bool:
    """Extrapolate the quadratic convergence δ → c δ². Without a previous step, c is about 1 / row_count."""
    if problem.is_linear:
        return True
    unit = problem.min_weight_scale
    is_known = previous_reduction < math.inf
    rate = reduction / previous_reduction**2 if is_known else 1 / (unit * max(problem.row_count, 1))
    return rate * reduction**2 < _HANDOVER_REDUCTION * unit


def is_within_edm(problem: Problem, point: Point, minimum: Point) -> bool:
    """Return whether the costs differ by less than the largest EDM that Minuit accepts."""
    tolerance = _ACCEPTED_EDM_RATIO * MIGRAD_OPTIONS.tolerance * problem.min_weight_scale
    return bool(abs(point.value - minimum.value) < tolerance)
