"""The starting point of a vertex fit: a crossing of the first two tracks in the transverse projection."""

import functools
import math
from typing import NamedTuple

from fitkit.engine.recurrence import Carried, Recurrence
from fitkit.graph.expression import ONE, ZERO, Expression
from fitkit.graph.functions import arctan2, clip, cos, log, maximum, sin, sqrt, where
from fitkit.kalman.symbolic import linalg
from fitkit.kalman.symbolic.linalg import Matrix, Vector, add_scaled_vector, dot, subtract_vectors
from fitkit.kalman.symbolic.trees import create_slots, get_leaves, select_tree
from fitkit.tracking.symbolic.propagation import CURVATURE, Propagator
from fitkit.tracking.vertices.kinematics import create_matrix_slots

#: The limit in mm on the distance of a crossing, which is infinite for parallel tracks.
_MAX_DISTANCE = 1e4
#: The curvature in 1/mm that represents a straight line.
_MIN_CURVATURE = 1e-12


class _Circle(NamedTuple):
    """The transverse projection of a track: its perigee point, its unit vectors there, and dφ/ds."""

    point: Vector
    tangent: Vector
    normal: Vector
    curvature: Expression

    def compute_arc_length(self, position: Vector) -> Expression:
        """Return the signed arc length from `point` to the closest approach to `position`."""
        offset = [self.curvature * x for x in subtract_vectors(position, self.point)]
        return arctan2(dot(self.tangent, offset), 1 - dot(self.normal, offset)) / self.curvature


class _Track(NamedTuple):
    """The input slots of one track."""

    perigee: Vector
    covariance: Matrix
    particle: Vector

    def build_circle(self, field_z: Expression) -> _Circle:
        d0, _, phi, theta, qop = self.perigee[:5]
        curvature = where(self.particle[1] == 0, 0, -CURVATURE * field_z * qop / sin(theta))
        curvature = where(abs(curvature) < _MIN_CURVATURE, _MIN_CURVATURE, curvature)
        normal = [-sin(phi), cos(phi)]
        return _Circle([d0 * x for x in normal], [cos(phi), sin(phi)], normal, curvature)

    def compute_validity(self) -> Expression:
        """Return whether the values are finite and in range, and the covariance is positive semi-definite."""
        total = sum(map(abs, [*self.perigee, *linalg.factorise_ldl(self.covariance)[1]]), ZERO)
        return (total < math.inf) & (sin(self.perigee[3]) > 0) & (self.perigee[4] != 0)


def _find_crossings(first: _Circle, second: _Circle) -> list[Vector]:
    """Return both crossings or, if there is none, the point of `first` closest to `second` twice.

    With u = (2 / curvature) tan(turning angle / 2) along `first`, the equation of `second` is quadratic in u,
    also for straight lines.
    """
    offset, half_curvature = subtract_vectors(first.point, second.point), 0.5 * first.curvature
    gradient = subtract_vectors([second.curvature * x for x in offset], second.normal)
    c = 0.5 * second.curvature * dot(offset, offset) - dot(second.normal, offset)
    b = dot(gradient, first.tangent)
    a = half_curvature * (c * half_curvature + dot(gradient, first.normal)) + 0.5 * second.curvature
    discriminant, points = b * b - 4 * a * c, []
    q = -0.5 * (b + where(b < 0, -1, 1) * sqrt(maximum(discriminant, 0)))
    for root in (where(discriminant > 0, c / q, q / a), q / a):
        u = clip(where(root == root, root, 0), -_MAX_DISTANCE, _MAX_DISTANCE)
        chord = add_scaled_vector(first.tangent, half_curvature * u, first.normal)
        points.append(add_scaled_vector(first.point, u / (1 + (half_curvature * u) ** 2), chord))
    return points


class _Crossing(NamedTuple):
    """A candidate seed. `score` is the chi-square of the gap in z, plus `penalty`.

    `penalty` is -2 ln of a prior density that falls with the square of the distance from the perigees, and is
    lower upstream of them. It decides if both crossings are compatible in z.
    """

    position: Vector
    score: Expression
    penalty: Expression


def _score_crossing(point: Vector, tracks: list[_Track], circles: list[_Circle]) -> _Crossing:
    heights, slopes, variance, distance = [], [], ZERO, ONE
    for (perigee, covariance, _), circle in zip(tracks, circles, strict=True):
        length, slope = circle.compute_arc_length(point), cos(perigee[3]) / sin(perigee[3])
        heights.append(perigee[1] + length * slope)
        slopes.append(slope)
        variance = variance + covariance[1][1] + (length * (1 + slope * slope)) ** 2 * covariance[3][3]
        distance = distance + maximum(length, -10 * length)
    # The error of point along the tracks also contributes to the gap, depending on the crossing angle.
    normals = [
        subtract_vectors(x.normal, [x.curvature * d for d in subtract_vectors(point, x.point)])
        for x in circles
    ]
    squared_sine = 1 - dot(normals[0], normals[1]) ** 2
    path_variance = (tracks[0].covariance[0][0] + tracks[1].covariance[0][0]) / maximum(squared_sine, 1e-6)
    variance = variance + (slopes[0] - slopes[1]) ** 2 * path_variance
    penalty = 4 * log(distance + 10 * sqrt(path_variance))
    return _Crossing(
        [*point, 0.5 * sum(heights, ZERO)], (heights[0] - heights[1]) ** 2 / variance + penalty, penalty
    )


@functools.lru_cache(maxsize=32)
def build_seed_recurrence(propagator: Propagator, size: int) -> Recurrence:
    """Build the recurrence over tracks of `size` values that gives "position", "momenta" and "is valid".

    The position is "start" unless that is NaN. The field is approximated by its z component at (0, 0, 0).
    "other crossing" is the rejected position, and the amounts by which its score and penalty are larger.
    """
    track, *pair = (
        _Track(create_slots(size), create_matrix_slots(size, size), create_slots(2)) for _ in range(3)
    )
    inputs, start, (is_valid,) = dict(propagator.inputs), create_slots(3), create_slots(1)
    for prefix, slots in zip(("", "first ", "second "), (track, *pair), strict=True):
        inputs |= {prefix + name: get_leaves(tree) for name, tree in slots._asdict().items()}
    field_z = dot([row[2] for row in propagator.rotation], propagator.compute_field([ZERO] * 3))
    circles = [x.build_circle(field_z) for x in pair]
    near, far = (_score_crossing(point, pair, circles) for point in _find_crossings(circles[0], circles[1]))
    best, other = select_tree(far.score < near.score, [far, near], [near, far])
    position = select_tree(start[0] == start[0], start, best.position)
    circle = track.build_circle(field_z)
    phi = track.perigee[2] + circle.curvature * circle.compute_arc_length(position)
    outputs = {"position": position, "momenta": [phi, *track.perigee[3:]], "is valid": [is_valid]}
    outputs["other crossing"] = [*other.position, other.score - best.score, other.penalty - best.penalty]
    carried = [Carried(is_valid, ONE, is_valid * track.compute_validity())]
    return Recurrence(inputs | {"start": start}, outputs, carried)
