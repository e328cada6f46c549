"""A review as findings: what each file held, what was not seen, and the verdict."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sglang_guard.inspect.exposure import columns, times
from sglang_guard.inspect.exposure.question import Account, Question
from sglang_guard.inspect.exposure.review import IN_PERIOD, LISTED, Review
from sglang_guard.inspect.findings import Finding, Result

_ASK_DECODE = "Add every decode worker's request log, or the gateway's export."
# By the doubt in `judge`: the result, what the rows are, and the remedy. Any other doubt is why a row is unreadable.
_DOUBTS = {
    "uncounted": (
        Result.INCONCLUSIVE,
        "no token count and no refusal",
        "A stream reports usage only if asked to: use SGLang's logs for these. "
        "If they are no model calls, leave them out with --where.",
    ),
    "where": (Result.INCONCLUSIVE, "too long, and no value for --where", "Run again without --where to list them."),
    "totals": (Result.INCONCLUSIVE, "totals of several requests, and not judged", "Export a row for each request."),
    "total": (Result.NOTE, "labelled as a total, and passed over", ""),
    "counts": (Result.NOTE, "a count such as 700.000 was read as 700000", ""),
}


def _of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _some(names: Sequence[str]) -> str:
    return ", ".join(name[:200] for name in names[:20]) + f" and {len(names) - 20:,} more" * (len(names) > 20)


def _contents(account: Account, question: Question) -> Finding:
    if not account.kind:
        return Finding("file", Result.INCONCLUSIVE, "It is empty.")
    names, workers = account.columns, any(source.worker for source in account.sources)
    used = {role: names[role][0] for role in columns.FLAGS if role in names}
    roles = ("tokens", "added", "cache_read", "cache_write", "output", "total", "requests")
    consulted = dict.fromkeys([*used.values(), *(name for role in roles for name in names.get(role, ()))])
    unused = [*names.get("unknown", ()), *names.get("unused", ())]
    period = [times.spelled(account.spans[0][0]), times.spelled(account.spans[-1][1])] if account.spans else None
    data = {
        "kind": account.kind,
        "requests": account.requests,
        "period": period,
        "columns": used,
        "not_counted": unused,
    }
    detail = _of(account.requests, "request") if account.requests or not workers else "SGLang's log"
    detail += " from {} to {}.".format(*period) if period else "."
    detail += f" --where leaves out {account.requests - account.selected:,}." * bool(question.where)
    detail += f" Columns: {_some([*consulted])}." * bool(used)
    detail += f" Not counted as prompt: {_some(unused)}." * bool(unused)
    return Finding("file", Result.NOTE if account.requests or workers else Result.INCONCLUSIVE, detail, data=data)


def _of_file(review: Review, account: Account) -> Iterator[Finding]:
    yield _contents(account, review.question)
    if account.file.damage:
        yield Finding("file", Result.INCONCLUSIVE, f"Read only in part: {account.file.damage}.")
    # Lines that name no source, among others that do, are the collector's own unless they are a worker's.
    seen = [source for source in account.sources if source.name or source.worker or source.objects]
    if unjudged := [source for source in seen if not source.judged and source.number not in account.left_out]:
        detail = f"Seen and not judged: {_some([source.name or 'the unnamed lines' for source in unjudged])}."
        if len(seen) == 1 and not seen[0].name:
            detail = "It holds no finished request."
        remedy = "Only prefill logs over-long prompts by default; the others need --log-requests. "
        if any(source.silent_ranks for source in unjudged):
            remedy = "With DP attention, prefill logs over-long prompts on its first rank only. "
        remedy += "Leave out what serves no requests, or what another file covers."
        yield Finding("file", Result.INCONCLUSIVE, detail, remedy, data={"sources": [each.name for each in unjudged]})
    for doubt, rows, lines in review.db.rows(f"""
        select doubt, sum(rows)::bigint, min(line, 5) from (
            select doubt, line, count(*) as rows from (
                select file, doubt, line from records where doubt not in ('uncounted', 'counts') or {IN_PERIOD}
                union all select file, 'where', line from long where selected is null and outcome != 'refused'
            ) where file = {account.number} and doubt is not null group by all
        ) group by doubt order by doubt"""):
        result, what, remedy = _DOUBTS.get(doubt, (Result.INCONCLUSIVE, doubt, ""))
        where = f"line{'s' * (len(lines) > 1)} {', '.join(map(str, lines))}{', ...' * (rows > len(lines) == 5)}"
        check, detail = doubt if doubt in _DOUBTS else "unreadable", f"{_of(rows, 'row')} ({where}): {what}."
        yield Finding(check, result, detail, remedy, data={"rows": rows, "first_lines": lines})
    if account.relative:
        detail = "Its times are numbers that may count from some start, so none was read as a date."
        yield Finding("times", Result.NOTE, detail, "Export the times as dates, or name another --time-column.")
    elif account.day_numbers:
        yield Finding("times", Result.NOTE, "Its times were read as a spreadsheet's day numbers.")
    if account.columns and "status" not in account.columns:
        yield Finding(
            "status", Result.NOTE, f"Refused requests cannot be told apart: {columns.not_found('status', {})}."
        )


def _period_gaps(review: Review) -> Iterator[Finding]:
    judged = [each for each in review.accounts if each.requests or any(source.judged for source in each.sources)]
    if gaps := times.uncovered(judged, review.question.since, review.question.until):
        spans = [[*map(times.spelled, gap)] for gap in gaps[:20]]
        detail = f"No file covers {_some([' to '.join(dict.fromkeys(filter(None, span))) for span in spans])}."
        remedy = "Add the missing pages or files, or check --since, --until and --timezone."
        yield Finding("period", Result.INCONCLUSIVE, detail, remedy, data={"gaps": spans})
    elif late := list(_rotated(review)):
        detail = f"These logs begin within the period, and not with a start-up: {_some(late)}."
        yield Finding("period", Result.INCONCLUSIVE, detail, "Add their earlier parts.", data={"sources": late})


def _rotated(review: Review) -> Iterator[str]:
    """The workers whose earlier lines are missing. Other workers' logs may cover the period, and hide that."""
    late, ends = [], defaultdict(list)
    for file, number, first, last in review.db.rows(
        "select file, source, min(time), max(time) from records where kind = 'source' and time > 0 group by all"
    ):
        account = review.accounts[file]
        worker, slack = account.sources[number], account.slack
        ends[worker.name].append((last, slack))
        inside = -math.inf < review.question.since + slack < first <= review.question.until
        if inside and worker.scheduler and worker.judged and not worker.started:
            late.append((worker.name, account.file.name, first, last, slack))
    for name, file, first, last, slack in sorted(late):
        if not any(end < last and abs(first - end) <= slack + other for end, other in ends[name]):
            yield name or file


