"""One uniform lattice of true values for all rows of a convolution's table.

If both factors are smooth on the scale of a resolution with light tails, the trapezoidal rule on this lattice
converges exponentially. The physics shape is evaluated once per lattice node, and each row sums over a window
of those values. A `LineIntegral` would evaluate both factors at every node of every row.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fitkit.graph import Array, Expression
from fitkit.graph.derivatives import has_nonsmooth_dependence
from fitkit.graph.expression import REDUCTIONS, sort_nodes_topologically
from fitkit.graph.functions import exp, maximum, stop_gradient
from fitkit.graph.logarithms import build_stable_log, split_exponent
from fitkit.graph.substitution import substitute_nodes
from fitkit.graph.tables import Axis, Bindings, Column, reduce_max, sum_over, take
from fitkit.pdfs.convolution.factors import X_TRUE, Factor
from fitkit.pdfs.convolution.line_integral import ScaledSums, rescale_integrand
from fitkit.pdfs.integration import substitute_expression
from fitkit.pdfs.integration.python_functions import has_python_call

#: The weight of the outermost nodes in the error estimate, to detect an integrand that has not decayed.
_EDGE_WEIGHT = 30
#: In units of the resolution's scale. Beyond `_MAX_HALF_WIDTH`, a sum can underflow.
_MIN_HALF_WIDTH, _MAX_PREDICTED_HALF_WIDTH, _MAX_HALF_WIDTH, _INITIAL_STEP = 12.0, 17.0, 34.0, 1 / 11
#: The width of a panel at a peak in the same units, and its growth with the distance in either kind of tail.
_PEAK_PANEL_WIDTH, _LIGHT_TAIL_GROWTH, _HEAVY_TAIL_GROWTH, _MAX_PREDICTED_PANELS = 0.6, 0.05, 0.2, 64
#: A longer window is slower than a `LineIntegral`.
_MAX_WINDOW_NODES = 3000
#: The limit on the width of the range in steps, so that lattice indices are exact.
_MAX_LATTICE_INDEX = 2.0**40
#: The panel width, in units of the resolution's scale, at which the interpolation error is negligible.
_MIN_PANEL_WIDTH = 0.1
#: The irrational ratio of two steps, so that no frequency is a multiple of both sampling frequencies.
_ALIAS_STEP_RATIO = (math.sqrt(5) - 1) / 2


class OffsetGrid(NamedTuple):
    """The window of offsets within `half_width` of the peak of a resolution, at intervals of `step`."""

    half_width: float
    step: float
    #: The width of that peak.
    scale: float

    def is_within_limits(self, range_width: float) -> bool:
        """Return whether the grid is usable, which it is not if `scale` is 0 or NaN."""
        max_half_width = min(_MAX_HALF_WIDTH * self.scale, _MAX_WINDOW_NODES / 2 * self.step)
        return range_width < _MAX_LATTICE_INDEX * self.step < math.inf and self.half_width <= max_half_width

    def is_aliased(self, failed_panel_widths: Array) -> bool:
        """Return whether a panel failed its interpolation check although it is far narrower than `scale`.

        A period of the physics shape near `step` aliases alike on the rule with half the nodes. It shows only
        as a mismatch at the rows that have a lattice of their own, which splitting a panel cannot remove.
        """
        return bool((failed_panel_widths < _MIN_PANEL_WIDTH * self.scale).any())

    def shift_aliases(self) -> OffsetGrid:
        """Return a finer grid whose step is incommensurate with `step`."""
        return self._replace(step=_ALIAS_STEP_RATIO * self.step)

    def reduce_step(self, error: float, target_error: float) -> OffsetGrid:
        """Return the grid that reaches `target_error`, if ln(error) is proportional to 1 / step."""
        ratio = min(max(math.log(error) / math.log(target_error), 0.01), 0.8)
        # On the first grid, an error of order 1 may be an alias of the rule with half the nodes.
        if ratio < 0.15 and self.step == _INITIAL_STEP * self.scale:
            return self.shift_aliases()
        return self._replace(step=self.step * ratio)


def predict_layout(
    scale: float, peaks: Sequence[float], low: float, high: float
) -> tuple[OffsetGrid | None, Array | None]:
    """Predict a grid and the edges of the panels from `low` to `high`, without evaluating the convolution.

    The convolution is smooth on the `scale` of the resolution, so the prediction usually passes the error
    checks. A light tail is assumed to extend from `peaks` to the nearer bound. The grid is None if it is not
    usable, and the edges are None also if there would be too many.
    """
    tail_length = max(min(min(peaks) - low, high - max(peaks)), 0.0)
    half_width = min(max(tail_length + 3 * scale, _MIN_HALF_WIDTH * scale), _MAX_PREDICTED_HALF_WIDTH * scale)
    if not (grid := OffsetGrid(half_width, _INITIAL_STEP * scale, scale)).is_within_limits(high - low):
        return None, None
    edges = [low]
    while edges[-1] < high and len(edges) <= _MAX_PREDICTED_PANELS:
        distance = min(abs(edges[-1] - peak) for peak in peaks)
        growth = _LIGHT_TAIL_GROWTH * distance + _HEAVY_TAIL_GROWTH * max(distance - tail_length, 0.0)
        edges.append(edges[-1] + _PEAK_PANEL_WIDTH * scale + growth)
    return grid, np.interp(edges, (low, edges[-1]), (low, high)) if edges[-1] >= high else None


class _LatticeColumns[T](NamedTuple):
    """The columns of a `LatticeIntegral`, or the arrays that are bound to them."""

    #: Per row of the table: the half width of the grid, the lattice index at which the row's window starts,
    #: and the distance of the row from the middle node of that window.
    half_width: T
    first_node: T
    phase: T
    #: Per lattice node: the row from which its position is measured, its distance from it, and its weight.
    anchor_row: T
    distance: T
    weight: T
    #: Per node of the window: its index, its offset from the middle, and its weight in the error estimate.
    node_index: T
    offset: T
    null_rule: T


class LatticeIntegral(NamedTuple):
    """The convolution at each row of a table, as `sums` over the window of an `OffsetGrid`.

    Attributes
    ----------
    scale : Expression
        The width of the resolution's peak, which for a Gaussian is the standard deviation.
    log_edge_ratio : Expression
        ln(resolution / its peak value) at the higher end of the window.
    """

    sums: ScaledSums
    scale: Expression
    log_edge_ratio: Expression
    columns: _LatticeColumns[Column]

    @classmethod
    def build_integral(cls, physics: Factor, resolution: Factor, x: Expression) -> LatticeIntegral | None:
        """Build the integral at the rows `x`, or return None if the structure of a factor rules it out."""
        if len(physics.steps) or len(resolution.steps) or len(resolution.breakpoints) != 1:
            return None
        nodes = sort_nodes_topologically([resolution.formula])
        if has_python_call(physics.formula) or any(node.op in (*REDUCTIONS, "call") for node in nodes):
            return None
        if has_nonsmooth_dependence(physics.formula + resolution.formula, [X_TRUE], in_events=False):
            return None
        (rows,), lattice, window = x.axes, Axis("lattice nodes"), Axis("window")
        half_width, first_node, phase = (Column(name, rows) for name in ("half width", "first node", "phase"))
        anchor_row, distance, weight = (Column(n, lattice) for n in ("anchor row", "distance", "weight"))
        index, offset, null_rule = (Column(name, window) for name in ("index", "offset", "null rule"))
        centre, log_shape = stop_gradient(resolution.breakpoints[0]), build_stable_log(resolution.formula)

        true_value = take(x, anchor_row) - centre + distance
        shape, log_scale = rescale_integrand(
            substitute_expression(physics.formula, {X_TRUE: true_value}), lambda e: reduce_max(lattice, e)
        )
        factor, exponent = split_exponent(resolution.formula)
        log_peak = stop_gradient(substitute_nodes(exponent, {X_TRUE: centre}))
        kernel = substitute_nodes(factor * exp(exponent - log_peak), {X_TRUE: centre + (phase - offset)})
        term = take(weight * shape, first_node + index) * kernel
        sums = ScaledSums(sum_over(window, term), sum_over(window, null_rule * term), log_scale + log_peak)
        left, right, peak = (
            substitute_nodes(log_shape, {X_TRUE: point})
            for point in (centre - half_width, centre + half_width, centre)
        )
        columns = _LatticeColumns(
            half_width, first_node, phase, anchor_row, distance, weight, index, offset, null_rule
        )
        return cls(sums, resolution.estimate_scale(centre), maximum(left, right) - peak, columns)

    def bind_grid(self, grid: OffsetGrid | None, positions: Array, peak_count: int) -> Bindings:
        """Return the columns for rows at ascending `positions`, followed by `peak_count` rows that move.

        Each of those has a lattice of its own, with a node on its peak. Without a grid, the window is empty.
        """
        row_count = len(positions) + peak_count
        if grid is None:
            lengths = *[row_count] * 3, 1, 1, 1, 0, 0, 0
            return dict(zip(self.columns, map(np.zeros, lengths), strict=True))
        step, count = grid.step, math.ceil(grid.half_width / grid.step + 0.5)
        k = np.arange(-count, count + 1.0)
        centres = np.rint((positions - positions[0]) / step)
        # The lattice holds only the nodes that some window covers, so a narrow resolution leaves gaps.
        new_counts = np.minimum(np.diff(centres, prepend=-math.inf), len(k)).astype(np.intp)
        ends = np.append(new_counts, np.full(peak_count, len(k))).cumsum()
        rows = np.repeat(np.arange(row_count), np.diff(ends, prepend=0))
        window_offsets = np.arange(ends[-1]) - ends[rows] + count + 1
        arrays = _LatticeColumns[Array](
            half_width=np.full(row_count, grid.half_width),
            first_node=ends - float(len(k)),
            phase=np.append(positions - positions[0] - centres * step, np.zeros(peak_count)),
            anchor_row=np.where(rows < len(positions), 0.0, rows),
            distance=(np.append(centres, np.zeros(peak_count))[rows] + window_offsets) * step,
            weight=np.full(len(rows), step),
            node_index=k + count,
            offset=k * step,
            null_rule=np.cos(math.pi * k) * np.where(abs(k) == count, _EDGE_WEIGHT, 1),
        )
        return dict(zip(self.columns, arrays, strict=True))
