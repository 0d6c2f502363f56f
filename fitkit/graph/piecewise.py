"""NumPy's piecewise functions for formulae: `where`, `select`, `piecewise` and `interp`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.errors import InputError
from fitkit.graph.complex import dispatch_complex_function
from fitkit.graph.expression import Array, convert_to_expression, is_complex
from fitkit.graph.functions import where
from fitkit.graph.tables import Axis, Column, locate_row, take


def build_where(condition: Any, x: Any, y: Any) -> Any:
    """Implement np.where for real or complex branches."""
    if is_complex(x) or is_complex(y):
        return dispatch_complex_function("where", (condition, x, y))
    return where(condition, x, y)


def build_select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    """Implement np.select: the first true condition selects its choice."""
    if len(condlist) != len(choicelist):
        raise InputError(
            f"np.select needs one choice per condition, but got {len(condlist)} conditions and "
            f"{len(choicelist)} choices."
        )
    result = default
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = build_where(condition, choice, result)
    return result


def build_piecewise(x: Any, condlist: Any, funclist: Sequence[Any], *args: Any, **options: Any) -> Any:
    """Implement np.piecewise: the last true condition selects its function. An extra one is the default."""
    conditions = list(condlist) if np.iterable(condlist) else [condlist]
    if len(funclist) - len(conditions) not in (0, 1):
        raise InputError(
            f"np.piecewise needs {len(conditions)} or {len(conditions) + 1} functions for "
            f"{len(conditions)} conditions, but got {len(funclist)}."
        )
    choices = [item(x, *args, **options) if callable(item) else item for item in funclist]
    return build_select(conditions[::-1], choices[: len(conditions)][::-1], *choices[len(conditions) :])


def build_interpolation(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: float | None = None
) -> Any:
    """Implement np.interp for constant knots `xp`. The graph's size is constant unless `fp` has formulae."""
    x, knots, values = convert_to_expression(x), _convert_knots(xp), np.asarray(fp)
    if values.shape != knots.shape:
        raise InputError(f"np.interp: fp has shape {values.shape}, but xp has shape {knots.shape}.")
    if period is not None:
        if not period:
            raise InputError("np.interp: period must not be 0. Pass a positive period, or None.")
        period, left, right = abs(period), None, None
        order = np.argsort(knots % period)
        knots, values, x = (knots % period)[order], values[[order[-1], *order, order[0]]], x % period
        knots = np.concatenate([knots[-1:] - period, knots, knots[:1] + period])
    widths = np.diff(knots, append=np.inf)
    for index in np.flatnonzero(widths < 0):
        raise InputError(
            f"np.interp: xp must be ascending, but xp[{index}] = {knots[index]:g} is followed by "
            f"{knots[index + 1]:g}. Sort xp and fp together."
        )
    axis = Axis("interpolation knots")
    knot_column = Column("knots", axis, knots)
    row = locate_row(knot_column, x)

    def get_entry(table: Any) -> Any:
        if table.dtype == object:
            return build_select([row == index for index in range(len(table) - 1)], table[:-1], table[-1])
        if table.dtype.kind == "c":
            return get_entry(table.real) + 1j * get_entry(table.imag)
        return take(Column("values", axis, table), row)

    values = values.astype(np.result_type(values.dtype, float))
    # `row` never indexes a segment with `widths == 0`, which represents a discontinuity.
    slopes = (np.append(values[1:], values[-1:]) - values) / np.where(widths > 0, widths, np.inf)
    clipped = where(x < knots[0], knots[0], where(x > knots[-1], knots[-1], x))
    result = get_entry(values) + get_entry(slopes) * (clipped - take(knot_column, row))
    result = build_where(x < knots[0], values[0] if left is None else left, result)
    return result if right is None else build_where(x > knots[-1], right, result)


def _convert_knots(xp: Any) -> Array:
    knots = np.asarray(xp)
    if knots.dtype.kind not in "iuf" or knots.ndim != 1 or not len(knots) or not np.isfinite(knots).all():
        raise InputError(
            f"np.interp: xp must be a non-empty list of finite numbers, but got {xp!r:.80}. To shift or "
            "scale the knots, transform x instead. For other variable knots, use fk.Function."
        )
    return knots.astype(float)
