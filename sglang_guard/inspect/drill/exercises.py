"""What a drill sends to the workers, and what must come of it. Each function sends its requests and gives its rows.

A faulty hand-off asks for one token, which prefill samples. So even where a protection has failed, decode computes
nothing from the pages of another request.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence

from sglang_guard import drill_rooms, metrics
from sglang_guard.inspect.drill.leg import Answer, Leg, Watch, made_up_prompt, within
from sglang_guard.inspect.drill.route import Route
from sglang_guard.inspect.findings import Finding, Result, Stopped

HONEST, SHORT, SWAPPED, WITHHELD, LEDGER = "honest", "short", "swapped", "withheld write", "disowned slot"
OVER_LONG, SKIPPED, OTHER_LEG, HELD = "over-long", "skipped", "other leg", "held pages"
TENANTS, PAGES = "tenants", "pages return"
NEW_TOKENS = 2  # in an honest answer: the second is the first that decode computes
HEAD_STARTS_S = (1.0, 4.0)  # for decode to reserve pages, in each attempt
BY_BYTES = ("kv_digest", "write_check")
_NO_TRANSFER = "2.2.2.2"  # SGLang's word for "skip the transfer", in place of a host; nothing connects to it
_IDLE_WITHIN_S, _STUCK_AFTER_S = 3.0, 15.0
_BROKEN = "Take the worker out of service, keep its log, and report this as SECURITY.md says."
_SEE_LOG = "Look for this room in the workers' logs."
# What an honest request moves, if the last leg has the protection. Other traffic moves these too.
_TRACES = {
    "ownership": (metrics.OWNERSHIP_STEPS.name,),
    "receipt": (metrics.DRILL_HANDOFFS.name, "verified"),
    "kv_digest": (metrics.DIGESTS.name, "verified"),
    "write_check": (metrics.WRITE_CHECKS.name, "handoff", "written"),
    "scrub": (f"{metrics.STEP_SECONDS.name}_count", "scrub"),
}


async def honest(route: Route, lengths: Sequence[int]) -> list[Finding]:
    watches, data = [await leg.watch() for leg in route.legs], {"prompt_tokens": lengths}
    for length in lengths:
        answers = await route.send([made_up_prompt(length)], NEW_TOKENS, room := route.room())
        if answers[0].status != 200 or not answers[-1].served:
            got = " and ".join(f"{answer} from {leg.name}" for leg, answer in zip(route.legs, answers, strict=True))
            seen = f"A prompt of {length:,} tokens in room {room['bootstrap_room']} got {got}."
            remedy = f"{_SEE_LOG} A decode must reach prefill by the host in prefill's URL."
            if not any(answer.status for answer in answers):
                raise Stopped(seen, f"{remedy} On a busy fleet, raise --timeout.")
            return [Finding(HONEST, Result.FINDING, seen, remedy, data=data)]
    route.first.has_served = route.last.has_served = True
    served = f"Prompts of {_listed([f'{length:,}' for length in lengths])} tokens were served"
    expected = [name for name in _TRACES if route.has(name) and (route.legs[1:] or name != "scrub")]
    # Prefill has only the ledger to show. One scrub may serve several requests.
    shown = [(watches[-1], name) for name in expected] + [(watches[0], "ownership")] * route.first.worker.has(
        "ownership"
    )
    rose = [await watch.rose(*_TRACES[name], by=1 if name == "scrub" else len(lengths)) for watch, name in shown]
    if idle := [f"{name} on {watch.leg.name}" for (watch, name), did in zip(shown, rose, strict=True) if not did]:
        detail = f"{served}, but the counters show no work by {_listed(idle)}."
        return [Finding(HONEST, Result.FINDING, detail, _BROKEN, data=data, leak=True)]
    through = f", and passed through {_listed(expected)}" if expected else ""
    return [Finding(HONEST, Result.PASS, f"{served}{through}.", data=data)]


async def short(route: Route) -> list[Finding]:
    watch, prompt = await route.last.watch(), made_up_prompt(route.several_pages)
    answer = _in_time(await route.send([prompt[: len(prompt) // 2], prompt], 1))
    return [await _refusal(SHORT, "A hand-off of half the prompt", answer, watch, 400, "count_mismatch")]


async def swapped(route: Route) -> list[Finding]:
    watch = await route.last.watch()
    answer = _in_time(await route.send([made_up_prompt(route.several_pages) for _ in route.legs], 1))
    return [await _refusal(SWAPPED, "A hand-off of another prompt", answer, watch, 500, "checksum_mismatch")]


async def withheld(route: Route) -> list[Finding]:
    on_prefill, on_decode, room = await route.first.watch(), await route.last.watch(), route.room()
    await route.first.command(f"withhold?room={room['bootstrap_room']}")
    answer = _in_time(await route.send([made_up_prompt(route.several_pages)], 1, room))
    if answer.served and not await on_prefill.rose(metrics.DRILL_HANDOFFS.name, drill_rooms.WITHHELD):
        raise Stopped("Prefill did not withhold a write.", "That takes Mooncake or NIXL, and chunks of two pages.")
    reasons = filter(route.has, BY_BYTES)
    return [await _refusal(WITHHELD, "A hand-off with one page unwritten", answer, on_decode, 500, *reasons)]


async def disowned(route: Route, leg: Leg) -> list[Finding]:
    """The ledger must notice. The request is then computed again or refused, and either is right."""
    watch, room = await leg.watch(), route.room()
    await leg.command(f"disown?request={room['rid']}")
    answer = _in_time(await route.send([made_up_prompt(route.several_pages)], NEW_TOKENS, room))
    seen = f"A request that must fail the ledger's check got {answer}"
    if not await watch.rose(metrics.DRILL_REFUSALS.name, "ownership"):
        return [Finding(LEDGER, Result.FINDING, f"{seen}, and the ledger noticed nothing.", _BROKEN, leak=True)]
    return [Finding(LEDGER, Result.PASS, f"{seen}. It was {'computed again' if answer.served else 'refused'}.")]


async def over_long(route: Route, leg: Leg) -> list[Finding]:
    """The other leg gets no request, so that it cannot refuse in this one's place."""
    watch, length = await leg.watch(), leg.status.input_limit_tokens + 1
    answer = await leg.generate(made_up_prompt(length), 1, route.room(), drill_rooms.fresh_name())
    # The Rust front end refuses some itself, before the guard can count them.
    is_rusts = leg.status.front_end == "rust" and (not route.legs[1:] or length >= leg.status.context_tokens)
    what = f"A prompt of {length:,} tokens, one over the limit,"
    return [await _refusal(OVER_LONG, what, answer, watch, 400, *([] if is_rusts else ["too_long"]))]


