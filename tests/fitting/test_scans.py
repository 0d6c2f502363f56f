import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fitkit as fk

x = fk.Observable("x", -50, 50)
VALUES = np.random.default_rng(1).normal(1, 2, 12)
POINTS = fk.Points([0, 1, 2], [1.01, 1.98, 3.01], error=0.5)


@pytest.fixture(name="gaussian_result")
def fit_gaussian():
    return fk.fit(fk.Gaussian(x, fk.Parameter("mean"), fk.Parameter("sigma", 1)), VALUES)


def test_mean_profile_matches_closed_form(gaussian_result):
    profile = gaussian_result.profile("mean")
    offsets = (profile.values - VALUES.mean()) / VALUES.std()
    assert_allclose(profile.rise, 12 * np.log1p(offsets**2), atol=1e-4)
    assert_allclose(profile.rise[[0, -1]], 9, rtol=1e-4)
    half_width = VALUES.std() * np.expm1(stats.chi2.ppf(0.95, 1) / 12) ** 0.5
    assert (profile.interval(0.95).lower, profile.interval(0.95).upper) == pytest.approx(
        (-half_width, half_width)
    )
    unprofiled = gaussian_result.profile("mean", profile.values, profiled=False)
    assert_allclose(unprofiled.rise, 12 * offsets**2, atol=1e-6)
    assert unprofiled.interval().upper == pytest.approx(VALUES.std() / 12**0.5)


def test_contour_points_match_level(gaussian_result):
    contour = gaussian_result.contour("mean", "sigma", cl=0.95)
    delta_costs = [
        gaussian_result.cost(at={"mean": m, "sigma": s}) - gaussian_result.minimum for m, s in contour.points
    ]
    assert_allclose(delta_costs, stats.chi2.ppf(0.95, 2), rtol=1e-5)
    assert contour.cl == pytest.approx(0.95)


def test_unit_level_contour_spans_profiled_errors():
    result = fk.fit(fk.polynomial(x, 2), POINTS)
    contour = result.contour("c2", "c1", rise=1, points=200)
    assert_allclose(np.ptp(contour.points, axis=0) / 2, [result.errors["c2"], result.errors["c1"]], rtol=1e-3)


def test_contour_follows_limit():
    a, b = fk.Parameter("a", 1, (0, None)), fk.Parameter("b")
    points = fk.fit(fk.Constraint([a, b], [0.5, 0], [1, 1])).contour(a, b, rise=1).points
    on_circle = np.isclose(np.hypot(points[:, 0] - 0.5, points[:, 1]), 1)
    assert (on_circle | np.isclose(points[:, 0], 0)).all() and points[:, 0].min() == 0


def test_scans_preserve_result_and_parameters():
    def evaluate_line(x, a, b):
        if b > 1.9:
            raise RuntimeError("the user's function fails here")
        return a + b * x

    a, b = fk.Parameter("a", 0.5, (-9, 9)), fk.Parameter("b", 0.5)
    result = fk.fit(fk.Function(evaluate_line, x, a, b), POINTS)
    before = repr((a, b, result, result.values, result.errors))
    (
        result.minos(),
        result.profile("a", [0.8, 1.2]),
        result.propagate(a / b),
        fk.fit(result.cost, fix={"a": 0}),
    )
    first, second = (result.contour(a, b, rise=4).points for _ in range(2))
    with pytest.raises(RuntimeError, match="fails here"):
        result.profile("b", [1, 1.5, 2])
    assert (first == second).all()
    assert repr((a, b, result, result.values, result.errors)) == before


def test_scans_raise_on_lower_minimum():
    a = fk.Parameter("a", 1)
    result = fk.fit(fk.CustomCost(0.5 * (a**2 - 1) ** 2 + 0.2 * a))
    for run_scan in (result.minos, lambda: result.profile("a")):
        with pytest.raises(fk.LowerMinimumError, match="lower minimum") as error_info:
            run_scan()
        assert fk.fit(result.cost, start=error_info.value.values).minimum < result.minimum - 0.3


