"""A convolution computed at a few hundred nodes in each evaluation, and interpolated for the events.

Its logarithm is a polynomial in each panel, so it is never negative and keeps its relative accuracy in the
tails. Table look-ups dominate the cost per event, so each polynomial is resampled as a parabola in each of
`_CELL_COUNT` cells. Test points check the error in every evaluation, and a failure triggers a new layout.

The derivatives of the convolution f by the parameters are interpolated as f'/f and f''/f. Those of ln f would
not do: where a tail is proportional to a small parameter p, such as a width or a fraction, f''/f would be
the difference of two interpolants of order 1/p².
"""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np
from numpy.polynomial.legendre import leggauss, legvander

from fitkit.graph import Argument, Array, Expression, Observable
from fitkit.graph.expression import ONE, ZERO
from fitkit.graph.functions import clip, exp, floor, maximum, minimum, sqrt, stop_gradient, where
from fitkit.graph.parameter import collect_parameters
from fitkit.graph.tables import AdaptiveAxis, Axis, Bindings, Column, locate_row, reduce_max, sum_over, take
from fitkit.pdfs.convolution.integrand import Integrand
from fitkit.pdfs.convolution.line_integral import (
    LINE_TOLERANCE,
    MAX_LEVEL,
    LineIntegral,
    ScaledSums,
    build_divergence_error,
    build_max_rule_error,
    build_trapezoidal_rule,
    exponentiate_finite_values,
    get_tail_tolerance,
)
from fitkit.pdfs.convolution.offset_grid import LatticeIntegral, OffsetGrid, predict_layout
from fitkit.pdfs.domain import Requirement
from fitkit.pdfs.integration import Evaluate
from fitkit.pdfs.integration.python_functions import has_python_call

_ORDER = 8
_NODES, _WEIGHTS = leggauss(_ORDER)
#: The rows of a panel: the Gauss nodes between two test points near the bounds, where the error is largest.
_ROW_POSITIONS = (1 + np.array([-0.9993, *_NODES, 0.9991])) / 2
_TOLERANCE = 1e-6  # the relative error at the test points
_SAFETY_FACTOR = 10  # tolerance / error of a new layout, so that it stays valid after parameter changes
#: Each level above MAX_LEVEL multiplies the tolerance by 10, for non-smooth points without a breakpoint.
_RELAXED_LEVELS = 3
_MIN_PANEL_WIDTH, _MAX_PANELS = 1e-10, 1000
#: The cells per panel, and the position in [-1, 1] of the outer nodes of a cell's parabola.
_CELL_COUNT, _CELL_NODE = 64, math.sqrt(0.75)
_MAX_GRID_ITERATIONS = 16
#: The truncation error depends exponentially on the parameters, so a new grid needs a large margin.
_TRUNCATION_SAFETY_FACTOR = 1e4


def _build_parabola_columns() -> list[Column]:
    """Tabulate the weight of each Gauss node in each cell of a panel, for the three powers of a parabola."""
    offsets, axis = _CELL_NODE * np.arange(-1, 2), Axis("weights")
    points = (2 * np.arange(_CELL_COUNT) + 1 + offsets[:, None]) / _CELL_COUNT - 1
    weights = legvander(points, _ORDER - 1) @ np.linalg.inv(legvander(_NODES, _ORDER - 1))
    coefficients = np.linalg.solve(np.vander(offsets, increasing=True), weights.reshape(3, -1))
    return [Column("Lagrange weight", axis, row) for row in coefficients]


_PARABOLA_WEIGHTS = _build_parabola_columns()
_NODE = Column("node", Axis("nodes of a panel"), np.arange(_ORDER))
_WEIGHT = Column("weight", _NODE.axis, _WEIGHTS)


