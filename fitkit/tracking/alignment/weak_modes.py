"""Weak modes: the combinations of corrections that hardly change the chi-square of the tracks.

A mode is weak if its variance exceeds the threshold variance, which is a diagonal metric. It is named after
the first global deformation that, together with the preceding ones, reproduces it.
"""

from collections.abc import Iterator

import numpy as np
lazy from scipy.linalg import blas

from fitkit.estimates.validation import Mask
from fitkit.graph import Array
from fitkit.tracking.alignment.parameters import ParameterLayout

#: The maximum number of modes that are reported.
MAX_WEAK_MODES = 24
#: A deformation names a mode if the cosine of their angle exceeds this.
_MIN_OVERLAP = 0.98
_SUBSPACE_ITERATIONS = 4


def find_weak_modes(layout: ParameterLayout, factor: Array, scales: Array) -> dict[str, Array]:
    """Return the change of the parameters by one standard deviation of each weak mode, by name.

    The covariance is the upper triangular `factor` times its transpose.
    `scales` are the inverse threshold errors.
    """
    basis = np.random.default_rng(0).standard_normal((len(scales), min(2 * MAX_WEAK_MODES, len(scales))))
    for _ in range(_SUBSPACE_ITERATIONS):
        product = blas.dtrmm(1.0, factor.T, scales[:, None] * basis, lower=True)
        basis = np.linalg.qr(scales[:, None] * blas.dtrmm(1.0, factor.T, product, lower=True, trans_a=True)).Q
    vectors, errors, _ = np.linalg.svd((scales[:, None] * basis).T @ factor, full_matrices=False)
    count = min(np.count_nonzero(errors > 1), MAX_WEAK_MODES)
    remaining, modes, span = basis @ vectors[:, :count], dict[str, Array](), np.empty((len(scales), 0))
    for name, deformation in _list_deformations(layout) if count else ():
        vector = scales * deformation
        remainder = vector - span @ (span.T @ vector)
        if remaining.size and np.linalg.norm(remainder) > 1e-6 * np.linalg.norm(vector):
            span = np.column_stack([span, remainder / np.linalg.norm(remainder)])
            vectors, overlaps, _ = np.linalg.svd(remaining.T @ span)
            if overlaps[0] > _MIN_OVERLAP:
                modes[name], remaining = remaining @ vectors[:, 0], remaining @ vectors[:, 1:]
    names = layout.names
    while remaining.size:  # localise each other mode on the parameter that it affects most
        vectors = np.linalg.svd(remaining[np.linalg.norm(remaining, axis=1).argmax(), :, None]).U
        mode, remaining = remaining @ vectors[:, 0], remaining @ vectors[:, 1:]
        largest = [k for k in np.argsort(-np.abs(mode))[:4] if abs(mode[k]) > 0.3 * np.abs(mode).max()]
        modes["mainly " + ", ".join(names[k] for k in largest)] = mode
    return {
        name: mode / scales * np.linalg.norm((scales * mode) @ factor) * np.sign(mode[np.abs(mode).argmax()])
        for name, mode in modes.items()
    }


def _list_deformations(layout: ParameterLayout) -> Iterator[tuple[str, Array]]:
    """Yield the name and the parameter values of the common global deformations, the simplest first."""
    geometry = layout.detector.geometry
    axes = geometry.axes[layout.surfaces, layout.components % 3]
    normals = np.abs(geometry.axes[layout.surfaces, 2]).min(axis=0)
    is_telescope = normals.max() > 0.5 and not (geometry.is_cylinder | geometry.is_wire).any()
    beam = int(normals.argmax()) if is_telescope else 2
    points, radii = geometry.centers[layout.surfaces], geometry.radii[layout.surfaces]
    unit, transverse, zero = np.eye(3), [k for k in range(3) if k != beam], np.zeros(3)
    depth, radial, azimuthal = points[:, [beam]], points * (1 - unit[beam]), np.cross(unit[beam], points)
    radius, beam_name = (np.linalg.norm(radial, axis=1) + radii)[:, None], "xyz"[beam]
    fields = [(f"translation along {'xyz'[k]}", unit[k], zero) for k in range(3)]
    fields += [(f"rotation about {beam_name}", azimuthal, unit[beam])]
    if is_telescope:
        fields += [(f"shear of {'xyz'[k]} along {beam_name}", depth * unit[k], zero) for k in transverse]
    fields += [(f"rotation about {'xyz'[k]}", np.cross(unit[k], points), unit[k]) for k in transverse]
    fields += [(f"scale of {beam_name}", depth * unit[beam], zero)]
    fields += [(f"twist about {beam_name}", depth * azimuthal, depth * unit[beam])]
    if is_telescope:
        fields += [(f"bend of {'xyz'[k]} along {beam_name}", depth**2 * unit[k], zero) for k in transverse]
    else:
        # An offset of the impact parameter is the rotation by an angle proportional to 1 / radius.
        inverse = 1 / np.where(radius > 0, radius, np.inf)
        fields += [("radial expansion", radial, zero), ("curl", radius * azimuthal, radius * unit[2])]
        fields += [("offset of the impact parameter", inverse * azimuthal, inverse * unit[2])]
        fields += [("shear of z along the radius", radius * unit[2], zero)]
    for name, shift, rotation in fields:
        is_shift: Mask = layout.components < 3
        yield name, np.asarray(np.where(is_shift, np.vecdot(axes, shift), np.vecdot(axes, rotation)))
