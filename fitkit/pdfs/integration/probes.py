"""Numerical tests of a formula at the current parameter values, for the construction of its integral."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fitkit.engine import Evaluator
from fitkit.engine.row_independence import create_probe_grid, get_probe_values
from fitkit.errors import DomainError
from fitkit.graph import Array, Expression, Observable
from fitkit.graph.expression import sort_nodes_topologically
from fitkit.graph.parameter import collect_parameters
from fitkit.graph.tables import Column, collect_observables

#: Evaluates a formula at values of one observable.
type Probe = Callable[[Expression, Array], Array]


def can_probe(formula: Expression, x: Observable) -> bool:
    """Return whether `formula` depends on `x`, and needs no input other than observables and parameters."""
    leaves = [node for node in sort_nodes_topologically([formula]) if node.op in ("column", "slot")]
    inputs = (leaf for leaf in leaves if not isinstance(leaf, Column) or leaf.values is None)
    return x in set(leaves) and all(isinstance(leaf, Observable) for leaf in inputs)


def create_probe(source: Expression, x: Observable, index: int = 0) -> Probe:
    """Bind the parameters and other observables of `source` to values that differ for each `index`."""
    parameters = collect_parameters(source)
    values = get_probe_values(parameters) * (1 + 1e-4 * index * np.sqrt(np.arange(2, len(parameters) + 2)))
    others = [y for y in collect_observables(source) if y is not x]
    scalars = {y: create_probe_grid(y)[(19 + index + 3 * k) % 40] for k, y in enumerate(others)}

    def evaluate_formula(formula: Expression, points: Array) -> Array:
        columns = {y: np.full(len(points), value) for y, value in scalars.items()}
        result = Evaluator([formula], parameters, {**columns, x: np.clip(points, *x.range)})(values)[0]
        return np.broadcast_to(result, len(points))

    return evaluate_formula


def find_narrow_peak_mask(
    formula: Expression, x: Observable, positions: Array, span: float, fraction: float
) -> NDArray[np.bool_]:
    """Mark the `positions` of a peak, or an edge of a window, that falls 5% within `fraction` of `span`."""
    spans = np.full(len(positions), span) if math.isfinite(span) else abs(positions)
    points = positions[:, None] + spans[:, None] * np.array([-fraction, -1e-14, 0, 1e-14, fraction])
    try:
        values = create_probe(formula, x)(formula, points.ravel()).reshape(points.shape)
    except DomainError:  # the current parameter values are outside the domain
        return np.zeros(len(positions), bool)
    return np.asarray(values[:, 1:-1].max(axis=1) > 1.05 * abs(values[:, [0, -1]]).max(axis=1))
