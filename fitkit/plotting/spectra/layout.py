"""The bins of a plot of one observable, with their data and their relation to the fit range."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from fitkit.costs import bin_statistics
from fitkit.costs.bin_contents import Contents
from fitkit.costs.binned.likelihood import BinnedCost
from fitkit.costs.fit_ranges import Window, integrate_windows
from fitkit.costs.unbinned import UnbinnedCost
from fitkit.data import Dataset, Histogram
from fitkit.data.binning import fill_histogram
from fitkit.errors import InputError
from fitkit.graph import Array, At, Category, Expression, Observable, convert_to_expression
from fitkit.graph.blinding import SamplingValues
from fitkit.graph.expression import ONE, ZERO
from fitkit.graph.parameter import resolve_values
from fitkit.graph.tables import Column
from fitkit.pdfs import PDF
from fitkit.pdfs.template import collect_templates, snap_to_edges
from fitkit.pdfs.windows import parse_window
from fitkit.plotting.evaluation import evaluate_formulae
from fitkit.plotting.options import PlotOptions, select_by_name, validate_range
from fitkit.plotting.spectra.bars import Bars
from fitkit.plotting.spectra.binning import compute_event_edges, rebin_histogram, replace_infinite_bounds
from fitkit.plotting.spectra.expectation import UNCONDITIONAL, Conditions, Slab, summarise_conditions

_EXPECTED = Column("expected")
#: The probability beyond each open end of the x axis, for a model that is drawn without data.
_TAIL_FRACTION = 1e-3
#: The maximum distance of an automatic axis limit from the nearest quartile, in interquartile ranges.
_MAX_TAIL_LENGTH = 10


class BinSegment(NamedTuple):
    """Adjacent bins that are integrated over the same slabs of the other observables."""

    bins: slice
    slabs: list[Slab]
    is_fitted: bool


@attrs.frozen(eq=False)
class Layout:
    """The bins of a plot, their data, and the bounds and scale for integrating the model over them."""

    x: Observable
    edges: Array
    #: The integration bounds of each bin: for a discrete x, the first and last integer.
    low: Array
    high: Array
    segments: list[BinSegment]
    contents: Contents | None = None
    scale: Expression = ONE
    conditions: Conditions = UNCONDITIONAL
    #: The cost's own residuals, if its bins are the ones that are drawn.
    residuals: Array | None = None

    @property
    def is_fitted(self) -> NDArray[np.bool_]:
        return np.concatenate([np.full(len(self.low[s.bins]), s.is_fitted) for s in self.segments])

    @property
    def is_populated(self) -> NDArray[np.bool_]:
        """False for each bin between two values of a category."""
        low, high = self.low, self.high
        return (
            np.less_equal(*self.x.narrow_intervals(low, high))
            if isinstance(self.x, Category)
            else np.full(len(low), True)
        )

    def compute_pulls(self, expected: Array, template_variance: Array) -> Array:
        """Return the signed square root of each bin's deviance, nearly Gaussian even at low counts."""
        assert self.contents is not None
        if self.residuals is not None:
            return self.residuals
        data = self.contents
        columns = {_EXPECTED: expected, bin_statistics.VARIANCE: data.variances}
        columns |= {bin_statistics.WEIGHT: data.weights, bin_statistics.EXCESS: data.excess_variances}
        deviance = bin_statistics.build_effective_deviance(_EXPECTED)
        squares = evaluate_formulae([deviance], None, columns, len(expected))[0]
        data_variance = data.predict_variances(expected)
        total = data_variance + template_variance
        fraction = np.divide(data_variance, total, out=np.ones(len(total)), where=data_variance > 0)
        pulls = np.sign(data.counts - expected) * np.sqrt(np.maximum(squares, 0) * fraction)
        return np.asarray(np.where(self.is_fitted & self.is_populated, pulls, np.nan))


