import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference_cases import Case
from scipy import optimize, stats

import fitkit as fk

x = fk.Observable("x")


def draw_covariance(rng, size):
    mixing = rng.normal(size=(size, size))
    return 0.01 * mixing @ mixing.T / size + 0.01 * np.eye(size)


def test_line_fit_matches_closed_form():
    rng = np.random.default_rng(1)
    xs, sigmas = rng.uniform(0, 10, 30), rng.uniform(0.5, 2, 30)
    ys, w = rng.normal(1 + 2 * xs, sigmas), sigmas**-2
    result = fk.fit(fk.line(x), fk.Points(xs, ys, error=sigmas))
    covariance = np.array([[w @ xs**2, -w @ xs], [-w @ xs, w.sum()]]) / (
        w.sum() * (w @ xs**2) - (w @ xs) ** 2
    )
    assert_allclose(list(result.values.values()), covariance @ [w @ ys, w @ (xs * ys)], rtol=1e-12)
    assert_allclose(result.covariance.matrix, covariance, rtol=1e-12)
    shifted = fk.fit(result.cost, fix={"slope": result.values["slope"] + result.errors["slope"]})
    assert shifted.minimum - result.minimum == pytest.approx(1, abs=1e-9)
    band = result.predict(result.cost.model, [-5, 20])
    design = np.array([[1, -5], [1, 20]])
    assert_allclose(band.covariance.matrix, design @ covariance @ design.T, rtol=1e-12)
    assert_allclose(band.error, band.covariance.errors)


def test_chi2_treats_errors_as_absolute():
    points = fk.Points([0, 1, 2], [1.01, 1.98, 3.01], error=0.5)
    result = fk.fit(fk.line(x), points)
    assert_allclose(result.covariance.errors, [0.456435, 0.353553], rtol=2e-6)
    quality = result.goodness_of_fit()
    assert (quality.statistic, quality.ndf) == (pytest.approx(0.0024), 1)
    assert quality.p_value == pytest.approx(stats.chi2.sf(0.0024, 1))
    assert_allclose(quality.residuals, [0.02, -0.04, 0.02])
    assert fk.fit(result.cost, fix={"slope": 1}).goodness_of_fit().ndf == 2
    with pytest.raises(ValueError, match=r"3 points .* 4 free parameters"):
        fk.fit(fk.polynomial(x, 3), points)


def test_constraint_adds_one_degree_of_freedom():
    a = fk.Parameter("a")
    result = fk.fit(fk.Chi2(a, fk.Points([0, 1], [1, 2], error=1)) + fk.Constraint(a, 6, 1))
    assert (result.values[a], result.errors[a]) == pytest.approx((3, 3**-0.5))
    assert (result.goodness_of_fit().statistic, result.goodness_of_fit().ndf) == (pytest.approx(14), 2)


@pytest.mark.parametrize("constrained", [False, True])
def test_line_fit_handles_large_x_offset(constrained):
    a, b, k = fk.Parameter("a", 0), fk.Parameter("b", 1), np.arange(10)
    cost = fk.Chi2(a + b * x, fk.Points(1e9 + k, 2 + k / 2, error=1))
    result = fk.fit(cost + fk.Constraint(b, 0.5, 1e4) if constrained else cost)
    assert result.valid
    assert_allclose([result.values[a], result.values[b]], [-499999998, 0.5], rtol=1e-6)
    assert_allclose(result.covariance.errors, [1.10096e8, 0.110096], rtol=1e-5)
    centre = result.predict(a + b * x, 1e9 + 4.5)
    assert (centre.value, centre.error) == pytest.approx((4.25, 0.316228), rel=1e-5)
    assert result.minos(b).upper == pytest.approx(0.110096, rel=1e-4)


