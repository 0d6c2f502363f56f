"""The instructions of a `MatrixPlan`, the strided blocks on which they operate, and their addresses."""

import collections
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from fitkit.graph.matrix_nodes import Shape


class View(NamedTuple):
    """A block of `buffer`, in doubles. A stride of 0 broadcasts. The buffer -1 - k is the array of port k."""

    buffer: int
    offset: int
    row_stride: int
    column_stride: int
    shape: Shape

    def broadcast_view(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        row_count, column_count = self.shape
        strides = self.row_stride * (row_count > 1), self.column_stride * (column_count > 1)
        return View(self.buffer, self.offset, *strides, shape)

    def select_block(self, row: int, column: int, shape: Shape) -> View:
        offset = self.offset + row * self.row_stride + column * self.column_stride
        return View(self.buffer, offset, self.row_stride, self.column_stride, shape)

    def append_view(self, other: View) -> Any:
        """Return the row that consists of this row and the adjacent row `other`, or None if there is none."""
        is_adjacent = other.buffer == self.buffer and other.offset == self.offset + self.shape[1]
        if is_adjacent and all(x.shape[0] == 1 and 1 in (x.column_stride, x.shape[1]) for x in (self, other)):
            return View(self.buffer, self.offset, 0, 1, (1, self.shape[1] + other.shape[1]))
        return None

    def transpose_view(self) -> View:
        return View(self.buffer, self.offset, self.column_stride, self.row_stride, self.shape[::-1])


class Instruction(NamedTuple):
    """Writes `views[0]` from the other views.

    ======================  ==================================================================================
    `opcode`                Effect
    ======================  ==================================================================================
    ("map", tree, rank)     A tree of elementwise (operation, payload, *operands), whose leaves are "row" or
                            "broadcast" for successive views. `rank` is the number of nested loops.
    ("dot" or "axpy", k)    A matrix product of inner size `argument`, in blocks of k columns or rows.
    ("cumsum",)             A start row, followed by its cumulative sums with `argument` rows.
    ("copy",)               A copy that writes no padding. Only this and "compare" can access a port.
    ("compare",)            Sets the change flag if the two views differ, and writes neither.
    ("skip",)               Jumps to the next section unless the change flag is set.
    ("return",)             Ends the phase before, in or after the loop over steps.
    ======================  ==================================================================================
    """

    opcode: tuple[Any, ...]
    views: Sequence[View] = ()
    argument: int = 0


def flatten_views(views: Sequence[View]) -> Sequence[View]:
    """Return `views` of one shape as single rows if none has gaps between its rows, and else unchanged."""
    row_count, column_count = views[0].shape
    if row_count == 1 or any(view.row_stride != column_count * view.column_stride for view in views):
        return views
    return [view._replace(shape=(1, row_count * column_count)) for view in views]


def assign_addresses(
    sections: Sequence[Sequence[Instruction]], sizes: Sequence[int], persistent: Collection[int], width: int
) -> tuple[dict[int, int], int]:
    """Return the address of each buffer, and the size of the memory.

    A buffer that is used in one section only, and is not `persistent`, reuses the memory of dead ones. That
    keeps a step within the CPU cache.
    """
    last_uses: dict[int, tuple[int, int]] = {}
    retained = set(persistent)
    for section, code in enumerate(sections):
        for index, instruction in enumerate(code):
            for view in instruction.views:
                if view.buffer >= 0:
                    if last_uses.get(view.buffer, (section,))[0] != section:
                        retained.add(view.buffer)
                    last_uses[view.buffer] = section, index
    addresses, end = {}, 0
    for buffer in sorted(retained):
        addresses[buffer], end = end, end + sizes[buffer]
    dead_buffers = collections.defaultdict(list)
    for buffer, location in last_uses.items():
        if buffer not in retained:
            dead_buffers[location].append(buffer)
    free: dict[int, list[int]] = collections.defaultdict(list)
    capacities: dict[int, int] = {}
    for section, code in enumerate(sections):
        for index, (opcode, views, _) in enumerate(code):
            dead = dead_buffers.get((section, index), [])
            if views and (buffer := views[0].buffer) >= 0 and buffer not in addresses:
                source = _find_overwritable_buffer(views, dead) if opcode[0] == "map" else None
                if source is None:
                    size = capacities[buffer] = 1 << (sizes[buffer] - 1).bit_length()
                    addresses[buffer] = free[size].pop() if free[size] else end
                    end = max(end, addresses[buffer] + size)
                else:
                    addresses[buffer], capacities[buffer] = addresses[source], capacities[source]
                    dead.remove(source)
            for buffer in dead:
                free[capacities[buffer]].append(addresses[buffer])
    return addresses, end + width


def _find_overwritable_buffer(views: Sequence[View], dead_buffers: Sequence[int]) -> int | None:
    """Return a dead operand of a "map" of which each entry is read only just before it would be written."""
    result, *operands = views
    for buffer in dead_buffers:
        uses = [view for view in operands if view.buffer == buffer]
        if uses and all(view[1:] == result[1:] for view in uses):
            return buffer
    return None
