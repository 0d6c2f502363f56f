import numpy as np
import pytest
from numpy.testing import assert_allclose
from plot_contents import get_legend_labels, get_line, get_points

import fitkit as fk

X = fk.Observable("x", 0, 10)


def test_labels_keep_mathtext_and_names_do_not():
    mass = fk.Observable("m", 0, 10, unit="MeV/$c^2$", label=r"$m(K\pi)$")
    signal, background = fk.Parameter("n", 50, label="$N_s$"), fk.Parameter("$b$", 50)
    model = signal * fk.Gaussian(mass, 5, 1) + background * fk.Uniform(mass)
    result = fk.fit(model, model.sample(seed=1))
    ax = fk.plot(result, bins=5, parameters=[signal], label="$B^0$ fit", band=False)
    assert (ax.get_xlabel(), ax.get_ylabel()) == (r"$m(K\pi)$ [MeV/$c^2$]", "Events / (2 MeV/$c^2$)")
    assert get_legend_labels(ax) == ["Data", "$B^0$ fit", "$N_s$", r"\$b\$"]
    assert ax.texts[0].get_text().startswith("$N_s$ = ")
    assert [text.get_text() for text in fk.plot(result.select(result.free)).get_yticklabels()] == [
        "$N_s$",
        r"\$b\$",
    ]
    assert fk.plot(fk.impacts(result, signal)).get_xlabel() == "Shift of $N_s$"


def test_many_peaks_share_one_legend_entry():
    peaks = sum(fk.Parameter(f"n{k}", 10) * fk.Gaussian(X, 0.5 + k / 2, 0.05) for k in range(12))
    ax = fk.plot(peaks + fk.Parameter("flat", 100) * fk.Uniform(X))
    assert get_legend_labels(ax) == ["Model", "Gaussian (12)", "flat"]
    x, y = get_line(ax, "Gaussian (12)")
    assert np.trapezoid(y, x) == pytest.approx(120, rel=1e-2)


def test_legend_omits_component_outside_range():
    model = fk.Parameter("peak", 100) * fk.Gaussian(X, 8, 0.1) + fk.Parameter("flat", 100) * fk.Uniform(X)
    assert get_legend_labels(fk.plot(model, range=(0, 5))) == ["Model", "flat"]


def test_summed_costs_have_titles_in_one_font_size():
    means = [fk.Parameter(f"mean_{k}", 1) for k in range(7)]
    cost = fk.NLL(fk.Gaussian(X, sum(means), 9), [1.0, 9.0]) + fk.BinnedNLL(
        fk.Gaussian(X, 1, 0.3), fk.Histogram([4, 0], [0, 5, 10])
    )
    axes = fk.plot(cost, parameters=True)
    assert [ax.texts[0].get_text() for ax in axes] == ["Dataset 0", "Histogram 1"]
    assert (
        len({text.get_fontsize() for ax in axes for text in [*ax.texts, *ax.get_legend().get_texts()]}) == 1
    )
    assert [ax.texts[0].get_text() for ax in fk.plot(cost, title=["$a$", "b"])] == ["$a$", "b"]
    with pytest.raises(fk.InputError, match="one text for each"):
        fk.plot(cost, title="a")


def test_ratio_of_parametric_model():
    ax = fk.plot(
        fk.fit(fk.Parameter("n", 5) * fk.Uniform(X), fk.Histogram([90, 110], [0, 5, 10])), ratio=True
    )
    assert_allclose(get_points(ax.figure.axes[1], "Ratio").y, [0.9, 1.1], rtol=1e-5)


def test_hits_have_error_bars():
    planes = [fk.Plane((0, 0, z), (0, 1, 0), (-1, 0, 0), (0.2, 0.5)) for z in (0, 100, 200)]
    track = fk.KalmanTrack(fk.Detector(planes), [[0, 0], [0.3, 0], [0, 0]], momentum=5)
    zx, zy, residuals = fk.plot(track, view=["zx", "zy", "residuals"])
    for points, error in ((get_points(zx, "Hits"), 0.5), (get_points(zy, "Hits"), 0.2)):
        assert_allclose(points.high - points.y, error)
    points = get_points(residuals, "loc0")
    assert_allclose([points.y, points.high], [[-0.1, 0.2, -0.1], [0.1, 0.4, 0.1]], atol=1e-5)


@pytest.mark.parametrize("tau", [-1e-3, -0.0141, 1e-300])
def test_diverged_curve_is_drawn(tau):
    curve = fk.Parameter("height", 1) * np.exp(-X / fk.Parameter("tau", tau))
    ax = fk.plot(curve, fk.Points([1, 5, 10], [9, 5, 2], error=1, x_error=0.2), parameters=True)
    ax.figure.draw_without_rendering()
    assert np.isfinite([axes.get_ylim() for axes in ax.figure.axes]).all()


def test_category_of_data_alone_has_labelled_ticks():
    flavour = fk.Category("flavour", ["e", "mu"])
    ax = fk.plot(fk.Dataset({"flavour": ["mu", "e", "mu"]}), observable=flavour)
    assert [text.get_text() for text in ax.get_xticklabels()] == ["e", "mu"]
    assert_allclose(get_points(ax).y, [1, 2])
