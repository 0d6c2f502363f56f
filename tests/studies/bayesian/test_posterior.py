import math
import pickle

import numpy as np
import pytest
from scipy import stats

import fitkit as fk


def fit_three_events():
    return fk.fit(fk.Parameter("n", 1) * fk.Uniform(fk.Observable("x", 0, 1)), [0.2, 0.5, 0.7])


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        (None, stats.gamma(4)),
        (lambda n: n**-0.5, stats.gamma(3.5)),
        (stats.gamma(3, scale=0.5), stats.gamma(6, scale=1 / 3)),
    ],
)
def test_poisson_posterior_matches_gamma_distribution(prior, expected):
    posterior = fk.posterior(fit_three_events(), prior and {"n": prior})
    assert (posterior.values["n"], posterior.errors["n"]) == pytest.approx(
        (expected.mean(), expected.std()), rel=1e-5
    )
    assert posterior.mode["n"] == pytest.approx(expected.mean() - expected.var() / expected.mean(), rel=1e-5)
    assert posterior.interval("n", 0.9) == pytest.approx(expected.interval(0.9), rel=1e-4)
    low, high = posterior.interval("n", shortest=True)
    assert expected.pdf(low) == pytest.approx(expected.pdf(high), rel=2e-3)


def test_posterior_resolves_narrow_distant_prior():
    result = fk.fit(fk.Constraint(fk.Parameter("a"), 0, 1))
    box = fk.posterior(result, {"a": stats.uniform(5, 0.01)})
    assert box.values["a"] == pytest.approx(stats.truncnorm(5, 5.01).mean(), abs=1e-6)
    narrow = fk.posterior(result, {"a": stats.norm(7, 1e-3)})
    assert narrow.errors["a"] == pytest.approx(1e-3, rel=1e-4)


def test_posterior_quantile_matches_zero_count_limit():
    model = (fk.Parameter("s", 1, (0, None)) + 3) * fk.Uniform(fk.Observable("x", 0, 1))
    posterior = fk.posterior(fk.fit(model, fk.Dataset({"x": []})))
    assert posterior.marginals["s"].quantile(0.95) == pytest.approx(-math.log(0.05), rel=1e-4)


def test_gaussian_mean_posterior_matches_student_distribution():
    values = np.random.default_rng(1).normal(3, 2, 9)
    model = fk.Gaussian(
        fk.Observable("x", -1e6, 1e6), fk.Parameter("mean"), fk.Parameter("sigma", 1, (0, 1e3))
    )
    posterior = fk.posterior(fk.fit(model, values), {"sigma": lambda sigma: 1 / sigma})
    student = stats.t(8, values.mean(), stats.sem(values))
    assert posterior.interval("mean", 0.95) == pytest.approx(student.interval(0.95), rel=1e-3)
    assert posterior.errors["mean"] == pytest.approx(student.std(), rel=1e-3)


def test_posterior_resolves_strong_correlation():
    x, a, b = fk.Observable("x"), fk.Parameter("a"), fk.Parameter("b")
    result = fk.fit(a + b * x, fk.Points([100, 101, 102], [1, 2, 2.5], 0.5))
    posterior, design = fk.posterior(result), np.array([[1, 100], [1, 101], [1, 102]]) / 0.5
    np.testing.assert_allclose(posterior.covariance.matrix, np.linalg.inv(design.T @ design), rtol=1e-3)
    assert posterior.mode["b"] == pytest.approx(0.75) and posterior.values["b"] == pytest.approx(
        0.75, abs=1e-4
    )
    max_density = math.sqrt(np.linalg.det(design.T @ design)) / (2 * math.pi)
    assert posterior.grid(3)[2][1, 1] == pytest.approx(max_density, rel=5e-3)


def test_posterior_rejects_divergent_integral_and_three_parameters():
    a = fk.Parameter("a")
    with pytest.raises(fk.FitError, match="'a' goes to infinity"):
        fk.posterior(fk.fit(fk.Constraint(np.arctan(a), 0, 1)))
    with pytest.raises(fk.InputError, match="emcee"):
        fk.posterior(fk.fit(fk.Constraint([a, fk.Parameter("b"), fk.Parameter("c")], [0] * 3, [1] * 3)))


def test_log_probability_supports_pickling_and_walkers():
    log_probability = pickle.loads(pickle.dumps(fk.LogProbability(fit_three_events(), {"n": stats.expon()})))
    assert log_probability([2.0]) - log_probability([1.0]) == pytest.approx(3 * math.log(2) - 2)
    assert log_probability([-1.0]) == -math.inf
    walkers = log_probability.walkers(8, seed=1)
    assert walkers.shape == (8, 1) and len(set(walkers.flat)) == 8


@pytest.mark.parametrize("limits", [None, (-20, 20)])
def test_posterior_covers_both_signs_of_squared_coupling(limits):
    result = fk.fit(fk.Constraint(fk.Parameter("g", 9, limits) ** 2, 100, 1))
    posterior = fk.posterior(result)
    assert (posterior.values["g"], posterior.errors["g"], posterior.mode["g"]) == pytest.approx(
        (0, 10, 10), abs=1e-3
    )
    # The prior makes the negative mode e times as probable as the positive mode.
    asymmetric = fk.posterior(result, {"g": stats.norm(-5, 10)})
    assert (asymmetric.values["g"], asymmetric.mode["g"]) == pytest.approx(
        (-10 * math.tanh(0.5), -10), abs=2e-3
    )


def test_posterior_covers_two_correlated_modes():
    g, b = fk.Parameter("g", 12), fk.Parameter("b")
    posterior = fk.posterior(fk.fit(fk.Constraint([(g - 3) ** 2 + b, b], [100, 0], [0.2, 2])))
    assert dict(posterior.values) == pytest.approx({"g": 3, "b": 0.02}, abs=2e-3)
    assert dict(posterior.errors) == pytest.approx({"g": 10, "b": 2}, rel=1e-3)


def test_posterior_rejects_unbounded_periodic_parameter():
    with pytest.raises(fk.FitError, match="more than 8 peaks"):
        fk.posterior(fk.fit(fk.Constraint(np.cos(fk.Parameter("phase", 1)), 0.5, 0.02)))


def test_posterior_marginalises_unknown_residual_std():
    values = np.random.default_rng(1).normal(3, 2, 5)
    posterior = fk.posterior(fk.fit(fk.Parameter("a") + 0 * fk.Observable("x"), fk.Points(range(5), values)))
    assert posterior.interval("a", 0.9) == pytest.approx(
        stats.t.interval(0.9, 4, values.mean(), stats.sem(values)), rel=1e-4
    )
