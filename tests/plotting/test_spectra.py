import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from plot_contents import get_band, get_legend_labels, get_line, get_points, get_pulls
from scipy import integrate, special, stats

import fitkit as fk

X, Y = fk.Observable("x", 0, 10, unit="GeV"), fk.Observable("y", 0, 2)
PEAK = stats.truncnorm(-10, 10, 5, 0.5)


def build_peak_model():
    signal = fk.Gaussian(X, 5, 0.5)
    return fk.Parameter("n_sig", 300) * signal + fk.Parameter("n_bkg", 500) * fk.Uniform(X), signal


def compute_deviance_pulls(counts, expected):
    return np.sign(counts - expected) * np.sqrt(2 * special.kl_div(counts, expected))


def test_unbinned_plot_matches_closed_form():
    model, _ = build_peak_model()
    data = model.sample(seed=1)
    result = fk.fit(model, data)
    ax, (n_sig, n_bkg) = fk.plot(result, bins=20), result.values.values()
    counts, edges = np.histogram(data["x"], 20, (0, 10))
    drawn = get_points(ax)
    assert_array_equal(drawn.y, counts)
    assert_allclose(drawn.low, stats.chi2.ppf(stats.norm.cdf(-1), 2 * counts) / 2)
    assert_allclose(drawn.high, stats.chi2.ppf(stats.norm.cdf(1), 2 * counts + 2) / 2)
    x, total = get_line(ax, "Fit")
    assert_allclose(total, 0.5 * (n_sig * PEAK.pdf(x) + n_bkg / 10))
    assert_allclose(get_line(ax, "n_sig")[1], 0.5 * n_sig * PEAK.pdf(x), atol=1e-12)
    slopes = 0.5 * np.array([PEAK.pdf(x), np.full(len(x), 0.1)])
    error = np.sqrt(np.einsum("ik,ij,jk->k", slopes, result.covariance.matrix, slopes))
    assert_allclose(get_band(ax)[1:], [total - error, total + error])
    assert_allclose(
        get_pulls(ax).y, compute_deviance_pulls(counts, n_sig * np.diff(PEAK.cdf(edges)) + n_bkg / 20)
    )
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x [GeV]", "Events / 0.5 GeV")
    assert get_legend_labels(ax) == ["Data", "Fit", r"$\pm1\sigma$", "n_sig", "n_bkg"]


def test_empty_bin_has_upper_error_and_pull():
    ax = fk.plot(3 * fk.Uniform(X), fk.Dataset({"x": [1.0]}), bins=2)
    assert_allclose([get_points(ax).low[1], get_points(ax).high[1]], [0, -np.log(stats.norm.cdf(-1))])
    assert_allclose(get_pulls(ax).y[1], -np.sqrt(3))


def test_infinite_pull_is_marked_at_axis_limit():
    ax = fk.plot(fk.Template(X, fk.Histogram([5, 0], [0, 5, 10]), exact=True), [1.0, 7.0])
    pull_axes = ax.figure.axes[1]
    assert [m.get_xdata().tolist() for m in pull_axes.lines if m.get_marker() == "^"] == [[7.5]]


def test_weighted_bins_use_squared_weights():
    data = fk.Dataset({"x": [1, 2, 3, 7, 8]}, weights=[2, 2, 2, 2, 2])
    ax = fk.plot(fk.fit(fk.Parameter("n", 5) * fk.Uniform(X), data), bins=2)
    assert_allclose(get_points(ax).y, [6, 4])
    assert_allclose(get_points(ax).high - get_points(ax).y, np.sqrt([12, 8]))
    assert_allclose(get_pulls(ax).y, compute_deviance_pulls(np.array([3, 2]), 2.5), rtol=1e-6)
    assert_allclose(get_band(ax)[2], 5 + np.sqrt(20) / 2, rtol=1e-6)
    assert ax.get_ylabel() == "Weighted events / 5 GeV"


