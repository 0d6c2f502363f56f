"""Histograms from ROOT files, and from tables with one row per bin."""

import re
from typing import Any

import attrs
import numpy as np

from fitkit.data.binning import compute_edge_tolerance
from fitkit.data.columns import convert_to_column, copy_column
from fitkit.data.histogram_parts import HistogramParts
from fitkit.data.interchange import build_axes, has_fractions, unpack_histogram
from fitkit.data.readers import read_chunks
from fitkit.data.readers.file_errors import (
    Location,
    expand_paths,
    get_suffix,
    prefix_errors_with_path,
    split_object_name,
)
from fitkit.data.readers.root import open_root_object
from fitkit.data.readers.selection import Request
from fitkit.errors import InputError, build_unknown_name_error
from fitkit.graph import Array
from fitkit.graph.quantities import split_quantity

#: The pattern of the default column names for each option, in lower case and without separators or units.
_DEFAULT_NAMES = frozendict(
    low=r"\w*?(?:low|lower|lo|min|left|start|from)(?:edge)?",
    high=r"\w*?(?:high|upper|up|hi|max|right|end|stop|to)(?:edge)?",
    centers=r"\w*?(?:centers?|centres?|mid)|channel",
    counts=r"(?:bin)?(?:counts?|contents?|entries|n?events|n|sumw|values?)",
    error=r"(?:bin|stat)?(?:errors?|err|sigma|uncertainty)",
    variances=r"variances?|sumw2",
)
#: A unit such as [1/GeV], (per keV), [GeV^-1] or (%). A value per bin is absolute.
_RATIO_UNIT = re.compile(r"%|(?:/|\bper\b)(?!\s*(?:bin|channel))|-1|⁻¹|\brel", re.IGNORECASE)


def read_histogram(path: Any, name: str | None, **options: Any) -> HistogramParts:
    """Read one histogram from each file of `path`, and add them."""
    total, (path, name) = None, split_object_name(path, name)
    for file in expand_paths(path):
        with prefix_errors_with_path(file) as location:
            if get_suffix(location) != "root":
                parts = _read_bin_table(location, name, dict(options))
            elif options:
                raise InputError(f"The options {list(options)} apply to tables, not to a ROOT histogram.")
            else:
                with open_root_object(location, "histogram", name) as source:
                    parts = unpack_histogram(source, None)
            total = parts if total is None else _add_histograms(total, parts)
    assert total is not None
    return total


def _add_histograms(first: HistogramParts, second: HistogramParts) -> HistogramParts:
    if first.axes != second.axes:
        raise InputError(
            "The histogram has other bins or labels than that of the first file: "
            f"edges={[axis.edges for axis in second.axes]!s:.200}, not "
            f"{[axis.edges for axis in first.axes]!s:.200}. Read the files separately."
        )
    variances = sum(part.counts if part.variances is None else part.variances for part in (first, second))
    padded = None if first.padded is None or second.padded is None else first.padded + second.padded
    has_unknown_variances = first.has_unknown_variances or second.has_unknown_variances
    return HistogramParts(first.axes, first.counts + second.counts, variances, padded, has_unknown_variances)


