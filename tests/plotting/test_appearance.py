import pickle
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.text import Text
from plot_contents import get_legend_labels, get_line, get_points

import fitkit as fk
from fitkit.plotting.labels import escape_text

X = fk.Observable("x", 0, 10)


@pytest.fixture(scope="module")
def result():
    peak = fk.Gaussian(X, fk.Parameter("mean", 8, unit="GeV"), fk.Parameter("sigma", 1, fixed=True))
    model = fk.Parameter("n_sig", 300) * peak + fk.Parameter("n_bkg", 900) * fk.Uniform(X)
    return fk.fit(model, model.sample(seed=1))


def collect_rendered_texts(figure):
    """Return the strings that the renderer draws as plain text."""
    figure.draw_without_rendering()
    lines = [(t, part) for t in figure.findobj(Text) if t.get_visible() for part in t.get_text().split("\n")]
    return [text for text, is_math in (t._preprocess_math(part) for t, part in lines) if not is_math]


@pytest.mark.parametrize("name", [r"_$\nosuch{$ 5% \$"])
def test_names_are_escaped(name):
    x, n = fk.Observable(name + "x", 0, 1, unit=name), fk.Parameter(name, 2, unit=name)
    other = fk.Parameter("other", 1)
    model = fk.Simultaneous({name + "c": n * fk.Uniform(x) + other * fk.Exponential(x, -9)})
    fitted = fk.fit(model, {name + "c": [0.01, 0.02, 0.1, 0.5, 0.7, 0.9]})
    texts = collect_rendered_texts(fk.plot(fitted, parameters=True, label=name + "l", bins=2).figure)
    assert {f"{name}x [{name}]", f"Events / 0.5 {name}", " " + name, f" {name}l", name + "c"} <= set(texts)
    assert any(text.startswith(name + " = ") and text.endswith(name) for text in texts)
    run = fk.StateSpace([n], measurement_noise=1.0).filter([1.0, 2.0])
    for source in (fitted.profile(n, points=3), fitted.contour(n, other, points=4), run):
        assert f"{name} [{name}]" in collect_rendered_texts(fk.plot(source).figure)
    for source in (fitted.covariance, fk.average([1, 2], [1, 1], labels=[name, "b"], name=name)):
        assert collect_rendered_texts(fk.plot(source).figure).count(name) == 2


def test_names_are_escaped_in_other_text_modes():
    with matplotlib.rc_context({"text.usetex": True}):
        assert escape_text("a_b $5% \\x") == r"a\_b \$5\% \textbackslash{}x"
    with matplotlib.rc_context({"text.parse_math": False}):
        assert escape_text("$a$") == "$a$"


def test_parameter_box_lists_fitted_values():
    model = fk.Parameter("n", 1.0, unit="events") * fk.Exponential(X, fk.Parameter("slope", -0.5, fixed=True))
    for minos, text in [(False, "n = 3.0 ± 1.7 events"), (True, "n = 3.0$^{+2.1}_{-1.4}$ events")]:
        fitted = fk.fit(model, [1.0, 2.0, 3.0], minos=minos)
        assert fk.plot(fitted, parameters=True).texts[0].get_text() == text
    assert fk.plot(fitted, parameters=["slope"]).texts[0].get_text() == "slope = −0.5"


def test_parameter_box_shows_blind_value():
    x, mean = fk.Observable("x", -50, 50), fk.BlindParameter("mean", 0.0, phrase="no peeking", scale=5)
    model, data = fk.Gaussian(x, mean, 1), [1.0, 2.0, 3.0, 6.0]
    fitted = fk.fit(model, data)
    blind = fitted.values["mean"]
    assert abs(blind - 3) > 0.1
    assert (
        fk.plot(fitted, parameters=True).texts[0].get_text()
        == format_literal_value(f"{blind:.2f}") + " (blind)"
    )
    ax = fk.plot(fitted.profile("mean"))
    assert (ax.get_xlabel(), np.mean(ax.get_xlim())) == ("mean (blind)", pytest.approx(blind, abs=1e-3))
    ax = fk.plot(model, data, at=fitted.unblind("no peeking"), parameters=True)
    assert ax.texts[0].get_text() == format_literal_value("3.00")
    assert np.average(get_line(ax, "Model")[0], weights=get_line(ax, "Model")[1]) == pytest.approx(3, abs=0.1)


def format_literal_value(value):
    return f"mean = {value} ± 0.50".replace("-", "−")


@pytest.mark.parametrize("log", [False, True])
def test_captions_do_not_overlap_data(result, log):
    ax = fk.plot(result, parameters=True, log=log)
    ax.figure.draw_without_rendering()
    boxes = [ax.get_legend().get_window_extent(), ax.texts[0].get_window_extent()]
    tops = ax.transData.transform(np.column_stack([get_points(ax).x, get_points(ax).high]))
    assert not boxes[0].overlaps(boxes[1])
    for box in boxes:
        assert (tops[(tops[:, 0] > box.x0) & (tops[:, 0] < box.x1), 1] < box.y0).all()


def test_plot_uses_given_axes_without_pyplot(result):
    left, right = Figure().subplots(1, 2)
    place = right.get_position().bounds
    assert fk.plot(result, ax=left, pulls=True) is left
    assert fk.plot(result, ax=right) is right
    assert len(left.figure.axes) == 3
    assert right.get_position().bounds == place
    left.set_xlabel("changed")
    assert left.figure.axes[2].get_xlabel() == "changed"
    upper, lower = Figure().subplots(2)
    assert fk.plot(result, ax=(upper, lower)) is upper
    assert lower.get_xlim() == (0, 10)
    assert len(get_points(lower, "Pull").x) == len(get_points(upper).x)
    assert not pyplot.get_fignums()


