"""Fits that include the statistical errors of their templates."""

import math
import pickle

import numpy as np
import pytest
from scipy import optimize, special, stats

import fitkit as fk
from fitkit.graph.parameter import resolve_values

X = fk.Observable("x", 0, 4)
EDGES = np.arange(5.0)
FIRST, SECOND = np.array([20.0, 9, 0, 1]), np.array([4.0, 6, 0, 12])


def build_events(counts, edges=EDGES):
    return fk.Dataset({"x": np.repeat(edges[:-1] + 0.5 * np.diff(edges), counts)})


def build_template_sum(a=60.0, b=70.0, weights=1.0):
    first = fk.Template(X, fk.Histogram(weights * FIRST, EDGES, weights**2 * FIRST))
    return fk.Parameter("a", a) * first + fk.Parameter("b", b) * fk.Template(X, (SECOND, EDGES))


def add_peak(model):
    return model + fk.Parameter("s", 30) * fk.Gaussian(X, fk.Parameter("mean", 1.7), 0.5)


def sum_squared_residuals(cost, at=None):
    return np.square(cost.residuals(resolve_values(cost.own_parameters, at))).sum()


def compute_deviance(counts, expected):
    return 2 * special.kl_div(counts, expected).sum()


def find_minimum(function, start):
    options = {"ftol": 1e-15, "gtol": 1e-9}
    return optimize.minimize(function, start + 0.5, bounds=[(1e-12, None)] * len(start), options=options).fun


@pytest.mark.parametrize(
    "data", [fk.Histogram([100], [0, 4]), fk.Histogram([20, 30, 10, 40], EDGES), build_events([25] * 4)]
)
@pytest.mark.parametrize(("exact", "error"), [(False, 22.3607), (True, 10)])
def test_template_error_increases_yield_error(data, exact, error):
    result = fk.fit(fk.Parameter("n", 10) * fk.Template(X, fk.Histogram([25], [0, 4]), exact=exact), data)
    assert result.valid
    assert (result.values["n"], result.errors["n"]) == pytest.approx((100, error), rel=1e-5)


@pytest.mark.parametrize(
    ("template", "data", "variance", "error"),
    [
        (fk.Histogram([5], [0, 4], [1]), fk.Histogram([100], [0, 4]), None, math.sqrt(500)),
        (fk.Histogram([10, 15], [0, 1, 4]), fk.Histogram([100], [0, 4]), None, math.sqrt(500)),
        (fk.Histogram([25], [0, 4]), fk.Histogram([100], [0, 4], [900]), None, math.sqrt(1300)),
        (fk.Histogram([25], [0, 4]), fk.Histogram([110, -10], [0, 2, 4], [500, 400]), None, math.sqrt(1300)),
        (fk.Histogram([25], [0, 4]), fk.Dataset({"x": [1, 3]}, weights=[60, 40]), None, math.sqrt(5600)),
        (fk.Histogram([25], [0, 4]), fk.Dataset({"x": [1, 3]}, weights=[110, -10]), None, math.sqrt(12600)),
        (fk.Histogram([5, 20], [0, 0.8, 4]), fk.Histogram([50, 50], [0, 2, 4]), None, math.sqrt(500)),
        (fk.Histogram([25], [0, 4]), fk.Histogram([100], [0, 4]), "neyman", math.sqrt(500)),
        (fk.Histogram([25], [0, 4]), fk.Histogram([100], [0, 4]), "pearson", math.sqrt(500)),
        (fk.Histogram([25], [0, 4], [0]), fk.Histogram([100], [0, 4]), None, 10),
    ],
)
def test_data_and_template_variances_add_for_any_weights_and_binning(template, data, variance, error):
    model = fk.Parameter("n", 10) * fk.Template(X, template)
    result = fk.fit(fk.BinnedChi2(model, data, variance=variance)) if variance else fk.fit(model, data)
    assert (result.values["n"], result.errors["n"]) == pytest.approx((100, error), rel=1e-4)


