"""The parameter domain of a model, such as a positive width or a non-negative density."""

import functools
import math
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import attrs
import numpy as np

from fitkit.engine import Evaluator
from fitkit.errors import DomainError
from fitkit.graph import Argument, Array, Category, Expression, Observable, Parameter, convert_to_expression
from fitkit.graph.caching import identity_cache
from fitkit.graph.derivatives import compute_derivative
from fitkit.graph.expression import ONE, ZERO, sort_nodes_topologically
from fitkit.graph.functions import expm1, floor, where
from fitkit.graph.guards import guard_formula
from fitkit.graph.logarithms import build_stable_log, split_exponent
from fitkit.graph.parameter import At, collect_parameters, resolve_values
from fitkit.graph.tables import (
    EVENTS,
    Axis,
    Bindings,
    Column,
    collect_observables,
    reduce_max,
    reduce_max_all_axes,
    sum_over,
)
from fitkit.pdfs.integration import substitute_expression

_ARITHMETIC_OPERATIONS = ("parameter", "constant", "add", "subtract", "negative", "multiply", "divide")


class Bound(NamedTuple):
    """A requirement that is equivalent to a lower or upper limit on one parameter."""

    parameter: Parameter
    value: float
    is_lower: bool


@attrs.frozen(eq=False, slots=False)
class Requirement:
    """The inequality `margin > 0`, or `margin >= 0` if `strict` is False.

    Attributes
    ----------
    text : str
        The description of the inequality in error messages.
    tolerance : float or Expression
        The rounding error by which a non-strict `margin` may be negative.
    only_if : Expression, optional
        A cheap necessary condition for a violation.
    grid_values : Expression, optional
        If `margin` is a formula at probe points, its values on a grid, which scale the rounding tolerance.
    """

    margin: Expression = attrs.field(converter=convert_to_expression)
    text: str
    strict: bool = True
    tolerance: Argument = 0.0
    only_if: Expression | None = None
    grid_values: Expression | None = None

    @cached_property
    def violation(self) -> Expression:
        """Whether the inequality fails in any row."""
        return reduce_max(EVENTS, self.row_violation)

    @cached_property
    def row_violation(self) -> Expression:
        """Whether the inequality fails, for each event if `margin` depends on one."""
        sign = split_exponent(self.margin).factor
        if self.grid_values is not None:
            scale = abs(split_exponent(self.grid_values).factor)
            # NaN does not count as a violation: 0/0 at a bound of the range does not imply a negative sign.
            violation = sign < -1e-13 * reduce_max_all_axes(where(scale < math.inf, scale, 0))
        else:
            violation = ~(sign > 0 if self.strict else sign >= -convert_to_expression(self.tolerance))
        for axis in violation.axes - {EVENTS}:
            violation = reduce_max(axis, violation)
        return violation

    @cached_property
    def possible_violation(self) -> Expression:
        """The cheapest necessary condition for `violation`."""
        return self.violation if self.only_if is None else reduce_max_all_axes(self.only_if)

    @cached_property
    def bound(self) -> Bound | None:
        """The equivalent parameter limit, if `margin` is linear in a single parameter."""
        if self.margin.axes or self.only_if is not None or len(collect_parameters(self.margin)) != 1:
            return None
        (parameter,) = collect_parameters(self.margin)
        if any(node.op not in _ARITHMETIC_OPERATIONS for node in sort_nodes_topologically([self.margin])):
            return None
        slope = compute_derivative(self.margin, parameter)
        if slope.op != "constant" or not slope.payload:
            return None
        intercept = self.margin.evaluate(at={parameter: 0.0}) if self.margin.args else 0.0
        return Bound(parameter, 0.0 - intercept / slope.payload, slope.payload > 0)

    @cached_property
    def barrier(self) -> Expression:
        """The logarithmic barrier -ln(margin), summed over all rows of `margin`."""
        barrier = where(
            split_exponent(self.margin).factor > 0, -build_stable_log(self.margin), 0, smooth=True
        )
        for axis in sorted(barrier.axes, key=lambda axis: axis is EVENTS):
            barrier = sum_over(axis, barrier)
        return barrier

    def expand_over_range(
        self, observables: Sequence[Observable], discrete: Collection[Observable], is_open: bool = False
    ) -> Requirement:
        """Return the requirement on a probe grid over `observables`, instead of at the events."""
        referenced = set(collect_observables(self.margin) if EVENTS in self.margin.axes else ())
        if referenced.isdisjoint(observables):
            return self
        return self.substitute_observables(
            build_probe_grid([x for x in observables if x in referenced], discrete, is_open)
        )

    def substitute_observables(self, probes: Mapping[Observable, Expression]) -> Requirement:
        """Return the requirement with each observable in `probes` replaced by its value."""
        fields = attrs.asdict(self, recurse=False).items()
        changes: Any = {
            key: substitute_expression(value, probes)
            for key, value in fields
            if isinstance(value, Expression)
        }
        return attrs.evolve(self, **changes)

    def build_error(self, values: Mapping[Parameter, float]) -> DomainError:
        """Build the error for a violation at the parameter `values`."""
        state = ", ".join(f"{p.name} = {values.get(p, p.value):g}" for p in collect_parameters(self.margin))
        columns = ", ".join(repr(observable.name) for observable in collect_observables(self.margin))
        clauses = ([f"at {state}"] if state else []) + ([f"for some values of {columns}"] if columns else [])
        return DomainError(f"{self.text}, which fails {' '.join(clauses) or 'here'}. Choose other values.")


