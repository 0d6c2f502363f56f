"""Detectors from mappings, flat hit tables, hit covariances, and a mass and a charge per track."""

import pickle

import numpy as np
import pandas as pd
import pytest
from detectors import MUON_MASS, SCATTERER, build_telescope, compute_pulls, simulate_sample
from numpy.testing import assert_allclose

import fitkit as fk


def build_modules(get_identifier=lambda k: 2**63 + 7 * k):
    """Build five barrel layers of overlapping, tilted modules."""
    surfaces = []
    for radius in (40, 80, 130, 190, 260):
        for phi in np.linspace(-np.pi, np.pi, 12, endpoint=False):
            for k, z in enumerate((-120, 0, 120)):
                center = (radius + 2 * k) * np.cos(phi), (radius + 2 * k) * np.sin(phi), z
                u, half_lengths = (-np.sin(phi + 0.15), np.cos(phi + 0.15), 0), (0.3 * radius, 62)
                surfaces.append(
                    fk.Plane(center, u, (0, 0, 1), (0.01, 0.05), SCATTERER, half_lengths=half_lengths)
                )
    surfaces.append(fk.Cylinder(20, material=SCATTERER, half_length=500))
    return fk.Detector({get_identifier(k): surface for k, surface in enumerate(surfaces)}, (0, 0, 2))


DETECTOR = build_modules()
TRUTH = simulate_sample(DETECTOR, 600, (0.5, 5), (-3, 3), (1.1, 2.0), efficiency=0.98)
TABLE = pd.DataFrame({name: TRUTH.hits[name] for name in TRUTH.hits})
SMALL = TABLE[TABLE["track"] < 6]


@pytest.fixture(scope="module")
def tracks():
    return fk.fit_tracks(DETECTOR, TRUTH.hits, MUON_MASS)


def test_module_tracks_have_unit_pulls(tracks):
    assert tracks.valid.mean() > 0.995 and TABLE.groupby("track").size().nunique() > 2
    assert_allclose(np.nanstd(compute_pulls(tracks.perigee, TRUTH.perigee), axis=0), 1, atol=0.1)
    assert_allclose(np.nanstd(compute_pulls(tracks.smoothed, TRUTH.states), axis=0), 1, atol=0.1)
    assert_allclose(np.nanstd(tracks.unbiased_residuals.pulls, axis=0), 1, atol=0.06)


@pytest.mark.parametrize("index", [0, 311])
def test_table_track_equals_fit_through_list_of_its_surfaces(tracks, index):
    rows = TABLE[TABLE["track"] == index]
    detector = fk.Detector([DETECTOR[identifier] for identifier in rows["surface"]], DETECTOR.field)
    expected = fk.KalmanTrack(detector, rows[["loc0", "loc1"]].to_numpy(), MUON_MASS)
    for track in (tracks[index], fk.KalmanTrack(DETECTOR, rows.drop(columns="track"), MUON_MASS)):
        assert_allclose(track.smoothed.values, expected.smoothed.values, atol=1e-7)
        assert_allclose(track.positions, expected.positions, atol=1e-6)
        assert (track.chi2, track.ndf) == (pytest.approx(expected.chi2), expected.ndf)
    assert_allclose(tracks.smoothed.covariance[rows.index], expected.smoothed.covariance, atol=1e-10)
    for surface in (fk.Cylinder(100), fk.Cylinder(400)):
        actual = tracks[index : index + 3].extrapolate(surface)
        assert_allclose(actual.errors[0], expected.extrapolate(surface).covariance.errors, rtol=1e-5)


def test_results_follow_rows_of_interleaved_table(tracks):
    table = SMALL.iloc[np.argsort(SMALL.groupby("track").cumcount(), kind="stable")]
    fitted = fk.fit_tracks(DETECTOR, table.assign(track=[f"t{9 - k:.0f}" for k in table["track"]]), MUON_MASS)
    assert fitted.identifiers.tolist() == [f"t{k}" for k in range(4, 10)]
    assert_allclose(fitted.chi2, tracks.chi2[5::-1])
    assert_allclose(fitted.smoothed.values, tracks.smoothed.values[table.index], atol=1e-7)
    assert (DETECTOR.identifiers[fitted.surface_indices] == table["surface"]).all()
    assert (fitted.track_indices == 5 - table["track"]).all()


