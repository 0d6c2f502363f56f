import math

import numpy as np
import pytest
from scipy import special, stats
from workspace_files import corrupt_words, count_rejections

import fitkit as fk
from fitkit.formats.formulae import parse_formula
from fitkit.formats.hs3.formula_writer import FormulaWriter

x = fk.Parameter("x", 1.5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1/2*x", 0),  # the first five are ROOT's results
        ("-x^2", -2.25),
        ("2^3^2", 512),
        ("2^-x", 2**-1.5),
        ("1/2^2", 0.25),
        ("1./2*x - -7/2", 3.75),
        ("8-x-2e0/4/.5", 5.5),
        ("x>1 && !(x>=2) ? 3 : x<0 ? 4 : 5", 3),
        ("x==1 || x!=1.5", 0),
        ("TMath::Power(x, 2) * std::exp(x) / TMath::Pi()", 2.25 * math.exp(1.5) / math.pi),
        ("max(min(x, 1), atan2(1, x)) + TMath::LnGamma(x)", 1 + math.lgamma(1.5)),
        ("TMath::Gaus(x, 1, 2, 1)", stats.norm(1, 2).pdf(1.5)),
        ("TMath::BreitWigner(x, 1, 2)", stats.cauchy(1, 1).pdf(1.5)),
        ("TMath::Voigt(x, 0.5, 0.3)", special.voigt_profile(1.5, 0.5, 0.15)),
    ],
)
def test_formula_has_cpp_meaning(text, expected):
    assert parse_formula(text, {"x": x}.get).value == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("open('file')", "unsupported function 'open'"),
        ("x.real", "'.'"),
        ("x; x", "';'"),
        ("x = 1", "'='"),
        ("pow(x)", "1 arguments to pow, not 2"),
        ("(x", "incomplete"),
        ("1/0", "by 0"),
        ("1e999", "'1e999'"),
        pytest.param("(" * 101 + "x" + ")" * 101, "100 deep", id="deep"),
        pytest.param("x+" * 50_000 + "x", "limit is 100,000", id="long"),
    ],
)
def test_invalid_formula_is_rejected(text, message):
    with pytest.raises(fk.InputError, match=message):
        parse_formula(text, {"x": x}.get)


def test_written_formula_parses_to_same_value(monkeypatch):
    monkeypatch.setattr("fitkit.formats.hs3.formula_writer._MAX_TEXT_LENGTH", 1000)
    rng = np.random.default_rng(1)
    operations = [
        np.add, np.subtract, np.multiply, np.maximum, np.arctan2, lambda a, b: a / (1 + b * b),
        lambda a, b: np.where((a < b) | (a == 1), -a, np.sin(b)), lambda a, b: abs(a) ** np.tanh(b),
    ]  # fmt: skip
    for _ in range(5):
        values = [x, x * x - 3]
        for _ in range(15):
            first, second = (values[-k] for k in rng.integers(1, 3, size=2))
            values.append(np.cos(operations[rng.integers(len(operations))](first, second + rng.normal())))
        writer, names = FormulaWriter(), {"x": x}
        name = writer.write_argument(values[-1])
        for entry in writer.functions:
            names[entry["name"]] = parse_formula(entry["expression"], names.get)
        assert names[name].value == pytest.approx(values[-1].value, rel=1e-9)


def test_corrupted_formula_raises_only_input_error():
    words = "pow ( x , 2 ) * - 3 / 2 ^ 2 + ( x > 1 ? TMath::Gaus ( x , 1 , 2 ) : ! sqrt ( 4 ) )".split(" ")  # noqa: SIM905
    assert (
        200
        < count_rejections(lambda rng: parse_formula(" ".join(corrupt_words(words, rng)), lambda _: x), 500)
        < 500
    )
