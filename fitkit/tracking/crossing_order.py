"""The layers that each track crosses, and their order.

Tracks are first fitted through their layers as listed. A track is fitted again, through its own sequence of
layers, if it runs backward between two of them or does not cross one that has no hit. The rows of a table are
crossings by definition, so only their order can change. A list with discs has no order that suits both
endcaps, so its tracks are taken to move away from the origin.
"""

import numpy as np

from fitkit.engine.recurrence import Batch
from fitkit.estimates.validation import Mask
from fitkit.graph import Array
from fitkit.tracking.chunk_fit import ChunkFit
from fitkit.tracking.geometry import compute_directions
from fitkit.tracking.hit_sample import HitSample, Indices, Results, Status, find_flagged_tracks, gather_steps

_MAX_REFITS = 3
#: A backward step below this length, in mm, has a negligible effect on the lever arm of the scattering.
_ORDER_TOLERANCE = 0.2
#: The failure statuses that an incorrect layer order can cause.
_RECOVERABLE = (Status.UNDETERMINED, Status.UNREACHED, Status.NOT_CONVERGED, Status.UNKNOWN_MOMENTUM)


def fit_crossed_layers(batch: Batch, sample: HitSample, is_rejected: Mask, results: Results) -> None:
    """Fill `results` as `ChunkFit` does, with NaN on the layers that a track does not cross."""
    geometry, shape = sample.detector.geometry, (len(sample), sample.step_count)
    is_table = "surface indices" in sample.arrays
    if is_table or geometry.is_bounded or not geometry.has_fixed_order:
        results = {"path": np.empty((*shape, 1)), "reference": np.empty((*shape, 5))} | results
    results = {"first qop": np.empty((shape[0], 3)), "perigee path": np.empty((shape[0], 1))} | results
    ChunkFit(batch, sample, is_rejected).fill_results(results)
    if "path" not in results:
        return
    is_valid = results["status"] == Status.VALID
    is_suspect = ~is_valid | find_flagged_tracks(results["path"] < -_ORDER_TOLERANCE)
    rows = np.flatnonzero(is_suspect | (not is_table))
    if not rows.size:
        return
    steps = np.where(sample.surface_indices[rows] < 0, -1, np.arange(shape[1]))
    fit = sample.select_results(results, rows)
    for attempt in range(_MAX_REFITS + 1):
        active = sample.select_tracks(rows)
        is_backward = fit["path"][..., 0] < -_ORDER_TOLERANCE
        new_steps = _sort_crossed_steps(active, steps, _get_fitted_crossings(fit), is_table)
        new_steps = np.where(fit["status"][:, None] == Status.VALID, new_steps, steps)
        is_outgoing = geometry.has_discs and not is_table
        needs_seed = np.isin(fit["status"], _RECOVERABLE) | is_backward.any(axis=1)
        needs_seed |= is_outgoing & (fit["perigee path"][:, 0] > 0)
        if attempt == 0 and (seeded := np.flatnonzero(needs_seed)).size:
            selection = active.select_tracks(seeded)
            crossings = _compute_seed_crossings(batch, selection, is_rejected[rows[seeded]], is_outgoing)
            new_steps[seeded] = _sort_crossed_steps(selection, steps[seeded], crossings, is_table)
        # The seed's layer order is approximate, so after attempt 0 a backward track is refitted in fit order.
        needs_refit = (new_steps != steps).any(axis=1) | (attempt == 0) & is_backward.any(axis=1)
        needs_refit &= attempt < _MAX_REFITS
        _reject_backward_tracks(
            active.select_steps(steps), is_backward & ~needs_refit[:, None], rows, results
        )
        rows, steps = rows[needs_refit], new_steps[needs_refit]
        if not rows.size:
            return
        fit = {name: np.empty((len(rows), *x.shape[1:]), x.dtype) for name, x in results.items()}
        rejected = gather_steps(is_rejected[rows, :, None], steps)[..., 0] & (steps >= 0)
        ChunkFit(batch, sample.select_tracks(rows).select_steps(steps), rejected).fill_results(fit)
        _store_results(fit, rows, steps, results)


def _get_fitted_crossings(fit: Results) -> Array:
    """Return loc0, loc1 and the path length from the perigee for each step of `fit`."""
    paths = np.cumsum(fit["path"], axis=1) - np.nan_to_num(fit["perigee path"])[:, None]
    return np.concatenate([fit["reference"][..., :2], paths + 0 * fit["reference"][..., :1]], axis=2)


