import math

import numpy as np
import pytest
from scipy import special, stats

import fitkit as fk
from fitkit.graph.expression import sort_nodes_topologically

u, v, w, z = (fk.Observable(name, 0, 1) for name in "uvwz")


def is_drawn_from(values, cdf):
    return stats.kstest(values, cdf).pvalue > 1e-3


@pytest.mark.parametrize("is_python_function", [False, True])
def test_normalisation_finds_narrow_peak(is_python_function):
    def compute_shape(x):
        return 1 + 1000 * np.exp(-((x - 37.3) ** 2) / (2 * 0.01**2))

    x = fk.Observable("x", 0, 100)
    model = fk.Generic(fk.Function(compute_shape, x) if is_python_function else compute_shape(x), x)
    assert model.pdf(10.0) == pytest.approx(1 / 125.066283, rel=1e-8)
    samples = model.sample(100_000, seed=1)["x"]
    assert np.mean(np.abs(samples - 37.3) <= 0.1) == pytest.approx(0.202023, abs=0.004)


def test_normalisation_handles_endpoint_pole():
    model = fk.Generic(1 / np.sqrt(1 - u), u)
    assert model.pdf(0.0) == pytest.approx(0.5, rel=1e-7)
    assert model.probability((0.99, 1)).value == pytest.approx(0.1, rel=1e-6)
    assert np.mean(model.sample(100_000, seed=1)["u"] > 0.99) == pytest.approx(0.1, abs=0.003)


@pytest.mark.parametrize("shape", [1 / u, 1 / (u - 0.3) ** 2, np.sqrt(u - 0.5)])
def test_divergent_integral_raises_domain_error(shape):
    with pytest.raises(fk.DomainError, match="does not converge"):
        fk.Generic(shape, u).pdf(0.9)


def test_normalisation_allows_cancelling_divergent_terms():
    a = fk.Parameter("a", 1.0)
    area = np.euler_gamma + special.exp1(1)
    model = fk.Generic(a / u - a * np.exp(-u) / u, u)
    assert model.pdf(1.0) == pytest.approx((1 - math.exp(-1)) / area, rel=1e-7)


def test_closed_form_is_skipped_when_width_depends_on_observable():
    x = fk.Observable("x", 0, 10)
    assert fk.Gaussian(x, 3, 0.5 + 0.1 * x).pdf(3.0) == pytest.approx(0.483398, abs=1e-6)


def test_exponential_normalises_far_from_origin():
    x = fk.Observable("x", 5000, 5010)
    assert fk.Generic(np.exp(-x), x).pdf(5000.0) == pytest.approx(1.0000454, abs=1e-7)
    assert fk.Generic(np.exp(-x - u), [x, u]).projection(x).pdf(5000.0) == pytest.approx(1.0000454, abs=1e-7)


def test_factorisation_avoids_cancellation_far_from_origin():
    x = fk.Observable("x", 1e9, 1e9 + 10)
    model = fk.Generic((x - fk.Parameter("m", 1e9 + 5) + u) ** 2, [x, u])
    assert model.pdf({"x": 1e9 + 6, "u": 0}) == pytest.approx(3 / 260, rel=1e-6)


def test_fit_keeps_shape_nonnegative_without_events():
    x, a = fk.Observable("x", -1, 1), fk.Parameter("a", 0, limits=(-5, 5))
    for model in (fk.Generic(1 + a * x, x), fk.Chebyshev(x, [a])):
        result = fk.fit(model, [0.2, 0.5, 0.8])
        assert result.valid and result.at_limit == ("a",) and result.values["a"] == pytest.approx(1, abs=1e-4)
        with pytest.raises(fk.DomainError, match="a = 2"):
            model.pdf(0.5, at={"a": 2})
        with pytest.raises(fk.DomainError, match="a = 2"):
            model.sample(5, at={"a": 2})


def test_angular_distribution_matches_closed_form():
    cl, ck, phi = fk.Observable("cl", -1, 1), fk.Observable("ck", -1, 1), fk.Observable("phi", -np.pi, np.pi)
    fl, s3, afb = fk.Parameter("fl", 0.6), fk.Parameter("s3", 0.05), fk.Parameter("afb", 0.1)
    sk, c2l = 1 - ck**2, 2 * cl**2 - 1
    rate = (
        (1 - fl) * sk * (0.75 + 0.25 * c2l)
        + fl * ck**2 * (1 - c2l)
        + s3 * sk * (1 - cl**2) * np.cos(2 * phi)
        + 4 / 3 * afb * sk * cl
    )
    model, point = fk.Generic(rate, [cl, ck, phi]), {"cl": 0.3, "ck": -0.4, "phi": 1.0}
    assert model.pdf(point) == pytest.approx(9 / (32 * np.pi) * rate.evaluate(point), rel=1e-12)
    assert model.projection(ck).pdf(0.5) == pytest.approx(1.5 * 0.6 * 0.25 + 0.75 * 0.4 * 0.75)
    result = fk.fit(model, model.sample(20_000, seed=1))
    assert result.valid
    for parameter in (fl, s3, afb):
        assert abs(result.values[parameter] - parameter.value) < 3.5 * result.errors[parameter]


def test_constant_integrals_are_computed_once():
    a = fk.Parameter("a", 1.0)
    model = fk.Generic((1 + a * u) * np.sqrt((1 + u * v) ** 2), [u, v])
    assert not any(node.axes for node in sort_nodes_topologically([model.shape_integral]))
    for value in (0.5, 2.0):
        expected = (1 + 0.5 * value) * 1.25 / (5 / 4 + value * 2 / 3)
        assert model.pdf({"u": 0.5, "v": 0.5}, at={"a": value}) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("dimensions", [2, 3, 4])
