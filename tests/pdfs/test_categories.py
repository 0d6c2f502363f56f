import pickle

import numpy as np
import pytest
from scipy import stats

import fitkit as fk

X = fk.Observable("x", -3, 4)
TAG = fk.Category("tag", {"B0": 1, "B0bar": -1})
REGION = fk.Category("region", ["barrel", "endcap"])


def build_model():
    """Return a model in (x, tag) with a closed-form density."""
    peak = fk.Gaussian(X, fk.Parameter("shift", 0.8) * TAG, 1.5)
    return peak * (1 + fk.Parameter("asymmetry", 0.4) * TAG)


def compute_density(x, tag):
    areas = [(1 + 0.4 * q) * np.diff(stats.norm.cdf([-3, 4], 0.8 * q, 1.5))[0] for q in (-1, 1)]
    return (1 + 0.4 * tag) * stats.norm.pdf(x, 0.8 * tag, 1.5) / sum(areas)


@pytest.mark.parametrize(
    ("values", "codes", "labels"),
    [
        ([1, -1, 0], (-1, 0, 1), None),
        (np.array([4.0, 2.0]), (2, 4), None),
        ([False, True], (0, 1), None),
        (["b", "a"], (0, 1), ("b", "a")),
        (["2018", "2016"], (2016, 2018), ("2016", "2018")),
        ({"up": 1, "down": -1}, (-1, 1), ("down", "up")),
    ],
)
def test_category_is_interned_pickled_and_saved(values, codes, labels, tmp_path):
    category = fk.Category("c", values, label="$q$")
    assert (category.codes, category.labels) == (codes, labels)
    fk.save(tmp_path / "c.json", c=category)
    assert fk.load(tmp_path / "c.json")["c"] is pickle.loads(pickle.dumps(category)) is category
    assert eval(repr(category), vars(fk)) is category


def test_observable_label_is_pickled_and_saved(tmp_path):
    x = fk.Observable("m", 0, 1, unit="GeV", label=r"$m(K\pi)$")
    fk.save(tmp_path / "x.json", x=x)
    assert fk.load(tmp_path / "x.json")["x"] is pickle.loads(pickle.dumps(x)) is eval(repr(x), vars(fk)) is x
    assert x.label == r"$m(K\pi)$" and x is not fk.Observable("m", 0, 1, unit="GeV")


@pytest.mark.parametrize(
    "values", [[], "ab", 3, [1, 1], [0.5, 1], [1, "a"], {1: "a"}, {"a": 1, "b": 1}, [np.nan]]
)
def test_invalid_values_are_rejected(values):
    with pytest.raises(fk.InputError, match="different integers or labels"):
        fk.Category("c", values)


def test_density_is_summed_over_listed_values_only():
    model, x = build_model(), np.linspace(-3, 4, 5)
    assert model.observables == (X, TAG) and not model.conditions
    for label, tag in [("B0", 1), ("B0bar", -1)]:
        np.testing.assert_allclose(model.pdf({"x": x, "tag": label}), compute_density(x, tag), rtol=1e-9)
    assert model.pdf({"x": 0.0, "tag": 0}) == 0
    assert fk.Uniform(fk.Category("c", [1, 5, 9])).pdf([1, 2, 9]) == pytest.approx([1 / 3, 0, 1 / 3])


def test_conditional_model_is_normalised_for_each_value(tmp_path):
    conditional = (0.5 * build_model() + 0.5 * (fk.Uniform(X) * fk.Uniform(TAG))).conditional_on(TAG)
    fk.save(tmp_path / "model.json", model=conditional)
    expected = 0.5 * stats.truncnorm(-3.8 / 1.5, 3.2 / 1.5, 0.8, 1.5).pdf(1.0) + 0.5 / 7
    for model in (conditional, fk.load(tmp_path / "model.json")["model"], conditional.replace(shift=0.8)):
        assert (model.observables, model.conditions) == ((X,), (TAG,))
        assert model.pdf({"x": 1.0, "tag": 1}) == pytest.approx(expected)
    assert fk.fit(conditional, conditional.sample(seed=1, given={"tag": ["B0", "B0bar"] * 200})).valid
    with pytest.raises(fk.InputError, match="no observable besides"):
        fk.Uniform(TAG).conditional_on(TAG)


