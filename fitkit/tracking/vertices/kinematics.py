"""The perigee and the four-momentum of a particle at a vertex, as expressions in the user's frame.

The momentum parameters of a particle are φ, θ, q/p and, where it is uncertain, the mass. A neutral particle
has 1/|p| in place of q/p.
"""

from typing import NamedTuple

from fitkit.engine.recurrence import Search
from fitkit.graph.expression import ONE, ZERO, Expression, create_constant
from fitkit.graph.functions import sqrt, where
from fitkit.kalman.symbolic.linalg import Matrix, Vector, dot, matvec, transpose
from fitkit.kalman.symbolic.trees import create_slots, mask_tree
from fitkit.tracking.symbolic import geometry
from fitkit.tracking.symbolic.geometry import FreeState, SymbolicSurface
from fitkit.tracking.symbolic.material_effects import Particle, Slab
from fitkit.tracking.symbolic.propagation import Propagator

#: The parameter count of a perigee, excluding the optional trailing mass.
PERIGEE_SIZE = 5


class PerigeeState(NamedTuple):
    """d0, z0, φ, θ and q/p, which are NaN if the perigee is not reached, and the signed path length to it."""

    parameters: Vector
    path_length: Expression
    search: Search | None


def create_matrix_slots(row_count: int, column_count: int) -> Matrix:
    return [create_slots(column_count) for _ in range(row_count)]


def compute_perigee(
    propagator: Propagator, state: Vector, charge: Expression, center: Vector, variables: Vector
) -> PerigeeState:
    """Propagate `state` (x, y, z, φ, θ, q/p) to its closest approach to the line along z through `center`."""
    rotation = propagator.rotation
    inverse, kind = transpose(rotation), create_constant(geometry.LINE)
    target = SymbolicSurface(kind, ONE, matvec(rotation, center), inverse, [ONE, ZERO], Slab())
    start = [*matvec(rotation, state[:3]), *_rotate_angles(state[3:5], rotation)]
    start.append(where(charge == 0, 0, state[5]))
    end = propagator.propagate_to_surface(FreeState.unpack_vector(start), target, ONE, variables)
    bound = target.compute_bound_parameters(end.state)
    validity = mask_tree(end.is_reached, ZERO)
    parameters = [bound[0] + validity, bound[1], *_rotate_angles(bound[2:4], inverse), state[5]]
    return PerigeeState(parameters, end.path_length + validity, end.search)


def _rotate_angles(angles: Vector, rotation: Matrix) -> Vector:
    return (
        angles if geometry.is_identity(rotation) else geometry.rotate_angles(angles[0], angles[1], rotation)
    )


def compute_four_momentum(momentum: Vector, particle: Particle) -> Vector:
    """Return px, py, pz and E for the momentum parameters `momentum`."""
    phi, theta, qop, mass = [*momentum, particle.mass][:4]
    magnitude = where(particle.charge == 0, 1, particle.charge) / abs(qop)
    energy = sqrt(magnitude * magnitude + mass * mass)
    return [*(magnitude * x for x in geometry.compute_direction(phi, theta)), energy]


def compute_squared_mass(four_momentum: Vector) -> Expression:
    return four_momentum[3] * four_momentum[3] - dot(four_momentum[:3], four_momentum)


def compute_parent_perigee(propagator: Propagator, parent: Vector, charge: Expression) -> PerigeeState:
    """Return the perigee of `parent` (slots for vertex, four-momentum and origin) relative to its origin."""
    momentum = parent[3:6]
    qop = where(charge == 0, 1, charge) / sqrt(dot(momentum, momentum))
    state = [*parent[:3], *geometry.compute_angles(momentum), qop]
    return compute_perigee(propagator, state, charge, parent[7:], parent)
