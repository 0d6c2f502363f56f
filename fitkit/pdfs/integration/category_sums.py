"""Sums over the values of a `Category`, without the terms that cancel between those values."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from fitkit.graph import Category, Expression
from fitkit.graph.expression import ONE, OPERATIONS, ZERO, apply, sort_nodes_topologically
from fitkit.graph.functions import where
from fitkit.graph.substitution import rewrite_graph
from fitkit.pdfs.integration.integrators import Bounds
from fitkit.pdfs.integration.substitution import substitute_expression

#: Maps the factors of a term that depend on the category to its coefficient, which does not.
type _Terms = dict[tuple[Expression, ...], Expression]

_MAX_TERMS = 64


class CategorySumIntegrator:
    """An unrolled sum over each category, whose summands share all subexpressions without it."""

    def reduce_integral(self, integrand: Expression, bounds: Bounds) -> tuple[Expression, Bounds]:
        for x, low, high in bounds:
            if isinstance(x, Category):
                masks = {code: (low <= code) & (high >= code) for code in x.codes}
                reduced = _sum_with_cancellation(integrand, x) if set(masks.values()) == {ONE} else None
                terms = (
                    where(m, _substitute_code(integrand, x, c), 0, smooth=True) for c, m in masks.items()
                )
                integrand = sum(terms, ZERO) if reduced is None else reduced
        return integrand, tuple(entry for entry in bounds if not isinstance(entry[0], Category))


CATEGORY_SUM = CategorySumIntegrator()


def _substitute_code(formula: Expression, x: Category, code: int) -> Expression:
    """Substitute `code` for `x`, and fold constants unless an integration grid refers to the nodes."""
    if any(node.op == "sum" and node.payload.is_adaptive for node in sort_nodes_topologically([formula])):
        return substitute_expression(formula, {x: code})

    def fold_node(original: Expression, node: Expression) -> Expression:
        if node is original or node.op not in OPERATIONS or node.args[0].op != "constant":
            return node
        if OPERATIONS[node.op].is_select:
            return where(*node.args)
        return apply(node.op, *node.args, payload=node.payload) if node.op != "call" else node

    return rewrite_graph([formula], fold_node, {x: code})[0]


def _sum_with_cancellation(formula: Expression, x: Category) -> Expression | None:
    """Sum `formula` over `x` term by term, or return None if no term vanishes.

    The oscillation of a tagged decay is odd in the tag, so its integral is never computed.
    """
    total, has_cancellation = ZERO, False
    for factors, coefficient in _expand_terms(formula, x).items():
        weights: dict[frozenset[tuple[Expression, int]], float] = {}
        for code in x.codes:
            values = [_substitute_code(factor, x, code) for factor in factors]
            powers = frozenset(Counter(v for v in values if v.op != "constant").items())
            weights[powers] = weights.get(powers, 0) + math.prod(
                v.payload for v in values if v.op == "constant"
            )
        if any(weights.values()):
            product = math.prod(factors, start=ONE)
            total += coefficient * sum((_substitute_code(product, x, code) for code in x.codes), ZERO)
        else:
            has_cancellation = True
    return total if has_cancellation else None


def _expand_terms(formula: Expression, x: Category) -> _Terms:
    terms: dict[Expression, _Terms] = {x: {(x,): ONE}}
    for node in sort_nodes_topologically([formula], skip=terms):
        if any(arg in terms for arg in node.args):
            expanded = _combine_terms(node.op, [terms.get(arg) or {(): arg} for arg in node.args])
            terms[node] = expanded if 0 < len(expanded) <= _MAX_TERMS else {(node,): ONE}
    return terms.get(formula, {(): formula})


def _combine_terms(op: str, operands: Sequence[_Terms]) -> _Terms:
    """Apply `op` to expanded operands. The result is empty if it does not distribute over their terms."""
    left, right = operands[0].items(), operands[-1].items()
    pairs: list[tuple[tuple[Expression, ...], Expression]] = []
    if op in ("add", "subtract", "negative"):
        pairs = [*(() if op == "negative" else left), *((k, c if op == "add" else -c) for k, c in right)]
    elif op == "multiply":
        pairs = [(j + k, a * b) for (j, a), (k, b) in itertools.product(left, right)]
    elif op == "divide" and list(operands[-1]) == [()]:
        pairs = [(key, c / operands[-1][()]) for key, c in left]
    terms: _Terms = {}
    for key, coefficient in pairs:
        terms[key] = terms.get(key, ZERO) + coefficient
    return terms
