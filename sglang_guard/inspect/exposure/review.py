"""Reads each file into one table of the records that matter, and makes the list of them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from sglang_guard.inspect.exposure import columns, logs, tables, times
from sglang_guard.inspect.exposure.columns import Column
from sglang_guard.inspect.exposure.database import Database, as_text
from sglang_guard.inspect.exposure.judge import Judge
from sglang_guard.inspect.exposure.question import Account, Question
from sglang_guard.inspect.exposure.spool import Spool
from sglang_guard.inspect.files import TextFile
from sglang_guard.inspect.findings import BadInput

SAME_REQUEST_S = 3600  # how far apart in time the records of one request may be
IN_PERIOD = "coalesce(time between $since and $until, true)"
LISTED = "from long where outcome != 'refused' and selected"


class Review:
    def __init__(self, db: Database, question: Question) -> None:
        self.db, self.question = db, question
        self.accounts: list[Account] = []
        db.parameters |= {"limit": question.limit, "since": question.since, "until": question.until}
        for number, wanted in enumerate(question.where.values()):
            query = "select [comparable(value) for value in $values]"
            (db.parameters[f"where{number}"],) = db.one(query, values=[*map(as_text, wanted)])

    def read(self, path: str) -> None:
        self.accounts.append(account := Account(len(self.accounts), TextFile(path)))
        own = os.path.join(self.db.folder, f"file{account.number}")
        if not tables.is_parquet(path):
            self._judge(account, own, *self._spool(account, own))
        else:
            account.kind = "table"
            os.symlink(os.path.abspath(path), own)  # DuckDB would take a * or [ in the name for a pattern
            with self.db.failing_as(f"{path} cannot be read as Parquet; it may be cut or damaged"):
                self._judge(account, own, *tables.read_parquet(self.db, path, own, self.question))
        os.remove(own)
        self._keep(account)
        times.measure(self.db, account)

    def _spool(self, account: Account, path: str) -> tuple[list[Column], str]:
        head, delimiter = tables.find_header(rest := iter(account.file), self.question)
        with open(path, "wb") as file:
            spool, lines = Spool(file, account.file.name), itertools.chain(head, rest)
            if delimiter:
                account.kind = "table"
                tables.read_csv(account.file, lines, delimiter, spool, self.question)
            else:
                logs.Records(account, lines, spool, self.question).read()
            return spool.columns, spool.finish()

    def _judge(self, account: Account, path: str, found: Sequence[Column], rows: str) -> None:
        """Make the table `rows`."""
        question, names = self.question, account.columns
        for role, _, name in sorted(found) if account.kind != "SGLang's log" else ():
            if name:
                names.setdefault(role, []).append(name)
        if account.kind in ("table", "JSON Lines"):
            for role in {"tokens", *question.chosen, *["time"] * question.has_period} - names.keys():
                raise BadInput(f"{account.file.name}: {columns.not_found(role, question.chosen)}")
            for name in (name for name in question.fields if f"field:{name}" not in names):
                raise BadInput(f"{account.file.name}: no column or field is named {name!r}")
        self.db.run(
            f"""create or replace table rows as select line, ordinal, source, kind, note, requests, matches, selected,
                long, outcome, id, tokens, kept, stamp, stamps, problem, doubt, by_month, by_day, order_shown, number,
                day_number from ({times.read(Judge(found, question).query(rows))})""",
            path=path,
            gateways=[source.number for source in account.sources if source.gateway],
            statuses=", ".join(names.get("status", ())),
            **{f"name{number}": column.name for number, column in enumerate(found)},
        )

    def _keep(self, account: Account) -> None:
        """Settle what only the whole file shows, and add its rows to the table `records`."""
        account.requests, account.selected, left_out, problem, unclear, orders, days, no_days = self.db.one("""
            select coalesce(max(requests), 0), coalesce(max(matches), 0),
                list(distinct source) filter (kind = 'source' and not selected),
                arg_min(line || ': ' || problem, ordinal),
                arg_min(format('{}: {}', line, trim(regexp_replace(stamp, '[^0-9/ :.-]', '', 'g'))[:40]), ordinal)
                    filter (by_month != by_day),
                string_agg(distinct order_shown), bool_or(day_number),
                bool_or(number is not null and by_month is null) or bool_and(number % 1 = 0) filter (day_number)
            from rows""")
        if problem:
            raise BadInput(f"{account.file.name}, line {problem}")
        if unclear and orders not in ("dmy", "mdy"):
            cause = "may have the day or the month first; give --date-order dmy or mdy"
            raise BadInput(f"{account.file.name}, line {unclear} {cause}")
        account.left_out = set(left_out or ())
        # 46265 is a day in 2026 to a spreadsheet, and a count of seconds in a trace. Only fractions suggest days.
        account.day_numbers, account.relative = bool(days), bool(days and no_days)
        time = "null::double" if account.relative else "by_day" if orders == "dmy" else "by_month"
        self.db.run(
            f"""{"insert into records" if account.number else "create table records as"}
            select {account.number} as file, line, ordinal, source, note, selected, long, id, tokens, kept, doubt,
                {time} as time, kind = 'rejection' and list_contains($refusing, source) as refused_here,
                if(refused_here, 'refusal', kind) as kind, if(refused_here, 'refused', outcome) as outcome from rows""",
            refusing=[source.number for source in account.sources if source.refuses],
        )
        if self.question.has_period and account.columns.get("time", [])[1:]:
            self._check_other_times(account, time)

    def _check_other_times(self, account: Account, time: str) -> None:
        """A start and an end lie close together. Times that are far apart leave it open when the request came."""
        outside = f"select line, {time} as own, unnest(stamps) as stamp from rows where long"
        (line,) = self.db.one(f"""select min(line) from ({times.read(outside)}) where own not between $since and $until
            and {time} between $since and $until and abs({time} - own) > 86400 and day_number is not true""")
        if line:
            cause = f"the request is in the period by one of {', '.join(account.columns['time'])}, and not by another"
            raise BadInput(f"{account.file.name}, line {line}: {cause}; choose with --time-column")

    def conclude(self) -> None:
        """Make the table `long`, with one row for a request that SGLang's logs tell of: decode's, if there is one."""
        run, read = self.db.run, [account for account in self.accounts if account.kind]
        for name in self.question.fields:
            if read and all(account.kind == "SGLang's log" and name in account.missing for account in read):
                raise BadInput(f"no record has a field named {name!r}")
        run(f"create table long as select *, note as room, false as paired from records where long and {IN_PERIOD}")
        if self.db.one("from long where kind in ('prefill', 'rejection') limit 1"):
            self._pair("id", "prefill")
            run("""update long set room = pairs.room from pairs where long.rowid = rejection;
                delete from long where kind = 'prefill' and paired;
                update long set paired = true
                    where kind = 'decode' and room in (select room from long where kind in ('prefill', 'rejection'));
                delete from long where kind in ('prefill', 'rejection')
                    and room in (select room from long where kind in ('decode', 'refusal'))""")
            # A rejection names no room, and the legs share an id only if the client or the router gave one. The same
            # length alone may be chance, so it counts only where no id would be lost.
            for key, kind in (("id", "decode"), ("id", "refusal"), ("tokens", "decode")):
                self._pair(key, kind)
                run("delete from long where rowid in (select rejection from pairs)")

    def _pair(self, key: str, kind: str) -> None:
        """Pair rejections, one to one and in order, with the records of that kind that have the same id or length."""
        self.db.run(f"""create or replace table pairs as
            with candidates as (
                select rowid as row, kind, {key} as key, tokens, room, time,
                    time - lag(time) over (partition by {key} order by time) > {SAME_REQUEST_S} as after_pause
                from long where not paired and (kind = '{kind}' or kind = 'rejection' and (id is null) = {key != "id"})
            ), runs as (
                select *, count(*) filter (after_pause) over (partition by key order by time) as run from candidates
            ), ranked as (select *, row_number() over (partition by kind, key, run order by time, row) as nth from runs)
            select own.row as rejection, other.row, other.room from ranked own join ranked other using (key, run, nth)
            where own.kind = 'rejection' and other.kind = '{kind}' and abs(own.time - other.time) <= {SAME_REQUEST_S}
                and coalesce(own.tokens = other.tokens, true);
            update long set paired = true where rowid in (select row from pairs)""")

    def listed(self) -> Iterator[list[Any]]:
        """Oldest first: the time, id, tokens, outcome, file and line, then the kept values."""
        query = f"select time, id, tokens, outcome, file, line, kept {LISTED} order by time, file, ordinal"
        for time, name, tokens, outcome, file, line, kept in self.db.rows(query):
            yield [times.spelled(time), name, tokens, outcome, self.accounts[file].file.name, line, *kept]

    def groups(self) -> Iterator[list[Any]]:
        """Largest first: the values, the number of listed requests, and their first and last time."""
        places = [self.question.kept.index(name) + 1 for name in self.question.groups]
        query = f"select list_select(kept, {places}), count(*), min(time), max(time) {LISTED} group by 1"
        for key, requests, first, last in self.db.rows(f"{query} order by 2 desc, 1"):
            yield [*key, requests, times.spelled(first), times.spelled(last)]
