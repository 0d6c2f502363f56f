"""Evaluation of one expression on user-supplied points."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fitkit.engine.evaluator import Evaluator
from fitkit.engine.floats import convert_to_floats, get_column, get_column_names
from fitkit.errors import InputError, build_unknown_name_error
from fitkit.graph.blinding import bind_zero_offsets, get_reported_values
from fitkit.graph.expression import Array, Expression, is_number
from fitkit.graph.guards import validate_guards
from fitkit.graph.parameter import At, collect_parameters, get_name, resolve_values
from fitkit.graph.tables import Bindings, Observable, collect_observables


def bind_points(observables: Sequence[Observable], points: Any) -> tuple[dict[Any, Array], tuple[int, ...]]:
    """Return a flat column per observable, and the broadcast shape of `points`.

    `points` holds columns by name, or is an array of values if there is only one observable.
    """
    if type(points) is np.ndarray and points.dtype.char == "d" and len(observables) == 1:
        return {observables[0]: points.ravel()}, points.shape
    keys = {get_name(key): key for key in get_column_names(points)}
    if keys or isinstance(points, Mapping):
        for observable in observables:
            if observable.name not in keys:
                raise build_unknown_name_error("column", observable.name, "The data", map(str, keys))
        columns = {x: get_column(points, keys[x.name], x) for x in observables}
    elif not observables:
        return {}, np.shape(points)
    elif len(observables) == 1 and points is not None:
        columns = {observables[0]: points}
    else:
        example = ", ".join(f"{observable.name!r}: ..." for observable in observables)
        raise InputError(f"The formula needs values for its observables. Pass them as {{{example}}}.")
    arrays = {
        x: convert_to_floats(x.encode_labels(values), f"The values of {x.name!r}", x.unit)
        for x, values in columns.items()
    }
    if len(shapes := {array.shape for array in arrays.values()}) == 1:
        return {x: array.ravel() for x, array in arrays.items()}, shapes.pop()
    try:
        shape = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        descriptions = ", ".join(f"{x.name!r} has {array.shape}" for x, array in arrays.items())
        raise InputError(f"The columns must have broadcastable shapes, but {descriptions}.") from None
    return {x: np.broadcast_to(array, shape).ravel() for x, array in arrays.items()}, shape


def reshape_output(row: Any, shape: tuple[int, ...]) -> Any:
    """Reshape or broadcast one output of an evaluator to `shape`. Return a float if `shape` is ()."""
    array = row.reshape(shape) if isinstance(row, np.ndarray) and row.ndim else np.full(shape, row)
    return array if shape else float(array)


def evaluate_expression(
    expression: Expression, points: Any = None, *, at: At = None, scalars: Bindings = frozendict()
) -> Any:
    """Return the value of `expression` at the parameter values `at`, in the shape of `points`."""
    parameters, observables = collect_parameters(expression), collect_observables(expression)
    _reject_parameter_values(points, {p.name for p in parameters} - {x.name for x in observables})
    bindings, shape = bind_points(observables, points)
    result = Evaluator([expression], parameters, {**bindings, **scalars})(resolve_values(parameters, at))[0]
    if np.isnan(result).any():
        validate_guards(expression, at)
    has_own_rows = bool(expression.axes) and not observables  # a formula of a ParameterArray
    return result if has_own_rows else reshape_output(result, shape)


def evaluate_reported_value(expression: Expression, points: Any = None, *, at: At = None) -> Any:
    """Like `evaluate_expression`, but a blind parameter has its blind value unless `at` is unblinded."""
    zero_offsets = bind_zero_offsets(collect_parameters(expression))
    return evaluate_expression(expression, points, at=get_reported_values(at), scalars=zero_offsets)


def _reject_parameter_values(points: Any, parameter_names: set[str]) -> None:
    """Raise if `points` holds parameter values, which would otherwise be ignored like unused columns."""
    values: Any = points if isinstance(points, Mapping) else getattr(points, "values", None)
    for key in values if isinstance(values, Mapping) else ():
        if get_name(key) in parameter_names and is_number(values[key]):
            raise InputError(
                f"The first argument of evaluate gives the observables, but {get_name(key)!r} is a "
                "parameter. Pass a result or the values of parameters as at=..."
            )
