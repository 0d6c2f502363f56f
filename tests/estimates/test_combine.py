import math

import numpy as np
import pytest
from pytest import approx

import fitkit as fk


def build_estimate(value, error, name="m"):
    return fk.Estimate({name: value}, errors=[error])


def fit_gaussian(events, **options):
    model = fk.Gaussian(fk.Observable("x", -50, 50), fk.Parameter("m", 0.0), fk.Parameter("s", 1.0))
    return fk.fit(model, fk.Dataset({"x": events}), **options)


def test_combine_sums_information_for_any_name_order():
    first, second = np.array([[4.0, 1], [1, 2]]), np.array([[1.0, -0.5], [-0.5, 3]])
    combination = fk.combine(
        [fk.Estimate({"a": 1, "b": 2}, first), fk.Estimate({"b": 4, "a": 0}, second[::-1, ::-1])]
    )
    covariance = np.linalg.inv(np.linalg.inv(first) + np.linalg.inv(second))
    values = covariance @ (np.linalg.solve(first, [1, 2]) + np.linalg.solve(second, [0, 4]))
    assert list(combination.values.values()) == approx(values)
    assert combination.covariance.matrix == approx(covariance)
    assert (combination.chi2, combination.ndf) == approx(
        ([1, -2] @ np.linalg.solve(first + second, [1, -2]), 2)
    )


def test_combine_is_associative():
    a, b, c = build_estimate(1, 1), build_estimate(2, 2), build_estimate(4, 3)
    steps, once = fk.combine([fk.combine([a, b]), c]), fk.combine(iter([a, b, c]))
    assert (steps.values["m"], steps.errors["m"]) == approx((once.values["m"], 6 / 7))


def test_cross_covariance_accepts_labels_indices_or_matrix():
    a, b = build_estimate(1.5, math.sqrt(0.1125)), build_estimate(1.0, math.sqrt(0.05))
    for estimates, cross_covariance in [
        ([a, b], 0.06),
        ([a, b], {(1, 0): [[0.06]]}),
        ({"A": a, "B": b}, {("A", "B"): 0.06}),
    ]:
        combination = fk.combine(estimates, cross_covariance=cross_covariance)
        assert (combination.values["m"], combination.errors["m"]) == approx((0.882353, 0.218282), rel=5e-6)


def test_combine_preserves_precision_far_from_origin():
    def build_line_estimate(height):  # known to ±0.3 at x = 1e9, with a slope of 0.5 ± 0.1
        factor = fk.Covariance.from_factor([[0.3, -1e8], [0, 0.1]])
        return fk.Estimate({"a": height - 5e8, "b": 0.5}, factor)

    extrapolated = fk.combine([build_line_estimate(2), build_line_estimate(3)]).propagate(
        fk.Parameter("a") + 1e9 * fk.Parameter("b")
    )
    assert (extrapolated.value, extrapolated.error) == approx((2.5, 0.3 / math.sqrt(2)), rel=1e-5)


def test_combine_excludes_fixed_parameters_from_inputs():
    first, second = fit_gaussian([1, 2, 3], fix={"s": 1}), fit_gaussian([6], fix={"s": 1})
    combination = fk.combine([first, second])
    assert (combination.values["m"], combination.errors["m"], combination.ndf) == approx(
        (3, 0.5, 1), rel=1e-3
    )
    assert (combination.values["s"], combination.errors["s"], combination.free) == (1, 0, ("m",))
    assert fk.combine([combination, build_estimate(2, 0.1, "s")]).values["s"] == 2
    other = fit_gaussian([6], fix={"s": 2})
    with pytest.raises(fk.InputError, match="'s' is fixed at 2"):
        fk.combine([first, other])
    assert fk.combine([first, other.select("m")]).errors["m"] == approx(3.25**-0.5, rel=1e-3)


def test_combine_rejects_invalid_fit():
    model = fk.Gaussian(fk.Observable("x", -9, 9), fk.Parameter("m", 0.0) + fk.Parameter("b", 0.0), 1)
    invalid = fk.fit(model, fk.Dataset({"x": [1, 2]}))
    with pytest.raises(fk.InputError, match="estimate 1 is an invalid fit"):
        fk.combine([build_estimate(1, 1), invalid])
    with pytest.raises(fk.InputError, match="invalid"):
        invalid.select(["m"])


def test_combine_applies_scale_factor():
    assert fk.combine([build_estimate(0, 1), build_estimate(4, 1)], scale_factor=True).errors["m"] == approx(
        2
    )


@pytest.mark.parametrize(
    ("estimates", "cross_covariance", "message"),
    [
        ([], None, "takes a list"),
        (build_estimate(1, 1), None, "takes a list"),
        ([1.0, 2.0], None, "use average"),
        ([build_estimate(1, 1), build_estimate(1, 0)], None, "estimate 1 is singular.*zero"),
        ([fk.Estimate({"a": 1, "b": 1}, [[1, 1], [1, 1]])], None, "singular"),
        ([build_estimate(1, 1)] * 2, 1.0, "singular"),
        ([build_estimate(1, 1)] * 2, 2.0, "indefinite"),
        ([build_estimate(1, 1)] * 2, np.nan, "finite"),
        ([build_estimate(1, 1)] * 2, np.eye(2), "rows for"),
        ([build_estimate(1, 1)] * 3, 0.5, "pairs"),
        ([build_estimate(1, 1)] * 2, {(0, 0): 0.5}, "pairs"),
        ([build_estimate(1, 1)] * 2, {(0, 2): 0.5}, "pairs"),
        ([build_estimate(1, 1)] * 2, {(0, 1): 0.5, (1, 0): 0.2}, "only one"),
    ],
)
def test_combine_rejects_invalid_input(estimates, cross_covariance, message):
    with pytest.raises(fk.InputError, match=message):
        fk.combine(estimates, cross_covariance=cross_covariance)
