"""Codecs, which convert between objects and the entries of a saved file.

A file type's name and keys are part of the format, so they never change. A new key needs a default with
which older files keep their meaning. Encoders read only public attributes, and decoders call only public
constructors. `RecordCodec` derives both directions from one declaration. `FunctionCodec` is for graphs,
costs and format conversions.
"""

import copy
import functools
import inspect
import operator
import types
import typing
from collections.abc import Callable, Mapping, Sized
from typing import Any

import attrs
import numpy as np

from fitkit.errors import InputError

#: The maximum nesting depth of lists and mappings within one value.
MAX_VALUE_DEPTH = 32
#: The value of a key that is left out of an entry.
OMITTED: Any = sentinel("OMITTED")

#: One item per axis: a length, -1 for any length, or a symbol that has the same length in all keys of an
#: entry. A first symbol that starts with "*" matches any number of leading axes.
type Shape = tuple[int | str, ...]


class MissingCodeError(InputError):
    """The file is valid, but refers to a user-defined class, function or operation that is not available."""


class Entry:
    """The encoded form of one object: its file type, and the values of its keys that are not `OMITTED`."""

    def __init__(self, file_type: str, /, **arguments: Any) -> None:
        self.file_type = file_type
        self.arguments = {key: value for key, value in arguments.items() if value is not OMITTED}


@attrs.frozen
class Key:
    """The declaration of one key of a `RecordCodec`."""

    #: The type, enforced on load. Values declared as `dict`, `list`, `tuple[X, ...]`, `frozenset` or `bool`
    #: are converted to that type in both directions.
    annotation: Any
    #: The name of the attribute and constructor argument, if it is not that of the key. A callable is a
    #: getter, and the constructor argument then has the name of the key.
    attribute: str | Callable[[Any], Any] | None = None
    #: A value equal to the default is not written, and an absent key has this value.
    default: Any = attrs.field(default=OMITTED, kw_only=True)
    #: Whether the default is written too.
    writes_default: bool = attrs.field(default=False, kw_only=True)
    #: The shape of an array, or the length of a list or mapping. It is not checked for None.
    shape: Shape | None = attrs.field(default=None, kw_only=True)
    #: Applied on load to a validated value that is not None.
    converter: Callable[[Any], Any] | None = attrs.field(default=None, kw_only=True)


class RecordCodec:
    """Encodes and decodes a class from the declaration of its keys.

    `classes` is the class, or a tuple of those that are written with `file_type`. `constructor` receives
    every key as a keyword argument, and defaults to the first class. Each of `keys` is a `Key` or a type.
    """

    def __init__(
        self,
        file_type: str,
        classes: type | tuple[type, ...],
        constructor: Callable[..., Any] | None = None,
        /,
        **keys: Any,
    ) -> None:
        self.file_type = file_type
        self.classes = classes if isinstance(classes, tuple) else (classes,)
        self._constructor = constructor or self.classes[0]
        self._keys = {name: key if isinstance(key, Key) else Key(key) for name, key in keys.items()}

    def encode_object(self, item: Any) -> Entry:
        arguments = {}
        for name, key in self._keys.items():
            getter = key.attribute if callable(key.attribute) else operator.attrgetter(key.attribute or name)
            value = _convert_container(getter(item), key.annotation)
            value = sorted(value) if isinstance(value, frozenset) else value
            arguments[name] = value if key.writes_default else omit_default(value, key.default)
        return Entry(self.file_type, **arguments)

    def decode_object(self, values: Mapping[str, Any]) -> Any:
        if unknown_keys := values.keys() - self._keys.keys():
            raise InputError(f"the key {min(unknown_keys)!r:.60} is not one of {list(self._keys)}.")
        arguments: dict[str, Any] = {}
        symbols: dict[str, Any] = {}
        for name, key in self._keys.items():
            if name in values:
                value = _validate_type(name, values[name], key.annotation)
            elif key.default is OMITTED:
                raise InputError(f"the required key {name!r} is missing.")
            else:
                value = copy.copy(key.default)
            if name in values and value is not None:
                if key.shape is not None:
                    _match_shape(name, value, key.shape, symbols)
                value = key.converter(value) if key.converter else value
            arguments[key.attribute if isinstance(key.attribute, str) else name] = value
        return self._constructor(**arguments)