def test_unextended_model_is_scaled_to_events_in_range():
    data = fk.Dataset({"x": [-1, 4, 5, 6, 11]})
    for cost in (fk.NLL(fk.Gaussian(X, 5, 0.5), data), fk.NLL(77 * fk.Gaussian(X, 5, 0.5), data)):
        x, y = get_line(fk.plot(cost, bins=10), "Model")
        assert_allclose(y, 3 * PEAK.pdf(x), atol=1e-12)


@pytest.mark.parametrize("sigma", [0.05, 1e-5])
def test_curve_resolves_peak_narrower_than_bin(sigma):
    ax = fk.plot(1000 * fk.Gaussian(X, 4.321, sigma), fk.Histogram([0, 0, 1000, 0, 0], range(0, 11, 2)))
    x, y = get_line(ax, "Model")
    assert_allclose(
        [integrate.trapezoid(y, x), y.max()], [2000, 2000 * stats.norm.pdf(0, 0, sigma)], rtol=3e-3
    )
    expected = 1000 * np.diff(stats.norm.cdf(range(0, 11, 2), 4.321, sigma))
    assert_allclose(
        get_pulls(ax).y, compute_deviance_pulls(np.array([0, 0, 1000, 0, 0]), expected), atol=1e-6
    )


def test_unequal_bins_are_drawn_per_unit():
    ax = fk.plot(fk.fit(fk.Parameter("n", 5) * fk.Uniform(X), fk.Histogram([12, 28, 60], [0, 1, 4, 10])))
    assert_allclose(get_points(ax).y, [12, 28 / 3, 10])
    assert_allclose(get_line(ax, "Fit")[1], 10, rtol=1e-6)
    assert_allclose(
        get_pulls(ax).y, compute_deviance_pulls(np.array([12, 28, 60]), np.array([10, 30, 60])), atol=1e-5
    )
    assert ax.get_ylabel() == "Events / GeV"


def test_chi_square_pulls_equal_residuals_without_rebinning():
    counts = np.array([4.0, 9, 16, 11])
    cost = fk.Chi2(40 * fk.Uniform(X), fk.Histogram(counts, np.linspace(0, 10, 5)), variance="neyman")
    assert_allclose(get_pulls(fk.plot(cost)).y, (counts - 10) / np.sqrt(counts))
    assert_allclose(get_pulls(fk.plot(cost, range=(2.5, 7))).y, [-1 / 3, 1.5])
    assert_allclose(get_pulls(fk.plot(cost, bins=2)).y, compute_deviance_pulls(np.array([13, 27]), 20))


@pytest.mark.parametrize("binned", [False, True])
@pytest.mark.parametrize("extended", [False, True])
def test_sideband_plot_hides_excluded_data(binned, extended):
    data = fk.Dataset({"x": [0.5, 1, 3, 4.5, 5, 5.5, 7, 9]})
    model = (fk.Parameter("n", 5) if extended else 1) * fk.Exponential(X, fk.Parameter("slope", fixed=True))
    cost = fk.fit(
        model if extended else model.pdfs[0], data.binned(X, 5) if binned else data, ranges=[(0, 4), (6, 10)]
    )
    ax = fk.plot(cost, bins=5)
    assert_array_equal([get_points(ax).x, get_points(ax).y], [[1, 3, 7, 9], [2, 1, 1, 1]])
    assert_array_equal(get_pulls(ax).x, [1, 3, 7, 9])
    assert "Not fitted" not in get_legend_labels(ax)
    x, y = get_line(ax, "Extrapolation")
    assert (x[np.isfinite(y)].min(), x[np.isfinite(y)].max()) == (4, 6)
    assert_allclose(y[np.isfinite(y)], 5 / 4, rtol=1e-6)
    assert_array_equal(get_points(fk.plot(cost, bins=5, excluded=True), "Not fitted").y, [3])


