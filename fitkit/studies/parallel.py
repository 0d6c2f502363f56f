"""Scheduling of indexed tasks on local processes or on a user's executor, with progress and interruption."""

import contextlib
import functools
import importlib.util
import math
import pickle
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any

lazy import cloudpickle

from fitkit.engine.settings import active_device, get_thread_count
from fitkit.errors import FitError, InputError, import_extra
from fitkit.studies.pseudo_experiments import MAX_BLOCK_SIZE
from fitkit.studies.workers import Job, has_idle_workers, run_chunk, run_tasks_on_workers

#: The target duration of a chunk. It bounds the interval between progress updates and the loss after Ctrl-C.
_CHUNK_SECONDS = 0.25
#: The maximum number of tasks per chunk: locally, and on a user's executor, where tasks are not timed.
_MAX_LOCAL_CHUNK_SIZE, _MAX_EXECUTOR_CHUNK_SIZE = 1024, 64
#: The overhead per chunk inflates the measured time per task in chunks below _MIN_TIMED_CHUNK_SIZE.
_MIN_TIMED_CHUNK_SIZE = 16
#: Each chunk has an overhead, so the last one may exceed the target size by this factor.
_MAX_LAST_CHUNK_RATIO = 2
#: The remaining run time, beyond the time to compile, at which idle workers are used and new ones started.
_MIN_SECONDS_TO_REUSE_WORKERS, _MIN_SECONDS_TO_START_WORKERS = 0.25, 1.0


def run_tasks_until_interrupted[T](
    job: Job[T], count: int, executor: Any, progress: bool | None, label: str
) -> dict[int, T]:
    """Return the outcomes of tasks 0 to `count` - 1 by index. After Ctrl-C, return the completed ones."""
    outcomes = _Scheduler(job, count).run_tasks(executor, progress, label)
    if len(outcomes) < count:
        print(f"Interrupted: keeping the {len(outcomes)} {label} that have finished.", file=sys.stderr)
    return outcomes


def run_all_tasks[T](job: Job[T], count: int, executor: Any, progress: bool | None, label: str) -> list[T]:
    """Return the outcomes of tasks 0 to `count` - 1 in order. Ctrl-C raises KeyboardInterrupt."""
    outcomes = _Scheduler(job, count).run_tasks(executor, progress, label)
    if len(outcomes) < count:
        raise KeyboardInterrupt
    return [outcomes[index] for index in range(count)]


