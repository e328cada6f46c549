"""What SGLang's log says of requests that were too long, and of the worker that wrote it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sglang_guard.inspect.exposure import columns, engine_records, values
from sglang_guard.inspect.exposure.account import Account, Origin, Question, Request, Worker
from sglang_guard.inspect.exposure.engine_records import Finished
from sglang_guard.inspect.exposure.values import Outcome
from sglang_guard.inspect.records import MAX_PREFIX, STAMP, Log, Record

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
_ISO_STAMP = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+Z")  # as Dynamo starts a line
_ARGUMENT = {
    name: re.compile(rf"""\b{name}(?:=|': )'([^']{{0,256}})'""")
    for name in ("disaggregation_mode", "served_model_name")
}
_DP_ATTENTION = re.compile(r"enable_dp_attention(?:=|': )True")
_LATER_RANK = re.compile(r" TP[1-9]")
_RID = re.compile(r"""rid=\[?['"]([^'"]{1,100})""")
_MAX_TRACKED = 100_000
_HEALTH = "HEALTH_CHECK"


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


class EngineLog:
    """Give it each line of text, and each object that is SGLang's. Call `finish` after the last."""

    def __init__(self, log: Log, account: Account, question: Question, streams: Streams) -> None:
        self._log, self._account, self._question, self._streams = log, account, question, streams
        self._last: tuple[int, object] = 0, None  # a line and its time
        self._ranks: dict[tuple[object, ...], set[str]] = {}  # those that have logged each recent rejection

    def line(self, record: Record) -> tuple[bool, Request | None]:
        """Whether the line is one that SGLang is known to write, and the request that it tells of."""
        text = record.text
        stamp = STAMP.match(text)
        event = (stamp and _EVENT.match(text, stamp.end())) or _EVENT.search(text, 0, MAX_PREFIX)
        kind = event.lastgroup if event else None
        if not stamp and kind in (None, "other"):
            return False, None
        if not event and text.endswith("}"):  # a gateway in Python may stamp its lines alike
            return False, None
        time = stamp[1] if stamp else _other_time(record)
        worker = self._worker(record, time)
        if kind == "batch":
            worker.scheduler = True
            if "#inflight-req" in text or "#transferring-req" in text:
                worker.roles.add("prefill")
            if stamp and stamp[2] and _LATER_RANK.search(stamp[2]):
                worker.silent_ranks = True
        elif kind == "decoding":
            worker.roles.add("decode" if "#transfer-req" in text else "null")
        elif kind == "other":
            worker.served = worker.served or '"POST /' in text
        elif event:
            return True, self._event(record, worker, event, time, stamp[2] if stamp else "")
        return bool(event), None

    def _event(self, record: Record, worker: Worker, event: re.Match[str], time: Any, ranks: str) -> Request | None:
        text, kind = record.text, str(event.lastgroup)
        if kind == "started":
            role, model = (pattern.search(text) for pattern in _ARGUMENT.values())
            worker.started, worker.model = True, model[1] if model else None
            worker.roles.add(role[1] if role else "null")
            worker.silent_ranks = worker.silent_ranks or bool(_DP_ATTENTION.search(text))
            return None
        if record.repeated:
            self._account.unreadable["Ray folded the lines of other requests into this one"].add(record.line)
        if kind in ("finished", "received"):
            if "stream=True" in text and (name := _RID.search(text, event.end(), event.end() + 200)):
                self._follow(record, name[1], kind, time)
            return self._finished(record, engine_records.from_text(text), time) if kind == "finished" else None
        if kind in ("json", "refusal"):
            value = self._log.parse(record.line, text[event.start() if kind == "json" else event.end() :])
            fields = self._log.fields(record.line, value) if isinstance(value, dict) else {}
            if kind == "json":
                ends = not text.startswith("received", event.end())
                return self._object(record, fields, "", time) if fields or ends else None
            if fields.get("enforced") is not True:
                return None
            room = None if fields.get("room") is None else str(fields["room"])[:20]
            return Request(record.line, fields.get("request_id"), time, None, Outcome.REFUSED, {}, Origin.REFUSAL, room)
        return self._rejection(record, event, time, ranks)

    def alone(self, record: Record, fields: Mapping[str, Any], prefix: str) -> Request | None:
        """A JSON record that stands alone, with its fields under `prefix`."""
        time = fields.get(f"{prefix}timestamp") or fields.get(f"{prefix}response_sent_to_client_ts") or record.time
        self._worker(record, time)
        return self._object(record, fields, prefix, time)

    def _object(self, record: Record, fields: Mapping[str, Any], prefix: str, time: Any) -> Request | None:
        event = str(fields.get(f"{prefix}event", "request.finished")).removeprefix("request.")
        if event in ("finished", "received") and fields.get(f"{prefix}obj.stream") is True:
            name = fields.get(f"{prefix}rid")
            self._follow(record, str(name[0] if isinstance(name, list) and name else name)[:100], event, time)
        if event != "finished":
            return None
        return self._finished(record, engine_records.from_fields(fields, prefix), time, fields)

    def finish(self) -> None:
        self._account.timeline.note(*self._last)
        for source in self._account.workers:
            self._fields(source, {})  # a log has these fields even if it tells of no request

    def selects(self, source: str) -> bool | None:
        return self._question.selects(self._fields(source, {}))

    def _worker(self, record: Record, time: Any) -> Worker:
        """The worker that wrote the record, which shows that its log covers this time."""
        worker = self._account.workers.get(record.source) or self._account.workers.setdefault(record.source, Worker())
        if time:
            timeline, self._last, stamp = self._account.timeline, (record.line, time), str(time)
            if timeline.due:
                timeline.due -= 1
            else:
                timeline.note(record.line, time)
            if stamp > worker.last:
                worker.last = stamp
            if stamp < worker.first or not worker.first:
                worker.first = stamp
        return worker

    def _fields(self, source: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The values that the question names."""
        if not (self._question.where or self._question.kept):
            return {}
        known = {**fields, **self._account.workers.get(source, Worker()).fields(source)}
        names = list(known)
        found = {name: known[names[at[0]]] for name in self._question.fields if (at := columns.named(names, name))}
        self._account.fields.update(found)
        return found

    def _follow(self, record: Record, name: str, event: str, time: Any) -> None:
        if self.selects(record.source) is False:
            return
        if event == "received":
            self._streams.begin(name, time)
        else:
            self._streams.end(name)

    def _finished(
        self, record: Record, ended: Finished | None, time: Any, own: Mapping[str, Any] | None = None
    ) -> Request | None:
        account, worker = self._account, self._account.workers[record.source]
        try:
            tokens = values.count(ended.tokens) if ended else None
        except ValueError:
            ended = None
        if ended is None:
            account.unreadable[engine_records.DAMAGED].add(record.line)
            return None
        if tokens == 1 and str(ended.id).startswith(_HEALTH):
            return None
        on_prefill = ended.room is not None and ended.nothing_new
        if on_prefill:
            worker.prefill_records += 1
            worker.roles.add("prefill")
        else:
            worker.other_records += 1
        account.requests += 1
        fields = self._fields(record.source, {**(record.fields or {}), **(own or {})} if self._question.fields else {})
        if self._question.selects(fields) is False:
            account.excluded += 1
            return None
        outcome = values.outcome("abort" if ended.reason == "abort" else "ok", ended.output)
        origin = Origin.PREFILL if on_prefill else Origin.EXPORT if ended.room is None else Origin.DECODE
        if on_prefill and tokens and (tokens == 1 or tokens > self._question.limit):
            tokens, outcome = None, Outcome.PLACEHOLDER
        elif not tokens or tokens <= self._question.limit:
            if not tokens and outcome is not Outcome.REFUSED:
                account.uncounted.add(record.line)
            return None
        room = None if ended.room is None else str(ended.room)[:20]
        return Request(record.line, ended.id, ended.time or time, tokens, outcome, fields, origin, room)

    def _rejection(self, record: Record, event: re.Match[str], time: Any, ranks: str) -> Request | None:
        """A scheduler found a prompt too long. Stock prefill then hands off less than decode expects."""
        rid = record.text.partition(", self.rid=")[2].rstrip()
        if not rid and not event["truncated"] and record.text[: event.start()].rstrip().endswith("rror:"):
            return None  # the front end repeats the message of a request that it refuses
        name, tokens = rid[1:].removesuffix(rid[0]) if rid else None, int(event[str(event.lastgroup)])
        self._account.workers[record.source].scheduler = True
        if len(self._ranks) > 1000:
            self._ranks.clear()
        copies = self._ranks.setdefault(
            (record.source, str(time)[:19], str(name)[:100], tokens, *re.findall(r"DP\d+", ranks)), set()
        )
        if copies and ranks not in copies:
            return None  # each rank of the same scheduler writes it
        copies.add(ranks)
        fields = self._fields(record.source, record.fields or {})
        if self._question.selects(fields) is False:
            return None
        return Request(record.line, name, time, tokens, Outcome.UNKNOWN, fields, Origin.REJECTION, None, record.source)


def _other_time(record: Record) -> Any:
    """Of a line in another format than SGLang's own."""
    stamp = STAMP.search(record.text, 0, MAX_PREFIX)
    iso = _ISO_STAMP.match(record.text)
    return iso[0] if iso else stamp[1] if stamp else record.time