def test_bin_edges_include_sideband_bounds():
    cost = fk.NLL(fk.Uniform(X), np.append(np.arange(0.005, 10, 0.01), 3.7), ranges=[(0, 3.7), (6.2, 10)])
    for bins in (None, 7, [0, 5, 10]):
        ax = fk.plot(cost, bins=bins)
        low, high = np.array(ax.containers[0][2][0].get_segments())[:, :, 0].T
        assert ((high < 3.7 + 1e-9) | (low > 6.2 - 1e-9)).all()
        assert_allclose((high - low).sum(), 7.5)
        # Data and model hold the same 751 events, one of which lies on the very end of a window.
        assert_allclose(get_points(ax).y @ (high - low), 7.5 * np.nanmax(get_line(ax, "Model")[1]))
    assert_allclose(get_points(ax).y * [3.7, 3.8], [371, 380])


@pytest.mark.parametrize("binned", [False, True])
def test_projections_and_slices_match_integrals(binned):
    model = 1000 * fk.Generic(X + 5 * Y, [X, Y])  # the integral of the shape is 200
    events = model.sample(seed=1)
    data = events.binned([X, Y], [5, 4]) if binned else events
    along_x, along_y = fk.plot(model, data, **({} if binned else {"bins": 5}))
    x, y = get_line(along_x, "Model")
    assert_allclose(y, 2 * 1000 * (2 * x + 10) / 200)
    assert get_points(along_y).y.sum() == len(events)
    ax = fk.plot(model, data, window={"y": (0, 1)}, bins=5)
    x, y = get_line(ax, "Model")
    counts = np.histogram(events["x"][events["y"] <= 1], 5, (0, 10))[0]
    assert_allclose(y, 2 * 1000 * (x + 2.5) / 200)
    assert_array_equal(get_points(ax).y, counts)
    assert_allclose(get_pulls(ax).y, compute_deviance_pulls(counts, 10 * (np.arange(1, 10, 2) + 2.5)))


@pytest.mark.parametrize("binned", [False, True])
def test_projection_covers_only_fit_range(binned):
    model = 2000 * fk.Uniform(X) * fk.Uniform(Y)
    events = model.sample(seed=2)
    data = events.binned([X, Y], [5, 4]) if binned else events
    box_complement = [{"x": (0, 4)}, {"y": (0, 0.5)}]
    cost = (fk.BinnedNLL if binned else fk.ExtendedNLL)(model, data, ranges=box_complement)
    ax = fk.plot(cost, observable="x", bins=5)
    used = events["x"][(events["x"] < 4) | (events["y"] < 0.5)]
    counts = np.histogram(used, 5, (0, 10))[0]
    assert_array_equal(get_points(ax).y, counts)
    assert_allclose(get_pulls(ax).y, compute_deviance_pulls(counts, np.array([400, 400, 100, 100, 100])))


@pytest.mark.parametrize(("size", "rtol"), [(50, 1e-9), (5000, 2e-4)])
def test_conditional_model_is_averaged_over_events(size, rtol):
    error = fk.Observable("error", 0, 5)
    errors, model = np.random.default_rng(1).lognormal(-0.5, 0.3, size), fk.Gaussian(X, 5, error)
    data = model.sample(given={"error": errors}, seed=1)
    for window, used in [(None, errors), ({error: (0, 0.6)}, errors[errors <= 0.6])]:
        x, y = get_line(fk.plot(model, data, bins=10, window=window), "Model")[:, ::10]
        exact = (stats.norm.pdf(x[:, None], 5, used) / special.erf(5 / used / np.sqrt(2))).sum(axis=1)
        assert_allclose(y, exact, atol=rtol * exact.max())


