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

Line = tuple[int, str]  # its number, and its text without the line end
_PACKED = {
    (b"PK\3\4", b"\xd0\xcf\x11\xe0"): "a workbook or ZIP archive; save it as CSV, or unpack it",
    (b"PAR1",): "Parquet, which only exposure reads, and only from a plain file",
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9"): "compressed; pipe it in from zstdcat, xzcat or bzcat",
}


class TextFile:
    """The lines that are not blank, read once. `-` is standard input, and gzip is unpacked."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.name = "standard input" if path == "-" else path
        self.damage = ""  # why some of it could not be read

    def __iter__(self) -> Iterator[Line]:
        return itertools.chain.from_iterable(self._blocks())

    def past_limit(self, line: int, limit: int, unit: str) -> BadInput:
        """The error for a line or record that is too large."""
        advice = "Look for an unclosed quote, or write a JSON list as an item a line, as jq -c '.[]' does"
        return BadInput(f"{self.name}, line {line}: the record is over the limit of {limit:,} {unit}. {advice}")

    def _blocks(self) -> Iterator[Iterable[Line]]:
        """Python runs once for many lines, and no line is read beyond the limit."""
        number = 1
        try:
            with contextlib.ExitStack() as opened:
                text = self._open(opened)
                while block := text.read(2**13) + text.readline(MAX_LINE + 1):
                    lines = [] if block.isspace() else block.replace("\r\n", "\n").removesuffix("\n").split("\n")
                    if lines and len(lines[-1]) > MAX_LINE:
                        raise self.past_limit(number + len(lines) - 1, MAX_LINE, "characters")
                    yield itertools.compress(enumerate(lines, number), map(str.strip, lines))
                    number += block.count("\n")
        except (OSError, EOFError, zlib.error) as error:
            self.damage = str(getattr(error, "strerror", None) or error)
            if number == 1:
                raise BadInput(f"cannot read {self.name}: {self.damage}") from None

    def _open(self, opened: contextlib.ExitStack) -> io.TextIOWrapper:
        piped = self._path == "-"
        stream: Any = opened.enter_context(open(0 if piped else self._path, "rb", closefd=not piped))  # noqa: SIM115
        if stream.peek(2).startswith(b"\x1f\x8b"):
            stream = opened.enter_context(gzip.GzipFile(fileobj=stream))
        head = stream.peek(4096)
        for magic, what in _PACKED.items():
            if head.startswith(magic):
                raise BadInput(f"{self.name} is {what}")
        # A progress bar's carriage returns must not shift the line numbers; some spreadsheets end lines with them.
        newline = None if head.count(b"\r") >= 2 * head.count(b"\n") else "\n"
        return opened.enter_context(io.TextIOWrapper(stream, json.detect_encoding(head), "backslashreplace", newline))


def csv_rows(file: TextFile, lines: Iterator[Line], delimiter: str) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's first line and its cells. The lines that a stray quote took in come one by one, without cells."""
    begun: list[Line] = []
    taken: list[int] = []
    size = cells = 0

    def feed() -> Iterator[str]:
        """The line that a row begins on, then as many more as its quotes take in."""
        nonlocal size, cells
        while line := begun.pop() if begun else next(lines, None):
            taken.append(line[0])
            size, cells = size + len(line[1]) + 1, cells + line[1].count(delimiter)
            if size > MAX_LINE or cells > MAX_VALUES:
                limit = (MAX_LINE, "characters") if size > MAX_LINE else (MAX_VALUES, "cells")
                raise file.past_limit(taken[0], *limit)
            yield line[1] + "\n"

    csv.field_size_limit(MAX_CELL)
    # Strict, or one stray quote would swallow the rows up to the next one unnoticed.
    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True)
    for number, text in lines:
        if '"' not in text and len(text) < MAX_VALUES:
            yield number, text.split(delimiter)  # several times as fast
            continue
        begun, taken, size, cells = [(number, text)], [], 0, 0
        try:
            yield number, next(reader)
        except csv.Error as error:
            if "field limit" in str(error):
                raise file.past_limit(number, MAX_CELL, "characters in a cell") from None
            yield from zip(taken, itertools.repeat(None))


def parse_json(text: str) -> Any:
    """None unless it is JSON."""
    try:
        return orjson.loads(text)
    except ValueError:
        try:  # Python also writes NaN and lone surrogates
            return json.loads(text.lstrip("\ufeff"))
        except (ValueError, RecursionError):
            return None