def build_model_layout(
    model: PDF, x: Observable, options: PlotOptions, at: At, existing_bars: Bars | None
) -> Layout:
    """Build the layout of a model alone. A model without yields is scaled to `existing_bars`."""
    if model.conditions:
        raise InputError(
            f"{model} depends on the per-event {model.conditions[0].name!r}, so it has no single curve. "
            "Plot it with data, as plot(model, data), or multiply it by a PDF for that observable."
        )
    extent = x.range if np.isfinite(x.range).all() else _estimate_extent(model, x, at)
    edges = _compute_edges(model, x, options, extent, 10_000, None)
    layout = _build_layout(model, x, edges, None, parse_slice(model, x, options))
    if existing_bars is None or model.extended:
        return layout
    low, high = existing_bars.edges[:-1], existing_bars.edges[1:]
    covered = existing_bars.visible_mask & (low + high >= 2 * x.low) & (low + high <= 2 * x.high)
    runs = np.flatnonzero(np.diff(covered, prepend=False, append=False)).reshape(-1, 2)
    if not len(runs):
        raise InputError(
            f"The data on these axes lie outside {x!r}, so {model} cannot be scaled to them. Check the "
            "range, or pass other axes as ax=."
        )
    slabs = layout.segments[0].slabs
    boxes = [{**slab, **model.build_box({x: existing_bars.edges[run]})} for run in runs for slab in slabs]
    inside = sum(map(model.integrate_box, boxes), ZERO)
    return attrs.evolve(layout, scale=float(existing_bars.contents.counts[covered].sum()) / inside)


def _estimate_extent(model: PDF, x: Observable, at: At) -> tuple[float, float]:
    """Return the part of an open range that holds the model, without the far part of a heavy tail."""
    values = model.sample(20_000, seed=0, at=SamplingValues.resolve_point(model.parameters, at))[x]
    if x in model.discrete_observables:
        return values.min(), values.max()
    low, lower_quartile, upper_quartile, high = np.quantile(
        values, [_TAIL_FRACTION, 0.25, 0.75, 1 - _TAIL_FRACTION]
    )
    margin = _MAX_TAIL_LENGTH * (upper_quartile - lower_quartile)
    return max(low, lower_quartile - margin), min(high, upper_quartile + margin)


def build_unbinned_layout(cost: UnbinnedCost, x: Observable, options: PlotOptions) -> Layout:
    model, data, window = cost.model, cost.data, parse_slice(cost.model, x, options)
    extent = data.get_column_range(x) if len(data) else (0, 1)
    edges = _compute_edges(model, x, options, extent, cost.rows, cost.windows)
    layout = _build_layout(model, x, edges, cost.windows, window)
    weights = data.weights
    fitted = np.True_ if cost.selection is None else cost.selection
    in_slice = _select_events(data, {y: window.get(y, y.range) for y in model.observables + model.conditions})
    sums = _sum_bin_weights(data, fitted & in_slice, x, edges)
    if not layout.is_fitted.all():
        # An event on the upper bound of a window was fitted, so it is counted in the bin below that bound.
        for k in np.flatnonzero(layout.is_fitted[:-1] & ~layout.is_fitted[1:]):
            sums[:, k] += sums[:, k + 1]
        sums = np.where(layout.is_fitted, sums, _sum_bin_weights(data, ~fitted & in_slice, x, edges))
    total = float(cost.rows if weights is None else weights[fitted if np.ndim(fitted) else slice(None)].sum())
    conditions = _collect_conditions(cost, fitted, window, total) if model.conditions else UNCONDITIONAL
    contents = Contents(sums[0], None if weights is None or cost.is_asimov else sums[1])
    return attrs.evolve(layout, contents=contents, scale=compute_scale(cost, total), conditions=conditions)


def _select_events(data: Dataset, box: Slab) -> Any:
    """Return the mask of events inside `box`, or True if all are inside."""
    cutting = [
        (y, a, b)
        for y, (a, b) in box.items()
        if data.get_column_range(y)[0] < a or data.get_column_range(y)[1] > b
    ]
    return np.all([(data[y] >= a) & (data[y] <= b) for y, a, b in cutting], axis=0)


def _sum_bin_weights(data: Dataset, mask: Any, x: Observable, edges: Array) -> Array:
    """Return two rows: per bin, the sum of weights and of squared weights of the events in `mask`."""
    rows = mask if np.ndim(mask) else slice(None)
    weights = None if data.weights is None else data.weights[rows]
    counts, variances = fill_histogram([data.get_finite_column(x)[rows]], [edges], weights)
    return np.array([counts, counts if variances is None else variances])


