"""SciPy's special functions in formulae: values and derivatives against mpmath, and saving."""

import mpmath as mp
import numpy as np
import pytest
from executors import evaluate_rows, on_both_executors
from scipy import special, stats

import fitkit as fk
from fitkit.graph.expression import sort_nodes_topologically
from fitkit.graph.special_functions import SPECIAL_FUNCTIONS

POSITIVE, ANY, UNIT = [0.07, 1.0, 9.3], [-2.6, 0.0, 0.04, 4.4], [0.02, 0.5, 0.93]


def compute_wofz(z):
    return mp.exp(-z * z) * mp.erfc(-1j * z)


def compute_dawsn(z):
    return mp.sqrt(mp.pi) / 2 * mp.exp(-z * z) * mp.erfi(z)


def compute_student_cdf(t):
    return 0.5 + t * mp.hyp2f1(0.5, 2.5, 1.5, -t * t / 4) / (2 * mp.beta(2, 0.5))


REAL_FUNCTIONS = {
    "j0": (special.j0, lambda x: mp.besselj(0, x), ANY),
    "j1": (special.j1, lambda x: mp.besselj(1, x), ANY),
    "jv": (lambda x: special.jv(2.5, x), lambda x: mp.besselj(2.5, x), POSITIVE),
    "y1": (special.y1, lambda x: mp.bessely(1, x), POSITIVE),
    "i0": (np.i0, lambda x: mp.besseli(0, x), ANY),
    "i1e": (special.i1e, lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), [-2.0, 0.3, 800.0]),
    "kv": (lambda x: special.kv(0.3, x), lambda x: mp.besselk(0.3, x), POSITIVE),
    "k0e": (special.k0e, lambda x: mp.besselk(0, x) * mp.exp(x), [0.4]),
    "ndtri": (special.ndtri, lambda x: mp.sqrt(2) * mp.erfinv(2 * x - 1), UNIT),
    "erfinv": (special.erfinv, mp.erfinv, UNIT),
    "erfcinv": (special.erfcinv, lambda x: mp.erfinv(1 - x), UNIT),
    "dawsn": (special.dawsn, compute_dawsn, [*ANY, 1e-9, 30.0]),
    "erfi": (special.erfi, mp.erfi, ANY),
    "owens_t": (lambda x: special.owens_t(x, 1), lambda x: mp.ncdf(x) * mp.ncdf(-x) / 2, ANY),
    "owens_t_slope": (lambda x: special.owens_t(0, x), lambda x: mp.atan(x) / (2 * mp.pi), ANY),
    "beta": (lambda x: special.beta(x, 2 * x), lambda x: mp.beta(x, 2 * x), POSITIVE),
    "betaln": (lambda x: special.betaln(x, 26), lambda x: mp.log(mp.beta(x, 26)), [0.3, 499.0, 501.0, 1e9]),
    "betainc": (lambda x: special.betainc(2, 3, x), lambda x: x * x * (6 - 8 * x + 3 * x * x), [0, *UNIT, 1]),
    "stdtr": (lambda x: special.stdtr(4, x), compute_student_cdf, ANY),
    "chdtrc": (lambda x: special.chdtrc(2, x), lambda x: mp.exp(-x / 2), POSITIVE),
    "pdtr": (lambda x: special.pdtr(1, x), lambda x: (1 + x) * mp.exp(-x), POSITIVE),
    "rgamma": (special.rgamma, mp.rgamma, [*ANY, -3.0, 0.5]),
    "binom": (lambda x: special.binom(x, 5), lambda x: mp.binomial(x, 5), [-1.5, 3.0, 5.0, 400.5, 1e9]),
    "expi": (special.expi, mp.ei, [-3.0, 0.2, 7.0]),
    "exp1": (special.exp1, mp.e1, POSITIVE),
    "expn": (lambda x: special.expn(1, x), mp.e1, POSITIVE),
    "spence": (special.spence, lambda x: mp.polylog(2, 1 - x).real, [0.6, 1.0, 1.4]),
    "zeta": (lambda x: special.zeta(3, x), lambda x: -mp.psi(2, x) / 2, POSITIVE),
    "hyp0f1": (lambda x: special.hyp0f1(1.3, x), lambda x: mp.hyp0f1(1.3, x), ANY),
    "hyp1f1": (lambda x: special.hyp1f1(0.7, 2, x), lambda x: mp.hyp1f1(0.7, 2, x), ANY),
    "hyp2f1": (lambda x: special.hyp2f1(0.7, 2, 3.1, x), lambda x: mp.hyp2f1(0.7, 2, 3.1, x), [-0.4, 0.5]),
    "ellipk": (special.ellipk, mp.ellipk, [-3.0, 0.0, *UNIT]),
    "ellipe": (special.ellipe, mp.ellipe, [-3.0, 0.0, *UNIT]),
    "si": (lambda x: special.sici(x)[0], mp.si, ANY),
    "ci": (lambda x: special.sici(x)[1], mp.ci, POSITIVE),
    "fresnel": (
        lambda x: np.dot(special.fresnel(x), [1, 3]),
        lambda x: mp.fresnels(x) + 3 * mp.fresnelc(x),
        ANY,
    ),
    "airy": (
        lambda x: np.dot(special.airy(x), [1, 2, 3, 4]),
        lambda x: mp.airyai(x) + 2 * mp.airyai(x, 1) + 3 * mp.airybi(x) + 4 * mp.airybi(x, 1),
        [-2.6, 0.3],
    ),
    "lambertw": (lambda x: special.lambertw(x).real, mp.lambertw, [-0.3, 0.0, 1e6]),
    "log_expit": (special.log_expit, lambda x: -mp.log1p(mp.exp(-x)), [*ANY, -800.0]),
    "cosm1": (special.cosm1, lambda x: mp.cos(x) - 1, ANY),
    "entr": (special.entr, lambda x: -x * mp.log(x), POSITIVE),
    "boxcox": (lambda x: special.boxcox(3, x), lambda x: mp.log(3) * mp.hyp1f1(1, 2, x * mp.log(3)), ANY),
    "legendre": (lambda x: special.eval_legendre(5, x), lambda x: mp.legendre(5, x), UNIT),
    "chebyt": (lambda x: special.eval_chebyt(4, x), lambda x: mp.chebyt(4, x), UNIT),
    "chebyu": (lambda x: special.eval_chebyu(4, x), lambda x: mp.chebyu(4, x), UNIT),
    "hermite": (lambda x: special.eval_hermite(4, x), lambda x: mp.hermite(4, x), UNIT),
    "hermitenorm": (lambda x: special.eval_hermitenorm(3, x), lambda x: x**3 - 3 * x, UNIT),
    "laguerre": (lambda x: special.eval_laguerre(3, x), lambda x: mp.laguerre(3, 0, x), UNIT),
}
COMPLEX_FUNCTIONS = {
    "wofz": (special.wofz, compute_wofz),
    "erf": (special.erf, mp.erf),
    "erfc": (special.erfc, mp.erfc),
    "erfcx": (special.erfcx, lambda z: compute_wofz(1j * z)),
    "erfi": (special.erfi, mp.erfi),
    "dawsn": (special.dawsn, compute_dawsn),
    "lambertw": (lambda z: special.lambertw(z, -1), lambda z: mp.lambertw(z, -1)),
    "tan": (np.tan, mp.tan),
    "tanh": (np.tanh, mp.tanh),
    "sinh": (np.sinh, mp.sinh),
    "cosh": (np.cosh, mp.cosh),
}


