"""Curves that are Python functions: tracing, and functions that depend on all rows."""

import functools
import math

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import odeint
from scipy.interpolate import interp1d
from scipy.optimize import curve_fit, least_squares

import fitkit as fk
from fitkit.engine.row_independence import validate_independent_rows

TIMES = np.linspace(0.5, 6, 40)
SIGNALS = np.random.default_rng(3).normal(4 * np.exp(-TIMES / 1.7), 0.05)
POINTS = fk.Points(TIMES, SIGNALS, error=0.05)


def compute_decay(t, height=1.0, tau=2.0):
    return height * np.exp(-t / tau)


def compute_decay_in_loop(t, height=1.0, tau=2.0):
    return np.array([height * np.exp(-time / tau) for time in t])


def compute_decay_by_type(t, height=1.0, tau=2.0):
    return height * np.exp(-t / tau) if isinstance(t, np.ndarray) else height + tau * t


def compute_decay_with_options(t, height=1.0, is_negative=False, tau=2, *, offset=0.0):
    return np.array(list(compute_decay(t, height, tau))) * (-1 if is_negative else 1) + offset


def integrate_decay(t, height, tau):
    """Solve the decay from the first row, whose time is 0.5."""
    return odeint(lambda amount, _: -amount / tau, height * np.exp(-0.5 / tau), t, rtol=1e-12, atol=1e-13)[
        :, 0
    ]


@pytest.mark.parametrize(
    ("function", "is_traced"),
    [
        (compute_decay, True),
        (lambda t, height, tau=2.0: height * np.exp(-t / tau), True),
        (
            functools.partial(lambda t, unit, height=1, tau=2: unit * compute_decay(t, height, tau), unit=1),
            True,
        ),
        (compute_decay_in_loop, False),
        (np.vectorize(lambda t, height=1, tau=2: height * math.exp(-t / tau)), False),
        (compute_decay_by_type, False),
        (compute_decay_with_options, False),
    ],
)
def test_python_function_matches_curve_fit(function, is_traced):
    expected, covariance = curve_fit(compute_decay, TIMES, SIGNALS, sigma=[0.05] * 40, absolute_sigma=True)
    result = fk.fit(function, POINTS, errors="fisher")
    assert result.valid
    assert result.free == ("height", "tau")
    assert result.cost.traits.has_exact_derivatives == is_traced
    assert_allclose(list(result.values.values()), expected, rtol=1e-5)
    assert_allclose(result.covariance.matrix, covariance, rtol=1e-4)
    assert_allclose(
        result.predict(function, [0, 9]).value, compute_decay(np.array([0, 9]), *expected), rtol=1e-4
    )


def test_python_function_takes_start_fix_and_parameter_defaults():
    shape = np.exp(-TIMES / 1.5)
    result = fk.fit(compute_decay, POINTS, start={"height": 3}, fix={"tau": 1.5})
    assert result.values["height"] == pytest.approx(shape @ SIGNALS / (shape @ shape))
    limited = fk.Parameter("tau", 1.0, limits=(0.1, 1.5))
    result = fk.fit(lambda t, height=1, tau=limited: compute_decay(t, height, tau), POINTS)
    assert result.values["tau"] == pytest.approx(1.5)


@pytest.mark.parametrize(
    "function",
    [
        lambda v, u, a, b: a * u + b * v,
        lambda x, a, b: a * x[0] + b * x[1],
        lambda x, a, b: x.T @ np.array([a, b]),
    ],
)
def test_python_function_takes_several_variables(function):
    u, v = np.random.default_rng(0).normal(size=(2, 9))
    result = fk.fit(function, fk.Points({"u": u, "v": v}, 2 * u - 3 * v, error=0.1))
    assert dict(result.values) == pytest.approx({"a": 2, "b": -3})


def test_python_function_needs_named_parameters():
    with pytest.raises(fk.InputError, match=r"name x and each parameter"):
        fk.fit(lambda x, *coefficients: x, POINTS)
    with pytest.raises(fk.InputError, match="the variable 'x' alone or all"):
        fk.fit(lambda x, a: a * x[0], fk.Points({"x": TIMES, "y": TIMES}, SIGNALS))
    with pytest.raises(fk.InputError, match=r"needs fk\.Points"):
        fk.fit(compute_decay, fk.Dataset({"t": TIMES}))


