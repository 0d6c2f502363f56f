"""Binned likelihoods against closed forms and SciPy."""

import itertools
import math
import pickle

import mpmath
import numpy as np
import pytest
from scipy import stats

import fitkit as fk
from fitkit.errors import DomainError, InputError
from fitkit.graph.parameter import resolve_values


def build_uniform_model(high, start=5.0):
    return fk.Parameter("n", start) * fk.Uniform(fk.Observable("x", 0, high))


def build_peak_model(signal=300, background=700):
    x = fk.Observable("x", 0, 10)
    peak = fk.Gaussian(x, fk.Parameter("mean", 5), fk.Parameter("sigma", 0.7))
    slope = fk.Exponential(x, fk.Parameter("slope", -0.2))
    return x, fk.Parameter("n_sig", signal) * peak + fk.Parameter("n_bkg", background) * slope


def assert_fitted(result, name, value, error):
    assert result.valid, result
    assert result.values[name] == pytest.approx(value, abs=1e-3 * error)
    assert result.errors[name] == pytest.approx(error, rel=1e-4)


def compute_residuals(cost, at=None):
    return cost.residuals(resolve_values(cost.own_parameters, at))


@pytest.mark.parametrize("start", [1.0, 1e12, 1.9e12, 5e13])
def test_binned_nll_preserves_precision_at_large_counts(start):
    cost = fk.BinnedNLL(build_uniform_model(2, start), fk.Histogram([1e12 + 1e6, 1e12 - 1e6], [0, 1, 2]))
    assert cost(at={"n": 2e12}) == pytest.approx(2, abs=1e-8)
    assert_fitted(fk.fit(cost), "n", 2e12, 1414214)


@pytest.mark.parametrize("scale", [1e3, 1e6, 1e9, 1e12])
def test_binned_fit_converges_at_any_event_count(scale):
    _, model = build_peak_model(0.3 * scale, 0.7 * scale)
    cost = fk.BinnedNLL(model, fk.Histogram(np.ones(50), np.linspace(0, 10, 51)))
    truth = {"mean": 5.2, "sigma": 0.6, "slope": -0.25}
    for seed in range(5):
        result = fk.fit(cost.remeasured(truth, np.random.default_rng(seed)))
        assert result.valid, result
        assert all(abs(result.values[name] - truth[name]) < 4 * result.errors[name] for name in truth)


@pytest.mark.parametrize("cost_class", [fk.BinnedNLL, fk.Chi2])
def test_binned_cost_integrates_model_over_bins(cost_class):
    model = fk.Gaussian(fk.Observable("x", -4, 4), 0, fk.Parameter("s", 1.5))
    cost = cost_class(model, fk.Histogram([227.199, 4772.801, 4772.801, 227.199], [-4, -2, 0, 2, 4]))
    result = fk.fit(cost)
    assert_fitted(result, "s", 1, 0.00968883)
    np.testing.assert_allclose(compute_residuals(cost, result), 0, atol=1e-4)
    np.testing.assert_allclose(cost.expected_counts(at=result), cost.data.counts, rtol=1e-6)
    np.testing.assert_allclose(result.goodness_of_fit().residuals, 0, atol=1e-4)
    assert cost.measurements == 3


def test_binned_nll_integrates_generic_pdf_numerically():
    x, sigma = fk.Observable("x", -4, 4), fk.Parameter("s", 0.3)
    edges = np.array([-4, -2, -0.1, 0.7, 2, 4])
    cost = fk.BinnedNLL(1000 * fk.Generic(np.exp(-0.5 * (x / sigma) ** 2), x), (np.ones(5), edges))
    exact = [
        float(1000 * (mpmath.ncdf(b / 0.3) - mpmath.ncdf(a / 0.3))) for a, b in itertools.pairwise(edges)
    ]
    np.testing.assert_allclose(cost.expected_counts(), exact, rtol=1e-5)


