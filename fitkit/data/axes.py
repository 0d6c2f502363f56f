"""One axis of a histogram."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs
import numpy as np

from fitkit.data.binning import compute_edge_tolerance, find_edge_index, validate_edges
from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError
from fitkit.estimates.covariance import set_read_only
from fitkit.graph import Array, Observable
from fitkit.graph.quantities import Unit


class AxisTraits(NamedTuple):
    """The traits of an axis, as the UHI protocol defines them."""

    circular: bool = False
    discrete: bool = False
    underflow: bool = False
    overflow: bool = False


@attrs.frozen
class HistogramAxis:
    """The bins of one axis. It is UHI's `PlottableAxis`: a sequence of (lower edge, upper edge)."""

    edges: Array = attrs.field(converter=set_read_only, eq=attrs.cmp_using(np.array_equal))
    #: The name of the observable, or "".
    name: str = ""
    unit: Unit | None = None
    #: Whether the last bin includes its upper edge, as in NumPy. In hist and ROOT it does not.
    is_closed: bool = True
    #: The label of each bin of a labelled ROOT axis.
    labels: tuple[str, ...] | None = None

    traits = AxisTraits()

    def match_observable(self, observable: Observable) -> HistogramAxis:
        """Return this axis with the name of `observable`, and in its unit if both have one."""
        if self.unit is None or not observable.unit:
            return self if self.name == observable.name else attrs.evolve(self, name=observable.name)
        label = f"The bin edges of {observable.name!r}"
        edges = validate_edges(self.unit.convert_values(self.edges, observable.unit, label), label)
        unit = attrs.evolve(self.unit, text=observable.unit)
        return attrs.evolve(self, edges=edges, name=observable.name, unit=unit)

    def snap_to_range(self, low: float, high: float) -> HistogramAxis:
        """Set each outer edge that is within rounding of `low` or `high` to that bound."""
        edges = self.edges.copy()
        if abs(edges[0] - low) <= compute_edge_tolerance(*edges[:2]):
            edges[0] = low
        if abs(edges[-1] - high) <= compute_edge_tolerance(*edges[-2:]):
            edges[-1] = high
        return attrs.evolve(self, edges=edges)

    def select_edges(self, indices: Any) -> HistogramAxis:
        """Return the axis with the edges at `indices`. Merged bins have no labels."""
        has_labels = self.labels and indices[-1] - indices[0] == len(indices) - 1
        labels = self.labels[indices[0] : indices[-1]] if self.labels and has_labels else None
        is_closed = self.is_closed and bool(indices[-1] == len(self))
        edges = validate_edges(self.edges[indices], "The new edges")
        return attrs.evolve(self, edges=edges, is_closed=is_closed, labels=labels)

    def convert_bounds(self, low: Any, high: Any) -> tuple[float, float]:
        """Convert bounds, which may be None or quantities, to numbers on this axis."""
        low = -np.inf if low is None else float(convert_to_floats(low, "low", self.unit))
        return low, np.inf if high is None else float(convert_to_floats(high, "high", self.unit))

    def find_bin_slice(self, low: Any, high: Any) -> slice:
        """Return the slice of bins from `low` to `high`. Raise if a bound lies inside a bin."""
        (low, high), edges = self.convert_bounds(low, high), self.edges
        label = f"The range [{low:.10g}, {high:.10g}]" + (f" of {self.name!r}" if self.name else "")
        try:
            start, stop = find_edge_index(edges, low, label), find_edge_index(edges, high, label)
        except InputError as error:
            bounds = np.clip([low, high], edges[0], edges[-1])
            nearest = (edges[np.abs(edges - bound).argmin()] for bound in bounds)
            advice = "The nearest range of whole bins is ({:.10g}, {:.10g}).".format(*nearest)
            raise InputError(f"{error} {advice}") from None
        if start >= stop:
            raise InputError(
                f"{label} contains no bin: the edges run from {edges[0]:.10g} to {edges[-1]:.10g}."
            )
        return slice(start, stop)

    def find_merged_edges(self, bins: Any) -> Any:
        """Return the indices of the edges that remain for `bins`: a group size, or a subset of the edges."""
        if np.iterable(bins):
            new_edges = validate_edges(bins, "The new edges", self.unit)
            if any(self.is_outside_edges(new_edges[0], new_edges[-1])):
                raise InputError(
                    f"The new edges run from {new_edges[0]:.10g} to {new_edges[-1]:.10g}, beyond the "
                    f"histogram's {self.edges[0]:.10g} to {self.edges[-1]:.10g}. Pass a subset of its edges."
                )
            return np.array([find_edge_index(self.edges, edge, "A new edge") for edge in new_edges])
        if isinstance(bins, int | np.integer) and bins > 0 and len(self) % bins == 0:
            return np.arange(0, len(self) + 1, bins)
        raise InputError(
            f"Cannot merge {len(self)} bins in groups of {bins!r}. Pass a divisor of {len(self)}, or edges."
        )

    def is_outside_edges(self, low: float, high: float) -> tuple[bool, bool]:
        """Whether `low` is below the first edge, and `high` above the last, by more than rounding."""
        return (
            low < self.edges[0] - compute_edge_tolerance(*self.edges[:2]),
            high > self.edges[-1] + compute_edge_tolerance(*self.edges[-2:]),
        )

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, index: int) -> tuple[float, float]:
        return float(self.edges[:-1][index]), float(self.edges[1:][index])

    def __iter__(self) -> Iterator[tuple[float, float]]:
        return zip(self.edges[:-1].tolist(), self.edges[1:].tolist(), strict=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return HistogramAxis, attrs.astuple(self, recurse=False)
