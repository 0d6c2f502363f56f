"""The conventions of hist, ROOT and NumPy histograms, and export through UHI."""

import pickle
from pathlib import Path

import astropy.units as u
import hist
import mplhep
import numpy as np
import pandas as pd
import pytest
import uproot
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_equal
from scipy import stats
from uhi.typing.plottable import PlottableHistogram

import fitkit as fk

#: Written by ROOT 6.40, which also gave the expected values of its objects.
ROOT_FILE = Path(__file__).with_name("histograms.root")


def copy_histogram(histogram, directory):
    fk.save(directory / "h.json", histogram=pickle.loads(pickle.dumps(histogram)))
    return fk.load(directory / "h.json")["histogram"]


@pytest.mark.parametrize("source", ["hist", "hist without flow", "ROOT", "NumPy", "slice"])
def test_discrete_fit_respects_whether_the_last_bin_is_closed(source, tmp_path):
    values = np.repeat(np.arange(15), np.round(1e5 * stats.poisson.pmf(np.arange(15), 2.5)).astype(int))
    histogram = hist.Hist(hist.axis.Regular(4, 0, 4, flow=source != "hist without flow")).fill(values)
    if source == "ROOT":
        with uproot.recreate(tmp_path / "n.root") as file:
            file["n"] = histogram
        histogram = fk.Histogram.read(tmp_path / "n.root")
    elif source == "NumPy":
        histogram = np.histogram(values, 4, (0, 4))
    elif source == "slice":
        histogram = fk.Histogram(np.histogram(values, 9, (0, 9))).between(0, 4)
    model = fk.Parameter("total", 9e4) * fk.Poisson(fk.Observable("n", 0, 30), fk.Parameter("rate", 2.0))
    result = fk.fit(model, copy_histogram(fk.Histogram(histogram), tmp_path))
    assert_allclose([result.values["rate"], result.values["total"]], [2.5, 1e5], rtol=1e-3)


def test_projection_includes_flow_bins_as_in_hist(tmp_path):
    rng = np.random.default_rng(3)
    source = hist.Hist.new.Reg(4, -1, 1, name="a").Reg(6, -1, 2, name="b").Reg(2, 0, 1, name="c").Weight()
    source.fill(*rng.normal(0, 1.5, (3, 400)), weight=rng.random(400))
    histogram = copy_histogram(fk.Histogram(source), tmp_path)
    for actual, expected in [
        (histogram.project("c", "a"), source.project("c", "a")),
        (histogram.project("c", "a").project("a"), source.project("a")),
        (histogram.rebin(3, "b").project("a"), source.project("a")),
        (histogram.between(0, None, "b").project("a"), source[:, 2::sum, sum]),
        (histogram.between(-1, 2, "b").project("a"), source[:, 0:6:sum, sum]),
    ]:
        assert_allclose([actual.counts, actual.variances], [expected.values(), expected.variances()])
    result = fk.fit(fk.Parameter("n", 50) * fk.Uniform(fk.Observable("a", -1, 1)), source)
    assert result.values["n"] == pytest.approx(source.project("a").sum().value, rel=1e-4)
    with pytest.raises(fk.InputError, match="splits a flow bin"):
        histogram.between(0, 3, "b")


def test_fit_rejects_contents_that_are_not_counts(tmp_path):
    values = np.random.default_rng(4).normal(0, 1, 300)
    model = fk.Gaussian(fk.Observable("x", -4, 4), fk.Parameter("mean", 0.1), 1)
    weighted, density = (
        np.histogram(values, 8, (-4, 4), **o) for o in ({"weights": values**2}, {"density": 1})
    )
    assigned = hist.Hist.new.Reg(8, -4, 4).Double()
    assigned[...] = weighted[0]
    derived = copy_histogram(fk.Histogram(weighted).rebin(2), tmp_path)
    for data in (weighted, density, fk.Histogram(*density), assigned, derived):
        with pytest.raises(fk.InputError, match="not counts"):
            fk.fit(model, data)
    variances = np.histogram(values, 8, (-4, 4), weights=values**4)[0]
    assert fk.fit(model, fk.Histogram(weighted, variances=variances)).valid


