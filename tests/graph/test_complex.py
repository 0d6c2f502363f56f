import pickle

import numpy as np
import pytest

import fitkit as fk

x, y = fk.Observable("x"), fk.Observable("y")
XS, YS = (grid.ravel() for grid in np.meshgrid([-3.0, -1e-3, 0.0, 0.7, 5.0], [-2.0, -1e-9, 0.0, 0.4]))

FORMULAE = {
    "arithmetic": lambda z, x: (2j - z) * (z + x) / (x - 1.5j) - x * np.complex128(1 + 2j) + -z / 4,
    "whole powers": lambda z, x: z**3 + (z + 1j) ** -2 + z**0 + np.square(z),
    "other powers": lambda z, x: (z + 1j) ** 1.3 + 2**z + (1 + 1j) ** x + (x + 4) ** 0.5j,
    "root": lambda z, x: np.sqrt(z),
    "root of a real number": lambda z, x: (x + 0j) ** 0.5,
    "functions": lambda z, x: np.exp(z) + np.sin(z) + 2 * np.cos(z) + np.log(z + 0.5) * np.conj(z),
    "parts": lambda z, x: abs(z) + 1j * np.angle(z) + np.real(z) * np.imag(z) * z.conjugate().imag,
    "branches": lambda z, x: np.where(x > 0, z, 1j) + np.where(x < 0, 2j, x),
    "real part alone varies": lambda z, x: x + 1j,
}


@pytest.mark.parametrize("formula", FORMULAE.values(), ids=FORMULAE)
def test_complex_formula_matches_numpy(formula):
    actual = formula(x + 1j * y, x).evaluate({"x": XS, "y": YS})
    assert actual == pytest.approx(formula(XS + 1j * YS, XS), rel=1e-13)


def test_complex_expression_supports_iadd_matmul_and_pickle():
    total = first = x + 1j
    total += 2j * x
    assert (first.evaluate([1.0])[0], total.evaluate([1.0])[0]) == (1 + 1j, 1 + 3j)
    rotated = np.array([[0, -1j], [1j, 0]]) @ (np.array([1, 2j]) * x)
    assert [entry.evaluate([3.0])[0] for entry in rotated] == [6, 3j]
    assert pickle.loads(pickle.dumps(total)).imag is total.imag


def test_squared_modulus_has_hessian_at_zero():
    a, b = fk.Parameter("a", 0.0), fk.Parameter("b", 0.0)
    assert fk.CustomCost(abs(a + 2j * b) ** 2).hessian() == pytest.approx(np.diag([2, 8]))
    assert np.isnan((np.sqrt(a - 1) ** 2).value)


def test_interference_model_normalises_and_recovers_phase():
    s = fk.Observable("s", 0.3, 1.5)
    size, phase = fk.Parameter("size", 0.5), fk.Parameter("phase", 1.0)

    def compute_intensity(s, size, phase):
        return abs(1 / (0.6 - s - 0.115j) + size * np.exp(1j * phase) / (0.96 - s - 0.05j)) ** 2

    grid = np.linspace(0.3, 1.5, 20_001)
    values = compute_intensity(grid, 0.5, 1.0)
    area = (values[1:] + values[:-1]).sum() / 2 * (grid[1] - grid[0])
    model = fk.Generic(compute_intensity(s, size, phase), s)
    assert model.pdf(grid[::5000]) == pytest.approx(values[::5000] / area, rel=1e-7)
    result = fk.fit(model, model.sample(5000, seed=1), start={"size": 0.3, "phase": 0.5})
    assert result.valid
    assert abs(result.values["phase"] - 1) < 3 * result.errors["phase"] < 0.2


def test_real_only_functions_reject_complex_operand():
    z = fk.Observable("t", 0, 1) + 1j
    for operation in (lambda: fk.Generic(z, fk.Observable("t", 0, 1)), lambda: z < 1, lambda: np.floor(z)):
        with pytest.raises(fk.InputError, match=r"complex.*abs\(z\)"):
            operation()
