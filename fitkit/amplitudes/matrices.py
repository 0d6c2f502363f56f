"""The inverse of a small matrix of formulae, such as 1 - i K ρ."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.errors import InputError

#: The number of minors grows as size · 2^size.
_MAX_SIZE = 8


def invert_matrix(matrix: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """Invert a square matrix of real or complex formulae, as adjugate / determinant.

    Unlike elimination, this needs no pivot, so one formula holds for all values of the observables.

    Parameters
    ----------
    matrix : list of lists
        Up to 8 rows, whose elements are expressions, arrays or numbers.

    Returns
    -------
    list of lists
        The rows of the inverse.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.invert_matrix([[0, fk.Parameter("a", 2.0)], [4, 1]])[1][0].value
    0.5
    """
    rows = [list(row) if np.iterable(row) else [] for row in matrix] if np.iterable(matrix) else []
    size = len(rows)
    if not 0 < size <= _MAX_SIZE or any(len(row) != size for row in rows):
        raise InputError(
            f"invert_matrix takes a square matrix of 1 to {_MAX_SIZE} rows, but the rows have lengths "
            f"{[len(row) for row in rows]!s:.60}."
        )

    @functools.cache
    def build_minor(row_indices: tuple[int, ...], column_indices: tuple[int, ...]) -> Any:
        total: Any = 0 if row_indices else 1
        for k, column in enumerate(column_indices):
            term = rows[row_indices[0]][column] * build_minor(row_indices[1:], _omit_item(column_indices, k))
            total = total - term if k % 2 else total + term
        return total

    indices = tuple(range(size))
    reciprocal = 1 / build_minor(indices, indices)
    return [
        [
            (-1) ** (i + j) * build_minor(_omit_item(indices, j), _omit_item(indices, i)) * reciprocal
            for j in indices
        ]
        for i in indices
    ]


def _omit_item(items: tuple[int, ...], index: int) -> tuple[int, ...]:
    return items[:index] + items[index + 1 :]
