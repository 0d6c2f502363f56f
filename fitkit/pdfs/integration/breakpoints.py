"""Symbolic derivation of a formula's breakpoints: the positions of its peaks, kinks, steps and poles."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fitkit.graph.expression import ONE, ZERO, Argument, Expression, sort_nodes_topologically
from fitkit.graph.functions import exp, expm1, log, log1p, sqrt, stop_gradient, where
from fitkit.graph.operations import get_operation
from fitkit.graph.tables import Column

#: The coefficients of 1, x and x².
type Polynomial = list[Expression]

_INVERSES: frozendict[str, Callable[[Expression], Expression]] = frozendict(
    exp=log, log=exp, expm1=log1p, log1p=expm1, sqrt=lambda level: level * level, negative=operator.neg
)
_MAX_INVERSIONS = 32


class _LinearForm(NamedTuple):
    """slope · (x - root)"""

    slope: Expression
    root: Expression


def find_breakpoints(formula: Expression, x: Expression, *, detach_peaks: bool = False) -> list[Expression]:
    """Find the values of `x`, as expressions, at which a linear or quadratic subexpression is singular.

    Examples are the mean in ((x - mean) / sigma)**2, the threshold in x < threshold, and the pole in
    1 / sqrt(end - x). Peaks and thresholds in an invertible function of `x`, such as log(x), are found too.
    With `detach_peaks`, the position of a smooth peak has zero derivatives.
    """
    forms, dependents = {x: _LinearForm(ONE, ZERO)}, {x}
    polynomials = {x: [ZERO, ONE]}
    quadratic_sums: set[Expression] = set()  # their vertex differs from the root of any squared term
    is_peak: dict[Expression, bool] = {}
    nonlinear_peaks: list[Expression] = []
    for node in sort_nodes_topologically([formula]):
        if not (varying := [arg for arg in node.args if arg in dependents]):
            continue
        dependents.add(node)
        form = _derive_linear_form(node, forms) if all(arg in forms for arg in varying) else None
        polynomial = _derive_polynomial(node, polynomials) if all(a in polynomials for a in varying) else None
        roots, is_square = [], node.op == "multiply" and node.args[0] is node.args[1]
        operation = get_operation(node.op)
        if operation.is_inequality:
            roots = [form.root] if form else _solve_quadratic(polynomial or [])
        elif form is not None:
            forms[node] = form
        elif not operation.is_regular_at_zero or is_square:
            operands = node.args[1:] if node.op == "divide" else node.args
            roots = [forms[arg].root for arg in operands if arg in forms]
            if node.op in ("sqrt", "absolute") and not _is_positive_sum(node.args[0]):
                roots += _solve_quadratic(polynomials.get(node.args[0], []))
        if operation.is_inequality and not roots and len(varying) == 1:
            level = node.args[varying[0] is node.args[0]]
            roots = _solve_equation(varying[0], level, forms, dependents)
        if (is_square or node.op == "absolute") and _is_monotonic(node.args[0], forms, dependents):
            nonlinear_peaks += _solve_equation(node.args[0], ZERO, forms, dependents)
        if node.op == "exp":
            nonlinear_peaks += _find_nonlinear_peaks(node.args[0], forms, dependents)
        if polynomial is not None and not operation.is_inequality:
            polynomials[node] = polynomial
            is_sum = len(varying) == 2 and node.op != "multiply"
            if len(polynomial) == 3 and (is_sum or not quadratic_sums.isdisjoint(varying)):
                quadratic_sums.add(node)
        if node.op == "exp" and node.args[0] in quadratic_sums:
            is_peak.setdefault(_compute_vertex(polynomials[node.args[0]]), True)
        is_peak |= {root: is_square and is_peak.get(root, True) for root in roots}
    is_peak = is_peak | {root: True for root in nonlinear_peaks if root not in is_peak}
    # A root that varies along the axis of an inner sum is not a breakpoint of formula.
    roots = [root for root in is_peak if root.axes <= formula.axes]
    return [stop_gradient(root) if detach_peaks and is_peak[root] else root for root in roots]


def _is_positive_sum(node: Expression) -> bool:
    """Return whether `node` is a positive constant plus a square, as in arcsinh, and so has no real root."""
    if node.op != "add":
        return False
    constant, square = sorted(node.args, key=lambda arg: arg.op != "constant")
    is_square = square.op == "multiply" and square.args[0] is square.args[1]
    return is_square and constant.op == "constant" and constant.payload > 0


def _is_monotonic(
    node: Expression, forms: dict[Expression, _LinearForm], dependents: set[Expression]
) -> bool:
    """Return whether `node` is a nonlinear chain of operations that each have one varying operand."""
    if node in forms:
        return False
    while node not in forms and len(varying := [arg for arg in node.args if arg in dependents]) == 1:
        (node,) = varying
    return node in forms


def _find_nonlinear_peaks(
    exponent: Expression, forms: dict[Expression, _LinearForm], dependents: set[Expression]
) -> list[Expression]:
    """Find the zeros of the nonlinear h in each term h² or |h| of `exponent`, such as ln x - mu."""

    def is_even(node: Expression) -> bool:
        return node.op == "absolute" or (node.op == "multiply" and node.args[0] is node.args[1])

    def get_terms(node: Expression) -> Sequence[Expression]:
        if node not in dependents or is_even(node) or not get_operation(node.op).is_arithmetic:
            return ()
        return node.args[:1] if node.op == "divide" else node.args

    operands = [n.args[0] for n in sort_nodes_topologically([exponent], operands=get_terms) if is_even(n)]
    nonlinear = [h for h in operands if h in dependents and h not in forms]
    return [root for h in nonlinear for root in _solve_equation(h, ZERO, forms, dependents)]


def _solve_equation(
    node: Expression, level: Expression, forms: dict[Expression, _LinearForm], dependents: set[Expression]
) -> list[Expression]:
    """Solve node = level by inverting one operation at a time, down to a linear form. Roots may be NaN."""
    roots, stack = [], [(node, level)]
    for _ in range(_MAX_INVERSIONS):
        if not stack:
            break
        node, level = stack.pop()
        if level.op == "constant" and not math.isfinite(level.payload):
            continue
        if form := forms.get(node):
            roots.append(form.root + level / form.slope)
        else:
            stack += _invert_operation(node, level, dependents)
    return roots


def _invert_operation(
    node: Expression, level: Expression, dependents: set[Expression]
) -> list[tuple[Expression, Expression]]:
    """Return each (operand, value) at which `node` equals `level`; none if `node` cannot be inverted."""
    a, b = node.args[0], node.args[-1]
    if node.op in _INVERSES:
        return [(a, _INVERSES[node.op](level))]
    if node.op == "absolute" or (node.op == "multiply" and a is b):
        magnitude = level if node.op == "absolute" else sqrt(level)
        return [(a, ZERO)] if level is ZERO else [(a, magnitude), (a, -magnitude)]
    if level is ZERO and node.op in ("multiply", "divide"):
        return [(arg, ZERO) for arg in node.args[: 1 + (node.op == "multiply")] if arg in dependents]
    if (a in dependents) == (b in dependents):
        return []
    operand, other = (a, b) if a in dependents else (b, a)
    match node.op, operand is a:
        case "add", _:
            return [(operand, level - other)]
        case "subtract", is_first:
            return [(operand, other + level if is_first else other - level)]
        case "multiply", _:
            return [(operand, level / other)]
        case "divide", is_first:
            return [(operand, other * level if is_first else other / level)]
        case "power", is_first:
            return [(operand, level ** (1 / other) if is_first else log(level) / log(other))]
    return []


def _derive_polynomial(node: Expression, polynomials: dict[Expression, Polynomial]) -> Polynomial | None:
    """Express `node`, or the difference of an inequality's operands, as a polynomial of degree at most 2."""
    a, b = (polynomials.get(arg, [arg]) for arg in (node.args[0], node.args[-1]))
    if node.op == "negative":
        return [-c for c in a]
    if node.op == "divide" and len(b) == 1:
        return [c if c is ZERO else c / b[0] for c in a]
    if node.op == "multiply" and len(a) + len(b) <= 4:
        product = [ZERO] * (len(a) + len(b) - 1)
        for (i, c), (j, d) in itertools.product(enumerate(a), enumerate(b)):
            product[i + j] += ZERO if c is ZERO or d is ZERO else c * d
        return product
    if node.op not in ("add", "subtract") and not get_operation(node.op).is_inequality:
        return None
    return [c + d if node.op == "add" else c - d for c, d in itertools.zip_longest(a, b, fillvalue=ZERO)]


