"""A bytecode interpreter for large recurrences, with a small compiled dispatch loop.

A dedicated kernel runs a few times faster, but takes seconds to minutes to compile.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fitkit.engine.backends.cpu.jit import LoadedModule, compile_ir
from fitkit.engine.ir_builder import FunctionBuilder
from fitkit.engine.lowering import lower_inline
from fitkit.engine.recurrence_schedule import RecurrenceSchedule, Store
from fitkit.graph.expression import Array, Expression

#: The name, payload and operand count of an operation.
type _Operation = tuple[str, Any, int]


class InstructionTable:
    """Each node has a register: one row of an array that has one column per SIMD lane.

    An instruction consists of an opcode, the result register and the operand registers.
    """

    def __init__(self, schedule: RecurrenceSchedule, width: int) -> None:
        self._schedule, self._width = schedule, width
        # Input registers come first and in column order, so that each array is copied with one slice.
        offsets = [0, *itertools.accumulate(schedule.column_counts[: schedule.input_count])]
        self._input_registers = [slice(*pair) for pair in itertools.pairwise(offsets)]
        registers = {slot: offsets[port] + column for slot, (port, column) in schedule.sources.items()}
        other_nodes = [node for node in schedule.nodes if node not in registers]
        registers |= {node: index for index, node in enumerate(other_nodes, offsets[-1])}
        constants = [node.payload if node.op == "constant" else 0.0 for node in other_nodes]
        self._initial_values = np.array([0.0] * offsets[-1] + constants)
        opcodes: dict[_Operation, int] = {}

        def encode_nodes(nodes: Sequence[Expression]) -> Any:
            words: list[int] = []
            for node in nodes:
                if node.args:
                    words.append(opcodes.setdefault((node.op, node.payload, len(node.args)), len(opcodes)))
                    words += [registers[x] for x in (node, *node.args)]
            return np.array(words, dtype=np.int32)

        def group_stores_by_port(stores: Sequence[Store]) -> dict[int, Any]:
            groups = itertools.groupby(stores, key=lambda store: store.port)
            return {port: np.array([registers[store.value] for store in group]) for port, group in groups}

        phases = schedule.before, schedule.after_search, schedule.after
        self._before, self._step, self._after = map(encode_nodes, phases)
        self._dispatch = _compile_dispatch_loop(tuple(opcodes), width)
        carried = np.array([[registers[node] for node in c] for c in schedule.carried], dtype=int)
        self._carried, self._initial, self._updated = carried.reshape(-1, 3).T
        self._step_stores = group_stores_by_port(schedule.step_stores)
        self._final_stores = group_stores_by_port(schedule.final_stores)

    def __call__(self, arrays: Sequence[Array], series_count: int, step_count: int) -> None:
        values = np.repeat(self._initial_values[:, None], self._width, axis=1)
        for first_series in range(0, series_count, self._width):
            lane_count = min(self._width, series_count - first_series)
            views = self._slice_vector(arrays, first_series, lane_count)
            self._run_vector(values, views, lane_count, step_count)

    def _run_vector(self, values: Array, arrays: Sequence[Array], lane_count: int, step_count: int) -> None:
        active_lanes, address = values[:, :lane_count], values.ctypes.data
        step_inputs = []
        for registers, array, port in zip(self._input_registers, arrays, self._schedule.ports, strict=False):
            if port.has_step_axis:
                step_inputs.append((registers, array))
            else:
                active_lanes[registers] = array
        self._dispatch(address, self._before.ctypes.data, len(self._before))
        values[self._carried] = values[self._initial]
        step_instructions = self._step.ctypes.data
        for step in range(step_count):
            for registers, array in step_inputs:
                active_lanes[registers] = array[step]
            self._dispatch(address, step_instructions, len(self._step))
            for index, results in self._step_stores.items():
                arrays[index][step] = values.take(results, axis=0)[:, :lane_count]
            values[self._carried] = values.take(self._updated, axis=0)
        self._dispatch(address, self._after.ctypes.data, len(self._after))
        for index, results in self._final_stores.items():
            arrays[index][...] = active_lanes[results]

    def _slice_vector(self, arrays: Sequence[Array], first_series: int, lane_count: int) -> list[Array]:
        """Return views of one vector of series, each of shape ([steps,] columns, lanes)."""
        views = []
        for port, array in zip(self._schedule.ports, arrays, strict=True):
            if port.layout == "tape":
                views.append(array[first_series // self._width, ..., :lane_count])
            else:
                rows = array if port.layout == "shared" else array[first_series : first_series + lane_count]
                views.append(np.moveaxis(rows, 0, -1))
        return views


@functools.lru_cache(maxsize=64)
def _compile_dispatch_loop(operations: tuple[_Operation, ...], width: int) -> Callable[..., None]:
    """Compile a function of the registers, the instruction words and the word count."""
    builder = FunctionBuilder({}, "dispatch", "ptr %values, ptr %table, i64 %length", width)

    def load_word(offset: int) -> str:
        pointer = builder.offset_pointer(builder.offset_pointer("%table", "%position", "i32"), offset, "i32")
        return builder.emit_value(f"zext i32 {builder.emit_value(f'load i32, ptr {pointer}')} to i64")

    def locate_register(offset: int) -> str:
        return builder.emit_integer("mul", load_word(offset), width)

    back_edges = "".join(f", [%next{k}, %advance{k}]" for k in range(len(operations)))
    builder.emit_statement(f"br label %fetch\nfetch:\n%position = phi i64 [0, %entry]{back_edges}")
    has_next = builder.emit_integer("icmp slt", "%position", "%length")
    builder.emit_statement(f"br i1 {has_next}, label %decode, label %exit\ndecode:")
    cases = " ".join(f"i64 {k}, label %operation{k}" for k in range(len(operations)))
    builder.emit_statement(f"switch i64 {load_word(0)}, label %exit [{cases}]")
    for k, (op, payload, operand_count) in enumerate(operations):
        builder.start_block(f"operation{k}")
        operands = [builder.load_vector("%values", locate_register(2 + j)) for j in range(operand_count)]
        builder.store_vector(lower_inline(op, payload, operands), "%values", locate_register(1))
        builder.emit_statement(f"br label %advance{k}\nadvance{k}:")  # A lowering may have added blocks.
        builder.emit_statement(f"%next{k} = add i64 %position, {2 + operand_count}\nbr label %fetch")
    builder.emit_return("exit:\nret void")
    return LoadedModule(compile_ir(builder.module)).get_function("dispatch", 3)
