"""SGLang's record of a finished request: --log-requests as text or JSON, and --export-metrics-to-file."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

DAMAGED = "a finished request's record is cut or damaged"
_ANCHOR, _COUNT = "'meta_info': {'id': ", "'prompt_tokens': "
_STRING = r"""(?:'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")"""
_META = re.compile(
    rf"{re.escape(_ANCHOR)}(?P<id>{_STRING})(?: \.\.\. {_STRING})?, "
    rf"""'finish_reason': (?P<reason>None|\{{(?:{_STRING}|[^'"{{}}])*\}})(?:, {_COUNT}(?P<tokens>\d{{1,13}}))?[,}}]"""
)
_MAX_META = 2**18  # characters; the pattern needs memory for each that it takes
_REASON = re.compile(r"\{'type': '(\w+)'(, 'length': 0\b)?")
_TIMES = ("request_received_ts", "response_sent_to_client_ts")  # the first only with --enable-metrics
_ROOM = re.compile(r"""bootstrap_room(?:=|": )(\d{1,20})\b""")


class Finished(NamedTuple):
    id: object
    time: object
    tokens: object
    output: object
    reason: object
    nothing_new: bool  # it ended with a length of 0, as each hand-off does on prefill
    room: object


def prefix_in(names: Sequence[str]) -> str | None:
    """If these are the fields of one of SGLang's JSON records, what a collector has put before their names."""
    for own, beside in (("event", "obj"), ("request_parameters", "finish_reason")):
        for prefix in [name.removesuffix(own) for name in names if name == own or name.endswith(f".{own}")][:3]:
            if any(name == prefix + beside or name.startswith(f"{prefix}{beside}.") for name in names):
                return prefix
    return None


def is_piece(text: str) -> bool:
    """Whether it looks like the end of a record whose start is lost. In a JSON string its quotes are escaped."""
    return _COUNT in text or '"meta_info' in text or '"finish_reason' in text


def _last_room(text: str) -> str | None:
    room = _ROOM.match(text, max(text.rfind("bootstrap_room"), 0))
    return room[1] if room else None


def from_text(line: str) -> Finished | None:
    # The record's own meta_info comes last, but its id and stop string are the client's, and could imitate one.
    end, counted = len(line), line.rfind(_COUNT)
    for _ in range(20):
        end = line.rfind(_ANCHOR, 0, end)
        if end < 0 or not line.rstrip().endswith("}"):
            return None
        if (meta := _META.match(line, end, end + _MAX_META)) and meta.end() > counted:
            break
    else:
        return None

    def number(name: str) -> str | None:
        found = re.search(rf"'{name}': ([\d.]+)", tail)
        return found[1] if found else None

    tail, reason = line[meta.end() :], _REASON.match(meta["reason"])
    kind, nothing_new = (reason[1], bool(reason[2])) if reason else (None, False)
    time, output = number(_TIMES[0]) or number(_TIMES[1]), number("completion_tokens")
    return Finished(meta["id"][1:-1], time, meta["tokens"], output, kind, nothing_new, _last_room(line[:end]))


def from_fields(fields: Mapping[str, Any], prefix: str) -> Finished | None:
    if isinstance(parameters := fields.get(f"{prefix}request_parameters"), str):
        meta, room = prefix, _last_room(parameters)
    else:
        meta, room = f"{prefix}out.meta_info.", fields.get(f"{prefix}obj.bootstrap_room")
    if f"{meta}id" not in fields:
        return None
    name, tokens, output, reason, length, received, sent = (
        fields.get(meta + name)
        for name in ("id", "prompt_tokens", "completion_tokens", "finish_reason.type", "finish_reason.length", *_TIMES)
    )
    return Finished(
        name, received or sent or fields.get(f"{prefix}timestamp"), tokens, output, reason, length == 0, room
    )
