"""The `fitkit` command: a Python prompt with one variable per object in the given files."""

import argparse
import builtins
import code
import contextlib
import importlib.util
import itertools
import keyword
import re
import sys
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any
lazy import readline
lazy import rlcompleter

import numpy as np
lazy import IPython

import fitkit
from fitkit.data import FileContents
from fitkit.data.readers.file_errors import get_suffix, is_url, validate_path
from fitkit.errors import InputError
from fitkit.estimates.formatting import describe_object, escape_control_characters
from fitkit.formats.files import is_workspace_file, read_workspace
from fitkit.storage import load

#: The maximum size in bytes of a ROOT file that is loaded eagerly. Objects of larger files load on access.
_MAX_EAGER_FILE_SIZE = 200_000_000
_MAX_LISTED_OBJECTS = 50


class Session:
    """The initial namespace of the prompt, and the lines of its banner."""

    def __init__(self) -> None:
        self.variables: dict[str, Any] = {"fk": fitkit, "fitkit": fitkit, "np": np, "files": []}
        self.lines = [f"fitkit {fitkit.__version__} is imported as fk, and NumPy as np."]

    def add_file(self, path: str) -> None:
        """Bind each object in the file `path` to a variable, and append the file to the list `files`."""
        contents: Mapping[str, Any] = _open_file(path)
        handle = f"files[{len(self.variables['files'])}]"
        self.variables["files"].append(contents)
        is_root_file = get_suffix(path) == "root"
        is_large = is_root_file and (
            is_url(path) or validate_path(path).stat().st_size > _MAX_EAGER_FILE_SIZE
        )
        rows = []
        for name in getattr(contents, "descriptions", contents):
            description = contents.descriptions[name] if isinstance(contents, FileContents) else ""
            if name not in contents:
                rows.append((f"({name})", description))
            elif is_large:
                rows.append((f"{handle}[{name!r}]", f"{description}, not read yet"))
            else:
                rows.append(self._bind_object(contents, name))
        listed_rows = [
            (escape_control_characters(name), escape_control_characters(text))
            for name, text in rows[:_MAX_LISTED_OBJECTS]
        ]
        width = max((len(name) for name, _ in listed_rows), default=0)
        self.lines += ["", f"{handle}: {escape_control_characters(path)}"]
        self.lines += [f"  {name:{width}}  {text}" for name, text in listed_rows]
        if len(rows) > len(listed_rows):
            self.lines.append(f"  ... and {len(rows) - len(listed_rows)} more, which print({handle}) lists")

    def _bind_object(self, contents: Mapping[str, Any], name: str) -> tuple[str, str]:
        try:
            value = contents[name]
        except InputError as error:  # One unreadable object must not prevent access to the others.
            return f"({name})", str(error)
        variable = self._generate_variable_name(name)
        self.variables[variable] = value
        return variable, describe_object(value)

    def _generate_variable_name(self, name: str) -> str:
        """Convert `name` to a valid identifier that shadows no variable, keyword or builtin."""
        normalised = unicodedata.normalize("NFKC", name)
        stem = re.sub("_+", "_", "".join(c if f"a{c}".isidentifier() else "_" for c in normalised)).strip("_")
        stem = stem if stem.isidentifier() else f"data_{stem}".rstrip("_")
        candidates = itertools.chain([stem], (f"{stem}_{k}" for k in itertools.count(2)))
        return next(c for c in candidates if not (c in self.variables or _is_reserved(c)))


def _open_file(path: str) -> Mapping[str, Any]:
    if is_workspace_file(path):
        return {"workspace": read_workspace(path)}
    return load(path) if path.lower().endswith(".json") else FileContents(path)


def _is_reserved(name: str) -> bool:
    return keyword.iskeyword(name) or hasattr(builtins, name) or name in ("In", "Out", "get_ipython")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    session = Session()
    parser = argparse.ArgumentParser(
        prog="fitkit", description="Open a Python prompt with fitkit, NumPy and the contents of these files."
    )
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="a ROOT, Parquet, Feather, xlsx, NumPy or text file, a workspace, or a .json file from fk.save",
    )
    parser.add_argument("--plain", action="store_true", help="use Python's own prompt, not IPython")
    parser.add_argument("--version", action="version", version=f"fitkit {fitkit.__version__}")
    options = parser.parse_args(arguments)
    for path in options.files:
        try:
            session.add_file(path)
        except (InputError, OSError, ImportError) as error:
            print(f"fitkit: {escape_control_characters(str(error))}", file=sys.stderr)
            return 1
    print("\n".join(session.lines), end="\n\n", flush=True)
    if not options.plain and sys.stdin.isatty() and importlib.util.find_spec("IPython"):
        IPython.start_ipython(["--no-banner"], user_ns=session.variables)
    else:
        _run_standard_prompt(session.variables)
    return 0


def _run_standard_prompt(variables: dict[str, Any]) -> None:
    sys.path.insert(0, "")  # Make the working directory importable, as the standard prompt does.
    if not sys.stdin.isatty():
        sys.ps1 = sys.ps2 = ""
    with contextlib.suppress(ImportError):  # Windows has no readline
        readline.set_completer(rlcompleter.Completer(variables).complete)
        readline.parse_and_bind("tab: complete")
    code.interact(banner="", local=variables, exitmsg="")
