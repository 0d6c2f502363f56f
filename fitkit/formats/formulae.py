"""The parser of formulae in ROOT's dialect of C++. It builds an expression, and never executes the text."""

import math
import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from fitkit.errors import InputError
from fitkit.graph import Expression, convert_to_expression, functions
from fitkit.graph.expression import apply
from fitkit.graph.numpy_names import UFUNCS

MAX_FORMULA_LENGTH = 100_000
MAX_FORMULA_DEPTH = 100

_TOKEN = re.compile(
    r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|@\d+|[A-Za-z_]\w*(?:::\w+)*|\*\*|&&|\|\||[<>=!]=|\S", re.ASCII
)
_UNARY_PRECEDENCE = 8
#: The precedence and the function of each binary operator. Precedence 1 is that of `a ? b : c`.
_OPERATORS: frozendict[str, tuple[int, Callable[..., Any]]] = frozendict({
    "||": (2, operator.or_), "&&": (3, operator.and_), "==": (4, operator.eq), "!=": (4, operator.ne),
    "<": (5, operator.lt), "<=": (5, operator.le), ">": (5, operator.gt), ">=": (5, operator.ge),
    "+": (6, operator.add), "-": (6, operator.sub), "*": (7, operator.mul), "/": (7, operator.truediv),
    "^": (9, operator.pow), "**": (9, operator.pow),
})  # fmt: skip


def _build_gaussian(x: Any, mean: Any = 0, sigma: Any = 1, is_normalised: Any = 0) -> Any:
    scale = functions.where(is_normalised, 1 / (math.sqrt(2 * math.pi) * sigma), 1)
    return scale * functions.exp(-0.5 * ((x - mean) / sigma) ** 2)


def _build_breit_wigner(x: Any, mean: Any = 0, width: Any = 1) -> Any:
    return width / (2 * math.pi) / ((x - mean) ** 2 + width**2 / 4)


def _build_voigt_profile(x: Any, sigma: Any, width: Any, _accuracy: Any = 4) -> Any:
    return functions.voigt_profile(x, sigma, width / 2)


