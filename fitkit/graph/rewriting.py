"""Graph rewrites that preserve values up to rounding: exact quotients, and finite, compact derivatives."""

from collections import Counter
from collections.abc import Container, Sequence

from fitkit.graph.expression import ONE, OPERATIONS, Expression, apply, multiply, sort_nodes_topologically
from fitkit.graph.functions import stop_gradient, where
from fitkit.graph.operations import get_operation
from fitkit.graph.substitution import rewrite_graph
from fitkit.graph.tables import Column

_OVERFLOW_THRESHOLD = 1e200
_MAX_CHAIN_FACTORS = 24


def restore_exact_quotients(roots: Sequence[Expression]) -> list[Expression]:
    """Replace multiplication by a reciprocal with division where the last bit can decide the result.

    49 · (1 / 49) is just below 1, so that √(x / m - 1) would be NaN at x = m, and floor(x / m) would be 0.
    """
    operands = [
        arg for node in sort_nodes_topologically(roots) if _is_sensitive_at_one(node) for arg in node.args
    ]
    sensitive = sort_nodes_topologically(
        operands, operands=lambda n: n.args if get_operation(n.op).is_arithmetic else ()
    )
    quotients = set(filter(_is_reciprocal_product, sensitive))

    def restore_quotient(node: Expression, copy: Expression) -> Expression:
        return apply("divide", copy.args[1], copy.args[0].args[1]) if node in quotients else copy

    return rewrite_graph(roots, restore_quotient) if quotients else list(roots)


def _is_sensitive_at_one(node: Expression) -> bool:
    is_comparison = node.op in ("subtract", "equal") or get_operation(node.op).is_inequality
    return node.op in ("floor", "floor_divide") or (is_comparison and any(arg is ONE for arg in node.args))


def _is_reciprocal_product(node: Expression) -> bool:
    if node.op != "multiply" or not node.axes:
        return False
    factor = node.args[0]
    return not factor.axes and factor.op == "divide" and factor.args[0] is ONE


def prepare_differentiation(roots: Sequence[Expression], variables: Sequence[Expression]) -> list[Expression]:
    """Return equivalent roots whose derivatives with respect to `variables` are finite and compact."""
    return _stop_flat_region_gradients(_balance_products(roots), variables)


def _stop_flat_region_gradients(
    roots: Sequence[Expression], variables: Sequence[Expression]
) -> list[Expression]:
    """Set the derivative to 0 where a value is locally constant but the chain rule gives 0 · ∞.

    Examples are 1 / (1 + exp(u)) far from its edge, exp(-a / x) at x = 0, and √max(a, 0) for a < 0.
    """
    dependent = set(variables)
    unbounded: set[Expression] = set()
    copies: dict[Expression, Expression] = {}

    def build_flatness_tests(node: Expression, copy: Expression) -> list[Expression]:
        if node.op in ("sqrt", "power") and not node.axes:
            factors = _collect_factors(node.args[0]) if node.args[0] in dependent else []
            return [copies[f] == 0 for f in factors if get_operation(f.op).is_select or f not in dependent]
        if get_operation(node.op).has_asymptote:
            return [_is_near_overflow(copies[arg]) for arg in node.args if arg in unbounded]
        base = node.args[-1] if node.op == "divide" else node.args[0]
        if node.op in ("divide", "power") and base in unbounded:
            return [_is_near_overflow(copies[base]) & (abs(copy) < 1e-50)]
        return []

    def guard_node(node: Expression, copy: Expression) -> Expression:
        if not dependent.isdisjoint(_get_differentiable_operands(node)):
            dependent.add(node)
            for is_flat in build_flatness_tests(node, copy):
                copy = where(is_flat, stop_gradient(copy), copy, smooth=True)
        is_inherited = get_operation(node.op).propagates_infinity and not unbounded.isdisjoint(node.args)
        if node.axes and (is_inherited or _can_overflow(node) or _has_data_pole(node, dependent)):
            unbounded.add(node)
        copies[node] = copy
        return copy

    return rewrite_graph(roots, guard_node)


def _get_differentiable_operands(node: Expression) -> Sequence[Expression]:
    if get_operation(node.op).is_select:
        return node.args[1:]
    return () if node.op in OPERATIONS and OPERATIONS[node.op].partials is None else node.args


def _is_near_overflow(node: Expression) -> Expression:
    return abs(node) > _OVERFLOW_THRESHOLD


def _can_overflow(node: Expression) -> bool:
    if node.op not in ("exp", "expm1"):
        return False
    (exponent,) = node.args
    if exponent.op == "negative" and exponent.args[0].op == "multiply":
        return len(set(exponent.args[0].args)) > 1  # the exponent -(x * x) is at most 0
    # The exponent of a term in a scaled sum is relative to the largest exponent, so it is bounded.
    return not any(arg.op == "frozen" for arg in exponent.args)


def can_be_infinite(data_term: Expression) -> bool:
    """Return whether `data_term`, which depends on no parameter, can be infinite in some row."""
    return any(
        _can_overflow(node) or _has_data_pole(node, ()) for node in sort_nodes_topologically([data_term])
    )


def _has_data_pole(node: Expression, dependent: Container[Expression]) -> bool:
    """Return whether a row can be infinite at all values of the variables, as a / x is at x = 0."""
    if node.op not in ("divide", "log", "power"):
        return isinstance(node, Column) and node.may_be_infinite
    factors = _collect_factors(node.args[1] if node.op == "divide" else node.args[0])
    data_factors = [factor for factor in factors if factor.axes and factor not in dependent]
    return any(not isinstance(f, Column) or f.may_be_zero for f in data_factors)


def _collect_factors(root: Expression) -> list[Expression]:
    """Return the irreducible non-constant factors: `root` is zero if any one of them is zero."""

    def get_factors(node: Expression) -> Sequence[Expression]:
        if node.op in ("divide", "sqrt", "power", "negative", "absolute"):
            return node.args[:1]
        return node.args if node.op == "multiply" else ()

    return [
        node
        for node in sort_nodes_topologically([root], operands=get_factors)
        if not get_factors(node) and node.op != "constant"
    ]


def _balance_products(roots: Sequence[Expression]) -> list[Expression]:
    """Rebuild long products as trees: n factors give n² Hessian terms as a chain, but few outer products."""
    order = sort_nodes_topologically(roots)
    use_counts = Counter([*roots, *(arg for node in order for arg in node.args)])
    chain_nodes = {
        arg
        for node in order
        if node.op == "multiply"
        for arg in node.args
        if arg.op == "multiply" and use_counts[arg] == 1 and arg.axes == node.axes
    }
    rewritten_chain_nodes: set[Expression] = set()

    def balance_product(node: Expression, copy: Expression) -> Expression:
        if node in chain_nodes:
            rewritten_chain_nodes.add(copy)
        if node.op != "multiply" or node in chain_nodes or chain_nodes.isdisjoint(node.args):
            return copy
        factors, stack = [], list(reversed(copy.args))
        while stack:
            factor = stack.pop()
            if factor in rewritten_chain_nodes:
                stack += reversed(factor.args)
            else:
                factors.append(factor)
        if len(factors) <= _MAX_CHAIN_FACTORS:
            return copy
        while len(factors) > 1:
            unpaired = factors[len(factors) // 2 * 2 :]
            factors = [*map(multiply, factors[::2], factors[1::2], strict=False), *unpaired]
        return factors[0]

    return rewrite_graph(roots, balance_product)
