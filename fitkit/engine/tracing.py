"""Conversion of a Python function f(x, a, b, ...), as `scipy.optimize.curve_fit` takes it, into a formula."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fitkit.engine.evaluation import bind_points
from fitkit.engine.evaluator import Evaluator
from fitkit.engine.floats import get_column_names
from fitkit.engine.row_independence import get_probe_values
from fitkit.errors import InputError
from fitkit.graph.complex import ComplexExpression
from fitkit.graph.expression import Array, Expression, convert_to_expression, is_complex, is_number
from fitkit.graph.functions import Function
from fitkit.graph.parameter import Parameter, collect_parameters, get_name
from fitkit.graph.python_callbacks import FlatCall
from fitkit.graph.tables import Observable

_MAX_VERIFIED_ROWS, _RELATIVE_TOLERANCE = 1000, 1e-9


def is_python_function(model: object) -> bool:
    """Return whether `model` is a callable that is neither a class nor one of fitkit's models or costs."""
    return callable(model) and not isinstance(model, type) and not hasattr(model, "parameters")


def convert_function(
    function: Callable[..., Any],
    points: Any,
    values: Mapping[str, float] | None = None,
    *,
    has_complex_values: bool = False,
) -> Any:
    """Build the formula of `function`: its trace if that reproduces numerical calls, else an `fk.Function`.

    `points` holds the x values, by name if there are several. `values` replaces the default values of the
    arguments. The result is a `ComplexExpression` for a complex trace or with `has_complex_values`.
    """
    column_names = [str(get_name(key)) for key in get_column_names(points)]
    call, observables, parameters = _parse_signature(function, column_names, values or {})
    arguments = [*observables, *parameters]
    traced = _trace_call(call, arguments)
    if traced is not None and _is_consistent_with_calls(
        traced, call, bind_points(observables, points)[0], parameters
    ):
        # An unused argument stays in the model, so that the fit reports it as undetermined.
        used = set(collect_parameters(*_split_parts(traced)))
        return sum((0 * parameter for parameter in parameters if parameter not in used), traced)
    if len(observables) == 1 < len(column_names):
        raise InputError(
            f"The first argument of {call.__name__!r} could be the variable {observables[0].name!r} alone or "
            f"all of {column_names}. Declare one argument per variable, with its name, or pass only the one "
            "that is used."
        )
    if has_complex_values:
        parts = (Function(attrs.evolve(call, part=part), *arguments) for part in ("real", "imag"))
        return ComplexExpression(*parts)
    return Function(call if call.packed_count or call.keywords else function, *arguments)


def _parse_signature(
    function: Callable[..., Any], column_names: Sequence[str], values: Mapping[str, float]
) -> tuple[FlatCall, list[Observable], list[Parameter]]:
    arguments = _list_arguments(function)
    if not arguments or any(argument.kind is argument.VAR_POSITIONAL for argument in arguments):
        raise InputError(
            f"The function {function!r:.60} must name x and each parameter in its signature, as in "
            "f(x, height=1.0, tau=2.0). For *args, write fk.Function(f, x, *parameters)."
        )
    x_count = next((k for k, a in enumerate(arguments) if a.name not in column_names), len(arguments))
    x_names = [argument.name for argument in arguments[:x_count]] or column_names or [arguments[0].name]
    parameters, keywords, is_positional = [], [], True
    constant_names = _list_constant_keywords(function, arguments)
    for argument in arguments[max(x_count, 1) :]:
        parameter = None if argument.name in constant_names else _create_parameter(argument, values)
        is_positional &= parameter is not None and argument.kind is not argument.KEYWORD_ONLY
        if parameter is not None:
            parameters.append(parameter)
            keywords += [] if is_positional else [argument.name]
    packed_count = len(x_names) if len(x_names) > max(x_count, 1) else 0
    return FlatCall(function, packed_count, tuple(keywords)), list(map(Observable, x_names)), parameters


def _list_arguments(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        signature = inspect.signature(function.pyfunc if isinstance(function, np.vectorize) else function)
    except ValueError:  # some builtins have no signature
        return []
    return [
        argument for argument in signature.parameters.values() if argument.kind is not argument.VAR_KEYWORD
    ]


def _list_constant_keywords(function: Callable[..., Any], arguments: list[inspect.Parameter]) -> set[str]:
    """List the keyword-only arguments that have a default, and those that `functools.partial` has bound."""
    if isinstance(function, functools.partial):
        return (
            _list_constant_keywords(function.func, _list_arguments(function.func)) | function.keywords.keys()
        )
    optional = (a for a in arguments if a.kind is a.KEYWORD_ONLY and a.default is not a.empty)
    return {argument.name for argument in optional if not isinstance(argument.default, Parameter)}


def _create_parameter(argument: inspect.Parameter, values: Mapping[str, float]) -> Parameter | None:
    """Return the parameter for `argument`, or None if its default is an option such as a flag or a string."""
    name = argument.name
    default: Any = argument.default
    if isinstance(default, Parameter):
        return default
    if default is not argument.empty and (not is_number(default) or isinstance(default, bool | np.bool_)):
        return None
    if name in values and np.isfinite(values[name]):
        return Parameter(name, values[name])
    return Parameter(name, argument.default if is_number(default) else None)


def _trace_call(call: FlatCall, arguments: Sequence[Expression]) -> Expression | ComplexExpression | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            result = call(*arguments)
        return result if isinstance(result, ComplexExpression) else convert_to_expression(result)
    except Exception:  # not elementwise NumPy code; an error unrelated to tracing recurs in a numerical call
        return None


def _split_parts(formula: Any) -> list[Expression]:
    return [formula.real, formula.imag] if is_complex(formula) else [formula]


@np.errstate(all="ignore")
def _is_consistent_with_calls(
    traced: Any, call: FlatCall, columns: Mapping[Any, Array], parameters: Sequence[Parameter]
) -> bool:
    """Compare the trace with numerical calls, because `isinstance`, `==` and `try` can change the branch."""
    parts = _split_parts(traced)
    if not set(collect_parameters(*parts)) <= set(parameters):
        return True  # the function refers to other Parameter objects, so it has no numerical value
    columns = {x: values[:: 1 + len(values) // _MAX_VERIFIED_ROWS] for x, values in columns.items()}
    evaluator, start = Evaluator(parts, parameters, columns), get_probe_values(parameters)
    for values in (start, start * (1.01 + 0.06 / max(len(start) - 1, 1) * np.arange(len(start)))):
        try:
            expected = np.asarray(call(*[column.copy() for column in columns.values()], *values), complex)
        except Exception:  # fk.Function reports the exception if it recurs during the fit
            return False
        table = evaluator(values)
        actual = table[0] + 1j * table[1] if len(parts) > 1 else table[0]
        is_finite = np.isfinite(expected)
        tolerance = _RELATIVE_TOLERANCE * np.abs(expected[is_finite]).max(initial=0)
        if expected.ndim > 1 or not ((np.abs(actual - expected) <= tolerance) | ~is_finite).all():
            return False
    return True
