import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from plot_contents import get_band, get_legend_labels, get_line, get_points
from scipy import optimize, stats

import fitkit as fk


@pytest.mark.parametrize("cl", [None, 0.95])
def test_profile_plot_marks_interval(cl):
    x = fk.Observable("x", 0, 1)
    result = fk.fit(fk.Parameter("n", 1.0, unit="events") * fk.Uniform(x), [0.2, 0.5, 0.7])
    ax, level = fk.plot(result.profile("n"), cl=cl), 1 if cl is None else stats.chi2.ppf(cl, 1)

    def compute_delta_cost(n):
        return 2 * (n - 3 - 3 * np.log(n / 3))

    n, drawn = ax.lines[0].get_xydata().T
    assert_allclose(drawn, compute_delta_cost(n), atol=1e-8)
    ends = [
        optimize.brentq(lambda n: compute_delta_cost(n) - level, *bracket) for bracket in ((0.1, 3), (3, 20))
    ]
    assert_allclose(get_band(ax, 0), [ends, [0, 0], [level, level]], rtol=1e-4)
    assert get_legend_labels(ax) == [
        "n = 3.0$^{+4.8}_{-2.3}$ events (95% CL)" if cl else "n = 3.0$^{+2.1}_{-1.4}$ events"
    ]


def test_contours_share_axes():
    a, b = fk.Parameter("a", unit="m"), fk.Parameter("b")
    result = fk.fit(fk.Constraint(a, 1, 2) + fk.Constraint(b, 5, 3))
    ax = fk.plot(result.contour(a, b))
    fk.plot(result.contour(a, b, cl=0.99), ax=ax)
    x, y = get_line(ax, "99% CL")
    assert_allclose(((x - 1) / 2) ** 2 + ((y - 5) / 3) ** 2, stats.chi2.ppf(0.99, 2), rtol=1e-4)
    assert get_legend_labels(ax) == ["Best fit", "68.3% CL", "99% CL"]
    ax.figure.draw_without_rendering()
    assert not ax.get_legend().get_window_extent().count_contains(ax.transData.transform(np.c_[x, y]))
    assert ax.get_ylim()[0] < y.min() < y.max() < ax.get_ylim()[1]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("a [m]", "b")


def test_correlation_plot_omits_fixed_parameters():
    estimate = fk.Estimate({"a": 0, "k": 1, "b": 0}, [[4, 0, -3], [0, 0, 0], [-3, 0, 9]])
    for source in (estimate, estimate.covariance):
        ax = fk.plot(source)
        assert_allclose(ax.images[0].get_array(), [[1, -0.5], [-0.5, 1]])
        assert ax.images[0].get_clim() == (-1, 1)
        assert [label.get_text() for label in ax.get_yticklabels()] == ["a", "b"]
        assert [text.get_text() for text in ax.texts] == ["1.00", "−0.50", "−0.50", "1.00"]


def test_forest_plot_shows_inputs_and_average():
    ax = fk.plot(fk.average([10.0, 11.0], errors=[0.3, 0.4], labels=["first", "second"]))
    assert_allclose(get_points(ax, "Measurements").low, [9.7, 10.6])
    assert_allclose([get_points(ax, "Average").low, get_points(ax, "Average").high], [[10.12], [10.6]])
    assert [label.get_text() for label in ax.get_yticklabels()] == ["first", "second", "Average"]
    one, two = fk.Estimate({"a": 1, "b": 2}, errors=[1, 1]), fk.Estimate({"b": 4}, errors=[1])
    _, of_b = fk.plot(fk.combine({"one": one, "two": two}))
    assert_allclose([*get_points(of_b, "Measurements").x, *get_points(of_b, "Average").x], [2, 4, 3])


def test_kalman_plot_matches_running_mean():
    level, measured = fk.Parameter("level", unit="V"), np.array([1.0, 3.0, np.nan, 8.0])
    run = fk.StateSpace([level], measurement_noise=4.0).smooth(measured)
    ax = fk.plot(run, times=[0, 10, 20, 30])
    assert_allclose(get_line(ax, "Filtered"), [[0, 10, 20, 30], [1, 2, 2, 4]])
    assert_allclose(get_band(ax, 0)[2], [1, 2, 2, 4] + 2 / np.sqrt([1, 2, 2, 3]))
    assert_allclose(get_band(ax, 1)[1], 4 - 2 / np.sqrt(3))
    assert_allclose(get_points(ax, "Measured").high, [3, 5, 10])
    assert ax.get_ylabel() == "level [V]"
    assert_allclose(get_line(fk.plot(run.smoothed), "State")[1], 4)


def test_series_option_selects_batch_row():
    pos, vel = fk.Parameter("pos"), fk.Parameter("vel")
    system = fk.StateSpace([pos, vel], [pos + vel, vel], [pos], measurement_noise=1.0)
    run = system.filter(np.multiply.outer([1.0, 2.0], np.arange(4.0))[..., None])
    of_pos, of_vel = fk.plot(run, series=1)
    assert_array_equal(get_points(of_pos, "Measured").y, [0, 2, 4, 6])
    assert_allclose(get_line(of_vel, "Filtered")[1], [np.nan, 2, 2, 2])
    assert not of_vel.containers
    with pytest.raises(fk.InputError, match="series must be an index from 0 to 1"):
        fk.plot(run)


def test_forest_plot_marks_blind_values():
    result = fk.fit(fk.Constraint(fk.BlindParameter("mass", 91, phrase="owl", scale=1), 91.2, 0.1))
    assert fk.plot(fk.combine([result, result])).get_xlabel() == "mass (blind)"
