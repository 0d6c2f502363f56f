"""Relative and correlated x errors, asymmetric y errors, complex points and rounded readings."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy.optimize import least_squares

import fitkit as fk

x = fk.Observable("x")
XS = np.linspace(1, 5, 12)
YS = np.random.default_rng(5).normal(6 * np.exp(-XS / 2), 0.1)
DECAY = fk.Parameter("height", 5) * np.exp(-x / fk.Parameter("tau", 2.2))
FREQUENCIES = np.geomspace(0.1, 20, 15)
NOISE = np.random.default_rng(2).normal(0, 0.05, (15, 2)) @ [1, 1j]
IMPEDANCES = 3 / (1 + 0.8j * FREQUENCIES) + NOISE


def compute_impedance(frequency, resistance=2.0, tau=1.0):
    return resistance / (1 + 1j * frequency * tau)


def compute_impedance_in_loop(frequency, resistance=2.0, tau=1.0):
    return np.array([compute_impedance(value, resistance, tau) for value in frequency])


def differentiate_numerically(function, values):
    return np.array(
        [(function(values + h) - function(values - h)) / 2e-5 for h in 1e-5 * np.eye(len(values))]
    )


def test_common_x_offset_enters_intercept_error_only():
    plain = fk.fit(fk.line(x), fk.Points(XS, YS, error=0.1))
    result = fk.fit(fk.line(x), fk.Points(XS, YS, error=0.1, x_error=fk.Source(0.3, correlation=1)))
    assert dict(result.values) == pytest.approx(dict(plain.values))
    assert result.errors["slope"] == pytest.approx(plain.errors["slope"])
    expected = np.hypot(plain.errors["intercept"], 0.3 * plain.values["slope"])
    assert result.errors["intercept"] == pytest.approx(expected)


def test_x_scale_error_enters_lifetime_error_only():
    plain = fk.fit(DECAY, fk.Points(XS, YS, error=0.1), errors="fisher")
    result = fk.fit(DECAY, fk.Points(XS, YS, error=0.1, x_scale_error=0.04), errors="fisher")
    expected = [plain.errors["height"], np.hypot(plain.errors["tau"], 0.04 * plain.values["tau"])]
    assert list(result.errors.values()) == pytest.approx(expected, rel=1e-5)


def test_correlated_x_errors_match_dense_chi2_and_its_derivatives():
    matrix = 0.01 * np.exp(-np.abs(XS[:, None] - XS))
    options = {"x_error": 0.03, "x_relative_error": 0.02, "x_covariance": matrix, "scale_error": 0.05}
    cost = fk.Chi2(DECAY, fk.Points(XS, YS, error=0.1, **options), ranges=[(1.2, 9)])

    def compute_dense_chi2(values):
        curve = values[0] * np.exp(-XS / values[1])
        x_covariance = matrix + np.diag(0.03**2 + (0.02 * XS) ** 2)
        covariance = 0.01 * np.eye(12) + np.outer(curve, curve) * (x_covariance / values[1] ** 2 + 0.05**2)
        return (YS - curve)[1:] @ np.linalg.solve(covariance[1:, 1:], (YS - curve)[1:])

    start = np.array([5, 2.2])
    assert cost() == pytest.approx(compute_dense_chi2(start), rel=1e-12)
    assert_allclose(cost.gradient(), differentiate_numerically(compute_dense_chi2, start), rtol=1e-7)
    hessian = differentiate_numerically(lambda v: cost.gradient(at={"height": v[0], "tau": v[1]}), start)
    assert_allclose(cost.hessian(), hessian, rtol=1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_asymmetric_errors_match_average(seed):
    rng = np.random.default_rng(seed)
    values, (minus, plus) = rng.normal(10, 1, 6), rng.uniform(0.5, 2, (2, 6))
    expected = fk.average(values, error_minus=minus, error_plus=plus)
    result = fk.fit(
        fk.Parameter("level", 9), fk.Points(range(6), values, error_minus=-minus, error_plus=plus)
    )
    assert result.valid
    assert result.values["level"] == pytest.approx(expected.value, abs=1e-3 * expected.error)
    assert result.errors["level"] == pytest.approx(expected.error, rel=1e-3)
    assert result.goodness_of_fit().statistic == pytest.approx(expected.chi2, rel=1e-3)


def test_asymmetric_cost_has_exact_gradient_with_x_errors():
    cost = fk.Chi2(DECAY, fk.Points(XS, YS, error_minus=0.1, error_plus=0.25, x_error=0.1))
    expected = differentiate_numerically(lambda v: cost(at={"height": v[0], "tau": v[1]}), np.array([5, 2.2]))
    assert_allclose(cost.gradient(), expected, rtol=1e-6)
    assert fk.fit(cost).valid


def test_asymmetric_toys_are_unbiased():
    points = fk.Points(np.arange(20_000), np.zeros(20_000), error_minus=1, error_plus=2)
    toy = fk.Chi2(fk.Parameter("level", 0), points).remeasured({"level": 3}, np.random.default_rng(0))
    result = fk.fit(toy)
    assert abs(result.values["level"] - 3) < 3 * result.errors["level"]


@pytest.mark.parametrize("function", [compute_impedance, compute_impedance_in_loop])
@pytest.mark.parametrize("error", [0.05, 0.05 + 0.1j, None])
def test_complex_points_match_least_squares(function, error):
    sigmas = {0.05: (0.05, 0.05), 0.05 + 0.1j: (0.05, 0.1), None: (1, 1)}[error]

    def compute_residuals(values):
        difference = (IMPEDANCES - compute_impedance(FREQUENCIES, *values))[FREQUENCIES < 10]
        return np.concatenate([difference.real / sigmas[0], difference.imag / sigmas[1]])

    peer = least_squares(compute_residuals, [2, 1], xtol=1e-14, ftol=1e-14)
    variance = 1 if error else 2 * peer.cost / (len(peer.fun) - 2)
    points = fk.Points(FREQUENCIES, IMPEDANCES, error=error)
    result = fk.fit(function, points, ranges=[(0, 10)], errors="fisher")
    assert_allclose(list(result.values.values()), peer.x, rtol=1e-5)
    assert_allclose(result.covariance.matrix, variance * np.linalg.inv(peer.jac.T @ peer.jac), rtol=1e-4)
    assert result.goodness_of_fit().ndf == len(peer.fun) - 2


FEATURES = {
    "x": (DECAY, fk.Points(XS, YS, error=0.1, x_relative_error=0.02, x_scale_error=0.03)),
    "asymmetric": (DECAY, fk.Points(XS, YS, error_minus=0.08, error_plus=0.12, x_error=0.02)),
    "complex": (compute_impedance, fk.Points(FREQUENCIES, IMPEDANCES, error=0.05)),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_toys_have_unit_pull_width(feature):
    result, rng = fk.fit(*FEATURES[feature]), np.random.default_rng(1)
    fits = [fk.fit(result.cost.remeasured(result, rng), start=result) for _ in range(100)]
    pulls = [(fit.values["tau"] - result.values["tau"]) / fit.errors["tau"] for fit in fits]
    assert abs(np.mean(pulls)) < 0.3
    assert np.std(pulls) == pytest.approx(1, abs=0.22)


@pytest.mark.parametrize("feature", FEATURES)
def test_fit_is_saved_and_plotted(feature, tmp_path):
    result = fk.fit(*FEATURES[feature], ranges=[(1.1, 9)])
    fk.save(tmp_path / "cost.json", cost=result.cost)
    loaded = fk.load(tmp_path / "cost.json")["cost"]
    assert loaded(at=result) == result.cost(at=result)
    for name in ("y", "error_minus", "error_plus", "x_covariances"):
        assert_equal(getattr(loaded.data, name), getattr(result.cost.data, name))
    axes, points = np.ravel(fk.plot(result, parameters=True)), loaded.data
    fk.plot(points)
    plt.close("all")
    assert len(axes) == 1 + points.is_complex
    is_fitted = (points.x >= 1.1) & (points.x <= 9)
    for ax, get_part in zip(axes, (np.real, np.imag), strict=False):
        bars = np.array(ax.containers[0].lines[2][-1].get_segments())[:, :, 1]
        assert_allclose(bars[:, 0], get_part(points.y - points.error_minus)[is_fitted])
        assert_allclose(bars[:, 1], get_part(points.y + points.error_plus)[is_fitted])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: fk.Points(XS, YS, error_minus=1), "both error_minus"),
        (lambda: fk.Points(XS, YS, error=np.ones((2, 12))), "error_minus= and error_plus="),
        (lambda: fk.Points(XS, YS, error_minus=1, error_plus=2, scale_error=0.1), "independent real values"),
        (lambda: fk.Points(XS, YS + 1j, x_error=0.1), "complex y values cannot have x errors"),
        (lambda: fk.Points(XS, YS, x_covariance=np.eye(3)), "12"),
        (lambda: fk.Chi2(DECAY, fk.Points(XS, YS + 1j)), "both be real or both be complex"),
        (lambda: fk.Chi2(DECAY, fk.Points(XS, YS, x_scale_error=0.1)), "need y errors"),
        (lambda: fk.Chi2(DECAY, fk.Points(XS, YS, error_minus=1, error_plus=2), loss="huber"), "loss=None"),
    ],
)
def test_unsupported_combinations_are_refused(action, message):
    with pytest.raises(fk.InputError, match=message):
        action()


@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy"])
@pytest.mark.parametrize(("slope", "step"), [(0, 1), (3, 0.25)])
def test_robust_scatter_of_rounded_readings_is_not_zero(loss, slope, step):
    xs, noise = np.arange(40), np.rint(np.random.default_rng(0).normal(0, 0.45, 40))
    readings = step * (slope * xs + noise + 50 * (xs == 7))
    result = fk.fit(fk.Chi2(fk.line(x), fk.Points(xs, readings), loss=loss))
    expected = step * noise.std() / xs.std() / np.sqrt(40)
    assert 0.4 < result.errors["slope"] / expected < 2


@pytest.mark.parametrize("tau", [-0.0058, -1e-5])
def test_plot_draws_overflowing_curve(tau):
    cost = fk.Chi2(DECAY, fk.Points(XS, YS, error=0.1))
    ax = fk.plot(cost, at={"tau": tau}, parameters=True)
    ax.figure.canvas.draw()
    plt.close(ax.figure)
    assert np.isfinite(ax.get_ylim()).all()
