"""The points of many curves as one table, which `Points` returns for two-dimensional y values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fitkit.data.columns import get_named_columns, has_named_columns
from fitkit.errors import InputError
from fitkit.graph.quantities import split_quantity

#: The arguments of `Points` that may have one row per fit.
_ROW_ARGUMENTS = frozenset({"xs", "ys", "error", "error_minus", "error_plus", "x_error", "x_relative_error"})


def is_table(values: Any) -> bool:
    """Return whether `values` is two-dimensional, without converting it."""
    if isinstance(values, (list, tuple)):
        return bool(values) and isinstance(values[0], list | tuple | np.ndarray) and np.ndim(values[0]) == 1
    return getattr(values, "ndim", None) == 2


class PointRows(Sequence[Any]):
    """A sequence of `Points`, one per row of y values. A row is validated when it is accessed.

    `arguments` are those of `create_points`. They are shared by all rows, unless they are two-dimensional.
    """

    def __init__(self, create_points: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        self._create_points, xs = create_points, arguments["xs"]
        arguments = {
            **arguments,
            "xs": get_named_columns(xs) if is_table(xs) and has_named_columns(xs) else xs,
        }
        self.arguments = {
            key: _map_columns(_copy_array, value) if key in _ROW_ARGUMENTS else value
            for key, value in arguments.items()
            if value is not None
        }
        #: The numbers of fits and of points.
        self.shape: tuple[int, int] = self.arguments["ys"].shape
        if not self.shape[0] or self.shape[1] < 2:
            raise InputError(
                f"Points: y values must be a flat array or have the shape (fits, points), but have shape "
                f"{self.shape}. For one curve, apply np.ravel."
            )
        #: Points with the shared arguments, and ones in place of the others.
        self.template = self._build_points(self._create_placeholder)

    def _create_placeholder(self, table: Any) -> Any:
        if table.shape not in (self.shape, (self.shape[0], 1)):
            raise InputError(
                f"Points: an argument has shape {table.shape}, but the y values have shape {self.shape}. "
                f"Pass that shape, ({self.shape[0]}, 1) for one value per fit, or a flat array for all fits."
            )
        ones = np.ones(self.shape[1], complex if np.iscomplexobj(table) else float)
        unit = getattr(table, "unit", getattr(table, "units", None))  # of astropy, or of pint
        return ones if unit is None else ones * unit

    def _build_points(self, select_row: Callable[[Any], Any]) -> Any:
        def select_column(values: Any) -> Any:
            return select_row(values) if is_table(values) else values

        arguments = {
            key: _map_columns(select_column, value) if key in _ROW_ARGUMENTS else value
            for key, value in self.arguments.items()
        }
        return self._create_points(**arguments)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        return self._build_points(lambda table: table[index] if table.shape[1] > 1 else table[index, 0])

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return repr(self.template).replace("Points: ", f"Points: {len(self)} rows of ", 1)


def _map_columns(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to `value`, or to each entry if it is a mapping by x variable."""
    if isinstance(value, Mapping):
        return {name: function(column) for name, column in value.items()}
    return function(value)


def _copy_array(values: Any) -> Any:
    """Copy an array with its mask or unit, and convert any other table to an array."""
    if isinstance(values, np.ndarray) or split_quantity(values)[1] is not None:
        return values.copy() if np.ndim(values) else values
    if isinstance(values, list) and not is_table(values):
        return list(values)
    if not is_table(values):
        return values
    try:
        is_masked = isinstance(values, list | tuple) and any(hasattr(row, "mask") for row in values)
        return np.ma.stack(values) if is_masked else np.array(values)
    except ValueError:
        raise InputError(
            f"Points: the rows of {values!r:.60} differ in length. Pass a list of Points to fit_many."
        ) from None
