"""ROOT files, through uproot."""

import contextlib
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fitkit.data.readers.file_errors import Location, translate_read_errors
from fitkit.data.readers.selection import Columns, Request
from fitkit.errors import InputError, build_unknown_name_error, import_extra

_CLASS_PATTERNS = frozendict(
    tree=r"TTree|TNtupleD?|ROOT::(?:Experimental::)?RNTuple",
    histogram=r"TH[123][CSILFD]",
    graph=r"TGraph(?:Errors|AsymmErrors)?|TProfile(?:[23]D)?|TEfficiency",
)
_READER_NAMES = frozendict(tree="Dataset.read", histogram="Histogram.read", graph="Points.read")


@contextlib.contextmanager
def _open_file(path: Location) -> Iterator[Any]:
    uproot = import_extra("uproot", "Reading ROOT files")
    options = {"array_cache": None} | (
        {"handler": uproot.MultithreadedFileSource, "use_threads": False} if isinstance(path, Path) else {}
    )
    with translate_read_errors("a ROOT file"), uproot.open({path: None}, **options) as file:
        yield file


def _classify_root_class(class_name: str) -> str | None:
    return next((kind for kind, regex in _CLASS_PATTERNS.items() if re.fullmatch(regex, class_name)), None)


def list_root_objects(path: Location) -> dict[str, tuple[str | None, str]]:
    """Map each object's path to its kind (a key of `_CLASS_PATTERNS`, or None) and a description."""
    objects: dict[str, tuple[str | None, str]] = {}
    with _open_file(path) as file:
        for name, class_name in file.classnames(cycle=False).items():
            kind = _classify_root_class(class_name)
            if kind == "tree":
                objects[name] = kind, f"{class_name} of {file[name].num_entries} entries"
            elif not class_name.startswith("TDirectory"):
                objects[name] = kind, class_name if kind else f"{class_name}, which needs uproot itself"
    return objects


@contextlib.contextmanager
def open_root_object(path: Location, kind: str, name: str | None) -> Iterator[Any]:
    """Yield the object `name` of this `kind`, or the only one if `name` is None, while the file is open."""
    if not isinstance(name, str | None):
        raise InputError(f"The {kind}'s path in the file must be a str, not {name!r:.60}.")
    with _open_file(path) as file:
        classes = file.classnames(cycle=False)
        candidates = [key for key, class_name in classes.items() if _classify_root_class(class_name) == kind]
        class_name = classes.get((name or "").partition(";")[0].strip("/"), "")
        if kind == "tree" and class_name == "TEfficiency":  # read as a table with one row per bin
            candidates = list(classes)
        elif class_name and _classify_root_class(class_name) != kind:
            reader = _READER_NAMES.get(_classify_root_class(class_name) or "", "uproot")
            advice = ", without options" if reader == "Points.read" else ""
            raise InputError(f"{name!r} is a {class_name}, not a {kind}. Read it with {reader}{advice}.")
        if not candidates:
            raise InputError(
                f"The file has no {kind}. Dataset.read(path, tree=...) reads trees, Histogram.read(path, "
                "name) histograms and Points.read(path, name) graphs, profiles and efficiencies; "
                "FileContents(path) lists them. "
                f"It holds {list(classes)!s:.300}"
            )
        if name is None and len(candidates) > 1:
            option = "tree" if kind == "tree" else "name"
            raise InputError(f"Choose a {kind} with {option}=, from {candidates!s:.1000}.")
        if name is not None and ";" in name and name not in file:
            raise build_unknown_name_error("cycle", name, "The file", file.keys())
        if name is not None and name.partition(";")[0].strip("/") not in candidates:
            raise build_unknown_name_error(kind, name, "The file", candidates)
        yield file[name or candidates[0]]


