"""Products of matrices that are sums of dense and sparse blocks, with plans that depend only on patterns.

The Jacobian of a binned model has dense columns for the parameters that many bins share, and sparse ones for
the parameters of single bins or channels. SciPy's sparse matrices are not used: their import takes longer
than a fit, and they analyse the patterns again in every product.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import attrs
import numpy as np
from numpy.typing import NDArray

from fitkit.graph.expression import Array

type Indices = NDArray[np.intp]

#: A matrix or a column is stored densely if at least one in this many elements is an entry.
_MAX_DENSE_FILL_RATIO = 32
#: A matrix of at most this many elements is stored densely, which needs the fewest NumPy calls.
_MAX_SMALL_MATRIX_SIZE = 50_000
#: With more columns, that applies only if most are dense, since the Hessian is then no arrow.
MAX_SMALL_COLUMN_COUNT = 300


@attrs.frozen(eq=False)
class Pattern:
    """The indices of the entries of a block, which may repeat. A dense block has whole `columns`."""

    row_count: int
    columns: Indices
    #: None for a dense block.
    rows: Indices | None = None
    #: The rows that a dense block holds; None for all rows.
    row_subset: Indices | None = None


class Block(NamedTuple):
    pattern: Pattern
    #: One value per entry of a sparse block, or the matrix of the columns of a dense one.
    values: Array


class Matrix:
    """The sum of `blocks`."""

    def __init__(self, blocks: list[Block], compact_blocks: list[Block] | None = None) -> None:
        self.blocks = blocks
        #: The same sum as at most one dense and one sparse block, once `compact_matrix` has computed it.
        self.compact_blocks = compact_blocks


class _CompactionPlan(NamedTuple):
    dense: Pattern
    sparse: Pattern
    #: For each sparse block, the index of each entry in the buffer of the dense and then the sparse values.
    #: For each dense block, its index in the dense values.
    destinations: list[Any]


def cache_plan[F: Callable[..., Any]](method: F) -> F:
    @functools.wraps(method)
    def get_plan(algebra: SparseAlgebra, *arguments: Any) -> Any:
        key = method, *arguments
        if key not in algebra.plans:
            algebra.plans.setdefault(key, method(algebra, *arguments))
        return algebra.plans[key]

    return cast(F, get_plan)


class SparseAlgebra:
    """Operations on Jacobians with `column_count` columns. Plans are cached by the identity of patterns."""

    def __init__(self, column_count: int) -> None:
        self.column_count = column_count
        self.plans: dict[Any, Any] = {}

    def multiply_matrices(self, left: Block, right: Matrix | None) -> list[Block]:
        """Return the blocks of `left` · `right`, for a sparse `left`. None is the identity."""
        if right is None:
            return [left]
        needs_compaction = self._needs_compaction(left.pattern, *(block.pattern for block in right.blocks))
        blocks = self.compact_matrix(right) if needs_compaction else right.blocks
        return [self._multiply_blocks(left, block) for block in blocks]

    def multiply_transposed(self, left: Matrix, right: Matrix) -> list[Block]:
        """Return blocks that sum to a matrix G for which G + Gᵀ = `left`ᵀ `right` + `right`ᵀ `left`."""
        blocks = []
        for a in self.compact_matrix(left):
            for b in self.compact_matrix(right):
                if a.pattern.rows is not None:
                    blocks.append(self._multiply_blocks(self.transpose_block(a, self.column_count), b))
                elif b.pattern.rows is not None:
                    blocks.append(self._multiply_blocks(self.transpose_block(b, self.column_count), a))
                else:
                    blocks.append(
                        Block(self._plan_outer_product(a.pattern, b.pattern), a.values.T @ b.values)
                    )
        return blocks

    def transpose_block(self, block: Block, column_count: int) -> Block:
        """Transpose a sparse block that has `column_count` columns."""
        return Block(self._transpose_pattern(block.pattern, column_count), block.values)

    def scale_rows(self, matrix: Matrix, weights: Array) -> Matrix:
        """Return diag(`weights`) · `matrix`."""
        blocks = []
        for pattern, values in self.compact_matrix(matrix):
            factors = weights[:, np.newaxis] if pattern.rows is None else weights[pattern.rows]
            blocks.append(Block(pattern, values * factors))
        return Matrix(blocks, blocks)

    def compact_matrix(self, matrix: Matrix) -> list[Block]:
        """Return `matrix` as at most one dense block, and one sparse block without repeated entries."""
        if matrix.compact_blocks is None and self._is_compact(*(block.pattern for block in matrix.blocks)):
            matrix.compact_blocks = matrix.blocks
        if matrix.compact_blocks is None:
            dense, sparse, destinations = self._plan_compaction(*(block.pattern for block in matrix.blocks))
            dense_size = dense.row_count * len(dense.columns)
            buffer = np.zeros(dense_size + len(sparse.columns))
            dense_values = buffer[:dense_size].reshape(dense.row_count, len(dense.columns))
            for block, destination in zip(matrix.blocks, destinations, strict=True):
                if block.pattern.rows is None:
                    dense_values[destination] += block.values
                else:
                    np.add.at(buffer, destination, block.values)
            blocks = Block(dense, dense_values), Block(sparse, buffer[dense_size:])
            matrix.compact_blocks = [block for block in blocks if len(block.pattern.columns)]
        return matrix.compact_blocks

    def convert_to_dense(self, blocks: Sequence[Block], row_count: int) -> Array:
        """Return the sum of `blocks` as an array."""
        total = np.zeros((row_count, self.column_count))
        for block in blocks:
            destination = self._plan_dense_destination(block.pattern)
            if block.pattern.rows is None:
                total[destination] += block.values
            else:
                np.add.at(total.ravel(), destination, block.values)
        return total

    def _multiply_blocks(self, left: Block, right: Block) -> Block:
        if right.pattern.rows is not None:
            pattern, left_indices, right_indices = self._plan_sparse_product(left.pattern, right.pattern)
            values = left.values.take(left_indices, mode="clip")
            values *= right.values[right_indices]
            return Block(pattern, values)
        pattern, entries, plan = self._plan_dense_product(left.pattern, right.pattern)
        row_count = pattern.row_count if pattern.row_subset is None else len(pattern.row_subset)
        weights, inner_count = left.values[entries], len(right.values)
        if isinstance(plan, np.ndarray):
            dense_left = np.bincount(plan, weights, row_count * inner_count)
            return Block(pattern, dense_left.reshape(row_count, inner_count) @ right.values)
        # The first group has an entry for every row, in order.
        terms = ((rows, weights[group, np.newaxis] * right.values[columns]) for group, rows, columns in plan)
        _, values = next(terms)
        for rows, term in terms:
            values[rows] += term
        return Block(pattern, values)

    @cache_plan
    def _plan_outer_product(self, left: Pattern, right: Pattern) -> Pattern:
        return Pattern(self.column_count, right.columns, row_subset=left.columns)

    @cache_plan
    def _transpose_pattern(self, pattern: Pattern, column_count: int) -> Pattern:
        return Pattern(column_count, _get_rows(pattern), pattern.columns)

    @cache_plan
    def _count_row_entries(self, pattern: Pattern) -> Indices:
        return np.bincount(_get_rows(pattern), minlength=pattern.row_count)

    @cache_plan
    def _needs_compaction(self, left: Pattern, *right: Pattern) -> bool:
        """Return whether a product with the sparse blocks has many more entries than its operands."""
        sparse = [pattern for pattern in right if pattern.rows is not None]
        product_count = sum(self._count_row_entries(pattern)[left.columns].sum() for pattern in sparse)
        return bool(product_count > 2 * sum(len(pattern.columns) for pattern in (left, *sparse)))

    @cache_plan
    def _plan_sparse_product(self, left: Pattern, right: Pattern) -> tuple[Pattern, Indices, Indices | slice]:
        """Return the pattern of the product, and the entries of `left` and `right` that each multiplies."""
        right_rows, counts = _get_rows(right), np.bincount(left.columns, minlength=right.row_count)
        order = np.argsort(left.columns, kind="stable")
        starts, repeats = (np.cumsum(counts) - counts)[right_rows], counts[right_rows]
        right_indices: Indices | slice = slice(None)
        if not (repeats == 1).all():
            right_indices = np.repeat(np.arange(len(repeats)), repeats)
            starts = (starts - (np.cumsum(repeats) - repeats))[right_indices] + np.arange(len(right_indices))
        left_indices = order[starts]
        pattern = Pattern(left.row_count, right.columns[right_indices], _get_rows(left)[left_indices])
        return pattern, left_indices, right_indices

    @cache_plan
    def _plan_dense_product(self, left: Pattern, right: Pattern) -> tuple[Pattern, Any, Indices | list[Any]]:
        """Return the pattern of the product, the entries of `left` that meet a row of `right`, and a plan.

        The plan is the index of each entry in a dense copy, or else groups of entries with distinct rows.
        """
        entries: Indices | slice = slice(None)
        columns, inner_count = left.columns, right.row_count
        if right.row_subset is not None:
            inner_indices, inner_count = np.full(inner_count, -1), len(right.row_subset)
            inner_indices[right.row_subset] = np.arange(inner_count)
            entries = np.flatnonzero(inner_indices[columns] >= 0)
            columns = inner_indices[columns[entries]]
        counts = np.bincount(_get_rows(left)[entries], minlength=left.row_count)
        subset, rows = np.flatnonzero(counts), (np.cumsum(counts > 0) - 1)[_get_rows(left)[entries]]
        pattern = Pattern(left.row_count, right.columns, None, None if counts.all() else subset)
        if len(subset) * inner_count <= _MAX_DENSE_FILL_RATIO * max(len(rows), 64):
            return pattern, entries, rows * inner_count + columns
        order, counts = np.argsort(rows, kind="stable"), counts[subset]
        starts = np.cumsum(counts) - counts
        groups = (order[starts[counts > rank] + rank] for rank in range(counts.max()))
        return (
            pattern,
            entries,
            [(g, convert_to_slice(rows[g]), convert_to_slice(columns[g])) for g in groups],
        )

    @cache_plan
    def _plan_dense_destination(self, pattern: Pattern) -> Any:
        if pattern.rows is None:
            return build_matrix_index(pattern.row_subset, pattern.columns)
        return pattern.rows * self.column_count + pattern.columns

    @cache_plan
    def _is_compact(self, *patterns: Pattern) -> bool:
        """Return whether `patterns` is one dense block with all rows and increasing columns."""
        is_dense = len(patterns) == 1 and patterns[0].rows is None and patterns[0].row_subset is None
        return is_dense and bool((np.diff(patterns[0].columns) > 0).all())

    @cache_plan
    def _plan_compaction(self, *patterns: Pattern) -> _CompactionPlan:
        row_count, column_count = patterns[0].row_count, self.column_count
        is_dense = self._select_dense_columns(patterns)
        dense, dense_indices = Pattern(row_count, np.flatnonzero(is_dense)), np.cumsum(is_dense) - 1
        masks = {p: ~is_dense[p.columns] for p in patterns if p.rows is not None}
        keys = {p: _get_rows(p)[mask] * column_count + p.columns[mask] for p, mask in masks.items()}
        sorted_keys = np.sort(np.concatenate([np.zeros(0, dtype=np.intp), *keys.values()]))
        sparse_keys = sorted_keys[np.diff(sorted_keys, prepend=-1) > 0]
        destinations: list[Any] = []
        for pattern in patterns:
            columns = dense_indices[pattern.columns]
            if pattern.rows is not None:
                columns += pattern.rows * len(dense.columns)
                columns[masks[pattern]] = row_count * len(dense.columns) + sparse_keys.searchsorted(
                    keys[pattern]
                )
            is_dense_block = pattern.rows is None
            destinations.append(
                build_matrix_index(pattern.row_subset, columns) if is_dense_block else columns
            )
        sparse = Pattern(row_count, sparse_keys % column_count, sparse_keys // column_count)
        return _CompactionPlan(dense, sparse, destinations)

    def _select_dense_columns(self, patterns: Sequence[Pattern]) -> NDArray[np.bool_]:
        row_count, counts = patterns[0].row_count, np.zeros(self.column_count, dtype=np.intp)
        for pattern in patterns:
            entry_count = row_count if pattern.rows is None else 1
            counts += entry_count * np.bincount(pattern.columns, minlength=self.column_count)
        is_dense = np.asarray(counts * _MAX_DENSE_FILL_RATIO >= row_count)
        is_arrow = self.column_count > max(MAX_SMALL_COLUMN_COUNT, 2 * int(is_dense.sum()))
        is_small = row_count * self.column_count <= _MAX_SMALL_MATRIX_SIZE
        return np.ones(self.column_count, dtype=bool) if is_small and not is_arrow else is_dense


def _get_rows(sparse: Pattern) -> Indices:
    assert sparse.rows is not None
    return sparse.rows


def build_matrix_index(rows: Indices | None, columns: Indices) -> tuple[Any, ...]:
    """Return the index of the submatrix with these `rows`, or all if None, and `columns`."""
    index = slice(None) if rows is None else convert_to_slice(rows), convert_to_slice(columns)
    if isinstance(index[0], slice) or isinstance(index[1], slice):
        return index
    return index[0][:, np.newaxis], index[1]


def convert_to_slice(indices: Indices) -> Indices | slice:
    """Return the equivalent slice if `indices` are consecutive, since indexing then makes no copy."""
    is_consecutive = len(indices) > 0 and bool((np.diff(indices) == 1).all())
    return slice(int(indices[0]), int(indices[-1]) + 1) if is_consecutive else indices
