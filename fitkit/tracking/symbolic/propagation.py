"""Propagation to a surface: on an exact helix, or by Runge-Kutta steps through a non-uniform field."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fitkit.engine.recurrence import Carried, Search
from fitkit.graph.expression import ONE, ZERO, Expression, create_constant
from fitkit.graph.functions import (
    build_polynomial,
    clip,
    maximum,
    minimum,
    sqrt,
    stop_gradient,
    where,
)
from fitkit.graph.tables import Axis, Column, Slot
from fitkit.graph.tangents import compute_tangents
from fitkit.kalman.symbolic import linalg
from fitkit.kalman.symbolic.linalg import (
    Matrix,
    Vector,
    add_scaled_vector,
    dot,
    matvec,
    multiply_scalars,
    transpose,
)
from fitkit.kalman.symbolic.square_root_filter import Gaussian
from fitkit.kalman.symbolic.trees import create_slots, get_leaves, map_leaves, substitute_tree
from fitkit.tracking.symbolic import geometry
from fitkit.tracking.symbolic.geometry import FreeState, Pattern, SymbolicSurface, cos, sin
from fitkit.tracking.symbolic.material_effects import Particle, compute_radiation_moments, is_electron

#: The placeholders of the position and of the direction of a step, in the formulae of a field.
FIELD_POSITION, FIELD_DIRECTION = [Slot(name) for name in "xyz"], create_slots(3)
#: The columns of each look-up table of a field map.
FIELD_TABLES: frozendict[str, Vector] = frozendict(
    (name, [Column(name, axis) for _ in range(column_count)])
    for name, column_count in {"grid x": 1, "grid y": 1, "grid z": 1, "grid values": 3}.items()
    for axis in [Axis(name)]
)
#: The curvature in 1/mm of a track of 1 GeV in a field of 1 T.
CURVATURE = 0.299792458e-3
#: The maximum Runge-Kutta step in mm.
MAX_STEP = 200.0
#: The accumulated deflection in radians at which the search for a surface is abandoned.
_MAX_DEFLECTION = 14.0


class FieldFormulae(NamedTuple):
    """A non-uniform field in the user's frame, and the length in mm that a step must not exceed."""

    components: tuple[Expression, ...]
    step_limit: Expression


class SurfaceIntersection(NamedTuple):
    """The intersection of a track with a surface. The derivatives of `state` lie within the surface."""

    state: FreeState
    path_length: Expression
    is_reached: Expression
    search: Search | None


class LayerTransport(NamedTuple):
    """The map between the bound parameters on arrival at two surfaces.

    `noise` is the scattering in the first surface, transported to the second.
    """

    parameters: Vector
    jacobian: Matrix
    noise: Gaussian
    intersection: SurfaceIntersection


