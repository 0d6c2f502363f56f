"""Detection of the header among the titles, comments and units above a table."""

import re

from fitkit.data.readers.text.cells import is_number, is_numeric_column, is_text
from fitkit.data.readers.text.lines import SAMPLE_ROW_COUNT, Lines, Row, split_cells, trim_cells
from fitkit.data.readers.text.options import TableOptions
from fitkit.errors import InputError

_UNIT = r"\[[^]\0]*\]|\((?![-\d.,]+\))[^)\0]*\)"


def is_unit_row(cells: list[str]) -> bool:
    """Whether all `cells` are bracketed units or dashes. A single dash is a missing value instead."""
    return cells != ["-"] and any(cells) and all(re.fullmatch(rf"{_UNIT}|-*", cell) for cell in cells)


class HeaderSearch:
    """Classifies the lines above the first numeric row. It raises on ambiguity, so no row is dropped."""

    def __init__(
        self, lines: Lines, rows: list[Row], delimiter: str | None, width: int, options: TableOptions
    ) -> None:
        self.lines, self.delimiter, self.width, self.options = lines, delimiter, width, options
        self.cells = {row.line: row.cells for row in rows}
        #: The lines that have one cell for each column.
        self.regular_rows = {row.line: cells for row in rows if (cells := trim_cells(row.cells, width))}
        numeric_rows = [cells for cells in self.regular_rows.values() if any(map(is_number, cells))]
        columns = list(zip(*numeric_rows, strict=True))
        self.numeric_columns = [j for j, c in enumerate(columns) if any(c) and is_numeric_column(c)]
        #: The number of columns, excluding empty ones that result from trailing delimiters.
        self.filled_width = max((j + 1 for j, cells in enumerate(columns) if any(cells)), default=width)

    def find_header_line(self) -> int | None:
        """Return the line number of the header, or None if the table has none."""
        if not self.numeric_columns:
            return next(iter(self.regular_rows))
        rows = (line for line, cells in self.regular_rows.items() if self._is_row(cells))
        first_row = next(rows, len(self.lines))
        preceding_lines = [n for n, cells in self.cells.items() if n < first_row and not is_unit_row(cells)]
        if headers := [line for line in preceding_lines if self._is_header(self.cells[line])]:
            return self._select_header_line(headers)
        comment_line = self._find_commented_header(first_row)
        if not preceding_lines or (comment_line or 0) > preceding_lines[-1]:
            return comment_line
        cells = self.cells[preceding_lines[-1]]  # may be a header that names only some columns
        if (
            self._normalise_cell_count(cells) is None
            or any(map(is_number, cells))
            or sum(map(bool, cells)) < 2
        ):
            raise self._build_header_error(preceding_lines[-1], cells)
        return preceding_lines[-1]

    def parse_names(self, line: int) -> list[str] | None:
        """Return one name per column from `line`. The count may differ only if `options.names` is set."""
        cells = self.cells.get(line) or split_cells(self.lines.comments[line], self.delimiter)
        names = self._normalise_cell_count(cells)
        if names is None and self.options.names is None:
            raise self._build_header_error(line, cells)
        return names

    def _normalise_cell_count(self, cells: list[str]) -> list[str] | None:
        if self.filled_width <= len(cells) < self.width:
            return cells + [""] * (self.width - len(cells))
        # Rejoin a name such as "mass [GeV]" that was split at whitespace.
        with_units = re.sub(rf"\0({_UNIT})(?=\0|$)", r" \1", "\0".join(cells)).split("\0")
        return trim_cells(cells, self.width) or trim_cells(with_units, self.width)

    def _is_row(self, cells: list[str]) -> bool:
        numbers = [cells[index] for index in self.numeric_columns]
        return any(numbers) and not any(is_text(c) and c not in self.options.missing for c in numbers)

    def _is_header(self, cells: list[str]) -> bool:
        """Whether `cells` names all numeric columns, except optionally the first (a data frame's index)."""
        names = self._normalise_cell_count(cells)
        if names is None or any(is_number(names[index]) for index in self.numeric_columns):
            return False
        has_all_names = all(names[index] for index in self.numeric_columns if index or self.width == 1)
        return has_all_names and any(re.search(r"[^\W\d]", name) for name in names)

    def _select_header_line(self, headers: list[int]) -> int:
        """Return the last of `headers`, unless the previous line is an equally plausible candidate."""
        *earlier_lines, last = headers
        if last - 1 not in earlier_lines or _has_priority(self.cells[last], self.cells[last - 1]):
            return last
        raise InputError(
            f"lines {last - 1} and {last} could both be the header: {self.cells[last - 1]!s:.100} and "
            f"{self.cells[last]!s:.100}. If the first is a title, pass header={last}; if the second "
            f"holds units, pass skip={last} and names=[...]; if it is a row, correct it."
        )

    def _find_commented_header(self, first_row: int) -> int | None:
        """Find a comment above `first_row` with one name per column, as `np.savetxt` writes it."""
        texts = self.lines.comments
        comments = {line: split_cells(texts[line], self.delimiter) for line in texts if line < first_row}
        headers = {
            line: names
            for line, cells in comments.items()
            if (names := self._normalise_cell_count(cells))
            and self._is_header(names)
            and not is_unit_row(names[-1:])
        }
        if headers:
            return self._select_header_comment(headers)
        cells = comments.get(first_row - 1, [])
        width_tolerance = self.width // 5 if self.delimiter is None else self.width // 2
        is_near_match = len(cells) > 2 and abs(len(cells) - self.width) <= width_tolerance
        if is_near_match and not any(map(is_number, cells)) and self.options.names is None:
            raise InputError(
                f"line {first_row - 1} has {len(cells)} names, {cells!s:.200}, but the rows have "
                f"{self.width} columns. Pass names=[...] for all {self.width}, or header=False to call them "
                "column0, column1 and so on."
            )
        return None

    def _select_header_comment(self, headers: dict[int, list[str]]) -> int:
        """Select the candidate with priority in the last contiguous block of comments."""
        start = last = max(headers)
        while self.lines.comments.get(start - 1):
            start -= 1
        candidates = {line: names for line, names in headers.items() if line >= start}
        if self.options.names is not None:
            return last
        for line in list(reversed(candidates))[:SAMPLE_ROW_COUNT]:
            if all(_has_priority(candidates[line], other) for other in candidates.values()):
                return line
        other_line = max(line for line, names in candidates.items() if names != candidates[last])
        raise InputError(
            f"the comments in lines {other_line} and {last} could both be the header: "
            f"{candidates[other_line]!s:.100} and {candidates[last]!s:.100}. "
            f"Pass header={other_line}, header={last} or names=[...]."
        )

    def _build_header_error(self, line: int, cells: list[str]) -> InputError:
        advice = ""
        if marker := re.match(r"%|//|!|@", "".join(cells)):
            advice = f" If it is a comment, pass comment={marker[0]!r}."
        elif (len(cells), self.width) == (1, 2):
            advice = " If the commas are decimal marks, pass decimal=','."
        return InputError(
            f"line {line} has {len(cells)} cells, {cells!s:.200}, which are neither a row of numbers nor a "
            f"name for each of the {self.width} columns. If it is the header, pass header={line} and "
            f"names=[...]; if it is a title, pass skip={line}; if it is a row, correct it.{advice}"
        )


def _has_priority(header: list[str], other: list[str]) -> bool:
    """Whether `other` equals `header`, or contains spaces while `header` has only identifiers."""
    has_identifiers = all(re.fullmatch(r"(?:[^\W\d]\S*)?", cell) for cell in header)
    return header == other or (has_identifiers and any(" " in cell for cell in other))
