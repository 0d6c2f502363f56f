"""Decoding of a list of entries into objects. All file content is untrusted."""

import re
from collections.abc import Mapping
from typing import Any

from fitkit.errors import InputError
from fitkit.graph import Expression
from fitkit.graph.tables import EVENTS, Axis
from fitkit.pdfs.histfactory.modifiers import BinModifier
from fitkit.storage.codec import MAX_VALUE_DEPTH, FunctionCodec, MissingCodeError, restore_tuples
from fitkit.storage.codecs import CODECS_BY_FILE_TYPE
from fitkit.storage.codecs.models import ModelSizeValidator, decode_pdf

_NON_FINITE_FLOATS = ("nan", "inf", "-inf")


def reject_unreduced_formulae(value: Any) -> None:
    """Reject a formula in `value` with a table or grid axis, which is valid only inside another formula."""
    if isinstance(value, list | dict):
        for element in value.values() if isinstance(value, dict) else value:
            reject_unreduced_formulae(element)
    elif isinstance(value, Expression) and value.axes - {EVENTS} and value.op != "stack":
        raise InputError(f"the formula {value!s:.60} has a table or grid axis that is not summed over")


class Reader:
    """Decodes entries in file order, so that a reference always points to a decoded object."""

    def __init__(self, custom: Mapping[str, Any]) -> None:
        self._custom, self._nesting = custom, ModelSizeValidator()
        self._objects: list[Any] = []
        decoders: Any = {"custom PDF": self._decode_custom_pdf, "custom function": self._get_custom_code}
        self._codecs = CODECS_BY_FILE_TYPE | {name: FunctionCodec(name, decoders[name]) for name in decoders}

    def decode_entry(self, entry: Any) -> None:
        index, file_type = len(self._objects), entry.get("type") if isinstance(entry, dict) else None
        if not isinstance(file_type, str):
            raise InputError(f"The file is damaged: entry {index} has no type. Save it again.")
        codec = self._codecs.get(file_type)
        if codec is None:
            raise InputError(
                f"Entry {index} has the unknown type {file_type!r:.60}. The file is damaged, or was "
                "written by a newer fitkit. In that case, upgrade fitkit."
            )
        try:
            arguments = {
                name: self.decode_value(element) for name, element in entry.items() if name != "type"
            }
            item = codec.decode_object(arguments)
            if not isinstance(item, Expression | Axis | BinModifier):
                reject_unreduced_formulae(arguments)
            self._nesting.validate_size(item)
        except MissingCodeError, ImportError, MemoryError:
            raise
        except Exception as error:  # invalid arguments can make a constructor raise any exception
            reason = re.sub(r"^[\w.<>]+\(\) ", "the decoder ", str(error))[:400].rstrip(".")
            raise InputError(
                f"The file is damaged in entry {index}, of type {file_type!r}: {reason}. Save it again."
            ) from error
        self._objects.append(item)

    def decode_value(self, encoded: Any, depth: int = 0) -> Any:
        if depth > MAX_VALUE_DEPTH:
            raise InputError(f"values are nested more than {MAX_VALUE_DEPTH} deep")
        if isinstance(encoded, list):
            return [self.decode_value(element, depth + 1) for element in encoded]
        if not isinstance(encoded, dict):
            return encoded
        match list(encoded.items()):
            case [("ref", index)] if type(index) is int and 0 <= index < len(self._objects):
                return self._objects[index]
            case [("float", str(text))] if text in _NON_FINITE_FLOATS:
                return float(text)
            case [("map", list(pairs))] if all(type(pair) is list and len(pair) == 2 for pair in pairs):
                items = ([self.decode_value(element, depth + 1) for element in pair] for pair in pairs)
                mapping = {restore_tuples(key): value for key, value in items}
                if len(mapping) == len(pairs):
                    return mapping
        raise InputError(f"{encoded!s:.60} is neither a value nor a reference to an earlier entry")

    def _get_custom_code(self, name: str) -> Any:
        if name not in self._custom:
            raise MissingCodeError(
                f"The file was saved with {name!r:.80}, but contains no code. Define that class or function, "
                "and pass it in fk.load(path, custom=[...])."
            )
        return self._custom[name]

    def _decode_custom_pdf(self, name: str, arguments: dict[str, Any]) -> Any:
        return decode_pdf(self._get_custom_code(name), **arguments)
