"""Photon conversions, whose tracks are parallel at the vertex."""

import numpy as np
import pytest
from decays import FIELD, build_barrel, compute_perigee, compute_pull_width

import fitkit as fk

ELECTRON_MASS = 0.000511
ERRORS = np.array([0.05, 0.1, 1e-3, 1e-3, 5e-3])


def simulate_conversions(count, seed):
    """Return the smeared perigees of both tracks, the vertices, and the photons' φ and momenta."""
    rng = np.random.default_rng(seed)
    phi, theta, length = rng.uniform((-np.pi, 0.8, 30), (np.pi, 2.3, 120), (count, 3)).T
    positions = length * np.array([np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)])
    momenta = rng.uniform(0.5, 3, (2, count))
    perigees = [
        compute_perigee(positions, phi, theta, q / p)[0].T for q, p in zip((1, -1), momenta, strict=True)
    ]
    return (
        [(rng.normal(x, ERRORS), np.diag(ERRORS**2)) for x in perigees],
        positions,
        phi,
        momenta.sum(axis=0),
    )


@pytest.mark.parametrize("pointing", [False, True])
def test_collinear_fit_has_unit_pulls(pointing):
    tracks, positions, phi, momenta = simulate_conversions(1000, seed=1)
    vertices = fk.fit_vertices(
        tracks, field=FIELD, mass=ELECTRON_MASS, collinear=True, origin=(0, 0, 0), pointing=pointing
    )
    assert vertices.valid.all()
    assert (vertices.ndf == 3 + 2 * pointing).all()
    assert vertices.chi2.sum() / vertices.ndf.sum() == pytest.approx(1, abs=0.1)
    pairs = [*zip((vertices[name] for name in "xyz"), positions, strict=True), (vertices.momentum, momenta)]
    for estimates, truth in [*pairs, (vertices.momenta[:1000]["phi"], phi)]:
        assert compute_pull_width(estimates, truth, np.abs(phi) < 3.1) == pytest.approx(1, abs=0.1)
    estimate = vertices[0]
    assert estimate.values["phi_0"] == pytest.approx(estimate.values["phi_1"], abs=1e-12)
    assert estimate.covariance["theta_0", "theta_1"] == pytest.approx(
        vertices.momenta.errors[0, 1] ** 2, rel=1e-3
    )


def test_two_compatible_crossings_make_a_vertex_invalid():
    tracks, positions, *_ = simulate_conversions(1000, seed=4)
    vertices = fk.fit_vertices(tracks, field=FIELD, mass=ELECTRON_MASS)
    assert sum("both crossings fit" in reason for reason in vertices.reason) > 100
    assert all(
        "collinear=True" in reason or "parallel" in reason for reason in vertices.reason[~vertices.valid]
    )
    assert compute_pull_width(vertices["x"], positions[0], vertices.valid) < 1.1


def test_vertex_fit_uses_the_moments_of_a_radiating_electron():
    """A hard loss in the second layer with a hit is far outside a Gaussian of the same variance."""
    detector, positions = fk.Detector(build_barrel().layers, FIELD), np.array([50.0, 0, 0])
    truth = detector.simulate(np.full(600, 2.0), vertex=positions, mass=ELECTRON_MASS, seed=5)
    retained = truth.states[:, 2, 4] / truth.states[:, 3, 4]
    hits = truth.hits[(retained > 0.15) & (retained < 0.6)][:1]
    partner = detector.simulate([2.0], charge=-1, vertex=positions, mass=ELECTRON_MASS, seed=6).hits
    tracks = fk.fit_tracks(detector, np.concatenate([hits, partner]), ELECTRON_MASS)
    vertex = fk.fit_vertices(tracks, collinear=True)
    assert (np.abs(vertex.values - positions) < 3 * vertex.errors).all()
    assert abs(vertex.momentum.value[0] - 4) < 3 * vertex.momentum.error[0]


def test_collinear_fit_is_saved(tmp_path):
    vertices = fk.fit_vertices(simulate_conversions(3, seed=2)[0], field=FIELD, collinear=True)
    fk.save(tmp_path / "vertices.json", vertices=vertices)
    np.testing.assert_allclose(fk.load(tmp_path / "vertices.json")["vertices"].errors, vertices.errors)


def test_collinear_fit_requires_two_tracks():
    tracks = simulate_conversions(3, seed=3)[0]
    with pytest.raises(fk.InputError, match=r"two tracks per vertex.*\[3\]"):
        fk.fit_vertices(tracks[0], field=FIELD, collinear=True)
