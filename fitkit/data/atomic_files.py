"""Replacing a file without leaving a partial one."""

import contextlib
import os
import shutil
from collections.abc import Iterable
lazy from pathlib import Path


def write_file_atomically(target: Path, chunks: Iterable[bytes]) -> None:
    """Write a temporary file in the directory of `target`, and rename it to `target`."""
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {target}: the directory does not exist. Create it first.")
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise PermissionError(f"Cannot save {target}: it is read-only or not a file. Choose another path.")
    temporary_path = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.tmp")
    try:
        with temporary_path.open("xb") as stream:
            with contextlib.suppress(OSError):  # target does not exist, or its file system has no modes
                shutil.copymode(target, temporary_path)
            stream.writelines(chunks)
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
