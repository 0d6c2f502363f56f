"""Tracks with an insignificant curvature either have errors that cover or are invalid."""

import numpy as np
import pytest
from detectors import MUON_MASS, SCATTERER, build_telescope, compute_pulls, simulate_sample
from numpy.testing import assert_allclose

import fitkit as fk

SOLENOID = fk.Detector(
    [fk.Plane((0, 0, z), (1, 0, 0), (0, 1, 0), (0.01, 0.02), SCATTERER) for z in range(50, 401, 50)],
    (0, 0, 1),
)
SLOW = {"momenta": (0.3, 0.5)}
# With the scattering of the fitted momentum, the widest pull of each case is from 1.4 to 5.3.
CASES = {
    "three errors from straight": (build_telescope((0, 0, 0.05)), SLOW),
    "one error from straight": (build_telescope((0, 0, 0.02)), SLOW),
    "magnetised iron": (build_telescope((0, 0, 2), fk.Material(50, 17.6)), {"momenta": (3, 30)}),
    "energy loss": (build_telescope((0, 0, 0.03), fk.Material.silicon(0.3)), SLOW),
    "nearly along a solenoid": (SOLENOID, {"momenta": (1, 5), "phi": (-3, 3), "theta": (0.05, 0.1)}),
}


@pytest.mark.parametrize("case", CASES)
def test_weakly_bent_tracks_have_unit_pull_width(case):
    detector, options = CASES[case]
    truth = simulate_sample(detector, 2000, **options)
    tracks = fk.fit_tracks(detector, truth.hits, MUON_MASS)
    assert tracks.valid.mean() > 0.99 and np.median(tracks.charge_significance) < 4
    assert_allclose(np.nanstd(compute_pulls(tracks.smoothed, truth.states), axis=0), 1, atol=0.1)


def test_upper_bound_on_scattering_gives_conservative_errors():
    detector = build_telescope((0, 0, 0.02))
    truth = simulate_sample(detector, 1000, momenta=(30, 100))
    widths = compute_pulls(fk.fit_tracks(detector, truth.hits, MUON_MASS).smoothed, truth.states).std(axis=0)
    assert widths.min() > 0.4 and widths.max() < 1.07


def test_three_layer_errors_cover():
    detector = build_telescope((0, 0, 0.1), xs=(50, 100, 150))
    truth = simulate_sample(detector, 2000, momenta=(0.1, 0.2))
    tracks = fk.fit_tracks(detector, truth.hits, MUON_MASS)
    widths = compute_pulls(tracks.smoothed, truth.states)[tracks.valid].std(axis=0)
    assert tracks.valid.mean() > 0.9 and widths.min() > 0.7 and widths.max() < 1.15


def test_fit_without_redundant_hit_reports_unknown_momentum():
    detector = build_telescope((0, 0, 0.1), xs=(50, 100, 150))
    hits = simulate_sample(detector, 50, **SLOW).hits
    hits[:, 1, 0] = np.nan
    assert all("too small to measure" in reason for reason in fk.fit_tracks(detector, hits, MUON_MASS).reason)


def test_extrapolation_uses_scattering_estimate_of_fit():
    target, detector = fk.Plane((550, 0, 0), (0, 0, -1), (0, 1, 0)), build_telescope((0, 0, 0.02))
    extended = fk.Detector([*detector.layers, target], detector.field)
    hits = simulate_sample(extended, 20, **SLOW).hits
    actual = fk.fit_tracks(detector, hits[:, :-1], MUON_MASS).extrapolate(target)
    assert_allclose(actual.errors, fk.fit_tracks(extended, hits, MUON_MASS).smoothed.errors[:, -1], rtol=1e-3)


def test_outlier_is_not_absorbed_by_scattering_estimate():
    detector = build_telescope((0, 0, 0.05))
    hits = simulate_sample(detector, 400, momenta=(1, 3)).hits
    hits[:200, 4, 1] += 2
    outliers = fk.fit_tracks(detector, hits, MUON_MASS, outlier_chi2=25).outliers
    assert (outliers[:200] == (np.arange(10) == 4)).all(axis=1).mean() > 0.95
    assert outliers[200:].any(axis=1).mean() < 0.03


def test_outlier_rejection_keeps_good_hits_of_invalid_tracks():
    detector = build_telescope((0, 0, 0.005), fk.Material.silicon(0.3))
    tracks = fk.fit_tracks(detector, simulate_sample(detector, 100, **SLOW).hits, MUON_MASS, outlier_chi2=40)
    assert 0.05 < tracks.valid.mean() < 0.95
    assert tracks.outliers.any(axis=1).mean() < 0.03


def test_undetermined_energy_loss_requires_momentum():
    detector = build_telescope((0, 0, 0.003), fk.Material.silicon(0.3))
    truth = simulate_sample(detector, 500, **SLOW)
    tracks = fk.fit_tracks(detector, truth.hits, MUON_MASS)
    assert 0.3 < tracks.valid.mean() < 0.7
    assert compute_pulls(tracks.perigee, truth.perigee)[tracks.valid].std(axis=0).max() < 1.15
    with pytest.raises(fk.FitError, match=r"too small to measure the momentum.*pass momentum="):
        fk.KalmanTrack(detector, truth.hits[~tracks.valid][0], MUON_MASS)


def test_high_momentum_errors_are_independent_of_material():
    # The charge is undetermined too, but scattering is negligible at all momenta that the curvature allows.
    hits = simulate_sample(build_telescope(), 100, momenta=(500, 3000)).hits
    tracks, without_material = (
        fk.fit_tracks(build_telescope(material=material), hits) for material in (SCATTERER, None)
    )
    assert np.median(tracks.charge_significance) < 1
    assert_allclose(tracks.smoothed.errors, without_material.smoothed.errors, rtol=0.01)


@pytest.mark.parametrize("pt", [0.09, 0.7])
def test_three_thick_layers_measure_momentum(pt):
    layers = [fk.Cylinder(radius, (0.012, 0.05), fk.Material.silicon(1.4)) for radius in (30, 52, 85)]
    detector = fk.Detector(layers, field=(0, 0, 2))
    truth = simulate_sample(detector, 1500, momenta=(pt, 1.2 * pt), phi=(-3, 3), theta=(1, 2))
    tracks = fk.fit_tracks(detector, truth.hits, MUON_MASS)
    assert tracks.valid.mean() > 0.995
    assert np.nanstd(compute_pulls(tracks.perigee, truth.perigee)[:, 4]) == pytest.approx(1, abs=0.15)


def test_four_layer_errors_include_tail_of_scattering_estimate():
    detector = build_telescope((0, 0, 0.08), xs=(60, 120, 180, 240))
    truth = simulate_sample(detector, 3000, momenta=(0.07, 0.1))
    pulls = compute_pulls(fk.fit_tracks(detector, truth.hits, MUON_MASS).perigee, truth.perigee)
    assert 0.8 < np.sqrt(np.nanmean(pulls[:, 4] ** 2)) < 1.15
