"""Detection of Python functions whose value in one row depends on other rows, such as cumulative sums."""

import math
from collections.abc import Sequence

import numpy as np

from fitkit.engine.evaluator import Evaluator
from fitkit.errors import DomainError, InputError
from fitkit.graph.caching import weak_cache
from fitkit.graph.expression import Array, Expression, sort_nodes_topologically
from fitkit.graph.parameter import Parameter, collect_parameters
from fitkit.graph.tables import EVENTS, Bindings, Column, Observable

_PROBE_ROW_COUNT, _DENSE_ROW_COUNT = 48, 1024
#: A smaller relative difference is attributed to an ODE solver, whose steps depend on the span of the rows.
_SOLVER_TOLERANCE = 1e-3
#: For rows of equal span, only the rounding of single precision is tolerated.
_ROUNDING_TOLERANCE = 3e-6
#: The size of a grid, an irregular and unsorted subset of its rows, and the tolerance of their comparison.
_PROBES = (
    (_PROBE_ROW_COUNT, (18, 7, 37, 8, 11, 25, 17, 19, 24, 31), _SOLVER_TOLERANCE),
    (
        _DENSE_ROW_COUNT,
        (0, 383, 149, 787, 170, 234, 532, 362, 660, _DENSE_ROW_COUNT - 1),
        _ROUNDING_TOLERANCE,
    ),
)


def collect_row_calls(formula: Expression) -> list[Expression]:
    """Collect the Python calls in `formula` that receive data rows. A ufunc is elementwise, and omitted."""
    calls = (
        node for node in sort_nodes_topologically([formula]) if node.op == "call" and node.axes == {EVENTS}
    )
    return [node for node in calls if not isinstance(node.payload[0].function, np.ufunc)]


def get_probe_values(parameters: Sequence[Parameter]) -> Array:
    """Return the values of `parameters`, with each free 0 replaced, because it may hide a dependence."""
    generic_values = (np.clip(0.5 + 0.137 * k, *p.bounds) for k, p in enumerate(parameters))
    return np.array(
        [p.value if p.value or p.fixed else v for p, v in zip(parameters, generic_values, strict=True)]
    )


def validate_independent_rows(formula: Expression, owner: str) -> None:
    """Raise `InputError` if a Python function in `formula` changes its values with the other input rows."""
    for call in collect_row_calls(formula):
        if any(_has_row_dependence(call, *probe) for probe in _PROBES):
            raise InputError(
                f"{owner}: the function {call.payload[0].name!r} gives another result for the same input "
                "when it receives other rows, but the rows must be independent, because it is evaluated "
                "on chunks of events or on quadrature nodes. Compute cumulative sums, means and ODE "
                "solutions on a fixed grid inside the function, and interpolate them."
            )


@weak_cache
def _has_row_dependence(call: Expression, row_count: int, subset: tuple[int, ...], tolerance: float) -> bool:
    """Compare the values on a grid of `row_count` rows with those from a call on the rows `subset`."""
    columns = [
        node for node in sort_nodes_topologically([call]) if isinstance(node, Column) and node.axis is EVENTS
    ]
    if not all(isinstance(column, Observable) for column in columns):
        return False
    grid = {x: create_probe_grid(x, row_count) for x in columns if isinstance(x, Observable)}
    rows = np.array(subset)
    try:
        expected = evaluate_probe(call, grid)[rows]
    except Exception:  # the grid or the parameter values may be outside the function's domain
        return False
    try:
        actual = evaluate_probe(call, {x: values[rows] for x, values in grid.items()})
    except Exception:  # an ODE solver, for example, needs ascending rows
        return True
    return _is_outside_tolerance(actual - expected, expected, tolerance)


def create_probe_grid(x: Observable, row_count: int = _PROBE_ROW_COUNT) -> Array:
    """Create equally spaced values inside the range of `x`, or inside a part of an open range."""
    low = x.low if math.isfinite(x.low) else min(x.high, 5.0) - 10
    high = x.high if math.isfinite(x.high) else low + 10
    grid = np.linspace(low, high, row_count + 2)[1:-1]
    return np.round(grid) if x.is_discrete else grid


def has_coupled_rows(formula: Expression, bindings: Bindings, x: Observable) -> bool:
    """Return whether a shift of `x` in some rows changes `formula` in others. Every call has all rows."""
    values = bindings[x]
    gaps = np.diff(np.unique(values))
    if not gaps.size or not collect_row_calls(formula):
        return False
    is_even = np.unique(values, return_inverse=True)[1] % 2 == 0
    try:
        centre = evaluate_probe(formula, bindings)
        for is_shifted in (is_even, ~is_even):
            # The shifts preserve the order and the range of the rows, so they stay in the function's domain.
            shift = 0.1 * gaps.min() * np.where(values == values.max(), -1, 1) * is_shifted
            change = evaluate_probe(formula, {**bindings, x: values + shift}) - centre
            if _is_outside_tolerance(change[~is_shifted], change, _SOLVER_TOLERANCE):
                return True
    except DomainError:
        pass  # the current parameter values are outside the function's domain
    return False


def evaluate_probe(formula: Expression, bindings: Bindings) -> Array:
    """Evaluate `formula` at the parameter values of `get_probe_values`."""
    parameters = collect_parameters(formula)
    return np.asarray(Evaluator([formula], parameters, bindings)(get_probe_values(parameters))[0])


def _is_outside_tolerance(differences: Array, reference: Array, tolerance: float) -> bool:
    scale = np.abs(reference[np.isfinite(reference)]).max(initial=0)
    return bool((np.abs(differences[np.isfinite(differences)]) > tolerance * scale).any())
