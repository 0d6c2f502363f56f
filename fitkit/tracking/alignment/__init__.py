"""The alignment of a detector: a least-squares fit of surface displacements, with the tracks eliminated.

- `parameters` names the corrections, and applies them to a detector.
- `normal_equations` accumulates the gradient and the Hessian in one pass over the tracks.
- `linear_system` solves for a step, and gives the covariance.
- `weak_modes` finds and names the combinations that the tracks hardly determine.
- `fit` iterates to convergence, and returns a `result`.
"""

from fitkit.tracking.alignment.fit import align_detector
from fitkit.tracking.alignment.parameters import displace_surfaces
from fitkit.tracking.alignment.result import Alignment

__all__ = ["Alignment", "align_detector", "displace_surfaces"]
