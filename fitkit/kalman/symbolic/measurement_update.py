"""The update with one step's measurement, which may be correlated or partly missing, and its residuals."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fitkit.engine.recurrence.definition import Fields
from fitkit.graph.expression import ONE, ZERO, Expression
from fitkit.graph.functions import log, where
from fitkit.kalman.symbolic import linalg
from fitkit.kalman.symbolic import square_root_filter as algebra
from fitkit.kalman.symbolic.blocks import convert_to_block, has_blocks
from fitkit.kalman.symbolic.linalg import Matrix, Vector, dot, multiply_scalars, subtract_vectors
from fitkit.kalman.symbolic.square_root_filter import INFINITE, NEGLIGIBLE, FilterState, Gaussian, Innovation
from fitkit.kalman.symbolic.trees import map_leaves, mask_tree

#: A measurement determines an unknown δ if it multiplies its weight by more than this factor.
_MIN_DIFFUSE_GAIN = 1e12


class LinearMeasurement(NamedTuple):
    """One step's measurement, linearised at the state `point`.

    `residuals` are the measured values minus the measurement function at `point`; NaN unless `is_present`.
    """

    residuals: Vector
    is_present: Vector
    jacobian: Matrix
    point: Vector
    noise: Matrix
    is_angle: Sequence[bool]

    def compute_residuals(self, state: Vector) -> Vector:
        shift = linalg.matvec(self.jacobian, subtract_vectors(state, self.point))
        pairs = zip(subtract_vectors(self.residuals, shift), self.is_angle, strict=True)
        return [linalg.wrap_angle(residual) if is_angle else residual for residual, is_angle in pairs]

    def project_covariance(self, state: Gaussian) -> Matrix:
        """Return H C Hᵀ, for the Jacobian H and the covariance C of `state`."""
        return algebra.compute_covariance(algebra.apply_affine_map(state, self.jacobian, exact=True))

    def mask_values(self, values: Vector, fill_value: float) -> Vector:
        return [where(flag, x, fill_value) for flag, x in zip(self.is_present, values, strict=True)]

    def mask_covariance(self, covariance: Matrix) -> Matrix:
        """Give each missing value unit variance and zero correlations, so that it affects no other."""

        def mask_entry(i: int, j: int) -> Expression:
            first, second = self.is_present[min(i, j)], self.is_present[max(i, j)]
            return where(first if i == j else first & second, covariance[i][j], int(i == j))

        return [[mask_entry(i, j) for j in range(len(covariance))] for i in range(len(covariance))]

    def factorise_covariance(self, covariance: Matrix) -> tuple[Matrix, Vector]:
        """Return the L D Lᵀ factors of the masked `covariance`."""
        return linalg.factorise_covariance(self.mask_covariance(covariance), has_blocks(self.jacobian))


class Totals(NamedTuple):
    """Contributions to the chi-square, to its degrees of freedom and to -2 ln L."""

    chi2: Expression
    ndf: Expression
    cost: Expression


def apply_measurement(
    current: FilterState, measurement: LinearMeasurement, *, exact: bool
) -> tuple[FilterState, Totals]:
    """Decorrelate the measurement with the L D Lᵀ factors of its noise, and apply one scalar at a time."""
    lower, variances = measurement.factorise_covariance(measurement.noise)
    innovations, rows, residuals = list[Innovation](), list[Vector](), list[Expression]()
    diffuse_flags = []
    for j, is_present in enumerate(measurement.is_present):
        residual, jacobian = measurement.residuals[j], measurement.jacobian[j]
        if measurement.is_angle[j]:
            shift = subtract_vectors(algebra.compute_marginal_distribution(current).mean, measurement.point)
            residual = residual - linalg.compute_wrap_offset(residual - dot(jacobian, shift))
        residuals.append(where(is_present, residual, 0) - dot(lower[j], residuals))
        rows.append(_eliminate_rows(mask_tree(is_present, jacobian, 0), lower[j], rows))
        offset = subtract_vectors(measurement.point, current.state.mean)
        is_noiseless = measurement.noise[j][j] is ZERO
        residual = (linalg.compute_exact_dot if is_noiseless else dot)(rows[j], offset, residuals[j])
        previous_weights = current.information.weights
        current, innovation = algebra.update_state(
            current, rows[j], residual, variances[j], exact=exact, is_noiseless=is_noiseless
        )
        innovations.append(innovation)
        diffuse_flags.append(_classify_innovation(innovation, previous_weights, current.information.weights))
    return current, _compute_totals(innovations, measurement.is_present, diffuse_flags)


def _classify_innovation(innovation: Innovation, old_weights: Vector, new_weights: Vector) -> Expression:
    """Return 1 if the innovation has infinite variance, and so only determines δ; otherwise 0.

    It is NaN if the coefficient of an unknown δ is so small that the result would depend on `NEGLIGIBLE`.
    """
    if not old_weights:
        return ZERO
    pairs = zip(old_weights, new_weights, strict=True)
    gain = sum((where(old < 2 * NEGLIGIBLE, new / old - 1, 0) for old, new in pairs), ZERO)
    is_diffuse = (innovation.weight < 1 / INFINITE) | (gain > _MIN_DIFFUSE_GAIN)
    return where(is_diffuse, 1, where(gain > 1 / _MIN_DIFFUSE_GAIN, math.nan, 0))


def _eliminate_rows(row: Vector, coefficients: Vector, previous_rows: Matrix) -> Vector:
    """Return row - coefficients · previous_rows: one step of a forward substitution."""
    for coefficient, previous_row in zip(coefficients, previous_rows, strict=False):
        row = linalg.subtract_scaled_vector(row, coefficient, previous_row)
    return row


def _compute_totals(innovations: list[Innovation], is_present: Vector, diffuse_flags: Vector) -> Totals:
    chi2, ndf, count, weights = ZERO, ZERO, ZERO, []
    for (value, weight), is_counted, flag in zip(innovations, is_present, diffuse_flags, strict=True):
        # An innovation of zero variance adds no information. One of infinite variance only determines δ.
        is_exact, is_diffuse = weight > INFINITE, flag > 0
        chi2, is_counted = chi2 + weight * value * value, where(is_exact, 0, is_counted)
        ndf, count = ndf + where(is_diffuse, 0, is_counted), count + where(flag == flag, is_counted, math.nan)
        weights.append(where(is_exact, 1, where(is_diffuse, weight * (1 / NEGLIGIBLE), weight)))
    logs = sum((log(math.prod(weights[k : k + 2], start=ONE)) for k in range(0, len(weights), 2)), ZERO)
    return Totals(chi2, ndf, chi2 - logs + math.log(2 * math.pi) * count)


def build_residual_outputs(
    state: Gaussian, get_measurement: Callable[[], LinearMeasurement], is_used: Expression
) -> dict[str, Fields]:
    """Build the lazy outputs "residuals" (values and errors, smoothed then unbiased) and "unbiased chi2"."""
    get_result = functools.cache(lambda: _compute_residuals(state, get_measurement(), is_used))
    return {"residuals": lambda: get_result()[0], "unbiased chi2": lambda: [get_result()[1]]}


def _compute_residuals(
    state: Gaussian, measurement: LinearMeasurement, is_used: Expression
) -> tuple[Vector, Expression]:
    """Return the smoothed and the leave-one-out residuals with their errors, and the unbiased chi-square.

    With r the smoothed residuals, R the measurement noise and V = R - H C Hᵀ the covariance of r, the
    leave-one-out residuals are R V⁻¹ r, with covariance R V⁻¹ R. Where `is_used` is false, both kinds are
    equal and V = R + H C Hᵀ.
    """
    sign, noise = where(is_used, -1, 1), measurement.mask_covariance(measurement.noise)
    projected = measurement.project_covariance(state)
    covariance = map_leaves(lambda r, c: r + multiply_scalars(sign, c), measurement.noise, projected)
    residuals = measurement.mask_values(measurement.compute_residuals(state.mean), 0)
    lower, pivots = measurement.factorise_covariance(covariance)
    solution: Matrix = []  # L⁻¹ [r, R]
    for j, residual in enumerate(residuals):
        row = [residual, *noise[j]]
        solution.append(
            _eliminate_rows(convert_to_block(row) if has_blocks(lower) else row, lower[j], solution)
        )
    # A zero pivot means that this measurement alone determines the state, so no prediction of it exists.
    # The multipliers amplify the rounding errors of the earlier rows, so their variances add to its scale.
    weights, noise_variances = list[Expression](), [row[j] for j, row in enumerate(noise)]
    for j, pivot in enumerate(pivots):
        scale = dot(linalg.multiply_vectors(lower[j], lower[j]), noise_variances[:j], noise_variances[j])
        weights.append(where(pivot > 1e-9 * scale, 1 / pivot, math.nan))
    first, *others = linalg.transpose(solution)

    def compute_product(left: Vector, right: Vector) -> Expression:
        return dot(left, linalg.multiply_vectors(right, weights))

    variances = [row[j] for j, row in enumerate(covariance)]
    columns = [
        residuals,
        [where(v > 1e-9 * noise[j][j], v, 0) ** 0.5 for j, v in enumerate(variances)],
        [where(is_used, compute_product(first, x), residuals[j]) for j, x in enumerate(others)],
        [where(is_used, compute_product(x, x), variances[j]) ** 0.5 for j, x in enumerate(others)],
    ]
    outputs = [x for column in columns for x in measurement.mask_values(column, math.nan)]
    return outputs, compute_product(first, first)
