"""ln p and ln(1 - p) where p rounds to 0 or 1, against mpmath."""

import mpmath as mp
import numpy as np
import pytest
from executors import evaluate_rows
from scipy import optimize, special

import fitkit as fk

PLATEAU = fk.Parameter("plateau", 1.0)
STEP, TAIL = [-30.0, -0.6, 0.0, 2.0, 12.0, 30.0], [1e-12, 0.3, 50.0, 800.0]


def compute_expit(x):
    return 1 / (1 + mp.exp(-x))


PROBABILITIES = {
    "ndtr": (special.ndtr, mp.ncdf, [*STEP, 40.0]),
    "erf": (lambda x: 0.5 * (1 + special.erf(x)), lambda x: (1 + mp.erf(x)) / 2, STEP),
    "erf terms": (lambda x: special.erf(x) / 2 + 0.5, lambda x: (1 + mp.erf(x)) / 2, STEP),
    "erfc": (lambda x: 1 - special.erfc(x) / 2, lambda x: (1 + mp.erf(x)) / 2, STEP),
    "expit": (special.expit, compute_expit, [*STEP, -800.0, 800.0]),
    "logistic": (lambda x: 1 / (1 + np.exp(-x)), compute_expit, [*STEP, -800.0, 800.0]),
    "odds": (lambda x: np.exp(x) / (np.exp(x) + 1), compute_expit, [*STEP, -800.0]),
    "tanh": (lambda x: (1 + np.tanh(x)) / 2, lambda x: compute_expit(2 * x), [*STEP, -400.0, 400.0]),
    "exp": (lambda x: 1 - np.exp(-x), lambda x: 1 - mp.exp(-x), TAIL),
    "gammainc": (lambda x: special.gammainc(2, x), lambda x: 1 - (1 + x) * mp.exp(-x), [0.3, 90.0]),
    "expm1": (lambda x: -np.expm1(-x), lambda x: 1 - mp.exp(-x), TAIL),
    "gompertz": (
        lambda x: 1 - np.exp(-np.exp(x)),
        lambda x: 1 - mp.exp(-mp.exp(x)),
        [-800.0, -30.0, 0.0, 6.0],
    ),
    "product": (lambda x: special.ndtr(x) * special.expit(x), lambda x: mp.ncdf(x) * compute_expit(x), STEP),
    "plateau": (lambda x: PLATEAU * special.ndtr(x), mp.ncdf, STEP),
    "logistic plateau": (lambda x: PLATEAU / (1 + np.exp(-x)), compute_expit, [*STEP, 60.0]),
    "erf plateau": (lambda x: 0.5 * PLATEAU * (1 + special.erf(x)), lambda x: (1 + mp.erf(x)) / 2, STEP),
}


@pytest.mark.parametrize("name", PROBABILITIES)
def test_logarithms_and_derivatives_match_mpmath(name):
    function, reference, points = PROBABILITIES[name]
    with mp.workdps(470):
        step = mp.mpf(1e-25)
        samples = [[reference(mp.mpf(x) + k * step) for k in (-1, 0, 1)] for x in points]
        logarithms = [[[mp.log(abs(p - end)) for p in row] for row in samples] for end in (0, 1, 1)]
        table = [[(b, (c - a) / (2 * step), (a - 2 * b + c) / step**2) for a, b, c in t] for t in logarithms]
    by_output = np.array(table, dtype=float).transpose(0, 2, 1)
    expected = np.concatenate([by_output[:, 0], *by_output[:, 1:]])

    def build_logarithms(x):
        return [np.log(function(x)), np.log(1 - function(x)), np.log1p(-function(x))]

    for executor in ("numpy", "compiled"):
        actual = evaluate_rows(build_logarithms, executor, points, order=2)
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-13)


def test_large_factor_of_exponential_does_not_cancel():
    x, scale = fk.Observable("x"), fk.Parameter("scale", 1e20)
    assert np.log(1 - scale * np.exp(-x)).evaluate(47.0) == pytest.approx(np.log(1 - 1e20 * np.exp(-47)))
    assert np.log(1 - np.exp(-x) * np.exp(x - 1)).evaluate(50.0) == pytest.approx(np.log(1 - np.exp(-1)))


def test_logarithm_of_selected_outcome_is_accurate():
    x, passed = fk.Observable("x"), fk.Observable("passed")
    p, columns = special.ndtr(x), {"x": [45.0, -45.0, 1.0], "passed": [0, 1, 1]}
    for likelihood in (np.where(passed, p, 1 - p), passed * p + (1 - passed) * (1 - p)):
        assert np.log(likelihood).evaluate(columns) == pytest.approx(special.log_ndtr([-45, -45, 1]))


def test_density_of_complement_is_accurate_in_tail():
    x = fk.Observable("x", 0, 50)
    model = fk.Generic(1 - special.ndtr(x), x)
    assert model.logpdf(45.0) == pytest.approx(special.log_ndtr(-45.0) + 0.5 * np.log(2 * np.pi))


def test_binomial_fit_starts_where_efficiency_rounds_to_one():
    rng = np.random.default_rng(4)
    xs = rng.uniform(0, 200, 800)
    passed = rng.random(800) < special.expit((xs - 120) / 15)

    def compute_nll(values):
        return -special.log_expit(np.where(passed, 1, -1) * (xs - values[0]) / values[1]).sum()

    x, middle, width = fk.Observable("x"), fk.Parameter("middle", 60), fk.Parameter("width", 1)
    model = fk.Binomial(fk.Observable("k", 0, 1), 1, 0.5 + 0.5 * np.tanh((x - middle) / (2 * width)))
    cost = fk.NLL(model, fk.Dataset({"x": xs, "k": passed}))
    assert cost() == pytest.approx(2 * compute_nll([60, 1]))
    expected = optimize.minimize(compute_nll, [120, 15], method="Nelder-Mead").x
    assert list(fk.fit(cost).values.values()) == pytest.approx(expected, abs=1e-3)
