"""Separation of a summand into Σ coefficient · row, where no coefficient varies along the summed axis.

|Σ c A(x)|² is a polynomial in the couplings c. Its sum over x is therefore a quadratic form in them, whose
matrix is a set of sums that do not depend on c.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from fitkit.graph.expression import ONE, ZERO, Expression, create_node, sort_nodes_topologically
from fitkit.graph.operations import get_operation
from fitkit.graph.tables import Axis, Column

#: Limits the time of one multiplication of polynomials. It admits 100 complex couplings.
_MAX_PRODUCTS = 40_000


class _Row(NamedTuple):
    """scale · formula. The sign is in `scale`, so that rows that differ only by it share one sum."""

    scale: float
    formula: Expression


#: Maps a monomial, as the sorted indices of its coefficients, to the row that it multiplies.
type _Polynomial = dict[tuple[int, ...], _Row]


def separate_summand(axis: Axis, summand: Expression) -> dict[Expression, Expression]:
    """Return {row: coefficient} such that `summand` is Σ coefficient · row.

    The result is {summand: 1} unless at least half of the rows depend on nothing but the columns of `axis`,
    or the separation moves all other axes into the coefficients.
    """
    return _Separation(axis, summand).collect_rows() or {summand: ONE}


class _Separation:
    """Expands `summand` in the variables that occur only in coefficients of rows, and in no other."""

    def __init__(self, axis: Axis, summand: Expression) -> None:
        self._axis, self._summand = axis, summand
        #: For each node, the bit mask of the parameters, slots and event columns on which it depends.
        self._variables: dict[Expression, int] = {}
        self._analyse_variables(summand)
        self._nonlinear_mask = 0
        for node in self._variables:
            if axis in node.axes:
                for operand in set(node.args).difference(self._get_polynomial_operands(node)):
                    self._nonlinear_mask |= self._variables[operand]
        #: Gives commutative operations a reproducible operand order.
        self._indices: dict[Expression, int] = {}

    def collect_rows(self) -> dict[Expression, Expression] | None:
        polynomials: dict[Expression, _Polynomial] = {}
        for node in sort_nodes_topologically([self._summand], operands=self._get_expanded_operands):
            operands = [polynomials[operand] for operand in self._get_expanded_operands(node)]
            if math.prod(map(len, operands)) > _MAX_PRODUCTS and node.op == "multiply":
                return None
            polynomials[node] = self._expand_node(node, operands)
        nodes, rows = list(self._indices), dict[Expression, Expression]()
        for monomial, (scale, row) in polynomials[self._summand].items():
            rows[row] = rows.get(row, ZERO) + scale * math.prod((nodes[k] for k in monomial), start=ONE)
        self._analyse_variables(*rows)
        removes_nesting = len(self._summand.axes) > 1 and all(row.axes <= {self._axis} for row in rows)
        return (
            rows if removes_nesting or 2 * sum(self._variables[r] != 0 for r in rows) <= len(rows) else None
        )

    def _analyse_variables(self, *roots: Expression) -> None:
        variables = self._variables
        for node in sort_nodes_topologically(roots, skip=variables):
            is_data = isinstance(node, Column) and node.axis is not self._axis
            own_bit = 1 << len(variables) if is_data or node.op in ("parameter", "slot") else 0
            variables[node] = functools.reduce(operator.or_, (variables[a] for a in node.args), own_bit)

    def _has_linear_variable(self, node: Expression) -> bool:
        return bool(self._variables[node] & ~self._nonlinear_mask)

    def _get_polynomial_operands(self, node: Expression) -> Sequence[Expression]:
        if node.op in ("add", "subtract", "negative", "multiply"):
            return node.args
        if get_operation(node.op).is_select:
            return node.args[1:]
        return node.args[:1] if node.op == "divide" else ()

    def _get_expanded_operands(self, node: Expression) -> Sequence[Expression]:
        if not self._has_linear_variable(node):
            return ()
        if self._axis in node.axes:
            return self._get_polynomial_operands(node)
        # `multiply` groups scalar factors. Splitting them again lets c and 2 c share one monomial.
        is_scaled = node.op == "multiply" and not all(map(self._has_linear_variable, node.args))
        return node.args if is_scaled or node.op == "negative" else ()

    def _expand_node(self, node: Expression, operands: list[_Polynomial]) -> _Polynomial:
        if not operands:
            if self._has_linear_variable(node):
                return {(self._get_index(node),): _Row(1.0, ONE)}
            if node.op == "negative":
                return {(): _Row(-1.0, node.args[0])}
            return {} if node is ZERO else {(): _Row(1.0, node)}
        left, right = operands[0], operands[-1]
        if node.op == "divide":
            return {key: _Row(scale, row / node.args[1]) for key, (scale, row) in left.items()}
        if get_operation(node.op).is_select:
            return {key: _select_rows(node, left.get(key), right.get(key)) for key in left | right}
        total = dict(left) if node.op in ("add", "subtract") else {}
        if node.op == "multiply":
            for (left_key, a), (right_key, b) in itertools.product(left.items(), right.items()):
                first, second = sorted((a.formula, b.formula), key=self._get_index)
                self._add_row(total, tuple(sorted(left_key + right_key)), a.scale * b.scale, first * second)
        else:
            for key, (scale, row) in right.items():
                self._add_row(total, key, scale if node.op == "add" else -scale, row)
        return total

    def _add_row(self, total: _Polynomial, key: tuple[int, ...], scale: float, formula: Expression) -> None:
        row = _Row(scale, formula)
        if key in total:
            a, b = sorted((total.pop(key), row), key=lambda item: self._get_index(item.formula))
            if a.formula is b.formula:
                row = _Row(a.scale + b.scale, formula)
            else:
                row = _Row(a.scale, a.formula + b.scale / a.scale * b.formula)
        if row.scale:
            total[key] = row

    def _get_index(self, node: Expression) -> int:
        return self._indices.setdefault(node, len(self._indices))


def _select_rows(selection: Expression, a: _Row | None, b: _Row | None) -> _Row:
    scale = (a or b or _Row(1.0, ONE)).scale
    branches = [ZERO if row is None else row.scale / scale * row.formula for row in (a, b)]
    return _Row(scale, create_node(selection.op, (selection.args[0], *branches)))
