"""Expansion of a formula into a sum of products, which separates its integral into lower-dimensional ones.

(1 + a·cos²θ)·(1 + b·sin φ) has four terms. Each is a coefficient, which holds the parameters, times one
factor for each observable. Those factors hold no parameter, so their integrals are computed only once.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from fitkit.graph import Expression, Observable
from fitkit.graph.expression import ONE, ZERO, create_constant, create_node, sort_nodes_topologically
from fitkit.graph.functions import exp
from fitkit.graph.tables import EVENTS, Column

#: Σ coefficient · Π factor, as a mapping from the sorted indices of a term's factors to its coefficient.
type Terms = dict[tuple[int, ...], Expression]

_MAX_TERMS = 2000


class AdjustableColumn(Column):
    """A table to which a cost may bind other values, so that its integrals cannot be precomputed."""

    __slots__ = ()


class Factor(NamedTuple):
    """A `formula`, its integration variables, and whether it has parameters, data or Python calls."""

    formula: Expression
    observables: frozenset[Observable]
    is_variable: bool


class Factorisation:
    """The expansion of `formula` as a function of `observables`."""

    def __init__(self, formula: Expression, observables: Collection[Observable]) -> None:
        self._formula, self._nodes = formula, _analyse_dependencies(formula, observables)
        self._factors: list[Factor] = []
        self._indices: dict[Expression, int] = {}
        self._terms: dict[Expression, Terms] = {}
        for expression in sort_nodes_topologically([formula], operands=self._get_expandable_operands):
            self._terms[expression] = self._expand_node(expression)

    def collect_terms(self) -> list[tuple[Expression, list[Factor]]]:
        """Return each term's coefficient and its factors, which have disjoint observables."""
        terms = self._terms[self._formula].items()
        return [(coefficient, _merge_factors([self._factors[k] for k in key])) for key, coefficient in terms]

    def _get_expandable_operands(self, expression: Expression) -> Sequence[Expression]:
        _, observables, is_variable = self._nodes[expression]
        if not observables or (len(observables) == 1 and not is_variable):
            return ()
        is_arithmetic = expression.op in ("add", "subtract", "negative", "multiply", "divide")
        return expression.args if is_arithmetic or (expression.op == "exp" and len(observables) > 1) else ()

    def _expand_node(self, expression: Expression) -> Terms:
        factor = self._nodes[expression]
        if not factor.observables:
            return {(): expression}
        if isinstance(x := expression, Observable) and min(abs(x.low), abs(x.high)) > 10 * (x.high - x.low):
            # Far from the origin, expand about the midpoint to avoid cancellation between powers of x.
            midpoint = create_constant((x.low + x.high) / 2)
            return {(self._register_factor(factor._replace(formula=x - midpoint)),): ONE, (): midpoint}
        operands = [self._terms[arg] for arg in self._get_expandable_operands(expression)]
        terms = self._combine_operands(expression, operands[0], operands[-1]) if operands else None
        return {(self._register_factor(factor),): ONE} if terms is None or len(terms) > _MAX_TERMS else terms

    def _combine_operands(self, expression: Expression, left: Terms, right: Terms) -> Terms | None:
        """Apply the operation of `expression` to the terms of its operands. None keeps it unexpanded."""
        is_univariate = len(self._nodes[expression].observables) == 1
        if expression.op == "negative":
            return {key: -c for key, c in left.items()}
        if expression.op == "exp":
            return self._expand_exponential(expression.args[0])
        if expression.op == "divide":
            divisor = self._nodes[expression.args[1]]
            if not divisor.observables:
                return {key: c / divisor.formula for key, c in left.items()}
            reciprocal = divisor._replace(formula=1 / divisor.formula)
            terms = _multiply_terms(left, {(self._register_factor(reciprocal),): ONE})
        elif expression.op == "multiply":
            # Expanding (x - mean)² eliminates no integral, and causes cancellation far from the origin.
            if (is_univariate and min(len(left), len(right)) > 1) or len(left) * len(right) > 2 * _MAX_TERMS:
                return None
            terms = _multiply_terms(left, right)
        else:
            terms = dict(left)
            for key, c in right.items():
                terms[key] = terms.get(key, ZERO) + (c if expression.op == "add" else -c)
        # In one observable, one variable integral is cheaper than several.
        variable_count = sum(any(self._factors[k].is_variable for k in key) for key in terms)
        # A difference such as 1 - tanh²(x) may be far smaller than the integrals of its operands.
        max_count = 0 if expression.op == "subtract" else 1
        return None if variable_count > max_count and is_univariate else terms

    def _expand_exponential(self, exponent: Expression) -> Terms | None:
        """Rewrite exp(f(x) + g(y)) as exp(f(x)) · exp(g(y)), without expanding f and g."""
        summands: dict[frozenset[Observable], Factor] = {}
        stack = [(ONE, False, exponent)]
        while stack and len(stack) < _MAX_TERMS:
            scale, is_scale_variable, term = stack.pop()
            _, observables, is_variable = self._nodes[term]
            scalars = [arg for arg in term.args if not self._nodes[arg].observables]
            if len(observables) > 1 and term.op in ("add", "subtract", "negative"):
                stack += [(scale, is_scale_variable, arg) for arg in term.args[:-1]]
                stack.append((scale if term.op == "add" else -scale, is_scale_variable, term.args[-1]))
            elif len(observables) > 1 and scalars and term.op in ("multiply", "divide"):
                if term.op == "divide" and scalars[0] is term.args[0]:
                    return None
                scale = scale * scalars[0] if term.op == "multiply" else scale / scalars[0]
                operand = term.args[scalars[0] is term.args[0]]
                stack.append((scale, is_scale_variable or self._nodes[scalars[0]].is_variable, operand))
            else:
                total = summands.get(observables, Factor(ZERO, observables, False))
                is_variable = is_variable or is_scale_variable or total.is_variable
                summands[observables] = Factor(total.formula + scale * term, observables, is_variable)
        if stack:
            return None
        offset = summands.pop(frozenset(), None)
        groups = _merge_factors(list(summands.values()), operator.add)
        key = sorted(self._register_factor(group._replace(formula=exp(group.formula))) for group in groups)
        return {tuple(key): ONE if offset is None else create_node("exp", (offset.formula,))}

    def _register_factor(self, factor: Factor) -> int:
        if factor.formula not in self._indices:
            self._indices[factor.formula] = len(self._factors)
            self._factors.append(factor)
        return self._indices[factor.formula]


