"""Evaluation of formulae for many candidates at once, as arrays of shape (candidates, rows)."""

import contextlib
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from fitkit.engine import Evaluator
from fitkit.engine.interpreter.steps import Instruction, Values, build_instruction, run_instructions
from fitkit.errors import DomainError
from fitkit.graph import Array, Expression
from fitkit.graph.caching import weak_cache
from fitkit.graph.expression import LOOKUPS, REDUCTIONS, sort_nodes_topologically
from fitkit.graph.parameter import collect_parameters
from fitkit.graph.tables import EVENTS, Bindings, Column

#: Opaque nodes that one `Evaluator` computes. The lookups in a fitted table must share its adaptive grid.
type _Group = tuple[Expression, ...]

_ROW_REDUCTIONS = frozendict(
    sum=partial(np.add.reduce, axis=-1, keepdims=True),
    largest=partial(np.fmax.reduce, axis=-1, keepdims=True),
)


def is_opaque(node: Expression) -> bool:
    """Return whether `node` needs scalar parameters: a Python function, an integral or a fitted table."""
    if node.op in LOOKUPS:
        return _get_constant_table(node) is None
    return node.op == "call" or (node.op in REDUCTIONS and node.payload is not EVENTS)


def _get_constant_table(lookup: Expression) -> Array | None:
    return table.values if isinstance(table := lookup.args[0], Column) else None


def get_broadcast_operands(node: Expression) -> Sequence[Expression]:
    return () if is_opaque(node) else node.args[1:] if node.op in LOOKUPS else node.args


class BroadcastEvaluator:
    """Evaluates formulae on the rows in `bindings`. A parameter's value is a scalar or a column vector."""

    def __init__(self, bindings: Bindings) -> None:
        self._bindings = bindings
        self._evaluators: dict[_Group, Evaluator] = {}
        #: For each group, the parameter values of its latest evaluation and the results.
        self._latest_results: dict[_Group, tuple[bytes, list[Array]]] = {}

    def evaluate_nodes(self, roots: Sequence[Expression], values: Values) -> Values:
        """Return `values` with the values of `roots` and of all nodes under them that it lacks."""
        values = {**self._bindings, **values}
        run_instructions([step for step in self._get_code(roots) if step[0] not in values], values)
        return values

    def select_dependent_nodes(
        self, roots: Sequence[Expression], variables: Collection[Expression]
    ) -> list[Instruction]:
        """Return the instructions under `roots` whose results depend on `variables`."""
        dependent, code = set(variables), []
        for step in self._get_code(roots):
            if not dependent.isdisjoint(step[2]):
                dependent.add(step[0])
                code.append(step)
        return code

    def _get_code(self, roots: Sequence[Expression]) -> list[Instruction]:
        code, groups = _build_code(*roots) if roots else ([], {})
        return [
            step
            if step[1]
            else (step[0], partial(self._evaluate_opaque_node, groups[step[0]], step[0]), *step[2:])
            for step in code
        ]

    def _evaluate_opaque_node(self, group: _Group, node: Expression, *columns: Any) -> Array:
        """Evaluate all of `group` once per distinct row of `columns`, and return the values of `node`."""
        rows = np.column_stack(np.broadcast_arrays(*map(np.ravel, columns))) if columns else np.zeros((1, 0))
        if group not in self._evaluators:
            self._evaluators[group] = Evaluator(group, collect_parameters(*group), self._bindings)
        if self._latest_results.get(group, (None,))[0] != rows.tobytes():
            results: dict[bytes, Any] = {}
            for row in rows:
                if (key := row.tobytes()) not in results:
                    results[key] = np.full((len(group), 1), np.nan)
                    # A user's function may reject a candidate.
                    with contextlib.suppress(DomainError, ArithmeticError, ValueError):
                        if np.isfinite(row).all():
                            results[key] = self._evaluators[group](row).reshape(len(group), -1)
            table = np.broadcast_arrays(*(results[row.tobytes()] for row in rows))
            self._latest_results[group] = rows.tobytes(), list(np.stack(table, axis=1))
        return self._latest_results[group][1][group.index(node)].copy()


@weak_cache
def _build_code(*roots: Expression) -> tuple[list[Instruction], dict[Expression, _Group]]:
    """Return an instruction for each inner node, and the group of each opaque node, which has no function."""
    code: list[Instruction] = []
    nodes = sort_nodes_topologically(roots, operands=get_broadcast_operands)
    lookups = [node for node in nodes if node.op in LOOKUPS and is_opaque(node)]
    groups = {node: tuple(other for other in lookups if other.axes == node.axes) for node in lookups}
    for node in nodes:
        if is_opaque(node):
            code.append((node, None, collect_parameters(*groups.setdefault(node, (node,))), ()))
        elif node.op in LOOKUPS:
            code.append(
                (node, partial(build_instruction(node)[1], _get_constant_table(node)), node.args[1:], ())
            )
        elif node.op in _ROW_REDUCTIONS:
            code.append((node, _ROW_REDUCTIONS[node.op], node.args, ()))
        elif node.args or node.op == "constant":
            code.append(build_instruction(node))
    return code, groups