def _compute_vertex(polynomial: Polynomial) -> Expression:
    return -0.5 * polynomial[1] / polynomial[2]


def _solve_quadratic(polynomial: Polynomial) -> list[Expression]:
    """Return both roots, which evaluate to NaN if they are complex, or no roots for another degree."""
    if len(polynomial) != 3:
        return []
    vertex = _compute_vertex(polynomial)
    half_width = sqrt(vertex * vertex - polynomial[0] / polynomial[2])
    return [vertex - half_width, vertex + half_width]


def _derive_linear_form(node: Expression, forms: dict[Expression, _LinearForm]) -> _LinearForm | None:
    """Express `node`, or the difference of an inequality's operands, as a linear form if it is one."""
    left, right = node.args[0], node.args[-1]
    a, b = forms.get(left), forms.get(right)
    if node.op == "negative" and a:
        return _LinearForm(-a.slope, a.root)
    if node.op == "multiply" and not (a and b):
        return _LinearForm(a.slope * right, a.root) if a else b and _LinearForm(left * b.slope, b.root)
    if node.op == "divide" and a and not b:
        return _LinearForm(a.slope / right, a.root)
    if node.op not in ("add", "subtract") and not get_operation(node.op).is_inequality:
        return None
    sign = 1 if node.op == "add" else -1
    if a and b:
        slope = a.slope + sign * b.slope
        return _LinearForm(slope, (a.slope * a.root + sign * b.slope * b.root) / slope)
    form, offset = (a, right) if a else (b, left)
    if form is None:
        return None
    root = form.root if offset is ZERO else form.root + (-sign * offset) / form.slope
    return _LinearForm(form.slope if a else sign * form.slope, root)


def clip_point(point: Expression, low: Argument, high: Argument) -> Expression:
    """Clip `point` to [low, high], mapping NaN to `low`."""
    return where(point > low, where(point < high, point, high), low)


def stack_rows(points: Sequence[Expression], row_index: Column) -> Expression:
    """Build the table whose row k, as numbered by `row_index`, is `points[k]`."""
    table = points[0]
    for index, point in enumerate(points[1:], start=1):
        table = where(row_index == index, point, table)
    return table
