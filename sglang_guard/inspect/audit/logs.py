"""Workers as their start-up logs describe them."""

from __future__ import annotations

import ast
import contextlib
import re
from dataclasses import dataclass, field, replace
from typing import Any

from sglang_guard.inspect.audit.worker import ARGUMENTS, Guard, Worker
from sglang_guard.inspect.files import TextFile, parse_json
from sglang_guard.inspect.findings import BadInput, Finding, Result
from sglang_guard.inspect.records import STAMP, Log

MAX_STARTS = 10_000  # in one file
_MAX_PREFIX, _MAX_LINE = 1000, 2**20

# SGLang does not log its version. Each release has an argument that none before it has, and its own number of them.
RELEASES = {
    "1.0.1": ("hicache_storage_key_scheme", 599),
    "0.5.23": ("enable_http_worker_reuseport", 543),
    "0.5.22": ("disaggregation_decode_allocation_policy", 533),
    "0.5.21": ("disaggregation_enable_kv_checksum", 516),
    "0.5.20": ("enable_unified_cache_external_linker", 497),
    "0.5.19": ("hicache_host_memory_mode", 487),
    "0.5.18": ("disaggregation_decode_retraction_backup", 471),
}

# The first match in a line decides, so that a logged prompt cannot pass for one of the others.
_EVENT = re.compile(
    r"(?P<request>(?:Receive|Receive OpenAI|Finish): obj=|\"event\": \"request\.|sglang_guard refusal )"
    r"|(?P<args>server_args=(?:ServerArgs\(|\{))"
    r"|(?P<pool>max_total_num_tokens=(?P<tokens>\d{1,15}), chunked_prefill_size=.*?context_len=(?P<context>\d{1,15}),)"
    r"|(?P<active>sglang-guard (?P<version>\S+) is active: )"
    r"|(?P<untested>sglang-guard: SGLang (?P<build>\S+) is not a tested release)"
    r"|(?P<said>(?<![\"'])(?<!Error: )sglang-guard: )"
    r"|(?P<serving>Uvicorn running on |The server is fired up)"
)
_ACTIVE = re.compile(
    r"mode=(\w+) role=(\w+) schedulers=\d+ pool=(\d{1,15}) context=(\d{1,15}) input_limit=(-?\d{1,15})"
    r"(?: settings=(.*))?"
)
_TIME = re.compile(
    r"(?:[A-Z][a-z]{2} +)?(?:\d{4}-\d\d-\d\d[T ]|[A-Z][a-z]{2} +\d+ )\d\d:\d\d:\d\d\S*"
    r"|\[ *\d+\.\d+\]|\b(?:INFO|WARNING)\b"
)
_PID = re.compile(r"\[\d+\]|\(pid=\d+\)")
_SYNTAX = re.compile(r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*"|[\[\](){},]""")
_ITEM = re.compile(r"\s*'?(\w+)'?[=:] ?(.*)", re.DOTALL)


@dataclass
class _Start:
    """The lines of one start of one worker."""

    origin: str
    line: int
    arguments: dict[str, str] = field(default_factory=dict)
    whole: bool = False  # the line of arguments was not cut
    pools: dict[str, int] = field(default_factory=dict)  # by rank
    context: int = 0
    active: tuple[str, re.Match[str] | None] | None = None
    build: str = ""
    refusal: str = ""
    serving: bool = False


def read(path: str, release: str) -> list[Worker | Finding]:
    """One worker for each start that differs from the file's earlier ones."""
    file = TextFile(path)
    starts, stamped = _starts(file)
    if not starts and not stamped:
        raise BadInput(f"{file.name} is not an SGLang worker's log: no line has server_args= or max_total_num_tokens=")
    distinct: dict[tuple[str, str], Worker] = {}
    for start in starts:
        worker = _worker(start, release)
        name = file.name if len(starts) == 1 else f"{file.name}:{start.line} {start.origin}".strip()
        distinct.setdefault((start.origin, repr(worker)), replace(worker, name=name))
    found: list[Worker | Finding] = [*distinct.values()]
    if not starts:
        detail = "The log holds no start-up lines. They may have been rotated away, or be below --log-level."
        found.append(Finding("log", Result.INCONCLUSIVE, detail, "Audit the worker's URL instead.", file.name))
    if file.damage:
        found.append(Finding("log", Result.INCONCLUSIVE, f"Read only in part: {file.damage}.", target=file.name))
    return found


