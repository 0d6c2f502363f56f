"""The thread pool on which CPU kernels run."""

import collections
import functools
import os
from collections.abc import Callable
lazy from concurrent.futures import Future, ThreadPoolExecutor, wait

from fitkit.engine.settings import get_thread_count


@functools.cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=256, thread_name_prefix="fitkit")  # Threads start on demand.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)  # A forked child inherits no threads.


def run_parallel_chunks(task: Callable[[int, int], object], count: int, chunk_count: int = 0) -> None:
    """Call `task(begin, end)` on consecutive chunks of `range(count)`, by default one chunk per thread.

    Idle threads take the next chunk from a queue. `KeyboardInterrupt` takes effect between chunks.
    """
    worker_count = min(get_thread_count(), count) if count > 1 else 1
    chunk_count = max(min(chunk_count, count), worker_count)
    queue = collections.deque(range(chunk_count))

    def drain_queue() -> None:
        while True:
            try:
                index = queue.popleft()
            except IndexError:
                return
            task(count * index // chunk_count, count * (index + 1) // chunk_count)

    futures: list[Future[None]] = []
    try:
        try:
            futures.extend(_get_pool().submit(drain_queue) for _ in range(1, worker_count))
        except RuntimeError as error:
            # Python shuts down all pools when the main thread exits, even if other threads still run fits.
            if "shutdown" not in str(error):
                raise
        drain_queue()
    finally:
        queue.clear()
        started = [future for future in futures if not future.cancel()]
        _wait_for_futures(started)
    for future in started:
        future.result()


def _wait_for_futures(futures: list[Future[None]]) -> None:
    """Defer `KeyboardInterrupt` until `futures` complete, because they write to the caller's arrays."""
    try:
        if futures:  # A single thread does not import `concurrent.futures`.
            wait(futures)
    except KeyboardInterrupt:
        _wait_for_futures(futures)
        raise
