"""Execution of recurrences on many series: chunking, array validation and dispatch."""

import contextlib
import contextvars
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from fitkit.engine.backends.cpu.compiled_loop import allocate_aligned_array
from fitkit.engine.backends.cpu.jit import get_host_width
from fitkit.engine.backends.cpu.recurrence_executor import KernelCall, run_interleaved
from fitkit.engine.backends.cpu.thread_pool import run_parallel_chunks
from fitkit.engine.executor_selection import ExecutorKind, select_recurrence_executor
from fitkit.engine.recurrence.definition import Binder, Recurrence, RecurrenceProgram
from fitkit.engine.recurrence_schedule import Port
from fitkit.graph.caching import create_fork_safe_lock
from fitkit.graph.expression import Array

#: The total step count of the series in the largest job that is not split into chunks.
_STEPS_PER_CHUNK, _MATRIX_STEPS_PER_CHUNK = 24_576, 512
#: The number of array layouts for which a recurrence retains the result of their validation.
_MAX_VALIDATED_LAYOUTS = 64

#: A program, and the array of each of its ports.
type _BoundProgram = tuple[RecurrenceProgram, list[Array]]

_get_layout = operator.attrgetter("shape", "strides", "dtype")
_selection_lock = create_fork_safe_lock()
_override = contextvars.ContextVar[tuple[ExecutorKind | None, int]]("executor", default=(None, 0))


def force_executor(executor: ExecutorKind, width: int = 0) -> contextlib.AbstractContextManager[object]:
    """Use `executor` for the batches created in the block. A nonzero `width` overrides the SIMD width."""
    return _override.set((executor, width))


class Stage(NamedTuple):
    """A recurrence of a pipeline. Its `outputs` and the `tapes` of these names are inputs of later stages."""

    recurrence: Recurrence
    outputs: Mapping[str, Array]
    tapes: Sequence[str] = ()
    #: Whether the stage runs from the last step to the first.
    is_reversed: bool = False


