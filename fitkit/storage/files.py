"""`save` and `load`: the JSON document that contains the entries, its limits, and atomic writing."""

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from fitkit.data.atomic_files import write_file_atomically
from fitkit.data.readers.file_errors import validate_path
from fitkit.errors import InputError, build_unknown_name_error
from fitkit.estimates import Estimate
from fitkit.estimates.formatting import Tabular, describe_object
from fitkit.pdfs import PDF
from fitkit.storage.codec import MAX_VALUE_DEPTH
from fitkit.storage.reader import Reader, reject_unreduced_formulae
from fitkit.storage.writer import Writer
from fitkit.version import __version__

FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**31
_DATA_FILE_SUFFIXES = (".root", ".parquet", ".pq", ".npy", ".npz", ".csv", ".tsv")


class SavedObjects(Tabular, dict[str, Any]):
    """The result of `load`: a dictionary of objects by name, which prints as a table of its contents.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.SavedObjects(run=7)
    name  content
    -------------
    run         7
    """

    def __missing__(self, name: str) -> NoReturn:
        raise build_unknown_name_error("object", name, "The file", self)

    def _format_table(self) -> tuple[list[str], list[list[str]]]:
        return ["name", "content"], [[name, describe_object(item)] for name, item in self.items()]


def save(path: str | os.PathLike[str], /, *, custom: Sequence[Any] = (), **objects: Any) -> None:
    """Write models, data, costs, results and estimates to one JSON file.

    Shared references are preserved. A file that `save` wrote is replaced atomically, once the new one is
    complete. Any other existing file is left unchanged.

    Parameters
    ----------
    path : str or path-like
    custom : sequence, optional
        User-defined PDF classes and functions. Only their names are saved, so `load` needs the same list.
    **objects
        The objects by name. Lists, dictionaries, numbers, strings and arrays are also supported.

    Raises
    ------
    InputError
        If an object cannot be saved or decoded again, or `path` holds another file. Nothing is then written.

    Examples
    --------
    >>> import os, tempfile, fitkit as fk
    >>> x, mean = fk.Observable("x", 0, 10), fk.Parameter("mean", 5.0)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     fk.save(os.path.join(directory, "fit.json"), model=fk.Gaussian(x, mean, 1), mean=mean)
    ...     saved = fk.load(os.path.join(directory, "fit.json"))
    >>> saved["model"].mean is saved["mean"]
    True
    """
    if not isinstance(path, str | os.PathLike) or not objects:
        raise InputError(
            f"fk.save needs a path and keyword arguments, but got path={path!r:.60} and {len(objects)} "
            'objects. Write fk.save("fit.json", result=result).'
        )
    if Path(path).suffix.lower() in _DATA_FILE_SUFFIXES:
        raise InputError(
            f"fk.save writes JSON, but {str(path)!r} has the suffix of a data file. "
            "Nothing was written. Pass a path that ends in .json."
        )
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if target.is_file() and not _is_replaceable(target):
        raise InputError(
            f"{str(path)!r} exists and was not written by fk.save, so nothing was written. Choose another "
            "path, or delete that file."
        )
    custom_code = _index_custom_code(custom)
    writer, encoded_objects = Writer(custom_code), {}
    for name, item in objects.items():
        try:
            encoded_objects[name] = writer.encode_value(item)
        except InputError as error:
            advice = f" For only the values and covariance, save {name}.select({name}.names)."
            raise InputError(
                f"Cannot save {name!r}, so nothing was written. It contains {error}"
                + (advice if isinstance(item, Estimate) else "")
            ) from None
    encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode
    entries = writer.collect_entries()
    _verify_entries(entries, custom_code)
    chunks = [f'{{"format": "fitkit", "version": {FORMAT_VERSION}, "written_by": "fitkit {__version__}",\n']
    chunks += [f'"objects": {encode(encoded_objects)},\n"entries": [']
    for index, entry in enumerate(entries):
        chunks += [",\n" if index else "\n", encode(entry)]
        entry.clear()  # frees the encoded copy of a large array
    chunks += ["\n]}\n"]
    _validate_file_size(path, sum(map(len, chunks)))
    write_file_atomically(target, (chunk.encode("ascii") for chunk in chunks))


