"""Selections of rows, as trees of elementwise functions, so that any chunk of rows gives the same result.

Text is parsed, and only the listed operators and functions are applied: it is never run as Python code.
"""

import ast
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from fitkit.errors import InputError, build_unknown_name_error
from fitkit.graph import Expression
from fitkit.graph.parameter import get_name
from fitkit.graph.tables import collect_observables

MAX_CUT_LENGTH = 10_000


def _convert_to_flags(values: Any) -> Any:
    return (values != 0) & (values == values)


def _convert_to_integers(values: Any) -> Any:
    array = np.asarray(values)
    if array.dtype.kind not in "biu" and not (array % 1 == 0).all():
        raise ValueError("&, |, << and >> need integers or comparisons")
    return array.astype(np.int64)


def _invert_flags(values: Any) -> Any:
    """Compute ~values: the complement of an integer literal, as in a bit mask, or else the negated flags."""
    if type(values) is int:
        return ~values
    if not (np.isin(values, (0, 1)) | (values != values)).all():
        raise ValueError("~ needs a flag or a comparison; test a cleared bit with (flags & 4) == 0")
    return np.equal(values, 0)


def _compute_remainder(dividend: Any, divisor: Any) -> Any:
    """Compute dividend % divisor, exactly for integers above 2**53."""
    is_exact = np.asarray(dividend).dtype.kind in "iu" and isinstance(divisor, int)
    return np.remainder(dividend, divisor if is_exact else np.asarray(divisor, float))


def _compute_equality_mask(left: Any, right: Any) -> Any:
    """Compute left == right. A chunk in which a text column has no value holds NaN in place of ""."""
    for values, text in ((left, right), (right, left)):
        if isinstance(text, str) and np.all(values != values):
            return np.full(np.shape(values), not text)
    return np.equal(left, right)


def _wrap_float_ufunc(function: np.ufunc) -> Callable[..., Any]:
    return lambda *operands: function(*(np.asarray(operand, float) for operand in operands))