def _collect_conditions(cost: UnbinnedCost, fitted: Any, window: Slab, total: float) -> Conditions:
    """Collect the conditions of the fitted events in `window`, over which the model is averaged."""
    data, observables = cost.data, cost.model.conditions
    in_slice = _select_events(data, {y: window[y] for y in observables if y in window})
    mask = np.broadcast_to(fitted & in_slice, len(data))
    if not mask.any():
        raise InputError(
            f"There are no events in the range over which to average {observables}. Widen window={window!r} "
            "or the fit range."
        )
    fractions = (np.ones(mask.sum()) if data.weights is None else data.weights[mask]) / total
    return summarise_conditions({y: data.get_finite_column(y)[mask] for y in observables}, fractions)


def build_binned_layout(cost: BinnedCost, x: Observable, options: PlotOptions, at: At) -> Layout:
    model, histogram, axis = cost.model, cost.data, cost.model.observables.index(x)
    projection, window = _project_histogram(cost, axis, parse_slice(model, x, options))
    rebinned = rebin_histogram(options, projection)
    (edges,), (low, high) = rebinned.edges, cost.bins.bounds[axis]
    first = np.searchsorted(histogram.edges[axis], edges)
    low, high = low[first[:-1]], high[first[1:] - 1]
    rows = np.arange(len(low))
    if isinstance(x, Category):
        low, high, rows = _insert_gap_bins(low, high)
    if x in model.discrete_observables:
        edges = np.append(low, high[-1] + 1) - 0.5
    cuts = np.array([c for c in _list_cuts(model, x, cost.windows) if edges[0] < c < edges[-1]])
    for cut in np.setdiff1d(snap_to_edges(cuts, edges), edges):
        raise InputError(
            f"A merged bin would contain the bound {cut:g} of the fit range. Change "
            f"bins={options.bins!r:.60} so that it is an edge."
        )
    residuals = None
    if histogram.ndim == 1 and (np.diff(first) == 1).all():
        residuals = np.full(histogram.shape, np.nan)
        residuals[cost.selection] = cost.residuals(resolve_values(cost.own_parameters, at))
        residuals = np.append(residuals[first[:-1]], np.nan)[rows]
    layout = _build_layout(model, x, edges, cost.windows, window)
    counts, variances = (np.append(values, 0.0)[rows] for values in (rebinned.counts, rebinned.variances))
    contents = Contents(counts, variances if histogram.weighted else None)
    scale = compute_scale(cost, float(cost.contents.counts.sum()))
    return attrs.evolve(layout, low=low, high=high, contents=contents, scale=scale, residuals=residuals)


def _insert_gap_bins(low: Array, high: Array) -> tuple[Array, Array, Any]:
    """Return integer bounds with one bin for each gap, and each bin's original index, or -1 for a gap."""
    populated = np.flatnonzero(low <= high)
    starts = np.union1d(low[populated], high[populated] + 1)
    rows = np.full(len(starts) - 1, -1)
    rows[np.searchsorted(starts, low[populated])] = populated
    return starts[:-1], starts[1:] - 1, rows


def _project_histogram(cost: BinnedCost, axis: int, window: Slab) -> tuple[Histogram, Slab]:
    """Project the bins in `window` on `axis`, and return the bounds covered in the other axes."""
    model, histogram, covered = cost.model, cost.data, dict(window)
    others = tuple(k for k in range(histogram.ndim) if k != axis)
    visible_mask = cost.selection | ~cost.selection.any(axis=others, keepdims=True)
    selected = Histogram(histogram.counts * visible_mask, histogram.edges, histogram.variances * visible_mask)
    for k in others:
        y, (low, high) = model.observables[k], cost.bins.bounds[k]
        if y in model.discrete_observables:
            first, last = window.get(y, y.range)
            bin_indices = np.flatnonzero((high >= first) & (low <= last))
            part = slice(int(bin_indices.min(initial=len(low))), int(bin_indices.max(initial=-1)) + 1)
        else:
            part = selected.find_bin_slice(*window.get(y, y.range), k)
        selected = selected[(slice(None),) * k + (part,)]
        covered[y] = float(low[part][0]), float(high[part][-1])
    return selected.project(axis), covered


def compute_scale(cost: UnbinnedCost | BinnedCost, total: float) -> Expression:
    """Return 1 for an extended cost, otherwise the factor that gives `total` events in the fit range."""
    if cost.extended:
        return ONE
    model = cost.model
    inside = ONE if cost.windows is None else integrate_windows(model, cost.windows)
    return total / (inside if model.expected is None else inside * model.expected)


