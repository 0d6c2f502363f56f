"""`Detector`: a list of layers, or a mapping of modules, in a magnetic field."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError
from fitkit.estimates.covariance import set_read_only
from fitkit.estimates.formatting import format_html_table, select_display_rows
from fitkit.graph import Array
from fitkit.tracking.fields import FieldMap, build_field_formulae, parse_field
from fitkit.tracking.geometry import Geometry, are_parallel
from fitkit.tracking.identifiers import IdentifierIndex, Identifiers, convert_identifiers
from fitkit.tracking.layers import Layer, Plane, Surface, build_surface_table, format_vector
from fitkit.tracking.material import validate_positive
from fitkit.tracking.simulation import Simulation, build_particles, simulate_tracks
from fitkit.tracking.symbolic.geometry import Bounds, Pattern, SurfaceSource, find_pattern
from fitkit.tracking.symbolic.material_effects import is_electron
from fitkit.tracking.symbolic.propagation import CURVATURE, Propagator
from fitkit.tracking.symbolic.track_recurrences import get_propagator

#: The default mass hypothesis, in GeV.
PION_MASS = 0.13957039
_MAX_DISPLAYED_LAYERS = 60


class Detector:
    """Planes, discs, cylinders and wires in a magnetic field. Units are mm, GeV, tesla and radians.

    Tracks follow an exact helix in a uniform field, and adaptive Runge-Kutta steps in any other.

    Parameters
    ----------
    layers : sequence or mapping of Plane, Disc, Cylinder or Wire
        A sequence, in the order in which a track crosses them; or a mapping from identifiers, which are
        integers or strings, in any order. The hits of a mapping are a table that refers to the identifiers.
    field : optional
        Three numbers, three formulae of the observables x, y and z (or a function of those that returns the
        formulae), or a `FieldMap`. The default is no field.

    Attributes
    ----------
    layers : tuple
    identifiers : ndarray or None
        The keys of a mapping, in the order of `layers`.
    resolutions : ndarray
        The standard deviations of the hits, of shape (layers, 2), with NaN where nothing is measured.

    Examples
    --------
    >>> import fitkit as fk
    >>> barrel = fk.Detector([fk.Cylinder(r, resolution=(0.01, 0.1)) for r in (40, 80, 120)], field=(0, 0, 2))
    >>> len(barrel), barrel.has_field
    (3, True)
    >>> fk.Detector({17: fk.Cylinder(40), 5: fk.Disc(600, 30, 180)})[5]
    Disc(600, 30, 180)
    """

    def __init__(self, layers: Sequence[Layer] | Mapping[Any, Layer], field: Any = None) -> None:
        self.identifiers: Identifiers | None = None
        values = layers.values() if isinstance(layers, Mapping) else layers
        self.layers: tuple[Layer, ...] = tuple(values) if np.iterable(values) else ()
        if not self.layers or not all(isinstance(layer, Layer) for layer in self.layers):
            invalid = next((x for x in self.layers if not isinstance(x, Layer)), layers)
            raise InputError(
                "Detector: layers must be a list of Planes, Discs, Cylinders and Wires, or a mapping from "
                f"identifiers to those, not {invalid!r:.80}."
            )
        if isinstance(layers, Mapping):
            self.identifiers = convert_identifiers(list(layers), "Detector: the keys of layers")
        else:
            _validate_order(self.layers)
        self.field = parse_field(field)
        self.resolutions = set_read_only(np.array([layer.resolution for layer in self.layers], dtype=float))
        # _rotation maps the user's frame to the fit frame. In that frame a uniform field is parallel to
        # field_axis, which is z unless the tracks run along the field.
        self.field_axis = 2
        if isinstance(self.field, np.ndarray) and self.field.any():
            self.field_axis = (
                0 if self._has_aligned_normals(self.field / np.linalg.norm(self.field), 0.9) else 2
            )
            self._rotation = np.roll(_build_basis(self.field), self.field_axis - 2, axis=0)
        elif wire := next((x for x in self.layers if x.is_wire), None):  # no track is parallel to a wire
            self._rotation = _build_basis(wire.axes[2])
        elif (strip := self._find_common_strip_direction()) is not None:  # see `single_view`
            self._rotation = _build_basis(strip)
        else:
            self._rotation = _build_basis(np.array([0.0, 1.0, 0.0])) if self.is_along_z else np.eye(3)

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, identifier: Any) -> Layer:
        return self.layers[int(self.find_indices([identifier])[0])]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers if self.identifiers is None else self.identifiers.tolist())

    def find_indices(self, identifiers: ArrayLike) -> NDArray[np.intp]:
        """Return the index in `layers` of each identifier. The identifiers of a list are its indices.

        Parameters
        ----------
        identifiers : array_like

        Returns
        -------
        ndarray

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.Detector({17: fk.Cylinder(40), 5: fk.Cylinder(80)}).find_indices([5, 5, 17])
        array([1, 1, 0])
        """
        return self._identifier_index.find_indices(
            convert_identifiers(identifiers, "The surface identifiers")
        )

    def replace_layers(self, layers: Sequence[Layer]) -> Detector:
        """Return a detector with the same identifiers and field, and with `layers`. For internal use."""
        is_list = self.identifiers is None
        return Detector(layers if is_list else dict(zip(self, layers, strict=True)), self.field)

    @cached_property
    def has_field(self) -> bool:
        """Whether the field is non-zero."""
        return not isinstance(self.field, np.ndarray) or bool(self.field.any())

    @cached_property
    def is_along_z(self) -> bool:
        """Whether all layers are planes whose normals are within 60° of the z axis, or wires across it."""
        return self._has_aligned_normals(np.array([0.0, 0.0, 1.0]), 0.5)

    def simulate(
        self,
        momentum: ArrayLike,
        phi: ArrayLike = 0.0,
        theta: ArrayLike = np.pi / 2,
        *,
        charge: ArrayLike = 1,
        vertex: ArrayLike = (0, 0, 0),
        mass: ArrayLike = PION_MASS,
        efficiency: float = 1.0,
        seed: int | np.random.Generator | None = None,
    ) -> Simulation:
        """Propagate particles through the layers, with Gaussian scattering and the mean energy loss.

        A layer that a particle does not cross, because it stops, loops or passes outside the bounds, has no
        hit and applies no material. In a field, an electron also loses a random Bethe-Heitler fraction.

        Parameters
        ----------
        momentum, phi, theta, charge : array_like
            |p| in GeV, the direction, and the charge in units of e: one value, or one per particle.
        vertex : array_like, optional
            The initial position (x, y, z), or one per particle.
        mass : array_like, optional
            In GeV: one value, or one per particle. The default is that of a charged pion.
        efficiency : float, optional
            The probability that a layer records a hit.
        seed : int or numpy.random.Generator, optional

        Returns
        -------
        Simulation

        Examples
        --------
        >>> import fitkit as fk
        >>> barrel = fk.Detector([fk.Cylinder(r, (0.01, 0.1)) for r in (40, 80, 120)], field=(0, 0, 2))
        >>> barrel.simulate(momentum=[1.0, 5.0], phi=0.3, seed=1).hits.shape
        (2, 3, 2)
        """
        particles = build_particles(momentum, phi, theta, charge, vertex, mass)
        return simulate_tracks(self, particles, efficiency, seed)

    @cached_property
    def propagator(self) -> Propagator:
        """The symbolic propagator, shared by all detectors of the same structure. For internal use."""
        formulae = build_field_formulae(self.field)
        return get_propagator(find_pattern(self._rotation.ravel()), self.has_field, self.field_axis, formulae)

    def build_arrays(self, mass: ArrayLike) -> dict[str, Array]:
        """Build the inputs of the recurrences for a `mass`, or one per track. For internal use."""
        masses = convert_to_floats(mass, "mass").reshape(-1, 1)
        for extreme in (masses.min(initial=1), masses.max(initial=1)):
            validate_positive(float(extreme), "mass, in GeV,", allow_zero=not self.has_energy_loss)
        strength = self.field @ self._rotation[self.field_axis] if isinstance(self.field, np.ndarray) else 0.0
        return {
            "surfaces": self.surface_table[None, :-1],
            "diffuse sigmas": self._diffuse_sigmas,
            "rotation": self._rotation.reshape(1, 9),
            "field": np.array([[strength]], dtype=float),
            "mass": masses,
            "charge": np.ones((1, 1)),
            **(self.field.tables if isinstance(self.field, FieldMap) else {}),
        }

    def build_surface_table(self, surfaces: Sequence[Surface]) -> Array:
        """Build the "surfaces" input of the recurrences in the fit frame. For internal use."""
        return build_surface_table(surfaces, self._rotation)[None]

    @cached_property
    def surface_table(self) -> Array:
        """The "surfaces" row of each layer, then a row of NaN for the padding index -1. For internal use."""
        return np.pad(self.build_surface_table(self.layers)[0], [(0, 1), (0, 0)], constant_values=np.nan)

    @cached_property
    def indexed_surfaces(self) -> tuple[SurfaceSource, Array]:
        """The source and the flat "surface table" for hits with surface indices. For internal use.

        Row 0 is the padding, and row k + 1 is layer k.
        """
        pattern = (*self.surface_pattern[:-1], None)  # the presence flag varies
        table = np.roll(self.surface_table[:, [x is None for x in pattern]], 1, axis=0)
        return SurfaceSource(pattern, is_indexed=True), table.ravel()

    @cached_property
    def surface_pattern(self) -> Pattern:
        """The pattern that all layers share. For internal use."""
        return find_pattern(self.surface_table[:-1])

    @cached_property
    def geometry(self) -> Geometry:
        """The layers as arrays in the user's frame. For internal use."""
        return Geometry(self.layers, is_list=self.identifiers is None)

    @cached_property
    def has_energy_loss(self) -> bool:
        """Whether any layer causes ionisation loss."""
        return any(layer.material and layer.material.has_energy_loss for layer in self.layers)

    @cached_property
    def has_material(self) -> bool:
        """Whether any layer has a non-zero thickness."""
        return any(layer.material and layer.material.thickness for layer in self.layers)

    def has_radiation(self, masses: Array) -> bool:
        """Test for electrons whose bremsstrahlung changes their curvature. For internal use."""
        return self.has_field and self.has_material and bool(is_electron(masses).any())

    @cached_property
    def _identifier_index(self) -> IdentifierIndex:
        return IdentifierIndex(np.arange(len(self)) if self.identifiers is None else self.identifiers)

    @cached_property
    def _diffuse_sigmas(self) -> Array:
        """The deviations of the five track parameters that displace a hit by 1e9 times the resolution."""
        resolutions = self.resolutions[np.isfinite(self.resolutions)]
        shift = 1e9 * (np.exp(np.log(resolutions).mean()) if resolutions.size else 1.0)
        centers, radii = np.array([x.center for x in self.layers]), [x.radius for x in self.layers]
        length = np.linalg.norm(np.ptp(centers, axis=0)) + max(radii) or 100.0
        strength = np.linalg.norm(self.field) if isinstance(self.field, np.ndarray) else 1.0
        qop = max(shift / (CURVATURE * strength * length**2), 1e5) if strength else 0.0
        return np.array([[shift, shift, *[max(shift / length, 1e4)] * 2, qop]])

    def _find_common_strip_direction(self) -> Array | None:
        """Return the direction of the strips, if all layers that measure have parallel strips."""
        is_measured = ~np.isnan(self.resolutions)
        if is_measured.all(axis=1).any() or not (indices := np.flatnonzero(is_measured.any(axis=1))).size:
            return None
        strips = self.geometry.compute_strip_directions(indices, is_measured[indices, 0])
        return (
            np.where(np.abs(strips[0]) < 1e-15, 0, strips[0])
            if are_parallel(strips, strips[0]).all()
            else None
        )

    def _has_aligned_normals(self, direction: Array, min_cosine: float) -> bool:
        """Test whether all layers are planes that face along `direction`, or wires perpendicular to it."""
        cosines = ((x, abs(x.axes[2] @ direction)) for x in self.layers)
        return all(c < 0.1 if x.is_wire else isinstance(x, Plane) and c > min_cosine for x, c in cosines)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "propagator"}

    def _format_field(self) -> str:
        if isinstance(self.field, tuple):
            return f"({', '.join(map(str, self.field))})"
        return format_vector(self.field) if isinstance(self.field, np.ndarray) else repr(self.field)

    def _list_displayed_layers(self) -> list[tuple[str, str] | None]:
        """Return the identifier and the text of each displayed layer, with None for an omitted range."""
        indices = range(len(self)) if len(self) <= _MAX_DISPLAYED_LAYERS else select_display_rows(len(self))
        keys = range(len(self)) if self.identifiers is None else self.identifiers.tolist()
        return [None if k is None else (repr(keys[k]), repr(self.layers[k])) for k in indices]

    def _repr_html_(self) -> str:
        rows = [list(row or ("...", "...")) for row in self._list_displayed_layers()]
        return format_html_table(["", "layer"], rows, [f"Detector in the field {self._format_field()}"])

    def __repr__(self) -> str:
        first_column, (opening, closing) = (1, "[]") if self.identifiers is None else (0, "{}")
        lines = [": ".join(row[first_column:]) if row else "..." for row in self._list_displayed_layers()]
        layers = "".join(f"    {line},\n" for line in lines)
        return f"Detector({opening}\n{layers}{closing}, field={self._format_field()})"


