"""A lazily loaded mapping of the objects in a file."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from fitkit.data.dataset import Dataset
from fitkit.data.histogram import Histogram
from fitkit.data.points import Points
from fitkit.errors import InputError, build_unknown_name_error
from fitkit.estimates.formatting import format_html_table, format_text_table
lazy from fitkit.data.readers.file_errors import (
    get_file_name,
    get_suffix,
    is_url,
    prefix_errors_with_path,
    validate_path,
)
lazy from fitkit.data.readers.root import list_root_objects


class FileContents(Mapping[str, Dataset | Histogram | Points]):
    """A mapping of the datasets, histograms and points in a file. Its `repr` lists them.

    The objects of a ROOT file are keyed by their paths, and are read on first access.
    Any other file is read immediately as one dataset, keyed by the file name without suffixes.

    Parameters
    ----------
    path : str or path-like
    **options
        The options of `Dataset.read`, for files other than ROOT files.

    Examples
    --------
    >>> import pathlib, tempfile, fitkit as fk
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "muons.csv")
    ...     _ = path.write_text("pt\\n20\\n35\\n")
    ...     fk.FileContents(path)["muons"]["pt"]
    array([20., 35.])
    """

    #: A short description of each object, including ROOT objects of unsupported classes.
    descriptions: dict[str, str]

    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        self.path = str(path) if is_url(path) else os.path.abspath(validate_path(path))
        self._loaded: dict[str, Dataset | Histogram | Points] = {}
        if get_suffix(self.path) != "root":
            name = get_file_name(self.path).lstrip(".").partition(".")[0]
            data = self._loaded[name] = Dataset.read(path, **options)
            self._kinds = {name: "tree"}
            self.descriptions = {name: f"table of {len(data)} rows and {len(data.names)} columns"}
            return
        with prefix_errors_with_path(path) as file:
            if options:
                raise InputError(f"The options {list(options)} apply to one tree. Pass them to Dataset.read.")
            objects = list_root_objects(file)
        self._kinds = {name: kind for name, (kind, _) in objects.items() if kind}
        self.descriptions = {name: description for name, (_, description) in objects.items()}

    def __getitem__(self, name: str) -> Dataset | Histogram | Points:
        if name not in self._kinds:
            raise build_unknown_name_error("dataset, histogram or graph", name, self.path, self._kinds)
        if name not in self._loaded:
            if self._kinds[name] == "tree":
                self._loaded[name] = Dataset.read(self.path, tree=name)
            else:
                read = Points.read if self._kinds[name] == "graph" else Histogram.read
                self._loaded[name] = read(self.path, name)
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._kinds

    def __iter__(self) -> Iterator[str]:
        return iter(self._kinds)

    def __len__(self) -> int:
        return len(self._kinds)

    def __repr__(self) -> str:
        return format_text_table(["name", "content"], list(self.descriptions.items()))

    def _repr_html_(self) -> str:
        return format_html_table(["name", "content"], list(self.descriptions.items()), [self.path])

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)
