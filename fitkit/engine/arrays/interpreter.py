"""Evaluation of a graph on whole arrays.

Each axis has a dimension, counted from the last, such that the axes of any one node differ. NumPy's
broadcasting then combines them, and in a graph without nested axes every array is one-dimensional.
"""

import itertools
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fitkit.engine.arrays.derivatives import Positions, Space
from fitkit.engine.interpreter.steps import Instruction, Values, build_instruction, run_instructions
from fitkit.graph.arrays import get_contributions
from fitkit.graph.expression import REDUCTIONS, Array, Expression, sort_nodes_topologically
from fitkit.graph.tables import Axis, take


class ArrayInterpreter:
    """The instructions for `outputs_by_order`, whose entry k holds the outputs that the order k adds.

    The instructions that depend on no node of `inputs` run once per binding.
    """

    def __init__(
        self,
        outputs_by_order: Sequence[Sequence[Expression]],
        inputs: Container[Expression],
        positions: Positions,
        spaces: Iterable[Space],
    ) -> None:
        self._positions = positions
        operands: dict[Expression, Sequence[Expression]] = {}
        nodes: list[Expression] = []
        node_counts = []
        for outputs in outputs_by_order:
            nodes += sort_nodes_topologically(
                outputs, set(nodes), lambda node: operands.setdefault(node, self._get_operands(node))
            )
            node_counts.append(len(nodes))
        self._dimensions = _assign_dimensions({*spaces, *positions, *(node.axes for node in nodes)})
        varying: set[Expression] = set()
        for node in nodes:
            if node in inputs or not varying.isdisjoint(operands[node]):
                varying.add(node)
        steps = [node for node in nodes if node.args or node.op == "constant"]
        varying_steps = [node for node in steps if node in varying]
        retained = {
            *itertools.chain.from_iterable(outputs_by_order),
            *(arg for node in varying_steps for arg in operands[node] if arg not in varying),
        }
        self._setup = self._build_instructions([n for n in steps if n not in varying], operands, retained)
        code = self._build_instructions(varying_steps, operands, retained)
        step_set = set(varying_steps)
        self._code_by_order = [code[: len(step_set.intersection(nodes[:count]))] for count in node_counts]
        self.varying_nodes = varying

    def get_shape(self, space: Space, lengths: Mapping[Axis, int]) -> tuple[int, ...]:
        """Return the shape of an array that varies along all axes of `space`."""
        shape = [1] * max((self._dimensions[axis] + 1 for axis in space), default=0)
        for axis in space:
            shape[-1 - self._dimensions[axis]] = lengths[axis]
        return tuple(shape)

    def bind_columns(self, columns: Mapping[Expression, Array], lengths: Mapping[Axis, int]) -> Values:
        """Return the values that are the same in all calls."""
        values: Values = {
            column: array.reshape(self.get_shape(column.axes, lengths))
            for column, array in columns.items()
            if column.axes <= self._dimensions.keys()
        }
        for space, position in self._positions.items():
            shape = self.get_shape(space, lengths)
            values[position] = np.arange(math.prod(shape)).reshape(shape)
        run_instructions(self._setup, values)
        return values

    def run_program(self, values: Values, order: int) -> None:
        """Add the outputs up to `order` to `values`, which hold the inputs and those of `bind_columns`."""
        run_instructions(self._code_by_order[order], values)

    def _get_operands(self, node: Expression) -> Sequence[Expression]:
        """Return the operands of the node's instruction. A `Position` supplies a shape or integer indices."""
        positions = self._positions
        if node.op == "take" and node.args[0].op != "position":
            return node.args[0], self._get_indices(node.args[0].axes, node.args[1])
        if node.op == "scatter":
            pairs = ((self._get_indices(node.axes, rows), values) for rows, values in get_contributions(node))
            return positions[node.axes], *itertools.chain.from_iterable(pairs)
        if node.op in REDUCTIONS:
            return node.args[0], positions[frozenset([node.payload])]
        return node.args

    def _get_indices(self, space: Space, rows: Expression) -> Expression:
        """Return `rows` as integers that are clipped to `space`."""
        position = self._positions[space]
        is_converted = rows is position or (rows.op == "take" and rows.args[0] is position)
        return rows if is_converted else take(position, rows)

    def _build_instructions(
        self, steps: list[Expression], operands: Mapping[Expression, Any], retained: set[Expression]
    ) -> list[Instruction]:
        code: list[Instruction] = []
        unseen = set(steps) - retained
        for node in reversed(steps):
            dead_values = list(unseen.intersection(operands[node]))
            unseen.difference_update(dead_values)
            code.append((node, _select_function(node), tuple(operands[node]), dead_values))
        return code[::-1]


def _assign_dimensions(spaces: set[Space]) -> dict[Axis, int]:
    dimensions: dict[Axis, int] = {}
    for axis in sorted({axis for space in spaces for axis in space}, key=lambda axis: axis.name):
        used = {dimensions.get(other) for space in spaces if axis in space for other in space}
        dimensions[axis] = next(index for index in itertools.count() if index not in used)
    return dimensions


def _select_function(node: Expression) -> Any:
    if node.op in REDUCTIONS:
        reduce = np.add.reduce if node.op == "sum" else partial(np.fmax.reduce, initial=-np.inf)
        return partial(_reduce_rows, reduce, bool(node.axes))
    if node.op == "scatter":
        return _scatter_values
    if node.op == "take" and node.args[0].op != "position":
        return _gather_values
    function = build_instruction(node)[1]
    if node.op in ("take", "locate"):
        return lambda table, operand: function(table.ravel(), operand)
    return function


def _gather_values(table: Any, indices: Any) -> Any:
    # A select with a scalar condition may return a scalar, whatever its axes.
    if not np.ndim(table):
        return table
    if indices.ndim == 2 and indices.size == table.size:
        # A table that holds a whole matrix needs no copy.
        for view, order in ((table.reshape(indices.shape), "C"), (table.reshape(indices.T.shape).T, "F")):
            flat = indices.ravel(order)
            if (flat[1:] > flat[:-1]).all():
                return view
    return table.take(indices, mode="clip")


def _scatter_values(position: Any, *operands: Any) -> Array:
    if len(operands) == 2 and np.shape(operands[0]) == np.shape(operands[1]):
        indices, values = np.ravel(operands[0]), np.ravel(operands[1])
        return np.bincount(indices, values, position.size).astype(float, copy=False).reshape(position.shape)
    totals = np.zeros(position.size)
    for indices, values in zip(operands[::2], operands[1::2], strict=True):
        if np.ndim(indices) or np.ndim(values):
            np.add.at(totals, *np.broadcast_arrays(indices, values))
        else:
            totals[indices] += values
    return totals.reshape(position.shape)


def _reduce_rows(reduce: Any, has_axes: bool, terms: Any, position: Any) -> Any:
    if np.shape(terms) != position.shape:
        terms = np.broadcast_arrays(terms, position)[0]
    return reduce(terms, axis=-position.ndim, keepdims=True) if has_axes else reduce(terms, axis=None)
