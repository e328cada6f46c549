"""`sglang-guard exposure`: list past requests that were too long for a pool and were not refused."""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Sequence
from typing import Any

from sglang_guard.inspect import limits
from sglang_guard.inspect.exposure import cells, columns, output, report, times
from sglang_guard.inspect.exposure.database import Database, connect
from sglang_guard.inspect.exposure.question import Question
from sglang_guard.inspect.exposure.review import Review
from sglang_guard.inspect.findings import EXIT_CODES, BadInput, emit, verdict


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sglang-guard exposure",
        description="List the past requests whose prompts were too long for a KV pool and were not refused. "
        "It prints ids, times, counts and the fields that you name, and nothing else.",
        epilog="Exit code: 0 none, 1 some, 2 bad usage or input, 3 inconclusive.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="SGLang's log, or a gateway's CSV, JSON or Parquet; - for stdin")
    add("--pool", required=True, metavar="N", help="the smallest prefill pool, in tokens (max_total_num_tokens)")
    add("--release", default="", metavar="VERSION", help="SGLang's; from 1.0.1 a pool takes one token more")
    add("--since", metavar="TIME", help="leave out earlier requests")
    add("--until", metavar="TIME", help="leave out later requests; a date takes in its whole day")
    add("--timezone", metavar="ZONE", help="of times that name none, as Europe/Berlin or UTC+2 (default: UTC)")
    add("--date-order", choices=("dmy", "mdy"), help="of dates such as 01/02/2026, where the file does not show it")
    for role, flag in columns.FLAGS.items():
        add(flag, metavar="NAME", help=f"default: {', '.join(columns.NAMES[role].split()[:3])} and the like")
    repeatable: dict[str, Any] = {"action": "append", "default": [], "metavar": "FIELD"}
    add("--where", action="append", default=[], metavar="FIELD=VALUE", help="judge only such requests; may be repeated")
    add("--keep-column", **repeatable, help="show this field in the list; may be repeated")
    add("--group-by", **repeatable, help="show this field, and the list's totals by it; may be repeated")
    add("--csv", metavar="FILE", help="also write the requests to a new file, for a spreadsheet")
    add("--json", action="store_true", help="print the report as JSON")
    return parser


def _question(options: argparse.Namespace, db: Database) -> Question:
    if options.release and not limits.release_number(options.release):
        raise BadInput(f"--release {options.release[:80]!r} is not a version such as 0.5.19")
    (pool,) = db.one("select coalesce(count_of($pool), 0)", pool=options.pool)
    if (limit := limits.longest_accepted(pool - limits.MARGIN, options.release)) <= 0:
        raise BadInput(f"--pool {options.pool[:80]!r} is not a whole number of tokens above {limits.MARGIN + 1}")
    times.configure(db, options.timezone, options.date_order)
    since = -math.inf if options.since is None else times.bound(db, "--since", options.since)
    until = math.inf if options.until is None else times.bound(db, "--until", options.until)
    if since > until:
        raise BadInput("--since is after --until")
    where: dict[str, list[str]] = {}
    for condition in options.where:
        name, equals, value = condition.partition("=")
        if not (equals and name.strip()) or name.endswith(("!", "<", ">", "~")):
            raise BadInput(f"--where {condition[:80]!r} is not FIELD=VALUE, as in model=demo")
        where.setdefault(name.strip(), []).append(value)
    chosen = {role: name for role in columns.FLAGS if (name := getattr(options, f"{role}_column")) is not None}
    kept, groups = dict.fromkeys([*options.keep_column, *options.group_by]), dict.fromkeys(options.group_by)
    return Question(limit, chosen, since, until, where, [*kept], [*groups])


def _check_paths(files: Sequence[str], target: str | None) -> None:
    """Before the first file is read, which may take minutes."""
    for path in files:
        if os.path.isdir(path):
            raise BadInput(f"{path} is a folder; name its files, as in {os.path.join(path, '*')}")
        if path != "-" and not os.path.exists(path):
            raise BadInput(f"cannot read {path}: no such file")
    if target is not None and os.path.lexists(target):
        raise BadInput(f"--csv {target} exists, and is not overwritten")
    if target is not None and not os.access(os.path.dirname(target) or ".", os.W_OK):
        raise BadInput(f"--csv {target}: its folder is missing or cannot be written")


def main(argv: Sequence[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    _check_paths(options.files, options.csv)
    try:
        with connect(options.files) as db:
            db.run(cells.MACROS)
            review = Review(db, _question(options, db))
            for path in dict.fromkeys(options.files):
                review.read(path)
            review.conclude()
            found = report.findings(review)
            emit((output.as_json_lines if options.json else output.as_text)(review, found))
            if options.csv is not None:
                output.write_csv(review, options.csv)
    except OSError as error:
        raise BadInput(f"cannot use {error.filename or 'the report or a temporary file'}: {error.strerror}") from None
    return EXIT_CODES[verdict(found).value]
