"""Efficiency curves: the fraction of events that passed, along an observable on which it depends."""

import attrs
import numpy as np
lazy from scipy.special import rel_entr

from fitkit.costs.unbinned import UnbinnedCost
from fitkit.data.binning import fill_histogram
from fitkit.data.count_intervals import compute_clopper_pearson_errors
from fitkit.errors import InputError
from fitkit.graph import Array, At, Observable, convert_to_expression
from fitkit.graph.tables import collect_observables
from fitkit.pdfs import PDF, Binomial
from fitkit.plotting.curves import Curve, Series
from fitkit.plotting.evaluation import evaluate_formulae
from fitkit.plotting.options import PlotOptions
from fitkit.plotting.spectra.binning import compute_event_edges


def get_efficiency_variables(model: PDF) -> tuple[Observable, ...]:
    """Return the observables of a `Binomial`'s efficiency, or () for any other model."""
    return collect_observables(convert_to_expression(model.efficiency)) if isinstance(model, Binomial) else ()


def build_efficiency_curve(cost: UnbinnedCost, x: Observable, options: PlotOptions, at: At) -> Curve:
    """Bin the efficiency in `x`. A model in several variables is averaged over each bin's events."""
    model, columns = cost.model, cost.bindings
    assert isinstance(model, Binomial)
    if options.window is not None or not cost.traits.row_count:
        raise InputError(
            f"The efficiency along {x.name!r} needs events, and takes no window, but got "
            f"{cost.traits.row_count} events and window={options.window!r}. Filter the dataset instead."
        )
    low, high = options.range or (columns[x].min(), columns[x].max())
    span = (low, high) if low < high else (low - 0.5, high + 0.5)
    efficiency = convert_to_expression(model.efficiency)
    trials, predicted = evaluate_formulae(
        [convert_to_expression(model.trials), efficiency], at, columns, len(columns[x])
    )
    edges = compute_event_edges(options, span, int(trials.sum()) // 8)  # half as many bins as for a spectrum
    weights = 1.0 if cost.weights is None else cost.weights
    squares = weights if cost.is_asimov else weights**2
    terms = [weights * trials * term for term in (1, columns[x], predicted)]
    terms += [weights * columns[model.passed], squares * trials]
    sums = np.array([fill_histogram([columns[x]], [edges], term)[0] for term in terms])
    total, *sums_in_bins, variance = sums[:, sums[0] > 0]
    position, expected, measured = np.array(sums_in_bins) / total
    effective_trials = total**2 / variance
    points = Series(
        position, measured, compute_clopper_pearson_errors(np.clip(measured, 0, 1), effective_trials)
    )
    if len(get_efficiency_variables(model)) == 1:
        curve = Curve.create_from_formula(efficiency, attrs.evolve(options, range=(edges[0], edges[-1])), at)
    else:
        curve = Curve(x, Series(position, expected), is_line=False)
    pulls = compute_binomial_pulls(np.clip(measured, 0, 1), expected, effective_trials)
    return attrs.evolve(curve, fitted=points, pulls=pulls, y_label="Efficiency")


def compute_binomial_pulls(measured: Array, expected: Array, trials: Array) -> Array:
    """Return the signed square root of the binomial deviance."""
    deviance = 2 * trials * (rel_entr(measured, expected) + rel_entr(1 - measured, 1 - expected))
    return np.asarray(np.sign(measured - expected) * np.sqrt(np.maximum(deviance, 0)))
