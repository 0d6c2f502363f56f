"""The sum of the Hessians of many terms, in the block-arrow form that their parameters imply."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import attrs
import numpy as np

from fitkit.estimates.block_factor import Indices
from fitkit.estimates.hessian_operator import Hessian, HessianOperator

#: A sum of dense terms stays dense if its shared parameters and largest block exceed this fraction.
_MAX_DENSE_FRACTION = 0.5
#: The parameters of a larger block count as shared, because the inversion of blocks suits small ones.
_MAX_BLOCK_SIZE = 64


class _Scatter(NamedTuple):
    """Adds the entries at `sources` of a flattened stack of blocks to the buffer at `targets`."""

    sources: Indices | slice
    targets: Indices


class HessianLayout:
    """Maps the Hessians of terms, by the free parameters at `term_rows`, to one of `size` parameters.

    A parameter is local unless two terms or blocks couple it to other parameters, or an operator declares it
    shared. `hessians` is one evaluation of the terms, whose structure all later ones must have.
    Like terms may be given together, as a stack of Hessians with one row of indices for each.
    """

    def __init__(self, size: int, term_rows: Sequence[Indices], hessians: Sequence[Hessian]) -> None:
        self._size, self._term_rows = size, term_rows
        self._is_diagonal = list(map(_is_diagonal, hessians))
        coupled = [index for index, is_diagonal in enumerate(self._is_diagonal) if not is_diagonal]
        self._has_operator = any(isinstance(hessian, HessianOperator) for hessian in hessians)
        #: The index of a term whose operator already has the layout of the sum; None if there is none.
        self._main_index = None
        if (
            len(coupled) == 1
            and isinstance(main := hessians[coupled[0]], HessianOperator)
            and len(main) == size
        ):
            self._main_index = coupled[0]
            return
        cliques = [c for k in coupled for c in _list_block_rows(term_rows[k], hessians[k])]
        operators = [(term_rows[k], h) for k in coupled if isinstance(h := hessians[k], HessianOperator)]
        self._assign_blocks(cliques, [rows[operator.shared] for rows, operator in operators])
        self._scatters = list(map(self._build_scatter, cliques))

    def _assign_blocks(self, cliques: Sequence[Indices], declared_shared: Sequence[Indices]) -> None:
        size = self._size
        counts, labels = np.zeros(size, dtype=np.intp), np.arange(size)
        next_label = size
        for rows in (rows for rows in cliques if rows.shape[1] > 1):
            np.add.at(counts, rows, 1)
            labels[rows] = np.arange(next_label, next_label := next_label + len(rows))[:, None]
        is_shared = counts > 1
        for rows in declared_shared:
            is_shared[rows] = True
        block_sizes = np.bincount(labels[~is_shared], minlength=next_label)[labels] * ~is_shared
        is_shared |= block_sizes > _MAX_BLOCK_SIZE
        block_sizes[is_shared] = 0
        if not self._has_operator and is_shared.sum() + block_sizes.max() > _MAX_DENSE_FRACTION * size:
            is_shared[:], block_sizes[:] = True, 0
        order, shared_count = np.lexsort((labels * ~is_shared, block_sizes)), np.count_nonzero(is_shared)
        self._shared, self._local = order[:shared_count], order[shared_count:]
        #: The position of each parameter among the shared and then the local ones.
        self._positions, self._is_shared = np.argsort(order), is_shared
        sizes = block_sizes[self._local]
        self._block_shapes = [(n // b, b, b) for b, n in enumerate(np.bincount(sizes).tolist()) if n]
        # The buffer holds the corner, the border and the blocks. These index the blocks by row and column.
        self._row_offsets, self._block_columns = np.zeros((2, size), dtype=np.intp)
        self._row_offsets[self._local] = size * shared_count + np.cumsum(sizes) - sizes
        self._block_columns[self._local] = (np.arange(len(sizes)) - np.searchsorted(sizes, sizes)) % sizes
        self._buffer_size = size * shared_count + int(sizes.sum())

    def _build_scatter(self, rows: Indices) -> _Scatter:
        first, second = rows[:, :, None], rows[:, None, :]
        targets = np.where(
            self._is_shared[second],
            self._positions[first] * len(self._shared) + self._positions[second],
            self._row_offsets[first] + self._block_columns[second],
        ).ravel()
        is_stored = (self._is_shared[second] | ~self._is_shared[first]).ravel()
        sources = slice(None) if is_stored.all() else np.flatnonzero(is_stored)
        return _Scatter(sources, targets[sources])

    def sum_hessians(self, hessians: Sequence[Hessian]) -> Hessian:
        """Add the terms' `hessians`. The result is an array if no term and no block gives it a structure."""
        total = self._sum_operators(hessians)
        if any(isinstance(h, HessianOperator) and h.build_gauss_newton for h in hessians):
            return attrs.evolve(total, build_gauss_newton=partial(self._sum_gauss_newton_forms, hessians))
        return total if self._has_operator or len(total.local) else total.corner

    def _sum_gauss_newton_forms(self, hessians: Sequence[Hessian]) -> HessianOperator:
        return self._sum_operators([
            h.build_gauss_newton() if isinstance(h, HessianOperator) and h.build_gauss_newton else h
            for h in hessians
        ])  # fmt: skip

    def _sum_operators(self, hessians: Sequence[Hessian]) -> HessianOperator:
        diagonal, coupled = np.zeros(self._size), []
        for rows, hessian, is_diagonal in zip(self._term_rows, hessians, self._is_diagonal, strict=True):
            if is_diagonal:
                diagonal[rows] += hessian.diagonal()
            else:
                coupled.append((rows, hessian))
        if self._main_index is None:
            total = self._sum_coupled_terms(coupled)
        else:
            rows, main = coupled[0][0], HessianOperator.from_dense(coupled[0][1])
            total = HessianOperator(
                rows[main.shared], main.corner, rows[main.local], main.blocks, main.border
            )
        return total.add_diagonal(diagonal) if any(self._is_diagonal) else total

    def _sum_coupled_terms(self, terms: Sequence[tuple[Indices, Hessian]]) -> HessianOperator:
        buffer, shared_count, scatters = np.zeros(self._buffer_size), len(self._shared), iter(self._scatters)
        end = self._size * shared_count
        columns = buffer[:end].reshape(self._size, shared_count)
        for rows, hessian in terms:
            for stack in hessian.blocks if isinstance(hessian, HessianOperator) else [hessian]:
                sources, targets = next(scatters)
                np.add.at(buffer, targets, stack.ravel()[sources])
            if isinstance(hessian, HessianOperator):
                shared, local = self._positions[rows[hessian.shared]], self._positions[rows[hessian.local]]
                columns[np.ix_(shared, shared)] += hessian.corner
                columns[np.ix_(local, shared)] += hessian.border
                is_promoted = local < shared_count
                columns[np.ix_(shared, local[is_promoted])] += hessian.border[is_promoted].T
        blocks = []
        for count, size, _ in self._block_shapes:
            blocks.append(buffer[end : (end := end + count * size * size)].reshape(count, size, size))
        corner, border = columns[:shared_count], columns[shared_count:]
        return HessianOperator(self._shared, corner, self._local, tuple(blocks), border)


def _is_diagonal(hessian: Any) -> bool:
    if isinstance(hessian, HessianOperator):
        return not len(hessian.shared) and all(stack.shape[1] == 1 for stack in hessian.blocks)
    return bool(hessian.ndim == 2 and len(hessian) <= 1)


def _list_block_rows(rows: Indices, hessian: Hessian) -> list[Indices]:
    """Return the free-parameter indices of each stack of blocks. A dense Hessian is one block."""
    if isinstance(hessian, HessianOperator):
        return [rows[indices] for indices in hessian.block_indices]
    return [np.atleast_2d(rows)]
