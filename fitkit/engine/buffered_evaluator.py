"""Repeated evaluation of one expression on a few rows, which the caller overwrites between the calls."""

from collections.abc import Sequence

import numpy as np

from fitkit.engine.backends.protocol import Executor
from fitkit.engine.evaluator import Evaluator
from fitkit.graph.expression import Array, Expression
from fitkit.graph.tables import EVENTS, Bindings


class BufferedEvaluator(Evaluator):
    """`output` bound to contiguous arrays of at least `MIN_ARRAY_LENGTH` doubles, which no executor copies.

    Only one thread at a time may use it.
    """

    def __init__(self, output: Expression, variables: Sequence[Expression], bindings: Bindings) -> None:
        super().__init__([output], variables, bindings)
        self._row_count = next(len(array) for key, array in bindings.items() if EVENTS in key.axes)
        #: A compiled executor whose only array is the result. It reads the columns anew in each call.
        self._direct_executor: Executor | None = None

    def evaluate_buffers(self, values: Array) -> Array:
        """Return `output` for the current contents of the columns, at `values` of all variables."""
        if (executor := self._direct_executor) is None:
            self.rebind_columns({})
            row: Array = self(values)[0]
            if self.is_compiled and not self.has_adaptive_grids and self._results.computed_rows == [[0]]:
                self._direct_executor = self._executor
            return row
        row, scalars = np.empty(self._row_count), self._scalars
        scalars[: len(values)] = values
        executor.run_program(scalars[self._input_indices], (row,))
        return row
