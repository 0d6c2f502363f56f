"""Extrapolation of fitted states and their covariances from a layer to another surface."""

import functools

import numpy as np

from fitkit.engine.recurrence import Batch
from fitkit.graph import Array
from fitkit.kalman.batch_arrays import Arrays, select_series
from fitkit.tracking.hit_sample import HitSample, gather_steps
from fitkit.tracking.layers import Surface
from fitkit.tracking.symbolic.geometry import find_pattern

#: The column counts of the outputs that describe a state on the target surface.
TARGET_COLUMNS = frozendict({"target values": 5, "target errors": 5, "target factor": 25})
#: A surface at most this path length (mm) after a layer is reached without crossing the layer's material.
_PATH_TOLERANCE = 1e-6


def allocate_target_arrays(track_count: int) -> Arrays:
    return {name: np.empty((track_count, size)) for name, size in TARGET_COLUMNS.items()}


def compute_square_factors(factor: Array) -> Array:
    """Return square matrices F with the same F Fᵀ as the wide matrices `factor`."""
    return np.linalg.qr(np.nan_to_num(factor).mT, mode="r").mT


def run_extrapolation(
    batch: Batch,
    sample: HitSample,
    surface: Surface,
    inputs: Arrays,
    outputs: Arrays,
    applies_material: bool = False,
) -> None:
    """Fill `outputs` on `surface`.

    `inputs` holds each "state", followed by its factor, and the "surfaces" on which they are defined, both
    with a step axis. With `applies_material`, it also needs the "scattering qop".
    """
    detector, (track_count, steps, _) = sample.detector, inputs["state"].shape
    target = detector.build_surface_table([surface])[0]
    recurrence = sample.recurrences.get_extrapolation(find_pattern(target), applies_material)
    inputs = detector.build_arrays(sample.arrays["mass"]) | inputs
    if "surface indices" in sample.arrays:
        inputs["surface table"] = detector.indexed_surfaces[1]
    inputs |= {"charge": sample.arrays["charge"], "target": target}
    batch.run_recurrence(recurrence, track_count, steps, inputs, outputs)


def extrapolate_states(sample: HitSample, surface: Surface, states: Array, scattering_qop: Array) -> Arrays:
    """Extrapolate to `surface` from the smoothed state on the next layer, or on the last if none follows.

    Propagating backward from the next layer crosses no material, so material applies only after the last.
    """
    results, inputs = allocate_target_arrays(len(sample)), {"state": states, "scattering qop": scattering_qop}
    sample.map_chunks(functools.partial(_extrapolate_chunk, surface), inputs, results)
    return results


def _extrapolate_chunk(
    surface: Surface, batch: Batch, sample: HitSample, inputs: Arrays, results: Arrays
) -> None:
    paths = np.empty((len(sample), sample.step_count, 1))
    inputs = inputs | {"surfaces": sample.build_inputs()["surfaces"]}
    run_extrapolation(batch, sample, surface, inputs, {"path": paths})
    paths[sample.surface_indices < 0] = np.nan
    distances = np.nan_to_num(np.abs(paths[..., 0]), nan=np.inf)
    backward_distances = np.where(paths[..., 0] <= _PATH_TOLERANCE, distances, np.inf)
    is_after_last = np.isinf(backward_distances.min(axis=1))
    nearest = np.where(is_after_last, distances.argmin(axis=1), backward_distances.argmin(axis=1))
    inputs |= {name: gather_steps(inputs[name], nearest[:, None]) for name in ("state", "surfaces")}
    for applies_material in np.unique(is_after_last).tolist():
        rows = np.flatnonzero(is_after_last == applies_material)
        outputs = {name: array[:, None] for name, array in allocate_target_arrays(len(rows)).items()}
        selection = sample.select_tracks(rows)
        run_extrapolation(batch, selection, surface, select_series(inputs, rows), outputs, applies_material)
        for name, array in results.items():
            array[rows] = outputs[name][:, 0]
