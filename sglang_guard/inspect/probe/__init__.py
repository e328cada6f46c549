"""`sglang-guard probe`: test a service from outside, with made-up content."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timezone

from sglang_guard.inspect import report_page
from sglang_guard.inspect.findings import BadInput, Finding, Result, as_leak, finish
from sglang_guard.inspect.probe import cache, greeting, leak_start, options, ownership, plot, window
from sglang_guard.inspect.probe.service import Service, Stopped

CHECKS = (*window.CHECKS, *ownership.CHECKS, *cache.CHECKS)


def main(argv: Sequence[str]) -> int:
    chosen = options.parse(argv, os.environ)
    started, began = datetime.now(timezone.utc), time.monotonic()
    with closing(Service(chosen)) as service:
        service.say(f"Probing {chosen.url} with made-up content. Budget: {chosen.budget:,} tokens (--budget).")
        findings = [as_leak(replace(row, target=chosen.url), row.check not in window.CHECKS) for row in _run(service)]
    run = {
        "url": chosen.url,
        "model": service.model,
        "started": started.isoformat(timespec="seconds"),
        "seconds": round(time.monotonic() - began, 1),
        "requests": service.requests,
        "tokens": service.tokens,
        "budget_tokens": chosen.budget,
    }
    service.say(f"Sent {service.requests:,} requests, {service.tokens:,} tokens, in {run['seconds']:.0f} s.")
    code = finish("probe", findings, chosen.json, run=run)
    sent = f"{service.requests:,} requests and {service.tokens:,} tokens in {run['seconds']:.0f} s"
    facts = {"Service": chosen.url, "Model": service.model or "unknown", "Sent": sent}
    report_page.write(chosen.html, "probe", findings, started, facts, plot=plot.of(findings))
    return code


def _run(service: Service) -> list[Finding]:
    """What was found, even if the run was cut short."""
    findings: list[Finding] = []
    try:
        for batch in _checks(service):
            findings += batch
    except (Stopped, BadInput, KeyboardInterrupt) as error:
        if isinstance(error, BadInput) and not findings:
            raise
        stopped = error if isinstance(error, Stopped) else Stopped(str(error) or "Interrupted.")
        findings.append(Finding("service", Result.INCONCLUSIVE, str(stopped), stopped.remedy))
        done = {finding.check for finding in findings}
        findings += [Finding(name, Result.INCONCLUSIVE, "Not reached.") for name in CHECKS if name not in done]
    return findings


def _checks(service: Service) -> Iterator[list[Finding]]:
    advertised = greeting.greet(service)
    service.say(f"Window of {service.model}")
    measured = window.measure(service, advertised)
    yield window.judge(service, measured)
    owned, leaking = ownership.check(service, measured)
    yield owned
    if leaking is None:
        yield cache.check(service, cache.prefix_length(measured.limit, measured.seconds_per_token))
        return
    # Where long prompts go wrong they are not cached either, and a leak's report should not wait.
    yield cache.check(service, leaking.control, brief=True)
    yield [leak_start.check(service, leaking)]  # last, because it may use up the budget
