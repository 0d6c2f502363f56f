import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fitkit as fk

DATA = {"SR": fk.Histogram([30, 40], [0, 1, 2]), "C_R": fk.Histogram([400], [0, 1])}


def build_model(strength="mu"):
    top = [fk.NormFactor("mu_top")]
    return fk.build_histfactory(
        {
            "SR": [
                fk.Sample("signal", [3, 4], [fk.NormFactor(strength)]),
                fk.Sample("top", [15, 20], top),
                fk.Sample("<b>&", [3, 4], [fk.Lumi("lumi", 0.1)]),
            ],
            "C_R": [fk.Sample("top", [350], top)],
        }
    )


def test_postfit_errors_match_closed_form():
    table = fk.compute_yield_table(fk.fit(build_model(), DATA))
    samples = table.samples["SR"]
    # The control region gives top = 40 ± 2, and the signal is the rest of the 70 events.
    assert_allclose([entry.value for entry in samples.values()], [23, 40, 7], rtol=1e-4)
    assert_allclose([entry.error for entry in samples.values()], [math.sqrt(74.49), 2, 0.7], rtol=1e-3)
    assert table.total["SR"].error == pytest.approx(math.sqrt(70), rel=1e-3)
    assert table.observed == {"SR": 70, "C_R": 400}
    assert repr(pickle.loads(pickle.dumps(table))) == repr(table)


def test_prefit_errors_come_from_constraints_alone():
    modifiers = [
        fk.NormFactor("mu"),
        fk.NormSys("scale", 0.9, 1.1, "code2"),
        fk.ShapeSys("gamma", [3, 8]),
    ]
    model = fk.build_histfactory({"SR": [fk.Sample("a", [40, 60], modifiers)]})
    cost = fk.BinnedNLL(model, {"SR": DATA["SR"]})
    assert fk.compute_yield_table(cost).total["SR"].error == pytest.approx(math.sqrt(100 + 9 + 64))
    table = fk.compute_yield_table(cost, per_bin=True)
    assert [table.total["SR", k].error for k in range(2)] == pytest.approx([5, 10])
    assert repr(table).startswith("Pre-fit yields\nSample        SR 0")


def test_prefit_error_includes_correlated_constraint():
    a, b = fk.Parameter("a", 1.0), fk.Parameter("b", 1.0)
    samples = [fk.Sample("a", [10], [fk.NormFactor(a)]), fk.Sample("b", [20], [fk.NormFactor(b)])]
    constraint = fk.Constraint([a, b], [1, 1], covariance=[[0.04, -0.01], [-0.01, 0.01]])
    cost = fk.BinnedNLL(fk.build_histfactory({0: samples}, constraints=[constraint]), {0: DATA["C_R"]})
    assert fk.compute_yield_table(cost).total[0].error == pytest.approx(2)


def test_prefit_table_rejects_poisson_constraint_with_infinite_information():
    a, b = fk.Parameter("a", 1.0), fk.Parameter("b", 1.0)
    samples = [fk.Sample("a", [10], [fk.NormFactor(a)]), fk.Sample("b", [20], [fk.NormFactor(b)])]
    model = fk.build_histfactory({0: samples}, constraints=[fk.PoissonConstraint(a - b, 0)])
    with pytest.raises(fk.DomainError, match="no finite Fisher information"):
        fk.compute_yield_table(fk.BinnedNLL(model, {0: DATA["C_R"]}))


def test_groups_and_output_formats():
    result = fk.fit(build_model(), DATA)
    table = fk.compute_yield_table(result, groups={r"$t\bar t$ & signal": ["top", "signal"]})
    assert table.samples["SR"][r"$t\bar t$ & signal"].error == pytest.approx(math.sqrt(70.49), rel=1e-3)
    latex = table.to_latex()
    assert r"Sample & SR & C\_R \\" in latex
    assert r"$t\bar t$ \& signal & $63.0 \pm 8.4$ & $400 \pm 20$ \\" in latex
    assert r"\textless{}b\textgreater{}\& & $7.00 \pm 0.70$ & -- \\" in latex
    assert "&lt;b&gt;&amp;" in table._repr_html_()
    frame = fk.compute_yield_table(result, per_bin=True).to_pandas()
    assert frame.xs("Data", level="sample")["value"].tolist() == [30, 40, 400]


def test_table_counts_only_fitted_bins():
    cost = fk.BinnedNLL(build_model()["SR"], DATA["SR"], ranges=[(1, 2)])
    table = fk.compute_yield_table(cost)
    assert (table.total[0].value, table.observed[0]) == (28, 40)


def test_table_does_not_reveal_blind_parameter():
    result = fk.fit(build_model(fk.BlindParameter("mu", 1.0, phrase="no peeking", scale=0.5)), DATA)
    with pytest.raises(fk.InputError, match="reveal the blind parameter 'mu'"):
        fk.compute_yield_table(result)
    table = fk.compute_yield_table(result, at=result.unblind("no peeking"))
    assert table.samples["SR"]["signal"].value == pytest.approx(23, rel=1e-4)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"a": ["tops"]}, "Did you mean 'top'"),
        ({"a": "top", "b": "top"}, "in 'a' and in 'b'"),
        ({"top": "signal"}, "name of a sample outside"),
        (["top"], "Write groups="),
    ],
)
def test_invalid_groups_are_rejected(groups, message):
    with pytest.raises(fk.InputError, match=message):
        fk.compute_yield_table(fk.BinnedNLL(build_model(), DATA), groups=groups)


def test_poisson_pull_matches_closed_form():
    model = fk.build_histfactory({"SR": [fk.Sample("a", [100], [fk.ShapeSys("gamma", [10])])]})
    pulls = fk.compute_nuisance_pulls(fk.fit(model, {"SR": fk.Histogram([140], [0, 1])}))
    # gamma = 240 / 200 ± √240 / 200, and the width of its constraint is 0.1.
    assert_allclose(pulls.to_pandas().loc["gamma[0]"], [2, np.sqrt(240) / 20], rtol=1e-4)


def test_errorless_parameter_on_limit_counts_as_fixed():
    signal = fk.Sample("signal", [2], [fk.NormFactor(fk.Parameter("mu", 1.0, limits=(0, None)))])
    model = fk.build_histfactory({"SR": [signal, fk.Sample("top", [3], [fk.Lumi("lumi", 0.1)])]})
    result = fk.fit(model, {"SR": fk.Histogram([0], [0, 1])})
    assert math.isnan(result.errors["mu"])
    assert fk.compute_yield_table(result).total["SR"].error == pytest.approx(0.3, rel=1e-3)
