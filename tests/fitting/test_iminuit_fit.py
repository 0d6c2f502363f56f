"""minimiser="minuit" against closed forms. `reference_cases` compares it with the default on real data."""

import numpy as np
import pytest
from scipy.optimize import brentq

import fitkit as fk

X = fk.Observable("x", 0, 1)


def test_poisson_count_matches_closed_form(tmp_path):
    model = fk.Parameter("n", 2.0) * fk.Uniform(X)
    result = fk.fit(model, fk.Dataset({"x": np.linspace(0.1, 0.9, 7)}), minimiser="minuit", minos=True)
    assert result.valid and result.methods == ("MIGRAD", "HESSE", "MINOS")
    assert (result.values["n"], result.errors["n"]) == pytest.approx((7, 7**0.5), rel=2e-3)
    expected = [brentq(lambda n: 2 * (n - 7 - 7 * np.log(n / 7)) - 1, 7, end) for end in (1, 20)]
    assert result.intervals["n"].ends == pytest.approx(expected, rel=2e-3)
    fk.save(tmp_path / "result.json", result=result)
    assert fk.load(tmp_path / "result.json")["result"].methods == result.methods


def test_fixed_parameter_before_free_ones_keeps_errors():
    a, b, c = fk.Parameter("a", 1, fixed=True), fk.Parameter("b", 1), fk.Parameter("c", 1)
    result = fk.fit(fk.Constraint([a, b, c], [1, 2, 3], [0.1, 2, 30]), minimiser="minuit")
    assert list(result.errors.values()) == pytest.approx([0, 2, 30], rel=1e-3)
    assert result.minos("b", cl=0.95).upper == pytest.approx(2 * 1.959964, rel=1e-3)


def test_parameter_at_limit_has_minos_interval_and_no_hesse_error():
    a, b = fk.Parameter("a", 1, limits=(0, None)), fk.Parameter("b", 1)
    result = fk.fit(fk.Constraint([a, b], [-1, 2], [1, 3]), minimiser="minuit")
    assert result.valid and result.at_limit == ("a",) and np.isnan(result.errors["a"])
    assert result.errors["b"] == pytest.approx(3, rel=1e-3)
    interval = result.minos("a")
    assert interval.lower_at_limit and interval.ends == pytest.approx((0, 2**0.5 - 1), abs=2e-3)


def test_degenerate_fit_is_invalid():
    result = fk.fit(fk.Constraint(fk.Parameter("a", 1) + fk.Parameter("b", 1), 3, 1), minimiser="minuit")
    assert not result.valid and "cannot be told apart" in result.message


@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e4])
def test_weighted_mean_has_sandwich_errors(scale):
    rng, x = np.random.default_rng(5), fk.Observable("x", -30, 30)
    values, weights = rng.normal(size=200), scale * rng.uniform(0.5, 2, 200)
    data = fk.Dataset({"x": values}, weights=weights)
    result = fk.fit(fk.Gaussian(x, fk.Parameter("mean", 0.3), 1), data, minimiser="minuit")
    mean = np.average(values, weights=weights)
    error = np.linalg.norm(weights * (values - mean)) / weights.sum()
    assert result.values["mean"] == pytest.approx(mean, abs=0.01 * error)
    assert (result.errors["mean"], result.minos("mean").upper) == pytest.approx((error, error), rel=3e-3)


def test_points_without_errors_match_closed_form():
    result = fk.fit(fk.Parameter("a", 1), fk.Points([0, 1, 2, 3], [2, 3, 5, 6]), minimiser="minuit")
    assert (result.values["a"], result.errors["a"]) == pytest.approx((4, (10 / 12) ** 0.5), rel=1e-3)


def test_hesse_step_uses_minuit():
    result = fk.Fit(fk.Constraint(fk.Parameter("a", 3), 3, 0.5), minimiser="minuit").hesse()
    assert result.methods == ("HESSE",) and result.errors["a"] == pytest.approx(0.5, rel=1e-4)


@pytest.mark.parametrize(
    "options", [{"minimiser": "migrad"}, {"search": True}, {"minimiser": "minuit", "search": "global"}]
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(fk.InputError, match=next(iter(options))):
        fk.fit(fk.Constraint(fk.Parameter("a"), 3, 0.5), **options)


def test_missing_start_is_derived_before_migrad():
    values, x = np.random.default_rng(8).normal(900, 20, 100), fk.Observable("x", 0, 2000)
    result = fk.fit(fk.Gaussian(x, fk.Parameter("mean"), fk.Parameter("sigma")), values, minimiser="minuit")
    assert result.valid and result.methods == ("automatic start", "MIGRAD", "HESSE")
    assert list(result.values.values()) == pytest.approx([values.mean(), values.std()], abs=0.02)


@pytest.mark.parametrize("limits", [None, (-1e7, 1e7)])
def test_strongly_correlated_parameters_match_normal_equations(limits):
    x, years = fk.Observable("x"), np.arange(1990.0, 2020.0)
    y = 0.01 * (years - 2000) ** 2 + np.random.default_rng(3).normal(size=30)
    model = sum(fk.Parameter(f"c{power}", 0.0, limits=limits) * x**power for power in (2, 1, 0))
    result = fk.fit(model, fk.Points(years, y, error=1), minimiser="minuit")
    expected, covariance = np.polyfit(years, y, 2, cov="unscaled")
    errors = np.sqrt(covariance.diagonal())
    assert result.valid
    for name, value, error in zip(["c2", "c1", "c0"], expected, errors, strict=True):
        assert (result.values[name], result.errors[name]) == pytest.approx((value, error), abs=0.01 * error)


@pytest.mark.parametrize("limits", [(0, None), (0, 10), (-10, 0)])
def test_start_on_limit_reaches_interior_minimum(limits):
    expected = -3 if limits[0] else 3
    result = fk.fit(fk.Constraint(fk.Parameter("a", 0, limits=limits), expected, 1), minimiser="minuit")
    assert result.valid
    assert (result.values["a"], result.errors["a"]) == pytest.approx((expected, 1), abs=1e-3)


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize(("width", "expected"), [(5, 2**0.5 - 1), (0.2, 0.2)])
def test_minos_from_either_of_two_limits(sign, width, expected):
    a = fk.Parameter("a", 7 + 0.1 * sign, limits=sorted([7, 7 + sign * width]))
    result = fk.fit(fk.Constraint(a, 7 - sign, 1), minimiser="minuit")
    assert result.minos("a").ends == pytest.approx(sorted([7, 7 + sign * expected]), abs=2e-3)
