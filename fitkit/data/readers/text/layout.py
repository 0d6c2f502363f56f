"""Inference of a text table's delimiter, width and first row from its first lines."""

import itertools
import re
from collections import Counter

import attrs

from fitkit.data.readers.text.cells import is_number
from fitkit.data.readers.text.header import HeaderSearch, is_unit_row
from fitkit.data.readers.text.lines import SAMPLE_ROW_COUNT, Lines, split_cells, trim_cells
from fitkit.data.readers.text.options import TableOptions
from fitkit.errors import InputError


@attrs.frozen
class Layout:
    #: The cell delimiter, or None for any whitespace.
    delimiter: str | None
    width: int
    #: The cells of the header, or None if there is none.
    header: list[str] | None
    #: The first line that may contain a data row.
    start: int
    #: The cells of the row of units below the header, without brackets; empty if there is none.
    units: tuple[str, ...] = ()


def find_layout(lines: Lines, options: TableOptions) -> Layout:
    first_line = options.header or 1
    nonblank_lines = lines.drop_blank_lines(range(first_line, len(lines)))
    sample_lines = list(itertools.islice(nonblank_lines, SAMPLE_ROW_COUNT))
    if options.header and first_line not in sample_lines and first_line not in lines.comments:
        raise InputError(f"line {first_line} is empty, so it cannot be the header. Lines count from 1.")
    if not sample_lines:
        raise InputError("There is no table: every line is blank, skipped or a comment.")
    delimiter = _find_delimiter([lines[line] for line in sample_lines], options)
    rows = lines.sample_rows(delimiter, first_line)
    width = _find_modal_width([row.cells for row in rows])
    search = HeaderSearch(lines, rows, delimiter, width, options)
    line = search.find_header_line() if options.header is None else options.header
    if not line:
        return Layout(delimiter, width, None, first_line)
    data_rows = [row for row in rows if row.line > line]
    start = data_rows[0].line if data_rows else len(lines)
    units: tuple[str, ...] = ()
    if data_rows and is_unit_row(data_rows[0].cells):
        start, cells = data_rows[0].next_line, data_rows[0].cells
        # Between spaces, an omitted unit would shift the others to the wrong columns.
        if delimiter is not None or len(cells) == width:
            units = tuple(cell[1:-1] for cell in cells)
    return Layout(delimiter, width, search.parse_names(line), start, units)


def _find_delimiter(texts: list[str], options: TableOptions) -> str | None:
    """Select the delimiter that yields numbers, then the most rows of one width, then the most numbers."""
    if options.delimiter is not None:
        return None if options.delimiter == " " else options.delimiter

    def score_delimiter(delimiter: str | None) -> tuple[bool, bool, bool, int, float]:
        rows = [split_cells(line, delimiter) for line in texts]
        width = _find_modal_width(rows)
        regular_rows = [cells for cells in rows if trim_cells(cells, width)]
        fractions = [sum(map(is_number, cells)) / max(sum(map(bool, cells)), 1) for cells in regular_rows]
        numeric_fraction = sorted(fractions)[len(fractions) // 2]
        is_consistent = not _has_leftover_delimiters(regular_rows, delimiter)
        return numeric_fraction > 0, width > 1, is_consistent, len(regular_rows), numeric_fraction

    text = "".join(texts)
    # If decimal or thousands is a comma, a comma can be the delimiter only in a file with quoted cells.
    candidates = "\t;|" if "," in (options.decimal, options.thousands) and '"' not in text else "\t;|,"
    scores = {d: score_delimiter(d) for d in [*filter(text.__contains__, candidates), None]}
    best = max(scores, key=scores.__getitem__)
    # A single column is not split at whitespace, because its name may contain spaces.
    return "\t" if best is None and not scores[best][1] else best


def _has_leftover_delimiters(rows: list[list[str]], delimiter: str | None) -> bool:
    """Whether most `rows` still contain another delimiter, as in "1.5," or the "5;2" of 1,5;2,5.

    Without this check, one malformed line could give an incorrect delimiter the most rows of one width.
    """
    if delimiter is None:
        leftover, rows = r"(?m)[,;|]$", [cells[:-1] for cells in rows]
    elif delimiter == "," and all(
        any(map(is_number, cells)) for cells in rows
    ):  # no header matches the columns
        leftover = r"\d *[;|\t]"
    else:
        return False
    return 2 * sum(bool(re.search(leftover, "\n".join(cells))) for cells in rows) > len(rows)


def _find_modal_width(rows: list[list[str]]) -> int:
    """Return the most common width of numeric rows. Ties are resolved by all rows, then by later rows."""
    numeric_rows = [cells for cells in rows if any(map(is_number, cells))] or rows
    widths, all_widths = Counter(map(len, reversed(numeric_rows))), Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], all_widths[width]))
