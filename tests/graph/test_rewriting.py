"""Formulae at their edges and poles, where rounding or the chain rule would give NaN."""

import numpy as np
import pytest
import scipy.optimize
import scipy.special as special
from executors import compute_derivatives, on_both_executors

import fitkit as fk
from fitkit.engine import Evaluator
from fitkit.graph.logarithms import build_stable_log
from fitkit.graph.tables import EVENTS, sum_over

x, a, b = fk.Observable("x", 0, 10), fk.Parameter("a", 7.0), fk.Parameter("b", 2.0)


@on_both_executors
def test_quotient_is_exact_at_threshold(executor):
    zeros = [
        np.sqrt(a * a - x * x),
        np.sqrt(x / a - 1),
        (1 - (x / a) ** 2) ** 1.5,
        np.floor(x / a) - 1,
        x / a < 1,
    ]
    for threshold in [49.0, *np.linspace(1, 100, 30)]:
        assert not Evaluator(zeros, [a], {x: [threshold]}).force(executor)([threshold]).any()


@on_both_executors
@pytest.mark.parametrize("exponent", [-1, -2, -0.7])
def test_sigmoid_has_finite_derivatives_when_exp_overflows(executor, exponent):
    root = sum_over(EVENTS, ((1 + np.exp((a - x) / b)) ** exponent - 0.25) ** 2)
    near = compute_derivatives(root, [a, b], executor, {x: np.array([6.0])})
    far = compute_derivatives(root, [a, b], executor, {x: np.array([6.0, -900.0, -1300.0, -5000.0, 5000.0])})
    np.testing.assert_allclose(far[1], near[1], rtol=1e-13)
    np.testing.assert_allclose(far[2], near[2], rtol=1e-13)


SATURATED_AT_ZERO = [
    1 / (1 + (a / x) ** b),
    np.exp(-a * b / x),
    np.exp(-a * b * x**-1.5),
    np.exp(a * b * np.log(x)),
    special.erf((np.log(x) - a) / b),
    special.expit(b * np.log(x / a)),
    special.ndtr((x - a) / (b * np.sqrt(x))),
    np.tanh(a / b / x),
    np.arctan(a * b / x),
    np.exp(-np.exp(a * b * (60 - 9.99 * x))),
    build_stable_log(np.exp(-a * b / x) + 1),
]


@pytest.mark.parametrize("formula", SATURATED_AT_ZERO, ids=range(len(SATURATED_AT_ZERO)))
def test_saturated_row_at_pole_has_zero_derivatives(formula):
    root = sum_over(EVENTS, formula)
    without_pole, with_pole = (
        compute_derivatives(root, [a, b], "numpy", {x: rows}) for rows in ([6.0], [6.0, 0.0])
    )
    assert without_pole[1].all()
    np.testing.assert_allclose(with_pole[1], without_pole[1], rtol=1e-13, equal_nan=False)
    np.testing.assert_allclose(with_pole[2], without_pole[2], rtol=1e-13, equal_nan=False)


def test_hill_fit_with_zero_dose_matches_curve_fit():
    def compute_hill(dose, half, power):
        return 1 / (1 + (half / dose) ** power)

    doses = np.linspace(0, 10, 21)
    with np.errstate(divide="ignore"):
        responses = np.random.default_rng(0).normal(compute_hill(doses, 6.0, 1.5), 0.01)
        expected, _ = scipy.optimize.curve_fit(compute_hill, doses, responses, [7, 2])
    result = fk.fit(compute_hill(x, a, b), fk.Points(doses, responses, error=0.01))
    assert result.valid
    np.testing.assert_allclose(list(result.values.values()), expected, rtol=1e-5)


@on_both_executors
def test_sqrt_derivative_is_zero_only_for_locally_constant_operand(executor):
    zero_factor = fk.Parameter("switched_off", 0.0)
    root = a * b + np.sqrt(2 * np.maximum(b - a, 0)) + (zero_factor * a) ** 0.3
    _, gradient, hessian = compute_derivatives(root, [a, b], executor)
    assert (gradient.tolist(), hessian.tolist()) == ([2, 7], [[0, 1], [1, 0]])
    assert compute_derivatives(np.sqrt(3 * zero_factor), [zero_factor], executor)[1][0] == np.inf
