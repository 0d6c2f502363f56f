import copy
import pickle
import tracemalloc

import awkward as ak
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal, assert_equal
from pytest import approx

import fitkit as fk

X = fk.Observable("x", 0, 4)


@pytest.mark.parametrize(
    "container",
    [dict, pd.DataFrame, lambda c: pd.DataFrame(c).convert_dtypes(), pl.DataFrame, pa.table, ak.Array],
)
def test_dataset_converts_text_and_nulls_from_containers(container):
    source = container({"x": [1, 2, 3], "gap": [0.5, None, 2.0], "kind": ["a", None, "µ"], "ok": [True] * 3})
    expected = {"x": [1, 2, 3], "gap": [0.5, np.nan, 2], "kind": ["a", "", "µ"], "ok": [1, 1, 1]}
    for data in (fk.Dataset(source), fk.Dataset({name: source[name] for name in expected})):
        assert_equal({name: data[name].tolist() for name in data}, expected)
        assert data["x"].dtype == np.float64
        with pytest.raises(fk.InputError, match="'gap': nan in row 1"):
            data.get_finite_column("gap")
        with pytest.raises(fk.InputError, match="'kind' holds text, such as 'a' in row 0"):
            data.get_finite_column("kind")


def test_dataset_promotes_float32_before_fit():
    data = fk.Dataset({"m": np.tile(np.float32([5279, 5281]), 500_000)})
    model = fk.Gaussian(fk.Observable("m", 5200, 5360), fk.Parameter("mean", 5275), fk.Parameter("width", 2))
    result = fk.fit(model, data)
    assert (result.values["mean"], result.values["width"]) == approx((5280, 1), abs=1.4e-5)
    assert (result.errors["mean"], result.errors["width"]) == approx((0.001, 0.000707107), rel=0.01)


def test_dataset_preserves_integer_values():
    data = fk.Dataset({"x": np.uint8([100, 200]), "event": np.array([2**60, 2**60 + 1])})
    assert_array_equal(data["x"] ** 2, [10000, 40000])
    assert len(data[data["event"] == 2**60 + 1]) == 1
    assert data.get_finite_column("event").dtype == np.float64


@pytest.mark.parametrize(
    "wrap", [np.asarray, np.ma.array, lambda a: pd.Series(a, copy=False), ak.Array, pa.array]
)
def test_dataset_copies_input_as_read_only(wrap):
    values = np.array([1.0, 2.0])
    data = fk.Dataset({X: wrap(values)}, weights=wrap(values))
    values[0] = 9
    for clone in (
        data,
        pickle.loads(pickle.dumps(data)),
        copy.deepcopy(data),
        fk.Dataset(data),
        data[[0, 1]],
    ):
        assert_equal((clone[X], clone.weights), ([1, 2], [1, 2]))
        assert not (clone[X].flags.writeable or clone.weights.flags.writeable)


def test_dataset_excludes_masked_rows_from_all_columns():
    weights = np.ma.masked_invalid([np.nan, 2, 3, 4])
    data = fk.Dataset({"x": np.ma.masked_equal([1, 2, 999, 3], 999), "kind": list("abcd")}, weights)
    assert_equal((data["x"], data["kind"], data.weights), ([2, 3], ["b", "d"], [2, 4]))
    assert_array_equal(data.with_columns({"y": np.ma.masked_equal([0, 1], 0)}).weights, [4])


def test_row_selection_preserves_weights():
    data = fk.Dataset({"x": [1, 2, 3], "w": [4, 5, 6], "good": [False, True, True]}, weights="w")
    for key in (data["x"] > 1, data["good"], slice(1, None), [1, -1], pd.Series([False, True, True])):
        assert_equal((data[key]["x"], data[key].weights), ([2, 3], [5, 6]))
    assert data[data["x"] > 9].binned(X, 2).counts.tolist() == [0, 0]
    assert data.with_weights(None).weights is None
    assert_array_equal(data.with_columns({"x": [0, 0, 0]}).with_weights("x").weights, [0, 0, 0])


@pytest.mark.parametrize("key", [0, [True], [3], [0.5, 1, 0], None, "y"])
def test_dataset_rejects_invalid_selection(key):
    with pytest.raises(fk.InputError, match=r"Select from|no column 'y'"):
        fk.Dataset({"x": [1, 2, 3]})[key]


