"""Sums of weights without variances are distinguished from expected counts."""

import numpy as np
import pytest
from scipy import stats

import fitkit as fk

X, EDGES = fk.Observable("x", -4, 4), np.linspace(-4, 4, 33)
MODEL = fk.Gaussian(X, fk.Parameter("mean", 0.1), 1.2)


def fill_histogram(weights, sigma=1.2):
    values = np.random.default_rng(3).normal(0, sigma, len(weights))
    return np.histogram(values, EDGES, weights=weights)[0], np.histogram(values, EDGES, weights=weights**2)[0]


@pytest.mark.parametrize(
    "weights", [np.full(4000, 0.21), np.full(4000, 50.0), np.random.default_rng(1).exponential(1e-5, 4000)]
)
def test_sums_of_weights_need_variances(weights, tmp_path):
    counts, variances = fill_histogram(weights)
    fk.save(tmp_path / "histogram.json", histogram=fk.Histogram(counts, EDGES))
    histogram = fk.load(tmp_path / "histogram.json")["histogram"]
    result = fk.fit(MODEL, histogram)
    assert not result.valid and "variances=" in result.message
    with pytest.raises(fk.InputError, match="fluctuate like sums of weights"):
        fk.fit(fk.Parameter("n", 1) * fk.Template(X, histogram), np.histogram([0.0], EDGES))
    result = fk.fit(MODEL, fk.Histogram(histogram, variances=variances))
    expected = 1.2 * np.linalg.norm(weights) / weights.sum()
    assert result.valid and result.errors["mean"] == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("decimals", [1, 3, 15])
@pytest.mark.parametrize("sigma", [0.1, 1.2])
def test_expected_counts_are_valid_even_with_a_wrong_model(sigma, decimals):
    counts = np.round(900 * np.diff(stats.norm.cdf(EDGES, 0.3, sigma)) + 3.7, decimals)
    assert fk.fit(MODEL, fk.Histogram(counts, EDGES)).valid


def test_expected_counts_from_simulated_templates_are_valid():
    signal, background = (fill_histogram(np.ones(4000), sigma)[0] for sigma in (0.5, 3))
    data = fk.Histogram(0.013 * signal + 0.37 * background, EDGES)
    peak, flat = (fk.Template(X, (counts, EDGES), exact=True) for counts in (signal, background))
    result = fk.fit(fk.Parameter("s", 40) * peak + fk.Parameter("b", 1000) * flat, data)
    assert result.valid and result.values["s"] == pytest.approx(52, rel=1e-4)
    assert fk.fit(fk.Parameter("b", 1000) * flat, data).valid
    assert fk.fit(MODEL, fk.Histogram(data, variances=data.counts)).valid
