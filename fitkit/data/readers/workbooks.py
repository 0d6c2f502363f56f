"""Excel workbooks, through openpyxl. A sheet is laid out by the rules for text tables."""

import contextlib
import csv
import datetime
import io
import re
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any

from fitkit.data.readers.file_errors import Location, provide_local_file, translate_read_errors
from fitkit.data.readers.selection import Columns, Request
from fitkit.data.readers.text.cells import is_number
from fitkit.data.readers.text.options import TableOptions
from fitkit.data.readers.text.table import parse_table
from fitkit.errors import InputError, build_unknown_name_error, import_extra


def read_workbook(
    location: Location, request: Request, *, sheet: str | None = None, **table_options: Any
) -> Generator[Columns]:
    """Read `sheet`, or the only sheet with numbers. Line numbers in errors are the sheet's row numbers."""
    table_options["delimiter"] = "\t"
    options = TableOptions(**table_options)
    with provide_local_file(location) as path, translate_read_errors("an xlsx workbook"):
        sheets = _load_sheets(path, sheet, data_only=True)
        sheet = sheet or _select_sheet(sheets)
        rows = sheets[sheet]
        if any(cell.value is None for row in rows for cell in row):
            _reject_uncomputed_formulae(rows, _load_sheets(path, sheet, data_only=False)[sheet])
    decimal = options.decimal_mark or _find_text_decimal_mark(rows)
    texts = [[_format_cell(cell.value, decimal) for cell in row] for row in rows]
    filled_columns = sorted({index for row in texts for index, text in enumerate(row) if text})
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter="\t", lineterminator="\n")
    writer.writerows(
        [row[j] if j < len(row) else "" for j in filled_columns] if any(row) else [] for row in texts
    )
    stream.seek(0)
    yield from parse_table(stream, request, options)


def _load_sheets(path: Path, sheet: str | None, *, data_only: bool) -> dict[str, list[Any]]:
    """Return the rows of cells of `sheet`, or of all sheets."""
    openpyxl = import_extra("openpyxl", "Reading xlsx files")
    with (
        warnings.catch_warnings(action="ignore", category=UserWarning),  # unsupported styles and extensions
        path.open("rb") as file,
        contextlib.closing(openpyxl.load_workbook(file, read_only=True, data_only=data_only)) as workbook,
    ):
        sheets = {worksheet.title: worksheet for worksheet in workbook.worksheets}
        if sheet is not None and sheet not in sheets:
            raise build_unknown_name_error("sheet", sheet, "The workbook", sheets)
        for worksheet in sheets.values():
            worksheet.reset_dimensions()  # some programs write dimensions that omit cells
        return {name: list(worksheet.rows) for name, worksheet in sheets.items() if sheet in (None, name)}


def _select_sheet(sheets: dict[str, list[Any]]) -> str:
    names = [
        name
        for name, rows in sheets.items()
        if any(is_number(str(cell.value)) for row in rows for cell in row)
    ]
    if len(names) > 1:
        raise InputError(f"The workbook has several tables. Choose one with sheet=, from {names!s:.500}.")
    return next(iter(names or sheets))


def _reject_uncomputed_formulae(value_rows: list[Any], formula_rows: list[Any]) -> None:
    for values, formulae in zip(value_rows, formula_rows, strict=True):
        for cell, formula in zip(values, formulae, strict=True):
            if formula.data_type == "f" and cell.value is None and cell.data_type == "n":
                raise InputError(
                    f"Cell {formula.coordinate} has the formula {formula.value!r:.60} but no stored result. "
                    "Open and save the workbook in a spreadsheet program."
                )


def _find_text_decimal_mark(rows: list[Any]) -> str:
    """Return "," if a number that is stored as text has a decimal comma, and otherwise "."."""
    texts = (cell.value.strip() for row in rows for cell in row if isinstance(cell.value, str))
    has_comma = any(
        "," in text and is_number(text) and len(digits := text.rpartition(",")[2]) != 3 and "." not in digits
        for text in texts
    )
    return "," if has_comma else "."


def _format_cell(value: Any, decimal: str) -> str:
    if isinstance(value, float):  # the exponent distinguishes 1.234 from a number with a thousands separator
        return re.sub(r"\.\d{3}$", r"\g<0>e0", repr(value)).replace(".", decimal)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return "" if value is None else " ".join(str(value).split())
