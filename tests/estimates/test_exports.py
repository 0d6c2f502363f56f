import math
from html.parser import HTMLParser

import pytest
from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import fitkit as fk

SPECIAL_NAME = "<script>$a_1$ & 50% \\input{x}"


def fit_event_count(name="n_sig", **options):
    n, width = fk.Parameter(name, 1.0), fk.Parameter("width", 0.123456789, fixed=True, unit="GeV²")
    model = n * fk.Gaussian(fk.Observable("x", 0, 1), 0.5, width)
    return fk.fit(model, fk.Dataset({"x": [0.4, 0.5, 0.7]}), **options)


def test_data_frame_has_one_row_per_parameter():
    frame = fit_event_count(minos=True).to_pandas()
    assert list(frame.index) == ["n_sig", "width"] and frame.attrs["valid"]
    numbers = frame.loc["n_sig", ["value", "error", "lower", "upper"]].tolist()
    assert numbers == pytest.approx([3, math.sqrt(3), -1.4160, 2.0802], abs=1e-4)
    assert frame["fixed"].tolist() == [False, True] and frame["unit"].tolist() == ["", "GeV²"]
    assert fk.average([1, 3], [1, 1]).to_pandas().loc["average"].tolist() == pytest.approx([2, 0.5**0.5])


def test_latex_table_includes_intervals_units_and_notes():
    assert fit_event_count(minos=True).to_latex({"width": r"$\sigma$"}).splitlines() == [
        r"\begin{tabular}{lrll}",
        r"\hline",
        r"Parameter & Value & Unit & \\",
        r"\hline",
        r"n\_sig & $3.0_{-1.4}^{+2.1}$ &  & \\",
        r"$\sigma$ & $0.123456789$ & GeV\textsuperscript{2} & fixed \\",
        r"\hline",
        r"\end{tabular}",
    ]
    with pytest.raises(fk.InputError, match="Did you mean 'width'"):
        fit_event_count().to_latex({"widht": "w"})


def test_latex_table_marks_invalid_fit():
    a, b = fk.Parameter("a"), fk.Parameter("b")
    assert "error unknown, invalid fit" in fk.fit(fk.CustomCost((a + b - 1) ** 2)).to_latex()


def test_latex_table_escapes_names():
    row = fk.Estimate({f"[{SPECIAL_NAME}\n~^": 1.5e-12}, errors=[2e-13]).to_latex().splitlines()[4]
    assert row == (
        r"{[}\textless{}script\textgreater{}\$a\_1\$ \& 50\% \textbackslash{}input\{x\} "
        r"\textasciitilde{}\textasciicircum{} & $(1.50 \pm 0.20) \times 10^{-12}$ \\"
    )


class ParsedHTML(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.text += text


def test_html_escapes_names():
    result, histogram = fit_event_count(SPECIAL_NAME), fk.Histogram([1], [0, 1], names=[SPECIAL_NAME])
    shown = [result, result.covariance, result.minos(), histogram]
    for item in [
        *shown,
        fk.Dataset({SPECIAL_NAME: [SPECIAL_NAME]}),
        fk.average([1, 2], [1, 1], labels=[SPECIAL_NAME, "b"]),
    ]:
        page = ParsedHTML(item._repr_html_())
        assert SPECIAL_NAME in page.text and "script" not in page.tags


def test_ipython_completes_parameter_names(tmp_path):
    settings = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell(
        config=settings, ipython_dir=str(tmp_path), user_ns={"result": fit_event_count()}
    )
    for prefix in ("result.values['n_", "result.errors['n_", "result.covariance['n_"):
        with provisionalcompleter():
            assert "n_sig" in [
                completion.text for completion in shell.Completer.completions(prefix, len(prefix))
            ]


def test_fit_repr_shows_start_values_then_result():
    a, b = fk.Parameter("a", 0.25), fk.Parameter("<b>")
    fit = fk.Fit(fk.Constraint(a + b, 3, 1), fix={"<b>": 2})
    assert [line.split() for line in repr(fit).splitlines()[-2:]] == [["a", "0.25"], ["<b>", "2", "fixed"]]
    assert "<b>" not in fit._repr_html_()
    result = fit.migrad()
    assert (repr(fit), fit._repr_html_()) == (repr(result), result._repr_html_())


def test_model_html_shows_tree():
    shown = (fk.Parameter("<b>", 1) * fk.Uniform(fk.Observable("x", 0, 1)))._repr_html_()
    assert shown.startswith("<pre") and "&lt;b&gt; * Uniform(x)" in shown


def test_latex_labels_require_mapping():
    with pytest.raises(fk.InputError, match="labels maps names"):
        fk.Estimate({"a": 1}, errors=[1]).to_latex(["$a$"])


def test_exports_include_asymmetric_errors_of_average():
    mean = fk.average([1.0, 1.0], error_minus=[0.3, 0.4], error_plus=[0.6, 0.8])
    assert "$1.00_{-0.24}^{+0.48}$" in mean.to_latex()
    assert mean.to_pandas().loc["average", ["lower", "upper"]].tolist() == pytest.approx([-0.24, 0.48])
