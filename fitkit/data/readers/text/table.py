"""Conversion of the rows of a text table to numeric or text columns."""

import contextlib
from collections.abc import Generator, Iterable, Sequence
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from fitkit.data.readers.file_errors import Location, provide_local_file
from fitkit.data.readers.selection import (
    Columns,
    Request,
    complete_column_names,
    normalise_names,
    select_column_names,
)
from fitkit.data.readers.text.ambiguities import reject_ambiguities
from fitkit.data.readers.text.blocks import Block, ColumnTypes, parse_block
from fitkit.data.readers.text.boundaries import select_table
from fitkit.data.readers.text.cells import (
    NumberFormat,
    infer_decimal_mark,
    is_number,
    is_numeric_column,
)
from fitkit.data.readers.text.layout import find_layout
from fitkit.data.readers.text.lines import BLANK, SAMPLE_ROW_COUNT, Lines, Row, open_text, trim_cells
from fitkit.data.readers.text.options import TableOptions
from fitkit.data.readers.units import attach_unit, split_column_name
from fitkit.errors import InputError

#: A shorter table is parsed cell by cell, which is faster than the import of PyArrow.
_MIN_BLOCK_PARSER_LINES = SAMPLE_ROW_COUNT
#: The number of lines in the blocks into which a page with an irregular line is divided.
_BLOCK_LINES = 2000


def read_table(location: Location, request: Request, **table_options: Any) -> Generator[Columns]:
    """Read the requested columns from a text file, as floats or as strings."""
    options = TableOptions(**table_options)
    with provide_local_file(location) as path, open_text(path, options.encoding) as stream:
        yield from parse_table(stream, request, options)


def parse_table(stream: TextIO, request: Request, options: TableOptions) -> Generator[Columns]:
    lines = Lines(stream, options, is_paged=request.cut_columns is not None)
    select_table(lines, options)
    reader = _TableReader(lines, options)
    names = request.select_names(reader.names)
    size = request.get_chunk_size(len(lines), 8 * len(reader.names))  # text uses more memory than floats
    columns, start = reader.read_columns(names, reader.layout.start, size)
    names = list(columns)  # without the empty columns that result from trailing delimiters
    while start < len(lines):
        yield columns
        columns, start = reader.read_columns(names, start, size)
    del lines, reader  # frees the text before the columns are copied
    yield columns


