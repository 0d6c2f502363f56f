"""A sum of cost terms as a function of an array of parameter values, for the minimiser."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np

from fitkit.estimates.block_factor import Indices
from fitkit.estimates.hessian_operator import MIN_OPERATOR_SIZE, Hessian, HessianOperator
from fitkit.graph import Array, Parameter
lazy from fitkit.costs.hessian_layout import HessianLayout


class Expansion(NamedTuple):
    """A value and its derivatives by the free parameters. Those above the requested order are empty."""

    value: float
    gradient: Array = np.zeros(0)
    #: An array, or a `HessianOperator` that has the same structure in every evaluation.
    hessian: Hessian = np.zeros((0, 0))
    #: For least squares, R with hessian = 2 RᵀR. Its condition number is the square root of the Hessian's.
    hessian_factor: Array | None = None

    @property
    def dense_hessian(self) -> Array:
        """`hessian` as an array."""
        return np.asarray(self.hessian)

    @classmethod
    def create_factored_expansion(cls, value: float, gradient: Array, factor: Array) -> Expansion:
        return cls(value, gradient, 2 * factor.T @ factor, factor)


class BoundTerm(Protocol):
    """The return type of `CostFunction.bind`."""

    def expand(self, values: Array, order: int) -> Expansion:
        """Evaluate the term at `values` of its `own_parameters`. Raises `DomainError` outside its domain."""

    def select_executor(self, calls: int) -> None:
        """Select one executor for approximately `calls` evaluations."""


class Term(Protocol):
    @property
    def own_parameters(self) -> tuple[Parameter, ...]: ...
    def bind(self, free: Sequence[Parameter]) -> BoundTerm: ...


class MergeableTerm(Term, Protocol):
    @property
    def merge_key(self) -> Hashable | None: ...
    def merge_terms(self, terms: Sequence[Any]) -> Sequence[Term]: ...


def merge_like_terms(terms: Sequence[MergeableTerm]) -> list[Term]:
    """Replace each group of terms with an equal `merge_key` by the result of its `merge_terms`."""
    merged: list[Term] = []
    groups: dict[Hashable, list[MergeableTerm]] = {}
    for term in terms:
        if (key := term.merge_key) is None:
            merged.append(term)
        else:
            groups.setdefault(key, []).append(term)
    return merged + [term for group in groups.values() for term in group[0].merge_terms(group)]


class Objective:
    """The sum of `terms` as a function of the values of `parameters`, with derivatives by `free`.

    Like terms are merged, and each term is differentiated by its own parameters only, so the time is linear
    in the number of terms. From `MIN_OPERATOR_SIZE` free parameters on, the Hessian may be an operator,
    which has no `hessian_factor`. With `is_factored`, the terms stay separate and the factor is kept.
    """

    def __init__(
        self,
        terms: Sequence[MergeableTerm],
        parameters: Sequence[Parameter],
        free: Sequence[Parameter],
        is_factored: bool = False,
    ) -> None:
        self.parameters, self.free, self._is_factored = parameters, free, is_factored
        value_index, free_index = dict(zip(parameters, count())), dict(zip(free, count()))
        self._bound_terms: list[tuple[BoundTerm, Indices]] = []
        self._term_rows: list[Indices] = []
        self.merged_terms: Sequence[Term] = terms if is_factored else merge_like_terms(terms)
        for term in self.merged_terms:
            term_free = list(filter(free_index.__contains__, term.own_parameters))
            columns = np.fromiter(map(value_index.__getitem__, term.own_parameters), np.intp)
            self._term_rows.append(np.fromiter(map(free_index.__getitem__, term_free), np.intp))
            self._bound_terms.append((term.bind(term_free), columns))
        rows = self._term_rows
        self._is_identity_mapping = len(rows) == 1 and rows[0].tolist() == list(range(len(free)))
        self._layout: tuple[list[list[int]], HessianLayout] | None = None

    def select_executors(self, call_count: int) -> None:
        """Select the executor of each term for approximately `calls` evaluations."""
        for bound_term, _ in self._bound_terms:
            bound_term.select_executor(call_count)

    def compute_expansion(self, values: Array, order: int = 2) -> Expansion:
        """Evaluate the sum and its derivatives up to `order`, at `values` of `parameters`."""
        expansions = [term.expand(values[columns], order) for term, columns in self._bound_terms]
        if self._is_identity_mapping:
            first = expansions[0]
            factor = first.hessian_factor
            is_complete = factor is None or len(self.free) <= min(len(factor), MIN_OPERATOR_SIZE - 1)
            if is_complete and not isinstance(first.hessian, HessianOperator):
                return first
        value, gradient = sum([expansion.value for expansion in expansions], 0.0), np.zeros(0)
        if order > 0:
            entries = np.concatenate([expansion.gradient for expansion in expansions] or [gradient])
            gradient = np.bincount(self._gradient_indices, entries, len(self.free)).astype(float)
        hessian = self._sum_hessians([e.hessian for e in expansions]) if order > 1 else np.zeros((0, 0))
        has_factor = isinstance(hessian, np.ndarray) and any(e.hessian_factor is not None for e in expansions)
        return Expansion(value, gradient, hessian, self._stack_factors(expansions) if has_factor else None)

    @cached_property
    def _gradient_indices(self) -> Indices:
        return np.concatenate([*self._term_rows, np.zeros(0, np.intp)])

    @cached_property
    def _dense_indices(self) -> list[Indices]:
        return [(rows[:, None] * len(self.free) + rows).ravel() for rows in self._term_rows]

    def _sum_hessians(self, hessians: Sequence[Hessian]) -> Hessian:
        size = len(self.free)
        if size >= MIN_OPERATOR_SIZE and not self._is_factored:
            groups, layout = self._layout or (_group_like_hessians(hessians), None)
            stacks = [_stack_arrays(hessians, group) for group in groups]
            if layout is None:
                layout = HessianLayout(size, [_stack_arrays(self._term_rows, g) for g in groups], stacks)
                self._layout = groups, layout
            return layout.sum_hessians(stacks)
        total = np.zeros(size * size)
        for hessian, indices in zip(hessians, self._dense_indices, strict=True):
            total[indices] += np.asarray(hessian).ravel()
        return total.reshape(size, size)

    def _stack_factors(self, expansions: Sequence[Expansion]) -> Array:
        blocks = []
        for expansion, rows in zip(expansions, self._term_rows, strict=True):
            factor = (
                factorise_hessian(expansion.dense_hessian)
                if expansion.hessian_factor is None
                else expansion.hessian_factor
            )
            blocks.append(np.zeros((len(factor), len(self.free))))
            blocks[-1][:, rows] = factor
        # Pad with zero rows, so that the SVD has one singular value per free parameter.
        padding_count = max(len(self.free) - sum(map(len, blocks)), 0)
        return np.vstack([*blocks, np.zeros((padding_count, len(self.free)))])


def _group_like_hessians(hessians: Sequence[Hessian]) -> list[list[int]]:
    """Return the indices of the dense matrices of each size above 1, and that of any other Hessian alone."""
    groups: dict[int, list[int]] = {}
    for index, hessian in enumerate(hessians):
        is_matrix = isinstance(hessian, np.ndarray) and len(hessian) > 1
        groups.setdefault(len(hessian) if is_matrix else -1 - index, []).append(index)
    return list(groups.values())


def _stack_arrays(arrays: Sequence[Any], indices: list[int]) -> Any:
    return np.array([arrays[index] for index in indices]) if len(indices) > 1 else arrays[indices[0]]


def factorise_hessian(hessian: Array) -> Array:
    """Compute R with 2 RᵀR equal to `hessian`, with its negative eigenvalues set to zero."""
    if not np.isfinite(hessian).all():
        return hessian
    scale = np.sqrt(np.abs(hessian.diagonal())) + (hessian.diagonal() == 0)
    eigenvalues, eigenvectors = np.linalg.eigh(hessian / scale / scale[:, None])
    return np.asarray((eigenvectors * np.sqrt(0.5 * eigenvalues * (eigenvalues > 1e-14))).T * scale)
