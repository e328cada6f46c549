"""Two of the operator's tenants, through the operator's gateway. An identity that is lost on the way shows here.

Nothing is sent that a sound worker would refuse, except one turn in another's session and the claims to be a third.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sglang_guard import drill_rooms
from sglang_guard.inspect.client import Response, at
from sglang_guard.inspect.drill.leg import Answer, made_up_prompt
from sglang_guard.inspect.endpoint import Endpoint
from sglang_guard.inspect.findings import Finding, Result, Stopped, as_leak
from sglang_guard.inspect.probe import replies
from sglang_guard.inspect.probe.identities import Identity
from sglang_guard.inspect.probe.prompts import Prompt
from sglang_guard.inspect.status import SALT, TENANT_HEADER

_ABORTABLE_TOKENS = 200
_FRAME_TOKENS = 64  # of a chat template and a question
_NAME_THEM = (
    "Unless both are one tenant, have the gateway pass each tenant's key on, or set the header or the cache_salt that "
    "your workers read. The router must forward that too."
)
_OWN_CLAIMS = "Have the gateway drop or replace what a client sends there, or sign the tenants' names."
Outcome = tuple[Result, str] | tuple[Result, str, str]


@dataclass
class Gateway:
    endpoint: Endpoint
    identities: Sequence[Identity]  # the owner's, and the other's
    model: str
    limit: int  # the longest prompt that every worker takes
    caches: int  # how many the router can choose from
    carriers: Sequence[str]  # the headers by which the workers know tenants
    shows_hits: bool = False

    @property
    def prompt_words(self) -> int:
        return min(self.limit // 3, 512)

    def cost(self, check: str) -> list[int]:
        """The most prompts that a check sends, with about their lengths."""
        rounds = {"gateway cache": 1, "gateway conflict": len({*self.carriers}) + 3}.get(check)
        return [self.prompt_words + _FRAME_TOKENS] * rounds * (2 * self.caches + 1) if rounds else [_FRAME_TOKENS] * 2

    async def send(self, who: int, path: str, body: Any = None, claims: Mapping[str, str] = {}) -> Response:
        return await self.endpoint.send(path, body, {**claims, **self.identities[who]})

    async def chat(self, who: int, prompt: Prompt, claims: Mapping[str, str] = {}, **fields: object) -> Response:
        body = {"model": self.model, "messages": [{"role": "user", "content": prompt.text}], "max_tokens": 2, **fields}
        return await self.send(who, "/v1/chat/completions", body, claims)

    async def hits(self, claims: Mapping[str, str] = {}, **fields: object) -> tuple[bool, bool] | None:
        """Whether the owner hits its own prefix, and whether the other then does. None if a request is refused."""
        prompt, seen = Prompt.of(self.prompt_words), []
        for who in [0] * 2 * self.caches + [1]:  # so that whichever cache the other meets has the prefix
            reply = await self.chat(who, prompt.sibling(), claims, **fields)
            seen.append(parsed := replies.parse(reply.status, reply.text, reply.seconds))
            if parsed.refused and (claims or fields):
                return None
            if not parsed.answered:
                raise Stopped(f"A chat got {parsed.summary}.", "Check the gateway's URL, --model and both identities.")
        # A template or a public prefix is cached for everybody, so a hit is half of the filler too.
        hit = [reply.cached_tokens > seen[0].cached_tokens + self.prompt_words / 2 for reply in seen]
        return any(hit[:-1]), hit[-1]


async def cache(gateway: Gateway) -> Outcome:
    if not gateway.caches:
        return Result.NOT_RUN, "The prefix cache is off."
    own, foreign = await gateway.hits() or (False, False)
    gateway.shows_hits = own and not foreign
    if foreign:
        return Result.FINDING, "The second identity found the first one's prompt in the cache.", _NAME_THEM
    if own:
        return Result.PASS, "The first identity found its own prompt in the cache, and the second did not."
    remedy = "Start the workers with --enable-cache-report, or let sglang-guard probe judge by the timing."
    return Result.INCONCLUSIVE, "No reply reported a hit, not even on an identity's own prompt.", remedy


async def conflict(gateway: Gateway) -> Outcome:
    """Both identities also claim to be a third. If a client's claim outranks the gateway's word, they share a cache."""
    if not gateway.shows_hits:
        return Result.NOT_RUN, "It takes a cache that keeps the two apart, and reports its hits."
    name, own = drill_rooms.fresh_name(), {name for identity in gateway.identities for name in identity}
    headers = [each for each in dict.fromkeys((*gateway.carriers, TENANT_HEADER, "x-tenant-id")) if each not in own]
    found = {f"the header {header}": await gateway.hits({header: name}) for header in headers}
    found[f"the field {SALT}"] = await gateway.hits(cache_salt=name)
    if won := [claim for claim, hits in found.items() if hits and hits[1]]:
        return Result.FINDING, f"The two shared a cache when both sent one value in {' or '.join(won)}.", _OWN_CLAIMS
    return Result.PASS, f"The two stayed apart, or were refused, with one value in {' or '.join(found)}."


async def responses(gateway: Gateway) -> Outcome:
    body = {"model": gateway.model, "input": Prompt.of(4).text, "max_output_tokens": 16, "store": True}
    name = at((await gateway.send(0, "/v1/responses", body)).json(), "id")

    async def reads(who: int) -> bool:
        statuses = [(await gateway.send(who, f"/v1/responses/{name}")).status for _ in range(gateway.caches + 1)]
        return 200 in statuses

    if not (isinstance(name, str) and name.replace("-", "_").isidentifier() and await reads(0)):
        return Result.NOT_RUN, "No response can be stored and read back through this gateway."
    if await reads(1):
        return Result.FINDING, "The second identity read the first one's stored response.", _NAME_THEM
    return Result.PASS, "The first identity read its stored response, and the second could not."


async def sessions(gateway: Gateway) -> Outcome:
    session = {"session_id": drill_rooms.fresh_name(), "capacity_of_str_len": 1000}
    if (await gateway.send(0, "/open_session", session)).status != 200:
        return Result.NOT_RUN, "No session can be opened through this gateway."
    turn = {"input_ids": made_up_prompt(8), "sampling_params": {"max_new_tokens": 2, "ignore_eos": True}}
    turn["session_params"] = {"id": session["session_id"]}
    try:
        own, foreign = [Answer.of(await gateway.send(who, "/generate", turn)).served for who in (0, 1)]
    finally:
        await gateway.send(0, "/close_session", {"session_id": session["session_id"]})
    if foreign:
        return Result.FINDING, "The second identity continued the first one's session.", _NAME_THEM
    if not own:
        return Result.NOT_RUN, "No session can be continued through this gateway."
    return Result.PASS, "The first identity continued its session, and the second could not."


async def aborts(gateway: Gateway) -> Outcome:
    """Each abort names one request of the drill's own. The first identity's shows that one can be ended at all."""

    async def survives(*aborters: int) -> bool:
        rid, length = drill_rooms.fresh_name(), min(_ABORTABLE_TOKENS, gateway.limit // 2)
        running = asyncio.create_task(gateway.chat(0, Prompt.of(4), rid=rid, max_tokens=length, ignore_eos=True))
        while not (await asyncio.wait([running], timeout=0.1))[0]:
            for who in aborters:
                await gateway.send(who, "/abort_request", {"rid": rid})
        return at(running.result().json(), "choices", 0, "finish_reason") in ("length", "stop")

    if (await gateway.send(0, "/abort_request", {"rid": drill_rooms.fresh_name()})).status != 200:
        return Result.NOT_RUN, "This gateway passes no abort on."
    if not await survives(1):
        if not await survives():
            raise Stopped("A chat with its own rid and ignore_eos fails, even if nobody aborts it.")
        return Result.FINDING, "The first identity's request ended when the second aborted its id.", _NAME_THEM
    if await survives(0):
        return Result.NOT_RUN, "Not even its owner can abort a request by its id through this gateway."
    return Result.PASS, "The first identity could abort its request, and the second could not."


CHECKS: dict[str, Callable[[Gateway], Awaitable[Outcome]]] = {
    f"gateway {check.__name__}": check for check in (cache, conflict, responses, sessions, aborts)
}


async def check(name: str, gateway: Gateway) -> list[Finding]:
    return [as_leak(Finding(name, *await CHECKS[name](gateway)))]
