"""Python functions in a formula, against the same formula traced."""

import pickle

import numpy as np
import pytest
import scipy.special
from executors import compute_derivatives, on_both_executors

import fitkit as fk
from fitkit.errors import InputError
from fitkit.graph.tables import EVENTS, sum_over

x = fk.Observable("x")


def compute_peak(x, height, mean, width):
    return height * np.exp(-0.5 * ((x - mean) / width) ** 2)


def compute_offset_peak(x, height, mean, width):
    return 1000 * height + compute_peak(x, height, mean, width)


@pytest.mark.parametrize("function", [compute_peak, compute_offset_peak])
@pytest.mark.parametrize("unit", [1e-30, 1e-6, 1, 1e15])
@pytest.mark.parametrize("centre", [0, 1e-9, 3, 1e5])
def test_finite_differences_match_exact_derivatives_at_any_scale(function, unit, centre):
    scales = np.array([5 / unit, unit, unit])
    parameters = [fk.Parameter(*pair) for pair in zip("hmw", scales * [1, centre, 1], strict=True)]
    events = {x: unit * (centre + np.linspace(-1, 3, 9))}
    wrapped, traced = (
        compute_derivatives(sum_over(EVENTS, formula), parameters, "numpy", events)
        for formula in (fk.Function(function, x, *parameters), function(x, *parameters))
    )
    np.testing.assert_allclose(wrapped[1] * scales * unit, traced[1] * scales * unit, rtol=1e-9, atol=1e-6)
    square = np.outer(scales, scales * unit)
    np.testing.assert_allclose(wrapped[2] * square, traced[2] * square, atol=2e-4)


def test_finite_differences_resolve_small_change_on_large_offset():
    def compute_cost(mean):
        return 1e7 - 25 * np.exp(-0.5 * ((mean - 125) / 2) ** 2)

    mean = fk.Parameter("mean", 125.3)
    wrapped, traced = (
        compute_derivatives(root, [mean], "numpy")
        for root in (fk.Function(compute_cost, mean), compute_cost(mean))
    )
    np.testing.assert_allclose([wrapped[1], wrapped[2][0]], [traced[1], traced[2][0]], rtol=1e-4)


@pytest.mark.parametrize("rate", [0.0, 0.7, 3.0])
def test_float32_function_has_gradient_within_1e_3(rate):
    a, events = fk.Parameter("a", rate), np.linspace(0, 1, 50)
    root = sum_over(EVENTS, fk.Function(lambda x, a: np.exp(a * x).astype("f4"), x, a))
    slope = compute_derivatives(root, [a], "numpy", {x: events})[1][0]
    assert slope == pytest.approx(events @ np.exp(rate * events), rel=1e-3)


@pytest.mark.parametrize("distance", [8, 12, 40, 1e3, 1e5])
def test_gradient_vanishes_far_from_peak(distance):
    mean = fk.Parameter("mean", 1.0)
    root = sum_over(EVENTS, fk.Function(compute_offset_peak, x, 1, mean, 1))
    _, gradient, _ = compute_derivatives(root, [mean], "numpy", {x: 1 + distance * np.linspace(1, 30, 3000)})
    assert abs(gradient[0]) < 1e-7


@pytest.mark.parametrize("start", [0.0, 1e-14, 1e-9])
def test_stencil_uses_one_sided_differences_at_domain_boundary(start):
    def compute_guarded_exp(a, b):
        if a < 0:
            raise ValueError("negative")
        return np.exp(2 * a + b)

    a, b = fk.Parameter("a", start), fk.Parameter("b", 0.0)
    _, gradient, hessian = compute_derivatives(fk.Function(compute_guarded_exp, a, b), [a, b], "numpy")
    np.testing.assert_allclose([*gradient, *hessian.diagonal()], [2, 1, 4, 1], rtol=1e-5)
    assert hessian[0, 1] == pytest.approx(2, rel=1e-3)


@on_both_executors
def test_scalar_callback_runs_with_compiled_loop(executor):
    a = fk.Parameter("a", 1.3)
    root = sum_over(EVENTS, (x * scipy.special.j0(a)) ** 2)
    _, gradient, _ = compute_derivatives(root, [a], executor, {x: np.array([1.0, 2.0])})
    assert gradient[0] == pytest.approx(-10 * scipy.special.j0(1.3) * scipy.special.j1(1.3), rel=1e-9)


def test_callback_cannot_mutate_input_array():
    def double_in_place(x):
        x *= 2
        return x

    values = np.ones(3)
    assert (fk.Function(double_in_place, x) + x).evaluate(values).tolist() == [3, 3, 3]
    assert values.tolist() == [1, 1, 1]


def test_function_validates_callback_and_pickles():
    with pytest.raises(InputError, match=r"'diff' must return real numbers of shape \(3,\)"):
        fk.Function(np.diff, x).evaluate([1, 2, 3])
    with pytest.raises(InputError, match="a callable and its arguments"):
        fk.Function(x, np.exp)
    assert pickle.loads(pickle.dumps(fk.Function(np.negative, x))).evaluate(2) == -2
