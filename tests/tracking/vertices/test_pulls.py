"""Pulls of vertices and decays from simulated hits. With 1,000 decays a width is known to 2%."""

import numpy as np
import pytest
from decays import (
    D0,
    K0S,
    KAON,
    PION,
    SPEED_OF_LIGHT,
    build_barrel,
    compute_pull_width,
    convert_to_angles,
    decay_isotropically,
    draw_momenta,
    measure_tracks,
    simulate_decays,
)

import fitkit as fk

COUNT = 1000
UNIT_WIDTH = pytest.approx(1, abs=0.1)


def assert_position_pulls(vertices, positions, min_valid_fraction=0.98):
    assert vertices.valid.mean() >= min_valid_fraction
    for name, truth in zip("xyz", positions.T, strict=True):
        assert compute_pull_width(vertices[name], truth, vertices.valid) == UNIT_WIDTH
    assert np.nansum(vertices.chi2) / vertices.ndf.sum() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("mass", "daughter_masses", "max_time"),
    [(K0S, (PION, PION), 45), (D0, (KAON, PION), 2)],
    ids=["K0S", "D0"],
)
def test_decay_pulls_have_unit_width(mass, daughter_masses, max_time):
    rng = np.random.default_rng(1)
    momenta, origins = draw_momenta(rng, COUNT, 1, 4), rng.normal(0, [0.02, 0.02, 30], (COUNT, 3))
    times = rng.uniform(0, max_time, COUNT)
    decays = simulate_decays(rng, build_barrel(), momenta, origins, mass, daughter_masses, times)
    origin = rng.normal(origins, 0.02), 0.02**2 * np.eye(3)
    for constraints in ({}, {"parent_mass": mass, "pointing": True}):
        vertices = fk.fit_vertices(decays.tracks, origin=origin, **constraints)
        assert_position_pulls(vertices, decays.positions)
        expected = {"decay_time": times, "decay_length": np.linalg.norm(decays.positions - origins, axis=1)}
        expected |= {"momentum": np.linalg.norm(momenta, axis=1), "pt": np.hypot(*momenta.T[:2])}
        for name, truth in (expected if constraints else expected | {"mass": mass}).items():
            assert compute_pull_width(getattr(vertices, name), truth, vertices.valid) == UNIT_WIDTH, name


@pytest.mark.parametrize("has_mass_constraint", [False, True])
def test_neutral_and_charged_parents_are_inputs_of_next_vertex(has_mass_constraint):
    """B0 → D+ π-, with D+ → K0S π+ and K0S → π+ π-."""
    rng, detector, b_mass, d_mass = np.random.default_rng(2), build_barrel(), 5.2797, 1.86966
    b_momenta, b_times = draw_momenta(rng, COUNT, 4, 10), rng.exponential(1.5, COUNT)
    b_positions = b_momenta * (SPEED_OF_LIGHT * b_times / b_mass)[:, None]
    d_momenta, b_pions = decay_isotropically(rng, b_momenta, b_mass, d_mass, PION)
    # The D+ is deflected by less than 1e-4 rad, which is far below the resolution.
    d_positions = b_positions + d_momenta * (SPEED_OF_LIGHT * rng.uniform(0, 0.3, COUNT) / d_mass)[:, None]
    k_momenta, d_pions = decay_isotropically(rng, d_momenta, d_mass, K0S, PION)
    # The K0S decays inside the first layer, so that no track crosses a layer twice.
    k_times = rng.uniform(10, 30, COUNT) * K0S / SPEED_OF_LIGHT / np.linalg.norm(k_momenta, axis=1)
    pions = simulate_decays(rng, detector, k_momenta, d_positions, K0S, (PION, PION), k_times).tracks
    kaons = fk.fit_vertices(pions, parent_mass=K0S if has_mass_constraint else None)
    assert np.nanmax(np.abs(kaons.charge)) == 0
    d_mesons = fk.fit_vertices([kaons, measure_tracks(rng, detector, d_pions, d_positions, PION, 1)])
    assert_position_pulls(d_mesons, d_positions, 0.95)
    assert compute_pull_width(d_mesons.mass, d_mass, d_mesons.valid) == UNIT_WIDTH
    bachelors = measure_tracks(rng, detector, b_pions, b_positions, PION, -1)
    b_mesons = fk.fit_vertices([bachelors, d_mesons], origin=(0, 0, 0))
    assert_position_pulls(b_mesons, b_positions, 0.95)
    assert compute_pull_width(b_mesons.mass, b_mass, b_mesons.valid) == UNIT_WIDTH
    assert compute_pull_width(b_mesons.decay_time, b_times, b_mesons.valid) == UNIT_WIDTH


@pytest.mark.parametrize("displacement", [0, 10])
def test_adaptive_fit_rejects_displaced_tracks(displacement):
    rng, count = np.random.default_rng(3), 500
    positions = rng.normal(0, [0.02 + displacement / 2, 0.02, 30], (count, 3))
    identifiers, is_outlier = np.repeat(np.arange(count), 12), np.tile(np.arange(12) < 3, count)
    starts = positions[identifiers] + is_outlier[:, None] * rng.normal(0, 2, (len(identifiers), 3))
    charges = rng.choice([-1, 1], len(starts))
    tracks = measure_tracks(rng, build_barrel(), draw_momenta(rng, len(starts)), starts, PION, charges)
    vertices = fk.fit_vertices(tracks, identifiers, outlier_chi2=9)
    assert vertices.valid.all()
    for name, truth in zip("xyz", positions.T, strict=True):
        assert compute_pull_width(vertices[name], truth, vertices.valid) == UNIT_WIDTH
    assert vertices.weights[is_outlier].mean() < 0.01
    assert vertices.weights[~is_outlier].mean() > 0.9
    assert np.allclose(vertices.weights, 1 / (1 + np.exp(np.minimum(vertices.track_chi2 - 9, 200) / 2)))
    assert compute_pull_width(fk.fit_vertices(tracks, identifiers)["z"], positions[:, 2], vertices.valid) > 5