def test_empty_axes_are_subdivided_into_panels():
    model, ax = fk.Simultaneous({"a": 2 * fk.Uniform(X), "b": 4 * fk.Uniform(X)}), Figure().subplots()
    assert fk.plot(model, ax=ax) is ax
    assert [get_line(panel, "Model")[1][0] for panel in ax.figure.axes] == pytest.approx([0.2, 0.4])
    with pytest.raises(fk.InputError, match="2 panels, but ax holds 1"):
        fk.plot(model, ax=ax)


def test_plot_follows_style_without_changing_rcparams(result):
    style = {"axes.prop_cycle": matplotlib.cycler(color=["red", "green"]), "figure.figsize": (3, 2)}
    before = repr(result), pickle.dumps(result.parameters)
    with pyplot.style.context(["dark_background", style]):
        settings = dict(matplotlib.rcParams)
        ax = fk.plot(result, parameters=True)
        assert dict(matplotlib.rcParams) == settings
    assert [drawn.get_color() for drawn in ax.lines[:2]] == ["red", "green"]
    assert ax.containers[0][0].get_color() == "white"
    assert tuple(ax.figure.get_size_inches()) == (3, 2)
    assert pyplot.gca() is ax
    assert (repr(result), pickle.dumps(result.parameters)) == before


def test_plot_supports_mplhep_style(result):
    mplhep = pytest.importorskip("mplhep")
    with pyplot.style.context(mplhep.style.CMS):
        ax = fk.plot(result)
        mplhep.cms.label("Preliminary", data=True, ax=ax)
        assert "Preliminary" in collect_rendered_texts(ax.figure)
    assert not ax.get_legend().get_frame_on()


def test_invalid_fit_is_labelled_and_has_no_band():
    flat = fk.Uniform(X)
    fitted = fk.fit(fk.Parameter("a", 1) * flat + fk.Parameter("b", 1) * flat, [1.0, 2.0, 3.0])
    ax = fk.plot(fitted, bins=1)
    assert get_legend_labels(ax) == ["Data", "Invalid fit", "a", "b"]
    assert get_line(ax, "Invalid fit")[1] == pytest.approx(3, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bin": 10}, "no option 'bin'. Did you mean 'bins'"),
        ({"bins": 0}, "from 1 to 100,000"),
        ({"bins": 10**9}, "from 1 to 100,000"),
        ({"bins": [20, 30]}, "outside the range"),
        ({"range": (3, 1)}, "low < high"),
        ({"range": (20, 30)}, "lies outside"),
        ({"observable": "y"}, "no observable 'y'"),
        ({"window": {"x": (0, 1)}}, "use range="),
        ({"window": (0, 1)}, "window={name"),
        ({"parameters": ["maen"]}, "Did you mean 'mean'"),
        ({"band": -1}, "standard deviations"),
        ({"log": "y"}, "True or False"),
        ({"logx": True}, "positive values"),
        ({"color": "nosuch"}, "matplotlib color specification"),
        ({"components": 3}, "PDFs or yields"),
        ({"ax": "left"}, "matplotlib axes"),
    ],
)
def test_invalid_options_create_no_figure(result, options, message):
    with pytest.raises(fk.InputError, match=message):
        fk.plot(result, **options)
    assert not pyplot.get_fignums()


def test_plot_rejects_unsupported_objects(result):
    many = fk.Simultaneous(dict.fromkeys(range(101), fk.Uniform(X)))
    for arguments, message in [
        ([[1, 2, 3]], "cannot draw the list"),
        ([result, [1.0]], "at=result"),
        ([fk.fit(fk.Constraint(fk.Parameter("a"), 0, 1))], "no events, bins or points"),
        ([fk.Gaussian(X, 5, fk.Observable("error"))], "per-event 'error'"),
        ([fk.Gaussian(X, 5, fk.Parameter("sigma", -1))], "sigma"),
        ([many], "the limit is 100"),
    ]:
        with pytest.raises(fk.InputError, match=message):
            fk.plot(*arguments)


def test_plot_rejects_inapplicable_options():
    measured = fk.Points([1, 2], [1, 2], 1.0)
    with pytest.raises(fk.InputError, match="no option 'bins'"):
        fk.plot(measured, bins=3)
    with pytest.raises(fk.InputError, match="slices a PDF"):
        fk.plot(2 * X, measured, window={"z": (0, 1)})


def test_missing_matplotlib_error_names_extra():
    code = "import sys; sys.modules['matplotlib'] = None; import fitkit; fitkit.plot(1)"
    outcome = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install matplotlib" in outcome.stderr


def test_tight_layout_keeps_margins_without_warning(result):
    ax = fk.plot(result)
    ax.figure.draw_without_rendering()
    ax.figure.tight_layout()
    assert ax.get_position().x1 > 0.94 and ax.get_position().y1 > 0.94


def test_subdivided_axes_reserve_label_space_under_tight_layout():
    figure, ax = pyplot.subplots(layout="tight")
    fk.plot(fk.Simultaneous({"a": fk.Uniform(X), "b": fk.Gaussian(X, 5, 1)}), ax=ax)
    left, right = figure.axes
    figure.draw_without_rendering()
    assert left.get_tightbbox().x1 < right.get_tightbbox().x0
