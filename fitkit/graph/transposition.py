"""Reverse-mode differentiation through look-ups, which turns each table into a sum over its rows."""

from collections.abc import Collection, Mapping

from fitkit.graph.derivatives import compute_derivative
from fitkit.graph.expression import Expression, sort_nodes_topologically
from fitkit.graph.substitution import rewrite_graph, substitute_nodes
from fitkit.graph.tables import Column, Slot, sum_over, take

_OFFSET = Slot("offset of a node")


class RowIndex(Column):
    """The column 0, 1, 2, ... of an axis, which the engine supplies."""

    __slots__ = ()


def transpose_lookups(
    root: Expression, sources: Collection[Expression]
) -> tuple[Expression, set[Expression]]:
    """Return a scalar with the derivatives of `root` by `sources`, and its nodes that count as constants.

    Outside those nodes, no table depends on `sources`. A variation of `sources` may therefore have an axis of
    its own, which the table of a look-up could not have. The value of the scalar differs from that of `root`.
    """
    constants: set[Expression] = set()
    while lookups := _find_outermost_lookups(root, sources, constants):
        table, axis = lookups[0].args[0], lookups[0].payload
        row, last_row = RowIndex("row index", axis), sum_over(axis, 1) - 1
        directions = {node: _is_selected(row, node.args[1], last_row) for node in lookups}
        adjoint = compute_variation(root, directions, constants)
        stored_adjoint = take(adjoint, row)  # The engine computes the table of a look-up only once.
        constants |= {*lookups, stored_adjoint}
        root += sum_over(axis, stored_adjoint * table)
    return root, constants


def compute_variation(
    root: Expression, directions: Mapping[Expression, Expression], constants: Collection[Expression]
) -> Expression:
    """Return d`root`/dε at ε = 0, where each key of `directions` is shifted by ε times its value."""
    originals: dict[Expression, Expression] = {}

    def shift_node(node: Expression, copy: Expression) -> Expression:
        shifted = copy + _OFFSET * directions[node] if node in directions else copy
        originals[shifted] = originals[copy] = node
        return shifted

    (shifted_root,) = rewrite_graph([root], shift_node, {node: node for node in constants})
    return substitute_nodes(compute_derivative(shifted_root, _OFFSET), originals)


def collect_dependents(
    root: Expression, sources: Collection[Expression], constants: Collection[Expression]
) -> list[Expression]:
    """Collect, in topological order, `sources` and the nodes that depend on them outside `constants`."""
    dependents: dict[Expression, None] = {}
    for node in sort_nodes_topologically([root], skip=constants):
        if node in sources or any(arg in dependents for arg in node.args):
            dependents[node] = None
    return list(dependents)


def _find_outermost_lookups(
    root: Expression, sources: Collection[Expression], constants: Collection[Expression]
) -> list[Expression]:
    """Return the look-ups in one table that depends on `sources`, and on which no other such table does."""
    order = {node: index for index, node in enumerate(collect_dependents(root, sources, constants))}
    lookups = [node for node in order if node.op == "take" and node.args[0] in order]
    table = max((node.args[0] for node in lookups), key=order.__getitem__, default=None)
    return [node for node in lookups if node.args[0] is table]


def _is_selected(row: Expression, index: Expression, last_row: Expression) -> Expression:
    """Return whether `take` reads `row` for `index`, which it truncates and clips."""
    return ((index >= row) | (row == 0)) & ((index < row + 1) | (row == last_row))