@pytest.mark.parametrize("model", [build_model(), fk.Gaussian(X, 3 * TAG, 1.5), fk.Generic(4 + X * TAG, X)])
def test_sample_follows_binned_probabilities(model):
    data = model.sample(5000, seed=1)
    assert set(data["tag"]) == {"B0", "B0bar"}
    histogram = data.binned([X, TAG], 7)
    assert histogram.axes[1].labels == ("B0bar", "B0")
    expected = [model.probability({X: (a, a + 1), TAG: (q, q)}).value for a in range(-3, 4) for q in (-1, 1)]
    assert stats.chisquare(histogram.counts.ravel(), 5000 * np.array(expected)).pvalue > 1e-3


def test_fits_of_labels_values_and_bins_agree(tmp_path):
    model = build_model()
    data = model.sample(3000, seed=2)
    data.to_pandas().to_csv(tmp_path / "events.csv", index=False)
    result = fk.fit(model, fk.Dataset.read(tmp_path / "events.csv"))
    assert result.values == fk.fit(model, {"x": data["x"], "tag": data[TAG]}).values
    assert abs(result.values["asymmetry"] - 0.4) < 3 * result.errors["asymmetry"]
    binned = fk.fit(model, data.binned([X, TAG], 50))
    assert binned.values["asymmetry"] == pytest.approx(result.values["asymmetry"], abs=2e-3)


def test_fit_range_selects_label():
    model = fk.Gaussian(X, fk.Parameter("shift", 0.8) * TAG, 1.5)
    data = model.sample(500, seed=3)
    expected = fk.fit(model.replace(tag=-1), data[data["tag"] == "B0bar"]).values["shift"]
    assert fk.fit(model, data, ranges={TAG: "B0bar"}).values["shift"] == pytest.approx(expected, abs=1e-5)


def test_bins_without_listed_value_are_not_fitted():
    model = build_model()
    data = model.sample(500, seed=3)
    compact, gapped = (data.binned([X, TAG], [7, edges]) for edges in (None, [-1.5, -0.5, 0.5, 1.5]))
    assert fk.BinnedNLL(model, gapped).rows == 14
    assert fk.BinnedNLL(model, gapped)() == pytest.approx(fk.BinnedNLL(model, compact)())
    assert fk.BinnedNLL(model, compact, ranges={TAG: "B0"}).rows == 7
    with pytest.raises(fk.InputError, match="contains no integer"):
        fk.BinnedNLL(fk.Uniform(TAG), fk.Histogram([3, 1, 3], [-1.5, -0.5, 0.5, 1.5]))


def test_fraction_has_binomial_error():
    p = fk.Parameter("p", 0.5)
    model, data = fk.Generic(np.where(TAG == "B0", p, 1 - p), TAG), {"tag": ["B0"] * 30 + ["B0bar"] * 70}
    for source in (data, fk.Dataset(data).binned(TAG), fk.Histogram([70, 0, 30], [-1.5, -0.5, 0.5, 1.5])):
        result = fk.fit(model, source)
        assert (result.values["p"], result.errors["p"]) == pytest.approx((0.3, 0.0021**0.5), rel=1e-4)


@pytest.mark.parametrize("column", [[1, 0], [1, 7], [1, np.nan], ["B0", "b0"], ["B0", None]])
def test_unlisted_value_in_data_is_rejected(column):
    with pytest.raises(fk.InputError, match="is not listed in Category"):
        fk.fit(build_model(), {"x": [0.0, 1.0], "tag": column})


def test_simultaneous_index_accepts_labels_and_values(tmp_path):
    first, second = fk.Parameter("first", 20), fk.Parameter("second", 40)
    model = fk.Simultaneous({"barrel": first * fk.Uniform(X), 1: second * fk.Uniform(X)}, REGION)
    fk.save(tmp_path / "model.json", model=model)
    data = fk.load(tmp_path / "model.json")["model"].sample({"barrel": 30, 1: 50}, seed=1)
    assert data["region"][[0, -1]].tolist() == ["barrel", "endcap"]
    for source in (data, {"x": data["x"], "region": data[REGION]}):
        assert dict(fk.fit(model, source).values) == pytest.approx({"first": 30, "second": 50}, rel=1e-4)
    with pytest.raises(fk.InputError, match="'forward' is not listed"):
        fk.Simultaneous({"forward": fk.Uniform(X)}, REGION)
    with pytest.raises(fk.InputError, match="normalised over the index"):
        fk.Simultaneous({"B0": build_model()}, TAG)


