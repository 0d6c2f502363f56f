"""A quick test of the goodness of fit, which decides on a search and appears in the status message.

Each test screens with quantities that are already available or cheap, and confirms a failure exactly.
"""

import math
from collections.abc import Iterator

import numpy as np

from fitkit.costs import CostFunction
from fitkit.costs.binned.likelihood import BinnedCost
from fitkit.costs.curves.chi2 import Chi2
from fitkit.costs.unbinned.likelihood import UnbinnedCost
from fitkit.errors import InputError
from fitkit.fitting.batched_linalg import Indices, PerFit, select
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem
from fitkit.fitting.search.broadcasting import BroadcastEvaluator
from fitkit.fitting.search.views import TOTAL, WIDTH, ViewFormula, get_view_formulae
from fitkit.graph import Array, Parameter
from fitkit.graph.tables import EVENTS
from fitkit.pdfs import PDF, Product, Sum
lazy from fitkit.fitting.joint_residuals import compute_term_residuals

#: The goodness-of-fit rejection threshold in standard deviations (one-sided p = 0.001).
MAX_SIGNIFICANCE = 3.09
#: The mean deviance of a bin with k entries exceeds 1 by about 1 / (6 k), and by at most this.
_MAX_DEVIANCE_EXCESS = 0.16
#: Residuals below this fraction of the spread of the data are those of data without noise.
_MIN_RELATIVE_RESIDUAL, _MIN_TREND_ROWS = 1e-5, 10
_MIN_EVENTS, _MIN_TESTED_EVENTS, _MAX_STRIDE, _CELLS_PER_BIN, _QUADRATURE_ERROR = 50, 10_000, 20, 4, 0.02
_UNIFORM_KNOTS, _TAIL_KNOTS = np.linspace(0, 1, 48), np.linspace(0, 1, 8) ** 3


@np.errstate(all="ignore")
def describe_misfit(problem: Problem, point: Point) -> str:
    """Return the evidence that the model at `point` does not describe the data, or "" if there is none."""
    return next(_generate_test_results(problem, point), "") if problem.row_count else ""


def _generate_test_results(problem: Problem, point: Point) -> Iterator[str]:
    terms = [t for t in problem.terms if isinstance(t, Chi2 | BinnedCost) or t.is_constraint]
    terms = [term for term in terms if term.measurements is not None and term.traits.follows_chi_square]
    is_complete, significance = len(terms) == len(problem.terms), -math.inf
    if any(not term.is_constraint for term in terms):
        ndf = sum(term.measurements or 0 for term in terms) - len(problem.free) * is_complete
        excess = sum(_compute_deviance_excess(term) for term in terms if isinstance(term, BinnedCost))
        significance = compute_significance(point.value - excess, ndf) if is_complete else math.inf
        if significance > MAX_SIGNIFICANCE:
            statistic = _compute_chi2(problem, terms, point)
            if (significance := compute_significance(statistic - excess, ndf)) > MAX_SIGNIFICANCE:
                yield f"chi2 / ndf = {statistic:.6g} / {ndf}"
    # Each term is tested separately, so `threshold` divides the Gaussian tail by their count (Bonferroni).
    threshold = math.sqrt(MAX_SIGNIFICANCE**2 + 2 * math.log(len(problem.data_terms)))
    for term in problem.data_terms:
        if isinstance(term, UnbinnedCost):
            yield from _test_events(problem, term, point.x, threshold)
        # A chi-square cannot detect a misfit if the errors are unknown or overestimated.
        is_untested = term not in terms or significance < -MAX_SIGNIFICANCE
        if isinstance(term, Chi2) and is_untested and not problem.is_linear:
            yield from _test_autocorrelation(term, problem.get_term_values(term, point.x), threshold)


def _compute_chi2(problem: Problem, terms: list[CostFunction], point: Point) -> float:
    """Return the sum of the squared residuals of `terms`, which is the cost of one plain histogram."""
    term, *others = problem.terms
    is_histogram = isinstance(term, BinnedCost) and not term.contents.is_weighted
    if is_histogram and not (others or term.merge_key or term.traits.uncertain_templates):
        return float(point.value)
    parts = compute_term_residuals(problem.replace_terms(terms).replace_start(point.x))
    return float(sum(residuals @ residuals for residuals in parts))


def compute_significance(chi2: PerFit, ndf: PerFit) -> PerFit:
    """Convert a chi-square to standard deviations, by the approximation of Wilson and Hilferty."""
    count = select(ndf > 0, ndf, 1)
    variance, ratio = 2 / (9 * count), select(chi2 < 0, 0.0, chi2) / count
    return select(ndf > 0, (ratio ** (1 / 3) - 1 + variance) / variance**0.5, 0.0)


def _compute_deviance_excess(term: BinnedCost) -> float:
    return float(
        _MAX_DEVIANCE_EXCESS
        * (1 / np.maximum(term.contents.counts / (2 * term.contents.mean_weight), 1)).sum()
    )


def compute_adjacent_correlations(residuals: Array, starts: Indices) -> Array:
    """Return the correlation of adjacent `residuals` in each segment, whose first rows are `starts`."""
    products = np.zeros(len(residuals))
    products[1:] = residuals[1:] * residuals[:-1]
    products[starts] = 0.0
    return np.asarray(np.add.reduceat(products, starts) / np.add.reduceat(residuals * residuals, starts))