async def skipped(route: Route, leg: Leg) -> list[Finding]:
    watch, room = await leg.watch(), {**route.room(), "bootstrap_host": _NO_TRANSFER}
    answer = await leg.generate(made_up_prompt(route.several_pages), 1, room, drill_rooms.fresh_name())
    return [await _refusal(SKIPPED, "A request that skips the transfer", answer, watch, 400, "skip")]


async def other_leg(route: Route) -> list[Finding]:
    """Prefill refuses a request for which decode has reserved pages. Decode must end it, and hold those pages."""
    prefill, decode = route.legs
    is_late = decode.worker.args.get("disaggregation_decode_allocation_policy") == "prefill_complete"
    for head_start in HEAD_STARTS_S:
        watch, rest = await decode.watch(), (1, route.room(), drill_rooms.fresh_name())
        waiting = asyncio.create_task(decode.generate(made_up_prompt(route.several_pages), *rest))
        await asyncio.sleep(head_start)
        load = await decode.load()
        await prefill.generate(made_up_prompt(prefill.status.input_limit_tokens + 1), *rest)
        what = "Decode's leg of a request that prefill refused"
        ended = await _refusal(OTHER_LEG, what, await waiting, watch, 400, "peer_refused")
        if ended.result is not Result.PASS or is_late or not route.has("hold_pages"):
            detail = "It takes held pages, early allocation, and an other leg that ends."
            return [ended, Finding(HELD, Result.NOT_RUN, detail)]
        if await watch.rose(metrics.HOLDS.name, "confirmed"):
            detail = "Decode kept the pages until prefill confirmed that it would not write."
            return [ended, Finding(HELD, Result.PASS, detail)]
    if load is None or load.awaiting_pages:
        detail = "No hold was seen, but decode may have been too busy to reserve pages."
        return [ended, Finding(HELD, Result.INCONCLUSIVE, detail, "Run the drill again when it has less to do.")]
    detail = "Decode counted no hold that prefill confirmed, so a late write can land in another request's pages."
    return [
        ended,
        Finding(HELD, Result.FINDING, detail, "See that decode reaches prefill's bootstrap port.", leak=True),
    ]


