"""One Gauss-Newton iteration of a vertex fit, as recurrences over the tracks of a vertex.

The vertex and the momentum parameters of a track are the diffuse state of the augmented filter, and the
perigee is their measurement. The triangular information separates into the momentum conditional on the
vertex, and information on the vertex alone, which is accumulated (Billoir's method, in square-root form).
The time is therefore linear in the track count. All states are deviations from the linearisation point.
"""

import functools
from typing import NamedTuple

from fitkit.engine.recurrence import Carried, Recurrence
from fitkit.graph.expression import ONE, ZERO, Expression, create_constant
from fitkit.graph.functions import exp, maximum, minimum, sqrt, where
from fitkit.kalman.symbolic import linalg
from fitkit.kalman.symbolic import square_root_filter as algebra
from fitkit.kalman.symbolic.linalg import (
    Matrix,
    Vector,
    add_scaled_vector,
    dot,
    matvec,
    subtract_vectors,
    transpose,
)
from fitkit.kalman.symbolic.measurement_update import LinearMeasurement, apply_measurement
from fitkit.kalman.symbolic.square_root_filter import NEGLIGIBLE, FilterState, Gaussian, Information
from fitkit.kalman.symbolic.trees import create_slots, get_leaves, pack_fields
from fitkit.tracking.symbolic.material_effects import Particle
from fitkit.tracking.symbolic.propagation import Propagator
from fitkit.tracking.vertices.kinematics import compute_four_momentum, compute_perigee, create_matrix_slots

#: Added to a variance in the convergence test, so that the rounding error of an exact value passes it.
_VARIANCE_FLOOR = 1e-18
#: Tangent tracks alone leave the vertex undetermined along their direction. A prior of this variance in mm²
#: keeps its error finite until the constraint is applied. It is centred on the iterate, so it has no bias.
_COLLINEAR_VARIANCE = 1e8


class Conditional(NamedTuple):
    """A momentum given the vertex: offset + gain · vertex + factor · z, for standard normal z."""

    offset: Vector
    gain: Matrix
    factor: Matrix


class TrackSlots:
    """The input slots of one track with `size` measured values, after the filter has run."""

    def __init__(self, size: int) -> None:
        count, (sign,) = size - 2, create_slots(1)
        #: 1 for the first track of a vertex, and -1 for the second.
        self.sign = Carried(sign, ONE, -sign)
        self.momentum, self.particle = create_slots(count), Particle(*create_slots(2))
        self.conditional = Conditional(
            create_slots(count), *(create_matrix_slots(count, n) for n in (3, count))
        )
        self.inputs = {"momenta": self.momentum, "particle": get_leaves(self.particle)}
        self.inputs["conditional"] = get_leaves(self.conditional)

    def linearise_summand(self, is_collinear: bool) -> tuple[Vector, Matrix, Matrix]:
        """Return the track's term of the parent, and its Jacobians by the momentum and by the track's z.

        The term is the four-momentum and, with `is_collinear`, φ and θ times `sign`.
        """
        value = compute_four_momentum(self.momentum, self.particle)
        value += [self.sign.slot * angle for angle in self.momentum[:2]] * is_collinear
        jacobian = linalg.compute_jacobian(value, self.momentum)
        return value, jacobian, multiply_matrices(jacobian, self.conditional.factor)


def multiply_matrices(left: Matrix, right: Matrix) -> Matrix:
    return algebra.apply_affine_map(Gaussian([], right, []), left).factor


def build_carried_variables[Tree](slots: Tree, initial: Tree, updated: Tree) -> list[Carried]:
    """Carry the non-constant leaves of `slots`."""
    return list(map(Carried, *(pack_fields(slots, tree) for tree in (slots, initial, updated)), strict=True))


def create_triangular_slots(size: int) -> Matrix:
    return [[ZERO] * i + [ONE, *create_slots(size - 1 - i)] for i in range(size)]


def _build_filter_state(information: Information) -> FilterState:
    size = len(information.values)
    return FilterState(Gaussian([ZERO] * size, linalg.identity(size), []), information)


def _measure_state(
    information: Information | None, residuals: Vector, jacobian: Matrix, noise: Matrix
) -> tuple[Information, Expression]:
    """Add a measurement to `information`, or to none. Return the sum, and the increase of the chi-square."""
    size, count = len(jacobian[0]), len(residuals)
    information = information or _build_empty_information(size)
    measurement = LinearMeasurement(residuals, [ONE] * count, jacobian, [ZERO] * size, noise, [False] * count)
    updated, totals = apply_measurement(_build_filter_state(information), measurement, exact=False)
    return updated.information, totals.chi2


def _build_empty_information(size: int) -> Information:
    return Information([ZERO] * size, linalg.identity(size), [create_constant(NEGLIGIBLE)] * size)


def _eliminate_momentum(joint: Information) -> tuple[Conditional, Information]:
    """Split the information on the momentum, in reverse order, and the vertex."""
    (values, upper, weights), count = joint, len(joint.values) - 3
    inverse = linalg.invert_unit_triangular_matrix([row[:count] for row in upper[:count]])[::-1]
    gain = multiply_matrices(inverse, [[ZERO - x for x in row[count:]] for row in upper[:count]])
    factor = [linalg.multiply_vectors(row, [1 / sqrt(x) for x in weights]) for row in inverse]
    marginal = Information(values[count:], [row[count:] for row in upper[count:]], weights[count:])
    return Conditional(matvec(inverse, values), gain, factor), marginal


