"""HS3 distributions without observables, which are constraints."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from fitkit.costs import Constraint, CostFunction, PoissonConstraint
from fitkit.errors import InputError
from fitkit.formats.declarations import validate_length
from fitkit.formats.hs3.namespace import Reference, Scope, call_builder
from fitkit.formats.sources import select_by_name
from fitkit.graph import Expression, convert_to_expression
from fitkit.graph.functions import log
from fitkit.graph.parameter import collect_parameters


def add_named_constraint(scope: Scope, name: str) -> None:
    """Add the distribution `name` to the constraints of the document, unless it is one already."""
    namespace = scope.namespace
    if name not in namespace.named_constraints:
        entry: Mapping[str, Any] = select_by_name(namespace.distributions, name, "distribution")
        with namespace.enter_definition(name):
            namespace.named_constraints[name] = call_builder(_BUILDERS, entry, scope)


def _is_constant(value: Expression) -> bool:
    return all(parameter.fixed for parameter in collect_parameters(value))


def _get_constant(scope: Scope, reference: Reference) -> float:
    if not _is_constant(value := scope.resolve_value(reference)):
        raise InputError(f"A constraint in which {reference!r:.60} floats is unsupported. Make it constant.")
    return float(value.value)


def _is_measured(scope: Scope, x: Reference, other: Reference) -> bool:
    """Return whether `x`, rather than `other`, is the auxiliary measurement of a constraint."""

    def rank_reference(reference: Reference) -> tuple[bool, ...]:
        value = scope.resolve_value(reference)
        return (
            not collect_parameters(value),
            _is_constant(value),
            reference in scope.namespace.global_observables,
        )

    return rank_reference(x) >= rank_reference(other)


def _build_gaussian(scope: Scope, x: Reference, mean: Reference, sigma: Reference) -> CostFunction:
    measured, quantity = (x, mean) if _is_measured(scope, x, mean) else (mean, x)
    if not _is_constant(scope.resolve_value(measured)):
        return Constraint(scope.resolve_value(x) - scope.resolve_value(mean), 0, _get_constant(scope, sigma))
    return Constraint(
        scope.resolve_value(quantity), _get_constant(scope, measured), _get_constant(scope, sigma)
    )


def _build_multivariate(
    scope: Scope, x: list[Reference], mean: list[Reference], covariances: list[list[float]]
) -> CostFunction:
    validate_length(mean, len(x), "'mean'")
    measured, quantities = (x, mean) if not x or _is_measured(scope, x[0], mean[0]) else (mean, x)
    means = [_get_constant(scope, reference) for reference in measured]
    return Constraint(scope.resolve_values(quantities), means, covariance=covariances)


def _build_log_normal(scope: Scope, x: Reference, mu: Reference, sigma: Reference) -> CostFunction:
    width = abs(_get_constant(scope, sigma))
    if _is_measured(scope, x, mu):
        measured = _get_constant(scope, x)
        return Constraint(scope.resolve_value(mu), math.log(measured) if measured > 0 else math.nan, width)
    # The factor 1 / x of the density shifts its maximum in ln x by -sigma².
    return Constraint(log(scope.resolve_value(x)), _get_constant(scope, mu) - width * width, width)


def _build_poisson(scope: Scope, x: Reference, mean: Reference, integer: bool = True) -> CostFunction:
    count = _get_constant(scope, x)
    return PoissonConstraint(scope.resolve_value(mean), count // 1 if integer else count)


def _build_gamma(
    scope: Scope, x: Reference, gamma: Reference, beta: Reference, mu: Reference
) -> CostFunction:
    shape, scale, location = (_get_constant(scope, reference) for reference in (gamma, beta, mu))
    return PoissonConstraint((scope.resolve_value(x) - location) / convert_to_expression(scale), shape - 1)


def _build_uniform(scope: Scope, x: list[str] | str) -> None:
    """A uniform prior adds a constant to the cost."""


def _build_product(scope: Scope, factors: list[str]) -> None:
    for name in factors:
        add_named_constraint(scope, name)


_BUILDERS: Mapping[str, Callable[..., CostFunction | None]] = frozendict(
    gaussian_dist=_build_gaussian,
    normal_dist=_build_gaussian,
    multivariate_normal_dist=_build_multivariate,
    lognormal_dist=_build_log_normal,
    poisson_dist=_build_poisson,
    gamma_dist=_build_gamma,
    uniform_dist=_build_uniform,
    product_dist=_build_product,
)
