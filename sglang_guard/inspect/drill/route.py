"""One request's way through a fleet, addressed as a router would: a prefill and a decode, or an ordinary server."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from sglang_guard import drill_rooms
from sglang_guard.inspect.drill.leg import Answer, Leg
from sglang_guard.inspect.status import State


@dataclass(frozen=True)
class Route:
    first: Leg  # reads the prompt
    last: Leg  # answers. On an ordinary server the two are one.

    @property
    def legs(self) -> list[Leg]:
        return list(dict.fromkeys((self.first, self.last)))

    @property
    def name(self) -> str:
        return " to ".join(leg.name for leg in self.legs)

    @property
    def limit(self) -> int:
        return min(leg.status.input_limit_tokens for leg in self.legs)

    @property
    def several_pages(self) -> int:
        """A short prompt that still has whole pages to lose, or to find in a cache."""
        return min(max(3 * self.first.worker.number("page_size"), 48) + 1, self.limit)

    def has(self, protection: str) -> bool:
        """Whether the last leg has it in effect with this first one."""
        return self.last.status.beside([self.first.status]).state(protection) is State.ACTIVE

    def room(self) -> dict[str, object]:
        """The fields that pair a new request's legs, and mark it as a drill's."""
        fields: dict[str, object] = {"bootstrap_room": drill_rooms.fresh(), "rid": drill_rooms.fresh_name()}
        if (prefill := self.first) is self.last:
            return fields
        port = prefill.worker.args.get("disaggregation_bootstrap_port")
        port = prefill.endpoint.port if prefill.status.front_end == "rust" else port
        fields |= {"disagg_prefill_dp_rank": prefill.rank} if prefill.worker.ranks > 1 else {}
        return fields | {"bootstrap_host": prefill.endpoint.host, "bootstrap_port": port}

    async def send(
        self, prompts: list[list[int]], new_tokens: int, room: dict[str, object] | None = None, tenant: str = ""
    ) -> list[Answer]:
        """Each leg's answer. The legs get the same prompt, unless there are two."""
        rest = new_tokens, room or self.room(), tenant or drill_rooms.fresh_name()
        sendings = zip(self.legs, (prompts[0], prompts[-1]), strict=False)
        return await asyncio.gather(*(leg.generate(prompt, *rest) for leg, prompt in sendings))
