"""`sglang-guard drill`: send a live fleet honest and faulty requests, and see that the guard tells them apart."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial

from sglang_guard.inspect import client, discovery, fleet, report_page
from sglang_guard.inspect.arguments import whole_number
from sglang_guard.inspect.drill import gateway, plan
from sglang_guard.inspect.drill.plan import Step
from sglang_guard.inspect.endpoint import Endpoint, address, read_key, read_keys
from sglang_guard.inspect.findings import BadInput, Finding, Result, Stopped, printable
from sglang_guard.inspect.probe import identities
from sglang_guard.inspect.status import PATH, SALT, Status
from sglang_guard.inspect.worker import Worker

ADMIN_KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"


def _parser() -> argparse.ArgumentParser:
    parser = report_page.parser(
        "drill",
        "Test the guard on a fleet that you run. The drill acts as the router for each worker, with made-up prompts: "
        "honest requests must be served and verified, and faulty ones refused.",
        identities.HELP,
    )
    add, tokens = parser.add_argument, whole_number(1, 10**8)
    add("targets", nargs="+", metavar="TARGET", help="one router's URL, or the URLs of workers or status servers")
    discovery.add_options(parser, timeout=120)
    add("--admin-key-file", metavar="FILE", help=f"lets it ask a worker for a fault (default: ${ADMIN_KEY_VARIABLE})")
    add("--tenant-signing-key-file", metavar="FILE", help="sign its made-up tenants, as your gateway would")
    add("--max-tokens", type=tokens, default=10_000, metavar="N", help="the longest honest prompt (default: 10,000)")
    add("--pairs", choices=("all", "few"), default="all", help="few: only enough pairs to include every rank")
    add("--gateway", type=address, metavar="URL", help="also check two tenants through this gateway of yours")
    add("--model", metavar="NAME", help="the model's name at the gateway (default: the workers')")
    add("--tenant-key-file", metavar="FILE", action="append", default=[], help="the two tenants' keys, one a line")
    identities.add_header_option(parser)
    return parser


class Drill:
    """Holds what has been found so far, so that a run that is interrupted can still report it."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._admin_key = options, read_key(options.admin_key_file, ADMIN_KEY_VARIABLE)
        self._signing_key = read_keys(path)[0] if (path := options.tenant_signing_key_file) else ""
        self._tenants = identities.gather([], options.tenant_key_file, options.header, os.environ)
        is_wanted = options.gateway or options.header or options.tenant_key_file
        if is_wanted and not (options.gateway and len(self._tenants) == 2):
            raise BadInput(f"--gateway and two tenants' identities need each other. {identities.HELP}")
        self.workers: list[Worker] = []
        self.rows: list[Finding] = []
        self.budget = dict.fromkeys(("requests", "computed_tokens", "refused_tokens"), 0)

    async def run(self, http: client.Client) -> None:
        self.workers, self.rows = await discovery.find(http, self._options.targets, self._options)
        if sum(row.check == "router" for row in self.rows) > 1:
            raise BadInput("give one router at a time, or the drill would pair one fleet's workers with another's")
        legs = []
        for worker in self.workers:  # before `compare`, because each pair is judged by its own two legs
            try:
                own = plan.legs(worker, self._admin_key, self._signing_key)
                for leg in own[:1]:
                    leg.was_in_use = bool((load := await leg.load()) and load.tokens)
                legs += own
            except Stopped as stopped:
                self.rows.append(stopped.row("hand-offs", worker.name))
        self.rows += fleet.compare(self.workers)
        self.rows += (row for worker in self.workers for row in plan.of_worker(worker))
        steps = plan.steps(plan.routes(legs, self._options.pairs == "all"), self._options.max_tokens)
        left_out = [step for step in steps if step.why_not]
        self.rows += (Finding(step.check, Result.NOT_RUN, step.why_not, target=step.target) for step in left_out)
        steps = [step for step in steps if not step.why_not] + self._through_the_gateway(http)
        self.budget = {
            "requests": sum(len(step.computed) + len(step.refused) for step in steps),
            "computed_tokens": sum(sum(step.computed) for step in steps),
            "refused_tokens": sum(sum(step.refused) for step in steps),
        }
        print(f"Drilling {len(self.workers)} workers with made-up prompts. {self.stated_budget}", file=sys.stderr)
        for number, step in enumerate(steps, 1):
            print(f"[{number}/{len(steps)}] {step.check}: {printable(step.target)}", file=sys.stderr)
            self.rows += (replace(row, target=step.target) for row in await take(step))
        self.rows += (plan.reach(worker, legs) for worker in self.workers if worker.guard)

    @property
    def stated_budget(self) -> str:
        text = "At most {:,} prompts, one at a time, with {:,} tokens to compute and {:,} to refuse unread."
        return text.format(*self.budget.values())

    def _through_the_gateway(self, http: client.Client) -> list[Step]:
        readers = [worker for worker in self.workers if worker.role != "decode"]
        statuses = [worker.guard for worker in self.workers if worker.guard]
        if not (url := self._options.gateway) or not (readers and statuses):
            result = Result.INCONCLUSIVE if url else Result.NOT_RUN
            detail = "Whether each tenant's identity reaches the workers was not tested."
            remedy = "Give --gateway, two identities and guarded workers."
            self.rows.append(Finding("gateway", result, detail, remedy, url or "Your gateway"))
            return []
        front = gateway.Gateway(
            Endpoint(http, url, "", self._options.timeout),
            self._tenants,
            self._options.model or readers[0].args.get("served_model_name") or "default",
            min(status.input_limit_tokens for status in statuses),
            sum(worker.ranks for worker in readers if not worker.args.get("disable_radix_cache")),
            [status.tenant_carrier for status in statuses if status.tenant_carrier not in ("", SALT, "authorization")],
        )
        return [Step(name, url, [], partial(gateway.check, name, front), front.cost(name)) for name in gateway.CHECKS]


async def take(step: Step) -> list[Finding]:
    try:
        for leg in step.legs if step.is_faulty else ():
            if not leg.has_served:
                raise Stopped(f"Not sent, because {leg.name} has served no honest request.")
            if not ((status := Status.read(await leg.guard.get(PATH))) and plan.is_enforcing(status)):
                raise Stopped(f"Not sent, because {leg.name} has stopped enforcing.", "Run the drill again.")
        return await step.run()
    except Stopped as stopped:
        return [stopped.row(step.check)]


def main(argv: Sequence[str]) -> int:
    options, started, began = _parser().parse_intermixed_args(argv), datetime.now(timezone.utc), time.monotonic()
    drill = Drill(options)
    try:
        client.run(drill.run)
    except KeyboardInterrupt:
        drill.rows.append(Finding("drill", Result.INCONCLUSIVE, "Interrupted. The remaining checks were not made."))
    run = {"started": started.isoformat(timespec="seconds"), "seconds": round(time.monotonic() - began, 1)}
    facts = {"Budget": drill.stated_budget, "Took": f"{run['seconds']:.0f} s"}
    keys = {"run": run | drill.budget, "workers": [worker.summary() for worker in drill.workers]}
    return report_page.publish("drill", options, drill.rows, started, facts, keys)
