"""Generation of the LLVM IR of a `Schedule` for a GPU, with one kernel per stage.

A launch evaluates any number of datasets. Each has a frame of 64-bit words: `%layout`, a flag that requests
the CPU, and `%scalars`. Every kernel is a grid-stride loop without barriers, shuffles or atomics, so its
results do not depend on the launch geometry or on the GPU model.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fitkit.engine.backends.stages import (
    MemoryMap,
    StageWriter,
    accumulate_term,
    emit_total,
    get_identity,
    sort_reductions,
    split_schedule,
)
from fitkit.engine.ir_builder import FunctionBuilder, Module, Vector
from fitkit.engine.schedule import Loop, Schedule, iterate_operands
from fitkit.graph.expression import Expression

#: The number of partial results that one thread of the reduction kernel combines.
REDUCTION_FAN_IN = 64
#: The limits on the threads of one loop over one dataset, and on the doubles in the partials of one launch.
MAX_THREADS, MAX_PARTIALS = 2**17, 2**24
_KERNEL_RETURN_TYPE = "ptx_kernel void"


class LoopLayout(NamedTuple):
    """The layout of a loop stage. Thread t of a dataset accumulates its rows t, t + `row_stride`, ..."""

    axis_index: int
    row_stride: int
    #: The reductions fill consecutive slots from `first_slot`: `sum_count` sums, then the maxima.
    first_slot: int
    reduction_count: int
    sum_count: int


class KernelLayout(NamedTuple):
    """The memory layout of a frame, and the stages that process it."""

    #: The index of the flag, which is also the number of words in `%layout`.
    flag_index: int
    slot_count: int
    output_slots: NDArray[np.intp]
    temporary_axes: tuple[int, ...]
    #: None for a scalar stage.
    stages: tuple[LoopLayout | None, ...]


def build_module(schedule: Schedule) -> tuple[Module, KernelLayout]:
    """Return the kernels `stage0`, `stage1`, ... and `reduce_partials`, and their memory layout."""
    memory, stages = MemoryMap(schedule), split_schedule(schedule)
    module: Module = {}
    layouts: list[LoopLayout | None] = [None] * len(stages)
    for index, stage in reversed(list(enumerate(stages))):
        writer = _DeviceStageWriter(module, f"stage{index}", memory)
        with writer.emit_threads() as (thread, index_in_launch):
            if isinstance(stage, Loop):
                layouts[index] = writer.emit_loop_stage(stage, thread, index_in_launch)
            else:
                writer.emit_scalars(stage)
    _emit_reduction_kernel(module)
    sizes = len(memory.words), len(memory.slots)
    return module, KernelLayout(*sizes, memory.output_slots, memory.array_axes[-1], tuple(layouts))


@contextlib.contextmanager
def _emit_grid_loop(builder: FunctionBuilder) -> Iterator[str]:
    """Emit the whole body of a kernel as a loop over the thread indices below `%count`."""

    def read_register(name: str) -> str:
        callee = f"i32 @llvm.nvvm.read.ptx.sreg.{name}.x()"
        builder.module[callee] = f"declare {callee}"
        return builder.emit_value(f"zext i32 {builder.emit_value(f'call {callee}')} to i64")

    thread, block_size, block, block_count = map(read_register, ("tid", "ntid", "ctaid", "nctaid"))
    first = builder.emit_integer("add", builder.emit_integer("mul", block, block_size), thread)
    with builder.emit_loop(
        first, "%count", builder.emit_integer("mul", block_count, block_size), []
    ) as index:
        yield index
    builder.emit_return()


class _DeviceStageWriter(StageWriter):
    """Generates a kernel that runs `%threads` threads on each of the frames at `%frames`."""

    def __init__(self, module: Module, name: str, memory: MemoryMap) -> None:
        signature = "i64 %count, i64 %threads, ptr %frames, i64 %frame_size, ptr noalias %partials"
        super().__init__(module, name, signature, 1, memory, _KERNEL_RETURN_TYPE)
        self.outlines_lowerings = False  # An outlined function could not write `%flag`.

    @contextlib.contextmanager
    def emit_threads(self) -> Iterator[tuple[str, str]]:
        """Define `%layout`, `%flag` and `%scalars`. Yield the thread index in the frame and the launch."""
        with _emit_grid_loop(self) as index:
            offset = self.emit_integer("mul", self.emit_integer("udiv", index, "%threads"), "%frame_size")
            self.emit_statement(f"%layout = getelementptr i64, ptr %frames, i64 {offset}")
            self.emit_statement(f"%flag = getelementptr i64, ptr %layout, i64 {len(self._memory.words)}")
            self.emit_statement("%scalars = getelementptr i64, ptr %flag, i64 1")
            yield self.emit_integer("urem", index, "%threads"), index

    def emit_loop_stage(self, loop: Loop, thread: str, index_in_launch: str) -> LoopLayout:
        """Emit the rows of one thread, which stores its totals in one row of `%partials`."""
        count = len(loop.reductions)
        row_stride = min(MAX_THREADS, MAX_PARTIALS // max(count, 1))
        totals = self._emit_rows(loop, thread, row_stride, {})
        partials = self.offset_pointer("%partials", self.emit_integer("mul", index_in_launch, count))
        for index, reduction in enumerate(sort_reductions(loop)):
            self.store_vector(totals[reduction], partials, index)
        sum_count = sum(node.op == "sum" for node in loop.reductions)
        return LoopLayout(
            loop.cost.axis_index, row_stride, self._memory.get_first_slot(loop), count, sum_count
        )

    def emit_library_fallback(self, result: Vector, condition: Vector, name: str, operand: Vector) -> Vector:
        """Set the flag if `condition` is true, because a GPU has no C library."""
        with self.emit_branch(condition.mask):
            self.store_vector(self.convert_to_vector(1.0), "%flag", 0)
        return result

    def _emit_rows(
        self, loop: Loop, first_row: object, row_stride: int, outer_values: dict[Expression, Vector]
    ) -> dict[Expression, Vector]:
        """Emit `loop` and its inner loops sequentially, and return the total of each reduction."""
        totals = [get_identity(self, reduction) for reduction in loop.reductions]
        with self.emit_loop(first_row, self._load_length(loop.axis), row_stride, totals) as row:
            values = outer_values | {n: self.load_vector(self._load_address(n), row) for n in loop.loads}

            def get_value(node: Expression) -> Vector:
                if node not in values:
                    values[node] = self._load_invariant_value(node)
                return values[node]

            for step in loop.steps:
                if isinstance(step, Loop):
                    values |= self._emit_rows(step, 0, 1, values)
                else:
                    values[step] = self._emit_node(step, {x: get_value(x) for x in iterate_operands([step])})
            for table in loop.stores:
                self.store_vector(values[table], self._load_address(table), row)
            for index, reduction in enumerate(loop.reductions):
                totals[index] = accumulate_term(reduction, totals[index], get_value(reduction.args[0]))
        return dict(zip(loop.reductions, totals, strict=True))


def _emit_reduction_kernel(module: Module) -> None:
    """Emit a kernel that reduces each group of `REDUCTION_FAN_IN` rows of `%source` to one row of `%target`.

    `%source` has the shape (frames, `%rows`, `%columns`), and its first `%sums` columns are sums. `%target`
    has `%groups` rows per frame, `%target_stride` doubles apart.
    """
    sizes = ", ".join(f"i64 %{name}" for name in ("rows", "groups", "columns", "sums", "target_stride"))
    signature = f"i64 %count, ptr noalias %source, ptr noalias %target, {sizes}"
    builder = FunctionBuilder(module, "reduce_partials", signature, 1, _KERNEL_RETURN_TYPE)
    emit = builder.emit_integer
    with _emit_grid_loop(builder) as index:
        target_row, column = emit("udiv", index, "%columns"), emit("urem", index, "%columns")
        frame, group = emit("udiv", target_row, "%groups"), emit("urem", target_row, "%groups")
        first_row = emit("mul", group, REDUCTION_FAN_IN)
        row_count = builder.emit_minimum(emit("sub", "%rows", first_row), REDUCTION_FAN_IN)
        source_row = emit("add", emit("mul", frame, "%rows"), first_row)
        terms = builder.offset_pointer("%source", emit("add", emit("mul", source_row, "%columns"), column))
        is_sum = Vector(builder, emit("icmp slt", column, "%sums"), True)
        total = emit_total(builder, terms, emit("mul", row_count, "%columns"), "%columns", is_sum)
        builder.store_vector(total, "%target", emit("add", emit("mul", target_row, "%target_stride"), column))
