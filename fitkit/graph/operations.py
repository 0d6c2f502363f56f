"""The operation table: one `Operation` record holds every fact about a primitive.

Booleans are the numbers 0 and 1. Leaves, reductions and lookups are not elementwise, so `OPERATIONS` does
not list them: they determine the loop structure, which the engine handles.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fitkit.graph import bessel, elementary, faddeeva
from fitkit.graph.python_callbacks import PythonFunction
from fitkit.graph.special_functions import SPECIAL_FUNCTIONS, wrap_special_function

#: An `Expression`. That class imports this table, so the derivative rules use only the operators and the
#: static method `apply_operation` of the nodes that they receive.
type Node = Any


class Operation(NamedTuple):
    """One primitive. `numpy` and `lowering` receive the node's payload, if any, before the operands.

    Parameters
    ----------
    numpy
        The reference implementation, for arrays and scalars.
    partials
        (result, *operands) -> the partial derivative for each operand, or None where it is zero.
    lowering
        The implementation in terms of `elementary.Lanes`, or None if only NumPy can run the operation.
    arity
        The number of operands, against which a loaded node is validated; None if it is not declared.
    payload_key
        The key under which a saved file holds the payload.
    infix
        The symbol and precedence of an operation that prints as a binary operator.
    cost
        The approximate cost, both to run and to compile, in units of one multiplication.
    latency
        The approximate delay from operands to result, in the same units, for instruction scheduling.
    is_outlined
        Scalar code calls one shared function instead of inlining the lowering, which compiles faster.
    shares_lowering
        The lowerings of these operations share nearly all instructions when their operands are equal.
    numpy_call_count
        The approximate number of array operations in `numpy`, each of which has a fixed cost.
    is_arithmetic
        The operation is +, -, *, /, a negation or an absolute value, so its result is correctly rounded.
    is_select
        The operands are (condition, if_true, if_false); the inactive branch never reaches a derivative.
    is_inequality
        The result is 1 on one side of the point where the two operands are equal, and 0 on the other.
    is_nonsmooth
        The result has a kink or a step.
    is_nonnegative
        The result is never negative.
    is_regular_at_zero
        The result has no peak, pole or kink where an operand is zero, so quadrature needs no breakpoint.
    propagates_infinity
        The result can be infinite where an operand is.
    has_asymptote
        The result tends to a constant as an operand tends to +∞ or -∞.
    """

    numpy: Callable[..., Any]
    partials: Callable[..., tuple[Any, ...]] | None = None
    lowering: Callable[..., Any] | None = None
    arity: int | None = None
    payload_key: str | None = None
    infix: tuple[str, int] | None = None
    cost: int = 1
    latency: int = 1
    is_outlined: bool = False
    shares_lowering: bool = False
    numpy_call_count: int = 1
    is_arithmetic: bool = False
    is_select: bool = False
    is_inequality: bool = False
    is_nonsmooth: bool = False
    is_nonnegative: bool = False
    is_regular_at_zero: bool = False
    propagates_infinity: bool = False
    has_asymptote: bool = False


_ERF_DERIVATIVE_AT_ZERO = 2 / math.sqrt(math.pi)
#: Above this, `math.lgamma` overflows.
_MAX_GAMMALN_OPERAND = 2.5e305

_define_unary = functools.partial(Operation, arity=1)
_define_binary = functools.partial(Operation, arity=2)
_define_arithmetic = functools.partial(_define_binary, is_arithmetic=True, propagates_infinity=True)
_define_ring = functools.partial(_define_arithmetic, is_regular_at_zero=True)
_define_exponential = functools.partial(
    _define_unary, cost=10, is_outlined=True, is_regular_at_zero=True, has_asymptote=True
)
_define_logarithm = functools.partial(_define_unary, cost=10, is_outlined=True, propagates_infinity=True)
_define_sinusoid = functools.partial(
    _define_unary, cost=25, latency=25, is_outlined=True, is_regular_at_zero=True
)
_define_special = functools.partial(_define_unary, cost=50, is_outlined=True)
_define_error_function = functools.partial(_define_special, has_asymptote=True)


def _map_scalar_function(function: Callable[[float], float], x: Any) -> Any:
    """Apply a function of `math` to each element, because the import of SciPy takes longer than a fit."""
    if not np.ndim(x):
        return np.float64(function(x))
    return np.fromiter(map(function, x.ravel().tolist()), float, x.size).reshape(x.shape)


@np.errstate(over="ignore")
def _compute_erfcx(x: Any) -> Any:
    reflected = elementary.erfcx_abs(x)
    return _select_values(x < 0, 2 * np.exp(x * x) - reflected, reflected)


def _compute_gammaln(x: Any) -> Any:
    """Return ∞ at the poles and on overflow, where `math.lgamma` raises, and NaN at -∞."""
    is_infinite = (x <= 0) & (np.floor(x) == x) | (x > _MAX_GAMMALN_OPERAND)
    result = _map_scalar_function(math.lgamma, _select_values(is_infinite, 1.0, x))
    return np.where(is_infinite, np.where(x == -np.inf, np.nan, np.inf), result)[()]


def _emit_floor_divide(a: Any, b: Any) -> Any:
    """Subtract 1 where a / b is rounded up to an integer, which gives the exact remainder the wrong sign."""
    quotient = (a / b).intrinsic("floor")
    remainder = (-quotient).intrinsic("fma", b, a)
    remainder = quotient.equals(0).select(a, remainder)  # b may be infinite
    result = ((b < 0).select(-remainder, remainder) < 0).select(quotient - 1, quotient)
    return ((abs(a) < math.inf) | b.equals(0)).select(result, math.nan)


def _select_values(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, a, b) if isinstance(condition, np.ndarray) else a if condition else b


# The derivative of a root is infinite at 0. A row whose operand is exactly 0, such as x = 0 in (x / a)^b,
# stays at 0 for all parameter values. Its derivative is set to 0, since the chain rule gives ∞ · 0 = NaN.
def _differentiate_sqrt(result: Node, x: Node) -> tuple[Node]:
    return (x.apply_operation("where", x == 0, 0, 0.5 / result) if x.axes else 0.5 / result,)


def _differentiate_power(result: Node, base: Node, n: Node) -> tuple[Node, Node]:
    apply = result.apply_operation
    is_constant = (n == 0) | (base == 0) & (n < 1) if base.axes else n == 0
    base_partial = apply("where", is_constant, 0, n * apply("power", base, n - 1))
    return base_partial, apply("where", base == 0, 0, result * apply("log", base))


def _differentiate_polynomial(result: Node, x: Node) -> tuple[Node]:
    terms = tuple(k * c for k, c in enumerate(result.payload))[1:]
    return (x.apply_operation("polynomial", x, payload=terms) if len(terms) > 1 else terms[0],)


def _differentiate_arctan2(_: Node, y: Node, x: Node) -> tuple[Node, Node]:
    return x / (x * x + y * y), -y / (x * x + y * y)


def _differentiate_erf(_: Node, x: Node) -> tuple[Node]:
    return (_ERF_DERIVATIVE_AT_ZERO * x.apply_operation("exp", -(x * x)),)


def _differentiate_call(result: Node, *operands: Node) -> tuple[Node, ...]:
    """Return calls whose payloads list one more operand index to differentiate with respect to."""
    function, indices = result.payload
    payloads = ((function, tuple(sorted((*indices, i)))) for i in range(len(operands)))
    return tuple(result.apply_operation("call", *operands, payload=payload) for payload in payloads)


def _define_predicate(
    predicate: Callable[..., Any], lowering: Callable[..., Any], **fields: Any
) -> Operation:
    return _define_binary(lambda *values: predicate(*values) * 1.0, None, lowering, **fields)


def _define_inequality(predicate: Callable[..., Any], symbol: str) -> Operation:
    return _define_predicate(
        predicate, predicate, infix=(symbol, 0), is_inequality=True, is_nonsmooth=True, is_nonnegative=True
    )


def _define_incomplete_gamma(name: str, sign: int) -> Operation:
    function = PythonFunction(wrap_special_function(name), name)

    def differentiate_gamma(result: Node, a: Node, x: Node) -> tuple[Node, Node]:
        apply = result.apply_operation
        interior = apply("exp", (a - 1) * apply("log", x) - x - apply("gammaln", a))
        # log(0) would make the next derivative NaN. at_zero has the exact value and derivative for integer a.
        at_zero = (a == 1) * (1 - x) + (a == 2) * x
        density = apply("splice", (x == 0) * (a >= 1), at_zero, interior)
        return apply("call", a, x, payload=(function, (0,))), sign * density

    return _define_binary(function.function, differentiate_gamma)


def _define_faddeeva(part: str) -> Operation:
    """Define the "real" or "imag" part of w(x + iy). The payload is (derivative order in z,)."""

    def differentiate_faddeeva(result: Node, x: Node, y: Node) -> tuple[Node, Node]:
        payload = (result.payload[0] + 1,)
        real, imag = (x.apply_operation(f"faddeeva_{p}", x, y, payload=payload) for p in ("real", "imag"))
        return (real, -imag) if part == "real" else (imag, real)

    return _define_binary(
        functools.partial(faddeeva.evaluate_with_numpy, part),
        differentiate_faddeeva,
        functools.partial(faddeeva.emit_lowering, part),
        payload_key="derivative", cost=50, shares_lowering=True, numpy_call_count=300,
    )  # fmt: skip


def _differentiate_scaled_bessel_k(result: Node, order: Node, z: Node) -> tuple[Node, ...]:
    order_count, z_count = result.payload
    payloads = (order_count + 1, z_count), (order_count, z_count + 1)
    return tuple(z.apply_operation("scaled_bessel_k", order, z, payload=payload) for payload in payloads)


# `Differentiator` has its own rule for select, so that the inactive branch cannot contribute a NaN.
_SELECT = Operation(
    _select_values, None, lambda condition, a, b: condition.select(a, b),
    arity=3, is_select=True, is_regular_at_zero=True, propagates_infinity=True,
)  # fmt: skip
_ERFCX = _define_error_function(
    _compute_erfcx,
    lambda y, x: (2 * (x * y) - _ERF_DERIVATIVE_AT_ZERO,),
    elementary.erfcx,
    numpy_call_count=50,
    is_nonnegative=True,
)

#: The primitives of fitkit itself. Their names are types of the saved format.
BUILTIN_OPERATIONS = frozendict(
    add=_define_ring(operator.add, lambda _, a, b: (1, 1), operator.add, infix=("+", 3)),
    subtract=_define_ring(operator.sub, lambda _, a, b: (1, -1), operator.sub, infix=("-", 3)),
    multiply=_define_ring(operator.mul, lambda _, a, b: (b, a), operator.mul, infix=("*", 4)),
    divide=_define_arithmetic(
        operator.truediv, lambda y, a, b: (1 / b, -(y * (1 / b))), operator.truediv,
        infix=("/", 4), cost=4, latency=7,
    ),
    negative=_define_arithmetic(operator.neg, lambda _, x: (-1,), operator.neg, arity=1),
    absolute=_define_arithmetic(
        abs, lambda _, x: (x.apply_operation("where", x < 0, -1, 1),), abs,
        arity=1, is_nonsmooth=True, is_nonnegative=True,
    ),
    floor=_define_unary(
        np.floor, None, lambda x: x.intrinsic("floor"), is_nonsmooth=True, is_regular_at_zero=True
    ),
    floor_divide=_define_binary(
        np.floor_divide, None, _emit_floor_divide, cost=8, is_nonsmooth=True, is_regular_at_zero=True
    ),
    sqrt=_define_unary(
        np.sqrt, _differentiate_sqrt, lambda x: x.intrinsic("sqrt"),
        cost=4, latency=10, is_nonnegative=True, propagates_infinity=True,
    ),
    power=_define_binary(
        np.power, _differentiate_power, elementary.power,
        infix=("**", 6), cost=25, is_outlined=True, propagates_infinity=True,
    ),
    # The payload holds the coefficients, lowest power first.
    polynomial=_define_unary(
        elementary.evaluate_polynomial, _differentiate_polynomial, elementary.evaluate_polynomial,
        payload_key="coefficients", cost=10,
    ),
    exp=_define_exponential(np.exp, lambda y, x: (y,), elementary.exp, latency=25, is_nonnegative=True),
    expm1=_define_exponential(np.expm1, lambda _, x: (x.apply_operation("exp", x),), elementary.expm1),
    log=_define_logarithm(np.log, lambda _, x: (1 / x,), elementary.log, latency=30),
    log1p=_define_logarithm(np.log1p, lambda _, x: (1 / (1 + x),), elementary.log1p),
    sin=_define_sinusoid(np.sin, lambda _, x: (x.apply_operation("cos", x),), elementary.sin),
    cos=_define_sinusoid(np.cos, lambda _, x: (-x.apply_operation("sin", x),), elementary.cos),
    # For angles up to 1e14. Their code has no branch to the C library, which would split a long formula.
    bounded_sin=_define_sinusoid(
        np.sin, lambda _, x: (x.apply_operation("bounded_cos", x),), elementary.compute_bounded_sin
    ),
    bounded_cos=_define_sinusoid(
        np.cos,
        lambda _, x: (-x.apply_operation("bounded_sin", x),),
        lambda x: elementary.compute_bounded_sin(x, 1),
    ),
    arctan2=_define_binary(
        np.arctan2, _differentiate_arctan2, elementary.arctan2,
        cost=25, latency=45, is_outlined=True, has_asymptote=True,
    ),
    erf=_define_error_function(
        functools.partial(_map_scalar_function, math.erf), _differentiate_erf, elementary.erf
    ),
    erfc=_define_error_function(
        functools.partial(_map_scalar_function, math.erfc), lambda y, x: (-_differentiate_erf(y, x)[0],),
        elementary.erfc, is_nonnegative=True,
    ),
    erfcx=_ERFCX,
    # erfcx(x) with the precondition x >= 0.
    erfcx_positive=_ERFCX._replace(
        numpy=elementary.erfcx_abs, lowering=elementary.erfcx_abs,
        cost=25, is_outlined=False, is_nonnegative=False
    ),
    faddeeva_real=_define_faddeeva("real"),
    faddeeva_imag=_define_faddeeva("imag"),
    # exp(z) K_ν(z) of (ν, z). The payload holds the derivative orders in ν and z.
    scaled_bessel_k=_define_binary(
        bessel.evaluate_with_numpy, _differentiate_scaled_bessel_k, bessel.emit_lowering,
        payload_key="derivatives", cost=400, shares_lowering=True, numpy_call_count=1000,
    ),
    gammaln=_define_special(
        _compute_gammaln, lambda _, x: (x.apply_operation("polygamma", 0, x),),
        elementary.gammaln,
    ),
    polygamma=_define_binary(
        wrap_special_function("polygamma"), lambda _, n, x: (None, x.apply_operation("polygamma", n + 1, x))
    ),
    gammainc=_define_incomplete_gamma("gammainc", 1),
    gammaincc=_define_incomplete_gamma("gammaincc", -1),
    **{op: Operation(**fields, cost=50) for op, fields in SPECIAL_FUNCTIONS.items()},
    less=_define_inequality(operator.lt, "<"),
    less_equal=_define_inequality(operator.le, "<="),
    equal=_define_predicate(operator.eq, lambda a, b: a.equals(b), infix=("==", 0), is_nonnegative=True),
    logical_and=_define_predicate(np.logical_and, operator.and_, infix=("&", 2), is_nonnegative=True),
    logical_or=_define_predicate(np.logical_or, operator.or_, infix=("|", 1)),
    logical_not=_define_predicate(np.logical_not, operator.invert, arity=1),
    where=_SELECT,
    # A select whose branches have equal value and derivative at the boundary, so it is C¹-continuous.
    splice=_SELECT,
    # The operand's value, with zero derivative.
    frozen=_define_unary(lambda x: x, None, lambda x: x, cost=0),
    # The true value of a blind parameter: its blind value minus its offset, printed as the name alone.
    unblinded=_define_binary(operator.sub, lambda _, x, offset: (1, None), operator.sub),
    # exp(x - c) for a constant c, whose precomputed value is the second operand.
    known_exp=_define_binary(
        lambda x, value: value, lambda y, x, value: (y, None), lambda x, value: value,
        cost=0, has_asymptote=True,
    ),
    # The operand `value`, with `slope` added to its derivative with respect to `x`.
    known_slope=Operation(
        lambda value, x, slope: value,
        lambda _, value, x, slope: (1, slope, None),
        lambda value, x, slope: value,
        arity=3, cost=0,
    ),
    # The payload is (PythonFunction, indices of the operands to differentiate with respect to).
    call=Operation(
        lambda payload, *values: payload[0].compute_derivative(payload[1], values), _differentiate_call,
        payload_key="function", is_regular_at_zero=True,
    ),
)  # fmt: skip

#: Every elementwise operation by name. Assign an `Operation` to a new key to add a primitive.
OPERATIONS: dict[str, Operation] = dict(BUILTIN_OPERATIONS)

_STRUCTURAL = Operation(NotImplemented)
_LOOKUPS = frozendict(take=_STRUCTURAL._replace(cost=10), locate=_STRUCTURAL._replace(cost=25))


class CustomOperationName(str):
    """The name of a user's operation in a node. Names that refer to different definitions are unequal.

    Caches are keyed on names, so they would otherwise return the results of a replaced definition.
    """

    def __init__(self, name: str) -> None:
        self._definition = OPERATIONS.get(name)

    def __eq__(self, other: object) -> bool:
        is_redefined = isinstance(other, CustomOperationName) and other._definition is not self._definition
        return not is_redefined and str.__eq__(self, other) is True

    __hash__ = str.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return CustomOperationName, (str(self),)


def get_operation(op: str) -> Operation:
    """Return the record for any node's `op`. Leaves, reductions and lookups have a `cost` and no flags."""
    return OPERATIONS.get(op) or _LOOKUPS.get(op, _STRUCTURAL)
