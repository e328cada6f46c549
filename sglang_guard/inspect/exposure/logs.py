"""A file of records: gateways' JSON and SGLang's lines. One collector's export may hold both, from many sources."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from sglang_guard.inspect.envelopes import ByNames, Names, flatten
from sglang_guard.inspect.exposure import columns, engine_logs, tables
from sglang_guard.inspect.exposure.question import Account, Question, Source
from sglang_guard.inspect.exposure.spool import Picker, Spool
from sglang_guard.inspect.files import Line
from sglang_guard.inspect.findings import BadInput
from sglang_guard.inspect.records import Log, Record


class _Shape(NamedTuple):
    """What the objects with some field names are."""

    prefix: str | None  # if they are SGLang's, what a collector has put before their names
    gateway: bool
    complete: bool  # they have a token count, and every field that the question names
    texts: list[int]  # the places of the cells that the list shows
    pick: Picker


class Records:
    def __init__(self, account: Account, lines: Iterator[Line], spool: Spool, question: Question) -> None:
        self._account, self._spool, self._question = account, spool, question
        self._shapes = ByNames(self._shape)
        self._log = Log(account.file, lines, is_record=self._is_known)
        self._engine = engine_logs.EngineLog(self._log, spool, question)

    def _is_known(self, names: Names) -> bool:
        return self._shapes[names].gateway or self._shapes[names].prefix is not None

    def _shape(self, names: Names) -> _Shape:
        prefix = engine_logs.prefix_in(names)
        found = columns.find(names, self._question) if prefix is None else {}
        gateway, fields = columns.has_tokens(found), {column.role for column in found if "field:" in column.role}
        texts = [place for column, place in found.items() if column.role in ("id", *fields)]
        if not gateway:  # the report names a gateway's columns only
            found = {column._replace(name=""): place for column, place in found.items()}
        complete = gateway and len(fields) == len(self._question.fields)
        return _Shape(prefix, gateway, complete, texts, self._spool.picker(found))

    def read(self) -> None:
        account, log, sources = self._account, self._log, dict[str, Source]()
        for record in log:
            account.records += 1
            source = sources.get(record.source) or sources.setdefault(
                record.source, Source(len(sources), record.source)
            )
            shape = None if record.fields is None else self._shapes[tuple(record.fields)]
            if record.fields and shape and (shape.gateway or shape.prefix is not None or record.text[:1] in "{"):
                self._object(record, source, record.fields, shape)
            elif not self._engine.line(record, source):
                self._other(record, source)
        account.sources, account.promised, account.more_pages = [*sources.values()], log.promised, log.more_pages
        for source in account.sources:
            self._engine.finish(source)
        account.missing = self._engine.missing
        if any(source.gateway or source.worker for source in account.sources):
            account.kind = "JSON Lines" if any(source.gateway for source in account.sources) else "SGLang's log"
        elif sources:
            broken = log.broken and f"the JSON on line {log.broken} is cut or damaged"
            cause = account.file.damage or broken or columns.not_found("tokens", self._question.chosen)
            raise BadInput(f"{account.file.name} is not SGLang's log, and {cause}")

    def _other(self, record: Record, source: Source) -> None:
        """A line that is not SGLang's. It may have JSON after a prefix of the user's own."""
        text, fields = record.text, record.fields
        inner = self._log.parse(record.line, text[text.find("{") :].rstrip(", ")) if "{" in text else None
        if isinstance(inner, dict):
            fields = (fields or {}) | self._log.fields(record.line, inner)
        elif engine_logs.is_piece(text) and not source.gateway:
            return self._spool.add(record.line, source.number, "unreadable", engine_logs.DAMAGED)
        elif source.worker and not source.gateway:
            return None
        if fields is not None:
            self._object(record, source, fields, self._shapes[tuple(fields)])
        elif text.strip(" \t\x1a[]") and not text.startswith(tables.COMMENTS):
            self._spool.add(record.line, source.number, "text", "not a JSON object")

    def _object(self, record: Record, source: Source, fields: dict[str, Any], shape: _Shape) -> None:
        if shape.prefix is not None:
            return self._engine.alone(record, source, fields, shape.prefix)
        if not shape.complete:  # exports of a database keep `usage` or `metadata` as a string of JSON
            strings = {name: text for name, text in fields.items() if type(text) is str and text[:1] == "{"}
            inside = {name: value for name, text in strings.items() if (value := self._log.parse(record.line, text))}
            fields = fields | self._log.fields(record.line, inside)
            shape = self._shapes[tuple(fields)]
        cells = [*fields.values()]
        for place in shape.texts:
            if type(cells[place]) is float and cells[place] > 2**63 and "{" in record.text:  # orjson has rounded it
                exact = flatten(json.JSONDecoder().raw_decode(record.text, record.text.find("{"))[0])
                cells = [exact.get(name, value) for name, value in fields.items()]
        if shape.gateway:
            source.gateway = True
        else:
            source.objects = True
        self._spool.add(record.line, source.number, "export" if shape.gateway else "object", None, cells, shape.pick)
