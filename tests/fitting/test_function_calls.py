"""Steps towards a minimum differentiate a Python function with fewer calls, which must not affect results."""

import numpy as np
import pytest

import fitkit as fk

XS = np.linspace(0, 10, 200)


def compute_curve(x, height, rate, frequency):
    return height * np.exp(-rate * x) * np.cos(frequency * x)


def fit_curve(wrap_function):
    ys = np.random.default_rng(2).normal(compute_curve(XS, 3, 0.2, 2), 0.05)
    parameters = map(fk.Parameter, ("height", "rate", "frequency"), (2.5, 0.15, 1.9), strict=True)
    return fk.fit(wrap_function(fk.Observable("x"), *parameters), fk.Points(XS, ys, 0.05))


@pytest.mark.parametrize(("noise", "tolerance"), [(0, 1e-5), (1e-11, 1e-3)])
def test_fit_matches_exact_derivatives(noise, tolerance):
    def compute_noisy_curve(x, *values):
        return compute_curve(x, *values) * (1 + noise * np.sin(1e12 * sum(values) + 1e3 * x))

    expected, actual = fit_curve(compute_curve), fit_curve(lambda *a: fk.Function(compute_noisy_curve, *a))
    assert actual.valid
    for name, error in expected.errors.items():
        assert actual.values[name] == pytest.approx(expected.values[name], abs=10 * tolerance * error)
        assert actual.errors[name] == pytest.approx(error, rel=tolerance)


def test_forward_differences_reduce_call_count(monkeypatch):
    def count_calls():
        calls = []
        fit_curve(lambda *a: fk.Function(lambda *v: calls.append(1) or compute_curve(*v), *a))
        return len(calls)

    call_count = count_calls()
    monkeypatch.setattr("fitkit.graph.finite_differences._MAX_FORWARD_ERROR", 0.0)
    # Two Gauss-Newton steps each take 1 call instead of 4 for each of 3 parameters.
    assert call_count <= count_calls() - 2 * 3 * 3
