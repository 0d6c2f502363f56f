"""A track receives only the material that it crosses, in the order of crossing."""

import numpy as np
import pytest
from detectors import MUON_MASS, SCATTERER, compute_pulls, simulate_sample
from numpy.testing import assert_allclose

import fitkit as fk

SILICON, PIXELS = fk.Material.silicon(1.0), (0.015, 0.04)


def build_cylinders(half_length=None):
    return [fk.Cylinder(r, PIXELS, SILICON, half_length=half_length) for r in (30, 70, 130, 200, 280)]


def build_discs(*positions):
    return [fk.Disc(z, 25, 300, PIXELS, SILICON) for z in positions]


def test_forward_track_equals_fit_through_crossed_layers():
    cylinders = build_cylinders()
    planes = [fk.Plane((0, 0, z), (1, 0, 0), (0, 1, 0), PIXELS, SILICON) for z in (700, 850, 1000)]
    crossed = fk.Detector(cylinders[:2] + planes, (0, 0, 2))
    truth = simulate_sample(crossed, 20, momenta=(4, 6), phi=(-3, 3), theta=(0.11, 0.12))
    hits = np.insert(truth.hits, [2] * 3, np.nan, axis=1)
    tracks = fk.fit_tracks(fk.Detector(cylinders + planes, (0, 0, 2)), hits, MUON_MASS)
    expected = fk.fit_tracks(crossed, truth.hits, MUON_MASS)
    assert_allclose(tracks.chi2, expected.chi2, rtol=1e-3)
    assert_allclose(tracks.perigee.errors, expected.perigee.errors, rtol=1e-3)
    assert_allclose(tracks.smoothed.values[:, 5:], expected.smoothed.values[:, 2:], atol=1e-4)


@pytest.mark.parametrize(
    "layers",
    [
        build_cylinders(500) + build_discs(550, 700, 900, -550, -700, -900),
        build_discs(-900, -700, -550) + build_cylinders(500) + build_discs(550, 700, 900),
    ],
)
def test_barrel_with_endcaps_has_unit_pulls(layers):
    detector = fk.Detector(layers, (0, 0, 2))
    truth = simulate_sample(detector, 1500, (1, 5), (-3, 3), (0.1, np.pi - 0.1), efficiency=0.97)
    tracks = fk.fit_tracks(detector, truth.hits, MUON_MASS)
    assert (tracks.valid == (np.isfinite(truth.hits).sum(axis=(1, 2)) > 4)).all()
    assert_allclose(np.nanstd(compute_pulls(tracks.perigee, truth.perigee), axis=0), 1, atol=0.07)
    assert np.nansum(tracks.chi2) / tracks.ndf.sum() == pytest.approx(1, abs=0.05)
    is_crossed = np.isfinite(truth.states[tracks.valid, :, 0])
    assert (np.isfinite(tracks.smoothed.values[tracks.valid, :, 0]) == is_crossed).mean() > 0.995


@pytest.mark.parametrize("is_mapping", [False, True])
def test_simulation_respects_trapezoid_and_annulus(is_mapping):
    layers = [
        fk.Plane((0, 0, 100), (1, 0, 0), (0, 1, 0), PIXELS, half_lengths=(10, 30, 20)),
        *build_discs(200),
    ]
    x, y = np.random.default_rng(1).uniform(-40, 40, (2, 500))
    detector = fk.Detector(dict(enumerate(layers)) if is_mapping else layers)
    hits = detector.simulate(1.0, theta=0, vertex=np.column_stack([x, y, 0 * x]), seed=1).hits
    for k, expected in enumerate([(abs(y) < 20) & (abs(x) < 20 + y / 2), np.hypot(x, y) > 25]):
        actual = (
            hits["track"][hits["surface"] == k] if is_mapping else np.flatnonzero(np.isfinite(hits[:, k, 0]))
        )
        assert actual.tolist() == np.flatnonzero(expected).tolist()


def test_missed_absorber_has_no_effect():
    planes = [fk.Plane((x, 0, 0), (0, 1, 0), (0, 0, 1), PIXELS, SCATTERER) for x in (50, 100, 200, 250)]
    absorber = fk.Plane(
        (150, 90, 0), (0, 1, 0), (0, 0, 1), material=fk.Material(30, 5.6), half_lengths=(9, 9)
    )
    detector = fk.Detector([*planes[:2], absorber, *planes[2:]], (0, 0, 1))
    truth = detector.simulate(2.0, seed=1)
    assert np.isnan(truth.states[2]).all() and abs(truth.states[4, 3] - np.pi / 2) < 2e-3
    track = fk.KalmanTrack(detector, truth.hits)
    expected = fk.KalmanTrack(fk.Detector(planes, (0, 0, 1)), np.delete(truth.hits, 2, axis=0))
    assert_allclose(np.delete(track.smoothed.errors, 2, axis=0), expected.smoothed.errors, rtol=1e-6)
    assert track.step_chi2.sum() == pytest.approx(expected.chi2)


