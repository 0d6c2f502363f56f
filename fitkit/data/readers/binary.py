"""NumPy, Parquet, Feather and ECSV files."""

import contextlib
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np
lazy import pyarrow as arrow
lazy import pyarrow.dataset as datasets
lazy import pyarrow.parquet as parquet

from fitkit.data.readers.file_errors import (
    Location,
    open_file_system,
    provide_local_file,
    translate_read_errors,
)
from fitkit.data.readers.selection import Columns, Request, complete_column_names
from fitkit.data.readers.units import attach_unit, get_field_unit
from fitkit.errors import InputError, import_extra


def read_numpy(location: Location, request: Request, *, names: Any = None) -> Generator[Columns]:
    """Read the arrays of an `.npz` file, the fields of a structured array, or the columns of a matrix.

    `names` names the columns of a matrix. Pickled objects are rejected, because loading them executes code.
    """
    with provide_local_file(location) as path:
        with translate_read_errors("a NumPy file without pickled objects"), path.open("rb") as file:
            is_mapped = request.cut_columns is not None and file.read(2) != b"PK"
            file.seek(0)
            content = np.load(path if is_mapped else file, "r" if is_mapped else None, allow_pickle=False)
            if isinstance(content, np.ndarray) and not content.dtype.names:
                content = _split_matrix(content, names)
            elif names is not None:
                raise InputError(f"The columns already have names. Remove names={names!r:.100}.")
            available = list(content.dtype.names or () if isinstance(content, np.ndarray) else content)
            columns = {name: content[name] for name in request.select_names(available)}
        if request.cut_columns is None or len({array.shape[:1] or None for array in columns.values()}) > 1:
            yield columns
            return
        for rows in request.split_rows(max(array.size for array in columns.values()), len(columns)):
            yield {name: array[rows] if array.ndim else array for name, array in columns.items()}


def _split_matrix(array: Any, names: Any) -> Columns:
    if array.ndim not in (1, 2):
        raise InputError(f"The array has shape {array.shape}, but a table needs one or two dimensions.")
    table = np.atleast_2d(array.T)
    columns = dict(zip(complete_column_names(names, len(table)), table, strict=True))
    if len(columns) < len(table):
        raise InputError(f"names= must have different names, but got {names!r:.200}.")
    return columns


def read_parquet(location: Location, request: Request) -> Generator[Columns]:
    """Read a file, or the files of a directory, whose subdirectories key=value are further columns."""
    file_system, path = (None, str(location)) if isinstance(location, Path) else open_file_system(location)
    is_directory = Path(path).is_dir() if file_system is None else file_system.isdir(path)
    with translate_read_errors("a directory of Parquet files" if is_directory else "a Parquet file"):
        for file_path, constants in _list_partitions(path, file_system) if is_directory else [(path, {})]:
            options = {"filesystem": file_system, "page_checksum_verification": True}
            if request.cut_columns is not None:
                options |= {"pre_buffer": False, "buffer_size": 2**18}
            with parquet.ParquetFile(file_path, **options) as file:
                schema, row_count = file.schema_arrow, file.metadata.num_rows
                if b"table_meta_yaml" in (schema.metadata or {}):  # it describes astropy's units and masks
                    with (file_system.open if file_system else open)(file_path, "rb") as stream:
                        yield _read_astropy_table(stream, "parquet", request, constants)
                    continue
                constants = {name: value for name, value in constants.items() if name not in schema.names}
                names = _select_fields(request, schema, list(constants))
                stored_names = [name for name in names if name not in constants]
                size = request.get_chunk_size(row_count, len(names))
                batches = file.iter_batches(size, columns=stored_names) if size < row_count else None
                for batch in batches or [file.read(stored_names)]:
                    yield {
                        n: np.full(len(batch), constants[n]) if n in constants else _get_column(batch, n)
                        for n in names
                    }


def _get_column(batch: Any, name: str) -> Any:
    return attach_unit(batch[name], get_field_unit(batch.schema.field(name)))


def _list_partitions(directory: str, file_system: Any) -> list[tuple[str, dict[str, Any]]]:
    """Return each file of a Parquet directory, with the values of its partition keys."""
    dataset = datasets.dataset(directory, format="parquet", partitioning="hive", filesystem=file_system)
    if not dataset.files:
        raise InputError(
            "The directory holds no Parquet file. For other files, pass a pattern such as '*.csv'."
        )
    return [
        (part.path, datasets.get_partition_keys(part.partition_expression))
        for part in dataset.get_fragments()
    ]


def _select_fields(request: Request, schema: Any, extra_names: list[str]) -> list[str]:
    scalar_names = [field.name for field in schema if not field.type.num_fields]
    return request.select_names([*schema.names, *extra_names], [*scalar_names, *extra_names])


def read_feather(location: Location, request: Request) -> Generator[Columns]:
    """Read a Feather file, which is Arrow's IPC file format. Each of its record batches is a chunk."""
    with (
        provide_local_file(location) as path,
        translate_read_errors("a Feather file"),
        contextlib.closing(arrow.OSFile(str(path))) as file,
    ):
        schema = arrow.ipc.open_file(file).schema
        names = _select_fields(request, schema, [])
        options = arrow.ipc.IpcReadOptions(included_fields=[schema.names.index(name) for name in names])
        reader = arrow.ipc.open_file(file, options=options)
        batch_count = 0 if request.cut_columns is None else reader.num_record_batches
        for batch in map(reader.get_batch, range(batch_count)) if batch_count else [reader.read_all()]:
            yield {name: _get_column(batch, name) for name in names}


def read_ecsv(location: Location, request: Request) -> Generator[Columns]:
    """Read astropy's ECSV format with the units in its header."""
    with provide_local_file(location) as path, translate_read_errors("an ECSV file"):
        columns = _read_astropy_table(path, "ascii.ecsv", request, {})
    yield columns


def _read_astropy_table(source: Any, file_format: str, request: Request, constants: Columns) -> Columns:
    """Read a table and add the columns `constants`. Missing values become NaN or empty text."""
    table = import_extra("astropy.table", "Reading a table of astropy").Table.read(source, format=file_format)
    table.update(
        {name: np.full(len(table), x) for name, x in constants.items() if name not in table.colnames}
    )
    scalar_names = [name for name in table.colnames if table[name].ndim == 1]
    columns = {name: table[name] for name in request.select_names(table.colnames, scalar_names)}
    for name, column in columns.items():
        if np.ma.is_masked(column):
            columns[name] = (
                column.filled("") if column.dtype.kind == "U" else column.astype(float).filled(np.nan)
            )
    return columns
