import math
import pickle

import numpy as np
import pytest

import fitkit as fk

x = fk.Observable("x", -50, 50)


def build_counting_channels():
    n = fk.Parameter("n", 3)
    return {"a": n * fk.Uniform(x), "b": n * fk.Uniform(x)}


def get_estimate(result, name):
    assert result.valid, result
    return result.values[name], result.errors[name]


def test_shared_constraint_is_counted_once():
    m = fk.Parameter("m")
    constraint = fk.Constraint(m, 0, 1)
    model = fk.Simultaneous({label: fk.Gaussian(x, m, 1).constrained(constraint) for label in "ab"})
    for variant in (model, model.constrained(constraint), pickle.loads(pickle.dumps(model))):
        result = fk.fit(variant, {"a": [1.0], "b": [1.0]})
        assert get_estimate(result, "m") == pytest.approx((2 / 3, math.sqrt(1 / 3)), rel=1e-6)


@pytest.mark.parametrize("empty", [[], fk.Dataset({"x": []}), fk.Histogram([0, 0], [-50, 0, 50])])
@pytest.mark.parametrize("cost", [fk.ExtendedNLL, lambda model, data: fk.fit(model, data).cost])
def test_empty_channel_contributes_to_cost(cost, empty):
    channel_costs = cost(fk.Simultaneous(build_counting_channels()), {"a": np.zeros(10), "b": empty})
    assert [term.channel for term in channel_costs.terms] == ["a", "b"]
    assert get_estimate(fk.fit(channel_costs), "n") == pytest.approx((5, 1.58114), rel=1e-5)


@pytest.mark.parametrize("labels", [("a", "b"), (0, 1)])
def test_category_column_assigns_events_to_channels(labels):
    model = fk.Simultaneous(
        dict(zip(labels, build_counting_channels().values(), strict=True)), category="region"
    )
    table = {"x": np.zeros(10), "region": [labels[0]] * 10}
    for data in (table, fk.Dataset(table), {labels[0]: np.zeros(10), labels[1]: []}):
        assert get_estimate(fk.fit(model, data), "n") == pytest.approx((5, 1.58114), rel=1e-5)
    weighted = fk.Dataset({"x": [0, 0], "region": list(labels)}, weights=[3, 4])
    assert get_estimate(fk.fit(model, weighted), "n") == pytest.approx((3.5, 2.5), rel=1e-6)
    assert fk.fit(model, model.sample(40, seed=1)).values["n"] == pytest.approx(20)


def test_fit_rejects_mismatched_channel_labels():
    model = fk.Simultaneous(build_counting_channels(), category="region")
    with pytest.raises(fk.InputError, match="no channel 'c'"):
        fk.fit(model, {"a": [1], "b": [1], "c": [1]})
    with pytest.raises(fk.InputError, match="no data for the channel 'b'"):
        fk.fit(model, {"a": [1]})
    with pytest.raises(fk.InputError, match="Row 1 has region = 'c'"):
        fk.fit(model, fk.Dataset({"x": [1, 2], "region": ["a", "c"]}))
    with pytest.raises(fk.InputError, match="category="):
        fk.fit(fk.Simultaneous(build_counting_channels()), fk.Dataset({"x": [1]}))
    with pytest.raises(fk.InputError, match=r"Channel 'b'.*no column 'x'"):
        fk.fit(model, {"a": [1], "b": {"y": [1]}})


def test_simultaneous_rejects_invalid_models():
    with pytest.raises(fk.InputError, match="both called 'm'"):
        fk.Simultaneous({label: fk.Gaussian(x, fk.Parameter("m"), 1) for label in "ab"})
    for channels in ({}, [fk.Uniform(x)], {"a": 3}):
        with pytest.raises(fk.InputError, match="PDF"):
            fk.Simultaneous(channels)
    model = fk.Simultaneous(build_counting_channels())
    for operation in (lambda: model.pdf(0.0), lambda: model.probability((0, 1)), lambda: 2 * model):
        with pytest.raises(fk.InputError, match="channel"):
            operation()
    with pytest.raises(fk.InputError, match=r"Channel 'a'.*yields"):
        fk.ExtendedNLL(fk.Simultaneous({"a": fk.Uniform(x)}), {"a": [1]})


def test_channels_support_separate_observables_and_ranges():
    y, n = fk.Observable("x", 0, 10), fk.Parameter("n", 3)
    model = fk.Simultaneous({"a": n * fk.Uniform(x), "b": n * fk.Uniform(y)})
    data = {"a": [1, 20, 30], "b": [1, 2, 7, 20]}
    assert fk.fit(model, data).values["n"] == pytest.approx(3)
    assert fk.fit(model, data, ranges={"b": [(0, 5)]}).values["n"] == pytest.approx(5 / 1.5)
    assert fk.fit(model, data, ranges=[(0, 5)]).values["n"] == pytest.approx(3 / 0.55)


def test_nll_and_binned_costs_accept_simultaneous_model():
    m = fk.Parameter("m")
    model = fk.Simultaneous({"a": 5 * fk.Gaussian(x, m, 1), "b": fk.Gaussian(x, m, 2)})
    assert get_estimate(fk.fit(fk.NLL(model, {"a": [1], "b": [6]})), "m") == pytest.approx(
        (2, math.sqrt(0.8))
    )
    histograms = {"a": fk.Histogram([4, 6], [-50, 0, 50]), "b": fk.Histogram([1, 1], [-50, 0, 50])}
    for cost_class in (fk.BinnedNLL, fk.Chi2):
        assert fk.fit(cost_class(fk.Simultaneous(build_counting_channels()), histograms)).values[
            "n"
        ] == pytest.approx(6)


def test_simultaneous_sample_distributes_events_over_channels():
    n = fk.Parameter("n", 1000)
    model = fk.Simultaneous({"a": n * fk.Uniform(x), "b": 3 * n * fk.Gaussian(x, 0, 1)})
    sizes = [len(data) for data in model.sample(seed=1, at={"n": 10_000}).values()]
    assert sizes == pytest.approx([10_000, 30_000], rel=0.03)
    sizes = [len(data) for data in model.sample(8000, seed=1).values()]
    assert sum(sizes) == 8000 and sizes[0] == pytest.approx(2000, abs=150)
    assert [len(data) for data in model.sample({"a": 2, "b": 0}).values()] == [2, 0]
    samples = fk.Simultaneous({label: fk.Uniform(x) for label in "ab"}).sample(5, seed=1)
    assert len(samples["a"]) == len(samples["b"]) == 5 and (samples["a"]["x"] != samples["b"]["x"]).all()


@pytest.mark.parametrize("labels", [[0, 0, 2, 2, 1], [0, 2, 2, 0, 0], [2, 0, 1, 0, 2], [0.5, 2, 0, 0.5, 0]])
def test_split_selects_the_rows_of_each_label_in_order(labels):
    x, values = fk.Observable("x", 0, 9), np.arange(5.0)
    model = fk.Simultaneous(dict.fromkeys([0, 0.5, 1, 2], fk.Uniform(x)), category="label")
    for label, data in model.split(fk.Dataset({"x": values, "label": labels})).items():
        assert data["x"].tolist() == values[np.equal(labels, label)].tolist()