def _gaps(review: Review, placeholders: int) -> Iterator[Finding]:
    question, accounts = review.question, review.accounts
    sources = [(account, source) for account in accounts for source in account.sources]
    logging = [source.number not in account.left_out for account, source in sources if source.logs_rejections]
    if placeholders:
        detail = f"Prefill handed off {_of(placeholders, 'prompt')} that it may have replaced by one token, or cut. "
        yield Finding("prefill", Result.INCONCLUSIVE, f"{detail}No decode log here has them as too long.", _ASK_DECODE)
    elif 0 < sum(each.requests for each in accounts) == sum(s.handoffs for _, s in sources if not s.logs_rejections):
        yield Finding("prefill", Result.INCONCLUSIVE, "Prefill logs a prompt's length after cutting it.", _ASK_DECODE)
    (unfinished,) = review.db.one(f"""select sum(greatest(open, 0))::bigint from (
        select least(sum(if(kind = 'began', 1, -1)), count_if(kind = 'began' and {IN_PERIOD})) as open
        from records where kind in ('began', 'ended') and selected is not false group by id)""")
    if unfinished:
        detail = f"{_of(unfinished, 'stream')} began and did not finish, so SGLang logged no length. "
        detail += "The client may have hung up after some output, or the front end may have refused it."
        remedy = "Review the gateway's export for these."
        yield Finding("unfinished", Result.INCONCLUSIVE, detail, remedy, data={"rows": unfinished})
    if question.where and not any(logging) and not any(account.selected for account in accounts):
        yield Finding("where", Result.INCONCLUSIVE, "No request has the values that --where asks for.")
    promised, records = max(account.promised for account in accounts), sum(account.records for account in accounts)
    if promised > records or {account.more_pages for account in accounts} - {None} == {True}:
        detail = f"of {promised:,} records, and these files hold {records:,}" if promised > records else "of more pages"
        yield Finding("pages", Result.INCONCLUSIVE, f"The API's answer tells {detail}.", "Add the other pages.")
    if question.has_period:
        yield from _period_gaps(review)


def findings(review: Review) -> list[Finding]:
    limit = review.question.limit
    exposed, placeholders, untimed, refused = review.db.one(f"""
        select count(*) filter (outcome != 'placeholder'), count(*) filter (outcome = 'placeholder'),
            count(*) - count(time),
            (select count(*) from long where outcome = 'refused' and kind != 'refusal' and selected)
        {LISTED}""")
    rows = [replace(row, target=account.file.name) for account in review.accounts for row in _of_file(review, account)]
    summary = list(_gaps(review, placeholders))
    if untimed:
        detail = f"No readable time for {_of(untimed, 'listed request')}, whatever the period."
        summary.append(Finding("times", Result.NOTE, detail, "Check --time-column and --timezone."))
    result, detail, remedy = Result.PASS, f"No request over {limit:,} tokens was answered.", ""
    if exposed:
        result, detail = Result.FINDING, f"{_of(exposed, 'request')} too long for a pool, and not refused."
        remedy = (
            "Treat the answers as possibly holding other tenants' content. Check the fleet with sglang-guard audit."
        )
    elif any(row.result is Result.INCONCLUSIVE for row in [*rows, *summary]):
        result, detail = Result.INCONCLUSIVE, f"None over {limit:,} tokens among the requests that could be judged."
    detail += f" Refused, or failed without output: {refused:,}." * bool(refused)
    data = {"input_limit_tokens": limit, "exposed": exposed, "refused": refused}
    summary.append(Finding("exposure", result, detail, remedy, data=data))
    return [*rows, *(replace(row, target="All files") for row in summary)]
