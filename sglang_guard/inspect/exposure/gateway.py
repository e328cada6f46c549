"""Gateways' exports: CSV, TSV and JSON Lines."""

from __future__ import annotations

import csv
import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from sglang_guard.inspect.exposure import columns, values
from sglang_guard.inspect.exposure.source import SAMPLE_EVERY, SAMPLE_FIRST, Request, Source
from sglang_guard.inspect.exposure.times import CLOCK_ONLY
from sglang_guard.inspect.files import parse_json

MAX_CELL = 16 * 2**20  # characters
MAX_DEPTH = 6  # of the JSON fields that are looked at
_MAX_HEADER = 2**16
_TOTAL = re.compile(r"\W*(grand |sub)?(totals?|sum|average)\W*", re.IGNORECASE)
_COMMENTS = ("#", "//", "```")
_PARTS = ("tokens", "cache_read", "cache_write")
_CACHE_READ, _CACHE_WRITE = columns.NAMES["cache_read"], columns.NAMES["cache_write"]


def _blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and value[:64].strip().lower() in values.BLANKS)


def _request(cell: Callable[[str], Any]) -> Request:
    time = cell("time")
    if isinstance(time, str) and CLOCK_ONLY.fullmatch(time):
        time = f"{cell('date')} {time}"
    name = cell("id")
    return Request(name.strip() if isinstance(name, str) else name, time, cell("status"), cell("output"))


def _total(parts: Sequence[Any]) -> Any:
    try:
        return sum(values.count(part) or 0 for part in parts)
    except ValueError:
        return "?"


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]
    places: dict[str, list[int]]


def find_header(head: Sequence[str], chosen: Mapping[str, str]) -> Header | None:
    """Of the lines that name a token column, the one with the most known names. Title rows may come before it."""
    found = []
    for number, line in enumerate(head, 1):
        if len(line) > _MAX_HEADER or line.lstrip().startswith("{"):
            continue
        for delimiter in ",;\t|":
            try:
                names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            if "tokens" in (places := columns.find(names, chosen)):
                found.append(Header(number, delimiter, names, places))
    return max(found, key=lambda header: (len(header.places), len(header.names)), default=None)


class Table(Source):
    kind = "table"

    def __init__(self, lines: Iterable[str], header: Header, chosen: Mapping[str, str]) -> None:
        """`lines` follow the header."""
        super().__init__()
        self._lines, self._header, self._chosen = enumerate(lines, header.line + 1), header, chosen
        self._begun: list[str] = []
        self._places = header.places
        self.columns = {role: header.names[places[0]].strip() for role, places in header.places.items()}

    def rows(self, limit: int) -> Iterator[tuple[int, Any, Any]]:
        csv.field_size_limit(MAX_CELL)
        delimiter, count_in, passed, last = self._header.delimiter, values.count_in, 0, None
        width, (place, *cached) = len(self._header.names), self._parts()
        # Strict, or one stray quote would swallow the rows up to the next one unnoticed.
        reader = csv.reader(self._feed(), delimiter=delimiter, skipinitialspace=True, strict=True)
        for number, line in self._lines:
            if '"' not in line:
                row = line.rstrip("\r\n").split(delimiter)  # several times as fast
            else:
                self._begun.append(line)
                before = reader.line_num
                try:
                    row = next(reader)
                except csv.Error:
                    cause = f"a stray quote or control character, or a cell over {MAX_CELL:,} characters"
                    self.skip(number, cause, reader.line_num - before)
                    continue
            if len(row) == width and number % SAMPLE_EVERY and number > SAMPLE_FIRST:
                cell = row[place]
                try:
                    tokens = int(cell) if cell.isdigit() else count_in(cell) or 0
                    if cached:
                        tokens += sum(int(row[at] or 0) for at in cached)
                    if 0 < tokens <= limit:
                        passed, last = passed + 1, (number, tokens, row)
                        continue
                except ValueError:
                    pass
            if self._is_header(row):  # of another export, appended to the first
                width, (place, *cached), last = len(row), self._parts(), None
            elif self._is_request(row, number, width, place):
                self.requests += 1
                cells = [row[at] for at in (place, *cached) if at < len(row)]
                yield number, _total(cells) if cached else cells[0], row
        self.requests += passed
        yield from [last] if last else []

    def _feed(self) -> Iterator[str]:
        """For the CSV reader: the line that a row begins on, then as many more as its quotes take in."""
        while line := self._begun.pop() if self._begun else next(self._lines, (0, ""))[1]:
            yield line

    def _parts(self) -> list[int]:
        return [self._places[role][0] for role in _PARTS if role in self._places]

    def _is_header(self, row: list[str]) -> bool:
        at = self._places["tokens"][0]
        if "".join(row[at : at + 1]).isdigit() or self.columns["tokens"] not in "".join(row):
            return False
        places = columns.find(row, self._chosen)
        if places.keys() >= self._header.places.keys():
            self._places = places
        return self._places is places

    def _is_request(self, row: list[str], line: int, width: int, place: int) -> bool:
        if not "".join(row).strip(" \t\ufeff\x1a-+="):  # empty, or a rule
            return False
        if row[0].startswith(_COMMENTS) and not "".join(row[place : place + 1]).strip()[:1].isdigit():  # or it is an id
            return False
        if "".join(row[width:]).strip():
            self.skip(line, "more cells than the header has")
        elif len(row) < width and len(row) <= place + 1:  # the count itself may have been cut
            self.skip(line, "fewer cells than the header has")
        else:
            return True
        return False

    def describe(self, record: list[str]) -> Request | None:
        def cell(role: str) -> str | None:
            for place in self._places.get(role, ()):
                if place < len(record) and not _blank(record[place]):
                    return record[place]
            return None

        request = _request(cell)
        label = next((text for text in record if text), "")[:40]
        is_total = _TOTAL.fullmatch(label) and "time" in self._places and request.time in (None, label)
        return None if is_total else request


