"""Formatting of values with errors, and of text and HTML tables."""

import math
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable
lazy import html

import numpy as np


@runtime_checkable
class _HasNames(Protocol):
    names: Sequence[str]


def format_rounded(value: float, *errors: float) -> list[str]:
    """Format `value` and `errors`, rounded to the second significant digit of the smallest error.

    Examples
    --------
    >>> format_rounded(3.0962854, 0.0016056), format_rounded(3e-15, 1.34e-15)
    (['3.0963', '0.0016'], ['3.0e-15', '1.3e-15'])
    """
    magnitudes = [abs(error) for error in errors if math.isfinite(error) and error]
    if not magnitudes or not math.isfinite(value):
        return [f"{number:.6g}" for number in (value, *errors)]
    last_digit = int(f"{min(magnitudes):.1e}".partition("e")[2]) - 1
    leading_digit = math.floor(math.log10(max(abs(value), *magnitudes)))
    last_digit = max(last_digit, leading_digit - 16)
    exponent = 0 if -5 < leading_digit < 9 and last_digit < 5 else leading_digit
    suffix = f"e{exponent}" if exponent else ""

    def format_number(number: float) -> str:
        if not math.isfinite(number):
            return str(number)
        decimals = exponent - last_digit
        return f"{round(number / 10.0**exponent, decimals) + 0.0:.{max(decimals, 0)}f}{suffix}"

    return [format_number(number) for number in (value, *errors)]


def format_with_error(value: float, error: float, upper_error: float | None = None) -> str:
    """Format `value` ± `error`. With `upper_error`, `error` is the magnitude of the lower error."""
    if upper_error is None or upper_error == error:
        return " ± ".join(format_rounded(value, error))
    return "{} -{} +{}".format(*format_rounded(value, error, upper_error))


def escape_control_characters(text: str) -> str:
    """Escape the line breaks and control characters in `text`."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def describe_object(item: Any, width: int = 90) -> str:
    """Describe `item` in one line of at most `width` characters."""
    type_name, (first_line, *other_lines) = type(item).__name__, repr(item).splitlines() or [""]
    if other_lines and isinstance(item, _HasNames):
        summary_lines = item._format_caption()[:1] if isinstance(item, Tabular) else []
        first_line = ": ".join([f"{type_name} of {', '.join(item.names)}", *summary_lines])
    elif other_lines:
        first_line = type_name + (
            f" of shape {item.shape}" if isinstance(item, np.ndarray) else f": {first_line}"
        )
    return first_line if len(first_line) <= width else first_line[: width - 3] + "..."


def format_text_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Format a table with the first column left-aligned and the others right-aligned, omitting empty ones."""
    columns = [
        list(map(escape_control_characters, column)) for column in select_nonempty_columns(header, rows)
    ]
    widths = [max(map(len, column)) for column in columns]
    template = "  ".join(f"{{:{'>' if index else '<'}{width}}}" for index, width in enumerate(widths))
    lines = [template.format(*row) for row in zip(*columns, strict=True)]
    return "\n".join(line.rstrip() for line in [lines[0], "-" * len(lines[0]), *lines[1:]])


def format_html_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], caption_lines: Sequence[str] = ()
) -> str:
    """Format an HTML table below `caption_lines`. All text is escaped."""

    def format_row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape_html(cell)}</{tag}>" for cell in cells) + "</tr>"

    header_cells, *body = zip(*select_nonempty_columns(header, rows), strict=True)
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        + "".join(f"<p>{escape_html(text)}</p>" for text in caption_lines)
        + f"<table><thead>{format_row(header_cells, 'th')}</thead>"
        + f"<tbody>{''.join(format_row(cells, 'td') for cells in body)}</tbody></table></div>"
    )


class Tabular:
    """Mixin that derives the text and HTML representations from one table of strings."""

    def _format_table(self) -> tuple[list[str], list[list[str]]]:
        """Return the header and the rows."""
        raise NotImplementedError

    def _format_caption(self) -> list[str]:
        """Return the lines above the table."""
        return []

    def __repr__(self) -> str:
        return "\n".join([*self._format_caption(), format_text_table(*self._format_table())])

    def _repr_html_(self) -> str:
        return format_html_table(*self._format_table(), self._format_caption())


def format_html_columns(columns: Sequence[tuple[str, Any]], title: str) -> str:
    """Format the first and last rows of named arrays of equal length as an HTML table."""

    def format_cell(value: Any) -> str:
        return f"{value:.10g}" if isinstance(value, float) else str(value)

    rows = [
        ["..."] * (len(columns) + 1)
        if k is None
        else [str(k), *(format_cell(values[k]) for _, values in columns)]
        for k in select_display_rows(len(columns[0][1]))
    ]
    return format_html_table(["", *(name for name, _ in columns)], rows, [title])


def escape_html(text: str) -> str:
    """Escape `text` for HTML. Each $ gets its own element, because MathJax does not match across elements."""
    return html.escape(text).replace("$", "<span>$</span>")


def select_nonempty_columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    return [column for column in zip(header, *rows, strict=True) if any(column[1:]) or not rows]


def select_display_rows(row_count: int, max_rows: int = 10) -> list[int | None]:
    """Return the row indices to display: all, or the first and last ones with None for the ellipsis."""
    if row_count <= max_rows:
        return [*range(row_count)]
    return [*range(max_rows // 2), None, *range(row_count - max_rows // 2, row_count)]
