"""Forward-mode directional derivatives, for formulae whose inputs are themselves functions."""

from collections.abc import Mapping, Sequence

from fitkit.graph.expression import ZERO, Expression, convert_to_expression, sort_nodes_topologically
from fitkit.graph.functions import where
from fitkit.graph.matrix_nodes import MATRIX_OPERATIONS, propagate_matrix_tangents
from fitkit.graph.operations import get_operation


def compute_tangents(roots: Sequence[Expression], rates: Mapping[Expression, Expression]) -> list[Expression]:
    """Return Σ (∂root/∂x) rates[x] for each root. Reductions and lookups are treated as constants."""
    results = dict(rates)
    for node in sort_nodes_topologically(roots, skip=rates):
        operation, inputs, total = get_operation(node.op), [results[arg] for arg in node.args], ZERO
        if operation.is_select:
            total = where(node.args[0], inputs[1], inputs[2])
        elif node.op in MATRIX_OPERATIONS:
            total = propagate_matrix_tangents(node, inputs)
        elif operation.partials and any(rate is not ZERO for rate in inputs):
            for partial, rate in zip(operation.partials(node, *node.args), inputs, strict=True):
                if partial is not None and rate is not ZERO and convert_to_expression(partial) is not ZERO:
                    total = total + partial * rate
        results[node] = total
    return [results[root] for root in roots]
