"""The change of variable that makes an integral towards an infinite bound finite.

Beyond the outermost breakpoint, the nodes are uniform in ln(1 + distance / scale). A scan over distances from
1e-30 to 1e100 finds the scale and the distance at which the integrand becomes negligible. The scan is part of
the formula, so it follows the parameters, and each event or outer node has its own.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fitkit.graph import Argument, Array, Expression, Observable, convert_to_expression
from fitkit.graph.functions import clip, expm1, log, log1p, maximum, minimum, where
from fitkit.graph.logarithms import split_exponent
from fitkit.graph.tables import EVENTS, Axis, Column, reduce_max
from fitkit.pdfs.integration.breakpoints import find_breakpoints, stack_rows
from fitkit.pdfs.integration.substitution import substitute_expression

type Box = Mapping[Observable, tuple[Argument, Argument]]

#: The finite value that replaces an infinite bound.
MAX_DISTANCE = 1e100
#: The maximum magnitude of a breakpoint. A larger one, such as 1 / slope at slope = 0, counts as undefined.
_MAX_BREAKPOINT = 1e30
#: Thresholds on ln(distance · integrand) relative to its maximum: for the scale, for the cutoff, and for the
#: last finite value of an integrand that converges.
_LOG_SCALE_THRESHOLD, _LOG_CUTOFF_THRESHOLD, _LOG_DIVERGENCE_THRESHOLD = -2, -40, -20


class Tail(NamedTuple):
    """The `distance` from the anchor, and its derivative by the position in [0, 1]."""

    distance: Expression
    jacobian: Expression


def build_tail(
    integrand: Expression,
    x: Observable,
    anchor: Expression,
    bound: Expression,
    sign: int,
    position: Expression,
    inner_box: Box,
    is_dense: bool,
) -> Tail:
    """Map `position` onto the interval from `anchor` to `bound`, which lies in the direction of `sign`.

    The Jacobian is NaN if the integral diverges. `inner_box` holds the inner integration variables.
    """
    axis, distances = Axis("scan of a tail"), _compute_scan_distances(is_dense)
    length = sign * (bound - anchor)
    distance, next_distance = (
        minimum(Column("distance", axis, values), length) for values in (distances[:-1], distances[1:])
    )
    log_value = substitute_expression(_build_log_profile(integrand, inner_box), {x: anchor + sign * distance})
    log_mass = log_value + log(distance)
    is_valid = log_mass < math.inf
    log_max = reduce_max(axis, where(is_valid, log_mass, -math.inf))

    def find_max_above_threshold(threshold: float, value: Expression) -> Expression:
        return reduce_max(axis, where(is_valid & (log_mass - log_max > threshold), value, 0))

    last_valid = reduce_max(axis, where(is_valid, distance, 0))
    cutoff = minimum(find_max_above_threshold(_LOG_CUTOFF_THRESHOLD, next_distance), last_valid)
    scale = 1 / maximum(find_max_above_threshold(_LOG_SCALE_THRESHOLD, 1 / distance), 1 / MAX_DISTANCE)
    is_divergent = (log_max > -math.inf) & (
        find_max_above_threshold(_LOG_DIVERGENCE_THRESHOLD, distance) >= last_valid
    )
    is_divergent &= (last_valid < length) | (length > MAX_DISTANCE / 2)
    extent = log1p(where(cutoff < length, cutoff, length, smooth=True) / scale)
    stretched = scale * expm1(extent * position)
    return Tail(stretched, where(is_divergent, math.nan, extent, smooth=True) * (scale + stretched))


def _compute_scan_distances(is_dense: bool) -> Array:
    """Return ascending distances, with a ratio of 4 from 1e-15 to 1e15, or of 1.004 if `is_dense`."""
    middle = np.geomspace(1e-15, 1e15, 16384 if is_dense else 51)
    return np.r_[np.geomspace(1e-30, 1e-18, 4), middle, np.geomspace(1e20, MAX_DISTANCE, 17), MAX_DISTANCE]


def _build_log_profile(
    integrand: Expression, box: Mapping[Observable, tuple[Argument, Argument]]
) -> Expression:
    """Maximise ln |integrand| over the breakpoints and a coarse grid of each variable in `box`."""
    factor, exponent = split_exponent(integrand)
    profile = where(factor == 0, -math.inf, exponent + log(abs(factor)))
    for y, (low, high) in reversed(list(box.items())):
        fraction = Column("fraction", axis := Axis("scan of an inner variable"), (np.arange(24) + 0.5) / 24)
        low, high = limit_bound(low), limit_bound(high)
        grid = low + (high - low) * fraction
        if math.isinf(y.high - y.low):
            offsets = np.geomspace(1e-9, 1e9, 12)
            grid = clip(clip(0, low, high) + Column("offset", axis, np.r_[-offsets, offsets]), low, high)
        tables = [grid]
        if points := find_breakpoints(integrand, y):
            index = Column("breakpoint", Axis("breakpoints of an inner variable"), np.arange(len(points)))
            tables.append(clip_open_point(stack_rows(points, index), low, high))
        maxima = [_maximise_over_table(profile, y, table) for table in tables]
        profile = maximum(maxima[0], maxima[-1])
        # Eliminate y, so that the breakpoints of the next variable do not contain it.
        integrand = substitute_expression(integrand, {y: points[0] if points else np.clip(1.0, *y.range)})
    return profile


def _maximise_over_table(profile: Expression, y: Observable, table: Expression) -> Expression:
    value = substitute_expression(where(profile < math.inf, profile, -math.inf), {y: table})
    for axis in table.axes - profile.axes - {EVENTS}:
        value = reduce_max(axis, value)
    return value


def limit_bound(bound: Argument, limit: float = MAX_DISTANCE) -> Expression:
    """Replace an infinite `bound` by ±`limit`."""
    bound = convert_to_expression(bound)
    return where(bound > limit, limit, where(bound < -limit, -limit, bound, smooth=True), smooth=True)


def clip_open_point(point: Expression, low: Expression, high: Expression) -> Expression:
    """Clip `point` to [low, high], after replacing NaN and values beyond `_MAX_BREAKPOINT` by 0."""
    return clip(where(abs(point) < _MAX_BREAKPOINT, point, 0), low, high)
