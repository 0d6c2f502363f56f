import json
import math
import pickle

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import fitkit as fk


@pytest.fixture(scope="module")
def published_cases(reference):
    return json.loads((reference / "averages.json").read_text())


def build_sources(case):
    return {name: fk.Source(s["sigma"], s["corr"]) for name, s in case["sources"].items()}


def test_average_reproduces_d_meson_lifetime(published_cases):
    case = published_cases["d_meson_lifetime"]
    mean, expected = fk.average(case["values"], covariance=case["covariance"]), case["recomputed"]
    assert (mean.value, mean.error) == approx((11.1598, 1.13404), abs=5e-5)
    assert mean.weights == approx(case["expected"]["weights"], abs=1e-8)
    assert (mean.chi2, mean.ndf, mean.p_value) == approx((expected["chi2"], 3, expected["p_value"]))


def test_average_reproduces_top_mass_and_breakdown(published_cases):
    case = published_cases["top_mass_lhc_2012"]
    mean = fk.average(case["values"], sources=build_sources(case), labels=case["names"])
    expected = case["recomputed"]
    for attribute, reference_key in [("value", "value"), ("error", "uncertainty"), ("weights", "weights")]:
        assert getattr(mean, attribute) == approx(expected[reference_key], rel=1e-10)
        assert getattr(mean, attribute) == approx(case["expected"][reference_key], abs=5e-5)
    assert (mean.chi2, mean.ndf, mean.p_value) == approx((expected["chi2"], 6, expected["p_value"]))
    assert mean.breakdown == approx(expected["breakdown"], abs=1e-10)


def test_average_reproduces_ww_cross_sections(published_cases):
    case = published_cases["ww_cross_sections_lep2"]
    result = fk.average(case["values"], sources=build_sources(case), name=case["measures"])
    expected = case["recomputed"]
    assert list(result.names) == case["observables"]
    assert list(result.values.values()) == approx(case["expected"]["value"], abs=1.1e-6)
    assert list(result.errors.values()) == approx(case["expected"]["uncertainty"], abs=1.1e-6)
    np.testing.assert_allclose(result.covariance.matrix, expected["covariance"], rtol=1e-10)
    assert (result.chi2, result.ndf, result.p_value) == approx((expected["chi2"], 24, expected["p_value"]))
    assert result.weights @ case["values"] == approx(expected["value"], rel=1e-12)
    for source, errors in expected["breakdown"].items():
        assert list(result.breakdown[source].values()) == approx(errors, abs=1e-10)


def test_combine_reproduces_ww_cross_sections(published_cases):
    case = published_cases["ww_cross_sections_lep2"]
    total = sum(np.outer(s["sigma"], s["sigma"]) * s["corr"] for s in case["sources"].values())
    blocks = total.reshape(4, 8, 4, 8)
    estimates = [
        fk.Estimate(dict(zip(case["observables"], values, strict=True)), blocks[k, :, k])
        for k, values in enumerate(np.reshape(case["values"], (4, 8)))
    ]
    cross = {(i, j): blocks[i, :, j] for i in range(4) for j in range(i)}
    result = fk.combine(estimates, cross_covariance=cross)
    assert list(result.values.values()) == approx(case["recomputed"]["value"], rel=1e-12)
    assert result.weights @ case["values"] == approx(case["recomputed"]["value"], rel=1e-12)
    np.testing.assert_allclose(result.covariance.matrix, case["recomputed"]["covariance"], rtol=1e-10)
    assert result.chi2 == approx(case["recomputed"]["chi2"])


@pytest.mark.parametrize("quantity", ["charged_kaon_mass", "neutron_lifetime"])
def test_average_reproduces_pdg_scale_factors(published_cases, quantity):
    case = published_cases["pdg_scale_factor"][quantity]
    sides = {side: case[side] for side in ("error_minus", "error_plus")}
    mean = fk.average(case["values"], **sides, scale_factor=True)
    for name, expected in case["expected"].items():
        assert getattr(mean, name) == approx(expected, abs=2e-6), name
    assert fk.average(case["values"], **sides).error == approx(case["recomputed"]["unscaled_uncertainty"])


def test_average_matches_closed_form():
    mean = fk.average([10, 11], errors=[0.3, 0.4], name="m")
    assert (mean.value, mean.error, mean.chi2, mean.ndf) == approx((10.36, 0.24, 4, 1))
    assert mean.p_value == approx(math.erfc(math.sqrt(2)))
    assert mean.propagate(2 * fk.Parameter("m")).error == approx(0.48)
    assert mean.error_minus == mean.error_plus == mean.error


def test_average_returns_single_input_unchanged():
    mean = fk.average([3.0], error_minus=-0.5, error_plus=0.5, scale_factor=True)
    assert (mean.value, mean.error, mean.chi2, mean.ndf) == (3, 0.5, 0, 0)
    assert math.isnan(mean.p_value)


def test_average_excludes_masked_values():
    mean = fk.average(np.ma.masked_equal([1, 2, 999, 3], 999), errors=np.ones(4), labels=list("abcd"))
    assert (mean.value, mean.error, mean.ndf) == approx((2, 0.577350, 2), rel=1e-6)
    assert mean.inputs.labels == ["a", "b", "d"]


