"""Identifiers of measurements, by which fits recognise one measurement behind several objects.

An origin is a string, so that copies, pickles and saved files preserve it. That of a weighted histogram ends
in the scale of its weights, so that multiples of one sample differ only in that suffix.
"""

import functools
import hashlib
import math
import os
import weakref
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fitkit.graph import Array

#: Bin contents serve as an identifier if P(an independent histogram has equal contents) is below this limit.
_MAX_COINCIDENCE_PROBABILITY = 1e-4
_SAMPLED_ROW_COUNT = 64
_SCALE_SEPARATOR = "*"
#: Marks the origin of a histogram that is not identified with others by its contents.
INDEPENDENT_PREFIX = "independent-"
_origins_by_address: dict[int, tuple[weakref.ref[Any], str]] = {}


def create_origin() -> str:
    """Create the origin of a new measurement."""
    return os.urandom(12).hex()


def derive_origin(origin: str, *details: Array | Sequence[float]) -> str:
    """Compute the origin of the part of the measurement `origin` that the numbers in `details` select."""
    identifier, scale = split_origin(origin)
    digest = hashlib.blake2b(identifier.encode(), digest_size=12)
    for detail in details:
        digest.update(np.asarray(detail, dtype="<f8").tobytes())
    return _append_scale(digest.hexdigest(), scale)


def split_origin(origin: str) -> tuple[str, float]:
    """Return the identifier of the measurement, and the scale of its weights."""
    identifier, _, scale = origin.partition(_SCALE_SEPARATOR)
    return identifier, float(scale or 1)


def _append_scale(identifier: str, scale: float) -> str:
    return identifier if scale == 1 else f"{identifier}{_SCALE_SEPARATOR}{scale!r}"


def _round_mantissas(values: Any) -> Array:
    """Round to 24 bits, which removes the rounding errors of a change of scale."""
    mantissas, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(mantissas * 2**24), exponents - 24))


def identify_object(owner: Any) -> str:
    """Return an origin that is constant for the lifetime of `owner`."""
    if (address := id(owner)) not in _origins_by_address:
        # The callback runs no Python code, so no KeyboardInterrupt can leave the entry to another object.
        reference = weakref.ref(owner, functools.partial(_origins_by_address.pop, address))
        _origins_by_address.setdefault(address, (reference, create_origin()))
    return _origins_by_address[address][1]


def identify_events(columns: Sequence[Array], weights: Array | None) -> str:
    """Compute the origin of all histograms of these events, from a sample and the sum of each column."""
    row_count = len(columns[0])
    stride = row_count // _SAMPLED_ROW_COUNT + 1
    samples = [column[::stride] for column in columns]
    sampled_weights = np.ones(len(samples[0])) if weights is None else weights[::stride]
    scale = float(abs(sampled_weights).max(initial=0)) or 1.0
    relative_weights = np.append(sampled_weights, row_count if weights is None else weights.sum()) / scale
    totals = [row_count, *(column.sum() for column in columns)]
    details = [np.array(totals), _round_mantissas(relative_weights), *samples]
    return _append_scale(derive_origin(f"{len(columns)} columns", *details), scale)


def identify_contents(
    counts: Array, variances: Array | None, edges: Sequence[Array], source: Any = None
) -> str:
    """Compute the origin of a histogram from another library or a file, which carries no identifier.

    Contents that an independent histogram could have by chance identify only the same object `source`.
    """
    scale = 1.0
    if variances is not None and counts.any() and variances.any():
        scale = float(variances.sum() / abs(counts).sum())
        counts, variances = _round_mantissas(counts / scale), _round_mantissas(variances / scale**2)
    origin = derive_origin("contents", counts, counts if variances is None else variances, *edges)
    if _compute_coincidence_probability(counts) >= _MAX_COINCIDENCE_PROBABILITY:
        key = _ObjectKey(id(source), origin, source)
        origin = create_origin() if source is None else _get_object_origin(key)
    return _append_scale(origin, scale)


def is_coincidence_excluded(counts: Array, variances: Array) -> bool:
    """Return whether an independent sample is unlikely to have the same flat contents, up to a factor."""
    entries = counts * abs(counts).sum() / (variances.sum() or math.inf)
    is_unweighted = np.allclose(entries, np.rint(entries), rtol=1e-6, atol=0)
    return (
        _compute_coincidence_probability(np.rint(entries) if is_unweighted else entries)
        < _MAX_COINCIDENCE_PROBABILITY
    )


def _compute_coincidence_probability(counts: Array) -> float:
    """Approximate the probability that two multinomial samples are equal; 0 for sums of real weights."""
    filled = counts[counts > 0]
    if len(filled) > 1 and (filled % 1).any():
        return 0.0
    logarithm = np.log1p(4 * math.pi * filled.sum()) - np.log1p(4 * math.pi * filled).sum()
    return math.exp(logarithm / 2)


@attrs.frozen
class _ObjectKey:
    address: int
    contents_digest: str
    #: Retained, so that no other object is allocated at `address` while the key is cached.
    source: Any = attrs.field(eq=False)


@functools.lru_cache(maxsize=256)
def _get_object_origin(key: _ObjectKey) -> str:
    return create_origin()
