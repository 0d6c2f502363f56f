"""200 muons that ACTS simulated and fitted in the modules of its generic detector."""

import types

import numpy as np
import pandas as pd
import pytest
from detectors import MUON_MASS
from numpy.testing import assert_allclose

import fitkit as fk

NAMES = ["d0", "z0", "phi", "theta", "qop"]


def build_surface(row):
    material = fk.Material(row.thickness, row.radiation_length)
    if row.kind == "cylinder":
        return fk.Cylinder(row.radius, material=material, half_length=row.half_v)
    if row.kind == "disc":
        return fk.Disc(row.z, row.inner_radius, row.outer_radius, material=material)
    frame = (row.x, row.y, row.z), (row.u_x, row.u_y, row.u_z), (row.v_x, row.v_y, row.v_z)
    half_lengths = row.half_u_low, row.half_u_high, row.half_v
    return fk.Plane(*frame, (row.resolution_loc0, row.resolution_loc1), material, half_lengths=half_lengths)


def read_covariances(table):
    matrices, (i, j) = np.zeros((len(table), 5, 5)), np.triu_indices(5)
    matrices[:, i, j] = matrices[:, j, i] = table.filter(like="cov_").to_numpy()
    return matrices


def read_sample(directory):
    names = "surfaces", "crossings", "seeds", "tracks"
    tables = {name: pd.read_csv(directory / f"{name}.csv") for name in names}
    surfaces = {row.surface: build_surface(row) for row in tables["surfaces"].itertuples()}
    return types.SimpleNamespace(detector=fk.Detector(surfaces, field=(0, 0, 2)), **tables)


@pytest.fixture(scope="module")
def acts(reference):
    return read_sample(reference / "modules")


def test_single_pass_matches_acts_from_same_seeds(acts):
    table = acts.crossings[acts.crossings["loc0"].notna().groupby(acts.crossings["track"]).cummax()]
    prior = acts.seeds[["loc0", "loc1", *NAMES[2:]]].to_numpy(), read_covariances(acts.seeds)
    tracks = fk.fit_tracks(acts.detector, table, MUON_MASS, prior=prior, iterate=False)
    assert tracks.valid.all()
    is_module, errors = table["err_loc0"].notna(), table[["err_loc0", "err_loc1"]].to_numpy()
    shifts = (tracks.smoothed.values[:, :2] - table[["smoothed_loc0", "smoothed_loc1"]].to_numpy()) / errors
    assert_allclose(shifts[is_module], 0, atol=0.02)
    assert_allclose(tracks.smoothed.errors[is_module, :2], errors[is_module], rtol=0.003)
    errors = np.sqrt(np.diagonal(read_covariances(acts.tracks), 0, 1, 2))
    assert_allclose((tracks.perigee.values - acts.tracks[NAMES].to_numpy()) / errors, 0, atol=0.01)
    assert_allclose(tracks.perigee.errors, errors, rtol=0.005)
    assert_allclose(tracks.chi2, acts.tracks["chi2"], atol=0.05)


def test_iterated_fit_matches_truth(acts):
    tracks = fk.fit_tracks(acts.detector, acts.crossings, MUON_MASS)
    assert tracks.valid.all() and (tracks.ndf == 2 * acts.tracks["hit_count"] - 5).all()
    pulls = (tracks.perigee.values - acts.tracks.filter(like="true_").to_numpy()) / tracks.perigee.errors
    assert_allclose(pulls.std(axis=0), 1, atol=0.15)
    assert tracks.chi2.sum() / tracks.ndf.sum() == pytest.approx(1, abs=0.02)


def test_navigation_finds_modules_that_acts_crossed(acts):
    d0, z0, phi, theta, qop = acts.tracks.filter(like="true_").to_numpy().T
    vertex = np.column_stack([-d0 * np.sin(phi), d0 * np.cos(phi), z0])
    table = acts.detector.simulate(1 / abs(qop), phi, theta, charge=np.sign(qop), vertex=vertex, seed=1).hits
    expected = acts.crossings.dropna(subset="loc0")
    expected = set(zip(expected["track"], expected["surface"], strict=True))
    # The two simulations scatter differently, so they differ near the edges of the modules.
    assert len(expected & set(zip(table["track"], table["surface"], strict=True))) > 0.95 * len(expected)
