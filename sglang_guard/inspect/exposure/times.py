"""Times in their usual spellings, as seconds since 1970, and the stretches of time that the files cover."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from datetime import datetime, timezone

from sglang_guard.inspect.exposure.database import Database
from sglang_guard.inspect.exposure.question import Account
from sglang_guard.inspect.findings import BadInput

_ZONES = {"utc": 0, "gmt": 0, "z": 0, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9, "kst": 9, "sgt": 8}
_ZONES |= {"est": -5, "edt": -4, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
_OFFSET = r"(?:utc|gmt)? ?([+-])([01]?\d)(?::?([0-5]\d))?"
_CLOCK = rf"^(.*?)(?:^|\D)(\d\d?):(\d\d(?::\d\d(?:[.,]\d+)?)?) ?(?:([ap])\.?m\.?)? ?(?:{_OFFSET}|([a-z]+))?(.*)$"
_PARTS = ["before", "hour", "minutes", "half", "sign", "hours_off", "minutes_off", "zone", "after"]


def read(rows: str) -> str:
    """SQL for those rows and their `stamp` as a time, `by_month` and `by_day`: with the month or the day first."""
    return rf"""
    with texts as (
        select *, regexp_replace(lower(trim(regexp_replace(stamp[:100], '(\(.*\)|[\s\pZ])+', ' ', 'g'))),
            '^(20\d{{6}})t?(\d\d)(\d\d)(\d\d)(\D|$)', '\1 \2:\3:\4\5') as text
        from ({rows})
    ), parts as (
        select *, regexp_extract(text, '{_CLOCK}', {_PARTS}) as part, case
            when regexp_full_match(text, '\d+([.,]\d+)?|\d\.\d{{9,}}e\+?\d+') then replace(text, ',', '.')::double
            when regexp_full_match(text, '\d{{1,3}}([,. ]\d{{3}}){{3,}}') then translate(text, ',. ', '')::double
            end as number
        from texts
    ), words as (
        select *, if(part.hour = '', text, part.before || ' ' || part.after) as date_text,
            array_to_string(regexp_extract_all(date_text, '\d+|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec'), ' ')
                as date,
            case when part.hour = '' then 0 else epoch(try_cast(
                case part.half when '' then part.hour::int else part.hour::int % 12 + if(part.half = 'p', 12, 0) end
                || ':' || replace(part.minutes, ',', '.') as time)) end as clock,
            case when part.sign = '' then 3600 * (map {_ZONES})[part.zone] else
                (part.sign || '60')::int * (60 * part.hours_off::int + ('0' || part.minutes_off)::int)
                end as own_offset,
            -- A number is a time only in the years 2020 to 2039, in seconds to nanoseconds or a spreadsheet's days.
            number / 1000 ** floor(log(greatest(number, 1) / 1e9) / 3) as unix_time,
            number between 43831 and 51136 as day_number
        from parts
    ), days as (
        select *, case when number > 1e8 then null
                when regexp_matches(date_text, '^\W*\d\d-\d\d-\d\d\b') then null  -- it may begin with its year
                when date similar to '\d{{4}}.*' then [try_strptime(date, ['%Y %m %d', '%Y %b %d', '%Y%m%d'])]
                when date similar to '.*[a-z].*'
                    then [try_strptime(date, ['%d %b %y', '%d %b %Y', '%b %d %y', '%b %d %Y'])]
                else [try_strptime(date, ['%m %d %y', '%m %d %Y']), try_strptime(date, ['%d %m %y', '%d %m %Y'])]
                end as both_ways,
            case when not regexp_full_match(date, '\d\d? \d\d? \d+') then null
                when split_part(date, ' ', 1)::int > 12 then 'dmy'
                when split_part(date, ' ', 2)::int > 12 then 'mdy' end as order_shown,
            coalesce(order_shown, $order, if(regexp_matches(date_text, '\d\. ?\d\d?\.'), 'dmy', null)) as date_order,
            case when day_number then [timestamp '1899-12-30' + to_seconds(round(number * 86400))]
                else [day + to_seconds(clock) for day in case date_order
                    when 'mdy' then both_ways[:1] when 'dmy' then both_ways[-1:] else both_ways end] end as local
        from words
    ), readings as (
        select *, [case when unix_time between 1.577e9 and 2.209e9 then unix_time
            when year(time) not between 1980 and 2200 then null
            when own_offset is not null then epoch(time) - own_offset
            when part.zone = '' or $has_zone then epoch(timezone($zone, time)) - $offset  -- CST and IST are ambiguous
            end for time in coalesce(local, [null])] as seconds
        from days
    ) select *, seconds[1] as by_month, seconds[-1] as by_day from readings"""


def configure(db: Database, zone: str | None, order: str | None) -> None:
    """Give `read` the zone of times that name none, and the order of day and month."""
    db.parameters |= {"order": order, "has_zone": zone is not None, "zone": "UTC", "offset": 0}
    if offset := re.fullmatch(_OFFSET, zone or "", re.IGNORECASE):
        db.parameters["offset"] = int(f"{offset[1]}60") * (60 * int(offset[2]) + int(offset[3] or 0))
    elif zone is not None:
        if not db.one("from pg_timezone_names() where lower(name) = lower($name)", name=zone):
            raise BadInput(f"unknown time zone {zone[:80]!r}; give a name such as Europe/Berlin, or an offset as UTC+2")
        db.parameters["zone"] = zone


def bound(db: Database, flag: str, text: str) -> float:
    """The value of --since or --until. The latter takes in its whole second, or its whole day if it is a date."""
    stamp = f"{text} 23:59:59" if flag == "--until" and not re.search(r":|\d{9}|\d[Tt]\d", text) else text
    by_month, by_day = db.one(f"select by_month, by_day from ({read('select $stamp::varchar as stamp')})", stamp=stamp)
    if by_month is None or by_month != by_day:
        cause = "is not a time" if by_month is None else "may have the day or the month first"
        raise BadInput(f"{flag} {text[:80]!r} {cause}; write it as 2026-08-27 or 2026-08-27T10:00:00Z")
    return float(by_month + (1 - 1e-6 if flag == "--until" and by_month.is_integer() else 0))


def spelled(seconds: float | None) -> str | None:
    if seconds is None or math.isinf(seconds):
        return None
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="seconds").replace("+00:00", "Z")


def measure(db: Database, account: Account) -> None:
    """Note what a file covers. A pause of over a day and 100 times the median means that records are missing."""
    first, last, longest, holes = db.one(f"""
        with times as (select distinct time from records where file = {account.number} and time is not null),
        pauses as (select time, lag(time) over (order by time) as before, time - before as pause from times),
        rule as (select greatest(86400, 100 * approx_quantile(pause, 0.5)) as hole from pauses)
        select min(time), max(time), max(pause) filter (pause <= hole), list([before, time]) filter (pause > hole)
        from pauses, rule""")
    edges = [] if first is None else sorted([first, last, *(edge for hole in holes or () for edge in hole)])
    account.spans = list(zip(edges[::2], edges[1::2], strict=True))
    account.slack = min(max(60, 2 * (longest or 0)), 86400)


def uncovered(accounts: Iterable[Account], since: float, until: float) -> list[tuple[float, float]]:
    """The parts of the period that no file covers. Without one of its bounds, it reaches as far as the files do."""
    spans = sorted((first, last, account.slack) for account in accounts for first, last in account.spans)
    if not spans:
        return [(since, until)]
    begin = since if math.isfinite(since) else min(spans[0][0], until)
    end = until if math.isfinite(until) else max(since, *(last for _, last, _ in spans))
    gaps, reached, covered = [], begin, -math.inf
    for first, last, slack in [*spans, (math.inf, math.inf, 0)]:
        if covered < end and first - slack > max(covered, begin):
            gaps.append((reached, min(first, end)))
            if first >= end:
                break
        reached, covered = max(reached, last), max(covered, last + slack)
    return gaps