@pytest.mark.parametrize("scale", [1e-15, 1, 1e15])
def test_curve_fit_is_invariant_under_unit_change(scale):
    tau, times = fk.Parameter("tau", scale, (0, None)), np.arange(1, 6)
    result = fk.fit(np.exp(-x / tau), fk.Points(scale * times, np.exp(-times / 3), error=0.01))
    error = 0.01 / np.linalg.norm(times / 9 * np.exp(-times / 3))
    assert (result.values[tau] / scale, result.errors[tau] / scale) == pytest.approx((3, error))


def test_curve_fit_converts_small_integers_and_drops_masked_points():
    a = fk.Parameter("a")
    assert fk.fit(a * x**2, fk.Points(np.uint8([100, 200]), [1e4, 4e4], 1)).values[a] == pytest.approx(1)
    result = fk.fit(a, fk.Points(np.arange(4), np.ma.masked_equal([1, 2, 999, 3], 999), error=1))
    assert (result.values[a], result.errors[a]) == pytest.approx((2, 3**-0.5))


def test_scale_error_multiplies_model_unlike_covariance_matrix():
    a = fk.Parameter("a")
    scaled = fk.fit(a, fk.Points([0, 1], [1.5, 1.0], error=[0.15, 0.1], scale_error=0.2))
    assert (scaled.values[a], scaled.errors[a]) == pytest.approx((1.15385, 0.245311), rel=1e-5)
    matrix = fk.fit(a, fk.Points([0, 1], [1.5, 1.0], covariance=[[0.1125, 0.06], [0.06, 0.05]]))
    assert (matrix.values[a], matrix.errors[a]) == pytest.approx((0.882353, 0.218282), rel=1e-5)


def test_correlated_chi2_inverts_badly_scaled_covariance():
    points = fk.Points([0, 1], [1e-10, -1e10], covariance=[[1e-20, 0.5], [0.5, 1e20]])
    assert fk.CorrelatedChi2(fk.Parameter("a"), points)() == pytest.approx(4)


@pytest.mark.parametrize("scale_error", [0, 0.1])
@pytest.mark.parametrize("x_error", [0, 0.2])
@pytest.mark.parametrize("correlated", [False, True])
def test_chi2_value_and_derivatives_match_dense_inverse(correlated, x_error, scale_error):
    rng = np.random.default_rng(2)
    xs, covariance = np.linspace(0, 3, 12), draw_covariance(rng, 12)
    covariance = covariance if correlated else np.diag(covariance.diagonal())
    ys = rng.normal(2 * np.exp(-xs / 1.5), 0.2)
    errors = {"covariance": covariance} if correlated else {"error": covariance.diagonal() ** 0.5}
    points = fk.Points(xs, ys, **errors, x_error=x_error or None, scale_error=scale_error)
    cost = fk.Chi2(fk.Parameter("n", 1.7) * np.exp(-x / fk.Parameter("tau", 1.2)), points)

    def compute_dense_chi2(p):
        f = p[0] * np.exp(-xs / p[1])
        matrix = covariance + np.diag((x_error * f / p[1]) ** 2) + scale_error**2 * np.outer(f, f)
        return (ys - f) @ np.linalg.solve(matrix, ys - f)

    def differentiate_numerically(function, p, h=1e-4):
        return np.array([(function(p + step) - function(p - step)) / (2 * h) for step in h * np.eye(2)])

    start = np.array([1.7, 1.2])
    assert cost() == pytest.approx(compute_dense_chi2(start), rel=1e-12)
    assert_allclose(cost.gradient(), differentiate_numerically(compute_dense_chi2, start), rtol=1e-6)
    assert_allclose(
        cost.hessian(),
        differentiate_numerically(lambda p: differentiate_numerically(compute_dense_chi2, p), start),
        rtol=1e-5,
    )
    result, reference_fit = (
        fk.fit(cost),
        optimize.minimize(compute_dense_chi2, start, method="Nelder-Mead", tol=1e-12),
    )
    assert_allclose(list(result.values.values()), reference_fit.x, rtol=1e-6)
    assert result.goodness_of_fit().statistic == pytest.approx(reference_fit.fun)


