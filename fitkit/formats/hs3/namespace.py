"""The names of an HS3 document, resolved to parameters and expressions."""

import contextlib
import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from fitkit.costs import CostFunction
from fitkit.errors import InputError, build_unknown_name_error
from fitkit.formats.declarations import Declarations, validate_length, validate_unique_names
from fitkit.formats.formulae import CONSTANTS, parse_formula
from fitkit.formats.hs3.schema import Analysis, Document, Entries
from fitkit.formats.sources import decode_json, parse_number, prefix_errors, select_by_name
from fitkit.graph import Expression, Observable, convert_to_expression
from fitkit.graph.expression import ONE, ZERO
from fitkit.pdfs import NormSys
from fitkit.pdfs.histfactory.interpolation import ADDITIVE_INTERPOLATIONS, build_norm_response

#: The maximum length of a chain of functions and distributions that refer to each other.
MAX_REFERENCE_DEPTH = 32

#: The interpolation of a factor for each of ROOT's codes.
INTERPOLATIONS = frozendict({0: "code0", 1: "code1", 2: "code2", 4: "code4", 5: "code4"})

#: The JSON type of an argument: a name, a number, or a number in a string.
type Reference = str | float


def index_entries(entries: Entries, kind: str) -> dict[str, dict[str, Any]]:
    names = decode_json([entry.get("name") for entry in entries], list[str], f"the name of each {kind}")
    validate_unique_names(names, kind)
    return dict(zip(names, entries, strict=True))


def call_builder(builders: Mapping[str, Callable[..., Any]], entry: Mapping[str, Any], context: Any) -> Any:
    """Call the builder of the entry's type with `context` and the entry's keys, which it must declare."""
    if "type" not in entry:
        raise InputError("It has no 'type'. ROOT writes such an entry for a class that it cannot export.")
    if (entry_type := str(entry["type"])) not in builders:
        raise InputError(f"The type {entry_type!r:.60} is unsupported. Use one of {', '.join(builders)}.")
    keys = dict(list(inspect.signature(builders[entry_type]).parameters.items())[1:])
    if unknown := entry.keys() - keys.keys() - {"name", "type"}:
        raise InputError(f"The key {min(unknown)!r:.60} is unsupported. A {entry_type} takes {list(keys)}.")
    arguments = {}
    for key, declaration in keys.items():
        if key in entry:
            arguments[key] = decode_json(entry[key], declaration.annotation, f"the key {key!r}")
        elif declaration.default is declaration.empty:
            raise InputError(f"A {entry_type} needs the key {key!r}.")
    return builders[entry_type](context, **arguments)


class Namespace(Declarations):
    """The definitions of a document, and the parameters and constraints that all channels share."""

    def __init__(self, document: Document, analysis: Analysis) -> None:
        settings: dict[str, dict[str, Any]] = {}
        points = {point.name: point.parameters or [] for point in document.parameter_points}
        selected_points = [*points.get("default_values", next(iter(points.values()), []))]
        if analysis.init != "default_values":
            selected_points += select_by_name(points, analysis.init, "parameter point")
        for variable in selected_points:
            setting = settings.setdefault(variable.name, {})
            setting |= {"fixed": bool(variable.const)} | (
                {} if variable.value is None else {"value": variable.value}
            )
            if (variable.min, variable.max) != (None, None):
                setting["limits"] = (variable.min, variable.max)
        #: The names of the auxiliary measurements of constraints.
        self.global_observables: set[str] = set()
        domains = {domain.name: domain.axes for domain in document.domains}
        for name in ["default_domain"] * ("default_domain" in domains) + analysis.domains:
            for axis in select_by_name(domains, name, "domain"):
                settings.setdefault(axis.name, {})["limits"] = (axis.min, axis.max)
                self.global_observables |= {axis.name} if name.endswith("global_observables") else set()
        self.original_names = document.misc.fitkit.names
        self.clips_templates = document.misc.fitkit.clips_templates
        for name in settings.keys() & self.original_names.keys():
            settings[name]["name"] = self.original_names[name]
        super().__init__(settings)
        self.distributions = index_entries(document.distributions, "distribution")
        self.functions = index_entries(document.functions, "function")
        #: The constraints that the document defines as distributions, by name; None if it adds no term.
        self.named_constraints: dict[str, CostFunction | None] = {}
        self._chain: list[str] = []

    def get_original_name(self, name: str) -> str:
        return self.original_names.get(name, name)

    @contextlib.contextmanager
    def enter_definition(self, name: str) -> Iterator[None]:
        if name in self._chain:
            raise InputError(f"The definition of {name!r} refers to itself.")
        if len(self._chain) >= MAX_REFERENCE_DEPTH:
            raise InputError(
                f"The definitions are nested more than {MAX_REFERENCE_DEPTH} deep. Flatten them."
            )
        self._chain.append(name)
        try:
            with prefix_errors(repr(name)):
                yield
        finally:
            self._chain.pop()


