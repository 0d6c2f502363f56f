"""Bin edges and histogram filling."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError
from fitkit.estimates.covariance import set_read_only
from fitkit.graph import Array, Category, Observable
from fitkit.graph.quantities import Unit

type Extent = tuple[float, float]

#: A float from 2**20 to 2**21 has its fractional part in its lowest 32 bits, and its offset in the next 20.
_FIXED_POINT_ORIGIN, _FRACTION_BITS = 2**20, 32
#: The bits of `_FIXED_POINT_ORIGIN` above its fractional part.
_FIRST_BIN_CODE = int(np.float64(_FIXED_POINT_ORIGIN).view(np.int64)) >> _FRACTION_BITS
_MAX_PADDING = 128  # the number of bins that may be added to an axis to avoid clipping
#: Padding can double every axis, so it is used only if that gives at most this number of cells.
_MAX_PADDED_CELLS = 2**18
_BLOCK_SIZE = 2**16  # the number of events whose intermediate arrays fit in the cache


def validate_edges(edges: Any, label: str, unit: Unit | str | None = None) -> Array:
    """Return a read-only copy of `edges`, which must be at least two finite, increasing values."""
    array = convert_to_floats(edges, label, unit)
    if array.ndim != 1 or len(array) < 2:
        raise InputError(f"{label} must be a flat array of at least two numbers, but got {edges!r:.60}.")
    for index in (~np.isfinite(array)).nonzero()[0]:
        raise InputError(f"{label} must be finite, but edge {index} is {array[index]}.")
    for index in (array[1:] <= array[:-1]).nonzero()[0]:
        raise InputError(f"{label} must increase, but {array[index + 1]:.10g} follows {array[index]:.10g}.")
    return set_read_only(array.copy())


def build_edges(observable: Observable, bins: Any, unit: Unit | None = None) -> Array:
    """Build edges from `bins`: explicit edges, or a count of uniform bins over `observable`'s range.

    A quantity is converted to the unit of `observable`, or else to `unit`.
    """
    if np.iterable(bins) and not isinstance(bins, str):
        return validate_edges(bins, f"The bin edges of {observable.name!r}", observable.unit or unit)
    if isinstance(observable, Category):
        return set_read_only(observable.edges)
    if isinstance(bins, bool) or not isinstance(bins, int | np.integer) or bins < 1:
        raise InputError(f"bins for {observable.name!r} must be a positive integer or edges, not {bins!r}.")
    if not np.isfinite(observable.range).all():
        raise InputError(f"{observable!r} has no finite range. Set one, or pass edges as bins.")
    return build_edges(observable, np.linspace(observable.low, observable.high, bins + 1))


@np.errstate(over="ignore")
def fill_histogram(
    columns: list[Array], edges: list[Array], weights: Array | None, extents: Sequence[Extent] = ()
) -> tuple[Array, Array | None]:
    """Return each bin's count or sum of weights, and its sum of squared weights (None if unweighted).

    `extents`, the minimum and maximum of each column, can save a pass over its values.
    """
    if not extents or math.prod(2 * len(axis) for axis in edges) > _MAX_PADDED_CELLS:
        extents = [(-math.inf, math.inf)] * len(edges)
    locators = list(map(_BinLocator, edges, extents, strict=True))
    if weights is None and len(columns) == 1 and not locators[0].is_uniform:
        return np.histogram(columns[0], edges[0])[0].astype(float), None  # sorts, which beats binary searches
    # np.histogram subtracts cumulative sums of weights, which loses precision in small bins, and
    # np.histogramdd needs several times the memory of its input.
    shape = tuple(locator.bin_count for locator in locators)
    # The imaginary parts are squared weights, so that one indexed addition accumulates both sums.
    sums = np.zeros(math.prod(shape), np.int64 if weights is None else complex)
    block_size = max(_BLOCK_SIZE, len(sums)) if weights is None else _BLOCK_SIZE
    terms = np.empty(0 if weights is None else min(block_size, len(weights)), complex)
    origin = functools.reduce(lambda total, count: total * count + _FIRST_BIN_CODE, shape, 0)
    for start in range(0, len(columns[0]), block_size):
        rows = slice(start, start + block_size)
        bins = locators[0].find_bin_codes(columns[0][rows])
        for locator, column, bin_count in zip(locators[1:], columns[1:], shape[1:], strict=True):
            bins *= bin_count
            bins += locator.find_bin_codes(column[rows])
        bins -= origin
        if weights is None:
            sums += np.bincount(bins, None, len(sums))
        else:
            block = terms[: len(bins)]
            block.real = weights[rows]
            np.square(weights[rows], out=block.imag)
            np.add.at(sums, bins, block)
    interior = sums.reshape(shape)[tuple(locator.interior for locator in locators)]
    return interior.real.astype(float), None if weights is None else interior.imag.copy()


class _BinLocator:
    """Finds bins by arithmetic if `edges` are uniform, and by binary search otherwise.

    The arithmetic is monotonic even with rounding. It takes edge k to at most `_margin` above k + 1, so only
    a value that is as close above an integer needs a comparison with the edge. Positions are offset by
    `_FIXED_POINT_ORIGIN`, so that bit operations replace the slower rounding and conversion to integers.

    Of `bin_count` bins, `interior` are those between the edges. The others cover the `extent` of the values
    if few suffice; otherwise positions are clipped to one underflow and one overflow bin.
    """

    def __init__(self, edges: Array, extent: Extent) -> None:
        self._edges = np.append(edges[:-1], np.nextafter(edges[-1], np.inf))  # the last bin is closed
        with np.errstate(all="ignore"):
            self._scale = (len(edges) - 1) / (edges[-1] - edges[0])
            padding = 2 + np.ceil(np.maximum([edges[0] - extent[0], extent[1] - edges[-1]], 0) * self._scale)
            self._needs_clipping = not padding.sum() <= min(len(edges), _MAX_PADDING)
            below, above = (1, 1) if self._needs_clipping else map(int, padding)
            self.interior = slice(below, below + len(edges) - 1)
            self.bin_count = self.interior.stop + above
            integers = _FIXED_POINT_ORIGIN + np.arange(below, below + len(edges), 1.0)
            self._offset = integers[0] - edges[0] * self._scale
            deviations = self._compute_positions(self._edges) - integers
            self._offset += 2 * np.abs(deviations).max() + 4 * np.spacing(abs(self._offset) + integers[-1])
            deviations = self._compute_positions(self._edges) - integers
        self._margin = deviations.max() * 2**_FRACTION_BITS
        self.is_uniform = (
            deviations.min() >= 0 and deviations.max() < 0.4 and self.bin_count < _FIXED_POINT_ORIGIN
        )

    def _compute_positions(self, values: Array) -> Array:
        positions: Array = np.multiply(values, self._scale, dtype=np.float64)
        positions += self._offset
        if self._needs_clipping:
            low = _FIXED_POINT_ORIGIN + 0.5
            positions.clip(low, low + len(self._edges), out=positions)
        return positions

    def find_bin_codes(self, values: Array) -> NDArray[np.int64]:
        """Return `_FIRST_BIN_CODE` + the index of each value's bin. The last edge is in the last bin."""
        first_code = _FIRST_BIN_CODE + self.interior.start
        if not self.is_uniform:
            return first_code - 1 + np.searchsorted(self._edges, values, side="right")
        codes, rows = self._compute_positions(values).view(np.int64), None
        if np.minimum.reduce(codes.view(np.uint32)) <= self._margin:
            rows = np.flatnonzero(codes.astype(np.uint32) <= self._margin)
        codes >>= _FRACTION_BITS
        if rows is not None:
            codes[rows] -= values[rows] < self._edges.take(codes[rows] - first_code, mode="clip")
        return codes


def find_edge_index(edges: Array, value: float, label: str) -> int:
    """Return the index of the edge at `value` within tolerance, clipped to the range. Raise inside a bin."""
    upper_index = int(np.clip(np.searchsorted(edges, value), 1, len(edges) - 1))
    low, high = edges[upper_index - 1], edges[upper_index]
    if value <= low + compute_edge_tolerance(low, high):
        return upper_index - 1
    if value >= high - compute_edge_tolerance(low, high):
        return upper_index
    raise InputError(
        f"{label} splits a bin at {value:.10g}. The nearest edges are {low:.10g} and {high:.10g}; use one of "
        "them, or bin the data differently."
    )


def compute_edge_tolerance(low: Any, high: Any) -> Any:
    """Return the tolerance for a bin's edges: float32 rounding, capped at 0.1% of the bin width."""
    return np.minimum(1e-3 * (high - low), 2e-7 * np.maximum(abs(low), abs(high)))
