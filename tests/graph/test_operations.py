"""Every operation, on both executors, against mpmath and against IEEE 754 at the special values."""

import itertools
import math

import mpmath as mp
import numpy as np
import pytest
import scipy.special as special
from executors import evaluate_rows, on_both_executors

import fitkit as fk
from fitkit.engine import Evaluator
from fitkit.graph.expression import OPERATIONS, apply

TINY = 5e-324
SPECIAL = [0.0, -0.0, TINY, -TINY, 1e-310, 2.0**-1022, 0.5, 1, -1, 2, -2, -3, 1e308, -1e308]
SPECIAL += [np.inf, -np.inf, np.nan]
EPSILON = 2.0**-52


def sample_log_uniform(low, high, signed=False):
    """Return numbers whose base-10 logarithms are uniform between `low` and `high`."""
    rng = np.random.default_rng(1)
    return 10 ** rng.uniform(low, high, 60) * (rng.choice([-1, 1], 60) if signed else 1)


def sample_uniform(low, high):
    return np.random.default_rng(2).uniform(low, high, 80)


def compute_erfcx(x):
    return mp.exp(x * x) * mp.erfc(x)


HUGE_ANGLES = np.concatenate([sample_log_uniform(12, 19, True), sample_log_uniform(19, 308, True)])

# The exact function, its arguments, and the allowed error in units of the last place.
UNARY = {
    "sqrt": (mp.sqrt, [sample_log_uniform(-323, 308)], 1),
    "exp": (
        mp.exp,
        [sample_uniform(-745, 709.7), sample_uniform(-745, -707), sample_log_uniform(-320, 1, True)],
        2,
    ),
    "expm1": (
        mp.expm1,
        [sample_uniform(-40, 709), sample_uniform(-1, 1), sample_log_uniform(-320, 0, True)],
        5,
    ),
    "log": (
        mp.log,
        [sample_log_uniform(-323, 308), sample_uniform(0.5, 2), 1 + sample_log_uniform(-15, -1, True)],
        2,
    ),
    "log1p": (
        mp.log1p,
        [sample_log_uniform(-323, 308), sample_uniform(-1, 1), -sample_log_uniform(-320, 0)],
        3,
    ),
    "sin": (
        mp.sin,
        [sample_uniform(-10, 10), sample_log_uniform(-320, 14.9, True), HUGE_ANGLES, np.arange(40) * math.pi],
        3,
    ),
    "cos": (
        mp.cos,
        [
            sample_uniform(-10, 10),
            sample_log_uniform(0, 14.9, True),
            HUGE_ANGLES,
            np.arange(40) * math.pi / 2,
        ],
        3,
    ),
    "bounded_sin": (mp.sin, [sample_uniform(-10, 10), sample_log_uniform(-320, 14, True)], 3),
    "bounded_cos": (mp.cos, [sample_uniform(-10, 10), sample_log_uniform(0, 14, True)], 3),
    "erf": (mp.erf, [sample_uniform(-6, 6), sample_uniform(0.4, 0.6), sample_log_uniform(-300, 0, True)], 5),
    "erfc": (mp.erfc, [sample_uniform(-6, 27), sample_log_uniform(-300, 0, True)], 8),
    "erfcx": (compute_erfcx, [sample_uniform(-26, 30), sample_log_uniform(-20, 6)], 8),
    "erfcx_positive": (compute_erfcx, [sample_uniform(0, 30), sample_log_uniform(-20, 6)], 8),
    "gammaln": (
        lambda x: mp.log(abs(mp.gamma(x))),
        [sample_uniform(4, 200), sample_log_uniform(-300, -2), sample_log_uniform(1, 30)],
        24,
    ),
}


def compute_reference(function, *arrays):
    with mp.workdps(50):
        return np.array([float(function(*map(mp.mpf, row))) for row in zip(*arrays, strict=True)])


def run_compiled(op, *arrays, width=None):
    return evaluate_rows(lambda *columns: [apply(op, *columns)], "compiled", *arrays, width=width)[0]


@pytest.mark.parametrize("op", UNARY)
def test_lowering_matches_mpmath_within_ulp_bound(op):
    function, arguments, max_ulp = UNARY[op]
    x = np.concatenate(arguments)
    for width in (None, 1):
        actual = run_compiled(op, x, width=width)
        np.testing.assert_allclose(
            actual, compute_reference(function, x), rtol=max_ulp * EPSILON, atol=2 * TINY
        )


