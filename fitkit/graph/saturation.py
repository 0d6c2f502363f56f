"""Removal of the cancellation in 1 - p, where p saturates: ndtr, erf, expit, tanh, exp and their products.

A formula is written as limit + remainder, where `limit` is its upper or lower bound and `remainder` keeps its
relative accuracy as it tends to 0. For example, erfc(u) = 2 - erfc(-u). Limits and remainders propagate
through sums and products, so 1 - 0.5 * (1 + erf(u)) has the limit 0 and the remainder 0.5 * erfc(u).
"""

from typing import NamedTuple

from fitkit.graph.expression import MINUS_ONE, ONE, ZERO, Expression, apply, create_constant
from fitkit.graph.functions import erfc, exp, expit, expm1, tanh, where

_COMPLEMENTS = frozendict(gammainc="gammaincc", gammaincc="gammainc")
_MAX_DEPTH = 8  # recursion limit; a deeper operand is not expanded and is used as `Expansion.limit`


class Expansion(NamedTuple):
    """limit + remainder. A formula without a known bound is its own limit, with the remainder ZERO."""

    limit: Expression
    remainder: Expression = ZERO
    #: Whether `remainder` is more accurate than the difference of the formula and `limit`.
    is_improved: bool = False
    #: Whether the formula can be far larger than 1, as an exponential can.
    is_unbounded: bool = False


def remove_cancellation(node: Expression) -> Expression:
    """Return an accurate form of a sum whose constants cancel at saturation, and any other `node` as is."""
    if node.op in ("add", "subtract") and "constant" in (node.args[0].op, node.args[1].op):
        for direction in (-1, 1):
            expansion = compute_limit_expansion(node, direction)
            if expansion.is_improved and expansion.limit is ZERO:
                return expansion.remainder
    return node


def compute_limit_expansion(node: Expression, direction: int, depth: int = _MAX_DEPTH) -> Expansion:
    """Expand `node` at its upper bound if `direction` is 1, and at its lower bound if it is -1."""
    if not node.args or not depth:
        return Expansion(node)
    expansion = _expand_function(node, direction) or _expand_arithmetic_node(node, direction, depth - 1)
    return Expansion(node) if expansion is None or expansion.remainder is ZERO else expansion


def _expand_function(node: Expression, direction: int) -> Expansion | None:
    limit, x = ONE if direction > 0 else MINUS_ONE, node.args[0]
    if node.op == "erfc":
        return Expansion(create_constant(2), -erfc(-x), True) if direction > 0 else Expansion(ZERO, node)
    if node.op == "erf":
        return Expansion(limit, -direction * erfc(direction * x), True)
    if node.op in _COMPLEMENTS and direction > 0:
        return Expansion(ONE, -apply(_COMPLEMENTS[node.op], *node.args), True)
    if (argument := _match_tanh(node)) is not None:
        return Expansion(limit, -2 * direction * expit(-2 * direction * argument), True)
    if (argument := _match_expit(node)) is not None:
        return Expansion(ONE, -expit(-argument), True) if direction > 0 else Expansion(ZERO, node)
    # An exponential has no upper bound, but as a probability it saturates at 1.
    if node.op == "exp":
        return (
            Expansion(ONE, _build_expm1(x), True, True)
            if direction > 0
            else Expansion(ZERO, node, False, True)
        )
    if node.op == "expm1" and direction < 0:
        return Expansion(MINUS_ONE, exp(x), True, True)
    return None


def _expand_arithmetic_node(node: Expression, direction: int, depth: int) -> Expansion | None:
    first, last = node.args[0], node.args[-1]
    if node.op == "negative":
        return _multiply_operands(MINUS_ONE, first, direction, depth)
    if node.op == "multiply":
        return _multiply_operands(first, last, direction, depth)
    if node.op == "divide":
        return _expand_quotient(first, last, direction, depth)
    if node.op in ("add", "subtract"):
        a = compute_limit_expansion(first, direction, depth)
        sign = ONE if node.op == "add" else MINUS_ONE
        b = _multiply_operands(sign, last, direction, depth)
        if b is None and a.remainder is ZERO:
            return None
        b = b or Expansion(_multiply_nonzero_factors(sign, last))
        flags = a.is_improved or b.is_improved, a.is_unbounded or b.is_unbounded
        return Expansion(a.limit + b.limit, a.remainder + b.remainder, *flags)
    return None


def _multiply_operands(first: Expression, last: Expression, direction: int, depth: int) -> Expansion | None:
    """Expand first · last; None if it has no bound. A non-constant factor is assumed to be positive."""
    a = compute_limit_expansion(first, -direction if _is_negative_constant(last) else direction, depth)
    b = compute_limit_expansion(last, -direction if _is_negative_constant(first) else direction, depth)
    if a.remainder is ZERO and b.remainder is ZERO:
        return None
    is_unbounded = a.is_unbounded or b.is_unbounded
    if is_unbounded and a.remainder is not ZERO and b.remainder is not ZERO:
        return None  # the two terms of the remainder could be large and cancel
    remainder = _multiply_nonzero_factors(a.remainder, last) + _multiply_nonzero_factors(a.limit, b.remainder)
    return Expansion(
        _multiply_nonzero_factors(a.limit, b.limit), remainder, a.is_improved or b.is_improved, is_unbounded
    )


def _expand_quotient(a: Expression, b: Expression, direction: int, depth: int) -> Expansion | None:
    if b.op == "constant":
        return _multiply_operands(1 / b, a, direction, depth)
    if b.op == "add":
        for term, other in (b.args, b.args[::-1]):
            if term is a:  # a / (a + c) = 1 - c / (a + c)
                return Expansion(ONE, -other / b, True) if direction > 0 else Expansion(ZERO, a / b)
        for term, other in (b.args, b.args[::-1]):
            if term is ONE and other.op == "exp":  # the asymptote `a` times a logistic function
                return _multiply_operands(a, 1 / b, direction, depth)
    return None


def _is_negative_constant(node: Expression) -> bool:
    return node.op == "constant" and bool(node.payload < 0)


def _multiply_nonzero_factors(a: Expression, b: Expression) -> Expression:
    return ZERO if a is ZERO or b is ZERO else a * b


def _build_expm1(x: Expression) -> Expression:
    """Return exp(x) - 1 in a form whose large or tiny factor `split_exponent` can extract."""
    sign = where(x > 0, 1, -1, smooth=True)
    result = -sign * expm1(-sign * x) * exp(where(x > 0, x, 0, smooth=True))
    if x.op == "negative" and x.args[0].op == "exp":  # x itself can underflow
        return where(x > -1e-17, x, result, smooth=True)
    return result


def _match_tanh(node: Expression) -> Expression | None:
    """Return x if `node` is `tanh(x)`."""
    x = (
        _get_nested_operand(node, 0, 0, 0, 0, 0) if node.op == "divide" else None
    )  # the operand of the sign test
    return x if x is not None and node.args[1].op == "add" and tanh(x) is node else None


def _match_expit(node: Expression) -> Expression | None:
    """Return x if `node` is `expit(x)`."""
    larger = _get_nested_operand(node, 0, 0, 0) if node.op == "exp" else None  # max(-x, 0) in `logaddexp`
    x = -larger.args[1] if larger is not None and larger.op == "splice" else None
    return x if x is not None and expit(x) is node else None


def _get_nested_operand(node: Expression, *indices: int) -> Expression | None:
    for index in indices:
        if index >= len(node.args):
            return None
        node = node.args[index]
    return node
