"""The primitives that SciPy evaluates, and their derivative rules.

A derivative with respect to the argument is exact. One with respect to an order, such as v in J_v(x), has no
closed form and is a finite difference.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
lazy from scipy import special

from fitkit.graph.python_callbacks import PythonFunction

#: An `Expression`, whose class imports this module.
type _Node = Any
#: (apply_operation, result, *operands) -> the partial derivatives for the trailing operands.
type _Rule = Callable[..., tuple[Any, ...]]


def wrap_special_function(name: str) -> Callable[..., Any]:
    """Wrap a function of scipy.special, whose import takes longer than a small fit."""
    return lambda *values: getattr(special, name)(*values)


def _evaluate_bessel(name: str, order: Any, x: Any) -> Any:
    if np.ndim(order) == 0 and order in (0, 1):  # j0, i1e, ... are about ten times faster than jv, ive, ...
        return getattr(special, name.replace("v", str(int(order))))(x)
    return getattr(special, name)(order, x)


def _evaluate_output(name: str, index: int, x: Any) -> Any:
    return getattr(special, name)(x)[index]


def _evaluate_lambertw(part: str, branch: Any, x: Any, y: Any) -> Any:
    return getattr(special.lambertw(x + 1j * y, branch, tol=1e-12), part)


def _differentiate_bessel(apply: Any, result: _Node, order: _Node, x: _Node) -> tuple[_Node]:
    lower_sign, upper_sign = {"j": (1, -1), "y": (1, -1), "i": (1, 1), "k": (-1, -1)}[result.op[0]]
    slope = upper_sign * apply(result.op, order + 1, x)
    if order.op != "constant" or order.payload:  # for order 0 both terms are equal
        slope = 0.5 * (slope + lower_sign * apply(result.op, order - 1, x))
    if result.op == "ive":
        return (slope - apply("where", x < 0, -result, result),)
    return (slope + result if result.op == "kve" else slope,)


def _differentiate_lambertw(apply: Any, result: _Node, *operands: _Node) -> tuple[_Node | None, ...]:
    """Apply the Cauchy-Riemann equations to W' = exp(-W) / (1 + W)."""
    u, v = apply("lambertw_real", *operands), apply("lambertw_imag", *operands)
    scale, cosine, sine = apply("exp", -u) / ((1 + u) ** 2 + v * v), apply("cos", v), apply("sin", v)
    real, imag = scale * ((1 + u) * cosine - v * sine), -scale * ((1 + u) * sine + v * cosine)
    return (None, real, -imag) if result is u else (None, imag, real)


def _differentiate_beta(apply: Any, result: _Node, a: _Node, b: _Node) -> tuple[_Node, ...]:
    return tuple(result * (apply("polygamma", 0, x) - apply("polygamma", 0, a + b)) for x in (a, b))


def _differentiate_betainc(apply: Any, _: _Node, a: _Node, b: _Node, x: _Node) -> tuple[_Node]:
    log_beta = apply("gammaln", a) + apply("gammaln", b) - apply("gammaln", a + b)
    interior = apply("exp", (a - 1) * apply("log", x) + (b - 1) * apply("log1p", -x) - log_beta)
    at_bounds = x ** (a - 1) * (1 - x) ** (b - 1) * apply("exp", -log_beta)
    return (apply("splice", (x == 0) | (x == 1), at_bounds, interior),)


def _differentiate_stdtr(apply: Any, _: _Node, dof: _Node, t: _Node) -> tuple[_Node]:
    shape = apply("exp", -0.5 * (dof + 1) * apply("log1p", t * t / dof))
    return (shape / (apply("sqrt", dof) * apply("beta", 0.5 * dof, 0.5)),)


def _differentiate_expn(apply: Any, result: _Node, n: _Node, x: _Node) -> tuple[None, _Node]:
    return None, -apply("splice", n < 1, (apply("exp", -x) + result) / x, apply("expn", n - 1, x))


def _differentiate_owens_t(apply: Any, _: _Node, h: _Node, a: _Node) -> tuple[_Node, _Node]:
    by_h = -apply("exp", -0.5 * h * h) * apply("erf", a * h / math.sqrt(2)) / math.sqrt(8 * math.pi)
    return by_h, apply("exp", -0.5 * h * h * (1 + a * a)) / (2 * math.pi * (1 + a * a))


# A hypergeometric series replaces the quotient near its removable singularity.
def _differentiate_spence(apply: Any, _: _Node, x: _Node) -> tuple[_Node]:
    return (apply("splice", abs(x - 1) < 0.1, -apply("hyp2f1", 1, 1, 2, 1 - x), apply("log", x) / (1 - x)),)