def test_discrete_observable_has_one_bin_per_integer():
    n = fk.Observable("n", 0, None)
    result = fk.fit(fk.Poisson(n, fk.Parameter("rate", 1)), fk.Dataset({"n": [0, 1, 1, 2, 4, 4]}))
    ax = fk.plot(result)
    assert_array_equal([get_points(ax).x, get_points(ax).y], [range(7), [1, 2, 1, 0, 2, 0, 0]])
    assert_allclose(get_line(ax, "Fit")[1][::2], 6 * stats.poisson.pmf(range(7), 2), rtol=1e-5)
    merged = fk.plot(fk.Poisson(n, 2), fk.Histogram([3, 2, 1], [0, 2, 4, 5.5]))
    shares = stats.poisson.pmf(range(6), 2).reshape(3, 2).sum(axis=1)
    assert_allclose(
        get_line(merged, "Model"), [[-0.5, 1.5, 1.5, 3.5, 3.5, 5.5], np.repeat(6 * shares / shares.sum(), 2)]
    )
    assert_allclose(get_line(fk.plot(fk.Poisson(n, 2)), "Model")[1][:8:2], stats.poisson.pmf(range(4), 2))


def test_templates_are_stacked_with_statistical_errors():
    first, second = (fk.Template(X, fk.Histogram(c, [0, 5, 10])) for c in ([75, 25], [200, 200]))
    a, b = fk.Parameter("a", 400), fk.Parameter("b", 200)
    estimate = fk.Estimate({"a": 400, "b": 200}, errors=[8, 0])
    ax = fk.plot(a * first + b * second, np.repeat([1.0, 6.0], [440, 200]), at=estimate)
    assert_allclose(get_band(ax, "b")[1:], [[0] * 4, [100] * 4])
    assert_allclose(get_band(ax, "a")[1:], [[100] * 4, [400, 400, 200, 200]])
    simulated = 16 * np.array([75, 25]) + 200 / 4
    assert_allclose(get_band(ax)[2][::2], np.array([400, 200]) + np.sqrt(simulated + np.array([36, 4])))
    assert_allclose(get_pulls(ax).y[0], compute_deviance_pulls(440, 400) / np.sqrt(1 + simulated[0] / 400))


def test_nested_components_are_selectable():
    core, tail, flat = fk.Gaussian(X, 5, 0.5), fk.Gaussian(X, 5, 2), fk.Uniform(X)
    n_bkg = fk.Parameter("n_bkg", 30)
    model = 100 * (fk.Mixture([core, tail], [0.8]) * fk.Uniform(Y)) + n_bkg * (flat * fk.Uniform(Y))
    ax = fk.plot(model, observable=X, components={"Core": core, "Both": [core, "n_bkg"]})
    x, y = get_line(ax, "Core")
    assert_allclose(y, 80 * PEAK.pdf(x), atol=1e-12)
    assert_allclose(get_line(ax, "Both")[1], y + 3)
    with pytest.raises(fk.InputError, match=r"not a summand.*n_bkg"):
        fk.plot(model, components=["n_sig"])


def test_channels_get_separate_panels():
    n = fk.Parameter("n", 1)
    model = fk.Simultaneous({"barrel": n * fk.Uniform(X), "endcap": 2 * n * fk.Uniform(X)})
    result = fk.fit(model, {"barrel": [1.0, 2.0], "endcap": fk.Histogram([3, 4], [0, 5, 10])})
    barrel, endcap = fk.plot(result, bins=2)
    assert_allclose([get_line(barrel, "Fit")[1][0], get_line(endcap, "Fit")[1][0]], [1.5, 3], rtol=1e-6)
    assert [ax.texts[0].get_text() for ax in (barrel, endcap)] == ["barrel", "endcap"]
    assert_array_equal(get_points(fk.plot(result, channel="endcap")).y, [3, 4])
    assert_allclose(get_line(fk.plot(model, at={"n": 5})[1], "Model")[1], 1)
    with pytest.raises(fk.InputError, match="Did you mean 'barrel'"):
        fk.plot(result, channel="barel")


