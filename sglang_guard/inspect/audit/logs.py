"""Workers as their start-up logs describe them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sglang_guard.inspect.audit import sizes, startup_lines
from sglang_guard.inspect.audit.startup_lines import Arguments, Kind, Line
from sglang_guard.inspect.files import TextFile
from sglang_guard.inspect.findings import BadInput, Finding, Result, Stopped
from sglang_guard.inspect.records import Log, Record, oldest_first
from sglang_guard.inspect.worker import Worker

MAX_STARTUP_LINES = 300_000  # in one file
_NAMES_SHOWN = 20
_STAMP_LENGTH = 200  # at most, with its ranks; putting records in order needs no more of their text


@dataclass
class _Start:
    """The lines of one start of one worker."""

    first: Record
    said: dict[Kind, Any] = field(default_factory=dict)  # by the last line of each kind
    pools: list[int] = field(default_factory=list)
    ranks: set[str | None] = field(default_factory=set)  # that have logged their pool

    def takes(self, record: Record, line: Line) -> bool:
        """Whether the line belongs to this start, and does not begin another."""
        if line.kind is Kind.ARGUMENTS:  # SGLang's Engine logs them twice
            same = self.said.get(Kind.ARGUMENTS, line.says) == line.says and record.pid == self.first.pid
            return same and self.said.keys() <= {Kind.ARGUMENTS, Kind.UNTESTED}
        if line.kind is Kind.POOL and line.ranks is not None and line.ranks in self.ranks:
            return False
        return Kind.SERVING not in self.said or line.kind not in (Kind.POOL, Kind.ACTIVE, Kind.REFUSAL)


def read(path: str, release: str) -> tuple[list[Worker], list[Finding]]:
    """One worker for each start that differs from its source's earlier ones, and what could not be judged."""
    log = Log(file := TextFile(path))
    lines, stamped = _startup_lines(log)
    starts = _starts(lines, bool(stamped))
    if not starts and not stamped:
        raise BadInput(f"{file.name} is not an SGLang worker's log: no line has server_args= or max_total_num_tokens=")
    distinct: dict[tuple[str, str], Worker] = {}
    for start in starts:
        worker, source = _worker(start, release), start.first.source
        name = f"{file.name}:{start.first.line} {source}".strip() if starts[1:] else file.name
        distinct.setdefault((source, repr(worker)), replace(worker, name=name))
    unseen = _unseen(log, stamped, {start.first.source for start in starts})
    return [*distinct.values()], [replace(finding, target=file.name) for finding in unseen]


def _startup_lines(log: Log) -> tuple[list[tuple[Record, Line]], set[str]]:
    """The start-up lines in the order of writing, and the sources that write SGLang's or Dynamo's time stamps."""
    kept: list[Record] = []
    lines: dict[int, Line] = {}
    stamped = set()
    for record in log:
        line = startup_lines.read(record.text)
        source = f"{record.source} {line.name}".strip() if line.name else record.source
        if line.stamped:
            stamped.add(source)
        if line.kind:
            kept.append(replace(record, text=record.text[:_STAMP_LENGTH], source=source, fields=None))
            lines[id(kept[-1])] = line
        if len(kept) + len(stamped) > MAX_STARTUP_LINES:
            raise BadInput(f"{log.file.name} has more than the limit of {MAX_STARTUP_LINES:,} start-up lines; split it")
    return [(record, lines[id(record)]) for record in oldest_first(kept)], stamped


def _starts(lines: Sequence[tuple[Record, Line]], stamped: bool) -> list[_Start]:
    starts: list[_Start] = []
    latest: dict[tuple[str, str], _Start] = {}
    for record, line in lines:
        # journald may give a scheduler's line another pid than its worker's.
        start = latest.get((record.source, record.pid)) or latest.get((record.source, ""))
        if line.kind is Kind.REFUSAL and start and not stamped:
            continue  # where no line has a time stamp, it cannot be told from a warning
        if not (start and start.takes(record, line)):
            if line.kind is Kind.SERVING:
                continue
            starts.append(start := _Start(record))
            latest[record.source, record.pid] = latest[record.source, ""] = start
        assert line.kind is not None
        start.said[line.kind] = line.says
        if line.kind is Kind.POOL:
            start.pools.append(line.says[0])
            start.ranks.add(line.ranks)
    return starts


def _worker(start: _Start, release: str) -> Worker:
    said = start.said
    arguments: Arguments = said.get(Kind.ARGUMENTS, Arguments({}, "", True))
    known = release or said.get(Kind.UNTESTED)
    worker = Worker.of("", known or arguments.release, arguments.values)
    if not known and not arguments.exact:
        worker.version_doubt = "its arguments differ from that release's"
    worker.refusal = said.get(Kind.REFUSAL, "")
    if Kind.ACTIVE in said:
        worker.take_status({**said[Kind.ACTIVE], "protections": said.get(Kind.PROTECTIONS, {})})
    elif Kind.SERVING not in said:
        worker.guard_doubt = Stopped("The log ends before the worker serves.")
    if not worker.guard and start.pools:
        sizes.from_log(worker, min(start.pools), said[Kind.POOL][1])
    elif not worker.guard:
        worker.sizes_doubt = "the log has no max_total_num_tokens= line for this start"
    sizes.apply_window(worker, said.get(Kind.WINDOW, 0))
    return worker


def _unseen(log: Log, stamped: set[str], judged: set[str]) -> Iterator[Finding]:
    """Whatever may hide a worker."""
    # A pod whose lines are all in another format may still be a worker. But in a log whose workers have no prefix,
    # such a name is just the first word of some line.
    others = set() if "" in judged else {name for name in log.sources if name and not name.endswith(" systemd")}
    if unjudged := sorted((stamped | others) - judged):
        names = ", ".join(name or "lines without a prefix" for name in unjudged[:_NAMES_SHOWN])
        names += f" and {len(unjudged) - _NAMES_SHOWN:,} more" if unjudged[_NAMES_SHOWN:] else ""
        detail = "The log holds no start-up lines" + (f" for {names}" if unjudged != [""] or judged else "")
        detail += ". They may have been rotated away, or be below --log-level."
        remedy = "Audit the worker's URL instead. Leave out what is not a worker."
        yield Finding("log", Result.INCONCLUSIVE, detail, remedy, data={"sources": unjudged})
    if any(source.folded for source in log.sources.values()):
        detail = "Ray has folded similar lines of several processes into one, so some workers may be missing."
        yield Finding("log", Result.INCONCLUSIVE, detail, "Audit each worker's URL, or run Ray with RAY_DEDUP_LOGS=0.")
    if log.file.damage:
        yield Finding("log", Result.INCONCLUSIVE, f"Read only in part: {log.file.damage}.")
