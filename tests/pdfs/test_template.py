"""Histograms as densities."""

import pickle

import numpy as np
import pytest
from scipy import stats

import fitkit as fk
from fitkit.errors import InputError

NONUNIFORM_HISTOGRAM = fk.Histogram([10, 30, 20], [0, 1, 3, 7])


def test_template_evaluates_nonuniform_bins():
    template = fk.Template(fk.Observable("x", 0, 7), NONUNIFORM_HISTOGRAM)
    np.testing.assert_allclose(template.pdf([-1, 0, 1, 2.9, 7, 8]), [0, 1 / 6, 1 / 4, 1 / 4, 1 / 12, 0])
    assert template.probability((0.5, 4)).value == pytest.approx(2 / 3)
    np.testing.assert_allclose(template.cdf([0, 1, 2, 7]), [0, 1 / 6, 5 / 12, 1])


def test_template_normalises_over_observable_range():
    narrow, wide = (
        fk.Template(fk.Observable("x", *bounds), NONUNIFORM_HISTOGRAM) for bounds in [(0.5, 4), (-2, 9)]
    )
    np.testing.assert_allclose(narrow.pdf([0.5, 2, 4]), [1 / 4, 3 / 8, 1 / 8])
    np.testing.assert_allclose(wide.pdf([-1, 2, 8]), [0, 1 / 4, 0])


def test_template_snaps_float32_edges():
    template = fk.Template(fk.Observable("x", 0.1, 0.7), ([1, 2, 3], np.float32([0.1, 0.3, 0.5, 0.7])))
    np.testing.assert_allclose(template.pdf([0.1, 0.7]), [5 / 6, 15 / 6], rtol=1e-6)


def test_template_matches_axes_by_name():
    x, y = fk.Observable("x", 0, 2), fk.Observable("y", 0, 4)
    template = fk.Template(
        [x, y], fk.Histogram([[1, 2], [3, 4], [0, 10]], [[0, 1, 2, 4], [0, 1, 2]], names=[y, x])
    )
    np.testing.assert_allclose(template.pdf({"x": [0.5, 1.5, 2], "y": [1.5, 0.5, 4]}), [0.15, 0.1, 0.25])
    assert template.probability({"y": (1, 3)}).value == pytest.approx(0.6)
    np.testing.assert_allclose(template.integrate_box({y: y.range}).evaluate([0.5, 1, 2]), [0.2, 0.8, 0.8])
    counts = template.sample(20_000, seed=1).binned([y, x], template.histogram.edges).counts
    assert counts[2, 0] == 0
    assert stats.chisquare(counts[counts > 0], [1000, 2000, 3000, 4000, 10_000]).pvalue > 0.01


def test_template_sample_matches_cdf():
    template = fk.Template(fk.Observable("x", 0, 7), NONUNIFORM_HISTOGRAM)
    cumulative = stats.rv_histogram(NONUNIFORM_HISTOGRAM.to_numpy(), density=False).cdf
    assert stats.kstest(template.sample(5000, seed=1)["x"], cumulative).pvalue > 0.01


def test_template_rejects_negative_or_empty_histogram():
    x = fk.Observable("x", 0, 3)
    for variances in (None, [5, 1, 4]):
        with pytest.raises(InputError, match=r"bin 1 .* at \[1, 2\]"):
            fk.Template(x, fk.Histogram([5, -1, 4], range(4), variances))
    with pytest.raises(InputError, match="is empty"):
        fk.Template(x, fk.Histogram([0, 0, 0, 7], range(5)))


def test_pickle_preserves_template():
    clone = pickle.loads(
        pickle.dumps(fk.Template(fk.Observable("x", 0, 7), NONUNIFORM_HISTOGRAM, exact=True))
    )
    assert clone.exact
    assert clone.pdf(2.0) == pytest.approx(0.25)
