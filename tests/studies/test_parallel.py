import functools
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import fitkit as fk


def build_peak_model():
    x, width = fk.Observable("x", 0, 1), fk.Parameter("width", 0.05)
    model = fk.Parameter("n_sig", 80) * fk.Gaussian(x, fk.Parameter("mean", 0.5), width)
    model += fk.Parameter("n_bkg", 120) * fk.Exponential(x, fk.Parameter("slope", -1.0))
    return model.constrained(fk.Constraint(width, 0.05, 0.01))


def assert_studies_equal(study, expected):
    np.testing.assert_array_equal(study.valid, expected.valid)
    for name in study.names:
        np.testing.assert_array_equal(study.values[name], expected.values[name])
        np.testing.assert_array_equal(study.errors[name], expected.errors[name])


@pytest.fixture(scope="module", name="serial_study")
def run_serial_study():
    with fk.options(threads=1):
        return fk.toys(build_peak_model(), 64, seed=1)


def build_crashing_cost_factory(model, serial_study, marker):
    """Build a cost factory that terminates the first worker process to receive toy 32."""
    trigger_value, parent_pid = serial_study.data(32)["x"][0], os.getpid()

    def build_cost(data):
        if data["x"][0] == trigger_value and os.getpid() != parent_pid and not marker.exists():
            marker.touch()
            os._exit(1)
        return fk.ExtendedNLL(model, data)

    return build_cost


def test_thread_and_process_executors_reproduce_serial_study(serial_study):
    with ThreadPoolExecutor(2) as threads:
        assert_studies_equal(fk.toys(build_peak_model(), 64, seed=1, executor=threads), serial_study)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        assert_studies_equal(fk.toys(build_peak_model(), 64, seed=1, executor=processes), serial_study)


def test_broken_executor_raises(serial_study, tmp_path):
    model = build_peak_model()
    fit = build_crashing_cost_factory(model, serial_study, tmp_path / "died")
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes,
        pytest.raises(fk.FitError, match="terminated after 32 of 64 tasks"),
    ):
        fk.toys(model, 64, seed=1, fit=fit, executor=processes)


def test_executor_without_main_guard_raises(tmp_path):
    script = tmp_path / "analysis.py"
    script.write_text(
        "import multiprocessing, concurrent.futures, fitkit as fk\n"
        "pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context('spawn'))\n"
        "fk.toys(fk.Parameter('n', 5) * fk.Uniform(fk.Observable('x', 0, 1)), 3, executor=pool)\n"
    )
    process = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert process.returncode == 1
    assert "FitError: A worker of executor=ProcessPoolExecutor terminated after 0 of 3" in process.stderr


# This test counts all objects, so it must run before the Dask client allocates in background threads.
def test_repeated_fits_leak_no_objects():
    cache_type = type(functools.lru_cache(print))
    caches = [
        candidate
        for candidate in gc.get_objects()
        if type(candidate) is cache_type and candidate.__module__.startswith("fitkit")
    ]

    def count_objects_after_fits(count):
        misses = [cache.cache_info().misses for cache in caches]
        for seed in range(count):
            model = build_peak_model()
            fk.fit(model, model.sample(200, seed=seed))
        for cache, before in zip(caches, misses, strict=True):
            if cache.cache_info().maxsize and cache.cache_info().misses > before:
                cache.cache_clear()
        gc.collect()
        return len(gc.get_objects())

    count_objects_after_fits(100)  # Kernels are compiled during these fits, once.
    before = count_objects_after_fits(10)
    assert count_objects_after_fits(50) - before < 50


