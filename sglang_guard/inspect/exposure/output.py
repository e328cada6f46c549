"""The list of requests and its totals, as terminal lines, JSON or CSV. None is ever whole in memory."""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

from sglang_guard.inspect.exposure.review import Listed, Review
from sglang_guard.inspect.exposure.times import spelled
from sglang_guard.inspect.findings import Finding, as_json, as_table, printable

# What a spreadsheet would run, or turn into a number, date or truth value.
_NOT_PLAIN_TEXT = re.compile(
    r"[\W_].*|[\d\W]+(e[+-]?\d+|[ap]m?)?|true|false|[\d\W]*(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\d\W]*"
    r"|\d{4}-\d\d-\d\dT[\d\W]*Z?",
    re.IGNORECASE,
)
_OWN = Listed._fields[:-1]


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else spelled(seconds)


def _aligned(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """A table whose first rows decide its widths, and a blank line. Nothing if there are no rows."""
    texts = (["-" if cell is None else printable(cell) for cell in row] for row in itertools.chain([header], rows))
    first = list(itertools.islice(texts, 1000))
    widths = [min(max(map(len, column)), 48) for column in zip(*first, strict=True)]
    if len(first) > 1:
        for row in itertools.chain(first, texts):
            yield "  ".join(map(str.ljust, row, widths)).rstrip()
        yield ""


def as_text(review: Review, found: Sequence[Finding]) -> Iterator[str]:
    question = review.question
    yield from _aligned(
        ["time", "id", "tokens", "outcome", *question.kept, "where"],
        (
            [_time(time), name, tokens, outcome, *kept, f"{file}:{line}"]
            for time, name, tokens, outcome, file, line, kept in review.listed()
        ),
    )
    if question.groups:
        yield from _aligned(
            [*question.groups, "requests", "first", "last"],
            ([*key, requests, _time(first), _time(last)] for key, requests, first, last in review.groups()),
        )
    yield as_table(found)


def as_json_lines(review: Review, found: Sequence[Finding]) -> Iterator[str]:
    """The lines of one JSON report."""
    question = review.question

    def request(listed: Listed) -> dict[str, Any]:
        kept = {"fields": dict(zip(question.kept, listed.kept, strict=True))} if question.kept else {}
        return {**dict(zip(_OWN, listed, strict=False)), "time": _time(listed.time), **kept}

    lists: dict[str, Iterable[dict[str, Any]]] = {"requests": map(request, review.listed())}
    if question.groups:
        lists["groups"] = (
            {
                "fields": dict(zip(question.groups, key, strict=True)),
                "requests": count,
                "first": _time(first),
                "last": _time(last),
            }
            for key, count, first, last in review.groups()
        )
    line = as_json("exposure", found).removesuffix("\n}")
    for name, items in lists.items():
        line, comma = f'{line},\n  "{name}": [', ""
        for item in items:
            yield line + comma
            line, comma = f"    {json.dumps(item)}", ","
        line += "\n  ]"
    yield f"{line}\n}}"


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value).replace(";", r"\x3b")  # where semicolons separate cells, one would start a new cell
    return f"'{text}" if _NOT_PLAIN_TEXT.fullmatch(text) else text


def write_csv(review: Review, file: TextIO) -> None:
    writer = csv.writer(file)
    writer.writerow([*_OWN, *(_cell(f"{name} (kept)" if name in _OWN else name) for name in review.question.kept)])
    for time, *own, kept in review.listed():
        writer.writerow([_time(time), *map(_cell, [*own, *kept])])
