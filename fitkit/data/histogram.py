"""Binned data."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from fitkit.data.axes import HistogramAxis
from fitkit.data.columns import match_names
from fitkit.data.histogram_parts import HistogramParts, strip_flow_bins
from fitkit.data.interchange import (
    ContentArray,
    build_axes,
    can_be_weighted,
    convert_to_boost,
    has_fractions,
    unpack_histogram,
)
from fitkit.data.origins import INDEPENDENT_PREFIX, create_origin, identify_contents
from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError
from fitkit.estimates.covariance import set_read_only
from fitkit.estimates.formatting import format_html_table, select_display_rows
from fitkit.graph import Array, Category, Observable
from fitkit.graph.parameter import get_name
lazy from fitkit.data.histogram_files import read_histogram

#: An axis index, name or observable.
type Axis = int | str | Observable


class Histogram:
    """Counts, or sums of weights, in bins of any widths and any number of dimensions. The input is copied.

    It implements the `PlottableHistogram` protocol of UHI, for mplhep, uproot and others.

    Parameters
    ----------
    counts : array_like or histogram
        The bin contents. Without `edges`: the tuple from `np.histogram`, or a histogram of hist,
        boost-histogram or uproot. Underflow and overflow are not fitted, but `project` sums over them.
    edges : array_like or sequence of array_like, optional
        One array, or one per axis.
    variances : array_like, optional
        The sums of squared weights. By default the contents are Poisson counts, or expected counts.
    names : sequence of str or Observable, optional
        The observable of each axis.
    independent : bool, default False
        Declares a new sample. By default, templates with the same contents count as one simulation.

    Examples
    --------
    >>> import fitkit as fk
    >>> histogram = fk.Histogram([3, 5, 9, 2], [0, 1, 2, 4, 8])
    >>> histogram.rebin(2).counts, histogram.between(1, 4).counts
    (array([ 8., 11.]), array([5., 9.]))
    """

    kind = "COUNT"
    axes: tuple[HistogramAxis, ...]
    counts: Array
    #: The bin edges: one array per axis, even if ndim is 1.
    edges: tuple[Array, ...]
    #: The sums of squared weights, which equal `counts` unless the histogram is `weighted`.
    variances: Array
    #: Whether the variances differ from the counts by more than rounding.
    weighted: bool
    #: The name of each axis, or None.
    names: tuple[str, ...] | None
    #: The identifier of the measurement, which copies and selections of bins share.
    origin: str

    def __init__(
        self,
        counts: Any,
        edges: Any = None,
        variances: ArrayLike | None = None,
        names: Any = None,
        *,
        independent: bool = False,
    ) -> None:
        if edges is not None:
            is_assumed = variances is None and can_be_weighted(counts)
            parts = HistogramParts(
                build_axes(edges), counts, variances, None, False, create_origin(), is_assumed
            )
        elif isinstance(counts, Histogram | HistogramParts):
            parts = counts.get_parts() if isinstance(counts, Histogram) else counts
            if variances is not None:
                parts = parts._replace(
                    variances=variances, has_unknown_variances=False, has_assumed_variances=False
                )
        else:
            parts = unpack_histogram(counts, variances)
        if independent:
            parts = parts._replace(origin=INDEPENDENT_PREFIX + create_origin())
        self.axes = tuple(parts.axes)
        if names is not None or any(axis.name for axis in self.axes):
            self.names = _validate_axis_names(
                [a.name for a in self.axes] if names is None else names, self.ndim
            )
            self.axes = tuple(map(_rename_axis, self.axes, self.names, strict=True))
        else:
            self.names = None
        self.edges = tuple(axis.edges for axis in self.axes)
        self._store_contents(parts)
        source = None if parts is counts else counts
        own_variances = np.asarray(self.variances) if self.weighted else None
        self.origin = parts.origin or identify_contents(self.values(), own_variances, self.edges, source)

    def _store_contents(self, parts: HistogramParts) -> None:
        counts = variances = self._validate_contents(parts.counts, "counts")
        if parts.variances is not None:
            variances = self._validate_contents(parts.variances, "variances")
        # ROOT's SetBinError(sqrt(n)) stores variances that differ from the counts by rounding.
        self.weighted = variances is not counts and bool((abs(variances - counts) > 1e-6 * abs(counts)).any())
        if self.weighted:
            self._reject_bins(variances < 0, "has a negative variance. Pass sums of squared weights.")
        callable_counts = counts.view(ContentArray)
        callable_counts.variances = variances if self.weighted else None
        self.counts, self.variances = (
            callable_counts,
            (variances if self.weighted else counts).view(ContentArray),
        )
        self._padded, self._has_unknown_variances = None, parts.has_unknown_variances
        self.has_assumed_variances = parts.has_assumed_variances
        if parts.padded is not None and self.ndim > 1:  # only a projection uses the flow bins
            padded = np.array(parts.padded, float)
            strip_flow_bins(padded)[...] = 0
            has_flow, strip_flow_bins(padded)[...] = padded.any(), (counts, variances)
            self._padded = set_read_only(padded) if has_flow else None

    def get_parts(self) -> HistogramParts:
        """Internal: return the complete state, which the constructor accepts."""
        variances = np.asarray(self.variances) if self.weighted else None
        state = self._padded, self._has_unknown_variances, self.origin, self.has_assumed_variances
        return HistogramParts(list(self.axes), self.values(), variances, *state)

    def require_variances(self) -> None:
        """Internal: raise if the contents are densities or sums of weights whose errors are unknown."""
        counts = self.values()
        if self.weighted or not (self._has_unknown_variances or has_fractions(counts)):
            return
        integral = (counts * functools.reduce(np.multiply.outer, self.widths)).sum()
        is_normalised = counts.size > 2 and min(abs(integral - 1), abs(counts.sum() - 1)) < 1e-6
        if self._has_unknown_variances or is_normalised:
            raise InputError(
                f"{self} has contents that are not counts, and no variances. For weights, pass the sums of "
                "squared weights: fk.Histogram(histogram, variances=...). For a density, pass the counts "
                "before normalisation. For expected counts, write fk.Histogram(counts, edges)."
            )

    def replace_contents(self, counts: ArrayLike, variances: ArrayLike | None = None) -> Histogram:
        """Internal: return a histogram with the same axes, other contents and no flow bins."""
        return Histogram(HistogramParts(list(self.axes), counts, variances, origin=create_origin()))

    @classmethod
    def read(cls, path: Any, name: str | None = None, **options: Any) -> Histogram:
        """Read a TH1, TH2 or TH3 from a ROOT file, or a table with one row per bin.

        Parameters
        ----------
        path : str, path-like or sequence of them
            As for `Dataset.read`. The histograms of several files are added.
        name : str, optional
            The histogram's path in a ROOT file. Required if the file has several.
        **options
            `names`, the observable of each axis. For a table: `counts`, `low`, `high`, `centers`, `error`
            and `variances`, which name its columns, and the options of `Dataset.read`.

        Returns
        -------
        Histogram

        Examples
        --------
        >>> import tempfile, numpy as np, uproot, fitkit as fk
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     with uproot.recreate(f"{directory}/run.root") as file:
        ...         file["mass"] = np.histogram([1, 2, 2], 2)
        ...     fk.Histogram.read(f"{directory}/run.root").counts
        array([1., 2.])
        """
        names = options.pop("names", None)
        return cls(read_histogram(path, name, **options), names=names)

    def _validate_contents(self, values: Any, label: str) -> Array:
        array = convert_to_floats(values, f"Histogram: the {label}")
        if array.shape != self.shape:
            raise InputError(
                f"Histogram: {' × '.join(str(len(e)) for e in self.edges)} edges need {label} of shape "
                f"{self.shape}, but they have shape {array.shape}. An axis has one more edge than bins; "
                "for n channels, the edges are np.arange(n + 1) - 0.5."
            )
        self._reject_bins(~np.isfinite(array), f"has NaN, infinite or masked {label}. Correct them.")
        return set_read_only(array.copy())

    def _reject_bins(self, is_invalid: Any, message: str) -> None:
        if is_invalid.any():
            raise InputError(f"Histogram: {self.describe_bin(int(np.argmax(is_invalid)))} {message}")

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of bins of each axis."""
        return tuple(len(edges) - 1 for edges in self.edges)

    @property
    def closed(self) -> tuple[bool, ...]:
        """For each axis, whether the last bin includes its upper edge."""
        return tuple(axis.is_closed for axis in self.axes)

    @property
    def centers(self) -> tuple[Array, ...]:
        """The bin centres, as one array per axis."""
        return tuple(0.5 * (edges[:-1] + edges[1:]) for edges in self.edges)

    @property
    def widths(self) -> tuple[Array, ...]:
        """The bin widths, as one array per axis."""
        return tuple(np.diff(edges) for edges in self.edges)

    def values(self, flow: bool = False) -> Array:
        """Internal: return the bin contents, for UHI. The axes declare no flow bins, so `flow` adds none."""
        return np.asarray(self.counts)

    def describe_bin(self, flat_index: int) -> str:
        """Internal: format the index and edges of the bin `counts.flat[flat_index]` for a message."""
        index = [int(k) for k in np.unravel_index(flat_index, self.shape)]
        ranges = " × ".join(self._format_bin_ranges(flat_index))
        return f"bin {index[0] if self.ndim == 1 else tuple(index)} (counting from 0) at {ranges}"

    def _format_bin_ranges(self, flat_index: int) -> list[str]:
        index = np.unravel_index(flat_index, self.shape)
        return [f"[{e[k]:.10g}, {e[k + 1]:.10g}]" for e, k in zip(self.edges, index, strict=True)]

    def project_onto_observables(self, observables: Sequence[Observable]) -> Histogram:
        """Internal: project onto the axes named by `observables`, in their order, ignoring their ranges."""
        order = match_names(self.names, self.ndim, observables, "The histogram", "axis")
        if not self.weighted:
            self._reject_bins(self.counts < 0, "has a negative count. For sums of weights, pass variances=.")
        parts = self.get_parts().project_onto_axes(order)
        axes = list(map(HistogramAxis.match_observable, parts.axes, observables, strict=True))
        parts = parts._replace(axes=axes, padded=None)
        for index, x in enumerate(observables):
            parts = parts.align_category(index, x) if isinstance(x, Category) else parts
        return Histogram(parts)

    def restrict_to_ranges(self, observables: Sequence[Observable]) -> Histogram:
        """Internal: project onto `observables`, and remove the bins outside their ranges.

        A range that cuts a bin raises `InputError`. An outer edge within rounding of a bound is set to that
        bound. Where the range extends beyond the histogram, the edges are unchanged.
        """
        histogram = self.project_onto_observables(observables)
        if all((e[0], e[-1]) == x.range for e, x in zip(histogram.edges, observables, strict=True)):
            return histogram
        slices = tuple(
            axis.find_bin_slice(*x.range) for axis, x in zip(histogram.axes, observables, strict=True)
        )
        parts = histogram.get_parts().slice_bins(slices)
        axes = [axis.snap_to_range(*x.range) for axis, x in zip(parts.axes, observables, strict=True)]
        return Histogram(parts._replace(axes=axes))

    def find_bin_slice(self, low: float | None, high: float | None, axis: Axis | None = None) -> slice:
        """Internal: return the slice of bins from `low` to `high`, which are as for `between`."""
        return self.axes[self._get_axis_index(axis)].find_bin_slice(low, high)

    def between(self, low: float | None, high: float | None, axis: Axis | None = None) -> Histogram:
        """Select the bins between two edges of an axis.

        Parameters
        ----------
        low, high : float or None
            Each is an edge, a value outside the histogram, or None for no bound, which keeps the flow bin.
        axis : int, str or Observable, optional
            Required in several dimensions.

        Returns
        -------
        Histogram

        Raises
        ------
        InputError
            If a bound lies inside a bin.

        Examples
        --------
        >>> import fitkit as fk
        >>> histogram = fk.Histogram([3, 5, 9, 2], [0, 1, 2, 4, 8])
        >>> histogram.between(2, None).counts
        array([9., 2.])
        """
        return Histogram(self.get_parts().select_range(self._get_axis_index(axis), low, high))

    def rebin(self, bins: int | ArrayLike, axis: Axis | None = None) -> Histogram:
        """Merge adjacent bins, adding their counts and variances.

        Parameters
        ----------
        bins : int or array_like
            The number of bins in each group, or a subset of the edges.
        axis : int, str or Observable, optional
            Required in several dimensions.

        Returns
        -------
        Histogram

        Examples
        --------
        >>> import fitkit as fk
        >>> histogram = fk.Histogram([3, 5, 9, 2], [0, 1, 2, 4, 8])
        >>> histogram.rebin([0, 1, 8]).counts
        array([ 3., 16.])
        """
        return Histogram(self.get_parts().merge_bins(self._get_axis_index(axis), bins))

    def project(self, *axes: Axis) -> Histogram:
        """Sum over all axes except `axes`, including their flow bins, as hist and ROOT do.

        Parameters
        ----------
        *axes : int, str or Observable
            The axes of the result, in order.

        Returns
        -------
        Histogram

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.Histogram([[1, 2], [3, 4]], [[0, 1, 2], [0, 1, 2]], names=["x", "y"]).project("y").counts
        array([4., 6.])
        """
        return Histogram(self.get_parts().project_onto_axes([self._get_axis_index(axis) for axis in axes]))

    def to_numpy(self) -> tuple[Array, ...]:
        """Convert to the format of `np.histogram`.

        Returns
        -------
        tuple of ndarray
            The counts, followed by the edges of each axis.

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.Histogram([3], [0, 1]).to_numpy()
        (array([3.]), array([0., 1.]))
        """
        return self.values(), *self.edges

    def _get_axis_index(self, axis: Axis | None) -> int:
        if isinstance(axis, str | Observable):
            return match_names(self.names, self.ndim, [axis], "The histogram", "axis")[0]
        if axis is None and self.ndim == 1:
            return 0
        if not isinstance(axis, int | np.integer) or not -self.ndim <= axis < self.ndim:
            raise InputError(f"Choose one of the histogram's {self.ndim} axes with axis=, not {axis!r}.")
        return axis % self.ndim

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Histogram:
        """Select bins by a slice of bin indices, such as [10:20], or by one slice per axis."""
        slices = key if isinstance(key, tuple) else (key,)
        if len(slices) > self.ndim or not all(map(_is_bin_slice, slices)):
            raise InputError(
                f"Slice a histogram by bin indices, with up to {self.ndim} slices such as [10:20], not with "
                f"{key!r}. Use between(low, high) for a range, rebin() to merge, and .counts for one bin."
            )
        return Histogram(self.get_parts().slice_bins(slices))

    def _to_boost_histogram_(self) -> Any:
        self.require_variances()
        return convert_to_boost(self.get_parts())

    def __reduce__(self) -> tuple[Any, ...]:
        return Histogram, (self.get_parts(),)

    def __repr__(self) -> str:
        axes = " × ".join(
            f"{len(edges) - 1} bins{f' of {name}' if name else ''} in [{edges[0]:g}, {edges[-1]:g}]"
            for name, edges in zip(self.names or [""] * self.ndim, self.edges, strict=True)
        )
        total_label = "sum of weights" if self.weighted else "total"
        return f"<Histogram: {axes}, {total_label} {self.counts.sum():.10g}>"

    def _repr_html_(self) -> str:
        contents = {"count": self.counts, **({"variance": self.variances} if self.weighted else {})}
        header = [*(self.names or ["bin"] * self.ndim), *contents]
        rows = [
            ["..."] * len(header)
            if k is None
            else [*self._format_bin_ranges(k), *(f"{values.flat[k]:.10g}" for values in contents.values())]
            for k in select_display_rows(self.counts.size)
        ]
        return format_html_table(header, rows, [repr(self)[1:-1]])


def _is_bin_slice(key: Any) -> bool:
    if not isinstance(key, slice) or key.step is not None:
        return False
    return all(isinstance(bound, int | np.integer | None) for bound in (key.start, key.stop))


def _rename_axis(axis: HistogramAxis, name: str) -> HistogramAxis:
    return axis if axis.name == name else attrs.evolve(axis, name=name)


def _validate_axis_names(names: Any, ndim: int) -> tuple[str, ...]:
    axis_names = tuple(map(get_name, names if isinstance(names, list | tuple) else [names]))
    if len(axis_names) != ndim or len({name for name in axis_names if isinstance(name, str)}) != ndim:
        raise InputError(f"Histogram: names must be {ndim} different names, one per axis, not {names!r}.")
    return axis_names