@pytest.fixture(scope="module", name="client")
def start_dask_client():
    distributed = pytest.importorskip("distributed")
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with (
        # Work stealing copies data between workers, depending on their timing.
        pytest.importorskip("dask").config.set({"distributed.scheduler.work-stealing": False}),
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=100, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_distributed_fit_matches_local_fit(client):
    import dask.dataframe
    import pandas as pd

    model = build_peak_model()
    events = model.sample(2000, seed=1)["x"]
    # The first partition's weights have a negative sum, and the last has no event in the range.
    frame = pd.DataFrame({"x": [*events, *[7.0] * 500], "w": [-0.01] * 500 + [1.5] * 2000, "label": "text"})
    parts = dask.dataframe.from_pandas(frame, npartitions=5)
    windows = [(0, 0.7), (0.8, 1)]
    pairs = [
        (fk.fit(model, parts), fk.fit(model, frame)),
        (
            fk.fit(fk.DistributedNLL(model, parts, weights="w", ranges=windows)),
            fk.fit(model, fk.Dataset(frame, weights="w"), ranges=windows),
        ),
    ]
    for distributed_result, local_result in pairs:
        assert distributed_result.valid and (distributed_result.entries, distributed_result.excluded) == (
            local_result.entries,
            local_result.excluded,
        )
        assert distributed_result.minimum == pytest.approx(local_result.minimum, abs=1e-8)
        assert dict(distributed_result.values) == pytest.approx(dict(local_result.values), rel=1e-8)
        np.testing.assert_allclose(
            distributed_result.covariance.matrix, local_result.covariance.matrix, rtol=1e-6
        )
    partition_keys = [
        key for keys in client.has_what().values() for key in keys if str(key).startswith("_Partition")
    ]
    assert len(partition_keys) == 10


def test_dask_reproduces_serial_study_after_worker_crash(client, serial_study, tmp_path):
    model, marker = build_peak_model(), tmp_path / "died"
    assert_studies_equal(fk.toys(model, 64, seed=1, executor=client), serial_study)
    assert_studies_equal(
        fk.toys(
            model, 64, seed=1, executor=client, fit=build_crashing_cost_factory(model, serial_study, marker)
        ),
        serial_study,
    )
    assert marker.exists()


@pytest.mark.filterwarnings(
    "ignore:Running on a single-machine scheduler"
)  # the cluster may still be running
def test_fit_rejects_invalid_dask_data():
    array = pytest.importorskip("dask.array")
    with pytest.importorskip("dask").config.set(scheduler="synchronous"):
        with pytest.raises(fk.InputError, match="no column 'x'"):
            fk.fit(build_peak_model(), {"y": array.ones(4)})
        with pytest.raises(fk.InputError, match="row 1"):
            fk.fit(build_peak_model(), array.from_array(np.array([0.5, np.nan])))


@pytest.mark.parametrize("threads", [1, 2])
def test_interrupt_keeps_completed_toys(threads, serial_study, capsys):
    trigger_value, parent_pid = serial_study.data(40)["x"][0], os.getpid()

    def compute_mean_slowly(data):
        time.sleep(0.01)
        if data["x"][0] == trigger_value:
            os.kill(parent_pid, signal.SIGINT)
        return data["x"].mean()

    with fk.options(threads=threads):
        study = fk.toys(build_peak_model(), 1000, seed=1, estimator=compute_mean_slowly)
    assert study.interrupted and 9 <= len(study) < 100 and "Interrupted" in capsys.readouterr().err
    assert study.values["estimate"][-1] == study.data(len(study) - 1)["x"].mean()


def test_progress_option_shows_progress_bar(capsys):
    pytest.importorskip("tqdm")
    fk.toys(build_peak_model(), 12, seed=1)
    assert capsys.readouterr().err == ""
    fk.toys(build_peak_model(), 12, seed=1, progress=True)
    assert "12/12" in capsys.readouterr().err


def test_pickled_objects_evaluate_in_new_process(serial_study):
    model, a = build_peak_model(), fk.Parameter("a", 1.0)
    data, x = model.sample(seed=1), model.observables[0]
    costs = [
        fk.ExtendedNLL(model, data.with_weights(data["x"])),
        fk.BinnedNLL(model, data.binned(x, 10)) + fk.NLL(model.pdfs[0], data),
        fk.Chi2(a * x, fk.Points([0.1, 0.9], [1, 2], [1, 2], x_error=0.1)),
    ]
    result = fk.fit(model, data)
    payload = pickle.dumps(pickle.loads(pickle.dumps((model, data, costs, result))))
    script = (
        "import pickle, sys, fitkit as fk; model, data, costs, result = pickle.load(sys.stdin.buffer);"
        "assert costs[1].parameters[0] is model.parameters[0];"
        "print(*(cost() for cost in costs), result.cost(at=result), fk.fit(model, data).minimum)"
    )
    output = subprocess.run(
        [sys.executable, "-c", script], input=payload, capture_output=True, check=True
    ).stdout
    expected = [*(cost() for cost in costs), result.minimum, result.minimum]
    assert list(map(float, output.split())) == pytest.approx(expected, rel=1e-12)
    assert_studies_equal(pickle.loads(pickle.dumps(serial_study)), serial_study)


def test_interrupt_during_submission_keeps_completed_toys(serial_study):
    class InterruptingExecutor(ThreadPoolExecutor):
        remaining_submissions = 5

        def submit(self, *task):
            if not self.remaining_submissions:
                raise KeyboardInterrupt
            self.remaining_submissions, future = self.remaining_submissions - 1, super().submit(*task)
            future.result()
            return future

    with InterruptingExecutor(1) as pool:
        study = fk.toys(build_peak_model(), 64, seed=1, executor=pool)
    assert study.interrupted
    np.testing.assert_array_equal(study.values["mean"], serial_study.values["mean"][:10])


@pytest.mark.filterwarnings(
    "ignore:Running on a single-machine scheduler"
)  # the cluster may still be running
def test_studies_reject_distributed_events():
    events = pytest.importorskip("dask.array").from_array(build_peak_model().sample(seed=1)["x"], chunks=120)
    with pytest.importorskip("dask").config.set(scheduler="synchronous"):
        result = fk.fit(build_peak_model(), events)
        for study in (
            fk.sweights,
            lambda r: fk.toys(r, 5),
            lambda _: fk.bootstrap(build_peak_model(), events, 5),
        ):
            with pytest.raises(fk.FitError, match=r"Dask's workers.*compute"):
                study(result)
