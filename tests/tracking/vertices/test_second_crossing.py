"""Two helices can cross beyond their hits, where the particles were not produced."""

import numpy as np
import pytest
from decays import FIELD, build_barrel, compute_perigee

import fitkit as fk

CROSSING = np.array([600.0, 0, 100])


def fit_crossing_tracks(second_start, stereo=None):
    """Fit a track that starts 400 mm before CROSSING, and one that starts `second_start` mm after it."""
    fits = []
    for charge, phi, theta, start in (1, 0.2, 1.2, -400), (-1, -0.3, 1.7, second_start):
        radius = -np.sin(theta) * charge * 2.0 / (0.299792458e-3 * FIELD[2])
        angle = phi + start * np.sin(theta) / radius
        offset = radius * (np.sin(angle) - np.sin(phi)), radius * (np.cos(phi) - np.cos(angle))
        origin = CROSSING + np.array([*offset, start * np.cos(theta)])
        resolution, angles = ((0.01, 0.01), [0] * 8) if stereo is None else (0.01, [0, stereo] * 4)
        planes = [
            fk.Plane((origin[0] + 30 * k, 0, 0), (0, 1, 0), (0, 0, 1), resolution, stereo=x)
            for k, x in enumerate(angles, 1)
        ]
        detector = fk.Detector(planes, FIELD)
        hits = detector.simulate([2.0], angle, theta, charge=charge, vertex=origin, seed=1).hits
        fits.append(fk.fit_tracks(detector, hits))
    return fits


@pytest.mark.parametrize("stereo", [None, 0.8], ids=["pixels", "strips"])
def test_crossing_downstream_of_both_tracks_is_not_their_vertex(stereo, tmp_path):
    fits = fit_crossing_tracks(-400, stereo)
    crossing = fk.fit_vertices([(x.perigee.values, x.perigee.covariance) for x in fits], field=FIELD)
    assert (np.abs(crossing.values - CROSSING) < 4 * crossing.errors).all()
    fk.save(tmp_path / "vertices.json", vertices=(vertices := fk.fit_vertices(fits)))
    for actual in vertices, fk.load(tmp_path / "vertices.json")["vertices"]:
        assert not actual.valid[0]
        assert "beyond their hits" in actual.reason[0]


def test_kink_with_one_incoming_track_is_valid():
    vertices = fk.fit_vertices(fit_crossing_tracks(0))
    assert (np.abs(vertices.values - CROSSING) < 4 * vertices.errors).all()


def test_upstream_crossing_outside_the_barrel_is_not_a_vertex():
    detector, outside, fits = build_barrel(), np.array([-900.0, 0, -300]), []
    for charge, phi, theta in (1, 0.14, 1.2), (-1, -0.13, 1.3):
        d0, z0, phi0, *_ = compute_perigee(outside, phi, theta, charge / 2.0)[0]
        start = -d0 * np.sin(phi0), d0 * np.cos(phi0), z0
        hits = detector.simulate([2.0], phi0, theta, charge=charge, vertex=start, seed=1).hits
        fits.append(fk.fit_tracks(detector, hits))
    crossing = fk.fit_vertices([(x.perigee.values, x.perigee.covariance) for x in fits], field=FIELD)
    assert (np.abs(crossing.values - outside) < 4 * crossing.errors).all()
    vertices = fk.fit_vertices(fits)
    assert not vertices.valid[0] or vertices.chi2[0] > 1000
