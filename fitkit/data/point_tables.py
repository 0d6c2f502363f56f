"""The columns of a table as arguments of `Points`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.data.dataset import Dataset
from fitkit.data.readers.units import split_column_name
from fitkit.errors import InputError
from fitkit.graph.parameter import get_name

#: The default column names, in lower case, for each option of `Points.read`.
_DEFAULT_NAMES = frozendict(
    x=("x",),
    y=("y",),
    error=("error", "err", "y_error", "yerr", "y_err", "dy", "ey", "sigma", "sigma_y"),
    error_minus=("error_minus",),
    error_plus=("error_plus",),
    x_error=("x_error", "xerr", "x_err", "dx", "ex", "sigma_x"),
)


def read_point_table(files: list[Any], **options: Any) -> dict[str, Any]:
    """Return the arguments of `Points` from the columns that `options` names, read by `Dataset.read`."""
    choices = {role: choice for role in _DEFAULT_NAMES if (choice := options.pop(role, None)) is not None}
    table = Dataset.read(files, **options)
    if not choices.keys() >= {"x", "y"}:
        choices = _complete_column_mapping(
            choices, [name for name in table if table[name].dtype.kind != "U"], files[0]
        )
    arguments = {role: _get_columns(table, choice) for role, choice in choices.items()}
    return {"xs": arguments.pop("x"), "ys": arguments.pop("y"), **arguments}


def _complete_column_mapping(choices: dict[str, Any], names: Sequence[str], path: Any) -> dict[str, Any]:
    """Assign the remaining columns by name. Each numeric one must be used, so that no errors are dropped."""
    chosen_names = [
        get_name(choice) for choice in choices.values() if not np.iterable(choice) or isinstance(choice, str)
    ]
    remaining = [name for name in names if name not in chosen_names]
    for role, default_names in _DEFAULT_NAMES.items():
        matches = [name for name in remaining if split_column_name(name)[0].lower() in default_names]
        if role not in choices and len(matches) == 1:
            choices[role] = matches[0]
            remaining.remove(matches[0])
    missing_roles = [role for role in ("x", "y") if role not in choices]
    if len(remaining) != len(missing_roles):
        raise InputError(
            f"{path}: cannot infer which of the columns {list(names)!s:.300} contain x, y and the errors. "
            "Choose the columns with x=, y= and error=."
        )
    return choices | dict(zip(missing_roles, remaining, strict=True))


def _get_columns(table: Dataset, choice: Any) -> Any:
    """Return the column for a name, the columns for a list or mapping of names, and numbers unchanged."""
    if isinstance(get_name(choice), str):
        name = get_name(choice)
        if table[name].dtype.kind not in "fiu":
            table.get_column_range(name)  # raises an error that cites the non-numeric cell
        return table.units[name].build_quantity(table[name]) if name in table.units else table[name]
    if isinstance(choice, dict):
        return {name: _get_columns(table, column) for name, column in choice.items()}
    if isinstance(choice, list | tuple) and all(isinstance(get_name(name), str) for name in choice):
        return {get_name(name): _get_columns(table, name) for name in choice}
    return choice
