"""The left-right ambiguity of wire hits: the signs of the drift radii with the lowest chi-square.

A first fit takes each hit at its wire, with the drift radius as its error. A beam search, linearised at that
fit, then tries both signs of every hit. The fit and the search are repeated until the signs are stable.
The other combinations of signs, weighted by their likelihood, add to the covariance of the perigee.
"""

import attrs
import numpy as np

from fitkit.engine.recurrence import Batch
from fitkit.estimates.validation import Mask
from fitkit.graph import Array
from fitkit.tracking.chunk_fit import ChunkFit
from fitkit.tracking.extrapolation import compute_square_factors
from fitkit.tracking.hit_sample import HitSample, Status, gather_steps
from fitkit.tracking.mixture_filter import Mixture, MixtureFilter, compute_weights

#: The number of sign combinations that are retained. The first five hits alone allow 32 of equal chi-square.
_BEAM_WIDTH = 64
_MAX_SEARCHES = 4


def resolve_drift_sides(batch: Batch, sample: HitSample, is_rejected: Mask) -> HitSample:
    """Return `sample` with signed drift radii and a "side factor". A rejected hit gets the track's side."""
    is_wire, hits = sample.detector.geometry.is_wire[sample.surface_indices], sample.arrays["hits"].copy()
    rows = np.flatnonzero(sample.compute_input_status() == Status.VALID)
    if not rows.size:
        return sample
    radii = np.where(is_wire, np.abs(hits[..., 0]), np.nan)
    hits[..., 0] = np.where(np.isfinite(radii), 0, hits[..., 0])
    errors = np.hypot(sample.arrays["errors"], np.nan_to_num(radii, posinf=0)[..., None] * [1, 0])
    current = attrs.evolve(sample, arrays=sample.arrays | {"hits": hits, "errors": errors}, iterate=True)
    is_missing = np.where(is_rejected[..., None], np.nan, 0.0)
    reference: Array | None = None
    side_factors = np.zeros((len(sample), 25))
    for _ in range(_MAX_SEARCHES):
        reference = ChunkFit(batch, current.select_tracks(rows), is_rejected[rows]).fit_reference(reference)
        current, previous = sample.replace_hits(hits), hits[rows, :, 0]
        centred = hits + is_missing
        centred[np.isfinite(radii), 0] *= 0
        selection = sample.replace_hits(centred).select_tracks(rows)
        signs, side_factors[rows] = _search_signs(batch, selection, reference, radii[rows])
        signs = np.where(is_rejected[rows], np.copysign(1, reference[..., 0]), signs)
        hits[rows, :, 0] = np.where(is_wire[rows], signs * radii[rows], previous)
        has_changed = (np.abs(hits[rows, :, 0] - previous) > 0).any(axis=1)
        if not has_changed.any():
            break
        rows, reference = rows[has_changed], reference[has_changed]
    return attrs.evolve(current, arrays=current.arrays | {"side factor": side_factors})


def _search_signs(batch: Batch, sample: HitSample, reference: Array, radii: Array) -> tuple[Array, Array]:
    """Return the best signs of the `radii`, and the "side factor".

    `radii` are NaN except on wires, and `sample` has 0 in their place.
    """
    mixture_filter = MixtureFilter(batch, sample, reference)
    mixture, selections = mixture_filter.initial_mixture, []
    for layer in reversed(range(sample.step_count)):
        # Components 2 k and 2 k + 1 are the two sides for component k of the previous step.
        means, costs = mixture.means.repeat(2, axis=1), mixture.costs.repeat(2, axis=1)
        drifts = np.nan_to_num(radii[:, layer, None]) * np.resize([1, -1], costs.shape[1])
        costs[np.isnan(radii[:, layer] + mixture_filter.residuals[:, layer, 0]), 1::2] = np.inf
        means, covariances, costs = mixture_filter.run_step(
            layer, Mixture(means, mixture.covariances, costs), {"drift": drifts[..., None]}
        )
        width = min(_BEAM_WIDTH, costs.shape[1])
        selections.append(np.argpartition(costs, width - 1, axis=1)[:, :width].astype(np.int16))
        costs = np.take_along_axis(costs, selections[-1], axis=1)
        mixture = Mixture(gather_steps(means, selections[-1]), covariances, costs)
    costs = mixture.costs + _compute_prior_costs(batch, sample, reference, mixture)
    best, signs = np.argmin(costs, axis=1), []
    states = _apply_deviations(sample, reference[:, :1], mixture.means)
    with np.errstate(invalid="ignore"):
        offsets = states - gather_steps(states, best[:, None])
        # The means exclude a prior, so their offsets would overestimate the covariance of a fit with one.
        offsets *= np.sqrt(compute_weights(costs))[..., None] * (sample.prior is None)
    factors = compute_square_factors(np.pad(offsets, [(0, 0), (0, 5), (0, 0)]).mT)
    for selection in reversed(selections):
        best, side = np.divmod(selection[np.arange(len(best)), best], 2)
        signs.append(1.0 - 2 * side)
    return np.column_stack(signs), factors.reshape(-1, 25)


def _apply_deviations(sample: HitSample, reference: Array, deviations: Array) -> Array:
    """Add the `deviations` in terms of cot θ and q/pT, in which the hits are nearly linear.

    Other sides of stereo wires can change θ by a radian, where a step in θ itself is far too short.
    """
    states, (theta, qop) = reference + deviations, np.moveaxis(reference[..., 3:], -1, 0)
    with np.errstate(all="ignore"):
        states[..., 3] = np.arctan2(1, 1 / np.tan(theta) - deviations[..., 3] / np.sin(theta) ** 2)
        qopt = (states[..., 4] - qop * deviations[..., 3] / np.tan(theta)) / np.sin(theta)
    is_fitted = (sample.arrays["qop"] == 0) & sample.detector.has_field & (sample.detector.field_axis == 2)
    states[..., 4] = np.where(is_fitted, qopt * np.sin(states[..., 3]), states[..., 4])
    return np.asarray(states)


def _compute_prior_costs(
    batch: Batch, sample: HitSample, reference: Array, mixture: Mixture
) -> Array | float:
    """Return the chi-square between each component on the first layer and the user's prior, if any."""
    if sample.prior is None:
        return 0.0
    prior = ChunkFit(batch, sample).convert_prior("prior moments", sample.build_inputs(), reference)
    offsets = mixture.means - prior[:, None, :5]
    covariances = np.nan_to_num(mixture.covariances + prior[:, 5:]).reshape(-1, 5, 5) + 1e-30 * np.eye(5)
    return np.asarray(np.vecdot(offsets @ np.linalg.inv(covariances), offsets))
