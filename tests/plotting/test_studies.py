import attrs
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_hex
from numpy.testing import assert_allclose, assert_array_equal
from plot_contents import get_band, get_line, get_points
from scipy import stats

import fitkit as fk
from fitkit.studies.hypothesis_tests.limit_result import Curves

X = fk.Observable("x", 0, 1)


def compute_counting_limit(background):
    model = (fk.Parameter("signal", 1, unit="events") + background) * fk.Uniform(X)
    return fk.upper_limit(fk.fit(model, fk.Histogram([0], [0, 1])), "signal")


def test_loaded_toys_are_drawn_as_toys(tmp_path):
    study = fk.toys(fk.Gaussian(X, fk.Parameter("mean", 0.5), 0.1), 20, events=25, seed=1)
    fk.save(tmp_path / "toys.json", study=study)
    ax = fk.plot(fk.load(tmp_path / "toys.json")["study"], bins=4, range=(-2, 2))
    assert_array_equal(get_points(ax, "Toys").y, np.histogram(study.pulls["mean"], 4, (-2, 2))[0])


def test_toy_plot_shows_pulls_and_values():
    model = fk.Gaussian(fk.Observable("x", -50, 50), fk.Parameter("mean", 3.0), 1)
    study = fk.toys(model, 200, events=25, seed=1)
    ax = fk.plot(study, bins=4, range=(-1, 1))
    pulls = 5 * (study.values["mean"] - 3)
    assert_array_equal(get_points(ax, "Toys").y, np.histogram(pulls, 4, (-1, 1))[0])
    x, y = get_line(ax, "Unit Gaussian")
    assert_allclose(y, 200 * 0.5 * stats.norm.pdf(x))
    assert ax.texts[0].get_text().endswith(f"\n{(np.abs(pulls) > 1).sum()} outside")
    ax = fk.plot(study, quantity="values")
    assert get_points(ax, "Toys").y.sum() == 200
    assert ax.collections[-1].get_segments()[0][0, 0] == 3
    with pytest.raises(fk.InputError, match="Did you mean 'pulls'"):
        fk.plot(study, quantity="pull")


def test_bootstrap_plot_shows_values():
    model = fk.Gaussian(X, fk.Parameter("mean", 0.5), 0.01)
    ax = fk.plot(fk.bootstrap(model, [0.49, 0.51], 40, seed=1), bins=[0.485, 0.495, 0.505, 0.515])
    assert_allclose(get_points(ax, "Resamples").x, [0.49, 0.5, 0.51])
    assert (get_points(ax, "Resamples").y.sum(), ax.get_xlabel()) == (40, "mean")


def test_consistency_plot_shows_relative_rms():
    model = fk.Gaussian(fk.Observable("x", -50, 50), fk.Parameter("mean", 0.0), 1)
    ax = fk.plot(fk.consistency(model, [100, 4], 200, seed=1))
    assert_allclose(get_line(ax, r"$1/\sqrt{N}$"), [[4, 100], [1, 0.2]])
    assert_allclose(get_line(ax, "mean")[1], [1, 0.2], rtol=0.2)  # three standard deviations


def test_significance_plot_shows_toy_statistics():
    ax = fk.plot(
        fk.Significance.estimate_toy_significance(2.5, np.array([0.0, 0.5, 1.5, 3.0])), bins=[0, 1, 2, 3.1]
    )
    assert_allclose(ax.patches[0].get_data().values, [0.5, 0.25, 0.25])
    assert get_line(ax, "Observed")[0, 0] == 2.5


def test_limit_plot_handles_zero_events():
    ax = fk.plot(limit := compute_counting_limit(3))
    x, y = get_line(ax, "Observed")
    assert_allclose(y, np.exp(-x))
    is_scanned = np.isclose(x[:, None], limit.values, rtol=1e-12).any(axis=1)
    assert len(limit.values) <= is_scanned.sum() < len(x) / 5
    for count, drawn in [(3, get_line(ax, "Expected")[1]), (5, get_band(ax)[2])]:
        expected = stats.poisson.cdf(count, 3 + x) / stats.poisson.cdf(count, 3)
        assert_allclose(drawn[is_scanned], expected[is_scanned])
        assert_allclose(drawn, expected, atol=1e-3)  # less than a pixel
    assert_allclose(get_line(ax, "Limit").ravel(), [np.log(20), 0.05])
    assert ax.get_title("right") == "signal < 3 events at 95% CL"


