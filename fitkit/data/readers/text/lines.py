"""Reading the lines of a text table, removing comments, and splitting rows into cells."""

import bisect
import contextlib
import csv
import functools
import importlib
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from fitkit.data.readers.file_errors import get_suffix, translate_read_errors
from fitkit.data.readers.formats import reject_other_format
from fitkit.data.readers.text.cells import is_number
from fitkit.data.readers.text.options import TableOptions
from fitkit.errors import InputError

#: The number of rows from which the layout and the column types are inferred.
SAMPLE_ROW_COUNT = 200
#: A line with only delimiters, which is a spreadsheet's empty row, or a horizontal rule such as -----.
BLANK = re.compile(r'(?:[ \t\f\xa0\x1a,;|]*+|""(?:[,;\t]"")++|(?>[-=+:|,; \t]*?(?:---|===))[-=+:|,; \t]*+)')
#: Spreadsheet error values start with the comment prefix, but are cells.
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|DIV/0!|VALUE!|REF!|NUM!|NAME\?|NULL!)")
#: A blank line, unless a number follows it.
_GAP = re.compile(r"\n[ \t,;]*+(?=\n(?![ \t]*+[-+.\d]))")
_COMPRESSION_MODULES = frozendict(gz="gzip", bz2="bz2", xz="lzma", zst="compression.zstd")
#: The number of characters in a page of lines. The first page is smaller, since it is split for inference.
_PAGE_SIZE, _FIRST_PAGE_DIVISOR = 2**20, 32
_SCAN_SIZE = 2**16  # the number of bytes whose masks fit in the cache


class Row(NamedTuple):
    line: int
    #: The line after the row, which exceeds line + 1 if a quoted cell contains line breaks.
    next_line: int
    cells: list[str]


class _Page:
    """Consecutive lines, which are split only on demand, since that takes half as long as parsing them."""

    def __init__(self, text: str) -> None:
        self.data = text.encode(errors="replace")

    @functools.cached_property
    def texts(self) -> list[str]:
        return self.data.decode().removesuffix("\n").split("\n")