def _analyse_dependencies(
    formula: Expression, observables: Collection[Observable]
) -> dict[Expression, Factor]:
    """Describe each node of `formula` as a `Factor`."""
    factors: dict[Expression, Factor] = {x: Factor(x, frozenset([x]), False) for x in observables}
    for n in sort_nodes_topologically([formula], skip=set(observables)):
        operands = [factors[arg] for arg in n.args]
        is_data = isinstance(n, AdjustableColumn) or (n.op == "column" and EVENTS in n.axes)
        is_variable = is_data or n.op in ("parameter", "slot", "call") or any(f.is_variable for f in operands)
        factors[n] = Factor(n, frozenset[Observable]().union(*(f.observables for f in operands)), is_variable)
    return factors


def _multiply_terms(left: Terms, right: Terms) -> Terms:
    terms: Terms = {}
    for (left_key, a), (right_key, b) in itertools.product(left.items(), right.items()):
        key = tuple(sorted(left_key + right_key))
        terms[key] = terms.get(key, ZERO) + a * b
    return terms


def _merge_factors(factors: list[Factor], combine: Callable[..., Expression] = operator.mul) -> list[Factor]:
    """Combine the `factors` that share an observable into one."""
    groups: list[Factor] = []
    for factor in factors:
        members = [*(group for group in groups if group.observables & factor.observables), factor]
        groups = [group for group in groups if not group.observables & factor.observables]
        formulae, observables, flags = zip(*members, strict=True)
        groups.append(
            Factor(functools.reduce(combine, formulae), frozenset().union(*observables), any(flags))
        )
    return groups
