import subprocess
import sys
from pathlib import Path

import awkward as ak
import hist
import numpy as np
import pandas as pd
import pytest
import uproot
from numpy.testing import assert_array_equal, assert_equal

import fitkit as fk

COLUMNS = {"m": np.float32([1.5, 2.5, 4]), "q": np.int8([1, -1, 1]), "ok": np.array([True, False, True])}
JETS = ak.Array([[1.0], [], [2.0, 3.0]])


def write_event_file(path, file_format):
    if file_format == "npz":
        np.savez(path, **COLUMNS)
    elif file_format == "npy":
        np.save(path, pd.DataFrame(COLUMNS).to_records(index=False))
    elif file_format == "parquet":
        pd.DataFrame({**COLUMNS, "jets": JETS.to_list()}).to_parquet(path)
    elif file_format == "feather":
        pd.DataFrame({**COLUMNS, "jets": JETS.to_list()}).to_feather(path)
    elif file_format == "xlsx":
        pd.DataFrame(COLUMNS).to_excel(path, index=False)
    else:
        with uproot.recreate(path) as file:
            getattr(file, file_format)("events", {**COLUMNS, "jets": JETS})


@pytest.fixture(params=["npz", "npy", "parquet", "mktree", "mkrntuple", "feather", "xlsx"])
def path(request, tmp_path):
    path = tmp_path / f"a: b.{'root' if request.param.startswith('mk') else request.param}"
    write_event_file(tmp_path / f"plain{path.suffix}", request.param)
    return (tmp_path / f"plain{path.suffix}").rename(path)


def test_readers_return_same_columns_for_all_formats(path):
    data = fk.Dataset.read(str(path))
    assert set(data) - {"njets"} == set(COLUMNS)
    for name, values in COLUMNS.items():
        assert_array_equal(data[name], values.astype(float), strict=True)
    subset = fk.Dataset.read(path, columns=[fk.Observable("m")], weights="q")
    assert subset.names == ("m", "q")
    assert_array_equal(subset.weights, [1, -1, 1])
    (loaded,) = fk.FileContents(path).values()
    assert loaded.names == data.names


def test_reader_errors_include_file_name(path):
    with pytest.raises(fk.InputError, match=r"a: b.*'jets'"):
        fk.Dataset.read(path, columns="jets")
    with pytest.raises(fk.InputError, match="no option 'selection'"):
        fk.Dataset.read(path, selection="m > 2")


def test_cut_uses_unselected_columns_in_all_formats(path):
    data = fk.Dataset.read([path, path], columns=["m"], cut="ok && m > 2")
    assert (data.names, data["m"].tolist()) == (("m",), [4, 4])
    assert len(fk.Dataset.read(path, cut="m > 9")) == 0
    assert fk.Dataset.read(f"file://{path}", cut="q < 0")["m"].tolist() == [2.5]


def test_reader_rejects_truncated_file_unless_data_is_intact(path):
    content, rejection_count = path.read_bytes(), 0
    for length in np.linspace(0, len(content) - 1, 12, dtype=int):
        path.write_bytes(content[:length])
        try:
            assert_array_equal(fk.Dataset.read(path, columns=list(COLUMNS))["m"], COLUMNS["m"])
        except fk.InputError as error:
            assert path.name in str(error)
            rejection_count += 1
    assert rejection_count


def test_numpy_reader_accepts_matrix_and_rejects_pickle(tmp_path):
    np.save(tmp_path / "a.npy", [[1, 2], [3, 4], [5, 6]])
    assert_array_equal(fk.Dataset.read(tmp_path / "a.npy", names=["x", "y"])["y"], [2, 4, 6])
    np.save(tmp_path / "b.npy", np.array([{}]))
    with pytest.raises(fk.InputError, match="pickled"):
        fk.Dataset.read(tmp_path / "b.npy")


def test_root_reader_selects_among_multiple_objects(tmp_path):
    path = tmp_path / "many.root"
    weighted = hist.Hist.new.Var([0, 1, 3]).Reg(1, 0, 1).Weight().fill([0.5, 2, 9], 0.5, weight=[2, 3, 4])
    with uproot.recreate(path) as file:
        file.mktree("a", {"x": np.arange(2.0)})
        file.mkrntuple("dir/b", {"mu": ak.zip({"pt": [1.0, 2.0, 3.0]})})
        file["dir/h"], file["<note>"] = weighted, "text"
    with pytest.raises(fk.InputError, match=r"tree=.*dir/b"):
        fk.Dataset.read(path)
    assert_array_equal(fk.Dataset.read(path, tree="dir/b")["mu.pt"], [1, 2, 3])
    histogram = fk.Histogram.read(path, names=["x", "y"])
    assert_equal((histogram.counts, histogram.variances), ([[2], [3]], [[4], [9]]))
    contents = fk.FileContents(path)
    assert sorted(contents._ipython_key_completions_()) == ["a", "dir/b", "dir/h"]
    assert (len(contents["a"]), contents["dir/h"].shape) == (2, (2, 1))
    assert contents["a"] is contents["a"]
    assert "TTree of 2 entries" in repr(contents)
    assert "&lt;note&gt;" in contents._repr_html_()
    with pytest.raises(KeyError, match="Did you mean 'dir/h'"):
        contents["dir/hh"]