def _starts(file: TextFile) -> tuple[list[_Start], bool]:
    starts: list[_Start] = []
    latest: dict[str, _Start] = {}
    stamped = False
    for record in Log(file):
        number, line = record.line, record.text
        stamp = STAMP.search(line, 0, _MAX_PREFIX)
        stamped = stamped or stamp is not None
        event = _EVENT.match(line, stamp.end(), _MAX_LINE) if stamp else None
        if not event and not (stamp and "Uvicorn" not in line):
            event = _EVENT.search(line, 0, _MAX_PREFIX)
        # The message that ends a launch has no time stamp. Where no line has one, it cannot be told from a warning.
        if not event or event["request"] or (event["said"] and (stamp or (starts and not stamped))):
            continue
        prefix = line[: min(event.start(), stamp.start()) if stamp else event.start()]
        process = " ".join([record.source, *_TIME.sub("", prefix).split()]).strip() + f"[{record.pid or 0}]"
        origin = _PID.sub("", process).strip(" :|\ufeff")
        rank = " ".join(re.findall(r"\b[DP]P\d+", stamp[2])) if stamp else ""
        start = latest.get(process) or latest.get(origin)  # journald may give a scheduler's line another pid
        if not start and starts and not stamped and not event["args"]:  # a format of the user's, which may name modules
            start = starts[-1]
        if not start or event["args"] or (event["pool"] and rank in start.pools) or (event["said"] and start.serving):
            if event["serving"]:
                continue
            if len(starts) == MAX_STARTS:
                raise BadInput(f"{file.name} holds more than the limit of {MAX_STARTS:,} starts; split it")
            build = start.build if start and not start.arguments else ""
            starts.append(start := _Start(origin, number, build=build))
            latest[process] = latest[origin] = start
        _note(start, event, line[event.end() : _MAX_LINE].rstrip(), rank)
    return starts, stamped


def _note(start: _Start, event: re.Match[str], rest: str, rank: str) -> None:
    if event["args"]:
        start.arguments, start.whole = _split_arguments(rest)
    elif event["pool"]:
        start.pools[rank], start.context = int(event["tokens"]), int(event["context"])
    elif event["active"]:
        start.active = event["version"], _ACTIVE.match(rest)
    elif event["untested"]:
        start.build = event["build"]
    elif event["said"]:
        start.refusal = rest[:300]
    else:
        start.serving = True


def _split_arguments(text: str) -> tuple[dict[str, str], bool]:
    """The text of each value in a dict's or dataclass's repr, and whether that ended. Not all values are literals."""
    values, depth, begin = {}, 0, 0
    for token in _SYNTAX.finditer(text):
        depth += (token[0] in "[({") - (token[0] in "])}")
        if depth < 0 or (depth == 0 and token[0] == ","):
            if item := _ITEM.match(text, begin, token.start()):
                values[item[1]] = item[2] if item[1] in ARGUMENTS else ""
            begin = token.end()
        if depth < 0:
            return values, True
    return values, False


def _worker(start: _Start, release: str) -> Worker:
    arguments: dict[str, Any] = {}
    for name, text in start.arguments.items():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            arguments[name] = ast.literal_eval(text[:1000])
    worker = Worker.of("", arguments)
    worker.refusal = start.refusal
    worker.version, worker.version_doubt = _version(start, release)
    if start.active and (facts := start.active[1]):
        settings = parse_json(facts[6] or "")
        worker.guard = Guard(start.active[0], facts[1], settings if isinstance(settings, dict) else None)
        worker.role = facts[2]
        worker.take_from_guard(int(facts[3]), int(facts[4]), int(facts[5]))
        return worker
    if start.active or not start.serving:
        worker.guard_doubt = "the log ends before the worker serves"
    if not start.pools:
        worker.sizes_doubt = "the log has no max_total_num_tokens= line for this start"
        return worker
    worker.measure(worker.logical(min(start.pools.values())), start.context)
    if worker.sizes and worker.sizes.short:
        if any(worker.args.get(name) for name in ("enable_hisparse", "enable_kv_cache_sharding")):
            worker.sizes, worker.sizes_doubt = None, "with HiSparse or a sharded cache the logged pool is not the limit"
    elif not worker.role:
        worker.sizes, worker.sizes_doubt = (
            None,
            "the pool covers the context, but the role and page size are not logged",
        )
    return worker


def _version(start: _Start, given: str) -> tuple[str, str]:
    if given or start.build:
        return given or start.build, ""
    names = {name for name in start.arguments if not name.startswith("_")}
    for release, (marker, count) in RELEASES.items():
        if start.whole and marker in names:
            return release, "" if len(names) == count else "its arguments differ from that release's"
    return "", ""
