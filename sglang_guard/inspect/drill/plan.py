"""Which exercises each rank and each route gets, what they cost, and why the others are left out. It sends nothing."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from sglang_guard.inspect import protections
from sglang_guard.inspect.drill import exercises
from sglang_guard.inspect.drill.leg import Leg
from sglang_guard.inspect.drill.route import Route
from sglang_guard.inspect.findings import Finding, Result, Stopped
from sglang_guard.inspect.status import State, Status
from sglang_guard.inspect.worker import Worker

_NOT_EXERCISED = {
    "weights": "a refusal of other weights",
    "scrub": "the zeros that scrub writes",
    "write_check_restores": "the write check of restores",
    "write_check_loads": "the write check of loads from HiCache",
    "public_prefixes": "public prefixes",
    "side_stores": "the routed experts and top-k that a request gets",
}


@dataclass(frozen=True)
class Step:
    check: str
    target: str
    legs: Sequence[Leg]
    run: Callable[[], Awaitable[list[Finding]]]
    computed: Sequence[int] = ()  # the length of each prompt that is computed
    refused: Sequence[int] = ()  # and of each that a worker must refuse on arrival
    why_not: str = ""  # why it cannot run here

    @property
    def is_faulty(self) -> bool:
        return self.check not in (exercises.HONEST, exercises.TENANTS, exercises.PAGES)


def is_enforcing(status: Status) -> bool:
    """A worker whose `pool` only observes still refuses what it cannot hold."""
    needed = ["admission"] if status.role == "ordinary" else ["admission", "receipt", "skip"]
    observing = {name for name in status.protections if status.state(name) is State.OBSERVING}
    return all(status.state(name) is State.ACTIVE for name in needed) and observing <= {"pool"}


def of_worker(worker: Worker) -> list[Finding]:
    """What is known without a request."""
    rows = [protections.check("protections", worker), *protections.one_tenant("one tenant", [worker])]
    if unseen := [what for name, what in _NOT_EXERCISED.items() if worker.has(name)]:
        rows.append(Finding("beyond a drill", Result.NOT_RUN, f"A drill cannot see {', or '.join(unseen)}."))
    return [replace(row, target=worker.name) for row in rows]


def legs(worker: Worker, admin_key: str, signing_key: str) -> list[Leg]:
    """One for each rank that can be sent requests. Raises Stopped if none can."""
    status, endpoint, guard = worker.guard, worker.endpoint, worker.guard_endpoint
    if not (status and endpoint and guard):
        return []
    found = [Leg(worker, status, endpoint, guard, rank, admin_key, signing_key) for rank in range(worker.ranks)]
    if status.front_end == "rust" and (worker.ranks > 1 or endpoint.url == guard.url):
        # Each rank has a listener of its own. Those of the first node are on consecutive ports.
        found = found[: max(worker.ranks // worker.number("nnodes"), 1)]
        found = [replace(leg, endpoint=endpoint.on_port(status.port + leg.rank)) for leg in found]
    if not found[0].has_own_route and (why := found[0].why_no_commands()):
        raise Stopped("Only its status was read. On this front end, the guard takes the drill's requests in.", why)
    if status.settings.tenant_missing == "reject" and not (found[0].can_name_tenants or status.settings.drills):
        remedy = "Start it with --guard-drills on. Or give --tenant-signing-key-file and --send-key-to-workers."
        raise Stopped("Only its status was read. It serves only tenants with a signed name.", remedy)
    return found


def routes(legs: Sequence[Leg], all_pairs: bool) -> list[Route]:
    """Enough routes to include every rank, and with `all_pairs` one more for each two workers that have not met."""
    found = [Route(leg, leg) for leg in legs if leg.status.role == "ordinary"]
    for model in dict.fromkeys(leg.worker.args.get("served_model_name") for leg in legs):
        own = [leg for leg in legs if leg.worker.args.get("served_model_name") == model]
        # Those that can take faults meet each other first, so that a partner that cannot costs them no check.
        for group in ([leg for leg in own if is_enforcing(leg.status)], own):
            firsts, lasts = ([leg for leg in group if leg.status.role == role] for role in ("prefill", "decode"))
            for turn in range(max(len(firsts), len(lasts)) if firsts and lasts else 0):
                route = Route(firsts[turn % len(firsts)], lasts[turn % len(lasts)])
                found += [route] if {*route.legs} - {leg for each in found for leg in each.legs} else []
        met = {(route.first.worker.name, route.last.worker.name) for route in found}
        pairs = (Route(first, last) for first in firsts for last in lasts if first.rank == last.rank == 0)
        found += [each for each in pairs if all_pairs and (each.first.worker.name, each.last.worker.name) not in met]
    return found


def lengths(longest: int) -> list[int]:
    """A single token, the longest, and two that are evenly spread between them on a logarithmic scale."""
    return sorted({math.ceil(longest ** (third / 3)) for third in range(3)} | {longest})


def steps(routes: Sequence[Route], max_tokens: int) -> list[Step]:
    found: list[Step] = []
    visited: dict[Leg, None] = {}
    for route in routes:
        for step in _of_route(route, [leg for leg in route.legs if leg not in visited], max_tokens):
            if step.is_faulty and not all(is_enforcing(leg.status) for leg in route.legs):
                step = replace(step, why_not="No fault is sent to a worker that is not enforcing.")
            found.append(step)
        visited |= dict.fromkeys(route.legs)
    for leg in (leg for leg in visited if leg.rank == 0):
        found.append(Step(exercises.PAGES, leg.worker.name, [leg], partial(exercises.pages_return, leg)))
    return found


def _of_route(route: Route, new: Sequence[Leg], max_tokens: int) -> Iterator[Step]:
    """Hand-offs depend on both legs. The rest depends on one, so it is done only for those that are new."""
    honest, size, on = lengths(min(max_tokens, route.limit)), route.several_pages, (route.name, route.legs)
    yield Step(exercises.HONEST, *on, partial(exercises.honest, route, honest), honest)
    if new:
        yield Step(exercises.TENANTS, *on, partial(exercises.tenants, route), [size] * 3, (), _why_no_tenants(route))
    if route.legs[1:]:
        yield Step(exercises.SHORT, *on, partial(exercises.short, route), [size // 2])
        yield Step(exercises.SWAPPED, *on, partial(exercises.swapped, route), [size])
        unseen = "" if any(map(route.has, exercises.BY_BYTES)) else "Nothing on decode would notice a lost write."
        why_not = unseen or route.first.why_no_commands()
        yield Step(exercises.WITHHELD, *on, partial(exercises.withheld, route), [size], (), why_not)
    if route.legs[1:] and new:
        refused = [size, route.first.status.input_limit_tokens + 1] * len(exercises.HEAD_STARTS_S)
        yield Step(exercises.OTHER_LEG, *on, partial(exercises.other_leg, route), (), refused, _truncates(route.first))
    for leg in new:
        on, too_long = (leg.name, [leg]), [leg.status.input_limit_tokens + 1]
        yield Step(exercises.OVER_LONG, *on, partial(exercises.over_long, route, leg), (), too_long, _truncates(leg))
        why_not = leg.why_no_commands() if leg.worker.has("ownership") else "The ledger is not in effect."
        yield Step(exercises.LEDGER, leg.name, route.legs, partial(exercises.disowned, route, leg), [size], (), why_not)
        if route.legs[1:]:
            yield Step(exercises.SKIPPED, *on, partial(exercises.skipped, route, leg), (), [size])


def _truncates(leg: Leg) -> str:
    return "--allow-auto-truncate would shorten the prompt." if leg.worker.args.get("allow_auto_truncate") else ""


def _why_no_tenants(route: Route) -> str:
    if all(leg.worker.args.get("disable_radix_cache") for leg in route.legs):
        return "The prefix cache is off."
    return "" if route.first.worker.has("tenants") else "Tenants are not kept apart here."


def reach(worker: Worker, legs: Sequence[Leg]) -> Finding:
    """After the drill: whether each of the worker's ranks has served an honest request."""
    reached = [leg.rank for leg in legs if leg.worker is worker and leg.has_served]
    missed = [rank for rank in range(worker.ranks) if rank not in reached]
    data = {"reached": reached, "missed": missed}
    if not missed:
        detail = f"Every data-parallel rank was reached, {worker.ranks} in all."
        return Finding("ranks", Result.PASS, detail, target=worker.name, data=data)
    detail = f"Of {worker.ranks} data-parallel ranks, these served nothing: {', '.join(map(str, missed))}."
    remedy = "See this worker's other rows. A leg needs a partner with the same --served-model-name."
    return Finding("ranks", Result.INCONCLUSIVE, detail, remedy, worker.name, data)
