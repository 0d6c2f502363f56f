"""Conversion of the windows that users write into the boxes that integrals take."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fitkit.errors import InputError, build_unknown_name_error
from fitkit.graph import Argument, Category, Expression, Observable, convert_to_expression
from fitkit.graph.expression import is_number
from fitkit.graph.functions import clip
from fitkit.graph.parameter import get_name
from fitkit.graph.quantities import strip_unit
lazy from fitkit.pdfs.integration import Box, clip_bound_below


def find_observable(key: Any, observables: Sequence[Observable], role: str = "observable") -> Observable:
    """Return the entry of `observables` with the name of `key`. `role` describes it in the error."""
    by_name = {x.name: x for x in observables}
    if get_name(key) not in by_name:
        raise build_unknown_name_error(role, get_name(key), "The model", by_name)
    return by_name[get_name(key)]


def parse_window(
    window: Any, observables: Sequence[Observable]
) -> dict[Observable, tuple[Argument, Argument]]:
    """Convert `(low, high)` or `{observable: (low, high), ...}` to a box inside the observables' ranges."""
    if not isinstance(window, Mapping):
        if len(names := list({x.name: x for x in observables})) > 1:
            raise InputError(
                f"The model has several observables, {names}, so write a window as {{name: (low, high)}} and "
                f"not as {window!r:.60}."
            )
        window = {observables[0]: window}
    return {(x := find_observable(key, observables)): _parse_interval(x, window[key]) for key in window}


def list_bounds(x: Observable, bounds: Any) -> tuple[Any, ...]:
    """Return `bounds` as a tuple. One value or label of a category is both bounds."""
    if isinstance(x, Category) and (isinstance(bounds, str) or is_number(bounds)):
        return (x.get_code(bounds),) * 2
    return tuple(bounds) if np.iterable(bounds) else ()


def _parse_interval(x: Observable, bounds: Any) -> tuple[Argument, Argument]:
    """Replace None by the bound of the range. Variable bounds that cross give an empty interval."""
    pair: tuple[Any, ...] = tuple(
        b if b is None or isinstance(b, Expression) else strip_unit(b, x.unit, f"The window in {x.name!r}")
        for b in list_bounds(x, bounds)
    )
    is_numeric = len(pair) == 2 and all(map(is_number, pair))
    if len(pair) != 2 or any(map(np.iterable, pair)) or (is_numeric and not pair[0] <= pair[1]):
        raise InputError(f"A window in {x.name!r} must be (low, high) with low <= high, not {bounds!r}.")
    low, high = (x.range[side] if bound is None else clip(bound, *x.range) for side, bound in enumerate(pair))
    can_cross = not is_numeric and all(bound is not None for bound in pair)
    return low, clip_bound_below(convert_to_expression(high), low) if can_cross else high


def is_full_range(box: Box, observables: Sequence[Observable]) -> bool:
    """Return whether `box` spans the full range of each of `observables`."""
    return all(
        x in box
        and all(
            convert_to_expression(a) is convert_to_expression(b) for a, b in zip(box[x], x.range, strict=True)
        )
        for x in observables
    )