def parse_slice(
    model: PDF, x: Observable | None, options: PlotOptions
) -> dict[Observable, tuple[float, float]]:
    """Return the bounds of `options.window` in the observables other than `x`."""
    if not isinstance(options.window, Mapping | None):
        raise InputError(f"Write a slice as window={{name: (low, high)}}, not as {options.window!r:.60}.")
    window = {}
    for key, bounds in (options.window or {}).items():
        (y,) = select_by_name(key, model.observables + model.conditions, "observable", "The model")
        if y in model.observables or y.is_discrete:
            low, high = (convert_to_expression(end).value for end in parse_window({y: bounds}, [y])[y])
        else:
            low, high = validate_range(bounds, f"The window in {y.name!r}") or y.range
        if y is not x:
            window[y] = low, high
    return window


def _list_cuts(model: PDF, x: Observable, windows: tuple[Window, ...] | None) -> list[float]:
    axis = model.observables.index(x)
    return [end for window in windows or () for end in _get_outer_edges(model, x, *window[axis])]


def _get_outer_edges(model: PDF, x: Observable, low: float, high: float) -> tuple[float, float]:
    """Return the plot edges of [low, high]. Each integer of a discrete `x` has a bin of width 1."""
    return (np.ceil(low) - 0.5, np.floor(high) + 0.5) if x in model.discrete_observables else (low, high)


def _compute_edges(
    model: PDF,
    x: Observable,
    options: PlotOptions,
    extent: Any,
    event_count: int,
    windows: tuple[Window, ...] | None,
) -> Array:
    discrete, has_edges = x in model.discrete_observables, bool(np.ndim(options.bins))
    low, high = x.range
    if options.range is not None:
        low, high = max(low, options.range[0]), min(high, options.range[1])
        if low >= high:
            raise InputError(
                f"range={options.range} lies outside {x!r}, where the model is defined. Pass an overlapping "
                "range."
            )
    elif discrete and not has_edges and not isinstance(x, Category) and high - low > 30:
        margin = 1 + math.ceil(0.1 * (extent[1] - extent[0]))
        low, high = max(low, min(extent[0], high) - margin), min(high, max(extent[1], low) + margin)
    if not (discrete or has_edges or np.isfinite([low, high]).all()):
        low, high = replace_infinite_bounds((low, high), extent, options.logx)
    if isinstance(x, Category) and options.bins is None:  # a gap between two values is one empty bin
        options = attrs.evolve(options, bins=np.union1d(x.codes, np.add(x.codes, 1)) - 0.5)
    templates = [t for t in collect_templates(model) if x in set(t.observables)]
    if templates and options.bins is None:
        options = attrs.evolve(options, bins=templates[0].get_edges(x))
    span = _get_outer_edges(model, x, low, high)
    return compute_event_edges(options, span, event_count, _list_cuts(model, x, windows), discrete)


def _build_layout(
    model: PDF, x: Observable, edges: Array, windows: tuple[Window, ...] | None, window: Slab
) -> Layout:
    """Where x lies in no window of the fit, the other observables are not restricted by them either."""
    full_range = tuple(y.range for y in model.observables)
    axis, centres = model.observables.index(x), 0.5 * (edges[:-1] + edges[1:])

    def build_slabs(covering: list[Window]) -> list[Slab]:
        boxes = [
            {
                y: (max(a, window.get(y, y.range)[0]), min(b, window.get(y, y.range)[1]))
                for y, (a, b) in zip(model.observables, box, strict=True)
                if y is not x
            }
            for box in covering
        ]
        return [box for box in boxes if all(a <= b for a, b in box.values())]

    cut_indices = np.searchsorted(centres, _list_cuts(model, x, windows))
    bounds = np.unique([0, *cut_indices, len(centres)]).astype(int)
    segments = []
    for start, end in itertools.pairwise(bounds.tolist()):
        spans = [(box, _get_outer_edges(model, x, *box[axis])) for box in windows or [full_range]]
        covering = [box for box, (low, high) in spans if low < centres[start] < high]
        segments.append(BinSegment(slice(start, end), build_slabs(covering or [full_range]), bool(covering)))
    half = 0.5 * (x in model.discrete_observables)
    return Layout(x, edges, edges[:-1] + half, edges[1:] - half, segments)