@pytest.mark.parametrize(
    "data", [fk.Histogram([25, 7, 7, 7], EDGES), fk.Dataset({"x": np.linspace(0, 1, 25)})]
)
def test_template_error_uses_only_bins_in_fit_range(data):
    for template, value, entries in [(([10, 30], [0, 2, 4]), 200, 10), (([10, 30], [0, 1, 4]), 100, 10)]:
        result = fk.fit(fk.Parameter("n", 10) * fk.Template(X, template), data, ranges=[(0, 1)])
        expected = value, value * math.sqrt(1 / 25 + 1 / entries)
        assert (result.values["n"], result.errors["n"]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("counts", [[50, 31, 9, 40], [0, 90, 0, 2]])
def test_binned_cost_profiles_all_template_bins(counts):
    cost = fk.BinnedNLL(add_peak(build_template_sum()), (counts, EDGES))
    peak = 30 * np.diff(stats.truncnorm(-3.4, 4.6, 1.7, 0.5).cdf(EDGES))
    entries = np.concatenate([FIRST, SECOND])
    minimum = find_minimum(
        lambda u: compute_deviance(counts, peak + 2 * u[:4] + 70 / 22 * u[4:]) + compute_deviance(entries, u),
        entries,
    )
    assert cost() == pytest.approx(minimum, abs=1e-4)
    assert sum_squared_residuals(cost) == pytest.approx(minimum, abs=1e-4)


def test_unbinned_cost_profiles_all_template_bins():
    x = np.random.default_rng(1).uniform(0, 4, 150)
    peak, cell = 30 * stats.truncnorm(-3.4, 4.6, 1.7, 0.5).pdf(x), x.astype(int)
    entries = np.concatenate([FIRST, SECOND])

    def compute_joint_cost(u):
        background = 2 * u[:4] + 70 / 22 * u[4:]
        return 2 * (30 + background.sum() - np.log(peak + background[cell]).sum()) + compute_deviance(
            entries, u
        )

    assert fk.ExtendedNLL(add_peak(build_template_sum()), x)() == pytest.approx(
        find_minimum(compute_joint_cost, entries), abs=1e-4
    )


@pytest.mark.parametrize("kind", ["same bins", "finer", "events", "fractions", "subtracted", "weighted"])
def test_profile_derivatives_match_finite_differences(kind):
    events = fk.Dataset({"x": np.random.default_rng(2).uniform(0, 4, 150)})
    model = add_peak(
        build_template_sum(a=-3 if kind == "subtracted" else 60, weights=np.array([1, 2, 1, 0.5]))
    )
    data = events if kind == "events" else events.binned(X, 12 if kind == "finer" else 4)
    if kind == "weighted":
        data = fk.Histogram(3 * data.counts, EDGES, [5, 9, 12, 20] * data.counts)
    if kind == "fractions":
        model = fk.Mixture(model.pdfs, [fk.Parameter("f", 0.3), fk.Parameter("g", 0.5)])
    cost = (fk.ExtendedNLL if kind == "events" else fk.BinnedNLL)(model, data, ranges=[(0, 1), (2, 4)])
    for k, p in enumerate(cost.free_parameters):
        step = 1e-4 * p.value
        up, down = {p.name: p.value + step}, {p.name: p.value - step}
        assert cost.gradient()[k] == pytest.approx((cost(at=up) - cost(at=down)) / (2 * step), rel=1e-5)
        hessian_row = (cost.gradient(at=up) - cost.gradient(at=down)) / (2 * step)
        np.testing.assert_allclose(cost.hessian()[k], hessian_row, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("kind", [fk.NLL, fk.ExtendedNLL])
def test_large_template_converges_to_exact_template(kind):
    data = fk.Dataset({"x": np.random.default_rng(3).triangular(0, 1.7, 4, 500)})
    histogram = fk.Histogram(1e12 * np.array([2, 3, 3, 2]), EDGES)
    peak, f = fk.Gaussian(X, fk.Parameter("mean", 1.7), 0.5), fk.Parameter("f", 0.5)
    scale = fk.Parameter("n", 400, fixed=kind is fk.NLL)
    first, second = (
        fk.fit(
            kind(scale * fk.Mixture([peak, fk.Template(X, histogram, exact)], [f]), data, ranges=[(0.5, 4)])
        )
        for exact in (False, True)
    )
    assert first.minimum == pytest.approx(second.minimum, abs=1e-6)
    np.testing.assert_allclose(first.covariance.matrix, second.covariance.matrix, rtol=1e-4, atol=1e-6)


def test_unbinned_template_fit_matches_binned_fit():
    counts = [50, 31, 2, 40]
    binned, unbinned = (
        fk.fit(build_template_sum(), data) for data in [(counts, EDGES), build_events(counts)]
    )
    assert dict(unbinned.values) == pytest.approx(dict(binned.values), rel=1e-6)
    np.testing.assert_allclose(unbinned.covariance.matrix, binned.covariance.matrix, rtol=1e-5)


@pytest.mark.parametrize("variance", ["poisson", "neyman"])
def test_fraction_error_excludes_template_normalisation(variance):
    first, second = (fk.Template(X, (counts, [0, 2, 4])) for counts in ([160, 40], [30, 70]))
    model = fk.Mixture([first, second], [fk.Parameter("f", 0.5)])
    result = fk.fit(fk.BinnedChi2(model, ([500, 500], [0, 2, 4]), variance=variance))
    binomial = 0.25 / 1000 + 0.4**2 * 0.16 / 200 + 0.6**2 * 0.21 / 100
    assert (result.values["f"], result.errors["f"]) == pytest.approx(
        (0.4, math.sqrt(binomial) / 0.5), rel=1e-4
    )


def test_two_dimensional_template_fit_matches_flattened_fit():
    rng, y = np.random.default_rng(4), fk.Observable("y", 0, 3)
    first, second = rng.poisson(rng.uniform(0, 30, (2, 4, 3)))
    counts, yields = rng.poisson(2 * first + 3 * second + 1), [fk.Parameter(name, 300) for name in "ab"]
    grid, row, z = [EDGES, np.arange(4)], np.arange(13), fk.Observable("z", 0, 12)
    templates = [
        fk.Template(axes, fk.Histogram(a, grid, names=[X, y]))
        for axes, a in [([X, y], first), ([y, X], second)]
    ]
    plane = yields[0] * templates[0] + yields[1] * templates[1]
    line = sum(n * fk.Template(z, (a.ravel(), row)) for n, a in zip(yields, [first, second], strict=True))
    a, b = fk.fit(plane, fk.Histogram(counts, grid, names=[X, y])), fk.fit(line, (counts.ravel(), row))
    assert a.minimum == pytest.approx(b.minimum)
    np.testing.assert_allclose(a.covariance.matrix, b.covariance.matrix)


@pytest.mark.parametrize("kind", ["binned", "sparse", "weighted", "fractions", "peak", "unbinned peak"])
def test_template_fit_gives_normal_pulls(kind):
    rng, pulls, p_values = np.random.default_rng(5), [], []
    edges, size = np.linspace(0, 4, 21), 100 if kind == "sparse" else 500
    peak, slope = fk.Gaussian(X, 1.5, 0.4), fk.Exponential(X, -0.7)
    truth = 400 * peak + 1600 * slope

    def simulate_template(pdf):
        events = pdf.sample(rng.poisson(size), seed=rng)["x"]
        weights = rng.uniform(0.2, 1.8, len(events)) if kind == "weighted" else None
        return fk.Template(X, fk.Dataset({"x": events}, weights=weights).binned(X, edges))

    for _ in range(200):
        signal, data = peak if "peak" in kind else simulate_template(peak), truth.sample(seed=rng)
        if kind == "fractions":
            model, true = fk.Mixture([signal, simulate_template(slope)], [fk.Parameter("s", 0.2)]), 0.2
        else:
            model = fk.Parameter("s", 400) * signal + fk.Parameter("b", 1600) * simulate_template(slope)
            true = 400 if "peak" in kind else 400 * signal.histogram.counts.sum() / size
        result = fk.fit(model, data if kind == "unbinned peak" else data.binned(X, edges))
        assert result.valid, result
        pulls.append((result.values["s"] - true) / result.errors["s"])
        if kind in ("binned", "weighted", "peak"):
            p_values.append(stats.chi2(18).sf(sum_squared_residuals(result.cost, result)))
    assert np.std(pulls) == pytest.approx(1, abs=0.15)
    assert np.mean(pulls) == pytest.approx(0, abs=0.25)
    assert not p_values or stats.kstest(p_values, "uniform").pvalue > 0.01


@pytest.mark.parametrize("background_is_template", [False, True])
def test_empty_template_tails_do_not_bias_yield(background_is_template):
    rng, edges, pulls = np.random.default_rng(8), np.linspace(0, 4, 401), []
    probabilities = np.diff(stats.norm.cdf(edges, 2, 0.04))
    background = fk.Template(X, (np.full(400, 1e4), edges)) if background_is_template else fk.Uniform(X)
    for _ in range(20):
        entries = rng.poisson(500 * probabilities)
        model = (
            fk.Parameter("s", 1e4) * fk.Template(X, (entries, edges)) + fk.Parameter("b", 4e4) * background
        )
        result = fk.fit(model, (rng.poisson(1e4 * probabilities + 100), edges))
        pulls.append(
            [
                (result.values[n] - true) / result.errors[n]
                for n, true in [("s", 20 * entries.sum()), ("b", 4e4)]
            ]
        )
    np.testing.assert_allclose(np.mean(pulls, axis=0), 0, atol=0.7)


def test_toys_resample_templates():
    cost = fk.BinnedNLL(
        fk.Parameter("n", 1000) * fk.Template(X, ([100, 150], [0, 2, 4])), ([1, 1], [0, 2, 4])
    )
    rng = np.random.default_rng(6)
    fitted_yields = [fk.fit(cost.remeasured(None, rng)).values["n"] for _ in range(300)]
    assert np.std(fitted_yields) == pytest.approx(math.sqrt(5000), rel=0.12)
    assert cost.compute_expected_hessian(cost.own_parameters, np.array([1000.0]))[0, 0] == pytest.approx(
        2 / 5000
    )


@pytest.mark.parametrize("variance", ["poisson", "neyman"])
def test_residuals_include_correlated_template_error(variance):
    model = 1e6 * fk.Template(X, ([1e6], [0, 4]))
    cost = fk.BinnedChi2(model, ([501_000, 500_500], [0, 2, 4]), variance=variance)
    assert sum_squared_residuals(cost) == pytest.approx(1500**2 / 2e6 + 500**2 / 1e6, rel=5e-3)


def test_template_cost_supports_pickling():
    cost = fk.BinnedNLL(add_peak(build_template_sum()), ([50, 31, 9, 40], EDGES))
    for original in (cost, cost.remeasured(None, np.random.default_rng(7))):
        value = original()
        assert pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(original))))() == pytest.approx(
            value, rel=1e-12
        )


