"""One pass in SQL over a file's rows: how long was each prompt, what did its client get, and what is in doubt?"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence

from sglang_guard.inspect.exposure.cells import TOTAL
from sglang_guard.inspect.exposure.columns import Column, includes_cached
from sglang_guard.inspect.exposure.question import Question

_CLOCK_ONLY = r"(?i)\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]\.?m\.?)? ?(z|utc|[+-][\d:]+)?"
_CACHE = "cache_read", "cache_write"


def _first(expressions: Iterable[str], default: str = "null::varchar") -> str:
    return f"coalesce({', '.join([*expressions, default])})"


class Judge:
    """Writes the query. Column 0 has the cell `c0`, the count `n0` and the name `$name0`, and so on."""

    def __init__(self, found: Sequence[Column], question: Question) -> None:
        self._found, self._question = found, question

    def _each(self, template: str, *roles: str) -> list[str]:
        """The template for each column of these roles, best first, with the column's number for #."""
        ranked = sorted(enumerate(self._found), key=lambda pair: pair[1].rank)
        return [template.replace("#", str(at)) for role in roles for at, column in ranked if column.role == role]

    def _text(self, role: str) -> str:
        return _first(self._each("filled(c#)", role))

    def _count(self, role: str) -> str:
        return _first(self._each("nullif(n#, 0)", role), "0")

    def _field(self, name: str) -> str:
        return _first(self._each("c#::varchar", f"field:{name}"))

    def _counts(self) -> Iterator[str]:
        yield from self._each(
            "count_of(c#::varchar) as n#", "tokens", "added", "unknown", "output", "total", "requests"
        )
        # A column such as `cached` may just as well hold a word.
        yield from self._each("nullif(count_of(c#::varchar), if($name# ilike '%token%', 0, -1)) as n#", *_CACHE)

    def _included(self) -> Iterator[str]:
        """Whether the row's count of tokens has its cached part in it, where the names tell."""
        for prompt in map(int, self._each("#", "tokens")):
            for cached in map(int, self._each("#", *_CACHE)):
                answer = includes_cached(self._found[prompt].name, self._found[cached].name)
                yield f"when n{prompt} > 0 and n{cached} > 0 then {json.dumps(answer)}"

    def _conflicts(self) -> Iterator[str]:
        """Messages about columns that disagree on whether a row belongs on the list."""
        each, name = self._each, _first(self._each("if(n# > 0, $name#, null)", "tokens"))
        for roles, applies, count, other in [
            (["tokens"], "true", "n# + added + if(apart, cached, 0)", "$name#"),
            (["total"], "output > 0 and tokens between 1 and $limit", "by_total", "$name#"),
            (
                _CACHE,
                "not apart and included is null and by_total is null",
                "tokens + cached",
                f"{name} || '+' || $name#",
            ),
            (["unknown"], "given > 0 and by_total is null", "tokens + n#", f"{name} || '+' || $name#"),
        ]:
            yield from each(
                f"""case when n# > 0 and {applies} and ({count} > $limit) != (tokens > $limit) then format(
                'the prompt has {{:,}} tokens by "{{}}" and {{:,}} by "{{}}"; choose with --tokens-column',
                tokens, {name}, {count}, {other}) end""",
                *roles,
            )
        for field in self._question.fields:
            best = _first(each("if(c# is null, null, $name#)", f"field:{field}"))
            yield from each(
                f"""case when c#::varchar != {self._field(field)} then format(
                'a name could mean "{{}}" and "{{}}", which differ; give the whole name', {best}, $name#) end""",
                f"field:{field}",
            )[1:]

    def _selected(self) -> Iterator[str]:
        """Null if --where hangs on a value that is blank or missing."""
        for number, cell in enumerate(map(self._field, self._question.where)):
            yield f"""case when list_contains($where{number}, comparable({cell})) then true
                when filled({cell}) is not null then false end"""

    def query(self, rows: str) -> str:
        """Nearly all rows are short however their columns are read. Only a sample of those is kept, for its times."""
        each, text, count = self._each, self._text, self._count
        # Where real requests have a time or status, a row without is no request that happens to be called "Total".
        sure_of_totals = any(column.name and column.role in ("status", "time") for column in self._found)
        return f"""
        with counts as (
            select *, {", ".join(["row_number() over () as ordinal", *self._counts()])} from ({rows})
            where case when kind in ('object', 'text') then list_contains($gateways, source) else true end
        ), lengths as (
            select *, {count("tokens")} as given, {" + ".join(["0", *each("coalesce(n#, 0)", "added")])} as added,
                {count("cache_read")} + {count("cache_write")} as cached,
                {_first(each("n#", "output"), "null::bigint")} as output,
                nullif(greatest({count("total")}, 0), 0) - greatest(output, 0) as by_total,
                case when cached <= 0 then true {" ".join(self._included())} end as included,
                least(given, {", ".join(["0", *each("n#", "added", *_CACHE)])}) < 0 as unreadable,
                {_first(each("n#", "requests"), "1")} != 1 as several,
                {" and ".join(["true", *self._selected()])} as selected,
                case when regexp_matches({_first(each("c#::varchar", "time"))}, '\\d') then false
                    else regexp_matches(concat_ws(' ', note, {text("id")}, {text("time")}), '{TOTAL}')
                    and answered({text("status")}) is not true end as labelled_total
            from counts
        ), sized as (
            select *,
                cached > 0 and (included is false or cached > given or by_total >= given + cached) is true as apart,
                given + added + if(apart, cached, 0) as tokens,
                kind in ('export', 'object', 'prefill', 'decode') and not (labelled_total or several) as request
            from lengths
        ), counted as (
            select *, {_first(self._conflicts())} as conflict,
                kind = 'source' or ordinal % (ordinal // 2000 + 1) = 0 or lead(true, 10) over () is null as sampled,
                count_if(request) over so_far as requests,
                {"count_if(request and selected) over so_far" if self._question.where else "requests"} as matches
            from sized window so_far as (rows unbounded preceding)
        ), kept as (
            select *, selected is not false as wanted, kind = 'prefill' and (tokens = 1 or tokens > $limit) as replaced,
                case when replaced then 'placeholder' when kind = 'refusal' then 'refused'
                    else outcome_of({text("status")}, output) end as outcome,
                kind = 'refusal' or wanted and (kind = 'rejection' or request and not unreadable
                    and (replaced or tokens > $limit)) as long
            from counted
            where sampled or not request or selected is not false
                and (tokens not between 2 and $limit or unreadable or conflict is not null)  -- 1 may be a placeholder
        )
        select line, ordinal, source, kind, note, requests, matches, selected, long, outcome,
            shown({text("id")}) as id, if(replaced, null, nullif(tokens, 0)) as tokens,
            [{", ".join(f"shown({self._field(name)})" for name in self._question.kept)}]::varchar[] as kept,
            if(regexp_full_match({text("time")}, '{_CLOCK_ONLY}'), {text("date")} || ' ', '')
                || if(sampled or long or {self._question.has_period}, {text("time")}, null) as stamp,
            [{", ".join(each("c#::varchar", "time"))}]::varchar[] as stamps,
            case when not (wanted and request) then null when conflict is not null then conflict
                when long and outcome = 'refused'
                    and ({" or ".join(["false", *each("answered(c#::varchar)", "status")])})
                then 'the request failed by one of ' || $statuses || ', and not by another; choose with --status-column'
                end as problem,
            case when kind in ('unreadable', 'text') then note
                when labelled_total and {sure_of_totals} then 'total'
                when not wanted then null
                when labelled_total or several then 'totals'
                when long then if(regexp_full_match({text("tokens")}, '\\d{{1,3}}\\.000') and tokens / 1000 <= $limit,
                    'counts', null)
                when not request or outcome = 'refused' then null
                when unreadable then 'the token count is not a whole number'
                when tokens = 0 and selected then 'uncounted' end as doubt  -- 0 stands for a stream without usage
        from kept"""
