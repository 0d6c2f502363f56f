"""The seed of a track fit: a helix through three of the hits."""

import math
from typing import NamedTuple

from fitkit.engine.recurrence import Carried, Recurrence
from fitkit.graph.expression import ONE, ZERO, Expression
from fitkit.graph.functions import arctan2, sqrt, where
from fitkit.kalman.symbolic.linalg import (
    Vector,
    add_scaled_vector,
    cross,
    dot,
    matvec,
    subtract_vectors,
    transpose,
)
from fitkit.kalman.symbolic.trees import create_slots, mask_tree, select_tree, substitute_tree
from fitkit.tracking.symbolic.geometry import FreeState, SurfaceSource, SymbolicSurface, compute_angles
from fitkit.tracking.symbolic.propagation import CURVATURE, Propagator

#: The columns of a seed are x, y, z, φ, θ, q/p, the index of its layer, and whether it is from a helix.
SEED_LAYER, SEED_IS_HELIX, SEED_COLUMNS = 6, 7, 8


class _HitTriplet(NamedTuple):
    """The number of selected hits, and x, y, z and the layer index of three of them."""

    hit_count: Expression
    first: Vector
    middle: Vector
    last: Vector


def _collect_hits(
    is_selected: Expression, hit: Vector, is_inner: Expression, carried: list[Carried]
) -> _HitTriplet:
    """Collect a triplet of the hits with `is_selected`, and append its loop variables to `carried`."""
    (count, last_is_inner), first, middle, last = map(create_slots, (2, 4, 4, 4))
    for slots, condition, values in [
        (first, count == 0, hit),
        (middle, (count == 2) | last_is_inner, last),
        ([count, last_is_inner, *last], ONE, [count + 1, is_inner, *hit]),
    ]:
        new_values = select_tree(is_selected & condition, values, slots)
        carried += [Carried(slot, ZERO, value) for slot, value in zip(slots, new_values, strict=True)]
    return _HitTriplet(count, first, middle, last)


def build_seed_finder(propagator: Propagator, source: SurfaceSource) -> Recurrence:
    """Build the recurrence for the "seed", from the first, a middle and the last space point.

    The "pixel seed" ignores strips. The "straight seed" is the line from the first hit to the last.
    """
    inputs, surface = SymbolicSurface.create_from_source(source)
    hit, (layer, middle_layer, fixed_qop) = map(create_slots, (2, 3))
    is_present, is_inner = [y == y for y in hit], layer <= middle_layer
    local = matvec(transpose(surface.projection), [where(y == y, y, 0) for y in hit])
    point, is_pixel = [*surface.compute_position(local[:2]), layer], is_present[0] & is_present[1]
    # An indexed hit has as few values as its point, which is then computed only for the selected hits.
    record = [*hit, *inputs["surfaces"], layer] if source.is_indexed else point
    # A strip along the field determines the curvature as well as a pixel does, but not θ.
    strips = [matvec(transpose(surface.axes), row[:3]) for row in reversed(surface.projection)]
    strips[0] = select_tree(surface.is_wire, surface.axes[2], strips[0])
    field = propagator.compute_field(point[:3])
    in_plane = dot([dot(strip, field) ** 2 for strip in strips], is_present) * (1 / dot(field, field))
    on_cylinder = dot([row[0] ** 2 for row in surface.projection], is_present)
    alignment = where(surface.is_cylinder, on_cylinder, in_plane)
    carried: list[Carried] = []
    is_axial, is_stereo = (
        alignment > 1 - 1e-4,
        where(surface.is_cylinder | surface.is_wire, alignment > 0.5, 0),
    )
    selections = is_pixel, is_pixel | is_axial, is_pixel | is_stereo, is_present[0] | is_present[1]
    pixels, axial, stereo, hits = (
        _HitTriplet(count, *(substitute_tree(point, dict(zip(record, x, strict=True))) for x in records))
        for count, *records in [_collect_hits(x, record, is_inner, carried) for x in selections]
    )
    has_axial_helix = axial.hit_count > 2
    if surface.is_wire is not ZERO:  # a wire is only within a cell of the track, so require a long lever arm
        has_axial_helix &= axial.last[3] - axial.first[3] > 0.6 * (stereo.last[3] - stereo.first[3])
    points = select_tree(has_axial_helix, axial, stereo)
    points = select_tree(pixels.hit_count > 2, pixels, points)
    # The two strips of a double layer are too close to measure a curvature, so prefer the second pixel.
    has_inner_pixels = (pixels.hit_count == 2) & (pixels.last[3] < points.last[3])
    points = points._replace(middle=select_tree(has_inner_pixels, pixels.last, points.middle))
    chord = subtract_vectors(hits.last[:3], hits.first)
    outputs = {
        "seed": _build_seed(propagator, points, hits, fixed_qop),
        "pixel seed": _build_seed(propagator, pixels, pixels, fixed_qop),
        "straight seed": [*hits.first[:3], *compute_angles(chord), fixed_qop, hits.first[3], ZERO],
    }
    inputs |= {
        "hits": hit,
        "layers": [layer],
        "qop": [fixed_qop],
        "middle layer": [middle_layer],
    }
    return Recurrence(propagator.inputs | inputs, outputs, carried)


