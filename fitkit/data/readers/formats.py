"""Messages for the file formats that have no reader, or that have a misleading suffix."""

import re
from pathlib import Path

from fitkit.data.readers.file_errors import get_suffix
from fitkit.errors import InputError

_LOAD = "Load it with {}, and pass the columns to fk.Dataset"

#: Each entry is (description, file suffixes, signature pattern, hint for the error message).
_FORMATS = (
    ("an HDF5 file", "h5 hdf5 hdf he5", rb"\x89HDF", _LOAD.format("h5py or pandas.read_hdf")),
    ("a NetCDF file", "nc", rb"CDF[\x01\x02\x05]", _LOAD.format("xarray")),
    ("a FITS file", "fits", rb"SIMPLE  =", _LOAD.format("astropy.table.Table.read")),
    ("a MATLAB file", "", rb"MATLAB \d\.\d MAT", _LOAD.format("scipy.io.loadmat")),
    ("an SQLite database", "sqlite", rb"SQLite format", _LOAD.format("pandas.read_sql")),
    ("a pickle", "pkl pickle", rb"\x80[\x02-\x05]", _LOAD.format("pickle if you trust it")),
    ("a file of fk.save", "", rb'\{"format": "fitkit"', "Open it with fk.load"),
    ("a JSON file", "json jsonl ndjson", rb'\s*(?:\[\s*)?\{\s*"', _LOAD.format("json or pandas.read_json")),
    ("a YAML file", "yaml yml", rb"%YAML", _LOAD.format("a YAML parser")),
    (
        "an XML or HTML file",
        "xml html htm lhe",
        rb"(?i)\s*<(?:\?xml|!doctype|html)",
        _LOAD.format("a parser"),
    ),
    ("an xls or ods workbook", "xls xlsb ods", rb"\xd0\xcf\x11\xe0", "Save it as .xlsx or .csv"),
    ("a PDF document", "pdf", rb"%PDF-", "Export the table as .csv"),
    ("a ROOT file", "", rb"root\0", "Give it the suffix .root"),
    ("a Parquet file", "", rb"PAR1\x15", "Give it the suffix .parquet"),
    ("a Feather file", "", rb"ARROW1\0", "Give it the suffix .feather"),
    ("a NumPy file", "", rb"\x93NUMPY", "Give it the suffix .npy"),
    ("an archive", "zip tar tgz 7z", rb"PK\x03\x04", "Unpack it, or give it the suffix .xlsx or .npz"),
)


def reject_other_format(path: Path, head: bytes) -> None:
    """Raise `InputError` if the first bytes `head`, or else the suffix, show that `path` is no text table."""
    head, suffix = head.removeprefix(b"\xef\xbb\xbf"), get_suffix(path)
    matches = [entry for entry in _FORMATS if re.match(entry[2], head)]
    by_suffix = [entry for entry in _FORMATS if suffix in entry[1].split()]
    # An ods workbook and a MATLAB file have the signature of their container.
    for description, _, _, remedy in matches if suffix == "json" and matches else by_suffix or matches:
        raise InputError(f"This is {description}, not a text table. {remedy}.")
