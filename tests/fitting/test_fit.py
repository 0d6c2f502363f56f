"""Values, errors and validity, compared with closed forms."""

import concurrent.futures
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import fitkit as fk

wide_x = fk.Observable("x", -50, 50)


def build_chi2(quantity, values, error=1.0):
    return fk.Chi2(quantity, fk.Points(np.arange(len(values)), values, error=error))


def test_poisson_fit_matches_sample_mean():
    counts, rate = np.random.default_rng(1).poisson(3.3, 200), fk.Parameter("rate", 1)
    result = fk.fit(fk.Poisson(fk.Observable("n", 0, None), rate), {"n": counts})
    assert (result.values[rate], result.errors[rate]) == pytest.approx(
        (counts.mean(), counts.sum() ** 0.5 / 200)
    )


@pytest.mark.parametrize("unit", [1e-15, 1, 1e15])
def test_lifetime_fit_is_unit_invariant(unit):
    t, tau = fk.Observable("t", 0, 1000 * unit), fk.Parameter("tau", unit, (0, None))
    for model in (fk.Exponential(t, -1 / tau), fk.Decay(t, tau), fk.Generic(np.exp(-t / tau), t)):
        result = fk.fit(model, unit * np.arange(1, 6))
        assert (result.values[tau] / unit, result.errors[tau] / unit) == pytest.approx((3, 3 / 5**0.5))


@pytest.mark.parametrize("errors", ["hesse", "fisher"])
@pytest.mark.parametrize("n", [10, 300_000])
def test_gaussian_fit_converges_from_distant_start_without_limits(n, errors):
    values = np.random.default_rng(2).normal(1, 0.01, n)
    result = fk.fit(fk.Gaussian(wide_x, fk.Parameter("m", 3), fk.Parameter("s", 5)), values, errors=errors)
    assert_allclose(list(result.values.values()), [values.mean(), values.std()], rtol=1e-7)
    assert_allclose(result.covariance.errors, values.std() / np.sqrt([n, 2 * n]), rtol=1e-5)


def test_fit_keeps_precision_with_float32_data():
    values = np.repeat(np.float32([5279, 5281]), 500_000)
    model = fk.Gaussian(fk.Observable("x", 5200, 5360), fk.Parameter("m", 5270), fk.Parameter("s", 5))
    result = fk.fit(model, values)
    assert_allclose(list(result.values.values()), [5280, 1], rtol=1e-8)
    assert_allclose(result.covariance.errors, [0.001, 0.000707107], rtol=1e-5)


def test_yields_sum_to_event_count():
    yields = [fk.Parameter(f"n{k}", 100) for k in range(3)]
    model = sum(n * fk.Gaussian(wide_x, k, 0.8) for k, n in enumerate(yields))
    total = fk.fit(model, model.sample(1234, seed=3)).propagate(sum(yields))
    assert (total.value, total.error) == pytest.approx((1234, 1234**0.5))


def test_cost_types_share_chi_square_scale():
    m, n = fk.Parameter("m"), fk.Parameter("n", 1)
    result = fk.fit(build_chi2(m, [1]) + fk.NLL(fk.Gaussian(wide_x, m, 1), [3]))
    assert (result.values[m], result.errors[m]) == pytest.approx((2, 0.5**0.5))
    result = fk.fit(n * fk.Uniform(wide_x), [1, 2, 3])
    assert (result.values[n], result.errors[n]) == pytest.approx((3, 3**0.5))
    assert (result.minos()[n].lower, result.minos()[n].upper) == pytest.approx((-1.41603, 2.08024), rel=1e-5)


@pytest.mark.parametrize("build_cost", [build_chi2, lambda a, v: fk.NLL(fk.Gaussian(wide_x, a, 1), v)])
def test_fit_converges_from_start_on_limit(build_cost):
    result = fk.fit(build_cost(fk.Parameter("a", 0, (0, 10)), [2, 3, 4]))
    assert (result.values["a"], result.errors["a"]) == pytest.approx((3, 3**-0.5))


@pytest.mark.parametrize("high", [None, 100])
@pytest.mark.parametrize(
    "build_cost", [lambda a: build_chi2(a, [-3], 10), lambda a: fk.Constraint(a, -3, 10)]
)
def test_fit_reports_minimum_on_limit(build_cost, high):
    result = fk.fit(build_cost(fk.Parameter("a", 5, (0, high))))
    assert result.valid and result.at_limit == ("a",) and "'a' is at a limit" in result.message
    assert (result.values["a"], result.errors["a"]) == (0, pytest.approx(10))
    interval = result.minos("a")
    assert interval.ends == pytest.approx((0, 7.44031), rel=1e-5)
    assert interval.lower_at_limit and not interval.upper_at_limit