def test_rows_out_of_crossing_order_are_sorted(tracks):
    table = SMALL.sort_values("surface")  # which lists the beam pipe last
    fitted = fk.fit_tracks(DETECTOR, table, MUON_MASS)
    assert_allclose(fitted.perigee.errors, tracks.perigee.errors[:6], rtol=1e-3)
    assert_allclose(fitted.smoothed.values, tracks.smoothed.values[table.index], atol=1e-4)


def test_prior_on_later_layer_is_reported_as_out_of_order():
    detector = build_telescope()
    truth, order = detector.simulate(2.0, seed=1), [3, 0, 1, 2, 4, 5]
    table = {"surface": order, "loc0": truth.hits[order, 0], "loc1": truth.hits[order, 1]}
    with pytest.raises(fk.FitError, match="runs backward"):
        fk.KalmanTrack(detector, table, prior=(truth.states[3], 1e-2 * np.eye(5)))


def test_outlier_is_flagged_in_its_table_row():
    table, row = SMALL.copy(), SMALL.index[SMALL["track"] == 2][3]
    table.loc[row, "loc1"] += 3
    fitted = fk.fit_tracks(DETECTOR, table, MUON_MASS, outlier_chi2=25)
    assert np.flatnonzero(fitted.outliers).tolist() == [row]
    frame = fitted.to_pandas()
    assert frame["outlier_count"].tolist() == [0, 0, 1, 0, 0, 0] and frame.index.name == "track"
    assert (frame["ndf"] == 2 * frame["hit_count"] - 5).all()
    assert_allclose(frame[["d0_error", "pt"]].T, [fitted.perigee.errors[:, 0], fitted.pt.value])


def test_empty_and_invalid_tracks_of_table():
    assert len(fk.fit_tracks(DETECTOR, SMALL[:0]).to_pandas()) == 0
    fitted = fk.fit_tracks(DETECTOR, SMALL[: SMALL["track"].searchsorted(1) + 2])
    assert fitted.valid.tolist() == [True, False] and "too few hits" in fitted.reason[1]


def test_hit_covariance_equals_rotated_resolutions():
    angles, sigmas = np.linspace(-1, 1, 10), np.array([0.01, 0.2])
    frames = [((50 * k + 50, 0, 0), (0, 0, -1), (0, 1, 0)) for k in range(10)]
    layers = [fk.Plane(*frame, sigmas, SCATTERER, stereo=a) for frame, a in zip(frames, angles, strict=True)]
    hits = simulate_sample(fk.Detector(layers, (0, 0, 1)), 5).hits
    expected = fk.fit_tracks(fk.Detector(layers, (0, 0, 1)), hits)
    rotations = np.array([[[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]] for a in angles])
    covariance = rotations * sigmas**2 @ rotations.mT
    tracks = fk.fit_tracks(build_telescope(), np.matvec(rotations, hits), covariance=covariance)
    assert_allclose(tracks.chi2, expected.chi2, rtol=1e-6)
    assert_allclose(tracks.perigee.errors, expected.perigee.errors, rtol=1e-6)
    covariance[3] = [[1, 2], [2, 1]]
    assert not fk.fit_tracks(build_telescope(), hits, covariance=covariance).valid.any()


def test_mass_and_charge_per_track_equal_separate_fits():
    detector = build_telescope(material=fk.Material.silicon(1.0))
    mass, charge = np.array([0.14, 0.938, 3.727]), np.array([1, -1, 2])
    truth = detector.simulate([0.5, 0.7, 3.0], charge=charge, mass=mass, seed=1)
    tracks = fk.fit_tracks(detector, truth.hits, mass, charge=abs(charge))
    assert tracks.charge.tolist() == [1, -1, 2] and tracks[2].mass == 3.727
    assert_allclose(tracks.momentum.value, [0.5, 0.7, 3.0], rtol=0.1)
    for k in range(3):
        track = fk.KalmanTrack(detector, truth.hits[k], mass[k], charge=charge[k])
        assert_allclose(tracks.smoothed.errors[k], track.smoothed.errors, rtol=1e-6)


def test_material_effects_scale_with_charge():
    detector = build_telescope(None, fk.Material.silicon(0.1), xs=(0, 10))
    states = [
        detector.simulate(np.full(20_000, 2.0), charge=z, mass=3.727, seed=1).states[:, 1] for z in (1, 2)
    ]
    losses = [np.hypot(2, 3.727) - np.hypot(z / x[0, 4], 3.727) for z, x in enumerate(states, 1)]
    assert losses[1] / losses[0] == pytest.approx(4, rel=1e-6)
    t = np.sqrt(0.1 / 93.7) * np.hypot(1, 3.727 / 2)
    assert states[1][:, 3].std() == pytest.approx(0.0136 * t * (1 + 0.076 * np.log(2 * t)), rel=0.015)


