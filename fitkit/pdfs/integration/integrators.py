"""The `Integrator` protocol and its implementations: closed form, discrete sum and cubature."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from fitkit.engine import Evaluator
from fitkit.errors import DomainError, InputError
from fitkit.graph import Argument, Expression, Observable, convert_to_expression
from fitkit.graph.expression import ONE, ZERO, create_constant, create_node, sort_nodes_topologically
from fitkit.graph.functions import where
from fitkit.graph.logarithms import split_exponent
from fitkit.graph.tables import EVENTS, Axis, Column, Slot, sum_over
from fitkit.pdfs.integration.substitution import substitute_expression
lazy from fitkit.pdfs.integration.bin_integrals import RunningIntegral
lazy from fitkit.pdfs.integration.cubature import MAX_DIMENSIONS, Cubature, get_full_range_cubature
lazy from fitkit.pdfs.integration.factorisation import Factor, Factorisation
lazy from fitkit.pdfs.integration.segments import Box

type Bounds = tuple[tuple[Observable, Expression, Expression], ...]

#: The maximum count of variable multidimensional factors; above it, one cubature of the formula is faster.
_MAX_CUBATURES = 4
_MAX_SUMMANDS = 1_000_000


class Integrator(Protocol):
    """A method of integration, which may apply to only some of the observables."""

    def reduce_integral(self, integrand: Expression, bounds: Bounds) -> tuple[Expression, Bounds]:
        """Integrate over those `(x, low, high)` in `bounds` that the method supports.

        Returns the partial integral, and the bounds that remain for the next integrator.
        """


class ClosedFormIntegrator(NamedTuple):
    """The analytic `integral(low, high)` of a shape over `x`, which is None if it has none."""

    x: Observable
    integral: Callable[[Expression, Expression], Argument | None]

    def reduce_integral(self, integrand: Expression, bounds: Bounds) -> tuple[Expression, Bounds]:
        for x, low, high in bounds:
            if x is self.x and (integral := self.integral(low, high)) is not None:
                return convert_to_expression(integral), tuple(entry for entry in bounds if entry[0] is not x)
        return integrand, bounds


class DiscreteSumIntegrator(NamedTuple):
    """A sum over the integers in the range of each of `observables`."""

    observables: Collection[Observable]

    def reduce_integral(self, integrand: Expression, bounds: Bounds) -> tuple[Expression, Bounds]:
        for x, low, high in (entry for entry in bounds if entry[0] in self.observables):
            if not x.high - x.low <= _MAX_SUMMANDS:
                raise InputError(
                    f"The model is normalised by a sum over the integers in {x!r}, so that range must be "
                    f"finite and contain at most {_MAX_SUMMANDS} integers. Change low and high."
                )
            n = Column(
                x.name, Axis(f"sum over {x.name!r}"), np.arange(math.ceil(x.low), math.floor(x.high) + 1)
            )
            term = where((n >= low) & (n <= high), substitute_expression(integrand, {x: n}), 0, smooth=True)
            integrand = sum_over(n.axis, term)
        return integrand, tuple(entry for entry in bounds if entry[0] not in self.observables)


class CubatureIntegrator:
    """Adaptive cubature of the factorised integrand, with parameter-free integrals computed once."""

    def reduce_integral(self, integrand: Expression, bounds: Bounds) -> tuple[Expression, Bounds]:
        return _integrate_factors(integrand, bounds), ()


CUBATURE = CubatureIntegrator()


def integrate_formula(
    formula: Expression, box: Box, integrators: Sequence[Integrator] = (CUBATURE,)
) -> Expression:
    """Integrate `formula` over `box`. Each of `integrators` receives the bounds that still remain."""
    bounds = tuple(
        (x, convert_to_expression(low), convert_to_expression(high)) for x, (low, high) in box.items()
    )
    for integrator in integrators:
        if bounds:
            formula, bounds = integrator.reduce_integral(formula, bounds)
    return formula


def collect_event_integrals(formula: Expression, *grid_types: type[Axis]) -> list[Expression]:
    """Collect the per-event sums in `formula` that run over a `Cubature` or one of `grid_types`."""
    sums = (n for n in sort_nodes_topologically([formula]) if n.op == "sum" and n.axes == {EVENTS})
    return [n for n in sums if isinstance(n.payload, (Cubature, *grid_types))]


@functools.lru_cache(maxsize=256)
def _integrate_factors(formula: Expression, bounds: Bounds) -> Expression:
    variably_bounded = {x for x, low, high in bounds if low.op != "constant" or high.op != "constant"}
    if len(bounds) == 1 and variably_bounded:
        return _integrate_variable_interval(formula, *bounds[0])

    def is_variable(factor: Factor) -> bool:
        return factor.is_variable or bool(variably_bounded & factor.observables)

    def integrate_factor(factor: Factor) -> Expression:
        integrate = _build_cubature if is_variable(factor) else _compute_constant_integral
        return integrate(factor.formula, tuple(entry for entry in bounds if entry[0] in factor.observables))

    terms = Factorisation(formula, [x for x, _, _ in bounds]).collect_terms()
    distinct = {factor.formula: factor for _, factors in terms for factor in factors}.values()
    cubature_count = sum(len(factor.observables) > 1 and is_variable(factor) for factor in distinct)
    if cubature_count > _MAX_CUBATURES and len(bounds) <= MAX_DIMENSIONS:
        return _build_cubature(formula, bounds)
    try:
        integrals = {factor.formula: integrate_factor(factor) for factor in distinct}
    except DomainError:  # terms may diverge although their sum converges
        return _build_cubature(formula, bounds)
    total = ZERO
    for coefficient, factors in terms:
        covered = {x for factor in factors for x in factor.observables}
        widths = [high - low for x, low, high in bounds if x not in covered]
        if any(x not in covered and math.isinf(x.high - x.low) for x, _, _ in bounds):
            return _build_cubature(formula, bounds)  # a constant term diverges, unless others cancel it
        total += coefficient * math.prod([*widths, *(integrals[f.formula] for f in factors)], start=ONE)
    return total


def _integrate_variable_interval(
    formula: Expression, x: Observable, low: Expression, high: Expression
) -> Expression:
    """Use one `RunningIntegral` for all rows if only the bounds, and not `formula`, differ between them."""
    is_shared = not substitute_expression(formula, {x: Slot(x.name)}).axes and len(low.axes | high.axes) == 1
    if is_shared and math.isfinite(x.high - x.low):
        cubature = get_full_range_cubature(formula, x)
        if not cubature.directions[0].step_count:  # a template is split at its own bin edges instead
            return RunningIntegral(cubature, x, low, high).value
    return _build_cubature(formula, ((x, low, high),))


@functools.lru_cache(maxsize=256)
def _build_cubature(formula: Expression, bounds: Bounds) -> Expression:
    return Cubature(formula, {x: (low, high) for x, low, high in bounds}).integral


@functools.lru_cache(maxsize=512)
def _compute_constant_integral(formula: Expression, bounds: Bounds) -> Expression:
    integral = Cubature(formula, {x: (low, high) for x, low, high in bounds}).integral
    factor, exponent = Evaluator(split_exponent(integral))().tolist()
    if abs(exponent) < 30 or not factor:
        return create_constant(factor and factor * math.exp(exponent))
    return create_constant(factor) * create_node(
        "exp", (create_constant(exponent),)
    )  # unevaluated, since exp might overflow
