"""Fit ranges: the parts of the ranges of the observables that a fit uses."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitkit.data import Dataset
from fitkit.errors import InputError
from fitkit.graph import Expression, Observable, convert_to_expression
from fitkit.graph.expression import ZERO, is_number
from fitkit.graph.quantities import split_quantity
from fitkit.pdfs import PDF, Extended
from fitkit.pdfs.windows import parse_window

#: One (low, high) for each observable of the model.
type Window = tuple[tuple[float, float], ...]


def parse_ranges(
    ranges: Any, observables: Sequence[Observable], discrete_observables: Collection[Observable] = ()
) -> tuple[Window, ...] | None:
    """Convert the `ranges` argument of a cost into disjoint windows with the same union; None stays None."""
    if ranges is None:
        return None
    ranges = list(ranges) if np.iterable(ranges) and not isinstance(ranges, Mapping | str) else ranges
    is_list = isinstance(ranges, list) and len(ranges) > 0
    has_bounds = is_list and any(v is None or is_number(split_quantity(v)[0]) for v in ranges)
    is_single = isinstance(ranges, Mapping) or has_bounds
    if not (is_single or is_list):
        raise InputError(f"ranges must be a list of windows such as [(0, 2), (6, 9)], not {ranges!r}.")
    boxes = [box for entry in ([ranges] if is_single else ranges) for box in _expand_intervals(entry)]
    windows = [_parse_bounds(box, observables, discrete_observables) for box in boxes]
    if len(observables) == 1:
        merged: list[tuple[float, float]] = []
        for ((low, high),) in sorted(windows):
            if merged and low <= merged[-1][1]:
                low, high = merged[-1][0], max(high, merged.pop()[1])
            merged.append((low, high))
        return tuple((bounds,) for bounds in merged)
    edges = [sorted({bound for window in windows for bound in window[k]}) for k in range(len(observables))]
    cells = itertools.product(*map(itertools.pairwise, edges))
    return tuple(cell for cell in cells if any(_is_subwindow(cell, window) for window in windows))


def _parse_bounds(window: Any, observables: Sequence[Observable], discrete: Collection[Observable]) -> Window:
    intervals = []
    for x, bounds in ({x: x.range for x in observables} | parse_window(window, observables)).items():
        if any(convert_to_expression(bound).op != "constant" for bound in bounds):
            raise InputError(f"The bounds of a fit range must be numbers, but got {window!r}.")
        low, high = (convert_to_expression(bound).payload for bound in bounds)
        if x in discrete:  # with half-integer bounds, no integer lies in two adjacent windows
            low, high = float(np.ceil(low)) - 0.5, float(np.floor(high)) + 0.5
        if not low < high:
            raise InputError(f"The fit range {window!r} is empty within {x!r}. Check its bounds.")
        intervals.append((low, high))
    return tuple(intervals)


def _expand_intervals(entry: Any) -> list[Any]:
    """Expand {mass: [(a, b), (c, d)]} into one window per interval."""
    if not isinstance(entry, Mapping):
        return [entry]
    intervals = [list(v) if _is_interval_list(v) else [v] for v in entry.values()]
    return [dict(zip(entry, bounds, strict=True)) for bounds in itertools.product(*intervals)]


def _is_interval_list(value: Any) -> bool:
    return np.iterable(value) and not isinstance(value, str) and any(map(np.iterable, value))


def _is_subwindow(inner: Window, outer: Window) -> bool:
    return all(a <= c and d <= b for (a, b), (c, d) in zip(outer, inner, strict=True))


def integrate_windows(model: PDF, windows: tuple[Window, ...]) -> Expression:
    """Build the integral of `model` over `windows`."""
    return sum((model.integrate_box(dict(zip(model.observables, w, strict=True))) for w in windows), ZERO)


def build_window_yield(model: PDF, windows: tuple[Window, ...]) -> Expression:
    """Build the yield in `windows`. A sum is not divided by its total yield, which may be zero."""
    if isinstance(model, Extended):
        return model.sum_weighted_terms([integrate_windows(pdf, windows) for pdf in model.pdfs])
    return convert_to_expression(model.expected) * integrate_windows(model, windows)


def compute_range_mask(
    model: PDF, data: Dataset, windows: tuple[Window, ...] | None
) -> NDArray[np.bool_] | None:
    """Compute the mask of the events in the fit range, bounds included; None if nothing restricts them."""
    extents = {x: data.get_column_range(x) for x in model.observables + model.conditions}
    masks = [
        (data[x] >= x.low) & (data[x] <= x.high)
        for x, (minimum, maximum) in extents.items()
        if minimum < x.low or maximum > x.high
    ]
    if windows is not None:
        masks.append(compute_window_mask([data[x] for x in model.observables], windows))
    return np.asarray(np.all(masks, axis=0)) if masks else None


def compute_window_mask(columns: Sequence[Any], windows: tuple[Window, ...]) -> NDArray[np.bool_]:
    """Compute the mask of the rows in any of `windows`, given one of `columns` per observable."""
    mask = np.zeros(len(columns[0]), dtype=bool)
    for window in windows:
        pairs = zip(columns, window, strict=True)
        mask |= np.all([(column >= low) & (column <= high) for column, (low, high) in pairs], axis=0)
    return mask
