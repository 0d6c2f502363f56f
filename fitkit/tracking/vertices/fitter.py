"""The iteration of a vertex fit to convergence, and the computation of the parent from its result."""

import enum
import functools
from typing import Any

import attrs
import numpy as np

from fitkit.graph import Array
from fitkit.kalman.batch_arrays import Arrays
from fitkit.tracking.geometry import compute_directions
from fitkit.tracking.vertices import decay_recurrences, vertex_recurrences
from fitkit.tracking.vertices.sample import TRACK_ARRAYS, Group, VertexSample
from fitkit.tracking.vertices.seeding import build_seed_recurrence

#: The iteration has converged when |step| / error < _TOLERANCE.
_TOLERANCE = 3e-3
_MAX_ITERATIONS = 100
#: From this iteration on, the step length is halved whenever the step reverses its direction.
_FIRST_DAMPED_ITERATION = 3
#: A vertex coordinate whose error exceeds _MAX_ERROR (mm) is undetermined.
_MAX_ERROR = 1e5
#: The maximum score difference between two crossings at which the second is also a candidate seed.
_MAX_AMBIGUOUS_SCORE = 30
#: Two solutions are ambiguous if -2 ln of their posterior ratio is below this, which is a ratio of 20.
_MIN_LOSS_DIFFERENCE = 6.0
#: Two solutions are distinct if they are more than this many errors apart.
_MIN_SEPARATION = 3.0
#: A vertex is beyond a hit if its distance exceeds this many errors of the vertex.
_MIN_DISTANCE_SIGNIFICANCE = 5.0
#: The temperature and the Cauchy flag of each iteration of an adaptive fit. The soft L1 loss comes first
#: because it is convex, which makes the result insensitive to the seed.
_ANNEALING = [(0, 0)] * 5 + [(0, 1)] * 4 + [(4, 0), (2, 0), (1, 0)]
_PARENT_OUTPUTS = ("parent", "parent factor", "parent step", "parent charge")


class Status(enum.IntEnum):
    VALID = 0
    INVALID_TRACK = 1
    INVALID_POINT = 2
    TOO_FEW_TRACKS = 3
    UNDETERMINED = 4
    NOT_CONVERGED = 5
    AMBIGUOUS = 6
    BEYOND_HITS = 7


STATUS_MESSAGES = (
    "",
    "a track is not finite or out of range, or its covariance is not positive semi-definite",
    "its row of beam_spot or origin is not finite",
    "it needs two compatible tracks, or one and a beam_spot",
    "the tracks are parallel, so they do not determine the position",
    "the iteration did not converge; for a photon conversion, pass collinear=True",
    "the two tracks cross twice, and both crossings fit; pass origin with pointing=True or, for a photon "
    "conversion, collinear=True",
    "the two tracks cross only beyond their hits, so they were not produced there",
)


