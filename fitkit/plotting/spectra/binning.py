"""Bins for showing data, and the error bars of their contents."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.costs.bin_contents import Contents
from fitkit.data import Histogram
from fitkit.data.binning import validate_edges
from fitkit.data.count_intervals import compute_garwood_errors
from fitkit.errors import InputError
from fitkit.graph import Array
from fitkit.pdfs.template import snap_to_edges
from fitkit.plotting.options import PlotOptions

MAX_BINS = 100_000


def compute_error_bars(contents: Contents) -> Array:
    """Return lower and upper errors: Garwood's central 68.27% interval for counts, and √Σw² for weights."""
    if contents.is_weighted:
        return np.tile(np.sqrt(contents.variances), (2, 1))
    return compute_garwood_errors(contents.counts)


def compute_event_edges(
    options: PlotOptions,
    span: tuple[float, float],
    event_count: int,
    cuts: Sequence[float] = (),
    discrete: bool = False,
) -> Array:
    """Compute edges that include `cuts`, so that no bin lies partly in the fit range."""
    low, high = span
    if np.ndim(options.bins):
        edges = validate_edges(options.bins, "bins")
        if discrete:
            edges = np.unique(np.append(np.ceil(edges[:-1]), np.floor(edges[-1]) + 1)) - 0.5
        edges = np.unique(np.clip(edges, low, high))
        if len(edges) < 2:
            raise InputError(
                f"bins: the edges {options.bins!r:.60} lie outside the range [{low:g}, {high:g}]. Change "
                "bins= or range=."
            )
        return _insert_cuts(edges, cuts)
    count = None if options.bins is None else _validate_bin_count(options.bins)
    if discrete:
        step = math.ceil((high - low) / (count or 100))
        return _insert_cuts(np.append(np.arange(low, high, step), high), cuts)
    if options.logx and low <= 0:
        raise InputError(
            f"logx needs positive values, but the range starts at {low:g}. Pass range= with low > 0."
        )
    bounds = np.array([low, *sorted({cut for cut in cuts if low < cut < high}), high])
    scaled = np.log(bounds) if options.logx else bounds
    fractions = (scaled - scaled[0]) / (scaled[-1] - scaled[0])
    count = count or _compute_default_bin_count(event_count, high - low, fractions)
    create_points: Any = np.geomspace if options.logx else np.linspace
    chunks = [
        create_points(start, end, max(round(count * fraction), 1), endpoint=False)
        for (start, end), fraction in zip(itertools.pairwise(bounds), np.diff(fractions), strict=True)
    ]
    return np.append(np.concatenate(chunks), high)


def replace_infinite_bounds(
    span: tuple[float, float], extent: Any, is_logarithmic: bool
) -> tuple[float, float]:
    """Replace each infinite end of `span` by a round number just outside `extent`."""
    minimum, maximum = np.clip(extent, *span)
    low, high = np.where(np.isfinite(span), span, (minimum, maximum))
    step = 10 ** np.floor(np.log10((high - low or abs(high) or 1) / 3))
    rounded_low = minimum if is_logarithmic else step * (np.ceil(minimum / step) - 1)
    low, high = np.where(np.isfinite(span), span, (rounded_low, step * (np.floor(maximum / step) + 1)))
    return float(low), float(high)


def rebin_histogram(options: PlotOptions, histogram: Histogram, axis: int = 0) -> Histogram:
    """Select the bins that overlap `options.range`, and merge them to `options.bins`."""
    if options.range is not None:
        edges = histogram.edges[axis]
        low, high = snap_to_edges(np.array(options.range), edges)
        inside = np.flatnonzero((edges[1:] > low) & (edges[:-1] < high))
        if not len(inside):
            raise InputError(
                f"range={options.range} contains no bin. The edges run from {edges[0]:g} to {edges[-1]:g}."
            )
        histogram = histogram.between(edges[inside[0]], edges[inside[-1] + 1], axis)
    if options.bins is None:
        return histogram
    if np.ndim(options.bins):
        return histogram.rebin(options.bins, axis)
    size, count = histogram.shape[axis], _validate_bin_count(options.bins)
    if size % count:
        raise InputError(
            f"Cannot merge {size} bins into {count}. Pass a divisor of {size}, or the new edges."
        )
    return histogram.rebin(size // count, axis)


def compute_reference_width(edges: Array) -> float:
    """Return the median bin width if all widths are within 25% of it, otherwise 1."""
    widths = np.diff(edges)
    median_width = float(np.median(widths))
    return median_width if np.abs(widths / median_width - 1).max() < 0.25 else 1.0


def _validate_bin_count(bins: Any) -> int:
    if isinstance(bins, bool) or not isinstance(bins, int | np.integer) or not 1 <= bins <= MAX_BINS:
        raise InputError(f"bins must be an integer from 1 to {MAX_BINS:,}, or edges, not {bins!r:.60}.")
    return int(bins)


def _compute_default_bin_count(event_count: int, length: float, cuts: Array) -> int:
    """Return a count near 4 ∛event_count, preferring edges on `cuts` and then a round width."""
    target = float(np.clip(4 * event_count ** (1 / 3), 10, 100))

    def compute_penalty(count: int) -> tuple[bool, bool, float]:
        misses_cuts = np.abs(count * cuts - np.round(count * cuts)).max() > 1e-6
        is_round = f"{length / count:.5e}"[:7].rstrip("0") in ("1.", "2.", "2.5", "4.", "5.")
        return bool(misses_cuts), not is_round, abs(math.log(count / target))

    return min(range(round(0.65 * target), round(1.7 * target) + 1), key=compute_penalty)


def _insert_cuts(edges: Array, cuts: Sequence[float]) -> Array:
    inside = np.array([cut for cut in cuts if edges[0] < cut < edges[-1]])
    return np.union1d(edges, snap_to_edges(inside, edges))