def _build_seed(
    propagator: Propagator, points: _HitTriplet, hits: _HitTriplet, fixed_qop: Expression
) -> Vector:
    """Return the helix through three `points`, or else a line through two of them or through two `hits`."""
    count, first, middle, last = points
    start, end = select_tree(count > 1, [first, last], [hits.first, hits.last])
    direction, qop = subtract_vectors(end[:3], start), fixed_qop
    if propagator.has_field:
        tangent, helix_qop = _fit_helix(propagator, first[:3], middle[:3], last[:3])
        is_valid = (count > 2) & (abs(helix_qop + dot(tangent, tangent)) < math.inf)
        direction = select_tree(is_valid, tangent, direction)
        qop = where(is_valid & (fixed_qop == 0), helix_qop, fixed_qop)
    return [*start[:3], *compute_angles(direction), qop, start[3], count > 2]


def _fit_helix(
    propagator: Propagator, first: Vector, middle: Vector, last: Vector
) -> tuple[Vector, Expression]:
    """Return the direction at `first` and q/p of the helix through three points, in the mean field."""
    to_middle, to_last = subtract_vectors(middle, first), subtract_vectors(last, first)
    fields = [propagator.compute_field(add_scaled_vector(first, ONE * (k / 8), to_last)) for k in range(1, 8)]
    field = [row[0] if len(set(row)) == 1 else sum(row, ZERO) / len(row) for row in transpose(fields)]
    strength = sqrt(dot(field, field))
    axis = [dot([component], [1 / strength]) for component in field]
    first_chord, full_chord = (add_scaled_vector(x, -dot(x, axis), axis) for x in (to_middle, to_last))
    second_chord, length = subtract_vectors(full_chord, first_chord), sqrt(dot(full_chord, full_chord))
    # The angle between first_chord and second_chord equals that between full_chord and the tangent.
    sine, cosine = dot(cross(first_chord, second_chord), axis), dot(first_chord, second_chord)
    half_angle, norm = arctan2(sine, cosine), sqrt(sine * sine + cosine * cosine)
    arc, rise = length * where(sine == 0, 1, half_angle * norm / sine), dot(to_last, axis)
    transverse = add_scaled_vector([x * cosine for x in full_chord], -sine, cross(axis, full_chord))
    tangent = add_scaled_vector([x * (arc / (length * norm)) for x in transverse], rise, axis)
    return tangent, -2 * half_angle / (sqrt(arc * arc + rise * rise) * CURVATURE * strength)


def build_seed_propagation(propagator: Propagator, source: SurfaceSource) -> Recurrence:
    """Build the recurrence that propagates the "seed" to each layer separately, without material.

    "reference" is the state on the seed's layer and on the layers before it. "crossing" is loc0, loc1 and the
    signed path length on any layer. A cylinder around the seed is crossed in the direction "path sign".
    """
    inputs, surface = SymbolicSurface.create_from_source(source)
    seed, (layer, path_sign) = create_slots(SEED_COLUMNS), create_slots(2)
    start = FreeState.unpack_vector(seed)
    state, path, is_reached, search = propagator.propagate_to_surface(start, surface, path_sign)
    bound = surface.compute_bound_parameters(state)
    outputs = {
        "reference": mask_tree(is_reached & (layer <= seed[SEED_LAYER]), bound),
        "crossing": mask_tree(is_reached, [*bound[:2], path]),
    }
    inputs |= {"seed": seed, "layers": [layer], "path sign": [path_sign]}
    return Recurrence(propagator.inputs | inputs, outputs, (), search)
