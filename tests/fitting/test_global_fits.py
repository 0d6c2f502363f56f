"""Sums of many like terms, which are stacked and solved in block-arrow form."""

import numpy as np
import pytest
from scipy.optimize import least_squares

import fitkit as fk
from fitkit.estimates.hessian_operator import HessianOperator

COUNT = 32


def assert_matches_least_squares(result, compute_residuals):
    start = [result.values[name] * 1.01 for name in result.free]
    expected = least_squares(compute_residuals, start, "3-point", xtol=1e-14, ftol=1e-14, gtol=1e-14)
    errors = np.sqrt(np.linalg.inv(expected.jac.T @ expected.jac).diagonal())
    assert result.valid
    assert np.abs([result.values[name] for name in result.free] - expected.x).max() < 1e-4 * errors.min()
    assert [result.errors[name] for name in result.free] == pytest.approx(errors, rel=1e-4)


def test_curves_with_different_constants_rows_errors_and_fixed_parameters():
    rng, x, tau = np.random.default_rng(2), fk.Observable("x"), fk.Parameter("tau", 2.0)
    curves, costs = [], []
    for k in range(COUNT):
        xs, speed = np.linspace(0, 8, 20 + k), 1.1 + 0.05 * k
        errors = np.full(len(xs), 0.2) if k == 5 else rng.uniform(0.1, 0.3, len(xs))
        ys = rng.normal(10 * np.exp(-speed * xs / 2.5) + 1, errors)
        height, floor = fk.Parameter(f"h{k}", 9.0), fk.Parameter(f"f{k}", 1.0, fixed=k == COUNT - 1)
        costs.append(fk.Chi2(height * np.exp(-speed * x / tau) + floor, fk.Points(xs, ys, error=errors)))
        curves.append((xs * speed, ys, errors))

    def compute_residuals(p):
        rows = zip(curves, p[1::2], [*p[2::2], 1.0], strict=True)
        return np.concatenate([(h * np.exp(-t / p[0]) + f - ys) / s for (t, ys, s), h, f in rows])

    cost = sum(costs)
    assert cost() == pytest.approx(sum(term() for term in costs))
    assert cost.hessian()[0, 0] == pytest.approx(sum(term.hessian()[0, 0] for term in costs))
    result = fk.fit(cost, errors="fisher")
    assert isinstance(result.minimiser_outcome.point.hessian, HessianOperator)
    assert_matches_least_squares(result, compute_residuals)
    assert result.minos("tau").upper == pytest.approx(result.errors["tau"], rel=0.03)


@pytest.mark.parametrize("offset", [0, 3000])
def test_linear_fit_is_exact_even_if_ill_conditioned(offset):
    rng, x, xs = np.random.default_rng(3), fk.Observable("x"), np.linspace(-1, 1, 15)
    curvature, rows = fk.Parameter("c", 0.0), rng.normal(xs**2, 0.1, (COUNT, len(xs)))
    models = [
        fk.Parameter(f"a{k}", 0.0) + fk.Parameter(f"b{k}", 0.0) * x + curvature * x**2 for k in range(COUNT)
    ]
    pairs = zip(models, rows, strict=True)
    result = fk.fit(sum(fk.Chi2(model, fk.Points(xs + offset, ys, error=0.1)) for model, ys in pairs))
    coefficients, covariance = np.polyfit(xs, rows.mean(axis=0), 2, cov="unscaled")
    assert result.valid
    assert result.values["c"] == pytest.approx(coefficients[0], rel=1e-6)
    assert result.errors["c"] == pytest.approx(0.1 * np.sqrt(covariance[0, 0] / COUNT), rel=1e-5)


def test_large_valid_fit_with_underestimated_errors_runs_no_search():
    rng, x, tau, xs = np.random.default_rng(6), fk.Observable("x"), fk.Parameter("tau", 2.0), np.arange(12.0)
    models = [fk.Parameter(f"h{k}", 9.0) * np.exp(-x / tau) + fk.Parameter(f"f{k}", 1.0) for k in range(80)]
    rows = rng.normal(10 * np.exp(-xs / 2.5) + 1, 0.3, (len(models), len(xs)))
    result = fk.fit(sum(fk.Chi2(m, fk.Points(xs, y, error=0.1)) for m, y in zip(models, rows, strict=True)))
    assert result.valid and "search" not in result.methods and "goodness of fit is poor" in result.message


def test_stacked_curves_without_errors_estimate_same_scatter_as_separate_ones(monkeypatch):
    rng, x, xs = np.random.default_rng(4), fk.Observable("x"), np.linspace(0, 5, 6)
    slope, heights = fk.Parameter("slope", -0.4), fk.ParameterArray("h", [9] * 16, fixed=np.arange(16) == 3)
    points = [fk.Points(xs, rng.normal(9 * np.exp(-xs / 2), 0.1 + k / 50)) for k in range(16)]
    cost = sum(fk.Chi2(h * np.exp(slope * x), p) for h, p in zip(heights, points, strict=True))
    stacked = fk.fit(cost)
    assert stacked.problem.stacked_curves
    ndfs = [stacked.scatter_ndf(name) for name in ("slope", stacked.free[-1])]
    monkeypatch.setattr("fitkit.costs.curves.chi2.MIN_STACKED_CURVES", 17)
    separate = fk.fit(cost)
    assert not separate.problem.stacked_curves
    assert ndfs == pytest.approx([separate.scatter_ndf(n) for n in ("slope", stacked.free[-1])], rel=1e-5)
    for name in stacked.free:
        assert stacked.errors[name] == pytest.approx(separate.errors[name], rel=1e-6)


