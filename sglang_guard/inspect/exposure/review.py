"""Go through the files once, and keep the requests of interest on disk, so that memory stays flat."""

from __future__ import annotations

import json
import sqlite3
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from sglang_guard.inspect.exposure import reading, values
from sglang_guard.inspect.exposure.account import Account, Origin, Question
from sglang_guard.inspect.exposure.engine_logs import Streams
from sglang_guard.inspect.exposure.period import Timeline
from sglang_guard.inspect.exposure.times import Clock
from sglang_guard.inspect.files import TextFile
from sglang_guard.inspect.findings import BadInput

SAME_REQUEST_S = 3600  # how far apart in time the records of one request may be
_LISTED = "from kept where outcome != 'refused'"


class Listed(NamedTuple):
    time: float | None
    id: str | None
    prompt_tokens: int | None
    outcome: str
    file: str
    line: int
    kept: list[str | None]  # as `Question.kept`


class Group(NamedTuple):
    key: list[str | None]  # as `Question.groups`
    requests: int
    first: float | None
    last: float | None


class Review:
    def __init__(self, question: Question) -> None:
        self.question = question
        self.accounts: list[Account] = []
        self._db = sqlite3.connect("")  # a private temporary file, gone on closing
        self._db.execute(
            "create table kept (time, day_first, id, tokens, outcome, origin, room, source, file, line, selected, "
            "shown, grouped, paired)"
        )
        self._streams = Streams()

    def close(self) -> None:
        self._db.close()

    def read(self, path: str) -> None:
        question = self.question
        self.accounts.append(account := Account(TextFile(path), Timeline(Clock(question.zone, question.order))))
        here = {"since": question.since, "until": question.until}
        (before,) = self._db.execute("select coalesce(max(rowid), 0) from kept").fetchone()
        self._db.executemany(f"insert into kept values ({'?, ' * 13}null)", self._rows(account))
        new, clock = f"rowid > {before}", account.timeline.clock
        if account.timeline.unclear and len(clock.seen) != 1:
            cause = f"{account.timeline.unclear} may have the day or the month first"
            raise BadInput(f"{account.file.name}, {cause}; give --date-order dmy or mdy")
        account.timeline.settle()
        if clock.may_be_relative or clock.day_first:
            self._db.execute(f"update kept set time = {'null' if clock.may_be_relative else 'day_first'} where {new}")
        self._db.execute(f"delete from kept where {new} and time not between :since and :until", here)
        # Only prefill goes on after a rejection. A file may show a worker's role after its rejections, or never.
        self._db.create_function("refuses", 1, lambda source: account.workers[json.loads(source)].refuses)
        self._db.execute(
            "update kept set origin = 'refusal', outcome = 'refused' "
            f"where {new} and case origin when 'rejection' then refuses(source) end"
        )

    def _rows(self, account: Account) -> Iterator[tuple[Any, ...]]:
        question, file = self.question, len(self.accounts) - 1
        for request in reading.read(account, question, self._streams):
            shown = {name: values.as_text(request.fields.get(name)) for name in question.kept}
            yield (
                *(account.timeline.read(request.line, request.time) or (None, None)),
                *(values.as_text(request.id), request.tokens, request.outcome.value, request.origin.value),
                *(request.room, json.dumps(request.source), file, request.line),
                question.selects(request.fields),
                json.dumps([*shown.values()]),
                json.dumps([shown[name] for name in question.groups]),
            )

    def conclude(self) -> Counter[str]:
        """The requests by outcome, once every file is read."""
        for name in self.question.fields:
            if not any(name in account.fields for account in self.accounts) and any(a.kind for a in self.accounts):
                raise BadInput(f"no record has a field named {name!r}")
        self._merge_legs()
        for file, line in self._db.execute(f"select file, line {_LISTED} and selected is null"):
            self.accounts[file].unselected.add(line)
        self._db.execute("delete from kept where selected is null or origin = 'refusal'")
        return Counter(dict(self._db.execute("select outcome, count(*) from kept group by outcome")))

    def _merge_legs(self) -> None:
        """Leave one row for a request that SGLang's logs tell of more than once: decode's, if there is one."""
        for column in ("id", "tokens"):
            self._db.execute(
                f"create index by_{column} on kept (origin, {column}, time) where paired is null and origin != 'export'"
            )
        for row, room in self._pair("id", Origin.PREFILL):
            self._db.execute("update kept set room = ? where rowid = ?", (room, row))
        self._db.execute("delete from kept where origin = 'prefill' and paired")
        ended = "select room from kept where origin in ('decode', 'refusal') and room is not null"
        on_prefill = "select room from kept where origin in ('prefill', 'rejection')"
        self._db.execute(f"update kept set paired = 1 where origin = 'decode' and room in ({on_prefill})")
        self._db.execute(f"delete from kept where origin in ('prefill', 'rejection') and room in ({ended})")
        # A rejection names no room, and the legs share an id only if the client or the router gave one. The same
        # length alone may be chance, so it counts only where no id would be lost.
        for column, origin in (("id", Origin.DECODE), ("id", Origin.REFUSAL), ("tokens", Origin.DECODE)):
            for row, _ in self._pair(column, origin):
                self._db.execute("update kept set outcome = 'refused', selected = null where rowid = ?", (row,))

    def _pair(self, column: str, origin: Origin) -> Iterator[tuple[int, str | None]]:
        """Each rejection for which a record of that origin has the same id or length, and that record's room."""
        for row, value, tokens, time in self._db.execute(
            f"select rowid, {column}, tokens, time {_LISTED} and origin = 'rejection' and (id is null) = ?",
            (column != "id",),
        ):
            other = self._db.execute(
                f"select rowid, room from kept where paired is null and origin != 'export' and origin = ? "
                f"and {column} = ? and time between ? - {SAME_REQUEST_S} and ? + {SAME_REQUEST_S} "
                "and coalesce(tokens = ?, 1) limit 1",
                (origin.value, value, time, time, tokens),
            ).fetchone()
            if other:
                self._db.execute("update kept set paired = 1 where rowid = ?", other[:1])
                yield row, other[1]

    def unfinished(self) -> int:
        """The streams of the period that began, and end in no file."""
        clock, question = Clock(self.question.zone, None), self.question
        times = map(clock.read, self._streams.open.values())
        return self._streams.untracked + sum(not time or question.since <= time[0] <= question.until for time in times)

    def untimed(self) -> int:
        return int(self._db.execute(f"select count(*) {_LISTED} and time is null").fetchone()[0])

    def listed(self) -> Iterator[Listed]:
        """Oldest first."""
        for time, name, tokens, outcome, file, line, shown in self._db.execute(
            f"select time, id, tokens, outcome, file, line, shown {_LISTED} order by time is null, time, rowid"
        ):
            yield Listed(time, name, tokens, outcome, self.accounts[file].file.name, line, json.loads(shown))

    def groups(self) -> Iterator[Group]:
        """The totals of the list, largest first."""
        for key, *totals in self._db.execute(
            f"select grouped, count(*), min(time), max(time) {_LISTED} group by grouped order by count(*) desc, grouped"
        ):
            yield Group(json.loads(key), *totals)
