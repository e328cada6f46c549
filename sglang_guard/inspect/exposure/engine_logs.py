"""SGLang's own records: --log-requests as text or JSON, at any level, and --export-metrics-to-file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from sglang_guard.inspect.exposure.source import SAMPLE_EVERY, SAMPLE_FIRST, Request, Source
from sglang_guard.inspect.files import parse_json
from sglang_guard.inspect.records import STAMP, Record

# The first match in a line decides: a logged prompt may hold any of the others.
EVENT = re.compile(
    r'(?P<text>Finish: obj=)|(?P<json>\{"timestamp": ?"[^"]*", ?"event": ?"request\.finished")'
    r'|(?P<export>\{"request_parameters":)'
    r'|(?P<received>Receive: obj=|\{"timestamp": ?"[^"]*", ?"event": ?"request\.received")'
    r'|Receive OpenAI: obj=|\{"timestamp": ?"[^"]*", ?"event": ?"request\.'
)
MAX_PREFIX = 1000
_MAX_TRACKED = 100_000
_HEALTH = "HEALTH_CHECK"
_ANCHOR, _COUNT = "'meta_info': {'id': ", "'prompt_tokens': "
_STRING = r"""(?:'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")"""
_META = re.compile(
    rf"{re.escape(_ANCHOR)}(?P<id>{_STRING})(?: \.\.\. {_STRING})?, "
    rf"""'finish_reason': (?P<reason>None|\{{(?:{_STRING}|[^'"{{}}])*\}})(?:, {_COUNT}(?P<tokens>\d{{1,13}}))?[,}}]"""
)
_REASON = re.compile(r"\{'type': '(\w+)'(, 'length': 0\b)?")
_TIMES = ("request_received_ts", "response_sent_to_client_ts")  # the first only with --enable-metrics
_ROOM = re.compile(r"""bootstrap_room(?:=|": )(\d{1,20})\b""")
_RID = re.compile(r"""rid(?:=|": )\[?['"]([^'"]{1,100})""")


def _request(name: object, time: object, kind: object, nothing_new: bool, output: object, room: object) -> Request:
    # Prefill ends every hand-off with a length of 0.
    on_prefill = room is not None and nothing_new
    status = "abort" if kind == "abort" else "ok"
    return Request(name, time, status, output, None if room is None else str(room)[:20], on_prefill)


def _stamp(line: str) -> str | None:
    stamp = STAMP.search(line, 0, MAX_PREFIX)
    return stamp[1] if stamp else None


def _last_room(text: str) -> str | None:
    room = _ROOM.match(text, max(text.rfind("bootstrap_room"), 0))
    return room[1] if room else None


def _from_text(line: str) -> tuple[Any, Request] | None:
    # The record's own meta_info comes last, but its id and stop string are the client's, and could imitate one.
    end, counted = len(line), line.rfind(_COUNT)
    for _ in range(20):
        end = line.rfind(_ANCHOR, 0, end)
        if end < 0 or not line.rstrip().endswith("}"):
            return None
        if (meta := _META.match(line, end)) and meta.end() > counted:
            break
    else:
        return None

    def number(name: str) -> str | None:
        found = re.search(rf"'{name}': ([\d.]+)", tail)
        return found[1] if found else None

    tail = line[meta.end() :]
    time = number(_TIMES[0]) or number(_TIMES[1]) or _stamp(line)
    reason = _REASON.match(meta["reason"])
    kind, nothing_new = (reason[1], bool(reason[2])) if reason else (None, False)
    room = _last_room(line[:end])
    return meta["tokens"], _request(meta["id"][1:-1], time, kind, nothing_new, number("completion_tokens"), room)


def _from_json(text: str) -> tuple[Any, Request] | None:
    record = parse_json(text)
    try:
        if "request_parameters" in record:
            meta, room = record, _last_room(record["request_parameters"])
        else:
            meta, room = record["out"]["meta_info"], record["obj"].get("bootstrap_room")
        reason = meta.get("finish_reason") or {}
        time = meta.get(_TIMES[0]) or meta.get(_TIMES[1]) or record.get("timestamp")
        ended = reason.get("type"), reason.get("length") == 0
        return meta.get("prompt_tokens"), _request(meta["id"], time, *ended, meta.get("completion_tokens"), room)
    except (TypeError, LookupError, AttributeError):
        return None


@dataclass
class Streams:
    """Streams that began and have no end in any file: their clients may have had output, and no length is logged."""

    open: dict[str, str | None] = field(default_factory=dict)  # the time, by id
    ended: set[str] = field(default_factory=set)  # their beginning may be in a later file
    untracked: int = 0

    def begin(self, name: str, time: str | None) -> None:
        if name in self.ended:
            self.ended.remove(name)
        elif len(self.open) < _MAX_TRACKED:
            self.open[name] = time
        else:
            self.untracked += 1

    def end(self, name: str) -> None:
        if name in self.open:
            del self.open[name]
        elif len(self.ended) < _MAX_TRACKED:
            self.ended.add(name)


class EngineLog(Source):
    kind = "SGLang's log"

    def __init__(self, log: Iterable[Record], streams: Streams) -> None:
        super().__init__()
        self._log, self._streams = log, streams
        self.recognised = False

    def rows(self, limit: int) -> Iterator[tuple[int, Any, Any]]:
        last = None
        for record in self._log:
            number, line = record.line, record.text
            event = EVENT.search(line, 0, MAX_PREFIX)
            self.recognised = self.recognised or bool(event or STAMP.search(line, 0, MAX_PREFIX))
            if event and not event["export"] and ("stream=True" in line or '"stream": true' in line):
                self._follow(event, line)
            if event and event["text"]:
                row = _from_text(line)
            elif event and (event["json"] or event["export"]):
                row = _from_json(line[event.start() :])
            elif not event and (_COUNT in line or '"prompt_tokens"' in line):  # saved again, or its start is lost
                row = _from_json(line)
                self.recognised = self.recognised or row is not None
            else:
                continue
            if row is None:
                self.skip(number, "a finished request's record is cut or damaged")
            elif not (str(row[1].id).startswith(_HEALTH) and str(row[0]) == "1"):
                self.requests += 1
                sampled = self.requests <= SAMPLE_FIRST or not self.requests % SAMPLE_EVERY
                # One token may be prefill's placeholder.
                if sampled or not (str(row[0]).isdecimal() and 1 < int(row[0]) <= limit):
                    yield number, *row
                else:
                    last = number, *row
        yield from [last] if last else []

    def _follow(self, event: re.Match[str], line: str) -> None:
        name = _RID.search(line, event.end(), event.end() + 200)
        if name and event["received"]:
            self._streams.begin(name[1], _stamp(line))
        elif name and event.lastgroup:
            self._streams.end(name[1])

    def describe(self, record: Request) -> Request:
        return record
