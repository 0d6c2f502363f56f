import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal, assert_equal
from pytest import approx

import fitkit as fk

MATRIX = np.array([[4.0, 1, 0.5], [1, 9, 2], [0.5, 2, 16]])


def test_points_copy_input_as_float64():
    y = np.array([10000.0, 40000.0])
    points = fk.Points(np.uint8([100, 200]), y, error=np.uint8(20))
    y[0] = 0
    assert_equal((points.x**2, points.y, points.error), ([1e4, 4e4], [1e4, 4e4], [20, 20]))
    assert not points.correlated
    assert fk.Points([1], [2]).covariance is None


def test_points_exclude_masked_rows_from_covariance():
    points = fk.Points(np.ma.masked_equal([1, 2, 3], 2), [5, np.nan, 7], covariance=MATRIX)
    assert_equal((points.x, points.y, points.covariance), ([1, 3], [5, 7], [[4, 0.5], [0.5, 16]]))


def test_points_select_rows_and_ranges():
    points = fk.Points(
        pd.DataFrame({"u": [1, 2, 3], "v": [4, 5, 6]}), [7, 8, 9], covariance=MATRIX, x_error={"v": 0.1}
    )
    matched = fk.Chi2(fk.Observable("v") + fk.Observable("u", 2, 3), points).points
    assert_equal((matched.xs, matched.x_errors), (([5, 6], [2, 3]), ([0.1, 0.1], None)))
    for subset in (matched, points[1:], points[points["u"] > 1]):
        assert_array_equal(subset.y, [8, 9])
        assert subset.budget.factor == approx(np.linalg.cholesky(MATRIX[1:, 1:]))
    for action, message in [
        (lambda: points.x, "several x"),
        (lambda: points[:0], "none of the 3"),
        (lambda: fk.Chi2(fk.Observable("u", 8, 9), points), "None of the 3"),
    ]:
        with pytest.raises(fk.InputError, match=message):
            action()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"xs": [1]}, "x values must be 2 numbers"),
        ({"xs": [1, np.inf]}, "x values: inf in row 1"),
        ({"ys": [np.nan, 1]}, "y values: nan in row 0"),
        ({"ys": ["a", "b"]}, "real numbers"),
        ({"error": [1, 0]}, "row 1.*zero"),
        ({"error": [[1, 1], [1, 1]]}, "2 numbers"),
        ({"x_error": -1}, "negative"),
        ({"x_error": {"t": 1}}, "no x variable 't'"),
        ({"xs": {"u": [1, 2], "v": [1, 2]}, "x_error": 1}, "by name"),
        ({"scale_error": [0.1, 0.1]}, "one relative error"),
        ({"error": [1, -1]}, "row 1.*negative"),
        ({"covariance": [[1, 0.9], [0.1, 1]]}, "asymmetric"),
        ({"covariance": [[1, 2], [2, 1]]}, "indefinite"),
        ({"covariance": [[1, 1], [1, 1]]}, "singular"),
    ],
)
def test_points_reject_invalid_input(options, message):
    with pytest.raises(fk.InputError, match=message):
        fk.Points(**{"xs": [1, 2], "ys": [3, 4], **options})


def test_points_preserve_data_and_repr_when_pickled():
    points = fk.Points({"<t>": [1, 2, 3]}, [7, 8, 9], covariance=MATRIX, x_error=0.5, scale_error=0.02)
    clone = pickle.loads(pickle.dumps(points))
    assert_array_equal(clone.covariance, MATRIX)
    assert not any(array.flags.writeable for array in (clone.x, clone.y, clone.error, clone.covariance))
    assert repr(clone) == "<Points: 3 in <t> with correlated errors, x errors, a scale error of 2%>"
    assert "<td>3</td><td>0.5</td><td>9</td><td>4</td>" in clone._repr_html_()
    assert "<t>" not in clone._repr_html_()
    assert clone._ipython_key_completions_() == ["<t>"]


