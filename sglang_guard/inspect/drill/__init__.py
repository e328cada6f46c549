"""`sglang-guard drill`: send a live fleet honest and faulty requests, and see that the guard tells them apart."""

from __future__ import annotations

import argparse
import contextlib
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone

from sglang_guard import small_files
from sglang_guard.inspect import discovery, report_page
from sglang_guard.inspect.arguments import whole_number
from sglang_guard.inspect.discovery import Server
from sglang_guard.inspect.drill import exercises, plan
from sglang_guard.inspect.drill.leg import Leg, NoCounters, Secrets
from sglang_guard.inspect.drill.plan import Step
from sglang_guard.inspect.endpoint import Unanswered, at
from sglang_guard.inspect.findings import BadInput, Finding, Result, by_target, finish

ADMIN_KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sglang-guard drill",
        description="Test the guard on a fleet that you run. The drill acts as the router for each prefill and decode, "
        "with made-up prompts: honest hand-offs must be served and verified, and faulty ones refused.",
        epilog="Exit code: 0 pass, 1 finding, 2 bad usage or input, 3 inconclusive.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("targets", nargs="+", metavar="TARGET", help="one router's URL, or the URLs of workers")
    discovery.add_options(parser)
    add("--admin-key-file", metavar="FILE", help=f"lets it have a write withheld (default: ${ADMIN_KEY_VARIABLE})")
    add("--tenant-signing-key-file", metavar="FILE", help="as on the workers, to sign its made-up tenants")
    add(
        "--max-tokens",
        type=whole_number(1, 10**8),
        default=10_000,
        metavar="N",
        help="the longest honest prompt, if the workers take it (default: %(default)s)",
    )
    add("--pairs", choices=("all", "few"), default="all", help="few: only enough pairs to include every worker")
    add(
        "--timeout",
        type=whole_number(1, 86400),
        default=120,
        metavar="SECONDS",
        help="for each HTTP request, to its last byte (default: %(default)s)",
    )
    report_page.add_options(parser)
    return parser


def main(argv: Sequence[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    report_page.check_writable(options.html)
    admin_key = discovery.read_key(options.admin_key_file, ADMIN_KEY_VARIABLE)
    secrets = Secrets(admin_key, _signing_key(options.tenant_signing_key_file))
    started, began = datetime.now(timezone.utc), time.monotonic()
    found = discovery.find(options.targets, options)
    servers = [item for item in found if isinstance(item, Server)]
    rows = [item for item in found if isinstance(item, Finding)]
    if sum(row.check == "router" for row in rows) > 1:
        raise BadInput("give one router at a time, or the drill would pair one fleet's workers with another's")
    planned = plan.make(servers, secrets, options.max_tokens, options.pairs == "all")
    budget = _budget([item for item in planned if isinstance(item, Step)])
    stated = (
        f"at most {budget['requests']:,} requests, one at a time, with {budget['computed_tokens']:,} prompt tokens "
        f"to compute and {budget['refused_tokens']:,} to refuse unread"
    )
    print(f"Drilling {len(servers)} workers with made-up prompts. Budget: {stated}.", file=sys.stderr, flush=True)
    rows += _run(planned)
    run = {"started": started.isoformat(timespec="seconds"), "seconds": round(time.monotonic() - began, 1), **budget}
    workers = [_summary(server) for server in servers]
    shown = by_target(rows)
    code = finish("drill", rows if options.json else shown, options.json, run=run, workers=workers)
    facts = {"Budget": f"{stated.capitalize()}.", "Took": f"{run['seconds']:.0f} s"}
    report_page.write(options.html, "drill", shown, started, facts, workers=workers)
    return code


def _signing_key(path: str | None) -> str:
    """The file's first key. The workers accept each."""
    try:
        return small_files.read_keys(path)[0] if path else ""
    except (ValueError, IndexError) as error:
        raise BadInput(f"{path}: {error if isinstance(error, ValueError) else 'it holds no key'}") from None


def _budget(steps: Sequence[Step]) -> dict[str, int]:
    return {
        "requests": sum(len(step.computed) + len(step.refused) for step in steps),
        "computed_tokens": sum(sum(step.computed) for step in steps),
        "refused_tokens": sum(sum(step.refused) for step in steps),
    }


def _summary(server: Server) -> dict[str, object]:
    return {
        "target": server.endpoint.url,
        "role": at(server.status, "role"),
        "sglang_version": server.info.get("version"),
        "guard_version": at(server.status, "version"),
        "front_end": at(server.status, "front_end"),
    }


def _run(planned: Sequence[Step | Finding]) -> list[Finding]:
    """What was found, even if the run is interrupted."""
    rows: list[Finding] = []
    unsound: set[Leg] = set()  # these have failed an honest hand-off
    try:
        for leg in dict.fromkeys(leg for item in planned if isinstance(item, Step) for leg in item.legs):
            with contextlib.suppress(Unanswered):
                leg.load_before = leg.load()
        for item in planned:
            rows += [item] if isinstance(item, Finding) else _take(item, unsound)
    except KeyboardInterrupt:
        rows.append(Finding("drill", Result.INCONCLUSIVE, "Interrupted. The remaining checks were not made."))
    return rows


def _take(step: Step, unsound: set[Leg]) -> list[Finding]:
    rows: list[Finding] = []
    try:
        if step.faulty:
            _require_enforcing(step.legs, unsound)
        rows += step.run()
        failed = any(row.result is Result.FINDING for row in rows)
    except Unanswered as error:
        rows.append(Finding(step.check, Result.INCONCLUSIVE, error.detail, error.remedy))
        failed = not isinstance(error, NoCounters)
    if failed and step.check == exercises.HONEST:
        unsound.update(step.legs)
    return [replace(row, target=step.target) for row in rows]


def _require_enforcing(legs: Sequence[Leg], unsound: set[Leg]) -> None:
    for leg in legs:
        if leg in unsound:
            raise Unanswered("Not sent, because an honest hand-off failed with this worker.")
        leg.refresh()
        if not plan.is_enforcing(leg.status):
            raise Unanswered(f"Not sent, because {leg.url} has stopped enforcing.", "Run the drill again.")
