"""The nodes that an executor computes for a request, and their layout in the returned array."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fitkit.engine.backends.protocol import MIN_ARRAY_LENGTH
from fitkit.errors import InputError
from fitkit.graph.derivatives import Differentiator, OuterProduct
from fitkit.graph.expression import ZERO, Array, Expression, create_node
from fitkit.graph.rewriting import prepare_differentiation, restore_exact_quotients
from fitkit.graph.tables import Axis

type _Nodes = list[Expression]
type _Entries = tuple[dict[int, Expression], int]


class _DenseTerm(NamedTuple):
    """An outer product that is added to the Hessian that starts at index `first_entry` of the results."""

    first_entry: int
    rows: list[int]
    columns: list[int]
    weight_index: int
    #: The index of the matrix that sums it over an axis, or else the scalar indices of its two vectors.
    source: int | list[NDArray[np.intp]]


class ResultBuilder:
    """The outputs, then the gradient and the Hessian of each of the first `root_count` outputs.

    Each distinct node is computed once, so the zeros and the symmetric entries of a Hessian have no cost.
    """

    def __init__(self, outputs: _Nodes, columns: _Nodes, by: _Nodes, order: int, root_count: int) -> None:
        axes = {axis for output in outputs for axis in output.axes}
        if len(axes) > 1:
            raise InputError(
                f"The outputs vary along {len(axes)} axes, {sorted(axis.name for axis in axes)}. Sum over "
                "all but one with sum_over."
            )
        self.axis = axes.pop() if axes else None
        self._variable_count = len(by)
        self._dense_terms: list[_DenseTerm] = []
        self._matrices: dict[Expression, int] = {}
        #: The shape of each outer product that is summed over an axis.
        self._matrix_shapes: list[tuple[int, int]] = []
        self._scalars: dict[Expression, int] = {ZERO: 0}
        outputs = restore_exact_quotients(outputs)
        if order:
            outputs = prepare_differentiation(outputs, by)
        entries, size = self._build_entries(outputs, by, order, root_count)
        #: The scalar index of each entry: 0 for an entry that is zero or that varies along the axis.
        self._scalar_indices = np.zeros(size, dtype=np.intp)
        rows: dict[Expression, list[int]] = {}
        for index, entry in entries.items():
            if entry.axes:
                rows.setdefault(entry, []).append(index)
            else:
                self._scalar_indices[index] = self._register_scalar(entry)
        # With an axis, each result row is a broadcast scalar, a computed array or a copy of a column.
        self._scalar_rows = [k for k in range(size) if not entries.get(k, ZERO).axes] if self.axis else []
        self._computed_rows = [indices for entry, indices in rows.items() if entry.args]
        self._column_rows = [(k, rows[column]) for k, column in enumerate(columns) if column in rows]
        #: The scalar outputs and the array outputs of the schedule.
        self.scalars, self.arrays = list(self._scalars), [n for n in rows if n.args] + list(self._matrices)

    def _build_entries(self, outputs: _Nodes, by: _Nodes, order: int, root_count: int) -> _Entries:
        """Return the nonzero entries by index and the total entry count, and fill `_dense_terms`."""
        entries, size, count = dict(enumerate(outputs)), len(outputs), len(by)
        differentiator = Differentiator(by)
        for root in outputs[:root_count]:
            entries |= {size + i: d for i, d in differentiator.compute_gradient(root).items()}
            size += count
            if order == 2:
                if self.axis:
                    hessian = differentiator.compute_hessian(root)
                else:
                    hessian, products = differentiator.compute_factored_hessian(root)
                    self._dense_terms += [self._build_dense_term(size, product) for product in products]
                for (i, j), d in hessian.items():
                    entries[size + i * count + j] = entries[size + j * count + i] = d
                size += count * count
        return entries, size

    def _register_scalar(self, scalar: Expression) -> int:
        return self._scalars.setdefault(scalar, len(self._scalars))

    def _build_dense_term(self, first_entry: int, product: OuterProduct) -> _DenseTerm:
        left, right, axis, weight = product
        source: int | list[NDArray[np.intp]]
        if axis is None:
            source = [np.array(list(map(self._register_scalar, side.values()))) for side in (left, right)]
        else:
            matrix = create_node("outer", (*left.values(), *right.values()), axis)
            source = self._matrices.setdefault(matrix, len(self._matrices))
            self._matrix_shapes[source : source + 1] = [(len(left), len(right))]
        return _DenseTerm(first_entry, list(left), list(right), self._register_scalar(weight), source)

    def build_layout(self, axes: list[Axis]) -> ResultLayout:
        axis_index = axes.index(self.axis) if self.axis else None
        rows = np.array(self._scalar_rows, dtype=np.intp), self._computed_rows, self._column_rows
        return ResultLayout(
            axis_index,
            self._matrix_shapes,
            self._variable_count,
            self._dense_terms,
            self._scalar_indices,
            *rows,
        )


class ResultLayout(NamedTuple):
    """The mapping from the outputs of an executor to the results. It holds only integers."""

    #: The index of the axis along which the results vary; None if they are scalars.
    axis_index: int | None
    matrix_shapes: list[tuple[int, int]]
    variable_count: int
    dense_terms: list[_DenseTerm]
    scalar_indices: NDArray[np.intp]
    scalar_rows: NDArray[np.intp]
    computed_rows: list[list[int]]
    column_rows: list[tuple[int, list[int]]]

    @property
    def has_only_scalars(self) -> bool:
        """Whether each entry of the results is one of the executor's scalar outputs."""
        return self.axis_index is None and not self.dense_terms

    def assemble_vector(self, scalars: Array, matrices: Sequence[Array]) -> Array:
        """Return the results of a request without an axis."""
        results, count = scalars[self.scalar_indices], self.variable_count
        if not self.dense_terms:
            return results
        totals = {term.first_entry: np.zeros((count, count)) for term in self.dense_terms}
        with np.errstate(all="ignore"):
            for first_entry, rows, columns, weight_index, source in self.dense_terms:
                # The weight is 0 on an inactive branch, whose factors may be NaN.
                if weight := scalars[weight_index]:
                    if isinstance(source, int):
                        matrix = matrices[source]
                    else:
                        matrix = np.outer(scalars[source[0]], scalars[source[1]])
                    totals[first_entry][np.ix_(rows, columns)] += weight * matrix
            for first_entry, upper in totals.items():
                symmetric = np.where(np.tri(count, dtype=bool), upper.T, upper)
                results[first_entry : first_entry + upper.size] += symmetric.ravel()
        return results

    def allocate_table(self, row_count: int) -> tuple[Array, list[Array]]:
        """Return the result array of a request with an axis, and the destinations within it."""
        table = np.empty((len(self.scalar_indices), max(row_count, MIN_ARRAY_LENGTH)))
        return table, [table[indices[0]] for indices in self.computed_rows]

    def complete_table(self, table: Array, scalars: Array, columns: Sequence[Array]) -> Array:
        """Fill the rows of `table` that are scalars, copies of `columns` or duplicates of computed rows."""
        if len(self.scalar_rows):
            table[self.scalar_rows] = scalars[self.scalar_indices[self.scalar_rows]][:, np.newaxis]
        for column_index, indices in self.column_rows:
            table[indices] = columns[column_index]
        for indices in self.computed_rows:
            if len(indices) > 1:
                table[indices[1:]] = table[indices[0]]
        return table
