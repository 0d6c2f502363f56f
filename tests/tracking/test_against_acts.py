"""500 muons that ACTS simulated and fitted."""

import types

import numpy as np
import pytest
from detectors import MUON_MASS, build_telescope
from numpy.testing import assert_allclose

import fitkit as fk


def unpack_symmetric(triangles):
    matrices, (i, j) = np.zeros((len(triangles), 5, 5)), np.triu_indices(5)
    matrices[:, i, j] = matrices[:, j, i] = triangles
    return matrices


@pytest.fixture(scope="module")
def acts_results(reference):
    names = "hits", "seeds", "acts_states", "acts_tracks"
    hits, seeds, states, tracks = (
        np.loadtxt(reference / f"tracks/{n}.csv", delimiter=",", skiprows=1) for n in names
    )
    states = states.reshape(500, 10, -1)
    return types.SimpleNamespace(
        hits=hits[:, 2:4].reshape(500, 10, 2),
        true_qop=hits[::10, 8],
        seeds=(seeds[:, 1:6], unpack_symmetric(seeds[:, 6:])),
        values=states[..., 2:7],
        errors=states[..., 7:12],
        step_chi2=states[..., 12],
        chi2=tracks[:, 1],
        perigee=tracks[:, 2:7],
        covariance=unpack_symmetric(tracks[:, 7:22]),
    )


def test_single_pass_matches_acts_from_same_seeds(acts_results):
    tracks = fk.fit_tracks(
        build_telescope(), acts_results.hits, MUON_MASS, prior=acts_results.seeds, iterate=False
    )
    assert np.abs((tracks.smoothed.values - acts_results.values) / acts_results.errors).max() < 0.001
    assert_allclose(tracks.smoothed.errors, acts_results.errors, rtol=1e-5)
    assert_allclose(tracks.chi2, acts_results.chi2, atol=2e-4)
    assert_allclose(tracks.step_chi2, acts_results.step_chi2, atol=2e-4)
    errors = tracks.perigee.errors
    assert np.abs((tracks.perigee.values - acts_results.perigee) / errors).max() < 0.001
    assert (
        np.abs(
            (tracks.perigee.covariance - acts_results.covariance) / errors[:, None] / errors[..., None]
        ).max()
        < 1e-4
    )


def test_iterated_fit_agrees_with_acts(acts_results):
    tracks = fk.fit_tracks(build_telescope(), acts_results.hits, mass=0.10566)
    assert tracks.valid.all() and (tracks.ndf == 15).all()
    on_layers = (tracks.smoothed.values - acts_results.values) / acts_results.errors
    at_perigee = (tracks.perigee.values - acts_results.perigee) / np.sqrt(
        np.diagonal(acts_results.covariance, 0, 1, 2)
    )
    for shifts in (on_layers, at_perigee):
        assert np.abs(shifts).max() < 0.35 and np.sqrt(np.mean(shifts**2)) < 0.07
    track = fk.KalmanTrack(build_telescope(), acts_results.hits[17], mass=0.10566)
    assert_allclose(track.smoothed.values, tracks.smoothed.values[17], rtol=1e-9)
    assert_allclose(track.perigee.covariance.matrix, tracks[17].perigee.covariance.matrix, rtol=1e-8)


def fit_theta(hits, states, scattering_qop):
    """Return θ and its error on each plane, from a least-squares fit of loc0 = -z with scattering."""
    phi, theta = states[:, 2], states[:, 3]
    arc = np.append(0, np.cumsum(50 / np.cos((phi[1:] + phi[:-1]) / 2)))  # transverse path length
    t = np.sqrt(0.3 / 93.7 / np.abs(np.sin(theta) * np.cos(phi)) * (1 + (MUON_MASS * scattering_qop) ** 2))
    scattering_sigmas = 0.0136 * np.abs(scattering_qop) * t * (1 + 0.076 * np.log(t)) / np.sin(theta) ** 2
    # The unknowns are the first position, the first slope -cot θ, and the change of slope on each plane.
    design = np.column_stack([np.ones(10), arc, np.maximum(arc[:, None] - arc, 0)]) / 0.05
    covariance = np.linalg.inv(design.T @ design + np.diag([0, 0, *scattering_sigmas**-2]))
    slopes = np.column_stack([np.zeros(10), np.ones(10), np.tri(10, k=-1)])
    values = np.pi / 2 + np.arctan(slopes @ covariance @ design.T @ hits[:, 0] / 0.05)
    return values, np.sqrt(np.diag(slopes @ covariance @ slopes.T)) * np.sin(theta) ** 2


@pytest.mark.parametrize("index", [228, 390])
def test_largest_acts_differences_follow_from_scattering_momentum(acts_results, index):
    # ACTS scatters at the filtered q/p, which on the first planes is dominated by the seed or by noise.
    hits, seed = acts_results.hits[index], [part[index] for part in acts_results.seeds]
    true_qop = acts_results.true_qop[index]
    filtered_qop = (
        fk.KalmanTrack(build_telescope(), hits, MUON_MASS, prior=seed, iterate=False).filtered["qop"].value
    )
    assert np.abs(filtered_qop / true_qop).max() > 1.4
    smoothed = fk.KalmanTrack(build_telescope(), hits, MUON_MASS).smoothed
    assert_allclose(smoothed["qop"].value, true_qop, rtol=0.05)
    for values, errors, qop in [
        (acts_results.values[index], acts_results.errors[index], filtered_qop),
        (smoothed.values, smoothed.errors, smoothed["qop"].value),
    ]:
        expected, expected_errors = fit_theta(hits, values, qop)
        assert_allclose((values[:, 3] - expected) / expected_errors, 0, atol=0.02)
        assert_allclose(errors[:, 3], expected_errors, rtol=0.01)