#: Replacements for the ufuncs whose meaning depends on the dtype: a `Dataset` stores flags as floats.
_IMPLEMENTATIONS: Mapping[Any, Callable[..., Any]] = frozendict(
    {
        np.logical_and: lambda a, b: _convert_to_flags(a) & _convert_to_flags(b),
        np.logical_or: lambda a, b: _convert_to_flags(a) | _convert_to_flags(b),
        np.logical_not: lambda a: np.equal(a, 0),
        np.invert: _invert_flags,
        np.bitwise_and: lambda a, b: _convert_to_integers(a) & _convert_to_integers(b),
        np.bitwise_or: lambda a, b: _convert_to_integers(a) | _convert_to_integers(b),
        np.right_shift: lambda a, b: _convert_to_integers(a) >> _convert_to_integers(b),
        np.left_shift: lambda a, b: _convert_to_integers(a) << _convert_to_integers(b),
        np.equal: _compute_equality_mask,
        np.not_equal: lambda a, b: ~_compute_equality_mask(a, b),
        np.remainder: _compute_remainder,
        np.add: _wrap_float_ufunc(np.add),
        np.multiply: _wrap_float_ufunc(np.multiply),
        np.power: _wrap_float_ufunc(np.power),
        np.subtract: lambda a, b: np.subtract(1 * a, 1 * b),
    }
)
_OPERATORS: Mapping[type, Any] = frozendict(
    {
        ast.Add: np.add,
        ast.Sub: np.subtract,
        ast.Mult: np.multiply,
        ast.Div: np.divide,
        ast.Pow: np.power,
        ast.Mod: np.remainder,
        ast.FloorDiv: np.floor_divide,
        ast.USub: np.negative,
        ast.UAdd: np.positive,
        ast.BitAnd: np.bitwise_and,
        ast.BitOr: np.bitwise_or,
        ast.RShift: np.right_shift,
        ast.LShift: np.left_shift,
        ast.And: np.logical_and,
        ast.Or: np.logical_or,
        ast.Not: np.logical_not,
        ast.Invert: np.invert,
        ast.Eq: np.equal,
        ast.NotEq: np.not_equal,
        ast.Lt: np.less,
        ast.LtE: np.less_equal,
        ast.Gt: np.greater,
        ast.GtE: np.greater_equal,
    }
)
_FUNCTION_NAMES = (
    *("abs", "fabs", "sqrt", "exp", "log", "log10", "pow", "power", "hypot"),
    *("floor", "ceil", "isnan", "isfinite"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "atan2", "arctan2"),
)
_FUNCTIONS = frozendict({name: getattr(np, name) for name in _FUNCTION_NAMES}, min=np.minimum, max=np.maximum)
#: C's ! maps to ~+, which has the same precedence (`not` does not) and which the parser distinguishes from ~.
_SPELLINGS = frozendict({"&&": " and ", "||": " or ", "!": "~+", "::": ".", "true": "True", "false": "False"})
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|&&|\|\||!(?!=)|::|\btrue\b|\bfalse\b""")


class Cut(NDArrayOperatorsMixin):
    """A function of one row. Operators and NumPy's ufuncs combine cuts into further ones."""

    def __init__(self, names: list[str], function: Callable[[Any], Any]) -> None:
        #: The columns that `function` reads from a dataset.
        self.names, self.function = list(dict.fromkeys(names)), function

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.signature:
            return NotImplemented
        return _combine_operands(_IMPLEMENTATIONS.get(ufunc, ufunc), *operands)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is not np.isin or isinstance(arguments[1], Cut):
            return NotImplemented
        return _combine_operands(lambda values: np.isin(values, *arguments[1:], **options), self)

    def __bool__(self) -> bool:
        raise TypeError("write & and | for and and or")

    def compute_mask(self, data: Any) -> NDArray[np.bool_]:
        """Evaluate the cut for each row of the dataset `data`."""
        try:
            with np.errstate(all="ignore"):
                values = np.broadcast_to(self.function(data), len(data))
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(
                f"cut cannot be applied to the columns {self.names} ({error!s:.200}). Compare numbers with "
                "numbers, and text with quoted text."
            ) from None
        if values.dtype != bool and not (values.dtype.kind in "fiu" and np.isin(values, (0, 1)).all()):
            raise InputError(
                f"cut must be true or false for each row, but gives {values.dtype} values from the columns "
                f"{self.names}. Add a comparison, or use weights=."
            )
        return values.astype(bool)


def _combine_operands(function: Callable[..., Any], *operands: Any) -> Cut:
    if any(not isinstance(operand, Cut) and np.ndim(operand) for operand in operands):
        raise TypeError("an array is not a value of one row")
    names = [name for operand in operands if isinstance(operand, Cut) for name in operand.names]
    return Cut(
        names, lambda data: function(*(x.function(data) if isinstance(x, Cut) else x for x in operands))
    )


class _Row:
    """The argument of a function that is given as a cut."""

    def __getitem__(self, key: Any) -> Cut:
        return Cut([get_name(key)], lambda data: data[get_name(key)])

    __getattr__ = __getitem__


def build_cut(cut: Any) -> Cut:
    """Convert text, a formula of observables, or a function of named columns."""
    if isinstance(cut, Expression):
        return Cut([x.name for x in collect_observables(cut)], cut.evaluate)
    if isinstance(cut, str):
        return _CutParser(cut).parse_text()
    if not callable(cut):
        raise InputError(f"cut must be text such as 'pt > 20', a formula or a function, not {cut!r:.60}.")
    try:
        return _combine_operands(lambda values: values, cut(_Row()))
    except (TypeError, AttributeError) as error:
        raise InputError(
            f"The function of cut may use only operators and elementwise NumPy functions ({error!s:.200}). "
            "For other selections, read the columns and index the Dataset with a mask."
        ) from None