def test_variances_within_rounding_of_the_counts_are_not_weights():
    counts = np.array([2.0, 3.0, 0.0, 7e6])
    assert not fk.Histogram(counts, range(5), np.float32(np.sqrt(counts)) ** 2).weighted
    assert fk.Histogram(counts, range(5), 1.001 * counts).weighted


def test_edges_keep_their_unit_until_they_meet_an_observable(tmp_path):
    x = fk.Observable("x", 0, 0.4, unit="m")
    events = fk.Dataset({"x": [5.0, 15.0, 25.0, 35.0] * u.cm})
    histograms = (
        fk.Histogram([1, 1, 2], [0, 10, 20, 40] * u.cm),
        events.binned("x", [0, 100, 200, 400] * u.mm),
    )
    for histogram in histograms:
        loaded = copy_histogram(histogram, tmp_path)
        assert_allclose(fk.BinnedNLL(8 * fk.Uniform(x), loaded).expected_counts(), [2, 2, 4])
        assert loaded.between(100 * u.mm, None).counts.tolist() == [1, 2]


def test_histogram_implements_uhi(tmp_path):
    histogram = fk.Histogram([4, 6], [0, 1, 3], variances=[2, 9])
    assert isinstance(histogram, PlottableHistogram)
    assert_equal([histogram.values(), histogram.variances(), histogram.counts()], [[4, 6], [2, 9], [8, 4]])
    assert pd.DataFrame(index=[0, 1]).assign(n=histogram.counts)["n"].tolist() == [4, 6]
    assert list(histogram.axes[0]) == [(0, 1), (1, 3)]
    assert type(2 * histogram.counts) is type(histogram.counts[:1]) is np.ndarray
    steps = mplhep.histplot(histogram, ax=Figure().add_subplot())[0].stairs.get_data()
    assert_equal([steps.values, steps.edges], [[4, 6], [0, 1, 3]])
    with uproot.recreate(tmp_path / "h.root") as file:
        file["h"] = histogram
    assert fk.Histogram.read(tmp_path / "h.root").variances.tolist() == [2, 9]
    fk.save(tmp_path / "counts.json", counts=histogram.counts)


def test_fill_buffer_is_binned():
    assert fk.Histogram.read(ROOT_FILE, "buffered").counts.tolist() == [1, 2, 3]
    assert fk.Histogram.read(ROOT_FILE, "flushed").counts.tolist() == [1, 2]
    assert fk.Histogram.read(ROOT_FILE, "buffered_weights").variances.tolist() == [13, 0.25]
    assert fk.Histogram.read(ROOT_FILE, "buffered_2d").project(0).counts.tolist() == [2, 2]
    with pytest.raises(fk.InputError, match="BufferEmpty"):
        fk.Histogram.read(ROOT_FILE, "automatic")


def test_labelled_histogram_keeps_edges_and_labels(tmp_path):
    histogram = copy_histogram(fk.Histogram.read([ROOT_FILE, ROOT_FILE], "cutflow"), tmp_path)
    assert_equal(histogram.to_numpy(), ([180, 80, 14], [0, 1, 2, 3]))
    assert histogram[1:].axes[0].labels == ("trigger", "tight")


def test_profile_has_the_errors_of_root():
    points = fk.FileContents(ROOT_FILE)["profile"]
    assert_allclose([points.x, points.y], [[0.5, 1.5, 3.5], [3, 6, 2.5]])
    assert_allclose(points.error, [1.247219128924647, 1.414213562373095, 0.5590169943749475])
    assert_allclose(fk.Points.read(ROOT_FILE, "spread").error, [1.920286436967152, 1.8856180831641252])
    assert fk.Points.read(ROOT_FILE, "single_entry").x.tolist() == [0.5, 2.5]
    assert fk.Points.read(ROOT_FILE, "profile_2d").names == ("x", "y")
    with pytest.raises(fk.InputError, match=r"is a TProfile.*Points\.read"):
        fk.Histogram.read(ROOT_FILE, "profile")