TIMESTAMPS = pd.Series(pd.to_datetime(["2026-03-01 12:00:00", "2026-03-01 12:00:30"]))


@pytest.mark.parametrize(
    "times",
    [
        TIMESTAMPS,
        TIMESTAMPS - TIMESTAMPS[0],
        TIMESTAMPS.dt.tz_localize("UTC"),
        TIMESTAMPS.to_numpy().astype(str),
    ],
)
def test_data_containers_reject_times_with_conversion_advice(times):
    with pytest.raises(fk.InputError, match=r"x values.*is a time.*timedelta64"):
        fk.Points(times, [1, 2])
    with pytest.raises(fk.InputError, match=r"Column 't'.*is a time"):
        fk.Dataset({"t": times}).get_finite_column("t")


def test_points_reject_matrix_or_formula_as_error():
    with pytest.raises(fk.InputError, match="covariance="):
        fk.Points([1, 2, 3], [1, 2, 3], MATRIX)
    with pytest.raises(fk.InputError, match=r"fk\.Gaussian"):
        fk.Points([1, 2], [1, 2], np.hypot(np.array([0.1, 0.2]), fk.Parameter("jitter")))


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("x;y;error", {}),
        ("time;signal;dY", {}),
        ("a;b;c", {"x": "a", "y": "b", "error": "c"}),
        ("a;b;c", {"error": "c"}),
    ],
)
def test_points_read_text_table(tmp_path, header, options):
    (path := tmp_path / "points.csv").write_text(f"{header}\n1;2,5;0,5\n2;4,5;0,25\n")
    points = fk.Points.read(path, **options)
    assert_equal((points.names, points.x, points.y, points.error), (None, [1, 2], [2.5, 4.5], [0.5, 0.25]))


def test_points_read_needs_a_role_for_each_column(tmp_path):
    (path := tmp_path / "points.csv").write_text("u,v,low,high\n1,2,0.5,1\n2,4,0.25,1\n")
    with pytest.raises(fk.InputError, match=r"columns \['u', 'v', 'low', 'high'\].*x=, y= and error="):
        fk.Points.read(path)
    points = fk.Points.read(path, x=["u"], y="v", error_minus="low", error_plus="high", x_error=0.1)
    assert_equal((points["u"], points.error_minus, points.error_plus), ([1, 2], [0.5, 0.25], [1, 1]))


@pytest.mark.parametrize("library", ["astropy.units", "pint"])
def test_points_convert_quantities(library, tmp_path):
    module = pytest.importorskip(library)
    unit = module.UnitRegistry().Unit if library == "pint" else module.Unit
    times, lengths = np.array([100.0, 200, 300]) * unit("ms"), np.array([0.5, 1, 1.5]) * unit("km")
    points = fk.Points(times, lengths, error=30 * unit("m"), x_error=8000 * unit("us"))
    fk.save(tmp_path / "points.json", points=points)
    for data in (points, fk.load(tmp_path / "points.json")["points"]):
        result = fk.fit(fk.Parameter("speed", 4) * fk.Observable("t", unit="s"), data)
        assert result.values["speed"] == approx(5)
        assert result.errors["speed"] == approx(0.05 / np.sqrt(0.14), rel=1e-6)
    with pytest.raises(fk.InputError, match="cannot convert"):
        fk.Points(times, lengths, error=1 * unit("s"))


@pytest.mark.parametrize("convert", [list, tuple, np.array, np.float32, np.float64])
def test_input_of_any_type_is_copied_to_read_only_doubles(convert):
    xs, ys, errors = convert([1, 2, 3]), convert([4, 5, 6]), convert([1, 2, 2])
    points = fk.Points(xs, ys, errors)
    for stored, given in [(points.x, xs), (points.y, ys), (points.error, errors)]:
        assert stored.dtype == float and stored.tolist() == list(given)
        assert not stored.flags.writeable and not np.shares_memory(stored, given)
    assert points[1:].covariance.tolist() == [[4, 0], [0, 4]]
