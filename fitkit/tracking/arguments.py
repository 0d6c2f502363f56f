"""Validation of the arguments of a track fit."""

from typing import Any

import numpy as np

from fitkit.engine.floats import convert_to_floats, get_column_names
from fitkit.errors import InputError
from fitkit.estimates.covariance import set_read_only
from fitkit.graph import Array
from fitkit.kalman.batch_arrays import Arrays
from fitkit.kalman.outliers import validate_outlier_chi2
from fitkit.kalman.prior import Prior, parse_prior
from fitkit.tracking.detector import PION_MASS, Detector
from fitkit.tracking.hit_sample import HitSample
from fitkit.tracking.hit_table import HitTable, read_table, read_track_column
from fitkit.tracking.layers import Surface
from fitkit.tracking.row_groups import RowGroups


def build_sample(
    detector: Detector,
    hits: Any,
    mass: Any = PION_MASS,
    *,
    momentum: Any = None,
    charge: Any = None,
    errors: Any = None,
    covariance: Any = None,
    prior: Any = None,
    outlier_chi2: float | None = None,
    iterate: bool = True,
    is_single: bool = False,
) -> HitSample:
    """Validate the arguments of `fit_tracks` or, with `is_single`, of `KalmanTrack`."""
    if not isinstance(detector, Detector):
        raise InputError(f"The track fit's detector must be a Detector, but got {detector!r:.60}.")
    layout: RowGroups | None = None
    if {"surface", "track"}.intersection(get_column_names(hits)) or detector.identifiers is not None:
        layout, arrays = read_table(detector, hits, is_single)
        mass, momentum, charge = (
            read_track_column(hits, x, layout) if isinstance(x, str) else x for x in (mass, momentum, charge)
        )
        track_count, shape = len(layout.identifiers), arrays["hits"].shape[1:]
    else:
        values = _parse_hit_array(detector, hits, is_single)
        arrays = {"hits": np.array(values, ndmin=3, order="C")}
        track_count, shape = len(arrays["hits"]), values.shape
    if layout is None or errors is not None or covariance is not None:
        arrays |= _parse_hit_errors(detector.resolutions, errors, covariance, shape)
    arrays = {name: set_read_only(array) for name, array in arrays.items()}
    arrays |= _parse_particles(detector, mass, momentum, charge, track_count, has_prior=prior is not None)
    parameter_count = 4 + (detector.has_field and momentum is None)
    arrays["unknown count"] = np.array([[parameter_count]], dtype=float)
    if prior is not None:
        prior = _parse_track_prior(prior, track_count)
        arrays["user prior"] = prior.pack_array()
        arrays["unknown count"] = 1.0 * prior.diffuse_mask[:, :parameter_count].sum(axis=1, keepdims=True)
        is_qop_fitted = detector.has_field & prior.factor[:, 4].any(axis=1, keepdims=True)
        arrays["qop"] = np.where(is_qop_fitted, 0.0, prior.mean[:, 4:])
    if not iterate and (prior is None or prior.is_diffuse):
        raise InputError(
            "iterate=False linearises at the prior. Pass a complete prior, with finite variances, not "
            f"{'prior=None' if prior is None else 'a diffuse one'}."
        )
    arguments = detector, arrays, validate_outlier_chi2(outlier_chi2), iterate
    return HitSample(*arguments) if layout is None else HitTable(*arguments, layout)


def _parse_hit_array(detector: Detector, hits: Any, is_single: bool) -> Array:
    values = convert_to_floats(hits, "The hits")
    if values.ndim != 3 - is_single or values.shape[-2:] != (len(detector), 2):
        raise InputError(
            f"hits has the shape {values.shape}, but the detector needs ({len(detector)}, 2) for KalmanTrack "
            f"and (tracks, {len(detector)}, 2) for fit_tracks, or a table with the columns track, surface, "
            "loc0 and loc1. Use NaN for holes, for passive layers and for the second value of a strip."
        )
    return values


def _parse_hit_errors(resolutions: Array, errors: Any, covariance: Any, shape: tuple[int, ...]) -> Arrays:
    """Return the "errors" and any "correlations" of hits that have `shape`."""
    shapes, arrays = [shape[k:] for k in range(len(shape) + 1)], {}
    if covariance is None:
        sigmas = resolutions if errors is None else convert_to_floats(errors, "The errors of the hits")
        if sigmas.shape not in shapes:
            raise InputError(f"errors has the shape {sigmas.shape}, but must broadcast to hits of {shape}.")
    elif errors is not None:
        raise InputError("errors and covariance both specify the hit errors. Pass only one of them.")
    else:
        matrices = convert_to_floats(covariance, "The covariance of the hits")
        if matrices.shape[-1:] != (2,) or matrices.shape[:-1] not in shapes[:-1]:
            raise InputError(
                f"covariance has the shape {matrices.shape}, but needs (2, 2), or {(*shape, 2)} for one "
                "matrix per hit."
            )
        sigmas, arrays["correlations"] = _split_covariance(matrices)
    arrays["errors"] = np.broadcast_to(sigmas, sigmas.shape or (2,))
    return {
        name: np.array(x if x.ndim > 1 else np.broadcast_to(x, (shape[-2], len(x))), ndmin=3, order="C")
        for name, x in arrays.items()
    }