def test_efficiency_has_the_intervals_of_root():
    points = fk.Points.read(ROOT_FILE, "efficiency")
    assert_allclose([points.x, points.y], [[0.5, 1.5, 3.5], [0, 0.4, 1]])
    expected = [[0.168149186, 0.180009254, 0.087941442], [0.168149186, 0.204596854, 0.087941442]]
    assert_allclose(points.side_errors, expected)
    assert_allclose(fk.Points.read(ROOT_FILE, "weighted_efficiency").error, 0.2607680962080597)
    table = fk.Dataset.read(ROOT_FILE, tree="efficiency")
    assert_equal([table["passed"], table["total"]], [[0, 4, 20], [10, 10, 20]])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("low,high,counts\n1,3,5\n3,5,0\n5,7,2\n", {}),
        ("x_min [keV];x_max [keV];Entries\n5;7;2\n-inf;1;9\n3;5;0\n1;3;5\n", {}),
        ("low,counts,remark\n1,5,ok\n3,0,\n5,2,ok\n", {}),
        ("# center counts\n2 5\n4 0\n6 2\n", {}),
        ("1 5\n3 0\n5 2\n", {"low": "column0", "counts": "column1"}),
        ("E,data,mc\n2,5,1\n4,0,1\n6,2,1\n", {"centers": "E", "counts": "data"}),
    ],
)
def test_histogram_is_read_from_a_table(tmp_path, text, options):
    (tmp_path / "h.txt").write_text(text)
    assert_equal(fk.Histogram.read(tmp_path / "h.txt", **options).to_numpy(), ([5, 0, 2], [1, 3, 5, 7]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,counts\n1,5\n2,3\n", "Cannot infer which"),
        ("low,high,counts,syst\n1,2,5,1\n2,3,3,1\n", "Cannot infer which"),
        ("low,high,counts\n1,2,5\n3,4,3\n", "ends at 2, but the next starts at 3"),
        ("center,counts\n1,5\n2,3\n4,1\n", "not evenly spaced"),
        ("center,counts\n1,5\n2,\n3,1\n", "empty cells"),
    ],
)
def test_ambiguous_table_of_bins_is_rejected(tmp_path, text, message):
    (tmp_path / "h.csv").write_text(text)
    with pytest.raises(fk.InputError, match=message):
        fk.Histogram.read(tmp_path / "h.csv")


def test_hist_converts_histogram_with_flow_bins():
    source = hist.Hist.new.Reg(2, 0, 2, name="x").Reg(2, 0, 2, name="y").Weight()
    source.fill([0.5, 1.5, 1.5], [0.5, 1.5, 7.0], weight=[1.0, 2.0, 3.0])
    converted = hist.Hist(fk.Histogram(source))
    assert converted.axes.name == ("x", "y")
    assert_equal([converted.project("x").values(), converted.project("x").variances()], [[1, 5], [1, 13]])


def test_numpy_histogram_with_constant_integer_weight_is_not_fitted_as_counts():
    values = np.random.default_rng(5).normal(size=3000)
    model = fk.Gaussian(fk.Observable("x", -5, 5), fk.Parameter("mean", 0.1), 1)
    with pytest.raises(fk.InputError, match="not counts"):
        fk.fit(model, np.histogram(values, 50, (-5, 5), weights=np.full(3000, 4.0)))
    result = fk.fit(model, np.histogram(values, 50, (-5, 5), weights=np.ones(3000)))
    assert result.errors["mean"] == pytest.approx(3000**-0.5, rel=0.01)


def test_partly_labelled_histograms_are_added_only_with_equal_labels():
    path = ROOT_FILE.with_name("partial_labels.root")  # written by ROOT 6.40, with Fill(label, 1)
    assert fk.Histogram.read(path, "labels").axes[0].labels == ("a", "b", "")
    with pytest.raises(fk.InputError, match="other bins or labels"):
        fk.Histogram.read([path, path.with_name("partial_labels_swapped.root")], "labels")
