"""The codec of fitted vertices. It saves the input, and loading repeats the fit."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fitkit.errors import InputError
from fitkit.graph import Array, Expression
from fitkit.kalman.outliers import validate_outlier_chi2
from fitkit.storage.codec import Key, RecordCodec
from fitkit.tracking import FieldMap, Vertices
from fitkit.tracking.identifiers import convert_identifiers
from fitkit.tracking.vertices.arguments import validate_constraints
from fitkit.tracking.vertices.sample import VertexSample, build_field_detector


def _decode_vertices(
    perigees: Array, covariances: Array, masses: Array, charges: Array, vertex_indices: Array,
    identifiers: list[int | str], field: Any, beam_spots: Array | None, origins: Array | None,
    parent_masses: Array | None, pointing: bool, collinear: bool, outlier_chi2: float | None,
    first_hits: Array | None,
) -> Vertices:  # fmt: skip
    size, (distinct, counts) = perigees.shape[1], np.unique_counts(vertex_indices)
    if size not in (5, 6):
        raise InputError(f"'perigees' must have 5 or 6 columns, but has {size}.")
    if not np.array_equal(np.sort(distinct), np.arange(len(identifiers))):
        raise InputError(
            f"'vertex_indices' must have each index below {len(identifiers)}, and no other value."
        )
    if pointing and origins is None:
        raise InputError("'pointing' requires 'origins'.")
    optional = {"beam spot": beam_spots, "origin": origins, "parent mass": parent_masses, "hit": first_hits}
    arrays = {name: array for name, array in optional.items() if array is not None}
    arrays |= {"perigee": perigees, "covariance": covariances.reshape(-1, size * size)}
    arrays["particle"] = np.stack([masses, charges], axis=1)
    sample = VertexSample(
        build_field_detector(field),
        {name: np.ascontiguousarray(array, dtype=float) for name, array in arrays.items()},
        convert_identifiers(identifiers, "'identifiers'"),
        np.argsort(vertex_indices, kind="stable"),
        np.concatenate([[0], np.cumsum(counts[np.argsort(distinct)])]),
        validate_outlier_chi2(outlier_chi2),
        pointing,
        collinear,
    )
    validate_constraints(sample)
    return Vertices(sample)


def _build_getter(name: str, column: int | slice = slice(None)) -> Callable[[Vertices], Array | None]:
    return lambda x: x.sample.arrays[name][:, column] if name in x.sample.arrays else None


def _get_covariances(vertices: Vertices) -> Array:
    return vertices.sample.arrays["covariance"].reshape(-1, vertices.sample.size, vertices.sample.size)


CODECS = (
    RecordCodec(
        "Vertices",
        Vertices,
        _decode_vertices,
        perigees=Key(Array, _build_getter("perigee"), shape=("tracks", "n")),
        covariances=Key(Array, _get_covariances, shape=("tracks", "n", "n")),
        masses=Key(Array, _build_getter("particle", 0), shape=("tracks",)),
        charges=Key(Array, _build_getter("particle", 1), shape=("tracks",)),
        vertex_indices=Key(Array, lambda x: x.vertex_indices.astype(float), shape=("tracks",)),
        identifiers=Key(list[int | str], shape=("vertices",)),
        field=Key(Array | list[Expression] | FieldMap, lambda x: x.sample.detector.field),
        beam_spots=Key(Array | None, _build_getter("beam spot"), default=None, shape=("vertices", 12)),
        origins=Key(Array | None, _build_getter("origin"), default=None, shape=("vertices", 12)),
        parent_masses=Key(Array | None, _build_getter("parent mass"), default=None, shape=("vertices", 1)),
        first_hits=Key(Array | None, _build_getter("hit"), default=None, shape=("tracks", 4)),
        pointing=Key(bool, lambda x: x.sample.has_pointing, default=False),
        collinear=Key(bool, lambda x: x.sample.is_collinear, default=False),
        outlier_chi2=Key(float | None, lambda x: x.sample.outlier_chi2, default=None),
    ),
)
