"""Label formatting. A label may hold mathtext, while a name, which may come from data, is escaped."""

import re
from collections.abc import Mapping
from typing import Any

import matplotlib
from matplotlib.mathtext import MathTextParser

from fitkit.estimates.latex import escape_latex, format_latex_label
from fitkit.graph import Category
from fitkit.graph.blinding import BlindValue

#: The label of the sum of small components.
OTHER_LABEL = "Other"


def escape_text(text: Any) -> str:
    """Escape `text` so that matplotlib renders it literally."""
    if matplotlib.rcParams["text.usetex"]:
        return "\n".join(map(escape_latex, str(text).split("\n")))
    return str(text).replace("$", r"\$") if matplotlib.rcParams["text.parse_math"] else str(text)


def format_label(label: Any) -> str:
    """Keep the formulae between dollar signs in `label`. If one is not valid mathtext, escape all of it."""
    text = str(label)
    if matplotlib.rcParams["text.usetex"]:
        return "\n".join(map(format_latex_label, text.split("\n")))
    try:
        for line in text.split("\n") if "$" in text else ():
            MathTextParser("path").parse(line)
    except ValueError:
        return escape_text(text)
    return text


def format_legend_label(label: Any) -> str:
    """Format `label` for a legend, which omits labels that start with an underscore."""
    return escape_leading_underscore(format_label(label))


def escape_leading_underscore(label: str) -> str:
    return " " + label if label.startswith("_") else label


def format_name(name: str, labels: Mapping[str, str]) -> str:
    """Format the entry of `labels` for `name`, or else the name itself."""
    return format_label(labels[name]) if labels.get(name) else escape_text(name)


def format_quantity(quantity: Any) -> str:
    """Format the label of an observable or a parameter, or else its name."""
    return format_name(quantity.name, {quantity.name: quantity.label})


def format_unit(quantity: Any) -> str:
    """Format the unit. It may hold mathtext if `quantity` has a label; otherwise it may come from data."""
    return format_label(quantity.unit) if quantity.label else escape_text(quantity.unit)


def format_axis_label(quantity: Any) -> str:
    """Format the label or name and the unit of an observable or a parameter."""
    name = format_quantity(quantity) + " (blind)" * isinstance(quantity, BlindValue)
    return f"{name} [{format_unit(quantity)}]" if quantity.unit else name


def format_category_ticks(x: Any) -> dict[float, str]:
    """Map each value of a `Category` to its label. Any other observable has no such ticks."""
    if not isinstance(x, Category):
        return {}
    return dict(zip(map(float, x.codes), map(escape_text, x.labels or x.codes), strict=True))


def replace_minus_sign(text: str) -> str:
    """Replace hyphens by the minus sign that tick labels use."""
    is_typographic = matplotlib.rcParams["axes.unicode_minus"] and not matplotlib.rcParams["text.usetex"]
    return text.replace("-", "−") if is_typographic else text


def format_percent(fraction: float) -> str:
    return escape_text(f"{100 * fraction:.{3 if fraction < 0.999 else 7}g}%")


def format_asymmetric_errors(prefix: str, texts: tuple[str, str, str], suffix: str) -> str:
    """Format a value with its errors, as subscript and superscript if they differ. The affixes are markup."""
    value, lower, upper = texts
    if lower[1:] == upper[1:]:
        errors = f" ± {upper[1:]}"
    elif matplotlib.rcParams["text.parse_math"] and re.fullmatch(r"[-+.\d]+", lower + upper):
        errors = f"$^{{{upper}}}_{{{lower}}}$"
    else:
        errors = replace_minus_sign(f" {lower} {upper}")
    return prefix + replace_minus_sign(value) + errors + suffix.rstrip()
