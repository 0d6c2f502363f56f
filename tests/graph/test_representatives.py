"""Models of one structure share a representative, which must not affect any result."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import curve_fit

import fitkit as fk
from fitkit.graph.representatives import describe_graph

X = fk.Observable("position", -40, 40)


def build_gaussian(mean, sigma, **options):
    return fk.Gaussian(X, fk.Parameter("centre", mean), fk.Parameter("spread", sigma, **options))


def test_key_depends_on_shared_leaves_and_operand_order_but_not_on_identities():
    a, b, c, d = map(fk.Parameter, "abcd")
    key = describe_graph(a * X - b).key
    assert describe_graph(d * X - c).key == key
    assert describe_graph(a * X - a).key != key
    assert describe_graph(b - a * X).key != key
    assert describe_graph(a * X - 3).identity_key != describe_graph(a * X - 4).identity_key


def test_new_curve_uses_its_own_order_values_and_fixed_flags():
    xs = np.linspace(0, 4, 15)
    ys = np.random.default_rng(1).normal(3 * np.exp(-xs / 2) + 1, 0.05)
    height, tau, floor = fk.Parameter("height", 2), fk.Parameter("tau", 1), fk.Parameter("floor", 0.5)
    first = fk.Chi2(height * np.exp(-X / tau) + floor, fk.Points(xs, ys, 0.05))
    assert fk.fit(first).valid
    c, b, a = fk.Parameter("c", 0.9, fixed=True), fk.Parameter("b", 1.5), fk.Parameter("a", 2.5)
    second = fk.Chi2(a * np.exp(-X / b) + c, fk.Points(xs, ys, 0.05))
    result = fk.fit(second)
    expected, _ = curve_fit(lambda x, a, b: a * np.exp(-x / b) + 0.9, xs, ys, [3, 2], xtol=1e-13, ftol=1e-13)
    assert second.representative.model is first.representative.model
    assert [result.values["a"], result.values["b"]] == pytest.approx(expected, rel=1e-6)
    assert second.is_linear([a, c]) and not second.is_linear([b]) and not second.is_linear([height])
    with pytest.raises(fk.DomainError, match="b = 0"):
        second(at={"b": 0})


def test_new_pdf_builds_no_formula_and_uses_its_own_values():
    first, second, xs = build_gaussian(0.0, 1.0), build_gaussian(3.0, 2.0), np.linspace(-2, 5, 9)
    assert second.representative is first.representative
    np.testing.assert_allclose(first.pdf(xs), stats.norm.pdf(xs), rtol=1e-12)
    np.testing.assert_allclose(second.pdf(xs), stats.norm.pdf(xs, 3, 2), rtol=1e-12)
    np.testing.assert_allclose(second.cdf(xs), stats.norm.cdf(xs, 3, 2), rtol=1e-12)
    assert stats.kstest(second.sample(500, seed=1)[X], stats.norm(3, 2).cdf).pvalue > 0.01
    assert fk.NLL(second, xs)() == pytest.approx(-2 * stats.norm.logpdf(xs, 3, 2).sum())
    assert "density" not in vars(second)
    with pytest.raises(fk.DomainError, match="spread = -3"):
        build_gaussian(0.0, -3.0).pdf(xs)


def test_fit_of_new_pdf_has_its_own_parameters_bounds_and_constraints():
    events = np.random.default_rng(2).normal(1, 2, 200)
    assert fk.fit(build_gaussian(0.0, 1.0), events).valid
    model = build_gaussian(0.5, 3.0, fixed=True)
    cost = fk.NLL(model, events)
    assert list(map(id, cost.own_parameters)) == list(map(id, model.parameters))
    assert cost.traits.bounds[0][0].parameter is model.sigma is cost.traits.domain[0].bound.parameter
    assert fk.fit(pickle.loads(pickle.dumps(cost))).errors["centre"] == pytest.approx(3 / np.sqrt(200))
    for measured in (5.0, -5.0):
        model = build_gaussian(0.5, 2.0, fixed=True)
        result = fk.fit(model.constrained(fk.Constraint(model.mean, measured, 2.0)), events)
        assert result.values["centre"] == pytest.approx((events.sum() + measured) / 201, abs=1e-6)


def test_creation_order_and_duplicate_names_distinguish_models():
    build_gaussian(0.0, 1.0)
    sigma, mean = fk.Parameter("spread", 2.0), fk.Parameter("centre", 1.0)
    assert fk.Gaussian(X, mean, sigma).pdf(1.0) == pytest.approx(stats.norm.pdf(0, 0, 2))
    fk.Gaussian(X, sigma, sigma)
    with pytest.raises(fk.InputError, match="both called"):
        fk.Gaussian(X, sigma, fk.Parameter("spread", 1.0))


def test_user_class_that_reads_a_global_is_built_each_time():
    powers = [1]

    class Ramp(fk.PDF):
        x: fk.Observable

        def shape(self, x):
            return x ** powers[0]

    x = fk.Observable("x", 0, 1)
    assert (2 * Ramp(x)).pdf(1.0) == pytest.approx(2)
    powers[0] = 3
    assert (2 * Ramp(x)).pdf(1.0) == pytest.approx(4)


def test_new_curve_calls_its_own_python_function():
    xs, factors = np.arange(1.0, 6.0), [1.0]

    def scale_points(x, a):
        return factors[0] * a * x

    def fit_function(function):
        return fk.fit(fk.Function(function, X, fk.Parameter("a", 1.0)), fk.Points(xs, 6 * xs, 0.1)).values[
            "a"
        ]

    assert fit_function(scale_points) == pytest.approx(6)
    factors[0] = 2.0
    assert fit_function(scale_points) == pytest.approx(3)
    assert fit_function(lambda x, a: 3 * a * x) == pytest.approx(2)


def test_normalisation_of_new_pdf_can_be_saved(tmp_path):
    first, second = (fk.Voigtian(X, 0, fk.Parameter("width", width), 1) for width in (1.0, 2.0))
    assert second.representative is first.representative
    fk.save(tmp_path / "integral.json", integral=second.shape_integral)
    assert fk.load(tmp_path / "integral.json")["integral"].value == pytest.approx(second.shape_integral.value)


def test_errors_at_zero_width_do_not_depend_on_limits_at_construction():
    mean, width, sigma = (
        fk.Parameter("mean", 0.1),
        fk.Parameter("width", 0.6, (0.5, 5)),
        fk.Parameter("sigma", 2),
    )
    convolution = fk.Convolution(fk.BreitWigner(X, mean, width), fk.Gaussian(X, 0, sigma))
    width.limits = (0, 5)
    data = (600 * fk.Gaussian(X, 0, 2) + 600 * fk.Uniform(X)).sample(seed=2)
    signal_yield, background = fk.Parameter("signal", 600), fk.Parameter("other", 600) * fk.Uniform(X)
    actual, expected = (
        fk.fit(signal_yield * peak + background, data)
        for peak in (convolution, fk.Voigtian(X, mean, width, sigma))
    )
    assert actual.values["width"] < 1e-6
    assert dict(actual.errors) == pytest.approx(dict(expected.errors), rel=5e-3)


def test_formula_with_data_arrays_is_not_kept_as_representative():
    template = fk.Template(X, fk.Histogram(([3.0, 5.0], [-40, 0, 40])))
    model = fk.Generic(template.density * fk.Parameter("scale", 1.0), X)
    assert model.structure is None


def test_cached_integral_keeps_no_later_model_alive():
    def build_model():
        return fk.Generic(2 + np.sin(fk.Parameter("unique frequency", 0.1) * X), X)

    build_model()
    reference = weakref.ref(model := build_model())
    assert model.probability((-40, 0)).value == pytest.approx((80 + 10 * (np.cos(4) - 1)) / 160)
    del model
    gc.collect()
    assert reference() is None


def test_representatives_keep_no_data_alive():
    mean = fk.Parameter("unique mean", 0.1)
    data, points = fk.Dataset({"position": [0.5, 1.0, 2.0]}), fk.Points([1, 2], [1, 2], 0.1)
    references = [weakref.ref(item) for item in (data, data[X], points, points.y)]
    assert fk.fit(fk.Gaussian(X, mean, 1).constrained(fk.Constraint(mean, 0, 1)), data).valid
    assert fk.fit(mean * X**3, points).valid
    del data, points
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
