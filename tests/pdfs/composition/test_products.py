import math

import numpy as np
import pytest
from scipy import integrate, stats

import fitkit as fk
from fitkit.graph.tables import Column

x, y = fk.Observable("x", -20, 20), fk.Observable("y", -10, 10)
error = fk.Observable("error", 0.5, 2)


def is_drawn_from(values, cdf):
    return stats.kstest(values, cdf).pvalue > 1e-3


def test_product_multiplies_independent_factors():
    model = fk.Gaussian(x, 1, 2) * fk.Uniform(y)
    assert model.pdf({"x": 0.0, "y": 3.0}) == pytest.approx(stats.norm(1, 2).pdf(0) / 20)
    assert model.probability({x: (1, 20), "y": (0, 5)}).value == pytest.approx(0.125)
    assert model.cdf({"x": 1.0, "y": 0.0}) == pytest.approx(0.25)
    events = model.sample(5000, seed=1)
    assert is_drawn_from(events["x"], stats.norm(1, 2).cdf) and is_drawn_from(
        events["y"], stats.uniform(-10, 20).cdf
    )


def test_product_renormalises_shared_observable():
    model = fk.Gaussian(y, 0, 1) * fk.Gaussian(y, fk.Parameter("m", 1), 1)
    expected_distribution = stats.norm(0.5, math.sqrt(0.5))
    assert model.pdf(0.5) == pytest.approx(0.564190, abs=1e-6)
    assert model.probability((0, 2)).value == pytest.approx(
        expected_distribution.cdf(2) - expected_distribution.cdf(0), rel=1e-9
    )
    assert is_drawn_from(model.sample(5000, seed=1)["y"], expected_distribution.cdf)
    result = fk.fit(model, [0.0, 1.0, 2.0, 3.0])
    assert (result.values["m"], result.errors["m"]) == pytest.approx((3, math.sqrt(0.5)), rel=1e-6)


def test_product_treats_formula_as_acceptance():
    t, tau, n = fk.Observable("t", 0, 100), fk.Parameter("tau", 2), fk.Parameter("n", 10)
    model = n * fk.Exponential(t, -1 / tau) * t
    assert model.expected is n
    assert model.pdf(3.0) == pytest.approx(stats.gamma(2, scale=2).pdf(3), rel=1e-9)
    with pytest.raises(fk.InputError, match="'n' only scales"):
        n * t * fk.Exponential(t, -1 / tau)


def test_gradient_is_accurate_with_steps_in_python_acceptance():
    m = fk.Parameter("m", 0.2)
    model = fk.Gaussian(y, m, 1) * fk.Function(lambda y: np.where(y > 0.7, 1.0, 0.5), y)
    slope = -2 * (1.0 - 0.2) + 2 * 0.5 * stats.norm.pdf(0.5) / (1 - 0.5 * stats.norm.cdf(0.5))
    assert fk.NLL(model, [1.0]).gradient() == pytest.approx([slope], rel=1e-5)


def test_product_accepts_template_acceptance():
    edges, heights, m = np.linspace(-10, 10, 41), 1 + np.arange(40) % 7, fk.Parameter("m", 0.2)
    model = fk.Gaussian(y, m, 1) * fk.Template(y, fk.Histogram(heights, edges), exact=True)
    areas, moments = (
        heights * np.diff(stats.norm.cdf(edges - 0.2)),
        heights * np.diff(stats.norm.pdf(edges - 0.2)),
    )
    assert model.pdf(0.2) == pytest.approx(7 * stats.norm.pdf(0) / areas.sum(), rel=1e-12)
    assert model.cdf(edges[1:]) == pytest.approx(np.cumsum(areas) / areas.sum(), abs=1e-10)
    assert fk.NLL(model, [0.2]).gradient() == pytest.approx([-2 * moments.sum() / areas.sum()], rel=1e-9)
    assert is_drawn_from(model.sample(3000, seed=1)["y"], model.cdf)


def test_template_error_propagates_to_product_normalisation():
    # With two bins, the data measure only the product of the shape's odds and the template's.
    z, a = fk.Observable("z", 0, 2), fk.Parameter("a", 1.0)
    model = fk.Generic(1 + (a - 1) * (z > 1), z) * fk.Template(z, fk.Histogram([100, 100], [0, 1, 2]))
    result = fk.fit(model, [0.5] * 200 + [1.5] * 400)
    expected = 2, 2 * math.sqrt(1 / 200 + 1 / 400 + 2 / 100)
    assert (result.values["a"], result.errors["a"]) == pytest.approx(expected, rel=1e-3)


def test_product_accepts_template_for_per_event_error():
    edges, heights = np.linspace(0.5, 2, 31), 1.0 + np.arange(30) % 4
    model = fk.Gaussian(x, 0, error) * fk.Template(error, fk.Histogram(heights, edges), exact=True)
    mean_inverse = heights @ np.diff(np.log(edges)) / (0.05 * heights.sum())
    assert model.projection(x).pdf(0.0) == pytest.approx(stats.norm.pdf(0) * mean_inverse, rel=1e-10)


