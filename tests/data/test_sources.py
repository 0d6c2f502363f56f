"""Several files, URLs, cuts, workbooks, and files that hold something other than one table."""

import gzip
import re
import tracemalloc
import zipfile

import awkward as ak
import fsspec
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import uproot
from numpy.testing import assert_equal

import fitkit as fk
from fitkit.data.readers import selection
from fitkit.data.readers.text import lines

IDENTIFIER = 2**61 + 1


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(name, content):
    with open(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return name


def write_workbook(**sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save("book.xlsx")
    return "book.xlsx"


def test_files_are_concatenated_by_column_name():
    write_file("run1.csv", "id,m,note\n1,0.5,\n")
    write_file("run2.csv", f"m;note;id\n1,5;ok;{IDENTIFIER}\n")
    data = fk.Dataset.read("run?.csv", weights="m")
    assert_equal([data[name].tolist() for name in data], [[1, IDENTIFIER], [0.5, 1.5], ["", "ok"]])
    assert data.weights.tolist() == [0.5, 1.5]
    assert fk.Dataset.read("run?.csv", cut="note != 'ok'")["m"].tolist() == [0.5]
    write_file("run3.csv", "m\n2.5\n")
    with pytest.raises(fk.InputError, match=r"run3\.csv: .*'id', 'note'.*run1\.csv"):
        fk.Dataset.read("run*.csv")
    assert fk.Dataset.read("run*.csv", columns="m")["m"].tolist() == [0.5, 1.5, 2.5]
    with pytest.raises(FileNotFoundError, match="No file matches"):
        fk.Dataset.read(["run1.csv", "other*.csv"])
    assert len(fk.Dataset.read(write_file("run[1].csv", "m\n1\n2\n"))) == 2


def test_parquet_directory_has_its_partition_keys():
    pd.DataFrame({"year": [2011, 2012, 2012], "m": [1.0, 2.0, 3.0]}).to_parquet("d", partition_cols=["year"])
    write_file("d/_SUCCESS", "")
    assert fk.Dataset.read("d")["year"].tolist() == [2011, 2012, 2012]
    assert fk.Dataset.read("d", cut="year == 2012")["m"].tolist() == [2, 3]


@pytest.mark.parametrize("suffix", ["root", "root.2", "parquet", "csv.gz"])
def test_urls_and_their_patterns_are_read(suffix):
    if suffix.startswith("root"):
        with uproot.recreate("local") as file:
            file.mktree("events", {"m": np.array([1.5, 2.5])})
    elif suffix == "parquet":
        pd.DataFrame({"m": [1.5, 2.5]}).to_parquet("local")
    else:
        write_file("local", gzip.compress(b"m\n1.5\n2.5\n"))
    for name in "ab":
        fsspec.filesystem("memory").put_file("local", f"/{suffix}/{name}.{suffix}")
    assert fk.Dataset.read(f"memory://{suffix}/*.{suffix}", cut="m > 2")["m"].tolist() == [2.5, 2.5]
    assert len(fk.FileContents(f"memory://{suffix}/a.{suffix}")) == 1
    with pytest.raises(FileNotFoundError):
        fk.Dataset.read(f"memory://{suffix}/c.{suffix}")


@pytest.mark.parametrize(
    ("cut", "expected"),
    [
        ("pt > 15 && !(abs(`eta [1]`) > 2) || kind == 'a&&b'", [0, 1]),
        ("10 < pt <= 30 and not ok", [2]),
        ("(pt > 15) & (TMath::Abs(mu.q) == 1)", [1, 3]),
        ("(bits & 4) != 0", [1, 2]),
        (f"id == {IDENTIFIER + 1}", [1]),
        ("id % 2 == 1", [0, 2]),
        ("kind not in ['x', 'y'] or pt / 8 == 5", [0, 3]),
        ("ok == true", [0, 1]),
        (lambda events: (np.sqrt(events["pt"]) > 5) & ~events.ok & np.isin(events["kind"], ["y"]), [2]),
        (fk.Observable("pt") > 25, [2, 3]),
    ],
)
def test_cut_selects_rows(cut, expected):
    columns = {"row": range(4), "pt": [10, 20, 30, 40], "eta [1]": [3, 1, -2.5, 4], "mu.q": [1, -1, 0, 1]}
    columns |= {"kind": ["a&&b", "x", "y", "x"], "ok": [True, True, False, False], "bits": [1, 4, 7, 8]}
    pd.DataFrame(columns | {"id": IDENTIFIER + np.arange(4)}).to_csv("a.csv", index=False)
    assert fk.Dataset.read("a.csv", columns="row", cut=cut)["row"].tolist() == expected


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        ("open('created', 'w')", "no function 'open'"),
        ("[x for x in pt]", "unsupported part"),
        ("pt.real > 0", "no column 'pt.real'"),
        ("pt > 1 & pt < 5", "ambiguous"),
        ("pt = 1", "cannot be parsed"),
        ("pt * (pt > 1)", "true or false"),
        ("pt == 'a'", "cannot be applied"),
        ("ptt > 1", "Did you mean 'pt'"),
        ("-" * 5000 + "pt", "cannot be parsed"),
        (lambda events: events["pt"] > np.mean(events["pt"]), "elementwise"),
    ],
    ids=range(10),
)
def test_invalid_cut_is_rejected(cut, message):
    with pytest.raises(fk.InputError, match=message):
        fk.Dataset.read(write_file("a.csv", "pt\n1.5\n2\n"), cut=cut)


