"""Validation of input arrays that have one row per event, point or measurement."""

import datetime
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitkit.engine.floats import convert_to_floats, has_masked_entries
from fitkit.errors import InputError
from fitkit.estimates.covariance import Covariance
from fitkit.graph import Array
from fitkit.graph.parameter import ByName, get_name

type Mask = NDArray[np.bool_]

_NUMBERS = frozenset([float, int, np.float64])
_MIN_ERROR, _MAX_ERROR = 1e-150, 1e150


def require_finite_values(values: Array, label: str, row_mask: Mask | None = None) -> None:
    """Raise `InputError` with the row index if a row in `row_mask` is NaN or infinite."""
    if np.count_nonzero(is_finite := np.isfinite(values)) == values.size:
        return
    bad_rows = np.flatnonzero(~is_finite if row_mask is None else row_mask & ~is_finite)
    if bad_rows.size:
        remainder = f" and {bad_rows.size - 1} more rows" if bad_rows.size > 1 else ""
        raise InputError(
            f"{label}: {values.flat[bad_rows[0]]} in row {bad_rows[0]}{remainder}, counting from 0. A fit "
            "needs finite numbers; correct those rows, or exclude them with a mask from np.isfinite."
        )


def reject_datetime_values(values: Any, label: str) -> None:
    """Raise `InputError` for dates, durations and ISO date strings, which need an origin and a unit."""
    first_value = next(iter(values), None) if np.iterable(values) else values
    is_time = isinstance(first_value, np.datetime64 | np.timedelta64 | datetime.date | datetime.timedelta)
    if is_time or (isinstance(first_value, str) and re.match(r"\d{4}-\d\d-\d\d", first_value)):
        raise InputError(
            f"{label}: {first_value} is a time, but a fit needs numbers. Convert to seconds with "
            "(t - t[0]) / np.timedelta64(1, 's'). For strings, first apply t.astype('datetime64[ns]')."
        )


def reorder_by_labels(names: Sequence[str], table: Any) -> Any:
    """Reorder a `Covariance` or pandas `table` whose labels are a permutation of `names`.

    Any other input is returned unchanged, and is matched by position.
    """
    axes = [table.names] if isinstance(table, Covariance) else table.axes if hasattr(table, "loc") else []
    has_labels = all(len(axis) == len(set(axis)) == len(names) and set(axis) == set(names) for axis in axes)
    if not has_labels or all(list(axis) == list(names) for axis in axes):
        return table
    if isinstance(table, Covariance):
        return table.select(names)
    return table.loc[list(names), list(names)] if len(axes) == 2 else table.loc[list(names)]


def find_unmasked_rows(values: Any, label: str, *other_arrays: Any) -> Mask:
    """Return the mask of rows that are unmasked in `values` and in all `other_arrays` of the same shape."""
    shape = _convert_measurements(values, label).shape
    if len(shape) != 1:
        raise InputError(f"{label} must be a flat array, but has shape {shape}. Apply np.ravel.")
    row_mask = np.empty(shape, bool)
    row_mask.fill(True)
    is_empty = not shape[0]
    for array in (values, *other_arrays):
        if array is not None and has_masked_entries(array) and array.shape == shape:
            row_mask &= ~np.ma.getmaskarray(array)
            is_empty = not row_mask.any()
    if is_empty:
        raise InputError(f"{label} are {'all masked' if row_mask.size else 'empty'}. Pass one or more.")
    return row_mask


def _convert_measurements(values: Any, label: str) -> Array:
    if type(values) is np.ndarray and values.dtype.char == "d":
        return values
    reject_datetime_values(values, label)
    return convert_to_floats(values, label)


def copy_clean_vector(values: Any, length: int) -> Array | None:
    """Return a read-only copy of a plain array or list of `length` finite numbers; None for other input."""
    is_array = type(values) is np.ndarray and values.dtype.kind in "fiu" and values.shape == (length,)
    if not (
        is_array or (type(values) is list and len(values) == length and {*map(type, values)} <= _NUMBERS)
    ):
        return None
    copy = np.array(values, float)
    copy.setflags(write=False)
    return None if 0 in np.isfinite(copy).tobytes() else copy


