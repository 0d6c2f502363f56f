"""Conversion of many scalar formulae to one array formula, in which like formulae share their operations.

Long sums and products, such as Π κᵢ^αᵢ, become reductions over the array of their operands. The scalar form
would have a node for every pair of operands in its Hessian.
"""

import itertools
import math
from collections.abc import Hashable, Sequence

import numpy as np

from fitkit.graph.arrays import scatter_add, stack_scalars
from fitkit.graph.expression import (
    ONE,
    OPERATIONS,
    Argument,
    Expression,
    convert_to_expression,
    sort_nodes_topologically,
)
from fitkit.graph.substitution import substitute_nodes
from fitkit.graph.tables import Axis, Column, take

#: A longer sum or product is a reduction.
_MAX_CHAIN_LENGTH = 6
#: Fewer like formulae stay scalars, unless they contain a reduction.
_MIN_GROUP_SIZE = 4
#: The factors that one level of a product tree multiplies. Its Hessian has a term for each pair.
_MAX_FACTOR_COUNT = 4


def stack_formulae(formulae: Sequence[Argument], axis: Axis | None = None) -> Expression:
    """Return the same array as `stack_scalars`, with one set of operations for each kind of formula."""
    scalars = list(map(convert_to_expression, formulae))
    if not any(scalar.args for scalar in scalars):
        return stack_scalars(scalars, axis)
    analysis, groups = _Analysis(scalars), dict[Hashable, list[int]]()
    for row, scalar in enumerate(scalars):
        groups.setdefault(analysis.build_signature(scalar), []).append(row)
    plain_rows, contributions = groups.pop(None, []), []
    for rows in groups.values():
        members, group_axis = [scalars[row] for row in rows], Axis("like formulae")
        if len(rows) < _MIN_GROUP_SIZE and members[0] not in analysis.reducing_nodes:
            plain_rows += rows
        else:
            contributions.append((Column("row", group_axis, rows), analysis.build_array(members, group_axis)))
    if not contributions:
        return stack_scalars(scalars, axis)
    if plain_rows:
        rows_column = Column("row", Axis("other formulae"), plain_rows)
        contributions.append((rows_column, stack_scalars([scalars[k] for k in plain_rows], rows_column.axis)))
    return scatter_add(Column("index", axis or Axis("elements"), np.arange(len(scalars))), *contributions)


def multiply_formulae(factor_lists: Sequence[Sequence[Argument]], axis: Axis) -> Expression:
    """Return the array on `axis` of the product of each list. A factor may be 0 or negative."""
    distinct: dict[Argument, int] = {ONE: 0}
    index_lists = [[distinct.setdefault(factor, len(distinct)) for factor in row] for row in factor_lists]
    factors = stack_formulae(list(distinct))
    while max(map(len, index_lists)) > _MAX_FACTOR_COUNT:
        batches: list[Sequence[int]] = [()]
        for row, indices in enumerate(index_lists):
            start = len(batches)
            batches += itertools.batched(indices, _MAX_FACTOR_COUNT, strict=False)
            index_lists[row] = list(range(start, len(batches)))
        # The scatter stores the Jacobian of each level, which otherwise has a term per factor.
        rows = Column("index", Axis("partial products"), np.arange(len(batches)))
        factors = scatter_add(rows, (rows, _multiply_elements(factors, batches, rows.axis)))
    return _multiply_elements(factors, index_lists, axis)


def _multiply_elements(factors: Expression, index_lists: Sequence[Sequence[int]], axis: Axis) -> Expression:
    """Multiply the `factors` at each list of indices. The first of `factors` is 1."""
    columns = itertools.zip_longest(*index_lists, fillvalue=0)
    return math.prod((take(factors, Column("factor", axis, column)) for column in columns), start=ONE)


class _Analysis:
    """The sums and products in some scalar formulae."""

    def __init__(self, roots: Sequence[Expression]) -> None:
        self._chain_lengths: dict[Expression, int] = {}
        #: The nodes that are or contain a long sum or product.
        self.reducing_nodes: set[Expression] = set()
        for node in sort_nodes_topologically(roots, operands=lambda n: n.args if _is_elementwise(n) else ()):
            if _is_chain(node):
                lengths = (self._chain_lengths.get(a, 1) if a.op == node.op else 1 for a in node.args)
                self._chain_lengths[node] = sum(lengths)
            if self._is_reduction(node) or not self.reducing_nodes.isdisjoint(node.args):
                self.reducing_nodes.add(node)

    def _is_reduction(self, node: Expression) -> bool:
        return self._chain_lengths.get(node, 0) > _MAX_CHAIN_LENGTH

    def _is_input(self, node: Expression) -> bool:
        return not _is_elementwise(node) or self._is_reduction(node)

    def _sort_nodes(self, root: Expression) -> list[Expression]:
        return sort_nodes_topologically([root], operands=lambda n: () if self._is_input(n) else n.args)

    def build_signature(self, root: Expression) -> Hashable | None:
        """Return a key that is equal for formulae that differ only in their inputs; None for an input."""
        if self._is_input(root):
            return root.op if self._is_reduction(root) else None
        indices = {node: index for index, node in enumerate(self._sort_nodes(root))}
        return tuple(
            node in self.reducing_nodes
            if self._is_input(node)
            else (node.op, node.payload, *map(indices.__getitem__, node.args))
            for node in indices
        )

    def build_array(self, members: Sequence[Expression], axis: Axis) -> Expression:
        """Build the array on `axis` of formulae with one signature."""
        first = members[0]
        if self._is_reduction(first):
            operand_lists = list(map(_flatten_chain, members))
            if first.op == "multiply":
                return multiply_formulae(operand_lists, axis)
            rows = np.arange(len(members)).repeat(list(map(len, operand_lists)))
            indices = Column("row", Axis("terms"), rows)
            terms = stack_formulae(list(itertools.chain.from_iterable(operand_lists)), indices.axis)
            return scatter_add(Column("index", axis, np.arange(len(members))), (indices, terms))
        replacements: dict[Expression, Expression] = {}
        for nodes in zip(*map(self._sort_nodes, members), strict=True):
            if not self._is_input(nodes[0]):
                continue
            if any(node.op != "constant" or type(node) is not Expression for node in nodes):
                replacements[nodes[0]] = stack_formulae(nodes, axis)
            elif len(set(nodes)) > 1:
                replacements[nodes[0]] = Column("constant", axis, [node.payload for node in nodes])
        return substitute_nodes(first, replacements)


def _is_elementwise(node: Expression) -> bool:
    """Return whether `node` can be applied to arrays. A Python function expects scalars."""
    return node.op in OPERATIONS and node.op not in ("call", "unblinded")


def _is_chain(node: Expression) -> bool:
    return node.op in ("add", "multiply") and node.args[0] is not node.args[1]


def _flatten_chain(root: Expression) -> list[Expression]:
    """Return the operands of a sum or product. A repeated partial result is one operand the second time."""
    operands, stack, visited = [], [root], set()
    while stack:
        node = stack.pop()
        if node.op == root.op and _is_chain(node) and node not in visited:
            visited.add(node)
            stack += reversed(node.args)
        else:
            operands.append(node)
    return operands