def _validate_order(layers: Sequence[Layer]) -> None:
    """Reject unbounded layers in an order in which no track can cross them."""
    unbounded = {k: x for k, x in enumerate(layers) if x.bounds == Bounds()}
    planes = {k: x for k, x in unbounded.items() if isinstance(x, Plane)}
    normal = next((x.axes[2] for x in planes.values()), np.zeros(3))
    depths = {k: x.center @ normal for k, x in planes.items() if abs(x.axes[2] @ normal) > 1 - 1e-12}
    radii = {k: x.radius for k, x in unbounded.items() if x.radius and not x.center[:2].any()}
    for positions in (depths, radii):
        steps = np.diff(list(positions.values()))
        for first, second in itertools.pairwise(np.flatnonzero(np.abs(steps) > 1e-6)):
            is_cosmic = positions is radii and steps[first] < 0  # a cosmic track moves inward, then outward
            if steps[first] * steps[second] < 0 and not is_cosmic:
                k = list(positions)[second + 1]
                raise InputError(
                    f"Detector: layers[{k}] = {layers[k]!r:.60} is out of order. List the layers and the "
                    "hits in the order in which a track crosses them."
                )


def _build_basis(direction: Array) -> Array:
    """Build a right-handed orthonormal basis whose last row is parallel or antiparallel to `direction`."""
    if not direction[:2].any():
        return np.eye(3)
    z_axis, y_axis = direction / np.linalg.norm(direction), np.cross(direction, [0.0, 0.0, 1.0])
    y_axis /= np.linalg.norm(y_axis)
    return np.array([np.cross(y_axis, z_axis), y_axis, z_axis])
