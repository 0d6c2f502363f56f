"""The cost with its gradient and Hessian at one set of parameter values."""

from typing import NamedTuple

import numpy as np

from fitkit.estimates.hessian_operator import Hessian, HessianOperator
from fitkit.estimates.validation import Mask
from fitkit.fitting.batched_linalg import PerFit, dot, is_all_true, matvec
from fitkit.graph import Array


class Point(NamedTuple):
    """The cost and its derivatives at the values `x` of the free parameters.

    For linearised least squares, `hessian_factor` is R with hessian = 2 RᵀR, whose condition number is the
    square root of the Hessian's. In a batch it is None, and the other fields have a leading batch axis.
    The `hessian` of a large single fit without a factor may be a `HessianOperator`.
    """

    x: Array
    value: PerFit
    gradient: Array
    hessian: Hessian
    hessian_factor: Array | None = None

    @property
    def is_finite(self) -> PerFit:
        """Whether all derivatives are finite."""
        if isinstance(self.hessian, HessianOperator):
            return is_all_true(np.isfinite(self.gradient)) and self.hessian.is_finite
        gradient, hessian = np.isfinite(self.gradient), np.isfinite(self.hessian)
        is_finite = is_all_true(gradient) and is_all_true(hessian)
        if gradient.ndim == 1:
            return is_finite
        if is_finite:  # Reductions over short axes are slow.
            return np.ones(len(gradient), dtype=bool)
        return gradient.all(axis=1) & hessian.all(axis=(1, 2))

    @property
    def dense_hessian(self) -> Array:
        """`hessian` as an array."""
        return np.asarray(self.hessian) if isinstance(self.hessian, HessianOperator) else self.hessian

    @property
    def diagonal_scale(self) -> Array:
        """For each parameter, the inverse of the step that changes the cost by about 1."""
        scale: Array = np.sqrt(np.abs(0.5 * self.hessian.diagonal(0, -2, -1)))
        if is_all_true(scale != 0):
            return scale
        fallback = np.abs(np.where(self.gradient != 0, self.gradient, 1 / np.where(self.x, self.x, 1)))
        return np.where(scale > 0, scale, fallback)

    def apply_hessian(self, steps: Array) -> Array:
        """Return the Hessian times a vector or, for a single fit, times a matrix."""
        factor = self.hessian_factor
        return matvec(self.hessian, steps) if factor is None else 2 * factor.T @ (factor @ steps)

    def project_hessian(self, basis: Array) -> Array:
        """Return basisᵀ H basis."""
        product: Array = basis.T.dot(self.apply_hessian(basis))
        return product

    def extrapolate_point(self, step: Array) -> Point:
        """Return the quadratic model at x + `step`."""
        change = self.apply_hessian(step)
        value = self.value + dot(step, self.gradient) + 0.5 * dot(step, change)
        return Point(self.x + step, value, self.gradient + change, self.hessian, self.hessian_factor)

    def scale_hessian(self, scale: Array, free_mask: Mask | None = None) -> Array:
        """Return the Hessian in units of 1 / `scale`, with the identity outside `free_mask`."""
        scaled: Array = self.dense_hessian / (scale if scale.ndim == 1 else scale[:, None, :])
        scaled /= scale[..., None]
        if free_mask is None:
            return scaled
        return np.where(free_mask[..., None, :] & free_mask[..., None], scaled, np.eye(scale.shape[-1]))

    def build_scaled_operator(self, scale: Array, free_mask: Mask | None = None) -> HessianOperator:
        """Return the result of `scale_hessian` for a single fit, without making it dense."""
        operator = HessianOperator.from_dense(self.hessian)
        if free_mask is None or is_all_true(free_mask):
            return operator.scale_rows_and_columns(1 / scale)
        weights = free_mask / np.where(free_mask, scale, 1.0)
        return operator.scale_rows_and_columns(weights).add_diagonal(1.0 - free_mask)

    def find_curved_parameters(self) -> Mask:
        """Return the parameters of a single fit whose row of the Hessian is not 0."""
        if isinstance(self.hessian, HessianOperator):
            # The entries of `probe` are incommensurate, so those of a nonzero row do not cancel.
            probe = np.cos(np.arange(len(self.x))) / self.diagonal_scale
            return np.asarray((self.hessian.diagonal() != 0) | (self.apply_hessian(probe) != 0))
        return np.asarray(self.hessian.any(axis=0))

    def decompose_hessian(self, scale: Array, free_mask: Mask | None = None) -> tuple[Array, Array]:
        """Return the ascending eigenvalues of `scale_hessian`, and its eigenvectors as columns."""
        if self.hessian_factor is None:
            return np.linalg.eigh(self.scale_hessian(scale, free_mask))
        factor = self.hessian_factor / scale
        if free_mask is not None:
            factor = np.vstack([np.where(free_mask, factor, 0.0), np.eye(len(scale))[~free_mask] * 0.5**0.5])
        _, singular_values, right_vectors = np.linalg.svd(factor, full_matrices=False)
        return 2 * singular_values[::-1] ** 2, right_vectors[::-1].T

    def select_parameters(self, mask: Mask) -> Point:
        """Return the point of a single fit as a function of the parameters in `mask` only."""
        if is_all_true(mask):
            return self
        factor = None if self.hessian_factor is None else self.hessian_factor[:, mask]
        hessian = self.dense_hessian[mask][:, mask]
        return Point(self.x[mask], self.value, self.gradient[mask], hessian, factor)

    def clear_curvature(self, mask: Mask) -> Point:
        """Return the point of a single fit with the Hessian's rows and columns in `mask` set to 0."""
        if isinstance(self.hessian, HessianOperator):
            return self._replace(hessian=self.hessian.scale_rows_and_columns(1.0 - mask))
        factor = None if self.hessian_factor is None else np.where(mask, 0.0, self.hessian_factor)
        return self._replace(hessian=np.where(mask | mask[:, None], 0.0, self.hessian), hessian_factor=factor)