def _compute_weight(chi2: Expression, annealing: Vector) -> Expression:
    """Return the logistic weight at a positive temperature, else that of a soft L1 or Cauchy loss."""
    cutoff, temperature, is_cauchy = annealing
    cauchy = 1 / (1 + chi2 / cutoff)
    logistic = 1 / (1 + exp(minimum((chi2 - cutoff) / (2 * temperature), 100)))
    return where(temperature > 0, logistic, where(is_cauchy > 0, cauchy, sqrt(cauchy)))


@functools.lru_cache(maxsize=32)
def build_filter(
    propagator: Propagator, size: int, has_beam_spot: bool, is_adaptive: bool, is_collinear: bool
) -> Recurrence:
    """Build the filter, linearised at "position" and "momenta".

    Per vertex it gives the "step" of the position, the "factor" of its covariance, and "totals": the
    chi-square and the sum of weights. Per track it gives "conditional", and "weights": the weight and the
    chi-square at "position".
    """
    track, position, perigee = TrackSlots(size), create_slots(3), create_slots(size)
    covariance, annealing = create_matrix_slots(size, size), create_slots(3)
    beam_center, beam_covariance = create_slots(3), create_matrix_slots(3, 3)
    variables = [*track.momentum[::-1], *position]
    end = compute_perigee(propagator, position + track.momentum, track.particle.charge, [ZERO] * 3, variables)
    predicted = end.parameters + track.momentum[3:]
    residuals = subtract_vectors(perigee, predicted)
    residuals[2] = linalg.wrap_angle(residuals[2])
    # In reverse order the first rows are sparse, since the mass, q/p and θ are usually constants of motion.
    jacobian = linalg.compute_jacobian(predicted[::-1], variables)
    joint, _ = _measure_state(None, residuals[::-1], jacobian, [row[::-1] for row in covariance[::-1]])
    conditional, marginal = _eliminate_momentum(joint)
    track_chi2 = dot(marginal.weights, [x * x for x in marginal.values])
    weight = _compute_weight(track_chi2, annealing) if is_adaptive else ONE

    information, totals = (
        Information(create_slots(3), create_triangular_slots(3), create_slots(3)),
        create_slots(2),
    )
    noise = linalg.diag([1 / (weight * x) for x in marginal.weights])
    updated, chi2 = _measure_state(information, marginal.values, marginal.factor, noise)
    initial = _build_empty_information(3)
    if is_collinear:
        initial = initial._replace(weights=[create_constant(1 / _COLLINEAR_VARIANCE)] * 3)
    if has_beam_spot:
        offset = subtract_vectors(beam_center, position)
        initial, _ = _measure_state(None, offset, linalg.identity(3), beam_covariance)
    carried = build_carried_variables(information, initial, updated)
    carried += build_carried_variables(totals, [ZERO] * 2, add_scaled_vector(totals, ONE, [chi2, weight]))
    vertex = algebra.compute_marginal_distribution(_build_filter_state(information), exact=False)
    inputs = {"position": position, "perigee": perigee, "covariance": get_leaves(covariance)}
    inputs |= {"momenta": track.momentum, "particle": track.inputs["particle"], "annealing": annealing}
    inputs["beam spot"] = get_leaves([beam_center, beam_covariance])
    outputs = {"step": vertex.mean, "factor": get_leaves(algebra.compute_square_factor(vertex))}
    outputs |= {"totals": totals, "conditional": get_leaves(conditional), "weights": [weight, track_chi2]}
    return Recurrence(propagator.inputs | inputs, outputs, carried, end.search)


@functools.cache
def build_update(size: int, constraint_count: int, is_collinear: bool) -> Recurrence:
    """Build the recurrence that adds "scale" times the step to "position" and "momenta".

    "change" is the largest squared step in units of its error. "multipliers" has a row per constraint: its
    normalised residual and its derivatives by the summed terms. "track projections" gives the derivatives
    of the normalised constraints by the z of each track.
    """
    track, (position, step), (scale, change) = TrackSlots(size), create_matrix_slots(2, 3), create_slots(2)
    factor, multipliers = (
        create_matrix_slots(3, 3),
        create_matrix_slots(constraint_count, 5 + 2 * is_collinear),
    )
    offset, gain, track_factor = track.conditional
    projections = multiply_matrices(
        [row[1:] for row in multipliers], track.linearise_summand(is_collinear)[2]
    )
    latent = matvec(transpose(projections), [row[0] for row in multipliers])
    shift = [dot(a, step, dot(b, latent, x)) for x, a, b in zip(offset, gain, track_factor, strict=True)]

    def compute_change(steps: Vector, rows: Matrix, start: Expression) -> Expression:
        floor = create_constant(_VARIANCE_FLOOR)
        ratios = (x * x / dot(row, row, floor) for x, row in zip(steps, rows, strict=True))
        return functools.reduce(maximum, ratios, start)

    momentum = add_scaled_vector(track.momentum, scale, shift)
    inputs = {"position": position, "step": step, "factor": get_leaves(factor), "scale": [scale]}
    outputs = {"position": add_scaled_vector(position, scale, step), "change": [change]}
    outputs |= {"momenta": [linalg.wrap_angle(momentum[0]), *momentum[1:]]}
    outputs |= {"track projections": get_leaves(projections)}
    carried = [
        Carried(change, compute_change(step, factor, ZERO), compute_change(shift, track_factor, change)),
        track.sign,
    ]
    return Recurrence(track.inputs | inputs | {"multipliers": get_leaves(multipliers)}, outputs, carried)
