"""Compilation of a `Schedule` to an artifact, and the layout of that artifact."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fitkit.engine.backends.cpu.interleaving import interleave_tables
from fitkit.engine.backends.cpu.jit import compile_ir
from fitkit.engine.backends.cpu.loop_writer import LoopWriter
from fitkit.engine.backends.protocol import Artifact
from fitkit.engine.backends.stages import MemoryMap, StageWriter, sort_reductions, split_schedule
from fitkit.engine.ir_builder import Module
from fitkit.engine.schedule import Loop, LoopCost, Schedule
from fitkit.graph.expression import Expression

#: Rows are reduced in blocks whose size depends only on the loop, never on the thread count.
_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE = 256, 4096
#: The number of outer-product factor values per block that fits in the CPU cache.
_MAX_FACTOR_VALUES = 100_000
_MEMORY_ARGUMENTS = "ptr noalias %scalars, ptr noalias %layout"


class LoopLayout(NamedTuple):
    """The memory layout of a loop stage."""

    cost: LoopCost
    #: The reductions fill consecutive slots from `first_slot`: `sum_count` sums, then the maxima.
    first_slot: int
    reduction_count: int
    sum_count: int
    #: The number of rows per call of the body, and the size of its scratch memory in doubles.
    block_size: int
    scratch_size: int
    #: For each outer product: its destination index, its scratch offset and its factor count.
    products: tuple[tuple[int, int, int], ...]
    factor_stride: int


class KernelLayout(NamedTuple):
    """The memory layout of a kernel."""

    width: int
    slot_count: int
    output_slots: NDArray[np.intp]
    #: The scratch size in doubles that suffices for every loop without outer products.
    scratch_size: int
    #: The axis index of each column, of each array output except the outer products, and of each temporary.
    column_axes: tuple[int, ...]
    destination_axes: tuple[int, ...]
    temporary_axes: tuple[int, ...]
    #: The number of doubles per row of each temporary.
    temporary_strides: tuple[int, ...]
    #: None for a scalar stage.
    stages: tuple[LoopLayout | None, ...]


def compile_kernel(schedule: Schedule, width: int) -> Artifact:
    """Compile each loop of `schedule`, and each run of scalar nodes between loops, to one stage."""
    memory, stages = MemoryMap(schedule, interleave_tables(schedule)), split_schedule(schedule)
    scalar_module: Module = {}
    loop_module: Module = {}
    layouts: list[LoopLayout | None] = [None] * len(stages)
    for index, stage in reversed(list(enumerate(stages))):
        if isinstance(stage, Loop):
            arguments = f"{_MEMORY_ARGUMENTS}, i64 %begin, i64 %end, ptr noalias %scratch"
            writer = LoopWriter(loop_module, f"stage{index}", arguments, width, memory)
            layouts[index] = _emit_loop_stage(writer, stage, memory, schedule.signature.array_outputs)
        else:
            arguments = f"{_MEMORY_ARGUMENTS}, ptr %scratch"
            scalar_writer = StageWriter(scalar_module, f"stage{index}", arguments, 1, memory)
            scalar_writer.emit_scalars(stage)
            scalar_writer.emit_return()
    scratch_size = max((loop.scratch_size for loop in layouts if loop and not loop.products), default=0)
    slots = len(memory.slots), memory.output_slots
    arrays = *memory.array_axes, memory.temporary_strides
    layout = KernelLayout._make([width, *slots, scratch_size, *arrays, tuple(layouts)])
    code = compile_ir(scalar_module, optimise=False), compile_ir(loop_module)
    return Artifact(code, tuple(int(isinstance(stage, Loop)) for stage in stages), layout)


def _emit_loop_stage(
    writer: LoopWriter, loop: Loop, memory: MemoryMap, array_outputs: list[Expression]
) -> LoopLayout:
    factor_count = sum(len(node.args) for node in loop.products)
    block_size = _MIN_BLOCK_SIZE if loop.cost.inner else _MAX_BLOCK_SIZE
    while block_size > _MIN_BLOCK_SIZE and block_size * factor_count > _MAX_FACTOR_VALUES:
        block_size //= 2
    factor_stride = block_size + 8  # A power-of-two stride would map all factors to one cache set.
    writer.emit_body(loop, sort_reductions(loop), factor_stride)
    destinations = {node: index for index, node in enumerate(array_outputs)}
    return LoopLayout(
        cost=loop.cost,
        first_slot=memory.get_first_slot(loop),
        reduction_count=len(loop.reductions),
        sum_count=sum(node.op == "sum" for node in loop.reductions),
        block_size=block_size,
        scratch_size=writer.scratch_size,
        products=tuple((destinations[n], offset, len(n.args)) for n, offset in writer.factor_offsets.items()),
        factor_stride=factor_stride,
    )