class Batch:
    """Runs recurrences on `series_count` independent series of about `step_count` steps.

    Arrays have the shape (series, steps, columns), or (series, columns) if they are constant over the steps.
    The first dimension is 1 for an input that all series share. A flat array is a look-up table.
    A large job runs in chunks whose series have about `steps_per_chunk` steps in total.
    """

    def __init__(
        self,
        series_count: int,
        step_count: int,
        *,
        has_matrices: bool = False,
        steps_per_chunk: int = _STEPS_PER_CHUNK,
    ) -> None:
        self._forced, width = _override.get()
        self.series_count, self.width = series_count, width or (get_host_width() if series_count > 1 else 1)
        chunk_steps = steps_per_chunk if series_count * step_count > _STEPS_PER_CHUNK else _STEPS_PER_CHUNK
        self._chunk_size = 8 * max(chunk_steps // (8 * max(step_count, 1)), 1)
        if has_matrices:  # The vectors run along the rows of the matrices, and each step has large tapes.
            self.width, self._chunk_size = 1, max(_MATRIX_STEPS_PER_CHUNK // max(step_count, 1), 1)
        self._step_count, self._per_series = step_count, set[str]()
        self._chunked_kinds: dict[RecurrenceProgram, ExecutorKind] = {}

    def run_chunked_task(self, task: Callable[[slice], object]) -> None:
        """Call `task` in parallel on slices of series that do not depend on the thread count."""

        def run_chunks(first: int, last: int) -> None:
            for begin in range(first * self._chunk_size, last * self._chunk_size, self._chunk_size):
                task(slice(begin, min(begin + self._chunk_size, self.series_count)))

        run_parallel_chunks(run_chunks, math.ceil(self.series_count / self._chunk_size))

    def allocate_tape(self, series_count: int, step_count: int, column_count: int) -> Array:
        """Allocate an array that passes values between recurrences. Its axis 1 can be sliced by step."""
        shape = (math.ceil(series_count / self.width), step_count, column_count, self.width)
        return allocate_aligned_array(math.prod(shape)).reshape(shape)

    def run_recurrence(
        self,
        recurrence: Recurrence,
        series_count: int,
        step_count: int,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, Array],
    ) -> None:
        """Fill the arrays of `outputs`. Only the nodes on which they depend are evaluated."""
        self.bind_recurrence(recurrence, series_count, step_count, inputs, outputs)()

    def bind_recurrence(
        self,
        recurrence: Recurrence,
        series_count: int,
        step_count: int,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, Array],
    ) -> Callable[[], None]:
        """Return a function that does `run_recurrence` on the current contents of the arrays."""
        program, arrays = self._find_program(recurrence, series_count, step_count, inputs, outputs)
        kind, run_executor = None, None

        def run_bound_recurrence() -> None:
            nonlocal kind, run_executor
            if run_executor is None or kind != "compiled":
                kind, bind_arrays = self._select_executor(program, series_count, step_count)
                run_executor = bind_arrays(arrays, series_count, step_count)
            run_executor()

        return run_bound_recurrence

    def run_pipeline(
        self, stages: Sequence[Stage], series_count: int, step_count: int, inputs: Mapping[str, Array]
    ) -> None:
        """Run `stages` in order.

        Kernels take turns on each vector of series, and reuse one vector's tapes, which stay in the cache.
        """
        lengths = series_count, step_count

        def find_programs(allocate_tape: Callable[..., Array]) -> Iterator[_BoundProgram]:
            available = dict(inputs)
            for recurrence, outputs, names, is_reversed in stages:
                tapes = {name: allocate_tape(*lengths, recurrence.count_columns(name)) for name in names}
                reads, writes = (
                    {name: x[:, ::-1] if is_reversed and x.ndim > 2 else x for name, x in arrays.items()}
                    for arrays in (available, {**outputs, **tapes})
                )
                yield self._find_program(recurrence, *lengths, reads, writes)
                available |= {**outputs, **tapes}

        programs, arrays = zip(*find_programs(self._allocate_shared_tape), strict=True)
        kinds, binders = zip(*(self._select_executor(program, *lengths) for program in programs), strict=True)
        if set(kinds) == {"compiled"} and not any(program.schedule.has_matrices for program in programs):
            calls = [bind(group, *lengths) for bind, group in zip(binders, arrays, strict=True)]
            return run_interleaved(cast("list[KernelCall]", calls), self.width)
        for bind, (_, group) in zip(binders, find_programs(self.allocate_tape), strict=True):
            bind(group, *lengths)()

    def _allocate_shared_tape(self, series_count: int, step_count: int, column_count: int) -> Array:
        """Allocate a tape whose vectors of series share their memory."""
        tape = self.allocate_tape(1, step_count, column_count)
        shape = math.ceil(series_count / self.width), *tape.shape[1:]
        return np.ndarray(shape, buffer=tape, strides=(0, *tape.strides[1:]))

    def _find_program(
        self,
        recurrence: Recurrence,
        series_count: int,
        step_count: int,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, Array],
    ) -> _BoundProgram:
        used = {name: array for name, array in inputs.items() if recurrence.inputs.get(name)}
        arrays = [*used.values(), *outputs.values()]
        # A chunk of one series keeps the ports of the other chunks, because new ports need a new kernel.
        self._per_series.update([name for name, array in used.items() if len(array) > 1])
        is_shared = [len(x) == 1 and (series_count > 1 or k not in self._per_series) for k, x in used.items()]
        key = (self.width, series_count, step_count, *is_shared, *used, *outputs, *map(_get_layout, arrays))
        programs = recurrence.validated_programs
        if (program := programs.get(key)) is None:
            if len(programs) >= _MAX_VALIDATED_LAYOUTS:
                programs.clear()
            reads = tuple(map(_build_port, used, arrays, is_shared, strict=False))
            writes = tuple(_build_port(name, array, False) for name, array in outputs.items())
            program = recurrence.get_program(reads, writes)
            for port, array, count in zip(
                reads + writes, arrays, program.schedule.column_counts, strict=True
            ):
                self._validate_array(port, array, (series_count, step_count, count))
            programs[key] = program
        return program, arrays

    def _select_executor(
        self, program: RecurrenceProgram, series_count: int, step_count: int
    ) -> tuple[ExecutorKind, Binder]:
        with _selection_lock:
            kind = self._chunked_kinds.get(program) or self._select_executor_kind(
                program, series_count, step_count
            )
            return kind, program.get_binder(kind, self.width)

    def _validate_array(self, port: Port, array: Array, sizes: tuple[int, int, int]) -> None:
        """Check the shape, type and strides of `array`. Kernels have no other bounds check."""
        series_count, step_count, column_count = sizes
        if port.layout == "tape":
            shape: tuple[int, ...] = (math.ceil(series_count / self.width), *sizes[1:], self.width)
            is_contiguous = array.strides[2] == 8 * self.width or column_count <= 1
        elif port.layout == "table":
            shape, is_contiguous = (
                (max(len(array) // column_count, 1) * column_count,),
                array.flags.c_contiguous,
            )
        else:
            row_count = 1 if port.layout == "shared" else series_count
            shape = (row_count, step_count, column_count) if port.has_step_axis else (row_count, column_count)
            is_contiguous = array.strides[-1] == 8 or column_count <= 1
        if array.shape != shape or array.dtype != np.float64 or not (is_contiguous or array.size == 0):
            raise TypeError(
                f"Array {port.name!r} must be float64 with contiguous columns and shape {shape}, but has "
                f"dtype {array.dtype}, shape {array.shape} and strides {array.strides}."
            )

    def _select_executor_kind(
        self, program: RecurrenceProgram, series_count: int, step_count: int
    ) -> ExecutorKind:
        schedule, is_chunked = program.schedule, self.series_count > self._chunk_size
        if not schedule.can_compile or (self._forced == "table" and not schedule.supports_instruction_table):
            return "numpy"
        if self._forced:
            return self._forced
        total_lengths = self.series_count, step_count and self._step_count
        lengths = total_lengths if is_chunked else (series_count, step_count)
        kind = select_recurrence_executor(program.kernel_cache, schedule, lengths, self.width, is_chunked)
        if is_chunked:  # All chunks use one executor, so that results do not depend on their order.
            self._chunked_kinds[program] = kind
        return kind


def _build_port(name: str, array: Array, is_shared: bool) -> Port:
    if array.ndim in (1, 4):
        return Port(name, "table" if array.ndim == 1 else "tape", array.ndim == 4)
    return Port(name, "shared" if is_shared else "rows", array.ndim == 3)