def _differentiate_sine_integral(apply: Any, _: _Node, x: _Node) -> tuple[_Node]:
    return (apply("splice", abs(x) < 0.1, apply("hyp0f1", 1.5, -0.25 * x * x), apply("sin", x) / x),)


#: The arity and the derivative rule of each primitive. Its name is SciPy's unless `_EVALUATORS` lists it.
_RULES: dict[str, tuple[int, _Rule]] = {
    **dict.fromkeys(["jv", "yv", "iv", "kv", "ive", "kve"], (2, _differentiate_bessel)),
    **dict.fromkeys(["lambertw_real", "lambertw_imag"], (3, _differentiate_lambertw)),
    "ndtri": (1, lambda apply, y, x: (math.sqrt(2 * math.pi) * apply("exp", 0.5 * y * y),)),
    "erfinv": (1, lambda apply, y, x: (0.5 * math.sqrt(math.pi) * apply("exp", y * y),)),
    "owens_t": (2, _differentiate_owens_t),
    "beta": (2, _differentiate_beta),
    "betainc": (3, _differentiate_betainc),
    "stdtr": (2, _differentiate_stdtr),
    "expi": (1, lambda apply, y, x: (apply("exp", x) / x,)),
    "exp1": (1, lambda apply, y, x: (-apply("exp", -x) / x,)),
    "expn": (2, _differentiate_expn),
    "spence": (1, _differentiate_spence),
    "riemann_zeta": (1, lambda apply, y, s: ()),
    "zeta": (2, lambda apply, y, s, q: (-s * apply("zeta", s + 1, q),)),
    "hyp0f1": (2, lambda apply, y, b, x: (apply("hyp0f1", b + 1, x) / b,)),
    "hyp1f1": (3, lambda apply, y, a, b, x: (a / b * apply("hyp1f1", a + 1, b + 1, x),)),
    "hyp2f1": (4, lambda apply, y, a, b, c, x: (a * b / c * apply("hyp2f1", a + 1, b + 1, c + 1, x),)),
    "ellipk": (1, lambda apply, y, m: (math.pi / 8 * apply("hyp2f1", 1.5, 1.5, 2, m),)),
    "ellipe": (1, lambda apply, y, m: (-math.pi / 8 * apply("hyp2f1", 0.5, 1.5, 2, m),)),
    "sine_integral": (1, _differentiate_sine_integral),
    "cosine_integral": (1, lambda apply, y, x: (apply("cos", x) / x,)),
    "fresnel_s": (1, lambda apply, y, x: (apply("sin", math.pi / 2 * (x * x)),)),
    "fresnel_c": (1, lambda apply, y, x: (apply("cos", math.pi / 2 * (x * x)),)),
    "airy_ai": (1, lambda apply, y, x: (apply("airy_ai_prime", x),)),
    "airy_ai_prime": (1, lambda apply, y, x: (x * apply("airy_ai", x),)),
    "airy_bi": (1, lambda apply, y, x: (apply("airy_bi_prime", x),)),
    "airy_bi_prime": (1, lambda apply, y, x: (x * apply("airy_bi", x),)),
}

#: The primitives for the outputs of SciPy's functions that return a tuple.
OUTPUT_OPERATIONS = frozendict(
    sici=("sine_integral", "cosine_integral"),
    fresnel=("fresnel_s", "fresnel_c"),
    airy=("airy_ai", "airy_ai_prime", "airy_bi", "airy_bi_prime"),
)

_EVALUATORS: dict[str, Callable[..., Any]] = {
    "riemann_zeta": wrap_special_function("zeta"),
    **{op: functools.partial(_evaluate_bessel, op) for op in ("jv", "yv", "iv", "kv", "ive", "kve")},
    **{f"lambertw_{part}": functools.partial(_evaluate_lambertw, part) for part in ("real", "imag")},
    **{
        op: functools.partial(_evaluate_output, name, index)
        for name, operations in OUTPUT_OPERATIONS.items()
        for index, op in enumerate(operations)
    },
}


def _define_special_function(op: str, arity: int, rule: _Rule) -> dict[str, Any]:
    callback = PythonFunction(_EVALUATORS.get(op) or wrap_special_function(op), op)

    def build_partials(result: _Node, *operands: _Node) -> tuple[Any, ...]:
        apply = result.apply_operation
        exact = rule(apply, result, *operands)
        numerical = (apply("call", *operands, payload=(callback, (k,))) for k in range(arity - len(exact)))
        return *numerical, *exact

    return {"numpy": callback.function, "partials": build_partials, "arity": arity}


#: The fields of the `Operation` of each primitive.
SPECIAL_FUNCTIONS = frozendict({op: _define_special_function(op, *entry) for op, entry in _RULES.items()})
