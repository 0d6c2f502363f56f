"""The translation of a recurrence with matrix nodes into instructions on strided blocks of one memory."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fitkit.engine.backends.cpu.matrix_memory import Instruction, View, flatten_views
from fitkit.engine.recurrence_schedule import RecurrenceSchedule, Store
from fitkit.engine.steady_state import partition_step
from fitkit.graph.expression import Expression, sort_nodes_topologically
from fitkit.graph.matrix_nodes import MATRIX_OPERATIONS, Shape, get_declared_shape
from fitkit.graph.operations import get_operation

#: The most operations in one fused instruction, and the highest cost of one that is fused into its consumer.
_MAX_FUSED_OPERATIONS, _MAX_FUSED_COST = 6, 4
#: The number of rows of a matrix product that share each load of its right operand.
_ROW_BLOCK_SIZE = 4

type _Code = list[Instruction]


class _PendingMap(NamedTuple):
    """Elementwise operations that await fusion into their consumer."""

    tree: Any
    leaves: list[View]
    operation_count: int
    shape: Shape


class MatrixPlan:
    """The sections of instructions before, in and after the loop over steps.

    A step first compares the guards of its `StepPartition` with their previous values. It then evaluates the
    steady nodes if the change flag is set, and the varying nodes in any case. Finally, if a steady slot has
    changed significantly, it assigns all of them and leaves the flag set.

    The rows of a computed matrix are padded to `width`, so an instruction reads and writes whole vectors.
    """

    def __init__(self, schedule: RecurrenceSchedule, width: int) -> None:
        self._schedule, self._width, step = schedule, width, partition_step(schedule)
        self.sections: list[_Code] = []
        #: The size of each buffer, and the value of each constant's buffer.
        self.sizes: list[int] = []
        self.constants: dict[int, float] = {}
        self._views: dict[Expression, View] = {}
        self._copies: dict[tuple[View, int], View] = {}
        #: The section that computes each buffer of a node.
        self._producers: dict[int, _Code] = {}
        self._pending: dict[Expression, _PendingMap] = {}
        nodes = {*schedule.nodes, *step.steady_nodes}
        self._use_counts = collections.Counter(arg for node in nodes for arg in node.args)
        flag = self._allocate_view((1, 1))
        self._zero, one = self._create_constant(0.0), self._create_constant(1.0)
        self._inputs = [self._allocate_view((1, n)) for n in schedule.column_counts[: schedule.input_count]]
        self._views |= {c.slot: self._allocate_view(_get_shape(c.slot)) for c in schedule.carried}
        previous_values = {node: self._allocate_view((1, 1)) for node in step.guards if node.args}
        self.persistent = set(range(len(self.sizes)))

        self._add_section(schedule.before)
        self._add_assignments([(c.slot, c.initial) for c in schedule.carried])
        self._add_copy(flag, one)
        self.sections.append([Instruction(("return",))])

        self._add_section(sort_nodes_topologically(previous_values))
        guard_copies = self._pair_inputs([node for node in step.guards if not node.args])
        guard_copies += [(view, self._views[node]) for node, view in previous_values.items()]
        self._code += [Instruction(("compare",), views) for views in guard_copies]
        self._add_section(step.steady_nodes, [("skip",)], guard_copies)
        self._add_section(step.varying_nodes)
        self._add_stores(schedule.step_stores)
        self._add_assignments([(c.slot, c.updated) for c in step.varying_carried])
        self._add_section([], [("skip",)], [(flag, self._zero)])
        for (slot, _, _), value in zip(step.steady_carried, step.significant_values, strict=True):
            self._code.append(
                Instruction(("compare",), flatten_views([self._views[slot], self._views[value]]))
            )
        self._add_section([], [("skip",)])
        self._add_assignments([(c.slot, c.updated) for c in step.steady_carried])
        self.sections.append([Instruction(("return",))])

        self._add_section(schedule.after)
        self._add_stores(schedule.final_stores)
        self.sections.append([Instruction(("return",))])
        self.persistent.update(self.constants)

    def _add_section(
        self,
        nodes: Sequence[Expression],
        opcodes: Iterable[tuple[str]] = (),
        copies: Iterable[Sequence[View]] = (),
    ) -> None:
        """Start a section with `opcodes` and `copies`, then load or compute each of `nodes`."""
        self._code = [Instruction(opcode) for opcode in opcodes]
        self.sections.append(self._code)
        for views in *copies, *self._pair_inputs([node for node in nodes if node in self._schedule.sources]):
            self._add_copy(*views)
        local_uses = collections.Counter(arg for node in nodes for arg in node.args)
        self._fusable = {node for node, count in local_uses.items() if count == self._use_counts[node] == 1}
        for node in nodes:
            if node.op == "constant":
                self._views[node] = self._create_constant(node.payload)
            elif node.op in MATRIX_OPERATIONS:
                self._views[node] = self._add_structural_node(node, list(map(self._get_view, node.args)))
            elif node.args:
                self._add_elementwise_node(node)

    def _pair_inputs(self, slots: Sequence[Expression]) -> list[tuple[View, View]]:
        """Assign views to `slots`. Return the buffer and the port of each range of adjacent columns."""
        ranges: list[list[int]] = []
        for slot in sorted(slots, key=self._schedule.sources.__getitem__):
            (port, column), shape = self._schedule.sources[slot], _get_shape(slot)
            self._views[slot] = View(self._inputs[port].buffer, column, shape[1], 1, shape)
            if not ranges or ranges[-1][::2] != [port, column]:
                ranges.append([port, column, column])
            ranges[-1][2] += shape[0] * shape[1]
        return [
            (
                view := self._inputs[port].select_block(0, start, (1, stop - start)),
                view._replace(buffer=~port),
            )
            for port, start, stop in ranges
        ]

    def _add_stores(self, stores: Sequence[Store]) -> None:
        for port, column, node in stores:
            view = self._views[node]
            assert view.shape == _get_shape(node)
            is_reused = self._producers.get(view.buffer, self._code) is not self._code
            source = self._make_contiguous(view) if is_reused else view
            self._add_copy(View(~port, column, view.shape[1], 1, view.shape), source)

    def _add_assignments(self, assignments: Sequence[tuple[Expression, Expression]]) -> None:
        pairs = [(self._views[slot], self._make_contiguous(self._views[node])) for slot, node in assignments]
        slot_buffers = {slot.buffer for slot, _ in pairs}
        # A view of a slot is copied first, since the assignment of that slot overwrites it.
        for pair in [(slot, self._copy_view(x) if x.buffer in slot_buffers else x) for slot, x in pairs]:
            self._add_copy(*pair)

    def _add_structural_node(self, node: Expression, operands: list[View]) -> View:
        shape = row_count, column_count = node.payload[0]
        if node.op == "window":
            _, source_shape, row, column, is_transposed = node.payload
            view = operands[0].broadcast_view(source_shape)
            if is_transposed:
                return view.transpose_view().select_block(column, row, shape)
            return view.select_block(row, column, shape)
        result = self._allocate_result(shape)
        if node.op == "join":
            regions = node.payload[1]
            if sum(region[2] * region[3] for region in regions) < row_count * column_count:
                self._add_map("broadcast", [result, self._zero.broadcast_view(shape)])
            for part, region in zip(operands, regions, strict=True):
                self._add_copy(result.select_block(region[0], region[1], region[2:]), part)
        elif node.op == "cumsum":
            start = self._make_contiguous(operands[0].broadcast_view((1, column_count)))
            terms = self._make_contiguous(operands[1].broadcast_view((row_count - 1, column_count)))
            self._code.append(Instruction(("cumsum",), [result, start, terms], row_count - 1))
        else:
            size = node.payload[1]
            left = operands[0].broadcast_view((row_count, size))
            right = operands[1].broadcast_view((size, column_count))
            if right.row_stride == 1 and (right.column_stride != 1 or column_count == 1):
                opcode, left = ("dot", self._width if column_count > 1 else 1), self._make_contiguous(left)
            else:
                opcode, right = (
                    ("axpy", _ROW_BLOCK_SIZE if row_count > 1 else 1),
                    self._make_contiguous(right),
                )
            self._code.append(Instruction(opcode, [result, left, right], size))
        return result

    def _add_elementwise_node(self, node: Expression) -> None:
        shapes = [(self._pending.get(arg) or self._views[arg]).shape for arg in node.args]
        shape = max(s[0] for s in shapes), max(s[1] for s in shapes)
        operands, leaves, count = [], [], 1
        for arg in node.args:
            pending = self._pending.get(arg)
            if (
                pending
                and pending.shape == shape
                and count + pending.operation_count <= _MAX_FUSED_OPERATIONS
            ):
                tree, views, arg_count, _ = self._pending.pop(arg)
                count += arg_count
            else:
                view = self._get_view(arg).broadcast_view(shape)
                is_row = view.column_stride and shape[1] > 1
                tree, views = ("row", [self._make_contiguous(view)]) if is_row else ("broadcast", [view])
            operands.append(tree)
            leaves += views
        self._pending[node] = _PendingMap((node.op, node.payload, *operands), leaves, count, shape)
        is_cheap = get_operation(node.op).cost <= _MAX_FUSED_COST
        if not (is_cheap and node in self._fusable) or node in self._schedule.roots:
            self._get_view(node)

    def _get_view(self, node: Expression) -> View:
        if node in self._pending:
            tree, leaves, _, shape = self._pending.pop(node)
            self._views[node] = self._allocate_result(shape)
            self._add_map(tree, [self._views[node], *leaves])
        return self._views[node]

    def _add_map(self, tree: Any, views: Sequence[View]) -> None:
        row_count, column_count = (views := flatten_views(views))[0].shape
        self._code.append(Instruction(("map", tree, 2 if row_count > 1 else int(column_count > 1)), views))

    def _make_contiguous(self, view: View) -> View:
        """Return `view` or a copy with unit column stride, made in the section that computes `view`."""
        if view.column_stride == 1 or view.shape[1] == 1:
            return view
        code = self._producers.get(view.buffer, self._code)
        if (key := (view, id(code))) not in self._copies:
            self._copies[key] = self._allocate_view(view.shape)
            code.append(Instruction(("copy",), [self._copies[key], view]))
        return self._copies[key]

    def _copy_view(self, view: View) -> View:
        self._add_copy(result := self._allocate_view(view.shape), view)
        return result

    def _add_copy(self, destination: View, source: View) -> None:
        views = flatten_views([destination, source.broadcast_view(destination.shape)])
        if self._code and self._code[-1].opcode == ("copy",):
            merged = list(map(View.append_view, self._code[-1].views, views, strict=True))
            if all(merged):
                views = merged
                del self._code[-1]
        self._code.append(Instruction(("copy",), views))

    def _create_constant(self, value: float) -> View:
        view = self._allocate_view((1, 1))
        self.constants[view.buffer] = value
        return view

    def _allocate_result(self, shape: Shape) -> View:
        view = self._allocate_view(shape)
        self._producers[view.buffer] = self._code
        return view

    def _allocate_view(self, shape: Shape) -> View:
        row_stride = -(-shape[1] // self._width) * self._width
        self.sizes.append(max(shape[0] * row_stride, self._width))
        return View(len(self.sizes) - 1, 0, row_stride, 1, shape)


def _get_shape(node: Expression) -> Shape:
    return get_declared_shape(node) or (1, 1)
