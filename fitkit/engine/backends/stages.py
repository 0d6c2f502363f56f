"""The division of a `Schedule` into stages, and the code generation that all targets share.

A stage is one loop, or the scalar nodes between two loops. It accesses `%scalars`, the doubles that pass
between stages, and `%layout`, 64-bit words that hold the length of each axis and then the address of each
column, array output and temporary table.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fitkit.engine.ir_builder import FunctionBuilder, Module, Vector
from fitkit.engine.lowering import lower_lookup, lower_node, lower_row_indices
from fitkit.engine.schedule import Loop, Schedule, iterate_operands
from fitkit.graph.expression import LOOKUPS, Expression
from fitkit.graph.tables import Axis


class TableField(NamedTuple):
    """Row k of a table is element `k * stride + offset` of the array of the table `owner`."""

    owner: Expression
    offset: int = 0
    stride: int = 1


class MemoryMap:
    """The indices in `%scalars` and in `%layout`, shared by the stages of one kernel."""

    def __init__(self, schedule: Schedule, fields: Mapping[Expression, TableField] = frozendict()) -> None:
        """`fields` holds the temporaries that share an array."""
        self._fields = fields
        inputs, columns, axes, scalar_outputs, array_outputs = schedule.signature
        temporaries = [node for node in schedule.temporaries if self.get_field(node).owner is node]
        self.temporary_strides = tuple(self.get_field(node).stride for node in temporaries)
        arrays = columns, [node for node in array_outputs if node.axes], temporaries
        reductions = [node for loop in schedule.loops for node in sort_reductions(loop)]
        self.slots = {node: index for index, node in enumerate(inputs + reductions)}
        self.words: dict[object, int] = dict(zip(itertools.chain(axes, *arrays), itertools.count()))
        self.output_slots = np.array([self.allocate_slot(node) for node in scalar_outputs], dtype=np.intp)
        #: The axis indices of the columns, of the array outputs that have an axis, and of the temporaries.
        self.array_axes = [tuple(self.words[axis] for n in nodes for axis in n.axes) for nodes in arrays]

    def get_field(self, table: Expression) -> TableField:
        return self._fields.get(table) or TableField(table)

    def allocate_slot(self, node: Expression) -> int:
        return self.slots.setdefault(node, len(self.slots))

    def get_first_slot(self, loop: Loop) -> int:
        """Return the first of the consecutive slots that hold `sort_reductions(loop)`."""
        return min((self.slots[node] for node in loop.reductions), default=0)


def split_schedule(schedule: Schedule) -> list[Loop | list[Expression]]:
    """Return the stages in execution order.

    Emit them in reverse order, because a stage stores only the values for which later ones allocated slots.
    """
    stages: list[Any] = []
    for is_loop, group in itertools.groupby(schedule.steps, lambda step: isinstance(step, Loop)):
        steps = list(group)
        stages += steps if is_loop else [steps]
    return stages


def sort_reductions(loop: Loop) -> list[Expression]:
    """Return the sums of `loop`, then its maxima."""
    return sorted(loop.reductions, key=lambda node: node.op != "sum")


class StageWriter(FunctionBuilder):
    """Generates one stage of a kernel, in a function that defines `%scalars` and `%layout`."""

    def __init__(
        self, module: Module, name: str, signature: str, width: int, memory: MemoryMap, returns: str = "void"
    ) -> None:
        super().__init__(module, name, signature, width, returns)
        self._memory = memory

    def emit_scalars(self, nodes: list[Expression]) -> None:
        """Emit `nodes`, and store those that have a slot."""
        values: dict[Expression, Vector] = {}
        for node in nodes:
            for arg in iterate_operands([node]):
                if arg not in values:
                    values[arg] = self._load_invariant_value(arg)
            values[node] = self._emit_node(node, values) if node.args else self._load_invariant_value(node)
            if node in self._memory.slots:
                self.store_vector(values[node], "%scalars", self._memory.slots[node])

    def _load_invariant_value(self, node: Expression) -> Vector:
        """Broadcast a constant, an input or a scalar of an earlier stage."""
        if node.op == "constant":
            return self.convert_to_vector(node.payload)
        return self.load_broadcast("%scalars", self._memory.allocate_slot(node))

    def _load_length(self, axis: Axis) -> str:
        return self.load_scalar("i64", "%layout", self._memory.words[axis])

    def _load_address(self, node: Expression, row: object = 0) -> str:
        owner, offset, stride = self._memory.get_field(node)
        base = self.load_scalar("ptr", "%layout", self._memory.words[owner])
        return self.offset_pointer(self.offset_pointer(base, row, f"[{stride} x double]"), offset)

    def _emit_node(self, node: Expression, values: dict[Any, Any]) -> Vector:
        """Emit `node`. `values` holds its operands, and caches what the look-ups of one row share."""
        if node.op not in LOOKUPS:
            return lower_node(self, node, [values[arg] for arg in node.args])
        (table, key), axis = node.args, node.payload
        if node.op == "locate":
            return lower_lookup(node.op, self._load_address(table), self._load_length(axis), values[key])
        if (axis, key) not in values:
            values[axis, key] = lower_row_indices(self._load_length(axis), values[key])
        owner, offset, _ = self._memory.get_field(table)
        if (records := (id(owner), id(key))) not in values:
            values[records] = [self._load_address(owner, index) for index in values[axis, key]]
        return self.gather_lanes((record, offset) for record in values[records])


def get_identity(builder: FunctionBuilder, reduction: Expression) -> Vector:
    return builder.convert_to_vector(0.0 if reduction.op == "sum" else -math.inf)


def accumulate_term(reduction: Expression, total: Vector, term: Vector) -> Vector:
    return total + term if reduction.op == "sum" else (term > total).select(term, total)


def emit_total(builder: FunctionBuilder, terms: str, end: str, stride: object, is_sum: Vector) -> Vector:
    """Emit the compensated sum, or else the maximum, of the doubles `terms[0:end:stride]`."""
    carried = list(map(builder.convert_to_vector, (0.0, 0.0, -math.inf)))
    with builder.emit_loop(0, end, stride, carried) as index:
        total, error, maximum = carried
        term = builder.load_vector(terms, index)
        new_total = total + term
        rounded_term = new_total - total  # Knuth's two-sum gives the rounding error of `new_total`.
        error = error + ((total - (new_total - rounded_term)) + (term - rounded_term))
        carried[:] = new_total, error, (term > maximum).select(term, maximum)
    total, error, maximum = carried
    return is_sum.select(total + error.equals(error).select(error, 0.0), maximum)