@pytest.mark.parametrize("name", ["a.root", "a.npy", "a.csv"])
def test_memory_of_a_cut_does_not_grow_with_the_file(name, monkeypatch):
    monkeypatch.setattr(selection, "CHUNK_VALUE_COUNT", 2**12)
    monkeypatch.setattr(lines, "_PAGE_SIZE", 2**14)
    peaks = []
    for row_count in (40_000, 40_000, 160_000):
        values = np.arange(row_count) + 0.5
        if name == "a.root":
            with uproot.recreate(name) as file:
                tree = file.mktree("events", {"x": float})
                for part in values.reshape(-1, 20_000):
                    tree.extend({"x": part})
        elif name == "a.npy":
            np.save(name, np.rec.fromarrays([values], names="x"))
        else:
            write_file(name, "x\n" + "\n".join(map(str, values.tolist())))
        tracemalloc.start()
        data = fk.Dataset.read(name, cut="x % 10000 < 1")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert_equal(data["x"], values[::10_000])
    assert peaks[2] < 1.5 * peaks[1]


def test_page_boundaries_do_not_change_a_table(monkeypatch):
    rows = [f'{k},"a\n#b"' if k % 7 else f"# remark\n{k},c # note" for k in range(60)]
    path = write_file("a.csv.gz", gzip.compress("\r\n".join(["title", "n,label", *rows, "end"]).encode()))
    monkeypatch.setattr(lines, "_PAGE_SIZE", 5)
    monkeypatch.setattr(selection.Request, "get_chunk_size", lambda *_: 4)
    data = fk.Dataset.read(path, cut="n > 0", skip=1, footer=1)
    assert data["n"].tolist() == list(range(1, 60))
    assert data["label"].tolist() == ["a\n#b" if k % 7 else "c # note" for k in range(1, 60)]


def test_workbook_layout_does_not_change_the_table():
    rows = [["Pendulum, run 2"], [], [None, "t", None, "angle\n[deg]"], [None, 1.234, None, " 2,5"], []]
    path = write_workbook(notes=[["no numbers"]], data=[*rows, [], [None, "2", None, 1e-7]])
    data = fk.Dataset.read(path)
    assert {name: data[name].tolist() for name in data} == {"t": [1.234, 2], "angle [deg]": [2.5, 1e-7]}


def test_workbook_errors_name_the_sheet_or_cell():
    path = write_workbook(a=[["x"], [1], [2.5]], b=[["x", "y"], [3, "=2*A2"]])
    with pytest.raises(fk.InputError, match=r"sheet=.*'a', 'b'"):
        fk.Dataset.read(path)
    assert fk.Dataset.read(path, sheet="a", text="x")["x"].tolist() == ["1", "2.5"]
    with pytest.raises(fk.InputError, match=r"B2 has the formula '=2\*A2'"):
        fk.Dataset.read(path, sheet="b")


