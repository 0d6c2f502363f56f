"""The boundaries between several tables in one file."""

import itertools
import re

from fitkit.data.readers.text.cells import is_number, is_text
from fitkit.data.readers.text.lines import SAMPLE_ROW_COUNT, Lines
from fitkit.data.readers.text.options import TableOptions
from fitkit.errors import InputError


def select_table(lines: Lines, options: TableOptions) -> None:
    """Exclude the lines outside `options.table`. Without that option, the file must hold one table."""
    if options.table == "all":
        return
    starts = [1, *_find_table_starts(lines, options), len(lines)]
    count = len(starts) - 1
    if options.table is None and count > 1:
        raise InputError(
            f"The file holds {count} tables, of which the second starts at line {starts[1]}. Choose one with "
            f"table=1 to table={count}, or pass table='all' if they are parts of one table."
        )
    if isinstance(options.table, int):
        if options.table > count:
            raise InputError(
                f"table={options.table} does not exist: the file holds {count}, counting from 1."
            )
        lines.restrict_range(starts[options.table - 1], starts[options.table])


def _split_words(text: str) -> list[str]:
    return re.findall(r'[^\s,;|"]+', text)


def _is_data_row(text: str) -> bool:
    words = _split_words(text)
    return bool(words) and (is_number(words[0]) or 2 * sum(map(is_number, words)) > len(words))


def _find_table_starts(lines: Lines, options: TableOptions) -> list[int]:
    """Return the first line of each table but the first. Only a gap between two rows can be a boundary."""
    leading_lines = list(itertools.islice(lines.drop_blank_lines(range(1, len(lines))), SAMPLE_ROW_COUNT))
    first_row = next((line for line in leading_lines if _is_data_row(lines[line])), len(lines))
    if first_row == len(lines):
        return []
    preamble = [text.strip() for line, text in lines.comments.items() if line < first_row]
    headers = {lines[line].strip() for line in leading_lines if line < first_row}
    first_words = _split_words(lines[first_row])
    has_gnuplot_layout = not headers and not re.search(r"[,;|]", lines[first_row]) and len(first_words) > 1
    starts, stop = [], first_row
    for gap_line in sorted({*lines.comments, *lines.gaps}):
        if gap_line < stop:
            continue
        previous_line = next(lines.drop_blank_lines(range(gap_line, 0, -1)))
        following = list(itertools.islice(lines.drop_blank_lines(range(gap_line, len(lines))), 10))
        next_row = next((line for line in following if _is_data_row(lines[line])), None)
        stop = following[0] if following else len(lines)
        if next_row is None or not _is_data_row(lines[previous_line]):
            continue
        comments = [lines.comments[k].strip() for k in range(previous_line, stop) if k in lines.comments]
        blank_count = stop - previous_line - 1 - len(comments)
        repeats_comment = bool(comments) and comments[-1:] == preamble[-1:]
        repeats_header = lines[stop].strip() in headers if headers else repeats_comment
        words = [word for word in _split_words(lines[stop]) if word not in options.missing]
        is_title = any(lines[line].strip() in headers for line in following[1:] if line < next_row)
        has_new_header = (
            blank_count and words and (is_title or all(map(is_text, words))) and not repeats_header
        )
        has_new_metadata = repeats_header and bool(comments) and comments != preamble[-len(comments) :]
        # Two blank lines separate the data sets of gnuplot, whose x values usually restart.
        has_separator = blank_count > 1 or (blank_count and (comments or repeats_header))
        restarts = _split_words(lines[next_row])[0] == first_words[0] and _is_sorted(
            lines, first_row, gap_line
        )
        is_gnuplot_block = has_gnuplot_layout and blank_count > 1 and not repeats_header
        if has_new_header or has_new_metadata or is_gnuplot_block or (has_separator and restarts):
            starts.append(previous_line + 1)
    return starts


def _is_sorted(lines: Lines, start: int, stop: int) -> bool:
    """Whether the first column increases strictly in the first three rows from `start` to `stop`."""
    rows = itertools.islice(lines.drop_blank_lines(range(start, stop)), 3)
    try:
        values = [float(_split_words(lines[line])[0]) for line in rows]
    except ValueError, IndexError:
        return False
    return len(values) == 3 and values[0] < values[1] < values[2]
