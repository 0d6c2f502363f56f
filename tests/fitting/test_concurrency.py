"""Fits in threads, in child processes and under KeyboardInterrupt."""

import _thread
import itertools
import multiprocessing
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fitkit as fk
from fitkit.engine.settings import require_compilation

x = fk.Observable("x", 0, 10)


def build_peak_cost(cost_type=fk.ExtendedNLL, power=2, events=2000):
    """Each value of `power` gives a formula that is not yet compiled."""
    mean, slope = fk.Parameter("mean", 5), fk.Parameter("slope", -0.2)
    peak = fk.Generic(1 / (1 + (x - mean) ** power), x) if power > 2 else fk.Gaussian(x, mean, 0.7)
    model = fk.Parameter("s", 0.3 * events) * peak + fk.Parameter("b", 0.7 * events) * fk.Exponential(
        x, slope
    )
    data = model.sample(events, seed=1)
    return cost_type(model, data.binned(x, 20) if cost_type is fk.BinnedNLL else data)


def build_kalman_cost():
    level, steps = fk.Parameter("level"), np.random.default_rng(1).normal(size=(2, 200))
    system = fk.StateSpace([level], [level], [level], fk.Parameter("q", 1, (0, None)), 1)
    return fk.KalmanNLL(system, steps[0].cumsum() + steps[1])


def collect_estimates(result):
    assert result.valid
    return np.r_[list(result.values.values()), result.covariance.errors, result.minos(result.free[0]).ends]


@pytest.fixture
def shorten_switch_interval():
    original_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(original_interval)


@pytest.mark.usefixtures("shorten_switch_interval")
@pytest.mark.parametrize(
    "build_cost",
    [lambda: build_peak_cost(power=14), lambda: build_peak_cost(fk.BinnedNLL), build_kalman_cost],
)
def test_threads_share_compiling_cost_and_result(build_cost):
    cost, barrier = build_cost(), threading.Barrier(3, timeout=60)

    def run_fit(_):
        barrier.wait()
        with require_compilation():
            return fk.fit(cost)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run_fit, range(3)))
        estimates = list(pool.map(collect_estimates, [results[0]] * 2 + results))
    assert_allclose(estimates, [collect_estimates(fk.fit(cost))] * 5, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_child_process_fits_after_parent_used_threads(method):
    cost = build_peak_cost(events=100_000)
    with fk.options(threads=2):
        expected = collect_estimates(fk.fit(cost))
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            result = pool.submit(fk.fit, cost).result(timeout=120)
    assert_allclose(collect_estimates(result), expected, rtol=1e-6)


def test_keyboard_interrupt_stops_fit_and_preserves_cost():
    counter, interrupt_index = itertools.count(), None

    def evaluate_cost(a):
        if next(counter) == interrupt_index:
            _thread.interrupt_main()
        return float(np.cosh(a - 2))

    a = fk.Parameter("a", 0.5)
    cost = fk.CustomCost(evaluate_cost, [a])
    expected, call_count = collect_estimates(fk.fit(cost)), next(counter)
    for stop_index in np.linspace(0, call_count - 1, 12, dtype=int):
        counter, interrupt_index = itertools.count(), stop_index
        with pytest.raises(KeyboardInterrupt):
            collect_estimates(fk.fit(cost))
        assert next(counter) == stop_index + 1 and a.value == 0.5
    assert_allclose(collect_estimates(fk.fit(cost)), expected, rtol=1e-12)
