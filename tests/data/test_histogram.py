import copy
import pickle

import hist
import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import fitkit as fk


@pytest.fixture
def histogram_2d():
    counts = np.arange(8).reshape(4, 2)
    return fk.Histogram(counts, [[0, 1, 2, 4, 8], [-1, 0, 1]], 2 * counts, names=["x", "y"])


def test_histogram_accepts_numpy_tuples():
    points = np.random.default_rng(0).normal(size=(50, 3))
    for output in (np.histogram(points[:, 0]), np.histogram2d(*points.T[:2], bins=(2, 3))):
        assert_equal(fk.Histogram(output).to_numpy(), output)
    counts, edges = np.histogramdd(points, (2, 3, 4))
    assert_equal(fk.Histogram((counts, edges)).to_numpy(), (counts, *edges))


def test_histogram_accepts_hist_and_excludes_overflow():
    source = hist.Hist.new.Var([0, 1, 3], name="x").Weight().fill([0.5, 2, 2, 7], weight=[1, 2, -3, 9])
    histogram = fk.Histogram(source)
    assert_equal((histogram.counts, histogram.variances, histogram.names), ([1, -1], [1, 13], ("x",)))
    assert_equal((histogram.centers, histogram.widths), (([0.5, 2],), ([1, 2],)))
    integers = fk.Histogram(hist.Hist.new.Int(0, 2).Double().fill([0, 1, 1]))
    assert_equal(integers.to_numpy(), ([1, 2], [-0.5, 0.5, 1.5]))
    assert histogram.weighted and not integers.weighted


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], [0, 1]), "one more edge"),
        (([1, 2], [0, 1, 1]), "increase"),
        (([1, 2], [0, 1, np.inf]), "edge 2 is inf"),
        (([], [0]), "at least two"),
        (([1, np.nan], [0, 1, 2]), r"bin 1 .*\[1, 2\].*NaN"),
        ((np.ma.masked_equal([1, 2], 2), [0, 1, 2]), "masked"),
        (([1, 2], [0, 1, 2], [1, -1]), "bin 1 .*negative variance"),
        (([1, 2], [0, 1, 2], [1]), "variances of shape"),
        (([1], [0, 1], None, ["x", "y"]), "names"),
        (([1, 2],), "counts and edges"),
        ((hist.Hist.new.Reg(2, 0, 1).Double().fill([0.1], weight=2),), "did not keep its variances"),
        ((hist.Hist.new.Reg(2, 0, 1).Mean(),), "profile"),
        ((hist.Hist.new.StrCat(["a"]).Double(),), "categories"),
    ],
)
def test_histogram_rejects_invalid_input(arguments, message):
    with pytest.raises(fk.InputError, match=message):
        fk.Histogram(*arguments)


def test_histogram_rebins_slices_and_projects(histogram_2d):
    for histogram, counts, edges in [
        (histogram_2d.rebin(2, "x"), [[2, 4], [10, 12]], [0, 2, 8]),
        (histogram_2d.rebin([1, 4], 0), [[6, 8]], [1, 4]),
        (histogram_2d.rebin(2, -1), [[1], [5], [9], [13]], [0, 1, 2, 4, 8]),
        (histogram_2d[1:3, 1:], [[3], [5]], [1, 2, 4]),
        (histogram_2d.between(4, None, "x"), [[6, 7]], [4, 8]),
        (histogram_2d.project("y"), [12, 16], [-1, 0, 1]),
        (histogram_2d.project("y", "x"), [[0, 2, 4, 6], [1, 3, 5, 7]], [-1, 0, 1]),
    ]:
        assert_array_equal(histogram.counts, counts)
        assert_array_equal(histogram.variances, 2 * np.array(counts))
        assert_array_equal(histogram.edges[0], edges)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda h: h.between(0.5, 4, "x"), "nearest edges are 0 and 1"),
        (lambda h: h.between(0.6, 2.4, "x"), r"nearest range of whole bins is \(1, 2\)"),
        (lambda h: h.between(9, 10, "x"), "contains no bin"),
        (lambda h: h.between(0, 1), "axis="),
        (lambda h: h.rebin(3, "x"), "divisor of 4"),
        (lambda h: h.rebin([0, 3], "x"), "splits a bin"),
        (lambda h: h.rebin([0, 9], "x"), "beyond"),
        (lambda h: h.project("z"), "no axis 'z'"),
        (lambda h: h.project(0.5), "axis="),
        (lambda h: h.project(0, "x"), "different axes"),
        (lambda h: h[::2], "rebin"),
        (lambda h: h[0.5:2.0], "between"),
        (lambda h: h[2:2], "selects none"),
    ],
)
def test_histogram_rejects_invalid_operations(histogram_2d, action, message):
    with pytest.raises(fk.InputError, match=message):
        action(histogram_2d)


def test_histogram_matches_observable_names_and_ranges(histogram_2d):
    assert_equal(histogram_2d.restrict_to_ranges([fk.Observable("x", 1, 4)]).to_numpy(), ([5, 9], [1, 2, 4]))
    rounded = fk.Histogram([1, 2, 3], np.float32([2.9, 3.0, 3.1, 3.2])).restrict_to_ranges(
        [fk.Observable("m", 2.9, 3.1)]
    )
    assert_equal(rounded.to_numpy(), ([1, 2], [2.9, 3.0, 3.1]))
    with pytest.raises(fk.InputError, match="cannot infer which axis"):
        fk.Histogram(histogram_2d.counts, histogram_2d.edges).project_onto_observables([fk.Observable("x")])
    with pytest.raises(fk.InputError, match="negative count"):
        fk.Histogram([-1], [0, 1]).project_onto_observables([fk.Observable("x")])


def test_histogram_copies_are_equal_and_read_only():
    counts = np.array([1.0, 2.0])
    histogram = fk.Histogram(counts, [0, 1, 2], [3, 4], "x")
    counts[0] = 9
    for clone in (pickle.loads(pickle.dumps(histogram)), copy.deepcopy(histogram), fk.Histogram(histogram)):
        assert_equal((clone.counts, clone.variances, clone.names), ([1, 2], [3, 4], ("x",)))
        assert not any(array.flags.writeable for array in (clone.counts, clone.variances, *clone.edges))


def test_histogram_formats_text_and_html(histogram_2d):
    assert (
        repr(histogram_2d) == "<Histogram: 4 bins of x in [0, 8] × 2 bins of y in [-1, 1], sum of weights 28>"
    )
    assert "<td>[4, 8]</td><td>[0, 1]</td><td>7</td><td>14</td>" in histogram_2d._repr_html_()
    assert "<i>" not in fk.Histogram([1], [0, 1], names="<i>")._repr_html_()
