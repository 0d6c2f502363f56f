"""Dispatch of NumPy and scipy.special functions that are called on an expression."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fitkit.graph import functions
from fitkit.graph.complex import dispatch_complex_function
from fitkit.graph.expression import Argument, Expression, apply, convert_to_expression, is_complex, is_number
from fitkit.graph.functions import (
    arctan2,
    cos,
    exp,
    floor,
    log1p,
    propagate_nan,
    sin,
    sqrt,
    where,
)
from fitkit.graph.logarithms import build_accurate_log, build_accurate_log1p
from fitkit.graph.operations import OPERATIONS
from fitkit.graph.piecewise import build_interpolation, build_piecewise, build_select, build_where
from fitkit.graph.scipy_names import SCIPY_UFUNCS
from fitkit.graph.untraceable import reject_function


def _build_clip(
    a: Argument, a_min: Any = None, a_max: Any = None, min: Any = None, max: Any = None
) -> Expression:
    """Implement np.clip, which accepts two keywords for each bound."""
    return functions.clip(functions.clip(a, a_min, a_max), min, max)


def _build_sinc(x: Expression) -> Expression:
    angle = math.pi * x
    series = functions.build_polynomial([(-1) ** k / math.factorial(2 * k + 1) for k in range(7)], angle**2)
    return where(abs(x) < 0.05, series, sin(angle) / angle, smooth=True)


#: NumPy's and SciPy's element-wise functions that are composed of the table's operations.
UFUNCS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv,
    "power": operator.pow, "float_power": operator.pow, "remainder": operator.mod, "fabs": abs,
    "floor_divide": operator.floordiv, "positive": operator.pos, "greater": operator.gt,
    "greater_equal": operator.ge, "not_equal": operator.ne, "bitwise_and": operator.and_,
    "bitwise_or": operator.or_, "invert": operator.invert,
    "maximum": lambda a, b: propagate_nan(b, functions.maximum(a, b)),
    "minimum": lambda a, b: propagate_nan(b, functions.minimum(a, b)),
    "fmax": lambda a, b: where(a == a, functions.maximum(a, b), b),
    "fmin": lambda a, b: where(a == a, functions.minimum(a, b), b),
    "log": build_accurate_log,
    "log1p": build_accurate_log1p,
    "conjugate": lambda x: x,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "cbrt": lambda x: where(x < 0, -((-x) ** (1 / 3)), x ** (1 / 3)),
    "hypot": functions.hypot,
    "sign": lambda x: propagate_nan(x, (x > 0) - (x < 0)),
    "heaviside": lambda x, at_zero: where(x == 0, at_zero, propagate_nan(x, x > 0)),
    "ceil": lambda x: -floor(-x),
    "exp2": lambda x: exp(math.log(2) * x),
    "log2": lambda x: functions.convert_log_base(2, build_accurate_log(x)),
    "log10": lambda x: functions.convert_log_base(10, build_accurate_log(x)),
    "logaddexp": functions.logaddexp,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "tan": lambda x: sin(x) / cos(x),
    "arctan": functions.arctan,
    "arcsin": lambda x: arctan2(x, sqrt((1 - x) * (1 + x))),
    "arccos": lambda x: arctan2(sqrt((1 - x) * (1 + x)), x),
    "sinh": functions.sinh,
    "cosh": functions.cosh,
    "tanh": functions.tanh,
    "arcsinh": functions.arcsinh,
    "arccosh": functions.arccosh,
    "arctanh": lambda x: 0.5 * (log1p(x) - log1p(-x)),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "logical_xor": lambda a, b: ~a != ~b,
    "divmod": lambda a, b: (a // b, a % b),
    **SCIPY_UFUNCS,
}  # fmt: skip
UFUNCS |= {"radians": UFUNCS["deg2rad"], "degrees": UFUNCS["rad2deg"]}

_ARRAY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "where": build_where,
    "select": build_select,
    "piecewise": build_piecewise,
    "interp": build_interpolation,
    "i0": SCIPY_UFUNCS["i0"],
    "angle": lambda z, deg=False: dispatch_complex_function("angle", [z]) * (180 / math.pi if deg else 1),
    "full_like": lambda a, fill_value, dtype=float: fill_value + 0 * a,
    "clip": _build_clip,
    "polyval": lambda p, x: functools.reduce(
        lambda total, c: total * x + c, p[1:], convert_to_expression(p[0])
    ),
    "sinc": _build_sinc,
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "ones_like": lambda x, dtype=float: 1 + 0 * x,
    "zeros_like": lambda x, dtype=float: 0 * x,
    "ndim": lambda x: 0,
    "shape": lambda x: (),
}


def dispatch_numpy_function(function: Any, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    """Implement `__array_ufunc__` and `__array_function__` for real and complex expressions."""
    name = function.__name__
    if hasattr(function, "nout"):
        return _dispatch_ufunc(function, *inputs)
    if name not in _ARRAY_FUNCTIONS or getattr(np, name) is not function:
        reject_function(name)
    return _ARRAY_FUNCTIONS[name](*inputs, **options)


def _is_array(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 or value.dtype == object
    return isinstance(value, list | tuple | range)


def _dispatch_ufunc(function: np.ufunc, *inputs: Any) -> Any:
    name = function.__name__
    if others := [value for value in inputs if not isinstance(value, Expression)]:
        if any(map(_is_array, others)):
            # An array operand gives an object array with one expression per element.
            dispatch = functools.partial(_dispatch_ufunc, function)
            vectorised = np.frompyfunc(dispatch, len(inputs), function.nout)
            return vectorised(*(np.array(value, dtype=object) for value in inputs))
        if not all(is_number(value) or is_complex(value) for value in others):
            return NotImplemented
        if any(map(is_complex, others)):
            return dispatch_complex_function(name, inputs)
    if _is_library_ufunc(function):
        if name in UFUNCS and (result := UFUNCS[name](*map(convert_to_expression, inputs))) is not None:
            return result
        if name in OPERATIONS:
            return apply(name, *inputs)
    return functions.Function(function, *inputs) if function.nout == 1 else reject_function(name)


def _is_library_ufunc(function: np.ufunc) -> bool:
    """Compare identities, since a user-defined ufunc (numba.vectorize) may have the name of a library's."""
    for module_name in ("numpy", "scipy.special", "scipy.special._ufuncs"):
        if getattr(sys.modules.get(module_name), function.__name__, None) is function:
            return True
    return False
