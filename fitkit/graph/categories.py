"""Observables with a finite list of values, such as a flavour tag or a detector region."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fitkit.errors import InputError
from fitkit.graph.expression import Array, Expression, is_number
from fitkit.graph.parameter import validate_label, validate_name
from fitkit.graph.tables import Axis, Column, Observable

MAX_CATEGORY_VALUES = 1000


class Category(Observable):
    """An observable with listed integer values, which may have labels.

    A PDF whose formula holds a category is normalised and sampled over it too, so that
    Σ_category ∫ pdf dx = 1, unless the PDF is `conditional_on` it.

    Parameters
    ----------
    name : str
        The name of the data column, which holds values or labels.
    values : sequence of int, sequence of str, or mapping of str to int
        The values; or the labels, whose values are 0, 1, ... unless all spell integers; or the value of
        each label. At most 1000.
    label : str, optional
        The text that replaces `name` in plots and LaTeX.

    Attributes
    ----------
    codes : tuple of int
        The values in ascending order.
    labels : tuple of str or None
        The label of each of `codes`.

    Examples
    --------
    >>> import fitkit as fk
    >>> tag = fk.Category("tag", {"B0": 1, "B0bar": -1})
    >>> fk.Generic(1 + 0.5 * tag, tag).pdf(["B0", "B0bar"])
    array([0.75, 0.25])
    >>> (tag == "B0").evaluate([1, -1])
    array([1., 0.])
    """

    __slots__ = ("codes", "labels", "value_column")
    is_discrete = True
    codes: tuple[int, ...]
    labels: tuple[str, ...] | None
    #: `codes` as a table, on which requirements are checked.
    value_column: Column

    def __new__(cls, name: str, values: Any, *, label: str = "") -> Category:
        validate_name("Category", name)
        codes, labels = _parse_values(name, values)
        return cls._intern(
            (name, codes, labels, validate_label(name, label)),
            low=float(codes[0]), high=float(codes[-1]), codes=codes, labels=labels,
            value_column=Column(name, Axis(f"values of {name!r}"), codes), label=label, unit="",
        )  # fmt: skip

    def __init__(self, name: str, values: Any, *, label: str = "") -> None:
        """Do nothing: `__new__` returns the interned instance, which is already initialised."""

    @property
    def definition(self) -> list[int] | dict[str, int]:
        """The `values` argument that constructs this category."""
        return list(self.codes) if self.labels is None else dict(zip(self.labels, self.codes, strict=True))

    @property
    def edges(self) -> Array:
        """The edges of a histogram with one bin per value."""
        codes = np.array(self.codes, dtype=float)
        return np.concatenate([codes[:1] - 0.5, (codes[:-1] + codes[1:]) / 2, codes[-1:] + 0.5])

    def get_code(self, key: Any) -> int:
        """Return the value of `key`, which is a label or a value. Raise `InputError` if it is not listed."""
        if isinstance(key, str) and self.labels and key in self.labels:
            return self.codes[self.labels.index(key)]
        if (is_number(key) or (isinstance(key, str) and _is_integer_text(key))) and float(key) in self.codes:
            return int(float(key))
        raise InputError(
            f"{key!r:.60} is not listed in {self!r:.200}. Add it to the category, or remove the events "
            "that have it."
        )

    def narrow_intervals(self, low: Array, high: Array) -> tuple[Array, Array]:
        """Move each bound inside the range inwards to a value. Without a value between them, they cross."""
        codes = np.array(self.codes, dtype=float)
        first = codes.take(np.searchsorted(codes, low), mode="clip")
        last = codes.take(np.searchsorted(codes, high, side="right") - 1, mode="clip")
        return np.where(low < self.low, low, np.maximum(low, first)), np.where(
            high > self.high, high, np.minimum(high, last)
        )

    def encode_labels(self, values: Any) -> Any:
        array = np.asarray(values)
        if array.dtype.kind not in "UTO":
            return values
        codes = {key: self.get_code(key) for key in dict.fromkeys(array.ravel().tolist())}
        return np.array([codes[key] for key in array.ravel().tolist()], dtype=float).reshape(array.shape)

    def encode_column(self, values: Any) -> Array:
        """Convert a data column of labels or values to values. Raise `InputError` for an unlisted one."""
        codes: Array = self.encode_labels(values)
        for code in codes[~np.isin(codes, self.codes)][:1].tolist():
            self.get_code(code)
        return codes

    def decode_labels(self, values: Array) -> Any:
        return values if self.labels is None else np.array(self.labels)[np.searchsorted(self.codes, values)]

    def __eq__(self, other: object) -> Expression:  # type: ignore[override]
        return super().__eq__(self.get_code(other) if isinstance(other, str) else other)

    def __ne__(self, other: object) -> Expression:  # type: ignore[override]
        return super().__ne__(self.get_code(other) if isinstance(other, str) else other)

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Category({self.name!r}, {self.definition!r}{f', label={self.label!r}' * bool(self.label)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Category, label=self.label), (self.name, self.definition)


def _is_integer_text(text: str) -> bool:
    return re.fullmatch(r"[+-]?[0-9]+", text) is not None


def _parse_values(name: str, values: Any) -> tuple[tuple[int, ...], tuple[str, ...] | None]:
    """Return the ascending values of a category, and their labels."""
    keys: list[Any] = list(values) if np.iterable(values) and not isinstance(values, str) else []
    keys = sorted(keys, key=str) if isinstance(values, set | frozenset) else keys
    has_labels = all(isinstance(key, str) for key in keys)
    codes = keys
    if isinstance(values, Mapping):
        codes = list(values.values()) if has_labels else []
    elif has_labels:
        # A text reader converts a column of such labels to numbers.
        codes = list(map(int, keys) if all(map(_is_integer_text, keys)) else range(len(keys)))
    is_valid = all(is_number(code) and abs(code) < 2**52 and float(code).is_integer() for code in codes)
    if not (
        is_valid and 0 < len(codes) <= MAX_CATEGORY_VALUES and len(set(codes)) == len(set(keys)) == len(keys)
    ):
        raise InputError(
            f"Category {name!r}: values must be 1 to {MAX_CATEGORY_VALUES} different integers or labels, or "
            f"a mapping from labels to different integers, but got {values!r:.80}. Write [-1, 0, 1], "
            '["barrel", "endcap"] or {"B0": 1, "B0bar": -1}.'
        )
    order = np.argsort(codes).tolist()
    return tuple(int(codes[k]) for k in order), tuple(str(keys[k]) for k in order) if has_labels else None
