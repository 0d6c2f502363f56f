"""One histogram behind several templates is one simulation."""

import copy
import math
import pickle

import numpy as np
import pytest
from scipy import optimize, special, stats

import fitkit as fk

X, EDGES = fk.Observable("x", 0, 6), np.arange(7.0)
ENTRIES = np.array([90, 70, 50, 40, 30, 20])
HALVES = [("u", (0, 3)), ("v", (3, 6))]
DATA = fk.Histogram(10 * ENTRIES, EDGES)
#: The error of a yield of 3000 from two channels, for one simulation and for two.
SHARED_ERROR, INDEPENDENT_ERROR = (3000 * math.sqrt(1 / 6000 + 1 / size) for size in (300, 600))


def build_channels(first, second, n=None):
    n = fk.Parameter("n", 3000) if n is None else n
    return fk.Simultaneous({"a": n * first, "b": n * second})


def fit_channels(first, second, **options):
    return fk.fit(build_channels(first, second), {"a": DATA, "b": DATA}, **options)


def save_and_load(path, item):
    fk.save(path, item=item)
    return fk.load(path)["item"]


def test_every_copy_of_a_histogram_is_one_simulation(tmp_path):
    histogram = fk.Histogram(ENTRIES, EDGES)
    copies = [
        histogram,
        fk.Histogram(histogram),
        copy.deepcopy(histogram),
        pickle.loads(pickle.dumps(histogram)),
        save_and_load(tmp_path / "histogram.json", histogram),
    ]
    for duplicate in copies:
        result = fit_channels(fk.Template(X, histogram), fk.Template(X, duplicate))
        assert result.errors["n"] == pytest.approx(SHARED_ERROR, rel=1e-4)
    result = fit_channels(
        fk.Template(X, histogram), fk.Template(X, fk.Histogram(ENTRIES, EDGES, independent=True))
    )
    assert result.errors["n"] == pytest.approx(INDEPENDENT_ERROR, rel=1e-4)


def test_foreign_histograms_are_identified_by_contents_or_identity():
    result = fit_channels(*(fk.Template(X, (ENTRIES.copy(), EDGES)) for _ in range(2)))
    assert result.errors["n"] == pytest.approx(SHARED_ERROR, rel=1e-4)
    first, second = (np.histogram(np.ones(300), [0, 6]) for _ in range(2))
    for other, error in [(first, SHARED_ERROR), (second, INDEPENDENT_ERROR)]:
        result = fit_channels(fk.Template(X, first), fk.Template(X, other))
        assert result.errors["n"] == pytest.approx(error, rel=1e-4)


@pytest.mark.parametrize("variance", ["poisson", "neyman"])
def test_rebinned_histogram_is_the_same_simulation(variance):
    histogram = fk.Histogram(ENTRIES, EDGES)
    model = build_channels(fk.Template(X, histogram), fk.Template(X, histogram.rebin(3)))
    result = fk.fit(fk.BinnedChi2(model, {"a": DATA, "b": DATA.rebin(3)}, variance=variance))
    assert result.errors["n"] == pytest.approx(SHARED_ERROR, rel=1e-3)


def test_disjoint_ranges_of_a_histogram_are_independent():
    histogram, n = fk.Histogram([[150, 150], [150, 150]], [[0, 3, 6], [0, 1, 2]]), fk.Parameter("n", 3000)
    slices = [fk.Template(X, histogram.between(low, low + 1, axis=1).project(0)) for low in (0, 1)]
    halves = [fk.Template(fk.Observable(name, *bounds), histogram.project(0)) for name, bounds in HALVES]
    for templates in (slices, halves):
        cost = sum(fk.BinnedNLL(n * t, fk.Histogram([3000], t.observables[0].range)) for t in templates)
        assert fk.fit(cost).errors["n"] == pytest.approx(INDEPENDENT_ERROR, rel=1e-4)


@pytest.mark.parametrize("variance", ["poisson", "neyman"])
def test_templates_of_one_histogram_in_one_model_count_once(variance):
    histogram, n = fk.Histogram(ENTRIES, EDGES), fk.Parameter("n", 3000)
    model = n / 2 * fk.Template(X, histogram) + n / 2 * fk.Template(X, histogram)
    result = fk.fit(fk.BinnedChi2(model, DATA, variance=variance))
    assert result.errors["n"] == pytest.approx(3000 * math.sqrt(1 / 3000 + 1 / 300), rel=1e-3)


def test_simulation_error_cancels_in_ratio_of_channels():
    histogram, a, b = fk.Histogram(ENTRIES, EDGES), fk.Parameter("a", 3000), fk.Parameter("b", 3000)
    model = fk.Simultaneous({"a": a * fk.Template(X, histogram), "b": b * fk.Template(X, histogram)})
    counts = np.random.default_rng(1).poisson(1000 * ENTRIES[::-1] + 5000 * ENTRIES, (2, 6))
    result = fk.fit(model, {label: fk.Histogram(k, EDGES) for label, k in zip("ab", counts, strict=True)})
    assert result.propagate(a / b).error == pytest.approx(math.sqrt((1 / counts.sum(axis=1)).sum()), rel=1e-2)


