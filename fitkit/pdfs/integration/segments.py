"""One direction of a numerical integral: its range, split into segments in which the integrand is smooth."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fitkit.graph import Argument, Array, Expression, Observable, convert_to_expression
from fitkit.graph.expression import ONE, ZERO, sort_nodes_topologically
from fitkit.graph.functions import clip, maximum, minimum, stop_gradient, where
from fitkit.graph.tables import EVENTS, Axis, Column, collect_observables, take
from fitkit.pdfs.integration.breakpoints import clip_point, find_breakpoints
from fitkit.pdfs.integration.curved_boundaries import (
    build_corner_conditions,
    find_curved_boundaries,
    find_last_transition,
)
from fitkit.pdfs.integration.endpoint_poles import build_pole_exponent
from fitkit.pdfs.integration.gauss_panels import Panels
from fitkit.pdfs.integration.moving_steps import OUTER_STEPS, MovingSteps
from fitkit.pdfs.integration.narrow_peaks import (
    MAX_BREAKPOINTS,
    MAX_SCALAR_BREAKPOINTS,
    find_transition_points,
    scan_exponent_maxima,
)
from fitkit.pdfs.integration.python_functions import build_peak_breakpoints, collect_python_calls
from fitkit.pdfs.integration.tails import Box as Box
from fitkit.pdfs.integration.tails import build_tail, clip_open_point, limit_bound

_MAX_STEPS = 10_000


class Direction(NamedTuple):
    """The quadrature nodes along one observable.

    Attributes
    ----------
    start, end : Expression
        The bounds of the segment that contains each node.
    point, jacobian : Expression
        The value of the observable at each node, and its derivative by `position`. The map is linear, except
        on an open range: towards an infinite bound, and from a pole at 0.
    segment_count : int
        The number of segments.
    step_count : int
        The number of segment bounds that are bin edges of a template.
    """

    axis: Axis
    segment: Column
    position: Column
    weight: Column
    null_rule: Column
    start: Expression
    end: Expression
    point: Expression
    jacobian: Expression
    segment_count: int
    step_count: int

    @classmethod
    def build_unit_segments(cls, axis: Axis, segment_count: int, step_count: int) -> Direction:
        """Build the segments [k, k + 1] for k in range(segment_count)."""
        segment, position, weight, null_rule = (
            Column(n, axis) for n in ("segment", "position", "weight", "null rule")
        )
        geometry = segment, segment + 1, segment + position, ONE
        return cls(axis, segment, position, weight, null_rule, *geometry, segment_count, step_count)

    @classmethod
    def build_segments(
        cls,
        axis: Axis,
        integrand: Expression,
        x: Observable,
        box: Box,
        has_finite_bounds: bool,
        peaks: Sequence[Expression],
    ) -> Direction:
        """Split the interval of `x` at its breakpoints. `box` also holds the inner integration bounds.

        `peaks` are further breakpoints, to which no limit applies.
        """
        is_open = [not has_finite_bounds and _can_be_infinite(*p) for p in zip(box[x], x.range, strict=True)]
        low, high = map(limit_bound if any(is_open) else convert_to_expression, box[x])
        # A binned cost has already split its bins at the template edges.
        steps = _collect_steps(integrand, x, low, high) if low.axes | high.axes <= {EVENTS} else np.zeros(0)
        is_scalar = (
            set(collect_observables(integrand, low, high)) == set(box) == {x} and len(integrand.axes) == 1
        )
        max_count = MAX_SCALAR_BREAKPOINTS if is_scalar and not len(steps) else MAX_BREAKPOINTS
        clip_to_bounds = clip_open_point if any(is_open) else clip_point
        points = [
            clip_to_bounds(p, low, high)
            for p in _collect_breakpoints(integrand, x, box, any(is_open), is_scalar)
        ]
        points = [point for point in points if point is not low and point is not high][:max_count]
        calls = collect_python_calls(integrand, x) if is_scalar else []
        for call in calls:
            points += [clip_to_bounds(p, low, high) for p in build_peak_breakpoints(call, x, low, high)]
        points = list(dict.fromkeys([*points, *(clip_to_bounds(peak, low, high) for peak in peaks)]))
        if is_scalar and not (any(is_open) or len(steps) or low.axes or high.axes):
            points += scan_exponent_maxima(integrand, x, low, high)
        if all(is_open) and not points:
            points = [clip_open_point(ZERO, low, high)]
        direction = cls.build_unit_segments(axis, 1 + len(points) + len(steps), len(steps))
        if len(steps):
            start, end = (clip(b, low, high) for b in merge_segment_bounds(direction.segment, steps, points))
        else:
            start, end = _sort_segment_bounds(direction.segment, low, high, points)
        fraction: Expression = direction.position
        stretch = ONE
        exponent = build_pole_exponent(integrand, x) if math.isinf(x.high) and len(box) == 1 else None
        if exponent is not None:
            exponent = where(start == 0, exponent, 1, smooth=True)
            fraction, stretch = fraction**exponent, exponent * fraction ** (exponent - 1)
        point, jacobian = start + (end - start) * fraction, end - start
        knots = [*points, *(clip(step, low, high) for step in steps[[0, -1] if len(steps) else []])]
        inner_box = {y: bounds for y, bounds in box.items() if y is not x}
        for sign, bound, opposite in itertools.compress([(-1, low, high), (1, high, low)], is_open):
            anchor = functools.reduce(maximum if sign > 0 else minimum, knots or [opposite])
            position = fraction if sign > 0 else 1 - fraction
            tail = build_tail(integrand, x, anchor, bound, sign, position, inner_box, bool(calls))
            is_tail = direction.segment == (direction.segment_count - 1 if sign > 0 else 0)
            point = where(is_tail, anchor + sign * tail.distance, point)
            jacobian = where(is_tail, tail.jacobian, jacobian)
        return direction._replace(start=start, end=end, point=point, jacobian=jacobian * stretch)

    def bind_panels(self, panels: Panels, with_probes: bool = False) -> dict[Column, Array]:
        """Return the column values for `panels`, optionally with error probes near the segment bounds."""
        arrays = panels.tabulate_nodes_and_probes() if with_probes else panels.tabulate_nodes()
        columns = self.segment, self.position, self.weight, self.null_rule
        return {column: values.ravel() for column, values in zip(columns, arrays, strict=True)}


def _can_be_infinite(bound: Argument, range_bound: float) -> bool:
    bound = convert_to_expression(bound)
    return math.isinf(bound.payload if bound.op == "constant" else range_bound)


def _collect_breakpoints(
    integrand: Expression, x: Observable, box: Box, is_open: bool, is_scalar: bool
) -> list[Expression]:
    """Collect the breakpoints in `x` that may lie in its range. An open interval cannot be scanned."""
    inner, (low, high) = {y for y in box if y is not x}, map(convert_to_expression, box[x])
    is_binned = any(convert_to_expression(bound).axes for bounds in box.values() for bound in bounds)
    conditions = [c for c in find_curved_boundaries(integrand, x) if inner.isdisjoint(collect_observables(c))]
    # An inner integral is non-smooth in x where one of its breakpoints becomes defined or exits `box`.
    for y in (y for y in box if y in inner):
        boundaries = [p for p in find_breakpoints(integrand, y, detach_peaks=True) if p.op != "frozen"]
        integrand = sum((clip_point(boundary, *box[y]) for boundary in boundaries), integrand)
        if is_binned:
            conditions += build_corner_conditions(
                boundaries, [convert_to_expression(bound) for bound in box[y]], x
            )
    intervals = () if is_open else ((low, high), (high, low))
    scanned = [find_last_transition(c, x, *bounds) for c in conditions for bounds in intervals]
    points = find_breakpoints(integrand, x, detach_peaks=True)
    if is_scalar:
        known = {*points, *map(stop_gradient, points)}
        points += [point for point in find_transition_points(integrand, x) if point not in known]
    return [
        point
        for point in [*scanned, *points]
        if inner.isdisjoint(collect_observables(point))
        and (point.op != "constant" or x.low < point.payload < x.high)
    ]


def _collect_steps(integrand: Expression, x: Observable, low: Expression, high: Expression) -> Array:
    """Collect the edges in (low, high) of the constant tables that `x` is located in or compared with."""
    tables = [
        arg.values
        for node in sort_nodes_topologically([integrand])
        if node.op in ("locate", "less", "less_equal") and any(arg is x for arg in node.args)
        for arg in node.args
        if isinstance(arg, Column) and arg.values is not None
    ]
    edges: Array = np.unique(np.concatenate([[], *tables]))
    edges = edges[edges > (low.payload if low.op == "constant" else x.low)]
    edges = edges[edges < (high.payload if high.op == "constant" else x.high)]
    return edges if len(edges) <= _MAX_STEPS else edges[:0]


def _sort_segment_bounds(
    segment: Column, low: Expression, high: Expression, points: list[Expression]
) -> tuple[Expression, Expression]:
    """Return the bounds of each segment between `points`, with one sort that all quadrature nodes share."""
    ordered: list[Expression] = []
    for point in points:
        for index, other in enumerate(ordered):  # a symbolic insertion sort: the order may change in a fit
            ordered[index], point = minimum(other, point), maximum(other, point)
        ordered.append(point)
    bounds = [low, *ordered, high]
    start, end = bounds[0], bounds[1]
    for k in range(1, len(bounds) - 1):
        start, end = where(segment >= k, bounds[k], start), where(segment >= k, bounds[k + 1], end)
    return start, end


def merge_segment_bounds(
    segment: Expression, steps: ArrayLike | MovingSteps, points: Sequence[Expression]
) -> list[Expression]:
    """Return both bounds of each segment of the real line, split at sorted `steps` and unsorted `points`.

    Inserting c into an increasing sequence s gives the sequence min(max(c, s[k - 1]), s[k]).
    """
    if isinstance(steps, MovingSteps):
        table = steps.table
    else:
        table = Column("step", Axis("steps"), np.r_[OUTER_STEPS[0], steps, OUTER_STEPS[1]])
    window = [take(table, segment + shift) for shift in range(-len(points), 2)]
    for point in points:
        window = [
            clip_bound_above(clip_bound_below(point, lower), upper)
            for lower, upper in itertools.pairwise(window)
        ]
    return window


def clip_bound_above(end: Expression, point: Argument) -> Expression:
    """Return min(end, point): the integration bound for the branch of a shape below the breakpoint `point`.

    It uses the comparison of `clip_bound_below`, so at end == point exactly one of them depends on `end`.
    """
    return where(end > point, point, end, smooth=True)


def clip_bound_below(end: Expression, point: Argument) -> Expression:
    """Return max(end, point): the integration bound for the branch above the breakpoint `point`."""
    return where(end > point, end, point, smooth=True)
