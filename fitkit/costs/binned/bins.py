"""The bins that a fit uses."""

import functools
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from fitkit.costs.binned.integrals import get_axis_columns, get_subintervals
from fitkit.costs.fit_ranges import Window, parse_ranges
from fitkit.data import Histogram
from fitkit.data.axes import HistogramAxis
from fitkit.errors import InputError
from fitkit.graph import Array, Category, Expression, Observable
from fitkit.pdfs import PDF
from fitkit.pdfs.template import Template, snap_to_edges


@attrs.frozen(eq=False)
class Bins:
    """The bins of a histogram inside the ranges of the observables, and the selection in the fit range."""

    observables: tuple[Observable, ...]
    histogram: Histogram
    #: For each axis, the lower and upper integration bounds of its bins.
    bounds: list[tuple[Array, Array]]
    #: The fit range, clipped to the histogram; None for the full range.
    windows: tuple[Window, ...] | None
    #: The mask of the bins that are fitted.
    selection: NDArray[np.bool_]

    @classmethod
    def create_bins(cls, model: PDF, histogram: Histogram, ranges: Any) -> Bins:
        observables, discrete = model.observables, model.discrete_observables
        full_range = tuple(x.range for x in observables)
        # The range of a discrete observable ends inside its outer bins, so it is applied in a second step.
        unbounded = [Observable(x.name, unit=x.unit) if x in discrete else x for x in observables]
        histogram.require_variances()
        histogram = histogram.project_onto_observables(observables) if model.categories else histogram
        histogram = histogram.restrict_to_ranges(unbounded)
        histogram = histogram[_find_slices(model, histogram, full_range)] if discrete else histogram
        bounds = []
        for x, axis in zip(observables, histogram.axes, strict=True):
            low, high = _find_integer_bounds(axis, x) if x in discrete else (axis.edges[:-1], axis.edges[1:])
            bounds.append((np.maximum(low, x.low), np.minimum(high, x.high)))

        def has_overlap(window: Window) -> bool:
            return all(
                a <= high[-1] and b >= low[0] if x in discrete else a < high[-1] and b > low[0]
                for x, (a, b), (low, high) in zip(observables, window, bounds, strict=True)
            )

        requested = parse_ranges(ranges, observables, discrete) or [full_range]
        windows, selection = [], np.zeros(histogram.shape, dtype=bool)
        for window in list(filter(has_overlap, requested)) or requested:
            is_every_bin = window is full_range and not discrete
            slices = (slice(None),) * len(window) if is_every_bin else _find_slices(model, histogram, window)
            pairs = zip(bounds, slices, strict=True)
            windows.append(tuple((float(low[s][0]), float(high[s][-1])) for (low, high), s in pairs))
            selection[slices] = True
        if discrete:
            has_no_integer = functools.reduce(np.logical_or.outer, [low > high for low, high in bounds])
            for index in np.flatnonzero(has_no_integer & selection & (histogram.counts != 0)).tolist():
                raise InputError(
                    f"{model} is discrete, but {histogram.describe_bin(index)} has entries although it "
                    "contains no integer that the model allows. Check the edges."
                )
            selection &= ~has_no_integer
        fit_range = None if windows == [full_range] else tuple(windows)
        return cls(observables, histogram, bounds, fit_range, selection)

    def select_rows(self, rows: NDArray[np.intp]) -> Bins:
        """Restrict the selection to `rows`, which index the selected bins."""
        selection = np.zeros_like(self.selection)
        selection.ravel()[np.flatnonzero(self.selection)[rows]] = True
        return attrs.evolve(self, selection=selection)

    def describe_row(self, row: int | np.intp) -> str:
        return self.histogram.describe_bin(int(np.flatnonzero(self.selection)[row]))

    @property
    def edges(self) -> dict[Observable, Array]:
        return dict(zip(self.observables, self.histogram.edges, strict=True))

    @functools.cached_property
    def edge_columns(self) -> dict[Expression, Array]:
        """The bindings of the `AxisColumns` for the selected bins."""
        columns: dict[Expression, Array] = {}
        for k, (indices, (low, high)) in enumerate(zip(np.nonzero(self.selection), self.bounds, strict=True)):
            arrays = low[indices], high[indices], indices.astype(float), low, high
            columns |= zip(get_axis_columns(k), arrays, strict=True)
        return columns

    def build_bindings(self, probabilities: Mapping[Template, Array]) -> dict[Expression, Array]:
        """Bind the edges, the templates with these bin `probabilities`, and the `Subintervals`."""
        columns = dict(self.edge_columns)
        for template, per_bin in probabilities.items():
            columns[template.bin_probabilities] = per_bin
            edges = {x: e for x, e in self.edges.items() if x in set(template.observables)}
            if len(edges) == len(template.observables):
                shape = [len(e) - 1 if x in edges else 1 for x, e in self.edges.items()]
                sums = template.rebin_onto_edges(per_bin, edges).reshape(shape)
                columns[template.integrals] = np.broadcast_to(sums, self.selection.shape)[self.selection]
        for k, (x, bin_edges) in enumerate(self.edges.items()):
            if template_edges := [t.get_edges(x) for t in probabilities if x in set(t.observables)]:
                others = [
                    snap_to_edges(e, bin_edges) for e in template_edges if not np.array_equal(e, bin_edges)
                ]
                breakpoints = functools.reduce(np.union1d, others, bin_edges)
                max_count = np.diff(np.searchsorted(breakpoints, bin_edges)).max() if others else 1
                columns |= zip(get_subintervals(k), (breakpoints, np.arange(float(max_count))), strict=True)
        return columns


def _find_slices(model: PDF, histogram: Histogram, window: Window) -> tuple[slice, ...]:
    return tuple(
        _find_integer_slice(histogram.axes[k], x, *bounds)
        if x in model.discrete_observables
        else histogram.find_bin_slice(*bounds, axis=k)
        for k, (x, bounds) in enumerate(zip(model.observables, window, strict=True))
    )


def _find_integer_bounds(axis: HistogramAxis, x: Observable) -> tuple[Array, Array]:
    """Compute the first and last integer, or value of a category, in each bin of `axis`."""
    first, last = np.ceil(axis.edges[:-1]), np.ceil(axis.edges[1:]) - 1
    if axis.is_closed:
        last[-1] = np.floor(axis.edges[-1])
    return x.narrow_intervals(first, last) if isinstance(x, Category) else (first, last)


def _find_integer_slice(axis: HistogramAxis, x: Observable, low: float, high: float) -> slice:
    """Find the bins that contain exactly the integers from `low` to `high`."""
    (first, last), edges = _find_integer_bounds(axis, x), axis.edges
    if last[-1] == edges[-1] > max(x.high, first[-1]):
        last[-1] -= 1  # edges 0, 1, ..., n + 1 for values up to n
    indices = np.flatnonzero((last >= low) & (first <= high))
    label = f"The range [{low:g}, {high:g}] of {x.name!r}"
    if not len(indices):
        raise InputError(f"{label} contains no bin: the edges span {edges[0]:g} to {edges[-1]:g}.")
    for k in indices[(first[indices] < low) | (last[indices] > high)]:
        raise InputError(
            f"{label} splits the bin from {edges[k]:g} to {edges[k + 1]:g}, which contains the values "
            f"{first[k]:g} to {last[k]:g}. Include all or none of them, or rebin the data."
        )
    return slice(indices[0], indices[-1] + 1)
