"""Arithmetic on derivatives that separates scalar coefficients from row-dependent factors.

A derivative is represented as coefficient · row. Coefficients are multiplied once per call and hoisted out of
sums, and derivatives that differ only in the coefficient share one row. Row-dependent factors are never
reassociated, because a tiny factor may be all that prevents a large one from overflowing.
"""

from fitkit.graph.expression import MINUS_ONE, ONE, ZERO, Expression, add, create_node, multiply, subtract
from fitkit.graph.functions import where
from fitkit.graph.tables import Axis, sum_over

type Terms[K] = dict[K, Expression]

#: A sum with more terms than this is not split, since each term needs its own accumulator.
_MAX_SPLIT_TERMS = 12


class DerivativeAlgebra:
    """Products and sums of derivatives a = s · u and b = t · v, with coefficients s, t and rows u, v."""

    def __init__(self) -> None:
        #: The nodes of the original formula. They are computed in any case, so they are never split.
        self.primal_nodes: set[Expression] = set()
        self._products: dict[frozenset[Expression], Expression] = {}

    def multiply_terms(self, a: Expression, b: Expression) -> Expression:
        if a is ONE or b is ONE:
            return b if a is ONE else a
        (s, u), (t, v) = self._split_coefficient(a), self._split_coefficient(b)
        return _join_coefficient(self._get_product(s, t), self._get_product(u, v))

    def add_terms(self, a: Expression, b: Expression) -> Expression:
        if a is ZERO or b is ZERO:
            return b if a is ZERO else a
        (s, u), (t, v) = self._split_coefficient(a), self._split_coefficient(b)
        if u is v:
            return _join_coefficient(add(s, t), u)
        if s is t:
            return _join_coefficient(s, add(u, v))
        return subtract(a, v) if t is MINUS_ONE else subtract(b, u) if s is MINUS_ONE else add(a, b)

    def select_terms(self, condition: Expression, a: Expression, b: Expression) -> Expression:
        """Return `where(condition, a, b)`. A coefficient of only one branch may be NaN and is not hoisted."""
        (s, u), (t, v) = self._split_coefficient(a), self._split_coefficient(b)
        if u is not ONE and (s is t or (b is ZERO and s.op == "constant" and abs(s.payload) < 1e300)):
            return _join_coefficient(s, where(condition, u, ZERO if b is ZERO else v))
        return where(condition, a, b)

    def mask_terms[K](self, condition: Expression, terms: Terms[K]) -> Terms[K]:
        return {key: self.select_terms(condition, term, ZERO) for key, term in terms.items()}

    def accumulate_terms[K](self, totals: Terms[K], terms: Terms[K], factor: Expression = ONE) -> None:
        """Add `factor` times each of `terms` to the entry of `totals` with the same key."""
        for key, term in terms.items():
            product = self.multiply_terms(factor, term)
            totals[key] = self.add_terms(totals[key], product) if key in totals else product

    def sum_rows(self, axis: Axis, term: Expression) -> Expression:
        """Sum `term` over `axis`, with one accumulator per row factor so that other sums can share it."""
        rows: dict[Expression, Expression] = {}
        stack, remaining_splits = [(ONE, term)], _MAX_SPLIT_TERMS
        while stack:
            outer, current = stack.pop()
            inner, row = self._split_coefficient(current)
            coefficient = self._get_product(outer, inner)
            is_derived_sum = row.op in ("add", "subtract") and row not in self.primal_nodes
            if is_derived_sum and all(axis in arg.axes for arg in row.args):
                remaining_splits -= 1
                if not remaining_splits:
                    return sum_over(axis, term)
                sign = ONE if row.op == "add" else MINUS_ONE
                stack += [(self._get_product(sign, coefficient), row.args[1]), (coefficient, row.args[0])]
            else:
                rows[row] = add(rows.get(row, ZERO), coefficient)
        result = ZERO
        for row, coefficient in rows.items():
            result = self.add_terms(result, self.multiply_terms(coefficient, sum_over(axis, row)))
        return result

    def _split_coefficient(self, current: Expression) -> tuple[Expression, Expression]:
        """Return (coefficient, row)."""
        if not current.axes:
            return current, ONE
        if current not in self.primal_nodes:
            if current.op == "negative":
                coefficient, row = self._split_coefficient(current.args[0])
                return -coefficient, row
            if current.op == "multiply" and not current.args[0].axes:
                return current.args[0], current.args[1]
        return ONE, current

    def _get_product(self, a: Expression, b: Expression) -> Expression:
        """Return the same node for a · b and b · a."""
        key = frozenset((a, b))
        if key not in self._products:
            both_vary = a.axes and b.axes
            self._products[key] = create_node("multiply", (a, b)) if both_vary else multiply(a, b)
        return self._products[key]


def _join_coefficient(coefficient: Expression, row: Expression) -> Expression:
    if row is ONE or coefficient is ONE or coefficient is MINUS_ONE:
        return multiply(coefficient, row)
    return create_node("multiply", (coefficient, row))