class Propagator:
    """Propagates in the fit frame, to which `rotation` maps the user's frame.

    `formulae` defines a non-uniform field. If it is None, the field is parallel to `axis`.
    """

    def __init__(self, rotation: Pattern, has_field: bool, axis: int, formulae: FieldFormulae | None) -> None:
        slots, entries = geometry.create_pattern_slots(rotation)
        self.rotation = [entries[:3], entries[3:6], entries[6:]]
        self.has_field, self._axis, self._formulae = has_field, axis, formulae
        self._strength, self._particle = Slot("field"), Particle(Slot("mass"), Slot("charge"))
        self.inputs: dict[str, Vector] = {"rotation": slots, "field": [self._strength]}
        self.inputs |= {"mass": [self._particle.mass], "charge": [self._particle.charge]}
        self.inputs |= FIELD_TABLES

    def rotate_to_user_frame(self, state: Gaussian) -> Gaussian:
        return geometry.rotate_state(state, transpose(self.rotation))

    def compute_field(self, position: Vector) -> Vector:
        if not self._formulae:
            return [self._strength if self.has_field and k == self._axis else ZERO for k in range(3)]
        coordinates = zip(FIELD_POSITION, matvec(transpose(self.rotation), position), strict=True)
        return matvec(self.rotation, substitute_tree(list(self._formulae.components), dict(coordinates)))

    def propagate_to_surface(
        self,
        start: FreeState,
        target: SymbolicSurface,
        path_sign: Expression,
        variables: Sequence[Expression] = (),
    ) -> SurfaceIntersection:
        """Intersect `target` along `path_sign` = ±1. The result has derivatives by `variables`."""
        end, path, sign, search = self._search_surface(start, target, path_sign, variables)
        state, step, is_reached = self._project_state(end, target, sign)
        return SurfaceIntersection(state, path + step, is_reached, search)

    def _search_surface(
        self,
        start: FreeState,
        target: SymbolicSurface,
        path_sign: Expression,
        variables: Sequence[Expression],
    ) -> tuple[FreeState, Expression, Expression, Search | None]:
        """Return a state next to `target`, its path length, the sign of the crossing, and the search."""
        distance = target.expand_distance(start, self._compute_curvature(*start[:2], start.qop))
        sign = target.select_crossing_sign(distance, path_sign)
        search: Search | None
        if self._formulae:
            end, path, search = self._integrate_motion(start, target, sign, variables)
        else:
            end, path, search = self._propagate_helix(start, target, sign, distance)
        return end, path, sign, search

    def _project_state(
        self, end: FreeState, target: SymbolicSurface, sign: Expression
    ) -> tuple[FreeState, Expression, Expression]:
        """Return the state on `target`, the path length from `end`, and whether the surface is reached.

        One Newton step removes the residual distance and projects the derivatives onto the surface. The
        step is nearly 0, so the terms that it multiplies need no derivatives.
        """
        curvature = self._compute_curvature(*end[:2], end.qop)
        residual, derivative, _ = target.expand_distance(end, curvature)
        step = residual * stop_gradient(-1 / derivative)
        position = add_scaled_vector(end.position, step, _stop_gradients(end.direction))
        direction = add_scaled_vector(end.direction, step, _stop_gradients(curvature))
        (phi,) = add_scaled_vector([end.phi], step, _stop_gradients([self._compute_angular_rate(end.qop)]))
        theta = end.theta
        if self._formulae or self._axis != 2:
            phi, theta = geometry.compute_angles(direction)
        is_reached = (
            (abs(step) < 1e-2) & (sign * derivative > 0) & (end.qop == end.qop) & (target.presence > 0)
        )
        return FreeState(position, direction, phi, theta, end.qop), step, is_reached

    def apply_material(
        self, surface: SymbolicSurface, bound: Vector, scattering_qop: Expression | None = None
    ) -> tuple[FreeState, Vector]:
        """Return the state after the material of `surface`, and the scattering variances of φ and θ.

        The scattering is evaluated at `scattering_qop` or, where that is None or NaN, at the track's q/p.
        """
        state = _build_free_state(surface, bound)
        path_factor, qop = surface.compute_path_factor(state), state.qop
        if scattering_qop is not None:
            qop = where(scattering_qop == scattering_qop, scattering_qop, qop)
        variance = surface.slab.compute_scattering(qop, self._particle, path_factor)
        # The derivative of the energy loss by the angles is small. It is dropped, since it would make the
        # covariance nearly singular for a fixed q/p.
        state = state._replace(
            qop=surface.slab.apply_energy_loss(state.qop, self._particle, stop_gradient(path_factor))
        )
        return state, [multiply_scalars(variance, 1 / sin(state.theta) ** 2), variance]

    def transport_parameters(
        self, surface: SymbolicSurface, bound: Vector, target: SymbolicSurface, scattering_qop: Expression
    ) -> LayerTransport:
        """Apply the material of `surface` and propagate to `target`. The five of `bound` are independent."""
        start, variances = self.apply_material(surface, bound, scattering_qop)
        end, path, sign, search = self._search_surface(start, target, ONE, bound)
        state, step, is_reached = self._project_state(end, target, sign)
        parameters = target.compute_bound_parameters(state)
        # Each row of the projection has few non-zero entries, so this product is cheaper than five tangents.
        slots, values = map_leaves(lambda _: Slot(""), end), get_leaves(end)
        projected = target.compute_bound_parameters(self._project_state(slots, target, sign)[0])
        projection = linalg.compute_jacobian(projected, get_leaves(slots))
        projection = substitute_tree(projection, dict(zip(get_leaves(slots), values, strict=True)))
        jacobian = linalg.matmul(projection, linalg.compute_jacobian(values, bound))
        intersection = SurfaceIntersection(state, path + step, is_reached, search)
        noise = Gaussian([], [row[2:4] for row in jacobian], variances)
        return LayerTransport(parameters, jacobian, noise, intersection)

    def compute_radiation_lengths(self, surface: SymbolicSurface, bound: Vector) -> Expression:
        """Return the path in radiation lengths over which the particle radiates: 0 except for an electron."""
        path_factor = surface.compute_path_factor(_build_free_state(surface, bound))
        return where(is_electron(self._particle.mass), surface.slab.radiation_lengths * path_factor, 0)

    def transport_with_radiation(
        self,
        surface: SymbolicSurface,
        bound: Vector,
        target: SymbolicSurface,
        scattering_qop: Expression,
        target_qop: Expression,
    ) -> LayerTransport:
        """Extend `transport_parameters` by the mean bremsstrahlung, with its variance as a third noise.

        A loss can be large, so the transport is linearised at `target_qop`, unless that is NaN.
        """
        lengths = stop_gradient(self.compute_radiation_lengths(surface, bound))
        fraction, variance = compute_radiation_moments(lengths)
        mean_qop = bound[4] / fraction
        qop = stop_gradient(where((target_qop == target_qop) & (lengths > 0), target_qop, mean_qop))
        scattering_qop = where(scattering_qop == scattering_qop, scattering_qop, bound[4])
        transport = self.transport_parameters(surface, [*bound[:4], qop], target, scattering_qop)
        parameters = add_scaled_vector(transport.parameters, mean_qop - qop, transpose(transport.jacobian)[4])
        jacobian = [[*row[:4], multiply_scalars(row[4], 1 / fraction)] for row in transport.jacobian]
        noise = Gaussian(
            [], [row[2:] for row in jacobian], [*transport.noise.variances, variance * qop * qop]
        )
        return LayerTransport(parameters, jacobian, noise, transport.intersection)

    def _compute_curvature(self, position: Vector, direction: Vector, qop: Expression) -> Vector:
        """Return the derivative of `direction` by path length, in 1/mm."""
        return [
            multiply_scalars(CURVATURE * qop, x)
            for x in linalg.cross(direction, self.compute_field(position))
        ]

    def _compute_angular_rate(self, qop: Expression) -> Expression:
        """Return the rotation of the direction about the uniform field, in radians per mm."""
        return -CURVATURE * self._strength * qop if self.has_field else ZERO

    def _propagate_helix(
        self, start: FreeState, target: SymbolicSurface, sign: Expression, distance: Vector
    ) -> tuple[FreeState, Expression, Search | None]:
        if not self.has_field:
            path = stop_gradient(_estimate_step(distance, sign, create_constant(math.inf)))
            return (
                start._replace(position=add_scaled_vector(start.position, path, start.direction)),
                path,
                None,
            )
        rate, path = self._compute_angular_rate(start.qop), Slot("path")
        state, max_step = _evaluate_helix(start, rate, path, self._axis), 0.5 / abs(rate)
        curvature = self._compute_curvature(*state[:2], state.qop)
        step = _estimate_step(target.expand_distance(state, curvature), sign, max_step)
        carried = [Carried(path, _estimate_step(distance, sign, max_step), path + step)]
        # Convergence is slow if the track is nearly parallel to a target line transverse to the field.
        may_be_parallel = target.is_wire if geometry.is_identity(self.rotation) else target.is_line
        is_unconverged = where(may_be_parallel, abs(step) > 1e-2, abs(step * rate) > 1e-3)
        return state, path, Search(carried, ~is_unconverged, 40)

    def _limit_step(self, position: Vector, direction: Vector, step: Expression) -> Expression:
        """Shorten the signed `step` to the limit of a non-uniform field."""
        assert self._formulae is not None
        sign, inverse = where(step < 0, -1, 1), transpose(self.rotation)
        values = [*matvec(inverse, position), *(sign * t for t in matvec(inverse, direction))]
        arguments = dict(zip(FIELD_POSITION + FIELD_DIRECTION, values, strict=True))
        (limit,) = substitute_tree([self._formulae.step_limit], arguments)
        return clip(step, -limit, limit)

    def _integrate_motion(
        self, start: FreeState, target: SymbolicSurface, sign: Expression, variables: Sequence[Expression]
    ) -> tuple[FreeState, Expression, Search]:
        """Take adaptive Runge-Kutta-Nyström steps, within which the curvature is nearly linear."""
        current, (path, max_step, deflection) = create_slots(6), create_slots(3)
        position, direction, qop = current[:3], current[3:], start.qop
        k1 = self._compute_curvature(position, direction, qop)
        distance = target.expand_distance(start._replace(position=position, direction=direction), k1)
        full_step = _estimate_step(distance, sign, max_step)
        h = stop_gradient(self._limit_step(position, direction, full_step))
        midpoint = add_scaled_vector(add_scaled_vector(position, h / 2, direction), h * h / 8, k1)
        k2 = self._compute_curvature(midpoint, add_scaled_vector(direction, h / 2, k1), qop)
        k3 = self._compute_curvature(midpoint, add_scaled_vector(direction, h / 2, k2), qop)
        straight = add_scaled_vector(position, h, direction)
        k4 = self._compute_curvature(
            add_scaled_vector(straight, h * h / 2, k3), add_scaled_vector(direction, h, k3), qop
        )
        stages = transpose([k1, k2, k3, k4])
        updated = add_scaled_vector(straight, h * h / 6, [a + b + c for a, b, c, _ in stages])
        new_direction = add_scaled_vector(direction, h / 6, [a + 2 * (b + c) + d for a, b, c, d in stages])
        updated += [t * (1.5 - 0.5 * dot(new_direction, new_direction)) for t in new_direction]
        angle = abs(h) * sum(map(abs, k2), ZERO)
        error = abs(h) * sum((abs(a - b - c + d) for a, b, c, d in stages), ZERO) / (1e-9 + 3e-4 * angle)
        is_rejected, initial, end = error > 1, start.position + start.direction, current
        updates = list(zip(current, initial, updated, strict=True))
        updates += [(path, ZERO, path + h), (deflection, ZERO, deflection + angle)]
        for variable in variables:
            derivatives = create_slots(6)
            seeds = {variable: ONE, **dict(zip(current, derivatives, strict=True))}
            updates += zip(
                derivatives,
                compute_tangents(initial, {variable: ONE}),
                compute_tangents(updated, seeds),
                strict=True,
            )
            end = add_scaled_vector(end, variable - stop_gradient(variable), derivatives)
        carried = [Carried(slot, first, where(is_rejected, slot, value)) for slot, first, value in updates]
        next_step = minimum(abs(h) * clip(0.8 / sqrt(error), 0.25, 4), MAX_STEP)
        # A short step to a cell boundary does not reduce the following steps.
        next_step = where(~is_rejected & (h != full_step), maximum(next_step, max_step), next_step)
        carried.append(Carried(max_step, create_constant(MAX_STEP), next_step))
        is_done = ~is_rejected & ~((abs(h) > 1e-2) | (abs(h) >= max_step)) | (deflection > _MAX_DEFLECTION)
        return start._replace(position=end[:3], direction=end[3:]), path, Search(carried, is_done, 10_000)


