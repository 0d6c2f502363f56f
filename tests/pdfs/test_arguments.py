import numpy as np
import pytest
from scipy import stats

import fitkit as fk

x = fk.Observable("x", -1, 1)


@pytest.mark.parametrize("make_iterable", [iter, lambda values: dict(enumerate(values)).values()])
def test_chebyshev_accepts_iterator_and_dict_values(make_iterable):
    shape = fk.Chebyshev(x, make_iterable([fk.Parameter("c1", 0.5), 0.3]))
    assert shape.pdf(1.0) == pytest.approx(1.8 / (2 - 0.3 * 2 / 3))


def test_extended_rejects_scalar_yields():
    with pytest.raises(fk.InputError, match="a list of as many yields"):
        fk.Extended([fk.Uniform(x)], 5)


@pytest.mark.parametrize("window", [[(-1, 0), (0.5, 1)], ("low", "high")])
def test_probability_rejects_malformed_window(window):
    with pytest.raises(fk.InputError, match=r"must be \(low, high\)"):
        fk.Uniform(x).probability(window)


def test_nll_accepts_open_fit_range():
    cost = fk.NLL(fk.Uniform(x), [0.1, 0.2], ranges=(None, None))
    assert cost() == pytest.approx(4 * np.log(2))


@pytest.mark.parametrize("slope", [-400, -0.7, 0, 1e-17, 2.5])
def test_exponential_sample_matches_cdf_for_any_slope(slope):
    offset_x = fk.Observable("far", 5000, 5002)
    samples = fk.Exponential(offset_x, slope).sample(5000, seed=1)["far"] - 5000
    expected_cdf = (lambda t: np.expm1(slope * t) / np.expm1(2 * slope)) if slope else (lambda t: t / 2)
    assert stats.kstest(samples, expected_cdf).pvalue > 0.01


def test_probability_is_zero_for_crossed_bounds():
    probability = fk.Uniform(x).probability((fk.Parameter("cut", 0), 0.5))
    assert [probability.evaluate(at={"cut": cut}) for cut in (0, 0.7)] == pytest.approx([0.25, 0])


def test_pdf_rejects_expression_as_points():
    with pytest.raises(fk.InputError, match=r"use its \.density"):
        fk.Uniform(x).pdf(x)
    with pytest.raises(fk.InputError, match=r"fk\.Function"):
        stats.norm.pdf(x, 0, fk.Parameter("width", 1.0))


def test_density_integral_gives_second_moment():
    model = fk.Gaussian(x, fk.Parameter("mean", 0.5), 2)
    second_moment = fk.integral(x**2 * model.density, x, x.low, x.high)
    assert second_moment.value == pytest.approx(stats.truncnorm(-0.75, 0.25, 0.5, 2).moment(2), rel=1e-9)
    assert str(second_moment).startswith("[integral over 'x']")


def test_crystal_ball_error_suggests_equivalent_high_side_tail():
    x, mirrored = fk.Observable("x", -5, 20), stats.crystalball(1.5, 3)
    with pytest.raises(fk.DomainError, match="DoubleCrystalBall with alpha_low = 100"):
        fk.CrystalBall(x, 0, 1, -1.5, 3)
    expected = mirrored.pdf([2, -6]) / (mirrored.cdf(5) - mirrored.cdf(-20))
    assert fk.DoubleCrystalBall(x, 0, 1, 100, 1, 1.5, 3).pdf([-2, 6]) == pytest.approx(expected)
