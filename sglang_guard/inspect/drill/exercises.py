"""What a drill sends, and what must come of it. Each function sends its requests and returns its findings.

A faulty request asks for one token, which prefill samples. So even where a protection has failed, decode computes
nothing from the pages of another request.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from sglang_guard import drill_rooms, metrics
from sglang_guard.inspect.drill.leg import Answer, Leg, Watch, within
from sglang_guard.inspect.drill.pair import Pair, made_up_prompt, made_up_tenant
from sglang_guard.inspect.endpoint import Unanswered
from sglang_guard.inspect.findings import Finding, Result

HONEST, SHORT, SWAPPED, WITHHELD = "honest", "short", "swapped", "withheld write"
OVER_LONG, SKIPPED, OTHER_LEG, HELD = "over-long", "skipped", "other leg", "held pages"
TENANTS, PAGES = "tenants", "pages return"
NEW_TOKENS = 2  # in an honest answer: the second is the first that decode computes
HEAD_STARTS_S = (1.0, 4.0)  # for decode to reserve pages, in each attempt
_NO_TRANSFER = "2.2.2.2"  # SGLang's word for "skip the transfer", in place of a host; nothing connects to it
_COMMAND_LAG_S = 0.5  # with several tokenizers, a request could overtake a command on its way to the schedulers
_IDLE_WITHIN_S, _STUCK_AFTER_S = 3.0, 15.0
_BROKEN = "Take the worker out of service, keep its log, and report this as SECURITY.md says."
_SEE_LOG = "Look for this room in the logs of both workers."
_BY_BYTES = ("kv_digest", "write_check")
# What an honest hand-off moves, if decode has the protection. Other traffic moves these too.
_TRACES = {
    "receipt": (metrics.DRILL_HANDOFFS.name, "verified"),
    "kv_digest": (metrics.DIGESTS.name, "verified"),
    "write_check": (metrics.WRITE_CHECKS.name, "handoff", "written"),
    "scrub": (f"{metrics.STEP_SECONDS.name}_count", "scrub"),
}


def honest(pair: Pair, lengths: Sequence[int]) -> Iterator[Finding]:
    watch, data = Watch(pair.decode), {"prompt_tokens": lengths}
    for length in lengths:
        prompt, room = made_up_prompt(length), drill_rooms.fresh()
        of_prefill, of_decode = pair.hand_off(prompt, prompt, NEW_TOKENS, room)
        if of_decode.tokens != NEW_TOKENS or of_prefill.status != 200:
            seen = f"A prompt of {length:,} tokens in room {room} got {of_prefill} from prefill"
            seen += f" and {of_decode} from decode."
            remedy = f"{_SEE_LOG} Decode must reach prefill by the host in prefill's URL."
            if of_prefill.status is of_decode.status is None:
                raise Unanswered(seen, f"{remedy} On a busy fleet, raise --timeout.")
            yield Finding(HONEST, Result.FINDING, seen, remedy, data=data)
            return
    served = f"Prompts of {_listed([f'{length:,}' for length in lengths])} tokens were served"
    expected = {name: trace for name, trace in _TRACES.items() if name == "receipt" or pair.has(name)}
    # One scrub may serve several requests.
    idle = [name for name in expected if not watch.rose(*expected[name], by=1 if name == "scrub" else len(lengths))]
    if idle:
        detail = f"{served}, but decode's counters show no work by {_listed(idle)}."
        yield Finding(HONEST, Result.FINDING, detail, _BROKEN, data=data, leak=True)
    else:
        yield Finding(HONEST, Result.PASS, f"{served}, and passed through {_listed([*expected])}.", data=data)


def short(pair: Pair) -> Iterator[Finding]:
    watch, prompt = Watch(pair.decode), made_up_prompt(pair.several_pages)
    _, answer = pair.hand_off(prompt[: len(prompt) // 2], prompt, 1)
    yield _refusal(SHORT, "A hand-off of half the prompt", pair.decode, _in_time(answer), watch, 400, "count_mismatch")


def swapped(pair: Pair) -> Iterator[Finding]:
    watch = Watch(pair.decode)
    _, answer = pair.hand_off(made_up_prompt(pair.several_pages), made_up_prompt(pair.several_pages), 1)
    what = "A hand-off of another prompt"
    yield _refusal(SWAPPED, what, pair.decode, _in_time(answer), watch, 500, "checksum_mismatch")


def checks_of_bytes(pair: Pair) -> list[str]:
    return [name for name in _BY_BYTES if pair.has(name)]


def withheld(pair: Pair) -> Iterator[Finding]:
    on_prefill, on_decode = map(Watch, pair.legs)
    prompt, room = made_up_prompt(pair.several_pages), drill_rooms.fresh()
    pair.prefill.withhold(room)
    time.sleep(_COMMAND_LAG_S)
    answer = _in_time(pair.hand_off(prompt, prompt, 1, room)[1])
    if answer.served and not on_prefill.rose(metrics.DRILL_HANDOFFS.name, drill_rooms.WITHHELD):
        raise Unanswered("Prefill did not withhold a write.", "That takes Mooncake or NIXL, and chunks of two pages.")
    reasons = checks_of_bytes(pair)
    yield _refusal(WITHHELD, "A hand-off with one page unwritten", pair.decode, answer, on_decode, 500, *reasons)


def over_long(leg: Leg, pair: Pair | None) -> Iterator[Finding]:
    """The other leg gets no request, so that it cannot refuse in this one's place."""
    watch, length = Watch(leg), leg.status.input_limit_tokens + 1
    room = pair.room() if pair else {"bootstrap_room": drill_rooms.fresh()}
    answer = leg.generate(made_up_prompt(length), 1, room, made_up_tenant())
    # On an ordinary server, the Rust front end refuses it before the guard can count it.
    reasons = [] if leg.status.front_end == "rust" and pair is None else ["too_long"]
    yield _refusal(OVER_LONG, f"A prompt of {length:,} tokens, one over the limit,", leg, answer, watch, 400, *reasons)