def test_fit_converges_from_start_on_maximum():
    a = fk.Parameter("a", 0)
    assert abs(fk.fit(fk.CustomCost((a**2 - 4) ** 2)).values[a]) == pytest.approx(2)


def test_errors_are_exact_with_fixed_middle_parameter():
    a, b, c = fk.Parameter("a"), fk.Parameter("b", 1, fixed=True), fk.Parameter("c")
    result = fk.fit(fk.Constraint([a, b, c], [1, 2, 3], [0.1, 1, 0.01]))
    assert_allclose(result.covariance.errors, [0.1, 0, 0.01])


def test_error_matches_laplace_median_despite_kinks():
    values, m = np.random.default_rng(4).laplace(1, 2, 2001), fk.Parameter("m", 0.3)
    result = fk.fit(fk.Generic(np.exp(-abs(wide_x - m) / 2), wide_x), values)
    assert result.valid
    assert result.values[m] == pytest.approx(np.median(values), abs=1e-3)
    assert result.errors[m] == pytest.approx(2 / 2001**0.5, rel=0.2)


def test_fit_minimises_rosenbrock_python_function():
    a, b = fk.Parameter("a", -1.2), fk.Parameter("b", 1)
    result = fk.fit(fk.CustomCost(lambda a, b: float(optimize.rosen(np.array([a, b]))), [a, b]))
    assert_allclose(list(result.values.values()), [1, 1], atol=1e-5)
    assert_allclose(result.covariance.matrix, 2 * np.linalg.inv(optimize.rosen_hess(np.ones(2))), rtol=1e-3)


@pytest.mark.parametrize(
    "option", [{"fix": {"b": 1}}, {"start": {"b": 1}}, {"fix": {"a": 5}}, {"start": {"a": 5}}]
)
def test_fit_rejects_unknown_names_and_values_outside_limits(option):
    with pytest.raises(ValueError, match=r"no parameter 'b'|'a': the value 5"):
        fk.fit(build_chi2(fk.Parameter("a", 0, (0, 1)), [1]), **option)


def test_unknown_parameter_name_raises_in_every_call():
    model = fk.Gaussian(wide_x, fk.Parameter("a"), 1)
    cost, unknown_values = fk.NLL(model, [1]), {"b": 1}
    for call in (
        lambda: fk.Fit(cost).fix("b", 1),
        lambda: fk.Fit(cost).release("b"),
        lambda: cost(at=unknown_values),
        lambda: model.pdf([0], at=unknown_values),
        lambda: model.sample(3, at=unknown_values),
    ):
        with pytest.raises(ValueError, match="no parameter 'b'"):
            call()


def test_stepwise_fit_matches_iminuit():
    values = np.random.default_rng(5).normal(1, 2, 50)
    mean, sigma = fk.Parameter("mean"), fk.Parameter("sigma", 1, (0.1, 10))
    fit = fk.Fit(fk.NLL(fk.Gaussian(wide_x, mean, sigma), values))
    fit.fix("mean", 0)
    assert fit.migrad().values[sigma] == pytest.approx(np.mean(values**2) ** 0.5)
    fit.release("mean")
    fit.migrad()
    assert fit.hesse().errors[mean] == pytest.approx(values.std() / 50**0.5)
    intervals, minuit = fit.minos(), fit.minuit
    assert_allclose(minuit.errors, fit.result.covariance.errors, rtol=1e-3)
    for name, minuit_error in minuit.migrad().minos().merrors.items():
        assert_allclose(
            [intervals[name].lower, intervals[name].upper],
            [minuit_error.lower, minuit_error.upper],
            rtol=2e-3,
        )
    assert (mean.value, mean.fixed, sigma.value) == (0, False, 1)
    fit.result.apply()
    assert mean.value == pytest.approx(values.mean())


