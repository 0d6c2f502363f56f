"""Cost terms reduced to a few hundred rows of weighted least squares, on which candidates are scored."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fitkit.costs import CostFunction
from fitkit.costs.binned.likelihood import BinnedCost
from fitkit.costs.curves.chi2 import Chi2
from fitkit.costs.fit_ranges import Window
from fitkit.costs.formula import select_subsample
from fitkit.costs.unbinned.likelihood import UnbinnedCost
from fitkit.graph import Array, Expression, Observable
from fitkit.graph.caching import weak_cache
from fitkit.graph.expression import ONE, ZERO, sort_nodes_topologically
from fitkit.graph.functions import exp
from fitkit.graph.logarithms import split_exponent
from fitkit.graph.substitution import substitute_nodes
from fitkit.graph.tables import EVENTS, Column, Slot, reduce_max, sum_over
from fitkit.pdfs import PDF, Product, Sum

#: The part of the range that a row covers, and the number of events to which a model without yields scales.
WIDTH, TOTAL = Column("row width"), Slot("total count")
_MAX_EVENTS, _BINS_PER_SQRT_EVENT, _OUTER_BINS = 200_000, 2.5, 8
#: A histogram with this many entries per bin keeps its bins.
_MIN_MEAN_COUNT = 4
#: A periodic curve is subsampled and not averaged, so it gets more rows.
_PERIODIC_ROW_FACTOR, _MEDIAN_FILTER_SIZE = 2, 5


class ViewFormula(NamedTuple):
    """The part of a view that does not depend on the data.

    Attributes
    ----------
    model
        The prediction for each row.
    shapes
        The formulae in which roles are analysed. They omit normalisations.
    observable
        The observable whose distribution is modelled; None for a curve.
    has_fixed_total
        Whether `model` is scaled to `TOTAL`.
    """

    model: Expression
    shapes: tuple[Expression, ...]
    observable: Observable | None = None
    has_fixed_total: bool = False


class View(NamedTuple):
    """Rows on which `formula.model` approximates `y`. `order` sorts them along the first observable.

    `edges` are the bin edges of a histogram, and None for a curve.
    """

    formula: ViewFormula
    bindings: dict[Any, Any]
    y: Array
    inverse_errors: Array
    order: Any
    edges: Array | None = None

    @property
    def is_one_dimensional(self) -> bool:
        return self.formula.observable is not None or len(self.bindings) == 1

    @property
    def coordinate(self) -> Array:
        """The values of the modelled observable, or of the first observable of a curve."""
        x = self.formula.observable
        return np.asarray(next(iter(self.bindings.values())) if x is None else self.bindings[x])


def get_view_formulae(term: CostFunction) -> tuple[ViewFormula, ...]:
    """Return one formula for a curve, one per observable for a PDF, and none for any other term."""
    if isinstance(term, Chi2):
        return (ViewFormula(term.model, (term.model,)),) if term.observables else ()
    return (
        _build_pdf_formulae(term.model, term.extended) if isinstance(term, BinnedCost | UnbinnedCost) else ()
    )


def build_views(term: CostFunction, min_bins: int, max_rows: int) -> Iterator[View]:
    """Yield a view for each of `get_view_formulae(term)`, with about `max_rows` rows at most.

    A histogram has at least `min_bins` bins, unless the data have fewer.
    """
    for formula in get_view_formulae(term) if term.rows else ():
        if isinstance(term, Chi2):
            yield _build_curve_view(term, formula, max_rows)
        elif isinstance(term, BinnedCost | UnbinnedCost):
            yield _build_count_view(term, formula, min_bins, max_rows)


@weak_cache
def is_periodic(formula: Expression) -> bool:
    return any(node.axes and node.op in ("sin", "cos") for node in sort_nodes_topologically([formula]))


def _build_curve_view(term: Chi2, formula: ViewFormula, max_rows: int) -> View:
    """Average or subsample the points. A Python function must receive all of them in their given order."""
    has_callback = not term.traits.has_exact_derivatives
    points = term.all_points if has_callback and len(term.parts) == 1 else term.points
    xs, y, order = list(points.xs), points.y, np.argsort(points.xs[0], kind="stable")
    errors = np.ones(len(y)) * (term.residual_std or 1.0) if points.error is None else points.error
    if term.loss and len(xs) == 1 and len(y) > 4 * _MEDIAN_FILTER_SIZE:
        padded = np.pad(y[order], _MEDIAN_FILTER_SIZE // 2, "reflect")
        y = np.empty(len(y))
        windows = np.lib.stride_tricks.sliding_window_view(padded, _MEDIAN_FILTER_SIZE)
        y[order] = np.sort(windows, axis=1)[:, _MEDIAN_FILTER_SIZE // 2]
    inverse_errors = 1 / np.where(errors > 0, errors, errors.max() or 1.0)
    if points is not term.points:
        inverse_errors = inverse_errors * np.isin(np.arange(len(y)), term.row_indices)
    is_subsampled = len(xs) > 1 or is_periodic(term.model)
    stride = math.ceil(len(y) / (max_rows * (_PERIODIC_ROW_FACTOR if is_subsampled else 1)))
    if stride > 1 and not has_callback:
        if is_subsampled:
            rows = order[select_subsample(len(y), stride)]
            xs, y, inverse_errors = [x[rows] for x in xs], y[rows], inverse_errors[rows] * stride**0.5
        else:
            unit, starts = inverse_errors.max(), np.arange(0, len(y), stride)
            weights = (inverse_errors[order] / unit) ** 2
            totals = np.add.reduceat(weights, starts)
            *xs, y = (np.add.reduceat(weights * column[order], starts) / totals for column in (*xs, y))
            inverse_errors = unit * np.sqrt(totals)
        order = np.arange(len(y))
    return View(formula, dict(zip(term.observables, xs, strict=True)), y, inverse_errors, order)


def _build_count_view(
    term: BinnedCost | UnbinnedCost, formula: ViewFormula, min_bins: int, max_rows: int
) -> View:
    """Fill a histogram in `formula.observable`. Its bins outside the fit range have no weight."""
    x, model = formula.observable, term.model
    assert x is not None
    axis, (columns, weights, squares, scale) = model.observables.index(x), collect_counts(term)
    bindings = {key: value for key, value in term.bindings.items() if EVENTS not in key.axes}
    allowed_edges = term.data.edges[axis] if isinstance(term, BinnedCost) else None
    values, intervals = columns[x], _get_intervals(term.windows, axis, x)
    if x in model.discrete_observables:
        intervals, allowed_edges = intervals + np.array([-0.5, 0.5]), None
    entries = np.abs(weights) * (np.abs(weights).sum() / (squares.sum() or 1.0))
    edges = _select_edges(values, entries, intervals, min_bins, max_rows, allowed_edges)
    if x in model.discrete_observables:
        edges = np.unique(np.floor(edges) + 0.5)
    else:
        low, high = (
            bound if math.isfinite(bound) else edge
            for bound, edge in zip(x.range, edges[[0, -1]], strict=True)
        )
        outer = np.linspace([low, edges[-1]], [edges[0], high], _OUTER_BINS)
        edges = np.union1d(edges, outer)
    centres, bins = (edges[1:] + edges[:-1]) / 2, np.searchsorted(edges[1:-1], values, side="right")
    counts, variances = (np.bincount(bins, w, len(centres)) for w in (weights, squares))
    is_fitted = ((centres >= intervals[:, :1]) & (centres <= intervals[:, 1:])).any(axis=0)
    widths = np.diff(edges)
    variances = smooth_variances(variances, widths, squares.sum() / (np.abs(weights).sum() or 1.0))
    bindings |= {o: np.full(len(centres), np.median(column)) for o, column in columns.items() if o is not x}
    bindings |= {
        x: np.floor(centres) if x in model.discrete_observables else centres,
        TOTAL: scale * counts.sum(),
    }
    bindings[WIDTH] = widths * (is_fitted | term.extended)
    inverse_errors = is_fitted / (scale * np.sqrt(variances))
    return View(formula, bindings, scale * counts, inverse_errors, np.arange(len(centres)), edges)


def collect_counts(term: BinnedCost | UnbinnedCost) -> tuple[dict[Observable, Array], Array, Array, float]:
    """Return the bin centres or a subsample of the events, their weights and variances, and the stride."""
    model = term.model
    if isinstance(term, BinnedCost):
        axes = zip(model.observables, term.bins.bounds, np.nonzero(term.selection), strict=True)
        columns = {x: (low + high)[indices] / 2 for x, (low, high), indices in axes}
        return columns, term.contents.counts, term.contents.variances, 1.0
    rows = slice(None, None, math.ceil(term.rows / _MAX_EVENTS) or 1)
    columns = {x: term.bindings[x][rows] for x in model.observables + model.conditions}
    weights = np.ones(len(columns[model.observables[0]])) if term.weights is None else term.weights[rows]
    return columns, weights, weights**2, term.rows / (len(weights) or 1)


def smooth_variances(variances: Array, widths: Array, mean_weight: float) -> Array:
    """Average the density over adjacent bins, because observed variances overweight downward fluctuations."""
    density = variances / widths
    padded = np.concatenate([density[..., :1], density, density[..., -1:]], axis=-1)
    smoothed = (padded[..., :-2] + 2 * density + padded[..., 2:]) * (widths / 4)
    clipped: Array = np.clip(smoothed, variances / 2, 2 * variances + 2 * mean_weight**2)
    return clipped + float(mean_weight**2 or 1.0)


def _get_intervals(windows: tuple[Window, ...] | None, axis: int, x: Observable) -> Array:
    return np.array([x.range] if windows is None else [window[axis] for window in windows], dtype=float)


def _select_edges(
    values: Array, weights: Array, intervals: Array, min_bins: int, max_rows: int, allowed: Array | None
) -> Array:
    """Return quantiles of an equal mixture of the data and of a uniform distribution.

    The bins then resolve narrow peaks as well as empty regions. `allowed` holds the edges of binned data.
    """
    bounds = intervals[np.isfinite(intervals)]
    extent = np.concatenate([values, bounds])
    low, high = extent.min(), extent.max()
    high = high if high > low else low + (abs(low) or 1.0)
    if allowed is not None:
        allowed = np.clip(allowed, intervals.min(), intervals.max())
        if len(allowed) <= max_rows + 1 and weights.sum() > _MIN_MEAN_COUNT * len(allowed):
            return np.unique(allowed)
    order = np.argsort(values)
    bin_count = min(max(int(_BINS_PER_SQRT_EVENT * weights.sum() ** 0.5), min_bins), max_rows)
    cumulative = (np.cumsum(weights[order]) - weights[order] / 2) / (weights.sum() or 1.0)
    knots = np.concatenate([[low], values[order], [high]])
    levels = np.concatenate([[0], cumulative, [1]]) + (knots - low) / (high - low)
    edges = np.interp(np.linspace(0, 2, bin_count + 1), levels, knots)
    if allowed is not None:
        edges = allowed[np.minimum(np.searchsorted(allowed, edges), len(allowed) - 1)]
    return np.union1d(edges, bounds)


@weak_cache
def _build_pdf_formulae(model: PDF, extended: bool) -> tuple[ViewFormula, ...]:
    """Normalise each component by a sum over the rows, which needs no integral and preserves its yield."""
    formulae = []
    for x in model.observables:
        total, shapes = ZERO, []
        for coefficient, pdf in _expand_components(model, x):
            factor, exponent = split_exponent(_get_shape(pdf))
            content = WIDTH * factor * exp(exponent - reduce_max(EVENTS, exponent))
            total += coefficient * (content / sum_over(EVENTS, content))
            shapes += [part * WIDTH for part in (coefficient, *_collect_shapes(pdf))]
        if not extended:
            total = TOTAL * total if model.expected is None else TOTAL / model.expected * total
        formulae.append(ViewFormula(total, tuple(shapes), x, not extended))
    return tuple(formulae)


def _expand_components(pdf: PDF, x: Observable) -> list[tuple[Expression, PDF]]:
    """Return the terms of `pdf` as a sum, each as its coefficient and its factor that models `x`."""
    if isinstance(pdf, Sum):
        pairs = zip(pdf.coefficients, pdf.pdfs, strict=True)
        return [(c * inner, factor) for c, part in pairs for inner, factor in _expand_components(part, x)]
    if isinstance(pdf, Product):
        return _expand_components(next(block for block in pdf.blocks if x in set(block.observables)), x)
    return [(ONE, pdf)]


def _get_shape(pdf: PDF) -> Expression:
    return pdf.density if type(pdf).shape is PDF.shape else pdf.unnormalised


def _collect_shapes(pdf: PDF) -> list[Expression]:
    """Return the shapes of the leaves of `pdf`, so that a convolution has the roles of its operands."""
    shapes = [] if pdf.components else [_get_shape(pdf)]
    for part in pdf.components:
        # A resolution may have its own observable, for which the rows have no values.
        replacements = dict.fromkeys(set(part.observables).difference(pdf.observables), pdf.observables[0])
        shapes += [substitute_nodes(shape, replacements) for shape in _collect_shapes(part)]
    return shapes
