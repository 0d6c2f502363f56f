"""Tracks that are measured in a single view: all of their hits are on parallel strips.

The position and the slope along the strips keep their diffuse prior, and the fit determines the projection of
the track. In a field, that projection is a circle only if the strips are parallel to a uniform field.

With scattering, the hits depend on the unmeasured slope at second order, which the diffuse prior would let
the fit exploit. That dependence vanishes for a reference that is perpendicular to the strips, provided that
they are parallel or perpendicular to the z axis of the fit frame.
"""

import numpy as np

from fitkit.graph import Array
from fitkit.tracking.geometry import MAX_PARALLEL_SINE, are_parallel, compute_directions
from fitkit.tracking.hit_sample import HitSample


def find_single_view_strips(sample: HitSample) -> Array:
    """Return the strip direction in the fit frame of each single-view track without a prior, and else 0."""
    detector, directions = sample.detector, np.zeros((len(sample), 3))
    rows = np.flatnonzero(~(sample.value_counts == 2).any(axis=1))
    if not rows.size or "user prior" in sample.arrays or not isinstance(detector.field, np.ndarray):
        return directions
    indices, has_hit = sample.surface_indices[rows], sample.value_counts[rows] > 0
    strips = detector.geometry.compute_strip_directions(indices, ~np.isnan(sample.arrays["hits"][rows, :, 0]))
    first = strips[np.arange(len(rows)), has_hit.argmax(axis=1)]
    is_allowed = are_parallel(strips, first[:, None])
    if detector.has_field:
        is_allowed &= are_parallel(strips, detector.field / np.linalg.norm(detector.field))
        is_allowed &= np.isnan(detector.resolutions[indices]).any(axis=2)
    first = first @ detector.build_arrays(1.0)["rotation"].reshape(3, 3).T
    is_single_view = (is_allowed | ~has_hit).all(axis=1) & has_hit.any(axis=1)
    if detector.has_material:
        is_single_view &= np.abs(first[:, 2]) * np.hypot(first[:, 0], first[:, 1]) < MAX_PARALLEL_SINE
    directions[rows[is_single_view]] = first[is_single_view]
    return directions


def project_reference(reference: Array, strips: Array) -> Array:
    """Return `reference` with the direction of each track perpendicular to its entry of `strips`."""
    rows, projected = np.flatnonzero(strips.any(axis=1)), reference.copy()
    directions, strips = compute_directions(reference[rows, :, 2], reference[rows, :, 3]), strips[rows, None]
    x, y, z = np.moveaxis(directions - np.vecdot(directions, strips)[..., None] * strips, -1, 0)
    projected[rows, :, 2], projected[rows, :, 3] = np.arctan2(y, x), np.arctan2(np.hypot(x, y), z)
    return projected
