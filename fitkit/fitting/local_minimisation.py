"""A local minimisation from one start, which sequences the solvers."""

import attrs
import numpy as np

from fitkit.costs.protocols import LeastSquaresTerm
from fitkit.estimates.hessian_operator import MIN_OPERATOR_SIZE
from fitkit.estimates.validation import Mask
from fitkit.fitting import diagnostics, finite_differences
from fitkit.fitting.cholesky import has_eigenvalues_above
from fitkit.fitting.curvature import WEAK_EIGENVALUE
from fitkit.fitting.diagnostics import Minimum, classify_result
from fitkit.fitting.initial_values import can_skip_gauss_newton, run_gauss_newton
from fitkit.fitting.plateaus import reject_residual_curvature, remove_spurious_errors
from fitkit.fitting.point import Point
from fitkit.fitting.problem import ACTIVE_BOUND_DISTANCE, EQUAL_COST_TOLERANCE, Problem
from fitkit.fitting.solvers.barrier import FINAL_STRENGTH, run_barrier_method
from fitkit.fitting.solvers.derivative_free import DERIVATIVE_FREE_OPTIONS, run_derivative_free_minimisation
from fitkit.fitting.solvers.interface import COARSE_OPTIONS, SolverOptions, SolverResult, Status
from fitkit.fitting.solvers.migrad import (
    MAX_DIMENSION,
    MIGRAD_OPTIONS,
    RESTRICTED_DIMENSION,
    MigradHandover,
    compute_migrad_basis,
    is_within_edm,
    run_migrad_solver,
)
from fitkit.fitting.solvers.trust_region import StepFunction, evaluate_target, minimise_trust_region
from fitkit.graph import Array
lazy from fitkit.fitting.finite_differences import (
    estimate_hessian,
    find_implicit_bounds,
    find_insensitive_parameters,
)

#: The expected numbers of passes, from which the engine decides whether to compile.
SEARCH_PASS_COUNT, _FINAL_PASS_COUNT = 10, 10
#: The tolerance is this times sample_size³, clipped. The last step then changes the errors by at most 1e-5.
_TOLERANCE_PER_CUBED_ROW, _MIN_TOLERANCE, MAX_TOLERANCE = 1e-16, 1e-14, 1e-7
#: Below this scaled eigenvalue the Hessian has too few digits, so least squares keeps its Hessian factor.
_ILL_CONDITIONED_EIGENVALUE = 1e-10
_MAX_DIAGONAL_CHANGE, _MIN_COST_PER_ROW = 0.2, 0.1
_GAUSS_NEWTON = "Gauss-Newton"


@np.errstate(all="ignore")
def classify_start(problem: Problem) -> Minimum:
    """Run HESSE at `problem.start`. The result is converged if the Newton step there is negligible."""
    problem = problem.search_problem if problem.is_linear else problem
    point, options = problem.evaluate_point(problem.start), COARSE_OPTIONS._replace(max_iterations=1)
    is_converged = point.is_finite and minimise_trust_region(problem, point, options).is_converged
    status = Status.CONVERGED if is_converged else Status.NOT_CONVERGED
    return classify_result(problem, SolverResult(point, status)).prepend_methods(
        _get_hessian_label(problem, point)
    )


def minimise_locally(problem: Problem, start: Point) -> Minimum:
    """Minimise from `start`. Least squares takes Gauss-Newton steps first, then uses the exact Hessian."""
    if not problem.is_least_squares:
        return _minimise_mixed_sum(problem, start)
    if start.hessian_factor is None and not problem.is_linear and can_skip_gauss_newton(problem, start):
        return _run_solvers(problem, start, MigradHandover())  # `fit_subsample` has taken those steps.
    linearised, coarse = problem.gauss_newton_problem, None
    if not problem.is_linear and start.is_finite:
        start = (coarse := run_gauss_newton(linearised, start)).point
    is_exact = problem.is_linear and len(problem.data_terms) == len(problem.terms)
    is_ill_conditioned = (start.hessian_factor is None or not is_exact) and _is_ill_conditioned(start)
    if is_exact or is_ill_conditioned:
        is_reusable = problem.is_linear and (start.hessian_factor is not None or not is_ill_conditioned)
        linearised = linearised if is_reusable else problem.factored_problem
        point = start if is_reusable else linearised.try_evaluate_point(start.x) or start
        minimum = _run_solvers(linearised, point)
        if is_exact or not minimum.curvature.zero_curvature_mask.any():
            return minimum
    problem.objective.select_executors(_FINAL_PASS_COUNT)
    handover, first_point = MigradHandover(), None
    if coarse and coarse.is_converged and (origin := coarse.evaluated_point):
        first_point = handover.take_step(problem, origin, start.x - origin.x)
    feasible = first_point or problem.try_evaluate_point(start.x) or problem.try_evaluate_point(problem.start)
    start = feasible or problem.evaluate_point(start.x)
    return _run_solvers(problem, start, handover if coarse else None)


