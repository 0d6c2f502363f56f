"""Evaluating any formula in log space.

A formula is split into factor · exp(exponent). Products add their exponents, and a sum becomes
exp(m) Σ factor · exp(exponent - m), with m the largest exponent. Yields stay in the factors, since they may
be zero or negative. A shape can therefore be written in its textbook form without underflow in its tails.
A difference such as 1 - ndtr(z) is first replaced by its accurate form from `saturation`.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from fitkit.graph.expression import ONE, ZERO, Expression, apply, create_constant, sort_nodes_topologically
from fitkit.graph.functions import exp, log, log1p, maximum, minimum, ndtr, sqrt, stop_gradient, where
from fitkit.graph.operations import get_operation
from fitkit.graph.saturation import compute_limit_expansion, remove_cancellation
from fitkit.graph.tables import reduce_max, sum_over

_ZERO_EXPONENT = -1e300  # the exponent of a zero term; -inf would make differences NaN
_MAX_EXPONENT_EXCESS = 200  # caps exponent - scale of a zero term, whose yield still needs a derivative
_MAX_TERMS = 256  # longer sums are merged in chunks, since each addition copies the list of terms


class ScaledValue(NamedTuple):
    """factor · exp(exponent)"""

    factor: Expression
    exponent: Expression

    def get_effective_exponent(self) -> Expression:
        """Return the exponent, or `_ZERO_EXPONENT` for a zero term, which must not set a sum's scale."""
        return where(self.factor == 0, _ZERO_EXPONENT, self.exponent)

    def rescale_value(self, scale: Expression) -> Expression:
        """Return factor · exp(exponent - scale). Only a zero term can have exponent > scale."""
        if self.factor.op != "constant" or not self.factor.payload:
            scale = maximum(scale, self.exponent - _MAX_EXPONENT_EXCESS)
        # `scale` cancels in the final result, so its derivative is not needed.
        return self.factor * exp(self.exponent - stop_gradient(scale))


@functools.lru_cache(maxsize=256)
def split_exponent(root: Expression) -> ScaledValue:
    """Split `root` into factor · exp(exponent), with a factor of moderate magnitude."""
    terms: dict[Expression, list[ScaledValue]] = {}
    accurate_forms: dict[Expression, Expression] = {}

    def get_operands(node: Expression) -> Sequence[Expression]:
        accurate = accurate_forms[node] = remove_cancellation(node)
        return _get_scalable_operands(node) if accurate is node else [accurate]

    for node in sort_nodes_topologically([root], operands=get_operands):
        if (accurate := accurate_forms[node]) is node:
            terms[node] = _split_node(node, [terms[arg] for arg in _get_scalable_operands(node)])
        else:
            terms[node] = terms[accurate]
    return _merge_terms(terms[root])


def build_stable_log(root: Expression) -> Expression:
    """Return ln(root) in a form that stays finite where `root` would underflow or overflow."""
    factor, exponent = split_exponent(root)
    return exponent + log(factor)


def build_accurate_log(x: Expression) -> Expression:
    """Implement np.log: ln(x), in log space if `x` cancels or underflows as a function in it saturates."""
    limit, remainder, is_improved, _ = compute_limit_expansion(x, -1)
    if limit is ZERO and remainder is not ZERO:
        return build_stable_log(remainder)
    if not is_improved or all(arg.op != "constant" for arg in x.args):
        nodes = sort_nodes_topologically([x], operands=_get_scalable_operands)
        return log(x) if all(remove_cancellation(node) is node for node in nodes) else build_stable_log(x)
    if limit.op == "constant":  # x is bounded away from 0, or changes sign before it converges to `limit`
        return log(x) if limit.payload > 1e-3 or limit.payload < 0 else build_stable_log(limit + remainder)
    # `limit` is a run-time value, such as a fitted asymptote. `limit + remainder` cancels if |limit| >> |x|.
    is_near_limit = (limit == 0) | (abs(limit) <= 2 * abs(x))
    return where(is_near_limit, build_stable_log(limit + remainder), log(x), smooth=True)


def build_accurate_log1p(x: Expression) -> Expression:
    """Implement np.log1p: ln(1 + x), also where x saturates at -1."""
    argument = 1 + x
    logarithm = build_accurate_log(argument)
    return log1p(x) if logarithm is log(argument) else where(x < -0.5, logarithm, log1p(x), smooth=True)


def stabilise_value(root: Expression) -> Expression:
    """Return `root` in a form that stays finite where its subexpressions would underflow or overflow."""
    factor, exponent = split_exponent(root)
    return factor * exp(exponent)