def _split_covariance(matrices: Array) -> tuple[Array, Array]:
    """Return the errors and the correlation. The errors of a matrix that is not positive definite are NaN."""
    with np.errstate(all="ignore"):
        sigmas = np.sqrt(np.diagonal(matrices, 0, -2, -1))
        scale = sigmas[..., :1] * sigmas[..., 1:]
        upper, lower = matrices[..., 0, 1:] / scale, matrices[..., 1, :1] / scale
        is_strip = ~((scale > 0) & (scale < np.inf))
        is_valid = is_strip | (np.abs(upper) < 1) & (np.abs(upper - lower) < 1e-6)
    return np.where(is_valid, sigmas, np.nan), np.where(is_valid & ~is_strip, upper, 0.0)


def _parse_track_prior(value: Any, track_count: int) -> Prior:
    """Parse a prior. On the z axis, where φ is undefined, the error of θ applies to both slopes."""
    prior = parse_prior(value, Surface.names, np.zeros(5), track_count)
    on_axis = (np.abs(np.sin(prior.mean[:, 3])) < 1e-12) & prior.factor[:, 3].any(axis=1)
    if not on_axis.any():
        return prior
    mean, factor, weights = (np.repeat(part, len(on_axis) // len(part), axis=0) for part in prior)
    factor[on_axis, 2] = 0
    covariance = factor @ np.swapaxes(factor, 1, 2)
    # At θ = 1e-3 σ(θ), a transverse error of σ(θ) corresponds to σ(φ) = 1e3.
    mean[on_axis, 3] += 1e-3 * np.sqrt(covariance[on_axis, 3, 3]) * np.cos(mean[on_axis, 3])
    covariance[on_axis, 2, 2], weights[on_axis, 2] = 1e3**2, weights[on_axis, 3]
    np.einsum("kii->ki", covariance)[weights < 1] = np.inf
    return parse_prior((mean, covariance), Surface.names, np.zeros(5), track_count)


def _parse_particles(
    detector: Detector, mass: Any, momentum: Any, charge: Any, count: int, *, has_prior: bool
) -> Arrays:
    """Return the "mass", the "charge" and the "qop", and the "diffuse sigmas" that go with a fixed q/p."""
    masses, charges = (
        _parse_per_track(mass, "mass", count),
        _parse_per_track(1 if charge is None else charge, "charge", count),
    )
    if not (np.isfinite(charges) & (charges != 0)).all():
        raise InputError(f"charge must be finite and not zero, in units of e, but got {charge!r:.60}.")
    diffuse_sigmas = detector.build_arrays(masses)["diffuse sigmas"]
    arrays = {"mass": masses, "charge": np.abs(charges), "qop": np.zeros((1, 1))}
    if momentum is None:
        if not (detector.has_field or has_prior) and any(layer.material for layer in detector.layers):
            raise InputError(
                "The detector has material but no field to measure the momentum. Pass momentum=."
            )
        return arrays
    if has_prior:
        raise InputError("momentum and prior both specify q/p. Pass only one of them.")
    if detector.has_field and charge is None:
        raise InputError(
            "momentum fixes q/p, whose sign matters in a field, but charge=None. Pass charge=, or omit "
            "momentum=."
        )
    momenta = _parse_per_track(momentum, "momentum", count)
    if np.ndim(momentum) == 0 and not momenta > 0:
        raise InputError(f"momentum must be a positive number, or one per track, but got {momentum!r:.60}.")
    arrays["qop"] = charges / np.where(momenta > 0, momenta, np.nan)
    return arrays | {"diffuse sigmas": diffuse_sigmas * [1, 1, 1, 1, 0]}


def _parse_per_track(value: Any, name: str, count: int) -> Array:
    values = convert_to_floats(value, name)
    if values.shape not in ((), (count,)):
        raise InputError(
            f"{name} must be a number, or one per track ({count}), but has the shape {values.shape}."
        )
    return np.array(values).reshape(-1, 1)