def skipped(leg: Leg, pair: Pair) -> Iterator[Finding]:
    watch, room = Watch(leg), {**pair.room(), "bootstrap_host": _NO_TRANSFER}
    answer = leg.generate(made_up_prompt(pair.several_pages), 1, room, made_up_tenant())
    yield _refusal(SKIPPED, "A request that skips the transfer", leg, answer, watch, 400, "skip")


def other_leg(pair: Pair) -> Iterator[Finding]:
    """Prefill refuses a request for which decode has reserved pages. Decode must end it, and hold those pages."""
    late = pair.decode.server.info.get("disaggregation_decode_allocation_policy") == "prefill_complete"
    for attempt, head_start in enumerate(HEAD_STARTS_S):
        watch, room, tenant = Watch(pair.decode), pair.room(), made_up_tenant()
        with ThreadPoolExecutor(1) as pool:
            of_decode = pool.submit(pair.decode.generate, made_up_prompt(pair.several_pages), 1, room, tenant)
            time.sleep(head_start)
            load = pair.decode.load()
            pair.prefill.generate(made_up_prompt(pair.prefill.status.input_limit_tokens + 1), 1, room, tenant)
        what = "Decode's leg of a request that prefill refused"
        ended = _refusal(OTHER_LEG, what, pair.decode, of_decode.result(), watch, 400, "peer_refused")
        if attempt == 0 or ended.result is not Result.PASS:
            yield ended
        if ended.result is not Result.PASS or late or not pair.has("hold_pages"):
            yield Finding(HELD, Result.NOT_RUN, "It takes held pages, early allocation, and an other leg that ends.")
            return
        if watch.rose(metrics.HOLDS.name, "confirmed"):
            yield Finding(HELD, Result.PASS, "Decode kept the pages until prefill confirmed that it would not write.")
            return
    if load is None or load.awaiting_pages:
        detail = "No hold was seen, but decode may have been too busy to reserve pages."
        yield Finding(HELD, Result.INCONCLUSIVE, detail, "Run the drill again when it has less to do.")
    else:
        detail = "Decode counted no hold that prefill confirmed, so a late write can land in another request's pages."
        yield Finding(HELD, Result.FINDING, detail, "See that decode reaches prefill's bootstrap port.", leak=True)