def test_product_accepts_projected_2d_template():
    counts = fk.Histogram([[1, 2], [3, 6]], [[-10, 1, 10], [0.5, 1, 2]], names=["y", "error"])
    model = fk.Template([y, error], counts, exact=True).projection(y) * fk.Gaussian(y, fk.Parameter("m"), 1)
    below, above = stats.norm.cdf(1) * 3 / 11, stats.norm.sf(1)
    assert model.probability((1, 10)).value == pytest.approx(above / (below + above), rel=1e-10)


def test_conditional_shape_is_nonnegative_for_all_conditions():
    c = fk.Parameter("c", 0.2)
    shape = fk.Chebyshev(x, [c * error])
    result = fk.fit(shape, {"x": [15, 18], "error": [1, 1.25]})
    assert result.valid and result.values["c"] == pytest.approx(0.8, abs=1e-4)
    with pytest.raises(fk.DomainError, match="must not be negative"):
        (shape * fk.Uniform(error)).sample(1, at={"c": 0.6})


def test_per_event_widths_are_normalised_per_event():
    wide, mean = fk.Observable("x", -50, 50), fk.Parameter("mean")
    data = {"x": [1, 2, 4], "error": [1, 1, 2]}
    closed = fk.Gaussian(wide, mean, error)
    numerical = fk.Generic(np.exp(-0.5 * ((wide - mean) / error) ** 2), wide)
    for model in (closed, numerical, closed * fk.Uniform(error), fk.Uniform(error) * numerical):
        result = fk.fit(model, data)
        assert (result.values["mean"], result.errors["mean"]) == pytest.approx((16 / 9, 2 / 3), rel=1e-6)


@pytest.mark.parametrize("numerical", [False, True])
def test_conditional_product_supports_integration_and_sampling(numerical):
    slope = fk.Parameter("slope", 1.0)
    shape = fk.Generic(np.exp(-0.5 * (x - slope * y) ** 2), x) if numerical else fk.Gaussian(x, slope * y, 1)
    model = shape * fk.Gaussian(y, 0, 1)
    marginal = stats.norm(0, math.sqrt(2))
    assert model.projection(x).pdf([0.0, 3.0]) == pytest.approx(marginal.pdf([0, 3]), rel=1e-7)
    assert model.projection("y").pdf(1.0) == pytest.approx(stats.norm.pdf(1))
    assert model.probability({x: (0, 20), y: (0, 10)}).value == pytest.approx(3 / 8, rel=1e-8)
    assert model.cdf({"x": 0.0, "y": 0.0}) == pytest.approx(3 / 8, rel=1e-8)
    events = model.sample(2000, seed=2)
    assert is_drawn_from(events["x"], marginal.cdf) and is_drawn_from(
        events["x"] - events["y"], stats.norm.cdf
    )


def test_conditional_product_integrates_over_bins():
    model = fk.Gaussian(x, y, 1) * fk.Gaussian(y, 0, 1)
    bounds = {Column(str(k)): np.array(v, float) for k, v in enumerate([[0, 0], [20, 20], [0, -10], [10, 0]])}
    a, b, c, d = bounds
    areas = fk.engine.Evaluator([model.integrate_box({x: (a, b), y: (c, d)})], (), bounds)()[0]
    assert areas == pytest.approx([3 / 8, 1 / 8], rel=1e-7)


def test_sample_uses_given_conditions():
    errors = np.linspace(0.5, 2, 3000)
    events = fk.Gaussian(x, 1, error).sample(seed=1, given={"error": errors})
    assert (events["error"] == errors).all() and is_drawn_from((events["x"] - 1) / errors, stats.norm.cdf)


def test_numerical_shape_sample_uses_given_conditions():
    errors = np.geomspace(0.001, 2, 3000)
    given, shape = {"error": errors}, fk.Generic(np.exp(-0.5 * ((x - 1) / error) ** 2), x)
    quantiles = stats.norm.cdf((shape.sample(seed=1, given=given)["x"] - 1) / errors)
    assert quantiles == pytest.approx(np.random.default_rng(1).random(3000), abs=1e-5)
    assert len(shape.sample(given={"error": []})) == 0
    with pytest.raises(fk.InputError, match="row 1"):
        shape.sample(given={"error": [1, np.nan]})
    with pytest.raises(fk.InputError, match="conditional on 'error'"):
        shape.sample(5)


def test_per_event_error_range_can_start_at_zero():
    small, scale = fk.Observable("small", 0, 1), fk.Parameter("scale", 1.0)
    model = fk.Gaussian(x, 0, scale * small) * fk.Generic(small, small)
    result = fk.fit(model, model.sample(2000, seed=3))
    assert result.valid and result.values["scale"] == pytest.approx(1, abs=0.06)
    with pytest.raises(fk.DomainError, match="must be positive"):
        model.sample(1, at={"scale": -1})


