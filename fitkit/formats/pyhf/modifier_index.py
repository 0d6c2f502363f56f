"""All modifiers of a pyhf workspace as columns, so that no Python function runs once per modifier."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fitkit.errors import InputError
from fitkit.formats.declarations import validate_unique_names
from fitkit.formats.pyhf.schema import Channel, Variation
from fitkit.formats.sources import prefix_errors
from fitkit.graph import Parameter
from fitkit.pdfs.histfactory.modifier_list import VariationTable
from fitkit.pdfs.histfactory.modifiers import HistoSys, NormSys

#: The form of the data of each type of modifier.
_DATA_FORMS = frozendict(
    normsys='{"hi": number, "lo": number}',
    histosys='{"hi_data": [numbers], "lo_data": [numbers]}',
    staterror="[numbers]",
    shapesys="[numbers]",
    shapefactor="null",
    normfactor="null",
    lumi="null",
)
_TYPES = tuple(_DATA_FORMS)
_TYPE_CODES = {name: code for code, name in enumerate(_TYPES)}


class ModifierIndex:
    """The validated modifiers of `channels`, in the order of the file. A *row* is an index in `samples`."""

    def __init__(self, channels: Sequence[Channel]) -> None:
        #: Each sample, after the name of its channel.
        self.samples = [(channel.name, sample) for channel in channels for sample in channel.samples]
        self._validate_samples(channels)
        counts = [len(sample.modifiers) for _, sample in self.samples]
        self._offsets, self._rows = [0, *itertools.accumulate(counts)], np.arange(len(counts)).repeat(counts)
        modifiers = list(itertools.chain.from_iterable([sample.modifiers for _, sample in self.samples]))
        self._modifiers = np.fromiter(modifiers, object, len(modifiers))
        self._types = [modifier.type for modifier in modifiers]
        self._type_codes = np.frombuffer(bytes(map(_TYPE_CODES.__getitem__, self._types)), np.uint8)
        self._first_uses: dict[str, int] = {}
        first_uses = map(self._first_uses.setdefault, [m.name for m in modifiers], itertools.count())
        #: For each modifier, the index of the first that has its name.
        self._name_codes = np.fromiter(first_uses, np.intp, len(modifiers))
        self._validate_unique_names()
        self._data = {kind: self._collect_data(kind) for kind in dict.fromkeys(self._types)}
        #: For each name, the type of modifier that determines its parameters.
        self.kinds = self._collect_kinds()

    def prefix_errors(self, row: int) -> prefix_errors:
        """Return a context in which an `InputError` names the sample `row`."""
        channel, sample = self.samples[row]
        return prefix_errors(f"Channel {channel!r}, sample {sample.name!r}")

    def get_types(self, row: int) -> list[Any]:
        """Return the type of each modifier of the sample `row`."""
        return self._types[self._offsets[row] : self._offsets[row + 1]]

    def select_modifiers(self, *kinds: str) -> Iterator[tuple[int, Any]]:
        """Yield the row and the record of each modifier whose type is one of `kinds`."""
        indices = self._find_indices(*kinds)
        return zip(self._rows[indices].tolist(), self._modifiers[indices].tolist(), strict=True)

    def build_tables(self, parameters: Mapping[str, Parameter]) -> list[dict[str, VariationTable]]:
        """Return the tables of the normsys and histosys modifiers of each sample, by their type."""
        by_code = np.empty(len(self._modifiers), object)
        for name, code in self._first_uses.items():
            by_code[code] = parameters.get(name)
        tables: list[dict[str, VariationTable]] = [{} for _ in self.samples]
        for kind, split_values in (("normsys", self._split_factors), ("histosys", self._split_templates)):
            if kind in self._data:
                indices = self._find_indices(kind)
                arguments = by_code[self._name_codes[indices]].tolist()
                bounds = self._rows[indices].searchsorted(np.arange(len(tables) + 1)).tolist()
                parts = {row: slice(a, b) for row, (a, b) in enumerate(itertools.pairwise(bounds)) if a < b}
                for row, table in zip(parts, split_values(parts, arguments), strict=True):
                    tables[row][kind] = table
        return tables

    def _split_factors(self, parts: dict[int, slice], arguments: list[Any]) -> list[VariationTable]:
        data = self._data["normsys"]
        down, up = (
            np.array([value.lo for value in data], float),
            np.array([value.hi for value in data], float),
        )
        for index in np.flatnonzero((down <= 0) | (up <= 0)).tolist():
            with self.prefix_errors(self._rows[self._find_indices("normsys")[index]]):
                NormSys(arguments[index], data[index].lo, data[index].hi)  # Raises its own error.
        return [VariationTable(NormSys, "code4", arguments[p], down[p], up[p]) for p in parts.values()]

    def _split_templates(self, parts: dict[int, slice], arguments: list[Any]) -> list[VariationTable]:
        data, tables = self._data["histosys"], []
        downs, ups = [value.lo_data for value in data], [value.hi_data for value in data]
        for part in parts.values():
            templates: Any = downs[part] + ups[part]
            if len(set(map(len, templates))) == 1:  # Otherwise `Sample` reports the modifier.
                values = np.fromiter(itertools.chain.from_iterable(templates), float)
                templates = values.reshape(len(templates), len(templates[0]))
            count = len(templates) // 2
            tables.append(
                VariationTable(HistoSys, "code4p", arguments[part], templates[:count], templates[count:])
            )
        return tables

    def _find_indices(self, *kinds: str) -> Any:
        return np.array([kind in kinds for kind in _TYPES]).take(self._type_codes).nonzero()[0]

    def _validate_samples(self, channels: Sequence[Channel]) -> None:
        for channel in channels:
            validate_unique_names([sample.name for sample in channel.samples], f"sample of {channel.name!r}")
            first = channel.samples[0]
            for sample in channel.samples:
                if len(sample.data) != len(first.data):
                    raise InputError(
                        f"Channel {channel.name!r:.100}, sample {sample.name!r:.100}: data has "
                        f"{len(sample.data)} values, but needs {len(first.data)}, as in {first.name!r:.100}."
                    )

    def _validate_unique_names(self) -> None:
        """Reject two modifiers of one sample that have the same type and name."""
        count = len(self._modifiers)
        keys = np.sort((self._rows * len(_TYPES) + self._type_codes) * count + self._name_codes)
        for key in keys[1:][keys[1:] == keys[:-1]].tolist():
            row, type_code = divmod(key // count, len(_TYPES))
            with self.prefix_errors(row):
                validate_unique_names(
                    [self._modifiers[key % count].name] * 2, f"{_TYPES[type_code]} modifier"
                )

    def _collect_data(self, kind: str) -> list[Any]:
        """Return the data of all modifiers of the type `kind`, after validating their form."""
        indices = self._find_indices(kind)
        values = [modifier.data for modifier in self._modifiers[indices].tolist()]
        if not all(mask := _check_data_forms(kind, values)):
            index = indices[mask.index(False)]
            with self.prefix_errors(self._rows[index]):
                raise InputError(
                    f"The data of the {kind} {self._modifiers[index].name!r:.100} must have the form "
                    f"{_DATA_FORMS[kind]}."
                )
        return values

    def _collect_kinds(self) -> dict[str, str]:
        kind_codes = np.where(
            self._type_codes == _TYPE_CODES["histosys"], _TYPE_CODES["normsys"], self._type_codes
        )
        for index in np.flatnonzero(kind_codes != kind_codes[self._name_codes]).tolist():
            first, other = self._modifiers[self._name_codes[index]], self._modifiers[index]
            raise InputError(
                f"{other.name!r} is both a {first.type} and a {other.type}, which cannot share parameters. "
                "Rename one."
            )
        codes = kind_codes.tolist()
        return {name: _TYPES[codes[index]] for name, index in self._first_uses.items()}


def _check_data_forms(kind: str, values: list[Any]) -> list[bool]:
    if kind == "normsys":
        return [
            type(v) is Variation and v.hi_data is v.lo_data is None and v.hi is not None and v.lo is not None
            for v in values
        ]
    if kind == "histosys":
        return [
            type(v) is Variation and v.hi is v.lo is None and v.hi_data is not None and v.lo_data is not None
            for v in values
        ]
    return [v is None if _DATA_FORMS[kind] == "null" else type(v) is list for v in values]
