"""NIST's Statistical Reference Datasets for regression, all with default settings."""

import re

import numpy as np
import pytest
from numpy import arctan, cos, exp, pi, sin

import fitkit as fk


def sum_exponentials(b, x):
    return b[0] * exp(-b[1] * x) + b[2] * exp(-b[3] * x) + b[4] * exp(-b[5] * x)


def sum_gaussians(b, x):
    first, second = (b[k] * exp(-((x - b[k + 1]) ** 2) / b[k + 2] ** 2) for k in (2, 5))
    return b[0] * exp(-b[1] * x) + first + second


def divide_polynomials(b, x):
    degree = len(b) // 2
    denominator = 1 + sum(b[degree + k] * x**k for k in range(1, degree + 1))
    return sum(b[k] * x**k for k in range(degree + 1)) / denominator


def sum_sinusoids(b, x):
    periods = {1: 12, 4: b[3], 7: b[6]}
    return b[0] + sum(b[k] * cos(2 * pi * x / t) + b[k + 1] * sin(2 * pi * x / t) for k, t in periods.items())


NONLINEAR = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    **dict.fromkeys(["BoxBOD", "Misra1a"], lambda b, x: b[0] * (1 - exp(-b[1] * x))),
    **dict.fromkeys(["Chwirut1", "Chwirut2"], lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x)),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": sum_sinusoids,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    **dict.fromkeys(["Gauss1", "Gauss2", "Gauss3"], sum_gaussians),
    **dict.fromkeys(["Hahn1", "Kirby2", "Thurber"], divide_polynomials),
    **dict.fromkeys(["Lanczos1", "Lanczos2", "Lanczos3"], sum_exponentials),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, time, temperature: b[0] - b[1] * time * exp(-b[2] * temperature),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
}
LINEAR = ["Filip", "Longley", "NoInt1", "NoInt2", "Norris", "Pontius", *(f"Wampler{k}" for k in range(1, 6))]
#: The datasets and starts from which MIGRAD alone may not converge.
MINUIT_FAILURES = {("Eckerle4", 0), ("MGH10", 0), ("MGH17", 0), ("Lanczos1", 0), ("Lanczos1", 1)}


def read_dataset(path):
    """Return the parameter names and table, the observables, their columns, y and the certified std."""
    header = path.read_text().splitlines()[:60]
    rows = [line.replace("=", " ").split() for line in header if re.match(r"\s*[bB]\d+\s+=?\s*-?\d", line)]
    residual_std = float(re.search(r"Residual\s+Standard Deviation:?\s+(\S+)", "\n".join(header))[1])
    y, *xs = np.loadtxt(path, skiprows=60).T
    columns = {f"x{k}": x for k, x in enumerate(xs)}
    table = np.array([row[1:] for row in rows], dtype=float)
    return [row[0] for row in rows], table, list(map(fk.Observable, columns)), columns, y, residual_std


@pytest.mark.parametrize("with_errors", [False, True])
@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("name", NONLINEAR)
def test_nonlinear_fit_matches_certified_values(reference, name, start, with_errors):
    names, table, xs, columns, y, residual_std = read_dataset(
        reference / "nist" / "nonlinear" / f"{name}.dat"
    )
    b = [fk.Parameter(*pair) for pair in zip(names, table[:, start], strict=True)]
    points = fk.Points(columns, np.log(y) if name == "Nelson" else y, residual_std if with_errors else None)
    result = fk.fit(NONLINEAR[name](b, *xs), points, errors="fisher")
    assert result.valid, result
    np.testing.assert_allclose(list(result.values.values()), table[:, 2], rtol=1e-6)
    np.testing.assert_allclose(
        result.covariance.errors, table[:, 3], rtol=1e-2 if name == "Lanczos1" else 1e-4
    )


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("name", NONLINEAR)
def test_minuit_agrees_with_default_or_is_invalid(reference, name, start):
    names, table, xs, columns, y, residual_std = read_dataset(
        reference / "nist" / "nonlinear" / f"{name}.dat"
    )
    model = NONLINEAR[name]([fk.Parameter(*pair) for pair in zip(names, table[:, start], strict=True)], *xs)
    points = fk.Points(columns, np.log(y) if name == "Nelson" else y, residual_std)
    result = fk.fit(model, points, minimiser="minuit")
    assert result.valid or (name, start) in MINUIT_FAILURES, result
    if result.valid:
        values = np.array(list(result.values.values()))
        assert np.abs((values - table[:, 2]) / table[:, 3]).max() < 0.01
    # In the curved valley of Bennett5, the Hessian changes by over 10% within MIGRAD's tolerance.
    if result.valid and name != "Bennett5":
        expected = fk.fit(model, points).covariance.errors
        np.testing.assert_allclose(result.covariance.errors, expected, rtol=0.02)


@pytest.mark.parametrize("errors", ["none", "given", "matrix"])
@pytest.mark.parametrize("name", LINEAR)
def test_linear_fit_matches_certified_values(reference, name, errors):
    names, table, xs, columns, y, residual_std = read_dataset(reference / "nist" / "linear" / f"{name}.dat")
    basis = [1, *xs] if len(xs) > 1 else [xs[0] ** int(key[1:]) for key in names]
    model = sum(fk.Parameter(key) * term for key, term in zip(names, basis, strict=True))
    sigma = residual_std or 1.0
    options = {"none": {}, "given": {"error": sigma}, "matrix": {"covariance": sigma**2 * np.eye(len(y))}}
    result = fk.fit(model, fk.Points(columns, y, **options[errors]))
    assert result.valid, result
    np.testing.assert_allclose(list(result.values.values()), table[:, 0], rtol=1e-6)
    if residual_std:
        np.testing.assert_allclose(result.covariance.errors, table[:, 1], rtol=1e-6)
