"""The kernel of a recurrence: a loop over SIMD vectors of series around a loop over steps.

Its argument `%layout` has three 64-bit words per port: the address, the series stride in bytes, and the step
stride in bytes or, for a look-up table, the length. It processes the series from `%begin` to `%end`.
"""

import collections
import itertools
from collections.abc import Sequence

from fitkit.engine.backends.cpu.jit import compile_ir
from fitkit.engine.backends.cpu.shuffles import transpose_lanes
from fitkit.engine.backends.cpu.steady_values import SteadyValues
from fitkit.engine.backends.protocol import Artifact
from fitkit.engine.ir_builder import FunctionBuilder, Vector
from fitkit.engine.lowering import lower_inline, lower_lookup
from fitkit.engine.recurrence_schedule import RecurrenceSchedule, Store
from fitkit.engine.steady_state import partition_step
from fitkit.graph.expression import LOOKUPS, Expression, sort_nodes_topologically
from fitkit.graph.operations import get_operation

#: With more nodes, LLVM's optimising code generator costs more time than it saves.
_MAX_OPTIMISED_NODES = 30_000
#: Nodes whose completion times, in additions, lie in one window of this length keep their relative order.
_REORDER_WINDOW = 8


class RecurrenceWriter(FunctionBuilder):
    """Generates the kernel of `schedule`."""

    def __init__(self, schedule: RecurrenceSchedule, width: int) -> None:
        super().__init__({}, "stage0", "ptr %layout, i64 %begin, i64 %end, i64 %steps", width)
        self._schedule = schedule
        self._values: dict[Expression, Vector] = {}
        #: For each port, the address of the current row: one for all lanes, or one per lane.
        self._rows: list[list[str]] = []
        #: The address per lane of each table row that the current phase has looked up, by port and key.
        self._table_rows: dict[tuple[int, Expression], list[str]] = {}
        self._series_strides = [self._load_word(port, 1) for port in range(len(schedule.ports))]

    def build_artifact(self) -> Artifact:
        schedule, values = self._schedule, self._values
        # Short series fill the lanes of a vector, and their test for a steady state would not pay.
        partition = partition_step(schedule, can_skip=self.width == 1 and not schedule.search.carried)
        slots, steady = [c.slot for c in partition.varying_carried], SteadyValues(self, values, partition)
        with self.emit_loop("%begin", "%end", self.width, []) as series:
            self._rows = first_rows = [self._locate_series(k, series) for k in range(len(schedule.ports))]
            self._emit_nodes(schedule.before)
            carried = [values[c.initial] for c in partition.varying_carried]
            steady.store_initial_values()
            with self.emit_loop(0, "%steps", 1, carried) as step:
                values.update(zip(slots, carried, strict=True))
                self._rows = [self._locate_step(port, rows, step) for port, rows in enumerate(first_rows)]
                self._emit_nodes(schedule.before_search)
                if schedule.search.carried:
                    self._emit_search()
                if partition.steady_carried:
                    self._emit_nodes(sort_nodes_topologically(partition.guards))
                    with steady.emit_conditional_block(schedule.roots):
                        self._emit_nodes(partition.steady_nodes)
                self._emit_nodes(partition.varying_nodes, schedule.step_stores)
                carried[:] = [values[c.updated] for c in partition.varying_carried]
            values.update(zip(slots, carried, strict=True))
            steady.load_slots()
            self._emit_nodes(schedule.after, schedule.final_stores)
        self.emit_return()
        code = compile_ir(self.module, optimise=len(schedule.nodes) < _MAX_OPTIMISED_NODES)
        return Artifact((code,), (0,), tuple(port.layout == "table" for port in schedule.ports))

    def _load_word(self, port: int, word: int, element_type: str = "i64") -> str:
        return self.load_scalar(element_type, "%layout", 3 * port + word)

    def _advance_pointer(self, pointer: str, count: str, stride: str) -> str:
        return self.offset_pointer(pointer, self.emit_integer("mul", count, stride), "i8")

    def _locate_series(self, port: int, first_series: str) -> list[str]:
        base, layout = self._load_word(port, 0, "ptr"), self._schedule.ports[port].layout
        if layout == "tape":
            indices = [self.emit_integer("udiv", first_series, self.width)]
        elif layout == "rows":
            # Lanes beyond the last series duplicate it, so no load or store needs a mask.
            last_series = self.emit_integer("sub", "%end", 1)
            lanes = (self.emit_integer("add", first_series, lane) for lane in range(self.width))
            indices = [self.emit_minimum(series, last_series) for series in lanes]
        else:
            return [base]
        return [self._advance_pointer(base, index, self._series_strides[port]) for index in indices]

    def _locate_step(self, port: int, rows: list[str], step: str) -> list[str]:
        if not self._schedule.ports[port].has_step_axis:
            return rows
        return [self._advance_pointer(row, step, self._load_word(port, 2)) for row in rows]

    def _emit_nodes(self, nodes: Sequence[Expression], stores: Sequence[Store] = ()) -> None:
        """Emit `nodes`. Each group of stores directly follows its last value, which frees the registers."""
        pending, self._table_rows = collections.defaultdict(list), {}
        indices = {node: index for index, node in enumerate(_order_by_latency(nodes))}
        for port, port_stores in itertools.groupby(stores, key=lambda store: store.port):
            group_size = self.width if self._schedule.ports[port].layout == "rows" else 1
            for group in itertools.batched(port_stores, group_size, strict=False):
                pending[max(indices.get(store.value, -1) for store in group)].append(group)
        for node, index in indices.items():
            self._values[node] = self._emit_node(node)
            for group in pending.pop(index, ()):
                self._store_outputs(group)
        for group in pending[-1]:
            self._store_outputs(group)

    def _emit_node(self, node: Expression) -> Vector:
        if node.op == "constant":
            return self.convert_to_vector(node.payload)
        if not node.args:
            return self._load_input(*self._schedule.sources[node])
        operands = [self._values[arg] for arg in node.args]
        if node.op in LOOKUPS:
            port, column = self._schedule.sources[node.args[0]]
            if node.op == "take":
                return self.gather_lanes((row, column) for row in self._locate_table_rows(port, node.args[1]))
            return lower_lookup(node.op, self._rows[port][0], self._load_word(port, 2), operands[1])
        return lower_inline(node.op, node.payload, operands)  # A call would spill all live registers.

    def _locate_table_rows(self, port: int, key: Expression) -> list[str]:
        """Return the address per lane of the row `key`, which the look-ups of all columns share."""
        if (port, key) not in self._table_rows:
            size = self._schedule.column_counts[port]
            length = self.emit_integer("udiv", self._load_word(port, 2), size)
            last_row = self.broadcast_scalar(self.emit_value(f"sitofp i64 {length} to double")) - 1
            row = (self._values[key] > 0).select(self._values[key], 0)  # Also maps NaN to 0.
            row = (row < last_row).select(row, last_row)
            indices = self.emit_value(f"fptosi {self.real_type} {row.real} to {self.integer_type}")
            self._table_rows[port, key] = [
                self._advance_pointer(self._rows[port][0], index, str(8 * size))
                for index in self.extract_lanes(self.integer_type, indices)
            ]
        return self._table_rows[port, key]

    def _load_input(self, port: int, column: int) -> Vector:
        rows = self._rows[port]
        if self._schedule.ports[port].layout == "tape":
            self._prefetch_column(port, column)
            return self.load_vector(rows[0], column * self.width)
        if len(rows) == 1:
            return self.load_broadcast(rows[0], column)
        return self.gather_lanes((row, column) for row in rows)

    def _store_outputs(self, stores: Sequence[Store]) -> None:
        """Store adjacent columns of one port. Each series takes one store for up to `width` of them."""
        (port, first_column, _), values = stores[0], [self._values[store.value] for store in stores]
        rows = self._rows[port]
        self._prefetch_column(port, first_column)
        if self._schedule.ports[port].layout == "tape":
            self.store_vector(values[0], rows[0], first_column * self.width)
            return
        # Padding lanes alias the row of the last series, and hold arbitrary values if another executor wrote
        # an input tape. Lanes are stored in reverse order, so that the lane of that series is stored last.
        for operand, row in reversed(list(zip(transpose_lanes(values), rows, strict=True))):
            pointer = self.offset_pointer(row, first_column)
            self.lines.append(f"store {operand}, ptr {pointer}, align 8")

    def _prefetch_column(self, port: int, column: int) -> None:
        """Prefetch this column for the next vector. Hardware prefetch fails on short or reversed series."""
        is_tape = self._schedule.ports[port].layout == "tape"
        offset, row_count = (column * self.width, 1) if is_tape else (column, self.width)
        if self.width > 1 and offset % 8 == 0:
            stride = self.emit_pure_instruction(f"mul i64 {self._series_strides[port]}, {row_count}")
            for row in self._rows[port]:
                next_row = self.emit_pure_instruction(f"getelementptr i8, ptr {row}, i64 {stride}")
                self.emit_prefetch(next_row, offset)

    def _emit_search(self) -> None:
        (carried, exit_condition, max_iterations), values = self._schedule.search, self._values
        slots, state = (
            [c.slot for c in carried],
            [values[c.initial] for c in carried] + [self.convert_to_vector(0.0)],
        )
        with self.emit_loop(0, max_iterations, 1, state, has_exit_mask=True):
            values.update(zip(slots, state, strict=False))
            self._emit_nodes(self._schedule.in_search)
            has_exited = state[-1]
            state[:-1] = [has_exited.select(values[c.slot], values[c.updated]) for c in carried]
            state[-1] = has_exited | values[exit_condition]
        values.update(zip(slots, state, strict=False))


def _order_by_latency(nodes: Sequence[Expression]) -> list[Expression]:
    """Sort `nodes` by earliest completion time, so that the CPU overlaps independent dependency chains.

    Loads and multiplications directly precede their first use, with which LLVM fuses them.
    """
    times: dict[Expression, int] = {}
    for node in nodes:
        start_time = max((times.get(arg, 0) for arg in node.args), default=0)
        times[node] = start_time + get_operation(node.op).latency
    roots = [node for node in nodes if node.args and node.op != "multiply"]
    roots.sort(key=lambda node: times[node] // _REORDER_WINDOW)
    return sort_nodes_topologically(
        [*roots, *nodes], operands=lambda node: [arg for arg in node.args if arg in times]
    )