async def tenants(route: Route) -> list[Finding]:
    """One tenant sends a prompt, another sends it too, and then the first shows that it was in the cache."""
    prompt, owner, cached = made_up_prompt(route.several_pages), drill_rooms.fresh_name(), []
    for tenant in (owner, drill_rooms.fresh_name(), owner):
        answers = await route.send([prompt], 1, room := route.room(), tenant)
        if not answers[-1].served:
            raise Stopped(f"A made-up tenant's request in room {room['bootstrap_room']} got {answers[-1]}.", _SEE_LOG)
        cached.append(max(answer.cached for answer in answers))
    seen = f"Of {len(prompt)} tokens, one made-up tenant found {cached[2]} of its own cached, and another {cached[1]}."
    if cached[1]:
        return [Finding(TENANTS, Result.FINDING, seen, _BROKEN, leak=True)]
    return [Finding(TENANTS, Result.PASS if cached[2] else Result.INCONCLUSIVE, seen)]


async def pages_return(leg: Leg) -> list[Finding]:
    """A worker reports only its total, so the drill's pages show when nothing else is using it."""
    if (first := await leg.load()) is None:
        return [Finding(PAGES, Result.NOT_RUN, "The worker does not report its load.")]
    seen, began = [first], time.monotonic()

    def has_traffic() -> bool:
        return any(load.running for load in seen) or len(set(seen)) > 1

    async def is_decided() -> bool:
        seen.append(await leg.load() or seen[-1])
        return not seen[-1].tokens or (has_traffic() and time.monotonic() - began > _IDLE_WITHIN_S)

    await within(_STUCK_AFTER_S, is_decided)
    if not seen[-1].tokens:
        return [Finding(PAGES, Result.PASS, "No page was in use after the drill.")]
    if has_traffic() or leg.was_in_use:
        return [Finding(PAGES, Result.NOT_RUN, "Other requests were using the pool, which hides the drill's pages.")]
    detail = f"The worker is idle, and the pages of {seen[-1].tokens:,} tokens are still in use."
    return [Finding(PAGES, Result.FINDING, detail, "Look at sglang_guard_held_pages, and at the worker's log.")]


def _in_time(answers: Sequence[Answer]) -> Answer:
    """The last leg's. A request that must be computed waits behind real traffic, so its delay is no finding."""
    if answers[-1].status is None:
        raise Stopped("No reply came in time.", "On a busy fleet, raise --timeout.")
    return answers[-1]


async def _refusal(check: str, what: str, answer: Answer, watch: Watch, status: int, *reasons: str) -> Finding:
    """The worker must have refused with this status, and counted each of these reasons."""
    data = {"status": answer.status, "expected_status": status, "reasons": reasons}
    if answer.served:
        return Finding(check, Result.FINDING, f"{what} was served.", _BROKEN, data=data, leak=True)
    if answer.status != status:
        return Finding(check, Result.FINDING, f"{what} got {answer}, and should get {status}.", _BROKEN, data=data)
    if uncounted := [reason for reason in reasons if not await watch.rose(metrics.DRILL_REFUSALS.name, reason)]:
        detail = f"{what} got {answer}, but the guard counted no {_listed(uncounted)}."
        return Finding(check, Result.FINDING, detail, _BROKEN, data=data)
    counted = f", counted as {_listed(reasons)}" if reasons else ""
    return Finding(check, Result.PASS, f"{what} got {answer}{counted}.", data=data)


def _listed(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if words[1:] else words[0]