class Lines:
    """The lines of a file, counting from 1. Comments and the lines that options exclude are blank.

    The stream is read in pages. With `is_paged`, only the last used pages are kept in memory.
    """

    #: The text after the comment prefix, by line number.
    comments: dict[int, str]
    #: The blank lines that may separate tables.
    gaps: list[int]

    def __init__(self, stream: TextIO, options: TableOptions, is_paged: bool) -> None:
        self._stream, self._mark = stream, "#" if options.comment is None else options.comment
        self._get_page = functools.lru_cache(3 if is_paged and stream.seekable() else None)(self._read_page)
        self._positions, self._first_lines = [0], [1]
        self._original_texts: dict[int, str] = {}
        self.comments, self.gaps = {}, []
        while self._get_page(len(self._first_lines) - 1).data:
            pass
        self._start, self._stop = 1, self._first_lines[-1]
        footer_lines = self._find_footer_lines(options.footer or 0)
        self.restrict_range(options.skip + 1, min(footer_lines, default=self._stop))

    def _find_footer_lines(self, line_count: int) -> list[int]:
        """Return the last `line_count` lines that are not blank. Comments are counted."""
        lines = reversed(range(1, len(self)))
        is_filled = (k for k in lines if not BLANK.fullmatch(self._original_texts.get(k) or self[k]))
        return list(itertools.islice(is_filled, line_count))

    def restrict_range(self, start: int, stop: int) -> None:
        """Exclude the lines before `start`, and from `stop` on."""
        self._start, self._stop = max(start, self._start), min(stop, self._stop)
        self.comments = {k: text for k, text in self.comments.items() if self._start <= k < self._stop}

    def _read_page(self, index: int) -> _Page:
        first_line, is_new = self._first_lines[index], index == len(self._first_lines) - 1
        if not is_new:
            self._stream.seek(self._positions[index])
        with translate_read_errors("a text table"):
            text = _read_text(self._stream, _PAGE_SIZE if index else _PAGE_SIZE // _FIRST_PAGE_DIVISOR)
        page = _Page(text)
        if is_new and text:
            self._positions.append(self._stream.tell() if self._stream.seekable() else 0)
            break_count, may_have_gap = _scan_line_breaks(page.data)
            self._first_lines.append(first_line + break_count + (not text.endswith("\n")))
            if may_have_gap:
                self._record_blank_lines("\n" + text, first_line)
        if self._mark and self._mark in text:
            self._extract_comments(page.texts, first_line, is_new)
            page.data = "\n".join([*page.texts, ""]).encode()
        return page

    def _record_blank_lines(self, text: str, line: int) -> None:
        position = 0
        for match in _GAP.finditer(text):
            line, position = line + text.count("\n", position, match.start()), match.start()
            self.gaps.append(line)

    def _extract_comments(self, texts: list[str], first_line: int, is_new: bool) -> None:
        mark = self._mark
        trailing_comment = re.compile(rf"(?<=\d) +{re.escape(mark)}(?: .*|[^\t,;|]*)$")
        for index in [index for index, text in enumerate(texts) if mark in text]:
            original, text = texts[index], texts[index].strip()
            if text.startswith(mark) and not _SPREADSHEET_ERROR.match(text):
                texts[index] = ""
                self.comments |= {first_line + index: text.lstrip(mark)} if is_new else {}
            elif '"' not in text:
                texts[index] = trailing_comment.sub("", original)
            if texts[index] != original:  # needed if the line is inside a quoted cell
                self._original_texts[first_line + index] = original

    def __len__(self) -> int:
        """Return the number after that of the last line."""
        return self._stop

    def __getitem__(self, line: int) -> str:
        if not self._start <= line < self._stop:
            return ""
        index = bisect.bisect(self._first_lines, line) - 1
        return self._get_page(index).texts[line - self._first_lines[index]]

    def get_block(self, start: int, stop: int) -> tuple[bytes, int]:
        """Return the UTF-8 text from line `start` to `stop` or to the end of its page, and the next line."""
        if start < self._start:
            return b"", min(stop, self._start)
        index = bisect.bisect(self._first_lines, start) - 1
        page, (first_line, next_line) = self._get_page(index), self._first_lines[index : index + 2]
        if start == first_line and stop >= next_line:
            return page.data, next_line
        return "\n".join(page.texts[start - first_line : stop - first_line]).encode(), min(stop, next_line)

    def drop_blank_lines(self, lines: Iterable[int]) -> Iterator[int]:
        """Yield the line numbers in `lines` that are not blank."""
        return (line for line in lines if not BLANK.fullmatch(self[line]))

    def find_last_nonblank_line(self, line_count: int) -> list[int]:
        return list(itertools.islice(self.drop_blank_lines(reversed(range(len(self)))), line_count))

    def iterate_rows(self, delimiter: str | None, start: int, stop: int | None = None) -> Iterator[Row]:
        """Yield the rows that begin on the lines from `start` to `stop`."""
        next_line = start
        for line in self.drop_blank_lines(range(len(self))[start:stop]):
            if line >= next_line:
                row = self._parse_row(line, delimiter)
                next_line = row.next_line
                yield row

    def sample_rows(self, delimiter: str | None, start: int) -> list[Row]:
        return list(itertools.islice(self.iterate_rows(delimiter, start), SAMPLE_ROW_COUNT))

    def _parse_row(self, line: int, delimiter: str | None) -> Row:
        if self[line].count('"') % 2 == 0:
            return Row(line, line + 1, split_cells(self[line], delimiter))
        original_texts = (self._original_texts.get(k, self[k]) for k in range(line, len(self)))
        parser_input, consumed = itertools.tee(original_texts)
        cells, line_count = _parse_csv_row(itertools.chain((t + "\n" for t in parser_input), [""]), delimiter)
        texts = list(itertools.islice(consumed, line_count))
        if cells is None or len(texts) < line_count or (line_count > 1 and "".join(texts).count('"') % 2):
            raise InputError(f"line {line}: a quotation mark is never closed. Close it, or remove it.")
        # Two unmatched quotes, such as ditto marks, would silently merge the rows between them into one cell.
        parts = (split_cells(text.replace('"', "'"), delimiter) for text in texts)
        if sum(len(part) >= len(cells) and any(map(is_number, part)) for part in parts) > 1:
            raise InputError(
                f"line {line}: a quotation mark opens a cell that includes further rows, up to line "
                f"{line + line_count - 1}. Close it, or remove it."
            )
        return Row(line, line + line_count, cells)


@contextlib.contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open a file, which is decompressed according to its suffix. Raise if it has another format."""
    opener = importlib.import_module(_COMPRESSION_MODULES.get(get_suffix(path), "io"))
    with opener.open(path, "rb") as file:
        with translate_read_errors("a text table"):
            reject_other_format(path, file.peek(64)[:64])
            stream = io.TextIOWrapper(file, encoding)
        with stream:
            yield stream


def _read_text(stream: TextIO, size: int) -> str:
    """Read one page of complete lines."""
    try:
        text = stream.read(size) + stream.readline()
    except UnicodeError:
        raise InputError(
            f"The file is not {stream.encoding} text. Pass its encoding, as in encoding='cp1252' or "
            "encoding='utf-16'. Other formats need their suffix, such as .root, .parquet or .xlsx."
        ) from None
    if "\0" in text:
        raise InputError(
            "The file has NUL bytes, so it is binary, damaged or not UTF-8. If it is text, remove them or "
            "pass its encoding, as in encoding='utf-16-le'."
        )
    return text.replace("\ufeff", "")


def _scan_line_breaks(data: bytes) -> tuple[int, bool]:
    """Return the number of line breaks, and whether any of them may end a `_GAP`, which is slow to find."""
    codes, break_count = np.frombuffer(data, np.uint8), int(data.startswith(b"\n"))
    may_have_gap = bool(break_count)
    for start in range(0, len(codes), _SCAN_SIZE):
        chunk = codes[start : start + _SCAN_SIZE + 1]
        is_break, previous = chunk[1:] == ord("\n"), chunk[:-1]
        break_count += int(np.count_nonzero(is_break))
        is_separator = (previous <= ord(" ")) | (previous == ord(",")) | (previous == ord(";"))
        may_have_gap |= bool((is_break & is_separator).any())
    return break_count, may_have_gap


def split_cells(text: str, delimiter: str | None) -> list[str]:
    """Split `text` into cells without surrounding spaces or quotes. A `delimiter` of None is whitespace."""
    if '"' in text:
        return _parse_csv_row([text], delimiter)[0] or [text]
    return [cell.strip() for cell in text.split(delimiter)]


def _parse_csv_row(texts: Iterable[str], delimiter: str | None) -> tuple[list[str] | None, int]:
    """Return the cells of the first row, or None on `csv.Error`, and the number of lines consumed."""
    if delimiter is None:
        texts = (text.strip().replace("\t", " ") + "\n" for text in texts)
    reader = csv.reader(texts, delimiter=delimiter or " ", skipinitialspace=True)
    try:
        return [cell.strip() for cell in next(reader)], reader.line_num
    except csv.Error:
        return None, reader.line_num


def trim_cells(cells: list[str], width: int) -> list[str] | None:
    """Remove empty cells beyond `width`, or return None if `cells` does not fit `width`."""
    return cells[:width] if len(cells) >= width and not any(cells[width:]) else None
