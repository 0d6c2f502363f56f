"""Exact derivatives at array level, in a number of nodes that is independent of the array lengths.

The linear nodes (`take`, `scatter_add` and `sum_over`) divide a graph into elementwise segments, which
`Differentiator` differentiates by those nodes. Reverse mode then gives one adjoint per array.

A *stage* is the vector of variables, a scatter or a sum. Each row of any other node depends on a few rows of
stages, so its Jacobian is a few `Links` and is never stored. With J the Jacobian of a stage, and the sparse
matrices M and C whose entries this module builds,

    J_b = Σ_a M_ba J_a,        H = G + Gᵀ,        G = Σ_ab J_aᵀ C_ab J_b.

C holds adjoint · second partial for every segment.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fitkit.graph.arrays import get_contributions, scatter_add
from fitkit.graph.derivatives import Differentiator
from fitkit.graph.expression import ONE, ZERO, Expression, sort_nodes_topologically
from fitkit.graph.operations import get_operation
from fitkit.graph.tables import Axis, sum_over, take

type Space = frozenset[Axis]
#: The derivative of each row of a node by one row of a stage: {(stage, row index): derivative}.
type Links = dict[tuple[Expression, Expression], Expression]
#: The entries of a sparse matrix: {(space, row index, column index): value}, each broadcast to the space.
type Entries = dict[tuple[Space, Expression, Expression], Expression]

_LINEAR_OPERATIONS = ("take", "scatter", "sum")


class Position(Expression):
    """The integer index of each row of a space, in the flattened array."""

    __slots__ = ()

    def __init__(self, space: Space) -> None:
        self.op, self.args, self.payload, self.axes = "position", (), None, space


class Positions(dict[Space, Position]):
    """The one `Position` of each space."""

    def __missing__(self, space: Space) -> Position:
        return self.setdefault(space, Position(space))


class Derivatives(NamedTuple):
    """The gradient of a scalar, and the matrices C by pair of stages."""

    gradient: Expression
    curvatures: dict[tuple[Expression, Expression], Entries]


class ArrayDifferentiator:
    """Derivatives by a vector of variables, which is the stage `variables`.

    `indices` maps each leaf that holds variables to the index of each of its rows in that vector.
    """

    def __init__(
        self,
        roots: Sequence[Expression],
        variables: Expression,
        indices: Mapping[Expression, Expression],
        positions: Positions,
    ) -> None:
        self._variables, self._indices, self._positions = variables, indices, positions
        active = set(indices)
        #: The leaves and linear nodes that depend on the variables, in topological order.
        self._nodes = list(indices)
        for node in sort_nodes_topologically(roots):
            if not active.isdisjoint(_get_differentiable_operands(node)):
                active.add(node)
                if node.op in _LINEAR_OPERATIONS:
                    self._nodes.append(node)
        self._segments = Differentiator(self._nodes)
        self._links: dict[Expression, Links] = {
            leaf: {(variables, index): ONE} for leaf, index in indices.items()
        }
        for node in self._nodes[len(indices) :]:
            self._links[node] = self._build_links(node)

    def build_stage_jacobians(self) -> dict[Expression, dict[Expression, Entries]]:
        """Return the matrices M of each stage, by the stage that they multiply."""
        stages = (node for node in self._nodes if node.op in ("scatter", "sum"))
        return {stage: self._build_matrices(list(self._get_operands(stage))) for stage in stages}

    def build_jacobian(self, root: Expression) -> dict[Expression, Entries]:
        """Return the matrices M of `root`, which has a row for each row of its axes."""
        return self._build_matrices([(root.axes, self._positions[root.axes], root)])

    def differentiate_scalar(self, root: Expression, order: int) -> Derivatives:
        """Return the gradient of the scalar `root` and, for `order` 2, its matrices C."""
        adjoints: dict[Expression, Expression] = {}
        curvatures: dict[tuple[Expression, Expression], Entries] = defaultdict(dict)

        def propagate_adjoint(space: Space, operand: Expression, adjoint: Expression) -> None:
            for index, partial in self._segments.compute_gradient(operand).items():
                node, term = self._nodes[index], self._segments.multiply_terms(adjoint, partial)
                for axis in sorted(space - node.axes, key=lambda axis: axis.name):
                    term = sum_over(axis, term)
                self._segments.accumulate_terms(adjoints, {node: term})
            if order == 2:
                self._add_curvatures(curvatures, space, operand, adjoint)

        propagate_adjoint(root.axes, root, ONE)
        for node in reversed(self._nodes[len(self._indices) :]):
            if (adjoint := adjoints.get(node)) is None:
                continue
            if node.op == "take":
                table, rows = node.args
                propagate_adjoint(
                    table.axes, table, scatter_add(self._positions[table.axes], (rows, adjoint))
                )
            else:
                for space, rows, operand in self._get_operands(node):
                    propagate_adjoint(space, operand, adjoint if node.op == "sum" else take(adjoint, rows))
        contributions = [(index, adjoints[leaf]) for leaf, index in self._indices.items() if leaf in adjoints]
        return Derivatives(scatter_add(self._variables, *contributions or [(ZERO, ZERO)]), dict(curvatures))

    def _get_operands(self, stage: Expression) -> Iterator[tuple[Space, Expression, Expression]]:
        """Yield each summand of `stage`, after the space of its rows and the row to which each is added."""
        if stage.op == "sum":
            yield stage.args[0].axes | {stage.payload}, self._positions[stage.axes], stage.args[0]
        else:
            for rows, values in get_contributions(stage):
                yield rows.axes | values.axes, take(self._positions[stage.axes], rows), values

    def _build_links(self, node: Expression) -> Links:
        if node.op != "take":
            return {(node, self._positions[node.axes]): ONE}
        table, rows = node.args
        links: Links = {}
        for (stage, index), weight in self._get_segment_links(table).items():
            self._segments.accumulate_terms(links, {(stage, take(index, rows)): take(weight, rows)})
        return links

    def _get_segment_links(self, root: Expression) -> Links:
        links: Links = {}
        for index, partial in self._segments.compute_gradient(root).items():
            self._segments.accumulate_terms(links, self._links[self._nodes[index]], partial)
        return links

    def _build_matrices(
        self, operands: list[tuple[Space, Expression, Expression]]
    ) -> dict[Expression, Entries]:
        matrices: dict[Expression, Entries] = defaultdict(dict)
        for space, rows, operand in operands:
            for (stage, columns), weight in self._get_segment_links(operand).items():
                self._segments.accumulate_terms(matrices[stage], {(space, rows, columns): weight})
        return dict(matrices)

    def _add_curvatures(
        self,
        curvatures: dict[tuple[Expression, Expression], Entries],
        space: Space,
        root: Expression,
        adjoint: Expression,
    ) -> None:
        multiply, order = self._segments.multiply_terms, {n: k for k, n in enumerate(self._nodes)}
        for (i, j), partial in self._segments.compute_hessian(root).items():
            weight = multiply(0.5 * adjoint if i == j else adjoint, partial)
            for left, left_weight in self._links[self._nodes[i]].items():
                for right, right_weight in self._links[self._nodes[j]].items():
                    # H = G + Gᵀ, so a term and its transpose are interchangeable.
                    is_sorted = order.get(left[0], -1) <= order.get(right[0], -1)
                    (a, rows), (b, columns) = (left, right) if is_sorted else (right, left)
                    entry = {(space, rows, columns): multiply(multiply(weight, left_weight), right_weight)}
                    self._segments.accumulate_terms(curvatures[a, b], entry)


def _get_differentiable_operands(node: Expression) -> Sequence[Expression]:
    if node.op in _LINEAR_OPERATIONS:
        return node.args[2::2] if node.op == "scatter" else node.args[:1]
    operation = get_operation(node.op)
    return node.args[1:] if operation.is_select else node.args if operation.partials else ()
