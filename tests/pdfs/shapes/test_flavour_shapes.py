"""Hypatia, Bukin, the D*-D0 background, and shapes that interpolate histograms or samples."""

import json

import mpmath
import numpy as np
import pytest
from scipy import interpolate, special, stats

import fitkit as fk
from fitkit.engine import Evaluator
from fitkit.graph.functions import scaled_bessel_k

x, y = fk.Observable("x", 0, 4), fk.Observable("y", -1, 1)


@pytest.mark.parametrize(("max_order", "min_z"), [(5, 1e-5), (20, 0.01)])
def test_bessel_k_matches_scipy(max_order, min_z):
    order, z = fk.Observable("order"), fk.Observable("z")
    orders, zs = map(
        np.ravel, np.meshgrid(np.linspace(-max_order, max_order, 33), np.geomspace(min_z, 1e5, 40))
    )
    for executor in "numpy", "compiled":
        values = Evaluator([scaled_bessel_k(order, z)], [], {order: orders, z: zs}).force(executor)()[0]
        np.testing.assert_allclose(values, special.kve(orders, zs), rtol=1e-10)


def test_bessel_k_derivatives_match_mpmath():
    variables, point = [fk.Parameter("order"), fk.Parameter("z")], (-2.3, 0.7)
    results = Evaluator([scaled_bessel_k(*variables)], variables, by=variables, order=2)(point)
    orders = [(0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (1, 1), (0, 2)]
    expected = [mpmath.diff(lambda n, z: mpmath.exp(z) * mpmath.besselk(n, z), point, k) for k in orders]
    np.testing.assert_allclose(results, np.array(expected, dtype=float), rtol=1e-12)


def build_reference_shape(entry, directory):
    x, p = fk.Observable("x", *entry["range"]), entry.get("parameters")
    match entry["class"]:
        case "RooHypatia2":
            return fk.Hypatia(x, *map(p.get, ["mu", "sigma", "lambda", "zeta", "beta", "a", "n", "a2", "n2"]))
        case "RooKeysPdf":
            events = fk.Dataset.read(directory / entry["data"])
            boundary = {"NoMirror": "none", "MirrorBoth": "mirror"}[entry["mirror"]]
            return fk.KernelDensity(x, events, adaptive=True, smoothing=entry["rho"], boundary=boundary)
        case "RooHistPdf":
            return fk.InterpolatedTemplate(x, (entry["contents"], entry["edges"]))
    classes = {
        "RooBukinPdf": fk.Bukin,
        "RooGaussExpTails": fk.GaussianExpTails,
        "RooDstD0BG": fk.DstarBackground,
    }
    return classes[entry["class"]](x, *p.values())


def test_densities_match_roofit(reference):
    entries = json.loads((reference / "flavour" / "expected.json").read_text())["shapes"]
    assert len(entries) >= 13
    for entry in entries:
        densities, expected = (
            build_reference_shape(entry, reference / "flavour").pdf(entry["x"]),
            entry["density"],
        )
        if np.ptp(np.diff(entry.get("edges", [0, 1]))):  # RooFit does not normalise unequal bins.
            densities *= np.sum(expected) / densities.sum()
        tolerance = 0.01 if entry["class"] == "RooKeysPdf" else 1e-7
        np.testing.assert_allclose(densities, expected, rtol=tolerance, atol=1e-15, err_msg=entry["class"])


def test_adaptive_weighted_estimate_matches_direct_sum():
    rng = np.random.default_rng(3)
    events, weights = rng.exponential(0.7, 80).clip(0, 3.9), rng.uniform(0.2, 2, 80)
    images, image_weights = np.concatenate([events, -events, 8 - events]), np.tile(weights, 3)
    std = np.sqrt(np.cov(events, aweights=weights, ddof=0))
    width = std * (4 / 3 * (image_weights @ image_weights) / image_weights.sum() ** 2) ** 0.2
    pilot = np.average(stats.norm.pdf(events[:, None], images, width), axis=1, weights=image_weights)
    widths = np.tile(width * np.maximum((12 * std * pilot) ** -0.5, 2**0.5 / 10), 3)
    points = np.array([0, 0.3, 1.1, 2.5, 4])
    area = (stats.norm.cdf(4, images, widths) - stats.norm.cdf(0, images, widths)) @ image_weights
    estimate = fk.KernelDensity(x, fk.Dataset({"x": events}, weights=weights), adaptive=True)
    expected = stats.norm.pdf(points[:, None], images, widths) @ image_weights / area
    np.testing.assert_allclose(estimate.pdf(points), expected, rtol=2e-3)


def test_shift_moves_events_into_range():
    rng, shift = np.random.default_rng(4), fk.Parameter("shift", 0.0)
    shape = fk.KernelDensity(x, rng.normal(0.2, 0.5, 200_000), shift=shift)
    result = fk.fit(shape, fk.Dataset({"x": rng.normal(0.8, 0.5, 3000)}))
    assert result.valid and result.values["shift"] == pytest.approx(0.6, abs=3 * result.errors["shift"])
    assert shape.cdf(4, at={"shift": 3.5}) == pytest.approx(1)


def test_bilinear_template_matches_scipy_and_integrates():
    counts, edges = np.arange(1.0, 13).reshape(4, 3) ** 2, [[0, 1, 2, 3, 4], [-1, 0, 0.5, 1]]
    shape, centres = (
        fk.InterpolatedTemplate([x, y], fk.Histogram(counts, edges, names=["x", "y"])),
        [[0.5, 1.5, 2.5, 3.5], [-0.5, 0.25, 0.75]],
    )
    interpolant = interpolate.RegularGridInterpolator(centres, counts / np.diff(edges[1]))
    xs, ys = np.linspace(0, 4, 81), np.linspace(-1, 1, 81)
    grid = np.meshgrid(xs, ys, indexing="ij")
    heights = interpolant((grid[0].clip(0.5, 3.5), grid[1].clip(-0.5, 0.75)))
    heights /= np.trapezoid(np.trapezoid(heights, ys), xs)  # exact, since the grid contains every node
    np.testing.assert_allclose(shape.pdf({"x": grid[0], "y": grid[1]}), heights, rtol=1e-12)
    np.testing.assert_allclose(shape.projection(x).pdf(xs), np.trapezoid(heights, ys), rtol=1e-12)
    probability = np.trapezoid(np.trapezoid(heights[:45, 50:], ys[50:]), xs[:45])
    assert shape.probability({x: (0, xs[44]), y: (ys[50], 1)}).value == pytest.approx(probability)
    sample = shape.sample(20_000, seed=1)
    assert np.mean((sample["x"] < xs[44]) & (sample["y"] > ys[50])) == pytest.approx(probability, abs=0.008)


@pytest.mark.parametrize("is_adaptive", [False, True])
def test_two_dimensional_estimate_matches_direct_sum(is_adaptive):
    rng, widths = np.random.default_rng(5), np.array([0.4, 0.25])
    events, weights = rng.uniform([0, -1], [2, 1], (50, 2)), rng.uniform(0.5, 2, 50)

    def sum_kernels(points, factors):
        product = weights
        for k, (low, high) in enumerate([x.range, y.range]):
            images = events[:, k], 2 * low - events[:, k], 2 * high - events[:, k]
            product = product * sum(
                stats.norm.pdf(points[:, k, None], c, widths[k] * factors) for c in images
            )
        return product.sum(axis=1) / weights.sum()

    pilot = sum_kernels(events, 1)
    factors = (pilot / stats.gmean(pilot, weights=weights)) ** -0.5 if is_adaptive else 1
    data = fk.Dataset({"x": events[:, 0], "y": events[:, 1]}, weights=weights)
    estimate = fk.KernelDensity2D([x, y], data, bandwidth=widths, adaptive=is_adaptive)
    points = np.array([[0, -1], [0.77, 0.31], [1.9, 0.95]])
    densities = estimate.pdf({"x": points[:, 0], "y": points[:, 1]})
    np.testing.assert_allclose(densities, sum_kernels(points, factors), rtol=0.02)
    assert estimate.pdf({"x": 4, "y": 0}) > 0


def build_morphed_peak(mass):
    edges = np.linspace(0, 4, 81)
    histograms = [(1e4 * np.diff(stats.norm.cdf(edges, m, 0.1 * m)), edges) for m in (1, 1.8, 2.5)]
    return fk.MorphedTemplate(x, mass, [1, 1.8, 2.5], histograms)


@pytest.mark.parametrize("is_binned", [False, True])
def test_morphed_template_measures_mass(is_binned):
    data = fk.Dataset({"x": np.random.default_rng(6).normal(2.1, 0.21, 2000)})
    data, mass = data.binned(x, 40) if is_binned else data, fk.Parameter("mass", 1.5)
    result, expected = (
        fk.fit(pdf, data) for pdf in (build_morphed_peak(mass), fk.Gaussian(x, mass, 0.1 * mass))
    )
    assert result.valid and result.errors["mass"] == pytest.approx(expected.errors["mass"], rel=0.03)
    assert result.values["mass"] == pytest.approx(expected.values["mass"], abs=0.1 * expected.errors["mass"])


def test_shapes_survive_saving(tmp_path):
    events, a = {"x": np.linspace(0, 2, 30) ** 2, "y": np.sin(np.arange(30))}, fk.Parameter("a", 1.3)
    hypatia = fk.Hypatia(x, 2, 0.3, -2, a, 0, 2, 3, 2, 3)
    shapes = {
        "hypatia": hypatia,
        "formula": fk.Generic(hypatia.unnormalised, x),
        "morphed": build_morphed_peak(a),
        "interpolated": fk.InterpolatedTemplate(x, ([1, 3], [0, 1, 4])),
        "shifted": fk.KernelDensity(x, events["x"], adaptive=True, boundary="none", smoothing=2, shift=a),
        "two-dimensional": fk.KernelDensity2D([x, y], events, bandwidth=(0.5, 0.5)),
    }
    fk.save(tmp_path / "shapes.json", **shapes)
    loaded = fk.load(tmp_path / "shapes.json")
    for name, shape in shapes.items():
        np.testing.assert_array_equal(loaded[name].pdf(events), shape.pdf(events))


@pytest.mark.parametrize(
    ("build_shape", "message"),
    [
        (lambda: fk.Hypatia(x, 2, 0.3, -2, 0, 50, 2, 3, 2, 3), "core must fall"),
        (lambda: fk.DstarBackground(x, 1, 0.1, 0, -5).pdf(2), "negative"),
        (lambda: fk.InterpolatedTemplate(x, ([1, 2], [0, 1, 2])), "do not cover"),
        (lambda: fk.MorphedTemplate(x, 1, [2, 1], [([1], [0, 4])] * 2), "ascending"),
        (
            lambda: build_morphed_peak(fk.Parameter("mass", 3)).pdf(1),
            "between the templates' values 1 and 2.5",
        ),
        (lambda: fk.KernelDensity(x, [1, 2], adaptive=True, boundary="linear"), "boundary must be one of"),
        (lambda: fk.KernelDensity(x, [1, 2], bandwidth=1, smoothing=2), "smoothing"),
        (lambda: fk.KernelDensity2D([x], {"x": [1, 2]}), "two observables"),
        (lambda: fk.KernelDensity2D([x, y], {"x": [1], "y": [0]}, bandwidth=0.1), "two numbers"),
    ],
)
def test_invalid_argument_raises(build_shape, message):
    with pytest.raises((fk.InputError, fk.DomainError), match=message):
        build_shape()


def test_morphed_template_is_convolved(tmp_path):
    x, mass, edges = fk.Observable("x", 0, 10), fk.Parameter("mass", 4.4), np.linspace(0, 10, 13)
    rng, grid = np.random.default_rng(1), np.linspace(0, 10, 10_001)
    histograms = [np.histogram(rng.normal(mean, 0.15 * mean, 2000), edges) for mean in (4, 6)]
    morphed = fk.MorphedTemplate(x, mass, [4, 6], histograms)
    fk.save(tmp_path / "model.json", model=fk.Convolution(morphed, fk.Gaussian(x, 0, 0.3)))
    model, points = fk.load(tmp_path / "model.json")["model"], np.array([3.0, 4.5, 6.0])
    kernels = np.exp(-0.5 * ((points[:, None] - grid) / 0.3) ** 2) / (0.3 * np.sqrt(2 * np.pi))
    expected = np.trapezoid(kernels * morphed.pdf(grid), grid)
    assert model.pdf(points) == pytest.approx(expected, rel=3e-6)
