"""Compiled drivers that run any loop body over blocks of rows and reduce the partial results."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from fitkit.engine.backends.cpu.jit import LoadedModule, compile_ir, describe_host, get_host_width
from fitkit.engine.backends.stages import emit_total
from fitkit.engine.disk_cache import compute_entry_key, read_or_build_entry
from fitkit.engine.ir_builder import FunctionBuilder, Module, Vector

#: A function address and the first two arguments. The third argument is the thread's scratch memory.
type NativeCall = tuple[int, int, int]


class Job(NamedTuple):
    """The 64-bit words that describe one loop to the drivers. The first five are addresses."""

    body: int
    scalars: int
    layout: int
    partials: int
    results: int
    reduction_count: int
    #: The first `sum_count` reductions are sums, and the others are maxima.
    sum_count: int
    block_size: int
    #: The blocks of one batch share their partial results, so one thread must run them in order.
    blocks_per_batch: int
    row_count: int = 0
    block_count: int = 0
    batch_count: int = 0


class Drivers(NamedTuple):
    """The entry points of the drivers."""

    #: (job, first block, end block, scratch) computes partial results.
    run_blocks: Callable[..., None]
    #: (job) reduces the partial results to the results.
    reduce_partials: Callable[..., None]
    #: (address of `NativeCall` words, word count, scratch) runs the calls in order.
    run_calls: Callable[..., None]
    #: The address of a `NativeCall` function that applies `run_blocks` and `reduce_partials` to a whole job.
    run_job_address: int


def count_blocks(row_count: int, block_size: int) -> int:
    """Count the blocks of full vectors, plus one tail block for the remaining rows."""
    return row_count // block_size + 2


def get_block_rows(block: int, row_count: int, width: int, block_size: int) -> slice:
    """Return the rows that the body computes for `block`, without those that another block covers."""
    tail_count, last_vector_size = row_count % width, min(row_count, width)
    if block + 1 == count_blocks(row_count, block_size):
        return slice(last_vector_size - tail_count, last_vector_size)
    return slice(min(max(row_count - tail_count - block * block_size, 0), block_size))


def get_drivers(width: int | None = None) -> Drivers:
    """Return the drivers for loops of `width` lanes, by default the host's.

    Callers must keep the result, since concurrent first calls compile twice.
    """
    return _load_drivers(width or get_host_width())


@functools.cache
def _load_drivers(width: int) -> Drivers:
    key = compute_entry_key("drivers", width, describe_host())
    code = LoadedModule(read_or_build_entry(key, functools.partial(_compile_drivers, width)))
    functions = map(code.get_function, ("run_blocks", "reduce_partials", "run_calls"), (4, 1, 3), strict=True)
    return Drivers._make([*functions, code.get_address("run_job")])


def _compile_drivers(width: int) -> bytes:
    module: Module = {}
    _emit_block_driver(module, width)
    for emit_driver in (_emit_reduction_driver, _emit_job_driver, _emit_call_driver):
        emit_driver(module)
    return compile_ir(module, optimise=False)


def _begin_driver(module: Module, name: str, signature: str, width: int = 1) -> tuple[FunctionBuilder, Any]:
    """Start a function with the argument `%job`. Return its builder and a `Job` of SSA names."""
    builder = FunctionBuilder(module, name, signature, width)
    types = ["ptr"] * 5 + ["i64"] * (len(Job._fields) - 5)
    return builder, Job._make(builder.load_scalar(name, "%job", k) for k, name in enumerate(types))


def _emit_call_driver(module: Module) -> None:
    builder = FunctionBuilder(module, "run_calls", "ptr %words, i64 %count, ptr %scratch", 1)
    with builder.emit_loop(0, "%count", 3, []) as index:
        call = builder.offset_pointer("%words", index, "ptr")
        function, first, second = (builder.load_scalar("ptr", call, k) for k in range(3))
        builder.emit_statement(f"call void {function}(ptr {first}, ptr {second}, ptr %scratch)")
    builder.emit_return()


def _emit_job_driver(module: Module) -> None:
    builder, job = _begin_driver(module, "run_job", "ptr %job, ptr %unused, ptr %scratch")
    builder.emit_statement(f"call void @run_blocks(ptr %job, i64 0, i64 {job.block_count}, ptr %scratch)")
    builder.emit_statement("call void @reduce_partials(ptr %job)")
    builder.emit_return()


def _emit_block_driver(module: Module, width: int) -> None:
    builder, job = _begin_driver(module, "run_blocks", "ptr %job, i64 %first, i64 %end, ptr %scratch", width)
    emit, select, row_count = builder.emit_integer, builder.select_integer, job.row_count
    vector_end = emit("sub", row_count, emit("urem", row_count, width))
    # The tail vector overlaps its predecessor, so loads need no mask. Only its new lanes are accumulated.
    tail_begin = emit("sub", row_count, builder.emit_minimum(row_count, width))
    tail_end = select(emit("icmp eq", vector_end, row_count), tail_begin, row_count)
    with builder.emit_loop("%first", "%end", 1, []) as block:
        is_tail = emit("icmp eq", emit("add", block, 1), job.block_count)
        begin = select(is_tail, tail_begin, emit("mul", block, job.block_size))
        end = select(is_tail, tail_end, builder.emit_minimum(emit("add", begin, job.block_size), vector_end))
        arguments = f"ptr {job.scalars}, ptr {job.layout}, i64 {begin}, i64 {end}, ptr %scratch"
        builder.emit_statement(f"call void {job.body}({arguments})")
        first_lane = select(is_tail, emit("sub", vector_end, tail_begin), 0)
        end_lane = select(is_tail, emit("sub", row_count, tail_begin), width)
        is_new_lane = _emit_lane_mask(builder, first_lane, end_lane)
        starts_batch = emit("icmp eq", emit("urem", block, job.blocks_per_batch), 0)
        partials = builder.offset_pointer(job.partials, emit("udiv", block, job.blocks_per_batch))
        for first, last, identity, combine in [
            (0, job.sum_count, 0.0, operator.add),
            (job.sum_count, job.reduction_count, -math.inf, _emit_maximum),
        ]:
            with builder.emit_loop(first, last, 1, []) as k:
                terms = is_new_lane.select(builder.load_vector("%scratch", emit("mul", k, width)), identity)
                total = _reduce_lanes(combine(builder.convert_to_vector(identity), terms), combine)
                partial = builder.offset_pointer(partials, emit("mul", k, job.batch_count))
                own, joint = (
                    next(builder.extract_lanes(builder.real_type, value.real))
                    for value in (total, combine(builder.load_broadcast(partial, 0), total))
                )
                result = builder.emit_value(f"select i1 {starts_batch}, double {own}, double {joint}")
                builder.emit_statement(f"store double {result}, ptr {partial}, align 8")
    builder.emit_return()


def _emit_lane_mask(builder: FunctionBuilder, first_lane: str, end_lane: str) -> Vector:
    """Return the mask of the lanes from `first_lane` up to `end_lane`."""
    lanes = ", ".join(f"double {lane}.0" for lane in range(builder.width))
    indices = Vector(builder, f"<{lanes}>" if builder.width > 1 else "0.0")
    first, end = (
        builder.broadcast_scalar(builder.emit_value(f"sitofp i64 {lane} to double"))
        for lane in (first_lane, end_lane)
    )
    return (first <= indices) & (indices < end)


def _emit_maximum(total: Vector, term: Vector) -> Vector:
    """Return the larger value, or `total` if `term` is NaN."""
    return (term > total).select(term, total)


def _reduce_lanes(terms: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """Combine the lanes pairwise, so that each holds the result."""
    builder, width = terms.builder, terms.builder.width
    for bit in range(width.bit_length() - 1):
        partners = ", ".join(f"i32 {lane ^ (1 << bit)}" for lane in range(width))
        operands = f"{builder.real_type} {terms.real}, {builder.real_type} poison"
        swapped = builder.emit_value(f"shufflevector {operands}, <{width} x i32> <{partners}>")
        terms = combine(terms, Vector(builder, swapped))
    return terms


def _emit_reduction_driver(module: Module) -> None:
    builder, job = _begin_driver(module, "reduce_partials", "ptr %job")
    with builder.emit_loop(0, job.reduction_count, 1, []) as k:
        partials = builder.offset_pointer(job.partials, builder.emit_integer("mul", k, job.batch_count))
        is_sum = Vector(builder, builder.emit_integer("icmp slt", k, job.sum_count), True)
        builder.store_vector(emit_total(builder, partials, job.batch_count, 1, is_sum), job.results, k)
    builder.emit_return()