def test_shared_template_correlates_terms():
    model = fk.Parameter("n", 10) * fk.Template(X, ([10, 15], [0, 2, 4]))
    result = fk.fit(
        fk.BinnedNLL(model, ([40, 60], [0, 2, 4])) + fk.ExtendedNLL(model, build_events([20, 20, 30, 30]))
    )
    assert (result.values["n"], result.errors["n"]) == pytest.approx((100, math.sqrt(50 + 400)), rel=1e-4)


@pytest.mark.parametrize("binned", [True, False])
def test_template_in_product_propagates_error(binned):
    y = fk.Observable("y", 0, 1)
    model = fk.Parameter("n", 10) * (fk.Template(X, ([10, 15], [0, 2, 4])) * fk.Uniform(y))
    data = fk.Dataset({"x": np.repeat([1, 3], [40, 60]), "y": np.tile([0.2, 0.7], 50)})
    result = fk.fit(model, data.binned([y, X], [2, 2]) if binned else data)
    assert (result.values["n"], result.errors["n"]) == pytest.approx((100, math.sqrt(500)), rel=1e-4)


def test_bin_integral_handles_acceptance_steps():
    model = 1 * (fk.Exponential(X, fk.Parameter("c", 1)) * fk.Template(X, ([1, 2, 3, 4], EDGES)))
    areas = np.diff(np.exp([0, 0.3, 1, 2, 2.6, 3, 4])) * [1, 1, 2, 3, 3, 4]
    expected = fk.BinnedNLL(model, ([1, 1, 1], [0, 0.3, 2.6, 4])).expected_counts()
    np.testing.assert_allclose(expected, np.add.reduceat(areas, [0, 1, 4]) / areas.sum())


