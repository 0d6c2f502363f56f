"""np.select, np.piecewise and np.interp in formulae, against the same calls on arrays."""

import numpy as np
import pytest
from executors import evaluate_rows, on_both_executors

import fitkit as fk
from fitkit.graph.expression import sort_nodes_topologically

POINTS = np.array([-np.inf, -7, -1, -0.2, 0, 0.5, 1.3, 2, 2.6, 4, 9, np.inf, np.nan])
KNOTS, VALUES = [-1, 0.5, 2, 2, 4], [3, 1, 5, -2, 0.5]
x = fk.Observable("x")


@on_both_executors
@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.select([x < 1, x < 3, x < 2], [x, 2.0, -x]),
        lambda x: np.select([x > 2], [1j * np.arctan(x)], default=2 + 1j).imag,
        lambda x: np.piecewise(x, [x < 3, x < 1], [np.arctan, 7]),
        lambda x: np.piecewise(x, [x > 0], [lambda y, k: k * np.log(y), -1], 3),
        lambda x: np.piecewise(x, x > 0, [np.sqrt]),
        lambda x: np.interp(x, KNOTS, VALUES),
        lambda x: np.interp(x, KNOTS, VALUES, left=-9, right=0),
        lambda x: np.interp(x, [1, 5.5, -0.5], [1, 2, 4], period=4),
        lambda x: np.interp(x, KNOTS, np.array(VALUES) * (1 + 2j)).real,
    ],
)
def test_function_matches_numpy(executor, function):
    with np.errstate(invalid="ignore"):
        expected = function(POINTS)
    np.testing.assert_allclose(evaluate_rows(lambda x: [function(x)], executor, POINTS)[0], expected, 1e-14)


@on_both_executors
def test_large_table_has_constant_graph_size_and_exact_slopes(executor):
    rng = np.random.default_rng(1)
    knots, points = np.sort(rng.uniform(0, 1, 200_000)), rng.uniform(0.01, 0.99, 50)
    actual = evaluate_rows(lambda x: [np.interp(x, knots, knots**2)], executor, points, order=2)
    upper = np.searchsorted(knots, points)
    expected = [np.interp(points, knots, knots**2), knots[upper - 1] + knots[upper], 0 * points]
    np.testing.assert_allclose(actual, expected, rtol=1e-9)
    assert len(sort_nodes_topologically([np.interp(x, knots, knots**2)])) < 25


def test_fitted_knot_values_match_linear_least_squares(tmp_path):
    xs, knots = np.linspace(-1, 5, 30), [0, 1.5, 4]
    heights = [fk.Parameter(f"height_{k}", 1) for k in range(3)]
    fk.save(tmp_path / "curve.json", curve=np.interp(x, knots, heights))
    result = fk.fit(fk.load(tmp_path / "curve.json")["curve"], fk.Points(xs, np.sin(xs), error=0.1))
    design = np.transpose([np.interp(xs, knots, row) for row in np.eye(3)])
    assert list(result.values.values()) == pytest.approx(np.linalg.lstsq(design, np.sin(xs))[0])


@pytest.mark.parametrize("shift", [0, fk.Parameter("shift", 0.25)])
@pytest.mark.parametrize("knot_count", [7, 400])
def test_interpolated_shape_is_normalised(shift, knot_count):
    y, knots = fk.Observable("y", -1, 11), np.linspace(0, 10, knot_count)
    values = np.sin(knots * np.pi / 10) ** 2 * (2 + np.cos(3 * knots))
    values[-1] = 0
    shape = np.interp(y - shift, knots, values)
    expected = shape.evaluate(3.3) / np.trapezoid(values, knots)
    assert fk.Generic(shape, y).pdf(3.3) == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize(
    ("knots", "message"),
    [([0, 2, 1], r"xp\[1\] = 2 is followed by 1"), ([0, 1], "shape"), ([0, 1, x], "fk.Function")],
)
def test_interp_rejects_invalid_knots(knots, message):
    with pytest.raises(fk.InputError, match=message):
        np.interp(x, knots, [1, 2, 3])
