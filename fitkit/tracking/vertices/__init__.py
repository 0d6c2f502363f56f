"""Vertex fits, and the kinematics of decays.

- `fit` has the public function, and `arguments` converts its arguments to a `sample`.
- `fitter` iterates the recurrences of `seeding`, `vertex_recurrences` and `decay_recurrences` to convergence.
  They share the formulae of `kinematics`.
- `track_refit` corrects the perigees of electrons, and of tracks that start beyond some layers.
- `results` has `Vertices`.
"""

from fitkit.tracking.vertices.fit import fit_vertices
from fitkit.tracking.vertices.results import Vertices

__all__ = ["Vertices", "fit_vertices"]
