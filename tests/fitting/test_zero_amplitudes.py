"""The shape parameters of a component whose amplitude converges to 0 are undetermined."""

import numpy as np
import pytest

import fitkit as fk

XS = np.linspace(-5, 5, 60)


def build_peak(mean_start=1.0):
    height, floor = fk.Parameter("height", 40), fk.Parameter("floor", 8)
    mean, width = fk.Parameter("mean", mean_start), fk.Parameter("width", 1)
    return floor + height * np.exp(-0.5 * ((fk.Observable("x") - mean) / width) ** 2)


@pytest.mark.parametrize("search", ["auto", "local"])
@pytest.mark.parametrize(("level", "error"), [(1, 2), (0.3, 0.01), (1e6, 2), (1, None), (0.3, None)])
def test_peak_on_constant_data_is_invalid(level, error, search):
    result = fk.fit(build_peak(), fk.Points(XS, np.full(60, level), error), search=search)
    assert not result.valid
    assert np.isnan([result.errors["mean"], result.errors["width"]]).all()


def test_parameter_with_start_of_zero_is_undetermined():
    result = fk.fit(build_peak(0.0), fk.Points(XS, np.ones(60), 2), fix=["width"], search="local")
    assert not result.valid
    assert "does not depend on 'mean'" in result.message
    assert result.values["floor"] == pytest.approx(1)


@pytest.mark.parametrize("error", [2, None])
def test_batched_constant_row_is_invalid(error):
    rows = np.random.default_rng(0).normal(8 + 40 * np.exp(-0.5 * (XS - 1) ** 2), 2, (4, 60))
    rows[2] = 1
    results = fk.fit_many(build_peak(), fk.Points(XS, rows, error), search="local")
    assert results.valid.tolist() == [True, True, False, True]


@pytest.mark.parametrize(("height", "error"), [(1e-2, 1), (1e-6, None)])
def test_small_peak_without_noise_is_valid(height, error):
    points = fk.Points(XS, 1 + height * np.exp(-0.5 * (XS - 1) ** 2), error)
    result = fk.fit(build_peak(), points, start={"height": 1.1 * height, "floor": 1}, search="local")
    assert result.valid
    assert result.values["height"] == pytest.approx(height, rel=1e-4)


def test_peak_without_starts_on_constant_data_is_invalid():
    floor, height, mean, width = map(fk.Parameter, ["floor", "height", "mean", "width"])
    model = floor + height * np.exp(-0.5 * ((fk.Observable("x") - mean) / width) ** 2)
    assert not fk.fit(model, fk.Points(np.linspace(0, 10, 60)[:-1], np.full(59, 3.0), 0.5)).valid
