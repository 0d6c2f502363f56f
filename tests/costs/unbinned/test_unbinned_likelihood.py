import math

import numpy as np
import pytest
from reference_cases import Case

import fitkit as fk

x, wide = fk.Observable("x", 0, 10), fk.Observable("x", -50, 50)


def get_estimate(result, name):
    assert result.valid, result
    return result.values[name], result.errors[name]


def test_sideband_yield_refers_to_full_range():
    n, uniform, events = fk.Parameter("n", 10), fk.Uniform(x), [1] * 20 + [8] * 40 + [4] * 7
    unrelated = fk.Constraint(fk.Parameter("other"), 1, 1)
    for model, data in [
        (n * uniform, events),
        (fk.Extended([uniform], [n]), events),
        ((n * uniform).constrained(unrelated), events),
        (fk.Simultaneous({"only": n * uniform}), {"only": events}),
    ]:
        result = fk.fit(model, data, ranges=[(0, 2), (6, 10)])
        assert get_estimate(result, "n") == pytest.approx((100, 12.9099), rel=1e-5) and result.excluded == 7
        inside = result.propagate(n * uniform.probability((2, 6)))
        assert (inside.value, inside.error) == pytest.approx((40, 5.16398), rel=1e-5)


@pytest.mark.parametrize(
    "ranges",
    [
        [(0, 2), (8, 10)],
        [(0, 2), (1, 2), (8, 10)],
        [(8, None), (-math.inf, 2)],
        np.array([[0, 2], [8, 10]]),
        {"x": [(0, 2), (8, 10)]},
    ],
)
def test_unbinned_fit_normalises_windows_jointly(ranges):
    c = fk.Parameter("c")
    for model in (fk.Exponential(x, c), fk.Generic(np.exp(c * x), x)):
        result = fk.fit(model, [1] * 30 + [9] * 10, ranges=ranges)
        assert get_estimate(result, "c") == pytest.approx((-0.133646, 0.0447068), rel=1e-5)


def test_extended_nll_is_finite_without_events_and_yields():
    model = fk.Parameter("s", 0) * fk.Gaussian(x, 5, 1) + fk.Parameter("b", 0) * fk.Uniform(x)
    cost = fk.ExtendedNLL(model, [], ranges=(0, 5))
    assert cost() == 0 and cost.gradient() == pytest.approx([1, 1])


def test_fit_merges_overlapping_two_dimensional_windows():
    k = fk.Observable("k", 0, 9)
    model = fk.Parameter("n", 5) * fk.Uniform(x) * fk.Binomial(k, 9, 0.5)
    result = fk.fit(model, {"x": [1, 1, 7, 7], "k": [4, 5, 4, 5]}, ranges=[{x: (0, 2)}, {k: (0, 4)}])
    assert result.entries == 3 and result.values["n"] == pytest.approx(3 / 0.6)


@pytest.mark.parametrize("ranges", [[], [(3, 2)], [(11, 12)], [(1, 2, 3)], "low", 5, [(math.nan, 2)]])
def test_nll_rejects_invalid_ranges(ranges):
    with pytest.raises(fk.InputError, match=r"range|window"):
        fk.NLL(fk.Uniform(x), [1], ranges=ranges)


def test_fit_restricts_data_and_model_to_same_range():
    m, data = fk.Parameter("m", 3), fk.Dataset({"x": np.arange(10) + 0.5})
    for result in (
        fk.fit(fk.Gaussian(fk.Observable("x", 2, 6), m, 1), data),
        fk.fit(fk.Gaussian(x, m, 1), data, ranges=(2, 6)),
    ):
        assert get_estimate(result, "m") == pytest.approx((4, 0.568424), rel=1e-5)
        assert (result.entries, result.excluded) == (4, 6)