def test_gammaln_matches_mpmath_near_zeros_and_between_poles():
    x = np.concatenate([sample_uniform(0.5, 4), sample_uniform(-30, 0)])
    np.testing.assert_allclose(
        run_compiled("gammaln", x), compute_reference(UNARY["gammaln"][0], x), rtol=1e-14, atol=2e-14
    )


def test_power_and_arctan2_match_mpmath():
    base, exponent = sample_log_uniform(-5, 5), sample_uniform(-8, 8)[:60]
    np.testing.assert_allclose(
        run_compiled("power", base, exponent), compute_reference(mp.power, base, exponent), rtol=3e-14
    )
    y, x = (
        np.concatenate([sample_log_uniform(-200, 200, True), sample_uniform(-3, 3)]),
        np.resize(sample_uniform(-3, 3)[::-1], 140),
    )
    np.testing.assert_allclose(
        run_compiled("arctan2", y, x), compute_reference(mp.atan2, y, x), rtol=4 * EPSILON
    )


ARITY = dict.fromkeys([*UNARY, "negative", "absolute", "floor", "logical_not", "frozen"], 1)
ARITY |= dict.fromkeys(["add", "subtract", "multiply", "divide", "power", "arctan2", "known_exp"], 2)
ARITY["floor_divide"] = 2
ARITY |= dict.fromkeys(["less", "less_equal", "equal", "logical_and", "logical_or", "unblinded"], 2)
ARITY |= {"where": 3, "splice": 3, "known_slope": 3}


def test_arity_table_covers_every_lowering():
    lowered = {op for op, operation in OPERATIONS.items() if operation.lowering}
    with_payload = {"polynomial", "faddeeva_real", "faddeeva_imag", "scaled_bessel_k"}
    assert lowered - set(ARITY) == with_payload
    assert {op: OPERATIONS[op].arity for op in ARITY} == ARITY


@pytest.mark.parametrize("op", ARITY)
def test_special_values_match_numpy_and_scipy(op):
    arrays = np.array(list(itertools.product(SPECIAL, repeat=ARITY[op]))).T
    if op == "erfcx_positive":
        arrays = abs(arrays)
    if op.startswith("bounded_"):
        arrays = arrays[:, ~(np.isfinite(arrays[0]) & (abs(arrays[0]) > 1e14))]
    with np.errstate(all="ignore"):
        expected = np.array(OPERATIONS[op].numpy(*arrays))
    np.testing.assert_allclose(run_compiled(op, *arrays), expected, rtol=2e-13, atol=2 * TINY)


@pytest.mark.parametrize("terms", [2, 3, 7, 8, 9, 14])
def test_polynomial_lowering_matches_polyval(terms):
    coefficients, x = tuple(1 / (k + 1) for k in range(terms)), sample_uniform(0, 2)
    actual = evaluate_rows(lambda x: [apply("polynomial", x, payload=coefficients)], "compiled", x)[0]
    np.testing.assert_allclose(actual, np.polyval(coefficients[::-1], x), rtol=1e-14)


