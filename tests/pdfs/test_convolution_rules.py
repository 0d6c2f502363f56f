"""The quadrature rules of a convolution: the uniform grid, its fallback, and widths that tend to 0."""

import numpy as np
import pytest
from scipy import integrate

import fitkit as fk
from fitkit.pdfs.convolution.interpolation import InterpolationTable

x = fk.Observable("x", 0, 100)
POINTS = np.linspace(0, 100, 41)


@pytest.fixture
def grids(monkeypatch):
    """The `OffsetGrid` of each layout that is tried, or None for the rule with segments."""
    recorded, bind_edges = [], InterpolationTable._bind_edges

    def record_grid(table, edges, level, grid=None):
        recorded.append(grid)
        return bind_edges(table, edges, level, grid)

    monkeypatch.setattr(InterpolationTable, "_bind_edges", record_grid)
    return recorded


def test_smooth_factors_use_uniform_grid(grids):
    landau = fk.Landau(fk.Observable("loss", -100, 200), 20, 2)
    actual = fk.Convolution(fk.Landau(x, 20, 2), fk.Gaussian(x, 0.5, 4)).pdf(POINTS)
    losses = np.linspace(-100, 200, 6001)
    expected = np.exp(-0.5 * ((POINTS[:, None] - losses - 0.5) / 4) ** 2) @ landau.pdf(losses)
    assert actual / actual[8] == pytest.approx(expected / expected[8], rel=1e-6)
    assert grids[-1] is not None


@pytest.mark.parametrize("sigma", [1e-6, 0.02, 0.7, 12])
def test_lattice_serves_narrow_and_wide_resolutions(sigma, grids):
    actual = fk.Convolution(fk.Gaussian(x, 47, 11), fk.Gaussian(x, -1.5, sigma)).pdf(POINTS)
    assert actual == pytest.approx(fk.Gaussian(x, 45.5, np.hypot(11, sigma)).pdf(POINTS), rel=1e-6)
    assert grids[-1] is not None


def test_binned_fit_on_lattice_equals_that_of_voigtian():
    mean, width, sigma = fk.Parameter("mean", 49), fk.Parameter("width", 6), fk.Parameter("sigma", 2.5)
    data = fk.Voigtian(x, 50, 5, 4).sample(20_000, seed=4).binned(x, 80)
    convolution = fk.Convolution(fk.BreitWigner(x, mean, width), fk.Gaussian(x, 0, sigma))
    actual, expected = (fk.fit(peak, data) for peak in (convolution, fk.Voigtian(x, mean, width, sigma)))
    assert dict(actual.values) == pytest.approx(dict(expected.values), abs=2e-4)
    assert dict(actual.errors) == pytest.approx(dict(expected.errors), rel=1e-4)


@pytest.mark.parametrize("mean", [30.123, -3.07, 104.9])
def test_uniform_grid_does_not_miss_narrow_peak(mean, grids):
    def evaluate_shape(x, broad_variance, narrow_variance):
        peaks = (50, broad_variance), (mean, narrow_variance)
        return sum(np.exp(-0.5 * (x - centre) ** 2 / variance) / variance**0.5 for centre, variance in peaks)

    model = fk.Convolution(fk.Generic(evaluate_shape(x, 900, 1e-10), x), fk.Gaussian(x, 0, 2))
    actual, expected = model.pdf(POINTS), evaluate_shape(POINTS, 904, 4)
    assert actual / actual[20] == pytest.approx(expected / expected[20], rel=1e-6)
    assert grids[0] is not None and grids[-1] is None


def test_uniform_grid_is_not_truncated_between_distant_peaks():
    model = fk.Convolution(fk.Generic(np.exp(-0.5 * (x - 10) ** 2) + 1e-80, x), fk.Gaussian(x, 0, 2))
    expected = np.log(np.exp(-0.1 * (POINTS - 10) ** 2) / 5**0.5 + 1e-80)
    assert model.logpdf(POINTS) - model.logpdf(10.0) == pytest.approx(expected - expected[4], rel=1e-3)


