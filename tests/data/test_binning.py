import tracemalloc

import numpy as np
import pytest

import fitkit as fk

EDGES = {
    "uniform": np.linspace(-0.3, 0.7, 101),
    "offset": np.linspace(1e12, 1e12 + 1, 38),
    "unresolved": np.linspace(1e15, 1e15 + 3, 14),
    "nearly uniform": np.arange(20) + 0.05 * np.sin(np.arange(20)),
    "geometric": np.geomspace(1e-3, 10, 30),
    "subnormal": np.linspace(0, 1e-310, 5),
}


@pytest.mark.parametrize("edges", EDGES.values(), ids=EDGES)
def test_values_at_and_beside_edges_match_numpy(edges):
    rng = np.random.default_rng(1)
    neighbours = [np.nextafter(edges, bound) for bound in (-np.inf, np.inf)]
    xs = np.concatenate([edges, *neighbours, rng.uniform(edges[0], edges[-1], 20_000), [-1e307, 1e307]])
    ys, weights = rng.permutation(xs), rng.uniform(size=len(xs))
    assert np.array_equal(fk.Dataset({"x": xs}).binned("x", edges).counts, np.histogram(xs, edges)[0])
    actual = fk.Dataset({"x": xs, "y": ys}, weights).binned(["x", "y"], [edges, edges[:4]])
    for contents, power in (actual.counts, 1), (actual.variances, 2):
        expected = np.histogram2d(xs, ys, [edges, edges[:4]], weights=weights**power)[0]
        np.testing.assert_allclose(contents, expected, rtol=1e-12)


@pytest.mark.parametrize("margin", [0, 0.35, 40])
def test_binning_equals_numpy_for_values_on_and_beyond_edges(margin):
    rng, x = np.random.default_rng(1), fk.Observable("x", 0.1, 2.3)
    edges = np.linspace(0.1, 2.3, 23)
    lattice = np.append(edges, np.arange(-3, 27) * 0.1)
    values = np.concatenate([lattice, np.nextafter(lattice, 9), np.nextafter(lattice, -9), [-39.9, 42]])
    values = values[(values >= 0.1 - margin) & (values <= 2.3 + margin)]
    other_values, weights = rng.permutation(values), rng.uniform(size=len(values))
    data = fk.Dataset({"x": values, "y": other_values}, weights=weights)
    actual = data.binned([x, fk.Observable("y", 0.1, 2.3)], 22)
    for sums, terms in ((actual.counts, weights), (actual.variances, weights**2)):
        assert sums == pytest.approx(np.histogram2d(values, other_values, edges, weights=terms)[0], abs=1e-14)


def test_values_beyond_edges_do_not_multiply_memory_of_many_axes():
    axes = [fk.Observable(name, 0, 20) for name in "abcd"]
    data = fk.Dataset({x.name: [-7.5, 0.5, 27.5] for x in axes})
    tracemalloc.start()
    try:
        counts = data.binned(axes, 20).counts
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert counts.sum() == counts[0, 0, 0, 0] == 1
    assert peak_bytes < 10 * counts.nbytes
