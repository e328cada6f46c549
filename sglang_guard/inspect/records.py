"""The one reader of log records, for `audit` and `exposure`.

A *record* is a line as its program wrote it, or a JSON object that stands for one event. A *source* is the pod,
container or host that wrote it. `Log` takes off whatever collectors and APIs put around a record, in any nesting:

- prefixes of kubectl, Compose, journald, Ray, Slurm and containerd, and any name before SGLang's time stamp;
- JSON envelopes (see `envelopes`), JSON inside a string, lists, and JSON that is spread over many lines;
- the columns of a CSV export;
- colours and no-break spaces. It also joins the pieces of a line that a container runtime cut.

Input past a limit of size raises BadInput. Damage that hides records is in `log.file.damage`.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from dateutil.parser import isoparse

from sglang_guard.inspect import files
from sglang_guard.inspect.envelopes import ByNames, Envelope, Names, flatten, paging
from sglang_guard.inspect.files import Line, TextFile, parse_json
from sglang_guard.inspect.findings import BadInput

MAX_PREFIX = 1000  # characters before a line's time stamp
MAX_FIELDS = 50_000  # of one record
MAX_SOURCES = 100_000
MAX_WRAPPINGS = 16
MAX_DEPTH = 200  # of JSON
# How SGLang starts a log line. Ranks follow the time: [2026-08-27 10:00:00 DP1 TP0].
STAMP = re.compile(r"\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)?)((?: \w+)*)\] ")

_ISO_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,]*(?:Z|[+-]\d\d:?\d\d)?"
_TIME = rf"(?:[A-Z][a-z]{{2}} +)?(?:{_ISO_TIME}|[A-Z][a-z]{{2}} +\d+ \d\d:\d\d:\d\d[\d.]*)|\[ *\d+\.\d+\]"
_PREFIX = re.compile(
    r"\[(?P<kubectl>pod/[^\s\]]+)\] ?"
    r"|\S+ (?P<stream>stdout|stderr) (?P<piece>[FP])(?: |$)"
    rf"|(?P<logged>{_TIME}) (?P<journald>(?!(?:TRACE|DEBUG|INFO|WARN|WARNING|ERROR) )[\w.-]+ [\w.@/-]+)"
    r"\[(?P<pid>\d+)\]: ?"
    r"|(?P<compose>[a-zA-Z][\w.-]*) +\|(?: |$)"
    r"|\((?P<ray>[^()]*?) ?pid=(?P<actor>\d+)(?:, ip=(?P<ip>[^()\s]+))?\) ?"
    r"| *(?P<slurm>\d{1,5}): (?=\[|\d{4}-)"
    rf"|(?P<time>{_ISO_TIME}) (?=[\[{{(]|\d{{4}}-)"
)
# What may stand before SGLang's time stamp and name a source. A progress bar that lacks its line break may not.
_OTHER_PREFIX = re.compile(r"[^%\r']*[\s|:,\]]")
_NOT_A_NAME = re.compile(rf"{_TIME}|\b(?:INFO|WARNING|ERROR|stdout|stderr)\b|\b\d{{10,}}\b")
_FOLDED = re.compile(r" ?\[repeated (\d{1,9})x across cluster\](?: \(Ray deduplicates .*)?$")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_OPENS_DOCUMENT = re.compile(r"\s*[\[{][\s\[{]*")
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]\ufeff]*")
_JSON_STARTS = ("{", " {", "  {", "\t{", "[{", "[ {", '"')


@dataclass(slots=True)
class Record:
    line: int  # the items of a list share the line on which their envelope begins
    text: str  # without wrapping; for a JSON object that wraps no text it is the JSON, or "" inside a list
    source: str = ""  # such as `pod/prefill-0/sglang` or `gpu-7 python`, with no time or process id
    pid: str = ""  # from journald or Ray; a worker has several processes, and a host may have several workers
    time: Any = None  # the collector's, as the file has it
    fields: dict[str, Any] | None = None  # of the JSON object and its envelopes, by dotted name
    repeated: int = 0  # how many like lines, of other processes, Ray folded into this one


@dataclass
class Source:
    """What was seen of a source, whether or not a tool had use for its records."""

    folded: int = 0  # the largest `Record.repeated`


class Log:
    """The records of a file, once, in the file's order. Blank lines are left out.

    `lines` replaces the file's own, for a caller that has looked at the first few. `is_record` may tell from an
    object's field names that it is a record itself, even if it has a field such as `message` or `data`.
    """

    def __init__(
        self, file: TextFile, lines: Iterable[Line] | None = None, is_record: Callable[[Names], bool] = lambda _: False
    ) -> None:
        self.file = file
        self.sources: dict[str, Source] = {}  # by `Record.source`; complete once the records are read
        self.promised = 0  # the records that an API's page says there are in all
        self.more_pages: bool | None = None  # whether each page says that another follows
        self._lines = iter(file if lines is None else lines)
        self._envelopes = ByNames(lambda names: None if is_record(names) else Envelope.of(names))
        self._pieces: dict[tuple[str, str, int], tuple[Record, list[str]]] = {}  # by source, stream and depth
        self._held = 0  # characters in those pieces
        self._enveloped = False  # some line of the file is an envelope around text
        self.broken = 0  # the first line that begins or ends as a JSON object does, and is none

    def __iter__(self) -> Iterator[Record]:
        for record in itertools.chain.from_iterable(self._batches()):
            if record.source not in self.sources:
                if len(self.sources) == MAX_SOURCES:
                    raise BadInput(f"{self.file.name} has more than the limit of {MAX_SOURCES:,} sources; split it")
                self.sources[record.source] = Source()
            if record.repeated and record.repeated > self.sources[record.source].folded:
                self.sources[record.source].folded = record.repeated
            yield record

    def _batches(self) -> Iterator[Iterable[Record]]:
        number, first = next(self._lines, (0, ""))
        if _OPENS_DOCUMENT.fullmatch(first):
            yield from self._document(number, first)
        elif names := self._header(first):
            yield from self._table(names)
        else:
            for number, line in itertools.chain([(number, first)], self._lines):  # noqa: B020
                yield self._from_text(Record(number, line), 0)
        while self._pieces:  # lines whose last piece is missing
            (_, _, depth), (record, pieces) = self._pieces.popitem()
            yield self._from_text(replace(record, text="".join(pieces)), depth + 1)
        if self._enveloped and self.broken:  # a damaged envelope hides both its record and its source
            self.file.damage = self.file.damage or f"the JSON on line {self.broken} is cut or damaged"

    def _document(self, line: int, text: str) -> Iterator[Iterable[Record]]:
        """JSON that is spread over many lines. A list is read item by item, so it may be of any length."""
        decode, at, last = json.JSONDecoder().raw_decode, 0, line
        while True:
            start = _BETWEEN_OBJECTS.match(text, at).end()  # type: ignore[union-attr]
            line += text.count("\n", at, start)
            try:
                value, at = decode(text, start)
            except RecursionError:
                raise self._too_deep(line) from None
            except ValueError:
                more, size = [text[start:]], len(text) - start
                if size > files.MAX_LINE:
                    raise self.file.past_limit(line, files.MAX_LINE, "characters") from None
                wanted = min(2 * size + 2**16, files.MAX_LINE)
                while size <= wanted and (following := next(self._lines, None)):
                    more.append("\n" * min(following[0] - last, wanted) + following[1])
                    last, size = following[0], size + len(more[-1])
                if len(more) == 1:
                    if size:
                        self.file.damage = self.file.damage or f"the JSON from line {line} on is cut or damaged"
                    return
                text, at = "".join(more), 0
                self._check_values(line, text)
            else:
                self._check_depth(line, value)
                yield self._from_json(Record(line, ""), value, 0)
                line += text.count("\n", start, at)

    def _header(self, line: str) -> Names | None:
        """The column names, if the line is the header of a log that was exported as CSV."""
        if not re.fullmatch(r'[\w@." -]{1,200}(?:,[\w@." /-]{0,200}){1,500}\s*', line):
            return None
        names = tuple(name.strip(' "') for name in line.strip().split(","))
        envelope = self._envelopes[names]
        return names if envelope and "text" in envelope.roles else None

    def _table(self, names: Names) -> Iterator[Iterable[Record]]:
        for line, row in files.csv_rows(self.file, self._lines, ","):
            if row is None:
                self.file.damage = self.file.damage or f"the row on line {line} has a stray quote"
            elif any(row):
                yield self._from_json(Record(line, ""), dict(zip(names, row, strict=False)), 0)

    def _from_text(self, record: Record, depth: int) -> Iterable[Record]:
        """The records in a line. `record` has what the wrappings around it have said."""
        text = record.text = record.text.rstrip("\r\n")
        if depth > MAX_WRAPPINGS:
            raise self.file.past_limit(record.line, MAX_WRAPPINGS, "wrappings")
        if "\x1b" in text or not text.isascii():
            text = record.text = _COLOUR.sub("", text).replace("\xa0", " ").replace("\u202f", " ").lstrip("\ufeff")
        if text.startswith(_JSON_STARTS) and (value := self._parse_item(record.line, text)) is not None:
            return self._from_json(record, value, depth)
        stamp = STAMP.search(text, 0, MAX_PREFIX)
        if stamp and not stamp.start():
            pass
        elif prefix := _PREFIX.match(text, 0, MAX_PREFIX):
            named = " ".join(filter(None, prefix.group("kubectl", "journald", "compose", "ray", "ip", "slurm")))
            record.text, record.source = text[prefix.end() :], f"{record.source} {named}".strip()
            record.pid = prefix["pid"] or prefix["actor"] or record.pid
            record.time = record.time or prefix["time"] or prefix["logged"]
            if prefix["stream"]:
                return self._join(record, prefix["stream"], prefix["piece"] == "P", depth)
            return self._from_text(record, depth + 1)
        elif stamp and _OTHER_PREFIX.fullmatch(text, 0, stamp.start()):
            words = _NOT_A_NAME.sub("", text[: stamp.start()]).split()
            record.text, record.source = text[stamp.start() :], " ".join([record.source, *words]).strip(" :|,")
        elif not (depth or self.broken) and (text[:1] == "{" or (text[-1:] == "}" and '":' in text)):
            self.broken = record.line
        if record.pid and (folded := _FOLDED.search(record.text, max(len(record.text) - MAX_PREFIX, 0))):
            record.text, record.repeated = record.text[: folded.start()], int(folded[1])
        return (record,) if record.fields or text.strip() else ()

    def _from_json(self, record: Record, value: Any, depth: int) -> Iterable[Record]:
        if depth > MAX_WRAPPINGS:
            raise self.file.past_limit(record.line, MAX_WRAPPINGS, "wrappings")
        if type(value) is not dict:
            if type(value) is list:
                return self._from_items(record, value, depth)
            record.text = str(value)
            return self._from_lines(record, depth)
        fields = self.fields(record.line, value)
        if envelope := self._envelopes[tuple(fields)]:
            return self._from_envelope(record, envelope, fields, depth)
        record.fields = record.fields | fields if record.fields else fields
        return (record,)

    def _from_envelope(
        self, record: Record, envelope: Envelope, fields: dict[str, Any], depth: int
    ) -> Iterable[Record]:
        roles = envelope.roles
        items = envelope.take_items(fields) if "items" in roles else None
        text = envelope.take_text(fields) if items is None else None
        if items is not None or text is not None:
            if envelope.source_names:
                record.source = f"{record.source} {envelope.source(fields)}".strip()
            if "pid" in roles:
                record.pid = str(fields[roles["pid"][0]] or "")[:20]
            if "time" in roles and not record.time:
                record.time = fields[roles["time"][0]]
        if items is not None:  # a page's own fields, such as its status, say nothing of its items
            total, more = paging(fields)
            self.promised = max(self.promised, total)
            self.more_pages = self.more_pages if more is None or self.more_pages is False else more
            return self._from_items(record, items, depth)
        record.fields = record.fields | fields if record.fields else fields
        if text is None:
            return (record,)
        record.text = text
        if not depth:
            self._enveloped = True
        if (continues := envelope.continues(fields, text)) or self._pieces:
            return self._join(record, str(fields.get("stream"))[:20], continues, depth)
        return self._from_lines(record, depth)

    def _from_items(self, record: Record, items: Iterable[Any], depth: int) -> Iterator[Record]:
        for item in items:
            inner = Record(record.line, "", record.source, record.pid, None, record.fields)
            yield from self._from_json(inner, item, depth + 1)

    def _join(self, record: Record, stream: str, continues: bool, depth: int) -> Iterable[Record]:
        """Container runtimes cut lines at 16 KiB. Keep the pieces until the last one comes."""
        key = record.source, stream, depth
        if continues or key in self._pieces:
            self._pieces.setdefault(key, (record, []))[1].append(record.text)
            self._held += len(record.text) + MAX_PREFIX
            if self._held > files.MAX_LINE:
                raise self.file.past_limit(record.line, files.MAX_LINE, "characters")
            if continues:
                return ()
            pieces = self._pieces.pop(key)[1]
            record.text = "".join(pieces)
            self._held -= len(record.text) + MAX_PREFIX * len(pieces)
        return self._from_lines(record, depth)

    def _from_lines(self, record: Record, depth: int) -> Iterable[Record]:
        """A collector may have merged several lines into one text."""
        text = record.text.rstrip("\r\n")
        if "\n" not in text or (text.startswith(_JSON_STARTS) and self.parse(record.line, text) is not None):
            return self._from_text(record, depth + 1)
        lines = (replace(record, text=line[0]) for line in re.finditer(".+", text))
        return itertools.chain.from_iterable(self._from_text(line, depth + 1) for line in lines)

    def _parse_item(self, line: int, text: str) -> Any:
        """A list may have an item on each line, with its brackets on the first and the last."""
        value = self.parse(line, text.rstrip(","))
        return self.parse(line, text.strip("[], ")) if value is None and text[0] != '"' else value

    def parse(self, line: int, text: str) -> Any:
        """The value of JSON text from that line of the file, within the limits. None unless it is JSON."""
        if len(text) > files.MAX_VALUES:
            self._check_values(line, text)
        if len(text) <= 2 * MAX_DEPTH or text.count("[") + text.count("{") <= MAX_DEPTH:
            return parse_json(text)
        try:
            value = json.loads(text)
        except RecursionError:
            raise self._too_deep(line) from None
        except ValueError:
            return None
        self._check_depth(line, value)
        return value

    def fields(self, line: int, value: dict[str, Any]) -> dict[str, Any]:
        """An object's fields by dotted name, within the limits."""
        fields = flatten(value)
        if len(fields) > MAX_FIELDS:
            raise self.file.past_limit(line, MAX_FIELDS, "fields")
        return fields

    def _check_values(self, line: int, text: str) -> None:
        if sum(map(text.count, ",:[{")) > files.MAX_VALUES:
            raise self.file.past_limit(line, files.MAX_VALUES, "values")

    def _check_depth(self, line: int, value: Any) -> None:
        level = [value]
        for _ in range(MAX_DEPTH + 1):
            inside = (item.values() if type(item) is dict else item for item in level if type(item) in (dict, list))
            if not (level := list(itertools.chain.from_iterable(inside))):
                return
        raise self._too_deep(line)

    def _too_deep(self, line: int) -> BadInput:
        return BadInput(
            f"{self.file.name}, line {line}: the JSON is nested deeper than the limit of {MAX_DEPTH} levels"
        )


