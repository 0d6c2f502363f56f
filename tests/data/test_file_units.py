"""Units that files state for their columns."""

import sys

import numpy as np
import pytest

import fitkit as fk

IN_GEV = fk.Observable("mass", 0, 10, unit="GeV")


def write_table(directory, text):
    (path := directory / "table.csv").write_text(text)
    return path


@pytest.mark.parametrize("header", ["mass,run\n[MeV],-", "mass,run\n(MeV/c^2),", "mass run\n[MeV] [-]"])
def test_row_of_units_is_converted_to_the_unit_of_the_observable(tmp_path, header):
    rows = "\n3000,1\n3200,2\n" if "," in header else "\n3000 1\n3200 2\n"
    data = fk.Dataset.read(write_table(tmp_path, header + rows))
    fk.save(tmp_path / "data.json", data=data)
    assert data["mass"].tolist() == [3000, 3200] and list(data.units) == ["mass"]
    for copy in data, fk.Dataset(data)[:], data + data, fk.load(tmp_path / "data.json")["data"]:
        result = fk.fit(fk.Gaussian(IN_GEV, fk.Parameter("mean", 3), 0.1), copy)
        assert result.values["mean"] == pytest.approx(3.1)


def test_only_different_units_need_a_library(tmp_path, monkeypatch):
    for module in "astropy", "astropy.units", "pint":
        monkeypatch.setitem(sys.modules, module, None)
    assert fk.Dataset.read(write_table(tmp_path, "mass\n[GeV/c²]\n3\n"))[IN_GEV].tolist() == [3]
    with pytest.raises(fk.InputError, match=r"'MeV' cannot be converted to 'GeV'.*astropy or pint"):
        fk.Dataset.read(write_table(tmp_path, "mass\n[MeV]\n3\n"))[IN_GEV]


def test_points_convert_x_and_errors_by_the_units_in_their_names(tmp_path):
    points = fk.Points.read(write_table(tmp_path, "t (ms),y [V],error [mV]\n1000,2,100\n2000,4,100\n"))
    result = fk.fit(fk.Parameter("slope") * fk.Observable("t", unit="s"), points)
    assert (result.values["slope"], result.errors["slope"]) == pytest.approx((2, 0.1 / 5**0.5))
    with pytest.raises(fk.InputError, match="'%' cannot be converted to 'V'"):
        fk.Points.read(write_table(tmp_path, "x,y [V],error (%)\n1,2,5\n2,4,5\n"))


def test_remarks_and_indices_are_not_units(tmp_path):
    assert not fk.Dataset.read(write_table(tmp_path, "p[0],error (stat),f(x)\n1,2,3\n")).units


def test_bin_edges_are_converted_and_a_density_is_rejected(tmp_path):
    rows = "\n0,5000,30\n5000,10000,10\n"
    histogram = fk.Histogram.read(write_table(tmp_path, "low [MeV],high [MeV],counts" + rows))
    assert fk.Template(IN_GEV, histogram).pdf([1, 9]) == pytest.approx([0.15, 0.05])
    with pytest.raises(fk.InputError, match="marks a density"):
        fk.Histogram.read(write_table(tmp_path, "low,high,counts\n[MeV],[MeV],[1/MeV]" + rows))


def test_parquet_file_of_astropy_keeps_units_and_masks(tmp_path):
    tables = pytest.importorskip("astropy.table")
    column = tables.MaskedColumn([3000.0, 1.0], mask=[False, True], unit="MeV")
    tables.Table({"mass": column}).write(tmp_path / "table.parquet")
    np.testing.assert_allclose(fk.Dataset.read(tmp_path / "table.parquet")[IN_GEV], [3, np.nan])


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_unit_in_the_metadata_of_a_field_is_converted(tmp_path, suffix):
    arrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip(f"pyarrow.{suffix}")
    schema = arrow.schema([arrow.field("mass", arrow.float64(), metadata={"unit": "MeV"})])
    table, path = arrow.table({"mass": [3000.0, 1.0]}, schema), tmp_path / f"table.{suffix}"
    (writer.write_table if suffix == "parquet" else writer.write_feather)(table, path)
    assert fk.Dataset.read(path, cut=IN_GEV > 2)[IN_GEV] == pytest.approx([3])