@pytest.mark.parametrize(
    "text",
    [
        "#: name: A\nx,y\n1,2\n2,3\n\n#: name: B\nx,y\n7,8\n9,9\n",
        "1 2\n2 3\n\n\n7 8\n9 9\n",
        "Run 1\nx,y\n1,2\n2,3\n\nRun 2\nx,y\n7,8\n9,9\n",
        "# A\n7 1\n8 2\n9 3\n\n# B\n7 8\n9 9\n",
        "a,b,c\n1,2,3\n2,3,4\n\nx,y\n7,8\n9,9\n",
        "x,y\n7,1\n8,1\n9,1\n\nx,y\n7,8\n9,9\n",
    ],
)
def test_several_tables_need_a_choice(text):
    with pytest.raises(fk.InputError, match=r"holds 2 tables.*table=2"):
        fk.Dataset.read(write_file("a.txt", text))
    data = fk.Dataset.read("a.txt", table=2)
    assert [data[name].tolist() for name in data] == [[7, 9], [8, 9]]


def test_parts_of_one_table_are_joined():
    assert len(fk.Dataset.read(write_file("a.txt", "# x y\n1 2\n\n# beam off\n2 3\n# x y\n3 4\n"))) == 3
    assert len(fk.Dataset.read(write_file("b.txt", "1 2\n2 3\n\n\n7 8\n"), table="all")) == 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.dat", b"\x89HDF\r\n\x1a\n\0", "HDF5"),
        ("a.json", "[1, 2]", "JSON"),
        ("a.txt", '[\n {"m": 1}]', "JSON"),
        ("a.csv", "<!DOCTYPE html><p>1</p>", "HTML"),
        ("a.xls", b"\xd0\xcf\x11\xe0", r"\.xlsx"),
        ("events", b"root\0\0", r"suffix \.root"),
        ("a.csv", b"m\n1\n2\n\0\0\0", "NUL"),
    ],
)
def test_other_formats_are_named(name, content, message):
    with pytest.raises(fk.InputError, match=message):
        fk.Dataset.read(write_file(name, content))


def test_nulls_keep_categories_and_large_integers():
    identifiers = [IDENTIFIER, None, IDENTIFIER + 1]
    write_file("a.csv", f"id,m\n{IDENTIFIER},1\n,2\n{IDENTIFIER + 1},3\n")
    columns = pa.array(identifiers), pl.Series(identifiers), pd.Series(identifiers, dtype="Int64")
    datasets = [fk.Dataset({"id": column}) for column in (*columns, ak.Array(identifiers), identifiers)]
    fk.save("a.json", data=fk.Dataset.read("a.csv"))
    for data in (*datasets, fk.load("a.json")["data"]):
        assert_equal(data["id"].tolist(), [IDENTIFIER, np.nan, IDENTIFIER + 1])
    for values, expected in ((["a", None, "b"], ["a", "", "b"]), ([3, None, 4], [3, np.nan, 4])):
        column = pa.chunked_array([pa.array(values).dictionary_encode()])
        assert_equal(fk.Dataset(pa.table({"c": column}))["c"].tolist(), expected)


def test_concatenation_keeps_weights_and_converts_to_pandas():
    data = fk.Dataset({"x": [1], "weight": [9]}, weights=[0.5]) + fk.Dataset({"weight": [8], "x": [2]})
    assert data.to_pandas().to_dict("list") == {"x": [1, 2], "weight": [9, 8], "weight_": [0.5, 1]}
    with pytest.raises(fk.InputError, match="numbers in some rows"):
        fk.Dataset({"x": [1]}) + fk.Dataset({"x": ["a"]})


@pytest.mark.parametrize("content", ["t\n1\n", '{"channels": []}', b"\x89HDF\0"])
def test_save_replaces_only_its_own_files(content, tmp_path):
    before = (tmp_path / write_file("a.json", content)).read_bytes()
    with pytest.raises(fk.InputError, match="exists and was not written"):
        fk.save("a.json", run=1)
    assert (tmp_path / "a.json").read_bytes() == before
    write_file("b.dat", '{\n "entries": [], "format": "fitkit", "objects": {}, "version": 1}')
    for run in (1, 2):
        fk.save("b.dat", run=run)
    assert fk.load("b.dat")["run"] == 2


def write_tree(path):
    with uproot.recreate(path) as file:
        file.mktree("ntuples/events", {"flags": np.array([0, 1, 4, 5, 6]), "good": np.arange(5) > 2})
        file["counts"] = np.array([3.0, 4.0]), np.array([0.0, 1.0, 2.0])
        file["graph"] = uproot.as_TGraph({"x": [1.0, 2.0], "y": [3.0, 5.0]})
    return path


