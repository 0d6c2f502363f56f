"""Detectors, and the Kalman fit of charged tracks to their hits.

- `layers`, `wire`, `material` and `fields` define a `detector`, whose `geometry` holds the layers as arrays.
- `simulation` propagates particles through it, and `navigation` finds the surface that each crosses next.
- `tracks` has the public fit functions, and `arguments` converts their arguments to a `hit_sample` or, for a
  flat table, to a `hit_table`, with `identifiers` and `row_groups`.
- `fitter` rejects outliers, `crossing_order` selects and orders the layers of each track, and `chunk_fit`
  iterates the recurrences of `symbolic` to convergence. `single_view` detects tracks with parallel strips.
- `weak_bending` estimates the scattering of a track whose curvature does not determine its momentum.
- `mixture_filter` runs several hypotheses per track, for the `drift_sides` of wire hits and for the
  `gaussian_sum` of an electron.
- `track_results` and `extrapolation` compute the outputs of a fit.
- `vertices` fits the common points of tracks, and `alignment` the positions of surfaces.
"""

from fitkit.tracking.alignment import Alignment, align_detector, displace_surfaces
from fitkit.tracking.detector import Detector
from fitkit.tracking.fields import FieldMap
from fitkit.tracking.layers import Cylinder, Disc, Perigee, Plane
from fitkit.tracking.material import Material
from fitkit.tracking.simulation import Simulation
from fitkit.tracking.tracks import KalmanTrack, Tracks, fit_tracks
from fitkit.tracking.vertices import Vertices, fit_vertices
from fitkit.tracking.wire import Wire

__all__ = [
    "Alignment",
    "Cylinder",
    "Detector",
    "Disc",
    "FieldMap",
    "KalmanTrack",
    "Material",
    "Perigee",
    "Plane",
    "Simulation",
    "Tracks",
    "Vertices",
    "Wire",
    "align_detector",
    "displace_surfaces",
    "fit_tracks",
    "fit_vertices",
]
