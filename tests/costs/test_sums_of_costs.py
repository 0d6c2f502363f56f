"""Sums of terms of different types: errors per term, and weighted means of shared parameters."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
from scipy import stats

import fitkit as fk

X, T = fk.Observable("x", -20, 20), fk.Observable("t")
RNG = np.random.default_rng(1)
EVENTS, WEIGHTS = RNG.normal(1, 1, 60), RNG.uniform(0.2, 2, 60)
TIMES, YS = np.arange(5.0), RNG.normal(1 + 0.3 * np.arange(5), 0.3)
EDGES = np.array([-20, -1, 0, 0.5, 1, 1.5, 2, 3, 20])
COVARIANCE = 0.05 * np.eye(5) + 0.03


def build_terms(suffix):
    """Build one term of each type, with `suffix` appended to the parameter names."""
    m, sigma, k, n, level = (
        fk.Parameter(name + suffix, value)
        for name, value in [("m", 1.05), ("sigma", 1.1), ("k", 0.1), ("n", 50), ("level", 0)]
    )
    peak, curve = fk.Gaussian(X, m, sigma), m * np.exp(k * T)
    unweighted, weighted = fk.Dataset({"x": EVENTS}), fk.Dataset({"x": EVENTS}, weights=WEIGHTS)
    template = fk.Template(X, ([2, 5, 9, 14, 15, 12, 6, 3], EDGES))
    return {
        "weighted": fk.NLL(peak, weighted),
        "no errors": fk.Chi2(curve, fk.Points(TIMES, YS)),
        "kinked": fk.NLL(fk.Generic(np.exp(-abs(X - m)), X), EVENTS[1:]),
        "robust": fk.Chi2(curve, fk.Points(TIMES, YS, error=0.3), loss="soft_l1"),
        "extended": fk.ExtendedNLL(n * peak, unweighted),
        "multinomial": fk.BinnedNLL(peak, unweighted.binned(X, EDGES)),
        "weighted bins": fk.BinnedNLL(n * peak, weighted.binned(X, EDGES)),
        "pearson": fk.Chi2(n * peak, unweighted.binned(X, EDGES), variance="pearson"),
        "template": fk.BinnedNLL(n * template, unweighted.binned(X, EDGES)),
        "correlated": fk.CorrelatedChi2(curve, fk.Points(TIMES, YS, covariance=COVARIANCE)),
        "scale error": fk.Chi2(curve, fk.Points(TIMES, YS, error=0.3, scale_error=0.1)),
        "count": fk.PoissonConstraint(10 * m, 13),
        "custom": fk.CustomCost((m - 1.1) ** 2 / 0.04),
        "kalman": fk.KalmanNLL(fk.StateSpace([level], measurement_noise=m), EVENTS[:20]),
    }


@pytest.mark.parametrize(
    ("kind", "errors", "others"),
    [
        ("weighted", "hesse", None),
        ("no errors", "hesse", ["extended", "weighted bins", "template", "count", "custom", "kalman"]),
        ("kinked", "hesse", ["correlated"]),
        ("weighted", "fisher", ["pearson", "correlated", "scale error"]),
        ("robust", "fisher", ["multinomial", "correlated"]),
    ],
)
def test_independent_terms_keep_values_and_errors_in_sum(kind, errors, others):
    first = fk.fit(build_terms("1")[kind], errors=errors)
    terms = build_terms("2")
    for name in others or terms:
        other = terms[name]
        combined = fk.fit(first.cost + other, errors=errors)
        assert combined.valid, name
        for separate in (first, fk.fit(other, errors=errors)):
            for p, error in separate.errors.items():
                assert combined.values[p] == pytest.approx(separate.values[p], abs=0.03 * error), (name, p)
                assert combined.errors[p] == pytest.approx(error, rel=0.01), (name, p)


class MeanTerm(NamedTuple):
    """A term equal to chi2 + weight · (m - value)², where `value` has the variance `variance`."""

    cost: fk.CostFunction
    value: float
    weight: float
    variance: float
    chi2: float | None = None
    measurements: int = 0


def build_mean_terms(m):
    gauss, inverse = fk.Gaussian(X, m, 1), np.linalg.inv(COVARIANCE)
    centre = np.average(EVENTS, weights=WEIGHTS)
    sandwich = np.sum((WEIGHTS * (EVENTS - centre)) ** 2) / WEIGHTS.sum() ** 2
    blue = inverse.sum(axis=0) @ YS / inverse.sum()
    counts = np.array([8.0, 12, 15])
    neyman = 3 / np.sum(10 / counts)
    uniform_model = 30 * m * fk.Uniform(fk.Observable("u", 0, 3))

    def build_likelihood_term(cost, value, weight, *fit_quality):
        return MeanTerm(cost, value, weight, 1 / weight, *fit_quality)

    return [
        MeanTerm(fk.NLL(gauss, fk.Dataset({"x": EVENTS}, weights=WEIGHTS)), centre, WEIGHTS.sum(), sandwich),
        build_likelihood_term(fk.NLL(gauss, EVENTS), EVENTS.mean(), 60),
        build_likelihood_term(fk.ExtendedNLL(70 * gauss, EVENTS[:9]), EVENTS[:9].mean(), 9),
        build_likelihood_term(fk.CustomCost(lambda m: (m - 0.9) ** 2 / 0.04, [m]), 0.9, 25),
        build_likelihood_term(fk.Constraint(m, 1.2, 0.1), 1.2, 100, 0, 1),
        build_likelihood_term(fk.Chi2(m, fk.Points(TIMES, YS, error=0.5)), YS.mean(), 20, 20 * YS.var(), 5),
        build_likelihood_term(
            fk.CorrelatedChi2(m, fk.Points(TIMES, YS, covariance=COVARIANCE)),
            *(blue, inverse.sum(), (YS - blue) @ inverse @ (YS - blue), 5),
        ),
        build_likelihood_term(
            fk.Chi2(uniform_model, fk.Histogram(counts, range(4)), variance="neyman"),
            *(neyman, np.sum(100 / counts), np.sum((counts - 10 * neyman) ** 2 / counts), 3),
        ),
    ]


def test_shared_parameter_equals_weighted_mean():
    m = fk.Parameter("m", 1.0)
    for a, b in itertools.combinations(build_mean_terms(m), 2):
        result, weight = fk.fit(a.cost + b.cost), a.weight + b.weight
        mean = (a.weight * a.value + b.weight * b.value) / weight
        # The gradient variance of weighted events is evaluated at the fitted mean.
        is_weighted = a.variance != 1 / a.weight
        gradient_variance = np.sum((WEIGHTS * (EVENTS - mean)) ** 2) if is_weighted else a.weight
        assert result.values[m] == pytest.approx(mean, rel=1e-6), result.cost
        assert result.errors[m] == pytest.approx((gradient_variance + b.weight) ** 0.5 / weight, rel=1e-5), (
            result.cost
        )
        if a.chi2 is None:
            with pytest.raises(fk.FitError, match="no chi-square"):
                result.goodness_of_fit()
            continue
        quality, ndf = result.goodness_of_fit(), a.measurements + b.measurements - 1
        chi2 = a.chi2 + b.chi2 + (a.value - b.value) ** 2 / (a.variance + b.variance)
        assert (quality.statistic, quality.ndf) == (pytest.approx(chi2), ndf)
        assert quality.p_value == pytest.approx(stats.chi2.sf(chi2, ndf))


def test_constrained_parameter_does_not_reduce_scatter_ndf():
    a, b = fk.Parameter("a"), fk.Parameter("b")
    result = fk.fit(fk.Chi2(a + b * T, fk.Points(TIMES, YS)) + fk.Constraint(b, 0.3, 1e-6))
    assert result.scatter == pytest.approx(np.std(YS - 0.3 * TIMES, ddof=1), rel=1e-5)


def test_scatter_ndf_excludes_events_of_other_terms():
    events = fk.NLL(fk.Gaussian(X, fk.Parameter("m"), 1), EVENTS)
    with pytest.raises(fk.InputError, match="2 points without errors"):
        fk.fit(events + fk.Chi2(fk.line(T), fk.Points([0, 1], [1, 2])))


def test_fisher_errors_use_expected_hessian_of_poisson_constraint():
    m = fk.Parameter("m", 5.0)
    result = fk.fit(fk.Chi2(m, fk.Points([0], [4], error=2)) + fk.PoissonConstraint(m, 16), errors="fisher")
    assert (result.values[m], result.errors[m]) == pytest.approx((8, (1 / 4 + 1 / 8) ** -0.5))


@pytest.mark.parametrize(
    "scale_cost", [lambda cost: 2 * cost, lambda cost: cost * 0.5, lambda cost: cost / 2]
)
def test_cost_rejects_scaling(scale_cost):
    with pytest.raises(fk.InputError, match="-2 ln L already"):
        scale_cost(fk.Constraint(fk.Parameter("a"), 0, 1))
