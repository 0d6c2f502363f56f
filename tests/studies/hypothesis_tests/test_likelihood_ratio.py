import math

import numpy as np
import pytest
from scipy import stats

import fitkit as fk

X = fk.Observable("x", 0, 1)


def test_likelihood_ratio_matches_chi2_and_toys():
    a, b, c = (fk.Parameter(name) for name in "abc")
    x, y = np.linspace(0, 1, 9), np.array([0.1, 0.9, -0.4, 0.3, 1.2, 0.2, 1.9, 1.1, 1.6])
    points = fk.Points(x, y, 0.7)
    full, constant = fk.fit(a + b * X + c * X**2, points), fk.fit(a + 0 * X, points)
    delta_cost = (np.square(y - y.mean()).sum() - np.polyfit(x, y, 2, full=True)[1][0]) / 0.49
    for null in (constant, {"b": 0, "c": 0}):
        test = fk.likelihood_ratio_test(full, null)
        assert (test.statistic, test.ndf, test.p_value) == pytest.approx(
            (delta_cost, 2, math.exp(-delta_cost / 2))
        )
        toys = fk.likelihood_ratio_test(full, null, method="toys", toys=300)
        assert abs(toys.p_value - test.p_value) < 3 * toys.p_error
    with pytest.raises(fk.InputError, match="fewer free parameters"):
        fk.likelihood_ratio_test(constant, full)


def test_likelihood_ratio_uses_f_test_for_points_without_errors():
    x, y = np.linspace(0, 1, 6), [0.1, 0.9, -0.4, 0.3, 1.2, 1.6]
    result = fk.fit(fk.Parameter("a") + fk.Parameter("b") * X, fk.Points(x, y))
    assert fk.likelihood_ratio_test(result, {"b": 0}).p_value == pytest.approx(stats.linregress(x, y).pvalue)


def test_likelihood_ratio_halves_p_value_at_parameter_limit():
    a, b = fk.Parameter("a", 1, (0, None)), fk.Parameter("b")
    result = fk.fit(fk.Constraint([a, b], [2, 0], [1, 1]))
    assert fk.likelihood_ratio_test(result, {"a": 0}).z == pytest.approx(2)
    with pytest.raises(fk.FitError, match="at a limit"):
        fk.likelihood_ratio_test(result, {"a": 0, "b": 1})


def test_likelihood_ratio_accepts_null_model_with_constant():
    y, mean = fk.Observable("y", -50, 50), fk.Parameter("mean")
    values = np.random.default_rng(1).normal(0, 1.3, 50)
    full, null = (fk.fit(fk.Gaussian(y, mean, sigma), values) for sigma in (fk.Parameter("sigma", 1), 1))
    delta_cost = 50 * (values.var() - 1 - math.log(values.var()))
    assert fk.likelihood_ratio_test(full, null).p_value == pytest.approx(stats.chi2.sf(delta_cost, 1))


def test_likelihood_ratio_accepts_background_only_model():
    background, efficiency = fk.Parameter("b", 300) * fk.Uniform(X), fk.Parameter("efficiency", 1)
    signal = fk.Parameter("s", 30, (0, None)) * efficiency * fk.Gaussian(X, 0.5, 0.05)
    model = (signal + background).constrained(fk.Constraint(efficiency, 1, 0.1))
    data = model.sample(seed=1)
    result = fk.fit(model, data)
    test = fk.likelihood_ratio_test(result, fk.fit(background, data))
    assert test.ndf == 1 and test.z == pytest.approx(math.sqrt(test.statistic)) and test.z > 2
    with pytest.raises(fk.InputError, match="yields to both"):
        fk.likelihood_ratio_test(result, fk.fit(fk.Exponential(X, fk.Parameter("slope")), data))


@pytest.mark.parametrize("method", ["asymptotic", "toys"])
def test_likelihood_ratio_rejects_unidentified_peak_mean(method):
    background = fk.Parameter("b", 300) * fk.Uniform(X)
    model = fk.Parameter("s", 30) * fk.Gaussian(X, fk.Parameter("mean", 0.5, (0.1, 0.9)), 0.02) + background
    data = model.sample(seed=1)
    with pytest.raises(fk.FitError, match=r"\['mean'\] are unidentified at s = 0"):
        fk.likelihood_ratio_test(fk.fit(model, data), fk.fit(background, data), method=method)


@pytest.mark.parametrize("low", [0, None])
def test_goodness_of_fit_statistic_on_open_range_matches_scipy(low):
    t, values = fk.Observable("t", low, None), np.random.default_rng(3).exponential(2, 80)
    if low is None:
        model = fk.Gaussian(t, fk.Parameter("mean", 2), fk.Parameter("sigma", 2))
        distribution = stats.norm(values.mean(), values.std())
    else:
        model, distribution = fk.Exponential(t, fk.Parameter("slope", -0.4)), stats.expon(0, values.mean())
    cdf = distribution.cdf(np.sort(values))
    expected = -80 - np.arange(1, 160, 2) @ (np.log(cdf) + np.log1p(-cdf[::-1])) / 80
    assert fk.goodness_of_fit(fk.fit(model, values), toys=20).statistic == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("high", [60, None])
def test_limit_from_poisson_count_is_exact_on_open_range(high):
    model = fk.Poisson(fk.Observable("n", 0, high), fk.Parameter("s", 1) + 2)
    limit = fk.upper_limit(fk.fit(model, fk.Dataset({"n": [3]})), "s")
    assert limit.method == "exact"
    assert stats.poisson.cdf(3, limit.observed + 2) / stats.poisson.cdf(3, 2) == pytest.approx(0.05, rel=1e-4)


def test_likelihood_ratio_recovers_from_infeasible_start():
    """At a = 2 the density 1 + a x + b x² is negative for the fitted b, but not for b > 1."""
    x = fk.Observable("x", -1, 1)
    values = np.random.default_rng(6).uniform(-1, 1, 40)
    result = fk.fit(fk.Generic(1 + fk.Parameter("a", 0.1) * x + fk.Parameter("b", 0.1) * x**2, x), values)
    b = np.linspace(1.0001, 30, 30_000)[:, None]
    costs = -2 * np.log((1 + 2 * values + b * values**2) / (2 + 2 * b / 3)).sum(axis=1)
    expected = costs.min() - result.minimum
    assert fk.likelihood_ratio_test(result, {"a": 2}).statistic == pytest.approx(expected, abs=1e-3)
    assert result.profile("a", [2]).rise[0] == pytest.approx(expected, abs=1e-3)
