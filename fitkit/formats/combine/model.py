"""The model of a datacard, with the conventions of Combine's default physics model."""

import fnmatch
import math
import re
from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fitkit import pdfs
from fitkit.errors import InputError
from fitkit.formats.combine.bin_errors import add_bin_error_modifiers
from fitkit.formats.combine.datacard import TABLE_TYPES, Column, Datacard, Line, parse_datacard
from fitkit.formats.combine.process import Process
from fitkit.formats.declarations import BinnedChannel, Declarations, validate_length
from fitkit.formats.formulae import parse_formula
from fitkit.formats.sources import RootFiles, RootHistogram, parse_number, prefix_errors, select_by_name
from fitkit.formats.workspace import Workspace
from fitkit.graph import Expression
from fitkit.graph.parameter import Limits

#: The maximum relative difference between a rate or observation and the sum of its histogram.
MAX_RATE_MISMATCH = 0.01
_NO_EFFECT = re.compile(r"-+|0+\.?0*")


def read_datacard(content: bytes, path: Path, mass: float | str | None = None) -> Workspace:
    card = parse_datacard(content.decode(errors="replace"))
    with RootFiles(path.parent) as files:
        return _Reader(card, files, mass).build_model()


def _build_counting_histogram(count: float) -> RootHistogram:
    if count < 0:
        raise InputError(
            "A rate or observation that is missing or -1 needs a histogram. Add a line 'shapes'."
        )
    return RootHistogram(np.array([count]), np.zeros(1), np.arange(2.0), (1,))


def _validate_sum(histogram: RootHistogram, count: float) -> None:
    if count != -1 and not math.isclose(total := histogram.counts.sum(), count, rel_tol=MAX_RATE_MISMATCH):
        raise InputError(
            f"The card has {count:g} events, but the histogram has {total:g}. Correct it, or write -1."
        )


def _split_range(words: list[str]) -> tuple[list[str], Limits | None]:
    """Separate the range in `value [low,high]`, if there is one, from the words before it."""
    head, bracket, tail = " ".join(words).partition("[")
    if not bracket:
        return words, None
    bounds = tail.partition("]")[0].split(",")
    validate_length(bounds, 2, "The range [low,high]")
    return head.split(), (parse_number(bounds[0], "low"), parse_number(bounds[1], "high"))


