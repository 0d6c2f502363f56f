"""Formulae that are defined only inside a parameter domain."""

import math
import weakref
from collections.abc import Callable

from fitkit.graph.expression import Expression, sort_nodes_topologically
from fitkit.graph.functions import where
from fitkit.graph.parameter import At, ByName, collect_parameters, resolve_values

_validators: weakref.WeakKeyDictionary[Expression, Callable[[At], None]] = weakref.WeakKeyDictionary()


def guard_formula(formula: Expression, violation: Expression, validate: Callable[[At], None]) -> Expression:
    """Return `formula`, or NaN where `violation` holds. `validate(at)` raises the error with the cause."""
    guarded = where(violation, math.nan, formula, smooth=True)
    if violation.op != "constant":
        _validators[guarded] = validate
    return guarded


def validate_guards(expression: Expression, at: At) -> None:
    """Raise the `DomainError` of the first guard in `expression` that fails at the values `at`."""
    parameters = collect_parameters(expression)
    values = ByName(zip((p.name for p in parameters), resolve_values(parameters, at).tolist(), strict=True))
    for node in sort_nodes_topologically([expression]):
        if node in _validators:
            _validators[node](values)
