"""An executor may reuse the memory of a deleted one, but never its data or the memory of a live one."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fitkit as fk
from fitkit.engine.backends.cpu import executor
from fitkit.engine.settings import require_compilation

X = fk.Observable("x", -50, 50)
MODEL = fk.Gaussian(X, fk.Parameter("mean", 0.0), fk.Parameter("sigma", 1.0))


def generate_sample(seed):
    return np.random.default_rng(seed).normal(seed % 5, 1 + seed % 3, 100)


def fit_sample(values):
    with require_compilation():
        result = fk.fit(MODEL, fk.Dataset({"x": values}))
    return result.values["mean"], result.values["sigma"]


@pytest.mark.parametrize("thread_count", [1, 4])
def test_fits_of_equal_size_are_independent(thread_count):
    samples = list(map(generate_sample, range(40)))
    with ThreadPoolExecutor(thread_count) as pool:
        actual = list(pool.map(fit_sample, samples))
    np.testing.assert_allclose(actual, [(values.mean(), values.std()) for values in samples], atol=1e-6)


def test_idle_memory_keeps_no_data_alive():
    data = fk.Dataset({"x": generate_sample(1)})
    with require_compilation():
        assert fk.fit(MODEL, data).valid
    reference = weakref.ref(data["x"] if data["x"].base is None else data["x"].base)
    del data
    gc.collect()
    assert reference() is None


def test_frame_of_deleted_executor_is_reused(monkeypatch):
    fit_sample(generate_sample(1))
    monkeypatch.setattr(executor, "_Frame", None)
    values = generate_sample(2)
    assert fit_sample(values) == pytest.approx((values.mean(), values.std()), abs=1e-6)
