"""Recognition of a formula as a piecewise polynomial, such as a `Spline` or `np.interp`."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fitkit.graph import Array, Expression, Observable
from fitkit.graph.expression import ONE, ZERO, create_node, sort_nodes_topologically
from fitkit.graph.functions import where
from fitkit.graph.operations import get_operation
from fitkit.graph.tables import Axis, Column

#: The coefficients of 1, u, u², ...
type Polynomial = Sequence[Expression]

_MAX_DEGREE = 3
#: Replaces an infinite bound of the range.
_FAR_BOUND = 1e30


class SegmentAxis(Axis):
    """The segments of a piecewise polynomial. A likelihood interpolates a sum over them like an integral."""


class PiecewisePolynomial(NamedTuple):
    """`formula`, which is a polynomial in `x` between each `start` and `end` within the range of `x`."""

    formula: Expression
    x: Observable
    #: All positions at which the polynomial changes.
    knots: Array
    start: Column
    end: Column
    midpoint: Column

    def expand_about(self, origin: Expression) -> Polynomial | None:
        """Return each segment's polynomial in x - `origin`, or None unless its degree is at most 3."""
        x = self.x
        polynomials: dict[Expression, Polynomial] = {x: [origin, ONE]}
        for node in sort_nodes_topologically([self.formula], skip=polynomials):
            if _get_knots(node, x) is not None:
                args = tuple(self.midpoint if arg is x else arg for arg in node.args)
                polynomials[node] = [create_node(node.op, args, node.payload)]
            elif any(arg in polynomials for arg in node.args):
                polynomial = _apply_operation(node, [polynomials.get(arg, [arg]) for arg in node.args])
                if polynomial is None or len(polynomial) > _MAX_DEGREE + 1:
                    return None
                polynomials[node] = polynomial
        return polynomials[self.formula]


def find_piecewise_polynomial(formula: Expression, x: Observable) -> PiecewisePolynomial | None:
    """Return `formula` as a piecewise polynomial in `x`, if it is one and looks `x` up in a table."""
    nodes = {n: knots for n in sort_nodes_topologically([formula]) if (knots := _get_knots(n, x)) is not None}
    if not any(node.op == "locate" for node in nodes):
        return None
    knots = np.unique(np.concatenate(list(nodes.values())))
    low, high = np.clip(x.range, -_FAR_BOUND, _FAR_BOUND)
    edges, axis = np.unique([low, *knots.clip(low, high), high]), SegmentAxis(f"segments of {x.name!r}")
    columns = {"start": edges[:-1], "end": edges[1:], "midpoint": (edges[:-1] + edges[1:]) / 2}
    result = PiecewisePolynomial(formula, x, knots, *(Column(name, axis, v) for name, v in columns.items()))
    return None if len(knots) < 2 or result.expand_about(result.start) is None else result


def _get_knots(node: Expression, x: Observable) -> Array | None:
    """Return the constant positions at which `node` steps, if it is a lookup or a comparison of `x`."""
    if node.op == "locate" and node.args[1] is x and isinstance(table := node.args[0], Column):
        return table.values
    if get_operation(node.op).is_inequality and any(arg is x for arg in node.args):
        level = node.args[node.args[0] is x]
        return np.array([level.payload]) if level.op == "constant" else None
    return None


def _apply_operation(node: Expression, operands: Sequence[Polynomial]) -> Polynomial | None:
    a, b = operands[0], operands[-1]
    if all(len(operand) == 1 for operand in operands):
        return [create_node(node.op, tuple(operand[0] for operand in operands), node.payload)]
    if get_operation(node.op).is_select and len(a) == 1:
        pairs = itertools.zip_longest(operands[1], b, fillvalue=ZERO)
        return [where(a[0], c, d, smooth=node.op == "splice") for c, d in pairs]
    if node.op in ("add", "subtract"):
        return [c + d if node.op == "add" else c - d for c, d in itertools.zip_longest(a, b, fillvalue=ZERO)]
    if node.op == "negative":
        return [-c for c in a]
    if node.op == "divide" and len(b) == 1:
        return [c / b[0] for c in a]
    if node.op != "multiply":
        return None
    product = [ZERO] * (len(a) + len(b) - 1)
    for (i, c), (j, d) in itertools.product(enumerate(a), enumerate(b)):
        product[i + j] += c * d
    return product
