"""`sglang-guard probe`: test a service from outside, with made-up content."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone

from sglang_guard.inspect import client, report_page
from sglang_guard.inspect.findings import BadInput, Finding, Result, Stopped, as_leak
from sglang_guard.inspect.probe import cache, greeting, leak_start, options, ownership, plot, window
from sglang_guard.inspect.probe.service import Service

CHECKS = (*window.CHECKS, *ownership.CHECKS, *cache.CHECKS)


def main(argv: Sequence[str]) -> int:
    chosen, started, began = options.parse(argv, os.environ), datetime.now(timezone.utc), time.monotonic()
    service = Service(chosen)
    service.say(f"Probing {chosen.url} with made-up content. Budget: {chosen.budget:,} tokens (--budget).")
    rows: list[Finding] = []
    try:
        client.run(lambda http: _check(http, service, rows))
    except (Stopped, BadInput, KeyboardInterrupt) as error:  # what was found so far still counts
        if isinstance(error, BadInput) and not rows:
            raise
        rows.append((error if isinstance(error, Stopped) else Stopped(str(error) or "Interrupted.")).row("service"))
        done = {row.check for row in rows}
        rows += [Finding(name, Result.INCONCLUSIVE, "Not reached.") for name in CHECKS if name not in done]
    rows = [as_leak(replace(row, target=chosen.url), row.check not in window.CHECKS) for row in rows]
    run = {"url": chosen.url, "model": service.model, "started": started.isoformat(timespec="seconds")}
    run |= {"seconds": round(time.monotonic() - began, 1), "requests": service.requests, "tokens": service.tokens}
    sent = f"{service.requests:,} requests and {service.tokens:,} tokens in {run['seconds']:.0f} s"
    service.say(f"Sent {sent}.")
    facts = {"Service": chosen.url, "Model": service.model or "unknown", "Sent": sent}
    keys = {"run": run | {"budget_tokens": chosen.budget}}
    return report_page.publish("probe", chosen, rows, started, facts, keys, plot=plot.of(rows))


async def _check(http: client.Client, service: Service, rows: list[Finding]) -> None:
    service.http = http
    advertised = await greeting.greet(service)
    service.say(f"Window of {service.model}")
    measured = await window.measure(service, advertised)
    rows += window.judge(service, measured)
    owned, leaking = await ownership.check(service, measured)
    rows += owned
    if leaking is None:
        rows += await cache.check(service, cache.prefix_length(measured.limit, measured.seconds_per_token))
        return
    # Where long prompts go wrong they are not cached either, and a leak's report should not wait.
    rows += await cache.check(service, leaking.control, brief=True)
    rows.append(await leak_start.check(service, leaking))  # last, because it may use up the budget
