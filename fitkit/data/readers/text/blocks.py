"""Parsing of a block of regular rows by PyArrow, which is about 30 times faster than parsing each cell."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow as arrow
lazy import pyarrow.csv as arrow_csv

from fitkit.data.readers.text.cells import MISSING_CELLS
from fitkit.data.readers.text.layout import Layout

#: For each column to read, by index: `float` for numbers, or `str` for cells without surrounding spaces.
type ColumnTypes = Mapping[int, type]
type Block = dict[int, NDArray[Any]]

#: Stands for a decimal mark that is still unknown, so that a number with any mark is rejected.
_NO_DECIMAL_MARK = "\x01"
#: The rare dashes are left to the cell parser, since every negative number would be compared with them.
_NULL_VALUES = {form for c in MISSING_CELLS - {"-", "--"} for form in (c, c.upper(), c.title())}


def parse_block(
    data: bytes,
    row_count: int,
    types: ColumnTypes,
    layout: Layout,
    decimal: str | None,
    missing: Iterable[str],
) -> Block | None:
    """Parse the `row_count` lines of `data`, or return None unless each is one regular row."""
    if b'"' in data and np.count_nonzero(np.frombuffer(data, np.uint8) == ord('"')) % 2:
        return None  # PyArrow accepts a quote that is not closed
    names, text_type = list(map(str, range(layout.width))), arrow.dictionary(arrow.int32(), arrow.string())
    column_types = {names[j]: arrow.float64() if dtype is float else text_type for j, dtype in types.items()}
    try:
        table = arrow_csv.read_csv(
            arrow.py_buffer(data if layout.delimiter else _collapse_whitespace(data)),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            arrow_csv.ParseOptions(delimiter=layout.delimiter or " "),
            arrow_csv.ConvertOptions(
                column_types=column_types,
                include_columns=list(column_types),
                null_values=[*_NULL_VALUES, *missing],
                decimal_point=decimal or _NO_DECIMAL_MARK,
            ),
        )
    except ValueError:
        return None
    if table.num_rows != row_count:  # a line is empty, or a quoted cell contains a line break
        return None
    block = {}
    for (j, dtype), column in zip(types.items(), table.combine_chunks().columns, strict=True):
        values = column.chunk(0)
        if dtype is float:
            block[j] = _convert_numbers(values, np.float64)
            continue
        cells = [cell.strip() for cell in values.dictionary.to_pylist()]
        if any(cell.startswith('"') for cell in cells):  # PyArrow retains quotes that follow a space
            return None
        cells = ["" if cell in missing else cell for cell in cells]
        block[j] = np.array(cells, str)[_convert_numbers(values.indices, np.int32)]
    return block


def _convert_numbers(array: Any, dtype: type) -> NDArray[Any]:
    """Return the values of an Arrow array, with NaN for nulls. Its own `to_numpy` would import pandas."""
    validity, data = array.buffers()
    values: NDArray[Any] = np.frombuffer(data, dtype, len(array))
    if not array.null_count:
        return values
    is_valid = np.unpackbits(np.frombuffer(validity, np.uint8), count=len(array), bitorder="little")
    return np.where(is_valid, values, np.nan)


def _collapse_whitespace(data: bytes) -> Any:
    """Replace each run of spaces and tabs between unquoted cells by one space, and remove the other runs."""
    codes = np.frombuffer(data.replace(b"\t", b" "), np.uint8)
    is_space, is_newline = codes == ord(" "), codes == ord("\n")
    if b'"' in data:
        is_space &= ~np.logical_xor.accumulate(codes == ord('"'))
    is_redundant = is_space & np.append(True, (is_space | is_newline)[:-1])
    collapsed = codes[~is_redundant] if is_redundant.any() else codes
    has_trailing_space = (is_space & np.append(is_newline[1:], True)).any()
    return collapsed.tobytes().replace(b" \n", b"\n").removesuffix(b" ") if has_trailing_space else collapsed