@pytest.mark.parametrize("data", [build_events([25] * 4), fk.Histogram([50, 50], [0, 2, 4])])
@pytest.mark.parametrize("template", [([25], [0, 4]), ([5, 20], [0, 0.8, 4])])
def test_expected_errors_include_template_error(data, template):
    model = fk.Parameter("n", 100) * fk.Template(X, template)
    asimov = fk.fit(fk.fit(model, data).cost.remeasured(None, None))
    assert asimov.errors["n"] == pytest.approx(math.sqrt(500), rel=1e-4)
    assert fk.fit(model, data, errors="fisher").errors["n"] == pytest.approx(math.sqrt(500), rel=1e-4)


def test_acceptance_template_propagates_error_to_shape_parameter():
    model = fk.Exponential(X, fk.Parameter("slope", 0.1)) * fk.Template(X, ([200, 100], [0, 2, 4]))
    result = fk.fit(model, ([600, 150], [0, 2, 4]))
    error = math.sqrt(1 / 200 + 1 / 100 + 1 / 600 + 1 / 150) / 2
    assert (result.values["slope"], result.errors["slope"]) == pytest.approx(
        (-math.log(2) / 2, error), rel=1e-4
    )


@pytest.mark.parametrize("variance", ["neyman", "pearson"])
def test_pearson_and_neyman_chi2_add_template_bin_variance(variance):
    entries, counts = np.array([1e6, 3e6, 2e6, 2e6]), np.array([2e6 + 2000, 6e6 - 5000, 4e6, 4e6 + 3000])
    model = fk.Parameter("n", 16e6) * fk.Template(X, (entries, EDGES))
    cost = fk.BinnedChi2(model, (counts, EDGES), variance=variance)
    assert sum_squared_residuals(cost) == pytest.approx(
        ((counts - 2 * entries) ** 2 / (6 * entries)).sum(), rel=5e-3
    )
    assert fk.fit(cost).errors["n"] == pytest.approx(math.sqrt(16e6 + 32e6), rel=1e-3)


@pytest.mark.parametrize(
    ("data", "location"), [(fk.Histogram([4, 12, 4], [0, 2, 3, 10]), "bin 2"), ([1, 2.5, 7], "row 2")]
)
def test_fit_rejects_data_outside_template_histogram(data, location):
    template = fk.Template(fk.Observable("x", 0, 10), fk.Histogram([4, 4], [0, 2, 3]))
    with pytest.raises(fk.DomainError, match=location):
        fk.fit(fk.Parameter("n", 3) * template, data)


def test_template_contributes_nothing_outside_its_histogram():
    x = fk.Observable("x", 0, 3)
    peak = fk.Parameter("n", 50) * fk.Template(x, fk.Histogram([2], [0, 1]))
    # A nonzero template content in the last bin would absorb the excess there and bias n.
    result = fk.fit(peak + 30 * fk.Uniform(x), fk.Histogram([110, 60], [0, 1, 3]))
    assert result.values["n"] == pytest.approx(100, abs=0.1)
    assert result.errors["n"] == pytest.approx(np.sqrt(110 + 100**2 / 2), rel=0.01)
