"""Tell from a file's first lines which reader it needs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from sglang_guard.inspect.exposure import engine_logs, gateway
from sglang_guard.inspect.exposure.source import Source
from sglang_guard.inspect.files import TextFile, parse_json
from sglang_guard.inspect.findings import BadInput
from sglang_guard.inspect.records import STAMP, Log

HEAD_LINES, _HEAD_SIZE = 100, 2**22


def _head(lines: Iterator[str]) -> list[str]:
    head, size = [], 0
    for line in lines:
        head.append(line)
        size += len(line)
        if len(head) == HEAD_LINES or size > _HEAD_SIZE:
            break
    return head


def _is_sglangs(record: dict[str, Any]) -> bool:
    exported = isinstance(record.get("request_parameters"), str) and "finish_reason" in record
    return exported or ("obj" in record and str(record.get("event")).startswith("request."))


def open_source(file: TextFile, chosen: Mapping[str, str], streams: engine_logs.Streams) -> Source | None:
    """None if the file is empty."""
    rest = iter(file)
    head = _head(rest)
    filled = [line.strip() for line in head if line.strip()]
    if not filled and len(head) < HEAD_LINES:
        return None
    unwrapped = [record.text for record in Log(TextFile(file.name), head)]
    first_event = next(
        (at for at, line in enumerate(head) if engine_logs.EVENT.search(line, 0, engine_logs.MAX_PREFIX)), None
    )
    lines = itertools.chain(head, rest)
    # A prompt in a gateway's export may quote a log, so a header or a count before it comes first.
    if header := gateway.find_header(head[:first_event], chosen):
        names = [header.names[place].strip().casefold() for place in header.places["tokens"]]
        if names.count(names[0]) > 1:
            raise BadInput(f"{file.name}, line {header.line}: two columns are named {names[0]!r}; rename one")
        return gateway.Table(itertools.islice(lines, header.line, None), header, chosen)
    records = [parse_json(line[max(line.find("{"), 0) :].rstrip(",")) for line in filled]
    objects = [record for record in records if isinstance(record, dict)]
    own = any(map(_is_sglangs, objects))
    if not own and any(gateway.has_tokens(record, chosen) for record in objects):
        return gateway.JsonLines(lines, chosen)
    if not own and first_event is None and not any(STAMP.search(line, 0, engine_logs.MAX_PREFIX) for line in unwrapped):
        if filled and (filled[0] in ("[", "{") or filled[0].replace(" ", "").startswith('[{"')):
            raise BadInput(f"{file.name} is one JSON document; write an object a line, as jq -c '.[]' does")
        if len(objects) * 2 > len(filled) and unwrapped == filled:
            return gateway.JsonLines(lines, chosen)
    return engine_logs.EngineLog(Log(file, lines), streams)