class _Reader(Declarations):
    def __init__(self, card: Datacard, files: RootFiles, mass: float | str | None) -> None:
        super().__init__()
        self._card, self._files = card, files
        self._mass = mass if isinstance(mass, str | None) else f"{parse_number(str(mass), 'mass'):.12g}"
        self._observations: dict[str, RootHistogram] = {}
        self._formulae: dict[str, Expression] = {}
        #: The processes of each channel, including those with a rate of 0.
        self._process_names: dict[str, set[str]] = defaultdict(set)
        for column in card.columns:
            self._process_names[column.channel].add(column.process)

    def _iterate_lines(self, *kinds: str) -> Iterator[Line]:
        return (line for line in self._card.lines if line.kind in kinds)

    def _locate_histogram(self, channel: str, process: str, systematic: str = "") -> tuple[str, str] | None:
        """Return the file and the name from the most specific line `shapes`; None for a counting channel."""
        keys = [(channel, process), (channel, "*"), ("*", process), ("*", "*")]
        words = next((self._card.shapes[key] for key in keys if key in self._card.shapes), ["FAKE"])
        if words[0] == "FAKE" or (systematic and len(words) < 3):
            return None
        if len(words) < 2 or ":" in words[1]:
            raise InputError(
                f"shapes {' '.join(words):.200} is unsupported: it must name histograms in a ROOT file. "
                "Export a RooWorkspace to HS3."
            )
        values = {"CHANNEL": channel, "PROCESS": process, "SYSTEMATIC": systematic, "MASS": self._mass}

        def replace_keyword(match: re.Match[str]) -> str:
            if (value := values[match[1]]) is None:
                raise InputError("The card uses $MASS. Pass its value, as in read_workspace(path, mass=125).")
            return value

        file, name = (
            re.sub(rf"\$({'|'.join(values)})", replace_keyword, words[k]) for k in (0, 2 if systematic else 1)
        )
        return file, name

    def _read_observation(self, channel: str) -> RootHistogram:
        count = self._card.observations.get(channel, -1)
        if (location := self._locate_histogram(channel, "data_obs")) is None:
            return _build_counting_histogram(count)
        _validate_sum(histogram := self._files.read_histogram(*location), count)
        return histogram

    def _build_process(self, column: Column, gamma_factor: float | None) -> Process | None:
        """Build the nominal prediction. With a `gmN`, that is the yield per event in the control sample."""
        if column.rate == 0 and gamma_factor is None:
            return None
        observation = self._observations[column.channel]
        if (location := self._locate_histogram(column.channel, column.process)) is not None:
            histogram = self._files.read_histogram(*location, observation)
            _validate_sum(histogram, column.rate or -1)
        elif observation.shape == (1,):
            histogram = _build_counting_histogram(column.rate if gamma_factor is None else 1.0)
        else:
            raise InputError("Its channel has several bins, so it needs a histogram. Add a line 'shapes'.")
        if not (total := histogram.counts.sum()) > 0:
            raise InputError(f"Its histogram sums to {total:g}. Set its rate to 0 to remove it.")
        rate = gamma_factor or (total if column.rate == -1 else column.rate)
        process = Process(column, histogram, rate / total)
        if column.is_signal:
            process.add_factor(self.declare_parameter("r", 1.0, (0.0, 20.0)))
        return process

    def build_model(self) -> Workspace:
        columns = self._card.columns
        for channel in self._process_names:
            with prefix_errors(f"The observation of {channel!r}"):
                self._observations[channel] = self._read_observation(channel)
        entries = {line.name: self._list_entries(line) for line in self._iterate_lines(*TABLE_TYPES)}
        gamma_factors: dict[int, float] = {}
        for line in self._iterate_lines("gmN"):
            with prefix_errors(line.label):
                gamma_factors |= self._parse_gamma_factors(line, entries[line.name], gamma_factors)
        processes: dict[int, Process] = {}
        for index, column in enumerate(columns):
            with prefix_errors(f"Process {column.process!r} of {column.channel!r}"):
                if process := self._build_process(column, gamma_factors.get(index)):
                    processes[index] = process
        for line in self._iterate_lines(*TABLE_TYPES):
            with prefix_errors(line.label):
                for index, text in entries[line.name].items():
                    if index in processes:
                        self._apply_entry(line, text, processes[index])
        members: dict[str, list[Process]] = {channel: [] for channel in self._observations}
        for process in processes.values():
            members[process.column.channel].append(process)
        # Formulae come last, since they may refer to parameters of later lines.
        for line in sorted(self._iterate_lines("param", "extArg", "rateParam"), key=_get_declaration_order):
            with prefix_errors(line.label):
                self._apply_parameter_line(line, members)
        for channel, line in self._find_bin_error_lines().items():
            with prefix_errors(line.label):
                threshold, includes_signal = _parse_bin_error_options(line.arguments)
                if threshold >= 0:
                    add_bin_error_modifiers(self, channel, members[channel], threshold, includes_signal)
        channels = {
            channel: BinnedChannel([p.build_sample() for p in members[channel]], data.counts, data.edges)
            for channel, data in self._observations.items()
        }
        return self.build_workspace(channels, ["r"] if "r" in self.parameters else [])

    def _list_entries(self, line: Line) -> dict[int, str]:
        """Return the entries of `line` that have an effect, by column. Any further words are a comment."""
        words = line.arguments[line.kind == "gmN" :][: len(self._card.columns)]
        validate_length(words, len(self._card.columns), line.label)
        return {index: word for index, word in enumerate(words) if not _NO_EFFECT.fullmatch(word)}

    def _parse_gamma_factors(
        self, line: Line, entries: dict[int, str], others: dict[int, float]
    ) -> dict[int, float]:
        count = parse_number(line.arguments[0], "The count of the control sample")
        factors = {index: parse_number(text, "An entry") for index, text in entries.items()}
        for index, factor in factors.items():
            column = self._card.columns[index]
            is_consistent = column.rate == -1 or math.isclose(
                count * factor, column.rate, rel_tol=0.05, abs_tol=0.01
            )
            if index in others or count < 0 or factor <= 0 or not is_consistent:
                raise InputError(
                    f"{column.process!r} needs one gmN whose count times entry is its rate, {column.rate:g}, "
                    f"but this one has {count:g} × {factor:g}."
                )
        return factors

    def _apply_entry(self, line: Line, text: str, process: Process) -> None:
        name, kind, column = line.name, line.kind, process.column
        if name == "r":
            raise InputError("'r' is the signal strength. Rename the nuisance parameter.")
        if kind == "gmN":
            count = float(line.arguments[0])
            process.add_factor(parameter := self.declare_parameter(name, count + 1, (0.0, None)))
            return self.add_poisson_constraint(parameter, count)
        if kind.startswith("shape"):
            locations = [
                self._locate_histogram(column.channel, column.process, name + side) for side in ("Down", "Up")
            ]
            if not kind.endswith("?") or any(pair and self._files.has_object(*pair) for pair in locations):
                if len(pairs := [pair for pair in locations if pair]) < 2:
                    raise InputError(
                        f"{column.process!r} needs a line 'shapes' with a pattern for $SYSTEMATIC."
                    )
                down, up = (self._files.read_histogram(*pair, process.histogram).counts for pair in pairs)
                parameter = self.declare_pull(name, 4)
                return process.add_morph(
                    parameter, down, up, parse_number(text, "An entry"), kind.rstrip("?")
                )
        factors = [parse_number(word, "An entry") for word in text.split("/")]
        if len(factors) > 2 or min(factors) <= 0:
            raise InputError(f"The entry {text!r:.60} must be a positive factor, or two as down/up.")
        if set(factors) != {1}:
            down_factor, up_factor = factors if len(factors) == 2 else (1 / factors[0], factors[0])
            parameter = (
                self.declare_parameter(name, 0.0, (-1, 1)) if kind == "lnU" else self.declare_pull(name, 7)
            )
            process.modifiers.append(pdfs.NormSys(parameter, down_factor, up_factor, "lnN"))
        return None

    def _apply_parameter_line(self, line: Line, members: dict[str, list[Process]]) -> None:
        words, limits = _split_range(line.arguments)
        if line.name == "r":
            raise InputError("'r' is the signal strength. Rename the parameter.")
        if line.kind == "param":
            validate_length(words[:2], 2, "'param mean sigma'")
            mean, sigma = parse_number(words[0], "The mean"), parse_number(words[1], "A symmetric sigma")
            parameter = self.declare_parameter(
                line.name, mean, limits or (mean - 4 * sigma, mean + 4 * sigma)
            )
            return self.add_gaussian_constraint(parameter, mean, sigma)
        if line.kind == "extArg":
            value = parse_number(" ".join(words), "The value")
            self.declare_parameter(line.name, value, limits or (None, None), fixed=limits is None)
            return None
        validate_length(words[:3], 3, "'rateParam channel process value'")
        if _is_formula(line):
            names = ChainMap[str, Any](self._formulae, self.parameters)
            arguments = [select_by_name(names, name, "parameter") for name in words[3].split(",")]
            by_index = {f"@{index}": argument for index, argument in enumerate(arguments)}
            factor = parse_formula(words[2], lambda name: select_by_name(by_index, name, "formula argument"))
            self._formulae[line.name] = factor
        else:
            factor = self.declare_parameter(
                line.name, parse_number(words[2], "The value"), limits or (None, None)
            )
        channels = _match_names(self._observations, words[0])
        if not any(_match_names(self._process_names[channel], words[1]) for channel in channels):
            raise InputError(
                f"No process matches the channel {words[0]!r:.60} and the name {words[1]!r:.60}."
            )
        for process in (process for channel in channels for process in members[channel]):
            if fnmatch.fnmatchcase(process.column.process, words[1]):
                process.add_factor(factor)
        return None

    def _find_bin_error_lines(self) -> dict[str, Line]:
        lines: dict[str, Line] = {}
        for line in self._iterate_lines("autoMCStats"):
            if not (channels := _match_names(self._observations, line.name)):
                raise InputError(
                    f"{line.label} matches none of the channels {list(self._observations)!s:.200}."
                )
            lines |= dict.fromkeys(channels, line)
        return lines


def _match_names(names: Collection[str], pattern: str) -> list[str]:
    """Return the `names` that match `pattern`. One without wildcards takes a single lookup."""
    if set(pattern).isdisjoint("*?["):
        return [pattern] if pattern in names else []
    return [name for name in names if fnmatch.fnmatchcase(name, pattern)]


def _is_formula(line: Line) -> bool:
    return line.kind == "rateParam" and len(line.arguments) > 3 and "@" in line.arguments[2]


def _get_declaration_order(line: Line) -> tuple[bool, bool]:
    """Order the lines so that a rateParam sets the range of a parameter that a `param` line constrains."""
    return _is_formula(line), line.kind == "param"


def _parse_bin_error_options(words: list[str]) -> tuple[float, bool]:
    threshold, includes_signal, mode = [*words, *["", "0", "1"][len(words) :]][:3]
    if includes_signal not in ("0", "1") or mode != "1":
        raise InputError(
            f"The options {words[1:]!s:.60} are unsupported: include-signal is 0 or 1, hist-mode is 1."
        )
    return parse_number(threshold, "The threshold"), includes_signal == "1"
