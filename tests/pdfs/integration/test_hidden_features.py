"""Features of a formula that lie between the nodes of any scan, and factors that define its support."""

import numpy as np
import pytest
from scipy import special, stats

import fitkit as fk

x, WIDTH = fk.Observable("x", 3, 53), 2e-6
#: Each has unit area.
PEAKS = {
    "sech": 1 / np.cosh((x - 21.7) / WIDTH) ** 2 / (2 * WIDTH),
    "logistic": np.exp((x - 21.7) / WIDTH) / (1 + np.exp((x - 21.7) / WIDTH)) ** 2 / WIDTH,
    "smooth window": special.ndtr((np.log(x) - 3) * 1e8)
    * special.ndtr((3 + WIDTH - np.log(x)) * 1e8)
    / (WIDTH * x),
    "non-invertible window": np.where(abs(x + np.log(x) - 30) < WIDTH, (1 + 1 / x) / (2 * WIDTH), 0),
}


@pytest.mark.parametrize("name", PEAKS)
def test_narrow_peak_on_background_is_normalised(name):
    assert fk.Generic(0.02 + PEAKS[name], x).pdf(5.0) == pytest.approx(0.01, rel=1e-6)


@pytest.mark.parametrize("step", [np.heaviside(x - 17, 0), np.where(x > 17, 1, 0), np.where(x <= 17, 0, 2)])
def test_step_factor_masks_undefined_values(step):
    densities = fk.Generic(step * np.sqrt(x - 17), x).pdf([5.0, 21.0])
    assert densities == pytest.approx([0, 2 / 144], rel=1e-9)


def test_many_narrow_peaks_are_found_or_rejected():
    u, scale = fk.Observable("u", 0, 40), fk.Observable("scale", 1, 2)

    def build_peak(offset, sigma):
        return np.exp(-0.5 * (offset / sigma) ** 2) / (sigma * np.sqrt(2 * np.pi))

    def build_spectrum(count, sigma):
        return fk.Generic(1 + sum(build_peak(u - mean, sigma) for mean in np.linspace(2.1, 38.3, count)), u)

    assert build_spectrum(17, 2e-5 * scale).pdf({"u": 1.0, "scale": 1.5}) == pytest.approx(1 / 57)
    with pytest.raises(fk.InputError, match="105 narrow peaks"):
        build_spectrum(105, 1e-6)
    with pytest.raises(fk.InputError, match="too close"):
        fk.Generic(1 + build_peak(np.sin(u + 1), 1e-6), u)


def test_narrow_peaks_are_found_after_a_model_of_the_same_structure_with_wide_ones():
    u, scale = fk.Observable("u", 0, 40), fk.Observable("scale", 1, 2)

    def build_spectrum(width):
        sigma = fk.Parameter("sigma", width) * scale
        peaks = (np.exp(-0.5 * ((u - mean) / sigma) ** 2) for mean in np.linspace(2.1, 38.3, 17))
        return fk.Generic(1 + sum(peak / (sigma * np.sqrt(2 * np.pi)) for peak in peaks), u)

    build_spectrum(1.0)
    assert build_spectrum(2e-5).pdf({"u": 1.0, "scale": 1.5}) == pytest.approx(1 / 57)


@pytest.mark.parametrize("widths", [(1.0, 1e-6), (1e-6, 1.0)])
def test_rejection_of_adjacent_peaks_does_not_depend_on_earlier_models(widths):
    def build_model(width):
        sigma = fk.Parameter(f"sigma after {widths[0]}", width)
        return fk.Generic(np.sqrt(1 + np.exp(-((np.sin(x) / sigma) ** 2))), x)

    for width in widths:
        if width < 1:
            with pytest.raises(fk.InputError, match="too close"):
                build_model(width)
        else:
            assert build_model(width).pdf(5.0) > 0


@pytest.mark.parametrize("background", [0, 1])
def test_periodic_narrow_peaks_with_a_parameter_as_width_are_found(background):
    u, sigma = fk.Observable("u", 0, 12), fk.Parameter("sigma", 1e-6)
    peaks = np.exp(-0.5 * (np.sin(u + 1) / sigma) ** 2) / (sigma * np.sqrt(2 * np.pi))
    expected = (background + 1e6 / np.sqrt(2 * np.pi)) / (12 * background + 4)
    assert fk.Generic(background + peaks, u).pdf(np.pi - 1) == pytest.approx(expected, rel=1e-6)


def test_model_with_scanned_exponent_reuses_formulae_at_its_own_values():
    def build_model(location, scale):
        return fk.Landau(x, fk.Parameter("shared location", location), fk.Parameter("shared scale", scale))

    first, second = build_model(3, 0.5), build_model(6, 0.2)
    assert second.representative is first.representative
    distribution = stats.landau(6 + 0.2 * np.log(np.pi / 2), 0.2 * np.pi / 2)
    expected = distribution.pdf(6.5) / (distribution.cdf(x.high) - distribution.cdf(x.low))
    assert second.pdf(6.5) == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("is_mixture", [False, True])
def test_adjacent_maxima_are_rejected_at_own_values_of_each_model(is_mixture):
    u = fk.Observable(f"angle {is_mixture}", 0, 40)

    def build_model(sigma):
        model = fk.Generic(1 + np.exp(-((np.sin(u) / sigma) ** 2)) / sigma, u)
        return fk.Mixture([model, fk.Uniform(u)], [0.5]) if is_mixture else model

    sigmas = [fk.Parameter("sigma", 0.5) for _ in range(3)]
    _, unchanged, changed = map(build_model, sigmas)
    sigmas[0].value = sigmas[2].value = 1e-6
    points = np.array([2.0, 7.0])
    assert unchanged.cdf(points) == pytest.approx(build_model(0.5).cdf(points))
    with pytest.raises(fk.InputError, match="too close"):
        changed.cdf(points)
