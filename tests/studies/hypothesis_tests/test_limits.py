import math

import numpy as np
import pytest
from scipy import stats

import fitkit as fk

X = fk.Observable("x", 0, 1)


def fit_counting_experiment(observed_count, background, scale=1.0, limits=None, form="events"):
    mean = scale * fk.Parameter("s", 1.0, limits) + background
    if form == "poisson":
        return fk.fit(fk.Poisson(fk.Observable("n", 0, 10_000), mean), [observed_count])
    data = fk.Dataset({"x": np.linspace(0.1, 0.9, observed_count)})
    return fk.fit(mean * fk.Uniform(X), data.binned(X, 3) if form == "bins" else data)


def build_binned_cost(means, counts):
    return sum(
        fk.BinnedNLL(m * fk.Uniform(X), fk.Histogram([k], [0, 1])) for m, k in zip(means, counts, strict=True)
    )


def build_uncorrelated_background(mu):
    b = [fk.Parameter("b0", 50), fk.Parameter("b1", 52)]
    controls = [
        fk.PoissonConstraint(p * p.value / e**2, (p.value / e) ** 2) for p, e in zip(b, (3, 7), strict=True)
    ]
    return build_binned_cost([12 * mu + b[0], 11 * mu + b[1]], [51, 48]) + sum(controls)


def build_correlated_background(mu):
    a = fk.Parameter("a")
    means = [5 * mu + 100 + 10 * a, 20 * mu + 80 + 4 * a, 8 * mu + 60 - 2 * a]
    return build_binned_cost(means, [108, 104, 66]) + fk.Constraint(a, 0, 1)


def build_control_region(mu):
    k, lumi = fk.Parameter("k", 1), fk.Parameter("lumi", 1)
    means = [10 * mu * lumi + 60 * k, 25 * mu * lumi + 30 * k, 300 * k]
    return build_binned_cost(means, [70, 52, 290]) + fk.Constraint(lumi, 1, 0.1)


# From pyhf 0.7.6: √q0, then the roots of hypotest(mu, return_expected_set=True) = 0.05, observed and
# expected, with its asymptotic calculator for qtilde. The first two are its simplemodels of the same names.
PYHF = [
    (build_uncorrelated_background, 0.0, [1.01157, 0.55988, 0.75703, 1.06235, 1.50118, 2.05080]),
    (build_correlated_background, 2.502022, [1.89989, 0.45982, 0.62321, 0.87760, 1.24575, 1.71034]),
    (build_control_region, 3.716412, [1.50426, 0.25920, 0.35517, 0.50959, 0.74567, 1.06953]),
]


@pytest.mark.parametrize(("build", "z", "limits"), PYHF)
def test_asymptotic_limits_match_pyhf(build, z, limits):
    result = fk.fit(build(fk.Parameter("mu", 1.0)))
    assert fk.significance(result, "mu").z == pytest.approx(z, abs=1e-5)
    limit = fk.upper_limit(result, "mu")
    assert limit.method == "asymptotic"
    assert [limit.observed, *limit.bands.values()] == pytest.approx(limits, abs=2e-5)
    curves = [limit.cls, *limit.expected_cls]
    at_limits = [np.interp(x, limit.values, np.log(curve)) for x, curve in zip(limits, curves, strict=True)]
    assert np.exp(at_limits) == pytest.approx(0.05, rel=0.05)


def test_toy_limits_match_pyhf_at_high_counts():
    build, z, limits = PYHF[1]
    result = fk.fit(build(fk.Parameter("mu", 1.0)))
    limit = fk.upper_limit(result, "mu", method="toys", toys=600)
    assert 0 < limit.error < 0.05 and abs(limit.observed - limits[0]) < 3 * limit.error
    assert limit.expected == pytest.approx(limits[3], rel=0.08)
    test = fk.significance(result, "mu", method="toys", toys=600)
    assert abs(test.p_value - stats.norm.sf(z)) < 3 * test.p_error < 0.4 * test.p_value


