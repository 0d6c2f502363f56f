"""An elementwise formula of one array, for callers that evaluate it many times on few rows."""

import functools
from collections.abc import Mapping

import numpy as np

from fitkit.engine.arrays.derivatives import Positions
from fitkit.engine.arrays.interpreter import ArrayInterpreter
from fitkit.graph.derivatives import Differentiator
from fitkit.graph.expression import Array, Expression
from fitkit.graph.tables import Column


@functools.cache
def _build_interpreter(
    formula: Expression, x: Column, order: int
) -> tuple[ArrayInterpreter, list[Expression]]:
    nodes, differentiator = [formula], Differentiator([x])
    if order:
        nodes += differentiator.compute_gradient(formula)[0], differentiator.compute_hessian(formula)[0, 0]
    return ArrayInterpreter([[node] for node in nodes], {x}, Positions(), ()), nodes


class RowFunction:
    """`formula` as a function of the column `x`, with derivatives up to `order`, which is 0 or 2.

    The terms that depend only on `columns` are computed once. `formula` is retained, so it must be a constant
    of its module.
    """

    def __init__(
        self, formula: Expression, x: Column, columns: Mapping[Expression, Array], order: int
    ) -> None:
        self._x, (self._interpreter, self._nodes) = x, _build_interpreter(formula, x, order)
        with np.errstate(all="ignore"):
            self._constants = self._interpreter.bind_columns(columns, {x.axis: -1})

    @np.errstate(all="ignore")
    def evaluate_rows(self, x: Array, order: int = 0) -> list[Array]:
        """Return the values and the derivatives up to `order`."""
        values = {**self._constants, self._x: x}
        self._interpreter.run_program(values, order)
        return [values[node] for node in self._nodes[: order + 1]]
