"""Checks for tables with two interpretations. Each error names the option that resolves the ambiguity."""

import re

from fitkit.data.readers.selection import normalise_names
from fitkit.data.readers.text.cells import is_number, is_numeric_column
from fitkit.data.readers.text.layout import Layout
from fitkit.data.readers.text.lines import Lines, Row, split_cells, trim_cells
from fitkit.data.readers.text.options import TableOptions
from fitkit.errors import InputError

_DECIMAL_COMMA = r"[-+−]?\d+,\d+(?:[eEdD][-+−]?\d+)?"
_SUMMARY = r"(?i)(?:grand |sub)?(?:totals?|sum|mean|average):?"


def reject_ambiguities(lines: Lines, layout: Layout, rows: list[Row], options: TableOptions) -> None:
    """Run the applicable checks on `rows`, a non-empty sample from the start of the table."""
    if not (options.delimiter or options.decimal_mark or len(normalise_names(options.names)) > 1):
        _reject_ambiguous_commas(lines, layout, rows)
    if layout.header:
        _reject_reordered_header(lines, layout, rows[0])
    elif options.header is None:
        _reject_leading_size(lines, rows)
        _reject_numbered_header(rows)
    labels = [row.cells[0] for row in rows]
    if not is_numeric_column(labels) and options.comment is None:
        _reject_comment_like_label(lines, layout)
    if not is_numeric_column(labels) and options.footer is None:
        _reject_summary_row(lines, layout, labels)


def _reject_ambiguous_commas(lines: Lines, layout: Layout, rows: list[Row]) -> None:
    texts = {row.line: lines[row.line].strip() for row in rows}
    if layout.header is None and all(re.fullmatch(_DECIMAL_COMMA, text) for text in texts.values()):
        raise InputError(
            f"line {rows[0].line}: {texts[rows[0].line]!r:.60} may be one number with a decimal comma, or "
            "two integers. Pass decimal=',' or delimiter=','."
        )
    comma_lines = [line for line, text in texts.items() if "," in text]
    if layout.width == 1 and layout.header and "," in layout.header[0] and comma_lines:
        raise InputError(
            f"line {comma_lines[0]} and the header have a comma, but other lines have none. If it is a "
            "decimal mark, pass decimal=','; if it separates cells, complete the other lines."
        )


def _reject_reordered_header(lines: Lines, layout: Layout, first: Row) -> None:
    """Detect concatenated files whose commented headers list the columns in different orders."""
    header = [name for name in layout.header or () if name]
    for line, comment in lines.comments.items():
        names = [name for name in split_cells(comment, layout.delimiter) if name]
        if line > first.line and names != header and sorted(names) == sorted(header):
            raise InputError(
                f"line {line} names the columns in another order than the header: {names!s:.200}. "
                "Read each part separately, with skip= and footer=."
            )


def _reject_leading_size(lines: Lines, rows: list[Row]) -> None:
    """Detect a first value n that may be the size of a vector of n, or a matrix of n², elements."""
    line, size = rows[0].line, " ".join(rows[0].cells)
    if re.fullmatch(r"[1-9]\d{0,8}", size) and not all(row.cells[0].lstrip("+-").isdigit() for row in rows):
        count = sum(1 for _ in lines.drop_blank_lines(range(line + 1, len(lines))))
        if count > 1 and count in (int(size), int(size) ** 2):
            raise InputError(
                f"line {line}, {size!r}, may be a value or the size of the {count} that follow. "
                f"Pass skip={line} to exclude it, or header=False to keep it."
            )


def _reject_numbered_header(rows: list[Row]) -> None:
    """Detect a first row 0, 1, 2, ..., which may be the default header of a data frame."""
    (line, _, first), *other_rows = rows
    labels = first if first[0] else first[1:]
    has_fractions = all("." in row.cells[-1] and "." in row.cells[-len(labels) :][0] for row in other_rows)
    if other_rows and has_fractions and labels == [str(index) for index in range(len(labels))]:
        raise InputError(
            f"line {line}, {first!s:.100}, may be a row or may number the columns. Pass header=False or "
            f"header={line}."
        )


def _reject_comment_like_label(lines: Lines, layout: Layout) -> None:
    """Detect a comment that may be a row with a label such as #7, in a table with row labels."""
    for line, comment in lines.comments.items():
        cells = trim_cells(split_cells("#" + comment, layout.delimiter), layout.width)
        if line >= layout.start and cells and cells[0] != "#" and any(map(is_number, cells[1:])):
            raise InputError(
                f"line {line} may be a comment or a row with the label {cells[0]!r}. Pass comment='#' "
                "to exclude it, or comment='' to keep it."
            )


def _reject_summary_row(lines: Lines, layout: Layout, labels: list[str]) -> None:
    """Detect a last row with a label such as "Total", in a table with row labels."""
    (line,) = lines.find_last_nonblank_line(1)
    label = split_cells(lines[line], layout.delimiter)[0]
    if re.fullmatch(_SUMMARY, label) and labels.count(label) < 2:
        raise InputError(
            f"line {line}, {label!r}, may be a summary row. Pass footer=1 to exclude it, or "
            "footer=0 to keep it."
        )
