"""Conditions that multiply a formula, as in `inside * rate`, and so define its support."""

import functools
import operator
from collections.abc import Sequence

from fitkit.graph import Expression
from fitkit.graph.expression import ZERO, sort_nodes_topologically
from fitkit.graph.functions import where
from fitkit.graph.operations import get_operation
from fitkit.graph.substitution import rewrite_graph


def apply_masks(formula: Expression) -> Expression:
    """Make each product 0 where a factor that is a condition is false, even if another factor is NaN."""
    masks: dict[Expression, Expression] = {}
    steps: set[Expression] = set()  # conditions, and selections between them and constants

    def mask_product(node: Expression, copy: Expression) -> Expression:
        if node.axes and (get_operation(node.op).is_inequality or node.op.startswith("logical_")):
            masks[node] = copy
            steps.add(node)
        elif node.op == "where" and node.axes and _is_step(node.args[1:], steps):
            masks[node] = copy != 0
            steps.add(node)
        factors = node.args if node.op == "multiply" else node.args[:1] if node.op == "divide" else ()
        if conditions := [masks[factor] for factor in factors if factor in masks]:
            masks[node] = functools.reduce(operator.and_, conditions)
            return where(masks[node], copy, 0)
        return copy

    integrals = {node: node for node in sort_nodes_topologically([formula]) if node.op == "sum"}
    return rewrite_graph([formula], mask_product, integrals)[0]


def _is_step(branches: Sequence[Expression], steps: set[Expression]) -> bool:
    """Return whether a selection is piecewise constant and can be 0, as np.where(inside, 1, 0) is."""
    is_constant = all(branch.op == "constant" or branch in steps for branch in branches)
    return is_constant and any(branch is ZERO or branch in steps for branch in branches)
