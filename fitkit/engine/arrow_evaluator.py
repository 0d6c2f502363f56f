"""Evaluation of a cost with array nodes, whose Hessian may be too large for a dense matrix."""

from collections.abc import Sequence
from typing import Any

from fitkit.engine.arrays.program import ArrayExpansion
from fitkit.engine.evaluator import Evaluator
from fitkit.engine.structure import Request, Structure, get_structure
from fitkit.graph.expression import Array, Expression
from fitkit.graph.tables import Bindings


class ArrayEvaluator(Evaluator):
    """An evaluator whose structure is cached only while its outputs live: their columns can be large."""

    def _select_structure(self, request: Request) -> Structure:
        return get_structure.__wrapped__(request)


class ArrowEvaluator(ArrayEvaluator):
    """Scalar `outputs` with array nodes, and the derivatives of the first by `by`.

    All orders share one program and one binding of the columns.
    """

    def __init__(
        self,
        outputs: Sequence[Expression],
        variables: Sequence[Expression],
        bindings: Bindings,
        *,
        by: Sequence[Expression],
    ) -> None:
        super().__init__(outputs, variables, bindings, by=by, order=2, differentiated_count=1)

    def compute_expansion(self, values: Array, order: int) -> ArrayExpansion:
        """Evaluate the derivatives up to `order`. The layout of the Hessian never changes."""
        if self.has_adaptive_grids:
            self(values)
        with self._get_lock():
            self._scalars[: len(values)] = values
            executor: Any = self._executor or self._bind_executor()
            inputs = self._scalars[self._input_indices]
        expansion: ArrayExpansion = executor.compute_expansion(inputs, order)
        return expansion
