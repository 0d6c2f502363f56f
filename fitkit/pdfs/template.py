"""Shapes taken from a histogram of simulated events or of a control sample."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from fitkit.data import Dataset, Histogram
from fitkit.data.binning import compute_edge_tolerance
from fitkit.data.columns import match_names
from fitkit.data.origins import split_origin
from fitkit.data.sampling_noise import VARIANCE_ADVICE, has_sampling_noise
from fitkit.errors import InputError
from fitkit.graph import Array, Category, Expression, Observable
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.expression import ONE, ZERO
from fitkit.graph.functions import maximum, minimum
from fitkit.graph.parameter import ByName
from fitkit.graph.tables import Axis, Column, locate_row, sum_over, take
from fitkit.pdfs.composition.piecewise_constant import PiecewiseConstantDensity
from fitkit.pdfs.domain import Requirement
from fitkit.pdfs.integration.factorisation import AdjustableColumn
from fitkit.pdfs.pdf import PDF
from fitkit.pdfs.sampling import Events
from fitkit.pdfs.windows import is_full_range
lazy from fitkit.pdfs.integration import Box


def _convert_histogram(source: Any) -> Histogram:
    if isinstance(source, Dataset):
        raise InputError(
            f"Template takes a histogram, not {source!r:.60}. Use data.binned(x, bins), or KernelDensity."
        )
    return Histogram(source)


class Template(PiecewiseConstantDensity, PDF):
    """A histogram as a density: count / (bin volume · Σ counts) in each bin, and zero beyond the bins.

    Parameters
    ----------
    x : Observable or list of Observable
        The observable of each axis. A `Category` needs one bin per value, whose width counts as 1.
    histogram : Histogram
        The bin contents, or any argument that `fk.Histogram` accepts.
    exact : bool, default False
        If True, fits neglect the statistical errors of the bin contents.

    Examples
    --------
    >>> import fitkit as fk
    >>> x = fk.Observable("x", 0, 7)
    >>> fk.Template(x, fk.Histogram([10, 30, 20], [0, 1, 3, 7])).pdf([0.5, 2, 7]).round(4)
    array([0.1667, 0.25  , 0.0833])
    >>> model = fk.Parameter("n", 50) * fk.Template(x, fk.Histogram([25], [0, 7]))
    >>> round(fk.fit(model, fk.Histogram([100], [0, 7])).errors["n"], 4)
    22.3607
    """

    x: Observable | Sequence[Observable]
    histogram: Histogram = attrs.field(converter=_convert_histogram)
    exact: bool = False

    @cached_property
    def observables(self) -> tuple[Observable, ...]:
        listed = tuple(map(self.validate_observable, self.x if isinstance(self.x, tuple) else [self.x]))
        if not listed or len({x.name for x in listed}) < len(listed):
            raise InputError(f"Template: x must be one or more distinct observables, but got {self.x!r}.")
        return listed

    @cached_property
    def source_axes(self) -> tuple[int, ...]:
        """Internal: for each observable, its axis in `source_histogram`."""
        return tuple(sorted(self._histogram_axes).index(axis) for axis in self._histogram_axes)

    @cached_property
    def source_histogram(self) -> Histogram:
        """Internal: `histogram`, summed over the axes that are not observables."""
        axes = sorted(self._histogram_axes)
        return self.histogram if len(axes) == self.histogram.ndim else self.histogram.project(*axes)

    @cached_property
    def origin(self) -> str:
        """The identifier of the simulated sample. Templates with equal origins fluctuate together."""
        return split_origin(self.source_histogram.origin)[0]

    @cached_property
    def _histogram_axes(self) -> Sequence[int]:
        return match_names(
            self.histogram.names, self.histogram.ndim, self.observables, "The histogram", "axis"
        )

    @cached_property
    def _projected_histogram(self) -> Histogram:
        return self.histogram.project_onto_observables(self.observables)

    @cached_property
    def clipped_histogram(self) -> Histogram:
        """The histogram clipped to the ranges. A clipped bin keeps its density and relative error."""
        source = self._projected_histogram
        if not self.exact:
            self.histogram.require_variances()
            if source.has_assumed_variances and has_sampling_noise(source.values()):
                raise InputError(
                    f"Template: the contents of {source} fluctuate like sums of weights, but it has no "
                    f"variances. {VARIANCE_ADVICE} To neglect their errors, pass exact=True."
                )
        edges = [_clip_edges(old, x) for x, old in zip(self.observables, source.edges, strict=True)]
        counts = rebin_values(source.counts, source.edges, edges)
        clipped = Histogram(
            counts, edges, rebin_values(source.variances, source.edges, edges, 2), source.names
        )
        if (counts < 0).any():
            index = int(np.argmax(counts < 0))
            raise InputError(
                f"Template: {clipped.describe_bin(index)} holds {counts.flat[index]:g}, but a density cannot "
                "be negative. Merge it with its neighbours, using rebin()."
            )
        if not counts.any():
            raise InputError(
                f"Template: {source} is empty in {self.observables}. Check the range. If the sample has no "
                "events in this channel, remove it from the sum."
            )
        return clipped

    @cached_property
    def bin_coverage(self) -> Array:
        """For each bin of `in_range`, a positive number if `histogram` covers it, and otherwise 0."""
        source = self._projected_histogram
        return rebin_values(np.ones(source.shape), source.edges, self.clipped_histogram.edges).ravel()

    @identity_cached_property
    def bin_probabilities(self) -> Column:
        """The probability of each bin of `in_range`. A cost may bind other values to this column."""
        counts, column_type = self.clipped_histogram.counts, Column if self.exact else AdjustableColumn
        return column_type("template", Axis("template bins"), (counts / counts.sum()).ravel())

    @identity_cached_property
    def integrals(self) -> Column:
        """The placeholder for the probability of each data bin, which a binned cost precomputes."""
        return Column("template integral")

    @identity_cached_property
    def density(self) -> Expression:
        row = ZERO
        for x, edges in zip(self.observables, self.clipped_histogram.edges, strict=True):
            index = locate_row(Column("edge", Axis("template edges"), edges[:-1]), x)
            row = index if row is ZERO else (len(edges) - 1) * row + index
        axes = zip(self.observables, self._bin_bounds, strict=True)
        widths = (high - low for x, (low, high) in axes if not isinstance(x, Category))
        return take(self.bin_probabilities / math.prod(widths), row)

    def integrate_box(self, box: Box) -> Expression:
        if not any(x in box for x in self.observables):
            return self.density
        overlap = ONE
        for x, (start, end) in zip(self.observables, self._bin_bounds, strict=True):
            if isinstance(x, Category):
                low, high = box.get(x, (x, x))
                overlap *= (start >= low) & (start <= high)
            elif x not in box:
                overlap *= ((x >= start) & ((x < end) | (end == x.high))) / (end - start)
            elif not is_full_range(box, [x]):
                low, high = box[x]
                overlap *= maximum(minimum(end, high) - maximum(start, low), 0) / (end - start)
        return sum_over(self.bin_probabilities.axis, self.bin_probabilities * overlap)

    def get_edges(self, x: Observable) -> Array:
        return self.clipped_histogram.edges[self.observables.index(x)]

    def rebin_onto_edges(self, per_bin: Array, edges: Mapping[Observable, Array]) -> Array:
        """Rebin `per_bin` from the bins of `in_range` onto `edges`, with the axes in the order of `edges`."""
        new_edges = [edges[x] for x in self.observables]
        sums = rebin_values(
            per_bin.reshape(self.clipped_histogram.shape), self.clipped_histogram.edges, new_edges
        )
        return sums.transpose([self.observables.index(x) for x in edges])

    def build_own_requirements(self) -> Sequence[Requirement]:
        return ()

    def draw_events(self, count: int, rng: np.random.Generator, at: ByName[float], given: Events) -> Events:
        bins = rng.choice(self.clipped_histogram.counts.size, count, p=self.bin_probabilities.values)
        axes = zip(self.observables, self._bin_bounds, strict=True)
        return {x: rng.uniform(*(np.asarray(bound.values)[bins] for bound in bounds)) for x, bounds in axes}

    @identity_cached_property
    def _bin_bounds(self) -> list[tuple[Column, Column]]:
        """For each observable, the lower and upper edge of every bin. For a category, both are its value."""
        axis, histogram = self.bin_probabilities.axis, self.clipped_histogram
        bounds = []
        for x, edges, index in zip(
            self.observables, histogram.edges, np.indices(histogram.shape), strict=True
        ):
            low, high = (np.array(x.codes),) * 2 if isinstance(x, Category) else (edges[:-1], edges[1:])
            bounds.append(
                (Column("low", axis, low[index.ravel()]), Column("high", axis, high[index.ravel()]))
            )
        return bounds


def collect_templates(model: PDF) -> list[Template]:
    """Collect the distinct templates in the tree of `model`."""
    if isinstance(model, Template):
        return [model]
    return list(dict.fromkeys(template for c in model.components for template in collect_templates(c)))


def has_equal_edges(first: Array, second: Array) -> bool:
    """Return whether the arrays are bitwise equal, in a tenth of the time of `np.array_equal`."""
    return first is second or (first.shape == second.shape and first.tobytes() == second.tobytes())


def snap_to_edges(points: Array, edges: Array) -> Array:
    """Replace each of `points` that is within rounding tolerance of one of `edges` by that edge."""
    if has_equal_edges(points, edges):
        return points
    upper_index = edges[1:-1].searchsorted(points) + 1
    low, high = edges[upper_index - 1], edges[upper_index]
    nearest = np.where(points - low < high - points, low, high)
    return np.where(np.abs(points - nearest) <= compute_edge_tolerance(low, high), nearest, points)


def rebin_values(values: Array, old: Sequence[Array], new: Sequence[Array], power: int = 1) -> Array:
    """Rebin `values` from the edges `old` to `new`, weighting each by its overlap fraction to the `power`."""
    for axis, (source, target) in enumerate(zip(old, new, strict=True)):
        if has_equal_edges(source, target):
            continue
        target = snap_to_edges(target, source)
        edges = np.union1d(source[(source > target[0]) & (source < target[-1])], target)
        index = np.clip(np.searchsorted(source, edges[:-1], side="right") - 1, 0, len(source) - 2)
        is_covered = (edges[:-1] >= source[0]) & (edges[1:] <= source[-1])
        fractions = is_covered * np.diff(edges) / np.diff(source)[index]
        terms = np.moveaxis(values, axis, -1)[..., index] * fractions**power
        starts = np.minimum(np.searchsorted(edges, target[:-1]), len(edges) - 2)
        values = np.moveaxis(np.add.reduceat(terms, starts, axis=-1) * (np.diff(target) > 0), -1, axis)
    return values


def _clip_edges(edges: Array, x: Observable) -> Array:
    if isinstance(x, Category):
        if (np.diff(np.searchsorted(x.edges, edges)) > 1).any():
            raise InputError(f"Template: a bin holds several values of {x!r:.200}. Use one bin per value.")
        return x.edges
    low, high = x.range
    if (edges[0], edges[-1]) == (low, high):
        return edges
    first, last = snap_to_edges(np.array([low, high]), edges)
    return np.concatenate([[low], edges[(edges > first) & (edges < last)], [high]])
