"""The outputs of a graph with array nodes, their derivatives as graphs, and the instructions for both."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fitkit.engine.arrays.derivatives import ArrayDifferentiator, Entries, Positions
from fitkit.engine.arrays.interpreter import ArrayInterpreter
from fitkit.engine.executor_selection import ScheduleSummary
from fitkit.engine.kernel_cache import KernelCache
from fitkit.engine.program import ProgramKey, build_graph
from fitkit.errors import InputError
from fitkit.graph.arrays import create_rows, scatter_add
from fitkit.graph.expression import LOOKUPS, Expression, create_constant, sort_nodes_topologically
from fitkit.graph.substitution import rewrite_graph
from fitkit.graph.tables import Axis, Column, take


class SparseMatrix(NamedTuple):
    """A matrix of the chain rule, with a row per row of `row_node` and a column per row of `stage`."""

    row_node: Expression
    stage: Expression
    entries: Entries


class Root(NamedTuple):
    """The derivatives of one output: `gradient` and `curvatures` for a scalar, else `jacobian`."""

    node: Expression
    gradient: Expression | None
    matrices: list[int]


class ArrayFormulae:
    """The outputs of an anonymous graph, then the derivatives of the leading ones."""

    def __init__(self, key: ProgramKey) -> None:
        axes = [Axis(f"axis {index}") for index in range(key.axis_count)]
        graph, order, root_count = build_graph(key.nodes, axes), key.order, key.differentiated_count
        outputs, by, checks = ([graph[k] for k in group] for group in (key.outputs, key.by, key.grid_checks))
        self.axes, self.order, self.variable_count = axes, order, len(by)
        self.slots, self.columns = ([n for n in graph if n.op == op] for op in ("slot", "column"))
        lookup_axes = frozenset(axes.index(node.payload) for node in graph if node.op in LOOKUPS)
        self.summary = ScheduleSummary(len(graph), (), 0.0, len(graph), False, True, lookup_axes)
        self.kernel_cache = KernelCache(None, ["call"])
        self.output_axes = frozenset(axis for output in outputs for axis in output.axes)
        if len(self.output_axes) > 1 or (self.output_axes and order > 1):
            raise InputError(
                "The outputs of a formula with a ParameterArray may vary along one axis, and only scalars "
                f"have a Hessian, but got {len(self.output_axes)} axes and order={order}. Use sum_over."
            )
        self.constants = [node for node in graph if node.op == "constant"]
        #: The values of `slots`, then of `constants`.
        self.inputs = Column("inputs", Axis("inputs"))
        self.own_columns: list[Column] = []
        self._input_indices = {node: index for index, node in enumerate(self.slots + self.constants)}
        roots = rewrite_graph([*outputs, *checks], self._lower_stack)
        self.outputs, self.checks = roots[: len(outputs)], roots[len(outputs) :]
        self.matrices: list[SparseMatrix] = []
        #: For each stage, in topological order, the indices in `matrices` of the terms of its Jacobian.
        self.stages: dict[Expression, list[int]] = {}
        self.roots: list[Root] = []
        self._positions = Positions()
        #: The variables, and one more row for all inputs that are not variables.
        self.variables = create_rows("variables", len(by) + 1)
        self.own_columns.append(self.variables)
        used = set(sort_nodes_topologically(roots))
        self.scalar_slots = [(slot, index) for index, slot in enumerate(self.slots) if slot in used]
        if order and root_count:
            self._differentiate_outputs(self.outputs[:root_count], by, used)
        entries = [(key, value) for matrix in self.matrices for key, value in matrix.entries.items()]
        self.index_nodes = list({node: None for (_, *indices), _ in entries for node in indices})
        gradients = [root.gradient for root in self.roots if root.gradient is not None]
        matrix_nodes = [*list(self.stages)[-1:], *self.index_nodes, *(value for _, value in entries)]
        self.interpreter = ArrayInterpreter(
            [roots, matrix_nodes] if self.output_axes else [roots, gradients, matrix_nodes],
            {self.inputs, *self.slots},
            self._positions,
            [self.inputs.axes, self.variables.axes, *(key[0] for key, _ in entries)],
        )

    def _create_column(self, values: Sequence[int], axis: Axis) -> Column:
        self.own_columns.append(Column("index", axis, values))
        return self.own_columns[-1]

    def _lower_stack(self, _: Expression, node: Expression) -> Expression:
        """Replace a stack with one lookup of all inputs in it, plus a contribution for each formula."""
        if node.op != "stack":
            return node
        (axis,), rows, scalars = node.axes, node.args[0], dict(enumerate(node.args[1:]))
        indices = {row: self._input_indices[scalar] for row, scalar in scalars.items() if not scalar.args}
        if len(indices) == len(scalars):
            return take(self.inputs, self._create_column(list(indices.values()), axis))
        contributions: list[Any] = [(row, scalar) for row, scalar in scalars.items() if scalar.args]
        if indices:
            axis = Axis(f"inputs of {axis.name}")
            inputs = take(self.inputs, self._create_column(list(indices.values()), axis))
            contributions.append((self._create_column(list(indices), axis), inputs))
        return scatter_add(rows, *contributions)

    def _differentiate_outputs(
        self, roots: list[Expression], by: list[Expression], used: set[Expression]
    ) -> None:
        by_index = {variable: index for index, variable in enumerate(by)}
        input_indices = [by_index.get(node, len(by)) for node in self._input_indices]
        indices = {node: create_constant(index) for node, index in by_index.items() if node in used}
        indices[self.inputs] = self._create_column(input_indices, self.inputs.axis)
        position = self._positions[self.variables.axes]
        indices = {leaf: take(position, index) for leaf, index in indices.items()}
        differentiator = ArrayDifferentiator(roots, self.variables, indices, self._positions)
        required: set[Expression] = set()
        for root in roots:
            if self.output_axes:
                terms = [(root, *pair) for pair in differentiator.build_jacobian(root).items()]
                gradient = None
            else:
                gradient, curvatures = differentiator.differentiate_scalar(root, self.order)
                terms = [(*pair, entries) for pair, entries in curvatures.items()]
                required.update(term[0] for term in terms)
            required.update(term[1] for term in terms)
            self.roots.append(Root(root, gradient, self._register_matrices(terms)))
        for stage, matrices in reversed(differentiator.build_stage_jacobians().items()) if required else ():
            if stage in required:
                required.update(matrices)
                terms = [(stage, *pair) for pair in matrices.items()]
                self.stages = {stage: self._register_matrices(terms), **self.stages}

    def _register_matrices(self, terms: Sequence[tuple[Expression, Expression, Entries]]) -> list[int]:
        start = len(self.matrices)
        self.matrices += map(SparseMatrix._make, terms)
        return list(range(start, len(self.matrices)))
