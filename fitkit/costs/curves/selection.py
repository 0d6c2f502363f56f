"""The model of a curve fit as one real formula, and the selection of the points that it is fitted to."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitkit.costs.fit_ranges import Window, compute_window_mask, parse_ranges
from fitkit.data import Points
from fitkit.engine.tracing import convert_function, is_python_function
from fitkit.errors import InputError
from fitkit.graph import Expression, Observable, convert_to_expression
from fitkit.graph.expression import is_complex, is_number


def split_complex_formula(model: Any, data: Points, owner: str) -> tuple[Expression, ...]:
    """Return the formula of `model`; for complex points, its real and its imaginary part."""
    if isinstance(model, Expression) and not data.is_complex:
        return (model,)
    if is_python_function(model):
        columns = data.x if data.names is None else dict(zip(data.names, data.xs, strict=True))
        model = convert_function(model, columns, has_complex_values=data.is_complex)
    if not (isinstance(model, Expression) or is_number(model) or is_complex(model)):
        raise InputError(
            f"{owner} fits points with a formula such as a + b * x or a Python function f(x, a, b), but got "
            f"model={model!r:.60}. For the curve of a PDF, pass its .intensity."
        )
    if is_complex(model) != data.is_complex:
        raise InputError(
            f"{owner}: the model {model!r:.80} and the y values of {data!r} must both be real or both be "
            "complex. Take abs(z), z.real or z.imag of the complex one."
        )
    return tuple(map(convert_to_expression, (model.real, model.imag) if data.is_complex else [model]))


def select_rows(
    data: Points, aligned: Points, observables: Sequence[Observable], ranges: Any
) -> tuple[NDArray[np.bool_] | None, tuple[Window, ...] | None]:
    """Return the mask of the points inside `ranges` and those of `observables`, or None, and the windows."""
    bounded = [k for k, x in enumerate(observables) if x.low > -math.inf or x.high < math.inf]
    if ranges is None and not bounded:
        return None, None
    mask = np.ones(len(data), dtype=bool)
    for k in bounded:
        mask &= (observables[k].low <= aligned.xs[k]) & (aligned.xs[k] <= observables[k].high)
    if not mask.any():
        raise InputError(
            f"None of the {len(data)} points lies in the range of {list(observables)}. Check the units."
        )
    if ranges is None:
        return mask, None
    # A constant model has no observable, so its ranges refer to the only x variable of the data.
    columns = aligned.xs if observables else (data.x,)
    units = [x.unit for x in observables] or [""]
    names = [x.name for x in observables] or data.names or ["x"]
    windows = parse_ranges(ranges, [Observable(n, unit=unit) for n, unit in zip(names, units, strict=True)])
    window_mask = mask & compute_window_mask(columns, windows or ())
    if not window_mask.any():
        extents = " and ".join(f"{column[mask].min():g} to {column[mask].max():g}" for column in columns)
        raise InputError(
            f"ranges={ranges!r} contains none of the points, which span {extents}. Check its bounds and "
            "units."
        )
    return window_mask, windows
