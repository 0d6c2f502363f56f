"""The steps of the filter and the smoother, shared by series and tracks.

The state is x = m + U z + A δ.

- The z are independent with variances d, and U is unit upper triangular. This U D Uᵀ factorisation of the
  covariance takes no square roots and cannot produce a negative variance (Bierman; Thornton).
- δ is the diffuse initial state of the augmented filter (de Jong). It is stored in information form, so a
  missing prior is exact and a wide prior loses no precision. Once the measurements determine δ,
  `collapse_diffuse_state` merges it into z.

The smoother operates on z rather than x. Each forward step records a backward map, which gives its z in terms
of the z of the next step, and the backward pass composes these maps. No matrix is inverted, so any may be
singular.
"""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from fitkit.graph.expression import (
    ONE,
    ZERO,
    Argument,
    Expression,
    convert_to_expression,
    create_constant,
    subtract,
)
from fitkit.graph.functions import sqrt, where
from fitkit.kalman.symbolic import linalg
from fitkit.kalman.symbolic.blocks import convert_to_block, has_blocks
from fitkit.kalman.symbolic.linalg import (
    Matrix,
    Vector,
    dot,
    hstack,
    identity,
    matmul,
    matvec,
    multiply_scalars,
    multiply_vectors,
    scale_vector,
    select_columns,
    transpose,
)

#: Represents a zero weight or variance. It is far below rounding error, and avoids a test at each division.
NEGLIGIBLE = 2.0**-400
#: A variance above INFINITE is treated as infinite, and a weight or variance below 1 / INFINITE as 0.
INFINITE = 1e70


class Gaussian(NamedTuple):
    """mean + factor · z, for independent z with `variances`. Additional columns of `factor` multiply δ."""

    mean: Vector
    factor: Matrix
    variances: Vector


class Information(NamedTuple):
    """Independent measurements factor · δ = values, with `weights`. `factor` is unit upper triangular."""

    values: Vector
    factor: Matrix
    weights: Vector


class FilterState(NamedTuple):
    """The state conditional on δ, and the accumulated information on δ, which is empty after the collapse."""

    state: Gaussian
    information: Information = Information([], [], [])


class Innovation(NamedTuple):
    """A scalar measurement minus its prediction, and the inverse variance of that difference."""

    value: Expression
    weight: Expression


def apply_affine_map(
    source: Gaussian, matrix: Matrix, offset: Vector | None = None, *, exact: bool = False
) -> Gaussian:
    """Return offset + matrix · source. With `exact`, rounding errors propagate no infinite variance."""
    return Gaussian(
        matvec(matrix, source.mean, offset), matmul(matrix, source.factor, exact=exact), source.variances
    )


def triangularise_factor(
    factor: Matrix, variances: Vector, size: int, min_variance: float | None = 1e-300
) -> tuple[Matrix, Vector, Matrix]:
    """Find new independent z that make the first `size` rows upper triangular, by weighted Gram-Schmidt.

    Returns all rows in terms of the new z, the variances of the new z, and the orthogonal remainder of the
    other rows. A variance below `min_variance` is set to zero, so that its inverse cannot overflow.
    None omits that test, for rows of full rank.
    """
    # The other rows are a separate matrix, so that they cost nothing if no output depends on them.
    rows, other_rows = factor[:size], factor[size:]
    new_variances, explained_variances = [ZERO] * size, [ZERO] * size
    columns, other_columns = list[Vector](), list[Vector]()
    for j in reversed(range(size)):
        weighted_row = multiply_vectors(variances, row := rows[j])
        products = matvec(rows, weighted_row)
        rows, variance = rows[:j], products[j]
        threshold = dot(
            [create_constant(1e-27)], [explained_variances[j]], create_constant(min_variance or 0)
        )
        is_zero = ZERO if min_variance is None else variance <= threshold
        new_variances[j], inverse = where(is_zero, 0, variance), where(is_zero, 0, 1 / variance)
        column = scale_vector(inverse, products[:j])
        other_column = scale_vector(inverse, matvec(other_rows, weighted_row))
        rows = linalg.subtract_outer_product(rows, column, row)
        other_rows = linalg.subtract_outer_product(other_rows, other_column, row)
        squares = multiply_vectors(scale_vector(new_variances[j], column), column)
        explained_variances = linalg.add_vectors(explained_variances, squares)
        columns.append(column + [ZERO] * (size - j))
        other_columns.append(other_column)
    upper = transpose(linalg.map_matrices(operator.add, columns[::-1], identity(size)))
    new_variances = convert_to_block(new_variances) if has_blocks(upper) else new_variances
    return upper + transpose(other_columns[::-1]), new_variances, other_rows


