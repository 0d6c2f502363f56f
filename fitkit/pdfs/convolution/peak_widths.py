"""The positions and widths of the peaks in a formula, derived from its terms such as (x - mean) / sigma."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fitkit.graph import Expression
from fitkit.graph.expression import ONE, ZERO, apply, sort_nodes_topologically
from fitkit.graph.functions import sqrt, where
from fitkit.graph.logarithms import split_exponent
from fitkit.graph.operations import get_operation
from fitkit.graph.parameter import collect_parameters
from fitkit.graph.saturation import remove_cancellation
from fitkit.graph.substitution import substitute_nodes
from fitkit.pdfs.convolution.factors import X_TRUE

#: A larger expansion is not carried out, since that of a product of sums grows exponentially.
_MAX_TERMS = 128
#: In standard deviations. Beyond it, a Gaussian is below the rounding error of its peak.
_CORE_RADIUS = 9


class Peak(NamedTuple):
    """A peak at the root of `shift` = ±X_TRUE + c. The `width` of a Gaussian is its standard deviation."""

    shift: Expression
    width: Expression

    def build_position(self) -> Expression:
        return -collect_shifts(self.shift)[self.shift] * substitute_nodes(self.shift, {X_TRUE: ZERO})


class ConfinedTerm(NamedTuple):
    """A summand in `X_TRUE` that vanishes away from each of `peaks`."""

    formula: Expression
    peaks: tuple[Peak, ...]


class _Monomial(NamedTuple):
    """coefficient · shift ** degree"""

    shift: Expression
    coefficient: Expression
    degree: int


def collect_shifts(formula: Expression) -> dict[Expression, int]:
    """Return the slope of each subexpression ±X_TRUE + c of `formula`, where c is outside any inner sum."""
    slopes: dict[Expression, int] = {X_TRUE: 1}
    dependents: set[Expression] = {X_TRUE}
    for node in sort_nodes_topologically([formula]):
        if not (varying := [arg for arg in node.args if arg in dependents]):
            continue
        dependents.add(node)
        is_shift = node.op in ("add", "subtract", "negative") and len(varying) == 1 and varying[0] in slopes
        if is_shift and node.axes <= formula.axes:
            is_negated = node.op != "add" and varying[0] is node.args[-1]
            slopes[node] = -slopes[varying[0]] if is_negated else slopes[varying[0]]
    return slopes


def split_confined_terms(formula: Expression) -> list[ConfinedTerm]:
    """Expand `formula` into a sum, as far as that separates the peaks whose widths depend on parameters."""
    summands: dict[Expression, list[Expression]] = {}
    collect_peaks = functools.cache(_collect_confining_peaks)
    for node in sort_nodes_topologically([formula], operands=_get_linear_operands):
        operands = _get_linear_operands(node)
        choices = [summands[arg] if arg in set(operands) else [arg] for arg in node.args]
        is_sum = bool(operands) and node.op in ("add", "subtract")
        term_count = sum(map(len, choices)) if is_sum else math.prod(map(len, choices))
        if not 1 < term_count <= _MAX_TERMS:
            summands[node] = [node]
        elif is_sum:
            terms = choices[0] + [term if node.op == "add" else -term for term in choices[1]]
            summands[node] = terms if any(map(collect_peaks, terms)) else [node]
        else:
            summands[node] = [apply(node.op, *args) for args in itertools.product(*choices)]
    groups: dict[tuple[Peak, ...], Expression] = {}
    for term in summands[formula]:
        groups[collect_peaks(term)] = groups.get(collect_peaks(term), ZERO) + term
    return [ConfinedTerm(term, peaks) for peaks, term in groups.items()]


def build_core_bounds(formula: Expression) -> list[Expression]:
    """Return the points at `_CORE_RADIUS` widths on either side of each peak of the terms of `formula`."""
    peaks = dict.fromkeys(peak for term in split_confined_terms(formula) for peak in term.peaks)
    return [peak.build_position() + sign * _CORE_RADIUS * peak.width for peak in peaks for sign in (-1, 1)]


def _get_linear_operands(node: Expression) -> Sequence[Expression]:
    """Return the operands that `node` sums or is linear in, unless they nearly cancel, as in 1 - exp(-x²)."""
    if node.op in ("add", "subtract", "negative", "multiply"):
        return node.args if remove_cancellation(node) is node else ()
    if get_operation(node.op).is_select and any(branch is ZERO for branch in node.args[1:]):
        return node.args[1:]
    return node.args[:1] if node.op == "divide" else ()


def _collect_confining_peaks(formula: Expression) -> tuple[Peak, ...]:
    """Return the peaks with a Gaussian core of variable width, away from which all of `formula` vanishes.

    That excludes a peak in one term of a sum, whose exponent has no derivatives, and an error function.
    """
    if (exponent := _find_quadratic_exponent(formula)) is None:
        return ()
    sum_scales = {node: ZERO for node in sort_nodes_topologically([exponent]) if node.op == "frozen"}
    arguments = [node.args[0] for node in sort_nodes_topologically([formula]) if node.op == "erfc"]
    step_shifts = {peak.shift for argument in arguments for peak in _collect_peaks(argument)}
    peaks = _collect_peaks(substitute_nodes(exponent, sum_scales))
    return tuple(peak for peak in peaks if peak.shift not in step_shifts and collect_parameters(peak.width))


def _collect_peaks(formula: Expression) -> list[Peak]:
    """Return a peak for each maximal subexpression of `formula` that scales a shift or its square."""
    monomials = {shift: _Monomial(shift, ONE, 1) for shift in collect_shifts(formula)}
    dependents: set[Expression] = {X_TRUE}
    operands: list[_Monomial] = []
    for node in sort_nodes_topologically([formula]):
        if not (varying := [arg for arg in node.args if arg in dependents]):
            continue
        dependents.add(node)
        factors = [monomials[arg] for arg in varying if arg in monomials]
        is_candidate = len(factors) == len(varying) and node.axes <= formula.axes
        if is_candidate and (monomial := _combine_monomials(node, factors, dependents)):
            monomials.setdefault(node, monomial)
        else:
            operands += factors
    if formula in monomials:
        operands.append(monomials[formula])
    return [
        Peak(shift, 1 / (abs(coefficient) if degree == 1 else sqrt(2 * abs(coefficient))))
        for shift, coefficient, degree in dict.fromkeys(operands)
        if degree == 2 or coefficient is not ONE
    ]


def _combine_monomials(
    node: Expression, factors: Sequence[_Monomial], dependents: set[Expression]
) -> _Monomial | None:
    """Return `node` as a monomial of degree 1 or 2, given the monomials `factors` among its operands."""
    first, last = factors[0], factors[-1]
    if node.op == "negative":
        return first
    if node.op == "multiply" and len(factors) == 2:
        is_square = first.shift is last.shift and first.degree == last.degree == 1
        return _Monomial(first.shift, first.coefficient * last.coefficient, 2) if is_square else None
    if node.op == "multiply":
        return first._replace(coefficient=first.coefficient * node.args[node.args[0] in dependents])
    if node.op == "divide" and node.args[1] not in dependents:
        return first._replace(coefficient=first.coefficient / node.args[1])
    return None


def estimate_product_mode(fixed: Expression, shifted: Expression, x: Expression) -> Expression | None:
    """Estimate the u that maximises fixed(u) · shifted(x - u), or return None unless both have light tails.

    Far in a tail of the convolution, this maximum is many widths away from the peaks of both factors. The
    estimate is exact for two Gaussians.
    """
    if not (first := _find_widest_light_peak(fixed)) or not (second := _find_widest_light_peak(shifted)):
        return None
    (start, fixed_width), (offset, shifted_width) = first, second
    mode = start + (x - offset - start) / (1 + (shifted_width / fixed_width) ** 2)
    return where(abs(mode) < math.inf, mode, 0, smooth=True)


@functools.lru_cache(maxsize=256)
def _find_quadratic_exponent(formula: Expression) -> Expression | None:
    """Return the exponent of `formula`, or None if it is tabulated or has no quadratic term in `X_TRUE`."""
    exponent = split_exponent(formula).exponent
    dependents: set[Expression] = {X_TRUE}
    for node in sort_nodes_topologically([exponent]):
        if not dependents.isdisjoint(node.args):
            if node.op == "take":
                return None
            dependents.add(node)
    is_quadratic = any(node.op == "multiply" and dependents.issuperset(node.args) for node in dependents)
    return exponent if is_quadratic else None


def _find_widest_light_peak(formula: Expression) -> tuple[Expression, Expression] | None:
    """Return the position and width of the widest peak in the exponent, if that has a quadratic term."""
    if (exponent := _find_quadratic_exponent(formula)) is None:
        return None
    widest: tuple[Expression, Expression] | None = None
    for peak in _collect_peaks(exponent):
        position, width = peak.build_position(), peak.width
        if widest is not None:
            is_wider = width > widest[1]
            position = where(is_wider, position, widest[0], smooth=True)
            width = where(is_wider, width, widest[1], smooth=True)
        widest = position, width
    return widest
