"""`sglang-guard audit`: check workers, a router or start-up logs for the known weaknesses."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone

from sglang_guard.inspect import discovery, report_page
from sglang_guard.inspect.audit import checks, coverage, fleet, live, logs, required
from sglang_guard.inspect.audit.worker import Worker
from sglang_guard.inspect.findings import BadInput, Finding, Result, finish


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sglang-guard audit",
        description="Check SGLang workers for the known ways in which one tenant's KV cache reaches another. "
        "It sends no prompt and changes nothing.",
        epilog="Exit code: 0 pass, 1 finding, 2 bad usage or input, 3 inconclusive.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "targets",
        nargs="+",
        metavar="TARGET",
        help="a router's, worker's or status server's URL, a log, or - for stdin",
    )
    discovery.add_options(parser)
    add("--release", choices=coverage.releases(), help="judge logs, and builds that were not measured, as this one")
    add(
        "--timeout",
        type=float,
        default=20,
        metavar="SECONDS",
        help="for each HTTP request, to its last byte (default: 20)",
    )
    add(
        "--require",
        type=required.parse,
        action="extend",
        default=[],
        metavar="PROTECTION,...",
        help=f"fail unless these are in effect on every worker: {', '.join(required.ROLES)}",
    )
    report_page.add_options(parser)
    return parser


def _gather(options: argparse.Namespace) -> list[Worker | Finding]:
    found: list[Worker | Finding] = []
    urls = []
    for target in dict.fromkeys(options.targets):
        if "://" in target:
            urls.append(target)
        elif re.fullmatch(r"[\w.\[\]:-]+:\d+(/.*)?", target) and not os.path.exists(target):
            raise BadInput(f"{target} is not a file. For a URL, write http://{target}")
        else:
            found += logs.read(target, options.release or "")
    if urls:
        found += [item if isinstance(item, Finding) else live.read(item) for item in discovery.find(urls, options)]
    return found


def _for_the_table(workers: Sequence[Worker]) -> list[Finding]:
    """Workers with the same findings share their rows, and checks that cannot apply are left out."""
    groups: dict[str, list[Worker]] = {}
    for worker in workers:
        groups.setdefault(repr((worker.role, checks.of_worker(replace(worker, name="")))), []).append(worker)
    return [
        replace(row, target=f"{', '.join(worker.name for worker in group)} ({group[0].role or 'role unknown'})")
        for group in groups.values()
        for row in checks.of_worker(group[0])
        if row.result is not Result.NOT_RUN or row.check == "faults"
    ]


def main(argv: Sequence[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    if not 0 < options.timeout <= 3600:
        raise BadInput("--timeout must be above 0 and at most 3600 seconds")
    report_page.check_writable(options.html)
    started, found = datetime.now(timezone.utc), _gather(options)
    workers = [item for item in found if isinstance(item, Worker)]
    for worker in workers:
        if options.release and worker.version not in coverage.releases():
            worker.version = options.release
    fleet.apply_other_legs(workers)
    unread = [item for item in found if isinstance(item, Finding)]
    overall = [*fleet.compare(workers), *(required.check(name, workers) for name in dict.fromkeys(options.require))]
    rows = [row for worker in workers for row in checks.of_worker(worker)] if options.json else _for_the_table(workers)
    summaries = [worker.summary() for worker in workers]
    code = finish("audit", [*unread, *rows, *overall], options.json, workers=summaries)
    if options.html:
        facts = {"Required": ", ".join(options.require)} if options.require else {}
        shown = [*unread, *_for_the_table(workers), *overall]
        report_page.write(options.html, "audit", shown, started, facts, workers=summaries)
    return code
