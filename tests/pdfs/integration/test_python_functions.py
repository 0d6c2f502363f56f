import numpy as np
import pytest
from scipy import stats

import fitkit as fk

x, t = fk.Observable("x", 0, 100), fk.Observable("t", -1, 5)


def compute_peak_on_background(x, position, width):
    return 0.01 + stats.norm.pdf(x, position, width)


@pytest.mark.parametrize("width", [1e-4, 1e-6])
def test_normalisation_finds_peak_at_argument_value(width):
    position = fk.Parameter("position", 37.3)
    for call in (
        fk.Function(compute_peak_on_background, x, position, width),
        fk.Function(compute_peak_on_background, x - position, 0, width),
    ):
        shape = fk.Generic(call, x)
        assert shape.pdf(10.0, at={"position": 61.7}) == pytest.approx(0.005, rel=1e-7)
        assert shape.cdf([30, 40]) == pytest.approx([0.15, 0.7], rel=1e-6)
        samples = shape.sample(4000, seed=1)["x"]
        assert np.mean(abs(samples - 37.3) < 5 * width) == pytest.approx(0.5, abs=0.03)


def test_narrow_function_peak_fit_matches_formula():
    position, width = fk.Parameter("position", 37.3), fk.Parameter("width", 1e-4)
    exact = 0.5 * fk.Gaussian(x, position, width) + 0.5 * fk.Uniform(x)
    data = exact.sample(500, seed=1)
    actual, expected = (
        fk.fit(fk.Generic(fk.Function(compute_peak_on_background, x, position, width), x), data),
        fk.fit(exact, data),
    )
    assert actual.valid and actual.minimum == pytest.approx(expected.minimum, abs=1e-3)
    for name, value in expected.values.items():
        assert actual.values[name] == pytest.approx(value, abs=0.01 * expected.errors[name])
        assert actual.errors[name] == pytest.approx(expected.errors[name], rel=0.01)


def test_fit_rejects_peak_missed_by_normalisation():
    width, scale = fk.Parameter("width", 1e-7), fk.Observable("scale", 1, 2)
    events = (0.1 * fk.Gaussian(x, 37.3, width) + 0.9 * fk.Uniform(x)).sample(300, seed=1)["x"]
    for size in (width, width * scale):
        hidden = fk.Generic(
            fk.Function(lambda x, size: compute_peak_on_background(x - 30, 7.3, size), x, size), x
        )
        with pytest.raises(fk.InputError, match=r"peak near x = 37\.(29|30)"):
            fk.fit(fk.Parameter("n", 300) * hidden, {"x": events, "scale": np.ones(300)})


def test_convolution_accepts_function_with_step():
    tau = fk.Parameter("tau", 4)
    decay = fk.Generic(fk.Function(lambda t, tau: (t > 0.37) * np.exp(-abs(t) / tau), t, tau), t)
    actual, expected = fk.Convolution(decay, fk.Gaussian(t, 0, 0.5)), fk.Decay(t, tau, 0.5, 0.37)
    assert actual.pdf([-1, 0, 5]) == pytest.approx(expected.pdf([-1, 0, 5]), rel=2e-6)
    data = expected.sample(500, seed=1)
    assert fk.NLL(actual, data).gradient() == pytest.approx(fk.NLL(expected, data).gradient(), rel=1e-4)
    assert fk.NLL(actual, data).hessian() == pytest.approx(fk.NLL(expected, data).hessian(), rel=1e-4)


def test_convolution_accepts_function_resolution_with_steps():
    box = fk.Generic(fk.Function(lambda t: 1.0 * ((t > -0.3) & (t < 0.8)), t), t)
    expected = (stats.norm.cdf(2.3, 2, 0.3) - stats.norm.cdf(1.2, 2, 0.3)) / 1.1
    assert fk.Convolution(fk.Gaussian(t, 2, 0.3), box).pdf(2.0) == pytest.approx(expected, rel=2e-6)


def test_convolution_rejects_parameter_dependent_step_in_function():
    decay = fk.Function(lambda t: (t > 0) * np.exp(-abs(t)), t - fk.Parameter("start", 0.4))
    with pytest.raises(fk.DomainError, match=r"dependent steps outside any fk\.Function"):
        fk.Convolution(fk.Generic(decay, t), fk.Gaussian(t, 0, 0.3)).pdf(1.0)
