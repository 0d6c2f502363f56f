"""The NumPy instruction loop that the executors of loops and of recurrences share."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fitkit.engine.schedule import Loop
from fitkit.graph.expression import LOOKUPS, OPERATIONS, Array, Expression

#: The current value of each node. A whole array, as opposed to its current rows, has the key `id(node)`.
type Values = dict[Any, Any]
#: A node or a loop, its function, the keys of its operands, and the nodes that are dead after it.
type Instruction = tuple[Any, Any, tuple[Any, ...], Sequence[Expression]]


def build_instruction(step: Expression | Loop, dead_values: Sequence[Expression] = ()) -> Instruction:
    if isinstance(step, Loop):
        return step, None, (), dead_values
    if step.op in LOOKUPS:
        function = _take_rows if step.op == "take" else _locate_rows
        return step, function, (id(step.args[0]), step.args[1]), dead_values
    operation: Any = np.float64 if step.op == "constant" else OPERATIONS[step.op].numpy
    if step.payload is not None:
        operation = partial(operation, step.payload)
    return step, operation, step.args, dead_values


def run_instructions(code: list[Instruction], values: Values, run_loop: Any = None, *args: Any) -> None:
    """Add the result of each instruction to `values`. A loop is run by `run_loop(loop, values, *args)`."""
    for step, function, operands, dead_values in code:
        if len(operands) == 2:  # The most common case, and faster without argument unpacking.
            values[step] = function(values[operands[0]], values[operands[1]])
        elif function:
            values[step] = function(*map(values.__getitem__, operands))
        else:
            run_loop(step, values, *args)
        if dead_values:
            for node in dead_values:
                del values[node]


def _take_rows(table: Array, row: Any) -> Any:
    return table[np.fmin(np.fmax(row, 0), len(table) - 1).astype(np.intp)]


def _locate_rows(edges: Array, x: Any) -> Any:
    rows = np.maximum(np.searchsorted(edges, x, side="right") - 1, 0)
    return np.where(np.isnan(x), 0.0, rows)[()]