class _TableReader:
    def __init__(self, lines: Lines, options: TableOptions) -> None:
        self.options, self.decimal, self.lines = options, options.decimal_mark, lines
        self.layout = layout = find_layout(self.lines, options)
        self.sample = self.lines.sample_rows(layout.delimiter, layout.start)
        if self.sample:
            reject_ambiguities(self.lines, layout, self.sample, options)
        explicit_names = layout.header if options.names is None else normalise_names(options.names)
        self.names = complete_column_names(explicit_names, layout.width)
        self.is_named = list(map(bool, explicit_names or [""] * layout.width))

    def read_columns(self, names: list[str], start: int, line_count: int) -> tuple[Columns, int]:
        """Read the rows that begin in `line_count` lines from `start`. Also return the next line."""
        self.line_range = range(start, min(start + line_count, len(self.lines)))
        requested = [self.names.index(name) for name in names]
        text_names = select_column_names(self.options.text, self.names) if self.options.text else []
        line_numbers, sample = self._transpose_rows(self.sample)
        numeric = [j for j in requested if self.names[j] not in text_names and is_numeric_column(sample[j])]
        self._update_decimal_mark(line_numbers, [sample[j] for j in numeric])
        # The type of a column without numbers in the sample is determined after all rows are read.
        undecided = [j for j in numeric if not any(map(is_number, sample[j]))]
        types = {j: float if j in numeric and j not in undecided else str for j in requested}
        columns = {}
        for j, values in self._parse_rows(types).items():
            if values.dtype != float and self.names[j] not in text_names:
                values = _convert_booleans(values)
            if (
                j in undecided
                and not self.is_named[j]
                and start == self.layout.start
                and (values == "").all()
            ):
                continue  # trailing delimiters produce this empty column
            if j in undecided and values.dtype != float and is_numeric_column(values[values != ""].tolist()):
                values = self._parse_rows({j: float})[j]
            values = self._finalise_numbers(values, j) if values.dtype == float else values
            unit = "".join(self.layout.units[j : j + 1]) or split_column_name(self.names[j])[1]
            columns[self.names[j]] = attach_unit(values, unit)
        return columns, self.next_line

    def _finalise_numbers(self, values: NDArray[Any], column: int) -> NDArray[Any]:
        for marker in self.options.missing:
            with contextlib.suppress(ValueError):  # missing=-999 also matches -999.0
                values[values == float(marker.replace(",", "."))] = np.nan
        # Integers above 2**53, such as event numbers and nanosecond times, are not exact as floats.
        if (
            max(-np.fmin.reduce(values, initial=0), np.fmax.reduce(values, initial=0)) >= 2**53
            and not np.isinf(values).any()
        ):
            with contextlib.suppress(ValueError):
                cells = zip(self._parse_rows({column: str})[column].tolist(), np.isnan(values), strict=True)
                return np.array([np.nan if is_missing else int(cell) for cell, is_missing in cells], object)
        return values

    def _parse_rows(self, types: ColumnTypes) -> Block:
        """Parse `line_range` in blocks, so that only one with an irregular line is parsed cell by cell."""
        blocks: list[Block] = [{j: np.empty(0, dtype) for j, dtype in types.items()}]
        start = irregular_stop = self.line_range.start
        # Only the parser of numbers rejects a repeated header.
        can_parse_blocks = float in types.values() and len(self.lines) >= _MIN_BLOCK_PARSER_LINES
        while start < self.line_range.stop:
            stop = (
                min(start + _BLOCK_LINES, irregular_stop) if start < irregular_stop else self.line_range.stop
            )
            data, stop = self.lines.get_block(start, stop)
            block = self._parse_block(data, stop - start, types) if can_parse_blocks else None
            if block is None and stop - start > _BLOCK_LINES:
                irregular_stop = stop
                continue
            if block is None:
                rows = list(self.lines.iterate_rows(self.layout.delimiter, start, stop))
                block = self._parse_block_by_cell(rows, types)
                stop = max([stop, *(row.next_line for row in rows)])
            blocks.append(block)
            start = stop
        self.next_line = start
        return {j: np.concatenate([block[j] for block in blocks]) for j in types}

    def _parse_block(self, data: bytes, line_count: int, types: ColumnTypes) -> Block | None:
        block = parse_block(data, line_count, types, self.layout, self.decimal, self.options.missing)
        if block and not all(np.isnan(block[j]).any() for j, dtype in types.items() if dtype is float):
            return block
        # A blank line is either rejected or read as a row of NaNs.
        texts = [line for line in data.decode().split("\n") if not BLANK.fullmatch(line)]
        if len(texts) == line_count:
            return block
        return self._parse_block("\n".join(texts).encode(), len(texts), types)

    def _parse_block_by_cell(self, rows: list[Row], types: ColumnTypes) -> Block:
        line_numbers, cells = self._transpose_rows(rows)
        self._update_decimal_mark(line_numbers, [cells[j] for j in types if types[j] is float])
        number_format = NumberFormat(self.decimal or ".", self.options.thousands)
        return {
            j: number_format.parse_column(cells[j], line_numbers, self.names[j])
            if dtype is float
            else np.array(cells[j], dtype=str)
            for j, dtype in types.items()
        }

    def _transpose_rows(self, rows: Iterable[Row]) -> tuple[list[int], list[Sequence[str]]]:
        """Return the line numbers of `rows`, and their cells grouped by column."""
        header, width, table = self.layout.header, self.layout.width, {}
        for line, _, cells in rows:
            if header and not any(header[len(cells) :]):  # only trailing delimiters are absent
                cells = cells + [""] * (width - len(cells))
            if (row := trim_cells(cells, width)) is None:
                raise InputError(
                    f"line {line} has {len(cells)} cells, {cells!s:.200}, but the table has {width} columns. "
                    "Correct the line, make it a comment, or drop lines at either end with skip= or footer=."
                )
            if row != header:  # concatenated files repeat the header
                table[line] = ["" if cell in self.options.missing else cell for cell in row]
        return list(table), list(zip(*table.values(), strict=True)) or [()] * width

    def _update_decimal_mark(self, line_numbers: list[int], columns: list[Sequence[str]]) -> None:
        self.decimal = self.decimal or infer_decimal_mark(columns, line_numbers, self.layout.delimiter)


def _convert_booleans(texts: NDArray[Any]) -> NDArray[Any]:
    """Return 1 and 0 if all `texts` are true or false in any case, and otherwise `texts`."""
    if not (len(texts) and all(text.lower() in ("true", "false") for text in texts)):
        return texts
    return np.array(np.strings.lower(texts) == "true", dtype=float)