@pytest.mark.parametrize("first_without_errors", [0, 1])
def test_curves_with_and_without_errors_are_stacked_separately(monkeypatch, first_without_errors):
    rng, x, slope, xs = np.random.default_rng(8), fk.Observable("x"), fk.Parameter("slope", 1), np.arange(9.0)
    errors = [None if k % 2 == first_without_errors else 0.1 for k in range(COUNT)]
    points = [fk.Points(xs, rng.normal(2 * xs, 0.1), error) for error in errors]
    cost = sum(fk.Chi2(fk.Parameter(f"a{k}", 1) + slope * x, p) for k, p in enumerate(points))
    stacked = fk.fit(cost)
    assert len(stacked.problem.stacked_curves) == 2
    monkeypatch.setattr("fitkit.costs.curves.chi2.MIN_STACKED_CURVES", COUNT + 1)
    assert dict(stacked.errors) == pytest.approx(dict(fk.fit(cost).errors), rel=1e-6)


def test_sum_keeps_formula_of_user_subclass():
    class DoubledChi2(fk.Chi2):
        @property
        def formula(self):
            return 2 * super().formula

    x, points = fk.Observable("x"), fk.Points([1, 2], [0, 0], error=1)
    assert sum(DoubledChi2(fk.Parameter(f"a{k}", 1) * x, points) for k in range(COUNT))() == 10 * COUNT


@pytest.mark.parametrize(("loss", "x_error"), [(None, None), ("soft_l1", None), (None, 0.05)])
def test_stacked_derivatives_equal_those_of_separate_curves(loss, x_error):
    rng, x, rate = np.random.default_rng(7), fk.Observable("x"), fk.Parameter("rate", 0.4)
    costs = []
    for k in range(COUNT):
        xs = np.linspace(0, 3, 4 + k % 3)
        points = fk.Points(xs, rng.normal(5 * np.exp(-xs / 2), 0.2), 0.1 + k / 100, x_error=x_error)
        costs.append(fk.Chi2(fk.Parameter(f"h{k}", 4 + k / 20) * np.exp(-rate * x), points, loss=loss))
    total, hessians = sum(costs), np.array([cost.hessian() for cost in costs])
    assert fk.Fit(total).problem.stacked_curves
    assert total() == pytest.approx(sum(cost() for cost in costs), rel=1e-12)
    assert total.gradient()[1:] == pytest.approx([cost.gradient()[1] for cost in costs], rel=1e-10)
    assert total.hessian()[0] == pytest.approx([hessians[:, 0, 0].sum(), *hessians[:, 0, 1]], rel=1e-10)


def test_sum_can_be_extended_twice_with_parameters_of_one_name():
    a, b = fk.Parameter("a", 1.0), fk.Parameter("b", 2.0)
    head = fk.CustomCost(a) + fk.CustomCost(b) + fk.CustomCost(a * b)
    assert [(head + fk.CustomCost(fk.Parameter("c", value)))() for value in (3, 4)] == [8, 9]


def test_undefined_curve_is_named():
    x, points = fk.Observable("x"), fk.Points([1, 2, 3], [1, 1, 1], error=1)
    cost = sum(fk.Chi2(np.log(fk.Parameter(f"a{k}", 1.0) * x), points) for k in range(COUNT))
    with pytest.raises(fk.DomainError, match="a7 = -1"):
        cost(at={"a7": -1})


def test_degenerate_shared_parameters_are_named():
    rng, x, xs = np.random.default_rng(4), fk.Observable("x"), np.linspace(1, 2, 9)
    first, second = fk.Parameter("first", 0.4), fk.Parameter("second", 0.5)
    models = [
        fk.Parameter(f"a{k}", 1.0) + fk.Parameter(f"b{k}", 0.1) / x + (first + second) * x
        for k in range(COUNT)
    ]
    result = fk.fit(sum(fk.Chi2(model, fk.Points(xs, rng.normal(xs, 0.1), error=0.1)) for model in models))
    assert not result.valid
    assert [name for name in result.names if np.isnan(result.errors[name])] == ["first", "second"]


def test_likelihoods_with_private_parameters_match_closed_form():
    rng, x, sigma = np.random.default_rng(5), fk.Observable("x", -50, 50), fk.Parameter("sigma", 1.2)
    samples = rng.normal(rng.normal(size=(70, 1)), 1.0, (70, 30))
    models = [fk.Gaussian(x, fk.Parameter(f"m{k}", 0.1), sigma) for k in range(len(samples))]
    result = fk.fit(sum(fk.NLL(m, fk.Dataset({"x": xs})) for m, xs in zip(models, samples, strict=True)))
    pooled = np.sqrt(samples.var(axis=1).mean())
    assert isinstance(result.minimiser_outcome.point.hessian, HessianOperator)
    assert list(result.values.values()) == pytest.approx([pooled, *samples.mean(axis=1)], abs=1e-5)
    assert result.errors["sigma"] == pytest.approx(pooled / np.sqrt(2 * samples.size), rel=1e-4)
    assert result.covariance["m3", "m3"] == pytest.approx(pooled**2 / 30, rel=1e-4)


def test_sum_rejects_duplicate_name_and_counts_a_repeated_constraint_once():
    a, b = fk.Parameter("a", 1.0), fk.Parameter("b", 1.0)
    constraint = fk.Constraint(a, 0, 1)
    total = constraint + fk.Constraint(b, 0, 1) + fk.CustomCost(a * b)
    assert (total + constraint)() == 3
    with pytest.raises(fk.InputError, match="both called 'a'"):
        total + fk.CustomCost(fk.Parameter("a") ** 2)