def test_text_reader_requires_no_optional_dependencies(tmp_path):
    (tmp_path / "a.csv").write_text("x\n1\n")
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['pandas', 'pyarrow', 'uproot', 'awkward', 'polars']));"
        "import fitkit; print(fitkit.Dataset.read(sys.argv[1]))"
    )
    assert b"1 events" in subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.csv"])


@pytest.mark.parametrize("name", ["MuRun2010B_0.csv", "Zmumu_Run2011A_masses.csv", "hpge_pottery.csv"])
def test_text_reader_matches_pandas_on_real_files(reference, name):
    data, frame = fk.Dataset.read(reference / "real" / name), pd.read_csv(reference / "real" / name)
    assert list(data) == [key.strip() for key in frame]
    for key in frame:
        assert data[key.strip()].tolist() == frame[key].tolist()


@pytest.mark.parametrize(
    ("name", "delimiter", "needs_option"),
    [
        ("dpKanne2_180403.dat", ",", False),
        ("dpFilt_180514-1806.dat", ",", True),
        ("lcparam_DS17f.txt", None, True),
        ("sys_DS17f.txt", None, True),
    ],
)
def test_text_reader_matches_numpy_on_real_files(reference, name, delimiter, needs_option):
    path = reference / "real" / name
    if needs_option:
        with pytest.raises(fk.InputError, match=r"line 1( has \d+ names|, .40., may be).*header=False"):
            fk.Dataset.read(path)
    data = fk.Dataset.read(path, **({"header": False} if needs_option else {}))
    assert_array_equal([data[key] for key in data], np.loadtxt(path, delimiter=delimiter, ndmin=2).T)


def test_root_reader_matches_uproot_on_real_files(reference):
    data = fk.Dataset.read(reference / "real" / "uproot-Zmumu.root")
    with uproot.open(reference / "real" / "uproot-Zmumu.root") as file:
        for name, values in file["events"].arrays(library="np").items():
            assert data[name].tolist() == values.tolist()
    contents = fk.FileContents(reference / "real" / "MuAllval.root")
    assert all(isinstance(item, fk.Histogram) for item in contents.values())
    with uproot.open(contents.path) as file:
        assert_equal(contents["demo/GMmass"].to_numpy(), file["demo/GMmass"].to_numpy())


def test_parquet_reader_rejects_checksum_mismatch(tmp_path):
    path, values = tmp_path / "a.parquet", np.arange(100.0) + 0.5
    pd.DataFrame({"m": values}).to_parquet(path, compression=None, write_page_checksum=True)
    assert_array_equal(fk.Dataset.read(path)["m"], values)
    path.write_bytes(path.read_bytes().replace(values[50].tobytes(), np.float64(7).tobytes()))
    with pytest.raises(fk.InputError, match="checksum"):
        fk.Dataset.read(path)


def test_root_reader_converts_graphs_to_points():
    """ROOT wrote the file, since uproot cannot write errors."""
    path, xy, errors = Path(__file__).with_name("graphs.root"), {"x": [1, 2], "y": [3, 5]}, [0.5, 0.25]
    contents = fk.FileContents(path)
    for name, error, x_error in (("plain", None, None), ("errors", errors, None), ("even", errors, errors)):
        points = contents[name]
        assert_equal([points.x, points.y, points.error, points.x_errors[0]], [*xy.values(), error, x_error])
    minus, plus = fk.Points.read(path, "uneven").side_errors
    with uproot.open(path) as file:
        assert_equal([minus, plus], [file["uneven"].member(name) for name in ("fEYlow", "fEYhigh")])


def test_reader_accepts_file_name_with_leading_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("~old run.csv").write_text("m\n1\n2\n")
    assert_array_equal(fk.Dataset.read("~old run.csv")["m"], [1, 2])


def test_root_reader_flattens_leaf_lists_and_split_objects():
    """ROOT wrote the file, with a branch "pt/F:q/I" and a PtEtaPhiMVector."""
    path = Path(__file__).with_name("records.root")
    expected = {"mu.pt": [0.5, 1.5], "mu.q": [-1, 1], "p.fCoordinates.fPt": [10, 11]}
    for data in (fk.Dataset.read(path), fk.Dataset.read(path, columns=list(expected))):
        assert {name: data[name].tolist() for name in expected} == expected
    with pytest.raises(fk.InputError, match=r"no column 'mu'.*'mu\.pt'"):
        fk.Dataset.read(path, columns="mu")
    with pytest.raises(fk.InputError, match="no cycle 'events;7'"):
        fk.Dataset.read(path, tree="events;7")
