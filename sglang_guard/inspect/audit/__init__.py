"""`sglang-guard audit`: check workers, a router or start-up logs for the known weaknesses."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from dataclasses import replace

from sglang_guard.inspect import discovery
from sglang_guard.inspect.audit import checks, coverage, fleet, live, logs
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
    add("--json", action="store_true", help="print the report as JSON")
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
    found = _gather(options)
    workers = [item for item in found if isinstance(item, Worker)]
    for worker in workers:
        if options.release and worker.version not in coverage.releases():
            worker.version = options.release
    fleet.apply_other_legs(workers)
    rows = [row for worker in workers for row in checks.of_worker(worker)] if options.json else _for_the_table(workers)
    findings = [*(item for item in found if isinstance(item, Finding)), *rows, *fleet.compare(workers)]
    return finish("audit", findings, options.json, workers=[worker.summary() for worker in workers])
