"""Classification of solver results. Nothing here minimises.

`is_curvature_check_required`, `find_errors_to_verify` and `find_parameters_near_bounds` take one fit or a
batch, so both have the same acceptance policy.
"""

import math

import attrs
import numpy as np

from fitkit.costs.traits import Smoothness
from fitkit.estimates.validation import Mask
from fitkit.fitting.batched_linalg import PerFit, expand_dims
from fitkit.fitting.curvature import Curvature, analyse_bounded_hessian
from fitkit.fitting.point import Point
from fitkit.fitting.problem import ACTIVE_BOUND_DISTANCE, Problem
from fitkit.fitting.solvers.interface import SolverResult, Status
from fitkit.graph import Array
lazy from fitkit.fitting.finite_differences import is_hessian_consistent, scan_coordinate

#: Maps a maximum row count to the bound distance, in errors, below which a parameter is weakly determined.
#: A search for other minima costs several fits, so larger samples have a stricter criterion.
WEAK_BOUND_DISTANCES = frozendict({5000: 3.0, 100_000: 1.0})
_MAX_REMAINING_DISTANCE, _MIN_GRADIENT_RATIO, _PLATEAU_RESOLUTION = 0.01, 1e-3, 1e-3
_MIN_RELATIVE_ERROR, _MAX_RELATIVE_ERROR, _MAX_UNSCALED_RELATIVE_ERROR = 1e-13, 30, 1e6
_MAX_VERIFIED_PARAMETERS, _MAX_UNSUCCESSFUL_STEPS = 20, 10
#: The distances in standard deviations at which the Hessian is compared with second differences.
_KINK_TEST_DISTANCES, _SMOOTHNESS_TEST_DISTANCES = (0.5,), (0.001, 0.004)


@attrs.frozen(eq=False, slots=False)
class Minimum:
    """The final point of a minimisation, with its classification.

    Attributes
    ----------
    at_limit
        The parameters on a bound or on the domain boundary.
    is_on_boundary
        Whether the point is on a domain boundary that is not a declared bound of a single parameter.
    is_nonsmooth
        Whether kinks make the derivatives unreliable, so that the Hessian is from finite differences.
    plateau_mask
        The zero-curvature parameters on which the cost depends at a larger distance.
    methods
        The algorithms that led to the point and classified it, in order.
    notes
        Sentences that are appended to the status message, such as the outcome of a search.
    """

    point: Point
    is_converged: bool
    at_limit: Mask
    curvature: Curvature
    is_on_boundary: bool = False
    is_nonsmooth: bool = False
    plateau_mask: Mask = attrs.Factory(lambda self: np.zeros(len(self.at_limit), dtype=bool), takes_self=True)
    methods: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def is_valid(self) -> bool:
        return self.is_converged and self.curvature.is_positive_definite

    @property
    def is_from_minuit(self) -> bool:
        """Whether the covariance is from Minuit's HESSE, so that intervals are from its MINOS."""
        return "HESSE" in self.methods

    def add_notes(self, *notes: str) -> Minimum:
        return attrs.evolve(self, notes=(*self.notes, *notes))

    def prepend_methods(self, *methods: str) -> Minimum:
        return attrs.evolve(self, methods=(*methods, *self.methods))


def classify_result(problem: Problem, result: SolverResult, bound_mask: Mask | None = None) -> Minimum:
    """Find the active bounds of `result`, besides the implicit ones in `bound_mask`, and analyse it.

    A large error puts any bound within `ACTIVE_BOUND_DISTANCE`, so the distance must also be small relative
    to the start's. A parameter that the cost does not depend on is undetermined even on a bound. On a domain
    boundary, the parameters with a significant gradient are those that it constrains.
    """
    point, is_on_boundary = result.point, result.status == Status.CONVERGED_ON_BOUNDARY
    scale, distances = point.diagonal_scale, problem.bounds.compute_distances(point.x)
    at_limit = (distances == 0) | (distances * scale < ACTIVE_BOUND_DISTANCE * problem.min_weight_scale**0.5)
    if np.count_nonzero(at_limit):
        start_distances = problem.bounds.compute_distances(problem.start)
        at_limit &= distances <= _MAX_REMAINING_DISTANCE * start_distances + np.finfo(float).tiny
        at_limit &= (point.gradient != 0) | point.find_curved_parameters()
    if is_on_boundary:
        scaled_gradient = np.abs(point.gradient) / scale
        at_limit |= scaled_gradient > _MIN_GRADIENT_RATIO * scaled_gradient[~at_limit].max(initial=0.0)
    if bound_mask is not None:
        at_limit |= bound_mask
        is_on_boundary = bool((bound_mask & (distances > 0)).any())
    curvature = analyse_bounded_hessian(problem, point, at_limit)
    return Minimum(point, result.is_converged, at_limit, curvature, is_on_boundary)