def test_intervals_and_studies_count_simulation_once():
    histogram = fk.Histogram(ENTRIES, EDGES)
    result = fit_channels(fk.varied(fk.Template(X, histogram), {}) * (1 / 300), fk.Template(X, histogram))
    interval = result.minos("n")
    assert (interval.upper - interval.lower) / 2 == pytest.approx(SHARED_ERROR, rel=0.01)
    assert fk.fisher_information(result).errors["n"] == pytest.approx(SHARED_ERROR, rel=1e-3)
    assert fk.posterior(result).errors["n"] == pytest.approx(SHARED_ERROR, rel=0.03)
    assert fk.likelihood_ratio_test(result, {"n": 2950}).statistic == pytest.approx(
        (50 / SHARED_ERROR) ** 2, rel=0.05
    )
    model, data = result.cost.model, result.cost.data
    for study in (
        fk.toys(result, 150, seed=1),
        fk.toys(result, 150, seed=2, fit=model),
        fk.bootstrap(model, data, 150, seed=1),
    ):
        assert study.spread["n"].value == pytest.approx(SHARED_ERROR, rel=0.15)


def test_upper_limit_counts_background_simulation_once():
    histogram, signal = fk.Histogram([2500], [0, 6]), fk.Parameter("signal", 1)
    channels = {k: signal * fk.Uniform(X) + 10_000 * fk.Template(X, histogram) for k in "abcd"}
    result = fk.fit(fk.Simultaneous(channels), dict.fromkeys(channels, fk.Histogram([10_000], [0, 6])))
    error = math.sqrt(10_000 / 4 + 10_000**2 / 2500)
    assert fk.upper_limit(result, "signal").observed == pytest.approx(1.96 * error, rel=0.03)


def test_goodness_of_fit_matches_joint_likelihood():
    rng, shapes = np.random.default_rng(2), np.array([[5, 4, 3, 2, 1, 1], [1, 1, 3, 6, 3, 2]]) / 16
    entries, truth = rng.poisson(800 * shapes), np.array([[9000, 2000], [3000, 6000], [500, 700]])
    counts, histograms = rng.poisson(truth @ shapes), [fk.Histogram(a, EDGES) for a in entries]
    yields = [[fk.Parameter(f"n_{c}_{j}", n) for j, n in enumerate(row)] for c, row in enumerate(truth)]
    cost = fk.Constraint(yields[2][0], 520, 30)
    for row, k in zip(yields, counts, strict=True):
        model = sum(n * fk.Template(X, histogram) for n, histogram in zip(row, histograms, strict=True))
        cost += fk.BinnedNLL(model, fk.Histogram(k, EDGES))

    def compute_joint_residuals(unknowns):
        n, contents = unknowns[:6].reshape(3, 2), unknowns[6:].reshape(2, 6)
        pairs = [(counts, n / entries.sum(axis=1) @ contents), (entries, contents)]
        roots = [(np.sign(k - mean) * np.sqrt(2 * special.kl_div(k, mean))).ravel() for k, mean in pairs]
        return np.append(np.concatenate(roots), (n[2, 0] - 520) / 30)

    start = np.append(truth, entries + 0.5)
    expected = 2 * optimize.least_squares(compute_joint_residuals, start, x_scale=start**0.5).cost
    goodness = fk.fit(cost).goodness_of_fit()
    assert goodness.ndf == 13 and goodness.statistic == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("kind", ["weighted", "fractions", "empty bins"])
def test_goodness_of_fit_is_uniform_for_shared_simulation(kind):
    rng, p_values, peak = np.random.default_rng(3), [], fk.Gaussian(X, 2, 0.5)
    edges, slope = np.linspace(0, 6, 13), fk.Exponential(X, -0.9 if kind == "empty bins" else -0.3)
    for _ in range(50):
        events = slope.sample(rng.poisson(400), seed=rng)
        events = events.with_weights(rng.uniform(0.5, 1.5, len(events))) if kind == "weighted" else events
        channels, data = {}, {}
        for label, size in [("a", 3000), ("b", 6000)]:
            template, fraction = fk.Template(X, events.binned(X, edges)), fk.Parameter(f"f_{label}", 0.2)
            mixture = fk.Mixture([peak, template], [fraction])
            channels[label] = mixture if kind == "fractions" else fk.Parameter(f"n_{label}", size) * mixture
            data[label] = (0.2 * size * peak + 0.8 * size * slope).sample(seed=rng).binned(X, edges)
        p_values.append(fk.fit(fk.Simultaneous(channels), data).goodness_of_fit().p_value)
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


def build_scaled_histogram(source, scale):
    if source == "tuple":
        return fk.Histogram((scale * ENTRIES, EDGES), variances=scale**2 * ENTRIES)
    events = fk.Dataset({"x": np.repeat(EDGES[:-1] + 0.5, ENTRIES)})
    return (events if scale == 1 else events.with_weights(np.full(300, scale))).binned(X, EDGES)


@pytest.mark.parametrize("source", ["tuple", "events"])
@pytest.mark.parametrize("scales", [(1, 0.37), (41.3, 1), (0.37, 41.3)])
def test_multiples_of_a_histogram_are_one_simulation(source, scales):
    result = fit_channels(*(fk.Template(X, build_scaled_histogram(source, scale)) for scale in scales))
    assert result.errors["n"] == pytest.approx(SHARED_ERROR, rel=1e-4)


def test_toys_draw_multiples_of_a_histogram_together():
    templates = [fk.Template(X, build_scaled_histogram("tuple", scale)) for scale in (0.37, 41.3)]
    study = fk.toys(fit_channels(*templates), 60, seed=3)
    unscaled = fit_channels(*[fk.Template(X, build_scaled_histogram("tuple", 0.37)) for _ in range(2)])
    assert study.values["n"] == pytest.approx(fk.toys(unscaled, 60, seed=3).values["n"], rel=1e-4)
