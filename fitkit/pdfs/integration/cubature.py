"""Numerical integrals as sums over tables, so that they have exact derivatives and compile.

The range of each observable is split at the integrand's breakpoints, which are functions of the parameters,
so the quadrature nodes follow a narrow peak or an end point. Each segment has 15-point Gauss panels. Every
evaluation also estimates its own error, and the panel layout is recomputed when that exceeds the tolerance.
"""

import functools
import math
import weakref
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fitkit.engine import Evaluator
from fitkit.engine.row_independence import validate_independent_rows
from fitkit.errors import DomainError, InputError
from fitkit.graph import Argument, Array, Expression, Observable, Parameter, convert_to_expression
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.expression import ONE, ZERO, apply, sort_nodes_topologically
from fitkit.graph.functions import exp, maximum, stop_gradient, where
from fitkit.graph.logarithms import split_exponent, stabilise_value
from fitkit.graph.tables import (
    AdaptiveAxis,
    Axis,
    Bindings,
    Column,
    collect_observables,
    reduce_max,
    reduce_max_all_axes,
    sum_over,
)
from fitkit.pdfs.integration.endpoint_poles import regularise_poles
from fitkit.pdfs.integration.gauss_panels import ORDER, Panels, PanelSearch
from fitkit.pdfs.integration.masks import apply_masks
from fitkit.pdfs.integration.narrow_peaks import select_narrow_peaks
from fitkit.pdfs.integration.opaque_peaks import find_constant_peaks, find_opaque_peaks
from fitkit.pdfs.integration.python_functions import has_python_call
from fitkit.pdfs.integration.segments import Box, Direction
from fitkit.pdfs.integration.substitution import substitute_expression
from fitkit.pdfs.integration.tails import MAX_DISTANCE

type Evaluate = Callable[[Sequence[Expression], Bindings], Array]
type Layout = tuple[Panels, ...]

MAX_DIMENSIONS = 4
#: Keyed by the number of dimensions. In 1D, the scan resolves features down to about 1e-5 of the range.
_SEARCHES = frozendict(
    {
        1: PanelSearch(1024, 4, 7, 1e-8),
        2: PanelSearch(64, 1, 0, 1e-6),
        3: PanelSearch(16, 1, 0, 1e-5),
        4: PanelSearch(4, 1, 0, 1e-4),
    }
)
#: A per-row integral uses uniform panels at refinement levels below _UNIFORM_LEVELS, then graded ones. The
#: level of each direction is one digit, in base _LEVEL_BASE, of the grid's level.
_UNIFORM_LEVELS, _MAX_LEVEL, _LEVEL_BASE = 3, 12, 16
_MIN_PANELS_FOR_PYTHON_CALL, _MAX_SWEEPS = 128, 4
_MAX_POINTS_PER_DIRECTION, _MAX_POINTS = 750_000, 50_000_000

#: The last layout of each grid and its inputs. Successive fits and pdf() calls mostly repeat those inputs.
_layout_cache: weakref.WeakKeyDictionary[Cubature, tuple[bytes, Layout]] = weakref.WeakKeyDictionary()


def bind_parameter_values(parameters: Sequence[Parameter], values: ArrayLike) -> Evaluate:
    """Return a function that evaluates any formulae with `parameters` set to `values`."""
    return lambda outputs, bindings: Evaluator(outputs, parameters, bindings)(values)