def read_tree(location: Location, request: Request, *, tree: str | None = None) -> Generator[Columns]:
    """Read the requested columns, or by default all scalar branches, from a TTree or an RNTuple.

    `tree` is its path in the file, which is required if there are several.
    """
    with open_root_object(location, "tree", tree) as events:
        if getattr(events, "classname", "") == "TEfficiency":
            columns = _tabulate_efficiency(*get_efficiency_histograms(events))
            yield {name: columns[name] for name in request.select_names(list(columns))}
            return
        requested = [*(request.columns or ()), *(request.cut_columns or ())]
        leaves = dict(_iterate_leaves(events))
        branches = {
            name: branch
            for name, branch in leaves.items()
            if any(f"{column}.".startswith(f"{name}.") for column in requested)
            or (request.columns is None and _is_scalar_branch(branch))
        }
        other_names = [name for name in leaves if name not in branches]  # suggested in error messages
        block_size = _find_largest_block(events, list(branches.values()))
        for rows in request.split_rows(events.num_entries, max(len(branches), 1), block_size):
            arrays: Columns = {}
            for name, branch in branches.items():
                arrays |= _flatten_record(name, branch.array(entry_start=rows.start, entry_stop=rows.stop))
            scalar_names = [name for name, array in arrays.items() if array.ndim == 1]
            names = request.select_names([*arrays, *other_names], scalar_names)
            yield {name: arrays.pop(name) for name in names}


def _find_largest_block(events: Any, branches: list[Any]) -> int:
    """Return the entry count of the largest basket or cluster, which is always decompressed as a whole."""
    if hasattr(events, "cluster_summaries"):
        return max((int(cluster.num_entries) for cluster in events.cluster_summaries), default=1)
    return max((int(np.diff(branch.entry_offsets).max(initial=1)) for branch in branches), default=1)


def get_efficiency_histograms(efficiency: Any) -> tuple[Any, Any]:
    """Return the histograms of the passed and of all events of a TEfficiency."""
    return efficiency.member("fPassedHistogram"), efficiency.member("fTotalHistogram")


def _tabulate_efficiency(passed: Any, total: Any) -> Columns:
    """Return the centres and counts of the filled bins, for a binomial likelihood."""
    if not np.allclose(total.values(), total.variances()):
        raise InputError("The TEfficiency is weighted, so it has no binomial counts. Use Points.read.")
    mask = total.values() > 0
    return dict(select_bin_centers(total, mask), passed=passed.values()[mask], total=total.values()[mask])


def select_bin_centers(histogram: Any, mask: Any) -> Columns:
    """Return the centres of the bins in `mask`, as the columns x, y and z of as many axes as there are."""
    axes = zip("xyz", histogram.axes, np.nonzero(mask), strict=False)
    return {name: axis.centers()[indices] for name, axis, indices in axes}


def _iterate_leaves(parent: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaf branches or fields. Members of a record have dotted names, such as `muon.pt`."""
    for child in parent.values(recursive=False):
        # The sub-branches of a TTree may repeat their parent's name.
        name = prefix + child.name.removeprefix(parent.name.rstrip(".") + ".") if prefix else child.name
        if child.keys(recursive=False):
            yield from _iterate_leaves(child, name.rstrip(".") + ".")
        else:
            yield name, child


def _flatten_record(name: str, array: Any) -> Columns:
    """Split a branch that holds a record: a leaf list, such as "pt/F:q/I", or an unsplit object."""
    if array.ndim > 1 or not array.fields:
        return {name: array}
    parts = (_flatten_record(f"{name}.{key}", array[key]) for key in filter(str.isidentifier, array.fields))
    return {member: values for part in parts for member, values in part.items()}


def _is_scalar_branch(branch: Any) -> bool:
    """Accept a record only if its size is fixed, because uproot deserialises other records one by one."""
    try:
        sample = branch.array(entry_stop=0)
    except ValueError, NotImplementedError, TypeError:  # a C++ class that uproot cannot interpret
        return False
    return sample.ndim == 1 and (not sample.fields or hasattr(branch.interpretation, "from_dtype"))
