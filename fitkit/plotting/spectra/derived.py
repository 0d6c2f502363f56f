"""The bins and the data of a plot in formulae of the observables, such as a folded variable."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from fitkit.costs.bin_contents import Contents
from fitkit.costs.unbinned import UnbinnedCost
from fitkit.data.binning import fill_histogram
from fitkit.errors import InputError
from fitkit.graph import Array, At, Expression, Observable, convert_to_expression
from fitkit.graph.expression import ONE
from fitkit.graph.tables import collect_observables
from fitkit.pdfs import PDF
from fitkit.pdfs.sampling import Events
from fitkit.plotting.options import PlotOptions, convert_to_list
from fitkit.plotting.spectra.bars import Bars
from fitkit.plotting.spectra.binning import compute_event_edges
from fitkit.plotting.spectra.components import expand_terms
from fitkit.plotting.spectra.expectation import UNCONDITIONAL, Conditions, Slab
from fitkit.plotting.spectra.layout import BinSegment, Layout, compute_scale, parse_slice
from fitkit.plotting.spectra.simulation import Simulation, compute_slab_mask, evaluate_variables

_MAX_LABEL_LENGTH = 60


class Variable(NamedTuple):
    """A `formula` in the observables. `axis` has its name, unit and range, which may be open."""

    axis: Observable
    formula: Expression


def list_variables(choice: Any) -> list[Any]:
    """Convert each formula in `choice`, and each item of a mapping {name or Observable: formula}."""
    variables: list[Any] = []
    for item in convert_to_list(choice):
        if isinstance(item, Expression) and not isinstance(item, Observable):
            item = {str(item) if len(str(item)) <= _MAX_LABEL_LENGTH else "derived variable": item}
        for key, formula in item.items() if isinstance(item, Mapping) else ():
            if not (isinstance(formula, Expression) and collect_observables(formula)):
                raise InputError(f"A derived variable must be a formula in observables, not {formula!r:.60}.")
            variables.append(Variable(key if isinstance(key, Observable) else Observable(key), formula))
        if not isinstance(item, Mapping):
            variables.append(item)
    return variables


class Projector:
    """Histograms of `variables` for the fitted events of `cost`, if any, and the simulation of `model`."""

    def __init__(
        self, model: Any, cost: Any, variables: Sequence[Variable], options: PlotOptions, at: At
    ) -> None:
        if not isinstance(model, PDF) or not isinstance(cost, UnbinnedCost | None):
            raise InputError(
                f"A plot of {variables[0].axis.name!r} needs a PDF and events, not {cost or model!r:.80}. "
                "Write plot(model, events, at=result)."
            )
        available = model.observables + (() if cost is None else model.conditions)
        self.formulae = [variable.formula for variable in variables]
        for x in {*collect_observables(*self.formulae), *model.conditions}.difference(available):
            raise InputError(
                f"The plot needs values of {x!r}, but the model and its data give only {available}."
            )
        window = parse_slice(model, None, options)
        boxes = [dict(zip(model.observables, w, strict=True)) for w in (cost and cost.windows) or ()]
        self.slabs = [_intersect_slabs(box, window) for box in boxes or [{}]]
        self.weights: Array | None = None
        self._has_data, self._is_weighted = cost is not None, False
        if cost is None:
            self.simulation = Simulation(model, ONE, UNCONDITIONAL, at, 0)
            parts = [self.simulation.get_events(term.pdf)[0] for term in expand_terms(model)]
            events = {x: np.concatenate([part[x] for part in parts]) for x in available}
        else:
            events, self.weights = {x: cost.bindings[x] for x in available}, cost.weights
            self._is_weighted = cost.weights is not None and not cost.is_asimov
            weights = np.ones(cost.rows) if cost.weights is None else cost.weights
            total = float(weights.sum())
            conditions = Conditions({x: events[x] for x in model.conditions}, weights / (total or 1))
            conditions = conditions if model.conditions else UNCONDITIONAL
            self.simulation = Simulation(model, compute_scale(cost, total), conditions, at, cost.rows)
        self._select_events(events, at)

    def _select_events(self, events: Events, at: At) -> None:
        row_count = len(next(iter(events.values())))
        values = evaluate_variables(self.formulae, at, events, row_count)
        mask = compute_slab_mask(events, self.slabs, row_count) & np.isfinite(values).all(axis=0)
        self.values, self.weights = values[:, mask], None if self.weights is None else self.weights[mask]

    def compute_edges(self, index: int, axis: Observable, options: PlotOptions) -> Array:
        """Compute the edges for the variable at `index`. An open end is that of the events."""
        values = self.values[index]
        extent = (values.min(), values.max()) if len(values) else (0.0, 1.0)
        low, high = options.range or np.where(np.isfinite(axis.range), axis.range, extent)
        if np.ndim(options.bins) and options.range is None:
            low, high = axis.range
        elif axis.is_discrete or (options.bins is None and high - low <= 100 and not (values % 1).any()):
            return compute_event_edges(
                options, (np.ceil(low) - 0.5, np.floor(high) + 0.5), len(values), (), True
            )
        return compute_event_edges(options, (low, high if high > low else low + 1), min(len(values), 10**6))

    def scale_to_bars(self, bars: Bars) -> None:
        """Scale a model without data and yields to the events in `bars`."""
        terms, edges = expand_terms(self.simulation.model), [bars.edges]
        probabilities = self.simulation.fill_histograms(terms, self.formulae, edges, self.slabs)[0]
        scale = bars.contents.counts[bars.visible_mask].sum() / (
            probabilities[bars.visible_mask].sum() or 1.0
        )
        self.simulation = attrs.evolve(self.simulation, scale=convert_to_expression(scale))

    def build_layout(self, axis: Observable, edges: list[Array]) -> Layout:
        """Build the layout along the first variable. Its contents are the flattened bins of all variables."""
        size, contents = int(np.prod([len(item) - 1 for item in edges])), None
        if self._has_data:
            counts, variances = fill_histogram(list(self.values), edges, self.weights)
            contents = Contents(
                counts.ravel(), variances.ravel() if variances is not None and self._is_weighted else None
            )
        return build_flat_layout(axis, edges[0], size, self.slabs, contents, self.simulation)


def build_flat_layout(
    axis: Observable,
    edges: Array,
    size: int,
    slabs: list[Slab],
    contents: Contents | None,
    simulation: Simulation,
) -> Layout:
    segments = [BinSegment(slice(0, size), slabs, True)]
    low, high = np.resize(edges[:-1], size), np.resize(edges[1:], size)
    return Layout(axis, edges, low, high, segments, contents, simulation.scale, simulation.conditions)


def _intersect_slabs(a: Slab, b: Slab) -> Slab:
    return {**a, **b} | {x: (max(a[x][0], b[x][0]), min(a[x][1], b[x][1])) for x in a.keys() & b.keys()}
