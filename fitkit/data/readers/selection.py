"""Selection and naming of the columns to read from a file."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from fitkit.errors import InputError, build_unknown_name_error
from fitkit.graph.parameter import get_name

type Columns = dict[str, Any]


#: The number of values in a chunk of a file to which a cut is applied.
CHUNK_VALUE_COUNT = 2**20


class Request(NamedTuple):
    """The columns to read from a file."""

    #: None for all columns that have one value per row.
    columns: list[str] | None = None
    #: The columns of the cut, or None without a cut. Only with a cut is a file read in several chunks.
    cut_columns: list[str] | None = None

    def select_names(self, available: Sequence[str], scalar_names: Sequence[str] | None = None) -> list[str]:
        """Return the names to read. `scalar_names` is the default, if that differs from `available`."""
        default_names = available if scalar_names is None else scalar_names
        names = default_names if self.columns is None else self.columns
        return select_column_names([*names, *(self.cut_columns or ())], available)

    def get_chunk_size(self, row_count: int, column_count: int) -> int:
        """Return the number of rows in a chunk."""
        return (
            max(row_count, 1) if self.cut_columns is None else max(CHUNK_VALUE_COUNT // column_count, 2**14)
        )

    def split_rows(self, row_count: int, column_count: int, min_size: int = 1) -> list[slice]:
        """Return the rows of each chunk, of which there is at least one."""
        size = max(self.get_chunk_size(row_count, column_count), min_size)
        return [slice(start, start + size) for start in range(0, max(row_count, 1), size)]


def normalise_names(names: Any) -> list[str]:
    """Convert one name or observable, or a collection of them, to a list of names."""
    is_collection = isinstance(names, Collection) and not isinstance(names, str)
    return [str(get_name(name)).strip() for name in (names if is_collection else [names])]


def select_column_names(columns: Any, available: Sequence[str]) -> list[str]:
    """Return the names in `columns` (all for None), each of which must occur once in `available`."""
    requested = list(available) if columns is None else normalise_names(columns)
    counts = Counter(available)
    for name in requested:
        if name not in counts:
            raise build_unknown_name_error("column", name, "The file", available)
        if counts[name] > 1:
            raise InputError(f"{counts[name]} columns are called {name!r}. Rename or exclude them.")
    if not requested:
        raise InputError("There is no column to read: the file has none, or columns= is empty.")
    return list(dict.fromkeys(requested))


def complete_column_names(names: Any, column_count: int) -> list[str]:
    """Return `column_count` names, with column0, column1, ... for those that `names` does not supply."""
    name_list = [""] * column_count if names is None else normalise_names(names)
    if len(name_list) != column_count:
        raise InputError(f"names= needs one name for each of {column_count} columns, but got {name_list}.")
    return [name or f"column{index}" for index, name in enumerate(name_list)]
