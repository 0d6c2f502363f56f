"""Surfaces and track parameters as expressions.

Coordinates are in the fit frame, whose z axis points away from the tracks, since φ is undefined at the pole.
A uniform field is parallel to that axis, or to x if the tracks run along the field.
"""

import functools
import math
from typing import Any, NamedTuple

from fitkit.graph.expression import ONE, ZERO, Array, Expression, apply, create_constant
from fitkit.graph.functions import arctan2, floor, sqrt, where
from fitkit.graph.tables import Axis, Column, Slot, take
from fitkit.kalman.symbolic import linalg
from fitkit.kalman.symbolic.linalg import Matrix, Vector, dot, identity, matvec, wrap_angle
from fitkit.kalman.symbolic.square_root_filter import Gaussian, apply_affine_map
from fitkit.kalman.symbolic.trees import (
    create_slots,
    get_leaves,
    select_tree,
    substitute_tree,
    unflatten_tree,
)
from fitkit.tracking.symbolic.material_effects import Slab

PLANE, CYLINDER, LINE = 0, 1, 2
#: The extent in mm of an unbounded surface. It is finite so that `Bounds` can interpolate it.
UNBOUNDED = 1e100
#: The depth in mm inside a cylinder at which the next intersection of an entering particle is its exit.
ENTRY_DEPTH = 2e-5

sin, cos = (functools.partial(apply, name) for name in ("bounded_sin", "bounded_cos"))

#: Per table column, its value if that is 0, ±1 or 2 in all rows, else None. Each pattern gets its own code.
type Pattern = tuple[float | None, ...]


class SurfaceSource(NamedTuple):
    """How a recurrence obtains the surface of a step from its input "surfaces".

    That input is a row of a surface table with the `pattern`. With `is_indexed`, it is instead the index of a
    row of the "surface table", which has only the variable columns. The index has 0.5 added for the second
    of two consecutive crossings of a surface, which are the entry and the exit of a cosmic track.
    """

    pattern: Pattern
    is_indexed: bool


def find_pattern(table: Array) -> Pattern:
    rows = table.reshape(-1, table.shape[-1])
    columns = zip(rows[0].tolist(), (rows == rows[0]).all(axis=0).tolist(), strict=True)
    return tuple(x + 0.0 if is_uniform and x in (0, 1, -1, 2) else None for x, is_uniform in columns)


def create_pattern_slots(pattern: Pattern) -> tuple[Vector, Vector]:
    """Return a slot per column, and an expression per column: its constant value, or else the slot."""
    slots = create_slots(len(pattern))
    return slots, [slot if x is None else create_constant(x) for slot, x in zip(slots, pattern, strict=True)]


def compute_direction(phi: Expression, theta: Expression) -> Vector:
    return [sin(theta) * cos(phi), sin(theta) * sin(phi), cos(theta)]


def compute_angles(direction: Vector) -> Vector:
    x, y, z = direction
    return [arctan2(y, x), arctan2(sqrt(x * x + y * y), z)]


def rotate_angles(phi: Expression, theta: Expression, rotation: Matrix) -> Vector:
    return compute_angles(matvec(rotation, compute_direction(phi, theta)))


class Bounds(NamedTuple):
    """The intersection of a trapezoid and an annulus in local coordinates: numbers, arrays or expressions."""

    half_u_low: Any = UNBOUNDED
    half_u_high: Any = UNBOUNDED
    half_v: Any = UNBOUNDED
    inner_radius: Any = 0.0
    outer_radius: Any = UNBOUNDED

    def is_within_bounds(self, loc0: Any, loc1: Any) -> Any:
        low, high, half_v, inner_radius, outer_radius = self
        half_u, radius_squared = low + (high - low) * (0.5 + 0.5 * loc1 / half_v), loc0 * loc0 + loc1 * loc1
        is_in_annulus = (radius_squared >= inner_radius**2) & (radius_squared <= outer_radius**2)
        return (abs(loc0) <= half_u) & (abs(loc1) <= half_v) & is_in_annulus


class FreeState(NamedTuple):
    """Track parameters in global coordinates. `direction` is the unit vector of `phi` and `theta`."""

    position: Vector
    direction: Vector
    phi: Expression
    theta: Expression
    qop: Expression

    @classmethod
    def unpack_vector(cls, vector: Vector) -> FreeState:
        """Build a state from x, y, z, φ, θ and q/p."""
        return cls(vector[:3], compute_direction(*vector[3:5]), *vector[3:6])


