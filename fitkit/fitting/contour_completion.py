"""Insertion of points into a contour whose region is not star-shaped about the minimum.

Rays from the minimum miss what lies behind a bend, which leaves a long edge in their polygon. Each edge is
then split at the level curve, along the normal through its midpoint, until the edges follow the curve.
"""

import math

import numpy as np

from fitkit.fitting.point import Point
from fitkit.fitting.profiling import Profiler
from fitkit.graph import Array

#: A polygon is examined if an edge exceeds this multiple of the median, in units of the covariance ellipse.
_LONG_EDGE_RATIO = 2.0
#: An edge is split if the curve is farther from its midpoint than this fraction of the median edge.
_MAX_DEVIATION = 0.03
#: The angle by which a polygon must turn back about the minimum to count as not star-shaped.
_MIN_REVERSE_ANGLE = 1e-4
_FIRST_STEP, _STEP_GROWTH, _MAX_DISTANCE, _NEWTON_OVERSHOOT = 0.05, 1.5, 1e3, 1.2
_MAX_INSERTIONS, _MAX_ITERATIONS, _LEVEL_TOLERANCE, _BRACKET_TOLERANCE = 1000, 80, 1e-6, 1e-9


def complete_contour(profiler: Profiler, delta_cost: float, polygon: Array, axes: Array) -> Array:
    """Return the closed `polygon`, which turns as the columns of `axes` do, with insertions."""
    if not np.isfinite(polygon).all():
        return polygon
    inverse_axes = np.linalg.pinv(axes)
    lengths = np.linalg.norm(np.diff(polygon, axis=0) @ inverse_axes.T, axis=1)
    rotation, median = axes @ np.array([[0.0, 1.0], [-1.0, 0.0]]) @ inverse_axes, float(np.median(lengths))
    if not lengths.max() > _LONG_EDGE_RATIO * median > 0:
        return polygon
    points, pending, search = [polygon[0]], list(polygon[:0:-1]), _LevelSearch(profiler, delta_cost)
    while pending and len(points) + len(pending) < len(polygon) + _MAX_INSERTIONS:
        edge, midpoint = pending[-1] - points[-1], (pending[-1] + points[-1]) / 2
        crossing = search.find_crossing(midpoint, rotation @ edge) if edge.any() else midpoint
        if np.linalg.norm(inverse_axes @ (crossing - midpoint)) > _MAX_DEVIATION * median:
            pending.append(crossing)
        else:
            points.append(pending.pop())
    refined = np.array(points + pending[::-1])
    offsets = (refined - profiler.minimum.point.x[profiler.indices]) @ inverse_axes.T @ [1, 1j]
    is_star_shaped = np.angle(offsets[1:] * offsets[:-1].conj()).min() > -_MIN_REVERSE_ANGLE
    return polygon if is_star_shaped else refined


class _LevelSearch:
    """Finds where the profile has risen by `delta_cost`. Each refit starts from the latest inner point."""

    def __init__(self, profiler: Profiler, delta_cost: float) -> None:
        self._profiler, self._delta_cost, self._previous = profiler, delta_cost, profiler.minimum.point
        self._low, self._high = (bound[profiler.indices] for bound in profiler.problem.bounds[:2])

    def _evaluate_profile(self, values: Array) -> tuple[float, Point | None]:
        """Return the cost above the level, which is infinite outside the bounds and the domain."""
        is_allowed = ((values >= self._low) & (values <= self._high)).all()
        if not is_allowed or (point := self._profiler.find_minimum(values, self._previous)) is None:
            return math.inf, None
        best = self._profiler.minimum.point
        level = self._delta_cost * self._profiler.get_level_scale(values - best.x[self._profiler.indices])
        if (excess := point.value - best.value - level) < 0:
            self._previous = point
        return float(excess), point

    def find_crossing(self, origin: Array, normal: Array) -> Array:
        """Return the nearest crossing: along `normal` from an inner `origin`, and else against it.

        Return `origin` if there is none.
        """
        excess, point = self._evaluate_profile(origin)
        is_inside = excess < 0
        direction, distance, near, far = normal if is_inside else -normal, 0.0, 0.0, math.inf
        for _ in range(_MAX_ITERATIONS):
            if abs(excess) < _LEVEL_TOLERANCE * self._delta_cost:
                return origin + distance * direction
            near, far = (distance, far) if (excess < 0) == is_inside else (near, distance)
            if far - near < _BRACKET_TOLERANCE:
                return origin + (near if is_inside else far) * direction
            slope = 0.0 if point is None else float(point.gradient[self._profiler.indices] @ direction)
            step = -excess / slope if slope else math.nan
            if far < math.inf:
                distance = distance + step if near < distance + step < far else (near + far) / 2
            elif near > (_MAX_DISTANCE if is_inside else 1.0):
                break
            else:
                max_step = _FIRST_STEP + (_STEP_GROWTH - 1) * near
                distance += min(_NEWTON_OVERSHOOT * step, max_step) if step > 0 else max_step
            excess, point = self._evaluate_profile(origin + distance * direction)
        return origin
