import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fitkit as fk


def test_multivariate_constraint_reproduces_covariance():
    a, b, matrix = fk.Parameter("a", 1), fk.Parameter("b", 1), np.array([[4, 1.5], [1.5, 1]])
    constraint, residuals = fk.Constraint([a, b], [2, 3], covariance=matrix), np.array([-1, -2])
    assert constraint() == pytest.approx(residuals @ np.linalg.solve(matrix, residuals))
    result = fk.fit(constraint)
    assert result.covariance.matrix == pytest.approx(matrix)
    assert fk.Constraint.from_estimate(result, [b, a])() == pytest.approx(constraint())
    rng = np.random.default_rng(1)
    means = np.array([constraint.remeasured(None, rng).mean for _ in range(2000)])
    assert np.cov(means.T) == pytest.approx(matrix, rel=0.1)
    assert means.mean(axis=0) == pytest.approx([1, 1], abs=0.15)


def test_constraint_inverts_badly_scaled_covariance():
    estimate = fk.Estimate({"a": 1e-10, "b": -1e10}, covariance=[[1e-20, 0.5], [0.5, 1e20]])
    assert fk.Constraint.from_estimate(estimate, [fk.Parameter("a"), fk.Parameter("b")])() == pytest.approx(4)


def test_poisson_constraint_matches_poisson_distribution():
    b = fk.Parameter("b", 2)
    constraint = fk.PoissonConstraint(2 * b, 3)
    assert constraint() == pytest.approx(2 * (stats.poisson.logpmf(3, 3) - stats.poisson.logpmf(3, 4)))
    assert constraint.residuals(np.array([2.0])) == pytest.approx([-math.sqrt(constraint())])
    assert constraint.compute_expected_hessian([b], np.array([2.0]))[0, 0] == pytest.approx(2)
    interval = fk.fit(constraint).minos("b")
    assert (2 * interval.lower, 2 * interval.upper) == pytest.approx((-1.41603, 2.08024), rel=1e-4)
    rng = np.random.default_rng(1)
    counts = np.array([constraint.remeasured(None, rng).mean[0] for _ in range(2000)])
    assert (counts.mean(), counts.var()) == pytest.approx((4, 4), rel=0.1) and not (counts % 1).any()
    assert constraint.remeasured({"b": 0.7}, None)(at={"b": 0.7}) == pytest.approx(0, abs=1e-12)


def test_poisson_constraint_accepts_zero_count():
    result = fk.fit(fk.PoissonConstraint(fk.Parameter("b", 2), 0))
    assert (
        result.valid and result.values["b"] == 0 and result.minos("b").upper == pytest.approx(0.5, rel=1e-3)
    )


def test_log_normal_constraint_matches_log_normal_distribution():
    rate = fk.Parameter("rate", 100)
    constraint = fk.LogNormalConstraint(rate, 10, 1.5)
    result = fk.fit(constraint)
    assert (result.values[rate], result.errors[rate]) == pytest.approx((10, 10 * math.log(1.5)), rel=1e-5)
    assert result.minos(rate).ends == pytest.approx((10 / 1.5, 15), rel=1e-4)
    rng = np.random.default_rng(1)
    medians = [constraint.remeasured(None, rng).mean[0] for _ in range(1000)]
    assert stats.kstest(medians, stats.lognorm(math.log(1.5), scale=100).cdf).pvalue > 1e-3
    with pytest.raises(fk.DomainError, match="must be positive"):
        constraint(at={"rate": -1})


@pytest.mark.parametrize(
    ("build_constraint", "message"),
    [
        (lambda p: fk.Constraint(p, 0, 0), "positive, finite sigma"),
        (lambda p: fk.Constraint(p, math.nan, 1), "finite mean"),
        (lambda p: fk.Constraint([p, 2 * p], [0], [1]), "one finite mean for each"),
        (lambda p: fk.Constraint([p, 2 * p], [0, 0], covariance=[[1, 1], [1, 1]]), "singular"),
        (lambda p: fk.Constraint([p, 2 * p], [0, 0], covariance=[[1, 0.9], [0.1, 1]]), "asymmetric"),
        (lambda p: fk.Constraint([p, 2 * p], [0, 0], covariance=[[1, 2], [2, 1]]), "indefinite"),
        (lambda p: fk.Constraint(p, 0, -1), "positive, finite sigma"),
        (lambda p: fk.Constraint(fk.Observable("x"), 0, 1), "takes a Parameter"),
        (lambda p: fk.PoissonConstraint(p, -1), "count of at least 0"),
        (lambda p: fk.PoissonConstraint(3, p), "takes a Parameter"),
        (lambda p: fk.LogNormalConstraint(p, 1, 0.2), "1.2 for 20%"),
        (lambda p: fk.LogNormalConstraint(p, 0, 2), "positive, finite median"),
        (lambda p: fk.Uniform(fk.Observable("x", 0, 1)).constrained(p), "takes constraints"),
    ],
)
def test_constraint_rejects_invalid_input(build_constraint, message):
    with pytest.raises(fk.InputError, match=message):
        build_constraint(fk.Parameter("p", 1))


def test_constraint_matches_labelled_covariance_by_name():
    a, b = fk.Parameter("a", 0), fk.Parameter("b", 0)
    covariance = fk.Covariance(np.diag([1, 100]), names=["b", "a"])
    assert fk.Constraint([a, b], [2, 1], covariance=covariance)() == pytest.approx(0.2**2 + 1)
    table = pd.DataFrame({"mean": [1, 2], "sigma": [1, 10]}, index=["b", "a"])
    assert fk.Constraint([a, b], table["mean"], table["sigma"])() == pytest.approx(0.2**2 + 1)
    others = [fk.Parameter("c", 0), fk.Parameter("d", 0)]
    assert fk.Constraint(others, [2, 1], covariance=covariance)() == pytest.approx(2**2 + 0.1**2)
