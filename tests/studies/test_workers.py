import multiprocessing
import os
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import fitkit as fk
from fitkit.engine.settings import get_thread_count
from fitkit.studies import parallel, workers

TIMEOUT_SECONDS = 120
SCRIPT_HEADER = """
import os, pathlib, time, numpy as np, fitkit as fk
from fitkit.studies import parallel

parallel._is_parallel_run_faster = lambda *seconds: True
parent_pid, x = os.getpid(), fk.Observable("x", 0, 1)
"""


@pytest.fixture
def force_workers(monkeypatch):
    """Use one worker for a study of any duration, and let it take every chunk unless it fails."""
    get_next_chunk, worker_chunks = workers._Dispatcher.get_next_chunk, []

    def wait_for_worker(dispatcher):
        wait_until(lambda: not dispatcher.returned.empty() or not dispatcher.is_active())
        indices, outcomes = get_next_chunk(dispatcher)
        worker_chunks.extend([] if outcomes is None else [indices])
        return indices, outcomes

    monkeypatch.setattr(parallel, "_is_parallel_run_faster", lambda *seconds: True)
    monkeypatch.setattr(workers._Dispatcher, "get_next_chunk", wait_for_worker)
    with fk.options(threads=2):
        yield worker_chunks


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def run_tasks(job):
    return parallel.run_all_tasks(job, 64, None, False, "tasks")


def test_workers_reproduce_serial_study(force_workers):
    x, power = fk.Observable("x", 0, 1), fk.Parameter("power", 2.0)
    peak = fk.Parameter("n_sig", 80) * fk.Gaussian(x, fk.Parameter("mean", 0.5), 0.05)
    model = peak + fk.Parameter("n_bkg", 120) * fk.Generic(np.exp(-power * np.sin(2 * x)), x)
    study = fk.toys(model, 64, seed=1)
    with fk.options(threads=1):
        expected = fk.toys(model, 64, seed=1)
    assert force_workers
    np.testing.assert_equal(dict(study.values), dict(expected.values))
    np.testing.assert_equal(dict(study.errors), dict(expected.errors))


def test_worker_is_reused_across_studies_and_threads(force_workers):
    def get_worker_pids():
        with fk.options(threads=2):
            return set(run_tasks(lambda indices: [os.getpid() * (index > 32) for index in indices]))

    first_pids = get_worker_pids()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_worker_pids).result() == first_pids
    assert len(first_pids - {0, os.getpid()}) == 1


def test_worker_receives_caller_settings(force_workers, tmp_path, monkeypatch):
    def get_settings(index):
        is_filtered = any(category is BytesWarning for _, _, category, _, _ in warnings.filters[:1])
        return index > 32 and (get_thread_count(), np.geterr()["under"], is_filtered, os.getcwd())

    monkeypatch.chdir(tmp_path)
    with np.errstate(under="raise"), warnings.catch_warnings(action="error", category=BytesWarning):
        outcomes = run_tasks(lambda indices: list(map(get_settings, indices)))
    assert 63 in force_workers[-1]
    assert outcomes[63] == (1, "raise", True, str(tmp_path))


def test_worker_exception_propagates_with_local_traceback(force_workers):
    with pytest.raises(ZeroDivisionError) as raised:
        run_tasks(lambda indices: [1 / (index - 50) for index in indices])
    assert raised.traceback[-1].name == "<lambda>"


def test_chunk_of_crashed_worker_is_rerun(force_workers, tmp_path):
    parent_pid, marker = os.getpid(), tmp_path / "crashed"

    def crash_in_worker(indices):
        if 50 in indices and os.getpid() != parent_pid:
            marker.touch()
            os._exit(1)
        return list(indices)

    assert run_tasks(crash_in_worker) == list(range(64))
    assert marker.exists()


def test_unpicklable_job_runs_in_calling_process(force_workers, caplog):
    caplog.set_level("INFO")
    lock = threading.Lock()
    assert run_tasks(lambda indices: [index + lock.locked() for index in indices]) == list(range(64))
    assert not force_workers and "cannot be pickled" in caplog.text


def test_modified_module_state_disables_workers(force_workers, tmp_path, monkeypatch):
    (tmp_path / "scaled_job.py").write_text(
        "scale = 1\ndef run_job(indices): return [scale * i for i in indices]"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import scaled_job

    assert run_tasks(scaled_job.run_job) == list(range(64)) and force_workers
    scaled_job.scale = 2
    assert run_tasks(scaled_job.run_job) == list(range(0, 128, 2))


def test_daemon_process_runs_study_without_workers(force_workers, monkeypatch):
    monkeypatch.setattr(workers, "_idle_workers", [])
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert run_tasks(list) == list(range(64))
    assert not force_workers


def test_short_study_starts_no_workers(monkeypatch):
    monkeypatch.setattr(
        parallel, "run_tasks_on_workers", lambda *arguments: pytest.fail("Workers were started.")
    )
    with fk.options(threads=4):
        assert run_tasks(list) == list(range(64))


def test_unguarded_script_runs_main_classes_and_polars_in_worker(tmp_path):
    pytest.importorskip("polars")
    script = """
import polars as pl

class Ramp(fk.PDF):
    x: fk.Observable
    slope: fk.Argument

    def shape(self, x):
        return 1 + self.slope * x

def compute_median(toy):
    if os.getpid() != parent_pid:
        pathlib.Path("worker_calls").open("a").write("x")
    elif not pathlib.Path("worker_calls").exists() or pathlib.Path("worker_calls").stat().st_size < 20:
        time.sleep(0.1)
    frame = pl.DataFrame({"x": toy["x"], "bin": np.arange(len(toy)) % 7})
    return frame.lazy().group_by("bin").agg(pl.col("x").median()).collect()["x"].median()

print("top level")
studies = []
for threads in (2, 1):
    with fk.options(threads=threads):
        model = Ramp(x, fk.Parameter("slope", 1))
        studies.append(fk.toys(model, 600, events=50, seed=1, estimator=compute_median).values["estimate"])
assert np.array_equal(*studies)
"""
    (tmp_path / "analysis.py").write_text(SCRIPT_HEADER + script)
    process = subprocess.run(
        [sys.executable, "analysis.py"], cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert (process.returncode, process.stdout) == (0, "top level\n"), process.stderr
    assert (tmp_path / "worker_calls").stat().st_size >= 20


@pytest.mark.skipif(os.name != "posix", reason="on Windows, workers exit after their idle timeout")
def test_worker_exits_after_parent_is_killed():
    script = """
def report_worker_pid(toy):
    if os.getpid() != parent_pid:
        print(os.getpid(), flush=True)
    time.sleep(0.01 if os.getpid() == parent_pid else 600)
    return 1.0

with fk.options(threads=2):
    fk.toys(fk.Uniform(x), 6000, events=10, estimator=report_worker_pid)
"""
    command = [sys.executable, "-c", SCRIPT_HEADER + script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        try:
            worker = psutil.Process(int(parent.stdout.readline()))
        finally:
            parent.kill()

        def has_exited():
            try:
                return worker.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        wait_until(has_exited)
