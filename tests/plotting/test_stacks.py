import numpy as np
import pytest
from numpy.testing import assert_allclose
from plot_contents import get_band, get_legend_labels, get_line, get_points

import fitkit as fk

BAND, EDGES = r"$\pm1\sigma$", [0, 1, 2]


def build_cost(channel_count=1, sample_count=1):
    def build_samples(k):
        backgrounds = [
            fk.Sample(f"b{j}", np.array([40, 60]) * (k + 1) / 2**j, [fk.Lumi("lumi", 0.1)])
            for j in range(sample_count)
        ]
        return [fk.Sample("signal", [0, 10], [fk.NormFactor("mu")]), *backgrounds]

    model = fk.build_histfactory({f"c{k}": build_samples(k) for k in range(channel_count)})
    data = {f"c{k}": fk.Histogram([40 * (k + 1), 60 * (k + 1) + 20], EDGES) for k in range(channel_count)}
    return fk.Workspace(model, data, "mu").cost


def test_prefit_stack_has_constraint_band_and_ratio():
    ax = fk.plot(build_cost())
    assert get_legend_labels(ax) == ["Data", "Pre-fit", BAND, "signal", "b0"]
    assert_allclose(get_line(ax, "Pre-fit")[1][::2], [40, 70])
    assert_allclose(np.unique(get_band(ax, BAND)[2]), [44, 76])
    assert_allclose(get_points(ax.figure.axes[1], "Ratio").y, [1, 8 / 7])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("Bin", "Events / bin")


def test_postfit_band_of_merged_bins_includes_correlation():
    result = fk.fit(build_cost())
    ax = fk.plot(result, bins=1, pulls=True)
    _, low, high = get_band(ax, BAND)
    # The signal absorbs the second bin, and the first has 40 events with a constraint of ±4.
    assert_allclose((high - low) / 2, np.sqrt(80 + 1 / (1 / 40 + 1 / 16)), rtol=1e-3)
    assert ax.figure.axes[1].get_ylabel() == "Pull"


def test_many_channels_are_summarised_in_one_panel():
    cost = build_cost(14)
    ax = fk.plot(cost, title={"c0": "$e$"})
    assert_allclose(get_points(ax).y, 100 * np.arange(1, 15) + 20)
    assert_allclose(np.unique(get_band(ax, BAND)[2]), 110 * np.arange(1, 15) + 10)
    assert [text.get_text() for text in ax.figure.axes[1].get_xticklabels()][:2] == ["$e$", "c1"]
    assert len(fk.plot(cost, channel=["c3", "c4"])) == 2
    with pytest.raises(fk.InputError, match="bins= does not apply"):
        fk.plot(cost, summary=True, bins=1)


def test_small_samples_are_grouped_into_shared_legend():
    axes = fk.plot(build_cost(2, 14), band=False)
    (legend,) = axes[0].figure.legends
    labels = [text.get_text() for text in legend.get_texts()]
    assert labels == ["Data", "Pre-fit", "signal", *(f"b{j}" for j in range(8)), "Other"]
    assert get_band(axes[0], "Other")[2].max() == pytest.approx(60 * (2.0**-7 - 2.0**-13))
    axes[0].figure.draw_without_rendering()
    assert legend.get_window_extent().y0 > axes[0].get_window_extent().y1


def test_components_group_samples_by_name():
    ax = fk.plot(build_cost(1, 2), components={"$B$": ["b0", "b1"]})
    assert_allclose(get_band(ax, "$B$")[2].max(), 90)
    with pytest.raises(fk.InputError, match="'b1', 'signal'"):
        fk.plot(build_cost(1, 2), components=["top"])


def test_many_parameters_give_readable_pulls_and_correlations():
    pulls = fk.NuisancePulls({f"p{k}": fk.Measurement(k / 100, 1.0) for k in range(70)}, {"p69": "$p$"})
    assert [len(ax.get_yticks()) for ax in fk.plot(pulls)] == [35, 35]
    assert [text.get_text() for text in fk.plot(pulls, count=2).get_yticklabels()] == ["$p$", "p68"]
    matrix = np.eye(300)
    matrix[7, 250] = matrix[250, 7] = -0.9
    ax = fk.plot(fk.Covariance(matrix, [f"p{k}" for k in range(300)]), count=2)
    assert [text.get_text() for text in ax.get_yticklabels()] == ["p7", "p250"]
    with pytest.raises(fk.InputError, match="count must be a positive integer"):
        fk.plot(pulls, count=0)
