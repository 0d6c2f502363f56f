"""The validated hits and options of a track fit."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from fitkit.engine.recurrence import Batch
from fitkit.graph import Array
from fitkit.kalman.batch_arrays import Arrays, select_series
from fitkit.kalman.prior import Prior
from fitkit.tracking.detector import Detector
from fitkit.tracking.symbolic.geometry import SurfaceSource
from fitkit.tracking.symbolic.track_recurrences import TrackRecurrences, get_track_recurrences

type Indices = NDArray[np.intp]
#: Arrays of any type. Those with three axes hold a row per layer, and the others a row per track.
type Results = dict[str, Any]
#: A function of a batch, a chunk of tracks, and the chunk's part of the inputs and of the outputs.
type ChunkTask = Callable[[Batch, HitSample, Results, Results], object]


class Status(enum.IntEnum):
    """The outcome of the fit of one track."""

    VALID = 0
    INFINITE_HIT = 1
    UNMEASURED_HIT = 2
    INVALID_ERROR = 3
    TOO_FEW_HITS = 4
    UNDETERMINED = 5
    UNREACHED = 6
    NOT_CONVERGED = 7
    ALONG_FIELD = 8
    UNKNOWN_MOMENTUM = 9
    OUT_OF_ORDER = 10
    DUPLICATE_HIT = 11


#: The `reason` of a track, indexed by its status.
STATUS_MESSAGES = (
    "",
    "a hit is infinite; use NaN for a hole",
    "a hit has a value where its layer has no resolution; use NaN there",
    "an entry of errors or momentum is not a positive number",
    "too few hits: the fit needs 5 measured values, 4 without a field, or a prior",
    "a track parameter is undetermined; the fit needs a transverse field, and hits in both views or on "
    "parallel strips along the field",
    "the trajectory does not reach every layer with a hit; check the hits, the layer order and the field",
    "the fit did not converge; check that the hits belong to one track",
    "no trajectory fits the hits; for a track parallel to the field, pass momentum= and charge=",
    "the curvature is too small to measure the momentum, on which the scattering and the errors depend; "
    "pass momentum= and charge=, or a prior",
    "the trajectory runs backward between two hits; list each track's hits in the order of crossing",
    "a hit repeats the surface, loc0 and loc1 of another; remove the duplicate rows of the table",
)


@attrs.frozen(eq=False)
class HitSample:
    """The hits of a set of tracks, with the options of their fit.

    `arrays` overrides the arrays of the detector. Per layer, it holds the "hits", their "errors", optional
    "correlations", and optional "surface indices" into the detector's layers, with -1 for padding. Per track,
    it holds the "mass", the magnitude of the "charge", a fixed "qop" (0 if it is fitted), an optional "user
    prior", and the "unknown count" of parameters that the hits alone must determine. Once the sides of wire
    hits are resolved, the "side factor" is a factor of the covariance that other sides add.
    """

    detector: Detector
    arrays: Arrays
    outlier_chi2: float | None
    iterate: bool

    def __len__(self) -> int:
        return len(self.arrays["hits"])

    @property
    def step_count(self) -> int:
        return int(self.arrays["hits"].shape[1])

    @property
    def prior(self) -> Prior | None:
        return Prior.unpack_array(self.arrays["user prior"], 5) if "user prior" in self.arrays else None

    @property
    def has_mixture(self) -> bool:
        """Whether any perigee may come from the Gaussian-sum filter."""
        return "user prior" not in self.arrays and self.detector.has_radiation(self.arrays["mass"])

    @functools.cached_property
    def surface_indices(self) -> Indices:
        """The index in the detector's layers for each hit, in the shape of the hits without the last axis."""
        indices: Any = self.arrays.get("surface indices", np.arange(self.step_count)[:, None])
        return np.broadcast_to(indices[..., 0], self.arrays["hits"].shape[:2])

    @property
    def track_indices(self) -> Indices:
        """The index of the track for each hit, in the shape of `surface_indices`."""
        return np.broadcast_to(np.arange(len(self))[:, None], self.arrays["hits"].shape[:2])

    @functools.cached_property
    def value_counts(self) -> NDArray[np.uint8]:
        """The number of measured values of each hit, in the shape of `surface_indices`."""
        is_missing = np.isnan(self.arrays["hits"], order="C")
        return 2 - np.bitwise_count(is_missing.view(np.uint16)[..., 0])

    @property
    def errors(self) -> Array:
        """The errors of the hits. They broadcast to the shape of the hits."""
        return self.arrays["errors"]

    @property
    def recurrences(self) -> TrackRecurrences:
        source = SurfaceSource(self.detector.surface_pattern, is_indexed=False)
        if "surface indices" in self.arrays:
            source, _ = self.detector.indexed_surfaces
        has_radiation = self.detector.has_radiation(self.arrays["mass"])
        return get_track_recurrences(
            self.detector.propagator, source, "correlations" in self.arrays, has_radiation
        )

    def build_inputs(self) -> Arrays:
        """Build the inputs of `recurrences` that do not change during a fit."""
        inputs = self.detector.build_arrays(self.arrays["mass"]) | self.arrays
        if "surface indices" in inputs:
            indices = self.surface_indices
            keys = indices + 1.0  # see `SurfaceSource`
            keys[:, 1:][indices[:, 1:] == indices[:, :-1]] += 0.5
            inputs |= {"surfaces": keys[..., None], "surface table": self.detector.indexed_surfaces[1]}
        return inputs | {"layers": np.arange(self.step_count, dtype=float)[None, :, None]}

    def map_chunks(self, task: ChunkTask, inputs: Results, outputs: Results) -> None:
        """Call `task` in parallel on chunks of tracks, to fill `outputs`."""
        batch = Batch(len(self), self.step_count)

        def process_chunk(rows: slice) -> None:
            chunk_inputs, chunk_outputs = (
                {k: x[rows] for k, x in arrays.items()} for arrays in (inputs, outputs)
            )
            task(batch, self.select_tracks(rows), chunk_inputs, chunk_outputs)

        batch.run_chunked_task(process_chunk)

    def select_tracks(self, rows: Any) -> HitSample:
        return attrs.evolve(
            self, arrays=select_series(self.arrays, rows) | {"hits": self.arrays["hits"][rows]}
        )

    def select_results(self, results: Results, rows: Any) -> Results:
        """Return the part of `results` that belongs to `select_tracks(rows)`."""
        return {name: array[rows] for name, array in results.items()}

    def select_steps(self, steps: Indices) -> HitSample:
        """Return the sample with the layers `steps`, of shape (tracks, steps), -1 for padding."""
        arrays: Results = self.arrays | {"surface indices": self.surface_indices[..., None]}
        arrays |= {name: gather_steps(x, steps) for name, x in arrays.items() if x.ndim == 3}
        return attrs.evolve(self, arrays=mask_padding(arrays, steps < 0))

    def replace_hits(self, hits: Any) -> HitSample:
        return attrs.evolve(self, arrays=self.arrays | {"hits": hits})

    def find_invalid_values(self) -> dict[Status, NDArray[np.bool_]]:
        """Return, for each kind of invalid input, the mask of the affected hit values."""
        hits, errors = self.arrays["hits"], self.errors
        is_valid = (errors > 0) & (errors < np.inf)
        if not (is_finite := np.isfinite(self.arrays["qop"])).all():
            is_valid = is_valid & is_finite[:, None]
        resolutions = self.detector.resolutions
        if "surface indices" in self.arrays:
            resolutions = resolutions.take(self.surface_indices, axis=0)
        masks = {Status.UNMEASURED_HIT: np.isnan(resolutions), Status.INVALID_ERROR: ~is_valid}
        masks = {status: ~np.isnan(hits) & mask for status, mask in masks.items() if mask.any()}
        if "surface indices" in self.arrays:
            masks[Status.DUPLICATE_HIT] = self._find_duplicate_hits()[..., None]
        return {Status.INFINITE_HIT: np.isinf(hits), **masks}

    def _find_duplicate_hits(self) -> NDArray[np.bool_]:
        """Return the mask of the hits that equal an earlier hit of their track on the same surface."""
        indices, is_duplicate = self.surface_indices, np.zeros(self.surface_indices.shape, dtype=bool)
        ordered = np.sort(indices.astype(np.int32), axis=1)
        rows = np.flatnonzero(
            find_flagged_tracks((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0))
        )
        if rows.size:
            hits = self.arrays["hits"][rows]
            tracks, steps = np.nonzero(~np.isnan(hits).all(axis=2))
            keys = [tracks, indices[rows[tracks], steps], *np.nan_to_num(hits[tracks, steps]).T]
            repeats = np.delete(np.arange(len(tracks)), np.unique(keys, axis=1, return_index=True)[1])
            is_duplicate[rows[tracks[repeats]], steps[repeats]] = True
        return is_duplicate

    def count_measured_values(self) -> NDArray[np.intp]:
        return np.asarray(np.einsum("ij->i", self.value_counts, dtype=np.intp))

    def compute_input_status(self) -> NDArray[np.int8]:
        """Return the status of each track as far as the input alone determines it."""
        has_too_few = self.count_measured_values() < self.arrays["unknown count"][:, 0]
        statuses = np.where(has_too_few, Status.TOO_FEW_HITS, Status.VALID).astype(np.int8)
        for status, mask in reversed(self.find_invalid_values().items()):
            statuses[find_flagged_tracks(mask)] = status
        return statuses


def find_flagged_tracks(flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return whether each track has any of the `flags`. For rare flags, this is faster than `any`."""
    is_flagged = np.zeros(len(flags), dtype=bool)
    is_flagged[np.flatnonzero(flags) // max(flags[:1].size, 1)] = True
    return is_flagged


def gather_steps(array: Any, steps: NDArray[np.integer]) -> Any:
    """Index the step axis of `array` by each track's `steps`. All tracks may share one series of `array`."""
    offsets = np.arange(len(array))[:, None] * array.shape[1]
    return array.reshape(-1, array.shape[2]).take(steps + offsets, axis=0)


def mask_padding(arrays: Results, is_padding: NDArray[np.bool_]) -> Results:
    """Remove the hit and the surface of each padding step, in place."""
    steps = np.divmod(np.flatnonzero(is_padding), is_padding.shape[1])
    arrays["hits"][steps], arrays["surface indices"][steps] = np.nan, -1
    return arrays
