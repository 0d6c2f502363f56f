"""What a vertex fit takes from a track fit: its first hits and, once the vertex is known, new perigees.

A track fit cannot distinguish a hole from a layer that lies before the particle's production, so its perigee
includes the scattering and energy loss of both. For a displaced vertex, that overestimates the errors.

The perigee of an electron is a central interval, which excludes the tails. The errors of a least-squares fit
are correct only for the mean and the covariance.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitkit.graph import Array
from fitkit.kalman.batch_arrays import Arrays
from fitkit.tracking.extrapolation import extrapolate_states
from fitkit.tracking.fitter import compute_electron_moments, fit_sample
from fitkit.tracking.geometry import compute_directions
from fitkit.tracking.layers import Perigee
from fitkit.tracking.symbolic.material_effects import is_electron
from fitkit.tracking.track_results import TrackResults
from fitkit.tracking.tracks import Tracks
from fitkit.tracking.vertices.kinematics import PERIGEE_SIZE


def refit_perigees(tracks: TrackResults, points: Array, arrays: Arrays) -> bool:
    """Update the "perigee" and "covariance" of `arrays` in place, for `tracks` that start at `points`.

    Returns whether any track has changed.
    """
    is_selected = np.zeros(len(points), dtype=bool)
    is_selected[_get_track_indices(tracks)[_find_upstream_holes(tracks, points)]] = True
    is_selected |= tracks.sample.has_mixture & is_electron(tracks.sample.arrays["mass"][:, 0])
    if not len(rows := np.flatnonzero(is_selected)):
        return False
    selection = tracks[rows] if isinstance(tracks, Tracks) else tracks
    values, factor = _compute_perigees(selection, _find_upstream_holes(selection, points[rows]))
    is_reached = np.isfinite(values[:, 0])
    rows, values, factor = rows[is_reached], values[is_reached], factor[is_reached]
    size = arrays["perigee"].shape[1]
    # count excludes an unmeasured q/p, so its placeholder is not overwritten.
    count = PERIGEE_SIZE - int(np.isnan(arrays["particle"][rows, 1]).any())
    arrays["perigee"][rows, :count] = values[:, :count]
    arrays["covariance"].reshape(-1, size, size)[rows, :count, :count] = (
        factor[:, :count] @ factor[:, :count].mT
    )
    return True


def locate_first_hits(tracks: TrackResults) -> Array:
    """Return x, y, z and a limiting radius for each track's first listed hit that the fit used, or NaN.

    The radius is that of the hit, for a track that moves outward through a barrel. From a larger radius, the
    particle would first have crossed the barrel inward, without a hit.
    """
    geometry, limits = tracks.detector.geometry, np.full((len(tracks.sample), 4), np.nan)
    value_counts = tracks.sample.value_counts.ravel() * ~tracks.outliers.ravel()
    rows = np.flatnonzero(value_counts)
    indices, first = np.unique(_get_track_indices(tracks).ravel()[rows], return_index=True)
    surfaces = tracks.surface_indices.ravel()[rows := rows[first]]
    if geometry.has_wires or (value_counts[rows] < 2).any():  # The other coordinate needs the smoother.
        x, y, z = tracks.positions.reshape(-1, 3)[rows].T
    else:
        x, y, z = geometry.compute_hit_positions(surfaces, tracks.hits.reshape(-1, 2)[rows]).T
    phi = tracks.perigee.values[indices, 2] if isinstance(tracks, Tracks) else tracks.perigee.values["phi"]
    is_in_barrel = geometry.is_cylinder[surfaces] | (np.abs(geometry.axes[surfaces, 2, 2]) < 0.5)
    is_outgoing = geometry.is_collider & is_in_barrel & (x * np.cos(phi) + y * np.sin(phi) > 0)
    limits[indices] = np.column_stack([x, y, z, np.where(is_outgoing, np.hypot(x, y), np.nan)])
    return limits


def _compute_perigees(tracks: TrackResults, is_upstream: NDArray[np.bool]) -> tuple[Array, Array]:
    """Return the mean and a covariance factor of each perigee, without the material of `is_upstream`."""
    sample = tracks.sample
    is_upstream = is_upstream.reshape(sample.arrays["hits"].shape[:2])
    results = fit_sample(sample, ["smoothed in frame"], tracks.outliers.reshape(*is_upstream.shape, 1))
    states = results["smoothed in frame"]
    states[is_upstream] = np.nan
    perigees = extrapolate_states(sample, Perigee(), states, results["scattering qop"])
    values, factors = (
        perigees["target values"],
        perigees["target factor"].reshape(len(sample), -1, PERIGEE_SIZE),
    )
    means, mixture_factors = compute_electron_moments(sample, is_upstream)
    has_mixture = np.isfinite(means.sum(axis=1) + mixture_factors.sum(axis=(1, 2)))
    values[has_mixture], factors[has_mixture] = means[has_mixture], mixture_factors[has_mixture]
    return values, factors


def _get_track_indices(tracks: TrackResults) -> Any:
    return tracks.track_indices if isinstance(tracks, Tracks) else np.zeros(len(tracks.hits), dtype=np.intp)


def _find_upstream_holes(tracks: TrackResults, points: Array) -> NDArray[np.bool]:
    """Return for each row of the hits whether it has no measurement and lies before the track's point."""
    mask: NDArray[np.bool] = np.isnan(tracks.hits[..., 0]) & np.isnan(tracks.hits[..., 1])
    if mask.any():
        loc0, loc1, phi, theta, _ = tracks.smoothed.values[mask].T
        positions = tracks.detector.geometry.compute_global_positions(
            tracks.surface_indices[mask], loc0, loc1
        )
        offsets = positions - points[_get_track_indices(tracks)[mask]]
        mask[mask] = np.vecdot(offsets, compute_directions(phi, theta)) < 0
    return mask
