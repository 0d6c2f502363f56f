"""Execution of one compiled loop over all rows, on one or several threads."""

import array
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitkit.engine.backends.cpu.drivers import Job, NativeCall, count_blocks, get_block_rows, get_drivers
from fitkit.engine.backends.cpu.kernel_writer import LoopLayout
from fitkit.engine.backends.cpu.thread_pool import run_parallel_chunks
from fitkit.engine.interpreter.loops import add_outer_products
from fitkit.graph.expression import Array

#: With fewer operations in a loop, waking another thread costs more time than it saves.
_MIN_OPERATIONS_FOR_THREADS = 3_000_000
#: Bounds the latency of `KeyboardInterrupt`, which takes effect between chunks.
_MAX_OPERATIONS_PER_CHUNK = 200_000_000
#: The approximate limit on the doubles in the partial results of a loop, for any row count.
_MAX_PARTIALS = 1_000_000
#: Up to this row count, `blocks_per_batch` is 1 for every loop.
MAX_UNBATCHED_ROWS = 15_000


class CompiledLoop:
    """A loop stage bound to the memory of an executor. The summation order depends only on the row count."""

    def __init__(
        self, layout: LoopLayout, width: int, lengths: Sequence[int], addresses: tuple[int, int, int]
    ) -> None:
        """`addresses` are those of the loop body, `%scalars` and `%layout`."""
        self.layout, self._width, self._drivers = layout, width, get_drivers(width)
        self._operation_count = layout.cost.count_operations(lengths)
        row_count = lengths[layout.cost.axis_index]
        block_count = count_blocks(row_count, layout.block_size)
        self._blocks_per_batch = 1 + block_count // max(_MAX_PARTIALS // (layout.reduction_count or 1), 64)
        batch_count = math.ceil(block_count / self._blocks_per_batch)
        self._partials = array.array("d", bytes(8 * layout.reduction_count * batch_count))
        partials, results = self._partials.buffer_info()[0], addresses[1] + 8 * layout.first_slot
        sizes = layout.reduction_count, layout.sum_count, layout.block_size, self._blocks_per_batch
        self._job = Job(*addresses, partials, results, *sizes, row_count, block_count, batch_count)
        self._words = array.array("q", self._job)
        self._job_address = self._words.buffer_info()[0]
        self._row_count, self._block_count, self._batch_count = row_count, block_count, batch_count

    def build_jobs(self, scalars: Any, layouts: Any, row_counts: Any) -> NDArray[np.int64]:
        """Return one job per entry of the arrays of addresses and of row counts.

        No row count may exceed the loop's own. The jobs share their partial results, so they run in sequence.
        """
        block_counts = count_blocks(row_counts, self.layout.block_size)
        job = self._job._replace(
            scalars=scalars,
            layout=layouts,
            results=scalars + 8 * self.layout.first_slot,
            row_count=row_counts,
            block_count=block_counts,
            batch_count=-(-block_counts // self._blocks_per_batch),
        )
        jobs = np.empty((len(scalars), len(job)), np.int64)
        for index, field in enumerate(job):
            jobs[:, index] = field
        return jobs

    def get_native_call(self) -> NativeCall | None:
        """Return a call that runs the whole loop, or None if the loop needs BLAS or several threads."""
        is_parallel = self._operation_count > _MIN_OPERATIONS_FOR_THREADS and self._block_count > 2
        if is_parallel or self.layout.products:
            return None
        return self._drivers.run_job_address, self._job_address, 0

    def __call__(self, destinations: Sequence[Array]) -> None:
        """Run the loop on several threads, and add its outer products to their `destinations`."""
        if self.layout.products:
            self._run_outer_product_batches([destinations[index] for index, _, _ in self.layout.products])
        else:
            # The chunk count exceeds the thread count for dynamic load balancing.
            chunk_count = min(self._operation_count // _MIN_OPERATIONS_FOR_THREADS, 16)
            chunk_count = max(chunk_count, self._operation_count // _MAX_OPERATIONS_PER_CHUNK)
            run_parallel_chunks(self._run_batches, self._batch_count, chunk_count)
        self._drivers.reduce_partials(self._job_address)

    def _get_blocks(self, first_batch: int, end_batch: int) -> range:
        size = self._blocks_per_batch
        return range(first_batch * size, min(end_batch * size, self._block_count))

    def _run_batches(self, first_batch: int, end_batch: int) -> None:
        blocks = self._get_blocks(first_batch, end_batch)
        address = scratch.reserve_memory(self.layout.scratch_size)
        self._drivers.run_blocks(self._job_address, blocks.start, blocks.stop, address)

    def _run_outer_product_batches(self, matrices: list[Array]) -> None:
        batch_count, entry_count = self._batch_count, sum(matrix.size for matrix in matrices)
        group_count = max(min(batch_count // 4, 64, 4 * _MAX_PARTIALS // entry_count), 1)
        partials = [list(map(np.zeros_like, matrices)) for _ in range(group_count)]

        def run_groups(first_group: int, end_group: int) -> None:
            for k in range(first_group, end_group):
                batches = batch_count * k // group_count, batch_count * (k + 1) // group_count
                self._accumulate_products(self._get_blocks(*batches), partials[k])

        run_parallel_chunks(run_groups, group_count, group_count)
        with np.errstate(all="ignore"):
            for group in partials:
                for matrix, partial in zip(matrices, group, strict=True):
                    matrix += partial

    def _accumulate_products(self, blocks: range, matrices: list[Array]) -> None:
        """Run each block, and multiply the factors that it stores in scratch memory with BLAS."""
        layout, stride = self.layout, self.layout.factor_stride
        address = scratch.reserve_memory(layout.scratch_size)
        factors = [scratch.memory[k : k + n * stride].reshape(n, stride) for _, k, n in layout.products]
        for block in blocks:
            self._drivers.run_blocks(self._job_address, block, block + 1, address)
            rows = get_block_rows(block, self._row_count, self._width, layout.block_size)
            for matrix, values in zip(matrices, factors, strict=True):
                add_outer_products(matrix, values[:, rows])


#: The number of doubles in 2 MB.
_HUGE_PAGE_SIZE = 2**18


def allocate_aligned_array(size: int) -> Array:
    """Allocate `size` doubles at a 64-byte boundary, so that no SIMD vector spans two cache lines.

    From half a huge page on, the array occupies whole huge pages, which NumPy then requests from Linux. Page
    faults otherwise take as long as a kernel that fills the array.
    """
    alignment = _HUGE_PAGE_SIZE if 2 * size >= _HUGE_PAGE_SIZE else 8
    memory = np.empty(size + -size % alignment + alignment)
    offset = -memory.ctypes.data // 8 % alignment
    return memory[offset : offset + size]


class _Scratch(threading.local):
    """Thread-local scratch memory."""

    memory, _address = np.empty(0), 0

    def reserve_memory(self, size: int) -> int:
        """Return the address of at least `size` doubles."""
        if size > len(self.memory):
            memory = allocate_aligned_array(size)
            self.memory, self._address = memory, memory.ctypes.data
        return self._address


scratch = _Scratch()
