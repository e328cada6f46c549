"""`sglang-guard audit`: check workers, a router or start-up logs for the known weaknesses."""

from __future__ import annotations

import argparse
import asyncio
import os
import re
from collections.abc import Sequence
from datetime import datetime, timezone

from sglang_guard.inspect import client, discovery, fleet, report_page
from sglang_guard.inspect.audit import between, checks, coverage, logs, overview, sizes
from sglang_guard.inspect.findings import BadInput, Finding, Result, emit
from sglang_guard.inspect.worker import Worker


def _parser() -> argparse.ArgumentParser:
    parser = report_page.parser(
        "audit",
        "Check SGLang workers for the known ways in which one tenant's KV cache reaches another. "
        "It sends no prompt and changes nothing.",
    )
    add = parser.add_argument
    add("targets", nargs="+", metavar="TARGET", help="a router's, worker's or status server's URL, a log, or - (stdin)")
    discovery.add_options(parser, timeout=20)
    add("--release", choices=coverage.releases(), help="judge logs, and builds that were not measured, as this one")
    required = f"fail unless these are in effect on every worker: {between.NAMES}"
    add("--require", type=between.required_names, action="extend", default=[], metavar="NAME,...", help=required)
    return parser


async def _gather(http: client.Client, options: argparse.Namespace) -> tuple[list[Worker], list[Finding]]:
    urls = [target for target in options.targets if "://" in target]
    workers, unread = await discovery.find(http, urls, options) if urls else ([], [])
    await asyncio.gather(*(sizes.from_routes(worker) for worker in workers if not worker.sizes))
    return workers, unread


def main(argv: Sequence[str]) -> int:
    options, started = _parser().parse_intermixed_args(argv), datetime.now(timezone.utc)
    workers, rows = client.run(lambda http: _gather(http, options))
    for path in dict.fromkeys(target for target in options.targets if "://" not in target):
        if re.fullmatch(r"[\w.\[\]:-]+:\d+(/.*)?", path) and not os.path.exists(path):
            raise BadInput(f"{path} is not a file. For a URL, write http://{path}")
        logged, unseen = logs.read(path, options.release or "")
        workers, rows = workers + logged, rows + unseen
    for worker in workers:
        if options.release and worker.version not in coverage.releases():
            worker.version = options.release
    disagreements, groups = fleet.compare(workers), fleet.by_model(workers)
    for worker in workers:
        own = checks.of_worker(worker, next((group for group in groups.values() if worker in group), [worker]))
        rows += [row for row in own if options.json or row.result is not Result.NOT_RUN]
    rows += [row for title, group in groups.items() for row in between.compare(title, group)]
    rows += [*disagreements, *(between.require(name, workers) for name in dict.fromkeys(options.require))]
    table = overview.of(workers)
    if workers and not options.json:
        emit(table.lines())
    facts = {"Required": ", ".join(options.require)} if options.require else {}
    keys = {"workers": [worker.summary() for worker in workers]}
    return report_page.publish("audit", options, rows, started, facts, keys, overview=table)