def test_fit_rejects_sum_with_unmodelled_condition():
    f = fk.Parameter("f", 0.5)
    a, b = fk.Gaussian(x, 0, error), fk.Gaussian(x, 1, error)
    data = (fk.Mixture([a, b], [0.3]) * fk.Uniform(error)).sample(4000, seed=1)
    for model in (f * a + (1 - f) * b, 10 * a + f * fk.Uniform(x), fk.Mixture([a, b], [f]).constrained()):
        with pytest.raises(fk.InputError, match=r"'error'.*conditional_on"):
            fk.fit(model, data)
    per_component = f * a * fk.Uniform(error) + (1 - f) * b * fk.Uniform(error)
    shared = (f * a + (1 - f) * b) * fk.Uniform(error)
    declared = (f * a + (1 - f) * b).conditional_on(error)
    results = [
        fk.fit(model, data)
        for model in (per_component, shared, declared, declared.replace(f=1.0 * f + 0 * f))
    ]
    assert [r.values["f"] for r in results] == pytest.approx([results[0].values["f"]] * 4, abs=1e-6)
    assert abs(results[0].values["f"] - 0.3) < 3 * results[0].errors["f"]


def test_product_distributes_over_yields():
    n, m = fk.Parameter("n", 30), fk.Parameter("m", 70)
    model = (n * fk.Gaussian(x, 0, 1) + m * fk.Uniform(x)) * fk.Uniform(y)
    assert model.expected.value == 100 and len(model.components) == 2
    with pytest.raises(fk.InputError, match="before or after"):
        model * fk.Gaussian(x, 0, 5)
    with pytest.raises(fk.InputError, match="Only one factor"):
        model * (n * fk.Uniform(error))


def test_projection_keeps_components_and_scales_yields():
    signal, background = fk.Gaussian(x, 0, 1), fk.Uniform(x)
    model = 30 * signal * fk.Gaussian(y, 0, 1) + 70 * background * fk.Uniform(y)
    assert model.projection(x).components == (signal, background)
    sliced = model.projection(x, {y: (0, 5)})
    assert [n.value for n in sliced.coefficients] == pytest.approx([15, 17.5], rel=1e-6)
    mixture = fk.Mixture(model.components, [0.3]).projection(x, {y: (0, 5)})
    assert mixture.pdf(0.5) == pytest.approx(sliced.pdf(0.5))


def test_conditional_product_slice_matches_skew_normal():
    sliced = (fk.Gaussian(x, y, 1) * fk.Gaussian(y, 0, 1)).projection(x, {y: (0, 10)})
    expected_distribution = stats.skewnorm(1, scale=math.sqrt(2))
    assert sliced.pdf([-1.0, 2.0]) == pytest.approx(expected_distribution.pdf([-1, 2]), rel=1e-7)
    assert sliced.cdf(1.0) == pytest.approx(expected_distribution.cdf(1), rel=1e-7)
    assert is_drawn_from(sliced.sample(500, seed=1)["x"], expected_distribution.cdf)


def test_product_combines_discrete_and_continuous_factors():
    n = fk.Observable("n", 0, 40)
    model = fk.Gaussian(x, 0.1 * n, 1) * fk.Poisson(n, 3)
    counts = np.arange(41)
    assert model.projection(x).pdf(1.0) == pytest.approx(
        stats.poisson(3).pmf(counts) @ stats.norm(0.1 * counts).pdf(1)
    )
    assert model.pdf({"x": 0.5, "n": [1.5, 2]}) == pytest.approx(
        [0, stats.poisson(3).pmf(2) * stats.norm.pdf(0.3)]
    )
    biased = fk.Poisson(n, 3) * n
    assert biased.pdf([0, 3]) == pytest.approx(stats.poisson(3).pmf([-1, 2]))
    samples = biased.sample(4000, seed=1)["n"]
    assert samples.min() == 1 and samples.mean() == pytest.approx(4, abs=0.1)


def test_conditional_product_supports_fit_range():
    model = fk.Gaussian(x, 0, error) * fk.Uniform(error)
    inside = integrate.quad(lambda e: stats.norm.sf(1 / e) / 1.5, 0.5, 2)[0]
    cost = fk.NLL(model, {"x": [2.0, 0.0], "error": [1.0, 1.0]}, ranges={x: (1, 20)})
    assert cost() == pytest.approx(-2 * math.log(stats.norm.pdf(2) / 1.5 / inside))


def test_product_rejects_invalid_factors():
    with pytest.raises(fk.InputError, match="conditional on each other"):
        fk.Gaussian(x, y, 1) * fk.Gaussian(y, x, 1)
    with pytest.raises(fk.InputError, match="two observables called 'x'"):
        fk.Uniform(x) * fk.Uniform(fk.Observable("x", 0, 1))
    with pytest.raises(fk.InputError, match="no observable 'z'"):
        (fk.Uniform(x) * fk.Uniform(y)).projection("z")
