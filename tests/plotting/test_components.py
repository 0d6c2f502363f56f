import numpy as np
import pytest

import fitkit as fk

X, EDGES = fk.Observable("x", 0, 2), [0, 1, 2]


def render_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize("by_name", [False, True])
def test_varied_template_is_one_component(by_name):
    a = fk.Parameter("a", 1)
    top = fk.varied(fk.Template(X, ([50, 30], EDGES)), {a: (([45, 30], EDGES), ([60, 35], EDGES))})
    model = fk.Parameter("top", 2) * top + fk.Parameter("n", 10) * fk.Uniform(X)
    choice = {"top": top, "n": "n"} if by_name else True
    ax = fk.plot(model, fk.Histogram([120, 80], EDGES), components=choice, stack=False)
    assert render_legend_labels(ax) == ["Data", "Model", "top", "n"]
    (line,) = (line for line in ax.lines if line.get_label() == "top")
    assert line.get_ydata() == pytest.approx([120, 120, 70, 70])


def test_varied_template_is_one_component_in_product():
    histogram, flat = fk.Histogram([50, 30], EDGES), fk.Uniform(fk.Observable("y", 0, 1))
    top = fk.varied(fk.Template(X, histogram), {fk.Parameter("a", 0): (histogram, histogram)})
    ax = fk.plot(top * flat + fk.Parameter("n", 10) * fk.Uniform(X) * flat, observable=X)
    assert render_legend_labels(ax) == ["Model", "Template × Uniform", "n"]


def test_component_colour_is_equal_across_channels():
    signal = fk.Parameter("signal", 5) * fk.Gaussian(X, 1, 0.2)
    top, w = (fk.Parameter(name, 50) * fk.Exponential(X, slope) for name, slope in (("top", -1), ("w", -2)))
    model = fk.Simultaneous({**{f"control {k}": top + w for k in range(4)}, "search": signal + top + w})
    axes = np.ravel(fk.plot(model))[:5]
    colours = {line.get_color() for ax in axes for line in ax.lines if line.get_label() == "top"}
    assert len(colours) == 1
    assert [ax.get_legend() is not None for ax in axes] == [True, False, False, False, True]
    assert "signal" in render_legend_labels(axes[4])