def test_model_is_scaled_only_when_overlaid_on_data():
    model = fk.Gaussian(X, 5, 0.5)
    ax = fk.plot(model)
    x, y = get_line(ax, "Model")
    assert_allclose(y, PEAK.pdf(x), atol=1e-12)
    assert ax.get_ylabel() == "Probability density [1/GeV]"
    ax = fk.plot(fk.Histogram([30, 10], [5, 5.5, 6]))
    x, y = get_line(fk.plot(model, ax=ax), "Model")
    assert_allclose(y, 0.5 * 40 * PEAK.pdf(x) / (PEAK.cdf(6) - 0.5), atol=1e-12)
    assert_allclose(get_line(fk.plot(70 * fk.Uniform(X), ax=ax, label="Flat"), "Flat")[1], 3.5)


def test_overlaid_fit_inherits_bin_edges():
    model, data = fk.Uniform(X), fk.Uniform(X).sample(100, seed=1)
    ax = fk.plot(model, data, bins=4)
    fk.plot(model, data, ax=ax, label="Again")
    assert len(ax.containers) == 1
    fk.plot(fk.Dataset({"x": [1.0]}), ax=ax, label="One")
    assert_allclose(get_line(ax, "Again")[1], 25)
    assert_array_equal(get_points(ax, "One").y, [1, 0, 0, 0])


def test_log_options_set_scales_and_bins():
    energy = fk.Observable("energy", 1, 1000)
    ax = fk.plot(fk.Generic(1 / energy, energy), [2.0, 3.0, 20.0], bins=3, log=True, logx=True)
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    assert_allclose([get_points(ax).x, get_points(ax).y], [[10**0.5, 10**1.5], [2 / 9, 1 / 90]])
    x, y = get_line(ax, "Model")
    assert_allclose(y, 3 / (x * np.log(1000)))
    assert 0 < ax.get_ylim()[0] < 1 / 90


def test_data_are_drawn_without_model():
    data = fk.Dataset({"x": [0.5, 1.5, 1.7], "tracks": [2, 2, 4], "note": ["a", "b", "c"]})
    along_x, tracks = fk.plot(data)
    assert get_points(along_x).y.sum() == 3
    assert_array_equal([get_points(tracks).x, get_points(tracks).y], [[2, 3, 4], [2, 0, 1]])
    ax = fk.plot(data, observable=X, bins=10)
    assert (ax.get_xlabel(), get_points(ax).y[:3].tolist()) == ("x [GeV]", [1, 2, 0])
    assert_array_equal(get_points(fk.plot(np.histogram(data["x"], [0, 1, 2]))).y, [1, 2])
    assert get_points(fk.plot({"same": [0.3, 0.1 + 0.2]})).y.sum() == 2
    counts = np.arange(1.0, 7).reshape(2, 3)
    histogram = fk.Histogram(counts, [[0, 1, 2], [0, 1, 2, 3]], names=["a", "b"])
    assert_array_equal(fk.plot(histogram).collections[0].get_array(), counts.T)
    assert_array_equal(get_points(fk.plot(histogram, observable="b")).y, [5, 7, 9])


@pytest.mark.parametrize("kind", [fk.BinnedNLL, fk.Chi2])
def test_wide_bin_pulls_use_bin_integrals(kind):
    model = fk.Gaussian(fk.Observable("x", -4, 4), 0, fk.Parameter("s", 1.5))
    result = fk.fit(kind(model, fk.Histogram([227.199, 4772.801, 4772.801, 227.199], [-4, -2, 0, 2, 4])))
    assert_allclose(get_pulls(fk.plot(result)).y, np.zeros(4), atol=1e-4)


@pytest.mark.parametrize("has_data", [False, True])
def test_open_range_is_drawn_up_to_data_or_tail(has_data):
    model = fk.Exponential(fk.Observable("t", 0, None), fk.Parameter("slope", -0.5))
    ax = fk.plot(model, fk.Dataset({"t": [0.5, 1, 4, 7.2]})) if has_data else fk.plot(model)
    # The 99.9% quantile is 2 ln 1000 = 13.8.
    assert ax.get_xlim() == ((0, 8) if has_data else pytest.approx((0, 14), abs=1))
