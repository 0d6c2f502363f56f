"""The program and the executor of a graph with array nodes."""

import collections
import functools
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fitkit.engine.arrays.arrow import ArrowMatrix, ArrowPlan
from fitkit.engine.arrays.formulae import ArrayFormulae, Root
from fitkit.engine.arrays.sparse import (
    MAX_SMALL_COLUMN_COUNT,
    Block,
    Matrix,
    Pattern,
    SparseAlgebra,
    cache_plan,
)
from fitkit.engine.interpreter.steps import Values
from fitkit.engine.program import ProgramKey
from fitkit.engine.schedule import Columns
from fitkit.graph.expression import (
    Array,
    Expression,
)
from fitkit.graph.tables import Axis

#: Small plans outlive their executors, since a new executor often has the indices of a recent one.
_recent_plans: collections.deque[SparseAlgebra] = collections.deque(maxlen=64)
_MAX_RETAINED_ENTRIES = 100_000
#: Removing unused entries copies the others, which pays only below this fraction.
_MAX_KEPT_FRACTION = 0.8


class ArrayProgram(ArrayFormulae):
    """The formulae of one structure, with the state that their executors share."""

    def __init__(self, key: ProgramKey) -> None:
        super().__init__(key)
        #: The plans in use, which executors with equal indices share.
        self.plans: weakref.WeakSet[_Plan] = weakref.WeakSet()

    def bind_interpreter(self, columns: Columns) -> tuple[Any, Any]:
        """Return the executor, and the layout of its results."""
        return ArrayExecutor(self, columns), _ResultLayout(self)


get_array_program = functools.lru_cache(maxsize=256)(ArrayProgram)


class _ResultLayout(NamedTuple):
    """Converts the outputs of an `ArrayExecutor` to the results of `Evaluator`."""

    program: ArrayProgram
    axis_index: None = None
    matrix_shapes: tuple[()] = ()

    def assemble_vector(self, packed: Array, _: Sequence[Array]) -> Array:
        program = self.program
        packed = packed[: len(packed) - len(program.checks)]
        row_count = len(program.outputs) + len(program.roots) * program.variable_count
        return packed.reshape(row_count, -1) if program.output_axes else packed


class ArrayExpansion(NamedTuple):
    """The scalar outputs, and the derivatives of the first up to the requested order."""

    outputs: Array
    gradient: Array
    hessian: ArrowMatrix | None = None
    last_stage: LinearisedStage | None = None


class LinearisedStage(NamedTuple):
    """An array through which alone an output depends on the variables: its `values`, and its Jacobian J."""

    values: Array
    jacobian: Matrix
    algebra: SparseAlgebra
    layout: ArrowPlan

    def compute_gram_matrix(self, weights: Array) -> ArrowMatrix:
        """Return Jᵀ diag(`weights`) J in the layout of the Hessian. An unused row must have the weight 0."""
        halves = self.algebra.scale_rows(self.jacobian, 0.5 * weights)
        return self.layout.assemble_matrix(self.algebra.multiply_transposed(self.jacobian, halves))


