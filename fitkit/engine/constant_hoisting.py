"""Selection of the parameter-independent terms that an evaluator computes once instead of at each call."""

from collections.abc import Container, Sequence

from fitkit.graph.expression import OPERATIONS, REDUCTIONS, Expression
from fitkit.graph.tables import EVENTS, Axis, Column

#: A term that costs fewer multiplications per row is recomputed as fast as it is loaded from memory.
_MIN_HOISTED_COST = 20
#: The most doubles that one evaluator stores, so that the memory of a fit does not grow with its data.
MAX_HOISTED_VALUES = 8_000_000


def find_hoistable_terms(
    nodes: Sequence[Expression], variables: Container[Expression], bound_axes: Container[Axis]
) -> set[Expression]:
    """Return the expensive `nodes` that depend only on constants and constant columns.

    `nodes` are in topological order. A column is constant if it has `values` or its axis is in `bound_axes`,
    unless it is in `variables` or its axis is adaptive. Each term has one axis or is a scalar reduction.
    """
    costs: dict[Expression, int] = {}
    terms = set()
    for node in nodes:
        if node.op == "constant":
            costs[node] = 0
        elif isinstance(node, Column):
            is_bound = node.values is not None or node.axis in bound_axes
            if is_bound and node not in variables and not node.axis.is_adaptive:
                costs[node] = 0
        elif node.args and all(arg in costs for arg in node.args):
            if node.op in OPERATIONS:
                own_cost = OPERATIONS[node.op].cost if OPERATIONS[node.op].lowering else _MIN_HOISTED_COST
            elif node.op in REDUCTIONS and node.payload in node.args[0].axes:
                # A reduction over EVENTS is fused into the event loop; other axes need a separate loop.
                own_cost = 0 if node.payload is EVENTS else _MIN_HOISTED_COST
            else:
                continue
            cost = min(own_cost + sum(costs[arg] for arg in node.args), _MIN_HOISTED_COST)
            costs[node] = cost if node.axes else 0
            is_storable = len(node.axes) == 1 if node.axes else node.op in REDUCTIONS
            if cost == _MIN_HOISTED_COST and is_storable:
                terms.add(node)
    return terms
