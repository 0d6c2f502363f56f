"""Errors, contours and tests of fits to sWeighted events."""

import pickle

import numpy as np
import pytest

import fitkit as fk
from fitkit.fitting import weight_errors

MASS, TIME = fk.Observable("mass", 0, 1), fk.Observable("time", -10, 10)
MEAN, SIGMA = fk.Parameter("mean", 0), fk.Parameter("sigma", 1)
SIGNAL = fk.Gaussian(TIME, MEAN, SIGMA)
EXTENDED = fk.Parameter("n", 1000) * SIGNAL
PEAK = fk.Parameter("n_sig", 1000) * fk.Gaussian(MASS, 0.5, fk.Parameter("width", 0.12))
FLAT = fk.Parameter("n_bkg", 2000) * fk.Exponential(MASS, fk.Parameter("slope", -1))


@pytest.fixture(scope="module")
def events():
    return (PEAK * SIGNAL + FLAT * fk.Gaussian(TIME, 1, 1.5)).sample(seed=2)


@pytest.fixture(scope="module")
def mass_fit(events):
    return fk.fit(PEAK + FLAT, events)


@pytest.fixture(scope="module")
def weighted(mass_fit):
    return fk.sweights(mass_fit).dataset("n_sig")


def test_covariance_matches_numerical_influence_of_each_event(monkeypatch):
    """The events are copies of 15 distinct ones, so 15 perturbations of both fits give all influences."""
    monkeypatch.setattr(weight_errors, "_MIN_ERROR_CHANGE", 0)
    mass, time = (grid.ravel() for grid in np.meshgrid([0.1, 0.35, 0.5, 0.6, 0.9], [-1.0, 0.2, 1.5]))
    counts = np.array([9, 30, 60, 40, 4, 30, 60, 110, 75, 12, 70, 75, 90, 65, 35])
    distinct = fk.Dataset({"mass": mass, "time": time})

    def fit_both_stages(data):
        return fk.fit(EXTENDED, fk.sweights(fk.fit(PEAK + FLAT, data, search="local")).dataset("n_sig"))

    steps = np.vstack([np.zeros(15), 0.01 * np.eye(15)])
    values = np.array(
        [list(fit_both_stages(distinct.with_weights(counts + s)).values.values()) for s in steps]
    )
    expected = np.sqrt(counts @ np.square((values[1:] - values[0]) / 0.01))
    result = fit_both_stages(distinct[np.repeat(np.arange(15), counts)])
    assert list(result.errors.values()) == pytest.approx(expected, rel=5e-4)
    constant = fk.fit(EXTENDED, fk.Dataset(result.cost.data))
    assert list(constant.errors.values()) != pytest.approx(expected, rel=0.01)


def test_yield_error_includes_uncertainty_of_shapes(mass_fit, weighted):
    result = fk.fit(EXTENDED, weighted)
    assert result.errors["n"] == pytest.approx(mass_fit.errors["n_sig"], rel=0.03)
    assert result.errors["n"] > 1.2 * np.linalg.norm(weighted.weights)


def test_channels_share_variation_of_weights(weighted):
    tagged = weighted.with_columns({"tag": np.arange(len(weighted)) % 2})
    half = 0.5 * EXTENDED
    split = fk.fit(fk.Simultaneous({0: half, 1: half}), {k: tagged[tagged["tag"] == k] for k in (0, 1)})
    assert dict(split.errors) == pytest.approx(dict(fk.fit(2 * half, weighted).errors), rel=1e-5)


def test_variation_is_saved_and_pickled(mass_fit, weighted, tmp_path):
    fk.save(tmp_path / "weights.json", data=weighted, weights=fk.sweights(mass_fit))
    loaded = fk.load(tmp_path / "weights.json")
    expected = dict(fk.fit(EXTENDED, weighted).errors)
    for data in (loaded["data"], loaded["weights"].dataset("n_sig"), pickle.loads(pickle.dumps(weighted))):
        assert dict(fk.fit(EXTENDED, data).errors) == pytest.approx(expected)


def test_small_contour_is_sandwich_ellipse(weighted):
    result = fk.fit(SIGNAL, weighted)
    contour = result.contour(MEAN, SIGMA, rise=0.01, points=8)
    offsets, inverse = contour.points - contour.centre, np.linalg.inv(np.asarray(result.covariance))
    assert np.einsum("ij,jk,ik->i", offsets, inverse, offsets) == pytest.approx(0.01, rel=0.02)


def test_likelihood_ratio_agrees_with_contour_and_minos(weighted):
    result = fk.fit(SIGNAL, weighted)
    for point in result.contour(MEAN, SIGMA, cl=0.9, points=4).points[:-1]:
        test = fk.likelihood_ratio_test(result, {"mean": point[0], "sigma": point[1]})
        assert test.p_value == pytest.approx(0.1, rel=1e-3)
    end = result.minos(SIGMA, cl=0.9).ends[1]
    assert fk.likelihood_ratio_test(result, {"sigma": end}).p_value == pytest.approx(0.1, rel=1e-3)


def test_constraint_on_shape_enters_yield_error(events):
    fit = fk.fit((PEAK + FLAT).constrained(fk.Constraint(PEAK.pdfs[0].sigma, 0.12, 0.01)), events)
    result = fk.fit(EXTENDED, fk.sweights(fit).dataset("n_sig"))
    assert result.errors["n"] == pytest.approx(fit.errors["n_sig"], rel=0.03)