def is_curvature_check_required(status: PerFit, has_weak_eigenvalue: PerFit) -> PerFit:
    """Return whether a minimum in the interior has a Hessian that may hide a flat direction."""
    return (status == Status.CONVERGED_SLOWLY) | ((status == Status.CONVERGED) & has_weak_eigenvalue)


def find_large_errors(problem: Problem, x: Array, errors: Array) -> Mask:
    """Return the errors that are far larger than both `x` and the start.

    A start of 0 gives no scale, so the threshold is then higher, and a constrained parameter is exempt.
    """
    mask: Mask = errors > _MAX_RELATIVE_ERROR * np.maximum(np.abs(x), np.abs(problem.start))
    if np.count_nonzero(mask):
        is_unscaled_large = (errors > _MAX_UNSCALED_RELATIVE_ERROR * np.abs(x)) & ~problem.has_own_constraint
        mask &= (problem.start != 0) | is_unscaled_large
    return mask


def find_errors_to_verify(problem: Problem, status: PerFit, x: Array, errors: Array) -> Mask:
    """Return the errors to verify against the profile, at two passes each.

    They are those of `find_large_errors`, and all errors of a small problem that converged slowly. The errors
    of a linear problem are exact. If any error is near the rounding error of its value, as for data without
    noise, the profile is too noisy to verify one.
    """
    if problem.is_linear:
        return np.zeros(x.shape, dtype=bool)
    is_slow = (status == Status.CONVERGED_SLOWLY) & (x.shape[-1] <= _MAX_VERIFIED_PARAMETERS)
    mask: Mask = find_large_errors(problem, x, errors) | expand_dims(is_slow)
    if np.count_nonzero(mask):
        mask &= ~((errors > 0) & (errors < _MIN_RELATIVE_ERROR * np.abs(x))).any(axis=-1, keepdims=True)
    return mask


def find_parameters_near_bounds(
    problem: Problem, x: Array, errors: Array, max_distance: float = max(WEAK_BOUND_DISTANCES.values())
) -> Mask:
    """Return the parameters within `max_distance` errors of a bound, which may have several minima."""
    return problem.bounds.compute_distances(x) < max_distance * errors


def has_unreliable_derivatives(problem: Problem, minimum: Minimum, result: SolverResult) -> bool:
    """Return whether kinks or noise require a derivative-free minimisation.

    Repeated unsuccessful steps indicate oscillation across a kink in a parameter, such as that of |a|. A
    Python function may have undeclared kinks; if it is smooth, it matches its Hessian at short distances.
    """
    if problem.has_exact_derivatives and not problem.has_derivative_discontinuities:
        is_oscillating = not minimum.is_converged and result.unsuccessful_step_count > _MAX_UNSUCCESSFUL_STEPS
        return is_oscillating and Smoothness.PARAMETER_KINKS in problem.smoothness
    if minimum.is_valid:
        distances = (
            _KINK_TEST_DISTANCES if problem.has_derivative_discontinuities else _SMOOTHNESS_TEST_DISTANCES
        )
        return not is_hessian_consistent(problem, minimum.point, minimum.curvature.factor, distances)
    if problem.has_derivative_discontinuities or not minimum.is_converged:
        return True
    return bool(minimum.curvature.negative_curvature_mask.any() or find_plateaus(problem, minimum).any())


def find_plateaus(problem: Problem, minimum: Minimum) -> Mask:
    """Return the zero-curvature parameters that change the cost at a larger distance."""
    mask = minimum.curvature.zero_curvature_mask.copy()
    resolution = _PLATEAU_RESOLUTION * problem.min_weight_scale
    for index in np.flatnonzero(mask):
        trials = scan_coordinate(problem, minimum.point.x, index)
        mask[index] = any(resolution < abs(delta_cost) < math.inf for _, delta_cost in trials)
    return mask
