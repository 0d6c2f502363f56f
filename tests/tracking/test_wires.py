import itertools

import numpy as np
import pytest

import fitkit as fk

SIGMA = 0.15


def build_chamber(stereo_angles=(0, 0.07, -0.07, 0)):
    """Build a sector of a drift chamber, with three layers per stereo angle."""
    wires, gas = {}, fk.Material(16, 3e5)
    for layer, stereo in enumerate(np.repeat(stereo_angles, 3)):
        radius = 200 + 25 * layer
        for cell in range(-12, 13):
            phi = (cell + 0.5 * (layer % 2)) * 16 / radius
            center = radius * np.cos(phi), radius * np.sin(phi), 0
            direction = -stereo * np.sin(phi), stereo * np.cos(phi), 1
            wires[100 * layer + cell] = fk.Wire(center, direction, SIGMA, gas, cell_radius=8, half_length=400)
    return fk.Detector(wires, field=(0, 0, 1))


def simulate_sector(detector, count, seed):
    rng = np.random.default_rng(seed)
    directions = rng.uniform(-0.2, 0.2, count), rng.uniform(1.1, 2, count)
    return detector.simulate(
        rng.uniform(1, 3, count), *directions, charge=rng.choice([-1, 1], count), seed=rng
    )


def test_simulated_radius_is_the_distance_between_skew_lines():
    center, direction, vertex = np.array([100, 14, 3.0]), np.array([0.1, 0.3, 1]), np.array([1.0, 2, 3])
    detector = fk.Detector([fk.Wire(center, direction, 1e-9)])
    truth = detector.simulate(1.0, phi=0.1, theta=1.3, vertex=vertex, seed=1)
    normal = np.cross(direction, [np.sin(1.3) * np.cos(0.1), np.sin(1.3) * np.sin(0.1), np.cos(1.3)])
    expected = (vertex - center) @ normal / np.linalg.norm(normal)
    assert expected < -1
    assert truth.states[0, 0] == pytest.approx(expected)
    assert truth.hits[0, 0] == pytest.approx(-expected)


def test_sides_match_exhaustive_search_of_straight_lines():
    x, y = np.arange(8) * 20.0 + 20, np.array([3, -4, 5, 2, -1, -6, 4, 0.5])
    detector = fk.Detector([fk.Wire((a, b, 0), (0, 0, 1), 0.3) for a, b in zip(x, y, strict=True)])
    rng = np.random.default_rng(1)
    vertices = rng.normal(0, (0, 3, 0), (60, 3))
    hits = detector.simulate(1.0, rng.normal(0, 0.005, 60), vertex=vertices, seed=rng).hits
    signs, lines = np.array(list(itertools.product([-1, 1], repeat=8))), np.vander(x, 2)
    offsets, inverse = signs * hits[:, None, :, 0], np.linalg.pinv(lines)
    secants = np.hypot(1, (y + offsets) @ inverse[0])[..., None]  # a radius is perpendicular to the line
    residuals = (y + secants * offsets) @ (np.eye(8) - lines @ inverse) / secants
    expected = np.sum((residuals / 0.3) ** 2, axis=2).min(axis=1)
    np.testing.assert_allclose(fk.fit_tracks(detector, hits).chi2, expected, atol=5e-3)


def test_drift_chamber_pulls_have_unit_width():
    detector = build_chamber()
    truth = simulate_sector(detector, 600, seed=2)
    tracks = fk.fit_tracks(detector, truth.hits)
    assert tracks.valid.all()
    pulls = (tracks.perigee.values - truth.perigee) / tracks.perigee.errors
    # A track with twelve hits occasionally has a second solution of lower chi-square.
    is_mirrored = (np.abs(pulls) > 5).any(axis=1)
    assert is_mirrored.mean() < 0.03
    np.testing.assert_allclose(pulls[~is_mirrored].std(axis=0), 1, atol=0.1)
    geometry, indices = detector.geometry, tracks.surface_indices
    offsets = np.cross(tracks.hit_positions - geometry.centers[indices], geometry.axes[indices, 2])
    np.testing.assert_allclose(np.linalg.norm(offsets, axis=1), truth.hits["loc0"], atol=1e-9)


