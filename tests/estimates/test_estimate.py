import math
import pickle

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import fitkit as fk
from fitkit.estimates.covariance import compute_cholesky
from fitkit.estimates.formatting import format_with_error

A, B = fk.Parameter("a"), fk.Parameter("b")
MATRIX = np.array([[0.04, -0.03], [-0.03, 0.11]])


@pytest.fixture
def estimate():
    return fk.Estimate({A: 2, "b": 5}, covariance=MATRIX)


def test_estimate_is_indexed_by_name_or_parameter(estimate):
    assert (estimate.values["a"], estimate.errors[A], estimate.covariance[B, "a"]) == approx((2, 0.2, -0.03))
    assert estimate.covariance.correlation[0, 1] == approx(-0.03 / math.sqrt(0.0044))
    assert estimate.select(["b", A]).covariance.matrix == approx(MATRIX[::-1, ::-1])
    assert fk.Estimate({"b": 1, "a": 1}, estimate.covariance).errors["a"] == approx(0.2)
    for key in (("a", "c"), (0, 2), "a"):
        with pytest.raises(fk.InputError, match=r"no parameter|two names"):
            estimate.covariance[key]


def test_propagation_matches_jacobian_formula(estimate):
    jacobian = np.array([[5, 2], [1 / 2, -1 / 5]])
    both = estimate.propagate({"product": A * B, "log": np.log(A / B)})
    assert list(both.values.values()) == approx([10, math.log(0.4)])
    assert both.covariance.matrix == approx(jacobian @ MATRIX @ jacobian.T)
    assert estimate.propagate(A * B).error == approx(both.errors["product"])
    assert estimate.propagate(A - A).error == estimate.propagate(3.0).error == 0


def test_propagation_requires_all_free_parameters(estimate):
    assert estimate.propagate(A * fk.Parameter("c", 3, fixed=True)).error == approx(0.6)
    with pytest.raises(fk.InputError, match="free parameter 'c'"):
        estimate.propagate(A * fk.Parameter("c", 3))
    with pytest.raises(fk.InputError, match="observable 'x'"):
        estimate.propagate(A * fk.Observable("x"))


@pytest.mark.parametrize("formula", [np.log(A - 3), np.sqrt(A - 2), [B, 1 / (A - 2)]])
def test_propagation_raises_outside_domain(estimate, formula):
    with pytest.raises(fk.DomainError, match=r"no finite value or gradient at \{'a': 2"):
        estimate.propagate(formula)


def test_propagation_supports_semidefinite_and_badly_scaled_covariance():
    fully_correlated = fk.Estimate({"a": 1, "b": 1}, [[1, 1], [1, 1]])
    assert (fully_correlated.propagate(A - B).error, fully_correlated.propagate(A + B).error) == approx(
        (0, 2)
    )
    badly_scaled = [[1e-20, 0.5], [0.5, 1e20]]
    assert fk.Estimate({"a": 0, "b": 0}, badly_scaled).propagate(1e10 * A - 1e-10 * B).error == approx(1)
    for form in (badly_scaled, fk.Covariance(badly_scaled)):
        pulls = np.linalg.solve(compute_cholesky(form, "V"), [1e-10, -1e10])
        assert pulls @ pulls == approx(4)