def _leaves(record: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for key, value in record.items():
        if not isinstance(value, dict | list):
            yield (*path, key)
        elif isinstance(value, dict) and len(path) + 1 < MAX_DEPTH:
            yield from _leaves(value, (*path, key))


def _get(record: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        record = record.get(key) if isinstance(record, dict) else None
    return record


def has_tokens(record: dict[str, Any], chosen: Mapping[str, str]) -> bool:
    return "tokens" in columns.find([".".join(path) for path in _leaves(record)], chosen)


class JsonLines(Source):
    kind = "JSON Lines"

    def __init__(self, lines: Iterable[str], chosen: Mapping[str, str]) -> None:
        super().__init__()
        self._lines, self._chosen = lines, chosen
        self._layout = functools.lru_cache(64)(self._find)

    def _find(self, paths: tuple[tuple[str, ...], ...]) -> dict[str, list[tuple[str, ...]]]:
        names = [".".join(path) for path in paths]
        found = columns.find(names, self._chosen)
        for role, places in found.items():
            self.columns.setdefault(role, names[places[0]])
        return {role: [paths[place] for place in places] for role, places in found.items()}

    def rows(self, limit: int) -> Iterator[tuple[int, Any, Any]]:
        path: tuple[str, ...] = ()  # where the last row had its count
        loads, passed, last = orjson.loads, 0, None
        for number, line in enumerate(self._lines, 1):
            try:
                record = loads(line)
            except ValueError:
                record = parse_json(line[max(line.find("{"), 0) :].rstrip().rstrip(","))  # after a collector's prefix
            if path and number % SAMPLE_EVERY and number > SAMPLE_FIRST:
                try:
                    tokens = record
                    for key in path:
                        holder, tokens = tokens, tokens[key]
                    if type(tokens) is not int:
                        tokens = values.count(tokens)
                    if _CACHE_READ in holder or _CACHE_WRITE in holder:
                        tokens += (holder.get(_CACHE_READ) or 0) + (holder.get(_CACHE_WRITE) or 0)
                    if 0 < tokens <= limit:
                        passed, last = passed + 1, (number, tokens, (record, line))
                        continue
                except (ValueError, LookupError, TypeError):
                    pass
            if isinstance(record, dict):
                layout = self._layout(tuple(_leaves(record)))
                path = next((at for at in layout.get("tokens", ()) if _get(record, at) is not None), path)
                tokens = _get(record, path) if path else None
                if parts := [layout[role][0] for role in _PARTS[1:] if role in layout]:
                    tokens = _total([tokens, *(_get(record, at) for at in parts)])
                self.requests += 1
                yield number, tokens, (record, line)
            elif line.strip(" \t\r\n\ufeff\x1a[]") and not line.startswith(_COMMENTS):
                self.skip(number, "not a JSON object")
        self.requests += passed
        yield from [last] if last else []

    def describe(self, record: tuple[dict[str, Any], str]) -> Request:
        fields, line = record
        layout = self._layout(tuple(_leaves(fields)))

        def cell(role: str) -> Any:
            return next((value for at in layout.get(role, ()) if not _blank(value := _get(fields, at))), None)

        request = _request(cell)
        if isinstance(request.id, float):  # orjson rounds an integer of over 64 bits
            fields = json.JSONDecoder(parse_float=str).raw_decode(line, line.find("{"))[0]
            return _request(cell)
        return request
