"""Execution of a compiled `Schedule` on a GPU, for one dataset or for many in each launch."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fitkit.engine.backends.cuda.columns import upload_columns
from fitkit.engine.backends.cuda.kernel_writer import MAX_PARTIALS, REDUCTION_FAN_IN, KernelLayout, LoopLayout
from fitkit.engine.backends.protocol import BatchFunction, DatasetColumns, Executor, Kernel
from fitkit.engine.cuda_device import CudaDevice
from fitkit.engine.schedule import Columns
from fitkit.graph.expression import Array


class CudaExecutor(Executor):
    """A kernel bound to device copies of its columns. Only one thread at a time may run it.

    All outputs of a dataset are NaN if it needs a function of the C library, so that the caller uses the CPU.
    """

    def __init__(self, device: CudaDevice, kernel: Kernel, columns: Columns) -> None:
        self._device, self._kernel, self._columns = device, kernel, columns
        self._run_single: BatchFunction | None = None

    def run_program(self, inputs: Array, destinations: Sequence[Array]) -> Array:
        if self._run_single is None:
            self._run_single = _DeviceBatch(self._device, self._kernel, [self._columns])
        outputs: Array = self._run_single(inputs[np.newaxis], [0])[0]
        return outputs

    def bind_datasets(self, axis_index: int, datasets: DatasetColumns) -> BatchFunction:
        batch, start = [], 0
        for row_count in datasets.row_counts.tolist():
            lengths, rows = list(self._columns.lengths), slice(start, start := start + row_count)
            lengths[axis_index], dataset = row_count, {k: v[rows] for k, v in datasets.columns.items()}
            batch.append(Columns([dataset.get(*item) for item in enumerate(self._columns.arrays)], lengths))
        return _DeviceBatch(self._device, self._kernel, batch)


class _DeviceBatch:
    """Datasets in device memory, with a workspace for as many of them as one launch evaluates."""

    def __init__(self, device: CudaDevice, kernel: Kernel, datasets: list[Columns]) -> None:
        layout: KernelLayout = kernel.layout
        self._device, self._kernel, self._layout = device, kernel, layout
        addresses, self._allocations = upload_columns(device, [a for d in datasets for a in d.arrays])
        lengths = np.array([dataset.lengths for dataset in datasets], dtype=np.int64)
        #: For each dataset, its axis lengths and column addresses.
        self._words = np.hstack([lengths, np.array(addresses, dtype=np.int64).reshape(len(datasets), -1)])
        # A thread beyond the rows of its dataset contributes an identity, which leaves the totals unchanged.
        self._max_lengths = lengths.max(axis=0).tolist()
        self._frame_size = layout.flag_index + 1 + layout.slot_count
        shapes = [(self._count_threads(loop), loop.reduction_count) for loop in layout.stages if loop]
        sizes = [
            self._frame_size,
            max(rows * columns for rows, columns in shapes),
            max(math.ceil(rows / REDUCTION_FAN_IN) * columns for rows, columns in shapes),
            *(self._max_lengths[axis] for axis in layout.temporary_axes),
        ]
        self._capacity = max(min(len(datasets), MAX_PARTIALS // sum(sizes)), 1)
        self._allocations.append(device.allocate_memory(8 * self._capacity * sum(sizes)))
        starts = self._allocations[-1].handle + 8 * self._capacity * np.cumsum([0, *sizes[:-1]])
        self._frames_address, *self._partials_addresses = starts[:3].tolist()
        #: For each frame, the addresses of its temporaries.
        self._temporaries = starts[3:] + 8 * np.outer(range(self._capacity), np.array(sizes[3:], np.int64))

    def __call__(self, inputs: Array, indices: Sequence[int]) -> Array:
        outputs = np.empty((len(indices), len(self._layout.output_slots)))
        with self._device.activate_context():
            for begin in range(0, len(indices), self._capacity):
                rows = slice(begin, begin + self._capacity)
                outputs[rows] = self._run_frames(inputs[rows], self._words.take(indices[rows], axis=0))
        return outputs

    def _count_threads(self, loop: LoopLayout) -> int:
        return max(min(int(self._max_lengths[loop.axis_index]), loop.row_stride), 1)

    def _run_frames(self, inputs: Array, words: NDArray[np.int64]) -> Array:
        device, layout, frame_count = self._device, self._layout, len(words)
        frames = np.zeros((frame_count, self._frame_size))
        frames.view(np.int64)[:, : layout.flag_index] = np.hstack([words, self._temporaries[:frame_count]])
        scalars = frames[:, layout.flag_index + 1 :]
        scalars[:, : inputs.shape[1]] = inputs
        device.copy_to_device(self._frames_address, frames)
        addresses = self._frames_address, self._frame_size, self._partials_addresses[0]
        for loop, function in zip(layout.stages, self._kernel.addresses, strict=False):
            thread_count = self._count_threads(loop) if loop else 1
            device.launch_kernel(function, frame_count * thread_count, thread_count, *addresses)
            if loop and loop.reduction_count:
                self._reduce_partials(loop, frame_count)
        device.copy_to_host(frames, self._frames_address)
        return np.where(frames[:, layout.flag_index, np.newaxis], np.nan, scalars[:, layout.output_slots])

    def _reduce_partials(self, loop: LoopLayout, frame_count: int) -> None:
        """Reduce the totals of the threads in a fixed tree, whose root is written to the slots of `loop`."""
        (source, target), row_count = self._partials_addresses, self._count_threads(loop)
        column_count = target_stride = loop.reduction_count
        while True:
            group_count = math.ceil(row_count / REDUCTION_FAN_IN)
            if group_count == 1:
                target = self._frames_address + 8 * (self._layout.flag_index + 1 + loop.first_slot)
                target_stride = self._frame_size
            sizes = row_count, group_count, column_count, loop.sum_count, target_stride
            thread_count = frame_count * group_count * column_count
            self._device.launch_kernel(self._kernel.addresses[-1], thread_count, source, target, *sizes)
            if group_count == 1:
                return
            source, target, row_count = target, source, group_count