def test_unknown_error_affects_only_dependent_formulae():
    estimate = fk.Estimate({"a": 1, "b": 1}, fk.Covariance.from_factor([[2, 0], [np.nan, np.nan]]))
    assert estimate.propagate(3 * A).error == 6
    assert math.isnan(estimate.propagate(A + B).error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariance": [[1, 0.9], [0.1, 1]]}, "asymmetric"),
        ({"covariance": [[1e-30, 2e-30], [2e-30, 1e-30]]}, "indefinite"),
        ({"covariance": [[0, 1e-9], [1e-9, 1]]}, "indefinite"),
        ({"covariance": [[-1, 0], [0, 1]]}, "negative variance"),
        ({"covariance": [[1, np.nan], [np.nan, 1]]}, "finite"),
        ({"covariance": [1, 1]}, "square"),
        ({"covariance": np.eye(3)}, "3 rows"),
        ({"errors": [1, -1]}, "at least 0"),
        ({"errors": {"a": 1}}, "errors for"),
        ({}, "either"),
        ({"values": [1, 2], "errors": [1, 1]}, "mapping"),
        ({"values": {}, "errors": []}, "one or more"),
        ({"values": {"a": np.nan}, "errors": [1]}, "finite"),
    ],
)
def test_estimate_rejects_invalid_input(options, message):
    with pytest.raises(fk.InputError, match=message):
        fk.Estimate(**{"values": {"a": 1, "b": 2}, **options})


def test_estimate_round_trips_through_pickle(estimate):
    clone = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(estimate))))
    assert clone.propagate(A * B) == estimate.propagate(A * B)
    assert not (clone.covariance.matrix.flags.writeable or clone.covariance.factor.flags.writeable)


def test_estimate_html_escapes_names():
    estimate = fk.Estimate({"<a&b>": 1.23456}, errors=[0.0996])
    assert repr(estimate).splitlines()[-1].split() == ["<a&b>", "1.23", "0.10"]
    for item in (estimate, estimate.covariance):
        assert "<td>&lt;a&amp;b&gt;</td>" in item._repr_html_()
    for item in (estimate.values, estimate.errors, estimate.covariance):
        assert item._ipython_key_completions_() == ["<a&b>"]
    assert len(repr(fk.Covariance(np.eye(100))).splitlines()) == 23


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (-0.001, 0.5, "0.00 ± 0.50"),
        (12345, 678, "12340 ± 680"),
        (2e12, 1.4e10, "2.000e12 ± 0.014e12"),
        (1, 0, "1 ± 0"),
    ],
)
def test_value_is_rounded_to_error_digits(value, error, text):
    assert format_with_error(value, error) == text


def test_prediction_uses_blind_value():
    x, offset, slope = fk.Observable("x"), fk.BlindParameter("a", 7, phrase="owl", scale=2), fk.Parameter("b")
    result = fk.fit(offset + slope * x, fk.Points([0, 1, 2], [7.31, 8.31, 9.31], error=0.1))
    curve = result.predict(offset + slope * x, [0.0])
    assert curve.value == pytest.approx([result.values["a"]]) and abs(curve.value[0] - 7.31) >= 1
    assert repr(curve).endswith(" (blind)>")
    assert "7.310 ±" in repr(result.unblind("owl").predict(offset + slope * x, [0.0]))
    assert "1.000 ±" in repr(result.predict(slope * x, [1.0]))


def test_derived_estimates_are_marked_blind():
    mass = fk.BlindParameter("mass", 91, phrase="owl", scale=1)
    result = fk.fit(fk.Constraint(mass, 91.2, 0.1))
    for estimate in (fk.posterior(result), fk.fisher_information(result)):
        assert "Blind: mass." in repr(estimate)
        with pytest.raises(fk.InputError, match="blind in one estimate"):
            fk.combine([estimate, fk.Estimate({"mass": 91.0}, errors=[0.1])])
    copied = fk.Estimate(dict(result.values), errors=[0.1])
    assert copied.propagate(2 * mass).blind and copied.predict(mass * fk.Observable("x"), [1.0]).blind


def test_estimate_matches_errors_by_label():
    frame = pd.DataFrame(MATRIX, index=["a", "b"], columns=["a", "b"]).loc[["b", "a"]]
    assert fk.Estimate({"b": 5, "a": 2}, covariance=frame).covariance.matrix == approx(MATRIX[::-1, ::-1])
    assert fk.Estimate({"a": 2, "b": 5}, errors=pd.Series({"b": 1, "a": 10})).errors["a"] == 10
    assert fk.Estimate({"a": 2, "b": 5}, errors=pd.Series([1, 10])).errors["a"] == 1