class Cubature(AdaptiveAxis):
    """The tensor-product grid for the integral of `integrand` over a `box` with low <= high.

    The object is the axis of the first observable, and also fills the columns of the other directions. A
    variable bound may be infinite where the range of its observable is, unless `has_finite_bounds` is set.
    """

    is_serialisable = True

    def __init__(self, integrand: Expression, box: Box, has_finite_bounds: bool = False) -> None:
        super().__init__(f"integral over {' and '.join(repr(x.name) for x in box)}")
        if len(box) > MAX_DIMENSIONS:
            raise InputError(
                f"The {self.name} has {len(box)} dimensions, but at most {MAX_DIMENSIONS} can be integrated "
                "together. Write the model as a product of PDFs in fewer observables."
            )
        self.directions: list[Direction] = []
        self.integrand = functools.reduce(regularise_poles, box, apply_masks(integrand))
        term, inner_box, volume = self.integrand, dict(box), ONE
        bounds = (convert_to_expression(bound) for pair in box.values() for bound in pair)
        is_scalar = len(collect_observables(term, *box, *bounds)) == 1
        for x in box:
            peaks = (
                find_constant_peaks(self.integrand, x, x.range)
                if is_scalar
                else find_opaque_peaks(self.integrand, x, x.range, box.keys())
            )
            peaks += select_narrow_peaks(self.integrand, x, box.keys())
            direction = Direction.build_segments(
                Axis(self.name) if self.directions else self, term, x, inner_box, has_finite_bounds, peaks
            )
            del inner_box[x]
            self.directions.append(direction)
            term, volume = substitute_expression(term, {x: direction.point}), volume * direction.jacobian
        self.set_integrand(where(volume <= 0, 0, volume * term))

    @classmethod
    def create_unit_grid(
        cls, name: str, segment_counts: Sequence[int], step_counts: Sequence[int]
    ) -> Cubature:
        """Create a grid of unit segments, with these counts per direction and no integrand yet."""
        grid = object.__new__(cls)
        grid.name = name
        counts = enumerate(zip(segment_counts, step_counts, strict=True))
        grid.directions = [
            Direction.build_unit_segments(Axis(name) if k else grid, *pair) for k, pair in counts
        ]
        return grid

    def set_integrand(self, term: Expression) -> None:
        """Set `term`, the integrand times its Jacobian as a formula in the columns of `directions`."""
        self.term, self._search = term, _SEARCHES[len(self.directions)]
        inner_sums = (
            n
            for n in sort_nodes_topologically([term])
            if n.op == "sum" and isinstance(n.payload, AdaptiveAxis)
        )
        if len(self.directions) == 1 and any(self in node.axes for node in inner_sums):
            self._search = self._search._replace(scan_count=_SEARCHES[2].scan_count)  # a nested integral
        value, magnitude, log_scale = _rescale_term(term, self.directions)
        self.integral = _sum_nodes(value, self.directions) * exp(log_scale)
        norm = _sum_nodes(magnitude, self.directions)
        tolerance = self._search.tolerance * (100 if len(self.directions) == 1 else 10)
        errors = (
            stabilise_value(_sum_nodes(d.null_rule * value, self.directions) / norm) for d in self.directions
        )
        self.refinement_increment = sum(
            (_LEVEL_BASE**k * (abs(e) > tolerance) for k, e in enumerate(errors)), ZERO
        )

    def tabulate_columns(self, evaluate: Evaluate, refinement_level: int) -> Bindings:
        if not self.integral.axes:
            return self.bind_layout(self.adapt_layout(evaluate))
        # One layout is shared by all events or bins, so all panels of a direction are refined together.
        levels = [refinement_level // _LEVEL_BASE**k % _LEVEL_BASE for k in range(len(self.directions))]
        layout = tuple(map(self._build_shared_panels, self.directions, levels, strict=True))
        if max(levels) > _MAX_LEVEL or math.prod(p.point_count for p in layout) > _MAX_POINTS // 10:
            raise self.build_convergence_error()
        if self._is_1d_without_steps and refinement_level < _UNIFORM_LEVELS:
            return self.directions[0].bind_panels(layout[0], with_probes=True)
        return self.bind_layout(layout)

    def refine_columns(self, evaluate: Evaluate, rows: Bindings) -> Bindings:
        """Refine the grid to the tolerance in all `rows` of conditions, and return its columns."""
        level = 0
        while True:
            columns = self.tabulate_columns(evaluate, level)
            increment = evaluate([reduce_max_all_axes(self.refinement_increment)], {**rows, **columns})[0]
            if not increment > 0:
                return columns
            level += int(increment)

    @property
    def _is_1d_without_steps(self) -> bool:
        """Whether the grid has one direction, and that is not split at the bin edges of a template."""
        return len(self.directions) == 1 and not self.directions[0].step_count

    def _has_call(self, direction: Direction) -> bool:
        return any(n.op == "call" and direction.axis in n.axes for n in sort_nodes_topologically([self.term]))

    def _build_shared_panels(self, direction: Direction, level: int) -> Panels:
        """Build uniform panels at a low `level`, and above it panels graded towards the segment bounds."""
        # A Python function exposes no breakpoints, so it always gets enough panels for a scan.
        min_count = (
            _MIN_PANELS_FOR_PYTHON_CALL if self._has_call(direction) and self._is_1d_without_steps else 1
        )
        if level < _UNIFORM_LEVELS:
            return Panels.build_uniform(direction.segment_count, max(2**level, min_count))
        grading = level - _UNIFORM_LEVELS + (not self._is_1d_without_steps)
        panels = Panels.build_uniform(
            direction.segment_count, max(2, min_count), 8.0 ** -np.arange(1, 5 + grading)
        )
        return panels.split_panels(np.full(len(panels.low), math.ceil(1.6**grading)))

    def adapt_layout(self, evaluate: Evaluate) -> Layout:
        """Return the panels of each direction for the current parameter values."""
        if has_python_call(self.term):
            return self._compute_layout(evaluate)
        inputs = [node for node in sort_nodes_topologically([self.term]) if node.op in ("parameter", "slot")]
        key = evaluate(inputs, {}).tobytes() if inputs else b""
        entry = _layout_cache.get(self)
        if entry is None or entry[0] != key:
            entry = _layout_cache[self] = key, self._compute_layout(evaluate)
        return entry[1]

    def _compute_layout(self, evaluate: Evaluate) -> Layout:
        """Adapt each direction in turn to the integral over the others, until all meet the tolerance."""
        layout = tuple(Panels.build_uniform(d.segment_count, 1) for d in self.directions)
        for _ in range(_MAX_SWEEPS):
            previous = layout
            for index, direction in enumerate(self.directions):
                other_count = math.prod(panels.point_count for panels in layout) // layout[index].point_count
                compute_fractions = functools.partial(self.compute_fractions, evaluate, layout, index)
                max_points = min(_MAX_POINTS // other_count, _MAX_POINTS_PER_DIRECTION)
                search = self._search.scale_for_steps(direction.step_count)
                fractions = self._compute_opaque_segment_fractions(evaluate)
                panels = search.find_panels(compute_fractions, direction.segment_count, max_points, fractions)
                if panels is None:
                    raise self.build_convergence_error()
                layout = (*layout[:index], panels, *layout[index + 1 :])
            is_unchanged = all(np.array_equal(a.low, b.low) for a, b in zip(previous, layout, strict=True))
            if (
                len(layout) == 1
                or is_unchanged
                or not evaluate([self.refinement_increment], self.bind_layout(layout))[0]
            ):
                return layout
        raise self.build_convergence_error()

    def _compute_opaque_segment_fractions(self, evaluate: Evaluate) -> Array | None:
        """Return each segment's fraction of the range if a Python function needs a dense scan, else None."""
        direction = self.directions[0]
        if self._search is not _SEARCHES[1] or direction.step_count or not self._has_call(direction):
            return None
        segments = {direction.segment: np.arange(float(direction.segment_count))}
        widths = np.broadcast_to(
            evaluate([direction.end - direction.start], segments)[0], direction.segment_count
        )
        return np.asarray(np.fmin(widths / (widths[widths < MAX_DISTANCE / 2].sum() or 1.0), 1))

    def compute_fractions(self, evaluate: Evaluate, layout: Layout, index: int, panels: Panels) -> Array:
        """Compute each node's term / ∫|integrand| for `panels` in direction `index`, one row per panel."""
        columns = self.bind_layout((*layout[:index], panels, *layout[index + 1 :]))
        others = [d for d in self.directions if d is not self.directions[index]]
        value, magnitude, log_scale = _rescale_term(self.term, others)
        terms = [value, magnitude] if others else [value]
        outputs = [part for t in terms for part in split_exponent(_sum_nodes(t, others) * exp(log_scale))]
        rows = evaluate(outputs, columns).reshape(len(outputs), -1)
        with np.errstate(all="ignore"):
            max_exponent = np.max(rows[-1], where=rows[-2] != 0, initial=-1e300)
            values = np.where(rows[::2] == 0, 0.0, rows[::2] * np.exp(rows[1::2] - max_exponent))
            values = values * columns[self.directions[index].weight]
        if not np.isfinite(values).all():
            raise self.build_convergence_error()
        return np.asarray(values[0].reshape(-1, ORDER) / (np.abs(values[-1]).sum() or 1.0))

    def bind_layout(self, layout: Layout) -> dict[Column, Array]:
        """Return the values of the columns of all directions for `layout`."""
        pairs = zip(self.directions, layout, strict=True)
        return {column: values for d, panels in pairs for column, values in d.bind_panels(panels).items()}

    def build_convergence_error(self) -> DomainError:
        return DomainError(
            f"The {self.name} does not converge to tolerance={self._search.tolerance:g} at these parameter "
            "values: the integrand is infinite, undefined or too irregular in the range, or is not "
            "integrable towards an infinite bound, where it must fall at least like |x|^-1.1. Check the "
            "formula, write its steps with np.where and not inside fk.Function, or narrow the range."
        )

    @identity_cached_property
    def event_formulae(self) -> tuple[list[Expression], list[tuple[Column, Column]]]:
        """`term` and the observables as formulae in event columns, and those columns.

        Each direction has two columns to bind: a segment index, and a position in that segment.
        """
        columns = [(Column("segment"), Column("position")) for _ in self.directions]
        replacements = {d.segment: pair[0] for d, pair in zip(self.directions, columns, strict=True)}
        replacements |= {d.position: pair[1] for d, pair in zip(self.directions, columns, strict=True)}
        return [
            stabilise_value(substitute_expression(formula, replacements))
            for formula in (self.term, *(direction.point for direction in self.directions))
        ], columns


def _sum_nodes(term: Expression, directions: Sequence[Direction]) -> Expression:
    for direction in reversed(directions):
        term = sum_over(direction.axis, direction.weight * term)
    return term


def _rescale_term(
    term: Expression, directions: Sequence[Direction]
) -> tuple[Expression, Expression, Expression]:
    """Return `term` and its magnitude, both divided by exp(log_scale), and `log_scale`.

    A sum finds its own scale in an extra pass. Nested sums share one, or each level would double the passes.
    """
    split = split_exponent(term)
    if len(directions) < 2:
        return term, abs(split.factor) * exp(split.exponent), ZERO
    log_scale = split.get_effective_exponent()
    for direction in reversed(directions):
        log_scale = reduce_max(direction.axis, log_scale)
    log_scale = stop_gradient(maximum(log_scale, -1e300))
    # split.exponent can exceed log_scale only where split.factor is zero.
    exponent = split.exponent - stop_gradient(maximum(log_scale, split.exponent - 200))
    value = split.factor * apply("known_exp", exponent, stop_gradient(exp(exponent)))
    return value, abs(value), log_scale


@functools.lru_cache(maxsize=64)
def get_full_range_cubature(shape: Expression, x: Observable) -> Cubature:
    """Return the grid of `shape` over the range of `x`, whose layout bin integrals and sampling share."""
    return Cubature(shape, {x: x.range})


def integral(integrand: Argument, x: Observable, low: Argument, high: Argument) -> Expression:
    """Build ∫ integrand dx from `low` to `high`, by adaptive Gauss-Legendre quadrature.

    Parameters
    ----------
    integrand : float or Expression
        A formula in `x`, parameters and other observables.
    x : Observable
        The variable of integration.
    low, high : float or Expression
        Finite bounds, which may depend on parameters and on other observables.

    Returns
    -------
    Expression
        The integral, with exact derivatives and a relative error below about 1e-9. Evaluating an integral
        that does not converge raises `DomainError`.

    Examples
    --------
    >>> import fitkit as fk
    >>> z, end, power = fk.Observable("z"), fk.Observable("end"), fk.Parameter("power", 2)
    >>> fk.integral((1 + z) ** power, z, 0, end).evaluate([1.0, 2.0]).round(6)
    array([2.333333, 8.666667])
    """
    low, high = convert_to_expression(low), convert_to_expression(high)
    is_infinite = any(bound.op == "constant" and not math.isfinite(bound.payload) for bound in (low, high))
    if is_infinite or not isinstance(x, Observable):
        raise InputError(f"integral needs an Observable and finite bounds, not {x!r} from {low} to {high}.")
    validate_independent_rows(convert_to_expression(integrand), "integral")
    is_ordered = low <= high
    bounds = where(is_ordered, low, high, smooth=True), where(is_ordered, high, low, smooth=True)
    cubature = Cubature(convert_to_expression(integrand), {x: bounds}, has_finite_bounds=True)
    return stabilise_value(where(is_ordered, 1, -1, smooth=True) * cubature.integral)
