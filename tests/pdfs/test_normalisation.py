"""Normalisation of reweighted products, subclasses, Python functions, narrow peaks and bounded regions."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import fitkit as fk

x, y, z = fk.Observable("x", 1, 9), fk.Observable("y", -6, 16), fk.Observable("z", 0, 2)


def test_acceptance_reweights_the_conditions_of_a_joint_density():
    conditional, acceptance = fk.Gaussian(y, x, 1), special.ndtr(4 - y)
    point, at_point = {"x": 3.0, "y": 2.5, "z": 1.0}, stats.norm.pdf(0.5) * special.ndtr(1.5)
    area = integrate.quad(lambda x: special.ndtr((4 - x) / 2**0.5), 1, 9)[0]
    joint = conditional * fk.Uniform(z) * fk.Uniform(x)
    for model in (joint * acceptance, fk.Generic(acceptance, y) * joint, 50 * joint * acceptance):
        assert model.pdf(point) == pytest.approx(at_point / area / 2, rel=1e-7)
    mean = integrate.quad(lambda x: x * special.ndtr((4 - x) / 2**0.5), 1, 9)[0] / area
    assert (joint * acceptance).sample(4000, seed=1)[x].mean() == pytest.approx(mean, abs=0.08)
    per_row = (conditional * acceptance) * fk.Uniform(x)
    assert per_row.pdf(point) == pytest.approx(at_point / special.ndtr(0.5**0.5) / 8, rel=1e-7)


@pytest.mark.parametrize(
    ("base", "arguments"),
    [
        (fk.Gaussian, (5, 1)),
        (fk.Exponential, (-1,)),
        (fk.Uniform, ()),
        (fk.Chebyshev, ([0.1],)),
        (fk.Decay, (2,)),
        (fk.Gamma, (2, 1)),
        (fk.Voigtian, (5, 1, 1)),
    ],
)
def test_overridden_shape_inherits_no_integral_or_sampler(base, arguments):
    class Ramp(base):
        def shape(self, x):
            return x - 1

    class DerivedRamp(Ramp):
        pass

    model = DerivedRamp(x, *arguments)
    assert [model.pdf(5.0), model.cdf(5.0)] == pytest.approx([1 / 8, 1 / 4])
    assert stats.kstest(model.sample(2000, seed=1)[x], stats.triang(1, 1, 8).cdf).pvalue > 1e-3
    with pytest.raises(fk.DomainError, match="negative"):
        DerivedRamp(z, *arguments).pdf(1.5)


def test_overridden_shape_is_convolved_with_its_own_integral():
    class WideGaussian(fk.Gaussian):
        def shape(self, x):
            return np.exp(-0.5 * (x / (2 * self.sigma)) ** 2)

    error = fk.Observable("error")
    model = fk.Convolution(fk.Gaussian(y, 5, error), WideGaussian(y, 0, 0.4))
    assert model.pdf({"y": 5.5, "error": 0.6}) == pytest.approx(stats.norm.pdf(0.5), rel=1e-5)


@pytest.mark.parametrize("base", [fk.Template, fk.Mixture, fk.Convolution, fk.MultivariateGaussian])
def test_composite_base_rejects_overridden_shape(base):
    with pytest.raises(fk.InputError, match="overrides shape"):
        type("Custom", (base,), {"shape": lambda self, x: x})


def test_no_result_of_a_python_function_is_cached():
    settings = {}

    def compute_peak(x):
        return np.exp(-0.5 * ((x - settings.get("mean", 5)) / 0.01) ** 2)

    model = fk.Generic(fk.Function(compute_peak, x), x)
    mixture = fk.Mixture([model, fk.Uniform(x)], [0.5])
    cost = fk.NLL(mixture, [3.0, 7.0])
    for mean in (3, 7.01):
        settings["mean"] = mean
        reference = stats.norm(mean, 0.01)
        assert [model.pdf(mean), model.cdf(mean)] == pytest.approx([reference.pdf(mean), 0.5])
        assert stats.kstest(model.sample(500, seed=1)[x], reference.cdf).pvalue > 1e-3
        assert cost() == pytest.approx(-2 * np.log(reference.pdf([3, 7]) / 2 + 1 / 16).sum())


def build_narrow_peak(u, slope, width=2e-7):
    """Build a unit Gaussian in `u`, whose derivative by x is `slope`."""
    return slope * np.exp(-0.5 * (u / width) ** 2) / (width * np.sqrt(2 * np.pi))


@pytest.mark.parametrize(
    "peak",
    [
        build_narrow_peak(np.log(x / 4.31), 1 / x),
        build_narrow_peak(np.sqrt(x) - 4.31**0.5, 0.5 / np.sqrt(x)),
        build_narrow_peak(1 / 4.31 - 1 / x, 1 / x**2),
        build_narrow_peak(x + np.sin(x) - 4.31 - np.sin(4.31), 1 + np.cos(x)),
        np.where(abs(np.log(x / 4.31)) < 1e-6, 0.5e6 / x, 0),
        (1 + (np.log(x / 4.31) / 1e-6) ** 2 / 40) ** -20.5 * stats.t.pdf(0, 40) / (1e-6 * x),
        (1 - np.tanh((x - fk.Parameter("mean", 4.31)) / 1e-6) ** 2) / 2e-6,
        fk.Function(lambda x: build_narrow_peak(x - 4.31, 1, 6e-6), x),
    ],
    ids=["log", "sqrt", "reciprocal", "implicit", "box", "power", "difference", "function"],
)
def test_narrow_peak_is_found(peak):
    model = fk.Generic(1 / 8 + peak, x)
    assert [model.pdf(2.0), model.cdf(5.0)] == pytest.approx([1 / 16, 3 / 4], rel=1e-6)
    assert np.mean(abs(model.sample(2000, seed=1)[x] - 4.31) < 1e-4) == pytest.approx(0.5, abs=0.04)
    counts = fk.BinnedNLL(model, ([1, 14, 1], [1, 4, 5, 9])).expected_counts()
    np.testing.assert_allclose(counts, [3, 9, 4], rtol=1e-6)


@pytest.mark.parametrize("power", [1.5, -0.3])
def test_values_outside_region_do_not_affect_integral(power):
    inside, rate = (z < 0.2 * x) & (x < 8), (x - 1) ** power * np.sqrt(0.2 * x - z) * (z - 0.01 * x) ** 2
    expected_rate = lambda z, x: np.sqrt(0.2 * x - z) * (z - 0.01 * x) ** 2  # noqa: E731
    area = integrate.quad(
        lambda x: integrate.quad(expected_rate, 0, 0.2 * x, (x,))[0], 1, 8, weight="alg", wvar=(power, 0)
    )[0]
    for shape in (np.where(inside, rate, 0), inside * rate, inside * rate * 0.3 + rate * 0.7 * inside):
        actual = fk.Generic(shape, [x, z]).pdf({"x": 5.0, "z": 0.5})
        assert actual == pytest.approx(4**power * expected_rate(0.5, 5) / area, rel=1e-5)


def test_probability_raises_outside_domain():
    width, n_sig = fk.Parameter("width", 1), fk.Parameter("n_sig", 10)
    probability = (n_sig * fk.BreitWigner(x, 5, width) + 20 * fk.Uniform(x)).probability((1, 5))
    assert probability.value == pytest.approx(0.5)
    with pytest.raises(fk.DomainError, match="width must be positive"):
        probability.evaluate(at={"width": -1})
    with pytest.raises(fk.DomainError, match="must not be negative"):
        (3 * probability).evaluate(at={"n_sig": -15})


def test_oscillation_with_modelled_tag_is_sampled():
    model = fk.Decay(x, 1e6, frequency=np.pi / 2, sine=z - 1) * fk.Uniform(z)
    events = model.sample(8000, seed=1)
    assert np.mean((events[z] - 1) * np.sin(np.pi / 2 * events[x])) == pytest.approx(1 / 6, abs=0.015)


def test_row_dependent_function_is_rejected():
    with pytest.raises(fk.InputError, match="rows must be independent"):
        fk.Gaussian(x, 5, 1) * fk.Function(np.cumsum, x)


def test_polynomial_degree_is_limited():
    with pytest.raises(fk.InputError, match="at most 200 coefficients"):
        fk.Legendre(x, [0.0] * 201)
