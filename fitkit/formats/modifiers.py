"""What both writers need to know about a modifier."""

import math
import re
from typing import Any

from fitkit.errors import InputError
from fitkit.formats.constraint_terms import ConstraintTerms, Term
from fitkit.graph import Parameter
from fitkit.pdfs import Sample


def build_modifier_error(format_name: str, modifier: Any, condition: str = "") -> InputError:
    if interpolation := get_interpolation(modifier):
        condition = condition or f"with the interpolation {interpolation!r}"
    return InputError(
        f"{format_name} cannot express the {type(modifier).__name__} of {modifier.parameter!s:.100} "
        f"{condition}".rstrip()
        + ". Use another format, or fk.save."
    )


def get_interpolation(modifier: Any) -> str:
    """Return the interpolation, if there is one. A symmetric lnN is the exponential interpolation."""
    interpolation: str = getattr(modifier, "interpolation", "")
    is_exponential = interpolation == "lnN" and math.isclose(modifier.down * modifier.up, 1, rel_tol=1e-14)
    return "code1" if is_exponential else interpolation


def validate_floor(sample: Sample) -> None:
    """Raise `InputError` unless `sample` is clipped as in pyhf, which is not at all, or as in ROOT."""
    if sample.floor is not None and (sample.floor != 0 or sample.nominal.min() < 0):
        raise InputError(f"Neither format can express floor={sample.floor} for these contents. Use fk.save.")


def get_parameter(format_name: str, modifier: Any) -> Parameter:
    if not isinstance(modifier.parameter, Parameter):
        raise build_modifier_error(format_name, modifier, "as a formula")
    return modifier.parameter


def list_bin_parameters(
    format_name: str, modifier: Any, constraints: ConstraintTerms
) -> tuple[str, list[Parameter], list[Term | None], str | None]:
    """Return the name of a per-bin modifier, its parameters, their terms, and the kind of those terms."""
    parameters = list(modifier.scalars)
    if not all(isinstance(parameter, Parameter) for parameter in parameters):
        raise build_modifier_error(format_name, modifier, "as a formula")
    terms = list(map(constraints.pop_term, parameters))
    kinds = {term.kind for term in terms if term is not None}
    if len(kinds) > 1 or "lognormal" in kinds:
        raise build_modifier_error(format_name, modifier, f"with constraints of the kinds {sorted(kinds)}")
    return (
        re.sub(r"(?:\[\d+\]|_bin(?:_\d+)+)$", "", parameters[0].name),
        parameters,
        terms,
        next(iter(kinds), None),
    )
