import numpy as np
import pytest
from scipy import stats

import fitkit as fk

X, T = fk.Observable("x", -40, 40), fk.Observable("t")
VALUES = np.random.default_rng(2).normal(1, 2, 60)


def test_unbinned_criteria_match_scipy_likelihood():
    result = fk.fit(fk.Gaussian(X, fk.Parameter("mean", 1), fk.Parameter("sigma", 2)), VALUES)
    cost = -2 * stats.norm(VALUES.mean(), VALUES.std()).logpdf(VALUES).sum()
    assert (result.aic, result.bic) == pytest.approx((cost + 4, cost + 2 * np.log(60)))


def test_points_without_errors_use_maximum_likelihood_variance():
    xs = np.arange(60.0)
    result = fk.fit(fk.Parameter("a", 1) + fk.Parameter("b", 1) * T, fk.Points(xs, VALUES))
    cost = 60 * np.log(np.polyfit(xs, VALUES, 1, full=True)[1][0] / 60)
    assert (result.aic, result.bic) == pytest.approx((cost + 4, cost + 2 * np.log(60)))


def test_binned_bic_counts_events_and_constraints():
    n, counts = fk.Parameter("n", 10), np.array([3, 9, 4, 8])
    result = fk.fit(fk.BinnedNLL(n * fk.Uniform(X), fk.Histogram(counts, np.linspace(-40, 40, 5))))
    deviance = 2 * (counts * np.log(counts / 6)).sum()
    assert (result.aic, result.bic) == pytest.approx((deviance + 2, deviance + np.log(24)))
    assert fk.fit(result.cost + fk.Constraint(n, 24, 1)).bic == pytest.approx(deviance + np.log(25))


def test_custom_cost_has_aic_but_no_bic():
    result = fk.fit(fk.CustomCost((fk.Parameter("a", 1) - 2) ** 2 + 5))
    assert result.aic == pytest.approx(7)
    with pytest.raises(fk.FitError, match="number n of observations"):
        _ = result.bic


@pytest.mark.parametrize(
    ("reason", "build_cost"),
    [
        ("weighted", lambda a: fk.NLL(fk.Gaussian(X, a, 2), fk.Dataset({"x": VALUES}, weights=VALUES**2))),
        ("loss", lambda a: fk.Chi2(a, fk.Points(np.arange(60), VALUES, 2), loss="huber")),
        ("pearson", lambda a: fk.BinnedChi2(a * fk.Uniform(X), ([3, 5], [-40, 0, 40]), variance="pearson")),
        ("valid", lambda a: fk.Constraint(a + fk.Parameter("b", 1), 1, 1)),
    ],
)
def test_criteria_reject_other_than_likelihoods(reason, build_cost):
    result = fk.fit(build_cost(fk.Parameter("a", 1)))
    for name in ("aic", "bic"):
        with pytest.raises(fk.FitError, match=reason):
            getattr(result, name)
