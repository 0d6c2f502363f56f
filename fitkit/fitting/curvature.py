"""The covariance factor from a Hessian, or the parameters that prevent its inversion."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import attrs
import numpy as np

from fitkit.engine.array_tracing.selection import FunctionFamily
from fitkit.estimates.block_factor import BlockFactor, Factor, compute_row_norms
from fitkit.estimates.hessian_operator import MIN_OPERATOR_SIZE
from fitkit.estimates.validation import Mask
from fitkit.fitting.batched_linalg import PerFit, is_all_true
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem
from fitkit.graph import Array
lazy from fitkit.engine.array_tracing.functions import FunctionTracer

#: A scaled eigenvalue below this can result from either a strong correlation or an exact degeneracy.
WEAK_EIGENVALUE = 1e-4
_NEGATIVE_EIGENVALUE, _MIN_ACTIVE_GRADIENT, _MAX_ERROR_PER_RISE = -1e-6, 1e-6, 20
#: A parameter belongs to a negative or null eigenspace if its squared projection on it exceeds these.
_MIN_NEGATIVE_PROJECTION, _MIN_NULL_PROJECTION = 1e-3, 1e-8
#: A Cholesky factorisation suffices if it shows no eigenvalue below this multiple of the resolution.
_CHOLESKY_MARGIN = 1e4
#: Above this scaled eigenvalue, a Hessian factor adds no useful precision.
_MIN_UNFACTORED_EIGENVALUE = 1e-6


@attrs.frozen(eq=False, slots=False)
class Curvature:
    """The analysis of a Hessian H.

    Attributes
    ----------
    stored_factor
        F with F Fᵀ = 2 H⁻¹, the covariance. The row of a parameter without an error is NaN.
    zero_curvature_mask, degenerate_mask, negative_curvature_mask
        The parameters with a diagonal entry of 0, in the null space, and in the negative eigenspace.
    min_eigenvalue
        The smallest eigenvalue of H scaled to a unit diagonal. For a large H, it is estimated from above.
    """

    stored_factor: Factor
    zero_curvature_mask: Mask
    degenerate_mask: Mask
    negative_curvature_mask: Mask
    min_eigenvalue: float

    @cached_property
    def factor(self) -> Array:
        """`stored_factor` as an array, whose size is quadratic in the number of parameters."""
        return np.asarray(self.stored_factor)

    @cached_property
    def errors(self) -> Array:
        return compute_row_norms(self.stored_factor)

    @cached_property
    def is_positive_definite(self) -> bool:
        """Whether the Hessian is positive definite."""
        mask = self.zero_curvature_mask | self.degenerate_mask | self.negative_curvature_mask
        return not np.count_nonzero(mask)


class _Spectrum(NamedTuple):
    """The eigendecomposition of a Hessian H scaled to a unit diagonal, and F with F Fᵀ = 2 H⁻¹."""

    min_eigenvalue: PerFit
    eigenvalues: Array
    vectors: Array
    factor: Array
    errors: Array


def _compute_spectrum(point: Point) -> _Spectrum:
    scale = np.sqrt(np.abs(point.hessian.diagonal()))
    eigenvalues, vectors = point.decompose_hessian(scale)
    factor, units = vectors / np.sqrt(eigenvalues), math.sqrt(2) / scale
    errors = np.sqrt(np.add.reduce(factor * factor, axis=1)) * units
    return _Spectrum(
        eigenvalues[0] if len(scale) else 1.0, eigenvalues, vectors, factor * units[:, None], errors
    )


def _trace_spectrum(tracer: FunctionTracer, size: int) -> None:
    tracer.trace_function(
        lambda _, hessian: _compute_spectrum(Point(hessian, 0, hessian, hessian)), (), np.eye(size)
    )


_SPECTRUM_FUNCTIONS, _NUMPY_SPECTRUM_SECONDS = FunctionFamily(_trace_spectrum, seconds_per_entry=1e-4), 5e-5


def _decompose_hessian(point: Point) -> Any:
    """Return the `_Spectrum` of a finite Hessian without a diagonal entry of 0."""
    if functions := _SPECTRUM_FUNCTIONS.request_functions(len(point.x), _NUMPY_SPECTRUM_SECONDS):
        spectrum = functions[0].call_single(b"", point.hessian)
        if point.hessian_factor is None or spectrum.min_eigenvalue > WEAK_EIGENVALUE:
            return spectrum
    with np.errstate(all="ignore"):
        return _compute_spectrum(point)


def analyse_hessian(point: Point, resolution: float, free_mask: Mask | None = None) -> Curvature:
    """Invert the Hessian of the parameters in `free_mask`, by default all.

    A scaled eigenvalue below `resolution` counts as 0. The factor then has an extra column, which holds the
    NaN rows even if no eigenvalue is positive.
    """
    size, is_used = len(point.x), point.hessian.diagonal() != 0
    is_zero = ~is_used
    if free_mask is not None:
        is_zero, is_used = is_zero & free_mask, is_used & free_mask
    if size >= MIN_OPERATOR_SIZE and (curvature := _analyse_operator(point, resolution, is_used, is_zero)):
        return curvature
    is_degenerate, is_negative = np.zeros(size, dtype=bool), np.zeros(size, dtype=bool)
    reduced = point.select_parameters(is_used)
    if not is_all_true(np.isfinite(reduced.dense_hessian)):
        return Curvature(np.full((size, 1), np.nan), is_zero, is_degenerate, is_used, -math.inf)
    spectrum = _decompose_hessian(reduced)
    factor, min_eigenvalue = spectrum.factor, float(spectrum.min_eigenvalue)
    if min_eigenvalue <= resolution:
        eigenvalues, vectors = spectrum.eigenvalues, spectrum.vectors
        is_degenerate[is_used], is_negative[is_used] = _classify_eigenspaces(eigenvalues, vectors, resolution)
        factor = factor[:, eigenvalues > resolution]
    elif reduced is point:
        curvature = Curvature(factor, is_zero, is_degenerate, is_negative, min_eigenvalue)
        vars(curvature).update(factor=factor, errors=spectrum.errors, is_positive_definite=True)
        return curvature
    is_undetermined = is_zero | (is_used if is_negative.any() else is_degenerate)
    reduced_factor, factor = factor, np.zeros((size, factor.shape[1] + is_undetermined.any()))
    factor[is_used, : reduced_factor.shape[1]], factor[is_undetermined] = reduced_factor, np.nan
    return Curvature(factor, is_zero, is_degenerate, is_negative, min_eigenvalue)


def _classify_eigenspaces(eigenvalues: Array, vectors: Array, resolution: float) -> tuple[Mask, Mask]:
    """Return the parameters in the null space, and those in the negative eigenspace."""
    is_negative = eigenvalues < min(-resolution, _NEGATIVE_EIGENVALUE)
    null_projection = np.square(vectors[:, (eigenvalues <= resolution) & ~is_negative]).sum(axis=1)
    negative_projection = np.square(vectors[:, is_negative]).sum(axis=1)
    return null_projection > _MIN_NULL_PROJECTION, negative_projection > _MIN_NEGATIVE_PROJECTION


def _analyse_operator(point: Point, resolution: float, is_used: Mask, is_zero: Mask) -> Curvature | None:
    """Analyse a large Hessian through its Schur complement. Return None if that is too imprecise.

    If the blocks are positive definite, the complement has all null and negative directions of the Hessian.
    """
    # With the solver's scale, which gives a diagonal of 2, its last factorisation is reused.
    scale = np.where(is_used, point.diagonal_scale, 1.0)
    operator, has_factor = point.build_scaled_operator(scale, is_used), point.hessian_factor is not None
    threshold = _MIN_UNFACTORED_EIGENVALUE if has_factor else _CHOLESKY_MARGIN * resolution
    if not operator.is_finite:
        return None
    cholesky = operator.factorise_matrix()
    elimination = cholesky.elimination if cholesky else operator.eliminate_blocks()
    if elimination is None or not elimination.min_pivot / 2 > threshold:
        return None
    is_degenerate = is_negative = np.zeros(len(scale), dtype=bool)
    min_eigenvalue = 0.0
    if cholesky:
        factor = cholesky.compute_inverse_factor()
        min_eigenvalue = compute_row_norms(factor).max() ** -2 / 2
    if not min_eigenvalue > threshold:
        if has_factor:
            return None
        eigenvalues, vectors = np.linalg.eigh(elimination.complement)
        vectors = elimination.extend_vectors(vectors)
        norms = np.linalg.norm(vectors, axis=0)
        eigenvalues, vectors = eigenvalues / (2 * norms**2), vectors / norms
        is_degenerate, is_negative = _classify_eigenspaces(eigenvalues, vectors, resolution)
        min_eigenvalue, is_positive = (
            eigenvalues.min(initial=elimination.min_pivot / 2),
            eigenvalues > resolution,
        )
        factor = elimination.build_inverse_factor(
            vectors[:, is_positive] / np.sqrt(2 * eigenvalues[is_positive])
        )
    factor = factor.scale_rows(is_used * math.sqrt(2) / scale)
    if (is_undetermined := is_zero | (is_used if is_negative.any() else is_degenerate)).any():
        factor = factor.add_variances(np.where(is_undetermined, np.nan, 0.0))
    return Curvature(factor, is_zero, is_degenerate, is_negative, float(min_eigenvalue))


def compute_covariance_factor(point: Point, fixed_mask: Mask | None = None) -> Array | None:
    """Return F with F Fᵀ = 2 H⁻¹ and zero rows in `fixed_mask`, or None unless H is positive definite."""
    curvature = analyse_hessian(point, 0.0, None if fixed_mask is None else ~fixed_mask)
    return curvature.factor if curvature.is_positive_definite and curvature.factor.size else None


def analyse_bounded_hessian(problem: Problem, point: Point, at_limit: Mask) -> Curvature:
    """Invert a Hessian that need not be positive definite in the parameters in `at_limit`.

    If it is not, the other errors are those with these parameters fixed. A degenerate parameter on a bound
    remains undetermined unless its gradient makes the bound an active constraint. The same applies if the
    curvature gives an error above `_MAX_ERROR_PER_RISE` times the distance at which the gradient alone raises
    the cost by one standard deviation, as for a yield without events nearby. That error is NaN.
    """
    resolution = problem.get_resolution(point)
    curvature = analyse_hessian(point, resolution)
    if not np.count_nonzero(at_limit):
        return curvature
    inverse_max_errors = np.abs(point.gradient) / (_MAX_ERROR_PER_RISE * np.sqrt(problem.one_sigma_deltas))
    if curvature.is_positive_definite and (curvature.errors * inverse_max_errors < 1)[at_limit].all():
        return curvature
    is_active_constraint = at_limit & ~(np.abs(point.gradient) < _MIN_ACTIVE_GRADIENT * point.diagonal_scale)
    if (is_active_constraint != at_limit).any():
        curvature = analyse_hessian(point, resolution, ~is_active_constraint)
        if (curvature.degenerate_mask & at_limit).any():
            return curvature
    curvature, diagonal = analyse_hessian(point, resolution, ~at_limit), point.hessian.diagonal()
    variances = np.where(diagonal > 2 * inverse_max_errors**2, 2 / np.where(diagonal, diagonal, 1), np.nan)
    factor = BlockFactor.from_dense(curvature.stored_factor).add_variances(np.where(at_limit, variances, 0.0))
    return attrs.evolve(
        curvature, stored_factor=factor if len(factor) >= MIN_OPERATOR_SIZE else np.asarray(factor)
    )
