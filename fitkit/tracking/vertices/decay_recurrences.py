"""The parent of a vertex: the sum of its tracks, the constraints on it, and its kinematics.

The "parent" state has ten entries: the vertex, the four-momentum, and the origin at which it was produced.
Its "parent factor" has ten columns, for the standard normal z of those three parts. For collinear tracks,
the differences of their φ and θ are two more entries at the end, and the sum has two more z.
"""

import functools

from fitkit.engine.recurrence import Recurrence
from fitkit.graph.expression import ONE, ZERO
from fitkit.graph.functions import cos, maximum, sqrt, where
from fitkit.kalman.symbolic import linalg
from fitkit.kalman.symbolic import square_root_filter as algebra
from fitkit.kalman.symbolic.linalg import Vector, add_scaled_vector, dot, hstack, matvec, multiply_vectors
from fitkit.kalman.symbolic.square_root_filter import Gaussian
from fitkit.kalman.symbolic.trees import create_slots, get_leaves, map_leaves, mask_tree
from fitkit.tracking.symbolic.propagation import Propagator
from fitkit.tracking.vertices.kinematics import (
    compute_parent_perigee,
    compute_squared_mass,
    create_matrix_slots,
)
from fitkit.tracking.vertices.vertex_recurrences import (
    TrackSlots,
    build_carried_variables,
    create_triangular_slots,
    multiply_matrices,
)

#: The speed of light in mm/ps.
SPEED_OF_LIGHT = 0.299792458
PARENT_SIZE = 10


@functools.cache
def build_parent_sum(size: int, is_collinear: bool) -> Recurrence:
    """Build the sum over the tracks of weight above 1/2: "parent", "parent factor" and "parent charge".

    "parent step" is the deviation of the unconstrained fit from "parent", which is the linearisation point.
    """
    track, weights = TrackSlots(size), create_slots(2)
    position, step, origin_point, origin = create_matrix_slots(4, 3)
    factor, origin_covariance = create_matrix_slots(3, 3), create_matrix_slots(3, 3)
    value, jacobian, noise_rows = track.linearise_summand(is_collinear)
    offset, gain, _ = track.conditional
    charge = where(track.momentum[2] < 0, -1, 1) * track.particle.charge
    terms = [value, matvec(jacobian, offset), multiply_matrices(jacobian, gain), [charge]]
    terms, noise_rows = mask_tree(weights[0] > 0.5, terms, 0), mask_tree(weights[0] > 0.5, noise_rows, 0)
    total, total_offset, total_gain, total_charge = sums = map_leaves(lambda _: create_slots(1)[0], terms)
    carried = build_carried_variables(
        sums, map_leaves(lambda _: ZERO, sums), map_leaves(lambda a, b: a + b, sums, terms)
    )
    count = len(value)
    upper, variances = create_triangular_slots(count), create_slots(count)
    merged = algebra.triangularise_factor(hstack(upper, noise_rows), variances + [ONE] * (size - 2), count)
    carried += build_carried_variables(
        (upper, variances), (linalg.identity(count), [ZERO] * count), merged[:2]
    )
    carried.append(track.sign)

    lower, origin_variances = linalg.factorise_ldl(origin_covariance)
    noise_factor = algebra.compute_square_factor(Gaussian([], upper, variances))
    origin_factor = algebra.compute_square_factor(Gaussian([], lower, origin_variances))
    rows = [row + [ZERO] * (count + 3) for row in factor]
    rows += [row + [ZERO] * 3 for row in hstack(multiply_matrices(total_gain, factor), noise_factor)]
    rows[7:7] = [[ZERO] * (count + 3) + row for row in origin_factor]
    parent_step = step + add_scaled_vector(total_offset, ONE, matvec(total_gain, step))
    inputs = {"position": position, "step": step, "factor": get_leaves(factor), "weights": weights}
    inputs |= {"origin point": origin_point, "origin": get_leaves([origin, origin_covariance])}
    outputs = {"parent": position + total[:4] + origin_point + total[4:], "parent factor": get_leaves(rows)}
    parent_step[7:7] = linalg.subtract_vectors(origin, origin_point)
    outputs["parent step"] = parent_step
    return Recurrence(track.inputs | inputs, outputs | {"parent charge": total_charge}, carried)