def oldest_first(records: Iterable[Record]) -> list[Record]:
    """The records source by source, each source's in the order of writing. It holds them all, so filter them first.

    Loki, `journalctl -r` and cloud consoles give the newest first. A source's records are reversed if their times
    mostly fall, which also puts those of one second right. Then they are sorted, if a collector timed each of them.
    """
    by_source: dict[str, list[tuple[float | None, Record]]] = {}
    for record in records:
        by_source.setdefault(record.source, []).append((_seconds(record.time), record))
    ordered: list[Record] = []
    for timed in by_source.values():
        collected = [time for time, _ in timed if time is not None]
        stamps = [stamp[1] for _, record in timed if (stamp := STAMP.match(record.text))]
        if (_trend(collected) or _trend(stamps)) < 0:
            timed.reverse()
        if len(collected) == len(timed):
            timed.sort(key=lambda pair: pair[0] or 0)
        ordered += (record for _, record in timed)
    return ordered


def _trend(times: list[Any]) -> int:
    return sum((before < after) - (before > after) for before, after in itertools.pairwise(times))


def _seconds(time: Any) -> float | None:
    """Good only for comparing the times of one source: a number keeps its unit."""
    for read in (float, lambda text: isoparse(text).timestamp()):
        try:
            return float(read(str(time)[:40]))
        except (ValueError, OverflowError, OSError):
            continue
    return None
