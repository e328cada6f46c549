"""Reads one file: as a table if it has a header, and otherwise record by record, each by what it is."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from sglang_guard.inspect.envelopes import ByNames, Names, flatten
from sglang_guard.inspect.exposure import columns, engine_records, tables
from sglang_guard.inspect.exposure.account import Account, Lines, Question, Request
from sglang_guard.inspect.exposure.engine_logs import EngineLog, Streams
from sglang_guard.inspect.exposure.gateway import Gateway, Layout
from sglang_guard.inspect.findings import BadInput
from sglang_guard.inspect.records import Log, Record

HEAD_LINES, _HEAD_SIZE = 100, 2**22


def read(account: Account, question: Question, streams: Streams) -> Iterator[Request]:
    """The file's requests that may belong on the list. All else that it shows goes into the account."""
    head: list[str] = []
    rest, size = iter(account.file), 0
    while len(head) < HEAD_LINES and size < _HEAD_SIZE and (line := next(rest, "")):
        head.append(line)
        size += len(line)
    lines = itertools.chain(head, rest)
    if header := tables.find_header(head, question.chosen):
        account.kind = "table"
        tables.check_header(header, account, question)
        _require_columns(account, question)
        yield from tables.read(itertools.islice(lines, header.line, None), header, account, question)
    else:
        yield from _Records(lines, account, question, streams)


def _require_columns(account: Account, question: Question) -> None:
    for role in ["tokens", *question.chosen, *["time"] * question.has_period]:
        if role not in account.columns:
            raise BadInput(f"{account.file.name}: {columns.not_found(role, question.chosen)}")
    for name in question.fields:
        if name not in account.fields:
            raise BadInput(f"{account.file.name}: no column or field is named {name!r}")


class _Records:
    """One collector's export may hold gateways, workers and other programs, so each source is accounted for apart."""

    def __init__(self, lines: Iterator[str], account: Account, question: Question, streams: Streams) -> None:
        self._account, self._question = account, question
        self._wanted = len(question.fields)
        self._shapes = ByNames(self._shape)
        self._log = Log(account.file, lines, is_record=lambda names: self._shapes[names][1] is not False)
        self._gateway, self._engine = Gateway(account, question), EngineLog(self._log, account, question, streams)
        self._gateways: set[str] = set()  # the sources that have a record with a token count
        self._objects: defaultdict[str, int] = defaultdict(int)  # by source, those with none
        self._uncounted: defaultdict[str, Lines] = defaultdict(Lines)
        self._texts: defaultdict[str, Lines] = defaultdict(Lines)  # lines that are neither JSON nor SGLang's

    def _shape(self, names: Names) -> tuple[Layout, str | bool]:
        """The layout, and what the object is: SGLang's under that prefix, a gateway's (True), or not known (False)."""
        layout, prefix = Layout(names, self._question), engine_records.prefix_in(names)
        if prefix is None and layout.lengths:
            layout.report_to(self._account)
        return layout, bool(layout.lengths) if prefix is None else prefix

    def __iter__(self) -> Iterator[Request]:
        for record in self._log:
            self._account.records += 1
            if request := self._take(record):
                yield request
        self._gateway.finish()
        self._engine.finish()
        self._settle()

    def _take(self, record: Record) -> Request | None:
        fields, text = record.fields, record.text
        if fields is not None:
            layout, kind = self._shapes[tuple(fields)]
            if kind is not False:
                return self._object(record, fields, layout, kind)
        if fields is None or (text and text[0] != "{"):
            taken, request = self._engine.line(record)
            if taken:
                return request
            # After a prefix of the user's own.
            inner = self._log.parse(record.line, text[text.find("{") :].rstrip(", ")) if "{" in text else None
            if isinstance(inner, dict):
                fields = (fields or {}) | self._log.fields(record.line, inner)
            elif engine_records.is_piece(text) and record.source not in self._gateways:
                self._account.unreadable[engine_records.DAMAGED].add(record.line)
                return None
            elif record.source in self._account.workers and record.source not in self._gateways:
                return None
            elif fields is None:
                if text.strip(" \t\x1a[]") and not text.startswith(tables.COMMENTS):
                    self._texts[record.source].add(record.line)
                return None
        fields = self._with_json_strings(record.line, fields)
        return self._object(record, fields, *self._shapes[tuple(fields)])

    def _with_json_strings(self, line: int, fields: dict[str, Any]) -> dict[str, Any]:
        """Exports of a database keep `usage` or `metadata` as a string of JSON."""
        inside = {
            name: value
            for name, text in fields.items()
            if type(text) is str and text[:1] == "{" and isinstance(value := self._log.parse(line, text), dict)
        }
        return fields | self._log.fields(line, inside) if inside else fields

    def _object(self, record: Record, fields: dict[str, Any], layout: Layout, kind: str | bool) -> Request | None:
        if isinstance(kind, str):
            return self._engine.alone(record, fields, kind)
        if not kind:
            self._objects[record.source] += 1
        else:
            self._gateways.add(record.source)
            if len(layout.fields) < self._wanted:
                fields = self._with_json_strings(record.line, fields)
                layout = self._shapes[tuple(fields)][0]
        cells = [*fields.values()]
        if self._gateway.passes(record.line, layout, cells):
            return None
        request = self._gateway.judge(record.line, layout, cells, self._uncounted[record.source])
        if request and "{" in record.text and float in map(type, [request.id, *request.fields.values()]):
            # orjson rounds an integer of over 64 bits.
            exact = flatten(json.JSONDecoder(parse_float=str).raw_decode(record.text, record.text.find("{"))[0])
            cells = [exact.get(name, value) for name, value in fields.items()]
            kept = {name: cells[places[0]] for name, places in layout.fields.items()}
            return request._replace(id=layout.cell("id", cells), fields=kept)
        return request

    def _settle(self) -> None:
        account, log = self._account, self._log
        account.promised, account.more_pages = log.promised, log.more_pages
        if not log.sources:
            return
        if not self._gateways and not account.workers:
            cause = columns.not_found("tokens", self._question.chosen)
            if self._objects or account.unreadable or account.file.damage:
                raise BadInput(f"{account.file.name}: {account.file.damage or cause}")
            raise BadInput(f"{account.file.name} is not SGLang's log, and in its first {HEAD_LINES} lines {cause}")
        account.kind = "JSON Lines" if self._gateways else "SGLang's log"
        if self._gateways:
            _require_columns(account, self._question)
        for name in log.sources:
            worker = account.workers.get(name)
            if name in self._gateways:
                account.uncounted.merge(self._uncounted[name])
                if name in self._texts:
                    account.unreadable["not a JSON object"].merge(self._texts[name])
                continue
            account.requests -= self._objects[name]
            # Lines that name no source, among others that do, are the collector's own unless they are a worker's.
            seen = name or worker or self._objects[name]
            if seen and not (worker and worker.judged) and self._engine.selects(name) is not False:
                account.unjudged.append(name)