@np.errstate(all="ignore")
def resume_minimisation(problem: Problem) -> Minimum | None:
    """Minimise with the exact Hessian from `problem.start`, a previous minimum; None if it is infeasible."""
    problem.objective.select_executors(_FINAL_PASS_COUNT)
    start = problem.try_evaluate_point(problem.start)
    return None if start is None else _run_solvers(problem, start)


def _minimise_mixed_sum(problem: Problem, start: Point) -> Minimum:
    """Use the exact Hessian, unless the least-squares terms of the sum, if any, are ill-conditioned."""
    terms = [term.linearise_residuals() for term in problem.terms if isinstance(term, LeastSquaresTerm)]
    if (
        terms
        and (point := problem.replace_terms(terms).try_evaluate_point(start.x))
        and _is_ill_conditioned(point)
    ):
        linearised = problem.factored_problem
        minimum = _run_solvers(linearised, linearised.evaluate_point(start.x))
        needs_factor = minimum.curvature.min_eigenvalue < _ILL_CONDITIONED_EIGENVALUE
        if minimum.is_converged and needs_factor and not minimum.curvature.zero_curvature_mask.any():
            return minimum
        start = problem.try_evaluate_point(minimum.point.x) or start
    return _run_solvers(problem, start)


def _is_ill_conditioned(point: Point) -> bool:
    return not has_eigenvalues_above(point, _ILL_CONDITIONED_EIGENVALUE)


def _run_newton(
    problem: Problem, start: Point, fixed_mask: Mask | None = None, take_step: StepFunction = evaluate_target
) -> SolverResult:
    sample_size = sum(traits.row_count or 0 for traits in problem.traits if not traits.is_asimov)
    tolerance = min(max(_TOLERANCE_PER_CUBED_ROW * sample_size**3, _MIN_TOLERANCE), MAX_TOLERANCE)
    if len(problem.free) >= MIN_OPERATOR_SIZE and not problem.is_least_squares:
        tolerance = MAX_TOLERANCE  # Few bins may hold many events here, and each pass is costly.
    return run_barrier_method(problem, start, SolverOptions(tolerance), fixed_mask, take_step)


def _run_solvers(problem: Problem, start: Point, handover: MigradHandover | None = None) -> Minimum:
    """Run Newton's method with MIGRAD, and then the solvers and checks that the diagnostics select.

    `handover` is that of the Gauss-Newton steps which led to `start`, if any.
    """
    methods = [] if handover is None else [_GAUSS_NEWTON, *["MIGRAD"] * handover.has_result]
    handover, result = handover or MigradHandover(), SolverResult(start, Status.NOT_CONVERGED)
    if start.is_finite:
        result = _run_newton(problem, start, take_step=handover)
    methods += ["Newton" if start.hessian_factor is None else _GAUSS_NEWTON]
    methods += ["interior point"] if result.status == Status.CONVERGED_ON_BOUNDARY else []
    minimum = classify_result(problem, result)
    may_be_bounded = (
        result.infeasible_step_count and not minimum.is_valid and not problem.has_derivative_discontinuities
    )
    bounded_minimum = _find_minimum_on_implicit_bounds(problem, minimum) if may_be_bounded else None
    is_weak = abs(minimum.curvature.min_eigenvalue) < WEAK_EIGENVALUE and start.hessian_factor is None
    if bounded_minimum:
        minimum = bounded_minimum
    elif diagnostics.is_curvature_check_required(result.status, is_weak):
        minimum = classify_result(problem, SolverResult(_refine_hessian(problem, minimum), Status.CONVERGED))
    if not bounded_minimum and diagnostics.has_unreliable_derivatives(problem, minimum, result):
        minimum = _run_derivative_free_solver(problem, minimum.point)
        methods += ["MIGRAD", "SIMPLEX", "finite-difference Hessian"]
    else:
        minimum, migrad_methods = _apply_migrad_status(problem, minimum, handover, result.evaluated_point)
        methods += [*migrad_methods, _get_hessian_label(problem, minimum.point)]
    if not bounded_minimum:
        minimum = _verify_errors(problem, minimum, result.status)
    return minimum.prepend_methods(*dict.fromkeys(methods))


