"""Options that override the inferred format of a text table."""

from typing import Any

import attrs

from fitkit.data.readers.selection import normalise_names
from fitkit.errors import InputError


@attrs.frozen(kw_only=True)
class TableOptions:
    """The options of `Dataset.read` for text tables. Most files need none."""

    #: The number of the table to read, counting from 1; or "all" to read the file as one table.
    table: int | str | None = None
    #: One character; " " matches any sequence of spaces and tabs.
    delimiter: str | None = None
    #: The decimal mark, "." or ",".
    decimal: str | None = None
    #: The character that separates groups of thousands.
    thousands: str | None = None
    #: The number of the line with the names, counting from 1; or False if there is none.
    header: int | None = None
    #: A name for each column, overriding the header.
    names: Any = None
    #: The number of lines to skip at the start of the file.
    skip: int = 0
    #: The number of lines to skip at the end of the file, excluding blank lines.
    footer: int | None = None
    #: The prefix of comment lines; "" for no comments. By default "#".
    comment: str | None = None
    #: Additional strings that denote a missing value.
    missing: list[str] = attrs.field(default=(), converter=normalise_names)
    #: Columns to keep as text.
    text: list[str] = attrs.field(default=(), converter=normalise_names)
    encoding: str = "utf-8"

    def __attrs_post_init__(self) -> None:
        for name in ("delimiter", "thousands"):
            value = getattr(self, name)
            is_character = isinstance(value, str) and len(value) == 1
            self._validate_option(name, value is None or is_character, "one character")
        for name in ("skip", "footer", "header"):
            value = getattr(self, name) or 0
            self._validate_option(name, isinstance(value, int) and value >= 0, "an integer >= 0")
        self._validate_option("header", self.header is False or self.header != 0, "at least 1, or False")
        is_table = self.table in (None, "all") or (isinstance(self.table, int) and self.table > 0)
        self._validate_option("table", is_table, 'at least 1, or "all"')
        self._validate_option("decimal", self.decimal in (None, ".", ","), '"." or ","')
        are_distinct = self.decimal is None or self.thousands != self.decimal
        self._validate_option("thousands", are_distinct, "different from decimal")
        self._validate_option("comment", isinstance(self.comment, str | None), "a str")

    def _validate_option(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise InputError(f"The option {name} must be {expected}, but got {getattr(self, name)!r}.")

    @property
    def decimal_mark(self) -> str | None:
        """The decimal mark that `decimal` or `thousands` implies, or None."""
        return self.decimal or {",": ".", ".": ","}.get(self.thousands or "")