def test_fit_converts_single_precision_data():
    mass, values = fk.Observable("mass", 5200, 5360), np.repeat(np.float32([5279, 5281]), 500_000)
    model = fk.Gaussian(mass, fk.Parameter("mean", np.float32(5275)), fk.Parameter("width", 3))
    cost = fk.NLL(model, values)
    values[:] = 0
    result = fk.fit(cost)
    assert get_estimate(result, "mean") == pytest.approx((5280, 0.001), abs=1e-7)
    assert get_estimate(result, "width") == pytest.approx((1, 0.000707107), abs=1e-7)
    assert fk.Gaussian(fk.Observable("x", 0, 255), np.uint8(200), np.uint8(20)).pdf(np.uint8([100])) == (
        pytest.approx([math.exp(-12.5) / (20 * math.sqrt(2 * math.pi)) / 0.997020], rel=1e-5)
    )


def test_fit_drops_masked_events():
    result = fk.fit(fk.Gaussian(wide, fk.Parameter("m"), 1), np.ma.masked_equal([1, 2, 9, 3], 9))
    assert get_estimate(result, "m") == pytest.approx((2, 0.577350), rel=1e-5)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([1, math.nan], "row 1"),
        ([1, 2, math.inf], "row 2"),
        ({"x": [1, 2], "y": [1]}, "same length"),
        ({"X": [1]}, "no column 'x'"),
        ({"x": ["a"]}, "text"),
        ([], "empty"),
        (np.ones((3, 2)), "shape|dimension"),
    ],
)
def test_fit_rejects_invalid_data(data, message):
    with pytest.raises(fk.InputError, match=message):
        fk.fit(fk.Gaussian(x, fk.Parameter("m"), 1), data)


def test_fit_rejects_invalid_models():
    m = fk.Parameter("m", 1, limits=(0, 2))
    with pytest.raises(fk.InputError, match="outside the limits"):
        fk.fit(fk.Gaussian(x, m, 1), [1], start={"m": 3})
    with pytest.raises(fk.InputError, match="BinnedNLL"):
        fk.NLL(fk.Gaussian(x, m, 1), fk.Histogram([1], [0, 10]))
    with pytest.raises(fk.InputError, match="row 1 has x = 5"):
        fk.fit(fk.Generic(np.where(x < 3, m + x, 0), x), [1, 5])
    with pytest.raises(fk.InputError, match=r"integer values, but row 0"):
        fk.fit(fk.Poisson(x, m), [1.5])
    assert "no data in the range" in fk.fit(fk.Gaussian(x, m, 1), [20]).message


@pytest.mark.parametrize("scale", [1, 1000, 1e-6])
def test_weighted_errors_use_sandwich_formula(scale):
    data = fk.Dataset({"x": [1, 2, 3, 4, 99]}, weights=scale * np.array([1, 1, 2, 4, 7]))
    shape = fk.Gaussian(wide, fk.Parameter("m"), 1)
    result = fk.fit(fk.Parameter("n", scale) * shape, data)
    assert get_estimate(result, "n") == pytest.approx((8 * scale, 4.69042 * scale), rel=1e-5)
    for fit_result in (result, fk.fit(shape, data[data["x"] < 5])):
        assert get_estimate(fit_result, "m") == pytest.approx((3.125, 0.531709), rel=1e-5)
        assert fit_result.minos("m").upper == pytest.approx(0.531709, rel=1e-3)


def test_fit_handles_negative_and_zero_weights():
    values, weights = np.array([1, 2, 3, 4, 45.0]), np.array([2, -1, 3, 1, 0])
    model = fk.Parameter("n", 1) * fk.Generic(
        np.exp(-0.5 * (wide - fk.Parameter("m")) ** 2) * (wide < 40), wide
    )
    result = fk.fit(model, fk.Dataset({"x": values}, weights))
    assert get_estimate(result, "m") == pytest.approx(
        (2.6, np.linalg.norm(weights * (values - 2.6)) / 5), rel=1e-5
    )
    assert get_estimate(result, "n") == pytest.approx((5, math.sqrt(15)), rel=1e-5)
    with pytest.raises(fk.InputError, match="sum to -5"):
        fk.fit(model, fk.Dataset({"x": values}, -weights))