@pytest.mark.parametrize(("ranges", "x_error"), [(None, None), ([(1, 2), (4, 5)], 1e-7)])
def test_function_receives_all_rows_in_order(ranges, x_error):
    xs, calls = np.random.default_rng(0).permutation(np.linspace(0, 6, 25_000)), []

    def accumulate(x, gain):
        calls.append(x.shape == xs.shape and np.abs(x - xs).max() < 0.1)
        return gain * np.cumsum(x)

    points = fk.Points(xs, 0.7 * np.cumsum(xs), error=1, x_error=x_error)
    curve = fk.Function(accumulate, fk.Observable("x"), fk.Parameter("gain", 0.69))
    result = fk.fit(curve, points, ranges=ranges)
    assert result.values["gain"] == pytest.approx(0.7, rel=1e-8)
    assert_allclose(result.predict(curve, xs).value, points.y, rtol=1e-8)
    assert all(calls)


@pytest.mark.parametrize("x_error", [0.0, 0.04])
def test_ode_solution_matches_closed_form_in_fit_toys_and_plot(x_error):
    is_fitted = TIMES > 1.5

    def compute_residuals(values):
        curve = compute_decay(TIMES, *values)
        return ((SIGNALS - curve) / np.hypot(0.05, x_error * curve / values[1]))[is_fitted]

    t, height, tau = fk.Observable("t"), fk.Parameter("height", 3), fk.Parameter("tau", 2)
    points = fk.Points(TIMES, SIGNALS, error=0.05, x_error=x_error or None)
    result = fk.fit(fk.Function(integrate_decay, t, height, tau), points, ranges=[(1.5, None)])
    expected = least_squares(compute_residuals, [4, 1.7], xtol=1e-12).x
    assert_allclose(list(result.values.values()), expected, rtol=1e-5)
    assert result.cost.remeasured(result, None)(at=result) == pytest.approx(0, abs=1e-12)
    ax = fk.plot(result)
    line_x, line_y = ax.lines[0].get_data()
    plt.close(ax.figure)
    assert len(line_x) > 500
    assert_allclose(line_y, compute_decay(line_x, *expected), rtol=1e-4)


def test_plot_draws_cumulative_sum_at_data_rows():
    points = fk.Points(TIMES, 2 * np.cumsum(TIMES), error=1)
    ax = fk.plot(fk.fit(lambda x, gain=1.0: gain * np.cumsum(x), points))
    plt.close(ax.figure)
    assert_allclose(ax.lines[0].get_xydata(), np.column_stack([TIMES, points.y]), rtol=1e-7)


@pytest.mark.parametrize(
    "function", [lambda x, a: a * np.cumsum(x), lambda x, a: a * x / x.max(), lambda x, a: x - a * x[0]]
)
def test_row_dependent_function_is_detected(function):
    x, a = fk.Observable("x", 1, 3), fk.Parameter("a")
    validate_independent_rows(fk.Function(lambda x, a: np.interp(x, [1, 2], [a, 1]), x, a), "PDF")
    with pytest.raises(fk.InputError, match="rows must be independent"):
        validate_independent_rows(fk.Function(function, x, a), "PDF")


def test_row_independence_probe_accepts_function_with_restricted_domain():
    table, condition = interp1d([100, 200], [1, 2]), fk.Observable("temperature")
    model = fk.Gaussian(fk.Observable("x", -50, 50), 0, fk.Function(table, condition))
    assert model.pdf({"x": 0, "temperature": 200}) == pytest.approx(1 / np.sqrt(8 * np.pi))


@pytest.mark.parametrize("errordef", [0.5, 1, 4])
def test_custom_cost_divides_by_errordef(errordef):
    def compute_cost(mean):
        return errordef * ((mean - 1) / 0.3) ** 2

    compute_cost.errordef = errordef
    assert fk.fit(fk.CustomCost(compute_cost, [fk.Parameter("mean", 0)])).errors["mean"] == pytest.approx(0.3)
    compute_cost.errordef = 0
    with pytest.raises(fk.InputError, match="errordef=0"):
        fk.CustomCost(compute_cost, [fk.Parameter("mean", 0)])
