"""The executor policy for loops and recurrences.

A schedule is interpreted until its estimated cumulative run time exceeds its estimated compile time. In a
process that may not create executable memory, it always runs on NumPy.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from fitkit.engine.backends.cpu.jit import can_load_code
from fitkit.engine.kernel_cache import KernelCache
from fitkit.engine.schedule import LoopCost, Schedule
from fitkit.engine.settings import must_compile
from fitkit.graph.expression import LOOKUPS
from fitkit.graph.operations import OPERATIONS, get_operation
lazy from fitkit.engine.backends.cpu.matrix_loops import has_loaded_loops
lazy from fitkit.engine.recurrence_schedule import RecurrenceSchedule
lazy from fitkit.graph.matrix_nodes import count_entries

type ExecutorKind = Literal["numpy", "table", "compiled"]

# Approximate durations in seconds.
_NUMPY_PER_NODE, _NUMPY_PER_MATRIX_NODE, _NUMPY_PER_OPERATION = 1.5e-6, 4e-6, 1e-9
_COMPILE_OVERHEAD, _COMPILE_PER_OPERATION = 8e-3, 1.3e-4
_SCHEDULE_PER_NODE = 2e-5
#: The relative compile cost of a node outside the loops, where code is not optimised.
_SCALAR_NODE_COST = 0.25
#: A recurrence with more nodes is interpreted by an instruction table, not by NumPy.
_MAX_NUMPY_RECURRENCE_NODES = 3_000
#: A CPU core runs fewer operations than this in the time of the launches and copies of one call on a GPU.
_MIN_DEVICE_OPERATIONS = 3_000_000
#: A GPU runs inner loops sequentially, so it needs this many rows of the outermost loops, on average.
_MIN_DEVICE_PARALLELISM = 1_000


class ScheduleSummary(NamedTuple):
    """The properties of a schedule that select its executor. They are stored with its kernel."""

    node_count: int
    loop_costs: tuple[LoopCost, ...]
    #: The compile time, in units of that of one multiplication in a loop.
    compile_cost: float
    numpy_call_count: int
    can_compile: bool
    has_array_outputs: bool
    #: The indices of the axes of look-up tables, which must not be empty.
    lookup_axes: frozenset[int]

    @classmethod
    def summarise_schedule(cls, schedule: Schedule) -> ScheduleSummary:
        nodes, signature = schedule.nodes, schedule.signature
        operations = [get_operation(node.op) for node in nodes if node.axes]
        return cls(
            node_count=len(nodes),
            loop_costs=tuple(loop.cost for loop in schedule.loops),
            compile_cost=sum(op.cost for op in operations)
            + _SCALAR_NODE_COST * (len(nodes) - len(operations)),
            numpy_call_count=len(nodes) + sum(op.numpy_call_count - 1 for op in operations),
            can_compile=all(OPERATIONS[n.op].lowering for n in nodes if n.axes and n.op in OPERATIONS),
            has_array_outputs=bool(signature.array_outputs),
            lookup_axes=frozenset(signature.axes.index(n.payload) for n in nodes if n.op in LOOKUPS),
        )


class ExecutorSelector:
    """Decides whether one evaluator uses a kernel. It never reverts from a kernel to NumPy."""

    def __init__(self, cache: KernelCache, summary: ScheduleSummary) -> None:
        self._cache, self._summary = cache, summary
        self.is_compiled = self._is_second_call = False
        #: None: decide at each call. Positive: decide at the next call, for this many. 0: keep the decision.
        self.announced_calls: int | None = None

    def force_executor(self, is_compiled: bool) -> None:
        self.is_compiled = is_compiled and self._summary.can_compile and can_load_code()
        self.announced_calls, self._is_second_call = 0, False

    def update_selection(self, lengths: Sequence[int]) -> None:
        """Set `is_compiled` for the next call, whose axes have these `lengths`."""
        announced_calls = self.announced_calls
        if announced_calls:
            self.announced_calls = 0
        cache, summary = self._cache, self._summary
        if self.is_compiled or not summary.can_compile:
            return
        call_count = 1 if announced_calls is None else announced_calls
        call_seconds = summary.numpy_call_count * _NUMPY_PER_NODE
        for loop_cost in summary.loop_costs:
            call_seconds += loop_cost.count_operations(lengths) * _NUMPY_PER_OPERATION
        if call_count:
            run_seconds = math.inf if must_compile.get() else call_count * call_seconds
            compile_seconds = _COMPILE_OVERHEAD + summary.compile_cost * _COMPILE_PER_OPERATION
            avoided_seconds = 0.0 if cache.stored_summary is None else summary.node_count * _SCHEDULE_PER_NODE
            self.is_compiled = cache.request_compilation(run_seconds, compile_seconds, avoided_seconds)
        else:
            # In a sum of terms that share a program, a later term may compile it during the first pass.
            self.is_compiled = self._is_second_call and bool(cache.kernels)
            cache.interpreted_seconds += call_seconds
        self._is_second_call = bool(announced_calls)


def is_device_faster(summary: ScheduleSummary, lengths: Sequence[int]) -> bool:
    """Return whether a call with these axis `lengths` is large and parallel enough for a GPU."""
    counts = [(cost.count_operations(lengths), lengths[cost.axis_index]) for cost in summary.loop_costs]
    sequential_count = sum(operation_count / row_count for operation_count, row_count in counts if row_count)
    minimum = max(_MIN_DEVICE_OPERATIONS, _MIN_DEVICE_PARALLELISM * sequential_count)
    return sum(operation_count for operation_count, _ in counts) >= minimum


def select_recurrence_executor(
    cache: KernelCache, schedule: RecurrenceSchedule, lengths: tuple[int, int], width: int, is_chunked: bool
) -> ExecutorKind:
    """Select the executor of a job with `lengths` (series, steps). `is_chunked` jobs span several chunks."""
    if cache.kernels:
        return "compiled"
    (series_count, step_count), size = lengths, len(schedule.nodes)
    if schedule.has_matrices:
        if has_loaded_loops():  # Recurrences of matrices share most of their code.
            return "compiled"
        entry_count = sum(map(count_entries, schedule.nodes))
        run_seconds = (step_count + 1) * (size * _NUMPY_PER_MATRIX_NODE + series_count * entry_count * 1e-8)
        is_compiled = cache.request_compilation(
            math.inf if is_chunked or must_compile.get() else run_seconds, 0.1
        )
        return "compiled" if is_compiled else "numpy"
    interpreter: ExecutorKind
    if size > _MAX_NUMPY_RECURRENCE_NODES and schedule.supports_instruction_table and can_load_code():
        # Above _MAX_NUMPY_RECURRENCE_NODES, compilation can take minutes, so it is never mandatory.
        interpreter, compile_seconds = "table", 1e-4 * size * (1 + size / 3e4)
        step_seconds = math.ceil(series_count / width) * (2e-5 + 2e-9 * size)
    else:
        interpreter, compile_seconds = "numpy", 1e-2 + 1e-4 * size
        node_seconds = 2.5e-7 if series_count == 1 else 1e-6 + 1e-9 * series_count
        iteration_count = math.isqrt(schedule.search.max_iterations)  # between 1 and the limit
        step_seconds = (size + iteration_count * len(schedule.in_search)) * node_seconds
        if is_chunked or must_compile.get():
            step_seconds = math.inf
    is_compiled = cache.request_compilation((step_count + 1) * step_seconds, compile_seconds)
    return "compiled" if is_compiled else interpreter
