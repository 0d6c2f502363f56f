"""The search for the surfaces that simulated particles cross, in a detector without a fixed order.

All particles advance together. In an iteration, a particle is propagated to its candidate surfaces and moves
to the nearest crossing. Cylinders, discs and unbounded planes are always candidates. Bounded planes, of which
there may be 100,000, are candidates if a k-d tree finds them near the next segment of the track. A particle
that crosses nothing within the segment moves to its end.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from scipy.spatial import KDTree

from fitkit.engine.recurrence import Batch
from fitkit.graph import Array
from fitkit.kalman.batch_arrays import Arrays, allocate_outputs, select_series
from fitkit.tracking.geometry import Geometry, compute_directions
from fitkit.tracking.identifiers import Identifiers
from fitkit.tracking.symbolic.geometry import ENTRY_DEPTH, PLANE, UNBOUNDED, Bounds, Pattern
from fitkit.tracking.symbolic.material_effects import Slab
from fitkit.tracking.symbolic.propagation import CURVATURE, Propagator
from fitkit.tracking.symbolic.simulation import COINCIDENCE_TOLERANCE, build_simulation

type Indices = NDArray[np.intp]

#: The number of pairs of a particle and a candidate surface that are held in memory, approximately.
_MAX_PAIRS = 2**17
#: The maximum deflection in radians within a segment, and the field in tesla assumed for a non-uniform one.
_MAX_SEGMENT_ANGLE, _ASSUMED_FIELD = 0.3, 4.0


class DetectorModel(Protocol):
    """The members of `Detector` that a simulation reads."""

    identifiers: Identifiers | None
    resolutions: Array
    field: Any
    field_axis: int

    @property
    def geometry(self) -> Geometry: ...
    @property
    def propagator(self) -> Propagator: ...
    @property
    def surface_table(self) -> Array: ...
    @property
    def surface_pattern(self) -> Pattern: ...
    def has_radiation(self, masses: Array) -> bool: ...
    def build_arrays(self, mass: ArrayLike) -> Arrays: ...
    def build_surface_table(self, surfaces: Any) -> Array: ...


class Crossings(NamedTuple):
    """The particle index, surface index, hit and true state of each crossing."""

    tracks: Indices
    surfaces: Indices
    hits: Array
    states: Array


class _ModuleIndex:
    """The bounding spheres of the bounded planes and wires, in one k-d tree per factor of two in radius."""

    def __init__(self, geometry: Geometry) -> None:
        bounds = Bounds(*geometry.bounds.T)
        half_u = np.maximum(bounds.half_u_low, bounds.half_u_high)
        is_module = np.hypot(half_u, bounds.half_v) < UNBOUNDED
        self.other_surfaces = np.flatnonzero(~is_module)
        # A wire is long and thin, so it is covered by a row of spheres.
        counts = np.where(geometry.is_wire, np.clip(np.ceil(bounds.half_v / (3 * half_u)), 1, 128), 1)
        counts = (counts * is_module).astype(np.intp)
        modules = np.repeat(np.arange(len(counts)), counts)
        half_v, ordinals = bounds.half_v[modules] / counts[modules], np.arange(len(modules))
        offsets = (2 * (ordinals - np.cumsum(counts)[modules]) + counts[modules] + 1) * half_v
        centers = geometry.centers[modules] + offsets[:, None] * geometry.axes[modules, 2]
        radii = np.hypot(half_u[modules], half_v)
        size_classes = np.ceil(np.log2(radii))
        groups = [size_classes == size_class for size_class in np.unique(size_classes)]
        self._trees = [(modules[group], KDTree(centers[group]), radii[group].max()) for group in groups]
        #: The centre and radius of a sphere around all modules, and the length of a segment.
        self.center, self.radius, self.segment_length = np.zeros(3), 0.0, np.inf
        if modules.size:
            self.center = centers.mean(axis=0)
            self.radius = (np.linalg.norm(centers - self.center, axis=1) + radii).max()
            self.segment_length = max(2 * float(np.median(radii)), self.radius / 50)

    def find_candidates(self, midpoints: Array, distance: float) -> tuple[Indices, Indices]:
        """Return the index pairs of `midpoints` and of the surfaces that may be within `distance` of them."""
        count, others = len(midpoints), self.other_surfaces
        points, surfaces = [np.repeat(np.arange(count), len(others))], [np.tile(others, count)]
        for group, tree, radius in self._trees:
            pairs = KDTree(midpoints).sparse_distance_matrix(tree, radius + distance, output_type="ndarray")
            points, surfaces = [*points, pairs["i"]], [*surfaces, group[pairs["j"]]]
        return np.concatenate(points), np.concatenate(surfaces)


class Navigator:
    """Follows particles from the "start" in `arrays` until they leave, stop or have turned by half a circle.

    `draw_normals` returns four standard normal numbers for each pair of a particle and a surface index, and
    `rng` draws the bremsstrahlung. A layer of a list is crossed at most once.
    """

    def __init__(
        self,
        detector: DetectorModel,
        arrays: Arrays,
        draw_normals: Callable[[Indices, Indices], Array],
        rng: np.random.Generator,
    ) -> None:
        self._detector, self._arrays, self._draw_normals = detector, arrays, draw_normals
        self._modules, self._batch = _ModuleIndex(detector.geometry), Batch(len(arrays["start"]) * 100, 1)
        field, self._rng, self._has_radiation = detector.field, rng, detector.has_radiation(arrays["mass"])
        self._strength = float(np.linalg.norm(field)) if isinstance(field, np.ndarray) else _ASSUMED_FIELD
        # Planes normal to the field are crossed in order by a helix of any number of turns.
        self._max_angle = np.pi if detector.field_axis == 2 else 20 * np.pi

    def find_crossings(self) -> Crossings:
        """Return the crossings, sorted by particle and then in their order."""
        count = len(self._arrays["start"])
        chunk_size = max(_MAX_PAIRS // (len(self._modules.other_surfaces) + 32), 1)
        parts = [Crossings(np.empty(0, np.intp), np.empty(0, np.intp), np.empty((0, 2)), np.empty((0, 5)))]
        for first in range(0, count, chunk_size):
            parts += self._propagate_particles(np.arange(first, min(first + chunk_size, count)))
        columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
        order = np.argsort(columns[0], kind="stable")
        # Scattering in a neighbouring cell can move the closest approach to a wire ahead again.
        tracks, surfaces = columns[0][order], columns[1][order]
        is_repeated = (tracks[2:] == tracks[:-2]) & (surfaces[2:] == surfaces[:-2])
        order = np.delete(
            order, 2 + np.flatnonzero(is_repeated & self._detector.geometry.is_wire[surfaces[2:]])
        )
        return Crossings(*(column[order] for column in columns))

    def _propagate_particles(self, tracks: Indices) -> list[Crossings]:
        states, crossings = self._arrays["start"][tracks], list[Crossings]()
        previous, deflections = np.full(len(tracks), -1), np.zeros(len(tracks))
        is_list, is_uniform = self._detector.identifiers is None, isinstance(self._detector.field, np.ndarray)
        is_visited = np.zeros((len(tracks), len(self._detector.resolutions) if is_list else 0), dtype=bool)
        while tracks.size:
            directions = _compute_directions(states)
            lengths = self._compute_segment_lengths(states, directions)
            surfaces, paths = self._find_next_surfaces(tracks, states, lengths, previous, is_visited)
            if is_uniform:  # the deflection angle about a uniform field has a closed form
                deflections += (
                    CURVATURE
                    * self._strength
                    * np.abs(states[:, 5])
                    * np.where(surfaces < 0, np.nan_to_num(lengths, posinf=0), paths)
                )
                surfaces[deflections > self._max_angle] = -1
            new_states, rows = np.full_like(states, np.nan), np.flatnonzero(surfaces >= 0)
            if rows.size:
                new_crossings, new_states[rows] = self._cross_surfaces(
                    tracks[rows], states[rows], surfaces[rows]
                )
                crossings.append(new_crossings)
                if is_list:
                    is_visited[rows, surfaces[rows]] = True
            if (rows := np.flatnonzero((surfaces < 0) & (lengths < np.inf))).size:
                new_states[rows] = self._advance_particles(tracks[rows], states[rows], lengths[rows])
            if not is_uniform:
                deflections += np.arccos(
                    np.clip(np.vecdot(directions, _compute_directions(new_states)), -1, 1)
                )
            is_alive = (deflections <= self._max_angle) & np.isfinite(new_states).all(axis=1)
            tracks, states, previous = tracks[is_alive], new_states[is_alive], surfaces[is_alive]
            deflections, is_visited = deflections[is_alive], is_visited[is_alive]
        return crossings

    def _compute_segment_lengths(self, states: Array, directions: Array) -> Array:
        """Return the length of each next segment, which is infinite once a particle has left the modules."""
        modules, offsets = self._modules, states[:, :3] - self._modules.center
        with np.errstate(divide="ignore"):
            max_lengths = _MAX_SEGMENT_ANGLE / (CURVATURE * self._strength * np.abs(states[:, 5]))
        gaps = np.linalg.norm(offsets, axis=1) - modules.radius
        lengths = np.minimum(np.maximum(modules.segment_length, 0.5 * gaps), max_lengths)
        has_left = (gaps > 0) & (np.vecdot(offsets, directions) >= 0)
        return np.where(has_left | (modules.radius == 0), np.inf, lengths)

    def _find_next_surfaces(
        self, tracks: Indices, states: Array, lengths: Array, previous: Indices, is_visited: NDArray[np.bool_]
    ) -> tuple[Indices, Array]:
        """Return the nearest surface within each segment, or -1, and its path length. Ties go by index."""
        search_lengths = np.minimum(lengths, self._modules.segment_length if self._modules.radius else 0.0)
        midpoints = states[:, :3] + 0.5 * search_lengths[:, None] * _compute_directions(states)
        rows, surfaces = self._modules.find_candidates(midpoints, 0.6 * search_lengths.max())
        paths = self._propagate_tracks(tracks[rows], states[rows], self._select_surfaces(surfaces), ["path"])[
            "path"
        ][:, 0]
        # A segment ends on a plane, so paths can slightly exceed lengths; the tolerance is 5%.
        is_valid = (paths <= 1.05 * lengths[rows]) & (
            (paths > COINCIDENCE_TOLERANCE) | (surfaces > previous[rows])
        )
        is_valid &= ~self._detector.geometry.is_wire[surfaces] | (surfaces != previous[rows])
        if is_visited.size:
            is_valid &= ~is_visited[rows, surfaces]
        rows, surfaces, paths = rows[is_valid], surfaces[is_valid], paths[is_valid]
        min_paths, nearest = np.full(len(tracks), np.inf), np.full(len(tracks), np.iinfo(np.intp).max)
        np.minimum.at(min_paths, rows, paths)
        is_nearest = paths <= min_paths[rows] + 0.5 * COINCIDENCE_TOLERANCE
        np.minimum.at(nearest, rows[is_nearest], surfaces[is_nearest])
        return np.where(min_paths < np.inf, nearest, -1), min_paths

    def _cross_surfaces(self, tracks: Indices, states: Array, surfaces: Indices) -> tuple[Crossings, Array]:
        """Return the crossings of `surfaces`, and the states after their material."""
        inputs, geometry = self._select_surfaces(surfaces), self._detector.geometry
        inputs |= {
            "normals": self._draw_normals(tracks, surfaces),
            "errors": self._detector.resolutions[surfaces],
        }
        names = ["hits", "states", "end", "radiation lengths"]
        hits, bound, ends, lengths = self._propagate_tracks(tracks, states, inputs, names).values()
        if self._has_radiation:  # for the retained energy fraction z, -ln z has a gamma distribution
            ends[:, 5] *= np.exp(self._rng.gamma(np.nan_to_num(lengths[:, 0]) / np.log(2)))
        directions = _compute_directions(ends)
        is_inward = np.vecdot((ends[:, :3] - geometry.centers[surfaces])[:, :2], directions[:, :2]) < 0
        ends[:, :3] += ENTRY_DEPTH * (geometry.is_cylinder[surfaces] & is_inward)[:, None] * directions
        return Crossings(tracks, surfaces, hits, bound), ends

    def _advance_particles(self, tracks: Indices, states: Array, lengths: Array) -> Array:
        """Propagate to the planes that are perpendicular to the particles at the distances `lengths`."""
        phi, normals = states[:, 3], _compute_directions(states)
        first_axes = np.column_stack([-np.sin(phi), np.cos(phi), np.zeros_like(phi)])
        frames = [
            states[:, :3] + lengths[:, None] * normals,
            first_axes,
            np.cross(normals, first_axes),
            normals,
        ]
        table = np.tile([0.0 if x is None else x for x in _SEGMENT_END], (len(tracks), 1))
        table[:, _FRAME_COLUMNS] = (
            np.stack(frames, axis=1) @ self._arrays["rotation"].reshape(3, 3).T
        ).reshape(-1, 12)
        inputs = {"surfaces": table, "bounds": np.array([Bounds()])}
        return self._propagate_tracks(tracks, states, inputs, ["end"], _SEGMENT_END)["end"]

    def _select_surfaces(self, surfaces: Indices) -> Arrays:
        table, bounds = self._detector.surface_table, self._detector.geometry.bounds
        return {"surfaces": table.take(surfaces, axis=0), "bounds": bounds.take(surfaces, axis=0)}

    def _propagate_tracks(
        self, tracks: Indices, states: Array, inputs: Arrays, names: list[str], pattern: Pattern | None = None
    ) -> Arrays:
        """Run one step of the simulation for each of `tracks`, and return the outputs `names`."""
        recurrence = build_simulation(self._detector.propagator, pattern or self._detector.surface_pattern)
        shared = {name: array for name, array in self._arrays.items() if name != "start"}
        inputs = select_series(shared, tracks) | {"normals": np.zeros((1, 4))} | inputs | {"start": states}
        outputs = allocate_outputs(recurrence, names, len(tracks), 1)
        if len(tracks):
            self._batch.run_recurrence(recurrence, len(tracks), 1, inputs, outputs)
        return {name: array[:, 0] for name, array in outputs.items()}


#: The pattern of a plane without material, and the columns of its centre and axes; see `SymbolicSurface`.
_SEGMENT_END: Pattern = (PLANE, 0.0, *[None] * 12, 1.0, 0.0, *[0.0] * len(Slab._fields), 0.0, 1.0)
_FRAME_COLUMNS = slice(2, 14)


def _compute_directions(states: Array) -> Array:
    return compute_directions(states[:, 3], states[:, 4])
