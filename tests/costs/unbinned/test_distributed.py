"""The interaction of DistributedNLL with Dask schedulers and partitions."""

import numpy as np
import pytest

import fitkit as fk

array = pytest.importorskip("dask.array")
MODEL = fk.Gaussian(fk.Observable("x", -50, 50), fk.Parameter("mean"), 1)
EVENTS = np.linspace(-1, 2, 12)
COST = (EVENTS**2).sum() + 12 * np.log(2 * np.pi)


def test_distributed_nll_retains_initial_scheduler():
    dask, distributed = map(pytest.importorskip, ["dask", "distributed"])
    events = array.from_array(EVENTS, chunks=6)
    local = fk.DistributedNLL(MODEL, events)
    options = {"n_workers": 1, "processes": False, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(protocol="tcp", **options) as cluster, distributed.Client(cluster):
        assert local() == pytest.approx(COST)
        assert cluster.workers[0].state.executed_count == 0
        remote = fk.DistributedNLL(MODEL, events)
        with dask.config.set(scheduler="synchronous"):
            assert remote() == pytest.approx(COST)
    with pytest.raises(fk.FitError, match=r"client .* is closed"):
        remote()


def test_distributed_nll_reports_partition_of_invalid_row():
    with pytest.raises(fk.InputError, match=r"partition 1: .* row 2"):
        fk.fit(MODEL, array.from_array(np.where(np.arange(12) == 8, np.nan, EVENTS), chunks=6))


def test_weight_scale_includes_all_partitions():
    columns = {
        "x": array.from_array(EVENTS, chunks=6),
        "w": array.from_array(np.repeat([1, 3], 6), chunks=6),
    }
    assert fk.DistributedNLL(MODEL, columns, weights="w").traits.weight_scale == pytest.approx(10 / 4)


@pytest.mark.parametrize("is_extended", [False, True])
def test_error_of_simulated_sample_matches_closed_form(is_extended):
    rng, u = np.random.default_rng(5), fk.Observable("u", 0, 1)
    sample, events = rng.random(300), rng.random(2000)
    model = fk.Generic(
        np.exp(fk.Parameter("slope", 0.1) * u), u, integrator=fk.SampleIntegrator({"u": sample})
    )
    model = fk.Parameter("count", 1900) * model if is_extended else model
    result = fk.fit(model, array.from_array(events, chunks=700))
    probabilities = np.exp(result.values["slope"] * sample)
    probabilities /= probabilities.sum()
    deviations = sample - probabilities @ sample
    variance = probabilities @ deviations**2
    expected = 1 / (len(events) * variance) + np.sum((probabilities * deviations / variance) ** 2)
    assert result.errors["slope"] == pytest.approx(np.sqrt(expected), rel=1e-4)
