"""The fit of a sample of tracks in chunks, with outlier rejection."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fitkit.engine.recurrence import Batch
from fitkit.estimates.validation import Mask
from fitkit.graph import Array
from fitkit.kalman.batch_arrays import Arrays, allocate_outputs
from fitkit.kalman.outliers import find_dominant_outliers
from fitkit.tracking.crossing_order import fit_crossed_layers
from fitkit.tracking.drift_sides import resolve_drift_sides
from fitkit.tracking.extrapolation import allocate_target_arrays
from fitkit.tracking.gaussian_sum import compute_mixture_perigees
from fitkit.tracking.hit_sample import HitSample, Indices, Results, Status, gather_steps
from fitkit.tracking.symbolic.material_effects import is_electron

_ORDER_OUTPUTS = ("reference", "step index")


def fit_sample(sample: HitSample, names: Sequence[str], outliers: Mask | None = None) -> dict[str, Any]:
    """Compute the per-layer outputs `names`, and each "status", "totals", "scattering qop" and "outliers".

    The first call, which has `outliers=None`, also computes the perigee.
    """
    results: Results = _allocate_results(sample, names)
    if outliers is not None:
        sample.map_chunks(_fit_chunk, {"outliers": outliers}, results)
        return results
    results |= allocate_target_arrays(len(sample)) | {"first qop": np.empty((len(sample), 3))}
    rejection = {"outliers": np.zeros((*sample.arrays["hits"].shape[:2], 1), dtype=bool)}
    sample.map_chunks(_fit_chunk, {}, results if sample.outlier_chi2 is None else results | rejection)
    return results | rejection


def _fit_chunk(batch: Batch, chunk: HitSample, inputs: Results, outputs: Results) -> HitSample:
    """Fill `outputs`, and return `chunk` with signed drift radii."""
    if "outliers" in outputs:
        max_chi2 = chunk.outlier_chi2
        outputs["outliers"][..., 0] = False if max_chi2 is None else _find_outliers(batch, chunk, max_chi2)
    results = {"outliers": np.zeros((len(chunk), chunk.step_count, 1), dtype=bool)} | inputs | outputs
    has_mixture = "target values" in outputs and chunk.has_mixture
    if has_mixture:
        results = _allocate_results(chunk, _ORDER_OUTPUTS) | results
    chunk = _fit_hits(batch, chunk, results["outliers"][..., 0], results)
    if has_mixture:
        _update_electron_perigees(
            batch, _order_tracks(chunk, results, _find_electrons(chunk, results)), results
        )
    return chunk


def _find_electrons(chunk: HitSample, results: Results) -> Indices:
    """Return the electrons whose curvature is fitted, in both views, and determines their scattering."""
    has_free_qop = is_electron(chunk.arrays["mass"][:, 0]) & (chunk.arrays["qop"][:, 0] == 0)
    is_measured = (results["first qop"][:, 2] == 0) & np.isnan(results["scattering qop"][:, 0])
    return np.flatnonzero(has_free_qop & is_measured)


def _update_electron_perigees(batch: Batch, fit: OrderedFit, results: Results) -> None:
    """Replace the perigee and "first qop" by the central intervals of the mixture, with its correlations."""
    _, factors, values, errors = compute_mixture_perigees(batch, fit.sample, fit.reference)
    factors = (factors * (errors / np.linalg.norm(factors, axis=2))[..., None]).reshape(-1, 25)
    is_finite = np.isfinite(values.sum(axis=1) + factors.sum(axis=1))
    outputs = {"target values": values, "target errors": errors, "target factor": factors}
    outputs["first qop"] = np.column_stack([values[:, 4], errors[:, 4], np.zeros(len(values))])
    for name, array in outputs.items():
        results[name][fit.rows[is_finite]] = array[is_finite]


def compute_electron_moments(sample: HitSample, is_excluded: Mask) -> tuple[Array, Array]:
    """Return the mean and a covariance factor of each perigee without the layers `is_excluded`.

    Both are NaN for a track to which the Gaussian-sum filter does not apply.
    """

    def process_chunk(batch: Batch, chunk: HitSample, inputs: Results, outputs: Results) -> None:
        chunk, results = _fit_crossing_order(batch, chunk)
        results["step index"][inputs["is excluded"]] = np.nan
        fit = _order_tracks(chunk, results, _find_electrons(chunk, results))
        perigees = compute_mixture_perigees(batch, fit.sample, fit.reference)
        outputs["moments"][:] = np.nan
        outputs["moments"][fit.rows] = np.hstack([perigees.means, perigees.factors.reshape(-1, 25)])

    moments = np.full((len(sample), 30), np.nan)
    if sample.has_mixture:
        sample.map_chunks(process_chunk, {"is excluded": is_excluded[..., None]}, {"moments": moments})
    return moments[:, :5], moments[:, 5:].reshape(-1, 5, 5)


def _fit_hits(batch: Batch, sample: HitSample, is_rejected: Mask, results: Results) -> HitSample:
    if sample.detector.geometry.has_wires:
        sample = resolve_drift_sides(batch, sample, is_rejected)
    fit_crossed_layers(batch, sample, is_rejected, {k: x for k, x in results.items() if k != "outliers"})
    return sample


class OrderedFit(NamedTuple):
    """The valid tracks `rows` of a chunk, with only their crossed layers, in order, and without outliers."""

    rows: Indices
    sample: HitSample
    reference: Array
    scattering_qop: Array


def fit_ordered_tracks(batch: Batch, chunk: HitSample) -> OrderedFit:
    """Fit the tracks of `chunk`, and return the input for further passes."""
    chunk, results = _fit_crossing_order(batch, chunk)
    return _order_tracks(chunk, results, np.flatnonzero(results["status"] == Status.VALID))


def _fit_crossing_order(batch: Batch, chunk: HitSample) -> tuple[HitSample, Results]:
    """Return `chunk` with signed drift radii, and the results that `_order_tracks` needs."""
    results: Results = _allocate_results(chunk, _ORDER_OUTPUTS) | {"first qop": np.empty((len(chunk), 3))}
    results["outliers"] = np.empty((len(chunk), chunk.step_count, 1), dtype=bool)
    return _fit_chunk(batch, chunk, {}, results), results


def _order_tracks(chunk: HitSample, results: Results, rows: Indices) -> OrderedFit:
    indices = results["step index"][rows, :, 0]
    steps = np.argsort(indices, axis=1)
    steps[np.isnan(np.take_along_axis(indices, steps, axis=1))] = -1
    sample = chunk.replace_hits(np.where(results["outliers"], np.nan, chunk.arrays["hits"]))
    reference = np.where(steps[..., None] < 0, np.nan, gather_steps(results["reference"][rows], steps))
    scattering_qop = results["scattering qop"][rows]
    return OrderedFit(rows, sample.select_tracks(rows).select_steps(steps), reference, scattering_qop)


def _allocate_results(sample: HitSample, names: Sequence[str]) -> Arrays:
    count, recurrences = len(sample), sample.recurrences
    results: dict[str, Any] = {"status": np.empty(count, dtype=np.int8)}
    results |= {"totals": np.empty((count, 2)), "scattering qop": np.empty((count, 1))}
    for name in names:
        results |= allocate_outputs(
            recurrences.find_recurrence(name), [name], *sample.arrays["hits"].shape[:2]
        )
    return results


def _run_trial_fit(batch: Batch, sample: HitSample, is_rejected: Mask) -> Arrays:
    results = _allocate_results(sample, ["unbiased chi2"])
    _fit_hits(batch, sample, is_rejected, results)
    return results


def _find_outliers(batch: Batch, sample: HitSample, max_chi2: float) -> Mask:
    """Reject each track's largest outlier and refit, as long as a degree of freedom remains."""
    value_counts = np.count_nonzero(~np.isnan(sample.arrays["hits"]), axis=2)
    layer_count = sample.step_count
    is_rejected = np.zeros(value_counts.shape, dtype=bool)
    rows = np.flatnonzero(sample.compute_input_status() == Status.VALID)
    while rows.size:
        active, rejected = sample.select_tracks(rows), is_rejected[rows]
        counts, trial = value_counts[rows] * ~rejected, _run_trial_fit(batch, active, rejected)
        can_remove = (counts > 0) & (
            counts.sum(axis=1, keepdims=True) - counts > active.arrays["unknown count"]
        )
        chi2: Array = np.where(counts > 0, trial["unbiased chi2"][..., 0], 0.0)
        # An outlier inflates the scattering estimate of a weakly bent track, so refit without the candidate.
        if (weak := np.flatnonzero(trial["scattering qop"][:, 0] > 0)).size:
            is_candidate = np.arange(layer_count) == np.nan_to_num(chi2[weak]).argmax(axis=1)[:, None]
            refit = _run_trial_fit(batch, active.select_tracks(weak), rejected[weak] | is_candidate)
            refit_chi2: Array = np.where(is_candidate, refit["unbiased chi2"][..., 0], 0.0)
            weak_chi2: Array = chi2[weak]
            chi2[weak] = np.fmax(weak_chi2, refit_chi2)
        is_outlier = find_dominant_outliers(chi2, max_chi2, layer_count) & can_remove
        if (failed := np.flatnonzero(trial["status"] > Status.UNDETERMINED)).size:
            arguments = active.select_tracks(failed), rejected[failed], can_remove[failed]
            is_outlier[failed] = _find_gross_outliers(batch, *arguments, max_chi2)
        is_rejected[rows] |= is_outlier
        rows = rows[is_outlier.any(axis=1)]
    return is_rejected


def _find_gross_outliers(
    batch: Batch, sample: HitSample, is_rejected: Mask, can_remove: Mask, max_chi2: float
) -> Mask:
    """For failed fits, mark the hit above `max_chi2` whose removal gives the lowest total chi-square."""
    layers, total_chi2 = np.arange(sample.step_count), np.full(is_rejected.shape, np.inf)
    for layer in layers[can_remove.any(axis=0)]:
        refit = _run_trial_fit(batch, sample, is_rejected | (layers == layer))
        is_compatible = refit["unbiased chi2"][:, layer, 0] <= max_chi2
        is_candidate = can_remove[:, layer] & (refit["status"] == Status.VALID) & ~is_compatible
        total_chi2[is_candidate, layer] = refit["totals"][is_candidate, 0]
    return np.asarray((layers == total_chi2.argmin(axis=1)[:, None]) & np.isfinite(total_chi2))
