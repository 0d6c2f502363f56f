"""`Wire`: the sense wire of a drift cell or a straw tube."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fitkit.errors import InputError
from fitkit.graph import Array
from fitkit.tracking.layers import Layer, build_plane_axes, format_vector, validate_vector
from fitkit.tracking.material import Material, validate_positive
from fitkit.tracking.symbolic.geometry import PLANE, Bounds


class Wire(Layer):
    """A sense wire, which measures the drift radius |loc0|. The fit determines the side.

    For the wire direction w and the track direction t, the point of closest approach is at
    center + loc0 · (w × t) / |w × t| + loc1 · w. Lengths are in mm.

    Parameters
    ----------
    center, direction : array_like
        A point on the wire, and its direction.
    resolution : float or pair of float
        The standard deviation of the drift radius. A second value is that of a measurement along the wire.
    material : Material, optional
        The material of one cell, for a track perpendicular to the wire.
    cell_radius, half_length : float, optional
        The bounds on |loc0| and |loc1|: both or neither. The default is unbounded.

    Examples
    --------
    >>> import fitkit as fk
    >>> tubes = [fk.Wire((x, 5 * (-1) ** k, 0), (0, 0, 1), 0.1) for k, x in enumerate(range(20, 180, 20))]
    >>> chamber = fk.Detector(tubes)
    >>> track = fk.KalmanTrack(chamber, chamber.simulate(1.0, vertex=(0, 1, 0), seed=1).hits)
    >>> track.smoothed["loc0"].value[:4].round()
    array([-4.,  6., -4.,  6.])
    """

    kind, is_wire = PLANE, True

    def __init__(
        self,
        center: ArrayLike,
        direction: ArrayLike,
        resolution: Any,
        material: Material | None = None,
        *,
        cell_radius: float | None = None,
        half_length: float | None = None,
    ) -> None:
        super().__init__(center, resolution, material, 0.0)
        if self.resolution[0] is None:
            raise InputError(f"Wire: resolution must include that of the drift radius, not {resolution!r}.")
        axis = validate_vector(direction, "Wire: direction")
        if not axis.any():
            raise InputError(f"Wire: direction must not be zero, but got {direction!r}.")
        axis = axis / math.hypot(*axis)
        # The first transverse axis is the projection of x or, for a wire within 45° of x, of y.
        index = int(axis[0] ** 2 > 0.5)
        first = np.eye(3)[index] - axis[index] * axis
        _, first, second = build_plane_axes(axis.tolist(), (first / math.hypot(*first)).tolist())
        self.axes = build_plane_axes(first.tolist(), second.tolist())
        self.cell_radius = self.half_length = None
        if cell_radius is not None or half_length is not None:
            self.cell_radius = validate_positive(cell_radius, "Wire: with half_length, cell_radius")
            self.half_length = validate_positive(half_length, "Wire: with cell_radius, half_length")
            self.bounds = Bounds(self.cell_radius, self.cell_radius, self.half_length)

    @property
    def direction(self) -> Array:
        """The unit vector of loc1."""
        return np.asarray(self.axes[2])

    def to_global(self, loc0: ArrayLike, loc1: ArrayLike) -> Array:
        """Return the point of the wire at `loc1`. The direction of `loc0` depends on the track."""
        return np.asarray(self.center + np.broadcast_arrays(loc0, loc1)[1][..., None] * self.direction)

    def __repr__(self) -> str:
        options = self._format_options(cell_radius=self.cell_radius, half_length=self.half_length)
        return (
            f"Wire(center={format_vector(self.center)}, direction={format_vector(self.direction)}{options})"
        )