class Scope:
    """Resolves names within one channel, in which the axes of its data are the observables."""

    def __init__(self, namespace: Namespace, observables: Mapping[str, Observable]) -> None:
        self.namespace, self.observables = namespace, observables
        self._values: dict[str, Expression] = dict(observables)

    def resolve_value(self, reference: Reference) -> Expression:
        if not isinstance(reference, str):
            return convert_to_expression(reference)
        if reference not in self._values:
            self._values[reference] = self._build_value(reference)
        return self._values[reference]

    def resolve_values(self, references: Sequence[Reference]) -> list[Expression]:
        return list(map(self.resolve_value, references))

    def _build_value(self, name: str) -> Expression:
        namespace = self.namespace
        if name in namespace.functions:
            with namespace.enter_definition(name):
                return convert_to_expression(
                    call_builder(_FUNCTION_BUILDERS, namespace.functions[name], self)
                )
        if name in namespace.distributions:
            raise InputError(f"The distribution {name!r} is used as a function, which is unsupported.")
        if name in namespace.settings or name in namespace.parameters:
            return namespace.declare_parameter(name, None)
        if name in CONSTANTS or re.match(r"[-+.\d]", name):
            return convert_to_expression(
                CONSTANTS[name] if name in CONSTANTS else parse_number(name, "An argument")
            )
        known_names = [*self.observables, *namespace.settings, *namespace.functions]
        raise build_unknown_name_error("variable or function", name, "The file", known_names)


def _build_formula(scope: Scope, expression: str) -> Expression:
    return parse_formula(expression, scope.resolve_value)


def _build_product(scope: Scope, factors: list[Reference]) -> Expression:
    return math.prod(scope.resolve_values(factors), start=ONE)


def _build_sum(scope: Scope, summands: list[Reference]) -> Expression:
    return sum(scope.resolve_values(summands), ZERO)


def build_polynomial(scope: Scope, x: Reference, coefficients: list[Reference]) -> Expression:
    total, variable = ZERO, scope.resolve_value(x)
    for coefficient in reversed(scope.resolve_values(coefficients)):
        total = total * variable + coefficient
    return total


def build_weighted_sum(scope: Scope, samples: list[Reference], coefficients: list[Reference]) -> Expression:
    terms, weights = scope.resolve_values(samples), scope.resolve_values(coefficients)
    if len(weights) == len(terms) - 1:
        weights.append(1 - sum(weights, ZERO))
    if len(weights) != len(terms):
        raise InputError(f"It has {len(terms)} samples, but {len(coefficients)} coefficients.")
    return sum((weight * term for weight, term in zip(weights, terms, strict=True)), ZERO)


def _build_interpolation(
    scope: Scope, vars: list[Reference], nom: float, low: list[float], high: list[float],
    interpolationCodes: list[Literal[0, 1, 2, 4, 5]] | None = None,
) -> Expression:  # fmt: skip
    """Build ROOT's FlexibleInterpVar, whose additive codes add multiples of `nom` to the running product."""
    codes = [0] * len(vars) if interpolationCodes is None else interpolationCodes
    for key, values in (("low", low), ("high", high), ("interpolationCodes", codes)):
        validate_length(values, len(vars), repr(key))
    if not nom > 0:
        raise InputError(f"'nom' must be positive, not {nom:g}.")
    total = ONE
    for alpha, down, up, code in zip(scope.resolve_values(vars), low, high, codes, strict=True):
        variation = NormSys(alpha, down / nom, up / nom, INTERPOLATIONS[code])
        factor = build_norm_response(alpha, variation.down, variation.up, variation.interpolation)
        total = total + factor - 1 if variation.interpolation in ADDITIVE_INTERPOLATIONS else total * factor
    return nom * total


_FUNCTION_BUILDERS: Mapping[str, Callable[..., Expression]] = frozendict(
    generic_function=_build_formula,
    product=_build_product,
    sum=_build_sum,
    polynomial=build_polynomial,
    weighted_sum=build_weighted_sum,
    interpolation0d=_build_interpolation,
)
