"""The Gauss-Newton expansion of a sum of squares: the Hessian 2 JᵀJ is kept in factorised form."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fitkit.costs.curves.matrix_products import compute_accurate_product, factorise_gram_matrix
from fitkit.costs.curves.row_tables import ALL_ROWS
from fitkit.costs.evaluation import Expansion
from fitkit.costs.formula import BoundFormula, FormulaCost
from fitkit.engine import Evaluator
from fitkit.graph import Array, Expression, Parameter
from fitkit.graph.tables import EVENTS

#: The Jacobian is evaluated in blocks of this many entries, which bounds the memory.
_BLOCK_ENTRIES = 2_000_000


class IndependentSquares:
    """The `BoundTerm` of Σ (residual / unit)² over the rows of `cost`. `residual` is its representative's."""

    def __init__(
        self, cost: FormulaCost, free: Sequence[Parameter], residual: Expression, unit: float, is_linear: bool
    ) -> None:
        self._cost, self._residual, self._unit = cost, residual, unit
        self._free = cost.map_to_representative(free)
        self._exact, self._is_linear = BoundFormula(cost, free), is_linear
        self._row_count = cost.rows or 0
        self._block_size = max(_BLOCK_ENTRIES // (1 + len(free)), 8 * len(free))
        if any(ALL_ROWS in key.axes for key in cost.bindings):  # every block would evaluate all rows
            self._block_size = cost.rows or 1

    def select_executor(self, calls: int) -> None:
        self._exact.select_executor(calls)
        self._first_evaluator.select_executor(3 if self._is_linear else calls)

    def expand(self, values: Array, order: int) -> Expansion:
        if not order:
            return self._exact.expand(values, 0)
        with np.errstate(all="ignore"):
            value, gradient, factor = self._reduce_block(self._first_evaluator, values)
            for first_row in range(self._block_size, self._row_count, self._block_size):
                block = self._reduce_block(self._build_evaluator(first_row), values)
                value, gradient, factor = value + block[0], gradient + block[1], np.vstack([factor, block[2]])
                factor = factor if len(factor) < 16 * len(gradient) else factorise_gram_matrix(factor.T)
            variance = np.float64(self._unit) ** 2
            if not math.isfinite(value / variance):
                raise self._cost.build_domain_error(values, value)
            factor = factor / self._unit
            return Expansion(
                float(value / variance), 2 * gradient / variance, 2 * factor.T.dot(factor), factor
            )

    def _reduce_block(self, evaluator: Evaluator, values: Array) -> tuple[float, Array, Array]:
        """Return rᵀr, Jᵀr and R with RᵀR = JᵀJ, for the rows of `evaluator`."""
        table = evaluator(values)
        residuals, jacobian = table[0], table[1:]
        gradient = compute_accurate_product(jacobian, residuals) if self._is_linear else jacobian @ residuals
        return float(residuals.dot(residuals)), gradient, factorise_gram_matrix(jacobian)

    @cached_property
    def _first_evaluator(self) -> Evaluator:
        return self._build_evaluator(0)

    def _build_evaluator(self, first_row: int) -> Evaluator:
        bindings, rows = self._cost.bindings, slice(first_row, first_row + self._block_size)
        if self._row_count > self._block_size:
            bindings = {key: value[rows] if EVENTS in key.axes else value for key, value in bindings.items()}
        parameters = self._cost.representative.own_parameters
        return Evaluator([self._residual], parameters, bindings, by=self._free, order=1)


class ReweightedSquares(IndependentSquares):
    """The `BoundTerm` of a cost that is no sum of squares, but has the Gauss-Newton Hessian of `residual`."""

    def expand(self, values: Array, order: int) -> Expansion:
        exact = self._exact.expand(values, min(order, 1))
        return (
            super().expand(values, order)._replace(value=exact.value, gradient=exact.gradient)
            if order
            else exact
        )
