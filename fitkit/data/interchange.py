"""Conversion from the histograms of NumPy, hist and ROOT, and the arrays that UHI's protocol needs."""

import math
from typing import Any

import numpy as np

from fitkit.data.axes import HistogramAxis
from fitkit.data.binning import validate_edges
from fitkit.data.histogram_parts import HistogramParts, strip_flow_bins
from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError, import_extra
from fitkit.graph import Array
from fitkit.graph.quantities import split_quantity


class ContentArray(np.ndarray[Any, np.dtype[np.float64]]):
    """An array that is callable, since `counts` and `variances` are attributes here and methods in UHI.

    Arithmetic, indexing and pickling give plain arrays.
    """

    #: If set, a call returns UHI's effective counts, self² / variances.
    variances: Array | None = None

    def __call__(self, flow: Any = False) -> Array:
        values = np.asarray(self)
        # pandas calls a callable column with the data frame, as in assign, and expects its values.
        if self.variances is None or not isinstance(flow, bool):
            return values
        effective_counts = np.zeros(self.shape)
        np.divide(values**2, self.variances, out=effective_counts, where=self.variances != 0)
        return effective_counts

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


def build_axes(edges: Any) -> list[HistogramAxis]:
    """Build the axes for one array of edges, or for a sequence of them."""
    is_nested = np.iterable(edges) and np.iterable(next(iter(edges), None))
    pairs = map(split_quantity, edges if is_nested else [edges])
    return [HistogramAxis(validate_edges(values, "Histogram: edges"), unit=unit) for values, unit in pairs]


def unpack_histogram(source: Any, variances: Any) -> HistogramParts:
    """Convert a UHI histogram or the tuple from `np.histogram`. `variances` replaces its own."""
    if isinstance(source, tuple) and len(source) > 1 and all(np.iterable(item) for item in source):
        return _unpack_tuple(source, variances)
    if not all(hasattr(source, attribute) for attribute in ("axes", "values", "variances", "kind")):
        raise InputError(
            "A Histogram takes counts and edges, the tuple from np.histogram, or a histogram of hist, "
            f"boost-histogram or uproot, but got {type(source).__name__} {source!r:.60}."
        )
    if source.kind != "COUNT":
        raise InputError(
            "Histogram: the input is a profile, which holds means, not counts. Use Points, or Points.read."
        )
    if variances is None and source.variances() is None:
        raise InputError(
            "Histogram: the input was weighted or scaled but did not keep its variances. Fill it with the "
            "Weight storage, or pass variances=."
        )
    axes = list(map(_convert_axis, source.axes))
    if not all(axis.name for axis in axes):
        axes = [_convert_axis(axis, is_named=False) for axis in source.axes]
    padded = _get_padded_contents(source, variances) + _bin_fill_buffer(source, axes)
    counts, own_variances = strip_flow_bins(padded)
    if hasattr(source, "all_members"):
        stores_variances = len(source.member("fSumw2")) > 0
    else:  # boost-histogram stores them as a field beside the values
        stores_variances = not hasattr(source, "view") or bool(source.view().dtype.names)
    is_unknown = variances is None and not stores_variances and has_fractions(counts)
    return HistogramParts(axes, counts, own_variances if variances is None else variances, padded, is_unknown)


def has_fractions(counts: Array) -> bool:
    return bool((counts != np.rint(counts)).any())


def _has_common_factor(counts: Array) -> bool:
    """Whether the contents share a factor, as for a constant integer weight, with a chance below 1e-5."""
    values = np.unique(counts[(counts > 0) & (counts < 2**53)]).astype(np.int64)
    return len(values) >= 10 and len(values) * math.log10(np.gcd.reduce(values) or 1) > 5


def can_be_weighted(counts: Any) -> bool:
    """Whether `counts` has fractions, or floats with a common factor, as from np.histogram with weights."""
    contents = convert_to_floats(counts, "Histogram: the counts")
    is_float = isinstance(counts, np.ndarray) and counts.dtype.kind == "f"
    return has_fractions(contents) or (is_float and _has_common_factor(contents))


def _unpack_tuple(source: tuple[Any, ...], variances: Any) -> HistogramParts:
    counts, *edges = source
    is_unknown = variances is None and can_be_weighted(counts)
    return HistogramParts(
        build_axes(edges[0] if len(edges) == 1 else edges), counts, variances, None, is_unknown
    )


