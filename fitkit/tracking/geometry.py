"""The layers of a detector as arrays in the user's frame."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.graph import Array
from fitkit.tracking.layers import Cylinder, Disc, Layer
from fitkit.tracking.symbolic.geometry import Bounds

#: Two strips are parallel if the sine of their angle is below this.
MAX_PARALLEL_SINE = 1e-9


def are_parallel(first: Array, second: Array) -> Any:
    """Test whether the unit vectors along the last axis are parallel or antiparallel."""
    return np.linalg.norm(np.cross(first, second), axis=-1) < MAX_PARALLEL_SINE


def compute_directions(phi: Array, theta: Array) -> Array:
    """Return the unit vectors of the angles, along a new last axis."""
    return np.stack([np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)], axis=-1)


class Geometry:
    """Arrays with a row per layer.

    `has_fixed_order` tells whether every track crosses its layers in the listed order. That holds for
    parallel planes and for cylinders whose positions are sorted, and is assumed for the cylinders of a cosmic
    track, whose radii decrease first. With `is_collider`, tracks start near the z axis.
    """

    def __init__(self, layers: Sequence[Layer], *, is_list: bool) -> None:
        self.centers, self.axes = np.array([x.center for x in layers]), np.array([x.axes for x in layers])
        self.radii, self.stereo = np.array([x.radius for x in layers]), np.array([x.stereo for x in layers])
        self.bounds = np.array([x.bounds for x in layers])
        self.is_cylinder, self.is_wire = self.radii > 0, np.array([x.is_wire for x in layers])
        self.has_wires = bool(self.is_wire.any())
        self.is_bounded = bool((self.bounds != Bounds()).any())
        self.is_collider = any(isinstance(x, Cylinder | Disc) for x in layers)
        self.has_discs = any(isinstance(x, Disc) for x in layers)
        self.has_fixed_order = is_list and not (self.has_discs or self.has_wires) and self._is_order_fixed()

    def _is_order_fixed(self) -> bool:
        if self.is_cylinder.any():
            steps = np.diff(self.radii[self.is_cylinder])
            is_cosmic = len(steps) > 0 and steps[0] < 0
            return bool(is_cosmic or (self.is_cylinder.all() and (steps >= 0).all()))
        normal = self.axes[0, 2]
        steps = np.diff(self.centers @ normal)
        is_sorted = (steps > -1e-6).all() or (steps < 1e-6).all()
        return bool(is_sorted and (np.abs(self.axes[:, 2] @ normal) > 1 - 1e-12).all())

    def compute_strip_directions(self, indices: Any, measures_loc0: Any) -> Array:
        """Return the unit vector along the strips of the layers `indices`; NaN for stereo cylinders."""
        angle, axes = self.stereo[indices] + np.where(measures_loc0, np.pi / 2, 0), self.axes[indices]
        strips = np.cos(angle)[..., None] * axes[..., 0, :] + np.sin(angle)[..., None] * axes[..., 1, :]
        is_axial = (self.is_cylinder | self.is_wire)[indices]
        strips[is_axial] = axes[is_axial, 2]
        strips[is_axial & (np.abs(np.cos(angle)) > MAX_PARALLEL_SINE)] = np.nan
        return np.asarray(strips)

    def is_within_bounds(self, indices: Any, loc0: Array, loc1: Array) -> Any:
        """Test whether the local coordinates are within the bounds of the layers `indices`."""
        return Bounds(*np.moveaxis(self.bounds[indices], -1, 0)).is_within_bounds(loc0, loc1)

    def compute_hit_positions(self, indices: Any, hits: Array) -> Array:
        """Return x, y and z of `hits` on the layers `indices`; NaN unless both values are measured."""
        local = (hits[..., 0] + 1j * hits[..., 1]) * np.exp(1j * self.stereo[indices])
        return self.compute_global_positions(indices, local.real, local.imag)

    def compute_global_positions(
        self, indices: Any, loc0: Array, loc1: Array, directions: Any = 0.0
    ) -> Array:
        """Return x, y and z, along a new last axis, of local coordinates on the layers `indices`.

        loc0 of a wire is perpendicular to the track, so it is ignored without the tracks' `directions`.
        """
        local, is_cylinder = np.stack([loc0, loc1, 0 * loc1], axis=-1), self.is_cylinder[indices]
        radii = self.radii[indices][is_cylinder]
        phi = loc0[is_cylinder] / radii
        local[is_cylinder] = np.column_stack([radii * np.cos(phi), radii * np.sin(phi), loc1[is_cylinder]])
        if (is_wire := self.is_wire[indices]).any():
            a, b, _ = np.matvec(
                self.axes[indices][is_wire], np.broadcast_to(directions, local.shape)[is_wire]
            ).T
            scale = loc0[is_wire] / np.maximum(np.hypot(a, b), 1e-100)
            local[is_wire] = np.column_stack([-b * scale, a * scale, loc1[is_wire]])
        return np.asarray(self.centers[indices] + np.vecmat(local, self.axes[indices]))
