"""Interpolation of per-event integrals that depend on a single conditional observable.

The normalisation of a decay with per-event errors and an acceptance is a smooth function of the error, so
a few dozen integrals suffice for any number of events. The fallback is one integral per event.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from fitkit.costs.evaluation import Expansion
from fitkit.costs.formula import BoundFormula, FormulaCost, expose_field
from fitkit.errors import DomainError
from fitkit.graph import Array, Expression, Observable, Parameter, convert_to_expression
from fitkit.graph.expression import sort_nodes_topologically
from fitkit.graph.functions import floor
from fitkit.graph.logarithms import stabilise_value
from fitkit.graph.operations import get_operation
from fitkit.graph.tables import (
    AdaptiveAxis,
    Axis,
    Bindings,
    Column,
    Slot,
    collect_observables,
    locate_row,
    reduce_max,
    sum_over,
    take,
)
from fitkit.pdfs.domain import Requirement
from fitkit.pdfs.integration.piecewise_polynomials import SegmentAxis
lazy from fitkit.pdfs.integration import (
    ORDER,
    Evaluate,
    PeakIntegral,
    collect_event_integrals,
    get_gauss_rule,
    substitute_expression,
)

#: Limits on the highest Legendre term of a panel, relative to the values: to build a table, and to reuse it.
_BUILD_TOLERANCE, _REUSE_TOLERANCE = 1e-11, 1e-9
_MAX_PANELS, _MAX_BISECTIONS = 60, 12
#: A single failure may be due to an extreme trial step, so tables are abandoned only after this many.
_MAX_TABLE_FAILURES = 3
_PROBES = Column("probe", Axis("probes of a condition"), np.linspace(0, 1, 65))


class ConditionTable(AdaptiveAxis):
    """`integral` at the Gauss nodes of panels that span the values of `x`."""

    def __init__(self, integral: Expression, x: Observable) -> None:
        super().__init__(f"table in {x.name!r}")
        self.x, self.low, self.span = x, Slot("minimum"), Slot("span")
        self._position, self._row = Column("position", self), Column("row", self)
        panels, nodes = Axis("panels"), Axis("nodes of a panel")
        self._start, self._width = Column("start", panels), Column("width", panels)
        values = stabilise_value(substitute_expression(integral, {x: self.low + self.span * self._position}))
        points, weights, legendre = get_gauss_rule()
        node_index = Column("node", nodes, np.arange(ORDER))

        panel_values = take(values, ORDER * floor((self._row + 0.5) / ORDER) + node_index)
        null_rule = Column("null rule", nodes, (2 * ORDER - 1) * weights * legendre)
        # The integral of an oscillating term may be zero. `overlap` is positive where it changes sign.
        overlap = sum_over(nodes, abs(panel_values)) - abs(sum_over(nodes, panel_values))
        self._error = abs(sum_over(nodes, null_rule * panel_values)) / (abs(values) + overlap + 1e-300)
        self.refinement_increment = reduce_max(self, ~(self._error <= _REUSE_TOLERANCE))

        position = (x - self.low) / self.span
        panel = locate_row(self._start, position)
        local_position = (position - take(self._start, panel)) / take(self._width, panel)
        other_points = np.array([np.roll(points, shift) for shift in range(1, ORDER)])
        scale = convert_to_expression(Column("scale", nodes, 1 / (points - other_points).prod(axis=0)))
        factors = (local_position - Column("other node", nodes, row) for row in other_points)
        basis = math.prod(factors, start=scale)
        self.interpolated = sum_over(nodes, basis * take(values, ORDER * panel + node_index))

    def tabulate_columns(self, evaluate: Evaluate, refinement_level: int) -> Bindings:
        edges = np.linspace(0, 1, 3)
        for _ in range(_MAX_BISECTIONS if refinement_level < 20 else 0):
            positions = (edges[:-1, None] + np.diff(edges)[:, None] * get_gauss_rule()[0]).ravel()
            columns = {self._position: positions, self._row: np.arange(len(positions), dtype=float)}
            errors = evaluate([self._error], columns)[0].reshape(-1, ORDER)
            needs_bisection = ~(errors <= _BUILD_TOLERANCE).all(axis=1)
            if not needs_bisection.any():
                return columns | {self._start: edges[:-1], self._width: np.diff(edges)}
            edges = np.union1d(edges, ((edges[:-1] + edges[1:]) / 2)[needs_bisection])
            if len(edges) > _MAX_PANELS:
                break
        raise DomainError(
            f"Interpolation in {self.x.name!r} did not reach the tolerance {_BUILD_TOLERANCE} with "
            f"{_MAX_PANELS} panels. Check that the model is smooth in {self.x.name!r}."
        )


@functools.lru_cache(maxsize=512)
def build_tables(density: Expression) -> dict[Expression, ConditionTable]:
    """Build a table for each per-event integral in `density` that depends on exactly one observable."""
    conditions = {
        node: collect_observables(node)
        for node in collect_event_integrals(density, PeakIntegral, SegmentAxis)
    }
    return {
        integral: ConditionTable(integral, *xs)
        for integral, xs in conditions.items()
        if len(xs) == 1 and not _is_compared_with_constant(xs[0], integral)
    }


def _is_compared_with_constant(x: Observable, formula: Expression) -> bool:
    """Return whether `formula` may jump at single values of `x`, which no node of a table would detect."""
    comparisons = (
        node.args
        for node in sort_nodes_topologically([formula])
        if node.op == "equal" or get_operation(node.op).is_inequality
    )
    return x.is_discrete or any(x in {a, b} and "constant" in {a.op, b.op} for a, b in comparisons)


def substitute_tables(density: Expression) -> Expression:
    return substitute_expression(
        density, {node: table.interpolated for node, table in build_tables(density).items()}
    )


def bind_table_ranges(density: Expression, columns: Bindings) -> Bindings:
    """Return `columns` with the slots that `substitute_tables` adds: the range of each condition."""
    bindings = dict(columns)
    for table in build_tables(density).values():
        low, high = float(bindings[table.x].min()), float(bindings[table.x].max())
        bindings |= {table.low: low, table.span: max(high - low, 1e-300)}
    return bindings


@functools.lru_cache(maxsize=256)
def _restrict_grid_requirements(
    requirements: tuple[Requirement, ...], density: Expression
) -> list[Requirement]:
    """Evaluate grid requirements at _PROBES only, because a grid per event is as slow as the integrals."""
    probes = {table.x: table.low + table.span * _PROBES for table in build_tables(density).values()}
    return [
        r if r.grid_values is None or len(probes) > 1 else r.substitute_observables(probes)
        for r in requirements
    ]


class _TabulatedCost(FormulaCost):
    """An approximation to `exact`, in whose `formula` tables replace the integrals of `density`."""

    formula, bindings = expose_field("_formula"), expose_field("_bindings")

    def __init__(self, exact: FormulaCost, formula: Expression, density: Expression) -> None:
        self._formula, self.requirements = (
            formula,
            _restrict_grid_requirements(tuple(exact.requirements), density),
        )
        self._bindings = bind_table_ranges(density, exact.bindings)


class BoundInterpolation(BoundFormula):
    """Evaluates the tabulated `formula`, and falls back to `cost` where the tables fail."""

    def __init__(
        self, cost: FormulaCost, free: Sequence[Parameter], formula: Expression, density: Expression
    ) -> None:
        super().__init__(_TabulatedCost(cost, formula, density), free)
        self._exact, self._failure_count = BoundFormula(cost, free), 0

    def select_executor(self, calls: int) -> None:
        super().select_executor(calls)
        self._exact.select_executor(calls)

    def expand(self, values: Array, order: int) -> Expansion:
        if self._failure_count < _MAX_TABLE_FAILURES:
            try:
                return super().expand(values, order)
            except DomainError:
                self._exact.domain_check(values)
        expansion = self._exact.expand(values, order)
        self._failure_count += 1
        return expansion
