"""Beams along the z axis, which is the pole of the angles, and beams along the field."""

import pickle

import numpy as np
import pytest
from detectors import MUON_MASS, SCATTERER, build_barrel, compute_pulls, simulate_sample, solve_trajectory
from numpy.testing import assert_allclose

import fitkit as fk


def build_beam_line(field=None, material=SCATTERER):
    zs = range(50, 401, 50)
    return fk.Detector([fk.Plane((0, 0, z), (1, 0, 0), (0, 1, 0), (0.01, 0.02), material) for z in zs], field)


@pytest.mark.parametrize("field", [(0, 0, 2), (0, 0, -2), (0.2, -0.3, 2)])
def test_helix_along_field_matches_ode_solver(field):
    detector = build_beam_line(field, None)
    states = detector.simulate(0.2, 1.0, 0.3, charge=-1, seed=1).states
    expected = solve_trajectory(lambda *_: field, detector.layers[0], states[0], detector.layers[-1])
    assert_allclose(states[-1], expected, atol=1e-7)


@pytest.mark.parametrize("theta", [0, 0.01])
def test_fixed_momentum_beam_along_field_has_correct_errors(theta):
    detector, charge = build_beam_line((0, 0, 1)), np.tile([1, -1], 1000)
    truth = detector.simulate(2.0, 1.0, theta, charge=charge, mass=MUON_MASS, seed=1)
    tracks = fk.fit_tracks(detector, truth.hits, MUON_MASS, momentum=2.0, charge=charge)
    assert tracks.valid.all()
    assert (tracks.ndf == 12).all()
    assert (tracks.charge == charge).all()
    assert abs(tracks.chi2.mean() / 12 - 1) < 0.03
    assert_allclose(
        compute_pulls(tracks.smoothed, truth.states)[:, 0, : 4 if theta else 2].std(axis=0), 1, atol=0.05
    )


def test_track_parallel_to_field_requires_momentum():
    with pytest.raises(fk.FitError, match="pass momentum= and charge="):
        fk.KalmanTrack(build_beam_line((0, 0, 1)), np.zeros((8, 2)))


@pytest.mark.parametrize("size", [0, 0.01])
def test_slopes_along_z_match_line_fit(size):
    hits, z = np.random.default_rng(1).normal(0, size, (8, 2)), np.arange(0.0, 351, 50)
    state = fk.KalmanTrack(build_beam_line(None, None), hits).smoothed[0]
    phi, theta = fk.Parameter("phi"), fk.Parameter("theta")
    for k, (projection, sigma) in enumerate([(np.cos(phi), 0.01), (np.sin(phi), 0.02)]):
        slope = state.propagate(np.tan(theta) * projection)
        assert_allclose(slope.value, np.polyfit(z, hits[:, k], 1)[0], atol=1e-10)
        assert_allclose(slope.error, sigma / np.sqrt(8 * z.var()), rtol=1e-6)


@pytest.mark.parametrize("divergence", [np.inf, 1e-4])
@pytest.mark.parametrize("phi_variance", [np.inf, 1.0])
def test_on_axis_prior_constrains_both_slopes(divergence, phi_variance):
    z, hits = np.arange(0.0, 351, 50), np.random.default_rng(1).normal(0, 0.02, (8, 2))
    prior = [0, 0, 0, 0, 1], np.diag([np.inf, np.inf, phi_variance, divergence**2, 0])
    track = fk.KalmanTrack(build_beam_line(None, None), hits, prior=prior)
    weights = 8 * z.var() / np.array([0.01, 0.02]) ** 2
    expected = np.polyfit(z, hits, 1)[0] * weights / (weights + divergence**-2)
    assert_allclose(track.directions[0, :2], expected, atol=2e-7)


def test_perigee_in_transverse_field_matches_ode_solver():
    detector = build_beam_line((1, 0, 0))
    tracks = fk.fit_tracks(
        detector, simulate_sample(detector, 300, phi=(-3, 3), theta=(0, 0.1)).hits, MUON_MASS
    )
    assert np.isfinite(tracks.perigee.values).all()
    index = np.argmax(tracks.smoothed.values[:, 0, 3])
    state = tracks.smoothed.values[index, 0]
    expected = solve_trajectory(lambda *_: (1, 0, 0), detector.layers[0], state, fk.Perigee(), path_sign=-1)
    assert_allclose(tracks.perigee.values[index], expected, atol=1e-6)


def test_seeding_succeeds_with_two_pixels_and_double_strip():
    detector = build_barrel()
    hits = simulate_sample(detector, 300, phi=(-3, 3), theta=(0.4, 2.7)).hits
    hits[:, [1, 4, 7, 8, 9, 10]] = np.nan
    assert fk.fit_tracks(detector, hits, MUON_MASS).valid.all()


def test_errors_accept_scalar_or_pair():
    hits, detector = np.random.default_rng(1).normal(0, 0.02, (8, 2)), build_beam_line(None, None)
    squares = np.polyfit(np.arange(8), hits, 1, full=True)[1]
    for errors in (0.05, (0.05, 0.1)):
        chi2 = fk.KalmanTrack(detector, hits, errors=errors).chi2
        assert_allclose(chi2, np.sum(squares / np.square(errors)))


def test_tracks_support_pickle_and_repr():
    detector = build_beam_line(lambda x, y, z: (0, 1 + z / 1000, 0))
    tracks = fk.fit_tracks(detector, simulate_sample(detector, 3, theta=(0.05, 0.1)).hits, MUON_MASS)
    for result in (tracks, tracks[1]):
        result.smoothed  # noqa: B018  (caches States with an unevaluated factor)
        clone = pickle.loads(pickle.dumps(result))
        assert_allclose(clone.smoothed.covariance, result.smoothed.covariance, rtol=1e-6)
        assert repr(clone) == repr(result)
        assert "chi2/ndf" in result._repr_html_()
    assert "<th>loc0</th>" in tracks[0]._repr_html_()
    assert detector._repr_html_().count("<td>Plane(") == 8


def test_parallel_beam_with_energy_loss_matches_least_squares_errors():
    detector, z = build_beam_line(None, fk.Material.silicon(0.3)), np.arange(0.0, 351, 50)
    prior = [0, 0, 0, 0, 0.5], np.diag([np.inf, np.inf, 0, 0, 0])
    track = fk.KalmanTrack(detector, np.outer(z, [0.01, 0]), mass=MUON_MASS, prior=prior)
    t = np.sqrt(0.3 / 93.7 * (1 + (MUON_MASS / 2) ** 2))
    lever_arms = 0.0136 / 2 * t * (1 + 0.076 * np.log(t)) * np.maximum(z[:, None] - z, 0)
    expected = [
        np.linalg.inv(lever_arms @ lever_arms.T + s**2 * np.eye(8)).sum() ** -0.5 for s in (0.01, 0.02)
    ]
    assert_allclose(track.smoothed.errors[0, :2], expected, rtol=1e-3)
