"""Symmetric matrices in arrow form: dense in the shared rows and columns, and diagonal in the local ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fitkit.engine.arrays.sparse import Block, Indices, Pattern, build_matrix_index
from fitkit.graph.expression import Array


class ArrowMatrix(NamedTuple):
    """[[corner, borderᵀ], [border, diag(diagonal)]], whose rows have the indices `shared`, then `local`."""

    shared: Indices
    local: Indices
    corner: Array
    border: Array
    diagonal: Array

    def convert_to_dense(self) -> Array:
        if not len(self.local):
            return self.corner
        matrix = np.zeros((len(self.shared) + len(self.local),) * 2)
        matrix[np.ix_(self.shared, self.shared)] = self.corner
        matrix[np.ix_(self.local, self.shared)] = self.border
        matrix[np.ix_(self.shared, self.local)] = self.border.T
        matrix[self.local, self.local] = self.diagonal
        return matrix


class ArrowPlan:
    """Assembles G + Gᵀ from blocks of G with `patterns`. Row and column `size` are discarded."""

    def __init__(self, patterns: Sequence[Pattern], size: int) -> None:
        is_shared = _select_shared_indices(patterns, size)
        shared, local = np.flatnonzero(is_shared[:size]), np.flatnonzero(~is_shared)
        self._shared, self._local, self._shape = shared, local, (size + 1, len(shared) + 1)
        # The buffer has the shared columns and the discarded one, and then the diagonal.
        rows, columns = np.argsort(np.concatenate([shared, local, [size]])), np.cumsum(is_shared) - 1
        self._is_shared, self._rows, self._columns = is_shared, rows, columns
        self._destinations: dict[Pattern, tuple[Any, ...]] = {}

    def _plan_destination(self, pattern: Pattern) -> tuple[Any, ...]:
        is_shared, rows, columns = self._is_shared, self._rows, self._columns
        if pattern.rows is None:
            subset = rows if pattern.row_subset is None else rows[pattern.row_subset]
            return build_matrix_index(subset, columns[pattern.columns])
        i, j = pattern.rows, pattern.columns
        if len(self._local):
            i, j = np.where(is_shared[j], i, j), np.where(is_shared[j], j, i)
        offsets, diagonal_start = rows[i] * self._shape[1] + columns[j], self._shape[0] * self._shape[1]
        return (np.where(is_shared[j], offsets, diagonal_start + rows[i]),)

    def assemble_matrix(self, blocks: Sequence[Block]) -> ArrowMatrix:
        """Return G + Gᵀ for the sum G of `blocks`, which couple no two local indices."""
        (row_count, column_count), count = self._shape, len(self._shared)
        buffer = np.zeros(row_count * (column_count + 1))
        columns = buffer[:-row_count].reshape(self._shape)
        for pattern, values in blocks:
            if pattern not in self._destinations:
                self._destinations[pattern] = self._plan_destination(pattern)
            if pattern.rows is None:
                columns[self._destinations[pattern]] += values
            else:
                np.add.at(buffer, self._destinations[pattern][0], values)
        corner, diagonal = columns[:count, :count], 2 * buffer[count - row_count : -1]
        return ArrowMatrix(
            self._shared, self._local, corner + corner.T, columns[count:-1, :count].copy(), diagonal
        )


def _select_shared_indices(patterns: Sequence[Pattern], size: int) -> np.typing.NDArray[np.bool_]:
    """Return a mask that includes every dense column, and an index of each off-diagonal entry."""
    is_shared = np.arange(size + 1) == size
    for pattern in patterns:
        if pattern.rows is None:
            is_shared[pattern.columns] = True
    if is_shared.all():
        return is_shared
    pairs = [np.zeros((2, 0), dtype=np.intp)]
    for pattern in patterns:
        if (rows := pattern.rows) is not None:
            is_uncovered = ~is_shared[pattern.columns] & (rows != pattern.columns) & ~is_shared[rows]
            pairs.append(np.array([rows[is_uncovered], pattern.columns[is_uncovered]]))
    first, second = np.concatenate(pairs, axis=1)
    ranks = np.argsort(
        np.argsort(np.bincount(np.concatenate([first, second]), minlength=size), kind="stable")
    )
    is_shared[np.where(ranks[first] > ranks[second], first, second)] = True
    return is_shared
