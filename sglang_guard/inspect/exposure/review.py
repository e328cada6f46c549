"""Go through the files once, and keep the requests of interest on disk, so that memory stays flat."""

from __future__ import annotations

import math
import re
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import tzinfo
from typing import Any, NamedTuple

from sglang_guard.inspect.exposure import columns, formats, values
from sglang_guard.inspect.exposure.engine_logs import EngineLog, Streams
from sglang_guard.inspect.exposure.source import SAMPLE_FIRST, Lines, Request, Source
from sglang_guard.inspect.exposure.times import Clock
from sglang_guard.inspect.exposure.values import Outcome
from sglang_guard.inspect.files import TextFile
from sglang_guard.inspect.findings import BadInput

MAX_ID = 256  # characters shown
_UNCOUNTED, _SAMPLE = "uncounted", "sample"


@dataclass(frozen=True)
class Question:
    limit: int  # the longest prompt that the pool took
    chosen: Mapping[str, str]  # column names, by role
    zone: tzinfo | None = None
    order: str | None = None
    since: float = -math.inf
    until: float = math.inf

    @property
    def has_period(self) -> bool:
        return math.isfinite(self.since) or math.isfinite(self.until)


class Listed(NamedTuple):
    time: float | None
    id: str | None
    prompt_tokens: int | None
    outcome: str
    file: str
    line: int


@dataclass
class Account:
    """What became of one file."""

    file: TextFile
    source: Source | None
    uncounted: Lines = field(default_factory=Lines)  # not refused, and without a token count
    doubtful: Lines = field(default_factory=Lines)  # listed for a count such as 700.000
    period: tuple[float, float] | None = None
    legs: Counter[bool] = field(default_factory=Counter)  # by whether the record is prefill's

    @property
    def rows(self) -> int:
        return self.source.requests if self.source else 0

    @property
    def is_prefill(self) -> bool:
        return self.legs[True] > self.legs[False]


class Review:
    def __init__(self, question: Question) -> None:
        self.question = question
        self.accounts: list[Account] = []
        self._db = sqlite3.connect("")  # a private temporary file, gone on closing
        self._db.execute("create table kept (time, day_first, id, tokens, outcome, file, line, room)")
        self._streams = Streams()
        self._unclear = ""  # the current file's first date that reads two ways

    def close(self) -> None:
        self._db.close()

    def read(self, path: str) -> None:
        file = TextFile(path)
        self.accounts.append(account := Account(file, formats.open_source(file, self.question.chosen, self._streams)))
        if account.source is None:
            return
        clock, self._unclear = Clock(self.question.zone, self.question.order), ""
        self._db.executemany(
            "insert into kept values (?, ?, ?, ?, ?, ?, ?, ?)", self._scan(account.source, account, clock)
        )
        self._require_columns(account)
        self._settle_times(account, clock)

    def _scan(self, source: Source, account: Account, clock: Clock) -> Iterator[tuple[Any, ...]]:
        for line, raw, record in source.rows(self.question.limit):
            if request := source.describe(record):
                yield from self._judge(account, clock, line, raw, request)
            else:
                source.requests -= 1

    def _judge(
        self, account: Account, clock: Clock, line: int, raw: Any, request: Request
    ) -> Iterator[tuple[Any, ...]]:
        assert account.source is not None
        account.legs[request.on_prefill] += 1
        outcome = values.outcome(request.status, request.output)
        kind: str = outcome.value
        try:
            tokens = values.count(raw)
        except ValueError:
            if outcome is not Outcome.REFUSED:
                account.source.skip(line, "the token count is not a whole number")
            return
        if request.on_prefill and tokens and (tokens == 1 or tokens > self.question.limit):
            kind, tokens = Outcome.PLACEHOLDER.value, None
        elif not tokens:  # gateways write 0 for a stream without usage
            kind = _SAMPLE if outcome is Outcome.REFUSED else _UNCOUNTED
        elif tokens <= self.question.limit:
            kind = _SAMPLE
        elif values.could_be_decimal(raw) and int(raw.partition(".")[0]) <= self.question.limit:
            account.doubtful.add(line)
        if not (tokens or kind == Outcome.PLACEHOLDER or line <= SAMPLE_FIRST or self.question.has_period):
            if kind == _UNCOUNTED:  # there may be millions, and their times do not matter
                account.uncounted.add(line)
            return
        times = clock.read(request.time) or (None, None)
        if times[0] != times[1] and not self._unclear:
            self._unclear = f"line {line}: {re.sub(r'[^0-9/ :.-]', '', str(request.time)[:40]).strip()!r}"
        name = None if request.id is None or kind in (_SAMPLE, _UNCOUNTED) else _text(request.id)
        yield *times, name, tokens, kind, len(self.accounts) - 1, line, request.room

    def _require_columns(self, account: Account) -> None:
        source, chosen = account.source, self.question.chosen
        if isinstance(source, EngineLog):
            if not source.recognised:
                cause = columns.not_found("tokens", chosen)
                raise BadInput(
                    f"{account.file.name} is not SGLang's log, and in its first {formats.HEAD_LINES} lines {cause}"
                )
        elif source is not None:
            for role in ["tokens", *chosen, *["time"] * self.question.has_period]:
                if role not in source.columns:
                    raise BadInput(f"{account.file.name}: {columns.not_found(role, chosen)}")

    def _settle_times(self, account: Account, clock: Clock) -> None:
        here = {"file": len(self.accounts) - 1, "since": self.question.since, "until": self.question.until}
        if self._unclear and len(clock.seen) != 1:
            cause = f"{self._unclear} may have the day or the month first"
            raise BadInput(f"{account.file.name}, {cause}; give --date-order dmy or mdy")
        if clock.seen == {"dmy"}:
            self._db.execute("update kept set time = day_first where file = :file", here)
        first, last = self._db.execute("select min(time), max(time) from kept where file = :file", here).fetchone()
        account.period = None if first is None else (first, last)
        self._db.execute("delete from kept where file = :file and time not between :since and :until", here)
        for (line,) in self._db.execute("select line from kept where file = :file and outcome = 'uncounted'", here):
            account.uncounted.add(line)
        self._db.execute("delete from kept where file = :file and outcome in ('uncounted', 'sample')", here)

    def conclude(self) -> Counter[str]:
        """The requests by outcome, once every file is read. Decode's record of a room replaces prefill's."""
        self._db.execute(
            "delete from kept where outcome = 'placeholder' and room in "
            "(select room from kept where outcome != 'placeholder')"
        )
        return Counter(dict(self._db.execute("select outcome, count(*) from kept group by outcome")))

    def unfinished(self) -> int:
        """The streams of the period that began, and end in no file."""
        clock, question = Clock(self.question.zone, None), self.question
        times = map(clock.read, self._streams.open.values())
        return self._streams.untracked + sum(not time or question.since <= time[0] <= question.until for time in times)

    def untimed(self) -> int:
        return int(
            self._db.execute("select count(*) from kept where time is null and outcome != 'refused'").fetchone()[0]
        )

    def listed(self) -> Iterator[Listed]:
        """Oldest first."""
        for time, name, tokens, outcome, file, line in self._db.execute(
            "select time, id, tokens, outcome, file, line from kept where outcome != 'refused' "
            "order by time is null, time, file, line"
        ):
            yield Listed(time, name, tokens, outcome, self.accounts[file].file.name, line)


def _text(name: object) -> str:
    text = str(name)
    return (text if len(text) <= MAX_ID else f"{text[:MAX_ID]}...").encode(errors="backslashreplace").decode()