def tenants(pair: Pair) -> Iterator[Finding]:
    """One tenant sends a prompt, another sends it too, and then the first shows that it was in the cache."""
    prompt, owner, cached = made_up_prompt(pair.several_pages), made_up_tenant(), []
    # Each data-parallel rank has a cache of its own, and by default the room chooses the rank.
    ranks = pair.prefill.number("dp_size") * pair.prefill.number("attn_dp_size")
    rooms = (room for room in (drill_rooms.fresh() for _ in itertools.count()) if room % ranks == 0)
    for tenant, room in zip((owner, made_up_tenant(), owner), rooms, strict=False):
        answers = pair.hand_off(prompt, prompt, 1, room, tenant)
        if not answers[1].served:
            raise Unanswered(f"A made-up tenant's request in room {room} got {answers[1]} from decode.", _SEE_LOG)
        cached.append(max(answer.cached for answer in answers))
    seen = f"Of {len(prompt)} tokens, one made-up tenant found {cached[2]} of its own cached, and another {cached[1]}."
    if cached[1]:
        yield Finding(TENANTS, Result.FINDING, seen, _BROKEN, leak=True)
    else:
        yield Finding(TENANTS, Result.PASS if cached[2] else Result.NOT_RUN, seen)


def pages_return(leg: Leg) -> Iterator[Finding]:
    """A worker reports only its total, so the drill's pages show when nothing else is using it."""
    if leg.load_before is None:
        yield Finding(PAGES, Result.NOT_RUN, "The worker does not report its load.")
        return
    seen, began = [leg.load_before], time.monotonic()

    def is_decided() -> bool:
        seen.append(leg.load() or seen[-1])
        return not seen[-1].tokens or (has_traffic() and time.monotonic() - began > _IDLE_WITHIN_S)

    def has_traffic() -> bool:
        return any(load.running for load in seen) or len(set(seen[1:])) > 1 or seen[0].tokens > 0

    within(_STUCK_AFTER_S, is_decided)
    if not seen[-1].tokens:
        yield Finding(PAGES, Result.PASS, "No page was in use after the drill.")
    elif has_traffic():
        yield Finding(PAGES, Result.NOT_RUN, "Other requests were using the pool, which hides the drill's pages.")
    else:
        detail = f"The worker is idle, and the pages of {seen[-1].tokens:,} tokens are still in use."
        yield Finding(PAGES, Result.FINDING, detail, "Look at sglang_guard_held_pages, and at the worker's log.")


def _in_time(answer: Answer) -> Answer:
    """A request that must be computed waits behind real traffic, so its delay is no finding."""
    if answer.status is None:
        raise Unanswered("Decode gave no reply in time.", "On a busy fleet, raise --timeout.")
    return answer


def _refusal(check: str, what: str, leg: Leg, answer: Answer, watch: Watch, status: int, *reasons: str) -> Finding:
    """The worker must have refused with this status, and counted each of these reasons."""
    data = {"status": answer.status, "expected_status": status, "reasons": reasons}
    if answer.served:
        return Finding(check, Result.FINDING, f"{what} was served.", _BROKEN, data=data, leak=True)
    if answer.status != status:
        return Finding(check, Result.FINDING, f"{what} got {answer}, and should get {status}.", _BROKEN, data=data)
    if uncounted := [reason for reason in reasons if not watch.rose(metrics.DRILL_REFUSALS.name, reason)]:
        detail = f"{what} got {answer}, but the guard counted no {_listed(uncounted)}."
        return Finding(check, Result.FINDING, detail, _BROKEN, data=data)
    counted = f", counted as {_listed(reasons)}" if reasons else ""
    return Finding(check, Result.PASS, f"{what} got {answer}{counted}.", data=data)


def _listed(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if words[1:] else words[0]
