"""Binned fits with per-bin parameters, against dense linear algebra and iminuit."""

import numpy as np
import pytest

import fitkit as fk
from fitkit.costs.evaluation import Objective

BIN_COUNT = 70


@pytest.fixture(scope="module")
def cost():
    rng = np.random.default_rng(1)
    background = rng.uniform(20, 40, BIN_COUNT)
    shifts = background * rng.normal(0, 0.03, (6, BIN_COUNT))
    modifiers = [fk.HistoSys(f"a{k}", background - d, background + 1.3 * d) for k, d in enumerate(shifts)]
    fakes = fk.Sample("fakes", np.full(BIN_COUNT, 2.0), [fk.ShapeFactor("fakes")])
    signal = fk.Sample(
        "signal", rng.uniform(0, 3, BIN_COUNT), [fk.NormFactor(fk.Parameter("mu", 1, (0, 10)))]
    )
    channels = {
        label: [
            fk.Sample("background", background, [*modifiers, fk.StatError(label, 0.03 * background)]),
            *rest,
        ]
        for label, rest in [("control", [fakes]), ("search", [fakes, signal])]
    }
    model = fk.build_histfactory(channels)
    data = {
        label: fk.Histogram(rng.poisson(factor * background), model.channels[label].edges)
        for label, factor in [("control", 1.05), ("search", 0.95)]
    }
    return fk.BinnedNLL(model, data)


def test_fit_with_many_active_bounds_is_optimal_after_few_passes(cost, monkeypatch):
    orders, compute_expansion = [], Objective.compute_expansion

    def record_pass(objective, values, order=2):
        orders.append(order)
        return compute_expansion(objective, values, order)

    monkeypatch.setattr(Objective, "compute_expansion", record_pass)
    result = fk.fit(cost)
    assert result.valid and "mu" in result.at_limit and len(result.at_limit) > 15
    assert orders.count(2) <= 10
    gradient, is_bound = cost.gradient(at=result), np.isin(result.free, result.at_limit)
    assert (gradient[is_bound] > 0).all() and np.abs(gradient[~is_bound]).max() < 1e-5
    expected = 2 * np.linalg.inv(cost.hessian(at=result))
    assert result.covariance.select(result.free).matrix == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert result.covariance["mu", "a0"] == pytest.approx(expected[0, result.free.index("a0")], rel=1e-3)
    assert result.propagate(2 * result.parameters[0]).error == pytest.approx(2 * expected[0, 0] ** 0.5, 1e-3)


def test_minos_end_matches_refit_with_fixed_parameter(cost):
    result = fk.fit(cost)
    refit = fk.fit(cost, fix={"mu": result.minos("mu").ends[1]})
    assert refit.minimum - result.minimum == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("excess", [0.0, 0.3], ids=["target at limit", "target inside limits"])
def test_impacts_from_gradients_match_explicit_refits(excess):
    rng = np.random.default_rng(2)
    background, signal = rng.uniform(200, 400, (2, BIN_COUNT)) * [[1], [0.1]]
    shifts = background * rng.normal(0, 0.02, (3, BIN_COUNT))
    modifiers = [fk.HistoSys(f"a{k}", background - d, background + 1.3 * d) for k, d in enumerate(shifts)]
    modifiers += [fk.NormSys("rate", 0.99, 1.012), fk.StatError("stat", 0.03 * background)]
    mu = fk.Parameter("mu", 1, (0, 10))
    samples = [
        fk.Sample("background", background, modifiers),
        fk.Sample("signal", signal, [fk.NormFactor(mu)]),
    ]
    model = fk.build_histfactory({"SR": samples})
    counts = rng.poisson(0.99 * background + 3 * excess * signal)
    result = fk.fit(model, {"SR": fk.Histogram(counts, model.channels["SR"].edges)})
    assert ("mu" in result.at_limit) == (excess == 0)
    for name, impact in fk.impacts(result, "mu", ["a1", "rate", "stat[3]"]).items():
        fits = [fk.fit(result.cost, start=result, fix={name: end}) for end in result.minos(name).ends]
        expected = [fit.values["mu"] - result.values["mu"] for fit in fits]
        assert [impact.down, impact.up] == pytest.approx(expected, abs=1e-3 * result.errors["mu"])


def test_gauss_newton_form_is_hessian_of_asimov_data(cost):
    at = {"mu": 0.7, "a0": 0.5, "a3": -1.2, "search[2]": 1.04}
    values = np.array([at.get(parameter.name, parameter.value) for parameter in cost.parameters])
    data_terms = [term for term in cost.terms if not term.is_constraint]
    asimov_terms = [
        term.remeasured({p.name: at.get(p.name, p.value) for p in term.parameters}, None)
        for term in data_terms
    ]
    actual, expected = (
        Objective(terms, cost.parameters, cost.parameters).compute_expansion(values).hessian
        for terms in (data_terms, asimov_terms)
    )
    np.testing.assert_allclose(actual.build_gauss_newton().to_dense(), expected.to_dense(), atol=1e-9)


def test_statistical_error_with_many_bin_parameters_is_that_of_dense_covariance():
    rng = np.random.default_rng(3)
    background, signal = rng.uniform(200, 400, (2, 300)) * [[1], [0.1]]
    modifiers = [fk.NormSys("rate", 0.99, 1.012), fk.StatError("stat", 0.03 * background)]
    samples = [
        fk.Sample("background", background, modifiers),
        fk.Sample("signal", signal, fk.NormFactor("mu")),
    ]
    histogram = fk.Histogram(rng.poisson(background + signal), np.arange(301))
    result = fk.fit(fk.build_histfactory({"SR": samples}), {"SR": histogram})
    assert result.covariance.stored_factor.values.any()
    names = [*(name for name in result.free if name.startswith("stat")), "mu"]
    expected = np.linalg.inv(result.covariance.select(names).matrix)[-1, -1] ** -0.5
    assert fk.error_breakdown(result, "mu", {"bins": ["stat"]}).statistical == pytest.approx(
        expected, rel=1e-9
    )


def test_bin_parameters_of_one_channel_with_few_samples_stay_local():
    nominal = np.full(400, 50.0)
    modifiers = [fk.NormFactor("mu"), fk.NormSys("rate", 0.9, 1.1), fk.StatError("stat", 0.1 * nominal)]
    model = fk.build_histfactory({"SR": [fk.Sample("signal", nominal, modifiers)]})
    problem = fk.fit(model, {"SR": fk.Histogram(nominal + 1, np.arange(401))}).problem
    assert len(problem.evaluate_point(problem.start).hessian.shared) == 2


def test_gauss_newton_form_does_not_depend_on_later_passes(cost):
    objective = Objective(cost.terms, cost.parameters, cost.parameters)
    values = np.array([parameter.value for parameter in cost.parameters])
    hessian = objective.compute_expansion(values).hessian
    expected = hessian.build_gauss_newton().to_dense()
    objective.compute_expansion(values + 0.1)
    np.testing.assert_array_equal(hessian.build_gauss_newton().to_dense(), expected)