UNIT_INTERVAL, POSITIVE, ANY = [-0.9, -1e-3, 0.0, 0.4], [0.03, 1.3, 7.5], [-3.2, -0.4, 0.0, 1e-3, 0.7, 5.1]
FUNCTIONS = [
    (np.exp, mp.exp, ANY), (np.expm1, mp.expm1, ANY), (np.exp2, lambda x: 2**x, ANY),
    (np.log, mp.log, POSITIVE), (np.log10, mp.log10, POSITIVE), (np.log2, lambda x: mp.log(x, 2), POSITIVE),
    (np.log1p, mp.log1p, UNIT_INTERVAL), (np.sqrt, mp.sqrt, POSITIVE), (np.cbrt, mp.cbrt, POSITIVE),
    (np.sin, mp.sin, ANY), (np.cos, mp.cos, ANY), (np.tan, mp.tan, ANY), (np.sinc, mp.sincpi, ANY),
    (np.arcsin, mp.asin, UNIT_INTERVAL), (np.arccos, mp.acos, UNIT_INTERVAL), (np.arctan, mp.atan, ANY),
    (np.sinh, mp.sinh, ANY), (np.cosh, mp.cosh, ANY), (np.tanh, mp.tanh, [*ANY, 800.0]),
    (np.arcsinh, mp.asinh, [*ANY, -1e200]), (np.arccosh, mp.acosh, [1.01, 30.0, 1e200]),
    (np.arctanh, mp.atanh, UNIT_INTERVAL), (special.erf, mp.erf, ANY), (special.erfc, mp.erfc, ANY),
    (special.erfcx, compute_erfcx, ANY), (special.ndtr, mp.ncdf, ANY),
    (special.gamma, mp.gamma, [-2.5, -1.5, 3.3]),
    (special.gammaln, mp.loggamma, POSITIVE), (special.psi, mp.digamma, POSITIVE),
    (special.log_ndtr, lambda x: mp.log(mp.ncdf(x)), [*ANY, -50.0, 9.0]),
    (special.expit, lambda x: 1 / (1 + mp.exp(-x)), [*ANY, -800.0, 800.0]),
    (special.logit, lambda x: mp.log(x / (1 - x)), [0.1, 0.8]),
    (special.exprel, lambda x: mp.hyp1f1(1, 2, x), ANY),
    (np.reciprocal, lambda x: 1 / x, POSITIVE), (np.abs, abs, [-2.0, 3.0]),
]  # fmt: skip


@pytest.mark.parametrize(
    ("function", "reference", "points"), FUNCTIONS, ids=[row[0].__name__ for row in FUNCTIONS]
)
def test_ufunc_values_and_derivatives_match_mpmath(function, reference, points):
    with mp.workdps(40):
        expected = [
            [float(mp.diff(reference, mp.mpf(x), n, h=max(abs(x), 1) * mp.mpf(1e-25))) for x in points]
            for n in range(3)
        ]
    for executor in ("numpy", "compiled"):
        actual = evaluate_rows(lambda x: [function(x)], executor, points, order=2)
        np.testing.assert_allclose(actual[0], expected[0], rtol=1e-13)
        np.testing.assert_allclose(actual[1:], expected[1:], rtol=1e-10, atol=1e-15)


@on_both_executors
@pytest.mark.parametrize(
    "function",
    [
        np.maximum,
        np.minimum,
        np.fmax,
        np.fmin,
        np.hypot,
        np.logaddexp,
        np.heaviside,
        np.remainder,
        np.floor_divide,
        special.xlogy,
    ],
)
def test_binary_functions_match_numpy(executor, function):
    a, b = np.array(list(itertools.product([-2.5, 0.0, 0.75, 4.0, np.nan], [-1.5, 0.75, 3.0, np.nan]))).T
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            evaluate_rows(lambda a, b: [function(a, b)], executor, a, b)[0], function(a, b), 1e-14
        )


@on_both_executors
@pytest.mark.parametrize(("function", "base"), [(np.log10, 10), (np.log2, 2)])
def test_logarithm_returns_integer_at_powers_of_base(executor, function, base):
    powers = np.arange(-300, 300)
    actual = evaluate_rows(
        lambda x: [function(x)], executor, [float(mp.mpf(base) ** int(n)) for n in powers]
    )[0]
    assert actual.tolist() == powers.tolist()
    assert evaluate_rows(lambda x: [function(x)], executor, [0, np.inf])[0].tolist() == [-np.inf, np.inf]


@on_both_executors
def test_hypot_does_not_overflow(executor):
    a = np.array([0, 3e200, 3e-200])
    np.testing.assert_allclose(
        evaluate_rows(lambda a, b: [np.hypot(a, b)], executor, a, a * 4 / 3)[0], a * 5 / 3, 1e-15
    )


@on_both_executors
def test_power_has_zero_derivatives_at_zero_base(executor):
    x, scale, index = fk.Observable("x"), fk.Parameter("scale"), fk.Parameter("index")
    for formula in ((x / scale) ** index, np.sqrt(x / scale)):
        evaluator = Evaluator([formula], [scale, index], {x: np.zeros(1)}, by=[scale, index], order=2)
        assert not evaluator.force(executor)([2.0, 0.7]).any()