@pytest.mark.parametrize("form", ["events", "bins", "poisson"])
@pytest.mark.parametrize("limits", [None, (0, 1000)])
def test_counting_limit_matches_poisson_sums(form, limits):
    zero_count_result = fit_counting_experiment(0, 3, limits=limits, form=form)
    assert fk.upper_limit(zero_count_result, "s").observed == pytest.approx(2.99573, abs=1e-5)
    assert fk.upper_limit(zero_count_result, "s", cl=0.9).observed == pytest.approx(2.30259, abs=1e-5)
    three_count_limit = fk.upper_limit(fit_counting_experiment(3, 3, limits=limits, form=form), "s")
    assert three_count_limit.observed == three_count_limit.expected == pytest.approx(5.39545, abs=1e-5)
    assert fk.upper_limit(fit_counting_experiment(0, 3, 0.01, limits, form), "s").observed == pytest.approx(
        299.573, abs=1e-3
    )


def test_counting_limit_handles_zero_background_and_asymptotic_method():
    assert fk.upper_limit(fit_counting_experiment(0, 0), "s").observed == pytest.approx(-math.log(0.05))
    assert fk.upper_limit(fit_counting_experiment(2, 0), "s").observed == pytest.approx(
        stats.chi2.ppf(0.95, 6) / 2
    )
    assert fk.upper_limit(fit_counting_experiment(0, 3), "s", method="asymptotic").observed == pytest.approx(
        2.57, abs=0.005
    )


def test_counting_limit_handles_large_deficit():
    assert fk.upper_limit(fit_counting_experiment(0, 5000), "s").observed == pytest.approx(-math.log(0.05))


@pytest.mark.parametrize("count", [1e12, 1e17])
def test_counting_limit_of_huge_count_equals_gaussian_limit(count):
    result = fk.fit(build_binned_cost([fk.Parameter("s", math.sqrt(count)) + count], [count]))
    limit = fk.upper_limit(result, "s", method="exact")
    assert limit.observed == pytest.approx(stats.norm.isf(0.025) * math.sqrt(count), rel=1e-5)


def test_upper_limit_raises_beyond_parameter_limit_or_domain():
    with pytest.raises(fk.FitError, match=r"near 299.6, beyond .* 100"):
        fk.upper_limit(fit_counting_experiment(0, 3, 0.01, (0, 100)), "s")
    fraction = fk.Parameter("f", 0.5)
    mixture = fk.Mixture([fk.Exponential(X, 0.1), fk.Uniform(X)], [fraction])
    with pytest.raises(fk.FitError, match="exclude no value of 'f'"):
        fk.upper_limit(fk.fit(mixture, mixture.sample(50, seed=1)), "f")


def test_toy_limits_match_exact_limits():
    result = fit_counting_experiment(3, 3, form="bins")
    exact, toys = fk.upper_limit(result, "s"), fk.upper_limit(result, "s", method="toys", toys=1000)
    assert abs(toys.observed - 5.39545) < 3 * toys.error < 0.3
    assert list(toys.bands.values()) == pytest.approx(list(exact.bands.values()), rel=0.04)


def test_upper_limit_defaults_to_toys_at_low_counts():
    # With 0 observed events, CLs = exp(-s) for any shapes.
    model = fk.Parameter("s", 1, (0, None)) * fk.Gaussian(X, 0.5, 0.05) + 3 * fk.Uniform(X)
    limit = fk.upper_limit(fk.fit(model, fk.Dataset({"x": []})), "s", toys=300)
    assert limit.method == "toys" and limit.observed == pytest.approx(2.99573, abs=1e-4)
    assert np.diff(list(limit.bands.values())).min() > -1e-6


def test_toy_limit_supports_uncertain_template():
    # The background yield is relative to its template of 900 entries, so it is 3 ± 0.1 events.
    model = fk.Parameter("s", 1) * fk.Uniform(X) + 3 * fk.Template(X, fk.Histogram([900], [0, 1]))
    limit = fk.upper_limit(fk.fit(model, fk.Histogram([0], [0, 1])), "s", toys=100)
    assert limit.method == "toys" and limit.observed == pytest.approx(2.99573, abs=1e-3)


