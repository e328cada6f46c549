"""A review as findings: what each file held, what was not seen, and the verdict."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sglang_guard.inspect.exposure import columns, period
from sglang_guard.inspect.exposure.account import Account, Lines, Question
from sglang_guard.inspect.exposure.review import Review
from sglang_guard.inspect.exposure.times import spelled
from sglang_guard.inspect.exposure.values import Outcome
from sglang_guard.inspect.findings import Finding, Result

_ASK_DECODE = "Add every decode worker's request log, or the gateway's export."


def _of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _some(names: Sequence[str]) -> str:
    return ", ".join(name[:200] for name in names[:20]) + f" and {len(names) - 20:,} more" * (len(names) > 20)


def _doubt(check: str, lines: Lines, detail: str, remedy: str = "") -> Finding:
    return Finding(check, Result.INCONCLUSIVE, detail, remedy, data={"rows": lines.count, "first_lines": lines.first})


def _contents(account: Account, question: Question) -> Finding:
    if not account.kind:
        return Finding("file", Result.INCONCLUSIVE, "It is empty.")
    used = {role: account.columns[role] for role in columns.FLAGS if role in account.columns}
    spans = account.timeline.spans
    times = [spelled(spans[0][0]), spelled(spans[-1][1])] if spans else None
    data = {"kind": account.kind, "requests": account.requests, "period": times, "columns": used}
    if not (account.requests or account.unreadable or account.unjudged or account.workers):
        return Finding("file", Result.INCONCLUSIVE, "It holds no finished request.", data=data)
    detail = _of(account.requests, "request") if account.requests or not account.workers else "SGLang's log"
    detail += " from {} to {}.".format(*times) if times else "."
    detail += f" --where leaves out {account.excluded:,}." * bool(question.where)
    detail += f" Columns: {', '.join(used.values())}." * bool(used)
    return Finding("file", Result.NOTE, detail, data=data)


def _of_file(account: Account, question: Question) -> Iterator[Finding]:
    yield _contents(account, question)
    if account.file.damage:
        yield Finding("file", Result.INCONCLUSIVE, f"Read only in part: {account.file.damage}.")
    if unjudged := account.unjudged:
        detail = f"Seen and not judged: {_some([name or 'the lines that name no source' for name in unjudged])}."
        detail = "It holds no finished request." if unjudged == [""] and not account.requests else detail
        remedy = "Only prefill logs over-long prompts by default; the others need --log-requests. "
        if any(account.workers[name].silent_ranks for name in unjudged if name in account.workers):
            remedy = "With DP attention, prefill logs over-long prompts on its first rank only. "
        remedy += "Leave out what serves no requests, or what another file covers."
        yield Finding("file", Result.INCONCLUSIVE, detail, remedy, data={"sources": unjudged})
    for cause, lines in account.unreadable.items():
        yield _doubt("unreadable", lines, f"{_of(lines.count, 'row')} ({lines}): {cause}.")
    if (lines := account.uncounted).count:
        detail = f"{_of(lines.count, 'request')} with no token count and no refusal ({lines})."
        remedy = "A stream reports usage only if asked to: use SGLang's logs for these. "
        yield _doubt("uncounted", lines, detail, remedy + "If they are no model calls, leave them out with --where.")
    if (lines := account.unselected).count:
        detail = f"{_of(lines.count, 'over-long request')} with no value for --where, and not listed ({lines})."
        yield _doubt("where", lines, detail, "Run again without --where to see them.")
    if account.doubtful.count:
        yield Finding("counts", Result.NOTE, f"A count such as 700.000 was read as 700000 ({account.doubtful}).")
    if account.timeline.clock.may_be_relative:
        detail = "Its times are numbers that may count from some start, so none was read as a date."
        yield Finding("times", Result.NOTE, detail, "Export the times as dates, or name another --time-column.")
    elif account.timeline.clock.serials:
        yield Finding("times", Result.NOTE, "Its times were read as a spreadsheet's day numbers.")
    if account.columns and "status" not in account.columns:
        detail = f"Refused requests cannot be told apart: {columns.not_found('status', question.chosen)}."
        yield Finding("status", Result.NOTE, detail)


def _period_gaps(accounts: Sequence[Account], question: Question) -> Iterator[Finding]:
    judged = [account for account in accounts if account.requests or any(w.judged for w in account.workers.values())]
    if gaps := period.uncovered([account.timeline for account in judged], question.since, question.until):
        times = [[spelled(time) if math.isfinite(time) else None for time in gap] for gap in gaps[:20]]
        spans = [" to ".join(dict.fromkeys(filter(None, gap))) for gap in times]
        remedy = "Add the missing pages or files, or check --since, --until and --timezone."
        yield Finding("period", Result.INCONCLUSIVE, f"No file covers {_some(spans)}.", remedy, data={"gaps": times})
    elif late := list(_rotated(judged, question)):
        detail = f"These logs begin within the period, and not with a start-up: {_some(late)}."
        yield Finding("period", Result.INCONCLUSIVE, detail, "Add their earlier parts.", data={"sources": late})


def _rotated(accounts: Sequence[Account], question: Question) -> Iterator[str]:
    """The workers whose earlier lines are missing. Other workers' logs may cover the period, and hide that."""
    late, ends = [], defaultdict(list)
    for account in accounts:
        peek, slack = account.timeline.clock.peek, account.timeline.slack
        for name, worker in account.workers.items():
            for first, last in zip(peek(worker.first)[:1], peek(worker.last)[:1], strict=False):
                ends[name].append((last, slack))
                inside = -math.inf < question.since + slack < first <= question.until
                if inside and worker.scheduler and worker.judged and not worker.started:
                    late.append((name, account.file.name, first, last, slack))
    for name, file, first, last, slack in late:
        if not any(end < last and abs(first - end) <= slack + other for end, other in ends[name]):
            yield name or file


