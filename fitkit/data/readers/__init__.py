"""Readers of columns from text tables and from ROOT, Parquet, Feather, ECSV, xlsx and NumPy files."""

import inspect
from collections.abc import Callable, Generator
from typing import Any

from fitkit.data.readers.file_errors import Location, get_suffix, is_directory
from fitkit.data.readers.selection import Columns, Request
from fitkit.errors import build_unknown_name_error
lazy from fitkit.data.readers.binary import read_ecsv, read_feather, read_numpy, read_parquet
lazy from fitkit.data.readers.root import read_tree
lazy from fitkit.data.readers.text.options import TableOptions
lazy from fitkit.data.readers.text.table import read_table
lazy from fitkit.data.readers.workbooks import read_workbook

type Reader = Callable[..., Generator[Columns]]


def _select_reader(location: Location) -> Reader:
    readers: dict[str, Reader] = {
        "root": read_tree,
        "parquet": read_parquet,
        "pq": read_parquet,
        "feather": read_feather,
        "arrow": read_feather,
        "ipc": read_feather,
        "ecsv": read_ecsv,
        "xlsx": read_workbook,
        "xlsm": read_workbook,
        "npy": read_numpy,
        "npz": read_numpy,
    }
    return read_parquet if is_directory(location) else readers.get(get_suffix(location), read_table)


def read_chunks(location: Location, request: Request, **options: Any) -> Generator[Columns]:
    """Yield one or more chunks of rows. A directory means Parquet, and an unknown suffix means text."""
    reader = _select_reader(location)
    parameters = list(inspect.signature(reader).parameters)[2:]
    if "table_options" in parameters:
        parameters[-1:] = inspect.signature(TableOptions).parameters
    for option in options.keys() - parameters:
        raise build_unknown_name_error(
            "option", option, "The reader", ["columns", "cut", "weights", *parameters]
        )
    return reader(location, request, **options)
