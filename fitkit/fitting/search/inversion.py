"""The value of a parameter at which a scalar formula takes a given value."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fitkit.costs.formula import get_parameters
from fitkit.engine.interpreter.steps import Values
from fitkit.fitting.search.broadcasting import BroadcastEvaluator
from fitkit.fitting.search.roles import compute_degree
from fitkit.graph import Array, Expression, Parameter
from fitkit.graph.caching import weak_cache

#: For each operation and operand index, (result, other operand) -> the operand.
_INVERSES: Mapping[tuple[str, int], Callable[[Any, Any], Any]] = frozendict({
    ("add", 0): np.subtract, ("add", 1): np.subtract,
    ("subtract", 0): np.add, ("subtract", 1): lambda y, a: a - y,
    ("multiply", 0): np.divide, ("multiply", 1): np.divide,
    ("divide", 0): np.multiply, ("divide", 1): lambda y, a: a / y,
    ("power", 0): lambda y, n: y ** (1 / n), ("power", 1): lambda y, a: np.log(y) / np.log(a),
    ("unblinded", 0): np.add,
    ("negative", 0): lambda y, _: -y,
    ("absolute", 0): lambda y, _: np.where(y < 0, np.nan, y),
    ("sqrt", 0): lambda y, _: np.where(y < 0, np.nan, y * y),
    ("exp", 0): lambda y, _: np.log(y),
    ("log", 0): lambda y, _: np.exp(y),
})  # fmt: skip
_get_degree = weak_cache(compute_degree)


def invert_expression(
    evaluator: BroadcastEvaluator, scalar: Expression, parameter: Parameter, target: Array, values: Values
) -> Array:
    """Solve `scalar` = `target` with the other parameters at `values`. NaN where there is no solution."""
    if scalar is parameter:
        return target
    at_one = evaluator.evaluate_nodes([scalar], {**values, parameter: np.float64(1.0)})
    while not (degree := _get_degree(scalar, parameter)):
        indices = [i for i, arg in enumerate(scalar.args) if parameter in set(get_parameters(arg))]
        if scalar.op == "multiply" and scalar.args[0] is scalar.args[1]:
            scalar, target = scalar.args[0], np.sqrt(target)
        elif len(indices) == 1 and (invert := _INVERSES.get((scalar.op, indices[0]))):
            scalar, target = scalar.args[indices[0]], invert(target, at_one[scalar.args[indices[0] - 1]])
        else:
            return np.full(np.shape(target), np.nan)
    ratio = target / at_one[scalar]
    return np.asarray(
        np.sign(ratio) * np.abs(ratio) ** (1 / degree) if degree % 2 == 1 else ratio ** (1 / degree)
    )