def test_table_fit_is_saved_and_pickled(tmp_path):
    table = SMALL.assign(m=0.1 + 0.1 * SMALL["track"])
    covariance = np.tile([[1e-4, 2e-4], [2e-4, 25e-4]], (len(table), 1, 1))
    tracks = fk.fit_tracks(DETECTOR, table, "m", charge=2, covariance=covariance)
    assert_allclose(tracks.mass, 0.1 + 0.1 * np.arange(6))
    endcap = fk.Detector({"disc": fk.Disc(500, 20, 90, 0.1, SCATTERER)})
    objects = {"tracks": tracks[[4, 0, 2]], "track": tracks[1], "truth": TRUTH, "endcap": endcap}
    fk.save(tmp_path / "tracks.json", **objects)
    for loaded in (fk.load(tmp_path / "tracks.json"), pickle.loads(pickle.dumps(objects))):
        assert loaded["tracks"].identifiers.tolist() == [4, 0, 2]
        assert repr(loaded["endcap"]) == repr(endcap) and repr(loaded["track"].detector) == repr(DETECTOR)
        assert (loaded["truth"].hits["surface"] == TABLE["surface"]).all()
        for name in ("tracks", "track"):
            assert_allclose(loaded[name].filtered.errors, objects[name].filtered.errors, rtol=1e-6)
            assert_allclose(loaded[name].pt.value, objects[name].pt.value, rtol=1e-9)


def test_plot_draws_hits_of_table(tracks):
    from matplotlib import pyplot

    axes = fk.plot(tracks[:3], view="xy")
    expected = tracks[:3].hit_positions
    assert_allclose(axes.containers[0][0].get_xydata(), expected[np.isfinite(expected[:, 0]), :2])
    assert len(fk.plot(tracks[0])) == 3
    pyplot.close("all")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fk.fit_tracks(DETECTOR, SMALL.assign(surface=3)), "no surface 3, which row 0"),
        (lambda: fk.fit_tracks(DETECTOR, SMALL.astype({"surface": float})), "exact integers"),
        (lambda: fk.fit_tracks(DETECTOR, SMALL.assign(track=np.nan)), "track identifiers.*row 0"),
        (lambda: fk.fit_tracks(DETECTOR, SMALL.drop(columns="loc1")), "no column 'loc1'"),
        (lambda: fk.fit_tracks(DETECTOR, np.zeros((3, len(DETECTOR), 2))), "columns track, surface"),
        (lambda: fk.fit_tracks(DETECTOR, SMALL, mass="loc0"), "one value per track"),
        (lambda: fk.fit_tracks(DETECTOR, SMALL, mass=[0.1, 0.2]), r"one per track \(6\)"),
        (lambda: fk.fit_tracks(DETECTOR, SMALL, errors=1, covariance=np.eye(2)), "only one"),
        (lambda: fk.fit_tracks(DETECTOR, SMALL, covariance=np.eye(3)), r"needs \(2, 2\)"),
        (lambda: fk.KalmanTrack(DETECTOR, SMALL), "has 6 tracks"),
        (lambda: fk.Detector({1: fk.Cylinder(9), "a": fk.Cylinder(10)}), "all integers or all strings"),
        (lambda: fk.Disc(0, 50, 20), "must be below"),
        (lambda: fk.Plane((0, 0, 0), (1, 0, 0), (0, 1, 0), half_lengths=5), "half_lengths"),
    ],
)
def test_tables_reject_invalid_input(call, message):
    with pytest.raises(fk.InputError, match=message):
        call()


def test_duplicate_row_makes_its_track_invalid():
    layers = {radius: fk.Cylinder(radius, (0.01, 0.05)) for radius in (40, 80, 160, 320)}
    detector = fk.Detector(layers, field=(0, 0, 2))
    hits = detector.simulate([1.0, 2.0], seed=1).hits
    tracks = fk.fit_tracks(detector, {name: hits[name][[*range(8), 5]] for name in hits})
    assert tracks.valid.tolist() == [True, False]
    assert "duplicate rows" in tracks.reason[1]