def test_significance_selects_method_by_event_count():
    cases = [(12, 9), (14, 11), (45, 1), (55, 1)]
    methods = [fk.significance(fit_counting_experiment(*case, form="bins"), "s").method for case in cases]
    assert methods == ["exact", "asymptotic", "exact", "asymptotic"]


def test_gaussian_limit_matches_closed_form():
    a = fk.Parameter("a", 1.0)
    result = fk.fit(fk.Chi2(a, fk.Points([0], [0.5], 2.0)))
    expected = 0.5 + 2 * stats.norm.isf(0.05 * stats.norm.cdf(0.25))
    assert fk.upper_limit(result, a).observed == pytest.approx(expected, rel=1e-6)
    assert fk.significance(result, a, null=-3.5).z == pytest.approx(2)


def test_significance_stays_finite_when_p_value_underflows():
    first, second = (fk.significance(fit_counting_experiment(3 * b, b), "s") for b in (100, 1000))
    assert first.z == pytest.approx(16.0987, abs=1e-4)
    assert first.p_value == pytest.approx(1.30311e-58, rel=1e-5, abs=0)
    assert (second.z, second.log10_p) == pytest.approx((50.9085, -564.881), abs=1e-3)
    assert fk.significance(fit_counting_experiment(80, 100), "s").z == 0


def test_low_count_p_value_matches_poisson_tail():
    result = fit_counting_experiment(20, 3, form="bins")
    assert fk.significance(result, "s").p_value == pytest.approx(stats.poisson.sf(19, 3), abs=0, rel=1e-9)
    toys = fk.significance(result, "s", method="toys", toys=600)
    assert abs(toys.p_value - stats.poisson.sf(19, 3)) < 3 * toys.p_error < 0.6 * toys.p_value
    # mpmath: log10(gammainc(400, 0, 1, regularized=True))
    assert fk.significance(fit_counting_experiment(400, 1), "s", method="exact").log10_p == pytest.approx(
        -869.2396, abs=1e-3
    )


def fit_floating_peak(signal, limits=(0.1, 0.9)):
    peak = fk.Gaussian(X, fk.Parameter("mean", 0.5, limits), 0.03)
    model = fk.Parameter("s", signal) * peak + 2000 * fk.Uniform(X)
    return fk.fit(fk.asimov(fk.BinnedNLL(model, fk.Histogram(np.ones(50), np.linspace(0, 1, 51)))))


def test_global_p_value_matches_rice_formula():
    result = fit_floating_peak(38)
    for study in (fk.significance, fk.upper_limit):
        with pytest.raises(fk.FitError, match=r"\['mean'\] are unidentified at s = 0"):
            study(result, "s")
    with pytest.raises(fk.FitError, match=r"\['mean'\] are unbounded"):
        fk.significance(fit_floating_peak(38, None), "s", method="toys")
    local_test = fk.significance(fk.fit(result.cost, start=result, fix=["mean"]), "s")
    global_test = fk.significance(result, "s", method="toys", toys=300)
    # Rice's formula for the upcrossings of a Gaussian process whose correlation is exp(-d² / 4σ²).
    upcrossings = 0.8 / (2 * math.pi * math.sqrt(2) * 0.03) * math.exp(-(local_test.z**2) / 2)
    assert (
        abs(global_test.p_value - local_test.p_value - upcrossings)
        < 3 * global_test.p_error
        < global_test.p_value
    )


@pytest.mark.parametrize("seed", range(8))
def test_asymptotic_method_rejects_unidentified_mean_and_width(seed):
    mass = fk.Observable("mass", 5.0, 5.6)
    peak = fk.Gaussian(mass, fk.Parameter("mean", 5.28, (5.2, 5.4)), fk.Parameter("width", 0.03))
    background = fk.Exponential(mass, fk.Parameter("slope", -1.0))
    model = fk.Parameter("n_sig", 300) * peak + fk.Parameter("n_bkg", 700) * background
    result = fk.fit(model, model.sample(seed=seed))
    for study in (fk.significance, fk.upper_limit):
        with pytest.raises(fk.FitError, match=r"\['mean', 'width'\] are unidentified"):
            study(result, "n_sig")