def test_binned_nll_includes_empty_bins():
    result = fk.fit(build_uniform_model(6), fk.Histogram([0, 1, 2, 0, 5, 4], range(7)))
    assert_fitted(result, "n", 12, 3.46410)
    assert result.minimum == pytest.approx(13.3218, abs=1e-4)
    assert np.square(compute_residuals(result.cost, result)).sum() == pytest.approx(result.minimum)
    assert result.cost.measurements == result.entries == 6
    quality = result.goodness_of_fit()
    assert (quality.statistic, quality.ndf) == (pytest.approx(13.3218, abs=1e-4), 5)


def test_multinomial_cost_equals_likelihood_ratio():
    counts, edges = np.array([7, 0, 3, 1]), np.array([0, 1, 1.5, 3, 6])
    cost = fk.BinnedNLL(fk.Exponential(fk.Observable("x", 0, 6), fk.Parameter("c", -0.5)), (counts, edges))
    probabilities = np.diff(stats.truncexpon(3, scale=2).cdf(edges))
    ratio = stats.multinomial(11, probabilities).logpmf(counts) - stats.multinomial(11, counts / 11).logpmf(
        counts
    )
    assert cost() == pytest.approx(-2 * ratio, rel=1e-12)


def test_binned_nll_avoids_underflow_in_tail():
    mean = fk.Parameter("mean", 0.0)
    cost = fk.BinnedNLL(fk.Gaussian(fk.Observable("x", -200, 200), mean, 1), ([3, 0, 1], [-200, 1, 100, 200]))

    def compute_exact_cost(m):
        return 2 * (3 * mpmath.log(3 / (4 * mpmath.ncdf(1 - m))) - mpmath.log(4 * mpmath.ncdf(m - 100)))

    assert cost() == pytest.approx(float(compute_exact_cost(0)), rel=1e-12)
    assert cost.gradient()[0] == pytest.approx(float(mpmath.diff(compute_exact_cost, 0)), rel=1e-10)
    assert cost.hessian()[0, 0] == pytest.approx(float(mpmath.diff(compute_exact_cost, 0, 2)), rel=1e-7)


def test_binned_fit_rejects_range_between_edges():
    histogram = fk.Histogram([10, 30, 20], [0, 1, 3, 7])
    with pytest.raises(InputError, match="nearest edges are 0 and 1"):
        fk.fit(build_uniform_model(7), histogram, ranges=[(0.5, 4)])
    with pytest.raises(InputError, match="nearest edges are 3 and 7"):
        fk.fit(build_uniform_model(4), histogram)


def test_binned_yield_refers_to_full_range():
    result = fk.fit(
        build_uniform_model(10), fk.Histogram([20, 999, 40], [0, 2, 6, 10]), ranges=[(0, 2), (6, 10)]
    )
    assert_fitted(result, "n", 100, 12.9099)
    assert (result.entries, result.excluded) == (2, 999)
    np.testing.assert_allclose(result.cost.expected_counts(at=result), [20, 40, 40])
    assert_fitted(fk.fit(build_uniform_model(10), fk.Histogram([20, 40], [0, 2, 6])), "n", 100, 12.9099)


def test_binned_fit_normalises_windows_jointly():
    model = fk.Exponential(fk.Observable("x", 0, 10), fk.Parameter("c", 0.0))
    result = fk.fit(model, fk.Histogram([30, 5, 10], [0, 2, 8, 10]), ranges=[(0, 2), (8, 10), (0, 2)])
    assert_fitted(result, "c", -math.log(3) / 8, math.sqrt(1 / 30 + 1 / 10) / 8)


def test_binned_fit_reports_nonempty_bin_with_zero_expectation():
    x = fk.Observable("x", 0, 3)
    model = fk.Parameter("n", 5) * fk.Generic(np.where(x < 2, 1, 0), x)
    with pytest.raises(DomainError, match=r"bin 2 .* at \[2, 3\] has the content 3"):
        fk.fit(model, fk.Histogram([5, 5, 3], range(4)))
    assert_fitted(fk.fit(model, fk.Histogram([5, 5, 0], range(4))), "n", 10, 3.16228)


