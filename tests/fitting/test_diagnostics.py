"""The validity and status message of fits without a regular minimum."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fitkit as fk
from fitkit.costs.traits import TermTraits

wide_x, t = fk.Observable("x", -50, 50), fk.Observable("t")


def build_chi2(quantity, values, error=1.0):
    return fk.Chi2(quantity, fk.Points(np.arange(len(values)), values, error=error))


@pytest.mark.parametrize("combine", [np.add, np.multiply, lambda a, b: a * np.exp(b)])
@pytest.mark.parametrize("build_cost", [build_chi2, lambda a, v: fk.NLL(fk.Gaussian(wide_x, a, 1), v)])
def test_fit_reports_degenerate_parameters(build_cost, combine):
    a, b, c = fk.Parameter("a", 1), fk.Parameter("b", 0.5), fk.Parameter("c")
    result = fk.fit(build_cost(combine(a, b), [2, 3, 4]) + build_chi2(c, [1], 2))
    assert not result.valid and "'a' and 'b' cannot be told apart" in result.message
    assert_allclose(result.covariance.errors, [np.nan, np.nan, 2])


def test_fit_reports_unused_parameter():
    result = fk.fit(build_chi2(fk.Parameter("a") + 0 * fk.Parameter("unused"), [2, 3, 4]))
    assert not result.valid and "does not depend on 'unused'" in result.message
    assert np.isnan(result.errors["unused"])


@pytest.mark.parametrize("formula", [lambda a: -a, lambda a: -(a**2), lambda a: np.exp(-a), lambda a: a**3])
def test_fit_is_invalid_without_minimum(formula):
    assert not fk.fit(fk.CustomCost(formula(fk.Parameter("a", 1)))).valid


def test_fit_is_invalid_without_data_in_range():
    result = fk.fit(fk.Gaussian(wide_x, fk.Parameter("m"), 1), [100, 200])
    assert not result.valid and "no data in the range" in result.message


@pytest.mark.parametrize("start", [0, 2, 5.3])
def test_python_function_converges_on_kink(start):
    result = fk.fit(fk.CustomCost(lambda a: abs(a - 2), [fk.Parameter("a", start)]))
    assert result.message == "Converged."
    assert result.errors["a"] == pytest.approx(1, rel=0.1)
    assert result.minos("a").ends == pytest.approx((1, 3), abs=1e-4)


def test_python_function_error_averages_over_kinks():
    values = np.random.default_rng(4).laplace(1, 2, 2001)
    result = fk.fit(fk.CustomCost(lambda m: np.abs(values - m).sum(), [fk.Parameter("m", 0.3)]))
    assert result.values["m"] == pytest.approx(np.median(values), abs=1e-3)
    assert result.errors["m"] == pytest.approx(2 / 2001**0.5, rel=0.2)


def test_smooth_nonquadratic_python_function_keeps_hessian():
    result = fk.fit(fk.CustomCost(lambda rate: 2 * (rate - np.log(rate)), [fk.Parameter("rate", 2)]))
    assert result.errors["rate"] == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize(
    ("seed", "sigma"),
    [
        (1, fk.Parameter("sigma", 0.3)),
        (2, fk.Parameter("sigma", 0.3)),
        (2, fk.Parameter("sigma", 0.3, (0.01, 2))),
        (2, 0.05),
    ],
)
def test_fit_reports_plateau_for_peak_inside_one_bin(seed, sigma):
    x, counts = fk.Observable("x", 0, 10), np.random.default_rng(seed).poisson(100 + 500 * np.eye(10)[5])
    peak = fk.Parameter("n", 400) * fk.Gaussian(x, fk.Parameter("mean", 5.4), sigma)
    result = fk.fit(peak + fk.Parameter("b", 900) * fk.Uniform(x), fk.Histogram(counts, np.arange(11)))
    assert not result.valid and "flat in" in result.message and "finer bins" in result.message
    assert np.isnan(result.errors["mean"]) and not result.at_limit
    assert result.values["n"] + result.values["b"] == pytest.approx(counts.sum())


def fit_step(start, times, values, error):
    curve = np.where(t < fk.Parameter("edge", start), fk.Parameter("before"), fk.Parameter("after", 1))
    return fk.fit(curve, fk.Points(times, values, error=error))


@pytest.mark.parametrize("start", [2, 5.1, 6.1])
def test_step_position_has_minos_interval_without_error(start):
    times = np.linspace(0, 10, 41)
    values = np.where(times < 6.1, 1, 3) + np.random.default_rng(1).normal(0, 0.2, 41)
    result = fit_step(start, times, values, 0.2)
    assert not result.valid and "flat in 'edge'" in result.message and "MINOS" in result.message
    assert (result.values["after"], result.errors["after"]) == pytest.approx((values[25:].mean(), 0.2 / 4))
    assert result.minos("edge").ends == pytest.approx((6, 6.25), abs=1e-5)


def test_fit_is_invalid_for_low_significance_step():
    times = np.linspace(0, 10, 2001)
    result = fit_step(5, times, np.where(times < 6.1, 1, 1.3) + np.random.default_rng(2).normal(size=2001), 1)
    assert not result.valid and result.values["edge"] == pytest.approx(6.1, abs=0.3)


def test_saved_result_keeps_status_message(tmp_path):
    result = fk.fit(fk.CustomCost(np.exp(-fk.Parameter("a", 1))))
    fk.save(tmp_path / "fit.json", result=result)
    assert "flat in 'a'" in fk.load(tmp_path / "fit.json")["result"].message


def test_fit_detects_implicit_bound_of_square_root():
    a, b = fk.Parameter("a", 1), fk.Parameter("b")
    result = fk.fit(np.sqrt(a) * t + b, fk.Points([1, 2, 3], [3, 2, 1], error=1))
    assert result.valid and result.at_limit == ("a",) and "boundary" in result.message
    assert (result.values[b], result.errors[b]) == pytest.approx((2, 3**-0.5))
    assert result.cost(at=result) == pytest.approx(2)
    assert result.minos(a).ends == pytest.approx((0, (1.5**0.5 - 1) ** 2), abs=1e-5)


def test_fit_is_invalid_on_coupled_implicit_bound():
    a, b = fk.Parameter("a", 3), fk.Parameter("b", 1)
    result = fk.fit(fk.CustomCost(np.sqrt(a - b) + (a - 1) ** 2 + (b - 2) ** 2))
    assert not result.valid and "values of 'a' and 'b' at which the cost is undefined" in result.message


def test_fit_releases_inactive_implicit_bound(monkeypatch):
    monkeypatch.setattr(fk.KalmanNLL, "traits", TermTraits(row_count=500))  # Removes the declared domain.
    rng = np.random.default_rng(0)
    readings = 1e-9 * (np.cumsum(rng.normal(0, 0.5, 500)) + rng.normal(0, 2, 500))
    q, r = fk.Parameter("q", 1), fk.Parameter("r", 1, limits=(0, None))
    system = fk.StateSpace([fk.Parameter("level")], None, None, q * fk.Observable("dt"), r)
    cost = fk.KalmanNLL(system, readings, inputs={"dt": rng.uniform(0.7, 1.3, 500)})
    result = fk.fit(cost)
    assert result.valid and not result.at_limit and result.minimum < cost(at={q: 0.25e-18, r: 4e-18})


def test_message_names_violated_domain_requirement():
    a = fk.Parameter("a")
    down, nominal, up = (fk.Gaussian(wide_x, mean, 3) for mean in (-1, 0, 1))
    model = a * (a - 1) / 2 * down + (1 - a**2) * nominal + a * (a + 1) / 2 * up
    result = fk.fit(model, np.random.default_rng(1).normal(0.4, 3, 1000))
    assert not result.valid and "the fraction" in result.message and "must not be negative" in result.message


def test_message_suggests_offset_for_polynomial_in_timestamps():
    seconds = np.arange(60.0)
    result = fk.fit(fk.polynomial(t, 2), fk.Points(1.77e9 + seconds, seconds**2, error=0.2))
    assert not result.valid and "subtract an offset" in result.message
