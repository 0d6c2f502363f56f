"""The trust-region subproblem of one large fit, by Cholesky factorisations (Moré and Sorensen's method).

All vectors and Hessians are scaled, as in `subproblem`.
"""

import math
from collections.abc import Iterator

import numpy as np

from fitkit.estimates.hessian_operator import HessianOperator
from fitkit.estimates.validation import Mask
from fitkit.fitting.batched_linalg import PerFit
from fitkit.fitting.curvature import WEAK_EIGENVALUE
from fitkit.fitting.point import Point
from fitkit.graph import Array

MAX_RADIUS_RATIO = 1.1
#: Up to this size, an eigendecomposition handles saddle points and singular Hessians.
_MAX_EIGENDECOMPOSITION_SIZE = 1000
#: The multiples of the identity that are tried on a Hessian that is not positive definite.
_SHIFTS = (1e-8, *(1e-4 * 5.0**power for power in range(24)))
_MIN_PIVOT, _MIN_PIVOT_WITH_FACTOR, _SADDLE_STEP_RATIO, _MAX_DAMPING_ITERATIONS = 1e-9, 1e-5, 0.1, 10


def solve_large_subproblem(
    point: Point, scale: Array, free_mask: Mask | None, direction: Array, radius: PerFit
) -> tuple[Array, PerFit, PerFit, PerFit] | None:
    """Return the scaled step and the last three fields of `Step`; None if it needs an eigendecomposition.

    `direction` is the negative scaled gradient.
    """
    min_pivot = _MIN_PIVOT if point.hessian_factor is None else _MIN_PIVOT_WITH_FACTOR
    for attempt, (operator, shift) in enumerate(_generate_models(point, scale, free_mask)):
        factorisation = (_shift_operator(operator, shift) if shift else operator).factorise_matrix()
        if factorisation is not None and factorisation.min_pivot > min_pivot:
            is_exact = attempt == 0
            break
    else:
        return None
    step = factorisation.solve_system(direction)
    if shift and radius == math.inf:
        radius = np.maximum(np.linalg.norm(direction), 1.0)
    is_positive_definite = is_exact and factorisation.min_pivot > WEAK_EIGENVALUE
    length = float(np.linalg.norm(step))
    # The smallest shift only removes a singularity, so its step can converge to a degenerate minimum.
    is_full_step = (is_exact or shift == _SHIFTS[0]) and length <= MAX_RADIUS_RATIO * radius
    if not is_exact and length < _SADDLE_STEP_RATIO * min(radius, 1.0):
        if len(scale) <= _MAX_EIGENDECOMPOSITION_SIZE:
            return None
        is_full_step = True  # The diagnostics reject a saddle point.
    for _ in range(_MAX_DAMPING_ITERATIONS):
        if length <= MAX_RADIUS_RATIO * radius:
            break
        shift += (length / radius - 1) * length**2 / step.dot(factorisation.solve_system(step))
        factorisation = _shift_operator(operator, shift).factorise_matrix() or factorisation
        length = float(np.linalg.norm(step := factorisation.solve_system(direction)))
    return step, radius, np.bool_(is_full_step), np.bool_(is_positive_definite)


def _generate_models(
    point: Point, scale: Array, free_mask: Mask | None
) -> Iterator[tuple[HessianOperator, float]]:
    """Yield Hessians with their shifts: the exact one, its Gauss-Newton form, and then increasing shifts."""
    yield (operator := point.build_scaled_operator(scale, free_mask)), 0.0
    if isinstance(point.hessian, HessianOperator) and point.hessian.build_gauss_newton:
        approximation = point._replace(hessian=point.hessian.build_gauss_newton())
        yield (operator := approximation.build_scaled_operator(scale, free_mask)), 0.0
    if len(operator.local) or (len(scale) > _MAX_EIGENDECOMPOSITION_SIZE and point.hessian_factor is None):
        yield from ((operator, shift) for shift in _SHIFTS)


def _shift_operator(operator: HessianOperator, shift: float) -> HessianOperator:
    return operator.add_diagonal(np.full(len(operator), shift))