def _gaps(review: Review, placeholders: int) -> Iterator[Finding]:
    question, accounts = review.question, review.accounts
    workers = [worker for account in accounts for worker in account.workers.values()]
    requests = sum(account.requests for account in accounts)
    if placeholders:
        detail = f"Prefill handed off {_of(placeholders, 'prompt')} that it may have replaced by one token, or cut. "
        yield Finding("prefill", Result.INCONCLUSIVE, f"{detail}No decode log here has them as too long.", _ASK_DECODE)
    elif 0 < requests == sum(worker.prefill_records for worker in workers if not worker.logs_rejections):
        yield Finding("prefill", Result.INCONCLUSIVE, "Prefill logs a prompt's length after cutting it.", _ASK_DECODE)
    if unfinished := review.unfinished():
        detail = f"{_of(unfinished, 'stream')} began and did not finish, so SGLang logged no length. "
        detail += "The client may have hung up after some output, or the front end may have refused it."
        remedy = "Review the gateway's export for these."
        yield Finding("unfinished", Result.INCONCLUSIVE, detail, remedy, data={"rows": unfinished})
    if question.where and not any(account.has_selection(question) for account in accounts):
        yield Finding("where", Result.INCONCLUSIVE, "No request has the values that --where asks for.")
    promised, records = max(account.promised for account in accounts), sum(account.records for account in accounts)
    if promised > records or {account.more_pages for account in accounts} - {None} == {True}:
        detail = f"of {promised:,} records, and these files hold {records:,}" if promised > records else "of more pages"
        yield Finding("pages", Result.INCONCLUSIVE, f"The API's answer tells {detail}.", "Add the other pages.")
    if question.has_period:
        yield from _period_gaps(accounts, question)
    if untimed := review.untimed():
        detail = f"No readable time for {_of(untimed, 'listed request')}{', whatever the period' * question.has_period}"
        yield Finding("times", Result.NOTE, f"{detail}.", "Check --time-column and --timezone.")


def findings(review: Review) -> list[Finding]:
    question, outcomes = review.question, review.conclude()
    refused, placeholders = outcomes.pop(Outcome.REFUSED.value, 0), outcomes.pop(Outcome.PLACEHOLDER.value, 0)
    rows = [
        replace(row, target=account.file.name) for account in review.accounts for row in _of_file(account, question)
    ]
    summary = list(_gaps(review, placeholders))
    exposed, limit = sum(outcomes.values()), question.limit
    data = {"input_limit_tokens": limit, "exposed": exposed, "refused": refused}
    others = f" Refused, or failed without output: {refused:,}." * bool(refused)
    result, detail, remedy = Result.PASS, f"No request over {limit:,} tokens was answered.", ""
    if exposed:
        result, detail = Result.FINDING, f"{_of(exposed, 'request')} too long for a pool, and not refused."
        remedy = (
            "Treat the answers as possibly holding other tenants' content. Check the fleet with sglang-guard audit."
        )
    elif any(row.result is Result.INCONCLUSIVE for row in [*rows, *summary]):
        result, detail = Result.INCONCLUSIVE, f"None over {limit:,} tokens among the requests that could be judged."
    summary.append(Finding("exposure", result, detail + others, remedy, data=data))
    return [*rows, *(replace(row, target="All files") for row in summary)]
