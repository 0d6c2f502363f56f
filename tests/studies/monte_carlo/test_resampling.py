import math

import numpy as np
import pytest

import fitkit as fk

X = fk.Observable("x", -50, 50)
SAMPLE = np.random.default_rng(1).normal(0, 3, 200)


def is_compatible(measurement, expected):
    return abs(measurement.value - expected) < 3.5 * measurement.error


def test_bootstrap_estimates_error_of_misspecified_model():
    model = fk.Parameter("n", 100) * fk.Gaussian(X, fk.Parameter("mean"), 1)
    study = fk.bootstrap(model, fk.Dataset({"x": SAMPLE}), 400, seed=1)
    assert is_compatible(study.spread["mean"], SAMPLE.std() / math.sqrt(200))
    assert is_compatible(study.spread["n"], math.sqrt(200))
    assert study.estimate.values["mean"] == pytest.approx(SAMPLE.mean())
    assert study.estimate.errors["mean"] == pytest.approx(study.spread["mean"].value)
    assert study.values["mean"][7] == pytest.approx(study.data(7)["x"].mean())
    low, high = study.interval("mean", 0.9)
    assert np.mean((low < study.values["mean"]) & (study.values["mean"] < high)) == pytest.approx(0.9)


def test_bootstrap_preserves_event_weights():
    weights = np.random.default_rng(2).exponential(size=200)
    study = fk.bootstrap(
        fk.Gaussian(X, fk.Parameter("m"), 3), fk.Dataset({"x": SAMPLE}, weights), 150, seed=1
    )
    residuals = SAMPLE - np.average(SAMPLE, weights=weights)
    assert is_compatible(study.spread["m"], np.linalg.norm(weights * residuals) / weights.sum())


def test_bootstrap_includes_constraint_error():
    offset = fk.Parameter("offset")
    model = fk.Gaussian(X, fk.Parameter("m") + offset, 3).constrained(fk.Constraint(offset, 0, 0.5))
    study = fk.bootstrap(model, SAMPLE, 200, seed=1)
    assert is_compatible(study.spread["m"], math.hypot(0.5, SAMPLE.std() / math.sqrt(200)))


def test_bootstrap_resamples_channels_histograms_and_points():
    n = fk.Parameter("n", 100)
    model = fk.Simultaneous({"a": n * fk.Uniform(X), "b": n * fk.Uniform(X)})
    study = fk.bootstrap(model, {"a": SAMPLE, "b": fk.Histogram([90, 110], [-50, 0, 50])}, 200, seed=1)
    assert is_compatible(study.spread["n"], 10)
    x = np.linspace(1, 2, 200)
    line = fk.bootstrap(fk.Parameter("slope") * X, fk.Points(x, SAMPLE, 1), 200, seed=1)
    assert is_compatible(
        line.spread["slope"], np.linalg.norm(x * (SAMPLE - x * (x @ SAMPLE) / (x @ x))) / (x @ x)
    )


def test_split_sample_rescales_yields():
    data = fk.Gaussian(X, 0, 3).sample(4000, seed=1)
    model = fk.Parameter("n", 3000, (2000, 6000)) * fk.Gaussian(X, fk.Parameter("mean"), 1)
    estimate, tolerance = fk.split_sample(model, data, 50, seed=1), 3 / math.sqrt(98)
    assert estimate.values["n"] == pytest.approx(4000)
    assert estimate.errors["n"] == pytest.approx(math.sqrt(4000), rel=tolerance)
    assert estimate.errors["mean"] == pytest.approx(3 / math.sqrt(4000), rel=tolerance)


def test_resampling_rejects_unsupported_inputs():
    a = fk.Parameter("a")
    with pytest.raises(fk.InputError, match="Correlated points"):
        fk.bootstrap(a, fk.Points([0, 1], [1, 2], covariance=[[1, 0.5], [0.5, 1]]), 10)
    with pytest.raises(fk.InputError, match="cannot be split"):
        fk.split_sample(fk.Gaussian(X, a, 1).constrained(fk.Constraint(a, 0, 1)), SAMPLE)
    with pytest.raises(fk.InputError, match="at least 2 parts"):
        fk.split_sample(np.mean, SAMPLE, 1)


def test_studies_resample_shared_template_once():
    # Each yield is measured in units of the same 100 simulated events, so its error is 10%, not 5%.
    template, n = fk.Template(X, fk.Histogram([100], [-50, 50])), fk.Parameter("n", 1e5)
    model = fk.Simultaneous(dict.fromkeys("abcd", n * template))
    data = dict.fromkeys("abcd", fk.Histogram([1e5], [-50, 50]))
    for study in (fk.toys(fk.fit(model, data), 40, seed=1), fk.bootstrap(model, data, 40, seed=1)):
        assert is_compatible(study.spread["n"], 1e4)


def test_bootstrap_estimator_accepts_array_like_columns():
    import pandas as pd

    expected = fk.bootstrap(np.median, np.arange(9), 20, seed=1)
    for data in (range(9), pd.Series(range(9)), np.ma.masked_greater([999, *range(9)], 100)):
        study = fk.bootstrap(np.median, data, 20, seed=1)
        assert study.truth["estimate"] == 4
        np.testing.assert_array_equal(study.values["estimate"], expected.values["estimate"])
    with pytest.raises(fk.InputError, match="2 columns or 2 rows"):
        fk.bootstrap(lambda pair: np.corrcoef(*pair)[0, 1], (SAMPLE, SAMPLE**2), 20)


@pytest.mark.parametrize("poisson", [False, True])
def test_estimator_that_modifies_its_argument_affects_neither_data_nor_resamples(poisson):
    def compute_shifted_mean(values, axis=None):
        values -= 1
        return values.mean(axis=axis)

    data = SAMPLE.copy()
    study = fk.bootstrap(compute_shifted_mean, data, 50, seed=1, poisson=poisson)
    assert fk.split_sample(compute_shifted_mean, data).values["estimate"] == pytest.approx(SAMPLE.mean() - 1)
    assert np.array_equal(data, SAMPLE)
    data[:] = 0
    assert np.isin(study.data(7), SAMPLE).all()
    assert study.values["estimate"] == pytest.approx([study.data(index).mean() - 1 for index in range(50)])


def test_estimator_with_axis_matches_separate_calls():
    call_shapes = []

    def compute_median(values, axis=None):
        call_shapes.append(values.shape)
        return np.median(values, axis=axis)

    def compute_mean_of_all_rows(values, axis=0):
        return np.full(values.shape[:-1], values.mean())

    study = fk.bootstrap(compute_median, SAMPLE, 600, seed=1)
    assert len(call_shapes) < 30
    for index in (0, 5, 127, 128, 599):
        assert study.values["estimate"][index] == np.median(study.data(index))
    assert len(np.unique([study.data(index) for index in range(0, 600, 16)], axis=0)) == 38
    study = fk.bootstrap(compute_mean_of_all_rows, SAMPLE, 300, seed=1)
    assert is_compatible(study.spread["estimate"], SAMPLE.std() / math.sqrt(200))
