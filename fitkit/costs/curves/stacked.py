"""Many curves of one structure, as in a global fit, evaluated as the rows of one formula.

Every parameter or number in which the curves differ becomes a column. One pass then gives the
derivatives of each row by its own parameters, which are summed per curve.
"""

import itertools
import math
import weakref
from collections.abc import Container, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from fitkit.costs.curves.formulae import UNIT, CurveGraph, Y
from fitkit.costs.evaluation import Expansion, Term
from fitkit.data import Points
from fitkit.errors import DomainError
from fitkit.estimates.block_factor import Indices
from fitkit.estimates.hessian_operator import HessianOperator
from fitkit.graph import Array, Expression, Parameter
from fitkit.graph.caching import identity_cache, weak_cache
from fitkit.graph.expression import ARRAY_OPERATIONS, LOOKUPS, REDUCTIONS
from fitkit.graph.substitution import substitute_nodes
from fitkit.graph.tables import Column, Slot
lazy from fitkit.costs.hessian_layout import HessianLayout
lazy from fitkit.costs.row_evaluator import RowEvaluator

#: Fewer curves, and those with more rows or parameters, are faster as separate compiled sums.
MIN_STACKED_CURVES, MAX_STACKED_ROWS, _MAX_STACKED_PARAMETERS = 16, 1000, 12
#: Bounds the memory: the number of second derivatives, over all rows, of one stack.
_MAX_TABLE_ENTRIES = 4_000_000
#: With these operations, a row may depend on other rows.
_NONLOCAL_OPERATIONS = frozenset(["call", *REDUCTIONS, *LOOKUPS, *ARRAY_OPERATIONS])
_UNIT_COLUMN = Column("unit")


class Curve(Term, Protocol):
    """A `Chi2` whose cost is a sum of squares of independent points."""

    @property
    def graph(self) -> CurveGraph: ...
    @property
    def points(self) -> Points:
        """An object that only this term and its copies with another `unit` or Hessian have."""

    @property
    def unit(self) -> float: ...
    @property
    def precision(self) -> Array | None: ...
    def build_domain_error(self, values: Array, cost_value: float) -> DomainError: ...


def stack_curves(curves: Sequence[Curve], is_linearised: bool) -> Sequence[Term]:
    """Merge `curves`, which have one structure and the same kinds of errors, unless rows are coupled."""
    points = [curve.points for curve in curves]
    entry = _get_cache_entry(points[0], *map(weakref.ref, points))
    if not entry:
        entry.append(_build_tables(curves))
    stacks = [StackedCurves(curves[rows], table, is_linearised) for rows, table in entry[0]]
    return stacks or curves


@weak_cache
def _get_cache_entry(owner: Points, *points: weakref.ref[Points]) -> list[Any]:
    """Return a list that is shared by all objectives of these curves, of which a fit builds several."""
    return []


def _build_tables(curves: Sequence[Curve]) -> list[tuple[slice, CurveTable]]:
    structure, observables = curves[0].graph[:2]
    is_local = _NONLOCAL_OPERATIONS.isdisjoint(structure.key) and {*structure.inputs} <= {*observables}
    if not (is_local and structure.root.args and 0 < len(structure.parameters) <= _MAX_STACKED_PARAMETERS):
        return []
    size = _MAX_TABLE_ENTRIES // (max([len(c.points.y) for c in curves]) * len(structure.parameters) ** 2)
    return [(slice(k, k + size), CurveTable(curves[k : k + size])) for k in range(0, len(curves), size)]


@identity_cache
def _get_input(index: int, is_shared: bool) -> Expression:
    return (Slot if is_shared else Column)(f"stacked input {index}")