def test_empty_histogram_constrains_yield_only():
    result = fk.fit(build_uniform_model(2), fk.Histogram([0, 0], [0, 1, 2]))
    assert result.valid
    assert result.values["n"] == 0
    assert result.minos("n").upper == pytest.approx(0.5)
    with pytest.raises(InputError, match="sum to 0"):
        fk.BinnedNLL(fk.Uniform(fk.Observable("x", 0, 2)), fk.Histogram([0, 0], [0, 1, 2]))


@pytest.mark.parametrize(
    ("sums", "squares", "value", "error"),
    [([1, 2, 3], [0.01, 0.02, 0.03], 6, 0.244949), ([10, -2, 7], [20, 6, 14], 15, 6.32456)],
)
def test_binned_fit_propagates_weight_variances(sums, squares, value, error):
    assert_fitted(fk.fit(build_uniform_model(3), fk.Histogram(sums, range(4), squares)), "n", value, error)


def test_binned_fit_is_invariant_under_common_weight():
    x, mean = fk.Observable("x", -5, 5), fk.Parameter("mean", 0.0)
    model = fk.Gaussian(x, mean, 1).constrained(fk.Constraint(mean, 0.3, 0.1))
    edges = np.linspace(-5, 5, 21)
    unweighted = fk.Histogram(100 * np.diff(stats.norm.cdf(edges)), edges)
    first = fk.fit(model, unweighted)
    second = fk.fit(model, fk.Histogram(1e3 * unweighted.counts, unweighted.edges, 1e6 * unweighted.counts))
    assert second.values["mean"] == pytest.approx(first.values["mean"], rel=1e-6)
    assert second.errors["mean"] == pytest.approx(first.errors["mean"], rel=0.01)
    assert first.errors["mean"] == pytest.approx(math.sqrt(1 / 200), rel=0.02)
    np.testing.assert_allclose(
        compute_residuals(second.cost, second), compute_residuals(first.cost, first), atol=1e-5
    )


def test_binned_nll_rejects_invalid_bin_contents():
    with pytest.raises(InputError, match=r"bin 1 .* variance of 0"):
        fk.BinnedNLL(build_uniform_model(2), fk.Histogram([1, 2], range(3), [1, 0]))
    with pytest.raises(InputError, match=r"bin 1 .* negative count"):
        fk.BinnedNLL(build_uniform_model(2), fk.Histogram([1, -2], range(3)))


def test_binned_nll_rejects_conditional_model_and_accepts_joint_model():
    x, s = fk.Observable("x", -20, 20), fk.Observable("s", 1, 2)
    model, edges = 100 * fk.Gaussian(x, fk.Parameter("mean"), s), [-20, 1, 20]
    with pytest.raises(InputError, match=r"conditional on s.* PDF for s.*\.projection\(x\)"):
        fk.BinnedNLL(model, ([1, 2], edges))
    joint = model * fk.Template(s, ([7], [1, 2]), exact=True)
    lower_count = 100 * float(mpmath.quad(lambda width: mpmath.ncdf(1 / width), [1, 2]))
    for cost in (
        fk.BinnedNLL(joint.projection(x), ([1, 2], edges)),
        fk.BinnedNLL(joint, fk.Histogram([[1], [2]], [edges, [1, 2]], names=[x, s])),
    ):
        np.testing.assert_allclose(
            cost.expected_counts().ravel(), [lower_count, 100 - lower_count], rtol=1e-6
        )


