"""The six rigid-body corrections of a surface: their names, their derivatives, and their application."""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError, build_unknown_name_error
from fitkit.graph import Array
from fitkit.tracking.detector import Detector
from fitkit.tracking.hit_sample import HitSample, Indices

#: The shifts along the three axes of a surface, then the rotations about them.
COMPONENTS = ("u", "v", "w", "rotation_u", "rotation_v", "rotation")


@attrs.frozen(eq=False)
class ParameterLayout:
    """Parameter k is the correction `COMPONENTS[components[k]]` of the layer `surfaces[k]` of `detector`."""

    detector: Detector
    surfaces: Indices
    components: Indices

    @classmethod
    def create_from_sample(cls, sample: HitSample, free: Any, fixed: Any) -> ParameterLayout:
        """Select the `free` components of the surfaces that have hits and are not `fixed`."""
        detector = sample.detector
        is_free = np.zeros((len(detector), len(COMPONENTS)), dtype=bool)
        has_hit = ~np.isnan(sample.arrays["hits"]).all(axis=2)
        is_free[np.ix_(np.unique(sample.surface_indices[has_hit]), _parse_components(free))] = True
        if fixed := [fixed] if isinstance(fixed, str) or not np.iterable(fixed) else list(fixed):
            is_free[_find_fixed_indices(detector, fixed)] = False
        # A shift along a strip changes no hit, so only the component closer to the measured one is fitted.
        geometry, is_measured = detector.geometry, ~np.isnan(detector.resolutions)
        strips = np.flatnonzero((is_measured.sum(axis=1) == 1) & ~geometry.is_cylinder & ~geometry.is_wire)
        is_along_v = (np.abs(np.cos(geometry.stereo)) > np.abs(np.sin(geometry.stereo))) == is_measured[:, 0]
        is_free[strips, is_along_v[strips].astype(int)] = False
        is_free[geometry.is_wire, COMPONENTS.index("rotation")] = False
        is_free[geometry.is_wire & ~is_measured[:, 1], COMPONENTS.index("w")] = False
        if not is_free.any():
            raise InputError(
                f"align_detector: free={free!r} leaves no parameter. At least one surface that has hits, and "
                "that measures one of these components, must not be in fixed."
            )
        return cls(detector, *np.nonzero(is_free))

    def __len__(self) -> int:
        return len(self.surfaces)

    @property
    def names(self) -> list[str]:
        labels = _get_labels(self.detector)
        return [f"{COMPONENTS[j]}[{labels[k]}]" for k, j in zip(self.surfaces, self.components, strict=True)]

    def scatter_values(self, values: Any, fill_value: float = 0) -> Any:
        """Return `values` as an array of shape (layers, 6), with `fill_value` for the other corrections."""
        table = np.full((len(self.detector), len(COMPONENTS)), fill_value, dtype=values.dtype)
        table[self.surfaces, self.components] = values
        return table


def _parse_components(free: Any) -> Indices:
    names = [free] if isinstance(free, str) or not np.iterable(free) else list(free)
    for name in names:
        if name not in COMPONENTS:
            raise build_unknown_name_error("component", str(name), "align_detector: free", COMPONENTS)
    return np.array([COMPONENTS.index(name) for name in names], dtype=np.intp)


def _find_fixed_indices(detector: Detector, fixed: list[Any]) -> Indices:
    try:
        return detector.find_indices(fixed)
    except InputError as error:
        raise InputError(f"align_detector: fixed must list identifiers of surfaces. {error}") from None


def _get_labels(detector: Detector) -> list[str]:
    return list(map(str, range(len(detector)) if detector.identifiers is None else detector))


def compute_frames(axes: Array, corrections: Array) -> tuple[Array, Array]:
    """Return the rotated `axes` of each layer, and the global direction of each of its six `corrections`.

    The rotations are applied in the order u, v, w, each about the original axis.
    """
    directions = np.concatenate([axes, axes], axis=1)
    rotated = axes.copy()
    # Extrinsic rotations in the order u, v, w equal intrinsic rotations in the order w, v, u.
    for axis in (2, 1, 0):
        directions[:, 3 + axis] = rotated[:, axis]
        i, j, angle = (axis + 1) % 3, (axis + 2) % 3, corrections[:, 3 + axis, None]
        rotated[:, i], rotated[:, j] = (
            np.cos(angle) * rotated[:, i] + np.sin(angle) * rotated[:, j],
            np.cos(angle) * rotated[:, j] - np.sin(angle) * rotated[:, i],
        )
    return rotated, directions


def apply_corrections(detector: Detector, corrections: Array) -> Detector:
    """Return `detector` with the `corrections`, of shape (layers, 6)."""
    geometry, layers = detector.geometry, list(detector.layers)
    centers = geometry.centers + np.vecmat(corrections[:, :3], geometry.axes)
    axes, _ = compute_frames(geometry.axes, corrections)
    for k in np.flatnonzero(corrections.any(axis=1)):
        layers[k] = layers[k].replace_frame(centers[k], axes[k])
    return detector.replace_layers(layers)


def displace_surfaces(detector: Detector, corrections: Mapping[str, float]) -> Detector:
    """Return a copy of a detector with shifted and rotated surfaces, for example to simulate a misalignment.

    A surface with the axes (e_u, e_v, e_w) moves by u e_u + v e_v + w e_w. It rotates about its centre by
    `rotation_u` about e_u, then by `rotation_v` about e_v, then by `rotation` about e_w.

    Parameters
    ----------
    detector : Detector
    corrections : mapping of str to float
        In mm and radians, with keys such as "u[3]" for the surface 3, as in the `values` of an `Alignment`.

    Returns
    -------
    Detector

    Examples
    --------
    >>> import fitkit as fk
    >>> detector = fk.Detector({7: fk.Plane((0, 0, 50), (1, 0, 0), (0, 1, 0))})
    >>> fk.displace_surfaces(detector, {"u[7]": 0.25})[7]
    Plane(center=(0.25, 0, 50), u=(1, 0, 0), v=(0, 1, 0))
    """
    if not isinstance(detector, Detector) or not isinstance(corrections, Mapping):
        raise InputError(
            "displace_surfaces needs a Detector and a mapping such as {'u[3]': 0.1}, but got "
            f"{type(detector).__name__} and {corrections!r:.60}."
        )
    indices = {f"{label}]": k for k, label in enumerate(_get_labels(detector))}
    table = np.zeros((len(detector), len(COMPONENTS)))
    for name, value in corrections.items():
        component, _, label = str(name).partition("[")
        if component not in COMPONENTS or label not in indices:
            raise InputError(
                f"displace_surfaces: the key {name!r} must be one of {', '.join(COMPONENTS)}, followed by "
                f"the identifier of a surface in brackets, such as 'u[{next(iter(indices))}'."
            )
        number = convert_to_floats(value, f"displace_surfaces: {name}")
        if number.ndim or not np.isfinite(number):
            raise InputError(f"displace_surfaces: {name} must be a finite number, but got {value!r:.60}.")
        table[indices[label], COMPONENTS.index(component)] = number
    return apply_corrections(detector, table)
