import numpy as np
import pytest

import fitkit as fk
from fitkit.graph.expression import sort_nodes_topologically
from fitkit.graph.tables import AdaptiveAxis

X, Y, Z = fk.Observable("x", 0, 1), fk.Observable("y", 0, 2), fk.Observable("z", 0, 3)
EDGES = np.array([0, 0.3, 1]), np.array([0, 0.5, 1.2, 2])
COUNTS = np.array([[30.0, 10, 40], [20, 90, 50]])


def compute_bin_integrals(a, x_edges, y_edges):
    """∫ (1 + a x cos y + z) · map in each of these bins, none of which crosses an edge of the map."""
    heights = COUNTS / np.outer(*map(np.diff, EDGES))
    rows, columns = (
        np.searchsorted(map_edges, e[:-1], "right") - 1
        for map_edges, e in zip(EDGES, (x_edges, y_edges), strict=True)
    )
    flat = np.outer(np.diff(x_edges), np.diff(y_edges))
    cosine_term = np.outer(np.diff(x_edges**2) / 2, np.diff(np.sin(y_edges)))
    return heights[np.ix_(rows, columns)] * (7.5 * flat + 3 * a * cosine_term)


def build_model(exact):
    rate = fk.Generic(1 + fk.Parameter("a", 0.6) * X * np.cos(Y) + Z, [Z, X, Y])
    return rate * fk.Template([X, Y], fk.Histogram(COUNTS, EDGES, names=["x", "y"]), exact=exact)


@pytest.mark.parametrize("exact", [True, False])
def test_acceptance_map_product_needs_no_adaptive_grid(exact):
    product = build_model(exact)
    height = 90 / (0.7 * 0.7) * (3 + 0.6 * 0.5 * np.cos(1))
    assert product.pdf({"x": 0.5, "y": 1, "z": 2}) == pytest.approx(
        height / compute_bin_integrals(0.6, *EDGES).sum(), 1e-9
    )
    assert not any(
        isinstance(node.payload, AdaptiveAxis) for node in sort_nodes_topologically([product.density])
    )


def test_binned_cost_splits_bins_at_map_edges():
    fine = compute_bin_integrals(0.6, np.array([0, 0.3, 0.5, 1]), np.array([0, 0.5, 1, 1.2, 2]))
    coarse = np.add.reduceat(np.add.reduceat(fine, [0, 2], axis=0), [0, 2], axis=1)
    data = fk.Histogram(np.ones((1, 2, 2)), [[0, 3], [0, 0.5, 1], [0, 1, 2]], names=["z", "x", "y"])
    assert fk.BinnedNLL(build_model(True), data).expected_counts()[0] == pytest.approx(
        4 * coarse / fine.sum(), 1e-9
    )


def test_acceptance_map_product_handles_underflowing_factor():
    far = fk.Observable("far", 1000, 1002)
    edges = [0, 0.5, 1], [1000, 1001, 1002]
    flat = fk.Template([X, far], fk.Histogram(np.ones((2, 2)), edges, names=["x", "far"]))
    product = fk.Exponential(far, -1) * flat
    assert product.pdf({"x": 0.2, "far": 1000}) == pytest.approx(-1 / np.expm1(-2))