@pytest.mark.parametrize("edges", [np.arange(-0.5, 31), np.arange(32), np.arange(-0.25, 30.5, 0.5)])
def test_discrete_model_sums_integers_per_bin(edges):
    n = fk.Observable("n", 0, 30)
    values = np.random.default_rng(1).poisson(3.0, 200)
    result = fk.fit(fk.Poisson(n, fk.Parameter("rate", 2.0)), np.histogram(values, edges))
    assert_fitted(result, "rate", values.mean(), math.sqrt(values.mean() / 200))
    assert result.entries == 31


def test_discrete_range_rejects_split_bin():
    model = 100 * fk.Poisson(fk.Observable("n", 0, None), fk.Parameter("rate", 3.0))
    histogram = fk.Histogram([20, 40, 30], [0, 2, 4, 6])
    cumulative = stats.poisson(3).cdf([-1, 1, 3, 6])
    np.testing.assert_allclose(fk.BinnedNLL(model, histogram).expected_counts(), 100 * np.diff(cumulative))
    assert fk.BinnedNLL(model, histogram, ranges=[(0, 3)]).rows == 2
    with pytest.raises(InputError, match="values 2 to 3"):
        fk.BinnedNLL(model, histogram, ranges=[(0, 2)])


@pytest.mark.parametrize("weighted", [False, True])
def test_binned_fit_converges_to_unbinned_fit(weighted):
    x, model = build_peak_model()
    weights = np.random.default_rng(2).uniform(-0.2, 2.2, 1000) if weighted else None
    data = fk.Dataset({"x": model.sample(1000, seed=3)["x"]}, weights=weights)
    unbinned = fk.fit(model, data)
    for bins, tolerance in [(50, 0.3), (500, 0.03), (20_000, 0.001)]:
        binned = fk.fit(model, data.binned(x, bins))
        for name, error in unbinned.errors.items():
            expected_value = pytest.approx(unbinned.values[name], abs=tolerance * error)
            assert binned.values[name] == expected_value
            assert binned.errors[name] == pytest.approx(error, rel=tolerance)


@pytest.mark.parametrize("weights", ["none", "positive", "both signs"])
def test_binned_fit_gives_normal_pulls_and_uniform_p_values(weights):
    x, model = build_peak_model(1000, 3000)
    rng, pulls, p_values = np.random.default_rng(4), [], []
    weight_half_width = {"none": 0, "positive": 0.9, "both signs": 2}[weights]
    for _ in range(200):
        events = model.sample(seed=rng)["x"]
        data = fk.Dataset(
            {"x": events}, weights=rng.uniform(1 - weight_half_width, 1 + weight_half_width, len(events))
        )
        result = fk.fit(model, data.binned(x, 20))
        pulls.append([(result.values[p] - p.value) / result.errors[p] for p in model.parameters])
        p_values.append(stats.chi2(15).sf(np.square(compute_residuals(result.cost, result)).sum()))
    assert stats.kstest(p_values, "uniform").pvalue > 0.01
    np.testing.assert_allclose(np.std(pulls, axis=0), 1, atol=0.15)
    np.testing.assert_allclose(np.mean(pulls, axis=0), 0, atol=0.25)


def test_binned_asimov_data_reproduce_truth_and_fisher_information():
    x, model = build_peak_model()
    cost = fk.BinnedNLL(model, model.sample(seed=1).binned(x, 30))
    asimov = cost.remeasured(None, None)
    assert asimov() == pytest.approx(0, abs=1e-12)
    np.testing.assert_allclose(asimov.data.counts, cost.expected_counts())
    information = cost.compute_expected_hessian(cost.own_parameters, resolve_values(cost.own_parameters))
    np.testing.assert_allclose(information, asimov.hessian(), rtol=1e-8)