class InterpolationTable(AdaptiveAxis):
    """The convolution in the range of `x`, for parameter values that meet `requirements`.

    The table of an inner convolution extends the range by `padding` on each side, at a tighter tolerance.
    """

    def __init__(
        self, integrand: Integrand, x: Observable, requirements: Sequence[Requirement], padding: float = 0.0
    ) -> None:
        super().__init__(f"convolution in {x.name!r}")
        peaks = integrand.peaks
        self._sign_checks = [(r.violation, r.text) for r in requirements if r.only_if is not None]
        self._range, self._peaks = (x.low - padding, x.high + padding), peaks
        self._initial_edges = np.union1d(np.linspace(*x.range, 9), self._range)
        self._base_tolerance = _TOLERANCE / 100 if padding else _TOLERANCE
        self._panels = Axis("panels")
        self._index, self._start, self._width = (Column(n, self._panels) for n in ("panel", "start", "width"))
        self._position, self._peak, self._tolerance = (Column(n, self) for n in ("x", "peak", "tolerance"))
        self._row, self._is_grid = Column("row", self), Column("is on a grid", self)
        self._tail_tolerance = Column("tail tolerance", self)
        position: Expression = self._position
        # A uniform grid can miss a narrow peak even outside the range, so its test points are not clipped.
        low, high = (where(self._is_grid, *pair) for pair in zip((-1e300, 1e300), self._range, strict=True))
        for index, peak in enumerate(peaks):
            position = where(self._peak == index, stop_gradient(peak), position)
        position = stop_gradient(clip(position, low, high))
        # The layout selects one of the two rules, and leaves an axis of the other empty.
        self._line = LineIntegral(integrand.build_line_integrand(position), Axis("points on the line"))
        self._lattice = None if padding else LatticeIntegral.build_integral(*integrand, position)
        sums = self._line.sums
        if self._lattice is not None:
            pairs = zip(self._lattice.sums, sums, strict=True)
            sums = ScaledSums._make(where(self._is_grid, *pair, smooth=True) for pair in pairs)
        # Two tables, which one loop fills: ln f without derivatives, and 0 with the derivatives f'/f, f''/f.
        self._log_value = stop_gradient(sums.build_log_value())
        self._change = sums.build_relative_change()
        is_in_range = (position >= x.low) & (position <= x.high)
        self._log_max = stop_gradient(reduce_max(self, where(is_in_range, self._log_value, -math.inf)))
        self._parameters = collect_parameters(integrand.physics.formula, integrand.resolution.formula)
        self._has_python_call = any(has_python_call(factor.formula) for factor in integrand)
        self._cell = Column("cell", Axis("cells"))
        panel = floor((self._cell + 0.5) / _CELL_COUNT)
        row = _ORDER * (self._cell - _CELL_COUNT * panel) + _NODE
        # The three coefficients of each cell; per-event evaluation reads only these.
        self._log_parabolas, self._change_parabolas = (
            [sum_over(_NODE.axis, take(w, row) * _take_node(table, panel, _NODE)) for w in _PARABOLA_WEIGHTS]
            for table in (self._log_value, self._change)
        )
        self._errors = self._estimate_errors(position, sums.build_relative_error())
        self.refinement_increment = reduce_max(
            self, functools.reduce(operator.or_, (e > 1 for e in self._errors[1:]))
        )

    def __call__(self, x: Expression) -> Expression:
        log_value, ratio = self._interpolate_factors(*self._locate_panel(x))
        return ratio * exponentiate_finite_values(log_value)

    def integrate_interval(self, low: Expression, high: Expression) -> Expression:
        log_value, change = (_take_node(t, self._index, _NODE) for t in (self._log_value, self._change))
        values = (1 + change) * self._compute_scaled_value(log_value)
        integrals = 0.5 * self._width * sum_over(_NODE.axis, _WEIGHT * values)
        if ((low <= self._range[0]) & (high >= self._range[1])) is ONE:
            return exp(self._log_max) * sum_over(self._panels, integrals)
        (first, start), (last, end) = self._locate_panel(low), self._locate_panel(high)
        body = sum_over(self._panels, where((self._index > first) & (self._index < last), integrals, 0))
        head = self._integrate_partial_panel(first, start, where(first < last, 1, end))
        tail = self._integrate_partial_panel(last, where(first < last, -1, end), end)
        return exp(self._log_max) * (body + (head + tail))

    def _locate_panel(self, x: Expression) -> tuple[Expression, Expression]:
        """Return the panel index of `x`, and its local coordinate in [-1, 1]."""
        panel = locate_row(self._start, x)
        return panel, (x - take(self._start, panel)) * take(2 / self._width, panel) - 1

    def _interpolate_factors(
        self, panel: Expression, coordinate: Expression
    ) -> tuple[Expression, Expression]:
        """Return ln f without derivatives by the parameters, and a factor of value 1 that has those of f."""
        cell = clip(floor(stop_gradient(_CELL_COUNT / 2 * (coordinate + 1))), 0, _CELL_COUNT - 1)
        u = _CELL_COUNT * (coordinate + 1) - 2 * cell - 1
        row = _CELL_COUNT * panel + cell
        log_value, relative_change = (
            take(constant, row) + u * (take(linear, row) + u * take(quadratic, row))
            for constant, linear, quadratic in (self._log_parabolas, self._change_parabolas)
        )
        return log_value, 1 + relative_change

    def _compute_scaled_value(self, log_value: Expression) -> Expression:
        """Return the value divided by the maximum. `abs` keeps sums from rescaling it in log space."""
        return abs(exponentiate_finite_values(log_value - self._log_max))

    def _integrate_partial_panel(self, panel: Expression, start: Expression, end: Expression) -> Expression:
        axis = Axis("points in a panel")
        node, weight = Column("point", axis, (1 + _NODES) / 2), Column("weight", axis, _WEIGHTS / 4)
        log_value, ratio = self._interpolate_factors(panel, start + (end - start) * node)
        values = ratio * self._compute_scaled_value(log_value)
        return take(self._width, panel) * (end - start) * sum_over(axis, weight * values)

    def _estimate_errors(self, position: Expression, rule_error: Expression) -> list[Expression]:
        """Return each row's panel, then its errors over their tolerances: interpolation, rule, truncation."""
        panel, coordinate = self._locate_panel(position)
        exact, interpolated = self._log_value, self._interpolate_factors(panel, coordinate)[0]
        has_exact, has_interpolated = abs(exact) < math.inf, abs(interpolated) < math.inf
        log_ratio = maximum(self._log_max - maximum(exact, interpolated), 0)
        tolerance = minimum(self._tolerance * (1 + (log_ratio / 10) ** 4), 0.3 * (1 + log_ratio))
        # The Gauss rule integrates a panel accurately only if log_value varies little across it.
        max_variation = 1.5 + log_ratio / 8 + (log_ratio / 100) ** 2
        variation = abs(exact - _take_node(self._log_value, panel, _ORDER // 2)) / max_variation
        error = maximum(abs(exact - interpolated) / tolerance, variation**_ORDER)
        error = where(has_exact & has_interpolated, error, 1e9 * (has_exact | has_interpolated))
        # log_value diverges at a zero of the shape, so refinement there stops at _MIN_PANEL_WIDTH.
        can_split = take(self._width, panel) > _MIN_PANEL_WIDTH * (self._range[1] - self._range[0])
        # A look-up makes the engine store this error with `exact`, and not repeat the line integral here.
        rule_error = take(rule_error, self._row)
        max_rule_error = build_max_rule_error(self._tail_tolerance, log_ratio)
        line_error = rule_error / minimum(LINE_TOLERANCE * sqrt(tolerance / _TOLERANCE), max_rule_error)
        line_error = where(can_split & has_exact & has_interpolated, line_error, 0)
        if self._lattice is None:
            return [panel, where(can_split, error, 0), line_error, ZERO]
        is_grid, is_in_table = self._is_grid, (position >= self._range[0]) & (position <= self._range[1])
        # A grid may span a kink, so the error of the rule with half the nodes is not assumed to be squared.
        tolerance = minimum(tolerance, max_rule_error * max_rule_error)
        grid_error = rule_error / where(is_in_table, tolerance, _TOLERANCE)
        grid_error *= where(is_in_table, 1, exp(minimum(exact - self._log_max + 20, 0)))
        # Beyond the grid, even the highest peak of the physics shape must contribute nothing.
        log_bound = self._lattice.log_edge_ratio + reduce_max(self, exact) - exact
        truncation_error = where(log_bound < 0, exp(log_bound) / tolerance, 1e9)
        return [
            panel,
            where(can_split & is_in_table, error, 0),
            where(is_grid, where(has_exact, grid_error, 0), line_error),
            where(is_grid & is_in_table, truncation_error, 0),
        ]

    def tabulate_columns(self, evaluate: Evaluate, refinement_level: int) -> Bindings:
        """Return a layout, cached by parameter values because toys, scans and sampling repeat them."""
        scale = ZERO if self._lattice is None else self._lattice.scale
        values = evaluate([scale, *self._peaks, *self._parameters], {})
        key, cache = values.tobytes(), _get_layout_cache(self)
        previous_level, safety_factor, layout = cache.get(key, (refinement_level, 1, None))
        # The cached layout has failed, as a predicted one may, or after template contents changed.
        if refinement_level == previous_level + 1:
            safety_factor, layout = safety_factor * _SAFETY_FACTOR, None
        if layout is None or self._has_python_call:
            width, *peaks = values[: 1 + len(self._peaks)].tolist()
            grid, edges = predict_layout(width, peaks, *self._range) if self._lattice else (None, None)
            if grid and edges is not None and safety_factor == 1:
                layout = self._bind_edges(edges, 0, grid)
            else:
                safety_factor = max(safety_factor, _SAFETY_FACTOR)
                self._reject_negative_shape(evaluate)
                layout = self._search_grid_layout(evaluate, safety_factor, grid, edges) if grid else None
                layout = layout or self._search_line_layout(evaluate, safety_factor)
        if len(cache) >= 16:
            cache.clear()
        cache[key] = refinement_level, safety_factor, layout
        return layout

    def _reject_negative_shape(self, evaluate: Evaluate) -> None:
        """Raise before a search, since refining towards each zero of such a shape takes seconds."""
        for violation, text in self._sign_checks:
            if evaluate([violation], {})[0] > 0:
                raise Requirement(violation, text).build_error(
                    {p: evaluate([p], {})[0] for p in collect_parameters(violation)}
                )

    def _search_grid_layout(
        self, evaluate: Evaluate, safety_factor: float, grid: OffsetGrid, edges: Array | None
    ) -> Bindings | None:
        """Refine a predicted `grid` and `edges`, or return None if the grid exceeds its limits."""
        initial_edges = edges = self._initial_edges if edges is None else edges
        for _ in range(_MAX_GRID_ITERATIONS):
            if not grid.is_within_limits(self._range[1] - self._range[0]):
                break
            columns = self._bind_edges(edges, 0, grid)
            panel, error, line_error, truncation_error = evaluate(self._errors, columns)
            split_counts = _count_splits(panel, error * safety_factor)
            if truncation_error.max() * _TRUNCATION_SAFETY_FACTOR > 1:
                grid = grid._replace(half_width=1.4 * grid.half_width)
            elif line_error.max() * safety_factor > 1:
                grid = grid.reduce_step(line_error.max() * _TOLERANCE, _TOLERANCE / (3 * safety_factor))
            elif grid.is_aliased(np.diff(edges)[split_counts > 1]):
                grid, edges = grid.shift_aliases(), initial_edges
            elif split_counts.max() > 1:
                edges = _split_edges(edges, split_counts)
            else:
                return columns
        return None

    def _search_line_layout(self, evaluate: Evaluate, safety_factor: float) -> Bindings:
        edges, level, max_failures = self._initial_edges, 0, math.inf
        while level <= MAX_LEVEL + _RELAXED_LEVELS:
            columns = self._bind_edges(edges, level)
            panel, error, line_error, _ = evaluate(self._errors, columns)
            if (line_error * math.sqrt(safety_factor) > 1).any():
                level += 1
                continue
            split_counts = _count_splits(panel, error * safety_factor)
            if not (failure_count := int((split_counts > 1).sum())):
                return columns
            if failure_count > max_failures:  # a persistent error is quadrature noise
                level, max_failures = level + 1, math.inf
                continue
            edges = _split_edges(edges, split_counts)
            max_failures = max(failure_count, 8) if split_counts.max() <= 4 else math.inf
            if len(edges) > _MAX_PANELS:
                edges, level, max_failures = self._initial_edges, level + 1, math.inf
        raise build_divergence_error(self.name)

    def _bind_edges(self, edges: Array, level: int, grid: OffsetGrid | None = None) -> Bindings:
        positions = (edges[:-1, None] + np.diff(edges)[:, None] * _ROW_POSITIONS).ravel()
        peaks = np.concatenate([np.full(len(positions), -1.0), np.arange(len(self._peaks))])
        return {
            **dict(zip(self._line.rule, build_trapezoidal_rule(min(level, MAX_LEVEL)), strict=True)),
            **(self._lattice.bind_grid(grid, positions, len(self._peaks)) if self._lattice else {}),
            self._line.segment: np.zeros(0) if grid else self._line.segment.values,
            self._row: np.arange(len(peaks)),
            self._is_grid: np.full(len(peaks), float(grid is not None)),
            self._index: np.arange(len(edges) - 1.0),
            self._cell: np.arange(float(_CELL_COUNT * (len(edges) - 1))),
            self._start: edges[:-1],
            self._width: np.diff(edges),
            self._position: np.resize(positions, len(peaks)),
            self._peak: peaks,
            self._tail_tolerance: np.full(len(peaks), get_tail_tolerance(level)),
            self._tolerance: np.full(len(peaks), self._base_tolerance * 10.0 ** max(level - MAX_LEVEL, 0)),
        }


def _take_node(table: Expression, panel: Expression, node_index: Argument) -> Expression:
    return take(table, len(_ROW_POSITIONS) * panel + 1 + node_index)


def _count_splits(panel: Array, error: Array) -> Array:
    """Return the number of parts that each panel needs, from the `panel` index and `error` of each row."""
    panel_errors = np.zeros(int(panel.max()) + 1)
    np.fmax.at(panel_errors, panel.astype(np.intp), error)
    return np.asarray(np.ceil(panel_errors ** (1 / _ORDER)))


def _split_edges(edges: Array, split_counts: Array) -> Array:
    offsets = np.concatenate([[0], np.cumsum(np.clip(split_counts, 1, 4))])
    return np.asarray(np.interp(np.arange(offsets[-1] + 1), offsets, edges))


@functools.lru_cache(maxsize=64)
def _get_layout_cache(table: InterpolationTable) -> dict[bytes, tuple[int, float, Bindings | None]]:
    return {}
