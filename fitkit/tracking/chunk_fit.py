"""The fit of one chunk of tracks: seeding, then linearisation, filter and smoother until convergence."""

import collections
import functools
from typing import Any

import attrs
import numpy as np

from fitkit.engine.recurrence import Batch, Recurrence, Stage
from fitkit.estimates.validation import Mask
from fitkit.graph import Array
from fitkit.kalman import batch_arrays
from fitkit.kalman.batch_arrays import Arrays, allocate_outputs, select_steps
from fitkit.kalman.prior import PRIOR_WEIGHT
from fitkit.tracking import weak_bending
from fitkit.tracking.extrapolation import TARGET_COLUMNS, compute_square_factors, run_extrapolation
from fitkit.tracking.hit_sample import HitSample, Status, find_flagged_tracks, gather_steps
from fitkit.tracking.layers import Perigee
from fitkit.tracking.single_view import find_single_view_strips, project_reference
from fitkit.tracking.symbolic.seeding import SEED_COLUMNS, SEED_IS_HELIX, SEED_LAYER

_UNDAMPED_PASSES, _MAX_PASSES = 6, 40
#: A fit has converged when a pass changes no state by more than this fraction of its error. The next pass
#: would change it by about 1% of that.
_TOLERANCE = 0.1
#: A relative momentum loss below this is negligible, even if it is evaluated at a wrong momentum.
_NEGLIGIBLE_LOSS = 0.02
#: The column counts of the per-track outputs that control the iteration; see `TrackRecurrences`.
_DIAGNOSTIC_COLUMNS = frozendict(
    {"change": 1, "first diffuse count": 1, "first factor": 25, "last qop": 2, "totals": 2}
)
_BEAM_LINE = Perigee()


