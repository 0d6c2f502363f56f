"""Numerical search for the peaks and discontinuities of an `fk.Function`, which has no symbolic form."""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from fitkit.engine import Evaluator
from fitkit.errors import DomainError
from fitkit.graph import Array, Expression, Observable, convert_to_expression
from fitkit.graph.caching import weak_cache
from fitkit.graph.expression import ZERO, sort_nodes_topologically
from fitkit.graph.functions import stop_gradient, where
from fitkit.graph.parameter import collect_parameters
from fitkit.graph.tables import Axis, Column, collect_observables, sum_over, take
from fitkit.pdfs.integration.breakpoints import clip_point, find_breakpoints, stack_rows
from fitkit.pdfs.integration.substitution import substitute_expression
lazy from fitkit.pdfs.integration.tails import MAX_DISTANCE, limit_bound

#: The feature width, as a fraction of the range, below which a scan may have no node inside the feature.
SCAN_RESOLUTION = 1e-4
_MAX_PEAKS, _MAX_JUMPS, _CELL_COUNT, _BISECTION_COUNT = 4, 12, 4096, 42


@weak_cache
def has_python_call(formula: Expression) -> bool:
    """Return whether `formula` calls a Python function, whose results may change and so are never cached."""
    return any(node.op == "call" for node in sort_nodes_topologically([formula]))


def cache_unless_python_call[F: Callable[..., Any]](function: F) -> F:
    """Memoise `function`, unless its first argument, a formula or a tuple of them, has a Python call."""
    cached = functools.lru_cache(maxsize=256)(function)

    def call_function(formulae: Any, *arguments: Any) -> Any:
        is_volatile = any(map(has_python_call, formulae if isinstance(formulae, tuple) else [formulae]))
        return (function if is_volatile else cached)(formulae, *arguments)

    return cast(F, call_function)


def collect_python_calls(formula: Expression, x: Observable) -> list[Expression]:
    """Collect the Python function calls in `formula` that depend on `x` and on no other observable."""
    return [
        node
        for node in sort_nodes_topologically([formula])
        if node.op == "call" and collect_observables(node) == (x,)
    ]


def find_peak_candidates(call: Expression, x: Observable) -> list[Expression]:
    """Solve for `x` where a varying argument equals 0 or another argument, as at the peak of f(x, mean)."""
    varying = [argument for argument in call.args if x in set(collect_observables(argument))]
    levels = [ZERO, *(argument for argument in call.args if argument not in set(varying))]
    comparisons = (argument < level for argument in varying for level in levels)
    return list(dict.fromkeys(stop_gradient(point) for c in comparisons for point in find_breakpoints(c, x)))


def build_peak_breakpoints(
    call: Expression, x: Observable, low: Expression, high: Expression
) -> list[Expression]:
    """Select the first `_MAX_PEAKS` candidates with a large second difference, padded with NaN.

    The selection is repeated in every evaluation. A breakpoint that followed an unrelated parameter would
    move the quadrature nodes across the function's other kinks.
    """
    candidates = [
        p for p in find_peak_candidates(call, x) if p.op != "constant" or x.low < p.payload < x.high
    ]
    if not candidates:
        return []
    stencil = Axis("stencil")
    offset, weight = Column("offset", stencil, [-1, 0, 1]), Column("weight", stencil, [1, -2, 1])
    position = stack_rows(candidates, Column("index", Axis("peak candidates"), np.arange(len(candidates))))
    if low.axes or high.axes:  # all rows share one selection
        low, high = map(limit_bound, x.range)
    is_open = high - low > MAX_DISTANCE / 2
    step = where(is_open, 0.1 * abs(position) + 1e-30, SCAN_RESOLUTION * (high - low))
    value = substitute_expression(call, {x: clip_point(position + offset * step, low, high)})
    is_sharp = abs(sum_over(stencil, weight * value)) > 1e-4 * sum_over(stencil, abs(value))
    is_peak = is_sharp & (position > low) & (position < high)
    points, peak_count = [convert_to_expression(math.nan)] * min(len(candidates), _MAX_PEAKS), ZERO
    for index, candidate in enumerate(candidates):
        is_selected = take(is_peak, index)
        points = [where(is_selected & (peak_count == k), candidate, point) for k, point in enumerate(points)]
        peak_count += is_selected
    return list(map(stop_gradient, points))


def find_call_breakpoints(call: Expression, x: Observable, low: float, high: float) -> list[Expression]:
    """Find the jump discontinuities of `call` in [low, high], and its peak candidates.

    If a jump depends on the parameters the result is empty, so that an integral over it fails. It could
    converge, but its derivatives would be finite differences across the jump.
    """
    values = np.array([parameter.value for parameter in collect_parameters(call)])
    perturbation = 1e-3 * np.sqrt(np.arange(2, len(values) + 2)) * np.where(values, values, high - low)
    try:
        first, second = (_find_jumps(call, x, values + k * perturbation, low, high) for k in (1, 2))
    except DomainError:  # the current parameter values are outside the function's domain
        return []
    if len(first) != len(second) or not np.allclose(first, second, rtol=0, atol=1e-13 * (high - low)):
        return []
    return [*map(convert_to_expression, first[:_MAX_JUMPS]), *find_peak_candidates(call, x)]


def _find_jumps(call: Expression, x: Observable, values: Array, low: float, high: float) -> Array:
    """Bisect each cell towards the larger difference, which stays above `threshold` only across a jump."""
    finite_call, parameters = where(abs(call) < math.inf, call, 0), collect_parameters(call)
    edges = np.linspace(low, high, _CELL_COUNT + 1)
    f_edges = Evaluator([finite_call], parameters, {x: edges})(values)[0]
    left, right, f_left, f_right = edges[:-1], edges[1:], f_edges[:-1], f_edges[1:]
    threshold = 1e-3 * np.abs(np.diff(f_edges)) + 1e-5 * np.abs(f_edges).max()
    for _ in range(_BISECTION_COUNT):
        mask = np.abs(f_right - f_left) > threshold
        left, right, f_left, f_right, threshold = (a[mask] for a in (left, right, f_left, f_right, threshold))
        if not mask.any():
            break
        middle = (left + right) / 2
        f_middle = Evaluator([finite_call], parameters, {x: middle})(values)[0]
        is_left_half = np.abs(f_middle - f_left) > np.abs(f_right - f_middle)
        left, f_left = np.where(is_left_half, [left, f_left], [middle, f_middle])
        right, f_right = np.where(is_left_half, [middle, f_middle], [right, f_right])
    return np.asarray(right)
