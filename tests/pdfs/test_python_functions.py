"""Narrow peaks and row dependence inside an `fk.Function`, in integrals that have no dense scan."""

import numpy as np
import pytest
from scipy import integrate, stats

import fitkit as fk
from fitkit.engine import Evaluator

x, z = fk.Observable("x", 2, 52), fk.Observable("z", 0.5, 1.5)


def compute_spectrum(x, position=19.4321):
    return 0.02 + stats.norm.pdf(x, position, 5e-5)


def test_conditional_and_joint_integrals_include_narrow_peak():
    formula = fk.Function(lambda x, z: z * compute_spectrum(x), x, z)
    assert fk.Generic(formula, x).pdf({"x": 5, "z": 0.7}) == pytest.approx(0.01, rel=1e-8)
    assert fk.Generic(formula, [z, x]).pdf({"x": 5, "z": 0.7}) == pytest.approx(0.007, rel=1e-6)


def test_conditional_integral_follows_peak_at_argument():
    model = fk.Generic(fk.Function(compute_spectrum, x, 20 * z), x)
    np.testing.assert_allclose(model.pdf({"x": 5, "z": [0.6123, 1.3456]}), 0.01, rtol=1e-8)


def test_conditional_integral_rejects_peak_at_unknown_position():
    with pytest.raises(fk.InputError, match="moving peak in 'x'"):
        fk.Generic(fk.Function(lambda x, z: compute_spectrum(x, 20 * z), x, z), x)


def test_convolution_includes_narrow_peak():
    model = fk.Convolution(fk.Generic(fk.Function(compute_spectrum, x), x), fk.Gaussian(x, 0, 1))
    assert model.pdf(20.0) == pytest.approx(0.01 + stats.norm.pdf(20, 19.4321) / 2, rel=1e-6)


def solve_decay(times):
    return integrate.odeint(lambda amount, _: -0.1 * amount, 1, np.r_[0, times])[1:, 0]


@pytest.mark.parametrize(
    "build",
    [
        lambda: fk.Generic(fk.Function(solve_decay, x), x),
        lambda: fk.Generic(fk.Function(np.sort, x), x),
        lambda: fk.integral(fk.Function(np.cumsum, x), x, 2, 3),
        lambda: fk.Mixture([fk.Gaussian(x, 9, 1), fk.Uniform(x)], [fk.Function(lambda z: z / z.max(), z)]),
    ],
)
def test_row_dependent_function_is_rejected(build):
    with pytest.raises(fk.InputError, match="rows must be independent"):
        build()


def test_evaluator_reuses_difference_step_while_accurate():
    arguments = []

    def evaluate_peak(x, mean):
        arguments.append(mean)
        return np.exp(-(((x - mean) * (1 if mean < 1500 else 1000)) ** 2))

    x, mean = fk.Observable("x"), fk.Parameter("mean")
    evaluator = Evaluator(
        [fk.Function(evaluate_peak, x, mean)], [mean], {x: [1000.5, 2000.0005]}, by=[mean], order=1
    )
    assert evaluator([1000.0])[1, 0] == pytest.approx(np.exp(-0.25), rel=1e-7)
    assert len(arguments) > 5
    arguments.clear()
    assert evaluator([1000.1])[1, 0] == pytest.approx(0.8 * np.exp(-0.16), rel=1e-7)
    assert len(arguments) == 5
    assert evaluator([2000.0])[1, 1] == pytest.approx(1000 * np.exp(-0.25), rel=1e-6)
