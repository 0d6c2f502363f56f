"""A check, with the events of a fit, that the normalisation includes every peak inside an `fk.Function`.

Such a peak can be too narrow for any scan, but if its probability is significant, it contains events.
"""

import functools
import math

import numpy as np

from fitkit.engine import Evaluator
from fitkit.errors import DomainError, InputError
from fitkit.graph import Array, Expression, Observable
from fitkit.graph.caching import weak_cache
from fitkit.graph.expression import sort_nodes_topologically
from fitkit.graph.logarithms import stabilise_value
from fitkit.graph.tables import Slot, collect_observables
from fitkit.pdfs.density import Density
from fitkit.pdfs.integration.python_functions import SCAN_RESOLUTION
from fitkit.pdfs.sampling import Events
lazy from fitkit.pdfs.integration import Cubature, substitute_expression

_MAX_EVENTS, _MAX_PEAKS = 100_000, 8


def validate_peak_normalisation(model: Density, events: Events) -> None:
    """Raise `InputError` if, at the current parameter values, an integral misses a peak that has events."""
    for shape in _collect_function_shapes(model):
        inputs = shape.observables + shape.conditions
        if not all(x in events for x in inputs):
            continue
        (x,), stride = shape.observables, len(events[inputs[0]]) // _MAX_EVENTS + 1
        columns = {y: events[y][::stride] for y in inputs}
        try:
            rows = _find_peak_rows(shape, columns)
            missed_rows = [row for row in rows if _compute_total_probability(shape, columns, row) > 1 + 1e-5]
        except DomainError:  # the fit reports or recovers from initial values outside the domain
            continue
        if missed_rows:
            raise InputError(
                f"{shape} has a peak near {x.name} = {float(columns[x][missed_rows[0]])!r} that is too "
                "narrow for its normalisation to find inside a Python function. Write the peak as a formula "
                "or, unless the shape is conditional, pass its position: fk.Function(f, x, position)."
            )


@weak_cache
def _collect_function_shapes(model: Density) -> list[Density]:
    """Collect the continuous one-dimensional shapes that call a Python function of their observable."""
    if model.components:
        return list(dict.fromkeys(shape for c in model.components for shape in _collect_function_shapes(c)))
    if len(model.observables) > 1 or model.discrete_observables:
        return []
    calls = [node for node in sort_nodes_topologically([model.density]) if node.op == "call"]
    return [model] if model.observables[0] in set(collect_observables(*calls)) else []


def _find_peak_rows(shape: Density, columns: Events) -> list[int]:
    """Find one row per peak, where `shape` exceeds its values at a distance `step` on both sides."""
    (x,) = shape.observables
    span = x.high - x.low if math.isfinite(x.high - x.low) else np.abs(columns[x]).max(initial=0) or 1.0
    step, formula = SCAN_RESOLUTION * span, stabilise_value(shape.unnormalised)
    left, centre, right = (
        Evaluator([formula], (), columns | {x: np.clip(columns[x] + shift, *x.range)})()[0]
        for shift in (-step, 0, step)
    )
    rows = np.flatnonzero(centre > 1.05 * np.maximum(left, right))
    rows = rows[np.argsort(-centre[rows])]
    _, maximum_indices = np.unique(columns[x][rows] // step, return_index=True)
    return [int(row) for row in rows[np.sort(maximum_indices)[:_MAX_PEAKS]]]


def _compute_total_probability(shape: Density, columns: Events, row: int) -> float:
    """Integrate the density in two parts that meet at the event in `row`, where the panels are finest."""
    integral, slots = _build_split_integral(shape)
    scalars: dict[Expression, Array] = {slot: columns[x][row] for x, slot in slots.items()}
    return float(Evaluator([integral], (), scalars | {x: v[[row]] for x, v in columns.items()})().ravel()[0])


@functools.lru_cache(maxsize=64)
def _build_split_integral(shape: Density) -> tuple[Expression, dict[Observable, Slot]]:
    (x,), slots = shape.observables, {y: Slot(y.name) for y in shape.observables + shape.conditions}
    formula = substitute_expression(shape.unnormalised, {y: slots[y] for y in shape.conditions})
    left, right = (
        Cubature(formula, {x: bounds}).integral for bounds in ((x.low, slots[x]), (slots[x], x.high))
    )
    return stabilise_value((left + right) / shape.shape_integral), slots
