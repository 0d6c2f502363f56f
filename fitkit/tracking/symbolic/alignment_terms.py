"""The smoother's outputs from which an alignment builds its normal equations."""

from fitkit.graph.expression import ONE, ZERO
from fitkit.graph.functions import sqrt, stop_gradient
from fitkit.kalman.symbolic import linalg
from fitkit.kalman.symbolic.linalg import Matrix, Vector, dot, matmul, matvec, transpose
from fitkit.kalman.symbolic.measurement_update import LinearMeasurement
from fitkit.kalman.symbolic.square_root_filter import Gaussian, compute_covariance
from fitkit.kalman.symbolic.trees import create_slots, get_leaves, mask_tree, substitute_tree
from fitkit.tracking.symbolic.geometry import FreeState, SymbolicSurface
from fitkit.tracking.symbolic.information_filter import decorrelate_measurement

#: The shapes of the arrays in the output of `build_alignment_terms`, in order.
TERM_SHAPES = ((2,), (2, 3), (3,), (2, 5), (2, 5), (5, 5))


def build_alignment_terms(
    surface: SymbolicSurface,
    reference: Vector,
    measurement: LinearMeasurement,
    state: Gaussian,
    transition: Matrix,
    rotation: Matrix,
) -> Vector:
    """Return the terms of one layer. Hit values are whitened, and vectors are in the user's frame.

    They are the smoothed residuals; their derivatives by a displacement of the surface; the position of the
    `reference`; the map H from the smoothed `state` to the hit; H · Cov(state); and the `transition`, whose
    last five columns are the derivatives of the smoothed state by that on the previous layer.
    """
    position = surface.compute_position(reference)
    rows, weights = decorrelate_measurement(measurement)
    hit_map = [[x * sqrt(weight) for x in row] for row, weight in zip(rows, weights, strict=True)]
    hit_map = mask_tree(reference[0] == reference[0], hit_map, 0)
    gradients = matmul(hit_map, matmul(_compute_position_gradients(surface, position, reference), rotation))
    terms = [
        [-dot(row, [*state.mean, ONE]) for row in hit_map],
        mask_tree(reference[0] == reference[0], gradients, 0),
        mask_tree(reference[0] == reference[0], matvec(transpose(rotation), position), 0),
        [row[:5] for row in hit_map],
        matmul(hit_map, compute_covariance(state)),
        [row[-5:] for row in transition],
    ]
    return get_leaves(terms)


def _compute_position_gradients(surface: SymbolicSurface, position: Vector, bound: Vector) -> Matrix:
    """Return the derivatives of loc0 and loc1 by a translation of the track through `position`."""
    slots = create_slots(3)
    state = FreeState.unpack_vector([*slots, *bound[2:]])
    distance, derivative, _ = surface.expand_distance(state, [ZERO] * 3)
    crossing = linalg.add_scaled_vector(slots, distance * stop_gradient(-1 / derivative), state.direction)
    local = surface.compute_bound_parameters(state._replace(position=crossing))[:2]
    return substitute_tree(linalg.compute_jacobian(local, slots), dict(zip(slots, position, strict=True)))
