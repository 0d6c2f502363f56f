import numpy as np
import pytest
from scipy import stats

import fitkit as fk

PT, PASSED, TRIALS = fk.Observable("pt"), fk.Observable("passed", 0, 10), fk.Observable("trials")


@pytest.mark.parametrize("layout", ["events", "weighted", "bins"])
def test_efficiency_is_drawn_along_its_variable(layout):
    counts = [0, 4, 10]
    if layout == "bins":
        data = fk.Dataset({"pt": [1, 2, 3], "passed": counts, "trials": [10] * 3})
    else:
        columns = {"pt": np.repeat([1, 2, 3], 10), "passed": (np.arange(10) < np.c_[counts]).ravel()}
        data = fk.Dataset(columns, weights=np.full(30, 0.5) if layout == "weighted" else None)
    model = fk.Binomial(PASSED, TRIALS if layout == "bins" else 1, fk.Parameter("slope", 0.25) * PT)
    ax = fk.plot(model, data, bins=[0.5, 1.5, 2.5, 3.5], range=(0.5, 3.5))
    assert ax.get_ylabel() == "Efficiency"
    assert ax.lines[0].get_ydata() == pytest.approx(0.25 * ax.lines[0].get_xdata())
    points, _, (bars,) = ax.containers[0]
    assert points.get_ydata() == pytest.approx([0, 0.4, 1])
    intervals = [tuple(stats.binomtest(k, 10).proportion_ci(0.682689492)) for k in counts]
    assert np.array(bars.get_segments())[:, :, 1] == pytest.approx(np.array(intervals), abs=1e-7)
    ratio = stats.binom.logpmf(counts, 10, [0, 0.4, 1]) - stats.binom.logpmf(counts, 10, [0.25, 0.5, 0.75])
    assert ax.figure.axes[1].containers[0][0].get_ydata() == pytest.approx(np.sqrt(2 * ratio) * [-1, -1, 1])


def test_efficiency_is_averaged_over_other_variables():
    model = fk.Binomial(PASSED, 1, 0.1 * PT + 0.2 * fk.Observable("eta"))
    data = fk.Dataset({"pt": [1, 1, 3, 3], "eta": [0, 1, 1, 2], "passed": [0, 1, 1, 1]})
    assert fk.plot(model, data, observable=PT, bins=2).lines[0].get_ydata() == pytest.approx([0.2, 0.6])