@pytest.mark.parametrize("edges", [[-1.5, 0, 2, 3.5], [-1, 1, 2, 3], [-1, 0.7, 1.2, 9]])
def test_template_has_category_axis(edges):
    x, tag = fk.Observable("x", 0, 3), fk.Category("tag", [-1, 1, 3])
    counts = np.array([[100.0, 200, 300], [600, 0, 800]])
    template = fk.Template([x, tag], fk.Histogram(counts, [[0, 1, 3], edges], names=["x", "tag"]), exact=True)
    assert template.pdf({"x": [0.5, 2], "tag": [1, 3]}) == pytest.approx([0.1, 0.2])
    assert template.projection(tag).pdf([-1, 1, 3]) == pytest.approx([0.35, 0.1, 0.55])
    assert template.probability({x: (0, 2), tag: (1, 3)}).value == pytest.approx(0.45)
    assert template.sample(20_000, seed=1).binned([x, tag], [[0, 1, 3], 3]).counts == pytest.approx(
        10 * counts, rel=0.08
    )
    weighted = template * (1 + fk.Parameter("a", 0.1) * tag)
    data = fk.Histogram(
        counts * (1 + 0.2 * np.array([-1, 1, 3])), [[0, 1, 3], [-1, 0, 2, 4]], names=["x", "tag"]
    )
    assert fk.fit(weighted, data).values["a"] == pytest.approx(0.2, abs=1e-3)


def test_category_template_has_statistical_error():
    tag = fk.Category("tag", [0, 5])
    model = fk.Parameter("n", 50) * fk.Template(tag, fk.Histogram([5, 20], [0, 1, 5]))
    result = fk.fit(model, fk.Histogram([20, 80], tag.edges))
    assert result.errors["n"] == pytest.approx(100 * np.sqrt(1 / 100 + 1 / 25), rel=1e-3)


def test_template_bin_with_several_values_is_rejected():
    with pytest.raises(fk.InputError, match="one bin per value"):
        fk.Template(fk.Category("tag", [0, 1, 2]), fk.Histogram([5, 20], [0, 2, 3]))


def test_histogram_is_matched_to_category_by_label():
    region, p = fk.Category("region", ["barrel", "endcap"]), fk.Parameter("p", 0.5)
    events = fk.Dataset({"region": ["barrel"] * 30 + ["endcap"] * 10})
    histogram = events.binned(fk.Category("region", ["endcap", "barrel"]))
    model = fk.Generic(np.where(region == "barrel", p, 1 - p), region)
    assert fk.fit(model, histogram).values["p"] == pytest.approx(0.75, abs=1e-3)
    assert fk.Template(region, histogram).pdf("barrel") == pytest.approx(0.75)


def test_template_cannot_be_conditional_on_its_axis():
    x, tag = fk.Observable("x", 0, 1), fk.Category("tag", [0, 1])
    histogram = fk.Histogram([[5, 20]], [[0, 1], [0, 1, 2]], names=["x", "tag"])
    with pytest.raises(fk.InputError, match="always normalised over 'tag'"):
        fk.Template([x, tag], histogram).conditional_on(tag)
    with pytest.raises(fk.InputError, match="distribution of the category"):
        fk.InterpolatedTemplate([x, tag], histogram)


@pytest.mark.parametrize("key", [1, "endcap"])
def test_probability_of_one_value(key, tmp_path):
    region = fk.Category("region", ["barrel", "endcap"])
    model = fk.Gaussian(X, 0, 1) * fk.Generic(1 + fk.Parameter("excess", 2.0) * region, region)
    fk.save(tmp_path / "file.json", probability=model.probability({region: key}))
    assert fk.load(tmp_path / "file.json")["probability"].value == pytest.approx(0.75)