def _test_autocorrelation(term: Chi2, values: Array, threshold: float) -> Iterator[str]:
    """Test the correlation of adjacent residuals, whose standard deviation is 1 / √n for noise."""
    points = term.points
    if len(points) < _MIN_TREND_ROWS or not points.xs:
        return
    residuals = term.residuals(values)[np.lexsort(points.xs)]
    correlation = compute_adjacent_correlations(residuals, np.zeros(1, dtype=np.intp))[0]
    if correlation * math.sqrt(len(points)) > threshold:
        error = term.residual_std or (0.0 if points.error is None else points.error.mean())
        if error * math.sqrt(residuals @ residuals / len(points)) > _MIN_RELATIVE_RESIDUAL * points.y.std():
            yield f"adjacent residuals have a correlation of {correlation:.2f}"


def _test_events(problem: Problem, term: UnbinnedCost, x: Array, threshold: float) -> Iterator[str]:
    """Compare each observable's distribution with the model, in bins with equal numbers of events."""
    model = term.model
    if (
        term.rows < _MIN_EVENTS
        or term.is_asimov
        or term.templates.uncertain_templates
        or not _is_factorised(model)
    ):
        return
    if term.windows is not None and len(model.observables) > 1:
        return
    rows = slice(None, None, min(math.ceil(term.rows / _MIN_TESTED_EVENTS), _MAX_STRIDE))
    representative = term.representative
    term_values = dict(zip(representative.own_parameters, problem.get_term_values(term, x), strict=True))
    for formula in get_view_formulae(representative):
        if (observable := formula.observable) is None or observable in model.discrete_observables:
            continue
        events = term.bindings[observable][rows]
        if term.weights is None:
            events = np.sort(events)
            sums = squares = np.arange(len(events) + 1.0)
        else:
            order = np.argsort(events)
            events, weights = events[order], np.append(0.0, term.weights[rows][order])
            sums, squares = np.cumsum(weights), np.cumsum(weights**2)
        cell_size = max(int(len(events) ** 0.6 / (1.5 * _CELLS_PER_BIN)), 3)
        # Each of `edges` lies between two distinct values, so that `counts` is correct for quantised data.
        ends = np.searchsorted(events, events[:: cell_size * _CELLS_PER_BIN][1:-1], side="right")
        ends = ends[(ends < len(events)) & (np.diff(ends, prepend=0) > 0)]
        edges, ends = (events[ends - 1] + events[ends]) / 2, np.concatenate([[0], ends, [len(events)]])
        counts, variances = sums[ends[1:]] - sums[ends[:-1]], squares[ends[1:]] - squares[ends[:-1]]
        windows = [window[0] for window in term.windows or ()] or [observable.range]
        contents = _apply_midpoint_rule(term, formula, term_values, events, cell_size, edges, windows)
        ndf = len(counts) - 1
        if (
            not compute_significance(_compare_counts(counts, variances, contents, _QUADRATURE_ERROR), ndf)
            < threshold
        ):
            values = dict(zip(problem.parameters, problem.expand_values(x), strict=True))
            marginal = model if len(model.observables) == 1 else model.projection(observable)
            at, bounds = (
                {p: values[p] for p in marginal.parameters if p in values},
                np.r_[-np.inf, edges, np.inf],
            )
            try:
                cdfs = [marginal.cdf(np.clip(bounds, *window), at=at) for window in windows]
                contents = np.diff(np.sum(cdfs, axis=0))
            except InputError:
                continue
            if (
                compute_significance(chi2 := _compare_counts(counts, variances, contents, 0.0), ndf)
                > threshold
            ):
                yield f"chi2 = {chi2:.6g} for a histogram of {observable.name!r} with {len(counts)} bins"


def _apply_midpoint_rule(
    term: UnbinnedCost,
    formula: ViewFormula,
    values: dict[Parameter, float],
    events: Array,
    cell_size: int,
    edges: Array,
    windows: list[tuple[float, float]],
) -> Array:
    """Apply the midpoint rule between `edges`, on cells that follow the density of the sorted `events`."""
    observable, first, last = formula.observable, events[0], events[-1]
    assert observable is not None
    low, high = max(observable.low, 2 * first - last), min(observable.high, 2 * last - first)
    parts = [
        events[::cell_size], edges, first + (last - first) * _UNIFORM_KNOTS,
        first + (low - first) * _TAIL_KNOTS, last + (high - last) * _TAIL_KNOTS,
    ]  # fmt: skip
    parts += [] if term.windows is None else [np.clip(np.ravel(windows), low, high)]
    knots = np.sort(np.concatenate(parts))
    centres = (knots[1:] + knots[:-1]) / 2
    bindings = {key: value for key, value in term.bindings.items() if EVENTS not in key.axes}
    bindings |= {observable: centres, WIDTH: knots[1:] - knots[:-1], TOTAL: 1.0}
    cells = BroadcastEvaluator(bindings).evaluate_nodes([formula.model], values)[formula.model].ravel()
    if term.windows is not None:
        cells = cells * sum((centres > start) & (centres < stop) for start, stop in windows)
    return np.bincount(np.searchsorted(edges, centres), cells, len(edges) + 1)


def _compare_counts(counts: Array, variances: Array, contents: Array, relative_error: float) -> float:
    """Return the chi-square between `counts` and `contents` scaled to the same total."""
    residuals = counts - contents * (counts.sum() / contents.sum())
    return float(residuals @ (residuals / (variances + (relative_error * counts) ** 2)))


def _is_factorised(pdf: PDF) -> bool:
    """Return whether `pdf` is a sum of products of one-dimensional shapes without conditions."""
    if pdf.conditions or len(pdf.observables) == 1:
        return not pdf.conditions
    return isinstance(pdf, Sum | Product) and all(
        map(_is_factorised, pdf.blocks if isinstance(pdf, Product) else pdf.pdfs)
    )
