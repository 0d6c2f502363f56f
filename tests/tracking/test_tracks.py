import pickle

import numpy as np
import pytest
from detectors import MUON_MASS, SCATTERER, build_barrel, build_telescope, simulate_sample
from numpy.testing import assert_allclose

import fitkit as fk
from fitkit.tracking.chunk_fit import ChunkFit

DETECTOR = build_telescope()
TRUTH = DETECTOR.simulate(2.0, 0.1, 1.4, charge=-1, mass=MUON_MASS, seed=1)


def get_values(estimate):
    return np.array(list(estimate.values.values()))


def remove_hits(hits, layers):
    hits = hits.copy()
    hits[layers] = np.nan
    return hits


def test_straight_track_matches_correlated_chi2_fit():
    # The hits are close enough to the x axis for the problem to be linear.
    xs, ys = np.array([0.0, 10, 20, 30, 40]), 1e-5 * np.array([0, 1.2, np.nan, 2.9, 4.3])
    planes = [fk.Plane((x, 0, 0), (0, 1, 0), (0, 0, 1), (0.01, 0.01), SCATTERER if x else None) for x in xs]
    track = fk.KalmanTrack(fk.Detector(planes), np.column_stack([ys, 0 * ys]), mass=0, momentum=0.5)
    t, is_present = np.sqrt(0.3 / 93.7), np.isfinite(ys)
    lever_arms = 0.0136 / 0.5 * t * (1 + 0.076 * np.log(t)) * np.maximum(xs[is_present, None] - xs[1:], 0)
    loc0, phi = fk.Parameter("loc0"), fk.Parameter("phi")
    points = fk.Points(
        xs[is_present], ys[is_present], covariance=0.01**2 * np.eye(4) + lever_arms @ lever_arms.T
    )
    result = fk.fit(fk.CorrelatedChi2(loc0 + phi * fk.Observable("x"), points))
    first = track.smoothed[0].select([loc0, phi])
    assert_allclose(get_values(first), get_values(result), rtol=1e-8)
    assert_allclose(first.covariance.matrix, result.covariance.matrix, rtol=1e-8)
    assert_allclose(track.chi2, result.goodness_of_fit().statistic, rtol=1e-8)
    assert track.ndf == 4 and track.momentum.value == 0.5 and track.charge == 0


def test_straight_track_without_material_needs_no_momentum():
    detector = build_telescope(None, None, xs=(0, 100))
    track = fk.KalmanTrack(detector, [[0, 0], [0, 10]])
    assert track.smoothed[0].values["phi"] == pytest.approx(np.arctan(0.1))
    assert track.smoothed[0].errors["qop"] == np.inf and np.isnan(track.momentum.value)


def test_fit_is_independent_of_seed(monkeypatch):
    track, seed = fk.KalmanTrack(DETECTOR, TRUTH.hits, MUON_MASS), ChunkFit._compute_seed_reference
    monkeypatch.setattr(
        ChunkFit,
        "_compute_seed_reference",
        lambda fit, *x: seed(fit, *x) * [1, 1, 0, 1, -3] + [9, -9, 0, 0.2, 0],
    )
    refit = fk.KalmanTrack(DETECTOR, TRUTH.hits, MUON_MASS)
    assert_allclose((refit.smoothed.values - track.smoothed.values) / track.smoothed.errors, 0, atol=1e-3)
    assert_allclose(refit.smoothed.errors, track.smoothed.errors, rtol=1e-4)


@pytest.mark.parametrize("layer", [0, 4, 9])
@pytest.mark.parametrize("size", [1.0, 300.0])
def test_rejected_outlier_equals_hole(layer, size):
    hits = TRUTH.hits.copy()
    hits[layer, 1] += size
    track = fk.KalmanTrack(DETECTOR, hits, MUON_MASS, outlier_chi2=25)
    with_hole = fk.KalmanTrack(DETECTOR, remove_hits(hits, layer), MUON_MASS)
    assert np.flatnonzero(track.outliers).tolist() == [layer]
    assert_allclose(track.smoothed.values, with_hole.smoothed.values, rtol=1e-10)
    assert (track.chi2, track.ndf) == (pytest.approx(with_hole.chi2), 13)
    assert_allclose(
        track.unbiased_residuals.values[layer], hits[layer] - with_hole.smoothed.values[layer, :2]
    )


def test_fit_tracks_finds_outliers():
    truth, rng = simulate_sample(build_barrel(), 2000, phi=(-np.pi, np.pi)), np.random.default_rng(1)
    hits, layers = truth.hits.copy(), rng.integers(1, 5, 2000)
    hits[np.arange(2000), layers, 0] += rng.choice([-1, 1], 2000) * np.exp(rng.uniform(0, 4, 2000))
    tracks = fk.fit_tracks(build_barrel(), hits, MUON_MASS, outlier_chi2=25)
    assert (tracks.outliers == (np.arange(11) == layers[:, None])).all(axis=1).mean() > 0.99