class _Scheduler[T]:
    """Splits the tasks of a job into chunks and collects their outcomes."""

    def __init__(self, job: Job[T], count: int) -> None:
        self._job, self._count = job, count
        self._outcomes: dict[int, T] = {}

    def run_tasks(self, executor: Any, progress: bool | None, label: str) -> dict[int, T]:
        if executor is not None and not hasattr(executor, "submit"):
            raise InputError(
                f"executor must be a concurrent.futures executor or a Dask Client, but got {executor!r:.60}."
            )
        with _open_progress_bar(self._count, progress, label) as self._update_progress:
            try:
                if executor is None:
                    self._run_local_chunks()
                else:
                    self._run_chunks_on_executor(executor)
            except KeyboardInterrupt:
                if not self._outcomes:
                    raise
        return self._outcomes

    def _record_outcomes(self, indices: range, outcomes: Sequence[T]) -> None:
        self._outcomes.update(zip(indices, outcomes, strict=True))
        self._update_progress(len(indices))

    def _run_local_chunks(self) -> None:
        """Run and time growing chunks, and add workers once the remaining time exceeds their start-up."""
        start, size, compile_seconds = 0, 1, 0.0
        while start < self._count:
            indices, start_time = range(start, min(start + size, self._count)), time.perf_counter()
            outcomes = run_chunk(self._job, indices, None)
            self._record_outcomes(indices, outcomes)
            task_seconds = (time.perf_counter() - start_time + 1e-6) / len(indices)
            compile_seconds = compile_seconds or task_seconds  # the first task includes the compilation
            start, remaining_count = indices.stop, self._count - indices.stop
            target_size = max(min(int(_CHUNK_SECONDS / task_seconds), _MAX_LOCAL_CHUNK_SIZE), 1)
            # Workers would run on the CPU, whose results differ from a GPU's in the last digits.
            process_count = 1 if active_device.get() else min(get_thread_count(), remaining_count)
            is_timed = start > 1 and len(indices) >= min(target_size, _MIN_TIMED_CHUNK_SIZE)
            if (
                process_count > 1
                and is_timed
                and _is_parallel_run_faster(remaining_count * task_seconds, compile_seconds)
            ):
                size = min(target_size, math.ceil(remaining_count / process_count))
                chunks = _split_tasks(start, self._count, size)
                reference = indices[:_MIN_TIMED_CHUNK_SIZE], outcomes[:_MIN_TIMED_CHUNK_SIZE]
                run_tasks_on_workers(self._job, chunks, reference, process_count - 1, self._record_outcomes)
                return
            size = target_size if is_timed else min(target_size, _MIN_TIMED_CHUNK_SIZE)
            size = remaining_count if remaining_count < _MAX_LAST_CHUNK_RATIO * size else size

    def _run_chunks_on_executor(self, executor: Any) -> None:
        chunks = _split_tasks(0, self._count, min(math.ceil(self._count / 32), _MAX_EXECUTOR_CHUNK_SIZE))
        job: Any = self._job
        if hasattr(executor, "get_executor"):
            # As a Dask task the job is transferred once per worker, and again if such a worker terminates.
            job = executor.submit(_PickledJob, _pickle_job(job))
            executor = executor.get_executor(pure=False)
        elif not isinstance(executor, futures.ThreadPoolExecutor):
            job = _PickledJob(_pickle_job(job))
        try:
            self._submit_chunks(executor, job, chunks)
        except futures.BrokenExecutor as error:
            raise FitError(
                f"A worker of executor={type(executor).__name__} terminated after {len(self._outcomes)} of "
                f"{self._count} tasks. Check its memory limit, and that the script has an "
                '`if __name__ == "__main__":` guard, or omit executor=.'
            ) from error

    def _submit_chunks(self, executor: futures.Executor, job: Job[T], chunks: list[range]) -> None:
        pending: dict[futures.Future[Sequence[T]], range] = {}
        try:
            for indices in chunks:
                pending[executor.submit(run_chunk, job, indices)] = indices
            for future in futures.as_completed(pending):
                self._record_outcomes(pending.pop(future), future.result())
        finally:
            # Submission of a large study takes seconds, so completed chunks may not have been recorded yet.
            for future, indices in pending.items():
                if not future.cancel() and future.done() and not future.exception():
                    self._record_outcomes(indices, future.result())


def _is_parallel_run_faster(remaining_seconds: float, compile_seconds: float) -> bool:
    overhead = _MIN_SECONDS_TO_REUSE_WORKERS if has_idle_workers() else _MIN_SECONDS_TO_START_WORKERS
    return remaining_seconds > overhead + compile_seconds


def _split_tasks(start: int, stop: int, size: int) -> list[range]:
    """Split range(start, stop). Large chunks are aligned with blocks of toys, so no block is drawn twice."""
    size -= size % MAX_BLOCK_SIZE if size > MAX_BLOCK_SIZE else 0
    return [range(max(low, start), min(low + size, stop)) for low in range(start - start % size, stop, size)]


def _pickle_job(job: Job[Any]) -> bytes:
    """Serialise `job` with cloudpickle, which supports lambdas and classes defined in `__main__`."""
    try:
        return bytes(cloudpickle.dumps(job))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"The study cannot be pickled for executor=: {error}. Remove that object from the model or the "
            "estimator, or omit executor=."
        ) from error


_unpickle_job = functools.lru_cache(maxsize=1)(pickle.loads)


class _PickledJob:
    """A job that is unpickled once per process, so that successive chunks reuse its compiled graphs."""

    def __init__(self, payload: bytes) -> None:
        self._payload = payload

    def __call__(self, indices: range) -> Any:
        return _unpickle_job(self._payload)(indices)


@contextlib.contextmanager
def _open_progress_bar(count: int, progress: bool | None, label: str) -> Iterator[Callable[[int], object]]:
    """With progress=None, the bar appears after 1 s in a terminal or notebook, if tqdm is installed."""
    is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (is_interactive and importlib.util.find_spec("tqdm") if progress is None else progress):
        yield lambda completed_count: None
        return
    # The text bar also works in a notebook, and does not require ipywidgets.
    tqdm = import_extra("tqdm", "A progress bar").tqdm
    with tqdm(total=count, desc=label, unit="", delay=0 if progress else 1, leave=bool(progress)) as bar:
        yield bar.update