class SymbolicSurface(NamedTuple):
    """A `Surface` as expressions. Bound parameters on it are loc0, loc1, φ, θ and q/p.

    The last row of `axes` is the normal of a plane, or the axis of a cylinder or line. `stereo` holds the
    cosine and sine of the stereo angle. `presence` is 1, or NaN in the rows that pad a short track.
    """

    kind: Expression
    radius: Expression
    center: Vector
    axes: Matrix
    stereo: Vector
    slab: Slab
    is_wire: Expression = ZERO
    presence: Expression = ONE

    @classmethod
    def create_from_pattern(cls, pattern: Pattern) -> tuple[Vector, SymbolicSurface]:
        """Return the input slots for one row of a surface table, and the surface that reads them."""
        slots, entries = create_pattern_slots(pattern)
        return slots, unflatten_tree(cls(ZERO, ZERO, [ZERO] * 3, identity(3), [ZERO] * 2, Slab()), entries)

    @classmethod
    def create_from_source(cls, source: SurfaceSource) -> tuple[dict[str, Vector], SymbolicSurface]:
        """Return the inputs that define the surface of a step, and that surface."""
        slots, surface = cls.create_from_pattern(source.pattern)
        if not source.is_indexed:
            return {"surfaces": slots}, surface
        key, axis = Slot("surface key"), Axis("surfaces")
        columns = {slot: Column("", axis) for slot, x in zip(slots, source.pattern, strict=True) if x is None}
        surface = substitute_tree(surface, {slot: take(column, key) for slot, column in columns.items()})
        if surface.radius.op != "constant":
            surface = surface._replace(radius=surface.radius + where(key > floor(key), ENTRY_DEPTH, 0))
        return {"surfaces": [key], "surface table": list(columns.values())}, surface

    @property
    def is_cylinder(self) -> Expression:
        return self.kind == CYLINDER

    @property
    def is_perigee(self) -> Expression:
        """A constant, since a perigee is always the only row of its table."""
        return self.kind == LINE if self.kind.op == "constant" else ZERO

    @property
    def is_line(self) -> Expression:
        """Whether the surface is that of the closest approach to its axis."""
        return ONE if self.is_perigee else self.is_wire

    @property
    def projection(self) -> Matrix:
        """The measurement matrix, which maps bound parameters to a hit."""
        cosine, sine = self.stereo
        return [[cosine, sine, ZERO, ZERO, ZERO], [ZERO - sine, cosine, ZERO, ZERO, ZERO]]

    def compute_position(self, bound: Vector) -> Vector:
        """Return the global position of the parameters `bound`. Without angles, loc0 of a wire is ignored."""
        angle = bound[0] * (1 / self.radius)
        on_cylinder = [self.radius * cos(angle), self.radius * sin(angle), bound[1]]
        on_line = [ZERO, ZERO, bound[1]]
        if bound[2:]:
            a, b, _ = matvec(self.axes, compute_direction(*bound[2:4]))
            on_line[:2] = [x * (bound[0] / sqrt(a * a + b * b)) for x in (-b, a)]
        local = self._select_by_surface_type([*bound[:2], ZERO], on_cylinder, on_line)
        return [dot(row, local, x) for row, x in zip(linalg.transpose(self.axes), self.center, strict=True)]

    def compute_bound_parameters(self, state: FreeState) -> Vector:
        """Return the bound parameters of a `state` that lies on the surface."""
        (x, y, z), (a, b, _) = self._compute_local_position(state), matvec(self.axes, state.direction)
        on_line = [(a * y - b * x) / sqrt(a * a + b * b), z]
        local = self._select_by_surface_type([x, y], [self.radius * arctan2(y, x), z], on_line)
        return [*local, state.phi, state.theta, state.qop]

    def expand_distance(self, state: FreeState, curvature: Vector) -> Vector:
        """Return a signed distance function of the surface, and its first two derivatives by path length."""
        r = self._compute_local_position(state)
        t = matvec(self.axes, state.direction)
        k = matvec(self.axes, curvature)
        first, second, scale = dot(r[:2], t), dot(t[:2], t, dot(r[:2], k)), 1 / self.radius
        radial = [
            0.5 * (dot(r[:2], r) * scale - self.radius),
            first * scale,
            linalg.multiply_scalars(second, scale),
        ]
        return self._select_by_surface_type([r[2], t[2], k[2]], radial, [first, second, ZERO])

    def select_crossing_sign(self, distance: Vector, path_sign: Expression) -> Expression:
        """Return the sign of the derivative of the `distance` function at the requested intersection.

        That is the nearest intersection or, from inside a cylinder, the one in the direction `path_sign`.
        """
        current_sign = where(distance[1] < 0, -1, 1)
        on_cylinder = where(distance[0] < -1e-6, path_sign, current_sign)
        return self._select_by_surface_type([current_sign], [on_cylinder], [ONE])[0]

    def compute_path_factor(self, state: FreeState) -> Expression:
        """Return the path length through a thin layer, in units of its thickness."""
        derivative = self.expand_distance(state, [ZERO] * 3)[1]
        return 1 / where(self.is_line, sqrt(derivative), abs(derivative))

    def wrap_parameters(self, bound: Vector) -> Vector:
        """Wrap φ, and loc0 on a cylinder, in bound parameters or in a difference of them."""
        loc0 = where(self.is_cylinder, wrap_angle(bound[0], 2 * math.pi * self.radius), bound[0])
        return [loc0, bound[1], wrap_angle(bound[2]), *bound[3:]]

    def _compute_local_position(self, state: FreeState) -> Vector:
        return matvec(self.axes, linalg.subtract_vectors(state.position, self.center))

    def _select_by_surface_type(self, plane: Vector, cylinder: Vector, line: Vector) -> Vector:
        return select_tree(self.is_line, line, select_tree(self.is_cylinder, cylinder, plane))


def is_identity(rotation: Matrix) -> bool:
    return all(a is b for a, b in zip(get_leaves(rotation), get_leaves(identity(3)), strict=True))


def rotate_state(state: Gaussian, rotation: Matrix) -> Gaussian:
    """Express the angles of the bound `state` in a rotated frame."""
    if is_identity(rotation):
        return state
    old = create_slots(5)
    new = [*old[:2], *rotate_angles(old[2], old[3], rotation), old[4]]
    values = dict(zip(old, state.mean, strict=True))
    jacobian = substitute_tree(linalg.compute_jacobian(new, old), values)
    return apply_affine_map(state, jacobian, exact=True)._replace(mean=substitute_tree(new, values))
