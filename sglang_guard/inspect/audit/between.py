"""The audit's checks of several workers at once: their limits, flags that need both legs, and `--require`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sglang_guard.inspect import fleet, protections
from sglang_guard.inspect.audit.checks import CHECKSUM, Row
from sglang_guard.inspect.findings import Finding, Result, as_leak
from sglang_guard.inspect.status import State
from sglang_guard.inspect.worker import PROTECTIONS, Worker

NAMES = ", ".join(PROTECTIONS).replace("_", "-")


def compare(title: str, group: Sequence[Worker]) -> Iterator[Finding]:
    yield as_leak(replace(Finding("limits", *_limits(group)), target=title))
    legs = [worker for worker in group if worker.role in ("prefill", "decode") and "kv_canary" in worker.args]
    for flag, states in {
        "--disaggregation-enable-kv-checksum": [bool(leg.args.get(CHECKSUM)) for leg in legs],
        "--kv-canary": [leg.args["kv_canary"] != "none" for leg in legs],
        "--guard-kv-digest": [leg.state("kv_digest") is not State.OFF for leg in legs if not leg.guard_doubt],
    }.items():
        if len(set(states)) > 1:
            detail = f"{flag} is set on {sum(states)} of {len(states)} workers, and works only if both legs have it."
            yield Finding("both legs", Result.FINDING, detail, "Set it on every prefill and decode, or on none.", title)


def _limits(group: Sequence[Worker]) -> Row:
    limits = sorted((worker.sizes.input_limit, worker.name) for worker in group if worker.sizes)
    if limits and limits[0][0] != limits[-1][0]:
        (low, lowest), (high, highest) = limits[0], limits[-1]
        detail = f"The longest prompt is {low:,} tokens on {lowest} and {high:,} on {highest}."
        lengths = f"prompts of {low + 1:,} to {high:,} tokens"
        if all(worker.has("admission") or not worker.hands_off for worker in group):
            return Result.NOTE, f"{detail} Some refuse {lengths}.", f"Limit prompts to {low} tokens in the gateway."
        remedy = "Give all one --context-length that every pool holds, or run the guard."
        return Result.FINDING, f"{detail} At risk: {lengths}, which only one leg may accept.", remedy
    if len(group) > 1 and len(limits) < len(group):
        return Result.INCONCLUSIVE, f"{len(group) - len(limits)} of {len(group)} workers were not measured."
    if fleet.is_one_leg(group):
        return Result.INCONCLUSIVE, "Only one leg was given.", "Audit prefill and decode together."
    if len(group) == 1:
        return Result.NOT_RUN, "Only one worker was given."
    return Result.PASS, f"All {len(group)} workers take prompts of up to {limits[0][0]:,} tokens."


def required_names(text: str) -> list[str]:
    names = [name.strip().lower().replace("-", "_") for name in text.split(",")]
    if not all(name in PROTECTIONS for name in names):
        raise argparse.ArgumentTypeError(f"expected some of {NAMES}, with commas between them")
    return names


def require(name: str, workers: Sequence[Worker]) -> Finding:
    """The protection must be in effect on every worker that has work for it."""
    parts = [part for part in PROTECTIONS if part.startswith(name)]  # the write check has three
    states = {worker.name: found for worker in workers if (found := {*map(worker.state, parts)} - {State.IDLE})}
    lacking = [worker for worker, found in states.items() if found - {State.ACTIVE, State.UNCONFIRMED}]
    doubtful = [worker for worker, found in states.items() if State.UNCONFIRMED in found]
    title, remedy = f"require {name.replace('_', '-')}", ""
    result, detail = Result.PASS, f"In effect on all {len(states)} workers that have work for it."
    if lacking:
        result, detail = Result.FINDING, f"Not in effect on {len(lacking)} of {len(states)}: {', '.join(lacking)}."
        remedy = "Turn it on there, in enforce mode. If it is on, that worker's row for the guard says what is wrong."
    elif doubtful or not states:
        result, detail = Result.INCONCLUSIVE, f"Not known to be in effect on {', '.join(doubtful) or 'any worker'}."
        remedy = f"Give the URLs of workers in these roles: {', '.join(PROTECTIONS[name])}."
    row = Finding(title, result, detail, remedy)
    if result is Result.PASS and name == "tenants":
        row = next(iter(protections.one_tenant(title, workers)), row)
    return as_leak(replace(row, target="Required protections", data={**row.data, "workers": lacking or doubtful}))
