"""What SGLang's log says of requests, and of the worker that wrote it.

A finished request's record comes from --log-requests, as text or JSON, or from --export-metrics-to-file.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from sglang_guard.inspect.exposure import columns
from sglang_guard.inspect.exposure.columns import Column
from sglang_guard.inspect.exposure.question import Question, Source
from sglang_guard.inspect.exposure.spool import Spool
from sglang_guard.inspect.records import MAX_PREFIX, STAMP, Log, Record

DAMAGED = "a finished request's record is cut or damaged"
# The first match in a line decides: a logged prompt may hold any of the others.
_EVENT = re.compile(
    r"(?P<batch>Prefill batch)|(?P<decoding>Decode batch)|(?P<other>INFO:     |Receive OpenAI: obj=)"
    r'|(?P<finished>Finish: obj=)|(?P<received>Receive: obj=)|(?P<json>\{"request_parameters":'
    r'|\{"timestamp": ?"[^"]{0,50}", ?"event": ?"request\.)'
    r"|Input length \((?P<rejected>\d{1,12}) tokens\) exceeds the maximum allowed length"
    r"|After expanding len\(req\.origin_input_ids_unpadded\)=\d{1,12} => (?P<expanded>\d{1,12})"
    r"|Truncated\. len\(req\.origin_input_ids\)=(?P<truncated>\d{1,12})"
    r"|(?P<refusal>sglang_guard refusal )|(?P<started>server_args=)"
)
_OTHER_STAMP = re.compile(rf"^(\d{{4}}-\d\d-\d\dT[\d:.]+Z)|{STAMP.pattern}")  # Dynamo's, or after a prefix
_ANCHOR, _COUNT = "'meta_info': {'id': ", "'prompt_tokens': "
_STRING = r"""(?:'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")"""
_META = re.compile(
    rf"{re.escape(_ANCHOR)}(?P<id>{_STRING})(?: \.\.\. {_STRING})?, "
    rf"""'finish_reason': (?P<reason>None|\{{(?:{_STRING}|[^'"{{}}])*\}})(?:, {_COUNT}(?P<tokens>\d{{1,13}}))?[,}}]"""
)
_MAX_META = 2**18  # characters; the pattern needs memory for each that it takes
_REASON = re.compile(r"(?:\{'type': '(\w+)'(?:, 'length': (0)\b)?)?")
_NUMBERS = re.compile(r"'(completion_tokens|request_received_ts|response_sent_to_client_ts)': ([\d.]+)")
_ROOM = re.compile(r"""bootstrap_room(?:=|": )(\d{1,20})\b""")
_RID = re.compile(r"""rid=\[?['"]([^'"]{1,100})""")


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


def meta_info(line: str) -> dict[str, Any]:
    """The fields of a finished request's line of text, named as in JSON. None are there if the line is damaged."""
    # The record's own meta_info comes last, but its id and stop string are the client's, and could imitate one.
    end, counted = len(line), line.rfind(_COUNT)
    for _ in range(20):
        if (end := line.rfind(_ANCHOR, 0, end)) < 0 or not line.rstrip().endswith("}"):
            break
        if (meta := _META.match(line, end, end + _MAX_META)) and meta.end() > counted:
            reason = _REASON.findall(meta["reason"])[0]
            own = {"id": meta["id"][1:-1], "prompt_tokens": meta["tokens"], "room": _last_room(line[:end])}
            ending = {"finish_reason.type": reason[0], "finish_reason.length": reason[1]}
            return own | ending | dict(_NUMBERS.findall(line, meta.end()))
    return {}


def _last_room(text: str) -> str | None:
    room = _ROOM.match(text, max(text.rfind("bootstrap_room"), 0))
    return room[1] if room else None


def _argument(name: str, line: str) -> str | None:
    found = re.search(rf"\b{name}(?:=|': )'?([^',]{{0,256}})", line)
    return found[1] if found else None


class EngineLog:
    """Give it each line of text, and each object that is SGLang's. Call `finish` for each source after the last."""

    def __init__(self, log: Log, spool: Spool, question: Question) -> None:
        self._log, self._spool, self._wanted = log, spool, question.fields
        roles = ["time", "id", "tokens", "status", "output", *(f"field:{name}" for name in self._wanted)]
        self._pick = spool.picker({Column(role, (), ""): place for place, role in enumerate(roles)})
        self._no_cells = [None] * (len(roles) - 1)
        self.missing = set(self._wanted)  # the question's fields that no record has
        self._first_ranks: dict[tuple[object, ...], str] = {}  # that logged each recent rejection

    def line(self, record: Record, worker: Source) -> bool:
        """Whether the line is one that SGLang is known to write."""
        text, stamp = record.text, STAMP.match(record.text)
        event = (stamp and _EVENT.match(text, stamp.end())) or _EVENT.search(text, 0, MAX_PREFIX)
        kind, ranks = event.lastgroup if event else None, stamp[2] if stamp else ""
        if (not stamp and kind in (None, "other")) or (not event and text.endswith("}")):
            return False  # a gateway in Python may stamp its lines alike
        stamp = stamp or _OTHER_STAMP.search(text, 0, MAX_PREFIX)
        self._saw(record, worker, (stamp[1] or stamp[2]) if stamp else record.time)
        if kind == "batch":
            worker.scheduler = True
            if "#inflight-req" in text or "#transferring-req" in text:
                worker.roles.add("prefill")
            worker.silent_ranks |= " TP" in ranks and " TP0" not in ranks
        elif kind == "decoding":
            worker.roles.add("decode" if "#transfer-req" in text else "null")
        elif kind == "other":
            worker.served |= '"POST /' in text
        elif kind == "started":
            worker.started, worker.model = True, _argument("served_model_name", text)
            worker.roles.add(_argument("disaggregation_mode", text) or "null")
            worker.silent_ranks |= _argument("enable_dp_attention", text) in ("True", "True}", "True)")
        elif event:
            self._event(record, worker, event, ranks)
        return bool(event)

    def alone(self, record: Record, worker: Source, fields: Mapping[str, Any], prefix: str) -> None:
        """A JSON record that stands alone, with its fields under `prefix`."""
        time = fields.get(f"{prefix}timestamp") or fields.get(f"{prefix}response_sent_to_client_ts") or record.time
        self._saw(record, worker, time)
        self._object(record, worker, fields, prefix)

    def finish(self, source: Source) -> None:
        if source.worker or self._wanted:
            self._add(Record(source.last[0], ""), source, "source")

    def _saw(self, record: Record, worker: Source, time: Any) -> None:
        """The worker's log covers this time. One line a minute is enough to show it."""
        before, worker.worker = worker.last[1], True
        if time:
            worker.last = record.line, time
            if str(time)[:16] != str(before)[:16]:
                self._spool.add(record.line, worker.number, "source", None, [time, *self._no_cells], self._pick)

    def _add(self, record: Record, worker: Source, kind: str, room: Any = None, **cells: Any) -> None:
        row = [cells.get("time") or worker.last[1], *map(cells.get, ("id", "tokens", "status", "output"))]
        if self._wanted:  # SGLang's lines do not say whose they are, so the source and its model stand in
            known = {**(record.fields or {}), **cells.get("own", {}), "source": worker.name, "model": worker.model}
            for name in self._wanted:
                places = columns.named([*known], name)
                row.append([*known.values()][places[0]] if places else None)
                self.missing -= {name} if places else set()
        self._spool.add(record.line, worker.number, kind, room, row, self._pick)

    def _event(self, record: Record, worker: Source, event: re.Match[str], ranks: str) -> None:
        text, kind = record.text, event.lastgroup
        if record.repeated:
            self._add(record, worker, "unreadable", "Ray folded the lines of other requests into this one")
        if kind in ("finished", "received"):
            if "stream=True" in text and (name := _RID.search(text, event.end(), event.end() + 200)):
                self._add(record, worker, "began" if kind == "received" else "ended", id=name[1])
            if kind == "finished":
                self._finished(record, worker, meta_info(text), {})
        elif kind in ("json", "refusal"):
            value = self._log.parse(record.line, text[event.start() if kind == "json" else event.end() :])
            fields = self._log.fields(record.line, value) if isinstance(value, dict) else {}
            if kind == "json" and (fields or not text.startswith("received", event.end())):
                self._object(record, worker, fields, "")
            elif fields.get("enforced") is True:
                self._add(record, worker, "refusal", fields.get("room"), id=fields.get("request_id"))
        else:
            self._rejection(record, worker, event, ranks)

    def _object(self, record: Record, worker: Source, fields: Mapping[str, Any], prefix: str) -> None:
        event, name = fields.get(f"{prefix}event", "request.finished"), fields.get(f"{prefix}rid")
        if event in ("request.received", "request.finished") and fields.get(f"{prefix}obj.stream") is True:
            kind = "began" if event == "request.received" else "ended"
            self._add(record, worker, kind, id=name[0] if isinstance(name, list) and name else name, own=fields)
        if event == "request.finished":
            parameters = fields.get(f"{prefix}request_parameters")
            under = prefix if isinstance(parameters, str) else f"{prefix}out.meta_info."
            room = _last_room(parameters) if isinstance(parameters, str) else fields.get(f"{prefix}obj.bootstrap_room")
            meta = {name.removeprefix(under): value for name, value in fields.items() if name.startswith(under)}
            self._finished(record, worker, meta | {"room": room, "timestamp": fields.get(f"{prefix}timestamp")}, fields)

    def _finished(self, record: Record, worker: Source, meta: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        tokens, room = meta.get("prompt_tokens"), meta.get("room")
        if "id" not in meta:
            self._add(record, worker, "unreadable", DAMAGED)
        elif not (str(tokens) == "1" and str(meta["id"]).startswith("HEALTH_CHECK")):
            on_prefill = room is not None and meta.get("finish_reason.length") in (0, "0")  # as each hand-off ends
            worker.finished, worker.handoffs = True, worker.handoffs + on_prefill
            worker.roles |= {"prefill"} if on_prefill else set()
            time = meta.get("request_received_ts") or meta.get("response_sent_to_client_ts") or meta.get("timestamp")
            status = "abort" if meta.get("finish_reason.type") == "abort" else "ok"
            kind = "prefill" if on_prefill else "export" if room is None else "decode"
            cells = {"id": meta["id"], "tokens": tokens, "status": status, "output": meta.get("completion_tokens")}
            self._add(record, worker, kind, room, time=time, own=own, **cells)

    def _rejection(self, record: Record, worker: Source, event: re.Match[str], ranks: str) -> None:
        """A scheduler found a prompt too long. Stock prefill then hands off less than decode expects."""
        rid = record.text.partition(", self.rid=")[2].rstrip()
        if not rid and not event["truncated"] and record.text[: event.start()].rstrip().endswith("rror:"):
            return  # the front end repeats the message of a request that it refuses
        name, tokens = rid[1:].removesuffix(rid[0]) if rid else None, event[str(event.lastgroup)]
        worker.scheduler = True
        if len(self._first_ranks) > 1000:
            self._first_ranks.clear()
        key = (worker.number, str(worker.last[1])[:19], rid[:100], tokens, *re.findall(r"DP\d+", ranks))
        if self._first_ranks.setdefault(key, ranks) == ranks:  # each rank of the same scheduler writes it
            self._add(record, worker, "rejection", id=name, tokens=tokens)
