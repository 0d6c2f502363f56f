"""The NumPy executor of a `RecurrenceSchedule`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.engine.interpreter.steps import Instruction, Values, build_instruction, run_instructions
from fitkit.engine.recurrence_schedule import RecurrenceSchedule, Store
from fitkit.graph.expression import Array, Expression
from fitkit.graph.matrix_nodes import MATRIX_OPERATIONS, broadcast_matrix, count_entries, get_declared_shape


def _build_instruction(node: Expression) -> Instruction:
    if node.op in MATRIX_OPERATIONS:
        return node, functools.partial(MATRIX_OPERATIONS[node.op], node.payload), node.args, ()
    return build_instruction(node)


class NumpyRecurrence:
    """Each value is an array over the series, or a scalar if all series share it."""

    def __init__(self, schedule: RecurrenceSchedule) -> None:
        self._schedule = schedule
        before, step = schedule.before, schedule.before_search + schedule.after_search
        self._constants: Values = {node: np.float64(node.payload) for node in before if node.op == "constant"}
        phases = before, schedule.before_search, schedule.in_search, schedule.after_search, schedule.after
        self._before, self._before_search, self._in_search, self._after_search, self._after = (
            [_build_instruction(node) for node in nodes if node.args] for nodes in phases
        )
        inputs = [node for node in before if not node.args and node.op != "constant"]
        self._tables = [node for node in inputs if node.axes]
        self._series_inputs = [node for node in inputs if not node.axes]
        self._step_inputs = [node for node in step if not node.args]

    def __call__(self, arrays: Sequence[Array], series_count: int, step_count: int) -> None:
        schedule = self._schedule
        values = dict(self._constants)
        for node in self._tables:
            port, column = schedule.sources[node]
            values[id(node)] = arrays[port][column :: schedule.column_counts[port]]

        def slice_step(port: int, step: int) -> Array:
            return arrays[port][:, step] if schedule.ports[port].has_step_axis else arrays[port]

        def read_columns(port: int, step: int) -> Any:
            columns = slice_step(port, step).swapaxes(0, 1).copy().reshape(schedule.column_counts[port], -1)
            columns = columns[:, :series_count]
            return columns[:, 0] if columns.shape[1] == 1 else columns

        def load_inputs(slots: list[Expression], step: int) -> None:
            sources = [schedule.sources[slot] for slot in slots]
            columns = {port: read_columns(port, step) for port in {port for port, _ in sources}}
            for slot, (port, column) in zip(slots, sources, strict=True):
                values[slot] = columns[port][column]
                if shape := get_declared_shape(slot):
                    values[slot] = columns[port][column : column + count_entries(slot)].reshape(*shape, -1)

        def store_outputs(stores: list[Store], step: int) -> None:
            views = {port: slice_step(port, step) for port in {port for port, _, _ in stores}}
            for port, column, node in stores:
                if shape := get_declared_shape(node):
                    entries = broadcast_matrix(values[node], shape).transpose(2, 0, 1)
                    views[port][:, column : column + count_entries(node)].flat[:] = entries
                else:
                    views[port][:, column].flat[:] = values[node]

        with np.errstate(all="ignore"):
            load_inputs(self._series_inputs, 0)
            run_instructions(self._before, values)
            values |= {c.slot: values[c.initial] for c in schedule.carried}
            for step in range(step_count):
                load_inputs(self._step_inputs, step)
                if schedule.search.carried:
                    self._run_search(values)
                run_instructions(self._after_search, values)
                store_outputs(schedule.step_stores, step)
                values |= {c.slot: values[c.updated] for c in schedule.carried}
            run_instructions(self._after, values)
            store_outputs(schedule.final_stores, 0)

    def _run_search(self, values: Values) -> None:
        carried, exit_condition, max_iterations = self._schedule.search
        run_instructions(self._before_search, values)
        values |= {c.slot: values[c.initial] for c in carried}
        has_exited: Any = np.False_
        for _ in range(max_iterations):
            run_instructions(self._in_search, values)
            updated = {c.slot: np.where(has_exited, values[c.slot], values[c.updated])[()] for c in carried}
            has_exited = has_exited | (values[exit_condition] != 0)
            values |= updated
            if has_exited.all():
                break