def test_cubature_integrates_coupled_observables(dimensions):
    # The integral of exp(a x1 ... xd) over the unit cube is Σ a^k / (k! (k + 1)^d).
    axes, a = [u, v, w, z][:dimensions], fk.Parameter("a", 3.0)
    model = fk.Generic(np.exp(a * math.prod(axes)), axes)
    k = np.arange(40)
    series = 3.0**k / special.factorial(k) / (k + 1.0) ** dimensions
    cost = fk.NLL(model, {x.name: [0.0] for x in axes})
    mean = series @ k / 3 / series.sum()
    assert cost() == pytest.approx(2 * math.log(series.sum()), rel=1e-9)
    assert cost.gradient() == pytest.approx([2 * mean], rel=1e-8)
    events = model.sample(20_000, seed=1)
    products = np.prod([events[x] for x in axes], axis=0)
    assert products.mean() == pytest.approx(mean, abs=4 * products.std() / math.sqrt(20_000))


def test_cubature_finds_narrow_correlated_peak():
    dx, dy, rho = (u - 0.37) / 0.002, (v - fk.Parameter("m", 0.61)) / 0.005, 0.8
    peak = np.exp(-(dx**2 - 2 * rho * dx * dy + dy**2) / (2 * (1 - rho**2)))
    area = 2 * np.pi * 0.002 * 0.005 * 0.6
    model = fk.Generic(1 + peak / area, [u, v])
    assert model.pdf({"u": 0.9, "v": 0.1}) == pytest.approx(0.5, rel=1e-7)
    events = fk.Generic(peak, [u, v]).sample(5000, seed=1)
    assert np.corrcoef(events["u"], events["v"])[0, 1] == pytest.approx(0.8, abs=0.02)
    assert is_drawn_from(events["u"], stats.norm(0.37, 0.002).cdf)


def test_cubature_handles_curved_boundaries():
    r = fk.Parameter("r", 0.9)
    disc = fk.Generic(np.where(u**2 + v**2 < r**2, 1, 0), [u, v])
    assert disc.pdf({"u": 0.1, "v": 0.1}) == pytest.approx(4 / (np.pi * 0.81), rel=1e-7)
    events = disc.sample(3000, seed=1)
    assert is_drawn_from((events["u"] ** 2 + events["v"] ** 2) / 0.81, stats.uniform.cdf)
    assert fk.Generic(u + v < 1, [u, v]).probability({u: (0, 0.5)}).value == pytest.approx(0.75, rel=1e-9)


def test_multidimensional_shape_accepts_condition():
    model = fk.Generic(1 + 8 * w * u * v, [u, v])
    assert model.pdf({"u": 0.0, "v": 0.0, "w": [0.5, 1.0]}) == pytest.approx([1 / 2, 1 / 3])
    events = model.sample(seed=1, given={"w": np.tile([0.0, 1.0], 10_000)})
    assert [events["u"][k::2].mean() for k in (0, 1)] == pytest.approx([1 / 2, 11 / 18], abs=0.01)


def test_generic_rejects_invalid_arguments():
    with pytest.raises(fk.InputError, match="each observable once"):
        fk.Generic(u, [u, u])
    with pytest.raises(fk.InputError, match="not a function"):
        fk.Generic(lambda u: u, u)
    axes = [u, v, w, z, fk.Observable("q", 0, 1)]
    with pytest.raises(fk.InputError, match="at most 4"):
        fk.Generic(np.cos(math.prod(axes)), axes)
    assert fk.Generic(math.prod(axes), axes).pdf(dict.fromkeys(axes, 0.5)) == pytest.approx(1)


@pytest.mark.parametrize(
    ("build_peak", "area"),
    [
        (lambda x, w: np.exp(-x / (1e-5 * w)) / 1e-5, 1),
        (lambda x, w: np.exp(-0.5 * ((x - 3.7) / (1e-5 * w)) ** 2) / 1e-5, np.sqrt(2 * np.pi)),
        (lambda x, w: abs(x - 3.7) * np.exp(-abs(x - 3.7) / (1e-4 * w)) / (1e-8 * w), 2),
        (
            lambda x, w: fk.Function(lambda x, w: np.exp(-0.5 * ((x - 3.7) / (2e-3 * w)) ** 2) / 2e-3, x, w),
            np.sqrt(2 * np.pi),
        ),
    ],
)
def test_conditional_normalisation_finds_narrow_features(build_peak, area):
    x, width, widths = fk.Observable("x", 0, 10), fk.Observable("width", 1, 3), np.array([1, 1.7, 3])
    shape = fk.Generic(1 + build_peak(x, width), x)
    assert shape.pdf({"x": 8, "width": widths}) == pytest.approx(1 / (10 + area * widths), rel=1e-7)
    assert shape.cdf({"x": 8, "width": widths}) == pytest.approx(1 - 2 / (10 + area * widths), rel=1e-7)


def test_normalisation_finds_many_narrow_peaks():
    x, width = fk.Observable("x", 0, 100), fk.Parameter("width", 1e-5)
    lines = sum(np.exp(-0.5 * ((x - (1.1 + 4.37 * k)) / width) ** 2) for k in range(20))
    spectrum = fk.Generic(1 + lines / (width * np.sqrt(2 * np.pi)), x)
    assert spectrum.pdf(0.0) == pytest.approx(1 / 120, rel=1e-8)