def load(path: str | os.PathLike[str], *, custom: Sequence[Any] = ()) -> SavedObjects:
    """Read the objects in a file that `save` wrote. No code from the file is executed.

    Parameters
    ----------
    path : str or path-like
    custom : sequence, optional
        The user-defined PDF classes and functions with which the file was saved.

    Returns
    -------
    SavedObjects
        A dictionary by name. Its parameters are new objects, shared among the objects of this call.

    Raises
    ------
    InputError
        If the file is damaged, exceeds a limit or has a newer format version.

    Examples
    --------
    >>> import os, tempfile, fitkit as fk
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     fk.save(os.path.join(directory, "run.json"), data=fk.Dataset({"x": [1, 2]}))
    ...     fk.load(os.path.join(directory, "run.json"))["data"]["x"]
    array([1., 2.])
    """
    reader, file = Reader(_index_custom_code(custom)), validate_path(path)
    _validate_file_size(path, file.stat().st_size)
    try:
        document = _read_document(file)
        entries = document["entries"][::-1]
        del document["entries"]
        while entries:  # pop frees each entry's JSON once it is decoded
            reader.decode_entry(entries.pop())
        return SavedObjects({k: _decode_named_object(reader, k, v) for k, v in document["objects"].items()})
    except InputError as error:
        raise InputError(f"{path}: {error}") from error.__cause__


def _is_replaceable(file: Path) -> bool:
    """Whether `file` is empty, or was written by `save`, even if it has been truncated or reformatted."""
    with file.open("rb") as stream:
        head = stream.read(64)
    if not head or head.startswith(b'{"format": "fitkit",'):
        return True
    with contextlib.suppress(InputError):
        is_json = head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
        return is_json and file.stat().st_size <= MAX_FILE_BYTES and bool(_read_document(file))
    return False


def _verify_entries(entries: list[dict[str, Any]], custom: dict[str, Any]) -> None:
    """Decode `entries` before writing, so that a failure is reported while the objects still exist."""
    reader = Reader(custom)
    for entry in entries:
        try:
            reader.decode_entry(entry)
        except InputError as error:
            entry_name = " ".join(repr(entry[key]) for key in ("type", "name") if key in entry)
            raise InputError(
                f"Cannot save the {entry_name}, so nothing was written. Decoding its entry "
                f"failed: {error.__cause__ or error}"
            ) from error


def _decode_named_object(reader: Reader, name: str, encoded: Any) -> Any:
    try:
        item = reader.decode_value(encoded)
        reject_unreduced_formulae(item)
        return item
    except (InputError, TypeError) as error:
        raise InputError(f"The file is damaged in the object {name!r:.60}: {error}. Save it again.") from None


def _read_document(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        content = stream.read(file.stat().st_size or 2**26)  # a pipe has no size
    try:
        document = json.loads(content, object_pairs_hook=_reject_duplicate_keys)
    except RecursionError:
        raise InputError(
            f"The file is nested more than {MAX_VALUE_DEPTH} deep, so fk.save did not write it."
        ) from None
    except ValueError as error:
        raise InputError(
            f"The file is damaged, truncated or not JSON ({error!s:.200}). fk.load reads files from fk.save; "
            "for tables and ROOT files use fk.Dataset.read."
        ) from None
    if not isinstance(document, dict) or document.get("format") != "fitkit":
        raise InputError('This JSON file was not written by fk.save: it lacks "format": "fitkit".')
    version = document.get("version")
    if type(version) is int and version > FORMAT_VERSION:
        raise InputError(
            f"The file has the newer format version {version}, but this fitkit reads up to version "
            f"{FORMAT_VERSION}. Install a newer fitkit."
        )
    is_complete = isinstance(document.get("objects"), dict) and isinstance(document.get("entries"), list)
    if type(version) is not int or version < 1 or not is_complete:
        raise InputError('The file is damaged: it needs a "version", "objects" and "entries". Save it again.')
    return document


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise ValueError(f"a key is repeated among {[key for key, _ in pairs]}")
    return mapping


def _validate_file_size(path: Any, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{path}: {size:,} bytes are over the limit of {MAX_FILE_BYTES:,} for a saved file. Store large "
            "data in a ROOT or Parquet file, and save the model and result.select(result.names) here."
        )


def _index_custom_code(custom: Sequence[Any]) -> dict[str, Any]:
    code_by_name: dict[str, Any] = {}
    for item in custom if isinstance(custom, list | tuple) else [custom]:
        name = getattr(item, "__name__", "<none>")
        is_code = issubclass(item, PDF) if isinstance(item, type) else callable(item)
        if not is_code or name.startswith("<") or code_by_name.setdefault(name, item) is not item:
            raise InputError(
                "custom= must list PDF classes and named functions with unique names, but got "
                f"{item!r:.60}. To save an object, use a keyword other than custom."
            )
    return code_by_name
