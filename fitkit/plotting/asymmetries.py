"""Asymmetries (N₊ - N₋) / (N₊ + N₋) of data and model, along an observable or a formula."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fitkit.costs.fit_ranges import compute_window_mask, parse_ranges
from fitkit.costs.unbinned import UnbinnedCost
from fitkit.costs.unbinned.interpolated_integrals import bind_table_ranges, substitute_tables
from fitkit.data.binning import fill_histogram
from fitkit.data.count_intervals import compute_clopper_pearson_errors
from fitkit.errors import DomainError, InputError
from fitkit.graph import Array, At, Category, Expression, Observable
from fitkit.graph.logarithms import build_stable_log
from fitkit.graph.parameter import resolve_values
from fitkit.graph.tables import collect_observables
from fitkit.pdfs import PDF
from fitkit.pdfs.sampling import Events
from fitkit.pdfs.windows import find_observable
from fitkit.plotting.curves import Curve, Series
from fitkit.plotting.efficiencies import compute_binomial_pulls
from fitkit.plotting.evaluation import evaluate_formulae
from fitkit.plotting.options import PlotOptions
from fitkit.plotting.spectra.binning import compute_event_edges
from fitkit.plotting.spectra.derived import Variable
from fitkit.plotting.spectra.simulation import evaluate_variables

#: The events generated for the model's line, and the bins of that line.
_MODEL_EVENT_COUNT, _MODEL_BIN_COUNT = 200_000, 100
#: Bins of the line are merged up to about this event count, which limits its noise in the tails.
_MIN_MODEL_BIN_EVENTS = 100
_MAX_STATES = 100


def build_asymmetry_curve(cost: Any, variable: Variable, options: PlotOptions, at: At) -> Curve:
    """Bin the sign of `options.asymmetry`. Events in which it is 0 are omitted."""
    if not isinstance(cost, UnbinnedCost) or not cost.rows:
        raise InputError(
            f"asymmetry={options.asymmetry} needs a PDF and unbinned events, but got {cost!r:.80}. Plot the "
            "result of an unbinned fit, or plot(model, dataset, at=result)."
        )
    model = cost.model
    tag = _resolve_formula(model, options.asymmetry)
    formula = _resolve_formula(model, variable.formula)
    windows = parse_ranges(options.window, model.observables + model.conditions)

    def measure_events(events: Events, weights: Array) -> tuple[Array, Array, Array, Array]:
        """Return the variable, the weights, and the observed and the predicted outcome of tagged events."""
        x, sign = evaluate_variables([formula, tag], at, events, len(weights))
        mask = (sign != 0) & np.isfinite(x)
        if windows is not None:
            mask &= compute_window_mask([events[y] for y in model.observables + model.conditions], windows)
        if not mask.any():
            raise InputError(f"No event has {tag} != 0 in window={options.window}. Check both options.")
        events = {y: column[mask] for y, column in events.items()}
        return x[mask], weights[mask], sign[mask] > 0, _predict_fraction(model, tag, events, at)

    data = {y: cost.bindings[y] for y in model.observables + model.conditions}
    data_weights = np.ones(cost.rows) if cost.weights is None else cost.weights
    x, weights, is_positive, predicted = measure_events(data, data_weights)
    low, high = options.range or (x.min(), x.max())
    span = (low, high) if low < high else (low - 0.5, high + 0.5)
    edges = compute_event_edges(options, span, len(x) // 8)
    squares = weights if cost.is_asimov else weights**2
    total, position, measured, expected, variance = _sum_bins(
        x, edges, weights, [weights * x, weights * is_positive, weights * predicted, squares]
    )
    fraction, trials = np.clip(measured / total, 0, 1), total**2 / variance
    errors = 2 * compute_clopper_pearson_errors(fraction, trials)
    pulls = compute_binomial_pulls(fraction, np.clip(expected / total, 0, 1), trials)
    points = Series(position / total, 2 * measured / total - 1, errors)

    x, weights, _, predicted = measure_events(*_generate_events(cost, data, data_weights, at))
    edges = np.linspace(edges[0], edges[-1], max(_MODEL_BIN_COUNT, 2 * len(edges)))
    edges = _merge_sparse_bins(x, edges)
    total, position, expected = _sum_bins(x, edges, weights, [weights * x, weights * predicted])
    line = Series(position / total, 2 * expected / total - 1)
    return Curve(variable.axis, line, fitted=points, pulls=pulls, y_label="Asymmetry")


def _resolve_formula(model: PDF, key: Any) -> Expression:
    """Return the formula `key`, or the observable that it names, after validating its observables."""
    available = model.observables + model.conditions
    if not isinstance(key, Expression) or isinstance(key, Observable):
        return find_observable(key if isinstance(key, Observable) else str(key), available)
    if not key.axes or not set(collect_observables(key)) <= set(available):
        raise InputError(f"{key} must be a formula in the observables of the model, {available}.")
    return key


def _predict_fraction(model: PDF, tag: Expression, events: Events, at: At) -> Array:
    """Return P(tag > 0 | tag != 0) given each event's values of the observables that are not in `tag`."""
    tags = collect_observables(tag)
    row_count, conditions = len(events[tags[0]]), [x for x in tags if x in set(model.conditions)]
    states: list[Mapping[Any, float]] = [{}]
    if conditions:  # the model does not predict their frequencies
        rows, counts = np.unique([events[x] for x in conditions], axis=1, return_counts=True)
        states = [dict(zip([*conditions, "count"], row, strict=True)) for row in np.vstack([rows, counts]).T]
    for x in (x for x in tags if x in set(model.observables)):
        if not isinstance(x, Category):
            raise InputError(f"asymmetry must be a formula in categories or conditions, not in {x!r}.")
        states = [{**state, x: code} for state in states[: _MAX_STATES + 1] for code in x.codes]
    if len(states) > _MAX_STATES:
        raise InputError(f"asymmetry={tag} has more than {_MAX_STATES} states. Use a Category as the tag.")
    logarithms = np.full((3, row_count), -np.inf)
    (values,) = evaluate_formulae([tag], at, {x: [state[x] for state in states] for x in tags}, len(states))
    for state, sign in zip(states, np.sign(values).astype(int), strict=True):
        if sign:
            columns = events | {x: np.full(row_count, float(state[x])) for x in tags}
            logarithm = np.fmax(_evaluate_log_density(model, at, columns, row_count), -1e300)
            logarithms[sign] = np.logaddexp(logarithms[sign], logarithm + np.log(state.get("count", 1)))
    return np.asarray(np.exp(logarithms[1] - np.logaddexp(logarithms[1], logarithms[-1])))