class CurveTable:
    """The data of `curves` as the rows of one formula. It does not depend on their `unit`."""

    def __init__(self, curves: Sequence[Curve]) -> None:
        structures, graph = [curve.graph.structure for curve in curves], curves[0].graph
        #: The parameters of all curves that correspond to each parameter of the first.
        self.counterparts = list(zip(*[structure.parameters for structure in structures], strict=True))
        self.parameters = tuple(dict.fromkeys(itertools.chain.from_iterable(self.counterparts)))
        self._value_indices = self.index_parameters(self.parameters)
        is_shared = (self._value_indices == self._value_indices[:, :1]).all(axis=1).tolist()
        #: For each parameter of the first curve a slot, if all curves share it, or else a column.
        self.inputs = list(itertools.starmap(_get_input, enumerate(is_shared)))
        replacements: dict[Expression, Expression]
        replacements = dict(zip(graph.structure.parameters, self.inputs, strict=True))
        points = [curve.points for curve in curves]
        self.row_counts = np.array([len(p.y) for p in points])
        self.row_starts = np.cumsum(self.row_counts) - self.row_counts
        self.columns = graph.bind_columns(points, [curve.precision for curve in curves])
        self.y = self.columns[Y]
        for constants in zip(*[structure.constants for structure in structures], strict=True):
            if len(set(constants)) > 1:
                column = replacements[constants[0]] = _get_input(len(replacements), False)
                self.columns[column] = np.repeat([node.payload for node in constants], self.row_counts)
        self.formulae = graph.build_formulae(substitute_nodes(graph.structure.root, replacements))
        #: The residual times the unit of its curve, by which the sums are divided instead of each row.
        self.residual = substitute_nodes(self.formulae.residual, {UNIT: _UNIT_COLUMN})
        self._latest_plan: tuple[list[int], _DerivativePlan] | None = None

    def index_parameters(self, parameters: Sequence[Parameter]) -> Indices:
        """Return the index in `parameters`, or -1, of each input (row) of each curve (column)."""
        get_index, missing = dict(zip(parameters, itertools.count())).get, itertools.repeat(-1)
        return np.array([list(map(get_index, row, missing, strict=False)) for row in self.counterparts])

    def bind_inputs(self, values: Array) -> dict[Expression, Any]:
        """Return the values of `inputs` for `values` of `parameters`."""
        rows = zip(self.inputs, values[self._value_indices], strict=True)
        return {node: row.repeat(self.row_counts) if node.axes else row[0] for node, row in rows}

    def get_plan(self, free: Sequence[Parameter]) -> _DerivativePlan:
        key, latest = list(map(id, free)), self._latest_plan
        if latest is None or latest[0] != key:
            latest = self._latest_plan = key, _DerivativePlan(self, free)
        return latest[1]


class _DerivativePlan:
    """The evaluators of a table for each derivative order, and the indices of their results in `free`."""

    def __init__(self, table: CurveTable, free: Sequence[Parameter]) -> None:
        self._free, indices = free, table.index_parameters(free)
        is_varied = (indices >= 0).any(axis=1)
        #: For each curve, the index in `free`, or -1, of each input that is free in any curve.
        self.free_indices = indices[is_varied].T
        by = list(itertools.compress(table.inputs, is_varied))
        self.evaluators = [RowEvaluator(table.residual, table.columns, by, order) for order in range(3)]
        self._layout: HessianLayout | None = None

    def sum_gradients(self, gradients: Array) -> Array:
        return np.bincount(self.free_indices.ravel() + 1, gradients.ravel(), len(self._free) + 1)[1:]

    @cached_property
    def _selections(self) -> list[tuple[Any, Any]]:
        """The indices of the curves, and of their free parameters, for each pattern of fixed parameters."""
        is_free = self.free_indices >= 0
        patterns = is_free @ (1 << np.arange(is_free.shape[1]))
        groups = (np.flatnonzero(patterns == pattern) for pattern in sorted({*patterns.tolist()} - {0}))
        return [(curves, np.flatnonzero(is_free[curves[0]])) for curves in groups]

    def sum_hessians(self, hessians: Array) -> HessianOperator:
        stacks = [hessians.take(curves, 0).take(free, 1).take(free, 2) for curves, free in self._selections]
        if self._layout is None:
            rows = [self.free_indices[curves][:, free] for curves, free in self._selections]
            self._layout = HessianLayout(len(self._free), rows, stacks)
        return HessianOperator.from_dense(self._layout.sum_hessians(stacks))