def copy_clean_errors(errors: Any, length: int) -> Array | None:
    """Like `copy_clean_vector`, for one or `length` standard deviations whose squares are normal doubles."""
    if isinstance(errors, (float, int)):
        if not _MIN_ERROR < errors < _MAX_ERROR:
            return None
        copy = np.empty(length)
        copy.fill(errors)
        copy.setflags(write=False)
        return copy
    if (vector := copy_clean_vector(errors, length)) is None:
        return None
    return vector if find_minimum(vector) > _MIN_ERROR and find_maximum(vector) < _MAX_ERROR else None


def find_minimum(values: Array) -> Any:
    """Return `values.min()`, also if it is NaN. `argmin` has a quarter of the overhead of a reduction."""
    return values[values.argmin()]


def find_maximum(values: Array) -> Any:
    """Return `values.max()`, as `find_minimum` does the minimum."""
    return values[values.argmax()]


def select_finite_values(values: Any, row_mask: Mask, label: str) -> Array:
    """Return a read-only copy of `values[row_mask]`, which must be finite. Errors cite input row indices."""
    array = _convert_measurements(values, label)
    if array.shape != row_mask.shape:
        raise InputError(f"{label} must be {len(row_mask)} numbers, but has shape {array.shape}.")
    selected = array[row_mask]
    if 0 in np.isfinite(selected).tobytes():
        require_finite_values(array, label, row_mask)
    selected.setflags(write=False)
    return selected


def select_errors(errors: Any, row_mask: Mask, label: str, *, allow_zero: bool = False) -> Array:
    """Like `select_finite_values`, for standard deviations. A scalar is broadcast to all rows."""
    sigmas = convert_to_floats(errors, label)
    if sigmas.ndim > 1:
        raise InputError(
            f"{label} must be {len(row_mask)} numbers, one for each value, not shape {sigmas.shape}. "
            "If this is a covariance matrix, pass it as covariance=."
        )
    sigmas = sigmas if sigmas.ndim else sigmas.repeat(len(row_mask))
    selected_errors = select_finite_values(sigmas, row_mask, label)
    if selected_errors.size and find_minimum(selected_errors) > 0:
        return selected_errors
    for row in (row_mask & (sigmas < 0 if allow_zero else sigmas <= 0)).nonzero()[0]:
        reason = f"negative ({sigmas[row]:g})" if sigmas[row] else "zero"
        raise InputError(
            f"{label}: the error in row {row}, counting from 0, is {reason}. Pass a positive standard "
            "deviation, or mask that row."
        )
    return selected_errors


def validate_scale_error(scale_error: Any) -> float:
    """Return `scale_error` as a finite float >= 0, or 0 for None."""
    if scale_error is None:
        return 0.0
    relative_error = convert_to_floats(scale_error, "scale_error")
    if relative_error.ndim or not 0 <= relative_error < np.inf:
        raise InputError(
            f"scale_error must be one relative error >= 0, such as 0.2 for 20%, but got {scale_error!r:.60}."
        )
    return float(relative_error)


def build_named_covariance(names: list[str], covariance: Any, errors: Any) -> Covariance:
    """Build the covariance of an `Estimate` from `covariance` or `errors`, in the order of `names`."""
    if (covariance is None) == (errors is None):
        raise InputError(
            f"Estimate: pass either covariance= or errors= for {names}, but got "
            f"{'neither' if errors is None else 'both'}."
        )
    if isinstance(covariance, Covariance):
        if covariance.names == tuple(names):
            return covariance
        is_unnamed = covariance.names == tuple(map(str, range(len(covariance))))
        return Covariance.from_factor(covariance.factor, names) if is_unnamed else covariance.select(names)
    if errors is None:
        return Covariance(reorder_by_labels(names, covariance), names)
    if isinstance(errors, Mapping):
        named_errors = ByName((get_name(key), error) for key, error in errors.items())
        if named_errors.keys() != set(names):
            raise InputError(
                f"Estimate: the values are for {names}, the errors for {list(named_errors)}. Use the same "
                "keys in values and errors."
            )
        errors = [named_errors[name] for name in names]
    sigmas = convert_to_floats(reorder_by_labels(names, errors), "The errors of an Estimate")
    if sigmas.shape != (len(names),) or not (np.isfinite(sigmas) & (sigmas >= 0)).all():
        raise InputError(f"Estimate: each of {names} needs a finite error of at least 0, not {errors!r}.")
    return Covariance.from_factor(np.diag(sigmas), names)
