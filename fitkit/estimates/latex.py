"""LaTeX tables that need no LaTeX package, with all names escaped."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fitkit.estimates.formatting import format_rounded, select_nonempty_columns

_GREEK_NAMES = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon "
    "varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega mu"
)
_GREEK = frozendict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩµ", _GREEK_NAMES.split(), strict=True))
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {letter: rf"\ensuremath{{\{name}}}" for letter, name in _GREEK.items()}
    | {c: rf"\textsuperscript{{{digit}}}" for c, digit in zip("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻", "0123456789+-", strict=True)}
    | {c: rf"\textsubscript{{{digit}}}" for c, digit in zip("₀₁₂₃₄₅₆₇₈₉", "0123456789", strict=True)}
    # After the \\ that ends a row, [ and * would be parsed as its optional arguments.
    | {character: f"{{{character}}}" for character in "[*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    | {"'": r"\textquotesingle{}", '"': r"\texttt{\char34}", "±": r"\ensuremath{\pm}"}
)


def escape_latex(text: str) -> str:
    r"""Escape `text` for LaTeX.

    Examples
    --------
    >>> print(escape_latex("n_sig (50%)"))
    n\_sig (50\%)
    """
    printable = "".join(character if character.isprintable() else " " for character in text)
    return re.sub("-(?=-)", "-{}", printable.translate(_ESCAPES))


def format_latex_label(label: str) -> str:
    r"""Escape `label` for LaTeX, except for the formulae between pairs of dollar signs.

    Examples
    --------
    >>> print(format_latex_label(r"$N_s$ in 5% of runs"))
    $N_s$ in 5\% of runs
    """
    parts = re.split(r"((?<!\\)\$(?:\\.|[^$\\])+\$)", label)
    return "".join(part if k % 2 else escape_latex(part.replace(r"\$", "$")) for k, part in enumerate(parts))


def format_latex_number(value: str, *errors: str) -> str:
    r"""Format a rounded `value` with no error, a symmetric error, or a lower and an upper error.

    Examples
    --------
    >>> print(format_latex_number("3.0e-15", "1.3e-15"), format_latex_number("3.0", "1.4", "2.1"))
    $(3.0 \pm 1.3) \times 10^{-15}$ $3.0_{-1.4}^{+2.1}$
    >>> print(format_latex_number("3.0", "1.4", "1.4"))
    $3.0 \pm 1.4$
    """
    exponent = value.partition("e")[2]
    special_values = {"inf": r"\infty", "-inf": r"-\infty", "nan": r"\mathrm{NaN}"}
    digits, *sigmas = (special_values.get(text, text.partition("e")[0]) for text in (value, *errors))
    if sigmas:
        digits += rf" \pm {sigmas[0]}" if len(set(sigmas)) == 1 else f"_{{-{sigmas[0]}}}^{{+{sigmas[1]}}}"
    if exponent:
        digits = (f"({digits})" if sigmas else digits) + rf" \times 10^{{{int(exponent)}}}"
    return f"${digits}$"


def format_latex_table(records: Mapping[str, Any], labels: Mapping[str, str], valid: bool) -> str:
    """Format `records` as a `tabular`. Their units, and `labels`, which replace names, are LaTeX."""
    rows = [
        [labels.get(name, escape_latex(name)), *_format_cells(record, valid)]
        for name, record in records.items()
    ]
    header, *body = zip(*select_nonempty_columns(["Parameter", "Value", "Unit", ""], rows), strict=True)
    return format_tabular("lrll"[: len(header)], [header], body)


def format_tabular(alignment: str, *sections: Sequence[Sequence[str]]) -> str:
    """Format a `tabular` with a rule around each section, which is a list of rows of LaTeX cells."""
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline"]
    for rows in sections:
        lines += [*(" & ".join(cells).rstrip() + r" \\" for cells in rows), r"\hline"]
    return "\n".join([*lines, r"\end{tabular}"])


def _format_cells(record: Mapping[str, Any], valid: bool) -> list[str]:
    value, lower = record["value"], record.get("lower", math.nan)
    errors = [record["error"]] if math.isnan(lower) else [abs(lower), record["upper"]]
    has_error = any(0 < error < math.inf for error in errors)
    notes = [word.replace("_", " ") for word in ("fixed", "at_limit", "blind") if record.get(word)]
    notes += ["error unknown"] if math.isnan(record["error"]) else []
    number = format_latex_number(*(format_rounded(value, *errors) if has_error else [f"{value:.12g}"]))
    return [
        number,
        record.get("unit", ""),
        ", ".join(notes + ([] if valid else ["invalid fit"])),
    ]
