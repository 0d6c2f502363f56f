import numpy as np
import pytest
from reference_cases import Case

import fitkit as fk

X = fk.Observable("x", 0, 2)


def build_step_model():
    return fk.Parameter("n_sig", 5) * fk.Generic(X < 1, X) + fk.Parameter("n_bkg", 50) * fk.Uniform(X)


def assert_sum_rules(weights, total=1.0):
    np.testing.assert_allclose(sum(weights.values()), total, atol=1e-9)
    for name, column in weights.items():
        assert column.sum() == pytest.approx(weights.yields.values[name], abs=1e-9)


def test_sweights_match_closed_form_for_step_shapes():
    model, data = build_step_model(), fk.Dataset({"x": [0.5] * 30 + [1.5] * 10, "y": np.arange(40)})
    weights = fk.sweights(fk.fit(model, data))
    np.testing.assert_allclose(weights["n_sig"], [1] * 30 + [-1] * 10, atol=1e-9)
    np.testing.assert_allclose(weights["n_bkg"], [0] * 30 + [2] * 10, atol=1e-9)
    assert list(weights.yields.values.values()) == pytest.approx([20, 20], abs=1e-9)
    assert list(weights.yields.errors.values()) == pytest.approx([6.32456, 6.32456], abs=1e-5)
    assert weights[model.pdfs[0]] is weights[model.parameters[0]]
    assert data.weights is None and [p.value for p in model.parameters] == [5, 50]
    assert weights.histogram("n_sig", fk.Observable("y", 0, 40), 2).counts == pytest.approx([20, 0], abs=1e-9)
    for use_fitted_observable in (
        lambda: weights.histogram("n_sig", X, 2),
        lambda: fk.fit(model, weights.dataset("n_sig")),
    ):
        with pytest.raises(fk.InputError, match="computed from 'x'"):
            use_fitted_observable()


@pytest.mark.parametrize("limits", [None, (0, None)])
def test_sweights_satisfy_sum_rules_for_small_yield(limits):
    small_component = fk.Parameter("tiny", 1, limits) * fk.Gaussian(X, 1.5, 0.1)
    model = fk.Parameter("n_sig", 3000) * fk.Gaussian(X, 0.5, 0.1) + small_component
    model += fk.Parameter("n_bkg", 20000) * fk.Exponential(X, fk.Parameter("slope", -1))
    result = fk.fit(model, model.sample(seed=3, at={"tiny": -100 if limits else 0}))
    weights = fk.sweights(result)
    assert_sum_rules(weights)
    if limits is None:
        assert all(weights[name].sum() == pytest.approx(result.values[name], abs=1e-7) for name in weights)
    else:
        assert result.at_limit == ("tiny",) and weights["tiny"].sum() < 0


def test_sweights_accept_unconverged_yields():
    unconverged_result = fk.Fit(fk.ExtendedNLL(build_step_model(), [0.5] * 30 + [1.5] * 10)).hesse()
    assert fk.sweights(unconverged_result)["n_sig"].sum() == pytest.approx(20, abs=1e-9)


def test_sweights_align_with_rows_in_fit_range():
    model = fk.Parameter("f", 0.4) * fk.Generic(X < 1, X)
    model += (1 - model.parameters[0]) * fk.Uniform(X)
    weights = fk.sweights(fk.fit(model, [0.7, -3, 0.2, 0.6, 0.9, 1.2], ranges=[(0.5, 1.5)]))
    np.testing.assert_allclose(weights["f"], [1, 0, 0, 1, 1, -1], atol=1e-9)


def test_sweights_support_event_weights_bins_and_channels():
    model, data = build_step_model(), fk.Dataset({"x": [0.5, 0.5, 1.5]}, weights=[10, 20, 10])
    np.testing.assert_allclose(fk.sweights(fk.fit(model, data))["n_sig"], [10, 20, -10], atol=1e-9)
    binned = fk.fit(
        fk.Simultaneous({"a": model, "b": model}), dict.fromkeys("ab", fk.Histogram([3, 1], [0, 1, 2]))
    )
    with pytest.raises(fk.InputError, match="channel="):
        fk.sweights(binned)
    with pytest.raises(fk.InputError, match="no events"):
        fk.sweights(binned, channel="a")
    assert_sum_rules(fk.sweights(binned, data, channel="a"), data.weights)


def test_sweights_match_jpsi_momentum_reference(reference):
    mass_case, momentum_case = Case(reference, "jpsi_splot_mass"), Case(reference, "jpsi_splot_pt")
    data, mass = (
        fk.Dataset.read(mass_case.data_directory / "MuRun2010B_0.csv"),
        fk.Observable("M", *mass_case.range),
    )
    data = data.with_columns({"pt": np.hypot(data["px1"] + data["px2"], data["py1"] + data["py2"])})
    data = data[(data["Q1"] * data["Q2"] < 0) & (data["pt"] >= 12) & (data["pt"] <= 50)]
    model = mass_case.n_sig * fk.Gaussian(
        mass, mass_case.mu, mass_case.sigma
    ) + mass_case.n_bkg * fk.Exponential(mass, mass_case.slope)
    weights, expected = fk.sweights(fk.fit(model, data)), mass_case.spec["sweights"]
    signal = weights.dataset("n_sig")
    np.testing.assert_allclose(signal.weights[:5], expected["first_five"], atol=2e-5)
    np.testing.assert_allclose(weights.yields.covariance.matrix, expected["V"], rtol=1e-5)
    result = fk.fit(fk.Exponential(fk.Observable("pt", *momentum_case.range), -1 / momentum_case.T), signal)
    assert result.values["T"] == pytest.approx(momentum_case.spec["parameters"]["T"]["value"], abs=1e-4)
    assert result.errors["T"] == pytest.approx(momentum_case.spec["weighted_errors"]["asymptotic"], rel=1e-3)
    check, error = fk.fit(result.cost, minimiser="minuit"), result.errors["T"]
    assert check.valid and check.methods == ("MIGRAD", "HESSE")
    assert (check.values["T"], check.errors["T"]) == pytest.approx(
        (result.values["T"], error), abs=0.01 * error
    )