def _compute_seed_crossings(batch: Batch, sample: HitSample, is_rejected: Mask, is_outgoing: bool) -> Array:
    """Return loc0, loc1 and the path length from the perigee at which the seed crosses each layer."""
    count, step_count = len(sample), sample.step_count
    steps = _order_space_points(sample, is_outgoing)
    rejected = gather_steps(is_rejected[..., None], steps)[..., 0]
    seed = ChunkFit(batch, sample.select_steps(steps), rejected).compute_seed()
    inputs = sample.build_inputs() | {"seed": seed, "path sign": np.ones((1, 1))}
    crossings = np.empty((count, step_count, 3))
    batch.run_recurrence(
        sample.recurrences.seed_propagation, count, step_count, inputs, {"crossing": crossings}
    )
    # The straight-line distance to the perigee suffices to classify layers as upstream or downstream.
    position = seed[:, :3] @ inputs["rotation"].reshape(3, 3)
    direction = compute_directions(seed[:, 3], seed[:, 4]) @ inputs["rotation"].reshape(3, 3)
    with np.errstate(all="ignore"):
        distance = np.vecdot(position[:, :2], direction[:, :2]) / np.vecdot(
            direction[:, :2], direction[:, :2]
        )
    crossings[..., 2] += np.nan_to_num(distance)[:, None]
    return crossings


def _order_space_points(sample: HitSample, is_outgoing: bool) -> Indices:
    """Return the steps with each track's space points sorted by distance, and the other layers in place."""
    hits, geometry, indices = sample.arrays["hits"], sample.detector.geometry, sample.surface_indices
    points = geometry.compute_hit_positions(indices, hits)
    is_point, steps = sample.value_counts == 2, np.tile(np.arange(sample.step_count), (len(sample), 1))

    def compute_distances(origins: Indices) -> Array:
        return np.asarray(np.linalg.norm(points - gather_steps(points, origins[:, None]), axis=2))

    distances = compute_distances(is_point.argmax(axis=1))
    if sample.prior is None:
        # If is_unordered, the layer order defines no direction, so the track is assumed to be outgoing.
        is_unordered = (distances < np.fmax.accumulate(distances, axis=1) - _ORDER_TOLERANCE).any(axis=1)
        is_unordered |= is_outgoing
        innermost = np.nan_to_num(np.linalg.norm(points, axis=2), nan=np.inf).argmin(axis=1)
        distances[is_unordered] = compute_distances(innermost)[is_unordered]
    order = np.argsort(distances, axis=1, kind="stable")
    steps[is_point] = order[np.take_along_axis(is_point, order, axis=1)]
    return steps


def _sort_crossed_steps(sample: HitSample, steps: Indices, crossings: Array, is_table: bool) -> Indices:
    """Return those `steps` that are crossed, sorted by the path lengths of their `crossings`, and then -1."""
    selection, geometry = sample.select_steps(steps), sample.detector.geometry
    loc0, loc1, paths = np.moveaxis(crossings, -1, 0)
    has_hit = ~np.isnan(selection.arrays["hits"]).all(axis=2)
    is_dropped = steps < 0
    if not is_table:
        is_missed = ~geometry.is_within_bounds(selection.surface_indices, loc0, loc1)
        if geometry.is_collider and not geometry.has_fixed_order:
            is_outgoing = ~(has_hit & (paths < 0)).any(axis=1, keepdims=True)
            is_missed |= is_outgoing & (paths < 0)
        is_dropped |= is_missed & ~has_hit & ~np.isnan(paths)
    # A layer with no intersection, or within _ORDER_TOLERANCE of its predecessor, sorts after that layer.
    maxima = np.fmax.accumulate(np.where(is_dropped, np.nan, paths), axis=1)
    is_backward = (paths < maxima - _ORDER_TOLERANCE) & (is_table or not geometry.has_fixed_order)
    keys = np.where(is_backward, paths, np.nan_to_num(maxima, nan=-np.inf))
    keys[is_dropped] = np.inf
    if sample.prior is not None:  # The prior is defined on the first layer.
        keys[:, 0], is_dropped[:, 0] = -np.inf, False
    return np.take_along_axis(
        np.where(is_dropped, -1, steps), np.argsort(keys, axis=1, kind="stable"), axis=1
    )


def _store_results(fit: Results, rows: Indices, steps: Indices, results: Results) -> None:
    """Copy `fit`, which has the layers `steps` of the tracks `rows`, to `results`."""
    tracks, positions = np.nonzero(steps >= 0)
    for name, array in results.items():
        if array.ndim < 3:
            array[rows] = fit[name]
            continue
        array[rows] = np.nan
        if name.endswith("chi2"):
            array[rows[fit["status"] == Status.VALID]] = 0
        array[rows[tracks], steps[tracks, positions]] = fit[name][tracks, positions]


def _reject_backward_tracks(sample: HitSample, is_backward: Mask, rows: Indices, results: Results) -> None:
    """Mark the tracks `rows` of `results` as invalid where a backward step precedes one of their hits."""
    has_hit = ~np.isnan(sample.arrays["hits"]).all(axis=2)
    rows = rows[(np.logical_or.accumulate(is_backward, axis=1) & has_hit).any(axis=1)]
    for name, array in results.items():
        array[rows] = Status.OUT_OF_ORDER if name == "status" else np.nan
