"""Monte Carlo integration: a quadrature rule whose nodes are the events of a simulated sample."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fitkit.errors import InputError
from fitkit.graph import Array, Category, Expression, Observable
from fitkit.graph.expression import ONE, ZERO, sort_nodes_topologically
from fitkit.graph.functions import build_polynomial, where
from fitkit.graph.parameter import collect_parameters
from fitkit.graph.tables import Axis, Column, collect_observables, locate_row, sum_over, take
from fitkit.pdfs.integration.integrators import Bounds
from fitkit.pdfs.integration.masks import apply_masks
from fitkit.pdfs.integration.substitution import substitute_expression
lazy from fitkit.graph.separation import separate_summand

#: A marginal density is a histogram with about this many events per cell, within the limits on its size.
_EVENTS_PER_CELL, _MAX_BINS, _MAX_CELLS = 1000, 100, 1000
#: A category with at most this many values gets one sum per value, instead of one per event.
_MAX_CATEGORY_VALUES = 16


class SampleOrigin(NamedTuple):
    """The dataset from which a `SampleRule` takes its events."""

    #: The same object for all rules of one dataset, whose statistical errors are correlated.
    identity: object
    row_count: int
    #: The row of each event of the rule.
    row_indices: NDArray[np.intp]
    has_declared_volume: bool


class SampleRule:
    """The `Integrator` ∫ f = Σ weight · f(event), over the observables in `events`."""

    def __init__(
        self,
        events: Mapping[Observable, Array],
        weights: Array,
        discrete: Collection[Observable],
        origin: SampleOrigin,
    ) -> None:
        self.axis, self.discrete, self.origin = Axis("simulated events"), discrete, origin
        self.columns = {x: Column(x.name, self.axis, values) for x, values in events.items()}
        self.weight = Column("weight", self.axis, weights)
        self.events = {x: np.asarray(column.values) for x, column in self.columns.items()}
        self.weights = np.asarray(self.weight.values)
        #: The values of sums over `axis` that depend on no parameter.
        self.constant_sums: dict[Expression, float] = {}

    def reduce_integral(self, integrand: Expression, bounds: Bounds) -> tuple[Expression, Bounds]:
        own_bounds = [entry for entry in bounds if entry[0] in self.columns]
        if not own_bounds:
            return integrand, bounds
        summand = self.weight * substitute_expression(apply_masks(integrand), self.columns)
        for x, low, high in own_bounds:
            summand = self._restrict_summand(summand, x, low, high)
        integrated = {x for x, _, _ in own_bounds}
        retained = [x for x in self.columns if x not in integrated]
        integral = self._build_marginal(summand, retained) if retained else self.sum_events(summand)
        return integral, tuple(entry for entry in bounds if entry[0] not in integrated)

    def sum_events(self, summand: Expression) -> Expression:
        """Sum over the sample. Other observables are separated from the sum where that is possible."""
        for x in collect_observables(summand):
            if isinstance(x, Category) and len(x.codes) <= _MAX_CATEGORY_VALUES:
                sums = (self.sum_events(substitute_expression(summand, {x: code})) for code in x.codes)
                return sum(((x == code) * total for code, total in zip(x.codes, sums, strict=True)), ZERO)
        rows = separate_summand(self.axis, summand) if len(summand.axes) > 1 else {summand: ONE}
        # The identity polynomial stops `split_exponent` from rescaling the summand by its maximum, after
        # which it could not be separated from the free parameters of a fit.
        return sum((c * build_polynomial([0, 1], sum_over(self.axis, row)) for row, c in rows.items()), ZERO)

    def collect_sums(self, *formulae: Expression) -> list[Expression]:
        """Collect the sums over the sample in `formulae`."""
        return [n for n in sort_nodes_topologically(formulae) if n.op == "sum" and n.payload is self.axis]

    def _restrict_summand(
        self, summand: Expression, x: Observable, low: Expression, high: Expression
    ) -> Expression:
        for parameter in collect_parameters(low, high):
            raise InputError(
                f"A sum over a sample has no derivative by its bounds, but the window in {x.name!r} "
                f"depends on the parameter {parameter.name!r}. Use numbers as bounds."
            )
        column = self.columns[x]
        if low.op == high.op == "constant" and low.payload <= x.low and high.payload >= x.high:
            return summand
        # An event on the edge between two bins belongs to the upper one.
        is_below = column <= high if x in self.discrete else (column < high) | (high >= x.high)
        return where((column >= low) & is_below, summand, 0, smooth=True)

    def _build_marginal(self, summand: Expression, retained: list[Observable]) -> Expression:
        """Build the density in the `retained` observables, as a histogram of the sample."""
        cell_count = min(len(self.weights) / _EVENTS_PER_CELL, _MAX_CELLS)
        bin_count = min(max(round(cell_count ** (1 / len(retained))), 5), _MAX_BINS)
        cell, event_cells, size, cell_volume = ZERO, np.zeros(len(self.weights)), 1, 1.0
        for x in retained:
            values = self.events[x]
            if x in self.discrete:
                edges = np.unique(values)
                is_inside = take(table := Column("value", Axis("values"), edges), locate_row(table, x)) == x
            else:
                low, high = x.range if math.isfinite(x.high - x.low) else (values.min(), values.max())
                edges = np.linspace(low, high, bin_count + 1)[:-1]
                table, is_inside = Column("edge", Axis("bins"), edges), (x >= low) & (x <= high)
                cell_volume *= (high - low) / bin_count
            cell = where(is_inside, cell * len(edges) + locate_row(table, x), math.nan, smooth=True)
            event_cells = event_cells * len(edges) + np.searchsorted(edges, values, side="right") - 1
            size *= len(edges)
        event_cell = Column("cell", self.axis, event_cells)
        if len(summand.axes) > 1:  # a table cannot vary along a second axis
            return self.sum_events(where(event_cell == cell, summand, 0)) / cell_volume
        index = Column("cell", Axis("cells"), np.arange(size))
        contents = build_polynomial([0, 1], sum_over(self.axis, where(event_cell == index, summand, 0)))
        return where(cell >= 0, take(contents, where(cell >= 0, cell, 0)), 0, smooth=True) / cell_volume