class _Plan(SparseAlgebra):
    """The patterns of the matrices of a program, for one set of index arrays."""

    def __init__(self, program: ArrayProgram, values: Values, lengths: Mapping[Axis, int]) -> None:
        super().__init__(program.variable_count + 1)
        self._indices, self._lengths = [values[node] for node in program.index_nodes], lengths
        self.patterns: list[Pattern] = []
        self._shapes: list[list[tuple[int, ...]]] = []
        #: The matrices with a dense pattern whose values hold the rows along their last dimension.
        self._transposed_indices: set[int] = set()
        #: For a sparse matrix, the entries outside the row and column of the constant inputs.
        self._kept_entries: dict[int, Any] = {}
        stage_matrices = {index for indices in program.stages.values() for index in indices}
        for index, (row_node, stage, entries) in enumerate(program.matrices):
            shapes = [program.interpreter.get_shape(space, lengths) for space, _, _ in entries]
            rows, columns = ([values[key[k]] for key in entries] for k in (1, 2))
            row_count = _count_rows(row_node, lengths)
            is_jacobian = index in stage_matrices and row_node.op == "sum" and stage is program.variables
            if is_jacobian and len(entries) == 1 and self._is_dense(rows[0], columns[0], shapes[0]):
                self.patterns.append(Pattern(row_count, columns[0].ravel()))
                self._transposed_indices |= {index} if rows[0].ndim == 1 else set()
            else:
                flat_rows, flat_columns = _flatten_arrays(rows, shapes), _flatten_arrays(columns, shapes)
                is_kept = (flat_columns < program.variable_count) | (stage is not program.variables)
                is_kept &= (flat_rows < program.variable_count) | (row_node is not program.variables)
                if 0 < np.count_nonzero(is_kept) < _MAX_KEPT_FRACTION * len(is_kept):
                    kept = self._kept_entries[index] = np.flatnonzero(is_kept)
                    flat_rows, flat_columns = flat_rows[kept], flat_columns[kept]
                self.patterns.append(Pattern(row_count, flat_columns, flat_rows))
            self._shapes.append(shapes)

    def _is_dense(self, rows: Any, columns: Any, shape: tuple[int, ...]) -> bool:
        """Return whether all rows of a sum over nested axes depend on the same distinct variables."""
        counts = np.bincount(columns.ravel(), minlength=self.column_count)[:-1]
        is_separable = len(shape) == 2 and min(shape) > 1 and columns.shape in ((shape[0], 1), shape[1:])
        return is_separable and {rows.ndim, columns.ndim} == {1, 2} and not (counts > 1).any()

    def create_block(self, index: int, entries: list[Array]) -> Block:
        """Return the matrix `index` of the program, given the values of its entries."""
        pattern, shapes = self.patterns[index], self._shapes[index]
        if pattern.rows is not None:
            return Block(pattern, _flatten_arrays(entries, shapes)[self._kept_entries.get(index, ...)])
        matrix = np.broadcast_to(entries[0], shapes[0])
        return Block(pattern, matrix.T if index in self._transposed_indices else matrix)

    @cache_plan
    def plan_arrow(self, *patterns: Pattern) -> ArrowPlan:
        return ArrowPlan(patterns, self.column_count - 1)

    def is_valid_for(self, indices: list[Any], lengths: Mapping[Axis, int]) -> bool:
        pairs = zip(indices, self._indices, strict=True)
        return lengths == self._lengths and all(a is b or np.array_equal(a, b) for a, b in pairs)


def _count_rows(node: Expression, lengths: Mapping[Axis, int]) -> int:
    return math.prod(lengths[axis] for axis in node.axes)


def _flatten_arrays(arrays: list[Any], shapes: list[tuple[int, ...]]) -> Any:
    """Broadcast each of `arrays` to its shape, and concatenate their elements."""
    parts = [
        a if a.shape == shape else np.broadcast_to(a, shape) for a, shape in zip(arrays, shapes, strict=True)
    ]
    return parts[0].ravel() if len(parts) == 1 else np.concatenate(parts, axis=None)


class ArrayExecutor:
    """An `ArrayProgram` bound to its columns."""

    def __init__(self, program: ArrayProgram, columns: Columns) -> None:
        self._program = program
        self._constants = np.array([node.payload for node in program.constants])
        own_columns: dict[Any, Any] = {column: column.values for column in program.own_columns}
        self._lengths = dict(zip(program.axes, columns.lengths, strict=True))
        self._lengths |= {column.axis: len(array) for column, array in own_columns.items()}
        self._lengths[program.inputs.axis] = len(program.slots) + len(program.constants)
        arrays = dict(zip(program.columns, columns.arrays, strict=True)) | own_columns
        with np.errstate(all="ignore"):
            self._values = program.interpreter.bind_columns(arrays, self._lengths)
        self._has_fixed_indices = program.interpreter.varying_nodes.isdisjoint(program.index_nodes)
        self._plan: _Plan | None = None

    @np.errstate(all="ignore")
    def run_program(self, inputs: Array, destinations: Sequence[Array]) -> Array:
        """Return the flattened results, then the grid checks."""
        program, values = self._program, self._run_instructions(inputs, self._program.order)
        parts = [np.reshape(values[output], (1, -1)) for output in program.outputs]
        if program.output_axes and program.roots:
            chain_rule = _ChainRule(program, self._get_plan(values), values, self._lengths)
            parts += map(chain_rule.compute_dense_jacobian, program.roots)
        else:
            for expansion in self._expand_roots(values, program.order):
                parts += [expansion.gradient, *([h.convert_to_dense()] if (h := expansion.hessian) else [])]
        for axis in program.output_axes:
            parts = [np.broadcast_to(part, (len(part), self._lengths[axis])) for part in parts]
        return np.concatenate([*parts, *(values[check] for check in program.checks)], axis=None)

    @np.errstate(all="ignore")
    def compute_expansion(self, inputs: Array, order: int) -> ArrayExpansion:
        """Evaluate a program with scalar outputs and one root, up to its own or a lower `order`."""
        return self._expand_roots(self._run_instructions(inputs, order), order)[0]

    def _run_instructions(self, inputs: Array, order: int) -> Values:
        program, values = self._program, self._values.copy()
        input_shape = program.interpreter.get_shape(program.inputs.axes, self._lengths)
        values[program.inputs] = np.concatenate([inputs, self._constants]).reshape(input_shape)
        for slot, index in program.scalar_slots:
            values[slot] = inputs[index]
        program.interpreter.run_program(values, order)
        return values

    def _expand_roots(self, values: Values, order: int) -> list[ArrayExpansion]:
        program, expansions = self._program, []
        has_hessians = order == 2 and program.roots
        chain_rule = (
            _ChainRule(program, self._get_plan(values), values, self._lengths) if has_hessians else None
        )
        for root in program.roots:
            outputs = np.concatenate([values[output] for output in program.outputs], axis=None)
            gradient = values[root.gradient].ravel()[: program.variable_count] if order else np.zeros(0)
            expansions.append(
                ArrayExpansion(outputs, gradient, *chain_rule.compute_hessian(root) if chain_rule else ())
            )
        return expansions

    def _get_plan(self, values: Values) -> _Plan:
        if self._plan is None or not self._has_fixed_indices:
            program = self._program
            indices = [values[node] for node in program.index_nodes]
            shared = (plan for plan in list(program.plans) if plan.is_valid_for(indices, self._lengths))
            self._plan = next(shared, None) or _Plan(program, values, self._lengths)
            program.plans.add(self._plan)
            if sum(len(pattern.columns) for pattern in self._plan.patterns) <= _MAX_RETAINED_ENTRIES:
                _recent_plans.append(self._plan)
        return self._plan


