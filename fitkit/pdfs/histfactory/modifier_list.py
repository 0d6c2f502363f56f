"""The modifiers of a sample, with the numerous `NormSys` and `HistoSys` in columns."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from fitkit.pdfs.histfactory.modifiers import HistoSys, Modifier, NormSys


class VariationTable(NamedTuple):
    """Modifiers of one `kind` and `interpolation`. The other fields have one entry per modifier."""

    kind: type[NormSys | HistoSys]
    interpolation: str
    parameters: Sequence[Any]
    down: Any
    up: Any

    def build_records(self) -> list[Modifier]:
        down, up = (map(float, values) if self.kind is NormSys else values for values in (self.down, self.up))
        rows = zip(self.parameters, down, up, strict=True)
        return [self.kind(*row, self.interpolation) for row in rows]


class ModifierList:
    """Modifiers as `tables` and `others`, from which the model is built, and as `records` for the user.

    A published model has thousands of variations. Its reader fills the tables directly, and their records
    are created only on request.

    Parameters
    ----------
    tables, others
        The variations, by any key, and the remaining modifiers. Values in `tables` must be valid.
    keys
        For each modifier in order, the key of its table, or another value if it is in `others`.
    """

    def __init__(
        self, tables: Mapping[Any, VariationTable], others: Sequence[Modifier], keys: Sequence[Hashable]
    ) -> None:
        self.tables, self.others = list(tables.values()), others
        self._table_keys, self._keys = list(tables), keys

    @classmethod
    def from_records(cls, records: Iterable[Modifier]) -> ModifierList:
        records, groups, others = tuple(records), dict[tuple[Any, str], list[Any]](), []
        for record in records:
            if isinstance(record, NormSys | HistoSys):
                kind = NormSys if isinstance(record, NormSys) else HistoSys
                groups.setdefault((kind, record.interpolation), []).append(record)
            else:
                others.append(record)
        tables = {
            key: VariationTable(*key, *zip(*[(m.parameter, m.down, m.up) for m in group], strict=True))
            for key, group in groups.items()
        }
        modifiers = cls(tables, others, ())
        modifiers.records = records
        return modifiers

    @cached_property
    def records(self) -> tuple[Modifier, ...]:
        groups = (iter(table.build_records()) for table in self.tables)
        iterators, others = dict(zip(self._table_keys, groups, strict=True)), iter(self.others)
        return tuple(next(iterators.get(key, others)) for key in self._keys)

    def __len__(self) -> int:
        return len(self.others) + sum(len(table.parameters) for table in self.tables)
