"""The state of a histogram, and the selections and sums that must also treat its flow bins."""

from typing import Any, NamedTuple

import numpy as np

from fitkit.data.axes import HistogramAxis
from fitkit.data.origins import derive_origin
from fitkit.errors import InputError
from fitkit.graph import Array, Category


class HistogramParts(NamedTuple):
    axes: list[HistogramAxis]
    counts: Any
    #: None for Poisson counts.
    variances: Any = None
    #: The counts and variances with an underflow and an overflow bin on each axis, stacked; or None.
    padded: Array | None = None
    #: Whether the source had no variances, although its contents are not counts.
    has_unknown_variances: bool = False
    #: The identifier of the measurement; None to derive it from the contents.
    origin: str | None = None
    #: Whether the user gave no variances for contents that are not integers, and so may be expected counts.
    has_assumed_variances: bool = False

    def stack_contents(self) -> Array:
        return np.array([self.counts, self.counts if self.variances is None else self.variances])

    def slice_bins(self, slices: tuple[slice, ...]) -> HistogramParts:
        """Select bins by index. A flow bin remains only at an open end of its slice."""
        axes, padded = list(self.axes), self.padded
        for index, bins in enumerate(slices):
            start, stop, _ = bins.indices(len(axes[index]))
            if start >= stop:
                raise InputError(
                    f"{bins} selects none of the {len(axes[index])} bins of axis {index}. Pass start < stop."
                )
            axes[index] = axes[index].select_edges(np.arange(start, stop + 1))
            if padded is not None:
                padded = padded.take(np.arange(start, stop + 2), index + 1)
                closed_ends = [end for end, bound in ((0, bins.start), (-1, bins.stop)) if bound is not None]
                np.moveaxis(padded, index + 1, 0)[closed_ends] = 0
        variances = None if self.variances is None else self.variances[slices]
        return self._replace(axes=axes, counts=self.counts[slices], variances=variances, padded=padded)

    def select_range(self, index: int, low: Any, high: Any) -> HistogramParts:
        """Select the bins of axis `index` from `low` to `high`. Raise if a bound cuts a filled flow bin."""
        axis = self.axes[index]
        bounds, bins = axis.convert_bounds(low, high), axis.find_bin_slice(low, high)
        for side, bound, is_outside in zip((0, -1), bounds, axis.is_outside_edges(*bounds), strict=True):
            has_flow = self.padded is not None and self.padded.take(side, index + 1).any()
            if has_flow and is_outside and np.isfinite(bound):
                raise InputError(
                    f"The bound {bound:.10g} splits a flow bin that has entries. Pass None to keep it, or "
                    f"the edge {axis.edges[side]:.10g} to exclude it."
                )
        start = None if np.isinf(bounds[0]) else bins.start
        stop = None if np.isinf(bounds[1]) else bins.stop
        return self.slice_bins((slice(None),) * index + (slice(start, stop),))

    def merge_bins(self, index: int, bins: Any) -> HistogramParts:
        """Rebin axis `index`. Bins outside the new edges are added to the flow bins, as in ROOT."""
        axes, indices = list(self.axes), self.axes[index].find_merged_edges(bins)
        axes[index] = axes[index].select_edges(indices)
        contents = self.stack_contents().take(np.arange(indices[-1]), index + 1)
        counts, variances = np.add.reduceat(contents, indices[:-1], index + 1)
        padded = None if self.padded is None else np.add.reduceat(self.padded, [0, *indices + 1], index + 1)
        return self._replace(axes=axes, counts=counts, variances=variances, padded=padded)

    def project_onto_axes(self, order: list[int]) -> HistogramParts:
        """Sum over the axes that are not in `order`, including their flow bins."""
        if not order or len(set(order)) < len(order):
            raise InputError(f"Project a histogram on one or more different axes, not on {order}.")
        if order == list(range(len(self.axes))):
            return self
        contents = self.stack_contents() if self.padded is None else self.padded
        sums = np.einsum(contents, [..., *range(len(self.axes))], [..., *order])
        padded = None if self.padded is None else sums
        counts, variances = sums if padded is None else strip_flow_bins(sums)
        summed_ranges = [axis.edges[[0, -1]] for k, axis in enumerate(self.axes) if k not in order]
        origin = self.origin and derive_origin(self.origin, order, *summed_ranges)
        axes = [self.axes[k] for k in order]
        return self._replace(axes=axes, counts=counts, variances=variances, padded=padded, origin=origin)

    def align_category(self, index: int, x: Category) -> HistogramParts:
        """Move the edges of axis `index` onto those of `x`, matching labels if both have them."""
        axis, contents = self.axes[index], np.moveaxis(self.stack_contents(), index + 1, 0)
        is_filled = contents.reshape(len(axis), -1).any(axis=1)
        if axis.labels and x.labels:
            rows = [x.codes.index(x.get_code(label)) for label in np.array(axis.labels)[is_filled].tolist()]
            aligned, edges = np.zeros((len(x.codes), *contents.shape[1:])), x.edges
            np.add.at(aligned, rows, contents[is_filled])
        else:
            offsets = np.searchsorted(x.codes, axis.edges)
            offsets[-1] += axis.is_closed and axis.edges[-1] in x.codes
            has_value, is_inside = np.diff(offsets) > 0, (offsets[1:] > 0) & (offsets[:-1] < len(x.codes))
            if not has_value.any() or (is_filled & is_inside & ~has_value).any():
                raise InputError(
                    f"The histogram has entries in a bin that contains no integer of {x!r:.200}. Check the "
                    f"edges {axis.edges!s:.100}, or add the value to the category."
                )
            aligned, edges = contents[has_value], x.edges[np.unique(offsets)]
        axes, labels = list(self.axes), x.labels if len(aligned) == len(x.codes) else None
        axes[index] = HistogramAxis(edges, x.name, labels=labels)
        counts, variances = np.moveaxis(aligned, 0, index + 1)
        variances = None if self.variances is None else variances
        return self._replace(axes=axes, counts=counts, variances=variances, padded=None)


def strip_flow_bins(padded: Array) -> Array:
    """Return a view of the stacked counts and variances without the flow bins."""
    return padded[(slice(None),) + (slice(1, -1),) * (padded.ndim - 1)]
