"""Fits of HistFactory models, compared with the same likelihood written in scalars."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import fitkit as fk

DATA = {"SR": fk.Histogram([61.5, 0], [0, 1, 2]), "CR": fk.Histogram([210], [5, 6])}


def build_model():
    jes = fk.HistoSys("jes", [48, 2], [55, 3.5])
    signal = fk.Sample("signal", [10, 0.5], [fk.NormFactor("mu"), fk.Lumi("lumi", 0.02)])
    top = fk.Sample("top", [50, 3], [jes, fk.NormSys("jes", 0.9, 1.2, "lnN"), fk.StatError("stat", [3, 0])])
    control = fk.Sample("top", [200], [fk.NormSys("jes", 0.95, 1.1, "lnN"), fk.ShapeSys("shape", [20])])
    return fk.build_histfactory({"SR": [signal, top], "CR": [control]}, edges={"CR": [5, 6]})


def build_scalar_cost(model):
    mu, lumi, jes, stat, _, shape = model.parameters

    def build_magnitude(t):
        return np.where(abs(t) > 1, abs(t), t**2 * (15 - 10 * t**2 + 3 * t**4) / 8)

    def build_factor(down, up):
        return np.exp(jes * np.log(up / down) / 2 + build_magnitude(2 * jes) * np.log(up * down) / 4)

    top = [50 + 3.5 * jes + 1.5 * build_magnitude(jes), 3 + 0.75 * jes - 0.25 * build_magnitude(jes)]
    return (
        fk.PoissonConstraint(10 * mu * lumi + top[0] * stat * build_factor(0.9, 1.2), 61.5)
        + fk.PoissonConstraint(0.5 * mu * lumi + top[1] * build_factor(0.9, 1.2), 0)
        + fk.PoissonConstraint(200 * shape * build_factor(0.95, 1.1), 210)
        + fk.PoissonConstraint(100 * shape, 100)
        + fk.Constraint([lumi, jes, stat], [1, 0, 1], [0.02, 1, 0.06])
    )


@pytest.mark.parametrize(
    "at", [{"mu": 0, "jes": 0.3}, {"mu": 2, "jes": -1.4, "stat[0]": 1.1, "shape[0]": 0.9}]
)
def test_cost_and_derivatives_equal_scalar_likelihood(at):
    model = build_model()
    cost, expected = fk.BinnedNLL(model, DATA), build_scalar_cost(model)
    assert [p.name for p in cost.parameters if p.fixed] == ["stat[1]"]
    assert cost(at=at) == pytest.approx(expected(at=at), rel=1e-12)
    np.testing.assert_allclose(cost.gradient(at=at), expected.gradient(at=at), rtol=1e-10, atol=1e-12)
    np.testing.assert_allclose(cost.hessian(at=at), expected.hessian(at=at), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("names", ["abc", "aab"])
def test_dense_and_sparse_variations_give_same_derivatives(names, monkeypatch):
    rng, at = np.random.default_rng(3), {"a": 0.4, "b": -1.5, "stat[1]": 1.1}
    data = {"SR": fk.Histogram([90, 100, 110], range(4))}

    def build_sample(name, shift_names):
        shifts = [fk.HistoSys(n, *rng.uniform(25, 35, (2, 3))) for n in shift_names]
        return fk.Sample(name, [30] * 3, [*shifts, fk.NormSys("b", 0.9, 1.2), fk.StatError("stat", [1] * 3)])

    channels = {"SR": [build_sample("u", "b"), build_sample("v", names), build_sample("w", "ba")]}
    hessians = []
    for size in (100, 6):
        monkeypatch.setattr("fitkit.pdfs.histfactory.yields._MIN_DENSE_SHIFT_COUNT", size)
        hessians.append(fk.BinnedNLL(fk.build_histfactory(channels), data).hessian(at=at))
    np.testing.assert_allclose(*hessians, rtol=1e-11, atol=1e-12)


def test_fit_minos_and_goodness_equal_those_of_scalar_likelihood():
    model = build_model()
    result, expected = fk.fit(model, DATA), fk.fit(build_scalar_cost(model))
    assert result.valid and result.minimum == pytest.approx(expected.minimum, abs=1e-8)
    assert result.errors["mu"] == pytest.approx(expected.errors["mu"], rel=1e-5)
    assert tuple(result.minos("mu")["mu"].ends) == pytest.approx(expected.minos("mu")["mu"].ends, abs=1e-3)
    goodness = result.goodness_of_fit()
    assert (goodness.statistic, goodness.ndf) == pytest.approx((expected.minimum, 2), abs=1e-8)


def test_asimov_data_and_auxiliary_data_move_to_true_values():
    cost, truth = fk.BinnedNLL(build_model(), DATA), {"mu": 2.0, "jes": 0.6, "stat[0]": 1.05, "shape[0]": 0.9}
    result = fk.fit(fk.asimov(cost, at=truth))
    assert result.minimum == pytest.approx(0, abs=1e-8)
    assert {name: result.values[name] for name in truth} == pytest.approx(truth, abs=1e-4)


def test_toys_have_unit_pulls():
    study = fk.toys(fk.BinnedNLL(build_model(), DATA), 60, seed=2)
    for name in ("mu", "jes", "shape[0]"):
        assert np.std(study.pulls[name]) == pytest.approx(1, abs=3 / np.sqrt(120))


def test_saved_and_pickled_cost_has_same_derivatives(tmp_path):
    cost = fk.BinnedNLL(build_model(), DATA)
    expected = cost.hessian()
    fk.save(tmp_path / "cost.json", cost=cost)
    for restored in (fk.load(tmp_path / "cost.json")["cost"], pickle.loads(pickle.dumps(cost))):
        np.testing.assert_array_equal(restored.hessian(), expected)


@pytest.mark.parametrize("variance", ["poisson", "pearson", "neyman"])
def test_weighted_data_in_a_range_give_cost_of_template_model(variance):
    x, mu, edges = fk.Observable("x", 0, 3), fk.Parameter("mu", 1.2), [0, 1, 2, 3]
    channel = fk.Channel(x, [fk.Sample("top", [10, 20, 30], [fk.NormFactor(mu)])])
    template = 60 * mu * fk.Template(x, fk.Histogram([10, 20, 30], edges), exact=True)
    data = fk.Histogram([9, 25, 31], edges, [20, 40, 70])
    actual, expected = (
        fk.fit(fk.BinnedChi2(model, data, variance=variance, ranges=(1, 3))) for model in (channel, template)
    )
    assert (actual.minimum, actual.goodness_of_fit().statistic) == pytest.approx(
        (expected.minimum, expected.goodness_of_fit().statistic)
    )
    assert (actual.values["mu"], actual.errors["mu"]) == pytest.approx(
        (expected.values["mu"], expected.errors["mu"])
    )


def test_many_bin_parameters_have_closed_form_errors():
    nominal = np.linspace(50, 150, 600)
    signal = fk.Sample("signal", np.full(600, 2.0), [fk.NormFactor("mu")])
    model = fk.build_histfactory(
        {"SR": [signal, fk.Sample("top", nominal, [fk.StatError("stat", nominal / 10)])]}
    )
    result = fk.fit(model, {"SR": fk.Histogram(nominal + 2, np.arange(601))}, start={"mu": 3})
    assert result.values["mu"] == pytest.approx(1, abs=1e-4)
    assert result.errors["mu"] == pytest.approx(
        np.sum(4 / (nominal + 2 + nominal**2 / 100)) ** -0.5, rel=1e-5
    )


def test_discarded_cost_releases_its_formula():
    cost = fk.BinnedNLL(build_model(), DATA)
    cost.hessian(), cost.model["SR"].compute_yields()
    formula = weakref.ref(cost.model["SR"].latest_group[0].yields.cells)
    del cost
    gc.collect()
    assert formula() is None


def test_fit_stops_where_an_empty_bin_reaches_zero():
    samples = [fk.Sample("signal", [1, 1], [fk.NormFactor("mu")]), fk.Sample("top", [0.5, 10])]
    result = fk.fit(fk.build_histfactory({"SR": samples}), {"SR": fk.Histogram([0, 5], [0, 1, 2])})
    assert result.values["mu"] == pytest.approx(-0.5, abs=1e-4)


def test_undefined_cost_names_channel_bin_sample_and_parameter():
    message = "channel 'SR' has the content 0.*sample 'top' has the yield -.*HistoSys at jes = -5"
    with pytest.raises(fk.DomainError, match=message):
        fk.BinnedNLL(build_model(), DATA)(at={"jes": -5, "mu": 0})
    model = fk.build_histfactory({"SR": [fk.Sample("top", [5, 0], [fk.NormFactor("mu")])]})
    with pytest.raises(fk.DomainError, match=r"content 3.*every sample has the yield 0"):
        fk.fit(model, {"SR": fk.Histogram([5, 3], [0, 1, 2])})


def test_own_constraints_replace_standard_ones():
    modifiers = [fk.NormSys(name, 0.9, 1.1) for name in ("a", "b", "c")]
    own = fk.Constraint(fk.Parameter("a", 0), 0.5, 2)
    model = fk.build_histfactory(
        {0: [fk.Sample("top", [5], modifiers)]}, constraints=[own], unconstrained=["b"]
    )
    assert list(map(repr, model.constraints)) == ["Constraint(a = 0.5 ± 2)", "Constraint(c = 0 ± 1)"]


@pytest.mark.parametrize(
    "modifiers",
    [(fk.NormFactor("a"), fk.NormSys("a", 0.9, 1.1)), (fk.ShapeSys("a", [1]), fk.ShapeSys("a", [2]))],
)
def test_conflicting_constraints_are_rejected(modifiers):
    samples = [fk.Sample(name, [5], [modifier]) for name, modifier in zip("uv", modifiers, strict=True)]
    with pytest.raises(fk.InputError, match="Channel 'SR': Sample 'v'"):
        fk.build_histfactory({"SR": samples})
