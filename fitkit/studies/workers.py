"""Reusable worker processes, which take chunks of a job from the queue that the calling process works on.

loky starts each worker as a new interpreter and does not import `__main__` in it. A worker therefore inherits
no locks or thread pools, and a script needs no `__main__` guard.
"""

import collections
import contextlib
import logging
import os
import pickle
import queue
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import numpy as np
lazy import cloudpickle
lazy import loky

from fitkit.engine.settings import options, require_compilation

#: Returns one outcome per task index. An outcome must not depend on the other indices in the range.
type Job[T] = Callable[[range], Sequence[T]]
#: A range of task indices and their outcomes.
type CompletedChunk[T] = tuple[range, Sequence[T]]

_IDLE_TIMEOUT_SECONDS = 300
_PARENT_POLL_SECONDS = 0.2
_LOGGER = logging.getLogger(__name__)

#: One single-process executor per worker, so that a job is sent once to each and a crash affects only one.
_idle_workers: list[Any] = []
#: In a worker process: the current job, or nothing between studies.
_loaded_jobs: list[Job[Any]] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_workers.clear)


def run_chunk[T](job: Job[T], indices: range, threads: int | None = 1) -> Sequence[T]:
    """Run the tasks `indices` in compiled code, so that the outcomes do not depend on earlier calls."""
    with options(threads=threads), require_compilation():
        return job(indices)


def has_idle_workers() -> bool:
    return bool(_idle_workers)


def run_tasks_on_workers[T](
    job: Job[T],
    chunks: Sequence[range],
    reference: CompletedChunk[T],
    worker_count: int,
    record: Callable[[range, Sequence[T]], None],
) -> None:
    """Run `chunks` in this process and in `worker_count` workers, and pass their outcomes to `record`.

    This process never waits for a worker to start. It reruns any chunk that fails in a worker, so an
    exception has its original traceback, and it runs all chunks if `job` cannot be pickled.
    """
    dispatcher = _Dispatcher[T](chunks)
    try:
        dispatcher.start_threads((job, reference, np.geterr(), warnings.filters), worker_count)
        for _ in chunks:
            indices, outcomes = dispatcher.get_next_chunk()
            if outcomes is None:
                outcomes = run_chunk(job, indices, 1 if dispatcher.is_active() else None)
            record(indices, outcomes)
    finally:
        dispatcher.stop_workers()
        while not dispatcher.returned.empty():
            indices, outcomes = dispatcher.returned.get()
            if outcomes is not None:
                record(indices, outcomes)


class _Dispatcher[T]:
    """A queue of chunks, with one thread per worker that submits them."""

    def __init__(self, chunks: Sequence[range]) -> None:
        self._pending = collections.deque(chunks)
        #: The chunks that workers have taken, with their outcomes, or None after a failure.
        self.returned = queue.SimpleQueue[tuple[range, Sequence[T] | None]]()
        self._stopped = futures.Future[None]()
        self._threads: list[threading.Thread] = []

    def start_threads(self, arguments: tuple[Any, ...], worker_count: int) -> None:
        try:
            payload = cloudpickle.dumps(arguments)
        except Exception:  # __reduce__ of a user's object may raise any exception type
            _LOGGER.info("The job cannot be pickled, so it runs in the calling process.", exc_info=True)
            return
        for _ in range(worker_count):
            thread = threading.Thread(target=self._serve_worker, args=(payload,), daemon=True)
            thread.start()
            self._threads.append(thread)

    def is_active(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def get_next_chunk(self) -> tuple[range, Sequence[T] | None]:
        """Return a worker's chunk if one is ready, else a pending chunk without outcomes, else wait."""
        with contextlib.suppress(IndexError):
            if self.returned.empty():
                return self._pending.popleft(), None
        return self.returned.get()

    def stop_workers(self) -> None:
        """Kill the workers that are still busy. The others stay available for the next job."""
        self._pending.clear()
        self._stopped.set_result(None)
        for thread in self._threads:
            thread.join()

    def _serve_worker(self, payload: bytes) -> None:
        worker = indices = None
        try:
            worker = _acquire_worker()
            self._wait_for_result(worker.submit(_load_job, payload, os.getcwd(), sys.path))
            while indices := self._pop_pending_chunk():
                self.returned.put((indices, self._wait_for_result(worker.submit(_run_loaded_job, indices))))
            worker.submit(_unload_job)
            _idle_workers.append(worker)
        except BaseException:  # includes SystemExit and KeyboardInterrupt that a task raised in the worker
            if not self._stopped.done():
                _LOGGER.info("A worker failed, so its tasks run in the other processes.", exc_info=True)
            if indices:
                self.returned.put((indices, None))
            if worker is not None:
                worker.shutdown(kill_workers=True)

    def _pop_pending_chunk(self) -> range | None:
        try:
            return self._pending.popleft()
        except IndexError:
            return None

    def _wait_for_result(self, future: futures.Future[Any]) -> Any:
        """Raise TimeoutError if `stop` is called before `future` is done."""
        futures.wait([future, self._stopped], return_when=futures.FIRST_COMPLETED)
        return future.result(timeout=0)


def _acquire_worker() -> Any:
    try:
        return _idle_workers.pop()
    except IndexError:
        return loky.ProcessPoolExecutor(
            1, timeout=_IDLE_TIMEOUT_SECONDS, initializer=_initialise_worker, initargs=(os.getpid(),)
        )


def _initialise_worker(parent_pid: int) -> None:
    """Leave SIGINT to the parent process, and exit when the parent does, even after SIGKILL."""

    def monitor_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":  # on Windows, getppid does not change when the parent exits
        threading.Thread(target=monitor_parent, daemon=True).start()


def _load_job(payload: bytes, working_directory: str, module_paths: list[str]) -> None:
    """Unpickle and compile a job. Raise AssertionError unless it reproduces the parent's reference chunk.

    The outcomes differ if the job reads state that pickle does not transfer, such as a global variable that
    the parent assigned in an imported module.
    """
    os.chdir(working_directory)
    sys.path[:] = module_paths
    job, (indices, expected_outcomes), error_modes, warning_filters = pickle.loads(payload)
    np.seterr(**error_modes)
    warnings.resetwarnings()
    warnings.filters = warning_filters
    np.testing.assert_equal(run_chunk(job, indices), expected_outcomes)
    _loaded_jobs[:] = [job]


def _run_loaded_job(indices: range) -> Sequence[Any]:
    return run_chunk(_loaded_jobs[0], indices)


def _unload_job() -> None:
    _loaded_jobs.clear()
