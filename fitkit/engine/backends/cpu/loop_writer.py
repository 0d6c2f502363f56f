"""Code generation for loop bodies that process tiles of rows."""

import functools
import itertools
from collections import ChainMap
from collections.abc import Iterator
from typing import NamedTuple

from fitkit.engine.backends.cpu.loop_fission import Accumulation, LoopSegment, RowStore, split_loop
from fitkit.engine.backends.stages import StageWriter, accumulate_term, get_identity
from fitkit.engine.ir_builder import FunctionBuilder, Vector
from fitkit.engine.schedule import Loop, iterate_operands
from fitkit.graph import elementary
from fitkit.graph.expression import Expression

_VECTORS_PER_TILE = 12


class _Location(NamedTuple):
    """The values of a node in the current tile, at `offset` doubles after the address `base`."""

    base: str
    offset: int = 0
    #: Whether all rows of the tile share one value, as for a column of an inner loop.
    is_uniform: bool = False


type _Locations = ChainMap[Expression, _Location]
type _Buffers = dict[Expression, _Location]


class LoopWriter(StageWriter):
    """Generates the loop body for the full vectors of rows from `%begin` to `%end`.

    The SIMD lanes run along the outermost loop, and an inner loop processes one of its rows per tile.
    `%scratch` holds the lanes of each reduction, then `factor_stride` doubles for each factor of each outer
    product, then the buffers that pass values between segments.
    """

    def emit_body(self, loop: Loop, reductions: list[Expression], factor_stride: int) -> None:
        self._factor_stride, self._tile_size = factor_stride, _VECTORS_PER_TILE * self.width
        self._lane_offsets = offsets = {node: index * self.width for index, node in enumerate(reductions)}
        self._free_buffers: list[_Location] = []
        #: The required size of `%scratch` in doubles.
        self.scratch_size = len(reductions) * self.width
        #: The offset in `%scratch` of the factors of each outer product.
        self.factor_offsets = {n: self._allocate_scratch(len(n.args) * factor_stride) for n in loop.products}
        for _, group in itertools.groupby(reductions, lambda node: node.op):
            nodes = list(group)
            with self.emit_loop(offsets[nodes[0]], offsets[nodes[-1]] + 1, self.width, []) as offset:
                self.store_vector(get_identity(self, nodes[0]), "%scratch", offset)
        with self.emit_loop("%begin", "%end", self._tile_size, []) as row:
            self._row_count = self.emit_minimum(self.emit_integer("sub", "%end", row), self._tile_size)
            scratch_row = self.offset_pointer("%scratch", self.emit_integer("sub", row, "%begin"))
            self._targets = {node: self._load_address(node, row) for node in loop.stores}
            for node, factor_offset in self.factor_offsets.items():
                self._targets[node] = self.offset_pointer(scratch_row, factor_offset)
            columns = {node: _Location(self._load_address(node, row)) for node in loop.loads}
            self._emit_scope(loop, ChainMap(columns), {})
        self.emit_return()

    def _emit_scope(self, loop: Loop, locations: _Locations, totals: _Buffers) -> None:
        """Emit one tile of the outermost loop, or one row of an inner loop that accumulates into `totals`."""
        parts = split_loop(loop, is_outermost=not totals)
        operands = [iterate_operands([part] if isinstance(part, Loop) else part) for part in parts]
        last_use = {node: index for index, nodes in enumerate(operands) for node in nodes}
        dead_buffers: list[list[_Location]] = [[] for _ in parts]
        for index, part in enumerate(parts):
            if isinstance(part, Loop):
                buffers = self._allocate_buffers(part.reductions)
                self._emit_inner_loop(part, locations, buffers)
            else:
                live_nodes = [a for a in part if isinstance(a, Expression) and last_use.get(a, index) > index]
                buffers = self._allocate_buffers(live_nodes)
                self._emit_segment(part, locations, buffers, totals)
            locations.update(buffers)
            for node, buffer in buffers.items():
                dead_buffers[max(last_use.get(node, index), index)].append(buffer)
            self._free_buffers += dead_buffers[index]

    def _emit_inner_loop(self, loop: Loop, locations: _Locations, totals: _Buffers) -> None:
        with self.emit_vector_loop(self._row_count, []) as row:
            for node, total in totals.items():
                pointer = self.offset_pointer(total.base, row)
                self.store_vector(get_identity(self, node), pointer, total.offset)
        with self.emit_loop(0, self._load_length(loop.axis), 1, []) as row:
            columns = {node: _Location(self._load_address(node, row), is_uniform=True) for node in loop.loads}
            self._emit_scope(loop, locations.new_child(columns), totals)

    def _emit_segment(
        self, segment: LoopSegment, locations: _Locations, buffers: _Buffers, totals: _Buffers
    ) -> None:
        """Emit a loop of `segment` over the tile. Values that later segments use are stored in `buffers`."""
        registers = _Accumulators(self, [a for a in segment if isinstance(a, Accumulation) and not totals])
        with self.emit_vector_loop(self._row_count, registers.carried) as row:
            locate_row = functools.cache(lambda base: self.offset_pointer(base, row))

            def load_location(location: _Location) -> Vector:
                if location.is_uniform:
                    return self.load_broadcast(location.base, 0)
                return self.load_vector(locate_row(location.base), location.offset)

            values: dict[Expression, Vector] = {}
            for action in segment:
                for arg in iterate_operands([action]):
                    if arg not in values:
                        values[arg] = (
                            load_location(locations[arg]) if arg.axes else self._load_invariant_value(arg)
                        )
                target: _Location | None = None
                if isinstance(action, Expression):
                    result = values[action] = self._emit_node(action, values)
                    target = buffers.get(action)
                elif isinstance(action, RowStore) and self._memory.get_field(action.target).stride > 1:
                    self._scatter_lanes(values[action.target], action.target, row)
                elif isinstance(action, RowStore):
                    result = values[action.args[0]]
                    offset = action.factor_index * self._factor_stride
                    target = _Location(self._targets[action.target], offset)
                elif totals:
                    target = totals[action.reduction]
                    result = accumulate_term(action.reduction, load_location(target), values[action.args[0]])
                else:
                    registers.add_row(action, [values[arg] for arg in action.args])
                if target:
                    self.store_vector(result, locate_row(target.base), target.offset)
        for reduction, tile_total in registers.emit_totals():
            offset = self._lane_offsets[reduction]
            block_total = accumulate_term(reduction, self.load_vector("%scratch", offset), tile_total)
            self.store_vector(block_total, "%scratch", offset)

    def _scatter_lanes(self, value: Vector, table: Expression, row: str) -> None:
        """Store `value` in the interleaved `table`, from `row` of the tile on."""
        stride = self._memory.get_field(table).stride
        base = self.offset_pointer(self._targets[table], row, f"[{stride} x double]")
        for lane, scalar in enumerate(self.extract_lanes(self.real_type, value.real)):
            pointer = self.offset_pointer(base, lane * stride)
            self.lines.append(f"store double {scalar}, ptr {pointer}, align 8")

    def _allocate_scratch(self, size: int) -> int:
        self.scratch_size += size
        return self.scratch_size - size

    def _allocate_buffers(self, nodes: list[Expression]) -> _Buffers:
        """Reserve one tile of `%scratch` per node, reusing free buffers."""
        free, size = self._free_buffers, self._tile_size
        return {n: free.pop() if free else _Location("%scratch", self._allocate_scratch(size)) for n in nodes}


