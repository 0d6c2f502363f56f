import numpy as np
import pytest
from numpy.testing import assert_allclose
from plot_contents import get_line, get_points

import fitkit as fk


def test_barrel_track_is_drawn_as_helix():
    radii, radius = np.array([100.0, 200, 400, 600]), 0.3 / (0.299792458e-3 * 2)  # 0.3 GeV in 2 T
    barrel = fk.Detector([fk.Cylinder(r, (0.01, 0.1)) for r in radii], field=(0, 0, 2))
    half_turn = np.arcsin(radii / (2 * radius))
    hits = np.column_stack([radii * half_turn, radius * half_turn])
    across, along, pulls = fk.plot(fk.KalmanTrack(barrel, hits))
    x, y = get_line(across, "Track")[:, :-1]
    assert_allclose(np.hypot(x, y - radius), radius, atol=0.1)  # a tenth of a pixel
    assert_allclose(get_points(across, "Hits").y, radii * np.sin(half_turn))
    assert_allclose([get_points(along, "Hits").x, get_points(along, "Hits").y], [hits[:, 1], radii])
    assert_allclose(get_points(pulls, "loc0").y, 0, atol=1e-3)
    assert_allclose([np.hypot(*drawn.get_xydata().T).max() for drawn in across.lines[-4:]], radii)


def test_telescope_tracks_are_drawn_straight():
    planes = [fk.Plane((0, 0, z), (1, 0, 0), (0, 1, 0), resolution=(0.1, 0.1)) for z in (0, 100, 200)]
    hits = np.array([[0, 1], [10.3, 1], [20, 1]])
    tracks = fk.fit_tracks(fk.Detector(planes), [hits, hits * np.nan, hits])
    bending, _, pulls = fk.plot(tracks[0])
    z, x = get_line(bending, "Track")[:, :-1]
    assert_allclose(x, 0.1 + 0.1 * z, atol=1e-6)
    assert (bending.get_xlabel(), bending.get_ylabel()) == ("z [mm]", "x [mm]")
    assert_allclose(get_points(pulls, "loc0").y, np.array([-1, 1, -1]) * 0.3 / np.sqrt(0.015), rtol=1e-5)
    assert_allclose(get_points(fk.plot(tracks, view="zx"), "Hits").y, [0, 10.3, 20] * 2, atol=1e-9)
    with pytest.raises(fk.InputError, match="no valid track"):
        fk.plot(tracks[1])