def _read_bin_table(location: Location, name: str | None, options: dict[str, Any]) -> HistogramParts:
    if name is not None:
        raise InputError(f"name={name!r} applies to ROOT files. For a table, pass counts=, table= or sheet=.")
    choices = {role: choice for role in _DEFAULT_NAMES if (choice := options.pop(role, None)) is not None}
    (table,) = read_chunks(location, Request(), **options)
    units = {}
    for key in table:
        magnitudes, units[key] = split_quantity(table[key])
        table[key] = copy_column(convert_to_column(magnitudes, key), None, key)
    labels = {key: f"{key} {units[key] or ''}" for key, values in table.items() if values.dtype.kind != "U"}
    columns, edge_unit = {}, None
    for role, column in _complete_column_mapping(choices, labels).items():
        if column not in table:
            raise build_unknown_name_error("column", column, "The file", table)
        values = table[column]
        if values.dtype != float or np.isnan(values).any():
            raise InputError(
                f"Column {column!r} has text or empty cells, but each bin needs a number. Correct it."
            )
        if role in ("low", "high", "centers") and (unit := units[column]):
            edge_unit = edge_unit or unit
            values = unit.convert_values(values, edge_unit, f"Column {column!r}")
        columns[role] = values
    order = np.argsort(columns["low" if "low" in columns else "centers"], kind="stable")
    # The last bin excludes its upper edge if the table does not list that edge, or has an overflow bin.
    is_closed = "high" in columns and bool(columns["high"].max(initial=0) < np.inf)
    if "low" in columns and "high" in columns:  # rows with an infinite outer edge are the flow bins
        order = order[((columns["low"] > -np.inf) & (columns["high"] < np.inf))[order]]
    if not len(order):
        raise InputError("The table has no bin with finite edges. Check the columns low= and high=.")
    columns = {role: values[order] for role, values in columns.items()}
    variances = columns["error"] ** 2 if "error" in columns else columns.get("variances")
    axes = [attrs.evolve(a, is_closed=is_closed, unit=edge_unit) for a in build_axes(_compute_edges(columns))]
    counts = columns["counts"]
    return HistogramParts(axes, counts, variances, None, variances is None and has_fractions(counts))


def _complete_column_mapping(choices: dict[str, str], labels: dict[str, str]) -> dict[str, str]:
    """Assign the other columns by name. Without `counts`, all must be used, so that no errors are dropped.

    `labels` maps the name of each numeric column to that name with its unit.
    """
    is_explicit, names = "counts" in choices, list(labels)
    remaining = [name for name in names if name not in choices.values()]
    for role, pattern in _DEFAULT_NAMES.items():
        matches = [n for n in remaining if re.fullmatch(pattern, _normalise_name(n))]
        is_replaced = role == "low" and "centers" in choices
        if role not in choices and len(matches) == 1 and not is_replaced:
            if role in ("counts", "error", "variances") and _RATIO_UNIT.search(labels[matches[0]]):
                raise InputError(
                    f"The unit of column {matches[0]!r} marks a density or a relative value, but {role} must "
                    f"be absolute for each bin. Convert the column, or pass {role}={matches[0]!r} if it is."
                )
            choices[role] = matches[0]
            remaining.remove(matches[0])
    if "counts" not in choices or not choices.keys() & {"low", "centers"} or (remaining and not is_explicit):
        raise InputError(
            f"Cannot infer which of the columns {names!s:.300} define the bins. Name them with counts=, with "
            "low= and high= or centers=, and with error= or variances= if there are any. For a table of "
            "events, use Dataset.read(path).binned(x, bins)."
        )
    return choices


def _normalise_name(name: str) -> str:
    return re.sub(r"[\[(].*|[\W_]", "", name.lower())


def _compute_edges(columns: dict[str, Array]) -> Array:
    if "low" in columns and "high" in columns:
        low, high = columns["low"], columns["high"]
        for k in np.flatnonzero(low >= high):
            raise InputError(f"Bin {k} has low={low[k]:.10g} and high={high[k]:.10g}; edges must increase.")
        for k in np.flatnonzero(abs(low[1:] - high[:-1]) > compute_edge_tolerance(low[1:], high[1:])):
            raise InputError(
                f"One bin ends at {high[k]:.10g}, but the next starts at {low[k + 1]:.10g}. List each bin of "
                "one axis once, including empty ones."
            )
        return np.append(low, high[-1:])
    positions = columns["low" if "low" in columns else "centers"]
    count = len(positions)
    width = (positions[-1] - positions[0]) / (count - 1) if count > 1 else 0.0
    if not width or abs(positions - np.linspace(positions[0], positions[-1], count)).max() > 0.02 * width:
        raise InputError(
            f"The bin positions {positions!s:.100} are not evenly spaced, so they do not determine the "
            "edges. Pass the columns of both edges as low= and high=."
        )
    return np.asarray(positions[0] + width * (np.arange(count + 1) - (0 if "low" in columns else 0.5)))
