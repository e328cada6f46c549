"""One data-parallel rank of a worker, as a drill talks to it. Of a reply it keeps the status and counts, never text."""

from __future__ import annotations

import asyncio
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from sglang_guard.inspect.client import Response, TimedOut, at, count
from sglang_guard.inspect.endpoint import Endpoint
from sglang_guard.inspect.findings import Stopped
from sglang_guard.inspect.status import SALT, Status
from sglang_guard.inspect.worker import Worker

_COUNTER_LAG_S = 3.0  # a scheduler may count a request just after its reply has left
_COMMAND_LAG_S = 0.5  # with several tokenizers, a request could overtake a command on its way to the schedulers
_NEEDS_ADMIN = "Start the worker with --guard-drills on and an --admin-api-key, and give the drill that key."


def made_up_prompt(length: int) -> list[int]:
    return random.choices(range(1000, 5000), k=length)  # ordinary tokens in any vocabulary


class Answer(NamedTuple):
    status: int | None  # None if no reply came in time
    tokens: int = 0  # how many it produced, unless it was aborted
    cached: int = 0
    rank: int | None = None  # if the worker says which one answered

    @classmethod
    def of(cls, reply: Response) -> Answer:
        body = reply.json()
        info = at(body, "meta_info") or at(body, 0, "meta_info")  # from gRPC workers, smg lists even one answer
        if at(info, "finish_reason", "type") == "abort":
            return cls(reply.status)
        rank = rank if type(rank := at(info, "dp_rank")) is int else None
        return cls(reply.status, count(at(info, "completion_tokens")), count(at(info, "cached_tokens")), rank)

    @property
    def served(self) -> bool:
        return self.status == 200 and self.tokens > 0

    def __str__(self) -> str:
        if self.status is None:
            return "no reply in time"
        return "200 and no tokens" if self.status == 200 and not self.served else str(self.status)


class Load(NamedTuple):
    tokens: int  # of the pool, less what the prefix cache could give up
    running: int
    awaiting_pages: int


@dataclass(eq=False)
class Leg:
    worker: Worker
    status: Status
    endpoint: Endpoint  # the worker's own
    guard: Endpoint  # where the guard's routes are
    rank: int = 0
    admin_key: str = field(default="", repr=False)
    signing_key: str = field(default="", repr=False)
    has_served: bool = False  # an honest request
    was_in_use: bool = False  # whether its pool held anything before the drill

    @property
    def name(self) -> str:
        return f"{self.worker.name} rank {self.rank}" if self.worker.ranks > 1 else self.worker.name

    @property
    def has_own_route(self) -> bool:
        """Without SGLang's /generate, the guard's status server takes a drill's requests to the front end."""
        return self.status.front_end not in ("grpc", "dynamo")

    @property
    def can_name_tenants(self) -> bool:
        """Whether the drill's tenants can take the way that real ones take. Otherwise a salt stands for each."""
        can_sign = self.signing_key and self.endpoint.gets_keys  # a signed name is a credential
        is_named = self.has_own_route and self.status.tenant_carrier
        return bool(is_named and (can_sign or not self.status.settings.tenant_signing_key_file))

    def why_no_commands(self) -> str:
        if not self.status.settings.drills:
            return "It takes --guard-drills on and an --admin-api-key on the worker."
        if not self.admin_key:
            return "It takes the admin key: give --admin-key-file."
        return "" if self.endpoint.gets_keys else "Only the router named this worker: add --send-key-to-workers."

    async def generate(self, prompt: list[int], new_tokens: int, fields: Mapping[str, object], tenant: str) -> Answer:
        headers, salt = self.status.naming(tenant, self.signing_key) if self.can_name_tenants else ({}, {SALT: tenant})
        sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, **fields, **salt}
        body |= {"routed_dp_rank": self.rank} if self.worker.ranks > 1 else {}
        try:
            if self.has_own_route:
                reply = await self.endpoint.send("/generate", body, headers)
            else:
                reply = await self._as_admin(f"generate?seconds={self.guard.timeout}", body)
        except TimedOut:
            return Answer(None)
        if reply.status == 503:
            raise Stopped(f"{self.name} answered 503.", "Run the drill again when it has less to do.")
        if (answer := Answer.of(reply)).rank not in (None, self.rank):
            raise Stopped(f"A request for {self.name} was answered by rank {answer.rank}.")
        return answer

    async def command(self, path: str) -> None:
        if (status := (await self._as_admin(path, {})).status) != 202:
            raise Stopped(f"{self.name} answered {status} to the drill's command.", _NEEDS_ADMIN)
        await asyncio.sleep(_COMMAND_LAG_S)

    async def _as_admin(self, path: str, body: Any) -> Response:
        reply = await replace(self.guard, key=self.admin_key).send(f"/guard/drill/{path}", body)
        if reply.status in (401, 403, 404):
            raise Stopped(f"{self.name} answered {reply.status} to the admin key.", _NEEDS_ADMIN)
        return reply

    async def load(self) -> Load | None:
        """The sum over the worker's ranks, or None if it does not say."""
        ranks = at(await self.endpoint.get("/v1/loads"), "loads") if self.has_own_route else None
        if not (isinstance(ranks, list) and ranks):
            return None
        paths = ("num_used_tokens",), ("num_running_reqs",), ("disaggregation", "decode_prealloc_queue_reqs")
        return Load(*(sum(count(at(rank, *path)) for rank in ranks) for path in paths))

    async def counters(self) -> Counter[tuple[str, ...]]:
        """The guard's samples, by name and the values of their labels. Empty if the worker has no metrics."""
        page = (await self.guard.fetch("/metrics")).text
        ours = "\n".join(line for line in page.splitlines() if line.startswith("sglang_guard_"))
        found: Counter[tuple[str, ...]] = Counter()
        try:
            for sample in (sample for family in text_string_to_metric_families(ours) for sample in family.samples):
                found[(sample.name, *(value for _, value in sorted(sample.labels.items())))] += int(sample.value)
        except (ValueError, OverflowError):
            raise Stopped(f"The metrics of {self.name} are not in a known format.") from None
        return found

    async def watch(self) -> Watch:
        return Watch(self, await self.counters())


class Watch(NamedTuple):
    """How far a worker's counters have risen since this was made."""

    leg: Leg
    before: Counter[tuple[str, ...]]

    async def rose(self, *series: str, by: int = 1) -> bool:
        if not self.before:
            detail = f"The replies were right, but {self.leg.worker.name} has no counters that show why."
            raise Stopped(detail, "Start the worker with --enable-metrics.")

        async def has_risen() -> bool:
            return (await self.leg.counters())[series] - self.before[series] >= by

        return await within(_COUNTER_LAG_S, has_risen)


async def within(seconds: float, condition: Callable[[], Awaitable[bool]]) -> bool:
    deadline = time.monotonic() + seconds
    while not await condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.3)
    return True