class FunctionCodec:
    """A hand-written codec. The parameters of `decoder` are the keys, and their annotations are enforced.

    `encoder` converts instances of `classes` to an `Entry`. Both are absent for a file type that another
    encoder emits. To share a decoder between file types, bind positional arguments with `functools.partial`.
    """

    def __init__(
        self,
        file_type: str,
        decoder: Callable[..., Any],
        encoder: Callable[[Any], Entry] | None = None,
        *classes: type,
    ) -> None:
        self.file_type, self.classes = file_type, classes
        self._decoder, self._encoder = decoder, encoder

    @functools.cached_property
    def _annotations(self) -> dict[str, Any]:
        return {
            name: parameter.annotation
            for name, parameter in inspect.signature(self._decoder).parameters.items()
            if parameter.kind is not parameter.VAR_KEYWORD and parameter.annotation is not parameter.empty
        }

    def encode_object(self, item: Any) -> Entry:
        assert self._encoder is not None
        return self._encoder(item)

    def decode_object(self, values: Mapping[str, Any]) -> Any:
        expected = self._annotations
        return self._decoder(**{k: _validate_type(k, v, expected.get(k, Any)) for k, v in values.items()})


type Codec = RecordCodec | FunctionCodec


def omit_default(value: Any, default: Any) -> Any:
    """Return `OMITTED` if `value` has the type and value of `default`, and otherwise `value`."""
    return OMITTED if type(value) is type(default) and value == default else value


def validate_shape(shape: Shape, /, **values: Any) -> None:
    """Raise `InputError` unless each array, list or mapping in `values` is None or matches `shape`."""
    symbols: dict[str, Any] = {}
    for name, value in values.items():
        if value is not None:
            _match_shape(name, value, shape, symbols)


def restore_tuples(value: Any) -> Any:
    """Restore the tuples in a label or mapping key, which a file holds as lists."""
    return tuple(map(restore_tuples, value)) if isinstance(value, list) else value


def _match_shape(name: str, value: Any, shape: Shape, symbols: dict[str, Any]) -> None:
    """Check `value` against `shape`, and bind the symbols that are not yet in `symbols`."""
    is_collection = isinstance(value, Sized) and not isinstance(value, np.ndarray)
    actual = (len(value),) if is_collection else np.shape(value)
    lengths: tuple[Any, ...] = actual
    if shape and str(shape[0]).startswith("*"):
        split = max(len(actual) - len(shape) + 1, 0)
        lengths = (actual[:split], *actual[split:])
    if len(lengths) != len(shape) or any(
        length != symbols.setdefault(axis, length) if isinstance(axis, str) else axis not in (length, -1)
        for axis, length in zip(shape, lengths, strict=True)
    ):
        expected = tuple(symbols.get(axis, axis) if isinstance(axis, str) else axis for axis in shape)
        raise InputError(f"{name!r} has the shape {actual}, but the expected shape is {expected}.")


def _resolve_annotation(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return the origin and arguments of `annotation`, with `type` aliases expanded."""
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if isinstance(origin, typing.TypeAliasType):
        return _resolve_annotation(origin.__value__[arguments] if arguments else origin.__value__)
    return origin, arguments


def _convert_container(value: Any, annotation: Any) -> Any:
    """Convert `value` to the builtin type that `annotation` names, alone or in a union with None."""
    origin, arguments = _resolve_annotation(annotation)
    if origin is types.UnionType and arguments[1:] == (types.NoneType,):
        origin, _ = _resolve_annotation(arguments[0])
    if value is None or origin not in (dict, list, tuple, frozenset, bool):
        return value
    return origin(value.tolist() if isinstance(value, np.ndarray) else value)


def _validate_type(name: str, value: Any, annotation: Any) -> Any:
    if not _has_type(value, annotation):
        raise InputError(f"{name!r} cannot be {type(value).__name__} {value!r:.40}.")
    return _convert_container(value, annotation)


def _has_type(value: Any, annotation: Any) -> bool:
    if annotation is Any:
        return True
    origin, arguments = _resolve_annotation(annotation)
    if origin is types.UnionType:
        return any(_has_type(value, argument) for argument in arguments)
    if origin in (float, int):
        return type(value) in (origin, int)
    if origin in (list, tuple, frozenset):
        return isinstance(value, list) and all(_has_type(item, arguments[0]) for item in value)
    if not isinstance(value, origin):
        return False
    if origin is np.ndarray:
        return bool(np.issubdtype(value.dtype, typing.get_args(arguments[1])[0]))
    return origin is not dict or all(
        _has_type(key, arguments[0]) and _has_type(item, arguments[1]) for key, item in value.items()
    )