@pytest.mark.parametrize("width", [1e-4, 1e-7, 1e-10])
def test_very_narrow_resonance_equals_voigtian(width):
    points = np.linspace(40, 60, 21)
    actual = fk.Convolution(fk.BreitWigner(x, 50.3, width), fk.Gaussian(x, 0, 2)).pdf(points)
    assert actual == pytest.approx(fk.Voigtian(x, 50.3, width, 2).pdf(points), rel=1e-6)


def test_fit_takes_resonance_width_to_zero():
    mean, width, sigma = fk.Parameter("mean", 50.1), fk.Parameter("width", 0.5), fk.Parameter("sigma", 2.0)
    data = fk.Gaussian(x, 50, 2).sample(300, seed=1)
    result = fk.fit(fk.Convolution(fk.BreitWigner(x, mean, width), fk.Gaussian(x, 0, sigma)), data)
    assert result.valid and result.values["width"] < 1e-4
    assert result.values["mean"] == pytest.approx(data["x"].mean(), abs=1e-3)
    assert result.values["sigma"] == pytest.approx(data["x"].std(), abs=1e-3)


@pytest.mark.parametrize(("bin_count", "operand_order"), [(None, 1), (50, 1), (None, -1)])
def test_errors_at_zero_resonance_width_equal_those_of_voigtian(bin_count, operand_order):
    mean, width, sigma = fk.Parameter("mean", 50.1), fk.Parameter("width", 0.5), fk.Parameter("sigma", 2.0)
    signal_yield, background = fk.Parameter("signal", 1200), fk.Parameter("other", 1500) * fk.Uniform(x)
    data = (1200 * fk.Gaussian(x, 50, 2) + 1500 * fk.Uniform(x)).sample(seed=2)
    data = data.binned(x, bin_count) if bin_count else data
    convolution = fk.Convolution(*[fk.BreitWigner(x, mean, width), fk.Gaussian(x, 0, sigma)][::operand_order])
    actual, expected = (
        fk.fit(signal_yield * peak + background, data)
        for peak in (convolution, fk.Voigtian(x, mean, width, sigma))
    )
    assert actual.valid and actual.values["width"] < 1e-6
    assert dict(actual.errors) == pytest.approx(dict(expected.errors), rel=5e-3)


def test_per_event_normalisation_reaches_tolerance():
    t, tag = fk.Observable("t", 0, 10), fk.Observable("tag", -1, 1)
    model = fk.Convolution(fk.Decay(t, 1.5, frequency=0.5, sine=0.5 * tag), fk.Gaussian(t, 0, 0.1))
    times = np.linspace(0, 10, 2001)
    assert integrate.simpson(model.pdf({"t": times, "tag": 1.0}), x=times) == pytest.approx(1, abs=1e-7)


def test_minos_interval_at_zero_gaussian_width_equals_closed_form():
    mean, width = fk.Parameter("mean", 50.1), fk.Parameter("width", 3.0)
    data = fk.Gaussian(x, 50, 7.5).sample(1000, seed=1)
    convolution = fk.Convolution(fk.Gaussian(x, mean, width), fk.Gaussian(x, 0, 8))
    actual, expected = (
        fk.fit(peak, data) for peak in (convolution, fk.Gaussian(x, mean, np.sqrt(width**2 + 64)))
    )
    assert actual.valid and actual.values["width"] < 0.01
    assert actual.errors["mean"] == pytest.approx(expected.errors["mean"], rel=1e-3)
    assert actual.minos("width").upper == pytest.approx(expected.minos("width").upper, rel=1e-2)


def assert_equal_hessians(actual_pdf, expected_pdf, data, at, tolerance):
    """Compare each element of the Hessians relative to the geometric mean of its diagonal elements."""
    actual_cost, expected_cost = fk.NLL(actual_pdf, data), fk.NLL(expected_pdf, data)
    indices = [[p.name for p in expected_cost.parameters].index(p.name) for p in actual_cost.parameters]
    expected = np.asarray(expected_cost.hessian(at=at))[np.ix_(indices, indices)]
    scale = np.sqrt(abs(np.outer(np.diag(expected), np.diag(expected))))
    assert np.asarray(actual_cost.hessian(at=at)) / scale == pytest.approx(expected / scale, abs=tolerance)