def test_cosmic_track_crosses_each_cylinder_of_mapping_twice():
    detector = fk.Detector({r: fk.Cylinder(r, PIXELS) for r in (100, 50)})
    truth = detector.simulate(5.0, phi=-np.pi / 2, vertex=(30, 500, 0), seed=1)
    assert truth.hits["surface"].tolist() == [100, 50, 50, 100]
    expected = [np.sqrt(100**2 - 30**2), 40, -40, -np.sqrt(100**2 - 30**2)]
    assert_allclose(fk.KalmanTrack(detector, truth.hits).positions[:, 1], expected, atol=0.1)


@pytest.mark.parametrize("stereo", [(0, 0.03), (0.05, -0.05)])
@pytest.mark.parametrize("missing", [[6, 7], [0, 5]])
def test_stereo_strips_with_holes_are_fitted(stereo, missing):
    radii = (260, 340, 420, 500)
    layers = [fk.Cylinder(r + k, 0.02, SCATTERER, stereo=stereo[k]) for r in radii for k in (0, 1)]
    detector = fk.Detector(layers, (0, 0, 2))
    truth = simulate_sample(detector, 500, (0.8, 8), (-3, 3), (0.6, 2.5))
    truth.hits[:, missing] = np.nan
    tracks = fk.fit_tracks(detector, truth.hits, MUON_MASS)
    assert tracks.valid.all()
    assert_allclose(compute_pulls(tracks.perigee, truth.perigee).std(axis=0), 1, atol=0.12)


@pytest.mark.parametrize("stereo", [0, 0.4, np.pi / 2])
def test_single_view_matches_line_fit(stereo):
    z = np.array([0.0, 80, 150, 310, 400])
    values = -2 + 0.2 * z + np.random.default_rng(3).normal(0, 0.05, 5)
    detector = fk.Detector([fk.Plane((0, 0, k), (1, 0, 0), (0, 1, 0), 0.05, stereo=stereo) for k in z])
    track = fk.KalmanTrack(detector, np.column_stack([values, np.full(5, np.nan)]))
    residuals = values - np.polyval(np.polyfit(z, values, 1), z)
    assert_allclose(track.residuals.values[:, 0], residuals, atol=1e-5)
    assert (track.chi2, track.ndf) == (pytest.approx(np.sum(residuals**2) / 0.05**2, rel=1e-4), 3)
    leverage = 1 / 5 + (z - z.mean()) ** 2 / (5 * z.var())
    assert_allclose(track.residuals.errors[:, 0], 0.05 * np.sqrt(1 - leverage), rtol=1e-4)


@pytest.mark.parametrize("strength", [0, 1])
def test_single_view_with_scattering_is_invariant_under_rotation_about_the_beam(strength):
    def build_detector(angle):
        frame = (0, 1, 0), (0, 0, 1), 0.01, fk.Material(0.3, 93.7)
        field = strength * np.array([0, -np.sin(angle), np.cos(angle)])
        return fk.Detector([fk.Plane((x, 0, 0), *frame, stereo=angle) for x in range(50, 400, 50)], field)

    hits = build_detector(0).simulate(2.0, np.linspace(-0.2, 0.2, 30), seed=1).hits
    options = {} if strength else {"momentum": 2}
    expected, rotated = (fk.fit_tracks(build_detector(angle), hits, **options) for angle in (0, 0.7))
    assert rotated.valid.all()
    assert_allclose(rotated.chi2, expected.chi2, rtol=1e-4)
    assert_allclose(rotated.residuals.values, expected.residuals.values, atol=1e-6)


def test_axial_strips_measure_transverse_momentum_only():
    detector = fk.Detector([fk.Cylinder(r, 0.02) for r in (100, 200, 300, 400, 500)], (0, 0, 2))
    truth = simulate_sample(detector, 800, (1, 5), (-3, 3), (0.7, 2.4))
    tracks = fk.fit_tracks(detector, truth.hits)
    assert tracks.valid.all() and (tracks.ndf == 2).all()
    pt = np.sin(truth.perigee[:, 3]) / np.abs(truth.perigee[:, 4])
    assert np.std((tracks.pt.value - pt) / tracks.pt.error) == pytest.approx(1, abs=0.08)
    assert np.std(compute_pulls(tracks.perigee, truth.perigee)[:, 0]) == pytest.approx(1, abs=0.08)
    assert np.isnan(tracks.momentum.value).all() and np.isnan(tracks.perigee["qop"].value).all()
    assert_allclose(tracks.projected_momentum.value, tracks.pt.value)
    assert (tracks.charge == np.sign(truth.perigee[:, 4])).all()