def test_equal_xy_errors_give_principal_axis():
    rng = np.random.default_rng(3)
    xs, ys = rng.normal(np.outer([1, 0.7], np.linspace(0, 10, 40)), 1.0)
    axis = np.linalg.eigh(np.cov(xs, ys))[1][:, -1]
    result = fk.fit(fk.line(x), fk.Points(xs, ys, error=1, x_error=1))
    assert result.values["slope"] == pytest.approx(axis[1] / axis[0])


def test_fit_estimates_scatter_of_points_without_errors():
    rng = np.random.default_rng(4)
    xs = np.arange(20.0)
    ys = rng.normal(3 - 0.2 * xs, 0.03)
    result, expected = fk.fit(fk.line(x), fk.Points(xs, ys)), stats.linregress(xs, ys)
    assert_allclose(result.covariance.errors, [expected.intercept_stderr, expected.stderr], rtol=1e-6)
    assert result.minos("slope").upper == pytest.approx(expected.stderr, rel=1e-4)
    assert result.minimum == pytest.approx(np.sum((ys - expected.intercept - expected.slope * xs) ** 2))
    assert result.scatter == pytest.approx((result.minimum / 18) ** 0.5)
    assert result.goodness_of_fit().p_value is None
    assert "scatter is estimated" in repr(result)
    with pytest.raises(ValueError, match="scatter"):
        fk.fit(fk.line(x), fk.Points([0, 1], [1, 2]))


def test_fit_estimates_scatter_per_term():
    rng, a, xs = np.random.default_rng(5), fk.Parameter("a"), np.arange(2000)
    precise, noisy = rng.normal(1, 0.01, 2000), rng.normal(1, 1, 2000)
    result = fk.fit(fk.Chi2(a, fk.Points(xs, precise)) + fk.Chi2(a, fk.Points(xs, noisy)))
    assert result.errors[a] == pytest.approx(stats.sem(precise), rel=1e-3)


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy"])
def test_robust_loss_matches_scipy(loss):
    rng, xs = np.random.default_rng(6), np.linspace(0, 10, 60)
    ys = rng.normal(1 + 0.5 * xs, 0.1) + 8 * (np.arange(60) % 15 == 0)
    result = fk.fit(fk.Chi2(fk.line(x), fk.Points(xs, ys, error=0.1), loss=loss))
    tolerances = dict.fromkeys(["xtol", "ftol", "gtol"], 1e-14)
    peer = optimize.least_squares(lambda p: (ys - p[0] - p[1] * xs) / 0.1, [1, 0.5], loss=loss, **tolerances)
    assert_allclose(list(result.values.values()), peer.x, rtol=1e-6)
    assert result.minimum == pytest.approx(2 * peer.cost)
    assert result.errors["slope"] == pytest.approx(0.1 / xs.std() / 60**0.5, rel=0.4)
    assert result.goodness_of_fit().p_value is None


def test_linear_models_match_numpy():
    rng, u = np.random.default_rng(7), fk.Observable("u", 2, 6)
    xs, ys = np.linspace(2, 6, 50), rng.normal(size=50)
    points = fk.Points(xs, ys, error=1)
    phases = np.outer(xs, [1, 2]) * np.pi / 2
    design_matrix = np.column_stack(
        [np.ones(50), *np.stack([np.cos(phases.T), np.sin(phases.T)], 1).reshape(4, -1)]
    )
    for model, expected in [
        (fk.polynomial(u, 4), np.polynomial.polynomial.polyfit(xs, ys, 4)),
        (fk.legendre_series(u, 7), np.polynomial.Legendre.fit(xs, ys, 7).coef),
        (fk.chebyshev_series(u, 30), np.polynomial.Chebyshev.fit(xs, ys, 30).coef),
        (fk.fourier_series(u, 2), np.linalg.lstsq(design_matrix, ys, rcond=None)[0]),
    ]:
        assert_allclose(list(fk.fit(model, points).values.values()), expected, rtol=1e-7)