def test_scans_reject_invalid_arguments(gaussian_result):
    limited = fk.fit(fk.Constraint(fk.Parameter("a", 0, (-1, 1)), 0, 1))
    for scan, pattern in [
        (lambda: gaussian_result.profile("width"), "no parameter 'width'"),
        (lambda: gaussian_result.minos(cl=95), "between 0 and 1"),
        (lambda: gaussian_result.contour("mean", "mean"), "two different"),
        (lambda: gaussian_result.contour("mean", "sigma", cl=0.9, rise=1), "either"),
        (lambda: limited.profile("a", [0, 2]), r"in \[-1.0, 1.0\]"),
        (lambda: fk.fit(gaussian_result.cost, fix="mean").minos("mean"), "is fixed"),
        (gaussian_result.goodness_of_fit, "toys"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            scan()


def test_minos_raises_on_unbounded_profile():
    a, b = fk.Parameter("a", 0.1), fk.Parameter("b", 0.1)
    result = fk.fit(fk.CustomCost(a**2 + (0.5 - a) * b**2))  # no minimum in b beyond a = 0.5
    with pytest.raises(fk.FitError, match=r"lower minimum|does not converge"):
        result.minos("a")


def test_scans_render_escaped_html_tables():
    a, b = fk.Parameter("a<1"), fk.Parameter("b")
    result = fk.fit(fk.Constraint([a, b], [3, 0], [0.5, 1]))
    for scan, cell in [
        (result.minos(a), "+0.50"),
        (result.profile(a, [2, 3.5]), "4"),
        (result.contour(a, b, rise=1, points=4), "3.5"),
    ]:
        html = scan._repr_html_()
        assert f"<td>{cell}</td>" in html and "a&lt;1" in html and "a<1" not in html


def test_intervals_use_student_t_for_points_without_errors(tmp_path):
    xs, ys = np.arange(5.0), np.array([0.3, 0.9, 2.4, 2.8, 4.3])
    result, reference = fk.fit(fk.line(x), fk.Points(xs, ys)), stats.linregress(xs, ys)
    half_width = stats.t(3).isf(0.025) * reference.stderr
    for interval in (result.minos("slope", cl=0.95), result.profile("slope").interval(0.95)):
        assert interval.ends == pytest.approx(
            (reference.slope - half_width, reference.slope + half_width), rel=1e-5
        )
    assert result.minos("slope").upper == pytest.approx(reference.stderr, rel=1e-5)
    fk.save(tmp_path / "contour.json", contour=result.contour("slope", "intercept", cl=0.9))
    contour = fk.load(tmp_path / "contour.json")["contour"]
    assert (contour.rise, contour.cl) == pytest.approx((2 * stats.f(2, 3).isf(0.1), 0.9))


def test_scatter_ndf_matches_welch_formula_per_parameter():
    first, second = np.array([1.0, 2.0, 4.0]), np.array([0.1, 0.5, -0.2, 0.4, 0.9, 0.3])
    a, difference, c = fk.Parameter("a"), fk.Parameter("difference"), fk.Parameter("c")
    costs = [fk.Chi2(mean, fk.Points(range(len(y)), y)) for mean, y in ((a, first), (a + difference, second))]
    result = fk.fit(sum(costs) + fk.Constraint(c, 0, 1))
    welch = stats.ttest_ind(second, first, equal_var=False).confidence_interval(0.9)
    assert result.minos("difference", cl=0.9).ends == pytest.approx(tuple(welch), rel=1e-4)
    assert (result.scatter_ndf("a"), result.scatter_ndf("c")) == pytest.approx((2, np.inf))


@pytest.mark.parametrize("names", ["mean", ["mean"], iter(["mean"])])
def test_fit_computes_only_requested_intervals(names):
    model = fk.Gaussian(x, fk.Parameter("mean"), fk.Parameter("sigma", 1))
    assert list(fk.fit(model, VALUES, minos=names).intervals) == ["mean"]
    with pytest.raises(fk.InputError, match="maen"):
        fk.fit(model, VALUES, minos=["maen"])


def test_contour_covers_region_that_is_not_star_shaped():
    a, b, c, bend = fk.Parameter("a", 0.1), fk.Parameter("b", 0.1), fk.Parameter("c", 0.1), 3
    result = fk.fit(fk.CustomCost(a**2 + (b - bend * a**2) ** 2 + (c - a * b) ** 2))
    first, second = result.contour(a, b, rise=4).points.T
    assert_allclose(first**2 + (second - bend * first**2) ** 2, 4, rtol=1e-4)
    # The shear b -> b - bend a² preserves areas, and maps the region to a circle of radius 2.
    area = abs(first[:-1] @ second[1:] - first[1:] @ second[:-1]) / 2
    assert area == pytest.approx(4 * np.pi, rel=0.05)
    assert (first.min(), first.max()) == pytest.approx((-2, 2), rel=0.02)
    assert len(result.contour(a, b, rise=0.4, points=12).points) == 13  # This region is star-shaped.


def test_profile_keeps_refitted_parameters(tmp_path):
    a, b = fk.Parameter("a", 0.1), fk.Parameter("b", 0.1)
    result = fk.fit(fk.CustomCost(a**2 + (b - 1 - a**2) ** 2))
    fk.save(tmp_path / "profile.json", profile=result.profile(a, [-1, 0.5, 2]))
    fitted_values = fk.load(tmp_path / "profile.json")["profile"].fitted_values
    assert_allclose([fitted_values[a], fitted_values["b"]], [[-1, 0.5, 2], [2, 1.25, 5]], rtol=1e-6)
    assert_allclose(result.profile(a, [-1, 2], profiled=False).fitted_values[b], [1, 1], rtol=1e-6)
