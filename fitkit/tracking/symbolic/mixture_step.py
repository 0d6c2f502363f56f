"""One step of a filter whose state is a mixture of Gaussians. It runs from the last layer to the first.

A series of the recurrence is a track, and a step is a component of its mixture. An input that all components
share has no step axis, so whatever depends only on such inputs is computed once per track.
"""

import functools
from typing import NamedTuple

from fitkit.engine.recurrence import Recurrence
from fitkit.graph.expression import ZERO, Expression
from fitkit.kalman.symbolic import linalg
from fitkit.kalman.symbolic import square_root_filter as algebra
from fitkit.kalman.symbolic.linalg import Matrix, Vector
from fitkit.kalman.symbolic.measurement_update import LinearMeasurement, apply_measurement
from fitkit.kalman.symbolic.square_root_filter import FilterState, Gaussian
from fitkit.kalman.symbolic.trees import create_slots, get_leaves


class LinearStep[T](NamedTuple):
    """The linear model of one layer, as expressions or as arrays with the leading axes (tracks, layers).

    The first four fields describe the transition from the previous layer. `residuals` are relative to the
    reference, and NaN where nothing is measured. `projection` maps loc0 and loc1 to the hit.
    """

    offset: T
    jacobian: T
    scattering_variances: T
    radiation_lengths: T
    residuals: T
    projection: T
    noise: T


#: The column count of each field of a `LinearStep`.
LINEAR_STEP_SIZES = LinearStep(5, 25, 2, 1, 2, 4, 4)


def _create_matrix(size: int) -> Matrix:
    return [create_slots(size) for _ in range(size)]


@functools.cache
def build_mixture_step() -> Recurrence:
    """Build the recurrence from the "mean" and "covariance" on a layer to those on the previous layer.

    It inverts the transition, maps the deviation of q/p by "qop map" (a scale and a shift), adds the
    "variances" of φ, θ and q/p, and applies the hit, with "drift" added to its first value. "cost" is -2 ln L
    of that hit.
    """
    mean, offset, variances, residuals, (scale, shift, drift) = map(create_slots, (5, 5, 3, 2, 3))
    covariance, inverse, projection, noise = map(_create_matrix, (5, 5, 2, 2))

    def symmetrise_matrix(matrix: Matrix) -> list[list[Expression]]:
        return [[matrix[min(i, j)][max(i, j)] for j in range(len(matrix))] for i in range(len(matrix))]

    state = Gaussian(
        linalg.subtract_vectors(mean, offset), *linalg.factorise_ldl(symmetrise_matrix(covariance))
    )
    matrix = [*inverse[:4], [scale * x for x in inverse[4]]]
    state = algebra.apply_affine_map(state, matrix, [ZERO] * 4 + [shift])
    process_noise = Gaussian([], [row[2:] for row in linalg.identity(5)], variances)
    total, _ = algebra.add_process_noise(state, process_noise)
    jacobian: list[Vector] = [row + [ZERO] * 3 for row in projection]
    measurement = LinearMeasurement(
        [residuals[0] + drift, residuals[1]],
        [x == x for x in residuals],
        jacobian,
        [ZERO] * 5,
        symmetrise_matrix(noise),
        [False] * 2,
    )
    predicted = FilterState(Gaussian(total.mean[:5], total.factor[:5], total.variances))
    (state, _), totals = apply_measurement(predicted, measurement, exact=False)
    inputs = {"mean": mean, "offset": offset, "variances": variances, "residuals": residuals}
    matrices = {"covariance": covariance, "inverse": inverse, "projection": projection, "noise": noise}
    inputs |= {name: get_leaves(x) for name, x in matrices.items()} | {
        "qop map": [scale, shift],
        "drift": [drift],
    }
    outputs = {"new mean": state.mean, "new covariance": get_leaves(algebra.compute_covariance(state))}
    return Recurrence(inputs, outputs | {"cost": [totals.cost]})