def test_average_promotes_narrow_dtypes():
    assert fk.average(np.uint8([100, 200]), errors=np.uint8([20, 20])).error == approx(math.sqrt(200))
    mean = fk.average(np.tile(np.float32([5279, 5281]), 50_000), errors=np.float32(1))
    assert (mean.value, mean.chi2) == approx((5280, 1e5), rel=1e-12)


def test_average_preserves_precision_with_large_offset():
    mean = fk.average(2.0**50 + np.array([1, 2, 3, 6]), errors=0.5)
    assert (mean.value - 2.0**50, mean.chi2) == approx((3, 56), rel=1e-13)


def test_scale_error_multiplies_result():
    mean = fk.average([1.5, 1.0], errors=[0.15, 0.1], scale_error=0.2)
    assert (mean.value, mean.error) == approx((1.15385, 0.245311), rel=5e-6)
    assert math.hypot(*mean.breakdown.values()) == approx(mean.error)


def test_average_uses_explicit_covariance_unchanged():
    mean = fk.average([1.5, 1.0], covariance=[[0.1125, 0.06], [0.06, 0.05]])
    assert (mean.value, mean.error) == approx((0.882353, 0.218282), rel=5e-6)


def test_covariance_validation_is_scale_invariant():
    matrix = [[1e-20, 0.5], [0.5, 1e20]]
    mean = fk.average([1e-10, -1e10], covariance=matrix)
    assert (mean.value * 1e10, mean.error * 1e10, mean.chi2) == approx((1.5, math.sqrt(0.75), 1))
    exact = 1e-60 * np.diag([1, 1])
    both = fk.combine([fk.Estimate({"a": 1e-10, "b": -1e10}, matrix), fk.Estimate({"a": 0, "b": 0}, exact)])
    assert both.chi2 == approx(4)


def test_scale_factor_is_opt_in_and_at_least_one():
    assert fk.average([0, 4], errors=1).error == approx(math.sqrt(0.5))
    assert fk.average([0, 4], errors=1, scale_factor=True).error == approx(2)
    assert fk.average([0, 0.1], errors=1, scale_factor=True).scale_factor == 1
    for options in ({"errors": [1, 1, 100]}, {"covariance": np.diag([1, 1, 1e4])}):
        assert fk.average([0, 4, 2], **options, scale_factor=True).scale_factor == approx(math.sqrt(8))
    correlated = fk.average([0, 4], covariance=[[1, 0.5], [0.5, 1]], scale_factor=True)
    assert correlated.scale_factor == approx(4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariance": [[1, 0.9], [0.1, 1]]}, "asymmetric"),
        ({"covariance": [[1, 2], [2, 1]]}, "indefinite"),
        ({"covariance": [[1, 1], [1, 1]]}, "singular"),
        ({"covariance": np.eye(3)}, "2 × 2"),
        ({"errors": [1, 0]}, "row 1.*zero"),
        ({"errors": [1, -1]}, "row 1.*negative"),
        ({"errors": [1, np.inf]}, "inf in row 1"),
        ({"errors": [1, 1, 1]}, "2 numbers"),
        ({}, "Pass errors="),
        ({"error_plus": 1}, "both"),
        ({"errors": 1, "error_plus": 1, "error_minus": 1}, "asymmetric"),
        ({"errors": 1, "name": ["a"]}, "each of the 2"),
        ({"errors": 1, "labels": "ab"}, "each of the 2"),
        ({"errors": 1, "scale_factor": 1.4}, "True or False"),
        ({"errors": 1, "scale_error": -0.1}, "relative error"),
    ],
)
def test_average_rejects_invalid_uncertainties(options, message):
    with pytest.raises(fk.InputError, match=message):
        fk.average([1, 2], **options)


@pytest.mark.parametrize(("values", "message"), [([1, np.nan], "row 1"), ([], "empty"), ([[1]], "flat")])
def test_average_rejects_invalid_values(values, message):
    with pytest.raises(fk.InputError, match=message):
        fk.average(values, errors=1)


def test_average_prints_after_pickling():
    mean = pickle.loads(pickle.dumps(fk.average([10, 11], [0.3, 0.4], name="m", labels=["<A>", "B"])))
    assert repr(mean).splitlines()[:2] == ["m = 10.36 ± 0.24", "2 inputs, chi2/ndf = 4/1, p = 0.0455."]
    assert repr(mean).splitlines()[-1].split() == ["B", "11.00", "0.40", "0.360"]
    assert "&lt;A&gt;" in mean._repr_html_()
    assert len(repr(fk.average(np.arange(1000), 1)).splitlines()) < 50


def test_average_matches_errors_by_label():
    values, errors = pd.Series({"A": 10.0, "B": 11.0}), pd.Series({"B": 0.4, "A": 0.3})
    named = fk.Covariance(np.diag([0.16, 0.09]), names=["B", "A"])
    assert fk.average(values, errors).value == approx(10.36)
    assert fk.average(values, sources={"stat": errors}).value == approx(10.36)
    assert fk.average([10.0, 11.0], covariance=named, labels=["A", "B"]).value == approx(10.36)
    assert fk.average([10.0, 11.0], errors).value == approx(10.64)