_UNARY_OPERATIONS = ("exp", "expm1", "sqrt", "sin", "cos", "floor", "erf", "erfc")
_UNARY_UFUNCS = ("log", "log1p", "log2", "log10", "tan", "sinh", "cosh", "tanh", "ceil", "cbrt", "fabs")
#: The allowed argument counts and the builder of each function, by its lower-case name without a namespace.
_FUNCTIONS: frozendict[str, tuple[tuple[int, ...], Callable[..., Any]]] = frozendict({
    **{name: ((1,), UFUNCS[name]) for name in _UNARY_UFUNCS},
    **{f"a{name}": ((1,), UFUNCS[f"arc{name}"]) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{op: ((1,), partial(apply, op)) for op in _UNARY_OPERATIONS},
    **dict.fromkeys(("lgamma", "lngamma"), ((1,), functions.gammaln)),
    **dict.fromkeys(("tgamma", "gamma"), ((1,), UFUNCS["gamma"])),
    **dict.fromkeys(("pow", "power"), ((2,), operator.pow)),
    "abs": ((1,), abs), "sq": ((1,), UFUNCS["square"]), "pi": ((0,), lambda: math.pi),
    "min": ((2,), functions.minimum), "max": ((2,), functions.maximum),
    "atan2": ((2,), functions.arctan2), "hypot": ((2,), functions.hypot),
    "gaus": ((1, 2, 3, 4), _build_gaussian), "breitwigner": ((1, 2, 3), _build_breit_wigner),
    "voigt": ((3, 4), _build_voigt_profile),
})  # fmt: skip
#: The values of the names that a file does not define itself.
CONSTANTS = frozendict(pi=math.pi, e=math.e, true=1.0, false=0.0)


def parse_formula(text: str, resolve_name: Callable[[str], Expression]) -> Expression:
    """Convert `text` to an expression. `resolve_name` returns the value of a name, or of `@0`, `@1`, ..."""
    if len(text) > MAX_FORMULA_LENGTH:
        raise InputError(f"A formula has {len(text):,} characters, but the limit is {MAX_FORMULA_LENGTH:,}.")
    parser = _Parser(text, resolve_name)
    result = parser.parse_expression(0, 0)
    parser.consume_token("")
    return convert_to_expression(result)


class _Parser:
    """A precedence-climbing parser. An integer literal stays an `int`, for the integer division of C++."""

    def __init__(self, text: str, resolve_name: Callable[[str], Expression]) -> None:
        self._text, self._resolve_name = text, resolve_name
        self._tokens = ["", *reversed(_TOKEN.findall(text))]

    def _reject_text(self, reason: str) -> NoReturn:
        raise InputError(f"The formula {self._text!r:.200} {reason}.")

    def _reject_token(self, token: str) -> NoReturn:
        self._reject_text(f"has the unexpected or unsupported {token!r:.40}" if token else "is incomplete")

    def consume_token(self, expected: str) -> None:
        if (token := self._tokens.pop()) != expected:
            self._reject_token(token)

    def parse_expression(self, min_precedence: int, depth: int) -> Any:
        if depth > MAX_FORMULA_DEPTH:
            self._reject_text(f"is nested more than {MAX_FORMULA_DEPTH} deep")
        left = self._parse_operand(depth)
        while (symbol := self._tokens[-1]) in _OPERATORS and _OPERATORS[symbol][0] >= min_precedence:
            precedence, function = _OPERATORS[self._tokens.pop()]
            right = self.parse_expression(precedence + (function is not operator.pow), depth + 1)
            left = self._apply_operator(function, left, right)
        if symbol == "?" and min_precedence <= 1:
            self._tokens.pop()
            if_true = self.parse_expression(0, depth + 1)
            self.consume_token(":")
            return functions.where(left, if_true, self.parse_expression(0, depth + 1))
        return left

    def _apply_operator(self, function: Callable[..., Any], left: Any, right: Any) -> Any:
        if type(left) is type(right) is int and max(abs(left), abs(right)) < 2**31:
            if function is operator.truediv:
                return int(left / right) if right else self._reject_text("divides an integer by 0")
            if function in (operator.add, operator.sub, operator.mul):
                return function(left, right)
        return function(convert_to_expression(left), convert_to_expression(right))

    def _parse_operand(self, depth: int) -> Any:
        token = self._tokens.pop()
        if token == "(":
            value = self.parse_expression(0, depth + 1)
            self.consume_token(")")
            return value
        if token in ("-", "+", "!"):
            value = self.parse_expression(_UNARY_PRECEDENCE, depth + 1)
            return -value if token == "-" else value if token == "+" else convert_to_expression(value) == 0
        if re.match(r"\.?[0-9]", token):
            if not math.isfinite(float(token)):
                self._reject_token(token)
            return int(token) if token.isdigit() and len(token) < 10 else convert_to_expression(float(token))
        if not re.match(r"[A-Za-z_]|@\d", token):
            self._reject_token(token)
        return self._parse_call(token, depth) if self._tokens[-1] == "(" else self._resolve_name(token)

    def _parse_call(self, name: str, depth: int) -> Expression:
        key = name.removeprefix("TMath::").removeprefix("std::").lower()
        if key not in _FUNCTIONS or name == "gaus":  # in ROOT, the argument of gaus(0) is a parameter index
            self._reject_text(f"calls the unsupported function {name!r:.60}")
        (argument_counts, function), arguments = _FUNCTIONS[key], list[Expression]()
        self.consume_token("(")
        while self._tokens[-1] != ")":
            if arguments:
                self.consume_token(",")
            arguments.append(convert_to_expression(self.parse_expression(0, depth + 1)))
        self.consume_token(")")
        if len(arguments) not in argument_counts:
            self._reject_text(f"passes {len(arguments)} arguments to {name}, not {argument_counts[-1]}")
        return convert_to_expression(function(*arguments))