class _CutParser:
    def __init__(self, text: str) -> None:
        if len(text) > MAX_CUT_LENGTH:
            raise InputError(
                f"cut has {len(text)} characters, but the limit is {MAX_CUT_LENGTH}. Shorten it."
            )
        self.text, self.quoted_names = text, dict[str, str]()
        self.source = _TOKEN.sub(self._replace_token, text).strip().replace("\n", " ")

    def _replace_token(self, match: re.Match[str]) -> str:
        if not match[0].startswith("`"):
            return _SPELLINGS.get(match[0], match[0])
        self.quoted_names[identifier := f"_quoted_{match.start()}_"] = match[0][1:-1]
        return identifier

    def parse_text(self) -> Cut:
        try:
            return _combine_operands(
                lambda values: values, self._convert_node(ast.parse(self.source, mode="eval").body)
            )
        except (SyntaxError, RecursionError, MemoryError) as error:
            raise InputError(
                f"cut={self.text!r:.200} cannot be parsed ({error!s:.100}). Compare with ==, and write a "
                "column name with spaces or symbols between backticks."
            ) from None

    def _convert_node(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float() | str() as value):
                return value
            case ast.Name() | ast.Attribute() if re.fullmatch(r"[\w.]+", name := ast.unparse(node)):
                return _Row()[self.quoted_names.get(name, name)]
            case ast.UnaryOp(op=ast.Invert(), operand=ast.UnaryOp(op=ast.UAdd(), operand=operand)):
                return _apply_ufunc(np.logical_not, self._convert_node(operand))
            case ast.UnaryOp(op=operator, operand=operand):
                return _apply_ufunc(_OPERATORS[type(operator)], self._convert_node(operand))
            case ast.BinOp(op=operator, left=left, right=right) if type(operator) in _OPERATORS:
                return _apply_ufunc(_OPERATORS[type(operator)], *map(self._convert_node, (left, right)))
            case ast.BoolOp(op=operator, values=operands):
                function = _IMPLEMENTATIONS[_OPERATORS[type(operator)]]
                return _combine_operands(
                    lambda *x: functools.reduce(function, x), *map(self._convert_node, operands)
                )
            case ast.Compare(left=left, ops=operators, comparators=others):
                terms = map(self._convert_comparison, operators, [left, *others], others, strict=False)
                return _combine_operands(lambda *masks: functools.reduce(np.logical_and, masks), *terms)
            case ast.Call(func=callee, args=arguments, keywords=[]):
                name = re.sub(r"^(?:np|numpy|TMath|std)\.", "", ast.unparse(callee)).lower()
                if name not in _FUNCTIONS:
                    raise build_unknown_name_error("function", ast.unparse(callee), "A cut", _FUNCTIONS)
                if len(arguments) == _FUNCTIONS[name].nin:
                    return _apply_ufunc(_FUNCTIONS[name], *map(self._convert_node, arguments))
        raise InputError(
            f"cut={self.text!r:.200} has the unsupported part {ast.unparse(node)!r:.80}. Use column names, "
            "numbers, quoted text, + - * / % **, comparisons, and, or, not and functions such as abs(x)."
        )

    def _convert_comparison(self, operator: ast.cmpop, left: ast.expr, right: ast.expr) -> Cut:
        source = self.source.encode()
        for node in (left, right):
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr):
                before, after = source[: node.col_offset].rstrip(), source[node.end_col_offset :].lstrip()
                if not (before.endswith(b"(") and after.startswith(b")")):
                    raise InputError(
                        f"cut={self.text!r:.200} is ambiguous, since & and | bind more tightly than a "
                        "comparison. Write && or ||, or add parentheses."
                    )
        if isinstance(operator, ast.In | ast.NotIn) and isinstance(right, ast.List | ast.Tuple | ast.Set):
            matches = [self._convert_comparison(ast.Eq(), left, item) for item in right.elts]
            expected = isinstance(operator, ast.In)
            return _combine_operands(
                lambda *masks: functools.reduce(np.logical_or, masks, False) == expected, *matches
            )
        if type(operator) not in _OPERATORS:
            raise InputError(
                f"cut={self.text!r:.200}: `in` needs a list such as [1, 2], and `is` must be ==."
            )
        return _apply_ufunc(_OPERATORS[type(operator)], *map(self._convert_node, (left, right)))


def _apply_ufunc(ufunc: np.ufunc, *operands: Any) -> Cut:
    return _combine_operands(_IMPLEMENTATIONS.get(ufunc, ufunc), *operands)