def add_process_noise(
    state: Gaussian, noise: Gaussian, noise_to_latent: Matrix | None = None
) -> tuple[Gaussian, Gaussian]:
    """Return the triangularised sum, and the backward noise: the old z conditional on the new z.

    The sum has additional rows that give the old z in terms of the new z. `update_state` transforms them
    with the other rows, which yields the backward map. `noise_to_latent` maps each noise to the equivalent
    change of the old z, if there is one. Only the noise is then conditioned, which is cheaper at low rank.
    """
    size, noise_size = len(state.mean), len(noise.variances)
    rows = hstack(select_columns(state.factor, 0, size), noise.factor)
    rows = rows + identity(size + noise_size)[: size if noise_to_latent is None else None]
    variances = state.variances[:size] + noise.variances
    # min_variance zeroes a decaying variance while the smoother can still represent its remainder.
    upper, new_variances, remainder = triangularise_factor(rows, variances, size, min_variance=1e-200)
    factor = hstack(upper[:size], select_columns(state.factor, size))
    factor = factor + hstack(upper[size : 2 * size], linalg.zeros(size, len(state.factor[0]) - size))
    total = Gaussian(state.mean + [ZERO] * size, factor, new_variances + state.variances[size:])
    if noise_to_latent is None:
        return total, Gaussian([ZERO] * size, *triangularise_factor(remainder, variances, size)[:2])
    conditional_noise = Gaussian([], *triangularise_factor(remainder[size:], variances, noise_size)[:2])
    return total, apply_affine_map(conditional_noise, noise_to_latent)


def update_state(
    predicted: FilterState,
    jacobian: Vector,
    residual: Expression,
    variance: Expression,
    *,
    exact: bool,
    is_noiseless: bool,
) -> tuple[FilterState, Innovation]:
    """Apply Bierman's update for a scalar measurement of jacobian · x with the noise `variance`.

    `residual` is the measurement minus jacobian · mean. With `exact`, rounding error adds no information on
    δ. With `is_noiseless`, it adds none on z either.
    """
    mean, factor, variances = predicted.state
    size, state_size = len(variances), len(jacobian)
    # The rows of the backward map are a separate matrix, so that they cost nothing if no output needs them.
    groups = [transpose(rows) for rows in (factor[:state_size], factor[state_size:]) if len(rows)]
    projections = matvec(groups[0][:size], jacobian, exact=is_noiseless)
    diffuse_projections = matvec(groups[0][size:], jacobian, exact=is_noiseless or exact)
    covariances = multiply_vectors(variances, projections)
    terms = transpose([multiply_vectors(covariances, projections)])
    (total_variances,) = transpose(linalg.accumulate_rows([variance + NEGLIGIBLE], terms))
    weights = linalg.map_vectors(lambda total: 1 / total, total_variances)
    variances = linalg.map_vectors(
        lambda old, projection, total, weight: old if projection is ZERO else old * (total * weight),
        *(variances, projections, total_variances, weights[1:]),
    )
    new_mean, new_factor = list[Expression](), list[Vector]()
    for columns in groups:
        row_count = len(columns[0])
        gains = linalg.accumulate_rows([ZERO] * row_count, linalg.scale_rows(covariances, columns[:size]))
        corrections = linalg.scale_rows(multiply_vectors(projections, weights), gains[:size])
        gain = scale_vector(weights[size], gains[size])
        diffuse_columns = linalg.subtract_outer_product(columns[size:], diffuse_projections, gain)
        new_factor = new_factor + transpose(
            linalg.map_matrices(subtract, columns[:size], corrections) + diffuse_columns
        )
        new_mean = new_mean + linalg.add_scaled_vector(mean[len(new_mean) :][:row_count], residual, gain)
    innovation = Innovation(residual, weights[size])
    information, innovation = _add_information(predicted.information, diffuse_projections, innovation, exact)
    return FilterState(Gaussian(new_mean, new_factor, variances), information), innovation


def _add_information(
    information: Information, row: Vector, innovation: Innovation, exact: bool
) -> tuple[Information, Innovation]:
    """Add a measurement of row · δ by square-root-free Givens rotations (Gentleman)."""
    values, weights, (value, weight) = list(information.values), list(information.weights), innovation
    upper, value_scale, row_scales = list(information.factor), ZERO, [ZERO] * len(row)
    tolerance = linalg.CANCELLATION_TOLERANCE
    for j in range(len(row)):
        pivot, row, pivot_scale, row_scales = row[0], row[1:], row_scales[0], row_scales[1:]
        if pivot is ZERO:
            continue
        if exact and pivot_scale is not ZERO:
            is_amplified = (weights[j] < 1 / INFINITE) | (weight > INFINITE)
            pivot = where(is_amplified & (abs(pivot) < tolerance * pivot_scale), 0, pivot)
        total_weight = weights[j] + weight * pivot * pivot
        cosine, sine = weights[j] * (1 / total_weight), weight * pivot * (1 / total_weight)
        projection, entries = scale_vector(pivot, upper[j][j + 1 :]), scale_vector(cosine, upper[j][j + 1 :])
        upper[j] = upper[j][: j + 1] + linalg.add_scaled_vector(entries, sine, row)
        row = linalg.map_vectors(subtract, row, projection)
        row_scales = linalg.add_vectors(row_scales, linalg.map_vectors(abs, projection))
        expected = pivot * values[j]
        value, values[j] = value - expected, cosine * values[j] + sine * value
        weight, weights[j], value_scale = weight * cosine, total_weight, value_scale + abs(expected)
    if exact and value_scale is not ZERO:
        value = where((weight > INFINITE) & (abs(value) < tolerance * value_scale), 0, value)
    return Information(values, upper, weights), Innovation(value, weight)


