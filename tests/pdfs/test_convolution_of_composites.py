import numpy as np
import pytest
from scipy import integrate, special, stats

import fitkit as fk
from fitkit.pdfs.convolution.interpolation import InterpolationTable

x, offset, error = fk.Observable("x", 0, 10), fk.Observable("offset", -1, 1), fk.Observable("error", 0, 1)
POINTS = np.array([0.0, 1.1, 3, 4.7, 6.2, 10])


def build_template(observable, counts, edges):
    return fk.Template(observable, fk.Histogram(counts, edges), exact=True)


def assert_proportional(pdf, function, breakpoints=()):
    area = integrate.quad(function, 0, 10, points=breakpoints, epsrel=1e-10)[0]
    np.testing.assert_allclose(pdf.pdf(POINTS), [function(p) / area for p in POINTS], rtol=3e-6, atol=1e-12)


def compute_smeared_box(point, low, high, sigma):
    return (special.ndtr((point - low) / sigma) - special.ndtr((point - high) / sigma)) / (high - low)


def test_convolution_expands_mixtures_with_templates():
    physics = 0.7 * build_template(x, [0, 1, 0], [0, 2, 6, 10]) + 0.3 * fk.Gaussian(x, 5, 0.6)
    resolution = 0.4 * build_template(offset, [1], [-1, 1]) + 0.6 * fk.Gaussian(offset, 0, 0.1)

    def compute_expected(point):
        trapezium = np.interp(point, [1, 3, 5, 7], [0, 0.25, 0.25, 0])
        of_box = 0.4 * trapezium + 0.6 * compute_smeared_box(point, 2, 6, 0.1)
        of_peak = 0.4 * compute_smeared_box(point, 4, 6, 0.6) + 0.6 * stats.norm.pdf(
            point, 5, np.hypot(0.6, 0.1)
        )
        return 0.7 * of_box + 0.3 * of_peak

    assert_proportional(fk.Convolution(physics, resolution), compute_expected, [1, 2, 3, 5, 6, 7])


def test_empirical_resolution_is_not_truncated_to_range():
    peak = fk.Gaussian(x, 5, 1)
    binned = fk.Convolution(peak, build_template(x, [1, 1], [-1, 0, 1]))
    assert_proportional(binned, lambda point: compute_smeared_box(point, 4, 6, 1))
    residuals = np.array([-0.9, -0.2, 0.1, 0.5])
    smooth = fk.Convolution(peak, fk.KernelDensity(x, residuals, bandwidth=0.3))
    expected = stats.norm.pdf(POINTS[:, None], 5 + residuals, np.hypot(1, 0.3)).mean(axis=1)
    np.testing.assert_allclose(smooth.pdf(POINTS), expected, rtol=1e-3)


def test_convolution_accepts_product_with_inner_convolution():
    inner = fk.Convolution(fk.Gaussian(x, 3, 1.2), fk.Gaussian(x, 0, 1.6))
    tilted = inner * fk.Exponential(x, -0.25)  # a Gaussian of width 2 at 3 - 0.25 * 2²
    actual = fk.Convolution(0.5 * tilted + 0.5 * fk.Uniform(x), fk.Gaussian(x, 0, 1.5))
    in_range = stats.norm.cdf(10, 2, 2) - stats.norm.cdf(0, 2, 2)
    assert_proportional(actual, lambda point: stats.norm.pdf(point, 2, 2.5) / in_range + 0.1)


def test_chain_reorders_per_event_resolution():
    actual = fk.Convolution(fk.Convolution(fk.Decay(x, 2), fk.Gaussian(x, 0, error)), fk.Gaussian(x, 0, 0.3))
    points = {"x": POINTS, "error": np.linspace(0.1, 0.6, len(POINTS))}
    expected = fk.Decay(x, 2, np.sqrt(error**2 + 0.09))
    np.testing.assert_allclose(actual.pdf(points), expected.pdf(points), rtol=1e-5)


def test_chain_reorders_template_pair():
    trapezium = fk.Convolution(
        build_template(x, [0, 1, 0], [0, 2, 6, 10]), build_template(offset, [1], [-1, 1])
    )

    def compute_expected(point):
        return integrate.fixed_quad(lambda shift: compute_smeared_box(point - shift, 2, 6, 0.8), -1, 1, n=30)[
            0
        ]

    assert_proportional(fk.Convolution(trapezium, fk.Gaussian(x, 0, 0.8)), compute_expected)


def test_convolution_rejects_unsupported_composites():
    per_event = fk.Convolution(fk.Decay(x, 2), fk.Gaussian(x, 0, error))
    with pytest.raises(fk.InputError, match="make this one the last"):
        fk.Convolution(per_event, fk.Gaussian(x, 0, 2 * error))
    with pytest.raises(fk.InputError, match="Multiply the bin contents"):
        fk.Convolution(build_template(x, [1, 2], [0, 5, 10]) * (1 + x), build_template(offset, [1], [-1, 1]))


def test_boundary_fit_skips_table_layout_for_negative_shape(monkeypatch):
    edge_counts, bind_edges = [], InterpolationTable._bind_edges
    monkeypatch.setattr(
        InterpolationTable,
        "_bind_edges",
        lambda s, edges, *rule: edge_counts.append(len(edges)) or bind_edges(s, edges, *rule),
    )
    physics = fk.Decay(x, 1.5, frequency=2, cosine=fk.Parameter("depth", 0.5))
    data = fk.Decay(x, 1.5, 0.1, frequency=2, cosine=1).sample(500, seed=1)
    result = fk.fit(fk.Convolution(physics, fk.Gaussian(x, 0, 0.3)), data)
    assert result.valid and result.values["depth"] == pytest.approx(1, abs=1e-3)
    assert max(edge_counts) < 100  # refining towards the zeros of a negative shape needs over 400 panels
