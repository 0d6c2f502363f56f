"""Codecs for detectors, simulated hits and fitted tracks."""

from typing import Any

import numpy as np

from fitkit.data import Dataset
from fitkit.errors import InputError
from fitkit.graph import Array, Expression
from fitkit.storage.codec import OMITTED, Entry, FunctionCodec, Key, RecordCodec, validate_shape
from fitkit.storage.codecs.filters import decode_prior, encode_prior
from fitkit.storage.codecs.measurements import ESTIMATE_KEYS
from fitkit.tracking import (
    Alignment,
    Cylinder,
    Detector,
    Disc,
    FieldMap,
    Material,
    Perigee,
    Plane,
    Simulation,
    Wire,
)
from fitkit.tracking.hit_table import HitTable
from fitkit.tracking.layers import Surface, build_plane_axes
from fitkit.tracking.tracks import KalmanTrack, Tracks, fit_tracks


def _decode_plane(u: list[float], v: list[float], center: list[float], **options: Any) -> Plane:
    plane = Plane(center, u, v, **options)
    if np.allclose([u, v], plane.axes[:2], rtol=0, atol=1e-14):  # undo the rounding of a second normalisation
        plane.axes = build_plane_axes(u, v)
    return plane


def _decode_disc(center: list[float], axes: Array | None, **options: Any) -> Disc:
    disc = Disc(0, **options)
    return disc.replace_frame(center, disc.axes if axes is None else axes)


def _decode_cylinder(axes: Array | None, **options: Any) -> Cylinder:
    cylinder = Cylinder(**options)
    return cylinder if axes is None else cylinder.replace_frame(cylinder.center, axes)


def _decode_wire(axes: Array, **options: Any) -> Wire:
    wire = Wire(direction=axes[2], **options)
    return wire.replace_frame(wire.center, axes)


def _decode_detector(layers: list[Plane | Cylinder | Wire], field: Any, identifiers: Any) -> Detector:
    if identifiers is None:
        return Detector(layers, field)
    if len(set(identifiers)) != len(layers):
        raise InputError(
            f"'identifiers' must have {len(layers)} distinct values, one for each layer, but has "
            f"{len(set(identifiers))}."
        )
    return Detector(dict(zip(identifiers, layers, strict=True)), field)


def _decode_simulation(hits: Array | Dataset, states: Array, perigee: Array) -> Simulation:
    if isinstance(hits, Dataset):
        validate_shape((len(hits), 5), states=states)
    else:
        validate_shape((*perigee.shape[:-1], -1, 2), hits=hits)
        validate_shape((*hits.shape[:-1], 5), states=states)
    return Simulation(hits, states, perigee)


def _encode_hits(tracks: KalmanTrack | Tracks) -> Any:
    """Return the array of hits or, if the tracks have their own surfaces, a table of them."""
    sample = tracks.sample
    if "surface indices" not in sample.arrays:
        return sample.arrays["hits"]
    identifiers, surfaces = sample.detector.identifiers, sample.surface_indices[0]
    track_column = sample.track_indices[0]
    if isinstance(sample, HitTable):
        if len(np.unique(sample.layout.identifiers)) < len(sample):
            raise InputError("Tracks: the selection repeats a track. Save a selection of distinct tracks.")
        track_column = sample.layout.identifiers[track_column]
    columns = {"track": track_column, "surface": surfaces if identifiers is None else identifiers[surfaces]}
    return Dataset(columns | dict(zip(("loc0", "loc1"), sample.arrays["hits"][0].T, strict=True)))


def _encode_tracks(tracks: KalmanTrack | Tracks) -> Entry:
    """Encode the inputs of `tracks`, since most of their outputs are computed on demand."""
    order: Any = OMITTED
    if isinstance(tracks, Tracks) and (tracks.identifiers[1:] < tracks.identifiers[:-1]).any():
        sorted_indices = np.argsort(tracks.identifiers)  # a fit returns tracks sorted by identifier
        tracks, order = tracks[sorted_indices], np.argsort(sorted_indices).tolist()
    sample, arrays = tracks.sample, tracks.sample.arrays | {"errors": tracks.sample.errors}
    fixed_qop = {"qop": arrays["qop"][:, 0]} if arrays["qop"].any() else {}
    per_hit = {name: arrays[name] for name in ("errors", "correlations") if name in arrays}
    return Entry(
        type(tracks).__name__,
        detector=sample.detector,
        hits=_encode_hits(tracks),
        **{name: array[0] if len(array) == 1 else array for name, array in per_hit.items()},
        mass=tracks.mass,
        charge=arrays["charge"][:, 0] if (arrays["charge"] != 1).any() else OMITTED,
        outlier_chi2=sample.outlier_chi2,
        iterate=bool(sample.iterate),
        order=order,
        **(fixed_qop if sample.prior is None else encode_prior(sample.prior)),
    )


