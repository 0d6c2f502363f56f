"""The codec of the results of `fit_many`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitkit.errors import InputError
from fitkit.graph import Array
from fitkit.graph.blinding import BlindValue
from fitkit.storage.codec import Key, RecordCodec
from fitkit.studies import FitResults


def _build_results(names: list[str], values: Array, errors: Array, **fields: Any) -> FitResults:
    if len(set(names)) < len(names) or not set(fields["free"]) <= set(names):
        raise InputError(f"'names' must be distinct and include 'free', but got {names!s:.100}.")
    return FitResults(dict(zip(names, values, strict=True)), dict(zip(names, errors, strict=True)), **fields)


CODECS = (
    RecordCodec(
        "FitResults",
        FitResults,
        _build_results,
        names=Key(list[str], shape=("names",)),
        free=list[str],
        values=Key(Array, lambda results: np.array([*results.values.values()]), shape=("names", "rows")),
        errors=Key(Array, lambda results: np.array([*results.errors.values()]), shape=("names", "rows")),
        valid=Key(NDArray[np.bool_], shape=("rows",)),
        messages=Key(list[str], shape=("rows",)),
        minimum=Key(Array, shape=("rows",)),
        blind=Key(list[BlindValue], default=[]),
    ),
)
