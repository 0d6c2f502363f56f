"""Execution of a compiled `Schedule` on arrays."""

import array
import itertools
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitkit.engine.backends.cpu.compiled_loop import MAX_UNBATCHED_ROWS, CompiledLoop, scratch
from fitkit.engine.backends.cpu.drivers import NativeCall, get_drivers
from fitkit.engine.backends.cpu.kernel_writer import KernelLayout
from fitkit.engine.backends.protocol import MIN_ARRAY_LENGTH, BatchFunction, DatasetColumns, Executor, Kernel
from fitkit.engine.schedule import Columns
from fitkit.graph.caching import weak_cache
from fitkit.graph.expression import Array

#: The limits on the idle frames of one kernel and size. The channels of one fit need several frames.
_MAX_IDLE_FRAMES, _MAX_IDLE_BYTES = 64, 2**18
_DOUBLE = np.dtype(float)


class _Frame:
    """The memory and the native calls of a kernel for axes of `lengths`, without its column addresses."""

    def __init__(self, kernel: Kernel, lengths: Sequence[int]) -> None:
        layout: KernelLayout = kernel.layout
        self.scalars = np.zeros(layout.slot_count)
        # `_temporaries` keeps the arrays alive whose addresses are in `words`.
        self._temporaries = [
            np.zeros(max(lengths[axis], MIN_ARRAY_LENGTH) * stride)
            for axis, stride in zip(layout.temporary_axes, layout.temporary_strides, strict=True)
        ]
        words = [*lengths, *[0] * len(layout.column_axes)]
        self.destinations = [(len(words) + k, k, axis) for k, axis in enumerate(layout.destination_axes)]
        words += [0] * len(layout.destination_axes) + [values.ctypes.data for values in self._temporaries]
        self.words = array.array("q", words)
        memory = self.scalars.ctypes.data, self.words.buffer_info()[0]
        self.loops: list[CompiledLoop] = []
        self.steps: list[_CallSequence | CompiledLoop] = []
        calls: list[NativeCall] = []
        for stage, address in zip(layout.stages, kernel.addresses, strict=True):
            if stage is None:
                calls.append((address, *memory))
                continue
            self.loops.append(loop := CompiledLoop(stage, layout.width, lengths, (address, *memory)))
            if call := loop.get_native_call():
                calls.append(call)
            else:
                self.steps += [_CallSequence(calls, layout.scratch_size), loop] if calls else [loop]
                calls = []
        self.steps.append(_CallSequence(calls, layout.scratch_size))
        byte_count = max(self.scalars.nbytes + sum(values.nbytes for values in self._temporaries), 1)
        # After an interrupt, worker threads may still use the frame of a loop that is a separate step.
        is_reusable = len(self.steps) == 1
        self.max_idle_count = min(_MAX_IDLE_FRAMES, _MAX_IDLE_BYTES // byte_count) if is_reusable else 0


class _FrameLease(weakref.ref[Any]):
    """A reference to the executor that uses `frame`."""

    __slots__ = ("frame",)
    frame: _Frame


class _FramePool:
    """The frames of deleted executors of one kernel and size. Building a frame takes several passes."""

    def __init__(self) -> None:
        self._expired_leases: deque[_FrameLease] = deque(maxlen=0)

    def lease_frame(self, executor: object, kernel: Kernel, lengths: Sequence[int]) -> _FrameLease:
        """Return a lease for `executor` to store. Its frame returns to the pool when `executor` is deleted.

        The callback runs no Python code, unlike `__del__`, which would swallow a KeyboardInterrupt.
        """
        try:
            frame = self._expired_leases.pop().frame
        except IndexError:
            frame = _Frame(kernel, lengths)
            if self._expired_leases.maxlen != frame.max_idle_count:
                self._expired_leases = deque(maxlen=frame.max_idle_count)
        lease = _FrameLease(executor, self._expired_leases.append)
        lease.frame = frame
        return lease


@weak_cache
def _get_frame_pool(module: object, *lengths: int) -> _FramePool:
    return _FramePool()


class CompiledExecutor(Executor):
    """A kernel bound to its columns. It owns mutable memory, so only one thread at a time may run it."""

    def __init__(self, kernel: Kernel, columns: Columns) -> None:
        self._kernel, self._lengths = kernel, columns.lengths
        self._output_slots: NDArray[np.intp] = kernel.layout.output_slots
        pool = _get_frame_pool(kernel.modules[0], *self._lengths)
        self._lease = pool.lease_frame(self, kernel, self._lengths)
        self._frame = self._lease.frame
        # `_columns` keeps the arrays alive whose addresses are in the frame.
        self._columns = list(map(_pad_array, columns.arrays))
        addresses = map(self._get_address, self._columns, kernel.layout.column_axes, strict=True)
        for word, address in enumerate(addresses, len(self._lengths)):
            self._frame.words[word] = address

    def run_program(self, inputs: Array, destinations: Sequence[Array]) -> Array:
        frame = self._frame
        frame.scalars[: len(inputs)] = inputs
        for word, index, axis_index in frame.destinations:
            frame.words[word] = self._get_address(destinations[index], axis_index)
        for step in frame.steps:
            step(destinations)
        return frame.scalars[self._output_slots]

    def bind_datasets(self, axis_index: int, datasets: DatasetColumns) -> BatchFunction | None:
        """Run all datasets in one foreign call, each with its own copy of the scalars and of the words.

        A program with a loop that needs threads or BLAS is too large to gain from that.
        """
        if self._lengths[axis_index] > MAX_UNBATCHED_ROWS or len(self._frame.steps) > 1:
            return None
        layout: KernelLayout = self._kernel.layout
        row_counts, columns = datasets.row_counts, []
        words = np.tile(self._frame.words, (len(row_counts), 1))
        words[:, axis_index], offsets = row_counts, 8 * (row_counts.cumsum() - row_counts)
        for index, values in datasets.columns.items():
            if len(values) != row_counts.sum() or row_counts.max() > self._lengths[axis_index]:
                raise TypeError(
                    f"Column {index} has {len(values)} rows, but the row counts are {row_counts!s:.80}, each "
                    f"of which must be at most {self._lengths[axis_index]}."
                )
            columns.append(np.concatenate([values, np.zeros(MIN_ARRAY_LENGTH)], dtype=float))
            words[:, len(self._lengths) + index] = columns[-1].ctypes.data + offsets

        def run_datasets(inputs: Array, indices: Sequence[int], _columns: object = columns) -> Array:
            # `_columns` keeps the arrays alive whose addresses are in `words`.
            scalars, rows = np.zeros((len(indices), layout.slot_count)), np.asarray(indices, dtype=np.intp)
            scalars[:, : inputs.shape[1]] = inputs
            memory = _get_row_addresses(scalars), _get_row_addresses(words)[rows]
            calls, loops, jobs = (
                np.zeros((len(rows), len(layout.stages), 3), np.int64),
                iter(self._frame.loops),
                [],
            )
            for k, (stage, address) in enumerate(zip(layout.stages, self._kernel.addresses, strict=True)):
                if stage is None:
                    calls[:, k, 0], calls[:, k, 1], calls[:, k, 2] = address, *memory
                else:
                    jobs.append(next(loops).build_jobs(*memory, words[rows, stage.cost.axis_index]))
                    calls[:, k, 0], calls[:, k, 1] = (
                        get_drivers(layout.width).run_job_address,
                        _get_row_addresses(jobs[-1]),
                    )
            get_drivers().run_calls(
                calls.ctypes.data, calls.size, scratch.reserve_memory(layout.scratch_size)
            )
            return scalars[:, self._output_slots]

        return run_datasets

    def _get_address(self, values: Array, axis_index: int) -> int:
        """Return the address of `values` after checking that the kernel stays within its bounds."""
        length = max(self._lengths[axis_index], MIN_ARRAY_LENGTH)
        if values.strides != (8,) or values.dtype != _DOUBLE or len(values) < length:
            raise TypeError(f"The kernel needs {length} contiguous float64 values, but got {values!r:.80}.")
        return values.ctypes.data


class _CallSequence:
    """Several stages in one foreign call, because a return to Python takes longer than most stages."""

    def __init__(self, calls: Iterable[NativeCall], scratch_size: int) -> None:
        self._words = array.array("q", itertools.chain.from_iterable(calls))
        self._address, self._word_count = self._words.buffer_info()
        self._scratch_size, self._run_calls = scratch_size, get_drivers().run_calls

    def __call__(self, destinations: Sequence[Array]) -> None:
        self._run_calls(self._address, self._word_count, scratch.reserve_memory(self._scratch_size))


def _get_row_addresses(table: NDArray[Any]) -> NDArray[np.int64]:
    return np.asarray(table.ctypes.data + table.strides[0] * np.arange(len(table), dtype=np.int64))


def _pad_array(values: Array) -> Array:
    return values if len(values) >= MIN_ARRAY_LENGTH else np.concatenate([values, np.zeros(MIN_ARRAY_LENGTH)])
