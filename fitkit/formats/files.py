"""`read_workspace` and `write_workspace`: the choice of the format, and the options of each."""

import os
import re
from typing import Any
lazy import gzip

lazy import msgspec

from fitkit.data.readers.file_errors import is_url, prefix_errors_with_path, validate_path
from fitkit.errors import InputError
from fitkit.formats.sources import MAX_FILE_BYTES, read_content, read_head
from fitkit.formats.workspace import Workspace
lazy from fitkit.data.atomic_files import write_file_atomically
lazy from fitkit.formats.combine.model import read_datacard
lazy from fitkit.formats.histfactory_xml import read_histfactory_xml
lazy from fitkit.formats.hs3.reader import read_hs3
lazy from fitkit.formats.hs3.writer import build_hs3_document
lazy from fitkit.formats.pyhf.reader import read_pyhf
lazy from fitkit.formats.pyhf.writer import build_pyhf_document

#: The description and the options of each format.
_FORMATS = frozendict(
    pyhf=("pyhf JSON", ("measurement", "patch", "patch_name")),
    hs3=("HS3", ("measurement",)),
    xml=("HistFactory XML", ("measurement",)),
    combine=("a Combine datacard", ("mass",)),
)
_DATACARD_HEADER_BYTES = 2**20


def detect_format(content: bytes) -> str | None:
    """Return the key in `_FORMATS` that `content` has, or None if it is not a workspace."""

    def has_key(key: bytes, value: bytes = b"") -> bool:
        return key in content and bool(re.search(rb'"%b"\s*:\s*%b' % (key, value), content))

    if re.match(rb'\s*\{\s*"(?:channels|observations|measurements)"', content):
        return "pyhf"  # No other format has these keys, and a search of all content takes a tenth of a load.
    if re.match(rb"\s*<", content):
        return "xml"
    if not re.match(rb"\s*\{", content):
        has_rows = all(
            re.search(rb"(?:\A|[\r\n])[ \t]*%b[ \t]" % word, content) for word in (b"bin", b"process")
        )
        return "combine" if has_rows else None
    if b"fitkit" in content and has_key(b"format", b'"fitkit"'):
        return None
    return "hs3" if has_key(b"distributions") else "pyhf" if has_key(b"channels") else None


def is_workspace_file(path: str) -> bool:
    """Return whether `path` is a local file for `read_workspace`, without reading all of a large table."""
    if is_url(path) or not (file := validate_path(path)).is_file():
        return False
    if re.search(r"\.(?:json|xml|hs3)(?:\.gz)?$", file.name, re.IGNORECASE):
        return file.stat().st_size <= MAX_FILE_BYTES and detect_format(read_content(file)) is not None
    return detect_format(read_head(file, _DATACARD_HEADER_BYTES)) == "combine"


def read_workspace(
    path: str | os.PathLike[str],
    *,
    patch: Any = None,
    patch_name: str | None = None,
    measurement: str | None = None,
    mass: float | str | None = None,
) -> Workspace:
    """Read a model and its data from pyhf JSON, HS3, HistFactory XML or a Combine datacard.

    The content of the file determines the format, and the model follows that format's conventions.

    Parameters
    ----------
    path : str or path-like
        A local file, which may be compressed with gzip. For HistFactory XML, the top-level file.
    patch : path or list of paths, optional
        For pyhf JSON, files with a JSON patch or a patch set, which are applied in order.
    patch_name : str, optional
        The patch to take from a patch set that has several.
    measurement : str, optional
        The measurement, or the analysis or likelihood of HS3. The default is the first on observed data.
    mass : float or str, optional
        For a datacard, the replacement of `$MASS`.

    Returns
    -------
    Workspace

    Raises
    ------
    InputError
        If the file is invalid, or uses a feature that is unsupported. The message names it.

    Examples
    --------
    >>> import pathlib, tempfile, fitkit as fk
    >>> lines = ["bin a", "observation 9", "bin a a", "process s b", "process 0 1", "rate 2 5"]
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "card.txt")
    ...     _ = path.write_text("\\n".join(lines))
    ...     workspace = fk.read_workspace(path)
    >>> result = fk.fit(workspace.cost)
    >>> round(result.values[workspace.poi], 3), round(result.errors[workspace.poi], 3)
    (2.0, 1.5)
    """
    options: dict[str, Any] = {
        "patch": patch,
        "patch_name": patch_name,
        "measurement": measurement,
        "mass": mass,
    }
    options = {key: value for key, value in options.items() if value is not None}
    with prefix_errors_with_path(file := validate_path(path)):
        content = read_content(file)
        if (file_format := detect_format(content)) is None:
            raise InputError(
                "The file is not pyhf JSON, HS3, HistFactory XML or a Combine datacard in UTF-8. Pass a "
                "patch as patch=, open a file of fk.save with fk.load, and export a RooWorkspace to HS3."
            )
        description, allowed_options = _FORMATS[file_format]
        for key in options.keys() - allowed_options:
            raise InputError(f"{key}= does not apply to {description}, which takes {list(allowed_options)}.")
        if file_format == "pyhf":
            return read_pyhf(content, **options)
        if file_format == "hs3":
            return read_hs3(content, **options)
        return (read_histfactory_xml if file_format == "xml" else read_datacard)(content, file, **options)


def write_workspace(path: str | os.PathLike[str], workspace: Workspace, *, format: str = "hs3") -> None:
    """Write a workspace as HS3, which ROOT reads, or as pyhf JSON.

    The file holds the current values, limits and `fixed` flags of the parameters. If the format cannot
    express the likelihood, nothing is written.

    Parameters
    ----------
    path : str or path-like
        The file, which may replace one of these formats. A name that ends in `.gz` selects gzip compression.
    workspace : Workspace
        From `read_workspace`, or `Workspace(model, data, poi)`.
    format : {"hs3", "pyhf"}, default "hs3"

    Examples
    --------
    >>> import pathlib, tempfile, fitkit as fk
    >>> model = fk.Gaussian(fk.Observable("x", -5, 5), fk.Parameter("mean", 0), 1)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "model.json")
    ...     fk.write_workspace(path, fk.Workspace(model, [0.1, 0.5], "mean"), format="hs3")
    ...     fk.read_workspace(path)
    <Workspace: 1 channel, 1 of 1 parameters free, poi='mean'>
    """
    file = validate_path(path)
    if not isinstance(workspace, Workspace):
        raise InputError(f"workspace must be fk.Workspace(model, data, poi), not {workspace!r:.60}.")
    if format not in ("hs3", "pyhf"):
        raise InputError(f"format must be 'hs3' or 'pyhf', not {format!r:.60}.")
    if file.is_file() and file.stat().st_size and detect_format(read_content(file)) not in ("hs3", "pyhf"):
        raise InputError(
            f"{path} exists and is not HS3 or pyhf JSON. Choose another path, or delete the file."
        )
    document = (build_hs3_document if format == "hs3" else build_pyhf_document)(workspace)
    content = msgspec.json.encode(document) + b"\n"
    write_file_atomically(file, [gzip.compress(content, mtime=0) if file.suffix == ".gz" else content])
