import numpy as np
import pytest
from scipy import special, stats

import fitkit as fk

x = fk.Observable("x", 0, 3)


def test_boundary_correction_preserves_density():
    truth = stats.truncexpon(3)
    estimate = fk.KernelDensity(x, truth.ppf((np.arange(50_000) + 0.5) / 50_000), bandwidth=0.15)
    xs = np.array([0, 0.1, 1.5, 2.9, 3])
    # Mirroring the events would be 11% low at 0, and no correction 55%.
    np.testing.assert_allclose(estimate.pdf(xs), truth.pdf(xs), rtol=0.025)


def test_default_bandwidth_matches_gaussian_optimum():
    events = stats.norm(1.5, 0.2).ppf((np.arange(10_000) + 0.5) / 10_000)
    assert fk.KernelDensity(x, events).kernel_width == pytest.approx(0.2 * (4 / 30_000) ** 0.2, rel=0.05)


def test_default_bandwidth_resolves_peak_on_background():
    truth = fk.Mixture([fk.Gaussian(x, 1, 0.03), fk.Uniform(x)], [0.3])
    estimate = fk.KernelDensity(x, truth.sample(20_000, seed=1))
    assert estimate.pdf(1.0) == pytest.approx(truth.pdf(1.0), rel=0.1)


def test_estimate_applies_weights_and_ignores_events_outside_range():
    weighted = fk.KernelDensity(x, fk.Dataset({"x": [1, 2, 7]}, weights=[1, 3, 5]), bandwidth=0.3)
    repeated, xs = fk.KernelDensity(x, [1, 2, 2, 2], bandwidth=0.3), np.linspace(0, 3, 7)
    np.testing.assert_allclose(weighted.pdf(xs), repeated.pdf(xs), rtol=1e-12)


def test_logpdf_is_finite_far_from_events():
    expected = special.logsumexp(stats.norm.logpdf(2, [0.5, 0.6], 0.01), b=0.5)
    assert fk.KernelDensity(x, [0.5, 0.6], bandwidth=0.01).logpdf(2.0) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("events", "options", "message"),
    [
        ([5, 6], {}, "none of the 2 events"),
        ([1, 1], {}, "are equal.*Pass bandwidth="),
        ([1, np.nan], {}, "NaN|nan"),
        (fk.Dataset({"x": [1, 2]}, weights=[1, -1]), {}, "negative weights"),
        ([1, 2], {"bandwidth": 0}, "bandwidth must be"),
        ({"y": [1, 2]}, {}, "'x'"),
    ],
)
def test_invalid_arguments_raise_value_error(events, options, message):
    with pytest.raises(ValueError, match=message):
        fk.KernelDensity(x, events, **options)


def test_probability_keeps_relative_accuracy_in_tails():
    shape = fk.KernelDensity(fk.Observable("x", -20, 20), [0.0], bandwidth=1)
    actual = [shape.probability(window).value for window in [(-11, -10), (10, 11)]]
    assert actual == pytest.approx([stats.norm.sf(10) - stats.norm.sf(11)] * 2, rel=0.01, abs=0)
