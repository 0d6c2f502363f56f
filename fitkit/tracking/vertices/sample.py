"""`VertexSample`: the validated input of a vertex fit, and its division into rectangular groups."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import numpy as np

from fitkit.engine.recurrence import Batch, Recurrence
from fitkit.errors import InputError
from fitkit.kalman.batch_arrays import Arrays, allocate_outputs
from fitkit.tracking.detector import Detector
from fitkit.tracking.hit_sample import Indices
from fitkit.tracking.identifiers import Identifiers
from fitkit.tracking.layers import Cylinder
from fitkit.tracking.row_groups import RowGroups
from fitkit.tracking.vertices.decay_recurrences import PARENT_SIZE

#: The arrays that have a row per track. All others have a row per vertex.
TRACK_ARRAYS = frozenset(
    {"perigee", "covariance", "particle", "hit", "momenta", "conditional", "weights", "track projections"}
)
#: The usual number of passes over a track, from which `Batch` selects the chunk size and the executor.
_PASS_COUNT = 2


def build_field_detector(field: Any) -> Detector:
    """Return a detector whose only purpose is to supply the propagator for `field`."""
    try:
        return Detector([Cylinder(1)], field)
    except InputError as error:
        raise InputError(str(error).replace("Detector:", "fit_vertices:", 1)) from None


@attrs.frozen(eq=False)
class VertexSample:
    """Tracks, their assignment to vertices, and the options of the fit.

    `arrays` has "perigee", "covariance" and "particle" (mass and |charge|) per track. Optionally it has
    a "hit" per track (see `locate_first_hits`; NaN if unknown), and "beam spot" and "origin" (a point and its
    covariance) and "parent mass" per vertex. `detector` supplies only the field.
    """

    detector: Detector
    arrays: Arrays
    identifiers: Identifiers
    #: The rows of the tracks, sorted by vertex. Vertex k has `track_rows[offsets[k]:offsets[k + 1]]`.
    track_rows: Indices
    offsets: Indices
    outlier_chi2: float | None
    has_pointing: bool
    is_collinear: bool

    def __len__(self) -> int:
        return len(self.identifiers)

    @property
    def size(self) -> int:
        """The number of measured values per track: 5, or 6 with the mass."""
        return int(self.arrays["perigee"].shape[1])

    @property
    def constraint_count(self) -> int:
        return ("parent mass" in self.arrays) + 2 * self.has_pointing + 2 * self.is_collinear

    @property
    def parent_size(self) -> int:
        return PARENT_SIZE + 2 * self.is_collinear

    @functools.cached_property
    def track_counts(self) -> Indices:
        return np.diff(self.offsets)

    @functools.cached_property
    def vertex_indices(self) -> Indices:
        return self._groups.compute_group_indices()

    @property
    def _groups(self) -> RowGroups:
        return RowGroups(self.identifiers, self.track_rows, self.offsets)

    def select_vertices(self, indices: Indices, results: Arrays) -> tuple[VertexSample, Arrays]:
        """Return the sample and `results` of the vertices `indices`, with their tracks sorted by vertex."""
        groups, _, rows = self._groups.select_groups(indices)
        sample = attrs.evolve(
            self, arrays=_gather_rows(self.arrays, indices, rows), identifiers=groups.identifiers,
            track_rows=groups.order, offsets=groups.offsets,
        )  # fmt: skip
        return sample, _gather_rows(results, indices, rows)

    def map_groups(self, task: Callable[[Group], None], inputs: Arrays, columns: dict[str, int]) -> Arrays:
        """Call `task` in parallel on groups of `inputs`, and collect the arrays of widths `columns`."""
        track_count, order = len(self.track_rows), np.argsort(self.track_counts, kind="stable")
        results = {
            name: np.empty((track_count if name in TRACK_ARRAYS else len(self), width))
            for name, width in columns.items()
        }
        batch = Batch(len(self), _PASS_COUNT * track_count // max(len(self), 1))
        shared = {k: x for k, x in self.detector.build_arrays(1.0).items() if k != "surfaces"}

        def process_chunk(chunk: slice) -> None:
            counts = self.track_counts[order[chunk]]
            for begin, end in itertools.pairwise([0, *(np.flatnonzero(np.diff(counts)) + 1), len(counts)]):
                indices = order[chunk][begin:end]
                rows = self.track_rows[self.offsets[indices, None] + np.arange(counts[begin])]
                group = Group(batch, shared, _gather_rows(inputs, indices, rows), rows.shape)
                task(group)
                for name, array in results.items():
                    array[rows if name in TRACK_ARRAYS else indices] = group.arrays[name]

        batch.run_chunked_task(process_chunk)
        return results


def _gather_rows(arrays: Arrays, indices: Indices, rows: Indices) -> Arrays:
    # np.take would first copy a broadcast array in full.
    selected = {name: (x, rows if name in TRACK_ARRAYS else indices) for name, x in arrays.items()}
    return {
        name: x.take(k, axis=0) if x.flags.c_contiguous else np.ascontiguousarray(x[k])
        for name, (x, k) in selected.items()
    }


@attrs.define(eq=False)
class Group:
    """Vertices of equal track count. `shape` is (vertices, tracks), and `shared` applies to all of them."""

    batch: Batch
    shared: Arrays
    arrays: Arrays
    shape: tuple[int, ...]

    def select_vertices(self, indices: Any) -> Group:
        arrays = {name: array[indices] for name, array in self.arrays.items()}
        return Group(self.batch, self.shared, arrays, (len(indices), self.shape[1]))

    def assign_vertices(self, indices: Any, source: Group, names: Iterable[str]) -> None:
        for name in names:
            self.arrays[name][indices] = source.arrays[name]

    def run_track_recurrence(self, recurrence: Recurrence, *names: str) -> None:
        """Add the outputs `names` of `recurrence` to `arrays`."""
        outputs: Arrays = {}
        for name in names:
            outputs |= allocate_outputs(recurrence, [name], *self.shape[: 1 + (name in TRACK_ARRAYS)])
        self.batch.run_recurrence(
            recurrence, self.shape[0], self.shape[1], self.shared | self.arrays, outputs
        )
        self.arrays |= outputs

    def run_single_step(self, recurrence: Recurrence, *names: str) -> None:
        """Add the outputs `names` of a `recurrence` that has one step per vertex to `arrays`."""
        inputs = self.shared | self.arrays | {"parent": self.arrays["parent"][:, None]}
        outputs = allocate_outputs(recurrence, names, self.shape[0], 1)
        self.batch.run_recurrence(recurrence, self.shape[0], 1, inputs, outputs)
        self.arrays |= {name: array[:, 0] for name, array in outputs.items()}