@pytest.mark.parametrize("is_per_event", [False, True])
@pytest.mark.parametrize(("width", "sigma"), [(1, 0.25), (0.25, 0.25), (0.1, 0.07), (1e-5, 5), (5, 1e-5)])
def test_hessian_equals_closed_form_in_far_tails_and_at_small_widths(width, sigma, is_per_event):
    at = {"mean": 50.2, "width": width, "sigma": sigma}
    mean, width, sigma = (fk.Parameter(name, 1.0) for name in at)
    columns = {"x": POINTS}
    if is_per_event:
        sigma, columns["error"] = sigma * fk.Observable("error", 0.5, 2), np.linspace(0.9, 1.1, len(POINTS))
    convolution = fk.Convolution(fk.Gaussian(x, mean, width), fk.Gaussian(x, 0, sigma))
    expected = fk.Gaussian(x, mean, np.sqrt(width**2 + sigma**2))
    assert_equal_hessians(convolution, expected, fk.Dataset(columns), at, 1e-3)


def test_hessian_in_far_tails_of_mixture_equals_closed_form():
    mean, width, sigma = fk.Parameter("mean", 50), fk.Parameter("width", 0.8), fk.Parameter("sigma", 0.6)
    resolution = 0.7 * fk.Gaussian(x, 0, 0.3) + 0.3 * fk.Gaussian(x, 0, sigma)
    core, tail = (fk.Gaussian(x, mean, np.sqrt(width**2 + s**2)) for s in (0.3, sigma))
    convolution = fk.Convolution(fk.Gaussian(x, mean, width), resolution)
    assert_equal_hessians(convolution, 0.7 * core + 0.3 * tail, fk.Dataset({"x": POINTS}), {}, 1e-3)


@pytest.mark.parametrize("shape_name", ["generic", "crystal ball"])
def test_hessian_at_small_width_of_other_gaussian_cores_equals_closed_form(shape_name):
    mean, width, sigma = fk.Parameter("mean", 50), fk.Parameter("width", 1e-5), fk.Parameter("sigma", 7)
    physics = {
        "generic": fk.Generic(np.exp(-((x - mean) ** 2) / (2 * width**2)), x),
        "crystal ball": fk.CrystalBall(x, mean, width, 8, 5),
    }[shape_name]
    convolution = fk.Convolution(physics, fk.Gaussian(x, 0, sigma))
    expected = fk.Gaussian(x, mean, np.sqrt(width**2 + sigma**2))
    assert_equal_hessians(convolution, expected, fk.Dataset({"x": POINTS[10:-10]}), {}, 1e-3)


@pytest.mark.parametrize("operand_order", [1, -1])
def test_errors_at_zero_gaussian_width_equal_closed_form(operand_order):
    mean, width = fk.Parameter("mean", 50.1), fk.Parameter("width", 3.0)
    data = fk.Gaussian(x, 50, 7.5).sample(1000, seed=1)
    physics_width, sigma = [width, 8][::operand_order]
    convolution = fk.Convolution(fk.Gaussian(x, mean, physics_width), fk.Gaussian(x, 0, sigma))
    actual, expected = (
        fk.fit(peak, data) for peak in (convolution, fk.Gaussian(x, mean, np.sqrt(width**2 + 64)))
    )
    assert actual.valid and actual.values["width"] < 0.01
    assert dict(actual.errors) == pytest.approx(dict(expected.errors), rel=1e-2)


def build_gaussian(mean, *widths):
    variance = sum(width**2 for width in widths)
    return np.exp(-0.5 * (x - mean) ** 2 / variance) / np.sqrt(variance)


