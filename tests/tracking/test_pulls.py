"""Fits of simulated tracks have standard normal pulls and uniform p-values."""

import tracemalloc

import numpy as np
import pytest
from detectors import MUON_MASS, SCATTERER, build_barrel, build_telescope, compute_pulls, simulate_sample
from numpy.testing import assert_allclose
from scipy.stats import kstest

import fitkit as fk


def assert_standard_normal(pulls, tolerance):
    pulls = pulls[:, np.isfinite(pulls).any(axis=0)]
    assert pulls.shape[1]
    assert_allclose(np.nanmean(pulls, axis=0), 0, atol=tolerance)
    assert_allclose(np.nanstd(pulls, axis=0), 1, atol=tolerance)


def test_barrel_with_energy_loss_has_normal_pulls():
    detector = build_barrel()
    truth = simulate_sample(
        detector, 100_000, momenta=(0.3, 50), phi=(-np.pi, np.pi), theta=(0.7, np.pi - 0.7)
    )
    tracks = fk.fit_tracks(detector, truth.hits, MUON_MASS)
    assert tracks.valid.all()
    assert_standard_normal(compute_pulls(tracks.perigee, truth.perigee), 0.03)
    is_slow = np.abs(truth.perigee[:, 4]) > 2
    assert_standard_normal(compute_pulls(tracks.perigee, truth.perigee)[is_slow], 0.03)
    periods = 2 * np.pi * np.array([layer.radius for layer in detector.layers])
    assert_standard_normal(compute_pulls(tracks.smoothed, truth.states, periods), 0.03)
    assert kstest(tracks.p_value, "uniform").statistic < 0.006
    assert (tracks.ndf == 9).all()
    np.linalg.cholesky(tracks.perigee.covariance)
    subset = tracks[:20_000]
    np.linalg.cholesky(subset.smoothed.covariance)
    assert_standard_normal(subset.unbiased_residuals.pulls, 0.03)
    assert_standard_normal(subset.residuals.pulls, 0.03)
    pt = np.sin(truth.perigee[:, 3]) / np.abs(truth.perigee[:, 4])
    assert_standard_normal(((tracks.pt.value - pt) / tracks.pt.error)[is_slow, None], 0.05)
    assert (tracks.charge == np.sign(truth.perigee[:, 4])).all()


def build_forward_detector(field, resolution=(0.02, 0.02), stereo=(0,) * 8):
    layers = enumerate(stereo, 1)
    return fk.Detector(
        [fk.Plane((0, 0, 100 * k), (1, 0, 0), (0, 1, 0), resolution, SCATTERER, stereo=a) for k, a in layers],
        field,
    )


def build_tilted_detector():
    planes = [
        fk.Plane((60 * k, 0, 0), (0.2 * (-1) ** k, 1, 0), (0, 0, 1), (0.02, 0.1), SCATTERER)
        for k in (1, 2, 3)
    ]
    return fk.Detector(
        [*planes, *(fk.Cylinder(r, (0.02, 0.1), SCATTERER, stereo=0.3) for r in (300, 400))], (0, 0, 2)
    )


def compute_magnet_field(x, y, z):
    return 0, 1.5 * np.exp(-(((z - 450) / 150) ** 2)), 0


BEAM = {"phi": (-np.pi, np.pi), "theta": (0, 0.002), "momenta": (2, 10)}
CASES = {
    "holes": (build_telescope(), {"efficiency": 0.8}),
    "planes and cylinders": (build_tilted_detector(), {"phi": (-0.2, 0.2)}),
    "strips around the beam": (
        fk.Detector(
            [fk.Cylinder(r, 0.02, SCATTERER, stereo=a) for r in (100, 300, 500, 700) for a in (0, 0.05)],
            (0, 0, -2),
        ),
        {"phi": (-np.pi, np.pi), "theta": (0.5, 2.6), "momenta": (0.8, 20)},
    ),
    "beam along z": (build_forward_detector(None), BEAM),
    "strips in a dipole": (
        build_forward_detector((0, 1, 0), 0.02, [0, np.pi / 2, 0.1, -0.1] * 2),
        {**BEAM, "theta": (0, 0.2)},
    ),
    "varying field": (build_forward_detector(compute_magnet_field), BEAM),
    "solenoid and discs": (
        build_forward_detector((0, 0, 3)),
        {**BEAM, "theta": (0.2, 0.6), "momenta": (0.5, 5)},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_detector_layouts_have_normal_pulls(case):
    detector, options = CASES[case]
    truth = simulate_sample(detector, 4000, **options)
    fit_options = {} if detector.has_field else {"momentum": 1 / truth.perigee[:, 4]}
    tracks = fk.fit_tracks(detector, truth.hits, MUON_MASS, **fit_options)
    assert (tracks.valid == (np.isfinite(truth.hits).sum(axis=(1, 2)) >= 5)).all()
    columns = [0, 1, 4] if options.get("theta", [1])[0] == 0 else slice(None)  # φ is undefined on the z axis
    periods = np.array([2 * np.pi * layer.radius or 1e6 for layer in detector.layers])
    assert_standard_normal(compute_pulls(tracks.smoothed, truth.states, periods)[..., columns], 0.06)
    assert kstest(tracks.p_value[tracks.valid], "uniform").statistic < 0.03


def test_looping_tracks_are_fitted_on_reached_layers():
    truth = simulate_sample(build_barrel(), 4000, momenta=(0.1, 0.16), phi=(-np.pi, np.pi))
    tracks = fk.fit_tracks(build_barrel(), truth.hits, MUON_MASS)
    assert np.isnan(truth.hits[:, -1]).all(axis=1).mean() > 0.8
    radii = np.array([layer.radius for layer in build_barrel().layers])
    is_grazing = np.nanmin(np.cos(truth.states[..., 2] - truth.states[..., 0] / radii), axis=1) < np.cos(1.3)
    assert tracks.valid[~is_grazing].all() and is_grazing.mean() < 0.25
    assert_standard_normal(compute_pulls(tracks.perigee, truth.perigee), 0.1)


def test_working_memory_is_independent_of_track_count():
    detector, working_memory = build_telescope(), []
    hits = simulate_sample(detector, 4000).hits
    fk.fit_tracks(detector, hits)
    for sample_hits in (hits, np.tile(hits, (20, 1, 1))):
        tracemalloc.start()
        with fk.options(threads=1):
            tracks = fk.fit_tracks(detector, sample_hits)
        retained, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        working_memory.append(peak - retained)
    assert working_memory[1] < working_memory[0] + 1e6 and retained / len(tracks) < 1400