class _ChainRule:
    """The Jacobians of the stages at one point, and the derivatives that follow from them."""

    def __init__(
        self, program: ArrayProgram, plan: _Plan, values: Values, lengths: Mapping[Axis, int]
    ) -> None:
        self._program, self._plan, self._values, self._lengths = program, plan, values, lengths
        self._jacobians: dict[Expression, Matrix | None] = {program.variables: None}
        for stage, indices in program.stages.items():
            self._jacobians[stage] = Matrix(self._compute_jacobian(indices))

    def _get_block(self, index: int) -> Block:
        nodes = self._program.matrices[index].entries.values()
        return self._plan.create_block(index, [np.asarray(self._values[node]) for node in nodes])

    def _compute_jacobian(self, indices: list[int]) -> list[Block]:
        pairs = ((self._get_block(k), self._jacobians[self._program.matrices[k].stage]) for k in indices)
        return [block for pair in pairs for block in self._plan.multiply_matrices(*pair)]

    def compute_dense_jacobian(self, root: Root) -> Array:
        """Return the derivatives of an array, with one row per variable."""
        blocks, row_count = self._compute_jacobian(root.matrices), _count_rows(root.node, self._lengths)
        return self._plan.convert_to_dense(blocks, row_count).T[: self._program.variable_count]

    def compute_hessian(self, root: Root) -> tuple[ArrowMatrix, LinearisedStage | None]:
        """Return G + Gᵀ for G = Σ J_aᵀ (C_ab J_b), and the last stage, if there is one."""
        plan, blocks = self._plan, []
        for stage, product in self._multiply_curvatures(root.matrices).items():
            if (jacobian := self._jacobians[stage]) is None:
                blocks += product
            elif product and jacobian.blocks:
                blocks += plan.multiply_transposed(jacobian, Matrix(product))
        layout = plan.plan_arrow(*(block.pattern for block in blocks))
        hessian, (stage, jacobian) = layout.assemble_matrix(blocks), next(reversed(self._jacobians.items()))
        if jacobian is None or (compact := jacobian.compact_blocks) is None:
            return hessian, None
        return hessian, LinearisedStage(self._values[stage].ravel(), Matrix(compact, compact), plan, layout)

    def _multiply_curvatures(self, indices: list[int]) -> dict[Expression, list[Block]]:
        """Return the blocks of Σ C_ab J_b for each a, which is the variables or the shorter stage."""
        jacobians, matrices = self._jacobians, [self._program.matrices[index] for index in indices]
        # These stages need a product with J_aᵀ anyway, which their terms with the variables can share. That
        # makes the Hessian dense in those variables.
        squared = {m.stage for m in matrices if m.stage is m.row_node and jacobians[m.stage] is not None}
        squared = squared if self._plan.column_count <= MAX_SMALL_COLUMN_COUNT else set()
        products: dict[Expression, list[Block]] = {}
        for index, (left, right, _) in zip(indices, matrices, strict=True):
            block, right_count = self._get_block(index), _count_rows(right, self._lengths)
            if right in squared if jacobians[left] is None else right_count < block.pattern.row_count:
                left, right, block = right, left, self._plan.transpose_block(block, right_count)
            if (jacobian := jacobians[right]) is not None and left is right:
                jacobian = Matrix(self._plan.compact_matrix(jacobian))  # The product with J_aᵀ needs it too.
            products.setdefault(left, []).extend(self._plan.multiply_matrices(block, jacobian))
        return products