def _get_scalable_operands(node: Expression) -> Sequence[Expression]:
    """Return the operands whose exponent `_split_node` can carry through `node`."""
    operation = get_operation(node.op)
    if operation.is_select or node.op == "power":
        return node.args[1:] if operation.is_select else node.args[:1]
    is_transparent = (operation.is_arithmetic and node.op != "absolute") or node.op in ("sqrt", "sum")
    return node.args if is_transparent else ()


def _split_node(node: Expression, operands: list[list[ScaledValue]]) -> list[ScaledValue]:
    """Return `node` as a list of scaled terms to be summed, given such a list for each operand."""
    if node.op == "exp":
        return [ScaledValue(ONE, node.args[0])]
    if node.op == "erfc":
        return [_split_erfc(node.args[0])]
    if all(len(terms) == 1 and terms[0].exponent is ZERO for terms in operands):
        return [ScaledValue(node, ZERO)]
    if node.op in ("add", "subtract", "negative"):
        last = [ScaledValue(t.factor if node.op == "add" else -t.factor, t.exponent) for t in operands[-1]]
        all_terms = last if node.op == "negative" else operands[0] + last
        return all_terms if len(all_terms) <= _MAX_TERMS else [_merge_terms(all_terms)]
    a, b = _merge_terms(operands[0]), _merge_terms(operands[-1])
    if node.op == "multiply":
        return [ScaledValue(a.factor * b.factor, a.exponent + b.exponent)]
    if node.op == "divide":
        return [ScaledValue(a.factor / b.factor, a.exponent - b.exponent)]
    if node.op == "sqrt":
        return [ScaledValue(sqrt(a.factor), 0.5 * a.exponent)]
    if node.op == "power":
        return [ScaledValue(a.factor ** node.args[1], a.exponent * node.args[1])]
    if node.op == "sum":
        if node.payload not in a.exponent.axes:
            return [ScaledValue(sum_over(node.payload, a.factor), a.exponent)]
        scale = maximum(reduce_max(node.payload, a.get_effective_exponent()), _ZERO_EXPONENT)
        return [ScaledValue(sum_over(node.payload, a.rescale_value(scale)), stop_gradient(scale))]
    select = functools.partial(where, node.args[0], smooth=node.op == "splice")
    return [ScaledValue(select(a.factor, b.factor), select(a.exponent, b.exponent))]


def _merge_terms(terms: list[ScaledValue]) -> ScaledValue:
    """Return the sum of `terms` as one scaled value."""
    factors: dict[Expression, Expression] = {}
    for factor, exponent in terms:
        factors[exponent] = factors.get(exponent, ZERO) + factor
    terms = [ScaledValue(factor, exponent) for exponent, factor in factors.items()]
    if len(terms) == 1:
        return terms[0]
    if len(terms) == 2:
        return _merge_pair(*terms)
    scale = functools.reduce(
        maximum, [term.get_effective_exponent() for term in terms], create_constant(_ZERO_EXPONENT)
    )
    return ScaledValue(sum((term.rescale_value(scale) for term in terms), ZERO), stop_gradient(scale))


def _merge_pair(a: ScaledValue, b: ScaledValue) -> ScaledValue:
    """Merge two terms with one exponential, since the rescaled exponential of the larger term is 1."""
    is_b_larger = a.get_effective_exponent() < b.get_effective_exponent()
    scale, other = where(is_b_larger, b.exponent, a.exponent), where(is_b_larger, a.exponent, b.exponent)
    ratio = exp(minimum(other - maximum(scale, _ZERO_EXPONENT), _MAX_EXPONENT_EXCESS))
    first = a.factor * apply("known_exp", a.exponent, stop_gradient(where(is_b_larger, ratio, 1)))
    second = b.factor * apply("known_exp", b.exponent, stop_gradient(where(is_b_larger, 1, ratio)))
    return ScaledValue(first + second, stop_gradient(scale))


def _split_erfc(x: Expression) -> ScaledValue:
    """Split erfc(x) into erfcx(x) · exp(-x²) for x > 0, where it would underflow."""
    select = functools.partial(where, x > 0, smooth=True)
    tail, exponent = apply("erfcx_positive", select(x, -x)), -(x * x)
    return ScaledValue(select(tail, 2 - tail * exp(exponent)), select(exponent, 0))


def log_ndtr(z: Expression) -> Expression:
    """Return the logarithm of the standard normal CDF."""
    return where(z > 0, log1p(-ndtr(-z)), build_stable_log(ndtr(z)), smooth=True)
