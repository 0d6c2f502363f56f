"""The surfaces of a detector, with their resolutions and material."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError
from fitkit.estimates.covariance import set_read_only
from fitkit.graph import Array
from fitkit.graph.expression import is_number
from fitkit.tracking.material import Material, validate_positive
from fitkit.tracking.symbolic.geometry import CYLINDER, LINE, PLANE, Bounds
from fitkit.tracking.symbolic.material_effects import Slab

#: Plane axes with a cosine below this, as from rounded input, are accepted and orthogonalised.
_MAX_SKEW = 2e-3


def validate_vector(value: ArrayLike, label: str) -> Array:
    vector = np.array(convert_to_floats(value, label))
    if vector.shape != (3,) or not np.isfinite(vector).all():
        raise InputError(f"{label} must be three finite numbers (x, y, z), but got {value!r:.60}.")
    return set_read_only(vector)


class Surface:
    """A surface on which a track has bound parameters: two local coordinates, φ, θ and q/p.

    `axes` has three orthonormal rows: the local axes and the normal of a plane, or else x, y and z.
    `resolution` holds the standard deviations of the two hit values, with None where nothing is measured.
    """

    kind: int
    names: tuple[str, ...] = ("loc0", "loc1", "phi", "theta", "qop")
    center: Array
    axes: Array = set_read_only(np.eye(3))
    radius = 0.0
    resolution: tuple[float | None, float | None] = (None, None)
    material: Material | None = None
    stereo = 0.0
    is_wire = False


def build_surface_table(surfaces: Sequence[Surface], rotation: Array) -> Array:
    """Return, for each surface, the leaf values of a `SymbolicSurface` in the frame `rotation`."""
    slabs: dict[Material | None, list[float]] = {None: [0.0] * len(Slab._fields)}
    slabs |= {material: material.coefficients for material in {x.material for x in surfaces} if material}
    angles = np.array([x.stereo for x in surfaces])
    stereo = np.column_stack([np.cos(angles), np.sin(angles)])
    columns = [
        np.array([(x.kind, x.radius) for x in surfaces]),
        np.array([x.center for x in surfaces]) @ rotation.T,
        (np.array([x.axes for x in surfaces]) @ rotation.T).reshape(-1, 9),
        np.where(np.abs(stereo) < 1e-15, 0.0, stereo),
        np.array([slabs[x.material] for x in surfaces]),
        np.array([(x.is_wire, 1.0) for x in surfaces]),
    ]
    return np.hstack(columns)


class Layer(Surface):
    """A surface with an optional resolution, optional material and optional bounds."""

    bounds = Bounds()

    def __init__(self, center: ArrayLike, resolution: Any, material: Material | None, stereo: float) -> None:
        kind = type(self).__name__
        self.center = validate_vector(center, f"{kind}: center")
        pair = list(resolution) if np.iterable(resolution) else [resolution, None]
        if len(pair) != 2:
            raise InputError(f"{kind}: resolution must be a pair (pixels) or a number, not {resolution!r}.")
        first, second = (None if x is None else validate_positive(x, f"{kind}: resolution") for x in pair)
        if material is not None and not isinstance(material, Material):
            raise InputError(f"{kind}: material must be a Material or None, but got {material!r}.")
        if not (is_number(stereo) and abs(stereo) <= 2 * math.pi):
            raise InputError(f"{kind}: stereo must be an angle in radians, but got {stereo!r}.")
        self.resolution, self.material, self.stereo = (first, second), material, float(stereo)

    def to_global(self, loc0: ArrayLike, loc1: ArrayLike) -> Array:
        """Convert local coordinates to global positions.

        Parameters
        ----------
        loc0, loc1 : array_like
            The local coordinates in mm.

        Returns
        -------
        ndarray
            x, y and z along the last axis.

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.Cylinder(50).to_global(0.0, 7.0)
        array([50.,  0.,  7.])
        """
        raise NotImplementedError

    def replace_frame(self, center: ArrayLike, axes: ArrayLike) -> Self:
        """Return a copy of the layer with another origin and other orthonormal `axes`. For internal use."""
        layer = copy.copy(self)
        layer.center = validate_vector(center, f"{type(self).__name__}: center")
        layer.axes = set_read_only(np.array(axes, dtype=float))
        return layer

    def _format_options(self, **others: Any) -> str:
        first, second = self.resolution
        options = {"resolution": first if second is None else (first, second), "material": self.material}
        return "".join(f", {k}={v!r}" for k, v in {**options, "stereo": self.stereo, **others}.items() if v)


class Plane(Layer):
    """A planar detector layer. Lengths are in mm.

    A hit is (loc0 cos α + loc1 sin α, loc1 cos α - loc0 sin α) for α = `stereo`. A strip measures the first
    value, and has NaN for the second.

    Parameters
    ----------
    center : array_like
        The origin of the local coordinates.
    u, v : array_like
        The perpendicular directions of loc0 and loc1.
    resolution : float or pair of float, optional
        Two standard deviations for pixels, one for strips, or None for a passive layer.
    material : Material, optional
    stereo : float, optional
        The stereo angle in radians.
    half_lengths : sequence of float, optional
        The bounds. (a, b) is the rectangle |loc0| ≤ a, |loc1| ≤ b. (a_low, a_high, b) is a trapezoid, whose
        limit on |loc0| goes linearly from a_low at loc1 = -b to a_high at loc1 = b. The default is unbounded.

    Examples
    --------
    >>> import fitkit as fk
    >>> plane = fk.Plane(center=(100, 0, 0), u=(0, 1, 0), v=(0, 0, 1), resolution=0.02, stereo=0.04)
    >>> plane.to_global(2.0, 3.0)
    array([100.,   2.,   3.])
    """

    kind = PLANE

    def __init__(
        self,
        center: ArrayLike,
        u: ArrayLike,
        v: ArrayLike,
        resolution: Any = None,
        material: Material | None = None,
        *,
        stereo: float = 0.0,
        half_lengths: Sequence[float] | None = None,
    ) -> None:
        super().__init__(center, resolution, material, stereo)
        first, second = validate_vector(u, "Plane: u"), validate_vector(v, "Plane: v")
        first_norm = math.hypot(*first)
        if not abs(first @ second) < _MAX_SKEW * first_norm * math.hypot(*second):
            raise InputError(
                f"Plane: u = {u!r} and v = {v!r} must be perpendicular and not zero. For strips at an angle, "
                "give each its own Plane with stereo=."
            )
        first = first / first_norm
        second = second - (second @ first) * first
        self.axes = build_plane_axes(first.tolist(), (second / math.hypot(*second)).tolist())
        self.half_lengths = None if half_lengths is None else _parse_half_lengths(half_lengths)
        if self.half_lengths is not None:
            self.bounds = Bounds(self.half_lengths[0], *self.half_lengths[-2:])

    @property
    def u(self) -> Array:
        """The unit vector of loc0."""
        return np.asarray(self.axes[0])

    @property
    def v(self) -> Array:
        """The unit vector of loc1."""
        return np.asarray(self.axes[1])

    def to_global(self, loc0: ArrayLike, loc1: ArrayLike) -> Array:
        first, second = np.asarray(loc0)[..., None], np.asarray(loc1)[..., None]
        return np.asarray(self.center + first * self.u + second * self.v)

    def __repr__(self) -> str:
        center, u, v = map(format_vector, (self.center, self.u, self.v))
        return f"Plane(center={center}, u={u}, v={v}{self._format_options(half_lengths=self.half_lengths)})"


def build_plane_axes(u: Sequence[float], v: Sequence[float]) -> Array:
    """Return the rows u, v and u × v. `np.cross` would take longer than the rest of a plane's constructor."""
    normal = [u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return set_read_only(np.array([u, v, normal], dtype=float))


def _parse_half_lengths(values: Any) -> tuple[float, ...]:
    if not np.iterable(values) or len(list(values)) not in (2, 3):
        raise InputError(
            f"Plane: half_lengths must be 2 numbers (a rectangle) or 3 (a trapezoid), not {values!r:.60}."
        )
    return tuple(validate_positive(x, "Plane: each of half_lengths") for x in values)


class Disc(Plane):
    """An annulus that is perpendicular to the z axis and centred on it: loc0 = x and loc1 = y.

    Parameters
    ----------
    z, inner_radius, outer_radius : float
        In mm.
    resolution, material, stereo
        As for `Plane`.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.Disc(600, 30, 180, resolution=(0.02, 0.02)).to_global(50.0, 7.0)
    array([ 50.,   7., 600.])
    """

    def __init__(
        self,
        z: float,
        inner_radius: float,
        outer_radius: float,
        resolution: Any = None,
        material: Material | None = None,
        *,
        stereo: float = 0.0,
    ) -> None:
        if not (is_number(z) and math.isfinite(z)):
            raise InputError(f"Disc: z must be a finite number, but got {z!r:.60}.")
        super().__init__((0, 0, z), (1, 0, 0), (0, 1, 0), resolution, material, stereo=stereo)
        self.inner_radius = validate_positive(inner_radius, "Disc: inner_radius", allow_zero=True)
        self.outer_radius = validate_positive(outer_radius, "Disc: outer_radius")
        if self.inner_radius >= self.outer_radius:
            raise InputError(f"Disc: inner_radius={inner_radius} must be below outer_radius={outer_radius}.")
        self.bounds = Bounds(inner_radius=self.inner_radius, outer_radius=self.outer_radius)

    def __repr__(self) -> str:
        return (
            f"Disc({self.center[2]:g}, {self.inner_radius:g}, {self.outer_radius:g}{self._format_options()})"
        )


class Cylinder(Layer):
    """A cylindrical layer parallel to the z axis: loc0 = radius · φ, with φ in [-π, π), and loc1 = z.

    Parameters
    ----------
    radius : float
        In mm.
    resolution, material, stereo
        As for `Plane`.
    center : array_like, optional
        The origin of φ and z.
    half_length : float, optional
        The bound on |loc1|. The default is unbounded.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.Cylinder(50, resolution=(0.01, 0.1)).to_global(0.0, 7.0)
    array([50.,  0.,  7.])
    """

    kind = CYLINDER

    def __init__(
        self,
        radius: float,
        resolution: Any = None,
        material: Material | None = None,
        *,
        stereo: float = 0.0,
        center: ArrayLike = (0, 0, 0),
        half_length: float | None = None,
    ) -> None:
        super().__init__(center, resolution, material, stereo)
        self.radius = validate_positive(radius, "Cylinder: radius")
        self.half_length = None
        if half_length is not None:
            self.half_length = validate_positive(half_length, "Cylinder: half_length")
            self.bounds = Bounds(half_v=self.half_length)

    def to_global(self, loc0: ArrayLike, loc1: ArrayLike) -> Array:
        phi, z = np.broadcast_arrays(np.divide(loc0, self.radius), loc1)
        local = np.stack([self.radius * np.cos(phi), self.radius * np.sin(phi), z], -1)
        return np.asarray(self.center + local @ self.axes)

    def __repr__(self) -> str:
        center = f", center={format_vector(self.center)}" if self.center.any() else ""
        return f"Cylinder({self.radius:g}{self._format_options(half_length=self.half_length)}{center})"


class Perigee(Surface):
    """The surface of closest approach to a line parallel to the z axis, such as a displaced beam.

    Its local coordinates are d0 = -x sin φ + y cos φ and z0 = z, with positions relative to `center`.

    Parameters
    ----------
    center : array_like, optional
        A point on the line, in mm.

    Examples
    --------
    >>> import fitkit as fk
    >>> barrel = fk.Detector([fk.Cylinder(r, (0.01, 0.1)) for r in (40, 80, 160, 320)], field=(0, 0, 2))
    >>> track = fk.KalmanTrack(barrel, barrel.simulate(2.0, phi=0, seed=1).hits)
    >>> round(track.extrapolate(fk.Perigee((0, 5, 0))).values["d0"])
    -5
    """

    kind = LINE
    names = ("d0", "z0", "phi", "theta", "qop")

    def __init__(self, center: ArrayLike = (0, 0, 0)) -> None:
        self.center = validate_vector(center, "Perigee: center")

    def __repr__(self) -> str:
        return f"Perigee({format_vector(self.center)})"


def format_vector(vector: Array) -> str:
    return f"({', '.join(f'{x + 0.0:g}' for x in vector)})"
