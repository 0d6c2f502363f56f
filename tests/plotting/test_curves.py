import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from plot_contents import get_band, get_line, get_points, get_pulls

import fitkit as fk

X, A, B = fk.Observable("x", unit="s"), fk.Parameter("a"), fk.Parameter("b")
XS, YS = np.arange(5.0), np.array([1.2, 2.7, 5.3, 6.9, 9.1])
SLOPE, INTERCEPT = np.polyfit(XS, YS, 1)
DISTANCES = YS - INTERCEPT - SLOPE * XS


@pytest.mark.parametrize("error", [0.5, None])
def test_line_is_extrapolated_with_band(error):
    ax = fk.plot(fk.fit(A + B * X, fk.Points(XS, YS, error)), range=(-5, 20), band=2)
    sigma = error or np.sqrt(DISTANCES @ DISTANCES / 3)
    x, low, high = get_band(ax, r"$\pm2\sigma$")
    assert (x[0], x[-1]) == ax.get_xlim() == (-5, 20)
    assert_allclose(get_line(ax, "Fit")[1], INTERCEPT + SLOPE * x, atol=1e-9)
    assert_allclose((high - low) / 4, sigma * np.sqrt(1 / 5 + (x - 2) ** 2 / 10))
    assert_allclose(get_points(ax).high, YS + sigma)
    assert_allclose(get_pulls(ax).y, DISTANCES / sigma)
    assert ax.get_xlabel() == "x [s]"


def test_pulls_include_x_errors():
    data = fk.Points(XS, YS, covariance=0.05 * np.eye(5) + 0.04, x_error=0.2)
    assert_allclose(
        get_pulls(fk.plot(A + B * X, data, at={"a": 1, "b": 2})).y, (YS - 1 - 2 * XS) / 0.5, atol=1e-12
    )


def test_excluded_points_are_hollow():
    result = fk.fit(A + B * X, fk.Points(XS, YS, 0.5), ranges=[(0, 2)])
    ax = fk.plot(result)
    assert_array_equal(get_points(ax).x, [0, 1, 2])
    assert_array_equal(get_points(ax, "Not fitted").y, YS[3:])
    assert len(fk.plot(result, excluded=False).containers) == 1


def test_constant_model_is_drawn():
    ax = fk.plot(fk.fit(A, fk.Points(XS, YS, 2.0)))
    assert_allclose(get_band(ax)[2], YS.mean() + 2 / np.sqrt(5))
    assert_allclose(get_pulls(ax).y, (YS - YS.mean()) / 2)


def test_bivariate_formula_is_drawn_at_data_points():
    z = fk.Observable("z")
    first, second = fk.plot(X + 2 * z, fk.Points({"z": XS**2, "x": XS}, YS, 1.0))
    drawn = {ax.get_xlabel(): get_line(ax, "Model") for ax in (first, second)}
    assert_allclose(drawn["z"], [XS**2, XS + 2 * XS**2])
    assert_allclose(drawn["x [s]"], [XS, XS + 2 * XS**2])


def test_formula_and_points_are_drawn_separately():
    ax = fk.plot(np.sqrt(B * X), at=fk.Estimate({"b": 4.0}, errors=[0.4]), range=(1, 9))
    x, _, high = get_band(ax)
    assert_allclose(high, 2.1 * np.sqrt(x))
    assert_allclose(get_points(fk.plot(fk.Points(XS, YS, 0.5))).low, YS - 0.5)
    with pytest.raises(fk.InputError, match="Pass range="):
        fk.plot(A + X)


def test_plot_does_not_mutate_result_or_parameters():
    a, b = fk.Parameter("a", 0.5, (-9, 9)), fk.Parameter("b", 0.5)
    result = fk.fit(a + b * fk.Observable("x"), fk.Points([0, 1, 2], [1.01, 1.98, 3.01], error=0.5))
    before = repr((a, b, result, result.values, result.errors))
    for axes in (result, result.profile("a"), result.contour(a, b)):
        fk.plot(axes)
    assert repr((a, b, result, result.values, result.errors)) == before
