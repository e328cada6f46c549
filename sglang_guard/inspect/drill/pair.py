"""A prefill and a decode, addressed as a router addresses them."""

from __future__ import annotations

import random
import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from sglang_guard import drill_rooms
from sglang_guard.inspect.drill.leg import Answer, Leg
from sglang_guard.inspect.status import State

_WORDS = range(1000, 5000)  # ordinary tokens in any vocabulary


def made_up_prompt(length: int) -> list[int]:
    return random.choices(_WORDS, k=length)


def made_up_tenant() -> str:
    return f"sglang-guard-drill-{secrets.token_hex(8)}"


@dataclass(frozen=True)
class Pair:
    prefill: Leg
    decode: Leg

    @property
    def name(self) -> str:
        return f"{self.prefill.url} to {self.decode.url}"

    @property
    def legs(self) -> tuple[Leg, Leg]:
        return self.prefill, self.decode

    @property
    def limit(self) -> int:
        return min(leg.status.input_limit_tokens for leg in self.legs)

    @property
    def several_pages(self) -> int:
        """A short prompt that still has whole pages to lose, or to find in a cache."""
        return min(max(3 * self.prefill.number("page_size"), 48) + 1, self.limit)

    def has(self, protection: str) -> bool:
        """Whether decode has it in effect with this prefill."""
        return self.decode.status.beside([self.prefill.status]).state(protection) is State.ACTIVE

    def room(self, number: int | None = None) -> dict[str, object]:
        return {
            "bootstrap_host": self.prefill.server.endpoint.host,
            "bootstrap_port": self.prefill.server.info.get("disaggregation_bootstrap_port"),
            "bootstrap_room": number or drill_rooms.fresh(),
        }

    def hand_off(
        self, computed: list[int], reserved: list[int], new_tokens: int, room: int | None = None, tenant: str = ""
    ) -> tuple[Answer, Answer]:
        """Prefill's answer to the first prompt, and decode's to the second."""
        rest = new_tokens, self.room(room), tenant or made_up_tenant()
        with ThreadPoolExecutor(1) as pool:
            of_prefill = pool.submit(self.prefill.generate, computed, *rest)
            of_decode = self.decode.generate(reserved, *rest)
            return of_prefill.result(), of_decode