@pytest.mark.parametrize(
    "field", [(0.3, -0.4, 1.5), lambda x, y, z: (0, 0, 2 - 1e-3 * x)], ids=["tilted", "non-uniform"]
)
def test_pulls_in_general_field(field):
    rng = np.random.default_rng(4)
    momenta, times = draw_momenta(rng, COUNT, 2, 4), rng.uniform(0, 20, COUNT)
    decays = simulate_decays(rng, build_barrel(field=field), momenta, 0, K0S, (PION, PION), times)
    vertices = fk.fit_vertices(decays.tracks, origin=(0, 0, 0))
    assert_position_pulls(vertices, decays.positions)
    assert compute_pull_width(vertices.mass, K0S, vertices.valid) == UNIT_WIDTH
    assert compute_pull_width(vertices.decay_time, times, vertices.valid) == UNIT_WIDTH


@pytest.mark.parametrize("momentum", [None, 3.0])
def test_pulls_without_field(momentum):
    rng = np.random.default_rng(5)
    planes = [fk.Plane((0, 0, z), (1, 0, 0), (0, 1, 0), (0.01, 0.01)) for z in (100, 150, 200, 300)]
    telescope, positions = fk.Detector(planes), rng.normal(0, [2, 2, 10], (COUNT, 3))
    angles = rng.uniform([-np.pi, 0.05], [np.pi, 0.4], (3 * COUNT, 2)).T
    hits = telescope.simulate(3.0, *angles, vertex=np.repeat(positions, 3, axis=0), seed=rng).hits
    tracks = fk.fit_tracks(telescope, hits, momentum=momentum)
    vertices = fk.fit_vertices(tracks.perigee, np.arange(3 * COUNT) // 3, field=None)
    assert_position_pulls(vertices, positions, 1)
    assert np.allclose(vertices.momenta["qop"].value, 1 / (momentum or np.nan), equal_nan=True)
    assert np.isfinite(vertices.mass.value).all() == ("mass" in vertices.to_pandas()) == bool(momentum)


@pytest.mark.parametrize("is_table", [False, True])
def test_material_upstream_of_vertex_is_removed(is_table):
    """The track fit treats the beam pipe and the first layer as holes, though the decay may follow."""
    rng = np.random.default_rng(6)
    layers = [fk.Cylinder(20, material=fk.Material.beryllium(0.8)), *build_barrel().layers]
    detector, momenta = fk.Detector(layers, (0, 0, 2)), draw_momenta(rng, COUNT, 2, 4)
    positions = momenta * (rng.uniform(10, 65, COUNT) / np.hypot(*momenta.T[:2]))[:, None]
    daughters = np.concatenate(decay_isotropically(rng, momenta, K0S, PION, PION))
    charges, identifiers = np.repeat([1, -1], COUNT), np.tile(np.arange(COUNT), 2)
    hits = detector.simulate(
        *convert_to_angles(daughters), charge=charges, vertex=positions[identifiers], seed=rng
    ).hits
    if is_table:
        surface, track = np.indices((len(layers), 2 * COUNT)).reshape(2, -1)
        hits = {
            "track": track,
            "surface": surface,
            "loc0": hits[track, surface, 0],
            "loc1": hits[track, surface, 1],
        }
    tracks = fk.fit_tracks(detector, hits)
    vertices = fk.fit_vertices(tracks, identifiers)
    assert_position_pulls(vertices, positions)
    assert compute_pull_width(vertices.mass, K0S, vertices.valid) == UNIT_WIDTH
    index = np.hypot(*positions.T[:2]).argmax().item()
    single = fk.fit_vertices([tracks[index], tracks[index + COUNT]])
    assert np.allclose(single.errors[0], vertices.errors[index], rtol=1e-3, atol=0)


def test_selected_perigees_exclude_material_upstream_of_the_decay(tmp_path):
    rng, detector = np.random.default_rng(8), fk.Detector(build_barrel().layers, (0, 0, 2))
    momenta = draw_momenta(rng, COUNT, 2, 4)
    positions = momenta * (rng.uniform(42, 60, COUNT) / np.hypot(*momenta.T[:2]))[:, None]
    daughters = np.concatenate(decay_isotropically(rng, momenta, K0S, PION, PION))
    hits = detector.simulate(
        *convert_to_angles(daughters), charge=np.repeat([1, -1], COUNT), vertex=np.tile(positions, (2, 1)),
        seed=rng,
    ).hits  # fmt: skip
    hits[:, 0] = np.nan
    perigees = fk.fit_tracks(detector, hits).perigee
    vertices = fk.fit_vertices([perigees[:COUNT], perigees[COUNT:]], field=(0, 0, 2))
    assert_position_pulls(vertices, positions, 0.95)
    fk.save(tmp_path / "perigees.json", perigees=perigees[:3])
    np.testing.assert_array_equal(fk.load(tmp_path / "perigees.json")["perigees"].values, perigees.values[:3])
