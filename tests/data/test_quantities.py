"""Quantities of astropy and pint are converted or rejected, and never lose their unit."""

import functools
import operator
import pickle

import astropy.table
import astropy.units as u
import pint
import pytest

import fitkit as fk
from fitkit.engine.floats import convert_to_floats
from fitkit.graph.quantities import split_quantity, strip_error_unit

get_registry = functools.cache(pint.UnitRegistry)


@pytest.fixture(params=["astropy", "pint"])
def quantity(request):
    return u.Quantity if request.param == "astropy" else get_registry().Quantity


def test_quantity_is_converted_to_the_requested_unit(quantity):
    assert convert_to_floats(quantity([250.0, 40.0], "cm"), "x", "m") == pytest.approx([2.5, 0.4])
    assert convert_to_floats([quantity(2.0, "km"), quantity(30.0, "m")], "x", "m") == pytest.approx(
        [2000, 30]
    )
    assert convert_to_floats(quantity(12.0, "percent"), "x") == pytest.approx(0.12)


@pytest.mark.parametrize(
    "unit, message", [(None, "would be lost"), ("s", "cannot convert"), ("$x$", "cannot")]
)
def test_quantity_without_a_matching_unit_is_rejected(quantity, unit, message):
    with pytest.raises(fk.InputError, match=message):
        convert_to_floats(quantity([1.0], "cm"), "x", unit)


def test_errors_and_covariances_take_the_unit_of_their_values(quantity):
    unit = split_quantity(quantity(1.0, "m"))[1]
    assert strip_error_unit(quantity([3.0], "mm"), unit, "error") == pytest.approx([0.003])
    assert strip_error_unit(quantity([[4.0]], "cm**2"), unit, "covariance", 2)[0, 0] == pytest.approx(4e-4)


def test_errors_have_no_offset():
    registry = get_registry()
    for values, errors in [
        (registry.Quantity(20.0, "degC"), registry.Quantity(300.0, "mK")),
        (registry.Quantity(290.0, "K"), registry.Quantity(0.3, "degC")),
        (20 * u.deg_C, 300 * u.mK),
        (18 * u.ABmag, 300 * u.mmag),
    ]:
        assert strip_error_unit(errors, split_quantity(values)[1], "error") == pytest.approx(0.3)


def test_dataset_keeps_its_unit_until_it_meets_an_observable(quantity):
    data = fk.Dataset({"t": quantity([1500.0, 2500.0, 3500.0, 9000.0], "ns"), "k": [1, 1, 1, 0]})
    data = pickle.loads(pickle.dumps(fk.Dataset(data[data["k"] == 1]).with_columns({"k": [1, 2, 3]})))
    assert data["t"].tolist() == [1500, 2500, 3500]
    for unit, expected in [("us", 2.5), ("ms", 0.0025), ("", 2500)]:
        t = fk.Observable("t", -10 * expected, 10 * expected, unit=unit)
        result = fk.fit(fk.Gaussian(t, fk.Parameter("mean", expected / 2), expected), data)
        assert result.values["mean"] == pytest.approx(expected, rel=1e-3)
    assert not data.with_columns({"t": [1, 2, 3]}).units


def test_astropy_tables_keep_units_and_masks():
    column = astropy.table.MaskedColumn([1.0, 7.0, 3.0], mask=[False, True, False], unit="km")
    for table in (astropy.table.Table({"r": column}), astropy.table.QTable({"r": column})):
        assert fk.Dataset(table)[fk.Observable("r", unit="m")] == pytest.approx([1000, 3000])


def test_formula_rejects_quantity(quantity):
    with pytest.raises(fk.InputError, match="plain numbers"):
        fk.Observable("x") * quantity(3.0, "cm")


def test_observable_range_is_converted(quantity):
    assert fk.Observable("d", quantity(5, "cm"), quantity(2, "m")).range == pytest.approx((5, 200))
    assert fk.Observable("d", 0, quantity(30, "cm"), unit="m").range == pytest.approx((0, 0.3))
    with pytest.raises(fk.InputError, match="range of 'd'"):
        fk.Observable("d", 0, quantity(30, "s"), unit="m")


def test_ecsv_file_keeps_units_and_missing_values(tmp_path):
    count = astropy.table.MaskedColumn([1, 2, 3], mask=[False, False, True])
    astropy.table.Table({"e": [100.0, 250.0, 400.0] * u.MeV, "n": count}).write(tmp_path / "a.ecsv")
    data = fk.Dataset.read(tmp_path / "a.ecsv", cut="e > 200")
    assert data[fk.Observable("e", unit="GeV")] == pytest.approx([0.25, 0.4])
    assert data["n"] == pytest.approx([2, float("nan")], nan_ok=True)
    astropy.table.Table({"e": [1.0] * u.GeV, "n": [4]}).write(tmp_path / "b.ecsv")
    with pytest.raises(fk.InputError, match="other units"):
        fk.Dataset.read(tmp_path / "*.ecsv")


@pytest.mark.filterwarnings("ignore:products involving a unit")  # astropy reads Observable.unit first
@pytest.mark.parametrize("operation", [operator.mul, operator.add, operator.gt])
def test_formula_rejects_quantity_on_either_side(quantity, operation):
    x = fk.Observable("x")
    for operands in ((x, quantity(3.0, "MeV")), (quantity(3.0, "MeV"), x)):
        with pytest.raises(fk.InputError):
            operation(*operands)


def test_parameter_value_and_limits_are_converted(quantity):
    limits = quantity(50, "MeV"), quantity(2, "GeV")
    mass = fk.Parameter("mass", quantity(140, "MeV"), limits, unit="GeV")
    assert (mass.value, *mass.limits) == pytest.approx((0.14, 0.05, 2))
    assert (2 * mass).evaluate(at={"mass": quantity(300, "MeV")}) == pytest.approx(0.6)
    cost = fk.CustomCost((mass - 1) ** 2)
    assert fk.fit(cost, start={"mass": quantity(900, "MeV")}).values["mass"] == pytest.approx(1)
    with pytest.raises(fk.InputError, match="value of 'mass': the unit"):
        fk.Parameter("mass", quantity(140, "MeV"))