def test_significance_returns_bound_without_tail_toys():
    test = fk.significance(fit_floating_peak(300), "s", method="toys", toys=20)
    assert test.is_bound and test.p_value == pytest.approx(1 - 0.05 ** (1 / 20)) and "p <" in repr(test)


def test_hypothesis_tests_reject_weighted_data():
    model = (fk.Parameter("s", 1) + 30) * fk.Uniform(X)
    result = fk.fit(model, fk.Dataset({"x": [0.2, 0.4]}, weights=[20, 30]))
    for study in (fk.significance, fk.upper_limit):
        with pytest.raises(fk.FitError, match="weighted"):
            study(result, "s")


def test_goodness_of_fit_matches_anderson_darling():
    y = fk.Observable("y", -50, 50)
    model = fk.Gaussian(y, fk.Parameter("mean"), fk.Parameter("sigma", 1))
    data = model.sample(100, seed=1)
    result = fk.fit(model, data)
    test = fk.goodness_of_fit(result, 400)
    fitted_values = {"loc": result.values["mean"], "scale": result.values["sigma"]}
    expected_result = stats.goodness_of_fit(
        stats.norm, data["y"], known_params=fitted_values, statistic="ad", n_mc_samples=9
    )
    assert test.statistic == pytest.approx(expected_result.statistic)
    # For a fitted Gaussian, Stephens (1974) has A² above 0.631 in 10% of cases; for a known one it is 1.93.
    assert abs(np.mean(test.toy_statistics > 0.631) - 0.1) < 3 * math.sqrt(0.09 / 400)
    assert fk.goodness_of_fit(fk.fit(model, fk.Uniform(X).sample(500, seed=1)["x"]), 30).is_bound


def test_expected_toy_limits_ignore_large_excess():
    # Without a signal the fit has 170 events of background, for which the asymptotic bands hold well.
    model = fk.Parameter("s", 150) * fk.Gaussian(X, 0.5, 0.03) + fk.Parameter("b", 20) * fk.Uniform(X)
    result = fk.fit(model, model.sample(seed=1))
    with fk.options(threads=1):
        toys, formulae = (fk.upper_limit(result, "s", method=m, seed=2) for m in ("toys", "asymptotic"))
    assert list(toys.bands.values()) == pytest.approx(list(formulae.bands.values()), rel=0.15)


@pytest.mark.parametrize(("observed_count", "max_count"), [(0, 20), (3, 20), (3, 12), (7, 15)])
def test_counting_limit_matches_truncated_poisson(observed_count, max_count):
    from scipy.optimize import brentq

    def compute_truncated_cdf(count, mean):
        return stats.poisson.cdf(count, mean) / stats.poisson.cdf(max_count, mean)

    result = fk.fit(
        fk.Poisson(fk.Observable("n", 0, max_count), fk.Parameter("s", 1.0) + 3), [observed_count]
    )
    expected = brentq(
        lambda s: (
            compute_truncated_cdf(observed_count, s + 3) / compute_truncated_cdf(observed_count, 3) - 0.05
        ),
        0,
        50,
    )
    assert fk.upper_limit(result, "s").observed == pytest.approx(expected, rel=1e-7)
    assert fk.significance(result, "s").p_value == pytest.approx(
        1 - compute_truncated_cdf(observed_count - 1, 3), rel=1e-7
    )


