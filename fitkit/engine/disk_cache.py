"""The on-disk cache of compiled code, which lets a new process skip differentiation and compilation.

An entry is one file, named by a digest of all that determines its contents. It holds a checksum and a pickle.
Entries contain machine code, so only those that no other user can have written are read. An entry that is
damaged, or that cannot be read or written, is a cache miss.
"""

import contextlib
import functools
import hashlib
import math
import os
import pickle
import stat
import sys
from collections.abc import Callable, Iterable
from typing import Any
lazy import tempfile

lazy import platformdirs

from fitkit.graph.operations import BUILTIN_OPERATIONS, OPERATIONS
from fitkit.version import __version__

#: Beyond either limit, the least recently used entries are deleted.
MAX_CACHE_BYTES, MAX_ENTRY_COUNT = 100_000_000, 2_000
#: An eviction leaves this fraction of each limit, so that the next writes need no scan.
_FILL_RATIO = 0.95
_CHECKSUM_SIZE = 32

#: The entry count and byte count of each directory: those of the last scan, plus the writes of this process.
_directory_sizes: dict[str, tuple[int, int]] = {}


def are_built_in(operations: Iterable[str]) -> bool:
    """Return whether the sources of fitkit alone define `operations`, so that their code can be stored."""
    return all(op != "call" and OPERATIONS.get(op) is BUILTIN_OPERATIONS.get(op) for op in set(operations))


def compute_entry_key(*description: object) -> str | None:
    """Return the key for `description`, whose repr must identify it, or None if the cache is disabled."""
    if os.environ.get("FITKIT_NO_CACHE", "") not in ("", "0"):
        return None
    return hashlib.sha256(_compute_source_digest() + repr(description).encode()).hexdigest()


def read_entry(key: str | None) -> Any:
    """Return the value stored under `key`, or None."""
    if key is None:
        return None
    with contextlib.suppress(OSError), open(path := os.path.join(get_cache_directory(), key), "rb") as file:
        if _is_private_file(os.fstat(file.fileno())):
            checksum, payload = file.read(_CHECKSUM_SIZE), file.read(MAX_CACHE_BYTES)
            if checksum == _compute_checksum(key, payload):
                with contextlib.suppress(OSError):  # A read-only cache still serves its entries.
                    os.utime(path)
                return pickle.loads(payload)
    return None


def write_entry(key: str | None, value: object) -> None:
    """Store `value` atomically, so that concurrent processes read either a whole entry or none."""
    if key is None:
        return
    payload, directory = pickle.dumps(value), get_cache_directory()
    with contextlib.suppress(OSError):
        os.makedirs(directory, mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=directory, delete_on_close=False) as file:
            file.write(_compute_checksum(key, payload) + payload)
            file.close()
            os.replace(file.name, os.path.join(directory, key))
        _evict_entries(directory, _CHECKSUM_SIZE + len(payload))


def read_or_build_entry[T](key: str | None, build_value: Callable[[], T]) -> T:
    """Return the value stored under `key`. On a miss, build and store it."""
    value: T | None = read_entry(key)
    if value is None:
        write_entry(key, value := build_value())
    return value


def get_cache_directory() -> str:
    """Return the directory of the entries, inside the platform's cache directory."""
    return os.path.join(platformdirs.user_cache_dir("fitkit", appauthor=False), "kernels")


@functools.cache
def _compute_source_digest() -> bytes:
    """Identify the code generator by its files, as bytecode does: installations from git share a version."""
    package = os.path.dirname(os.path.dirname(__file__))
    digest = hashlib.sha256(repr((__version__, sys.version, package)).encode())
    for layer in ("graph", "engine", "fitting"):
        for directory, subdirectories, names in os.walk(os.path.join(package, layer)):
            subdirectories[:] = sorted(set(subdirectories) - {"__pycache__"})
            for status in (os.stat(os.path.join(directory, name)) for name in sorted(names)):
                digest.update(f"{status.st_size} {status.st_mtime_ns} ".encode())
    return digest.digest()


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _is_private_file(status: os.stat_result) -> bool:
    """Return whether only this user can write the file. On Windows, the profile's access list ensures it."""
    if sys.platform == "win32":
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _evict_entries(directory: str, added_bytes: int) -> None:
    """Delete entries beyond the limits. A scan takes longer than a small fit, so most writes skip it."""
    entry_count, byte_count = _directory_sizes.get(directory, (MAX_ENTRY_COUNT, MAX_CACHE_BYTES))
    _directory_sizes[directory] = entry_count + 1, byte_count + added_bytes
    if entry_count < MAX_ENTRY_COUNT and byte_count + added_bytes <= MAX_CACHE_BYTES:
        return
    files = []
    for entry in os.scandir(directory):
        with contextlib.suppress(FileNotFoundError):  # Another process has deleted it.
            files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    files.sort(reverse=True)
    byte_count = sum(size for _, size, _ in files)
    while len(files) > math.ceil(_FILL_RATIO * MAX_ENTRY_COUNT) or byte_count > _FILL_RATIO * MAX_CACHE_BYTES:
        _, size, path = files.pop()
        byte_count -= size
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    _directory_sizes[directory] = len(files), byte_count
