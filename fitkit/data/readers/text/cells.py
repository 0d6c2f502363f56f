"""Classification of the cells of a text table, and parsing of numbers."""

import functools
import math
import re
from collections.abc import Sequence

import numpy as np

from fitkit.errors import InputError
from fitkit.graph import Array

#: Lower-case strings that denote a missing value. They are parsed as NaN, which a fit rejects.
MISSING_CELLS = frozenset({"", "-", "--", "na", "n/a", "#n/a", "<na>", "null", "none"})

_SPACES = " '’\u00a0\u202f\u2009"
_EXPONENT = r"(?:[eEdD][-+−]?\d+)?"
#: C's printf may append a payload to a NaN, as in -nan(ind) on Windows.
_NAN = r"(?i:nan)(?:\(\w*\))?"
_SPECIAL = rf"(?:{_NAN}|(?i:inf|infinity))"
_MARK_ADVICE = "the inferred decimal mark is {!r}. Correct the cell, or pass decimal= or thousands="
_TEXT_ADVICE = (
    "the column holds numbers. Correct the cell, list it in missing=, keep the column as text with text=, "
    "or drop trailing lines with footer="
)


def _build_regex(mark: str, group: str) -> str:
    """Build the pattern of a number with the decimal `mark` and a thousands separator from `group`."""
    integer_part = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+)"
    return rf"[-+−]?(?:(?:{integer_part}(?:[{mark}]\d*)?|[{mark}]\d+){_EXPONENT}|{_SPECIAL})"


_ANY_NUMBER = re.compile(
    rf"(?a)(?!\d+,$)(?:{_build_regex('.', ',' + _SPACES)}|{_build_regex(',', '.' + _SPACES)})"
)
_SIGNED_NAN = re.compile(rf"[-+−]?{_NAN}", re.ASCII)
_AMBIGUOUS_NUMBER = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")


@functools.lru_cache(maxsize=4096)  # each step of the layout inference classifies the same cells
def is_number(cell: str) -> bool:
    """Whether `cell` is a number with any supported decimal mark and thousands separator."""
    return _ANY_NUMBER.fullmatch(cell) is not None


def is_text(cell: str) -> bool:
    return not is_number(cell) and cell.lower() not in MISSING_CELLS


def is_numeric_column(cells: Sequence[str]) -> bool:
    """Whether `cells` has at least as many numbers as text cells. An empty column is numeric."""
    non_numbers = [cell for cell in cells if not is_number(cell)]
    return len(cells) - len(non_numbers) >= sum(map(is_text, non_numbers))


def infer_decimal_mark(columns: list[Sequence[str]], lines: list[int], delimiter: str | None) -> str | None:
    """Infer the decimal mark of numeric `columns`, or return None if no cell has one.

    An ambiguous cell such as 1,234 decides only if its mark is conventional for `delimiter`: either mark
    between semicolons in a column without integers, and otherwise a point.
    """
    ambiguous_cells: list[tuple[int, str, bool]] = []
    for cells in columns:
        has_integers = any(cell.lstrip("+-").isdigit() for cell in cells)
        for line, cell in zip(lines, cells, strict=True):
            marks = [character for character in cell if character in ".,"]
            if _AMBIGUOUS_NUMBER.fullmatch(cell):
                is_conventional = not has_integers if delimiter == ";" else marks == ["."]
                ambiguous_cells.append((line, cell, is_conventional))
            elif marks and marks.count(marks[-1]) == 1 and is_number(cell):
                return marks[-1]
    for line, cell, is_conventional in ambiguous_cells:
        if not is_conventional:
            raise InputError(
                f"line {line}: in {cell!r}, the {cell[-4]!r} may be a decimal mark or a thousands separator. "
                f"Pass decimal={cell[-4]!r} or thousands={cell[-4]!r}."
            )
    return ambiguous_cells[0][1][-4] if ambiguous_cells else None


class NumberFormat:
    """A parser for the numbers of one file, which all have the same decimal mark."""

    def __init__(self, decimal: str, thousands: str | None) -> None:
        self._decimal, self._other_mark = decimal, "." if decimal == "," else ","
        self._thousands = thousands
        groups = self._other_mark + _SPACES + (thousands or "")
        self._number_regex = re.compile(_build_regex(decimal, re.escape(groups)), re.ASCII)
        self._mapping = str.maketrans({**dict.fromkeys(groups), decimal: ".", "−": "-", "d": "e", "D": "e"})

    def parse_cell(self, cell: str) -> float:
        """Parse `cell`, returning NaN if it is missing. Raise `ValueError` if it is not a number."""
        if self._other_mark not in cell and "_" not in cell:
            try:
                return float(cell.replace(",", "."))
            except ValueError:
                pass
        if cell.lower() in MISSING_CELLS or _SIGNED_NAN.fullmatch(cell):
            return math.nan
        # Without thousands=, a cell such as 1,234 among decimal points may be a typo, so it is rejected.
        is_ambiguous = self._thousands != self._other_mark and _AMBIGUOUS_NUMBER.fullmatch(cell)
        if not self._number_regex.fullmatch(cell) or (is_ambiguous and self._other_mark in cell):
            raise ValueError(cell)
        return float(cell.translate(self._mapping))

    def parse_column(self, cells: Sequence[str], line_numbers: Sequence[int], name: str) -> Array:
        """Parse all `cells`, or raise an `InputError` that names the line."""
        values = []
        for line, cell in zip(line_numbers, cells, strict=True):
            try:
                values.append(self.parse_cell(cell))
            except ValueError:
                advice = _MARK_ADVICE.format(self._decimal) if is_number(cell) else _TEXT_ADVICE
                message = f"line {line}: cannot read {cell!r:.60} in column {name!r}, since {advice}."
                raise InputError(message) from None
        return np.array(values)
