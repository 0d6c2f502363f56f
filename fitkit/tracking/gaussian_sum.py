"""The Gaussian-sum filter, which gives the perigee of an electron that radiates.

The energy fraction z that an electron retains in t radiation lengths follows Bethe and Heitler: -ln z has a
gamma distribution of shape t / ln 2. Each layer splits every component of the state by a Gaussian mixture for
z. Similar components are then merged. A track fit reports the central 68% intervals of the result, and a
vertex fit uses its mean and covariance.
"""

import math
from typing import NamedTuple

import numpy as np
lazy from scipy.special import gammainc, ndtr

from fitkit.engine.recurrence import Batch
from fitkit.graph import Array
from fitkit.tracking.extrapolation import run_extrapolation
from fitkit.tracking.hit_sample import HitSample, gather_steps
from fitkit.tracking.layers import Perigee
from fitkit.tracking.mixture_filter import Mixture, MixtureFilter, compute_weights

#: The edges in -ln z of the intervals that the components for z represent.
_LOSS_EDGES = np.array([0, 0.003, 0.02, 0.07, 0.18, 0.4, 0.8, 1.6, np.inf])
_MAX_COMPONENTS = 12
#: The number of tracks whose mixtures fit in the CPU cache.
_TRACKS_PER_BLOCK = 256
_BISECTION_STEPS = 18


def compute_loss_mixture(radiation_lengths: Array) -> tuple[Array, Array, Array]:
    """Return the weights, means and variances, along a new last axis, of the Gaussian mixture for z.

    A component has the exact moments of its interval: E[zⁿ; -ln z < y] = P(c, (n + 1) y) / (n + 1)^c, where
    P is the regularised lower incomplete gamma function and c = t / ln 2.
    """
    shape = np.maximum(radiation_lengths, 1e-9)[..., None] / math.log(2)
    weights, first, second = (np.diff(gammainc(shape, n * _LOSS_EDGES)) / n**shape for n in (1, 2, 3))
    weights = np.maximum(weights, 1e-300)
    return weights, first / weights, np.maximum(second / weights - (first / weights) ** 2, 0)


class MixturePerigees(NamedTuple):
    """Per track: the mean and a covariance factor of the perigee, and its central 68% intervals."""

    means: Array
    factors: Array
    centers: Array
    half_widths: Array


def compute_mixture_perigees(batch: Batch, sample: HitSample, reference: Array) -> MixturePerigees:
    """Filter the tracks of `sample`, whose layers are in crossing order. A failed track has NaN."""
    perigees = MixturePerigees(*(np.empty((len(sample), *shape)) for shape in [(5,), (5, 5), (5,), (5,)]))
    for first in range(0, len(sample), _TRACKS_PER_BLOCK):
        block = slice(first, first + _TRACKS_PER_BLOCK)
        tracks = sample.select_tracks(block)
        with np.errstate(all="ignore"):
            mixture = _run_filter(MixtureFilter(batch, tracks, reference[block]), reference[block])
            summary = _summarise_perigee(batch, tracks, reference[block], mixture)
        for array, values in zip(perigees, summary, strict=True):
            array[block] = values
    return perigees


def _run_filter(mixture_filter: MixtureFilter, reference: Array) -> Mixture:
    """Return the mixture on the first layer."""
    means, covariances, costs = mixture_filter.initial_mixture
    mixture, count = Mixture(means, covariances[:, None], costs), len(reference)
    for layer in reversed(range(reference.shape[1])):
        lengths = mixture_filter.radiation_lengths[:, layer]
        weights, fractions, variances = compute_loss_mixture(lengths)
        # The linear model includes the mean fraction exp(-t), so the components are relative to it.
        scales, variances = fractions * np.exp(lengths)[..., None], variances * np.exp(2 * lengths)[..., None]
        reference_qop = np.nan_to_num(reference[:, layer, 4], nan=1.0)[:, None, None]
        deviations = mixture.means - mixture_filter.offsets[:, layer, None]
        qop = reference_qop + deviations @ mixture_filter.inverses[:, layer, 4, :, None]
        scattering = (scales * qop / reference_qop)[..., None] ** 2
        scattering = scattering * mixture_filter.scattering_variances[:, layer, None, None]
        qop_map = np.stack([scales, (scales - 1) * reference_qop], axis=3).repeat(qop.shape[1], axis=1)
        inputs = {
            "variances": np.concatenate([scattering, (variances * qop**2)[..., None]], 3).reshape(
                count, -1, 3
            ),
            "qop map": qop_map.reshape(count, -1, 2),
        }
        means, covariances = (x.repeat(weights.shape[2], axis=1) for x in mixture[:2])
        costs = (mixture.costs[..., None] - 2 * np.log(weights)).reshape(count, -1)
        mixture = _merge_components(
            mixture_filter.run_step(layer, Mixture(means, covariances, costs), inputs)
        )
    return mixture