def compute_latent_distribution(filter_state: FilterState, *, exact: bool = True) -> Gaussian:
    """Return the joint distribution of z and δ."""
    values, upper, weights = filter_state.information
    size, inverse = (
        len(filter_state.state.variances),
        linalg.invert_unit_triangular_matrix(upper, exact=exact),
    )
    return Gaussian(
        [ZERO] * size + matvec(inverse, values),
        identity(size + len(values))[:size] + hstack(linalg.zeros(len(inverse), size), inverse),
        filter_state.state.variances + [1 / weight for weight in weights],
    )


def compute_marginal_distribution(filter_state: FilterState, *, exact: bool = True) -> Gaussian:
    """Return the distribution of the state, including the uncertainty of δ."""
    if not filter_state.information.values:
        return filter_state.state
    mean, factor, _ = filter_state.state
    return apply_affine_map(compute_latent_distribution(filter_state, exact=exact), factor, mean, exact=exact)


def collapse_diffuse_state(filter_state: FilterState) -> tuple[Gaussian, Gaussian, Gaussian]:
    """Return the state without δ, the backward map from its z to the old z and δ, and the backward noise."""
    state, latent = (
        compute_marginal_distribution(filter_state),
        compute_latent_distribution(filter_state, exact=False),
    )
    size = len(state.mean)
    upper, variances, remainder = triangularise_factor(state.factor + latent.factor, latent.variances, size)
    noise = Gaussian([ZERO] * len(remainder), remainder, latent.variances)
    return Gaussian(state.mean, upper[:size], variances), Gaussian(latent.mean, upper[size:], []), noise


def smooth_step(later: Gaussian, backward_map: Gaussian, noise: Gaussian, *, exact: bool = False) -> Gaussian:
    """Return the smoothed z and δ of a step, given those of the next step in `later`."""
    size = len(backward_map.mean)
    z_size = min(size, len(later.mean))
    earlier = apply_affine_map(later, backward_map.factor, backward_map.mean, exact=exact)
    rows = hstack(select_columns(earlier.factor, 0, z_size), noise.factor)
    upper, variances, _ = triangularise_factor(rows, later.variances[:z_size] + noise.variances, size)
    factor = hstack(upper, select_columns(earlier.factor, z_size)) + later.factor[size:]
    return Gaussian(earlier.mean + later.mean[size:], factor, variances + later.variances[z_size:])


def compute_variances(state: Gaussian) -> Vector:
    weighted = linalg.scale_columns(state.factor, state.variances)
    return matvec(linalg.map_matrices(multiply_scalars, weighted, state.factor), [ONE] * len(state.variances))


def multiply_factors(state: Gaussian) -> Matrix:
    """Return the covariance, whose two triangles differ by rounding errors."""
    return matmul(linalg.scale_columns(state.factor, state.variances), transpose(state.factor))


def compute_covariance(state: Gaussian) -> Matrix:
    return linalg.mirror_upper_triangle(multiply_factors(state))


def compute_values_and_errors(state: Gaussian, max_variances: Sequence[Argument]) -> tuple[Vector, Vector]:
    """Return values and errors. A component above its entry in `max_variances`, if given, is NaN ± ∞."""
    variances = compute_variances(state)
    errors = linalg.map_vectors(
        lambda variance: where(variance < 1e6 * NEGLIGIBLE, 0, sqrt(variance)), variances
    )
    if not max_variances:
        return state.mean, errors
    is_unknown = linalg.map_vectors(operator.gt, variances, list(map(convert_to_expression, max_variances)))
    values = linalg.map_vectors(lambda flag, value: where(flag, math.nan, value), is_unknown, state.mean)
    return values, linalg.map_vectors(lambda flag, error: where(flag, math.inf, error), is_unknown, errors)


def compute_square_factor(state: Gaussian) -> Matrix:
    """Return a square matrix F such that the covariance is F Fᵀ."""
    _, factor, variances = state
    if len(variances) > len(factor):
        factor, variances, _ = triangularise_factor(factor, variances, len(factor))
    return linalg.scale_columns(factor, linalg.map_vectors(sqrt, variances))