class ChunkFit:
    """Fits a chunk of tracks, each with its own number of passes. `is_rejected` marks the excluded hits.

    The reference is the trajectory at which a pass is linearised. It has the shape (tracks, layers, 5), is in
    the fit frame, and is NaN on a layer that the track does not reach.
    """

    def __init__(self, batch: Batch, sample: HitSample, is_rejected: Mask | bool = False) -> None:
        self._batch, self._recurrences = batch, sample.recurrences
        self._track_count, self._layer_count = len(sample), sample.step_count
        hits, is_used = sample.arrays["hits"], np.ones((1, self._layer_count, 1))
        if np.any(is_rejected):
            is_used = np.where(is_rejected, 0.0, 1.0)[..., None]
            sample = sample.replace_hits(np.where(is_used, hits, np.nan))
        self._strips = find_single_view_strips(sample)
        self._is_single_view = find_flagged_tracks(self._strips != 0)
        if self._is_single_view.any():  # one position and one direction parameter are unmeasured
            unknown_count = sample.arrays["unknown count"] - 2 * self._is_single_view[:, None]
            sample = attrs.evolve(sample, arrays=sample.arrays | {"unknown count": unknown_count})
        self._sample, self._has_strip_hits = sample, (sample.value_counts == 1).any()
        self._has_hit = has_hit = sample.value_counts > 0
        middle_layer = 0.5 * (has_hit.argmax(axis=1) + self._layer_count - has_hit[:, ::-1].argmax(axis=1))
        self._inputs = sample.build_inputs() | {
            "all hits": hits,
            "is used": is_used,
            "middle layer": middle_layer[:, None],
        }
        # A diffuse prior has zeros for 5 entries of the mean and 10 of U, and then the variances.
        self._inputs["prior"] = np.hstack([np.zeros((1, 15)), self._inputs["diffuse sigmas"] ** 2])

    def fill_results(self, results: Arrays) -> None:
        """Fit the tracks, and fill "status", "totals", "scattering qop" and any pass or perigee outputs.

        "scattering qop" is the |q/p| on the last layer at which the scattering of a weakly bent track is
        evaluated. It is NaN for a track that uses its fitted q/p. "first qop" is q/p on the first layer
        reached, its error, and whether the track is measured in a single view. "perigee path" is the signed
        path length from that layer to the perigee.
        """
        status, scattering_qop = self._sample.compute_input_status(), results["scattering qop"]
        reference, scattering_qop[:] = self._compute_seed_reference(), np.nan
        excluded_names = {"status", "scattering qop", "first qop", "perigee path", *TARGET_COLUMNS}
        outputs = {"reference": np.empty_like(reference)} | self._allocate_diagnostics()
        outputs |= {name: array for name, array in results.items() if name not in excluded_names}
        is_undetermined = self._refine_reference(reference)
        self.run_pass(reference, outputs)
        if self._sample.detector.has_field and self._sample.prior is None:
            # Stereo strip hits can give a seed helix whose radius is too small to intersect the last layer.
            rows = np.flatnonzero(
                (status == Status.VALID) & self._has_hits_without_intersection(outputs["reference"])
            )
            self._restart_from_straight_line(reference, outputs, rows)
        if self._sample.iterate:
            is_valid = status == Status.VALID
            self._iterate_passes(reference, outputs, np.flatnonzero(is_valid & _is_unconverged(outputs)))
            if (rows := self._find_low_curvature_tracks(outputs, is_valid)).size:
                has_errors = self._refit_low_curvature_tracks(reference, outputs, rows, scattering_qop)
                status[rows[~has_errors]] = Status.UNKNOWN_MOMENTUM
        for failure, is_affected in self._classify_failures(outputs, is_undetermined):
            status[(status == Status.VALID) & is_affected] = failure
        if "first qop" in results:
            self._extrapolate_first_state(outputs, results)
        failed_rows = np.flatnonzero(status)
        for name in results.keys() - {"status"}:
            results[name][failed_rows] = np.nan
        results["status"][:] = status

    def fit_reference(self, start: Array | None = None) -> Array:
        """Return the smoothed states in the listed order, iterated from `start` or else from the seed."""
        reference = self._compute_seed_reference() if start is None else start
        outputs = {"reference": reference.copy(), **self._allocate_diagnostics()}
        self._iterate_passes(reference, outputs, np.arange(self._track_count))
        rows = np.flatnonzero(self._has_hits_without_intersection(outputs["reference"]))
        self._restart_from_straight_line(reference, outputs, rows)
        return outputs["reference"]

    def _allocate_diagnostics(self) -> Arrays:
        return {name: np.empty((self._track_count, size)) for name, size in _DIAGNOSTIC_COLUMNS.items()}

    def _restart_from_straight_line(self, reference: Array, outputs: Arrays, rows: Any) -> None:
        """Restart the iteration of `rows` from a straight line."""
        if rows.size:
            outputs["reference"][rows] = self._compute_seed_reference("straight seed")[rows]
            reference[rows] = np.nan
            self._iterate_passes(reference, outputs, rows)

    def compute_seed(self, name: str = "seed") -> Array:
        """Return the seed of each track: its prior, or the output `name` of the seed finder."""
        count, inputs = self._track_count, self._inputs
        name = "pixel seed" if name == "seed" and not self._has_strip_hits else name
        seed = np.empty((count, SEED_COLUMNS))
        self._batch.run_recurrence(
            self._recurrences.seed_finder, count, self._layer_count, inputs, {name: seed}
        )
        if (prior := self._sample.prior) is not None:
            has_diffuse_angle = (prior.weights[:, 2:4] < PRIOR_WEIGHT).any(axis=1, keepdims=True)
            uses_hits = ((seed[:, [SEED_IS_HELIX]] != 0) | has_diffuse_angle) & self._sample.iterate
            seed = np.where(uses_hits, seed, self.convert_prior("seed", inputs, np.zeros((count, 1, 5))))
        return seed

    def _compute_seed_reference(self, name: str = "seed") -> Array:
        """Return the initial reference, which is NaN beyond the layer of the seed."""
        count, seed = self._track_count, self.compute_seed(name)
        reference, steps = np.full((count, self._layer_count, 5), np.nan), int(seed[:, SEED_LAYER].max()) + 1
        inputs = select_steps(self._inputs | {"seed": seed, "path sign": -np.ones((1, 1))}, 0, steps)
        outputs = {"reference": reference[:, :steps]}
        self._batch.run_recurrence(self._recurrences.seed_propagation, count, steps, inputs, outputs)
        return reference

    def convert_prior(self, name: str, inputs: Arrays, reference: Array) -> Array:
        """Convert the user's prior to the output `name`: "seed", or the deviation's "prior (moments)"."""
        recurrence, inputs = self._recurrences.prior_conversion, inputs | {"reference": reference}
        outputs = allocate_outputs(recurrence, [name], len(reference), 1)
        self._batch.run_recurrence(recurrence, len(reference), 1, select_steps(inputs, 0, 1), outputs)
        return outputs[name][:, 0]

    def _refine_reference(self, reference: Array) -> Mask:
        """Update `reference` in place, and return the mask of the tracks with an undetermined parameter.

        An iterated fit takes one pass without errors. A single-pass fit is linearised at the filtered states,
        and each iteration here fixes one more of those.
        """
        if not self._sample.iterate:
            for _ in range(max(self._layer_count - 1, 1)):
                self.run_pass(reference, {"filtered reference": reference})
            return np.zeros(self._track_count, dtype=bool)
        outputs = {"reference": reference} | self._allocate_diagnostics()
        self.run_pass(reference, outputs)
        is_diffuse: Mask = outputs["first diffuse count"][:, 0] > 0
        return (
            is_diffuse & ~self._has_hits_without_intersection(reference) if is_diffuse.any() else is_diffuse
        )

    def _iterate_passes(
        self, reference: Array, outputs: Arrays, rows: Any, scattering_qop: Any = None
    ) -> None:
        """Repeat the pass for each of `rows`, at least once and until its change is below _TOLERANCE."""
        for iteration in range(_MAX_PASSES):
            if not rows.size:
                return
            old, new = reference[rows], outputs["reference"][rows]
            if iteration >= _UNDAMPED_PASSES:  # q/p sets the scattering, and this feedback can oscillate
                new[..., 4] = np.where(np.isnan(old[..., 4]), new[..., 4], (old[..., 4] + new[..., 4]) / 2)
            reference[rows], new_outputs = (
                new,
                {name: np.empty_like(x[: len(rows)]) for name, x in outputs.items()},
            )
            self.run_pass(new, new_outputs, rows, None if scattering_qop is None else scattering_qop[rows])
            for name, array in outputs.items():
                array[rows] = new_outputs[name]
            rows = rows[_is_unconverged(new_outputs)]

    def _find_low_curvature_tracks(self, outputs: Arrays, is_valid: Mask) -> Any:
        """Return the indices of the tracks whose fitted q/p is too uncertain to determine the scattering."""
        # Use qop at the last layer: at the first, a spurious near-stopping solution also has a small error.
        qop, error = outputs["last qop"].T
        is_insignificant = np.abs(qop) < weak_bending.MIN_SIGNIFICANCE * error
        rows = np.flatnonzero(is_valid & self._is_determined(outputs) & is_insignificant)
        if not rows.size:
            return rows
        run_filter = functools.partial(self._run_trial, outputs["reference"][rows], rows)
        return rows[weak_bending.is_sensitive_to_scattering(qop[rows], error[rows], run_filter)]

    def _refit_low_curvature_tracks(
        self, reference: Array, outputs: Arrays, rows: Any, scattering_qop: Array
    ) -> Mask:
        """Set `scattering_qop` for `rows` and refit them. Return the mask of those with reliable errors."""

        def has_energy_loss() -> Mask:
            return np.asarray(
                _compute_relative_qop(outputs["reference"][rows]).min(axis=1) < 1 - _NEGLIGIBLE_LOSS
            )

        run_filter = functools.partial(self._run_trial, outputs["reference"][rows], rows)
        scattering_qop[rows, 0], is_unmeasured = weak_bending.estimate_scattering_qop(
            run_filter, outputs["totals"][rows, 1]
        )
        has_errors: Mask = ~np.isnan(scattering_qop[rows, 0]) & ~(is_unmeasured & has_energy_loss())
        self._iterate_passes(reference, outputs, rows[has_errors], scattering_qop)
        return has_errors & ~(is_unmeasured & has_energy_loss())

    def _run_trial(self, reference: Array, rows: Any, scattering_qop: Array) -> weak_bending.Trial:
        """Filter `rows` with the scattering at `scattering_qop`, which is a scalar or one value per row."""
        outputs = {"last qop": np.empty((len(rows), 2)), "totals": np.empty((len(rows), 2))}
        outputs["cost"] = np.empty((len(rows), 1))
        self.run_pass(reference, outputs, rows, np.reshape(scattering_qop, (-1, 1)))
        (qop, error), (chi2, _), (cost,) = (array.T for array in outputs.values())
        return weak_bending.Trial(qop, error, chi2, cost)

    def run_pass(
        self, reference: Array, outputs: Arrays, rows: Any = slice(None), scattering_qop: Any = None
    ) -> None:
        """Linearise at `reference`, and run the recurrences that `outputs` require."""
        recurrences, shape = self._recurrences, (len(reference), self._layer_count)
        inputs = batch_arrays.select_series(self._inputs, rows)
        if self._is_single_view.any():
            reference = project_reference(reference, self._strips[rows])
        if scattering_qop is None:
            inputs["scattering qop"] = np.full((1, 1), np.nan)
        else:
            inputs["scattering qop"] = (scattering_qop * _compute_relative_qop(reference))[..., None]
        if "user prior" in inputs:
            inputs["prior"] = self.convert_prior("prior", inputs, reference)
        linearisation, information_filter, smoother = recurrences.stages
        requests = collections.defaultdict[Recurrence, Arrays](dict)
        for name, array in outputs.items():
            requests[recurrences.find_recurrence(name)][name] = array
        # With the path, all passes share one kernel of the linearisation.
        results = {"path": np.empty((*shape, 1))} | requests.pop(linearisation, {})
        stages = [Stage(linearisation, results, ["transitions"])]
        stages += [Stage(x, requests.pop(x)) for x in requests.keys() - recurrences.stages]
        if requests:
            results = allocate_outputs(information_filter, ["first state"], shape[0])
            results |= dict(sorted(requests[information_filter].items()))
            stages.append(Stage(information_filter, results, ["noise gains", "noise variances"], True))
            stages.append(Stage(smoother, dict(sorted(requests[smoother].items()))))
        self._batch.run_pipeline(stages, *shape, inputs | {"reference": reference})

    def _classify_failures(self, outputs: Arrays, is_undetermined: Mask) -> list[tuple[Status, Any]]:
        """Return each failure status with the mask of its tracks, the most specific status first."""
        has_failed = ~self._is_determined(outputs) | ~np.isfinite(outputs["totals"][:, 0])
        has_failed |= self._sample.iterate & _is_unconverged(outputs)
        has_unreached_hits = self._has_hits_without_intersection(outputs["reference"])
        may_be_along_field = (self._sample.detector.field_axis != 2) & (self._inputs["qop"][:, 0] == 0)
        return [
            (Status.ALONG_FIELD, may_be_along_field & (has_failed | has_unreached_hits)),
            (Status.UNDETERMINED, is_undetermined & (has_failed | has_unreached_hits)),
            (Status.UNREACHED, has_unreached_hits),
            (Status.NOT_CONVERGED, has_failed),
        ]

    def _is_determined(self, outputs: Arrays) -> Mask:
        return (outputs["first diffuse count"][:, 0] == 0) | self._is_single_view

    def _has_hits_without_intersection(self, reference: Array) -> Any:
        return find_flagged_tracks(np.isnan(reference[..., 0]) & self._has_hit)

    def _extrapolate_first_state(self, outputs: Arrays, results: Arrays) -> None:
        """Fill "first qop" and the perigee from the first layer that each track reaches."""
        reference, surfaces, factor = outputs["reference"], self._inputs["surfaces"], outputs["first factor"]
        if np.isnan(reference[:, 0, 0]).any():
            first = np.argmax(~np.isnan(reference[..., :1]), axis=1)
            reference, surfaces = gather_steps(reference, first), gather_steps(surfaces, first)
        if "side factor" in self._inputs:
            parts = [x.reshape(-1, 5, 5) for x in (factor, self._inputs["side factor"])]
            factor = compute_square_factors(np.concatenate(parts, axis=2)).reshape(-1, 25)
        qop_error = np.sqrt(np.einsum("ij,ij->i", factor[:, 20:], factor[:, 20:]))
        results["first qop"][:] = np.column_stack([reference[:, 0, 4], qop_error, self._is_single_view])
        inputs = {"state": np.hstack([reference[:, 0], factor])[:, None], "surfaces": surfaces[:, :1]}
        targets = {name: results[name][:, None] for name in TARGET_COLUMNS if name in results}
        targets |= {"path": results["perigee path"][:, None]}
        run_extrapolation(self._batch, self._sample, _BEAM_LINE, inputs, targets)


def _is_unconverged(outputs: Arrays) -> Mask:
    return outputs["change"][:, 0] > _TOLERANCE


def _get_last_qop(reference: Array) -> Array:
    """Return q/p on the last layer that each track reaches."""
    qop = reference[:, ::-1, 4]
    return np.asarray(qop[np.arange(len(qop)), np.argmax(~np.isnan(qop), axis=1)])


def _compute_relative_qop(reference: Array) -> Array:
    """Return q/p on each layer divided by q/p on the last. Energy loss makes this less than 1."""
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(reference[..., 4] / _get_last_qop(reference)[:, None], nan=1.0))
