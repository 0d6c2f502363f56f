"""The gradient and the Hessian of the tracks' chi-square by the alignment parameters.

With whitened hits, the residuals of a track change by B · a for corrections a. The track's own parameters,
which include its scattering angles, are eliminated by the smoother: half the Hessian is Bᵀ (1 - C) B, where C
is the covariance of the smoothed track between all of its hits. That is the Schur complement of the track's
block, in a time that is quadratic in the number of hits. Half the gradient is Bᵀ r, for smoothed residuals r.

B and C are evaluated on the unscattered trajectory from the first smoothed state. That state is uncorrelated
with r, so the gradient has no bias. A rigid motion of the detector maps this trajectory to another
unscattered one, so the fitted scattering angles give no spurious information on such a motion.
"""

import math
from typing import Any

import attrs
import numpy as np
lazy from scipy.sparse import bsr_array, csr_array

from fitkit.engine.recurrence import Batch
from fitkit.graph import Array
from fitkit.tracking.alignment.parameters import ParameterLayout, apply_corrections, compute_frames
from fitkit.tracking.chunk_fit import ChunkFit
from fitkit.tracking.fitter import fit_ordered_tracks
from fitkit.tracking.hit_sample import HitSample, Indices, Results
from fitkit.tracking.symbolic.alignment_terms import TERM_SHAPES

#: The sparse Hessians of this many tracks are held in memory until they are summed, in a fixed order.
_TRACKS_PER_BATCH = 16_384


def accumulate_normal_equations(
    sample: HitSample, layout: ParameterLayout, values: Array, half_hessian: Array
) -> tuple[Array, Array]:
    """Fit all tracks of `sample` in the detector that has the corrections `values`.

    Adds to the upper triangle of `half_hessian`. Returns half the gradient of the chi-square, and the totals:
    the chi-square, its degrees of freedom and the number of tracks used.
    """
    corrections, size = layout.scatter_values(values), len(layout)
    sample = attrs.evolve(sample, detector=apply_corrections(layout.detector, corrections))
    components = np.unique(layout.components)
    directions = compute_frames(layout.detector.geometry.axes, corrections)[1][:, components]
    # The index `size` collects the terms of the corrections that are not fitted.
    indices = layout.scatter_values(np.arange(size), size)[:, components]
    half_gradient, total_counts, parts = np.zeros(size), np.zeros(3), {}

    def process_chunk(batch: Batch, chunk: HitSample, inputs: Results, _: Results) -> None:
        surfaces, terms, totals = _linearise_tracks(batch, chunk)
        if len(surfaces):
            residuals, gradients, positions, *chain = terms
            moments = np.cross((positions - chunk.detector.geometry.centers[surfaces])[:, :, None], gradients)
            axes, is_shift = directions[surfaces].mT, components < 3
            derivatives: Any = np.where(is_shift, gradients @ axes, moments @ axes)
            jacobian = _build_jacobian(derivatives, indices[surfaces], size)
            weights = _compute_weights(*chain)
            hessian = (jacobian.T.tocsr() @ (weights @ jacobian)).tocoo()
            is_upper = hessian.row <= hessian.col
            entries = (hessian.row * size + hessian.col)[is_upper], hessian.data[is_upper]
            parts[inputs["index"][0]] = jacobian.T @ residuals.ravel(), entries, totals

    for first in range(0, len(sample), _TRACKS_PER_BATCH):
        tracks = sample.select_tracks(slice(first, first + _TRACKS_PER_BATCH))
        tracks.map_chunks(process_chunk, {"index": np.arange(len(tracks))}, {})
        for key in sorted(parts):
            gradient, entries, totals = parts.pop(key)
            half_gradient += gradient
            np.add.at(half_hessian.ravel(), *entries)
            total_counts += totals
    return half_gradient, total_counts


def _linearise_tracks(batch: Batch, sample: HitSample) -> tuple[Indices, list[Array], Array]:
    """Return the surface indices and the alignment terms of the valid tracks, and their totals."""
    fit = fit_ordered_tracks(batch, sample)
    shape, sizes = fit.reference.shape[:2], [math.prod(x) for x in TERM_SHAPES]
    outputs = {"alignment terms": np.empty((*shape, sum(sizes))), "totals": np.empty((shape[0], 2))}
    if shape[0]:
        # The linearisation replaces NaN by the state transported from the previous layer.
        fit.reference[:, 1:] = np.nan
        ChunkFit(batch, fit.sample).run_pass(fit.reference, outputs, scattering_qop=fit.scattering_qop)
    columns, totals = outputs.values()
    chi2, ndf = totals.T
    # A track with too few hits to reject one retains its outlier, so the whole track is excluded.
    is_accepted = (ndf > 0) & (chi2 < (sample.outlier_chi2 or np.inf) * np.maximum(ndf, 1))
    rows = np.flatnonzero(is_accepted & np.isfinite(columns.sum(axis=(1, 2))))
    terms = np.split(columns[rows], np.cumsum(sizes[:-1]), axis=2)
    terms = [x.reshape(*x.shape[:2], *term_shape) for x, term_shape in zip(terms, TERM_SHAPES, strict=True)]
    return fit.sample.surface_indices[rows], terms, np.append(totals[rows].sum(axis=0), len(rows))


def _build_jacobian(derivatives: Array, indices: Indices, size: int) -> csr_array:
    """Return B, with two rows per step, from the `derivatives` by the parameters `indices`."""
    columns = np.broadcast_to(indices[:, :, None], derivatives.shape)
    is_used = (columns < size) & (derivatives != 0)
    offsets = np.append(0, np.cumsum(is_used.sum(axis=3)))
    return csr_array((derivatives[is_used], columns[is_used], offsets), shape=(len(offsets) - 1, size))


def _compute_weights(hit_maps: Array, covariances: Array, transitions: Array) -> csr_array:
    """Return 1 - C, which has one block per track. See `build_alignment_terms` for the arguments."""
    count, step_count = hit_maps.shape[:2]
    # At step k, row j of `cross` is the covariance of hit value j with the state, for the hits up to step k.
    cross, blocks = covariances.reshape(count, -1, 5).copy(), np.zeros((count, *[2 * step_count] * 2))
    for k in range(step_count):
        earlier, rows = slice(2 * k + 2), slice(2 * k, 2 * k + 2)
        cross[:, : 2 * k] = cross[:, : 2 * k] @ transitions[:, k].mT
        blocks[:, rows, earlier] = product = -hit_maps[:, k] @ cross[:, earlier].mT
        blocks[:, earlier, rows] = product.mT
    blocks += np.eye(2 * step_count)
    return bsr_array((blocks, np.arange(count), np.arange(count + 1))).tocsr()
