"""Encoding of objects as a flat list of entries in dependency order."""

import math
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fitkit.errors import InputError
from fitkit.graph import Parameter
from fitkit.graph.parameter import sort_parameters_by_creation
from fitkit.pdfs import PDF
from fitkit.storage.codec import MAX_VALUE_DEPTH, Entry
from fitkit.storage.codecs import CODECS_BY_CLASS
from fitkit.storage.codecs.formulae import FormulaEncoder
from fitkit.storage.codecs.models import ModelSizeValidator, encode_pdf

_MAX_INTEGER = 2**256


class Writer:
    """Collects the entries of objects. An object that is referenced several times gets one entry."""

    def __init__(self, custom: Mapping[str, Any]) -> None:
        self._custom = {id(item): name for name, item in custom.items()}
        self._formulae, self._nesting = FormulaEncoder(self._custom), ModelSizeValidator()
        #: By id: the object, retained so that its id is not reused, and its shared JSON reference.
        self._references: dict[int, tuple[Any, dict[str, int]]] = {}
        self._entries: dict[int, dict[str, Any]] = {}

    def encode_value(self, value: Any) -> Any:
        """Return the JSON for `value`. `collect_entries` later fills in the indices of its references."""
        dependencies: list[Any] = []
        encoded = self._encode_json(value, dependencies, 0)
        # Iterative depth-first search. open_entries holds the entries with dependencies still to encode.
        open_entries: dict[int, dict[str, Any]] = {}
        pending: list[Iterator[Any]] = [iter(dependencies)]
        while pending:
            for item in pending[-1]:
                if id(item) in open_entries:
                    raise InputError(f"a {type(item).__name__} that contains itself. Remove the cycle.")
                if id(item) not in self._entries:
                    entry, dependencies = self._encode_object(item), []
                    arguments = {k: self._encode_json(v, dependencies, 0) for k, v in entry.arguments.items()}
                    open_entries[id(item)] = {"type": entry.file_type, **arguments}
                    pending.append(iter(dependencies))
                    break
            else:
                pending.pop()
                if open_entries:
                    key, self._entries[key] = open_entries.popitem()
                    self._nesting.validate_size(self._references[key][0])
        return encoded

    def collect_entries(self) -> list[dict[str, Any]]:
        """Return all entries. Parameters come first, in creation order, which sets their order in results."""
        objects = (self._references[key][0] for key in self._entries)
        parameters = sort_parameters_by_creation(item for item in objects if isinstance(item, Parameter))
        order = list(dict.fromkeys([*map(id, parameters), *self._entries]))
        for index, key in enumerate(order):
            self._references[key][1]["ref"] = index
        return [self._entries[key] for key in order]

    def _encode_object(self, item: Any) -> Entry:
        cls = type(item)
        if cls in CODECS_BY_CLASS:
            return CODECS_BY_CLASS[cls].encode_object(item)
        if id(cls) in self._custom:
            name = self._custom[id(cls)]
            return Entry("custom PDF", name=name, arguments=encode_pdf(name, item).arguments)
        if isinstance(item, PDF):
            raise InputError(
                f"the PDF class {cls.__name__}, whose code is not saved. Pass custom=[{cls.__name__}] "
                "to both fk.save and fk.load."
            )
        entry = item if isinstance(item, Entry) else self._formulae.encode_graph_object(item)
        if entry is None:
            raise InputError(
                f"an object of type {cls.__name__}, which the format does not support. Save its "
                "constructor arguments, or use pickle."
            )
        return entry

    def _encode_json(self, value: Any, dependencies: list[Any], depth: int) -> Any:
        """Return the JSON for `value`, and append the objects that it references to `dependencies`."""
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            value = value.item()
        if depth > MAX_VALUE_DEPTH:
            raise InputError(f"lists or mappings nested more than {MAX_VALUE_DEPTH} deep. Flatten them.")
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": str(value)}
        if isinstance(value, int) and abs(value) > _MAX_INTEGER:
            raise InputError("an integer of more than 256 bits. Convert it to a float or to text.")
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) in (list, tuple):
            return [self._encode_json(element, dependencies, depth + 1) for element in value]
        if isinstance(value, dict | frozendict | types.MappingProxyType):
            return {"map": [self._encode_json(pair, dependencies, depth) for pair in value.items()]}
        dependencies.append(value)
        return self._references.setdefault(id(value), (value, {}))[1]
