"""Python functions that mix the rows of a parameter-dependent argument, and saving of wrapped functions."""

import numpy as np
import pytest

import fitkit as fk

t, TIMES = fk.Observable("t"), np.linspace(0, 4, 60)
TOTALS, DERIVATIVES = np.cumsum(np.exp(-0.6 * TIMES)), -np.cumsum(TIMES * np.exp(-0.6 * TIMES))


def test_gradient_and_prediction_use_full_jacobian():
    curve = fk.Function(np.cumsum, np.exp(-fk.Parameter("rate", 0.6) * t))
    cost = fk.Chi2(curve, fk.Points(TIMES, TOTALS - 1, error=1.0))
    assert cost.gradient()[0] == pytest.approx(2 * DERIVATIVES.sum(), rel=1e-7)
    prediction = fk.Estimate({"rate": 0.6}, errors=[0.1]).predict(curve, TIMES)
    np.testing.assert_allclose(prediction.error, -0.1 * DERIVATIVES, rtol=1e-7)


def test_blind_argument_is_true_in_fit_and_blind_in_prediction():
    rate = fk.BlindParameter("rate", 0.6, phrase="coupled rows", scale=0.1)
    curve = fk.Function(np.cumsum, np.exp(-rate * t))
    result = fk.fit(curve, fk.Points(TIMES, TOTALS, error=0.1))
    assert result.unblind("coupled rows").values["rate"] == pytest.approx(0.6, rel=1e-6)
    expected = np.cumsum(np.exp(-result.values["rate"] * TIMES))
    np.testing.assert_allclose(result.predict(curve, TIMES).value, expected, rtol=1e-12)


def sum_plain(x, gain=1.0):
    return gain * np.cumsum(x)


def sum_packed(xs, gain=1.0):
    return gain * np.cumsum(xs[0]) + 0 * xs[1]


def sum_with_option(x, mode="left", gain=1.0):
    return gain * np.cumsum(x)


def sum_complex(x, gain=1.0):
    return (gain + 1j) * np.cumsum(x)


@pytest.mark.parametrize("function", [sum_plain, sum_packed, sum_with_option, sum_complex])
def test_fit_of_untraceable_function_is_saved(function, tmp_path):
    xs = {"u": TIMES, "v": TIMES**2} if function is sum_packed else TIMES
    ys = (3 + 1j if function is sum_complex else 3) * np.cumsum(TIMES)
    result, path = fk.fit(function, fk.Points(xs, ys, error=0.1)), tmp_path / "fit.json"
    with pytest.raises(fk.InputError, match=f"function '{function.__name__}'.*custom="):
        fk.save(path, result=result)
    fk.save(path, result=result, custom=[function])
    assert fk.fit(fk.load(path, custom=[function])["result"].cost).values["gain"] == pytest.approx(3)
