"""Solution of a batch of small linear systems, and tests of positive definiteness."""

import numpy as np

from fitkit.estimates.hessian_operator import MIN_OPERATOR_SIZE
from fitkit.fitting.batched_linalg import PerFit
from fitkit.fitting.curvature import WEAK_EIGENVALUE, analyse_hessian
from fitkit.fitting.point import Point
from fitkit.graph import Array


@np.errstate(all="ignore")
def solve_batch_systems(matrices: Array, vectors: Array) -> tuple[Array, PerFit]:
    """Return the solutions, and whether all eigenvalues of each symmetric matrix exceed `WEAK_EIGENVALUE`.

    The elimination is vectorised over the batch, because LAPACK's overhead per matrix exceeds its arithmetic.
    """
    size = vectors.shape[-1]
    shifted = _eliminate_columns((matrices - WEAK_EIGENVALUE * np.eye(size)).T.copy())
    is_positive_definite = (shifted.diagonal(0, 0, 1) > 0).all(axis=-1)
    table = _eliminate_columns(np.concatenate([matrices.T, vectors.T[None]]).copy())
    solutions = table[size]
    for k in reversed(range(1, size)):
        solutions[:k] -= table[k, :k] * solutions[k]
    return solutions.T.copy(), is_positive_definite


def _eliminate_columns(table: Array) -> Array:
    """Factorise the leading square as L D Lᵀ in place. Each further row b becomes D⁻¹ L⁻¹ b."""
    for k in range(table.shape[1]):
        table[k + 1 :, k] /= table[k, k]
        table[k + 1 :, k + 1 :] -= table[k + 1 :, k, None] * table[k, k + 1 :]
    return table


def has_eigenvalues_above(point: Point, threshold: float) -> bool:
    """Test the Hessian of the parameters that have a curvature, scaled to a unit diagonal."""
    diagonal = point.hessian.diagonal()
    if len(diagonal) < MIN_OPERATOR_SIZE:
        return analyse_hessian(Point(*point[:4]), 0.0).min_eigenvalue > threshold
    operator = point.build_scaled_operator(np.sqrt(np.abs(diagonal)), diagonal != 0)
    return operator.add_diagonal(np.full(len(diagonal), -threshold)).factorise_matrix() is not None
