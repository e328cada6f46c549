"""The lines of a user's file or of standard input. `records` reads the log records in them."""

from __future__ import annotations

import contextlib
import csv
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from sglang_guard.inspect.findings import BadInput

MAX_LINE = 32 * 2**20  # characters; a prompt of a million tokens, logged as text and as ids, takes 12 million
MAX_CELL = 16 * 2**20  # characters
MAX_VALUES = 3_000_000  # in one record, counted by its separators

_BLOCK = 2**14
_PACKED = {
    b"PK\3\4": "a workbook or ZIP archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"PAR1": "a Parquet file; export it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it in from zstdcat",
    b"\xfd7zXZ": "compressed with xz; pipe it in from xzcat",
    b"BZh9": "compressed with bzip2; pipe it in from bzcat",
}


class _Gzip(gzip.GzipFile):
    """Ends at any damage, so that all the lines before it are read."""

    damage = ""

    def read1(self, size: int = -1) -> bytes:
        try:
            return b"" if self.damage else super().read1(size)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            self.damage = str(error)
            return b""


class TextFile:
    """Read once, line by line. `-` is standard input, and gzip is unpacked."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.name = "standard input" if path == "-" else path
        self.damage = ""  # why some of it could not be read

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self._blocks())

    def past_limit(self, line: int, limit: int, unit: str) -> BadInput:
        """The error for a line or record that is too large."""
        advice = "Look for an unclosed quote, or write a JSON list as an item a line, as jq -c '.[]' does"
        return BadInput(f"{self.name}, line {line}: the record is over the limit of {limit:,} {unit}. {advice}")

    def _blocks(self) -> Iterator[Iterable[str]]:
        """Python runs once for many lines, and no line is read beyond the limit."""
        try:
            with contextlib.ExitStack() as opened:
                text, lines = self._open(opened), 0
                while block := text.read(_BLOCK):
                    whole, newline, begun = block.rpartition("\n")
                    yield io.StringIO(whole + newline)
                    lines += block.count("\n") + bool(begun)
                    line = begun and begun + text.readline(MAX_LINE)
                    if len(line) > MAX_LINE:
                        raise self.past_limit(lines, MAX_LINE, "characters")
                    yield [line] if line else []
                self.damage = getattr(text.buffer, "damage", "")
        except (OSError, EOFError, zlib.error) as error:
            raise BadInput(f"cannot read {self.name}: {getattr(error, 'strerror', None) or error}") from None

    def _open(self, opened: contextlib.ExitStack) -> io.TextIOWrapper:
        piped = self._path == "-"
        stream: Any = opened.enter_context(open(0 if piped else self._path, "rb", closefd=not piped))  # noqa: SIM115
        if stream.peek(2).startswith(b"\x1f\x8b"):
            stream = opened.enter_context(_Gzip(fileobj=stream))
        head = stream.peek(4096)
        for magic, what in _PACKED.items():
            if head.startswith(magic):
                raise BadInput(f"{self.name} is {what}")
        # A progress bar's carriage returns must not shift the line numbers; some spreadsheets end lines with them.
        newline = None if head.count(b"\r") >= 2 * head.count(b"\n") else "\n"
        return opened.enter_context(io.TextIOWrapper(stream, json.detect_encoding(head), "backslashreplace", newline))


def csv_rows(
    file: TextFile, lines: Iterable[str], first: int, delimiter: str
) -> Iterator[tuple[int, list[str] | None, int]]:
    """Each row's line, its cells, and how many lines it takes. A row with a stray quote has no cells."""
    numbered = enumerate(lines, first)
    begun: list[str] = []
    number = size = cells = 0

    def feed() -> Iterator[str]:
        """The line that a row begins on, then as many more as its quotes take in."""
        nonlocal size, cells
        while text := begun.pop() if begun else next(numbered, (0, ""))[1]:
            size, cells = size + len(text), cells + text.count(delimiter)
            if size > MAX_LINE or cells > MAX_VALUES:
                raise file.past_limit(number, *((MAX_LINE, "characters") if size > MAX_LINE else (MAX_VALUES, "cells")))
            yield text

    csv.field_size_limit(MAX_CELL)
    # Strict, or one stray quote would swallow the rows up to the next one unnoticed.
    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True)
    for number, line in numbered:
        if '"' not in line and len(line) < MAX_VALUES:
            yield number, line.rstrip("\r\n").split(delimiter), 1  # several times as fast
            continue
        begun.append(line)
        before, size, cells = reader.line_num, 0, 0
        try:
            row = next(reader)
        except csv.Error as error:
            if "field limit" in str(error):
                raise file.past_limit(number, MAX_CELL, "characters in a cell") from None
            row = None
        yield number, row, reader.line_num - before


def parse_json(text: str) -> Any:
    """None unless it is JSON."""
    try:
        return orjson.loads(text)
    except ValueError:
        try:  # Python also writes NaN and lone surrogates
            return json.loads(text.lstrip("\ufeff"))
        except (ValueError, RecursionError):
            return None