class _ParentSlots:
    """The input slots of a parent, and its perigee relative to its origin."""

    def __init__(self, propagator: Propagator, size: int) -> None:
        self.state, self.factor = create_slots(size), create_matrix_slots(size, size)
        charge = create_slots(1)
        self.inputs = propagator.inputs | {"parent": self.state, "parent charge": charge}
        self.inputs["parent factor"] = get_leaves(self.factor)
        self.perigee = compute_parent_perigee(propagator, self.state[:PARENT_SIZE], charge[0])
        self.squared_mass = compute_squared_mass(self.state[3:7])

    def propagate_errors(self, formulae: Vector) -> Gaussian:
        rows = multiply_matrices(linalg.compute_jacobian(formulae, self.state), self.factor)
        return Gaussian(formulae, rows, [ONE] * len(self.state))


@functools.lru_cache(maxsize=32)
def build_constraints(propagator: Propagator, size: int, has_mass: bool, has_pointing: bool) -> Recurrence:
    """Build the single step that conditions the parent on "parent mass", and on passing through its origin.

    The differences of the angles, which a parent of `size` above PARENT_SIZE has, are constrained to 0.
    "projections" gives the derivatives of the normalised constraints by the z of the parent.
    """
    parent, step, (mass,) = _ParentSlots(propagator, size), create_slots(size), create_slots(1)
    constraints = [parent.squared_mass - mass * mass] * has_mass
    constraints += parent.perigee.parameters[:2] * has_pointing
    constraints += map(linalg.wrap_angle, parent.state[PARENT_SIZE:])
    count, jacobian = len(constraints), linalg.compute_jacobian(constraints, parent.state)
    rows = multiply_matrices(jacobian, parent.factor)
    upper, variances, remainder = algebra.triangularise_factor(rows + parent.factor, [ONE] * size, count)
    inverse = linalg.invert_unit_triangular_matrix(upper[:count])
    latent = matvec(inverse, [-dot(row, step, x) for row, x in zip(jacobian, constraints, strict=True)])
    scales = [1 / sqrt(x) for x in variances]
    whitening, residuals = multiply_matrices(linalg.diag(scales), inverse), multiply_vectors(scales, latent)
    by_momentum = [row[3:7] + row[PARENT_SIZE:] for row in multiply_matrices(whitening, jacobian)]
    new_step = add_scaled_vector(step, ONE, matvec(upper[count:], latent))
    outputs = {
        "step": new_step[:3],
        "origin step": new_step[7:PARENT_SIZE],
        "constraint chi2": [dot(residuals, residuals)],
    }
    outputs["multipliers"] = get_leaves(hstack([[x] for x in residuals], by_momentum))
    outputs["projections"] = get_leaves(multiply_matrices(whitening, rows))
    outputs["constrained factor"] = get_leaves(remainder)
    inputs = parent.inputs | {"parent step": step, "parent mass": [mass]}
    return Recurrence(inputs, outputs, (), parent.perigee.search)


@functools.lru_cache(maxsize=32)
def build_kinematics(propagator: Propagator, size: int) -> Recurrence:
    """Build the single step from a parent to the values and errors of its "kinematics" and its "flight".

    "parent track" is its perigee and mass, followed by their covariance.
    """
    parent = _ParentSlots(propagator, size)
    momentum, mass = parent.state[3:6], sqrt(maximum(parent.squared_mass, 0))
    magnitude, (_, z0, _, theta, _) = sqrt(dot(momentum, momentum)), parent.perigee.parameters
    # The path length from the closest approach to the origin in space, rather than in the transverse plane.
    length = z0 * cos(theta) - parent.perigee.path_length

    def compute_estimates(formulae: Vector) -> Vector:
        return get_leaves(algebra.compute_values_and_errors(parent.propagate_errors(formulae), ()))

    track = parent.propagate_errors([*parent.perigee.parameters, mass])
    outputs = {
        "kinematics": compute_estimates([mass, magnitude, sqrt(dot(momentum[:2], momentum))]),
        "flight": compute_estimates([length, length * mass / (SPEED_OF_LIGHT * magnitude)]),
        "parent track": get_leaves([track.mean, algebra.compute_covariance(track)]),
    }
    return Recurrence(parent.inputs, outputs, (), parent.perigee.search)
