"""The breakpoints at which a curved boundary, such as that of a Dalitz plot, crosses an integration range.

A scalar integral finds any step or kink by bisecting its panels. The integrals of many bins, events or outer
nodes share one layout, so each needs its own breakpoints. Those without a closed form are found by a scan.
"""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from fitkit.graph import Expression, Observable
from fitkit.graph.derivatives import compute_derivative
from fitkit.graph.expression import sort_nodes_topologically
from fitkit.graph.functions import stop_gradient, where
from fitkit.graph.operations import get_operation
from fitkit.graph.parameter import collect_parameters
from fitkit.graph.tables import Axis, Column, collect_observables, reduce_max
from fitkit.pdfs.integration.substitution import substitute_expression

#: The cell count of each scan, which subdivides one cell of the previous scan, down to 1e-9 of the range.
_SCAN_CELL_COUNTS = (64, 16, 16, 16, 16, 16, 16)


def find_curved_boundaries(integrand: Expression, x: Observable) -> list[Expression]:
    """Find the inequalities that couple `x` to another column and are more than quadratic in `x`.

    Inequalities with parameters are omitted, since a scanned breakpoint has no derivatives.
    """
    return [
        node
        for node in sort_nodes_topologically([integrand], operands=_get_nonsmooth_operands)
        if get_operation(node.op).is_inequality
        and any(
            isinstance(n, Column) and n is not x and n.axis in node.axes
            for n in sort_nodes_topologically([node])
        )
        and not collect_parameters(node)
        and _is_nonlinear(compute_derivative(node.args[0] - node.args[1], x), x)
    ]


def build_corner_conditions(
    boundaries: Sequence[Expression], levels: Sequence[Expression], x: Observable
) -> list[Expression]:
    """Build conditions that change where nonlinear `boundaries` y(x) begin, end or cross `levels`."""
    if not (curves := [boundary for boundary in boundaries if _is_nonlinear(boundary, x)]):
        return []
    is_defined = functools.reduce(operator.and_, [curve == curve for curve in curves])
    # Two roots that appear together, on the same side of a level, leave this parity unchanged.
    return [is_defined, *(functools.reduce(operator.ne, [c < level for c in curves]) for level in levels)]


def find_last_transition(
    condition: Expression, x: Observable, start: Expression, end: Expression
) -> Expression:
    """Find the last `x` from `start` to `end` at which `condition` changes, or `start` if it is constant."""
    position, step = stop_gradient(start), stop_gradient(end - start)
    for cell_count in _SCAN_CELL_COUNTS:
        cell, step = Column("step", Axis("scan for a boundary"), np.arange(cell_count)), step / cell_count
        left, right = (substitute_expression(condition, {x: position + step * (cell + k)}) for k in (0, 1))
        position = position + step * reduce_max(cell.axis, where(left != right, cell, 0))
    return position


def _is_nonlinear(formula: Expression, x: Observable) -> bool:
    return x in set(collect_observables(compute_derivative(formula, x)))


def _get_nonsmooth_operands(node: Expression) -> Sequence[Expression]:
    """Omit the operands that cannot cause a step: a smooth branch's condition, and a reduction's term."""
    return () if node.op in ("frozen", "sum", "largest") else node.args[node.op == "splice" :]
