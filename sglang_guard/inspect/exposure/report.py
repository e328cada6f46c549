"""A review as findings, and its requests as terminal lines, JSON or CSV."""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TextIO

from sglang_guard.inspect.exposure import columns
from sglang_guard.inspect.exposure.engine_logs import EngineLog
from sglang_guard.inspect.exposure.review import Account, Listed, Review
from sglang_guard.inspect.exposure.times import spelled
from sglang_guard.inspect.exposure.values import Outcome
from sglang_guard.inspect.findings import Finding, Result, as_json, as_table, printable

# What a spreadsheet would run, or turn into a number, date or truth value.
_NOT_PLAIN_TEXT = re.compile(
    r"[\W_].*|[\d\W]+(e[+-]?\d+|[ap]m?)?|true|false|[\d\W]*(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\d\W]*",
    re.IGNORECASE,
)


def _of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _of_file(account: Account, review: Review) -> Iterator[Finding]:
    source, question = account.source, review.question
    if source is None:
        yield Finding("file", Result.INCONCLUSIVE, "It is empty.")
        return
    used = {role: source.columns[role] for role in columns.FLAGS if role in source.columns}
    period = [spelled(time) for time in account.period or ()]
    detail = f"{_of(account.rows, 'request')}{' from {} to {}'.format(*period) if period else ''}."
    detail += f" Columns: {', '.join(used.values())}." if used else ""
    data = {"kind": source.kind, "requests": account.rows, "period": period or None, "columns": used}
    if account.rows or source.unreadable:
        yield Finding("file", Result.NOTE, detail, data=data)
    else:
        remedy = "SGLang logs requests only with --log-requests." if isinstance(source, EngineLog) else ""
        yield Finding("file", Result.INCONCLUSIVE, "It holds no finished request.", remedy, data=data)
    if account.file.damage:
        yield Finding("file", Result.INCONCLUSIVE, f"Read only in part: {account.file.damage}.")
    for cause, lines in source.unreadable.items():
        detail = f"{_of(lines.count, 'row')} ({lines}): {cause}."
        yield Finding("unreadable", Result.INCONCLUSIVE, detail, data={"rows": lines.count, "first_lines": lines.first})
    if (lines := account.uncounted).count:
        detail = f"{_of(lines.count, 'request')} with no token count and no refusal ({lines})."
        remedy = "A stream reports usage only if asked to. Use decode's request log for these."
        yield Finding(
            "uncounted", Result.INCONCLUSIVE, detail, remedy, data={"rows": lines.count, "first_lines": lines.first}
        )
    if account.doubtful.count:
        yield Finding("counts", Result.NOTE, f"A count such as 700.000 was read as 700000 ({account.doubtful}).")
    if used and "status" not in used:
        detail = f"Refused requests cannot be told apart: {columns.not_found('status', question.chosen)}."
        yield Finding("status", Result.NOTE, detail)


def _gaps(review: Review, placeholders: int) -> Iterator[Finding]:
    question, accounts = review.question, [account for account in review.accounts if account.rows]
    ask_decode = "Add every decode worker's log, or the gateway's export."
    if placeholders:
        detail = f"Prefill handed off {_of(placeholders, 'prompt')} that it may have replaced by one token, or cut. "
        yield Finding("prefill", Result.INCONCLUSIVE, f"{detail}No decode log here has them as too long.", ask_decode)
    elif accounts and all(account.is_prefill for account in accounts):
        yield Finding("prefill", Result.INCONCLUSIVE, "Prefill logs a prompt's length after cutting it.", ask_decode)
    if unfinished := review.unfinished():
        detail = f"{_of(unfinished, 'stream')} began and did not finish, so SGLang logged no length. "
        detail += "The client may have hung up after some output, or the front end may have refused it."
        remedy = "Review the gateway's export for these."
        yield Finding("unfinished", Result.INCONCLUSIVE, detail, remedy, data={"rows": unfinished})
    periods = [account.period for account in accounts if account.period]
    if question.has_period and not any(first <= question.until and last >= question.since for first, last in periods):
        detail = "No file has requests from the period asked for."
        yield Finding("period", Result.INCONCLUSIVE, detail, "Check --since, --until and --timezone.")
    if untimed := review.untimed():
        detail = (
            f"No readable time for {_of(untimed, 'listed request')}{', whatever the period' * question.has_period}."
        )
        yield Finding("times", Result.NOTE, detail, "Check --time-column and --timezone.")


def findings(review: Review) -> list[Finding]:
    outcomes = review.conclude()
    refused, placeholders = outcomes.pop(Outcome.REFUSED.value, 0), outcomes.pop(Outcome.PLACEHOLDER.value, 0)
    rows = [replace(row, target=account.file.name) for account in review.accounts for row in _of_file(account, review)]
    summary = list(_gaps(review, placeholders))
    exposed, limit = sum(outcomes.values()), review.question.limit
    data = {"input_limit_tokens": limit, "exposed": exposed, "refused": refused}
    others = f" Refused, or failed without output: {refused:,}." * bool(refused)
    if exposed:
        detail = f"{_of(exposed, 'request')} over {limit:,} tokens, not refused.{others}"
        remedy = (
            "Treat the answers as possibly holding other tenants' content. Check the fleet with sglang-guard audit."
        )
        summary.append(Finding("exposure", Result.FINDING, detail, remedy, data=data))
    elif any(row.result is Result.INCONCLUSIVE for row in [*rows, *summary]):
        detail = f"None over {limit:,} tokens among the requests that could be judged.{others}"
        summary.append(Finding("exposure", Result.INCONCLUSIVE, detail, data=data))
    else:
        summary.append(
            Finding("exposure", Result.PASS, f"No request over {limit:,} tokens was answered.{others}", data=data)
        )
    return [*rows, *(replace(row, target="All files") for row in summary)]


def _fields(request: Listed) -> dict[str, Any]:
    return {**request._asdict(), "time": None if request.time is None else spelled(request.time)}


def as_text(review: Review, found: Sequence[Finding]) -> Iterator[str]:
    listed = review.listed()
    first = list(itertools.islice(listed, 1000))
    width = min(max((len(printable(request.id)) for request in first), default=0), 48)
    if first:
        yield f"{'time':<20}  {'id':<{width}}  {'tokens':>9}  {'outcome':<11}  where"
    for time, name, tokens, outcome, file, line in itertools.chain(first, listed):
        when, size = "-" if time is None else spelled(time), "-" if tokens is None else tokens
        yield f"{when:<20}  {printable(name or '-'):<{width}}  {size:>9}  {outcome:<11}  {printable(file)}:{line}"
    yield "\n" * bool(first) + as_table(found)


def as_json_lines(review: Review, found: Sequence[Finding]) -> Iterator[str]:
    """The lines of one JSON report, whose list of requests is never whole in memory."""
    before, _, after = as_json("exposure", found, requests=[]).rpartition("[]")
    line, comma = f"{before}[", ""
    for request in review.listed():
        yield line + comma
        line, comma = f"    {json.dumps(_fields(request))}", ","
    yield f"{line}\n  ]{after}"


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value).replace(";", r"\x3b")  # where semicolons separate cells, one would start a new cell
    return f"'{text}" if _NOT_PLAIN_TEXT.fullmatch(text) else text


def write_csv(review: Review, file: TextIO) -> None:
    writer = csv.DictWriter(file, Listed._fields)
    writer.writeheader()
    for request in review.listed():
        writer.writerow({**_fields(request), "id": _cell(request.id), "file": _cell(request.file)})
