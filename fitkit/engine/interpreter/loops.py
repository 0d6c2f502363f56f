"""The NumPy executor of a `Schedule`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.engine.interpreter.steps import Instruction, Values, build_instruction, run_instructions
from fitkit.engine.schedule import Columns, Loop, Schedule, iterate_operands
from fitkit.graph.caching import weak_cache
from fitkit.graph.expression import Array, Expression
from fitkit.graph.finite_differences import previous_steps

#: Limits on a chunk of rows: the doubles in all live arrays, and in one array, which must fit in the cache.
_MAX_WORKING_SET, _MAX_ARRAY_SIZE = 4_000_000, 8192
#: The per-chunk results of a reduction are combined when there are this many.
_MAX_PARTIAL_RESULTS = 256


class NumpyExecutor:
    """A schedule bound to its columns, which evaluates loops in chunks of rows."""

    def __init__(self, schedule: Schedule, columns: Columns) -> None:
        self._schedule, signature = schedule, schedule.signature
        self._columns: Values = dict(zip(map(id, signature.columns), columns.arrays, strict=True))
        self._lengths = dict(zip(signature.axes, columns.lengths, strict=True))
        self._difference_steps: dict[Any, tuple[float, float]] = {}

    def run_program(self, inputs: Array, destinations: Sequence[Array]) -> Array:
        signature = self._schedule.signature
        values = self._columns.copy()
        values.update(zip(signature.inputs, inputs, strict=True))
        for index, node in enumerate(signature.array_outputs):
            length = self._lengths[next(iter(node.axes))] if node.axes else None
            values[id(node)] = destinations[index][:length]
        for node in self._schedule.temporaries:
            values[id(node)] = np.empty(self._lengths[next(iter(node.axes))])
        with np.errstate(all="ignore"), previous_steps.set(self._difference_steps):
            run_instructions(_build_instructions(self._schedule), values, self._run_loop)
        return np.array([values[node] for node in signature.scalar_outputs], dtype=float)

    def bind_datasets(self, axis_index: int, datasets: object) -> None:
        """Return None, because NumPy evaluates each dataset separately."""

    def _run_loop(self, loop: Loop, outer_values: Values, outer_shape: tuple[int, ...] = ()) -> None:
        """Run `loop`. Each nested loop adds a leading dimension, so that `outer_values` broadcast."""
        length, (instructions, max_live_values) = self._lengths[loop.axis], _analyse_liveness(loop)
        array_size = min(_MAX_WORKING_SET // max_live_values, _MAX_ARRAY_SIZE)
        chunk_size = max(array_size // math.prod(outer_shape) // (8 if loop.cost.inner else 1), 1)
        if loop.stores and _has_python_call(loop):
            chunk_size = max(length, 1)  # A curve's function may depend on all rows, as an ODE solver does.
        accumulators = [_Accumulator(node.op, outer_shape) for node in loop.reductions]
        values = dict(outer_values)
        for begin in range(0, length, chunk_size):
            rows = slice(begin, min(begin + chunk_size, length))
            shape = (rows.stop - begin, *outer_shape)
            for node in loop.loads:
                values[node] = values[id(node)][rows].reshape(-1, *[1] * len(outer_shape))
            run_instructions(instructions, values, self._run_loop, shape)
            for node, accumulator in zip(loop.reductions, accumulators, strict=True):
                term = values[node.args[0]]
                accumulator.add_chunk(term if np.shape(term) == shape else np.broadcast_to(term, shape))
            for node in loop.stores:
                values[id(node)][rows] = values[node]
            for node in loop.products:
                factors = np.empty((len(node.args), *shape))
                for row, arg in zip(factors, node.args, strict=True):
                    row[:] = values[arg]
                add_outer_products(values[id(node)], factors)
        for node, accumulator in zip(loop.reductions, accumulators, strict=True):
            outer_values[node] = accumulator.compute_total()


def add_outer_products(matrix: Array, factors: Array) -> None:
    """Add `left @ right.T` to `matrix`, where `factors` stacks `left` on `right`."""
    with np.errstate(all="ignore"):
        matrix += factors[: len(matrix)] @ factors[len(matrix) :].T


@weak_cache
def _build_instructions(schedule: Schedule) -> list[Instruction]:
    return list(map(build_instruction, schedule.steps))


@weak_cache
def _has_python_call(loop: Loop) -> bool:
    return any(isinstance(step, Expression) and step.op == "call" for step in loop.steps)


@weak_cache
def _analyse_liveness(loop: Loop) -> tuple[list[Instruction], int]:
    """Return the instructions of `loop` with their dead values, and the maximum number of live arrays."""
    unseen = {step for step in loop.steps if isinstance(step, Expression)} - set(loop.results)
    dead_values = []
    for step in reversed(loop.steps):
        dead_values.append(list(unseen.intersection(iterate_operands([step]))))
        unseen.difference_update(dead_values[-1])
    dead_values.reverse()
    max_live_values = int(np.cumsum([0] + [1 - len(nodes) for nodes in dead_values]).max())
    factor_count = sum(len(node.args) for node in loop.products)
    instructions = list(map(build_instruction, loop.steps, dead_values, strict=True))
    return instructions, 1 + max_live_values + factor_count


class _Accumulator:
    """A sum or maximum over chunks of rows."""

    def __init__(self, op: str, shape: tuple[int, ...]) -> None:
        self._reduce, self._identity = (np.add.reduce, 0.0) if op == "sum" else (np.fmax.reduce, -np.inf)
        self._shape = shape
        self._partials: list[Any] = []

    def add_chunk(self, terms: Array) -> None:
        self._partials.append(self._reduce(terms, axis=0, initial=self._identity))
        if len(self._partials) == _MAX_PARTIAL_RESULTS:
            self._partials = [self.compute_total()]

    def compute_total(self) -> Any:
        if len(self._partials) == 1:
            return self._partials[0]
        partials = np.reshape(self._partials, (len(self._partials), *self._shape))
        return self._reduce(partials, axis=0, initial=self._identity)
