import math

import numpy as np
import pytest
from scipy import integrate, stats

import fitkit as fk

x, error = fk.Observable("x", -20, 20), fk.Observable("error", 0.5, 2)


def compute_expected_hessian(cost):
    return cost.compute_expected_hessian(
        cost.own_parameters, np.array([p.value for p in cost.own_parameters])
    )


def test_extended_sideband_toys_have_poisson_size():
    n = fk.Parameter("n", 200)
    model = (n * fk.Uniform(x)).constrained(fk.Constraint(n, 200, 10))
    cost, rng = fk.ExtendedNLL(model, [15.0], ranges=[(-20, -10), (10, 20)]), np.random.default_rng(1)
    toys = [cost.remeasured(None, rng) for _ in range(500)]
    sizes = np.array([toy.rows for toy in toys])
    assert (sizes.mean(), sizes.var()) == (pytest.approx(100, abs=1.5), pytest.approx(100, abs=20))
    assert all(np.abs(toy.data["x"]).min() >= 10 and toy.terms == (toy,) for toy in toys)
    assert fk.fit(toys[0]).values["n"] == pytest.approx(2 * sizes[0])
    assert cost.rows == 1 and cost.remeasured({"n": 0}, rng).rows == 0


def test_nonextended_toys_preserve_event_count_and_conditions():
    errors = np.linspace(0.5, 2, 2000)
    data, rng = {"x": np.full(2000, 2.0), "error": errors}, np.random.default_rng(1)
    toy = fk.NLL(fk.Gaussian(x, 0, error), data, ranges=(1, 20)).remeasured(None, rng)
    assert (toy.data["error"] == errors).all()
    assert (
        stats.kstest(stats.norm.sf(toy.data["x"] / errors) / stats.norm.sf(1 / errors), "uniform").pvalue
        > 1e-3
    )
    toy = fk.NLL(fk.Gaussian(x, 0, 1), data, ranges=(1, 20)).remeasured(None, rng)
    assert toy.rows == 2000 and stats.kstest(toy.data["x"], stats.truncnorm(1, 20).cdf).pvalue > 1e-3
    toy = fk.ExtendedNLL(500 * fk.Gaussian(x, 0, error), data).remeasured(None, rng)
    assert 400 < toy.rows < 600 and np.isin(toy.data["error"], errors).all()


def test_unbinned_asimov_fit_reproduces_truth_and_errors():
    n, mean, sigma = fk.Parameter("n", 5), fk.Parameter("mean", 0), fk.Parameter("sigma", 1)
    cost = fk.ExtendedNLL(n * fk.Gaussian(x, mean, sigma), [0.0])
    result = fk.fit(cost.remeasured({"n": 400, "mean": 1, "sigma": 2}, None))
    assert not result.is_weighted
    assert list(result.values.values()) == pytest.approx([400, 1, 2], rel=1e-7)
    assert list(result.errors.values()) == pytest.approx([20, 0.1, 2 / math.sqrt(800)], rel=1e-6)


def test_asimov_data_resolve_component_with_zero_yield():
    peak, s = stats.norm(3.3, 0.02), fk.Parameter("s", 0)
    cost = fk.ExtendedNLL(s * fk.Generic(fk.Function(peak.pdf, x), x) + 400 * fk.Uniform(x), [0.0])
    delta_cost = 2 * 5 - 20 * integrate.quad(lambda v: math.log1p(0.5 * peak.pdf(v)), 3, 3.6, points=[3.3])[0]
    asimov = cost.remeasured(None, None)
    assert asimov(at={"s": 5}) - asimov() == pytest.approx(delta_cost, rel=1e-7)


def test_expected_hessian_matches_fisher_information():
    mean, rate, tau = fk.Parameter("mean", 1), fk.Parameter("rate", 4), fk.Parameter("tau", 2)
    t, n = fk.Observable("t", 0, 100), fk.Observable("n", 0)
    errors = np.linspace(0.5, 2, 10_000)
    cases = [
        (fk.Gaussian(x, mean, error), {"x": 0 * errors, "error": errors}, [np.sum(errors**-2.0)]),
        (fk.Gaussian(x, mean, error) * fk.Uniform(error), {"x": [0], "error": [1]}, [1]),
        (fk.Gaussian(x, mean, 2) * fk.Exponential(t, -1 / tau), {"x": [0], "t": [1]}, [1 / 4, 1 / 4]),
        (fk.Poisson(n, rate), [1, 2, 3], [3 / 4]),
        (fk.Poisson(n, rate) * fk.Gaussian(x, mean, 1), {"n": [1], "x": [1]}, [1, 1 / 4]),
        (fk.Generic(np.exp(-abs(x - mean) / 0.5), x), [0.0], [4]),
    ]
    for model, data, information in cases:
        assert compute_expected_hessian(fk.NLL(model, data)) == pytest.approx(
            2 * np.diag(information), 1e-3, 1e-7
        )
    sidebands = fk.ExtendedNLL(rate * fk.Uniform(x), [15.0], ranges=[(-20, -10), (10, 20)])
    assert compute_expected_hessian(sidebands)[0, 0] == pytest.approx(2 * 0.5 / 4)


def test_weighted_cost_rejects_toy_generation():
    cost = fk.NLL(fk.Gaussian(x, fk.Parameter("mean"), 1), fk.Dataset({"x": [1, 2]}, weights=[1, 2]))
    with pytest.raises(fk.FitError, match="weighted"):
        cost.remeasured(None, np.random.default_rng(1))
    assert compute_expected_hessian(cost)[0, 0] == pytest.approx(6)
