"""The smoother of a track: an information filter from the last layer to the first, then a forward pass.

The chi-square of the hits that follow a layer, minimised over the scattering between them, is a quadratic
form yᵀ U D Uᵀ y of y = (x, 1), for the state x on that layer. It transforms as the dual of a covariance, so
the steps of `square_root_filter` apply with their roles exchanged: a hit is added like process noise, and a
scattering angle is eliminated by Bierman's update. The gain of that update gives the angle as a function of
x, with which the forward pass reconstructs the trajectory.

The filter ends with the smoothed state on the first layer, and a layer stores only one gain per angle. That
takes less than half the operations of a covariance filter with backward maps.
"""

import math
from typing import NamedTuple

from fitkit.graph.expression import ONE, ZERO, Expression, create_constant
from fitkit.graph.functions import log, sqrt
from fitkit.kalman.symbolic import linalg
from fitkit.kalman.symbolic import square_root_filter as algebra
from fitkit.kalman.symbolic.linalg import Matrix, Vector, dot, identity, transpose
from fitkit.kalman.symbolic.measurement_update import LinearMeasurement
from fitkit.kalman.symbolic.square_root_filter import FilterState, Gaussian
from fitkit.kalman.symbolic.trees import mask_tree

#: The index of φ in a state. The process noise acts on φ and the parameters after it.
_FIRST_NOISY_INDEX = 2


class QuadraticForm(NamedTuple):
    """The chi-square `minimum` + Σ weights[j] (rows[j] · (x, 1))², with a unit upper triangular `rows`."""

    rows: Matrix
    weights: Vector
    minimum: Expression


class NoiseEstimate(NamedTuple):
    """The process noise on one parameter, given the state x before it: -gain · (x, 1) ± √variance."""

    gain: Vector
    variance: Expression


#: The form of no hits. Its weights are positive, so that no pivot needs a test for 0.
EMPTY_FORM = QuadraticForm(identity(6)[:5], [create_constant(algebra.NEGLIGIBLE)] * 5, ZERO)


def decorrelate_measurement(measurement: LinearMeasurement) -> tuple[Matrix, Vector]:
    """Return independent rows r and their weights, for which the chi-square is Σ weight (r · (x, 1))²."""
    lower, variances = measurement.factorise_covariance(measurement.noise)
    rows = list[Vector]()
    for j, is_present in enumerate(measurement.is_present):
        row = [*measurement.jacobian[j], -mask_tree(is_present, measurement.residuals[j], 0)]
        rows.append([x - dot(lower[j], [other[k] for other in rows]) for k, x in enumerate(row)])
    return rows, measurement.mask_values([1 / variance for variance in variances], 0)


def _convert_to_factor(rows: Matrix) -> Matrix:
    """Return the factor of the dual covariance. Its parameters are reversed, to make it upper triangular."""
    columns = transpose(rows[::-1])
    return columns[4::-1] + columns[5:]


def _convert_to_rows(factor: Matrix) -> Matrix:
    return transpose(factor[4::-1] + factor[5:])[::-1]


def _triangularise_rows(rows: Matrix, weights: Vector, minimum: Expression) -> QuadraticForm:
    factor, new_weights, (remainder,) = algebra.triangularise_factor(
        _convert_to_factor(rows), weights[::-1], 5, None
    )
    minimum = dot(linalg.multiply_vectors(weights[::-1], remainder), remainder, minimum)
    return QuadraticForm(_convert_to_rows(factor), new_weights[::-1], minimum)


def _substitute_state(rows: Matrix, matrix: Matrix, offset: Vector) -> Matrix:
    """Return `rows` in terms of z, for x = offset + matrix · z."""
    return linalg.matmul(rows, [*linalg.hstack(matrix, transpose([offset])), identity(6)[5]])


def run_filter_step(
    later: QuadraticForm, measurement: LinearMeasurement, jacobian: Matrix, offset: Vector, variances: Vector
) -> tuple[QuadraticForm, list[NoiseEstimate], Expression]:
    """Add the hit of a layer to `later`, and move the form to the previous layer.

    The state is offset + jacobian · (the previous state + noise), and the noise has the `variances`.
    Returns the new form, the estimates of the noise, and the logarithm of its determinant in -2 ln L.
    """
    hit_rows, hit_weights = decorrelate_measurement(measurement)
    rows = _substitute_state(later.rows + hit_rows, jacobian, offset)
    form = _triangularise_rows(rows, later.weights + hit_weights, later.minimum)
    dual, estimates, ratios = Gaussian([ZERO] * 6, _convert_to_factor(form.rows), form.weights[::-1]), [], []
    for index, variance in enumerate(variances, _FIRST_NOISY_INDEX):
        if variance is ZERO:
            estimates.append(NoiseEstimate([ZERO] * 6, ZERO))
            continue
        weight, direction = 1 / (variance + algebra.NEGLIGIBLE), identity(5)[4 - index]
        (updated, _), innovation = algebra.update_state(
            FilterState(dual), direction, ONE, weight, exact=False, is_noiseless=False
        )
        estimates.append(NoiseEstimate(updated.mean[4::-1] + updated.mean[5:], innovation.weight))
        ratios.append(weight * innovation.weight)
        dual = updated._replace(mean=dual.mean)
    form = QuadraticForm(_convert_to_rows(dual.factor), dual.variances[::-1], form.minimum)
    return form, estimates, -log(math.prod(ratios, start=ONE))


def apply_prior(form: QuadraticForm, prior: Gaussian) -> tuple[Gaussian, Expression, Expression]:
    """Return the smoothed state, the minimum chi-square, and the logarithm of its determinant in -2 ln L."""
    # In terms of the standardised z of the prior, a parameter of zero variance needs no infinite weight.
    scaled = linalg.scale_columns(prior.factor, [sqrt(variance) for variance in prior.variances])
    rows = _substitute_state(form.rows, scaled, prior.mean)
    rows, weights, chi2 = _triangularise_rows(rows + EMPTY_FORM.rows, form.weights + [ONE] * 5, form.minimum)
    inverse = linalg.invert_unit_triangular_matrix(linalg.select_columns(rows, 0, 5))
    latent = Gaussian(linalg.matvec(inverse, [-row[5] for row in rows]), inverse, [1 / x for x in weights])
    mean, factor, variances = algebra.apply_affine_map(latent, scaled, prior.mean)
    state = Gaussian(mean, *algebra.triangularise_factor(factor, variances, 5)[:2])
    return state, chi2, log(math.prod(weights, start=ONE))


def run_smoother_step(
    previous: Gaussian, estimates: list[NoiseEstimate], jacobian: Matrix, offset: Vector
) -> Gaussian:
    """Return the smoothed state on a layer from that on the previous one. Its factor is not triangular."""
    mean, factor, variances = previous
    for index, (gain, variance) in reversed(list(enumerate(estimates, _FIRST_NOISY_INDEX))):
        matrix, shift = identity(5), [ZERO] * 5
        matrix[index], shift[index] = linalg.subtract_vectors(matrix[index], gain), ZERO - gain[5]
        mean, factor, _ = algebra.apply_affine_map(Gaussian(mean, factor, variances), matrix, shift)
        if variance is not ZERO:
            factor, variances = linalg.hstack(transpose([identity(5)[index]]), factor), [variance, *variances]
    return algebra.apply_affine_map(Gaussian(mean, factor, variances), jacobian, offset)