def test_unbiased_residual_matches_fit_without_hit():
    track, with_hole = (
        fk.KalmanTrack(DETECTOR, remove_hits(TRUTH.hits, layers), MUON_MASS) for layers in ([], [3])
    )
    errors = np.hypot(with_hole.smoothed.errors[3, :2], [0.05, 0.02])
    assert_allclose(track.unbiased_residuals.errors[3], errors, rtol=5e-3)
    assert_allclose(
        track.unbiased_residuals.values[3], TRUTH.hits[3] - with_hole.smoothed.values[3, :2], atol=1e-4
    )
    assert np.isnan(with_hole.residuals.values[3]).all()


@pytest.mark.parametrize("x", [20, 175, 250, 700])
def test_extrapolation_matches_state_on_passive_layer(x):
    silicon, plane = fk.Material.silicon(1.0), fk.Plane((x, 0, 0), (0, 0, -1), (0, 1, 0))
    layers, index = (
        list(build_telescope(material=silicon).layers),
        int(np.searchsorted(range(50, 501, 50), x)),
    )
    actual = fk.KalmanTrack(fk.Detector(layers, (0, 0, 1)), TRUTH.hits, MUON_MASS).extrapolate(plane)
    layers.insert(index, plane)
    hits = np.insert(TRUTH.hits, index, np.nan, axis=0)
    expected = fk.KalmanTrack(fk.Detector(layers, (0, 0, 1)), hits, MUON_MASS).smoothed[index]
    assert_allclose((get_values(actual) - get_values(expected)) / expected.covariance.errors, 0, atol=1e-3)
    assert_allclose(actual.covariance.errors, expected.covariance.errors, rtol=1e-3)


def test_filtered_states_use_only_preceding_hits():
    detector = build_telescope(material=None)
    track, truncated = (
        fk.KalmanTrack(detector, remove_hits(TRUTH.hits, slice(k, None)), MUON_MASS) for k in (10, 7)
    )
    assert np.isinf(track.filtered.errors[:2, 4]).all()
    assert_allclose(track.filtered.errors[0, :2], [0.05, 0.02])
    for states, k in [(track.filtered, 6), (track.predicted, 7)]:
        assert_allclose((states.values[k] - truncated.smoothed.values[k]) / states.errors[k], 0, atol=0.01)
        assert_allclose(states[k].covariance.errors, truncated.smoothed.errors[k], rtol=1e-3)


def test_large_hit_error_equals_hole():
    errors = np.tile([0.05, 0.02], (10, 1))
    errors[5] = 1e6
    track, with_hole = (
        fk.KalmanTrack(DETECTOR, TRUTH.hits, errors=errors),
        fk.KalmanTrack(DETECTOR, remove_hits(TRUTH.hits, 5)),
    )
    assert_allclose(
        (track.smoothed.values - with_hole.smoothed.values) / with_hole.smoothed.errors, 0, atol=1e-3
    )


def test_fit_handles_displaced_vertex():
    detector = build_barrel()
    truth = detector.simulate(5.0, phi=1.2, vertex=(60, 0, 0), mass=MUON_MASS, seed=2)
    track = fk.KalmanTrack(detector, truth.hits, MUON_MASS)
    assert np.isnan(truth.hits[:2]).all() and np.isnan(track.smoothed.values[:2]).all()
    assert np.abs((get_values(track.perigee) - truth.perigee) / track.perigee.covariance.errors).max() < 3
    assert abs(track.momentum.value - 5) < 3 * track.momentum.error < 0.5


def test_track_supports_propagation_constraints_and_pickle():
    track = pickle.loads(pickle.dumps(fk.KalmanTrack(DETECTOR, TRUTH.hits, MUON_MASS)))
    theta, qop = fk.Parameter("theta"), fk.Parameter("qop")
    for actual, formula in [(track.pt, np.sin(theta) / abs(qop)), (track.momentum, 1 / abs(qop))]:
        expected = track.perigee.propagate(formula)
        assert_allclose([actual.value, actual.error], [expected.value, expected.error])
    assert track.charge == -1 and track.charge_significance == pytest.approx(
        track.momentum.value / track.momentum.error
    )
    result = fk.fit(fk.Constraint.from_estimate(track.perigee, [qop]))
    assert result.errors["qop"] == pytest.approx(track.perigee.errors["qop"])
    assert_allclose(
        track.hit_positions, np.column_stack([range(50, 501, 50), TRUTH.hits[:, 1], -TRUTH.hits[:, 0]])
    )
    assert_allclose(track.positions, track.hit_positions, atol=0.2)
    assert_allclose(track.directions[0], np.diff(track.positions[:2], axis=0)[0] / 51, atol=0.01)
    assert "10 hits" in repr(track) and "Plane(center=(50, 0, 0)" in repr(track.detector)