def _merge_components(mixture: Mixture) -> Mixture:
    """Reduce `mixture` to _MAX_COMPONENTS clusters in q/p, each with the moments of its members.

    The next cluster centre is the component with the largest product of its weight and of its distance from
    the existing centres. The distance is ln(1 + the symmetric Kullback-Leibler divergence).
    """
    means, covariances, costs = mixture
    if costs.shape[1] <= _MAX_COMPONENTS:
        return mixture
    weights, tracks = compute_weights(costs) + 1e-100, np.arange(len(costs))
    qop, variance = means[..., 4].copy(), covariances[..., 24].copy()
    distances, clusters = np.full(costs.shape, 1e3), np.zeros(costs.shape, dtype=np.intp)
    for cluster in range(_MAX_COMPONENTS):
        centre = tracks, (weights * distances).argmax(axis=1)
        squares, centre_variance = (qop - qop[centre][:, None]) ** 2, variance[centre][:, None]
        new = np.log(0.5 * ((squares + variance) / centre_variance + (squares + centre_variance) / variance))
        clusters[new < distances], distances = cluster, np.minimum(new, distances)
    # The offset gives an empty cluster finite moments and a negligible weight.
    fractions = np.where(clusters[:, None] == np.arange(_MAX_COMPONENTS)[:, None], weights[:, None], 1e-200)
    totals = fractions.sum(axis=2)
    fractions /= totals[..., None]
    new_means = fractions @ means
    offsets = means - gather_steps(new_means, clusters)
    covariances += np.einsum("tki,tkj->tkij", offsets, offsets).reshape(covariances.shape)
    return Mixture(new_means, fractions @ covariances, -2 * np.log(totals))


def _factorise_covariances(covariances: Array) -> Array:
    """Return F with F Fᵀ = `covariances`, and NaN for a matrix that is not finite."""
    errors = np.sqrt(np.diagonal(covariances, 0, -2, -1))[..., None]
    correlations = covariances / errors / errors.mT
    is_finite = np.isfinite(correlations).all(axis=(-2, -1), keepdims=True)
    return np.asarray(errors * np.linalg.cholesky(np.where(is_finite, correlations, 0) + 1e-9 * np.eye(5)))


def _summarise_perigee(
    batch: Batch, sample: HitSample, reference: Array, mixture: Mixture
) -> MixturePerigees:
    """Extrapolate each component to the perigee, and compute the moments and quantiles of their sum."""
    shape, weights = mixture.costs.shape, compute_weights(mixture.costs)
    factors = _factorise_covariances(mixture.covariances.reshape(*shape, 5, 5)).reshape(*shape, 25)
    inputs = {"state": np.concatenate([reference[:, :1] + mixture.means, factors], axis=2)}
    inputs["surfaces"] = sample.build_inputs()["surfaces"][:, 0]
    values, factors = np.empty((*shape, 5)), np.empty((*shape, 25))
    run_extrapolation(batch, sample, Perigee(), inputs, {"target values": values, "target factor": factors})
    factors = factors.reshape(*shape, 5, 5)
    origins = gather_steps(values, weights.argmax(axis=1)[:, None])
    offsets, errors = values - origins, np.linalg.norm(factors, axis=3)
    offsets[..., 2] = _wrap_angle(offsets[..., 2])
    mean = np.vecmat(weights, offsets)[:, None]
    moments = factors @ factors.mT + (offsets - mean)[..., None] * (offsets - mean)[..., None, :]
    factor = _factorise_covariances(np.einsum("tk,tkij->tij", weights, moments))
    deviations = np.linalg.norm(factor, axis=2)
    # By Cantelli's inequality, both quantiles are within 2.4 standard deviations of the mean.
    bounds, levels = np.stack([mean, mean]), ndtr([-1, 1])[:, None, None, None]
    for k in range(_BISECTION_STEPS):
        probabilities = weights[:, None] @ ndtr((bounds - offsets) / errors)
        bounds += np.sign(levels - probabilities) * deviations[:, None] * 1.2 / 2**k
    means, centers = (origins + mean)[:, 0], (origins + bounds.mean(axis=0))[:, 0]
    means[:, 2], centers[:, 2] = _wrap_angle(means[:, 2]), _wrap_angle(centers[:, 2])
    return MixturePerigees(means, factor, centers, 0.5 * (bounds[1] - bounds[0])[:, 0])


def _wrap_angle(angle: Array) -> Array:
    return np.asarray((angle + np.pi) % (2 * np.pi) - np.pi)
