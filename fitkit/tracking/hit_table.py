"""Hits as a flat table, whose tracks differ in their surfaces and lengths."""

from typing import Any

import attrs
import numpy as np

from fitkit.engine.floats import convert_to_floats, get_column_names
from fitkit.engine.recurrence import Batch
from fitkit.errors import InputError, build_unknown_name_error
from fitkit.graph import Array
from fitkit.kalman.batch_arrays import select_series
from fitkit.tracking.detector import Detector
from fitkit.tracking.hit_sample import ChunkTask, HitSample, Indices, Results, mask_padding
from fitkit.tracking.identifiers import convert_identifiers
from fitkit.tracking.row_groups import RowGroups

#: The maximum row count of a track in the first batch. Longer tracks are batched by factors of 2 in length.
_SHORT_TRACK_LENGTH = 64


@attrs.frozen(eq=False)
class HitTable(HitSample):
    """A sample whose per-layer arrays have the shape (1, rows, columns), in the order of the user's table.

    The fit sorts the tracks by length, and pads each chunk to its longest track.
    """

    layout: RowGroups

    def __len__(self) -> int:
        return len(self.layout.identifiers)

    @property
    def track_indices(self) -> Indices:
        return self.layout.compute_group_indices()[None]

    @property
    def errors(self) -> Array:
        """The "errors" if the user gave any, and otherwise the resolutions of the surfaces."""
        if "errors" in self.arrays:
            return self.arrays["errors"]
        return self.detector.resolutions.take(self.surface_indices, axis=0)

    def select_tracks(self, rows: Any) -> HitSample:
        layout, tracks, table_rows = self.layout.select_groups(rows)
        arrays = select_series(self.arrays, tracks)
        arrays |= {name: x[:, table_rows] for name, x in arrays.items() if x.ndim == 3}
        return attrs.evolve(self, arrays=arrays, layout=layout)

    def select_results(self, results: Results, rows: Any) -> Results:
        _, tracks, table_rows = self.layout.select_groups(rows)
        return {name: x[:, table_rows] if x.ndim == 3 else x[tracks] for name, x in results.items()}

    def build_chunk(self, tracks: Indices) -> tuple[HitSample, Indices]:
        """Return `tracks` as a padded sample, and the table row of each of its steps, with -1 for padding."""
        lengths = self.layout.get_lengths(tracks)
        steps = np.arange(lengths.max())
        is_padding = steps >= lengths[:, None]
        rows = self.layout.order.take(self.layout.offsets[tracks, None] + steps, mode="clip")
        rows[is_padding] = -1
        arrays: Results = select_series(self.arrays, tracks)
        arrays |= {name: x[0].take(rows, axis=0) for name, x in arrays.items() if x.ndim == 3}
        if "errors" not in arrays:
            arrays["errors"] = self.detector.resolutions.take(arrays["surface indices"][..., 0], axis=0)
        return HitSample(
            self.detector, mask_padding(arrays, is_padding), self.outlier_chi2, self.iterate
        ), rows

    def map_chunks(self, task: ChunkTask, inputs: Results, outputs: Results) -> None:
        lengths = np.diff(self.layout.offsets)
        order = np.argsort(lengths, kind="stable")
        length_classes = np.ceil(np.log2(np.maximum(lengths[order], _SHORT_TRACK_LENGTH)))
        for length_class in np.unique(length_classes):
            self._map_batch(task, inputs, outputs, order[length_classes == length_class])

    def _map_batch(self, task: ChunkTask, inputs: Results, outputs: Results, batch_tracks: Indices) -> None:
        step_count = int(self.layout.get_lengths(batch_tracks).mean())
        batch = Batch(len(batch_tracks), step_count)

        def process_chunk(selection: slice) -> None:
            tracks = batch_tracks[selection]
            chunk, rows = self.build_chunk(tracks)
            chunk_inputs = {
                k: x[0].take(rows, axis=0) if x.ndim == 3 else x[tracks] for k, x in inputs.items()
            }
            results = {
                name: np.empty(
                    (*rows.shape, x.shape[2]) if x.ndim == 3 else (len(rows), *x.shape[1:]), x.dtype
                )
                for name, x in outputs.items()
            }
            task(batch, chunk, chunk_inputs, results)
            for name, array in outputs.items():
                if array.ndim == 3:
                    steps = np.flatnonzero(rows >= 0)
                    _view_rows(array)[rows.take(steps)] = _view_rows(results[name]).take(steps)
                else:
                    _view_rows(array)[tracks] = _view_rows(results[name])

        batch.run_chunked_task(process_chunk)


def _view_rows(array: Any) -> Any:
    """View each row of a contiguous `array` as one element, which NumPy copies much faster than a row."""
    return array.view(f"V{array.shape[-1] * array.itemsize}").reshape(-1) if array.ndim > 1 else array


def _get_table_column(table: Any, name: str) -> Any:
    if name not in (names := get_column_names(table)):
        raise build_unknown_name_error("column", name, "The hit table", map(str, names))
    return table[name]


def read_track_column(table: Any, name: str, layout: RowGroups) -> Array:
    """Return the value per track of the column `name`, which must be constant within each track."""
    values = convert_to_floats(_get_table_column(table, name), f"Column {name!r}")
    per_track, tracks = values[layout.order[layout.offsets[:-1]]], layout.compute_group_indices()
    if not (is_equal := np.isclose(values, per_track[tracks], rtol=0, atol=0, equal_nan=True)).all():
        row = is_equal.argmin()
        raise InputError(
            f"Column {name!r} must have one value per track, but track "
            f"{layout.identifiers[tracks[row]].item()!r} has {per_track[tracks[row]]} and {values[row]}."
        )
    return np.asarray(per_track)


def read_table(detector: Detector, table: Any, is_single: bool) -> tuple[RowGroups, Results]:
    """Return the layout of `table`, and its "hits" and "surface indices"."""
    if not (names := get_column_names(table)):
        raise InputError(
            "The hits of a detector with identifiers must be a Dataset, a data frame or a mapping with the "
            f"columns track, surface, loc0 and loc1, but got {type(table).__name__}."
        )
    indices = detector.find_indices(_get_table_column(table, "surface"))
    has_tracks = "track" in names or not is_single
    tracks = _get_table_column(table, "track") if has_tracks else np.zeros(len(indices), dtype=int)
    columns = {"track": convert_identifiers(tracks, "The track identifiers"), "surface": indices}
    columns |= {
        name: convert_to_floats(_get_table_column(table, name), f"Column {name!r}")
        for name in ("loc0", "loc1")
    }
    if any(column.shape != indices.shape for column in columns.values()):
        shapes = ", ".join(f"{name}: {column.shape}" for name, column in columns.items())
        raise InputError(f"The columns of the hit table must be flat and of equal length. {shapes}.")
    layout = RowGroups.create_from_column(columns["track"])
    if is_single and len(layout.identifiers) != 1:
        raise InputError(
            f"KalmanTrack needs the rows of one track, but the table has {len(layout.identifiers)} tracks. "
            "Use fit_tracks."
        )
    hits = np.column_stack([columns["loc0"], columns["loc1"]])
    return layout, {"hits": hits[None], "surface indices": indices[None, :, None]}