def compute_expected(reference, points):
    """Return the value and the first two derivatives at each point."""
    with mp.workdps(50):
        step = mp.mpf(1e-12)
        rows = [[reference(mp.mpmathify(x) + k * step) for k in (-1, 0, 1)] for x in points]
        table = [(b, (c - a) / (2 * step), (a - 2 * b + c) / step**2) for a, b, c in rows]
        return np.array(table, dtype=complex).T


@pytest.mark.parametrize("name", REAL_FUNCTIONS)
def test_real_function_and_derivatives_match_mpmath(name):
    function, reference, points = REAL_FUNCTIONS[name]
    expected = compute_expected(reference, points).real
    for executor in ("numpy", "compiled"):
        actual = evaluate_rows(lambda x: [function(x)], executor, points, order=2)
        np.testing.assert_allclose(actual[0], expected[0], rtol=2e-12)
        np.testing.assert_allclose(actual[1:], expected[1:], rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize("name", COMPLEX_FUNCTIONS)
def test_complex_function_and_derivatives_match_mpmath(name):
    function, reference = COMPLEX_FUNCTIONS[name]
    points = np.array([1.3 + 0.6j, -0.7 + 2j, -2.2 - 0.4j, 0.5 - 3j, 1e-7 + 2e-7j, 0.8, 1.1j, 9 + 1j])
    value, first, second = compute_expected(reference, points)

    def build_parts(x, y):
        result = function(x + 1j * y)
        return [result.real, result.imag]

    for executor in ("numpy", "compiled"):
        table = evaluate_rows(build_parts, executor, points.real, points.imag, order=2)
        np.testing.assert_allclose(table[0] + 1j * table[1], value, rtol=1e-12)
        np.testing.assert_allclose(table[2:4] + 1j * table[8:10], [first, 1j * first], rtol=1e-9, atol=1e-14)
        hessian = [second, 1j * second, 1j * second, -second]
        np.testing.assert_allclose(table[4:8] + 1j * table[10:14], hessian, rtol=1e-8, atol=1e-14)


@on_both_executors
@pytest.mark.parametrize(
    ("function", "reference"),
    [(lambda v: special.iv(v, 3), lambda v: mp.besseli(v, 3)), (special.zeta, mp.zeta)],
)
def test_derivative_by_order_matches_mpmath(executor, function, reference):
    actual = evaluate_rows(lambda v: [function(v)], executor, [1.7, 4.0], order=2)
    np.testing.assert_allclose(actual, compute_expected(reference, [1.7, 4.0]).real, rtol=1e-6)


def test_every_special_function_survives_saving(tmp_path):
    x = fk.Observable("x")
    formulae = {name: entry[0](x) for name, entry in REAL_FUNCTIONS.items()}
    formulae |= {f"complex {name}": entry[0](x + 0.5j).imag for name, entry in COMPLEX_FUNCTIONS.items()}
    formulae["riemann"] = special.zeta(x)
    assert {node.op for node in sort_nodes_topologically(formulae.values())} >= set(SPECIAL_FUNCTIONS)
    fk.save(tmp_path / "formulae.json", **formulae)
    loaded = fk.load(tmp_path / "formulae.json")
    assert [loaded[name].evaluate(0.4) for name in formulae] == [f.evaluate(0.4) for f in formulae.values()]


def test_real_formula_has_complex_attributes():
    formula = 2 * fk.Observable("x")
    assert formula.real is formula and formula.conj() is formula and formula.conjugate() is formula
    assert formula.imag.evaluate([1.0, 2.0]).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (special.factorial, r"factorial .*gamma\(n \+ 1\)"),
        (lambda x: special.polygamma(2, x), "polygamma .*zeta"),
        (lambda x: special.logsumexp([x, x]), "logaddexp"),
        (lambda x: stats.norm.cdf(1, x), "cdf"),
        (lambda x: special.gamma(1j * x), "gamma"),
        (np.cumsum, "cumsum"),
        (np.add.accumulate, "add.accumulate"),
        (np.modf, "modf"),
    ],
)
def test_untraceable_function_error_names_wrapper(function, message):
    with pytest.raises(fk.InputError, match=f"{message}.*fk.Function"):
        function(fk.Observable("x"))
