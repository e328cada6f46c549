"""A gateway's export as a table: CSV or TSV, with the titles, comments and totals that people leave in it."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from sglang_guard.inspect.exposure import columns
from sglang_guard.inspect.exposure.account import Account, Question, Request
from sglang_guard.inspect.exposure.gateway import Gateway, Layout
from sglang_guard.inspect.files import csv_rows
from sglang_guard.inspect.findings import BadInput
from sglang_guard.inspect.records import STAMP

COMMENTS = ("#", "//", "```")
_MAX_HEADER = 2**16
_TOTAL = re.compile(r"\W*(grand |sub)?(totals?|sum|average)\W*", re.IGNORECASE)
_JSON = re.compile(r'\{\s*\\*"+[^"]*"+\s*:|^\s*(\{|\[\s*$|"[^"]*": )')


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def find_header(head: Sequence[str], chosen: Mapping[str, str]) -> Header | None:
    """Of the lines that name a token column, the one with the most known names. Title rows may come before it."""
    found = []
    for number, line in enumerate(head, 1):
        if _JSON.search(line, 0, 1000) or STAMP.search(line, 0, 1000):  # what follows could be a quoted prompt
            break
        for delimiter in ",;\t|" if len(line) <= _MAX_HEADER else "":
            try:
                names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            if "tokens" in (places := columns.find(names, chosen)):
                found.append((len(places), len(names), -number, Header(number, delimiter, names)))
    return max(found)[-1] if found else None


def read(lines: Iterable[str], header: Header, account: Account, question: Question) -> Iterator[Request]:
    """`lines` follow the header."""
    gateway, layout, width = Gateway(account, question), Layout(header.names, question), len(header.names)
    for line, row, taken in csv_rows(account.file, lines, header.line + 1, header.delimiter):
        if row is None:
            account.unreadable["a stray quote or control character"].add(line, taken)
        elif len(row) == width and gateway.passes(line, layout, row):
            continue
        elif other := _next_header(row, layout, question):
            layout, width = other, len(row)
        elif _is_request(row, line, layout, account):
            row += [""] * (width - len(row))
            if not _is_total(row, layout) and (request := gateway.judge(line, layout, row, account.uncounted)):
                yield request
    gateway.finish()


def check_header(header: Header, account: Account, question: Question) -> None:
    layout = Layout(header.names, question)
    names = [layout.names[place].casefold() for place in layout.places["tokens"]]
    if names.count(names[0]) > 1:
        raise BadInput(f"{account.file.name}, line {header.line}: two columns are named {names[0]!r}; rename one")
    layout.report_to(account)


def _next_header(row: list[str], layout: Layout, question: Question) -> Layout | None:
    """The layout of another export, if the row is the header of one that was appended."""
    place = layout.lengths[0]
    if "".join(row[place : place + 1]).isdigit() or layout.names[place] not in "".join(row) or len(row) > _MAX_HEADER:
        return None
    other = Layout(row, question)
    return other if other.places.keys() >= layout.places.keys() else None


def _is_request(row: list[str], line: int, layout: Layout, account: Account) -> bool:
    width, place = len(layout.names), layout.lengths[0]
    if not "".join(row).strip(" \t\ufeff\x1a-+="):  # empty, or a rule
        return False
    if row[0].startswith(COMMENTS) and not "".join(row[place : place + 1]).strip()[:1].isdigit():  # or it is an id
        return False
    if "".join(row[width:]).strip():
        account.unreadable["more cells than the header has"].add(line)
    elif len(row) < width and len(row) <= place + 1:  # the count itself may have been cut
        account.unreadable["fewer cells than the header has"].add(line)
    else:
        return True
    return False


def _is_total(row: list[str], layout: Layout) -> bool:
    label = next((text for text in row if text), "")[:40]
    return bool(_TOTAL.fullmatch(label)) and "time" in layout.places and layout.time(row) in (None, label)