class StackedCurves:
    """The sum of `curves`, with the Gauss-Newton Hessian if `is_linearised`."""

    def __init__(self, curves: Sequence[Curve], table: CurveTable, is_linearised: bool) -> None:
        #: The terms, which are costs.
        self.curves: Sequence[Any] = curves
        self.table, self.is_linearised = table, is_linearised
        self.own_parameters, self.units = table.parameters, np.array([curve.unit for curve in curves])

    def select_example(self, free: Container[Parameter]) -> tuple[Any, list[Parameter]]:
        """Return the first term, with each of its parameters whose counterpart in any curve is `free`."""
        return self.curves[0], [row[0] for row in self.table.counterparts if any(p in free for p in row)]

    def compute_deviations(self, values: Array) -> Array:
        """Compute |y - curve| in all rows, at `values` of `own_parameters`."""
        table = self.table
        evaluator = RowEvaluator(abs(Y - table.formulae.curve), table.columns, (), 0)
        return np.asarray(evaluator.evaluate_rows(table.bind_inputs(values))[0])

    def bind(self, free: Sequence[Parameter]) -> BoundCurves:
        return BoundCurves(self, free)


class BoundCurves:
    """The `BoundTerm` of `StackedCurves`."""

    def __init__(self, stack: StackedCurves, free: Sequence[Parameter]) -> None:
        self._stack, self._plan = stack, stack.table.get_plan(free)
        self.free_indices = self._plan.free_indices
        self._unit_column = {_UNIT_COLUMN: stack.units.repeat(stack.table.row_counts)}

    def select_executor(self, calls: int) -> None:
        for evaluator in self._plan.evaluators:
            evaluator.select_executor(calls)

    @np.errstate(all="ignore")
    def expand_curves(self, values: Array, order: int) -> tuple[Array, Array, Array]:
        """Return the cost of each curve, with its gradient and Hessian, in the order of `free_indices`."""
        stack, width = self._stack, self.free_indices.shape[1] if order else 0
        is_exact = order > 1 and not stack.is_linearised
        evaluator = self._plan.evaluators[2 if is_exact else min(order, 1)]
        rows = evaluator.evaluate_rows(stack.table.bind_inputs(values) | self._unit_column)
        # The sums of the products of the residuals and their derivatives. One row at a time fits the cache.
        sums, products = np.zeros((1 + width, 1 + width, len(stack.curves))), np.empty(rows.shape[1])
        for i in range(1 + width if order > 1 else 1):
            for j in range(i, 1 + width):
                np.multiply(rows[i], rows[j], out=products)
                if i and is_exact:
                    products += rows[0] * rows[i * width + j]
                sums[i, j] = sums[j, i] = np.add.reduceat(products, stack.table.row_starts)
        sums = (sums / stack.units / stack.units).T
        return sums[:, 0, 0], 2 * sums[:, 0, 1:], 2 * sums[:, 1:, 1:]

    def expand(self, values: Array, order: int) -> Expansion:
        costs, gradients, hessians = self.expand_curves(values, order)
        if not math.isfinite(value := sum(costs.tolist())):
            term = self._stack.curves[int(np.argmax(np.nan_to_num(costs, nan=np.inf, posinf=np.inf)))]
            by_parameter = dict(zip(self._stack.own_parameters, values, strict=True))
            raise term.build_domain_error(np.array([by_parameter[p] for p in term.own_parameters]), value)
        if not order:
            return Expansion(value)
        if order == 1 or not gradients.size:
            return Expansion(value, self._plan.sum_gradients(gradients))
        return Expansion(value, self._plan.sum_gradients(gradients), self._plan.sum_hessians(hessians))
