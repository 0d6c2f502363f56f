"""Constrained refits where the curvature gives no scale, or where the start is infeasible."""

import math

import numpy as np
import pytest

import fitkit as fk

ENERGY = fk.Observable("energy", 0, 50)


def fit_empty_signal_region(nearest, unit=1.0, is_binned=False, **options):
    """Fit a peak at 20 ± 0.5, to events at least `nearest` widths away. Its yield is `unit` × strength."""
    strength = fk.Parameter("strength", 2 / unit, limits=(0, None))
    model = unit * strength * fk.Gaussian(ENERGY, 20, 0.5) + fk.Parameter("b", 3) * fk.Uniform(ENERGY)
    data = fk.Dataset({"energy": [1.0, 20 + 0.5 * nearest, 41.0, 48.0]})
    return fk.fit(model, data.binned(ENERGY, 100) if is_binned else data, **options)


@pytest.mark.parametrize("is_binned", [False, True])
@pytest.mark.parametrize(("nearest", "unit"), [(5.5, 1), (9, 1e-9), (25, 1e9), (39, 1)])
def test_yield_without_events_has_linear_profile_and_no_error(nearest, unit, is_binned):
    result = fit_empty_signal_region(nearest, unit, is_binned)
    assert result.valid and result.at_limit == ("strength",) and math.isnan(result.errors["strength"])
    assert result.errors["b"] == pytest.approx(2, rel=1e-5)
    assert unit * np.array(result.minos("strength").ends) == pytest.approx((0, 0.5), abs=1e-3)
    for profiled in (True, False):
        profile = result.profile("strength", points=4, profiled=profiled)
        assert profile.rise == pytest.approx([0, 3, 6, 9], abs=0.01)
    points = result.contour("strength", "b", rise=1, points=8).points
    assert unit * points[:, 0].max() == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize("is_binned", [False, True])
@pytest.mark.parametrize(("nearest", "unit"), [(7, 1), (12, 1), (30, 1e-3), (9, 1e6)])
def test_minuit_minos_of_yield_without_events(nearest, unit, is_binned):
    result = fit_empty_signal_region(nearest, unit, is_binned, minimiser="minuit")
    assert unit * np.array(result.minos("strength").ends) == pytest.approx((0, 0.5), abs=5e-3)


@pytest.mark.parametrize(("nearest", "unit"), [(9, 1e-9), (25, 1e9)])
def test_limit_without_events_is_poisson_zero_count_limit(nearest, unit):
    limit = fk.upper_limit(fit_empty_signal_region(nearest, unit), "strength", toys=100)
    assert unit * limit.observed == pytest.approx(-math.log(0.05), rel=0.05)


def test_blind_values_are_marked_in_intervals_and_toy_tables(tmp_path):
    mean, sigma = fk.BlindParameter("mean", 20, phrase="secret", scale=1), fk.Parameter("sigma", 2)
    model = fk.Gaussian(ENERGY, mean, sigma)
    result = fk.fit(model, fk.Gaussian(ENERGY, 20, 2).sample(50, seed=1))
    fk.save(tmp_path / "saved.json", intervals=result.minos())
    intervals, study = fk.load(tmp_path / "saved.json")["intervals"], fk.toys(model, 3, events=50, seed=1)
    assert repr(intervals["mean"]).endswith("(blind)") and "blind" not in repr(intervals["sigma"])
    for text in (repr(intervals), intervals._repr_html_(), repr(study), study._repr_html_()):
        assert "Blind: mean." in text


def test_profile_reaches_disconnected_part_of_domain():
    """The cost is defined for a b > 0 only, so b must change its sign together with a."""
    a, b = fk.Parameter("a", 1.0), fk.Parameter("b", 1.0)
    result = fk.fit(fk.CustomCost((a - 1) ** 2 + np.log(a * b) ** 2), search="local")
    assert result.profile("a", [-2]).rise == pytest.approx([9], abs=1e-3)