class VertexFitter:
    """Runs the recurrences of `sample`."""

    def __init__(self, sample: VertexSample) -> None:
        self._sample, self._propagator = sample, sample.detector.propagator
        self._has_beam_spot = "beam spot" in sample.arrays
        self._annealing = [(1, 0)] if sample.outlier_chi2 is None else _ANNEALING
        is_adaptive = sample.outlier_chi2 is not None
        self._seeding = build_seed_recurrence(self._propagator, sample.size)
        self._filter = vertex_recurrences.build_filter(
            self._propagator, sample.size, self._has_beam_spot, is_adaptive, sample.is_collinear
        )
        self._update = vertex_recurrences.build_update(
            sample.size, sample.constraint_count, sample.is_collinear
        )
        self._get_parent_sum = functools.partial(
            decay_recurrences.build_parent_sum, sample.size, sample.is_collinear
        )
        self._columns = {
            name: len(self._filter.get_output(name))
            for name in ("factor", "totals", "conditional", "weights")
        }
        self._columns |= {"position": 3, "momenta": sample.size - 2}
        if sample.constraint_count:
            self._columns |= {"origin point": 3, "constraint chi2": 1}
            self._columns["projections"] = sample.constraint_count * sample.parent_size
            self._columns["track projections"] = sample.constraint_count * (sample.size - 2)
            self._columns["constrained factor"] = sample.parent_size**2

    def fit_sample(self) -> Arrays:
        """Return the result arrays, with NaN for each vertex whose "status" is not `Status.VALID`."""
        sample = self._sample
        results = sample.map_groups(self._fit_group, sample.arrays, self._columns | {"status": 1})
        is_invalid = results["status"][:, 0] != Status.VALID
        for name in self._columns if is_invalid.any() else ():
            results[name][is_invalid[sample.vertex_indices] if name in TRACK_ARRAYS else is_invalid] = np.nan
        return results

    def compute_parent(self, results: Arrays, name: str) -> Array:
        """Return the output `name` of `build_kinematics` for the fit `results`, followed by the charge."""
        recurrence = decay_recurrences.build_kinematics(self._propagator, self._sample.parent_size)

        def process_group(group: Group) -> None:
            group.arrays["step"] = np.zeros((group.shape[0], 3))
            self._add_origin(group)
            group.run_track_recurrence(self._get_parent_sum(), *_PARENT_OUTPUTS)
            arrays = group.arrays
            arrays["parent factor"] = arrays.get("constrained factor", arrays["parent factor"])
            if name == "parent track":  # its perigee refers to the z axis, not to the origin
                arrays["parent"][:, 7:] = arrays["parent factor"][:, 7 * self._sample.parent_size :] = 0
            group.run_single_step(recurrence, name)

        inputs = {k: x for k, x in self._sample.arrays.items() if k in ("particle", "origin")} | results
        columns = {name: len(recurrence.get_output(name)), "parent charge": 1}
        return np.hstack(list(self._sample.map_groups(process_group, inputs, columns).values()))

    def _add_origin(self, group: Group) -> None:
        origin = group.arrays.setdefault("origin", np.zeros((group.shape[0], 12)))
        group.arrays.setdefault("origin point", origin[:, :3].copy())

    def _fit_group(self, group: Group) -> None:
        """Fit from the most likely seed, and from other seeds where the result is poor."""
        inputs, (vertex_count, track_count) = attrs.evolve(group, arrays=dict(group.arrays)), group.shape
        on_beam_line, on_crossing = np.zeros((vertex_count, 3)), np.full((vertex_count, 3), np.nan)
        if self._has_beam_spot:
            on_beam_line[:, :2] = group.arrays["beam spot"][:, :2]
        heights = (
            np.sort(group.arrays["perigee"][..., 1]) if track_count > 2 else group.arrays["perigee"][..., 1]
        )
        on_beam_line[:, 2] = heights[:, track_count // 2]
        is_prompt = self._has_beam_spot or track_count == 1
        self._fit_from_seed(group, on_beam_line if is_prompt else on_crossing)

        def retry_fit(is_selected: Any, start: Array, penalty: Array) -> Any:
            """Keep the better of two fits. Return the indices at which they are ambiguous."""
            if not len(indices := np.flatnonzero(is_selected)):
                return indices
            retry = inputs.select_vertices(indices)
            self._fit_from_seed(retry, start[indices])
            shift = retry.arrays["position"] - group.arrays["position"][indices]
            with np.errstate(invalid="ignore"):
                increase = self._compute_loss(retry) + penalty[indices] - self._compute_loss(group)[indices]
            better = np.flatnonzero(increase < 0)
            group.assign_vertices(indices[better], retry.select_vertices(better), [*self._columns, "status"])
            factor = group.arrays["factor"][indices]
            is_distinct = np.vecdot(shift, shift) > _MIN_SEPARATION**2 * np.vecdot(factor, factor)
            return indices[is_distinct & (np.abs(increase) < _MIN_LOSS_DIFFERENCE)]

        other, loss = group.arrays["other crossing"], self._compute_loss(group)
        is_candidate = (other[:, 3] < _MAX_AMBIGUOUS_SCORE) & (loss + _MIN_LOSS_DIFFERENCE > other[:, 4])
        ambiguous = retry_fit(is_candidate & (track_count == 2 and not is_prompt), other[:, :3], other[:, 4])
        is_poor = group.arrays["status"][:, 0] >= Status.TOO_FEW_TRACKS
        if track_count > 2:  # the seed uses only two tracks, so it may be far from the vertex
            is_poor |= loss > 4 * track_count
        retry_fit(
            is_poor & (track_count > 1), on_crossing if is_prompt else on_beam_line, np.zeros(vertex_count)
        )
        group.arrays["status"][ambiguous] = Status.AMBIGUOUS

    def _compute_loss(self, group: Group) -> Array:
        """Return the chi-square, plus `outlier_chi2` for each rejected track; infinite for a failed fit."""
        chi2, weight_sum = group.arrays["totals"].T
        loss = chi2 + (self._sample.outlier_chi2 or 0) * (group.shape[1] - weight_sum)
        if self._sample.constraint_count:
            loss += group.arrays["constraint chi2"][:, 0]
        return np.asarray(np.where(group.arrays["status"][:, 0] == Status.VALID, loss, np.inf))

    def _fit_from_seed(self, group: Group, start: Array) -> None:
        """Fit from `start` or, where that is NaN, from a crossing of the first two tracks."""
        arrays = group.arrays
        seed = Group(group.batch, group.shared, arrays | {"start": start}, group.shape)
        for name in ("perigee", "covariance", "particle"):
            seed.arrays[f"first {name}"] = arrays[name][:, 0]
            seed.arrays[f"second {name}"] = arrays[name][:, min(1, group.shape[1] - 1)]
        seed.run_track_recurrence(self._seeding, *self._seeding.outputs)
        arrays |= {name: seed.arrays[name] for name in self._seeding.outputs}
        arrays["scale"] = np.ones((group.shape[0], 1))
        if self._sample.constraint_count:
            self._add_origin(group)
        with np.errstate(all="ignore"):
            self._iterate_group(group)
            arrays["status"] = self._classify_results(group)[:, None]

    def _iterate_group(self, group: Group) -> None:
        for iteration in range(len(self._annealing) + 1):
            self._run_iteration(group, iteration)
        active, indices = group, np.arange(group.shape[0])
        for iteration in range(len(self._annealing) + 1, _MAX_ITERATIONS):
            unconverged = np.flatnonzero(active.arrays["change"] > _TOLERANCE**2)
            if not len(unconverged):
                break
            active, indices = active.select_vertices(unconverged), indices[unconverged]
            self._run_iteration(active, iteration)
            group.assign_vertices(indices, active, [*self._columns, "change"])

    def _run_iteration(self, group: Group, iteration: int) -> None:
        sample, arrays = self._sample, group.arrays
        annealing = self._annealing[min(iteration, len(self._annealing) - 1)]
        group.shared = group.shared | {"annealing": np.array([[sample.outlier_chi2 or 0.0, *annealing]])}
        previous_step, outputs = arrays.get("step", np.zeros(3)), ["position", "momenta", "change"]
        group.run_track_recurrence(self._filter, "step", "factor", "totals", "conditional", "weights")
        if sample.constraint_count:
            group.run_track_recurrence(self._get_parent_sum(), *_PARENT_OUTPUTS)
            has_mass = "parent mass" in arrays
            constraints = decay_recurrences.build_constraints(
                self._propagator, sample.parent_size, has_mass, sample.has_pointing
            )
            group.run_single_step(constraints, *constraints.outputs)
            outputs.append("track projections")
        if iteration >= len(self._annealing) + _FIRST_DAMPED_ITERATION:
            is_reversed = np.vecdot(arrays["step"], previous_step)[:, None] < 0
            arrays["scale"] = np.where(
                is_reversed, 0.5 * arrays["scale"], np.minimum(1.2 * arrays["scale"], 1)
            )
        group.run_track_recurrence(self._update, *outputs)
        if sample.constraint_count:
            arrays["origin point"] = arrays["origin point"] + arrays["scale"] * arrays["origin step"]

    def _classify_results(self, group: Group) -> Array:
        arrays, status = group.arrays, np.zeros(group.shape[0])
        chi2, weight_sum = arrays["totals"].T
        if "hit" in arrays and group.shape[1] == 2:
            status[_is_beyond_all_hits(arrays)] = Status.BEYOND_HITS
        is_finite = np.isfinite(chi2 + arrays["position"] @ np.ones(3))
        status[~(is_finite & (arrays["change"][:, 0] <= _TOLERANCE**2))] = Status.NOT_CONVERGED
        status[np.vecdot(arrays["factor"], arrays["factor"]) > _MAX_ERROR**2] = Status.UNDETERMINED
        min_weight_sum = 0.5 if self._has_beam_spot else 1.5
        status[(weight_sum <= min_weight_sum) | (group.shape[1] < min_weight_sum)] = Status.TOO_FEW_TRACKS
        for name in arrays.keys() & {"beam spot", "origin"}:
            status[~np.isfinite(arrays[name]).all(axis=1)] = Status.INVALID_POINT
        status[arrays["is valid"][:, 0] == 0] = Status.INVALID_TRACK
        return status


def _is_beyond_all_hits(arrays: Arrays) -> Any:
    """Return whether each vertex is downstream or outside of every "hit", as a second crossing can be.

    The hit of one track does not suffice, since that may be the incoming track of a kink.
    """
    positions, hits, momenta = arrays["position"][:, None], arrays["hit"], arrays["momenta"]
    downstream = np.vecdot(positions - hits[..., :3], compute_directions(momenta[..., 0], momenta[..., 1]))
    outside = np.hypot(positions[..., 0], positions[..., 1]) - hits[..., 3]
    distances = np.fmax(downstream, outside).min(axis=1)
    return distances > _MIN_DISTANCE_SIGNIFICANCE * np.linalg.norm(arrays["factor"], axis=1)