class _Accumulators:
    """The register accumulators of one segment of the outermost loop.

    They are reset for each tile, so that small terms are not rounded to the precision of a large total.
    """

    def __init__(self, builder: FunctionBuilder, actions: list[Accumulation]) -> None:
        self._actions = actions
        logarithmic = [action for action in actions if action.is_logarithmic]
        #: The totals, followed by one product of mantissas per sum of logarithms.
        self.carried = [get_identity(builder, action.reduction) for action in actions]
        self.carried += [builder.convert_to_vector(1.0) for _ in logarithmic]
        self._product_indices = {action: k for k, action in enumerate(logarithmic, len(actions))}

    def add_row(self, action: Accumulation, operands: list[Vector]) -> None:
        *others, term = operands
        if action.is_logarithmic:
            term, mantissa = elementary.split_log(term)
            self.carried[self._product_indices[action]] *= mantissa
        index = self._actions.index(action)
        self.carried[index] = accumulate_term(action.reduction, self.carried[index], sum(others, term))

    def emit_totals(self) -> Iterator[tuple[Expression, Vector]]:
        """Yield each reduction with its total over the tile."""
        for action, total in zip(self._actions, self.carried, strict=False):
            if action.is_logarithmic:
                total += elementary.log(self.carried[self._product_indices[action]])
            yield action.reduction, total