@pytest.mark.parametrize("location", ["physics", "resolution", "formula", "truncated formula"])
def test_hessian_at_small_width_of_one_component_equals_closed_form(location):
    mean, narrow, wide, sigma, f = map(
        fk.Parameter, ["mean", "narrow", "wide", "sigma", "f"], [50, 1, 2, 4, 0.4], strict=True
    )
    formula = f * build_gaussian(mean, narrow) + (1 - f) * build_gaussian(mean + 3, wide)
    gaussian = fk.Gaussian(x, 0, sigma)
    operands = {
        "physics": (f * fk.Gaussian(x, mean, narrow) + (1 - f) * fk.Gaussian(x, mean + 3, wide), gaussian),
        "resolution": (
            fk.Gaussian(x, mean, sigma),
            f * fk.Gaussian(x, 0, narrow) + (1 - f) * fk.Gaussian(x, 3, wide),
        ),
        "formula": (fk.Generic(formula / 2, x), gaussian),
        "truncated formula": (fk.Generic(np.where(x > 5, formula, 0), x), gaussian),
    }[location]
    smeared = f * build_gaussian(mean, narrow, sigma) + (1 - f) * build_gaussian(mean + 3, wide, sigma)
    actual, expected = fk.Convolution(*operands), fk.Generic(smeared, x)
    for width in (1e-2, 1e-4):
        assert_equal_hessians(actual, expected, fk.Dataset({"x": POINTS[12:-12]}), {"narrow": width}, 1e-4)


def test_errors_at_zero_width_of_one_component_equal_closed_form():
    mean, narrow, wide = fk.Parameter("mean", 50.1), fk.Parameter("narrow", 1.0), fk.Parameter("wide", 7.0)
    data = (0.7 * fk.Gaussian(x, 50, 2.6) + 0.3 * fk.Gaussian(x, 50, 8)).sample(1000, seed=1)
    resolution = 0.7 * fk.Gaussian(x, 0, narrow) + 0.3 * fk.Gaussian(x, 0, wide)
    closed_form = fk.Generic(0.7 * build_gaussian(mean, narrow, 3) + 0.3 * build_gaussian(mean, wide, 3), x)
    actual = fk.fit(fk.Convolution(fk.Gaussian(x, mean, 3), resolution), data)
    assert actual.valid and actual.values["narrow"] < 0.01
    assert dict(actual.errors) == pytest.approx(dict(fk.fit(closed_form, data).errors), rel=1e-2)


@pytest.mark.parametrize("scale", [0.1, 1e-3])
def test_hessian_at_small_per_event_resolution_includes_migration_across_range_bounds(scale):
    mean, width, scale = fk.Parameter("mean", 45), fk.Parameter("width", 40), fk.Parameter("scale", scale)
    sigma = scale * fk.Observable("error", 0.5, 2)
    convolution = fk.Convolution(fk.Gaussian(x, mean, width), fk.Gaussian(x, 0, sigma))
    data = fk.Dataset({"x": POINTS[12:-12], "error": np.linspace(0.6, 1.5, 17)})
    assert_equal_hessians(convolution, fk.Gaussian(x, mean, np.sqrt(width**2 + sigma**2)), data, {}, 1e-3)


@pytest.mark.parametrize("periods_per_sigma", [5.5, 10.9, 11, 16.5, 22, 27.5])
def test_oscillation_near_lattice_frequency_is_smeared_out(periods_per_sigma):
    modulation = 1 + 0.9 * np.cos(2 * np.pi * periods_per_sigma / 5 * x)
    physics = fk.Generic(np.exp(-0.5 * ((x - 50) / 20) ** 2) * modulation, x)
    actual = fk.Convolution(physics, fk.Gaussian(x, 0, 5)).pdf(POINTS)
    assert actual == pytest.approx(fk.Gaussian(x, 50, np.hypot(20, 5)).pdf(POINTS), rel=1e-6)


def test_values_do_not_depend_on_earlier_calls():
    mean, width = fk.Parameter("mean", 43.0), fk.Parameter("width", 5.5)
    model = fk.Convolution(fk.BreitWigner(x, mean, width), fk.Gaussian(x, 0, 3))
    expected = model.pdf(POINTS)
    for at in ({"mean": 97}, {"width": 1e-4}):
        model.pdf(POINTS, at=at)
        assert np.array_equal(model.pdf(POINTS), expected)
