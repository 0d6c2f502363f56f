"""Conversion and validation of the arguments of `fit_vertices`."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError
from fitkit.estimates import Estimate
from fitkit.graph import Array
from fitkit.kalman.batch_arrays import Arrays
from fitkit.kalman.outliers import validate_outlier_chi2
from fitkit.kalman.state_estimates import States
from fitkit.tracking.detector import PION_MASS, Detector
from fitkit.tracking.identifiers import Identifiers, convert_identifiers
from fitkit.tracking.layers import Perigee, format_vector
from fitkit.tracking.row_groups import RowGroups
from fitkit.tracking.track_results import TrackResults
from fitkit.tracking.tracks import Perigees
from fitkit.tracking.vertices.kinematics import PERIGEE_SIZE
from fitkit.tracking.vertices.results import Vertices
from fitkit.tracking.vertices.sample import VertexSample, build_field_detector
from fitkit.tracking.vertices.track_refit import locate_first_hits

#: The default of `field`, for which None means that there is no field.
FIELD_OF_TRACKS: Any = sentinel("FIELD_OF_TRACKS")
_TRACK_TYPES = (States, TrackResults, Vertices, Estimate, tuple)


class _TrackSet(NamedTuple):
    """Perigees with or without a sixth value, the mass; and per track the mass and |charge|."""

    values: Array
    covariance: Array
    particle: Array


def build_sample(
    tracks: Any, vertex: Any, field: Any, mass: Any, charge: Any, *, points: dict[str, Any],
    parent_mass: Any, pointing: bool, collinear: bool, outlier_chi2: float | None,
) -> tuple[VertexSample, list[tuple[TrackResults, slice]]]:  # fmt: skip
    """Validate the arguments of `fit_vertices`, whose beam_spot and origin are in `points`.

    Returns the sample, and each track fit among `tracks` with its rows in the sample.
    """
    is_list = isinstance(tracks, list | tuple) and any(isinstance(x, _TRACK_TYPES) for x in tracks)
    sources = list(tracks) if is_list else [tracks]
    masses, charges = (
        _split_argument(x, name, len(sources), is_list) for x, name in ((mass, "mass"), (charge, "charge"))
    )
    fits = [x.get_tracks() if isinstance(x, Perigees) else x for x in sources]
    sets = list(map(_convert_tracks, fits, masses, charges, strict=True))
    labels = _convert_labels(vertex, [len(x.values) for x in sets], is_list)
    detector = _select_field(fits, field)
    arrays = _concatenate_tracks(sets)
    groups = RowGroups.create_from_column(labels)
    identifiers = groups.identifiers
    identifiers.flags.writeable = False
    for name, point in points.items():
        if point is not None:
            arrays[name.replace("_", " ")] = _convert_point(point, name, len(identifiers))
    if parent_mass is not None:
        parent_masses = _convert_magnitudes(parent_mass, "parent_mass", len(identifiers), "vertex")
        arrays["parent mass"] = parent_masses[:, None]
    if not isinstance(pointing, bool | np.bool) or (pointing and "origin" not in arrays):
        raise InputError(
            f"fit_vertices: pointing must be False, or True with the production point as origin, but got "
            f"pointing={pointing!r:.40} and origin={points['origin']!r:.40}."
        )
    ranges = itertools.pairwise(itertools.accumulate((len(x.values) for x in sets), initial=0))
    track_fits = [(x, slice(*k)) for x, k in zip(fits, ranges, strict=True) if isinstance(x, TrackResults)]
    if track_fits and detector.has_field and (np.diff(groups.offsets) == 2).any():  # two helices cross twice
        arrays["hit"] = np.full((len(labels), 4), np.nan)
        for track_fit, rows in track_fits:
            arrays["hit"][rows] = locate_first_hits(track_fit)
    sample = VertexSample(
        detector,
        arrays,
        identifiers,
        groups.order,
        groups.offsets,
        validate_outlier_chi2(outlier_chi2),
        bool(pointing),
        bool(collinear),
    )
    if not detector.has_field:
        _replace_unmeasured_momenta(sample)
    validate_constraints(sample)
    return sample, track_fits


def _split_argument(value: Any, name: str, count: int, is_list: bool) -> list[Any]:
    """Return the entry of the argument `name` for each of the `count` items of `tracks`."""
    if not (is_list and np.iterable(value)):
        return [value] * count
    if len(entries := list(value)) != count:
        raise InputError(
            f"fit_vertices: tracks is a list of {count} items, so {name} needs an entry for each, but has "
            f"{len(entries)}."
        )
    return entries


def _select_field(sources: list[Any], field: Any) -> Detector:
    """Return a detector with `field`, which defaults to that of the first fit among `sources`."""
    fields = [x.sample.detector.field for x in sources if isinstance(x, TrackResults | Vertices)]
    if field is FIELD_OF_TRACKS and not fields:
        raise InputError(
            "fit_vertices: these perigees do not record the magnetic field. Pass field=, such as (0, 0, 2) "
            "in tesla or None for straight tracks, or pass the result of fit_tracks as tracks."
        )
    detector = build_field_detector(fields[0] if field is FIELD_OF_TRACKS else field)
    uniform = detector.field
    for other in fields:
        if (
            isinstance(uniform, np.ndarray)
            and isinstance(other, np.ndarray)
            and not np.allclose(other, uniform)
        ):
            raise InputError(
                f"fit_vertices: the field is {format_vector(uniform)} T, but tracks were fitted in "
                f"{format_vector(other)} T. Omit field=, and fit all tracks in one field."
            )
    return detector


def _convert_labels(vertex: Any, lengths: list[int], is_list: bool) -> Identifiers:
    """Return the vertex identifier of each track, for track sets of `lengths`."""
    if vertex is None:
        if len(set(lengths)) > 1:
            raise InputError(
                f"fit_vertices: without vertex, row k of each item of tracks belongs to vertex k, but the "
                f"items have the lengths {lengths}. Pass vertex as a list with the identifiers for each item."
            )
        return np.tile(np.arange(lengths[0]), len(lengths)) if is_list else np.zeros(lengths[0], np.int64)
    parts = []
    for entry, length in zip(_split_argument(vertex, "vertex", len(lengths), is_list), lengths, strict=True):
        is_scalar = isinstance(entry, int | np.integer | str)
        parts.append(
            convert_identifiers(np.full(length, entry) if is_scalar else entry, "fit_vertices: vertex")
        )
        if len(parts[-1]) != length:
            raise InputError(
                f"fit_vertices: vertex needs an identifier for each of {length} tracks, but has "
                f"{len(parts[-1])}."
            )
    if len({part.dtype.kind for part in parts}) > 1:
        return convert_identifiers([x for part in parts for x in part.tolist()], "fit_vertices: vertex")
    return np.concatenate(parts)


def _convert_magnitudes(value: Any, name: str, count: int, unit: str) -> Array:
    array = convert_to_floats(value, f"fit_vertices: {name}")
    if array.shape not in ((), (count,)):
        raise InputError(
            f"fit_vertices: {name} must be a number, or one per {unit} ({count}), but has the shape "
            f"{array.shape}."
        )
    array = np.abs(array) if name == "charge" else array.copy()
    if (is_invalid := ~(np.isfinite(array) & (array >= 0))).any():
        raise InputError(
            f"fit_vertices: {name} must be finite and not negative, but has {array[is_invalid][0]}."
        )
    return np.broadcast_to(array, count)


def _extract_estimates(source: Any, names: tuple[str, ...], label: str) -> tuple[Array, Array]:
    """Return the values and covariances of `names`, from an estimate, an array of estimates or a pair."""
    if isinstance(source, States | Vertices | Estimate):
        if missing := [name for name in names if name not in source.names]:
            raise InputError(f"fit_vertices: {label} needs the values {list(names)}, but lacks {missing}.")
        values = np.array(list(source.values.values())) if isinstance(source, Estimate) else source.values
        covariance, columns = np.asarray(source.covariance), [source.names.index(name) for name in names]
        if tuple(source.names) == names:
            return values, covariance
        return values[..., columns], covariance[..., columns, :][..., columns]
    if not (isinstance(source, tuple | list) and len(source) == 2):
        raise InputError(
            f"fit_vertices: {label} must be estimates of {list(names)} or a pair (values, covariances), "
            f"but got {source!r:.60}."
        )
    values, covariance = (convert_to_floats(x, f"fit_vertices: {label}") for x in source)
    size = len(names)
    if values.shape[-1:] != (size,) or covariance.shape not in ((size, size), (*values.shape, size)):
        raise InputError(
            f"fit_vertices: the values and covariances of {label} must have the shapes (n, {size}) and "
            f"(n, {size}, {size}), but have {values.shape} and {covariance.shape}."
        )
    return values, np.broadcast_to(covariance, (*values.shape, size))


def _convert_tracks(source: Any, mass: Any, charge: Any) -> _TrackSet:
    if isinstance(source, Vertices):
        if mass is not None or charge is not None:
            raise InputError(
                "fit_vertices: a fitted vertex has its own mass and charge, so its entries of mass and "
                "charge must be None, as in mass=[None, 0.1396]. To fix its mass, fit it with parent_mass."
            )
        parent = source.parent
        return _TrackSet(
            parent.values, parent.covariance, np.stack([source.mass.value, abs(source.charge)], 1)
        )
    if isinstance(source, States | Estimate) and {"d0", "mass"} <= set(source.names):
        raise InputError("fit_vertices: pass the Vertices as tracks, since their .parent lacks the charge.")
    if isinstance(source, TrackResults):
        mass = source.mass if mass is None else mass
        charge = source.sample.arrays["charge"].squeeze() if charge is None else charge
        source = source.perigee
    values, covariance = _extract_estimates(source, Perigee.names, "tracks")
    if values.ndim > 2:
        raise InputError(
            f"fit_vertices: tracks must have a row per track, but has the shape {values.shape}. Flatten it, "
            "and pass the identifier of each track's vertex as vertex."
        )
    values, particle = np.atleast_2d(values), np.empty((values.size // PERIGEE_SIZE, 2))
    particle[:, 0] = _convert_magnitudes(PION_MASS if mass is None else mass, "mass", len(values), "track")
    particle[:, 1] = _convert_magnitudes(1 if charge is None else charge, "charge", len(values), "track")
    return _TrackSet(values, covariance.reshape(-1, PERIGEE_SIZE, PERIGEE_SIZE), particle)


def _concatenate_tracks(sets: list[_TrackSet]) -> Arrays:
    """Copy `sets` into one table. If any has an uncertain mass, the others get a mass of zero variance."""
    size, particle = max(x.values.shape[1] for x in sets), np.concatenate([x.particle for x in sets])
    values, covariance, end = np.empty((len(particle), size)), np.zeros((len(particle), size, size)), 0
    values[:, PERIGEE_SIZE:] = particle[:, :1]
    for tracks in sets:
        count, width = tracks.values.shape
        values[end : end + count, :width] = tracks.values
        covariance[end : end + count, :width, :width] = tracks.covariance
        end += count
    return {"perigee": values, "covariance": covariance.reshape(-1, size * size), "particle": particle}


def _convert_point(point: Any, name: str, count: int) -> Array:
    """Return x, y, z and the flattened covariance of the argument `name` for each of `count` vertices."""
    is_pair = isinstance(point, tuple | list) and len(point) == 2 and np.ndim(point[1]) >= 2
    if not (is_pair or isinstance(point, States | Vertices | Estimate)):
        if name == "beam_spot":
            raise InputError(
                f"fit_vertices: beam_spot must be an Estimate of x, y and z, or a pair of the center and its "
                f"3 × 3 covariance, but got {point!r:.60}."
            )
        point = point, np.zeros((3, 3))
    values, covariance = _extract_estimates(point, Vertices.names, name)
    if values.shape[:-1] not in ((), (1,), (count,)):
        raise InputError(
            f"fit_vertices: {name} must be one point, or one per vertex ({count}), but has the shape "
            f"{values.shape}. Index it with the row for each vertex."
        )
    table = np.hstack([values.reshape(-1, 3), covariance.reshape(-1, 9)])
    is_finite = np.isfinite(table).all(axis=1)
    if not isinstance(point, Vertices):
        matrices = table[is_finite, 3:].reshape(-1, 3, 3)
        tolerances = 1e-9 * np.trace(matrices, axis1=1, axis2=2)
        is_invalid = np.linalg.eigvalsh(matrices)[:, 0] < -np.abs(tolerances)
        is_invalid |= np.abs(matrices - matrices.mT).max(axis=(1, 2)) > np.abs(tolerances)
        if is_invalid.any() or (values.ndim == 1 and not is_finite.all()):
            raise InputError(
                f"fit_vertices: {name} needs finite values and a finite, symmetric, positive semi-definite "
                f"covariance, but got {point!r:.100}."
            )
    return np.broadcast_to(table, (count, 12))


def _replace_unmeasured_momenta(sample: VertexSample) -> None:
    """Give straight tracks without q/p an independent placeholder, and mark them by a NaN charge."""
    arrays, size = sample.arrays, sample.size
    is_unmeasured = np.isnan(arrays["perigee"][:, 4]) & np.isfinite(arrays["perigee"][:, 0])
    if sample.constraint_count and is_unmeasured.any():
        raise InputError(
            f"fit_vertices: parent_mass and pointing need momenta, but track {is_unmeasured.argmax()} has no "
            "qop. Without a field, pass momentum= to fit_tracks."
        )
    covariance = arrays["covariance"].reshape(-1, size, size)
    covariance[is_unmeasured, 4, :] = covariance[is_unmeasured, :, 4] = np.eye(size)[4]
    arrays["perigee"][is_unmeasured, 4], arrays["particle"][is_unmeasured, 1] = 1, np.nan


def validate_constraints(sample: VertexSample) -> None:
    if sample.is_collinear:
        has_pairs, has_mass = bool((sample.track_counts == 2).all()), "parent mass" in sample.arrays
        if not has_pairs or has_mass or not sample.detector.has_field:
            raise InputError(
                "fit_vertices: collinear=True needs two tracks per vertex, a field and parent_mass=None, "
                f"but got {np.unique(sample.track_counts).tolist()} tracks per vertex"
                f"{', no field' * (not sample.detector.has_field)}{', and a parent_mass' * has_mass}."
            )
    if sample.constraint_count and sample.outlier_chi2 is not None:
        raise InputError(
            "fit_vertices: outlier_chi2 cannot be combined with parent_mass, pointing or collinear, which "
            "need a fixed set of tracks. Select the tracks by the weights of an adaptive fit first."
        )
    if "parent mass" in sample.arrays:
        thresholds = np.bincount(sample.vertex_indices, sample.arrays["particle"][:, 0], len(sample))
        masses = sample.arrays["parent mass"][:, 0]
        # Skip the check for composite inputs: their fitted mass can exceed masses for single candidates.
        if sample.size == PERIGEE_SIZE and (is_forbidden := masses <= thresholds).any():
            index = is_forbidden.argmax()
            raise InputError(
                f"fit_vertices: parent_mass = {masses[index]:g} GeV must exceed the sum of the masses of the "
                f"tracks, which is {thresholds[index]:g} GeV for vertex {sample.identifiers[index].item()!r}."
            )
