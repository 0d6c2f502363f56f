"""The identifiers of surfaces and tracks: integers of up to 64 bits, or strings."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitkit.engine.floats import convert_to_numpy
from fitkit.errors import InputError
from fitkit.estimates.covariance import set_read_only

type Identifiers = NDArray[Any]

#: Integer identifiers below _MAX_DIRECT_INDEX use a lookup array, 10 times faster than a binary search.
_MAX_DIRECT_INDEX = 2**22


def convert_identifiers(values: Any, label: str) -> Identifiers:
    """Return a flat array of int64 or, for values that need them, of uint64 or strings. It may be a view."""
    array = np.array(values, dtype=object) if isinstance(values, list | tuple) else convert_to_numpy(values)
    if array.dtype.kind == "O" and array.ndim == 1:
        items = array.tolist()
        if all(isinstance(item, int | np.integer) for item in items) and all(
            -(2**63) <= x < 2**64 for x in items
        ):
            array = array.astype(np.int64 if min(items, default=0) < 0 else np.uint64)
        elif len({isinstance(item, str) for item in items}) == 1:
            array = np.array(items)
    is_valid = array.ndim == 1 and not np.ma.is_masked(array) and array.dtype.kind in "iufUT"
    if is_valid and array.dtype.kind == "f":
        limit = 2 ** (np.finfo(array.dtype).nmant + 1)
        is_inexact = ~((array >= -limit) & (array <= limit)) | (array != np.rint(array))
        if is_inexact.any():
            raise InputError(
                f"{label} must be exact integers or strings, but row {is_inexact.argmax()} has the "
                f"floating-point value {array[is_inexact][0]}."
            )
    if not is_valid:
        raise InputError(f"{label} must be all integers or all strings, but got {values!r:.60}.")
    if array.dtype.kind in "UT":
        return set_read_only(np.array(array.tolist(), dtype=str))
    is_unsigned = array.dtype.kind == "u" and array.max(initial=0) >= 2**63
    return set_read_only(np.asarray(array, dtype=np.uint64 if is_unsigned else np.int64).view())


class IdentifierIndex:
    """Maps the distinct `identifiers` of a detector's surfaces to their indices."""

    def __init__(self, identifiers: Identifiers) -> None:
        self._identifiers, self._order = identifiers, np.argsort(identifiers)
        self._sorted, self._direct = identifiers[self._order], None
        if identifiers.dtype.kind == "i" and self._sorted[0] >= 0 and self._sorted[-1] < _MAX_DIRECT_INDEX:
            self._direct = np.full(self._sorted[-1] + 2, -1, dtype=np.intp)
            self._direct[identifiers] = np.arange(len(identifiers))

    def find_indices(self, values: Identifiers) -> NDArray[np.intp]:
        if (values.dtype.kind == "U") != (self._identifiers.dtype.kind == "U"):
            indices, is_unknown = np.zeros(len(values), dtype=np.intp), np.ones(len(values), dtype=bool)
        else:
            keys = values if values.dtype.kind == "U" else values.astype(self._identifiers.dtype, copy=False)
            if self._direct is None:
                indices = self._order.take(np.searchsorted(self._sorted, keys), mode="clip")
                is_unknown = self._identifiers[indices] != values
            else:
                indices = self._direct.take(keys, mode="clip")
                is_unknown = (indices < 0) | (keys < 0)
        if is_unknown.any():
            row = int(is_unknown.argmax())
            raise InputError(
                f"The detector has no surface {values[row].item()!r}, which row {row} refers to. Its "
                f"identifiers range from {self._sorted[0].item()!r} to {self._sorted[-1].item()!r}."
            )
        return indices