def test_multivariate_linear_fit_respects_limits():
    rng, z = np.random.default_rng(8), fk.Observable("z")
    design = rng.normal(size=(30, 2))
    ys = rng.normal(design @ [1, -0.5])
    a, b = (fk.Parameter(name, 1, (0, None)) for name in "ab")
    result = fk.fit(a * x + b * z, fk.Points({"z": design[:, 1], "x": design[:, 0]}, ys, error=1))
    assert_allclose(list(result.values.values()), optimize.nnls(design, ys)[0], atol=1e-10)
    assert result.valid and result.at_limit == ("b",)


@pytest.mark.parametrize("traced", [True, False])
def test_large_curve_fit_matches_scipy(traced):
    def evaluate_peak(x, height, centre, width, floor):
        return height * np.exp(-0.5 * ((x - centre) / width) ** 2) + floor

    xs, start = np.linspace(0, 10, 150_000), [1, 4.5, 1, 0]
    ys = np.random.default_rng(9).normal(evaluate_peak(xs, 2, 5, 0.5, 1), 0.3)
    parameters = [fk.Parameter(f"p{k}", value) for k, value in enumerate(start)]
    model = evaluate_peak(x, *parameters) if traced else fk.Function(evaluate_peak, x, *parameters)
    result = fk.fit(model, fk.Points(xs, ys, error=0.3), errors="fisher")
    values, covariance = optimize.curve_fit(
        evaluate_peak, xs, ys, start, np.full(len(xs), 0.3), absolute_sigma=True
    )
    assert_allclose(list(result.values.values()), values, rtol=1e-6)
    assert_allclose(result.covariance.errors, covariance.diagonal() ** 0.5, rtol=1e-4)


@pytest.mark.parametrize("error_type", ["independent", "correlated", "scaled", "uncertain x"])
def test_curve_toys_give_uniform_p_values(error_type):
    rng, truth = np.random.default_rng(10), {"intercept": 1, "slope": 2}
    errors = {
        "independent": {"error": np.linspace(0.1, 0.3, 8)},
        "correlated": {"covariance": draw_covariance(rng, 8)},
        "scaled": {"error": 0.1, "scale_error": 0.1},
        "uncertain x": {"error": 0.1, "x_error": 0.1},
    }[error_type]
    cost = fk.Chi2(fk.line(x), fk.Points(np.arange(8), np.zeros(8), **errors))
    fits = [fk.fit(cost.remeasured(truth, rng), start=truth) for _ in range(200)]
    assert stats.kstest([fit.goodness_of_fit().p_value for fit in fits], "uniform").pvalue > 0.005
    assert stats.kstest([(f.values["slope"] - 2) / f.errors["slope"] for f in fits], "norm").pvalue > 0.005


def test_ranges_select_points_and_result_supports_pickling():
    points = fk.Points([0, 1, 2, 3, 4], [0, 1, 99, 3, 4], error=1)
    result = pickle.loads(pickle.dumps(fk.fit(fk.line(x), points, ranges=[(0, 1), (3, 4)])))
    assert (result.values["slope"], result.excluded) == (pytest.approx(1), 1)
    assert result.minos("slope").upper == pytest.approx(10**-0.5)


def test_chi2_rejects_invalid_input():
    points, a = fk.Points([-1, 1, 2], [1, 2, 3], error=1), fk.Parameter("a", 1)
    with pytest.raises(ValueError, match="x = -1"):
        fk.fit(a * np.log(x), points)
    with pytest.raises(ValueError, match="or a Python function"):
        fk.Chi2("a * x", points)
    with pytest.raises(ValueError, match=r"fk\.Points"):
        fk.Chi2(a * x, [1, 2, 3])
    with pytest.raises(ValueError, match="huber"):
        fk.Chi2(a * x, points, loss="l1")
    with pytest.raises(ValueError, match="fisher"):
        fk.fit(a * x, points, errors="minos")