def _evaluate_log_density(model: PDF, at: At, columns: Events, row_count: int) -> Array:
    """Evaluate with per-event normalisations interpolated as in a fit, unless they are too irregular."""
    density = model.density
    try:
        formula, bindings = substitute_tables(density), bind_table_ranges(density, columns)
        return np.asarray(evaluate_formulae([build_stable_log(formula)], at, bindings, row_count)[0])
    except DomainError:
        return np.asarray(evaluate_formulae([build_stable_log(density)], at, columns, row_count)[0])


def _generate_events(cost: UnbinnedCost, data: Events, weights: Array, at: At) -> tuple[Events, Array]:
    """Draw events in the fit range, with the conditions and, if there are any, the weights of the data."""
    model, rng = cost.model, np.random.default_rng(0)
    rows = np.linspace(0, cost.rows, _MODEL_EVENT_COUNT, endpoint=False).astype(np.intp)
    given = {x: data[x][rows] for x in model.conditions}
    point, _ = model.validate_point(resolve_values(model.parameters, at), given)
    events = model.draw_events(len(rows), rng, point, given) | given
    mask: Any = slice(None)
    if cost.windows is not None:
        mask = compute_window_mask([events[x] for x in model.observables], cost.windows)
    return {x: v[mask] for x, v in events.items()}, (weights[rows] if given else np.ones(len(rows)))[mask]


def _merge_sparse_bins(x: Array, edges: Array) -> Array:
    """Return the subset of `edges` that leaves about `_MIN_MODEL_BIN_EVENTS` of `x` or more in each bin."""
    cumulative = np.cumsum(fill_histogram([x], [edges], None)[0])
    is_kept = np.diff(cumulative // _MIN_MODEL_BIN_EVENTS, prepend=0) > 0
    is_kept &= cumulative[-1] - cumulative >= _MIN_MODEL_BIN_EVENTS
    return np.concatenate([edges[:1], edges[1:][is_kept], edges[-1:]])


def _sum_bins(x: Array, edges: Array, weights: Array, terms: list[Array]) -> Array:
    """Sum `weights` and each of `terms` in the bins whose total weight is positive."""
    sums = np.array([fill_histogram([x], [edges], term)[0] for term in (weights, *terms)])
    return sums[:, sums[0] > 0]