@pytest.mark.parametrize(
    ("columns", "weights", "message"),
    [
        ([1, 2], None, "named columns"),
        ({}, None, "named columns"),
        ({"x": [1], X: [2]}, None, "different names"),
        ({"x": [1, 2], "y": [1]}, None, "'x': 2.*'y': 1"),
        ({"x": 1.0}, None, "one value for each event"),
        ({"x": [[1, 2], [3]]}, None, "Flatten"),
        ({"x": ak.Array([[1, 2], [3]])}, None, "Flatten"),
        ({"x": [1j]}, None, "real numbers"),
        ({"x": [1, 2]}, [1], "weights: 1"),
        ({"x": [1, 2]}, [1, np.inf], "weights: inf in row 1"),
        ({"x": np.ma.masked_equal([0, 1, 2], 0)}, [1, 1, np.nan], "nan in row 2"),
        ({"x": [1]}, ["a"], "real numbers"),
        ({"x": [1]}, "w", "no column 'w'"),
    ],
)
def test_dataset_rejects_invalid_input(columns, weights, message):
    with pytest.raises(fk.InputError, match=message):
        fk.Dataset(columns, weights)


def test_binning_matches_numpy():
    rng = np.random.default_rng(1)
    x, y, w = rng.integers(-1, 6, 300_000), rng.normal(size=300_000), rng.normal(size=300_000)
    edges = [np.arange(5), [-1, 0, 2]]
    histogram = fk.Dataset({"x": x, "y": y}, w).binned([X, "y"], [4, edges[1]])
    assert histogram.counts == approx(np.histogram2d(x, y, edges, weights=w)[0])
    assert histogram.variances == approx(np.histogram2d(x, y, edges, weights=w**2)[0])
    assert fk.Dataset({"x": [0, 1, 4, 5]}).binned(X, 4).counts.tolist() == [1, 1, 0, 1]
    assert fk.Dataset({"x": [0, 3]}, [1e20, 1]).binned(X, 2).counts.tolist() == [1e20, 1]


@pytest.mark.parametrize(
    ("axes", "bins"), [(X, 0), (X, 2.5), (X, [1, 0]), ("x", 3), ([X], [2, 2]), (X + 1, 2)]
)
def test_binning_rejects_invalid_bins(axes, bins):
    with pytest.raises(fk.InputError, match="bin"):
        fk.Dataset({"x": [1]}).binned(axes, bins)


def test_dataset_copies_columns_at_most_once(tmp_path):
    values = np.linspace(0, 4, 4_000_000)

    def measure_copy_count(action):
        tracemalloc.start()
        try:
            action()
            return tracemalloc.get_traced_memory()[1] / values.nbytes
        finally:
            tracemalloc.stop()

    for source in (
        values,
        values.astype("f4"),
        np.ma.masked_less(values, 0.01),
        pd.Series(values),
        ak.Array(values),
    ):
        assert measure_copy_count(lambda source=source: fk.Dataset({"x": source}, weights="x")) < 1.5
    data = fk.Dataset({"x": values}, weights="x")
    assert measure_copy_count(lambda: data.with_columns({"y": values})) < 1.2
    for action in (
        lambda: fk.Dataset(data),
        lambda: data.with_weights(None),
        lambda: data[5:].get_finite_column(X),
    ):
        assert measure_copy_count(action) < 0.3
    assert measure_copy_count(lambda: data.binned(X, 100)) < 0.4
    np.savez(tmp_path / "a.npz", a=values, b=values, c=values)
    assert measure_copy_count(lambda: fk.Dataset.read(tmp_path / "a.npz")) < 4.2


def test_dataset_html_escapes_text():
    data = fk.Dataset({"<b>": ["<script>$a$"] * 1000, "x": np.arange(1000)}, np.ones(1000))
    assert repr(data) == "<Dataset of 1000 weighted events: <b>, x>"
    markup = data._repr_html_()
    assert "<b>" not in markup and "<script>" not in markup and "$a$" not in markup
    assert "&lt;b&gt;" in markup and "<td>999</td>" in markup and markup.count("<tr>") == 12
    assert "<th>x</th>" in data[:0]._repr_html_()
    assert data._ipython_key_completions_() == ["<b>", "x"]