def test_binned_toys_reproduce_bin_variances():
    rng = np.random.default_rng(5)
    weighted = fk.BinnedNLL(build_uniform_model(3, 15), fk.Histogram([5, 5, 5], range(4), [2, 6, 300]))
    toy_counts = np.array([weighted.remeasured(None, rng).data.counts for _ in range(2000)])
    np.testing.assert_allclose(toy_counts.var(axis=0), [2, 6, 300], rtol=0.15)
    np.testing.assert_allclose((toy_counts.mean(axis=0) - 5) / np.sqrt([2, 6, 300]), 0, atol=0.1)
    shape = fk.BinnedNLL(fk.Uniform(fk.Observable("x", 0, 3)), fk.Histogram([1, 2, 9], range(4)))
    assert {shape.remeasured(None, rng).data.counts.sum() for _ in range(10)} == {12}


def test_binned_toys_exclude_constraints_and_validate_domain():
    x, model = build_peak_model()
    constraint = fk.Constraint(model.parameters[0], 5.2, 0.1)
    cost = fk.BinnedNLL(model.constrained(constraint), model.sample(seed=1).binned(x, 10))
    assert sum(term.remeasured(None, None) for term in cost.terms)() == pytest.approx(0)
    with pytest.raises(DomainError, match="sigma"):
        cost.remeasured({"sigma": -1}, None)


def test_binned_cost_supports_pickling():
    x, model = build_peak_model()
    cost = fk.BinnedNLL(model, model.sample(seed=1).binned(x, 10), ranges=[(0, 3), (4, 10)])
    result = fk.fit(cost)
    restored = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(result)))).cost
    assert restored() == pytest.approx(cost(), rel=1e-12)
    assert fk.fit(restored).minimum == pytest.approx(result.minimum, abs=1e-8)


def test_binned_nll_matches_mixed_axes_by_name():
    x, y, n = fk.Observable("x", -3, 3), fk.Observable("y", 0, 4), fk.Observable("n", 0, 5)
    model = 500 * (
        fk.Gaussian(x, fk.Parameter("mean"), 1)
        * fk.Exponential(y, -1)
        * fk.Poisson(n, fk.Parameter("rate", 2))
    )
    edges = [np.arange(-0.5, 6), np.array([-3, -1, 0.5, 3]), np.array([0, 1, 4])]
    cumulative = [stats.poisson(2).cdf, stats.norm.cdf, stats.expon.cdf]
    probabilities = [np.diff(cdf(e)) / np.ptp(cdf(e)) for cdf, e in zip(cumulative, edges, strict=True)]
    counts = 500 * np.einsum("i,j,k", *probabilities)
    cost = fk.BinnedNLL(
        model, fk.Histogram(counts, edges, names=[n, x, y]), ranges=[{"x": (-1, 3)}, {"y": (0, 1)}]
    )
    np.testing.assert_allclose(cost.expected_counts(), counts.transpose(1, 2, 0))
    assert cost.rows == 30
    assert dict(fk.fit(cost, start={"mean": 1, "rate": 1}).values) == pytest.approx(
        {"mean": 0, "rate": 2}, abs=1e-6
    )


def test_binned_nll_integrates_correlated_observables_jointly():
    x, y = fk.Observable("x", 0, 1), fk.Observable("y", 0, 1)
    model = fk.Generic(1 + fk.Parameter("a", 1.0) * x * y, [x, y])
    corners = np.outer([0.125, 0.375], [0.125, 0.375])
    result = fk.fit(model, fk.Histogram(1000 * (0.25 + 3 * corners), [[0, 0.5, 1]] * 2, names=[x, y]))
    assert result.values["a"] == pytest.approx(3)


@pytest.mark.parametrize("extended", [True, False])
def test_binned_subsample_approximates_full_cost(extended):
    x, model = build_peak_model(3e4, 7e4)
    model = model if extended else fk.Mixture(model.pdfs, [0.3])
    cost = fk.BinnedNLL(model, model.sample(100_000, seed=1).binned(x, 20_000)).remeasured(None, None)
    assert cost.thinned(8).thinned(4).rows == 625
    assert cost.thinned(8).thinned(4)(at={"mean": 5.5}) == pytest.approx(cost(at={"mean": 5.5}), rel=0.02)