def _decode_tracks(
    detector: Detector,
    hits: Array | Dataset,
    errors: Array,
    mass: float | Array,
    outlier_chi2: float | None,
    iterate: bool,
    qop: Array | None = None,
    correlations: Array | None = None,
    charge: Array | None = None,
    order: list[int] | None = None,
    **prior: Any,
) -> Tracks:
    options: dict[str, Any] = {"outlier_chi2": outlier_chi2, "iterate": iterate}
    if correlations is None:
        options["errors"] = errors
    else:
        matrices = np.where(np.eye(2, dtype=bool), 1.0, correlations[..., None])
        options["covariance"] = matrices * errors[..., None] * errors[..., None, :]
    count = len(np.unique(hits["track"])) if isinstance(hits, Dataset) else len(hits)
    options["charge"] = 1.0 if charge is None else np.broadcast_to(charge, count)
    if qop is not None:
        qop = np.broadcast_to(qop, count)
        options["momentum"] = options["charge"] / np.abs(qop)
        options["charge"] = options["charge"] * np.where(qop < 0, -1, 1)
    options["prior"] = decode_prior(Surface.names, **prior) if prior else None
    tracks = fit_tracks(detector, hits, mass, **options)
    return tracks if order is None else tracks[np.array(order)]


def _decode_track(**arguments: Any) -> Any:
    (track,) = _TRACKS_CODEC.decode_object(
        arguments
    )  # the KalmanTrack constructor would reject an invalid track
    return track


_TRACKS_CODEC = FunctionCodec("Tracks", _decode_tracks, _encode_tracks, Tracks)
_LAYER_KEYS = frozendict(
    center=list[float],
    resolution=Any,
    material=Key(Material | None, default=None),
    stereo=Key(float, default=0.0),
)
#: The axes of a disc or a cylinder, if an alignment has rotated it.
_AXES_KEY = Key(
    Array | None, lambda x: None if (x.axes == np.eye(3)).all() else x.axes, default=None, shape=(3, 3)
)
_ENERGY_LOSS_KEYS = frozendict.fromkeys(
    ("density", "z_over_a", "excitation_energy"), Key(float, default=None)
)

CODECS = (
    RecordCodec("Material", Material, thickness=float, radiation_length=float, **_ENERGY_LOSS_KEYS),
    RecordCodec(
        "Simulation",
        Simulation,
        _decode_simulation,
        hits=Array | Dataset,
        states=Array,
        perigee=Key(Array, shape=("*tracks", 5)),
    ),
    RecordCodec(
        "Plane",
        Plane,
        _decode_plane,
        u=list[float],
        v=list[float],
        **_LAYER_KEYS,
        half_lengths=Key(list[float] | None, default=None),
    ),
    RecordCodec(
        "Disc", Disc, _decode_disc, inner_radius=float, outer_radius=float, **_LAYER_KEYS, axes=_AXES_KEY
    ),
    RecordCodec(
        "Cylinder",
        Cylinder,
        _decode_cylinder,
        radius=float,
        **_LAYER_KEYS,
        half_length=Key(float | None, default=None),
        axes=_AXES_KEY,
    ),
    RecordCodec(
        "Wire",
        Wire,
        _decode_wire,
        axes=Key(Array, shape=(3, 3)),
        **{name: key for name, key in _LAYER_KEYS.items() if name != "stereo"},
        cell_radius=Key(float | None, default=None),
        half_length=Key(float | None, default=None),
    ),
    RecordCodec("Perigee", Perigee, center=list[float]),
    RecordCodec("FieldMap", FieldMap, x=Array, y=Array, z=Array, values=Array),
    RecordCodec(
        "Detector",
        Detector,
        _decode_detector,
        layers=list[Plane | Cylinder | Wire],
        field=Array | list[Expression] | FieldMap,
        identifiers=Key(list[int | str] | None, default=None),
    ),
    RecordCodec(
        "Alignment",
        Alignment,
        **ESTIMATE_KEYS,
        detector=Detector,
        weak_modes=dict[str, dict[str, float]],
        chi2=float,
        ndf=int,
        track_count=int,
        pass_count=int,
        converged=bool,
    ),
    _TRACKS_CODEC,
    FunctionCodec("KalmanTrack", _decode_track, _encode_tracks, KalmanTrack),
)
