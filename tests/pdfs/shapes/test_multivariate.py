import math

import numpy as np
import pytest
from executors import compute_derivatives, on_both_executors
from scipy import integrate, stats

import fitkit as fk

x, y, z = fk.Observable("x", -1, 3), fk.Observable("y", -2, 1), fk.Observable("z", 0, 9)
MEANS, MATRIX = [0.5, -0.3, 1.0], np.array([[1, 0.9, -0.4], [0.9, 2, 0.3], [-0.4, 0.3, 1.5]])


def integrate_reference(reference, *ranges):
    low, high = np.transpose(ranges)
    return integrate.cubature(reference.pdf, low, high, rtol=1e-10).estimate


def test_truncated_gaussian_matches_scipy_cubature():
    pdf, reference = (
        fk.MultivariateGaussian([x, y, z], MEANS, MATRIX),
        stats.multivariate_normal(MEANS, MATRIX),
    )
    total = integrate_reference(reference, x.range, y.range, z.range)
    assert pdf.pdf({"x": 1, "y": 0, "z": 2}) == pytest.approx(reference.pdf([1, 0, 2]) / total, rel=1e-8)
    window = pdf.probability({"y": (0, 0.5)}).value
    assert window == pytest.approx(
        integrate_reference(reference, x.range, (0, 0.5), z.range) / total, rel=1e-8
    )
    marginal = integrate.dblquad(lambda c, a: reference.pdf([a, 0.2, c]), *x.range, *z.range)[0] / total
    assert pdf.projection(y).pdf(0.2) == pytest.approx(marginal, rel=1e-7)
    events = pdf.sample(20_000, seed=1)
    assert np.mean((events["y"] > 0) & (events["y"] < 0.5)) == pytest.approx(window, abs=0.01)
    assert stats.kstest(events["z"][:500], pdf.projection(z).cdf).pvalue > 1e-3


@pytest.mark.parametrize("rho", [-0.999, 0, 0.999])
def test_quadrant_probability_matches_closed_form(rho):
    pdf = fk.MultivariateGaussian([fk.Observable("x"), fk.Observable("y")], [0, 0], [[1, rho], [rho, 1]])
    quadrant = pdf.probability({"x": (0, None), "y": (0, None)}).value
    assert quadrant == pytest.approx(0.25 + math.asin(rho) / (2 * math.pi), rel=1e-7)


@pytest.mark.parametrize("bounds", [(), (-30, 30)])
def test_untruncated_logpdf_matches_scipy_in_seven_dimensions(bounds):
    xs, matrix = [fk.Observable(f"x{k}", *bounds) for k in range(7)], np.eye(7) + 0.5
    pdf = fk.MultivariateGaussian(xs, np.zeros(7), matrix)
    expected = stats.multivariate_normal(np.zeros(7), matrix).logpdf(np.ones(7))
    assert pdf.logpdf({x.name: 1 for x in xs}) == pytest.approx(expected, rel=1e-12)


def test_fit_returns_sample_moments():
    a, b = fk.Observable("a"), fk.Observable("b")
    m, sa, sb, rho = (fk.Parameter(n, v) for n, v in {"m": 1, "sa": 1, "sb": 2, "rho": 0.6}.items())
    pdf = fk.MultivariateGaussian(
        [a, b], [m, fk.Parameter("n")], [[sa**2, rho * sa * sb], [sa * sb * rho, sb**2]]
    )
    data = pdf.sample(2000, seed=1)
    result = fk.fit(pdf, data, start={"rho": -0.5, "m": 0})
    correlation = np.corrcoef(data["a"], data["b"])[0, 1]
    actual = [result.values[name] for name in ("m", "sb", "rho")]
    assert result.valid and actual == pytest.approx(
        [data["a"].mean(), data["b"].std(), correlation], abs=1e-4
    )
    assert result.errors["rho"] == pytest.approx((1 - correlation**2) / math.sqrt(2000), rel=1e-3)


@on_both_executors
def test_probability_gradient_matches_finite_differences(executor):
    parameters = m, c = fk.Parameter("m", 0.5), fk.Parameter("c", 0.9)
    window = fk.MultivariateGaussian([x, y], [m, 0], [[1, c], [c, 2]]).probability({"x": (0, 1)})
    gradient = compute_derivatives(window, parameters, executor)[1]
    for p, actual in zip(parameters, gradient, strict=True):
        above, below = (window.evaluate(at={p: p.value + step}) for step in (1e-5, -1e-5))
        assert actual == pytest.approx((above - below) / 2e-5, abs=1e-7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((x, [0], [[1]]), "list of different observables"),
        (([x, y], [0], np.eye(2)), "2 means"),
        (([x, y], [0, 0], [[1, 2], [2, 1]]), "positive definite"),
        (([x, y], [0, 0], [[1, 0.5], [0, 1]]), "symmetric"),
        (([x, y], [0, x], np.eye(2)), "cannot depend"),
    ],
)
def test_invalid_arguments_raise_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        fk.MultivariateGaussian(*arguments)


def test_domain_check_covers_open_ranges():
    a, b, t = fk.Observable("a"), fk.Observable("b"), fk.Observable("t", -20, 20)
    narrow, wide = (fk.MultivariateGaussian([a, b], [0, 0], variance * np.eye(2)) for variance in (1, 4))
    with pytest.raises(fk.DomainError, match="must not be negative"):
        (100 * narrow - 10 * wide).pdf({"a": 0.0, "b": 0.0})
    assert (100 * wide - 10 * narrow).pdf({"a": 0.0, "b": 0.0}) == pytest.approx(15 / 90 / (2 * np.pi))
    joint = fk.Gaussian(t, 0, 2 + np.sin(a)) * narrow
    assert joint.pdf({"a": 0.0, "b": 0.0, "t": 0.0}) == pytest.approx(0.5 * (2 * np.pi) ** -1.5)
