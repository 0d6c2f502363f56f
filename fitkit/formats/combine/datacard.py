"""The parser of a datacard's text. It reads no other file."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from fitkit.errors import InputError
from fitkit.formats.declarations import validate_length, validate_unique_names
from fitkit.formats.sources import parse_number, prefix_errors

#: The types of nuisance parameters that have one entry for each column of the table of rates.
TABLE_TYPES = ("lnN", "lnU", "gmN", "shape", "shapeN", "shape?", "shapeN?")
_OTHER_TYPES = ("rateParam", "param", "extArg", "flatParam", "autoMCStats", "group")
_KEYWORDS = ("imax", "jmax", "kmax", "shapes", "bin", "observation", "process", "rate")


class Column(NamedTuple):
    """One process in one channel. A `rate` of -1 means the sum of its histogram."""

    channel: str
    process: str
    is_signal: bool
    rate: float


class Line(NamedTuple):
    """A line after the rates: `name kind arguments...`."""

    number: int
    name: str
    kind: str
    arguments: list[str]

    @property
    def label(self) -> str:
        return f"Line {self.number} ({self.name:.100} {self.kind:.20})"


@attrs.define
class Datacard:
    #: For each (channel, process), either of which may be "*": the file, then the patterns of the names.
    shapes: dict[tuple[str, str], list[str]] = attrs.Factory(dict)
    #: The observed count of each channel, or -1 for the sum of its histogram.
    observations: dict[str, float] = attrs.Factory(dict)
    columns: list[Column] = attrs.Factory(list)
    lines: list[Line] = attrs.Factory(list)


def parse_datacard(text: str) -> Datacard:
    card, rows = Datacard(), _skip_title(list(_split_rows(text)))
    counts = _parse_header(card, rows)
    for number, (name, *words) in rows:
        line = Line(number, name, words[0] if words else "", words[1:])
        if line.kind not in (*TABLE_TYPES, *_OTHER_TYPES) or not re.fullmatch(r"[^\[\]]+", name):
            raise InputError(
                f"{line.label} is unsupported. The types are {', '.join(TABLE_TYPES + _OTHER_TYPES)}."
            )
        card.lines.append(line)
    nuisances = [line.name for line in card.lines if line.kind in (*TABLE_TYPES, "param")]
    validate_unique_names(nuisances, "nuisance parameter")
    channels = dict.fromkeys(column.channel for column in card.columns)
    if card.observations and (unmatched := channels.keys() ^ card.observations.keys()):
        raise InputError(f"The channel {min(unmatched)!r} needs both an observation and rates.")
    actual_counts = {
        "imax": (len(channels), "channels"),
        "jmax": (len({column.process for column in card.columns}) - 1, "processes minus one"),
        "kmax": (len(nuisances), "nuisance parameters"),
    }
    for keyword, count in counts.items():
        actual, noun = actual_counts[keyword]
        if count not in ("*", str(actual)):
            raise InputError(
                f"{keyword} is {count:.20}, but the number of {noun} is {actual}. Correct it, or write *."
            )
    return card


def _split_rows(text: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(text.splitlines(), 1):
        if (words := line.partition("#")[0].split()) and not words[0].startswith("-"):
            yield number, words


def _skip_title(rows: list[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
    """Skip the free text before `imax`, such as the line "Combination of ..." of combineCards.py."""
    first_words = [words[0] for _, words in rows]
    start = next((index for index, word in enumerate(first_words) if word in _KEYWORDS), 0)
    return iter(rows[start:] if first_words[start : start + 1] == ["imax"] else rows)


def _parse_header(card: Datacard, rows: Iterator[tuple[int, list[str]]]) -> dict[str, str]:
    """Consume `rows` up to that of the rates, and return the declared counts."""
    counts, channels, process_rows = dict[str, str](), list[str](), list[list[str]]()
    for number, (keyword, *words) in rows:
        with prefix_errors(f"Line {number}"):
            keyword = "observation" if keyword == "Observation" else keyword
            if keyword not in _KEYWORDS or len(words) < (3 if keyword == "shapes" else 1):
                raise InputError(
                    f"{keyword!r:.60} is unsupported or incomplete. Before the rates, use {_KEYWORDS}."
                )
            if keyword == "shapes":
                if card.shapes.setdefault((words[1], words[0]), words[2:]) != words[2:]:
                    raise InputError(f"shapes for {words[:2]!s:.200} are defined twice. Remove one line.")
            elif keyword == "bin":
                channels = [f"bin{word}" if word[0].isdigit() else word for word in words]
            elif keyword == "observation":
                channels = channels or [f"bin{index + 1}" for index in range(len(words))]
                validate_unique_names(channels, "channel")
                validate_length(words, len(channels), "observation")
                card.observations = {
                    c: parse_number(w, "observation") for c, w in zip(channels, words, strict=True)
                }
            elif keyword == "process":
                process_rows.append(words)
            elif keyword == "rate":
                card.columns = _parse_columns(channels, process_rows, words)
                return counts
            else:
                counts[keyword] = words[0]
    raise InputError("The datacard has no line 'rate'. Add it after the two lines 'process'.")


def _parse_columns(channels: list[str], process_rows: list[list[str]], rates: list[str]) -> list[Column]:
    if len(process_rows) != 2:
        raise InputError(
            f"The rates must follow 2 lines 'process', of names and indices, not {len(process_rows)}."
        )
    is_swapped = all(re.fullmatch(r"-?\d+", word) for word in process_rows[0])
    names, indices = reversed(process_rows) if is_swapped else process_rows
    for label, words in (("bin", channels), ("process", indices), ("rate", rates)):
        validate_length(words, len(names), f"The line {label!r}")
    validate_unique_names([f"{n} in {c}" for c, n in zip(channels, names, strict=True)], "process")
    columns = [
        Column(channel, name, parse_number(index, "A process index") <= 0, parse_number(rate, "A rate"))
        for channel, name, index, rate in zip(channels, names, indices, rates, strict=True)
    ]
    for column in columns:
        if column.rate < 0 and column.rate != -1:
            raise InputError(
                f"The rate of {column.process!r} is {column.rate}, but must be at least 0, or -1."
            )
    return columns