def _get_hessian_label(problem: Problem, point: Point) -> str:
    if point.hessian_factor is not None and not problem.is_linear:
        return "Gauss-Newton Hessian"
    return "exact Hessian" if problem.has_exact_derivatives else "finite-difference Hessian"


def _verify_errors(problem: Problem, minimum: Minimum, status: Status) -> Minimum:
    """Profiles are not tested while `residual_std` is an initial overestimate, which makes the cost small."""
    if not minimum.is_converged or problem.is_linear:
        return minimum
    minimum = reject_residual_curvature(problem, minimum)
    if problem.residual_stds and minimum.point.value < _MIN_COST_PER_ROW * problem.row_count:
        return minimum
    mask = diagnostics.find_errors_to_verify(problem, status, minimum.point.x, minimum.curvature.errors)
    return remove_spurious_errors(problem, minimum, mask | minimum.is_nonsmooth)


def _refine_hessian(problem: Problem, minimum: Minimum) -> Point:
    """Evaluate the Hessian again after Newton steps along the well-determined eigenvectors.

    Next to a curved manifold of degenerate minima, the Hessian has a spurious curvature along the manifold.
    A diagonal entry that these small steps change by more than `_MAX_DIAGONAL_CHANGE` tends to 0.
    """
    point, free_mask = minimum.point, ~minimum.at_limit
    for _ in range(2 if free_mask.any() and point.hessian_factor is None else 1):
        point = problem.try_evaluate_point(point.x) or point
        step = _compute_well_determined_step(point, free_mask)
        point = point.extrapolate_point(step) if problem.bounds.is_within_bounds(point.x + step) else point
    diagonal = minimum.point.hessian.diagonal()
    is_stable = np.abs(point.hessian.diagonal() - diagonal) <= _MAX_DIAGONAL_CHANGE * np.abs(diagonal)
    refined = minimum.point._replace(hessian=point.hessian, hessian_factor=point.hessian_factor)
    return refined.clear_curvature(free_mask & ~is_stable)


def _compute_well_determined_step(point: Point, free_mask: Mask) -> Array:
    """Return the Newton step along the scaled eigenvectors with an eigenvalue λ above w = `WEAK_EIGENVALUE`.

    For a large Hessian the cut is smooth: 1 / λ is replaced by λ / (λ + w)², which needs no eigenvectors.
    """
    scale = point.diagonal_scale
    direction = np.where(free_mask, -point.gradient / scale, 0.0)
    if len(scale) >= MIN_OPERATOR_SIZE and point.hessian_factor is None:
        operator = point.build_scaled_operator(scale, free_mask)
        if not (shifted := operator.add_diagonal(np.full(len(scale), WEAK_EIGENVALUE)).factorise_matrix()):
            return np.zeros(len(scale))
        return shifted.solve_system(operator.multiply_vector(shifted.solve_system(direction))) / scale
    eigenvalues, eigenvectors = point.decompose_hessian(scale, free_mask)
    components = direction @ eigenvectors / np.where(eigenvalues > WEAK_EIGENVALUE, eigenvalues, np.inf)
    return np.asarray(free_mask * (eigenvectors @ components) / scale)


