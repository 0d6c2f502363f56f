"""Bounded reading of the files that make up a workspace."""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
lazy import gzip

import numpy as np
lazy import msgspec

from fitkit.data.readers.file_errors import translate_read_errors
from fitkit.errors import InputError, build_unknown_name_error, import_extra
from fitkit.graph import Array

#: The maximum size of a file, and of one histogram of a ROOT file, after decompression.
MAX_FILE_BYTES = 2**28
#: The theoretical limit of DEFLATE.
_MAX_COMPRESSION_RATIO = 1032


def read_head(path: Path, byte_count: int) -> bytes:
    """Return up to `byte_count` bytes of the regular file `path`, after any decompression."""
    _validate_file(path)
    with path.open("rb") as stream:
        if not stream.peek().startswith(b"\x1f\x8b"):
            return stream.read(byte_count)
        with translate_read_errors("gzip"), gzip.open(stream) as decompressed:
            if path.stat().st_size * _MAX_COMPRESSION_RATIO <= byte_count:
                return gzip.decompress(stream.read())  # Has no limit, but takes half the time.
            return decompressed.read(byte_count)


def read_content(path: Path) -> bytes:
    """Return all bytes of `path`, after any decompression and without a byte order mark."""
    content = read_head(path, MAX_FILE_BYTES + 1)
    validate_size(len(content), "The content of the file")
    return content.removeprefix(b"\xef\xbb\xbf")


def _validate_file(path: Path) -> None:
    if not path.is_file():  # reading a device or a pipe may never end
        raise InputError(f"{str(path)!r:.300} does not exist or is not a regular file. Check the path.")


def validate_size(byte_count: int, label: str) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise InputError(f"{label} exceeds the limit of {MAX_FILE_BYTES:,} bytes. Split the model.")


def decode_json(source: Any, schema: Any, format_name: str) -> Any:
    """Validate `source`, which is JSON text in bytes or a decoded document, against the type `schema`."""
    try:
        if isinstance(source, bytes):
            return msgspec.json.decode(source, type=schema)
        return msgspec.convert(source, schema)
    except RecursionError:
        raise InputError(f"The JSON is nested too deeply to be {format_name}. Check the file.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"This is invalid or unsupported in {format_name}: {error!s:.400}.") from None


def parse_number(text: str, label: str) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise InputError(f"{label} must be a finite number, such as 1.5, but is {text!r:.60}.")


def select_by_name[T](options: Mapping[str, T], name: str | None, kind: str) -> T:
    """Return the option `name`, or the first one if `name` is None."""
    if not options:
        raise InputError(f"The file defines no {kind}. Add one.")
    if name is not None and not (isinstance(name, str) and name in options):
        raise build_unknown_name_error(kind, name, "The file", options)
    return options[next(iter(options)) if name is None else name]


class prefix_errors:
    """A context that prefixes `label` to the message of any `InputError`. A generator is 4 times slower."""

    def __init__(self, label: str) -> None:
        self._label = label

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, InputError):
            raise type(error)(f"{self._label:.200}: {error}") from error.__cause__


class RootHistogram(NamedTuple):
    """A histogram without its flow bins. One with several axes is flattened onto unit bins."""

    counts: Array
    errors: Array
    edges: Array
    shape: tuple[int, ...]


class RootFiles(contextlib.ExitStack):
    """Reads histograms from local ROOT files, each of which stays open until the context exits."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = directory
        self._files: dict[str, Any] = {}

    def _open_file(self, file_name: str) -> Any:
        if file_name not in self._files:
            _validate_file(path := self._directory / file_name)
            uproot = import_extra("uproot", "Reading ROOT files")
            with translate_read_errors("a ROOT file"):
                file = uproot.open({path: None}, handler=uproot.MemmapSource)
                self._files[file_name] = self.enter_context(file)
        return self._files[file_name]

    def has_object(self, file_name: str, name: str) -> bool:
        return name in self._open_file(file_name)

    def read_histogram(self, file_name: str, name: str, like: RootHistogram | None = None) -> RootHistogram:
        """Read the histogram `name`, which must have the shape of `like`."""
        file = self._open_file(file_name)
        with prefix_errors(file_name), translate_read_errors("a ROOT file"):
            if name not in file:
                raise build_unknown_name_error("histogram", name, "The file", file.keys(cycle=False))
            key = file.key(name)
            if not key.fClassName.startswith(("TH1", "TH2", "TH3")):
                raise InputError(f"{name!r} is a {key.fClassName}, which is unsupported. Use a histogram.")
            validate_size(key.data_uncompressed_bytes, f"The histogram {name!r}")
            source = key.get()
            counts, variances = (np.array(a, float) for a in (source.values(), source.variances()))
            edges = source.axis().edges() if counts.ndim == 1 else np.arange(counts.size + 1.0)
            if not np.isfinite(counts + variances).all():
                raise InputError(f"The histogram {name!r} has a bin that is not finite. Correct it.")
            if like is not None and counts.shape != like.shape:
                raise InputError(
                    f"The histogram {name!r} has the shape {counts.shape}, but its channel has {like.shape}. "
                    "Use one binning per channel."
                )
        return RootHistogram(counts.ravel(), np.sqrt(abs(variances)).ravel(), edges, counts.shape)