def positive(value: Argument, name: str) -> Requirement:
    """Require value > 0, in the `domain` method of a PDF.

    Parameters
    ----------
    value : float or Expression
        An argument of the PDF, or a formula in its arguments.
    name : str
        The name of `value` in error messages.

    Returns
    -------
    Requirement
        An inequality that fits respect. Evaluating the PDF where it fails raises `DomainError`.

    Examples
    --------
    >>> import fitkit as fk
    >>> class Ramp(fk.PDF):
    ...     x: fk.Observable
    ...     power: fk.Argument
    ...     def shape(self, x):
    ...         return x**self.power
    ...     def domain(self):
    ...         return [fk.positive(self.power + 1, "power + 1")]
    >>> round(float(Ramp(fk.Observable("x", 0, 1), 1).pdf(0.25)), 6)
    0.5
    """
    return Requirement(value, f"{_format_argument(value, name)} must be positive")


def not_negative(value: Argument, name: str) -> Requirement:
    """Require value >= 0, in the `domain` method of a PDF.

    Parameters
    ----------
    value : float or Expression
        An argument of the PDF, or a formula in its arguments.
    name : str
        The name of `value` in error messages.

    Returns
    -------
    Requirement
        An inequality that fits respect. Evaluating the PDF where it fails raises `DomainError`.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.not_negative(2 * fk.Parameter("a", 1), "rate").text
    'rate (2 * a) must not be negative'
    """
    return Requirement(value, f"{_format_argument(value, name)} must not be negative", strict=False)


def _format_argument(value: Argument, name: str) -> str:
    return f"{name} ({value})" if str(value) != name else name


def build_disjunction(conditions: Iterable[Expression]) -> Expression:
    """Build the logical OR of `conditions`, folding constants."""
    operands = [condition for condition in dict.fromkeys(conditions) if condition is not ZERO]
    return ONE if any(c is ONE for c in operands) else functools.reduce(operator.or_, operands or [ZERO])


def guard_by_requirements(formula: Expression, requirements: Sequence[Requirement]) -> Expression:
    """Return `formula` inside the domain. Outside it, the result is NaN and `evaluate` raises."""
    scalar = [r for r in requirements if EVENTS not in r.margin.axes]
    per_event = [r for r in requirements if EVENTS in r.margin.axes and EVENTS in formula.axes]

    def validate_values(at: At) -> None:
        parameters = collect_parameters(*(r.margin for r in scalar))
        DomainCheck(scalar, parameters, {})(resolve_values(parameters, at))

    violation = build_disjunction([*(r.violation for r in scalar), *(r.row_violation for r in per_event)])
    return guard_formula(formula, violation, validate_values)


def build_probe_grid(
    observables: Sequence[Observable], discrete: Collection[Observable], is_open: bool = False
) -> dict[Observable, Expression]:
    """Build a grid over the ranges of `observables`. With `is_open`, it excludes their bounds."""
    ranged = [x for x in observables if not isinstance(x, Category)]
    fractions = _get_unit_grid(len(ranged), is_open)
    points = {x: _map_to_range(x, fraction) for x, fraction in zip(ranged, fractions, strict=True)}
    grid = {x: floor(point + 0.5) if x in discrete else point for x, point in points.items()}
    return grid | {x: x.value_column for x in observables if isinstance(x, Category)}


def _map_to_range(x: Observable, fraction: Expression) -> Expression:
    """Map [0, 1] onto the range of `x`: linearly, or logarithmically up to 1e6 towards an infinite bound."""
    if math.isfinite(x.high - x.low):
        return x.low + (x.high - x.low) * fraction
    if math.isfinite(x.low):
        origin, offset = x.low, fraction
    elif math.isfinite(x.high):
        origin, offset = x.high, -fraction
    else:
        origin, offset = 0.0, 2 * fraction - 1
    exponent = 9 * math.log(10) * offset
    return origin + 1e-3 * (expm1(exponent) - expm1(-exponent))


@identity_cache
def _get_unit_grid(dimension_count: int, is_open: bool) -> list[Column]:
    """Return a grid on the unit cube. An open one is coarser: it is crossed with a second grid."""
    point_count = {1: 257, 2: 65, 3: 17, 4: 9}.get(dimension_count, 3)
    points = np.linspace(1e-6, 1 - 1e-6, point_count // 8 + 2) if is_open else np.linspace(0, 1, point_count)
    axis = Axis("probe points")
    return [Column("probe", axis, values.ravel()) for values in np.meshgrid(*[points] * dimension_count)]


class DomainCheck:
    """A callable that raises `DomainError` for parameter values that violate one of `requirements`.

    Requirements without `only_if` are checked first: where they fail, the others may not be computable.
    """

    def __init__(
        self, requirements: Sequence[Requirement], parameters: Sequence[Parameter], bindings: Bindings
    ) -> None:
        self._parameters, self._bindings = parameters, bindings
        self._direct = [r for r in requirements if r.only_if is None]
        self._guarded = [r for r in requirements if r.only_if is not None]

    def __call__(self, values: Array) -> None:
        flags = self._screening_evaluator(values) if self._direct or self._guarded else np.zeros(0)
        if not np.count_nonzero(flags):
            return
        self._raise_first_violation(self._direct, flags, values)
        if (flags[len(self._direct) :] > 0).any():
            self._raise_first_violation(self._guarded, self._violation_evaluator(values), values)

    @cached_property
    def _screening_evaluator(self) -> Evaluator:
        return Evaluator(
            [r.possible_violation for r in self._direct + self._guarded], self._parameters, self._bindings
        )

    @cached_property
    def _violation_evaluator(self) -> Evaluator:
        return Evaluator([r.violation for r in self._guarded], self._parameters, self._bindings)

    def _raise_first_violation(self, requirements: list[Requirement], flags: Array, values: Array) -> None:
        for requirement, flag in zip(requirements, flags, strict=False):
            if flag > 0:
                raise requirement.build_error(dict(zip(self._parameters, values, strict=True)))
