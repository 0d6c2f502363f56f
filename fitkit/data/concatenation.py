"""Concatenation of the columns of several datasets, files or chunks of a file."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitkit.data.columns import convert_to_column
from fitkit.errors import InputError


def concatenate_column(parts: Sequence[NDArray[Any]], name: str) -> NDArray[Any]:
    """Concatenate `parts` without rounding integers above 2**53, or converting numbers to text."""
    parts = [part for part in parts if len(part)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if len({part.dtype.kind for part in parts}) == 1:
        return np.concatenate(parts)
    filled = [part for part in parts if not _is_missing(part).all()]
    kinds = {"f" if part.dtype.kind in "iuO" else part.dtype.kind for part in filled}
    if len(kinds) > 1:
        raise InputError(
            f"Column {name!r} holds numbers in some rows, and text or times in others. Correct or exclude it."
        )
    kind = min(kinds, default="f")
    missing = np.array("NaT", f"{kind}8[s]") if kind in "mM" else np.array("" if kind == "U" else np.nan)
    parts = [np.full(len(part), missing) if _is_missing(part).all() else part for part in parts]
    if all(part.dtype.kind not in "iuO" for part in parts):
        return np.concatenate(parts)
    numbers = [int(x) if x % 1 == 0 else x for part in parts for x in part.tolist()]
    return convert_to_column(np.array(numbers, dtype=object), f"Column {name!r}")


def _is_missing(values: NDArray[Any]) -> Any:
    return values == "" if values.dtype.kind == "U" else values != values


def require_same_columns(data: Any, first: Any, first_label: str) -> None:
    """Raise unless the datasets `data` and `first` have equal column names and units."""
    if difference := set(data.names) ^ set(first.names):
        raise InputError(
            f"The columns {sorted(difference)!s:.300} are only in this file or only in {first_label}. "
            "Select the columns that all have with columns=."
        )
    if difference := {name for name, _ in data.units.items() ^ first.units.items()}:
        raise InputError(
            f"The columns {sorted(difference)!s:.300} have other units in {first_label}. Read the files "
            "separately, and join them with Dataset.concatenate, which converts units."
        )
