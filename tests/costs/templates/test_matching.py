"""Histograms without a common origin are one simulation if their contents show it."""

import numpy as np
import pytest

import fitkit as fk

X, N = fk.Observable("x", 0, 6), fk.Parameter("n", 900)
EDGES, ENTRIES = np.arange(7.0), np.array([230.0, 170, 140, 120, 80, 60])
SHARED_ERROR, INDEPENDENT_ERROR = (1600 * (1 / 3200 + 1 / count) ** 0.5 for count in (800, 1600))


def compute_yield_error(other):
    histograms = {"a": fk.Histogram(ENTRIES, EDGES), "b": other}
    data = {k: fk.Histogram(h.counts * (1600 / h.counts.sum()), h.edges[0]) for k, h in histograms.items()}
    model = fk.Simultaneous({label: N * fk.Template(X, h) for label, h in histograms.items()})
    return fk.fit(model, data).errors["n"]


@pytest.mark.parametrize(
    "other",
    [
        fk.Histogram(ENTRIES.tolist(), EDGES),
        fk.Histogram((np.add.reduceat(ENTRIES, [0, 1, 2, 4]), EDGES[[0, 1, 2, 4, 6]])),
        fk.Histogram(np.float32(0.37 * ENTRIES), EDGES, np.float32(0.37**2 * ENTRIES)),
    ],
)
def test_equal_rebinned_and_scaled_contents_count_once(other):
    assert compute_yield_error(other) == pytest.approx(SHARED_ERROR, rel=1e-3)


def test_other_contents_are_independent():
    other = fk.Histogram(ENTRIES + np.array([1, -1, 0, 0, 0, 0]), EDGES)
    assert compute_yield_error(other) == pytest.approx(INDEPENDENT_ERROR, rel=1e-3)


def test_yield_of_a_convolved_template_includes_its_total():
    x = fk.Observable("x", -5, 11)
    model = N * fk.Convolution(
        fk.Template(x, fk.Histogram([0, *ENTRIES, 0], np.arange(-1, 8))), fk.Gaussian(x, 0, 1)
    )
    result = fk.fit(model, model.sample(1600, seed=1).binned(x, [-5, 2, 4, 11]))
    assert result.errors["n"] == pytest.approx(1600 * (1 / 1600 + 1 / 800) ** 0.5, rel=1e-3)