def test_weighted_sideband_fit_gives_unit_pulls():
    n, slope, rng = fk.Parameter("n", 1000), fk.Parameter("slope", -0.2), np.random.default_rng(1)
    model, pulls = n * fk.Exponential(x, slope), []
    for _ in range(300):
        events = model.sample(seed=rng, at={"slope": 0})
        weights = 10 * model.pdf(events) * rng.normal(1, 1, len(events))
        result = fk.fit(model, events.with_weights(weights), ranges=[(0, 3), (6, 10)])
        pulls.append([(result.values[p] - p.value) / result.errors[p] for p in (n, slope)])
    assert np.std(pulls, axis=0) == pytest.approx([1, 1], abs=0.12)
    assert np.mean(pulls, axis=0) == pytest.approx([0, 0], abs=0.18)


def test_sweighted_fit_matches_reference(reference):
    first, second = Case(reference, "jpsi_splot_mass"), Case(reference, "jpsi_splot_pt")
    data = fk.Dataset.read(first.data_directory / "MuRun2010B_0.csv")
    data = data.with_columns({"pt": np.hypot(data["px1"] + data["px2"], data["py1"] + data["py2"])})
    inside = (data["M"] >= 2.7) & (data["M"] <= 3.5) & (data["pt"] >= 12) & (data["pt"] <= 50)
    data, mass = data[inside & (data["Q1"] * data["Q2"] < 0)], fk.Observable("M", *first.range)
    mu, sigma, slope, *yields = (entry["value"] for entry in first.spec["parameters"].values())
    shapes = np.array([fk.Gaussian(mass, mu, sigma).pdf(data), fk.Exponential(mass, slope).pdf(data)])
    weights = first.spec["sweights"]["V"][0] @ shapes / (yields @ shapes)
    result = fk.fit(fk.Exponential(fk.Observable("pt", 12, 50), -1 / second.T), data.with_weights(weights))
    expected = second.spec["parameters"]["T"]["value"], second.spec["weighted_errors"]["asymptotic"]
    assert get_estimate(result, "T") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("weight", [1e-6, 1e3])
def test_nonsmooth_fit_is_invariant_under_common_weight(weight):
    x, events = fk.Observable("x", -20, 20), np.random.default_rng(1).laplace(0, 1, 401)
    model = fk.Generic(np.exp(-abs(x - fk.Parameter("m", 0.3))), x)
    result = fk.fit(model, fk.Dataset({"x": events}, weights=np.full(401, weight)))
    assert result.values["m"] == pytest.approx(np.median(events), abs=1e-3)
    assert result.errors["m"] == pytest.approx(401**-0.5, rel=0.1)


@pytest.mark.parametrize(("module", "constructor"), [("awkward", "Array"), ("pyarrow", "array")])
def test_flat_foreign_array_is_one_column(module, constructor):
    array = getattr(pytest.importorskip(module), constructor)([1.0, 2.0, 6.0])
    model = fk.Gaussian(fk.Observable("x"), fk.Parameter("mean", 1), 1)
    assert fk.fit(model, array).values["mean"] == pytest.approx(3)


def test_quantities_are_converted_to_the_unit_of_the_observable():
    mega_electronvolt = pytest.importorskip("astropy.units").MeV
    model = fk.Gaussian(fk.Observable("x", unit="GeV"), fk.Parameter("mean", 3), 1)
    events = [1000, 2000, 6000, 9000] * mega_electronvolt
    assert fk.fit(model, events).values["mean"] == pytest.approx(4.5)
    assert model.cdf(3000 * mega_electronvolt) == pytest.approx(0.5)
    assert model.probability((3000 * mega_electronvolt, None)).value == pytest.approx(0.5)
    assert fk.NLL(model, events, ranges=[-3000, 7000] * mega_electronvolt).rows == 3
