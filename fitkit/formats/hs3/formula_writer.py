"""Expressions as the variables and functions of an HS3 document."""

import math
import re
from typing import Any

import numpy as np

from fitkit.errors import InputError
from fitkit.graph import Expression, Observable, Parameter, convert_to_expression
from fitkit.graph.expression import sort_nodes_topologically

#: A longer or deeper formula is split into functions, since shared operands would repeat exponentially.
#: The limits are high because ROOT evaluates a function even in an inactive branch, where it may be NaN.
_MAX_TEXT_LENGTH, _MAX_TEXT_DEPTH = 20_000, 45
_CALLS = ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "erf", "erfc", "floor")
#: The C++ text of each operation. Comparisons become doubles, which avoids integer division.
_TEMPLATES = frozendict(
    {op: op + "({0})" for op in _CALLS},
    add="({0}+{1})", subtract="({0}-{1})", multiply="({0}*{1})", divide="({0}/{1})", negative="(-{0})",
    absolute="abs({0})", power="pow({0},{1})", arctan2="atan2({0},{1})", gammaln="lgamma({0})",
    floor_divide="floor({0}/{1})", less="({0}<{1}?1.0:0.0)", less_equal="({0}<={1}?1.0:0.0)",
    equal="({0}=={1}?1.0:0.0)", logical_and="({0}&&{1}?1.0:0.0)", logical_or="({0}||{1}?1.0:0.0)",
    logical_not="({0}?0.0:1.0)", where="({0}?{1}:{2})", splice="({0}?{1}:{2})", frozen="{0}",
    known_exp="{1}", known_slope="{0}",
    erfcx="(exp({0}*{0})*erfc({0}))", erfcx_positive="(exp({0}*{0})*erfc({0}))",
)  # fmt: skip
#: Names to which formulae give another meaning.
_RESERVED_NAMES = (*_CALLS, "abs", "pow", "atan2", "lgamma", "true", "false")


def _format_number(value: float) -> str:
    if math.isnan(value):
        return "(0.0/0.0)"
    return (
        f"({math.copysign(1, value)}/0.0)"
        if math.isinf(value)
        else f"({value!r})"
        if value < 0
        else repr(value)
    )


def _expand_faddeeva(x: Any, y: Any) -> Any:
    """Write w(x + iy) for y > 0 in elementary functions, since ROOT cannot import a call of TMath::Voigt.

    This is the trapezoidal rule for its integral, plus the pole's residue. The error is exp(-π² / step²).
    """
    step, z = 0.5, x + 1j * y
    series = sum(math.exp(-((n * step) ** 2)) / (z - n * step) for n in range(-12, 13))
    residue = 2 * np.exp(-z * z) / (1 - np.exp(-2j * math.pi / step * z))
    return 1j * step / math.pi * series + np.where(y < math.pi / step, residue, 0)


class FormulaWriter:
    """Gives each object a unique identifier, and collects the entries that define expressions."""

    def __init__(self) -> None:
        self.functions: list[dict[str, Any]] = []
        #: The entries of the default parameter point and of the default domain.
        self.values: list[dict[str, Any]] = []
        self.ranges: list[dict[str, Any]] = []
        self.original_names: dict[str, str] = {}
        self._names: dict[Expression, str] = {}
        self._used_names = set(_RESERVED_NAMES)
        self._suffixes: dict[str, int] = {}

    def reserve_name(self, name: str) -> str:
        """Return an unused identifier that resembles `name`."""
        stem = re.sub(r"\W+", "_", re.sub(r"\[(\d+)\]$", r"_bin_\1", name), flags=re.ASCII)
        identifier = stem = stem if re.match("[A-Za-z]", stem) else f"v_{stem}"
        while identifier in self._used_names:
            self._suffixes[stem] = self._suffixes.get(stem, 1) + 1
            identifier = f"{stem}_{self._suffixes[stem]}"
        self._used_names.add(identifier)
        return identifier

    def encode_name(self, name: str) -> str:
        """Reserve an identifier, and record `name` if the two differ."""
        if (identifier := self.reserve_name(name)) != name:
            self.original_names[identifier] = name
        return identifier

    def define_variable(self, variable: Parameter | Observable) -> str:
        if variable not in self._names:
            name = self._names[variable] = self.encode_name(variable.name)
            bounds = variable.bounds if isinstance(variable, Parameter) else variable.range
            self.ranges.append({"name": name, **format_range(*bounds)})
            if isinstance(variable, Parameter):
                value = {"name": name, "value": variable.value, **format_range(*bounds)}
                self.values.append(value | ({"const": True} if variable.fixed else {}))
        return self._names[variable]

    def define_constant(self, name: str, value: float, low: float = -math.inf) -> str:
        """Define the auxiliary measurement of a constraint."""
        self.values.append({"name": (name := self.reserve_name(name)), "value": value, "const": True})
        self.ranges.append({"name": name, **format_range(low, math.inf)})
        return name

    def write_argument(self, argument: Any) -> Any:
        """Return the number or name that refers to `argument`, or a list of them."""
        if not isinstance(argument, Expression) and hasattr(argument, "__len__"):
            return list(map(self.write_argument, argument))
        value = convert_to_expression(argument)
        if value.op == "constant":
            return value.payload
        if isinstance(value, Parameter | Observable):
            return self.define_variable(value)
        return self._names.get(value) or self._define_function(value, self.format_formula(value))

    def _define_function(self, value: Expression, text: str) -> str:
        name = self._names[value] = self.reserve_name("function")
        self.functions.append({"name": name, "type": "generic_function", "expression": text})
        return name

    def format_formula(self, root: Expression) -> str:
        texts: dict[Expression, tuple[str, int]] = {}
        for node in sort_nodes_topologically([root]):
            operands = [texts[operand][0] for operand in node.args]
            depth = 1 + max((texts[operand][1] for operand in node.args), default=0)
            text = self._names.get(node) or self._format_node(node, operands, root)
            if (
                node is not root
                and node not in self._names
                and (len(text) > _MAX_TEXT_LENGTH or depth > _MAX_TEXT_DEPTH)
            ):
                text = self._define_function(node, text)
            texts[node] = text, 0 if node in self._names else depth
        return texts[root][0]

    def _format_node(self, node: Expression, operands: list[str], root: Expression) -> str:
        if node.op == "constant":
            return _format_number(node.payload)
        if isinstance(node, Parameter | Observable):
            return self.define_variable(node)
        if node.op == "polynomial":
            terms = (f"{_format_number(c)}*pow({operands[0]},{k})" for k, c in enumerate(node.payload) if c)
            return f"({'+'.join(terms) or '0.0'})"
        if node.op in ("faddeeva_real", "faddeeva_imag") and node.payload == (0,):
            self.write_argument(node.args)  # the series refers to each operand many times
            value = _expand_faddeeva(*node.args)
            return self.format_formula(value.real if node.op == "faddeeva_real" else value.imag)
        if node.op not in _TEMPLATES:
            kind = {"unblinded": "a blind parameter", "call": "a Python function", "column": "a table"}
            raise InputError(
                f"HS3 cannot express {kind.get(node.op, f'the operation {node.op!r}')} in {root!s:.100}. "
                "Use fk.save for this model."
            )
        return _TEMPLATES[node.op].format(*operands)


def format_range(low: float, high: float) -> dict[str, float]:
    return {key: float(bound) for key, bound in (("min", low), ("max", high)) if math.isfinite(bound)}