def test_limit_marker_is_red_in_any_colour_cycle():
    with pyplot.rc_context({"axes.prop_cycle": pyplot.cycler(color=["yellow"])}):
        (marker,) = (line for line in fk.plot(compute_counting_limit(3)).lines if line.get_label() == "Limit")
        assert to_hex(marker.get_color()) == "#d62728"


def test_limits_are_drawn_against_keys():
    limits = {125: compute_counting_limit(3), 100: compute_counting_limit(0.01)}
    ax = fk.plot(limits)
    assert_allclose(get_line(ax, "Observed"), [[100, 125], [np.log(20)] * 2])
    assert_allclose(get_band(ax, r"$\pm2\sigma$")[2], [np.log(20), limits[125].bands[2]])


def test_posterior_plot_matches_gamma_density():
    result = fk.fit(fk.Parameter("n", 1, limits=(0, None)) * fk.Uniform(X), [0.2, 0.5, 0.7])
    ax = fk.plot(fk.posterior(result), cl=0.9)
    x, y = get_line(ax, "Posterior")
    assert_allclose(y, stats.gamma.pdf(x, 4), atol=y.max() / 1000)  # less than a pixel
    assert_allclose(get_band(ax, "Central 90%")[0][[0, -1]], stats.gamma.interval(0.9, 4), rtol=1e-4)


def test_joint_posterior_plot_shows_regions():
    a, b = fk.Parameter("a"), fk.Parameter("b")
    *_, joint = fk.plot(fk.posterior(fk.fit(fk.Constraint(a, 1, 2) + fk.Constraint(b, 5, 3))))
    x, y = joint.collections[0].get_paths()[0].vertices.T
    assert_allclose(np.hypot((x - 1) / 2, (y - 5) / 3), stats.chi.ppf(0.95, 2), rtol=0.01)


def test_impact_plot_shows_shifts_and_pulls():
    mass, offset, gain = map(fk.Parameter, ["mass", "offset", "gain"])
    cost = (
        fk.Constraint(mass + offset - gain, 10, 0.4)
        + fk.Constraint(offset, 0, 0.3)
        + fk.Constraint(gain, 1, 2)
    )
    shifts, pulls = fk.plot(fk.impacts(fk.fit(cost), "mass"))
    assert [label.get_text() for label in shifts.get_yticklabels()] == ["gain", "offset"]
    assert_allclose([bars.datavalues for bars in shifts.containers], [[2, -0.3], [-2, 0.3]], rtol=1e-4)
    assert_allclose(get_points(pulls, "Pull").high, 1, rtol=1e-6)


def test_toy_limit_curves_pass_through_reported_limits():
    exact = compute_counting_limit(3)
    rows = np.linspace(0, len(exact.values) - 1, 6).astype(int)
    coarse = Curves(exact.values[rows], exact.cls[rows], exact.expected_cls[:, rows])
    ax = fk.plot(attrs.evolve(exact, method="toys", source=coarse))
    x, y = get_line(ax, "Observed")
    assert_allclose(y[x < 8], np.exp(-x[x < 8]), rtol=0.02)
    assert_allclose(np.interp(exact.expected, *get_line(ax, "Expected")), 0.05)


def test_resample_values_get_round_bin_edges():
    model = fk.Gaussian(X, fk.Parameter("mean", 0.5), 0.1)
    ax = fk.plot(fk.bootstrap(model, model.sample(25, seed=1), 40, seed=1))
    assert ax.get_ylabel() in ("Resamples / 0.005", "Resamples / 0.01")
    assert get_points(ax, "Resamples").y.sum() == 40
