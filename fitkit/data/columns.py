"""Extraction and conversion of named columns from mappings, data frames and structured arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitkit.engine.floats import convert_to_floats, convert_to_numpy, get_column_names, has_masked_entries
from fitkit.errors import InputError, build_unknown_name_error
from fitkit.graph.parameter import get_name


def has_named_columns(container: Any) -> bool:
    return bool(get_column_names(container))


def get_named_columns(container: Any) -> dict[str, Any]:
    """Return the unconverted columns of a mapping, a data frame or a structured array, by name."""
    keys = get_column_names(container)
    columns = {str(get_name(key)): container[key] for key in keys}
    if getattr(type(container), "units", None):  # a Dataset
        columns |= {name: unit.build_quantity(columns[name]) for name, unit in container.units.items()}
    if not columns:
        raise InputError(
            'Expected named columns, as in {"mass": values} or a data frame, but got '
            f"{type(container).__name__} {container!r:.60}."
        )
    if len(columns) < len(keys):
        raise InputError(f"The columns need different names, but got {list(map(get_name, keys))}.")
    return columns


def is_single_column(values: Any) -> bool:
    """Whether `values` is a sequence, series or array of any library, without named columns."""
    is_table = isinstance(values, Mapping | str) or has_named_columns(values)
    return not is_table and hasattr(values, "__len__")


def convert_to_column(values: Any, label: str) -> NDArray[Any]:
    """Convert `values` to a one-dimensional array with their dtype, as a view where possible."""
    try:
        array = convert_to_numpy(values)
    except ValueError:
        raise InputError(f"{label} has rows of different lengths. Flatten or reduce them.") from None
    except TypeError as error:
        raise InputError(f"{label} cannot be converted to an array ({error!s:.150}).") from None
    if array.ndim != 1:
        raise InputError(f"{label} must have one value for each event, but has shape {array.shape}.")
    if has_masked_entries(array) and not isinstance(values, np.ndarray):  # the nulls of an Awkward array
        if array.dtype.kind not in "biuf":
            return _convert_objects(array.tolist(), label)
        array = convert_to_floats(array, label)
    array = np.asarray(array)
    if array.dtype.kind in "OST":
        return _convert_objects(array.tolist(), label)
    if _can_have_rounded_integers(values, array):
        return _convert_objects(
            list(values) if isinstance(values, list | tuple) else _convert_to_list(values), label
        )
    return array


def _can_have_rounded_integers(values: Any, array: NDArray[Any]) -> bool:
    """Whether `array` has floats above 2**53 that the library of `values` may have made from integers."""
    if isinstance(values, np.ndarray) or array.dtype != float:
        return False
    type_name = str(getattr(values, "dtype", getattr(values, "type", "int")))
    return "int" in type_name.lower() and bool((abs(array) >= 2**53).any())


def _convert_to_list(values: Any) -> list[Any]:
    return list(values.to_pylist() if hasattr(values, "to_pylist") else values.to_list())


def can_adopt_column(column: Any) -> bool:
    """Return whether `copy_column` would only duplicate `column`, which owns its memory."""
    is_array = type(column) is np.ndarray and column.flags.owndata
    return is_array and (column.dtype == np.float64 or column.dtype.kind == "U")


def copy_column(column: NDArray[Any], row_mask: NDArray[np.bool_] | None, label: str) -> NDArray[Any]:
    """Copy `column[row_mask]` as float64. Strings, times and integers above 2**53 retain their dtype."""
    array = column if row_mask is None else column[row_mask]
    is_inexact = array.dtype.kind in "iu" and array.size and max(-int(array.min()), int(array.max())) > 2**53
    if not (is_inexact or array.dtype.kind in "UmMO"):
        array = convert_to_floats(array, label)
    return array.copy() if np.may_share_memory(array, column) or not array.flags.owndata else array


def _convert_objects(items: list[Any], label: str) -> NDArray[Any]:
    """Convert Python objects to strings or floats. Null values of data frames become "" or NaN."""
    item_types = set(map(type, items))
    null_types = {cls for cls in item_types if cls.__name__ in ("NoneType", "NAType", "NaTType")}
    if any(hasattr(cls, "__len__") and not issubclass(cls, str | bytes) for cls in item_types):
        raise InputError(f"{label} must have one value for each event, not a list. Flatten or reduce it.")
    if any(issubclass(cls, str | bytes) or not hasattr(cls, "__float__") for cls in item_types - null_types):
        texts = (item.decode(errors="replace") if isinstance(item, bytes) else item for item in items)
        return np.array(["" if type(text) in null_types or text != text else str(text) for text in texts])
    values = np.array([np.nan if type(item) in null_types else item for item in items], dtype=object)
    integers = [item for item in values if isinstance(item, int | np.integer)]
    if integers and max(-int(min(integers)), int(max(integers))) > 2**53:
        return _convert_large_integers(values, integers, label)
    return convert_to_floats(values, label)


def _convert_large_integers(values: NDArray[Any], integers: list[Any], label: str) -> NDArray[Any]:
    """Keep integers above 2**53 exact. With nulls they are Python integers and NaN, in an object array."""
    null_count = int((values != values).sum())
    is_signed = min(integers) >= -(2**63) and max(integers) < 2**63
    is_unsigned = min(integers) >= 0 and max(integers) < 2**64
    if len(integers) + null_count < len(values) or not (is_signed or is_unsigned):
        return convert_to_floats(values, label)
    return values if null_count else values.astype(np.int64 if is_signed else np.uint64)


def validate_row_selection(key: Any, row_count: int, owner: str) -> slice | NDArray[np.intp]:
    """Convert `key`, which is a slice, a mask or a list of rows, to a slice or row indices."""
    if isinstance(key, slice):
        return key
    rows = np.ma.filled(convert_to_numpy(key), False)
    is_flag = rows.dtype == float and np.isin(rows, (0, 1)).all()  # a Dataset stores booleans as floats
    if (rows.dtype == bool or is_flag) and rows.shape == (row_count,):
        return np.flatnonzero(rows)
    if rows.ndim == 1 and (
        not rows.size or (rows.dtype.kind in "iu" and -row_count <= rows.min() and rows.max() < row_count)
    ):
        return rows.astype(np.intp)
    raise InputError(
        f"Select from {owner} of length {row_count} with a name, a mask of that length, a slice or row "
        f"indices below {row_count}, not with {key!r:.60} ({rows.dtype} of shape {rows.shape})."
    )


def match_names(
    names: Sequence[str] | None, axis_count: int, observables: Sequence[Any], owner: str, kind: str
) -> list[int]:
    """Return the index in `names` of each observable. A single unnamed axis matches a single observable."""
    requested = list(map(get_name, observables))
    if names is None:
        if requested and (axis_count, len(requested)) != (1, 1):
            raise InputError(
                f"{owner}: cannot infer which {kind} corresponds to which of the observables {requested}, "
                f"since the data have {axis_count} unnamed. Name each {kind} after its observable."
            )
        return [0] * len(requested)
    for name in requested:
        if name not in names:
            raise build_unknown_name_error(kind, name, owner, names)
    return [names.index(name) for name in requested]