def test_fit_is_bitwise_independent_of_thread_count():
    model = fk.Gaussian(wide_x, fk.Parameter("m"), fk.Parameter("s", 2))
    samples = [model.sample(200_000, seed=seed) for seed in range(4)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        threaded_results = list(pool.map(lambda data: fk.fit(model, data), samples * 2))[4:]
    with fk.options(threads=1):
        assert [dict(fk.fit(model, data).values) for data in samples] == [
            dict(r.values) for r in threaded_results
        ]


def test_small_sample_fit_escapes_local_minimum():
    x = fk.Observable("x", 0, 10)
    mean, sigma = fk.Parameter("mean", 5, (3, 7)), fk.Parameter("sigma", 0.5, (0.05, 2))
    model = fk.Parameter("n_sig", 30, (0, 200)) * fk.Gaussian(x, mean, sigma) + 70 * fk.Uniform(x)
    for seed in range(10):
        cost = fk.ExtendedNLL(model, model.sample(seed=seed))
        reference_fit = optimize.minimize(
            lambda p, cost=cost: cost(at=dict(zip(cost.parameters, p, strict=True))),
            [p.value for p in cost.parameters],
            bounds=[p.bounds for p in cost.parameters],
            method="Nelder-Mead",
        )
        assert fk.fit(cost, start={"mean": 5.9, "sigma": 0.15}).minimum < reference_fit.fun + 1e-3


@pytest.mark.parametrize("size", [90, 300])  # the Hessian is factorised as a dense or as a sparse matrix
def test_large_fit_matches_known_covariance(size):
    rng = np.random.default_rng(6)
    parameters, means = [fk.Parameter(f"p{k}", 1) for k in range(size)], rng.normal(size=size)
    steps = [parameters[0], *(b - a for a, b in itertools.pairwise(parameters))]
    result = fk.fit(
        sum(fk.CustomCost(2 * np.cosh(step - mean)) for step, mean in zip(steps, means, strict=True))
    )
    assert result.valid
    assert_allclose(list(result.values.values()), np.cumsum(means), atol=1e-8)
    assert_allclose(result.covariance.matrix, 1 + np.minimum.outer(range(size), range(size)), rtol=1e-6)
    assert result.minos("p3").upper == pytest.approx(4 * np.arccosh(1 + 1 / 8), rel=1e-4)


def test_fisher_errors_reject_end_point_parameter():
    model = fk.Argus(fk.Observable("m", 5.2, 5.3), fk.Parameter("end", 5.29), fk.Parameter("c", -20))
    with pytest.raises(fk.FitError, match="'end' moves an end point"):
        fk.fit(model, model.sample(2000, seed=1), errors="fisher")


def test_shared_parameter_matches_closed_form_with_many_channels():
    shared, values = fk.Parameter("shared", 1), np.random.default_rng(7).normal(size=(2, 260))
    channel_parameters = [fk.Parameter(f"channel{k}") for k in range(260)]
    cost = sum(
        fk.CustomCost((a - u) ** 2 + (a + shared - v) ** 2)
        for a, u, v in zip(channel_parameters, *values, strict=True)
    )
    result = fk.fit(cost)
    assert result.values[shared] == pytest.approx(np.mean(values[1] - values[0]))
    assert result.errors[shared] == pytest.approx((2 / 260) ** 0.5)
    assert result.covariance["channel3", "channel200"] == pytest.approx(0.5 / 260)


@pytest.mark.parametrize("errors", ["hesse", "fisher"])
@pytest.mark.parametrize("weights", [None, [1, 2, 1, 2]])
def test_ill_conditioned_line_keeps_precision_in_sum_with_likelihood(weights, errors):
    a, b, m, s = (fk.Parameter(*pair) for pair in zip("abms", (0, 1, 3, 20), strict=True))
    k, events = np.arange(10), [0.1, 0.5, 1.2, 0.3]
    line = fk.Chi2(a + b * fk.Observable("t"), fk.Points(1e9 + k, 2 + k / 2, error=1))
    result = fk.fit(
        line + fk.NLL(fk.Gaussian(wide_x, m, s), fk.Dataset({"x": events}, weights=weights)), errors=errors
    )
    midpoint = result.propagate(a + b * (1e9 + 4.5))
    assert result.valid
    assert (result.values[b], result.errors[b]) == pytest.approx((0.5, 82.5**-0.5), rel=1e-5)
    assert (midpoint.value, midpoint.error) == pytest.approx((4.25, 0.1**0.5), rel=1e-5)
    assert result.values[m] == pytest.approx(np.average(events, weights=weights))
    assert result.minos()[b].upper == pytest.approx(82.5**-0.5, rel=1e-3)


def test_nested_fit_preserves_outer_fit():
    def compute_profile(a):
        return fk.fit(fk.Constraint(inner, a, 1) + fk.Constraint(inner, 4, 1)).minimum

    inner = fk.Parameter("inner")
    result = fk.fit(fk.CustomCost(compute_profile, [fk.Parameter("a", 1)]))
    assert (result.values["a"], result.errors["a"]) == pytest.approx((4, 2**0.5), rel=1e-4)