def test_poisson_subclass_with_other_shape_is_not_a_counting_experiment():
    class Geometric(fk.Poisson):
        def shape(self, n):
            return (self.rate / (1 + self.rate)) ** n

    result = fk.fit(Geometric(fk.Observable("n", 0, 400), fk.Parameter("s", 1.0) + 3), [9])
    assert result.values["s"] == pytest.approx(6, rel=1e-4)
    with pytest.raises(fk.FitError, match="pure counting"):
        fk.significance(result, "s", method="exact")
    log_likelihood_ratio = stats.geom.logpmf(10, 1 / 10) - stats.geom.logpmf(10, 1 / 4)
    expected = stats.norm.sf(np.sqrt(2 * log_likelihood_ratio))
    assert fk.significance(result, "s", method="asymptotic").p_value == pytest.approx(expected, rel=1e-4)


def test_significance_supports_signal_that_reduces_count():
    result = fk.fit(fk.Poisson(fk.Observable("n", 0, 500), 100 - fk.Parameter("s", 1.0)), [70])
    assert fk.significance(result, "s").z == pytest.approx(math.sqrt(2 * (70 * math.log(0.7) + 30)))


@pytest.mark.parametrize("scale", [1, 4])
def test_toy_limit_batches_fits_with_unbounded_background(scale, monkeypatch):
    from fitkit.fitting import batch

    full_fits, minimise = [], batch.minimise_problem
    monkeypatch.setattr(batch, "minimise_problem", lambda *a, **k: full_fits.append(1) or minimise(*a, **k))
    background = scale * fk.Parameter("b", 4) * fk.Uniform(X)
    result = fk.fit(fk.Parameter("s", 2) * fk.Gaussian(X, 0.5, 0.05) + background, {"x": []})
    with fk.options(threads=1):
        assert fk.upper_limit(result, "s", toys=200).observed == pytest.approx(2.99573, abs=1e-3)
    assert len(full_fits) < 200


def test_pooling_reduces_variance_of_expected_bands():
    model = fk.Parameter("s", 2) * fk.Gaussian(X, 0.5, 0.05) + fk.Parameter("b", 300) * fk.Uniform(X)
    result = fk.fit(model, model.sample(seed=2))
    with fk.options(threads=1):
        limits = [fk.upper_limit(result, "s", method="toys", toys=400, seed=seed) for seed in range(4)]
    # The quantiles of 400 unpooled toys would have a standard deviation of about 5%.
    assert np.log([limit.expected_limits for limit in limits]).std(axis=0, ddof=1).mean() < 0.025


def test_hypothesis_tests_use_student_distribution_without_point_errors():
    x, y = np.linspace(0, 1, 6), [0.1, 0.5, 0.4, 0.8, 1.2, 1.6]
    result, line = fk.fit(fk.Parameter("a") + fk.Parameter("b") * X, fk.Points(x, y)), stats.linregress(x, y)
    assert fk.significance(result, "b").p_value == pytest.approx(line.pvalue / 2)
    t = stats.t(4)
    expected = line.slope + line.stderr * t.isf(0.05 * t.cdf(line.slope / line.stderr))
    assert fk.upper_limit(result, "b").observed == pytest.approx(expected, rel=1e-6)
    with pytest.raises(fk.FitError, match="requires points with errors"):
        fk.significance(result, "b", method="toys")


def test_log_tail_probabilities_match_mpmath():
    import mpmath

    from fitkit.estimates.gamma_tails import compute_chi2_log_tail
    from fitkit.studies.hypothesis_tests.tail_probabilities import compute_f_log_tail

    for statistic, ndf in [(2000, 1), (2000, 4), (9000, 901)]:
        tail = mpmath.gammainc(ndf / 2, statistic / 2, regularized=True)
        assert compute_chi2_log_tail(statistic, ndf) == pytest.approx(float(mpmath.log(tail)), rel=1e-12)
    for statistic, ndf, residual_ndf in [(5000, 1, 2000), (1e9, 3, 100)]:
        tail = mpmath.betainc(
            residual_ndf / 2, ndf / 2, 0, residual_ndf / (residual_ndf + statistic), regularized=True
        )
        assert compute_f_log_tail(statistic, ndf, residual_ndf) == pytest.approx(
            float(mpmath.log(tail)), rel=1e-7
        )
