"""A gateway's export as a table: Parquet, or CSV with the titles and comments that people leave in it."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from sglang_guard.inspect.envelopes import MAX_NAME
from sglang_guard.inspect.exposure import cells, columns
from sglang_guard.inspect.exposure.columns import Column
from sglang_guard.inspect.exposure.database import Database
from sglang_guard.inspect.exposure.question import Question
from sglang_guard.inspect.exposure.spool import Spool
from sglang_guard.inspect.files import Line, TextFile, csv_rows
from sglang_guard.inspect.records import STAMP

COMMENTS = ("#", "//", "```")
HEAD_LINES = 100
_MAX_HEADER = 2**16
_DIGIT, _TOTAL = re.compile(r"\d"), re.compile(cells.TOTAL)
_JSON = re.compile(r'\{\s*\\*"+[^"]*"+\s*:|^\s*(\{|\[\s*$|"[^"]*": )')


def find_header(lines: Iterator[Line], question: Question) -> tuple[list[Line], str | None]:
    """The lines that were taken, from the header on if there is one, and its delimiter.

    The header is the line that names a column of tokens, and the most other known ones.
    """
    head, found = [], []
    for number, line in lines:
        head.append((number, line))
        if len(line) > _MAX_HEADER or _JSON.search(line, 0, 1000) or STAMP.search(line, 0, 1000):
            break  # what follows could be a quoted prompt
        for delimiter in ",;\t|":
            names = next(csv.reader([re.sub("[\r\0]", " ", line)], delimiter=delimiter, skipinitialspace=True))
            if columns.has_tokens(places := columns.find(names, question)):
                found.append((len(places), len(names), 1 - len(head), delimiter))
        if len(head) == HEAD_LINES:
            break
    return (head[-max(found)[2] :], max(found)[3]) if found else (head, None)


def read_csv(file: TextFile, lines: Iterator[Line], delimiter: str, spool: Spool, question: Question) -> None:
    """`lines` begin with the header. Other exports may follow, each with its own."""
    width, place, time, name, pick = 0, 0, 0, "", spool.picker({})
    for line, row in csv_rows(file, lines, delimiter):
        if row is None:
            spool.add(line, 0, "unreadable", "a stray quote or control character")
        elif len(row) == width and row[place][-1:].isdigit() and _DIGIT.search(row[time]):
            spool.add(line, 0, "export", None, row, pick)
        elif not (text := "".join(row)).strip(" \t\xa0\ufeff\x1a-+=:"):
            continue  # empty, or a rule
        elif row[0].startswith(COMMENTS) and width and not "".join(row[place : place + 1]).strip()[:1].isdigit():
            continue
        elif name in text and len(row) < _MAX_HEADER and (found := _header(row, width, question)):
            best = {column.role: found[column] for column in sorted(found, reverse=True)}
            place, time = best["tokens"], best.get("time", 0)
            width, name, pick = len(row), row[place].strip(), spool.picker(found)
        elif "".join(row[width:]).strip():
            spool.add(line, 0, "unreadable", "more cells than the header has")
        elif len(row) < width and len(row) <= place + 1:  # the count itself may have been cut
            spool.add(line, 0, "unreadable", "fewer cells than the header has")
        else:
            label = "total" if any(len(cell) < 40 and _TOTAL.search(cell) for cell in row) else None
            spool.add(line, 0, "export", label, row + [""] * (width - len(row)), pick)


def _header(row: Sequence[str], width: int, question: Question) -> dict[Column, int] | None:
    """A request whose id is `prompt_tokens` is no header: after the first, one must have no number in it."""
    found = columns.find(row, question)
    return found if columns.has_tokens(found) and not (width and any(cell[:1].isdigit() for cell in row)) else None


def is_parquet(path: str) -> bool:
    if path == "-" or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1"


def read_parquet(db: Database, name: str, link: str, question: Question) -> tuple[list[Column], str]:
    """As `Spool.columns` and `Spool.finish`. A row's number stands for its line."""
    table = db.connection.read_parquet(link, hive_partitioning=False)
    places = [f"p{number}" for number in range(len(table.columns))]
    leaves = [leaf for column in zip(table.columns, places, table.types, strict=True) for leaf in _leaves(*column)]
    found = columns.find([leaf[0] for leaf in leaves], question)
    columns.check_number(found, name)
    chosen = "".join(f", {leaves[place][1]} as c{number}" for number, place in enumerate(found.values()))
    return (
        [*found],
        f"""select row_number() over () as line, 0 as source, 'export' as kind, null::varchar as note
        {chosen} from read_parquet($path, hive_partitioning = false) as file({", ".join(places)})""",
    )


def _leaves(name: str, sql: str, kind: Any) -> Iterator[tuple[str, str]]:
    """The dotted name and the SQL of each field in a column."""
    if kind.id != "struct":
        yield name, sql
    elif len(name) <= MAX_NAME:
        for number, (part, inner) in enumerate(kind.children, 1):
            yield from _leaves(f"{name}.{part}", f"struct_extract_at({sql}, {number})", inner)