@pytest.mark.parametrize("name", ["pantheon_lcdm", "pantheon_wcdm"])
def test_supernova_fit_matches_reference(reference, name):
    c = Case(reference, name)
    zcmb, zhel, mb, dmb = np.loadtxt(c.data_directory / "lcparam_DS17f.txt", usecols=(1, 2, 4, 5)).T
    systematic = np.loadtxt(c.data_directory / "sys_DS17f.txt", skiprows=1).reshape(40, 40)
    z, cmb, helio = map(fk.Observable, ["z", "zcmb", "zhel"])
    dark_energy = (1 - c.Om) * ((1 + z) ** (3 * (1 + c.w)) if name == "pantheon_wcdm" else 1)
    distance = fk.integral(1 / np.sqrt(c.Om * (1 + z) ** 3 + dark_energy), z, 0, cmb)
    points = fk.Points({"zcmb": zcmb, "zhel": zhel}, mb, error=dmb, covariance=systematic)
    result = c.assert_fit_matches(fk.CorrelatedChi2(c.M + 5 * np.log10((1 + helio) * distance), points))
    assert result.goodness_of_fit().ndf == c.spec["ndof"]


def test_errors_stay_absolute_in_sum_with_errorless_term():
    a, b = fk.Parameter("a"), fk.Parameter("b")
    stated = fk.Chi2(a, fk.Points([0, 1, 2, 3], [1.01, 0.99, 1.02, 0.98], error=0.5))
    result = fk.fit(stated + fk.Chi2(b, fk.Points([0, 1, 2, 3], [1, 2, 3, 4])))
    assert result.errors[a] == pytest.approx(0.5 / 4**0.5)


def test_ranges_select_points_for_constant_model():
    a = fk.Parameter("a")
    result = fk.fit(a, fk.Points([0, 1, 2], [1, 3, 99], error=1), ranges=(0, 1))
    assert (result.values[a], result.excluded) == (pytest.approx(2), 1)


def test_toys_use_estimated_residual_std_equal_to_one():
    cost = fk.Chi2(fk.Parameter("a"), fk.Points(np.arange(900), np.zeros(900))).replace_residual_std(1.0)
    assert cost.remeasured({"a": 50}, np.random.default_rng(1)).data.y.std() == pytest.approx(1, rel=0.1)


def test_range_bound_none_is_unbounded(tmp_path):
    points, mean = fk.Points([0, 1, 2, 3], [1, 2, 4, 8], error=1), fk.Parameter("mean")
    assert fk.fit(mean, points, ranges=(2, None)).values["mean"] == pytest.approx(6)
    fk.save(tmp_path / "cost.json", cost=fk.Chi2(mean, points, ranges=[(None, 0.5), (2.5, None)]))
    assert fk.fit(fk.load(tmp_path / "cost.json")["cost"]).values["mean"] == pytest.approx(4.5)
    with pytest.raises(fk.InputError, match="span 0 to 3"):
        fk.fit(mean, points, ranges=(5, None))


def test_curve_fit_requires_points_object():
    with pytest.raises(fk.InputError, match=r"fk\.Points"):
        fk.fit(fk.line(x), ([0, 1, 2], [1, 2, 4]))


def test_ranges_select_points_by_observable_name(tmp_path):
    z, a = fk.Observable("z"), fk.Parameter("a")
    points = fk.Points({"x": [1, 2, 3, 4], "z": [1, 1, 2, 2]}, [2, 99, 12, 99], error=1)
    cost = fk.Chi2(a * x * z, points, ranges=[{x: (None, 1)}, {"x": (3, 3.5), "z": (2, None)}])
    fk.save(tmp_path / "cost.json", cost=cost)
    for result in map(fk.fit, (cost, fk.load(tmp_path / "cost.json")["cost"])):
        assert (result.values["a"], result.excluded) == (pytest.approx(2), 2)