def _stop_gradients(vector: Vector) -> Vector:
    return [x if x is ZERO else stop_gradient(x) for x in vector]


def _build_free_state(surface: SymbolicSurface, bound: Vector) -> FreeState:
    return FreeState.unpack_vector([*surface.compute_position(bound), *bound[2:]])


def _evaluate_helix(start: FreeState, rate: Expression, path: Expression, axis: int) -> FreeState:
    """Return the state after the path length `path`. Its φ and θ are valid only if `axis` is z."""
    half_angle = 0.5 * rate * path
    sinc = build_polynomial(
        [(-1) ** k / math.factorial(2 * k + 1) for k in range(5)], half_angle * half_angle
    )
    sine, cosine = sin(half_angle), cos(half_angle)
    chord = path * where(abs(half_angle) < 0.1, sinc, sine * (1 / half_angle))

    def rotate_vector(v: Vector) -> Vector:
        i, j, result = (axis + 1) % 3, (axis + 2) % 3, list(v)
        result[i], result[j] = v[i] * cosine - v[j] * sine, v[i] * sine + v[j] * cosine
        return result

    mid_direction, lengths = rotate_vector(start.direction), [path if k == axis else chord for k in range(3)]
    position = map_leaves(lambda x, s, t: x + s * t, start.position, lengths, mid_direction)
    return FreeState(
        position, rotate_vector(mid_direction), start.phi + 2 * half_angle, start.theta, start.qop
    )


def _estimate_step(distance: Vector, sign: Expression, max_step: Expression) -> Expression:
    """Step to the root of the quadratic `distance` whose derivative has `sign`, or else past its vertex."""
    value, first, second = distance
    discriminant = first * first - multiply_scalars(2 * value, second)
    root = -2 * value / (first + sign * sqrt(discriminant))
    fallback = where(sign * value < 0, 1, -1) * maximum(abs(first / second), 0.5 * max_step)
    return clip(where(discriminant < 0, fallback, root), -max_step, max_step)
