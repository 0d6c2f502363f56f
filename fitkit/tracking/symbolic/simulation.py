"""The crossing of surfaces by simulated particles, with the same physics as the fit."""

import functools

from fitkit.engine.recurrence import Carried, Recurrence
from fitkit.graph.expression import ONE
from fitkit.graph.functions import sqrt, where
from fitkit.kalman.symbolic.linalg import Matrix, Vector, dot, matvec, transpose
from fitkit.kalman.symbolic.square_root_filter import Gaussian
from fitkit.kalman.symbolic.trees import create_slots, mask_tree, select_tree
from fitkit.tracking.symbolic.geometry import Bounds, FreeState, Pattern, SymbolicSurface, rotate_angles
from fitkit.tracking.symbolic.propagation import Propagator

#: Surfaces within this path length (mm) of each other coincide.
COINCIDENCE_TOLERANCE = 1e-4


@functools.lru_cache(maxsize=32)
def build_simulation(propagator: Propagator, surfaces: Pattern) -> Recurrence:
    """Build the recurrence from a "start" through the "surfaces", with four standard "normals" for each.

    The outputs are NaN for a surface that is not crossed within its "bounds". They are the "states", the
    "hits", the "path" length from the previous crossing, and the "end": the next start, after the material.
    The end excludes bremsstrahlung, which the caller draws for the output "radiation lengths".
    """
    slots, surface = SymbolicSurface.create_from_pattern(surfaces)
    start, current, normals, errors, bounds = map(create_slots, (6, 6, 4, 2, len(Bounds._fields)))
    end, path, is_reached, search = propagator.propagate_to_surface(
        FreeState.unpack_vector(current), surface, ONE
    )
    bound = surface.wrap_parameters(surface.compute_bound_parameters(end))
    is_ahead = surface.is_perigee | (path > -COINCIDENCE_TOLERANCE)
    is_crossed = is_reached & is_ahead & Bounds(*bounds).is_within_bounds(*bound[:2])
    (position, _, *angles, qop), variances = propagator.apply_material(surface, bound)
    angles = [x + sqrt(variance) * z for x, variance, z in zip(angles, variances, normals, strict=False)]
    initial, scattered = _rotate_free_state(start, propagator.rotation), [*position, *angles, qop]
    hit = [dot(row, bound, x * z) for row, x, z in zip(surface.projection, errors, normals[2:], strict=True)]
    outputs = {
        "states": propagator.rotate_to_user_frame(Gaussian(bound, [[]] * 5, [])).mean,
        "hits": [where(surface.is_wire, abs(hit[0]), hit[0]), hit[1]],
        "radiation lengths": [propagator.compute_radiation_lengths(surface, bound)],
        "path": [path],
        "end": _rotate_free_state(scattered, transpose(propagator.rotation)),
    }
    inputs = {"surfaces": slots, "bounds": bounds, "start": start, "normals": normals, "errors": errors}
    carried = list(map(Carried, current, initial, select_tree(is_crossed, scattered, current), strict=True))
    outputs = {name: mask_tree(is_crossed, fields) for name, fields in outputs.items()}
    return Recurrence(propagator.inputs | inputs, outputs, carried, search)


def _rotate_free_state(state: Vector, rotation: Matrix) -> Vector:
    return [*matvec(rotation, state[:3]), *rotate_angles(state[3], state[4], rotation), state[5]]
