"""Evaluation of a formula in each row, with derivatives by columns that change in every call."""

import os
import threading
from collections.abc import Sequence

from fitkit.engine import Evaluator
from fitkit.graph import Array, Expression
from fitkit.graph.tables import Bindings


class RowEvaluator:
    """`formula` bound to `columns`, with its derivatives up to `order` by the columns `by`.

    Each thread has its own `Evaluator`, so that concurrent calls do not replace each other's columns.
    """

    def __init__(self, formula: Expression, columns: Bindings, by: Sequence[Expression], order: int) -> None:
        self._formula, self._columns, self._by, self._order = formula, columns, by, order
        self._evaluators: dict[tuple[int, int], Evaluator] = {}
        self._call_count = 0

    def select_executor(self, call_count: int) -> None:
        """Select the executors for this expected call count."""
        self._call_count = call_count
        for evaluator in list(self._evaluators.values()):
            evaluator.select_executor(call_count)

    def evaluate_rows(self, inputs: Bindings) -> Array:
        """Return the table of `Evaluator` with the columns and slots in `inputs` replaced."""
        slots = [node for node in inputs if not node.axes]
        columns = {node: values for node, values in inputs.items() if node.axes}
        if (evaluator := self._evaluators.get(key := (os.getpid(), threading.get_ident()))) is None:
            bindings = {**self._columns, **columns}
            evaluator = Evaluator([self._formula], slots, bindings, by=self._by, order=self._order)
            self._evaluators[key] = evaluator
            if self._call_count:
                evaluator.select_executor(self._call_count)
        evaluator.rebind_columns(columns)
        return evaluator([inputs[slot] for slot in slots])
