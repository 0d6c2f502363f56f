import functools
import itertools

import mpmath
import numpy as np
import pytest
import scipy.special
from executors import evaluate_rows, on_both_executors
from numpy.testing import assert_allclose

from fitkit.graph.functions import faddeeva_imag, faddeeva_real

XS = [
    0,
    1e-9,
    0.124,
    0.125,
    0.25,
    0.5,
    -0.9,
    1.7,
    3.1,
    -4.4,
    5.3,
    5.76,
    6.25,
    6.5,
    7.1,
    7.99,
    8.01,
    12,
    25,
    1e3,
    -1e7,
]
YS = [0, 1e-30, 1e-12, 1e-6, 1e-3, 0.2, 0.99, 1.5, 4, 6.2, 6.4, 7.9, 8.1, 50, 1e6]
X, Y = np.array(list(itertools.product(XS, YS))).T


def build_parts(x, y):
    return [faddeeva_real(x, y), faddeeva_imag(x, y)]


@functools.cache
def compute_reference():
    """w, w' and w'' on the grid."""
    rows = []
    with mpmath.workdps(120):
        for x, y in zip(X, Y, strict=True):
            z = mpmath.mpc(x, y)
            w = mpmath.exp(-z * z) * mpmath.erfc(-1j * z)
            derivative = -2 * z * w + 2j / mpmath.sqrt(mpmath.pi)
            rows.append([complex(value) for value in (w, derivative, -2 * z * derivative - 2 * w)])
    return np.array(rows).T


@on_both_executors
def test_faddeeva_parts_keep_relative_accuracy(executor):
    real, imag = evaluate_rows(build_parts, executor, X, Y)
    assert_allclose(real, compute_reference()[0].real, rtol=5e-13, atol=1e-100)
    assert_allclose(imag, compute_reference()[0].imag, rtol=5e-13, atol=1e-100)


@on_both_executors
def test_faddeeva_derivatives_match_mpmath_at_large_modulus(executor):
    real, imag = evaluate_rows(build_parts, executor, X, Y, order=2)[2:].reshape(2, 6, -1)
    _, derivative, second_derivative = compute_reference()
    assert_allclose((real + 1j * imag)[:2], [derivative, 1j * derivative], rtol=1e-11)
    assert_allclose(
        (real + 1j * imag)[2:],
        [second_derivative, 1j * second_derivative, 1j * second_derivative, -second_derivative],
        rtol=1e-9,
    )
    is_in_tail = abs(X) > 2
    assert_allclose(real[0, is_in_tail], derivative.real[is_in_tail], rtol=1e-10, atol=1e-100)


@on_both_executors
def test_faddeeva_handles_infinity_nan_and_negative_y(executor):
    x, y = [np.inf, 1, 1e200, np.nan, 1, 1], [1, np.inf, 1e200, 1, np.nan, -0.1]
    expected = [0, 0, 0.5e-200 / np.sqrt(np.pi), np.nan, np.nan, np.nan]
    assert_allclose(evaluate_rows(build_parts, executor, x, y), [expected, expected], rtol=1e-14)


@on_both_executors
@pytest.mark.parametrize(("sigma", "gamma"), [(0.3, 1.2), (0, 1.2), (0.3, 0), (1e-9, 1.2)])
def test_voigt_profile_matches_scipy(executor, sigma, gamma):
    x = np.linspace(-9, 9, 37)
    (actual,) = evaluate_rows(
        lambda *c: [scipy.special.voigt_profile(*c)], executor, x, 0 * x + sigma, 0 * x + gamma
    )
    assert_allclose(actual, scipy.special.voigt_profile(x, sigma, gamma), rtol=1e-12)