def _apply_migrad_status(
    problem: Problem, minimum: Minimum, handover: MigradHandover, start: Point | None
) -> tuple[Minimum, list[str]]:
    """Require MIGRAD's convergence at `minimum`. Also return the entries of `Minimum.methods` for it.

    Unless MIGRAD took the last step, it runs here, from the last evaluated point `start` if that is near. It
    varies the parameters that are not at a bound, and Newton's method continues from any lower point. On a
    domain boundary the cost includes the last barrier, with which the minimum is stationary.
    """
    point, fixed_mask, methods = minimum.point, minimum.at_limit, ["MIGRAD"]
    if penalised := minimum.is_on_boundary and problem.add_barriers(FINAL_STRENGTH):
        distances = problem.bounds.compute_distances(point.x) * point.diagonal_scale
        fixed_mask = fixed_mask & (distances < ACTIVE_BOUND_DISTANCE)
    if (dimension := len(fixed_mask) - np.count_nonzero(fixed_mask)) > MAX_DIMENSION:
        methods.append(f"MIGRAD restricted to {RESTRICTED_DIMENSION} of {dimension} directions")
    if handover.has_verified(problem, point):
        return minimum, methods
    if not dimension:
        return minimum, ["no MIGRAD verdict: every parameter is fixed or at a limit"]
    if penalised:
        point = start = penalised.try_evaluate_point(point.x) or point
    if not minimum.is_valid or (basis := compute_migrad_basis(point, fixed_mask)) is None:
        return minimum, ["no MIGRAD verdict: no minimum with a positive definite Hessian"]
    if start is None or not is_within_edm(problem, start, point):
        start = problem.try_evaluate_point(point.x) or point
    result = run_migrad_solver(penalised or problem, start, MIGRAD_OPTIONS, basis=basis)
    min_reduction = MIGRAD_OPTIONS.small_reduction * problem.min_weight_scale
    if result.point.value < point.value - min_reduction and not minimum.is_on_boundary:
        minimum = classify_result(problem, _run_newton(problem, result.point))
    if not result.is_converged:
        minimum = attrs.evolve(minimum, is_converged=False, is_on_boundary=False)
    return minimum, methods


def _find_minimum_on_implicit_bounds(problem: Problem, minimum: Minimum) -> Minimum | None:
    """Minimise on bounds that the model does not declare, such as a = 0 for √a. Return None without any.

    Declared domain boundaries have barriers. A bound is released if the gradient points inwards once the
    other parameters have converged.
    """
    if problem.add_barriers(1.0) is not None or not minimum.point.is_finite:
        return None
    outward_steps, sigma_steps = find_implicit_bounds(problem, minimum.point)
    bound_mask = outward_steps != 0
    if not (bound_mask & ~minimum.at_limit).any():
        return None
    if not finite_differences.has_independent_bounds(problem, minimum.point.x, outward_steps, sigma_steps):
        return attrs.evolve(minimum, is_converged=False, at_limit=bound_mask, is_on_boundary=True)
    if not (result := _run_newton(problem, minimum.point, bound_mask)).is_converged:
        return None
    if (result.point.gradient * outward_steps > 0).any():
        released = _run_newton(problem, result.point)
        if released.point.value < result.point.value - EQUAL_COST_TOLERANCE:
            return classify_result(problem, released)
    return classify_result(problem, result, bound_mask)


def _run_derivative_free_solver(problem: Problem, start: Point) -> Minimum:
    """Minimise and estimate the Hessian from cost values alone.

    Finite differences average over many small jumps. A negative curvature indicates one large jump, so the
    locally constant parameters are then excluded.
    """
    result = run_derivative_free_minimisation(problem, start, DERIVATIVE_FREE_OPTIONS)
    point, bound_mask = result.point, find_implicit_bounds(problem, result.point)[0] != 0

    def classify_result_by_differences(mask: Mask) -> Minimum:
        estimate = point._replace(hessian=estimate_hessian(problem, point, mask), hessian_factor=None)
        minimum = classify_result(problem, SolverResult(estimate, result.status), bound_mask)
        return attrs.evolve(minimum, is_nonsmooth=True)

    minimum = classify_result_by_differences(~bound_mask)
    if minimum.curvature.negative_curvature_mask.any():
        return classify_result_by_differences(~bound_mask & ~find_insensitive_parameters(problem, point))
    return minimum