def test_invalid_track_is_flagged_and_isolated():
    clean = simulate_sample(DETECTOR, 3301).hits
    hits = clean.copy()
    hits[1, 1:], hits[2, 3, 0], hits[3], hits[6, :, 0] = np.nan, np.inf, np.nan, np.nan
    hits[5] = np.random.default_rng(0).normal(0, 1e4, (10, 2))
    tracks = fk.fit_tracks(DETECTOR, hits)
    with fk.options(threads=1):
        expected = fk.fit_tracks(DETECTOR, clean)
    assert np.flatnonzero(~tracks.valid).tolist() == [1, 2, 3, 5, 6]
    for k, message in [(1, "too few hits"), (2, "infinite"), (5, "check"), (6, "undetermined")]:
        assert message in tracks.reason[k] and message in repr(tracks[k]) and message in repr(tracks)
    assert np.isnan(tracks.perigee.values[~tracks.valid]).all()
    assert np.array_equal(tracks[tracks.valid].smoothed.values, expected.smoothed.values[tracks.valid])
    assert isinstance(tracks[-1], fk.KalmanTrack) and tracks[-1].chi2 == expected.chi2[-1]
    assert_allclose(
        pickle.loads(pickle.dumps(tracks[:9])).smoothed[4, 2].covariance.errors,
        expected.smoothed.errors[4, 2],
    )


def test_fit_tracks_accepts_empty_input():
    tracks = fk.fit_tracks(DETECTOR, np.empty((0, 10, 2)))
    assert tracks.perigee.values.shape == (0, 5) and tracks.momentum.value.shape == (0,) and not list(tracks)
    assert tracks.perigee.covariance.shape == (0, 5, 5) and tracks.extrapolate(
        fk.Cylinder(9)
    ).values.shape == (0, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fk.KalmanTrack(DETECTOR, remove_hits(TRUTH.hits, slice(1, None))), "too few hits"),
        (lambda: fk.KalmanTrack(DETECTOR, TRUTH.hits.T), r"shape \(2, 10\).*needs \(10, 2\)"),
        (lambda: fk.fit_tracks(DETECTOR, TRUTH.hits), r"\(tracks, 10, 2\)"),
        (lambda: fk.KalmanTrack(build_barrel(), np.ones((11, 2))), r"hits\[0, 0\].*no resolution"),
        (lambda: fk.KalmanTrack(DETECTOR, TRUTH.hits, errors=np.zeros((10, 2))), "not a positive"),
        (lambda: fk.KalmanTrack(DETECTOR, TRUTH.hits, mass=-1), "mass"),
        (lambda: fk.KalmanTrack(DETECTOR, TRUTH.hits, momentum=1), "charge=None. Pass charge="),
        (lambda: fk.KalmanTrack(DETECTOR, TRUTH.hits, momentum=1, charge=0), "not zero"),
        (lambda: fk.KalmanTrack(DETECTOR, TRUTH.hits, iterate=False), "complete prior"),
        (lambda: fk.KalmanTrack(build_telescope(None), TRUTH.hits), "Pass momentum="),
        (lambda: fk.Plane((0, 0, 0), (1, 0, 0), (1, 1, 0)), "perpendicular"),
        (lambda: fk.Plane((0, 0), (1, 0, 0), (0, 1, 0)), "three finite numbers"),
        (lambda: fk.Cylinder(-5), "radius must be a positive"),
        (lambda: fk.Cylinder(5, resolution=(0.1, 0)), "resolution must be a positive"),
        (lambda: fk.Cylinder(5, 0.1, stereo=40), "radians"),
        (lambda: fk.Material(0.3, 93.7, density=2.3), "z_over_a"),
        (lambda: fk.Detector([]), "list of Planes"),
        (lambda: build_telescope(2.0), "three finite numbers"),
        (lambda: build_telescope((0, 0, fk.Observable("r"))), r"use \['r'\]"),
        (lambda: fk.FieldMap([0, 1], [0, 1], [1, 0], np.ones((2, 2, 2, 3))), "increasing"),
        (lambda: fk.FieldMap([0, 1], [0, 1], [0, 1], np.ones((3, 2, 2, 2))), "shape"),
        (lambda: DETECTOR.simulate([1, 2], [0, 0, 0]), "one for each particle"),
        (lambda: DETECTOR.simulate([1, -2]), "positive.*particle 1"),
    ],
)
def test_tracking_rejects_invalid_input(call, message):
    with pytest.raises(fk.InputError, match=message):
        call()


@pytest.mark.parametrize("variance", [1e6, 1e30, np.inf])
def test_wide_prior_equals_no_prior(variance):
    track = fk.KalmanTrack(DETECTOR, TRUTH.hits)
    wide = fk.KalmanTrack(DETECTOR, TRUTH.hits, prior=([5, 5, 1, 1, 1], np.diag([variance] * 5)))
    assert_allclose((wide.smoothed.values - track.smoothed.values) / track.smoothed.errors, 0, atol=1e-6)
    assert_allclose(wide.smoothed.errors, track.smoothed.errors, rtol=1e-6)


def test_detector_rejects_unordered_layers():
    with pytest.raises(fk.InputError, match=r"layers\[3\].*out of order"):
        build_telescope(xs=[0, 100, 200, 1, 101, 201])
    with pytest.raises(fk.InputError, match=r"layers\[2\].*out of order"):
        fk.Detector([fk.Cylinder(radius, 0.01) for radius in (30, 90, 60)])
    assert len(build_telescope(xs=[200, 100, 100, 0])) == 4