def test_object_name_follows_a_colon():
    write_tree("a.root"), write_tree("b.root.1")
    assert len(fk.Dataset.read(["a.root:ntuples/events", "b.root.1:ntuples/events"])) == 10
    assert fk.Histogram.read("*.root*:counts").counts.tolist() == [6, 8]
    assert fk.Points.read("a*.root:graph").y.tolist() == [3, 5]
    with pytest.raises(fk.InputError, match="different objects"):
        fk.Histogram.read("a.root:counts", "other")
    with pytest.raises(fk.InputError, match="2 ROOT files"):
        fk.Points.read("*.root*", "graph")


def test_overlapping_patterns_read_each_file_once():
    write_file("a1.csv", "x,y\n1,5\n"), write_file("a2.csv", "x,y\n2,6\n"), write_file("b1.csv", "x,y\n3,7\n")
    assert fk.Dataset.read(["a*.csv", "./*1.csv"])["x"].tolist() == [1, 2, 3]
    assert fk.Points.read(np.array(["*.csv", "a1.csv"])).x.tolist() == [2, 3, 1]


@pytest.mark.parametrize(
    ("cut", "expected"),
    [
        ("(flags & ~1) != 0", [4, 5, 6]),
        ("(flags >> 1) & 1", [6]),
        ("(flags & (1 << 2)) == 0", [0, 1]),
        ("!flags", [0]),
        ("!!flags && ~good", [1, 4]),
        (lambda events: ~events["good"] & ((events["flags"] & ~4) == 0), [0, 4]),
    ],
)
def test_cut_tests_bits(cut, expected):
    assert fk.Dataset.read(write_tree("a.root"), cut=cut)["flags"].tolist() == expected


def test_cut_rejects_complement_of_integer_column():
    with pytest.raises(fk.InputError, match="~ needs a flag"):
        fk.Dataset.read(write_tree("a.root"), cut="(~flags & 4) != 0")


def test_polars_categories_in_arrow_file_keep_nulls():
    pl.DataFrame({"kind": pl.Series(["GG", None, "GT"], dtype=pl.Categorical)}).write_ipc("a.ipc")
    assert fk.Dataset.read("a.ipc")["kind"].tolist() == ["GG", "", "GT"]


def test_workbook_formula_gives_its_stored_result():
    write_workbook(run=[["x", "y", "note"], [1.5, "=2*A2", None], [2, "=2*A3", "ok"]])
    results = iter([b"<v>3</v>", b"<v>4</v>"])
    with zipfile.ZipFile("book.xlsx") as source, zipfile.ZipFile("computed.xlsx", "w") as target:
        for name in source.namelist():
            target.writestr(name, re.sub(rb"<v ?/>|<v></v>", lambda _: next(results), source.read(name)))
    assert fk.Dataset.read("computed.xlsx")["y"].tolist() == [3, 4]


@pytest.mark.parametrize("header", ["counts [1/GeV],error", "counts,error (%)", "value (per keV),error"])
def test_histogram_table_rejects_densities_and_relative_errors(header):
    with pytest.raises(fk.InputError, match="density or a relative value"):
        fk.Histogram.read(write_file("h.csv", f"low,high,{header}\n0,1,100,5\n1,3,50,5\n"))


@pytest.mark.parametrize(
    ("text", "is_closed"),
    [
        ("low,counts\n0,9\n1,4\n", False),
        ("low,high,counts\n0,1,9\n1,2,4\n2,inf,3\n", False),
        ("low,high,counts (per bin)\n0,1,9\n1,2,4\n", True),
    ],
)
def test_last_bin_of_table_is_closed_only_at_a_listed_final_edge(text, is_closed):
    assert fk.Histogram.read(write_file("h.csv", text)).closed == (is_closed,)


def test_url_of_parquet_directory_needs_no_trailing_slash(tmp_path):
    pd.DataFrame({"x": [1.0, 2.0], "year": [2011, 2012]}).to_parquet("events", partition_cols=["year"])
    assert fk.Dataset.read((tmp_path / "events").as_uri(), cut="year == 2012")["x"].tolist() == [2]
