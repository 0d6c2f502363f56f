"""Paths, URLs and patterns of files, and errors that name the file."""

import contextlib
import errno
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from io import IOBase
from pathlib import Path, PurePosixPath
from typing import Any
lazy import glob
lazy import tempfile

from fitkit.errors import InputError, import_extra

#: A local file or directory, or a URL.
type Location = Path | str


def validate_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be the path of one file, as a str or a Path, not {path!r:.60}.")
    return Path(os.path.expanduser(path))  # Path.expanduser raises for a name such as "~old.csv"


def is_url(path: Any) -> bool:
    return isinstance(path, str) and re.match(r"(?:\w+::)*[A-Za-z][\w+.-]+://", path) is not None


def get_file_name(path: Any) -> str:
    """Return the last component of a path or URL, without a query."""
    return PurePosixPath(path.partition("?")[0]).name if is_url(path) else validate_path(path).name


def get_suffix(path: Any) -> str:
    """Return the suffix in lower case and without its dot. A copy number, as in a.root.1, is ignored."""
    return PurePosixPath(re.sub(r"(?:\.\d+)+$", "", get_file_name(path))).suffix[1:].lower()


def open_file_system(url: str) -> tuple[Any, str]:
    """Return the fsspec file system of `url`, and the path in it."""
    try:
        file_system, path = import_extra("fsspec", "Reading a URL").url_to_fs(url)
    except ValueError as error:
        raise InputError(f"Cannot open the URL ({error!s:.200}). Check its scheme.") from None
    return file_system, path


def is_directory(location: Location) -> bool:
    """A URL is tested only if it has no suffix. HTTP has no directories, so it needs a trailing slash."""
    if isinstance(location, Path):
        return location.is_dir()
    if location.endswith("/") or get_suffix(location) or re.search("https?://", location):
        return location.endswith("/")
    file_system, path = open_file_system(location)
    return bool(file_system.isdir(path))


def expand_paths(paths: Any) -> list[Any]:
    """List the files of a path, a URL or a pattern, or of a collection of them. Matches are sorted by name.

    A pattern omits the files that are listed explicitly or that an earlier pattern has matched.
    """
    is_collection = isinstance(paths, Iterable) and not isinstance(paths, str | bytes | Mapping | IOBase)
    items = (
        [paths] if not is_collection else sorted(paths) if isinstance(paths, Iterator | Set) else list(paths)
    )
    if not items:
        raise InputError("path is an empty list. Pass at least one file.")
    files, listed = [], {_resolve_path(item) for item in items}
    for item in items:
        if not _is_pattern(item):
            files.append(item)
            continue
        matches = {_resolve_path(match): match for match in _find_matches(item)}
        files += [match for key, match in matches.items() if key not in listed]
        listed |= matches.keys()
    return files


def _resolve_path(path: Any) -> str:
    return str(path) if is_url(path) else os.path.realpath(validate_path(path))


def _is_pattern(path: Any) -> bool:
    if is_url(path):
        return "*" in path.partition("?")[0]
    return bool(re.search(r"[*?[]", str(validate_path(path)))) and not os.path.lexists(validate_path(path))


def _find_matches(pattern: Any) -> list[str]:
    if is_url(pattern):
        file_system, remote_pattern = open_file_system(pattern)
        matches = [file_system.unstrip_protocol(match) for match in file_system.glob(remote_pattern)]
    else:
        matches = glob.glob(str(validate_path(pattern)), recursive=True)
    if not matches:
        raise FileNotFoundError(errno.ENOENT, "No file matches the pattern", str(pattern))
    return sorted(matches)


def split_object_name(paths: Any, name: Any) -> tuple[Any, Any]:
    """Split uproot's "file.root:object", also in each item of a list, into paths and an object name."""
    items, names = [], set() if name is None else {str(name)}
    for item in paths if isinstance(paths, list | tuple) else [paths]:
        match = isinstance(item, str) and re.fullmatch(r"(.+?\.root(?:\.\d+)*\*?):(?![:\d]|//)(.+)", item)
        if match and not os.path.lexists(item):
            items.append(match[1])
            names.add(match[2])
        else:
            items.append(item)
    if len(names) > 1:
        raise InputError(f"path names different objects, {sorted(names)!s:.200}. Read each one separately.")
    name = min(names, default=None) if name is None else name
    return (items if isinstance(paths, list | tuple) else items[0]), name


@contextlib.contextmanager
def prefix_errors_with_path(path: Any) -> Iterator[Location]:
    """Yield the validated `path` or URL, and prefix it to the message of any `InputError`."""
    location: Location = path if is_url(path) else validate_path(path)
    if isinstance(location, Path):
        location.stat()  # raises FileNotFoundError uniformly for all formats
    try:
        yield location
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error.__cause__


@contextlib.contextmanager
def provide_local_file(location: Location) -> Iterator[Path]:
    """Yield `location`, or for a URL a temporary copy with the same name."""
    if isinstance(location, Path):
        yield location
        return
    file_system, remote_path = open_file_system(location)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"copy-{get_file_name(location)[-100:]}")
        with translate_read_errors("a download"):
            file_system.get_file(remote_path, str(path))
        yield path


@contextlib.contextmanager
def translate_read_errors(format_name: str) -> Iterator[None]:
    """Convert the exceptions that a library raises for a corrupt file to `InputError`."""
    try:
        yield
    except InputError, ImportError, MemoryError, PermissionError, FileNotFoundError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot read the file as {format_name} ({error!s:.200}). Check its format and integrity."
        ) from error