def test_seed_is_not_taken_from_one_axial_superlayer():
    detector = build_chamber((0, 0.07, -0.07))
    tracks = fk.fit_tracks(detector, simulate_sector(detector, 100, seed=5).hits)
    assert tracks.valid.mean() > 0.97
    assert np.nansum(tracks.chi2) / tracks.ndf.sum() == pytest.approx(1, abs=0.25)


def test_perigee_errors_cover_distant_sides_of_stereo_wires():
    """With nine layers, other sides fit some tracks better at a polar angle that is wrong by a radian."""
    detector = build_chamber((0, 0.07, -0.07))
    truth = simulate_sector(detector, 500, seed=1)
    perigee = fk.fit_tracks(detector, truth.hits).perigee
    offsets = np.abs(perigee.values - truth.perigee)
    is_distant = offsets[:, 3] > 0.8
    assert is_distant.any()
    assert (offsets[is_distant] < 6 * perigee.errors[is_distant]).all()


def test_perigee_errors_cover_mirror_solution():
    """Wires on a line give two solutions of equal chi-square, 2 · 3 mm apart."""
    detector = fk.Detector([fk.Wire((x, 0, 0), (0, 0, 1), 0.01) for x in range(20, 200, 20)])
    track = fk.KalmanTrack(detector, np.tile([3.0, np.nan], (len(detector), 1)))
    assert abs(track.perigee.values["d0"]) == pytest.approx(3, abs=1e-3)
    assert track.perigee.errors["d0"] == pytest.approx(6 * np.sqrt(0.5), rel=1e-3)


def test_prior_selects_the_side_of_a_single_hit():
    detector = fk.Detector([fk.Wire((100, 0, 0), (0, 0, 1), 0.1)])
    for side in (-1, 1):
        prior = [side, 0, 0, np.pi / 2, 1], np.diag([1, 1, 1e-4, 1e-4, 1e-4])
        track = fk.KalmanTrack(detector, [[2.0, np.nan]], prior=prior)
        assert track.smoothed.values[0, 0] == pytest.approx(side * (1 + 1 / 1.01))


def test_outlier_radius_is_rejected():
    detector = build_chamber()
    table = simulate_sector(detector, 1, seed=3).hits
    table = {name: np.array(table[name]) for name in table}
    table["loc0"][4] += 2.5
    track = fk.KalmanTrack(detector, table, outlier_chi2=16)
    assert np.flatnonzero(track.outliers).tolist() == [4]
    assert abs(track.residuals.values[4, 0]) == pytest.approx(2.5, abs=0.6)


def test_alignment_finds_a_displaced_wire():
    detector = build_chamber()
    table = simulate_sector(fk.displace_surfaces(detector, {"v[600]": 0.3}), 300, seed=4).hits
    alignment = fk.align_detector(detector, table, free=["v"], fixed=set(detector) - {600})
    assert alignment.errors["v[600]"] < 0.06
    assert alignment.values["v[600]"] == pytest.approx(0.3, abs=3 * alignment.errors["v[600]"])


def test_wire_is_saved(tmp_path):
    wire = fk.Wire((1, 2, 3), (1, 0.2, 0), (0.1, 30), fk.Material(1, 90), cell_radius=5, half_length=70)
    fk.save(tmp_path / "wires.json", detector=fk.Detector({3: wire}))
    loaded = fk.load(tmp_path / "wires.json")["detector"][3]
    assert repr(loaded) == repr(wire)
    np.testing.assert_array_equal(loaded.axes, wire.axes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"direction": (0, 0, 0)}, "direction"),
        ({"resolution": None}, "drift"),
        ({"cell_radius": 5}, "half_length"),
    ],
)
def test_invalid_wire_raises(options, message):
    with pytest.raises(fk.InputError, match=message):
        fk.Wire(**{"center": (0, 0, 0), "direction": (0, 0, 1), "resolution": 0.1} | options)