def _convert_axis(axis: Any, is_named: bool = True) -> HistogramAxis:
    name, labels = getattr(axis, "name", "") if is_named else "", None
    if hasattr(axis, "all_members"):  # a TAxis, which has edges even if its bins are labelled
        edges, is_closed = axis.edges(), False
        labels = _get_root_labels(axis)
        if not edges[0] < edges[-1]:
            raise InputError(
                "The histogram has automatic limits that ROOT had not yet chosen when it was written. Call "
                "BufferEmpty(1) before Write()."
            )
    elif not axis.traits.discrete:
        bins, traits = np.array(list(axis)), axis.traits
        edges = np.append(bins[:, 0], bins[-1, 1])
        # boost-histogram puts the upper edge in the last bin only if the axis has no other bin for it.
        is_closed = not any(getattr(traits, key, False) for key in ("overflow", "growth", "circular"))
    else:
        bins = np.array(list(axis))
        if bins.dtype.kind not in "iu" or (np.diff(bins) != 1).any():
            raise InputError(
                f"The histogram has an axis of categories, {bins.tolist()!r:.60}, which has no edges. "
                "Select one category, or sum over them."
            )
        edges, is_closed = np.append(bins, bins[-1] + 1) - 0.5, True
    return HistogramAxis(validate_edges(edges, "Histogram: edges"), name, None, is_closed, labels)


def _get_root_labels(axis: Any) -> tuple[str, ...] | None:
    """Return the label of each bin of a TAxis, or "" if it has none. A label's ID is its bin number."""
    labels = {label.member("@fUniqueID"): str(label) for label in axis.member("fLabels") or ()}
    return tuple(labels.get(index + 1, "") for index in range(len(axis))) if labels else None


def convert_to_boost(parts: HistogramParts) -> Any:
    """Return a histogram of boost-histogram with the contents, variances and axis names of `parts`."""
    boost = import_extra("boost_histogram", "Conversion to hist")
    axes = [boost.axis.Variable(axis.edges, __dict__={"name": axis.name}) for axis in parts.axes]
    histogram = boost.Histogram(*axes, storage=boost.storage.Weight())
    view = histogram.view(flow=parts.padded is not None)
    view["value"], view["variance"] = parts.stack_contents() if parts.padded is None else parts.padded
    return histogram


def _get_padded_contents(source: Any, explicit_variances: Any) -> Array:
    """Return the counts and variances of `source`, with zeros for the flow bins that it does not have."""
    is_root = hasattr(source, "all_members")
    padding = [
        [int(not (is_root or getattr(axis.traits, side, False))) for side in ("underflow", "overflow")]
        for axis in source.axes
    ]
    options = {} if np.all(padding) else {"flow": True}  # UHI itself has no argument flow
    counts, variances = np.asarray(source.values(**options), float), source.variances(**options)
    if variances is None:  # the flow bins get the mean weight of the other bins
        variances = abs(counts) * np.sum(explicit_variances) / (abs(source.values()).sum() or 1)
    return np.pad(np.array([counts, variances], float), [[0, 0], *padding])


def _bin_fill_buffer(source: Any, axes: list[HistogramAxis]) -> Array | float:
    """Return the padded contents of the entries that a ROOT histogram still holds in its fill buffer."""
    buffer = np.asarray(getattr(source, "all_members", {}).get("fBuffer", ()), float)
    if not buffer.size or buffer[0] <= 0:  # buffer[0] < 0 means that the entries are already binned
        return 0.0
    weights, *columns = buffer[1:][: int(buffer[0]) * (len(axes) + 1)].reshape(-1, len(axes) + 1).T
    indices = tuple(np.searchsorted(a.edges, c, side="right") for a, c in zip(axes, columns, strict=True))
    padded = np.zeros((2, *(len(axis) + 2 for axis in axes)))
    np.add.at(padded[0], indices, weights)
    np.add.at(padded[1], indices, weights**2)
    if np.count_nonzero(padded) > np.count_nonzero(strip_flow_bins(padded)) and _can_extend(source):
        raise InputError(
            "The histogram has entries in its fill buffer for which ROOT would extend an axis. Call "
            "BufferEmpty(1) before Write()."
        )
    return padded


def _can_extend(source: Any) -> bool:
    return any(axis.member("fBits2") & 2 for axis in source.axes)  # TAxis::kCanExtend
