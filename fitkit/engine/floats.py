"""Conversion of user input to float64 arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitkit.errors import InputError
from fitkit.graph.expression import Array
from fitkit.graph.quantities import Unit, strip_unit
from fitkit.graph.tables import Observable


def convert_to_floats(values: Any, argument_name: str, unit: Unit | str | None = None) -> Array:
    """Convert real numbers to float64, with NaN for masked entries and nulls. `argument_name` labels errors.

    A quantity of astropy or pint is converted to `unit`, and without one it must be dimensionless.
    """
    if type(values) is float or (type(values) is np.ndarray and values.dtype == np.float64):
        return np.asarray(values)
    values = strip_unit(values, unit, argument_name)
    try:
        is_nested = isinstance(values, list | tuple) and np.ndim(values[:1]) > 1
        # np.asanyarray drops the masks of arrays in a list.
        has_masked_rows = is_nested and any(hasattr(row, "mask") for row in values)
        array = np.ma.stack(values) if has_masked_rows else convert_to_numpy(values)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"dtype {array.dtype}")
        if hasattr(array, "mask"):
            array = np.ma.filled(array.astype(float), np.nan)
        return np.asarray(array, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{argument_name} must be real numbers, but got {values!r:.60} ({error}).") from None


def has_masked_entries(values: Any) -> bool:
    """Return `np.ma.is_masked(values)`, without the slow import of `np.ma` for a plain array."""
    return hasattr(values, "_mask") and bool(np.ma.is_masked(values))


def convert_to_numpy(values: Any) -> NDArray[Any]:
    """Convert like `np.asanyarray`, also for Awkward's options and Arrow's dictionaries with nulls."""
    if hasattr(type(values), "layout"):  # Awkward returns a masked array for an option type
        values = values.to_numpy()
    elif hasattr(type(values), "null_count") and hasattr(getattr(values, "type", None), "index_type"):
        values = _decode_dictionary(values)
    array: NDArray[Any] = np.asanyarray(values)
    return array


def _decode_dictionary(values: Any) -> Any:
    """Decode an Arrow dictionary array. Arrow's own conversion turns a null into a category."""
    if "_view" in str(values.type.value_type):  # Arrow cannot cast the string views that Polars writes
        return np.array(values.to_pylist(), object)
    return values.cast(values.type.value_type)


def get_column(container: Any, key: Any, observable: Observable) -> Any:
    """Return `container[key]`. A `Dataset` converts it to the unit of `observable`."""
    return container[observable if getattr(type(container), "units", None) else key]


def convert_to_column(values: Any, name: str) -> Array:
    """Return a contiguous, aligned float64 array, without a copy if `values` already is one."""
    if type(values) is not np.ndarray or values.dtype != np.float64:
        values = convert_to_floats(values, f"The values of {name!r}")
    array = np.ascontiguousarray(values)
    return array if array.flags.aligned else array.copy()


def get_column_names(container: Any) -> list[Any]:
    """Return the column keys of a mapping, data frame or structured array, or [] for any other object."""
    if hasattr(type(container), "dtype"):  # An array or a series, which may be structured.
        return list(getattr(getattr(container, "dtype", None), "names", None) or ())
    if hasattr(container, "keys"):
        return list(container.keys())
    for attribute in ("column_names", "fields", "columns"):  # Arrow, Awkward and Polars.
        if hasattr(container, attribute):
            return list(getattr(container, attribute))
    return []
