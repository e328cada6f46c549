"""The list of requests and its totals, as terminal lines, JSON or CSV. None is ever whole in memory."""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sglang_guard.inspect.exposure.review import Review
from sglang_guard.inspect.findings import Finding, as_json, as_table, printable

# What a spreadsheet would run, or turn into a number, date or truth value.
_NOT_PLAIN_TEXT = re.compile(
    r"[\W_].*|[\d\W]+(e[+-]?\d+|[ap]m?)?|true|false|[\d\W]*(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\d\W]*"
    r"|\d{4}-\d\d-\d\dT[\d\W]*Z?",
    re.IGNORECASE,
)
_OWN = ["time", "id", "prompt_tokens", "outcome", "file", "line"]
_TOTALS = ["requests", "first", "last"]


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
    rows = ([*row[:4], *row[6:], f"{row[4]}:{row[5]}"] for row in review.listed())
    yield from _aligned(["time", "id", "tokens", "outcome", *review.question.kept, "where"], rows)
    if review.question.groups:
        yield from _aligned([*review.question.groups, *_TOTALS], review.groups())
    yield as_table(found)


def as_json_lines(review: Review, found: Sequence[Finding]) -> Iterator[str]:
    """The lines of one JSON report."""
    kept, groups = review.question.kept, review.question.groups

    def item(keys: Sequence[str], own: Sequence[Any], names: Sequence[str], fields: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(keys, own, strict=True)) | ({"fields": dict(zip(names, fields, strict=True))} if names else {})

    lists = {"requests": (item(_OWN, row[:6], kept, row[6:]) for row in review.listed())}
    if groups:
        lists["groups"] = (item(_TOTALS, row[-3:], groups, row[:-3]) for row in review.groups())
    line = as_json("exposure", found).removesuffix("\n}")
    for name, items in lists.items():
        line, comma = f'{line},\n  "{name}": [', ""
        for entry in items:
            yield line + comma
            line, comma = f"    {json.dumps(entry)}", ","
        line += "\n  ]"
    yield f"{line}\n}}"


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value).replace(";", r"\x3b")  # where semicolons separate cells, one would start a new cell
    return f"'{text}" if _NOT_PLAIN_TEXT.fullmatch(text) else text


def write_csv(review: Review, path: str) -> None:
    with open(path, "x", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*_OWN, *(_cell(f"{name} (kept)" if name in _OWN else name) for name in review.question.kept)])
        writer.writerows([time, *map(_cell, others)] for time, *others in review.listed())
