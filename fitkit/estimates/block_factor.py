"""The covariance factor of a block-arrow Hessian, whose size is linear in the number of blocks."""

from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from fitkit.graph import Array

type Indices = NDArray[np.intp]
type Factor = Array | BlockFactor


@attrs.frozen(eq=False)
class BlockFactor:
    """The matrix F = [`dense`, G], where row i of the sparse G has `values[i]` in the columns `columns[i]`.

    Only F Fᵀ has a meaning, so `np.asarray` omits the columns that are 0.
    """

    dense: Array
    columns: Indices
    values: Array

    @classmethod
    def from_dense(cls, factor: Factor) -> BlockFactor:
        """Wrap an array without copying it. A `BlockFactor` is returned unchanged."""
        if isinstance(factor, BlockFactor):
            return factor
        return cls(factor, np.zeros((len(factor), 0), dtype=np.intp), np.zeros((len(factor), 0)))

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, rows: Any) -> BlockFactor:
        """Select the rows with a list of indices or a mask."""
        return BlockFactor(self.dense[rows], self.columns[rows], self.values[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.select_dense_rows(slice(None)), dtype=dtype)

    def select_dense_rows(self, rows: Any) -> Array:
        """Return `np.asarray(self)[rows]`, without forming the other rows."""
        used_columns, selected = np.flatnonzero(np.bincount(self.columns[self.values != 0])), self[rows]
        is_used = self.dense.any(axis=0)
        dense = selected.dense if is_used.all() else selected.dense[:, is_used]
        matrix = np.zeros((len(dense), dense.shape[1] + len(used_columns)))
        matrix[:, : dense.shape[1]], entries = dense, np.nonzero(selected.values)
        positions = dense.shape[1] + np.searchsorted(used_columns, selected.columns[entries])
        matrix[entries[0], positions] = selected.values[entries]
        matrix[np.isnan(matrix).any(axis=1)] = np.nan
        return matrix

    def scale_rows(self, weights: Array) -> BlockFactor:
        """Build diag(`weights`) F."""
        return BlockFactor(self.dense * weights[:, None], self.columns, self.values * weights[:, None])

    def add_variances(self, variances: Array) -> BlockFactor:
        """Build the factor of F Fᵀ + diag(`variances`). A NaN marks the error of that row as unknown."""
        columns = np.arange(len(self)) + self.columns.max(initial=-1) + 1
        values = np.column_stack([self.values, np.sqrt(variances)])
        return BlockFactor(self.dense, np.column_stack([self.columns, columns]), values)

    def condition_on_isolated_rows(self, mask: NDArray[np.bool_]) -> BlockFactor:
        """Return the other rows, conditioned on those in `mask` that have sparse entries in unshared columns.

        Each such row measures the dense columns with independent noise, so the time is linear in their count.
        """
        has_entry, variances = self.values != 0, np.square(self.values).sum(axis=1)
        use_counts = np.bincount(self.columns[has_entry], minlength=self.columns.max(initial=0) + 1)
        is_isolated = mask & (variances > 0) & ~(has_entry & (use_counts[self.columns] > 1)).any(axis=1)
        is_isolated &= np.isfinite(self.dense).all(axis=1)
        if not (is_isolated.any() and self.dense.size):
            return self[~is_isolated]
        pulls, others = self.dense[is_isolated] / np.sqrt(variances[is_isolated, None]), self[~is_isolated]
        root = np.asarray(np.linalg.qr(np.vstack([np.eye(pulls.shape[1]), pulls]), mode="r"))
        return BlockFactor(np.linalg.solve(root.T, others.dense.T).T, others.columns, others.values)


def compute_row_norms(factor: Factor) -> Array:
    """Compute the standard deviations, which are the square roots of the diagonal of F Fᵀ."""
    if isinstance(factor, BlockFactor):
        return np.asarray(np.sqrt(np.vecdot(factor.dense, factor.dense) + np.square(factor.values).sum(1)))
    return np.asarray(np.hypot.reduce(factor, axis=1, initial=0.0))


def expand_rows(factor: Factor, mask: NDArray[np.bool_]) -> Factor:
    """Return the factor that has the rows of `factor` at `mask`, and zeros elsewhere."""

    def expand_array[T: np.generic](array: NDArray[T]) -> NDArray[T]:
        if len(array) == len(mask):
            return array
        expanded = np.zeros((len(mask), array.shape[1]), dtype=array.dtype)
        expanded[mask] = array
        return expanded

    if isinstance(factor, BlockFactor):
        return BlockFactor(
            expand_array(factor.dense), expand_array(factor.columns), expand_array(factor.values)
        )
    return expand_array(factor)
