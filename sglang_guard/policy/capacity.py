"""What a KV pool can really admit, against the context that the server promises."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property


class Role(str, enum.Enum):
    PREFILL = "prefill"
    DECODE = "decode"
    ORDINARY = "ordinary"  # does both, and has no hand-off


@dataclass(frozen=True)
class Limits:
    """One rank's sizes, in tokens."""

    role: Role
    pool: int
    context: int
    page_size: int
    reserved: int  # what decode sets aside for each request
    engine_limit: int  # the longest prompt that SGLang's own length check passes

    @cached_property
    def queue_limit(self) -> int:
        """The longest prompt that can leave the queue. SGLang lets a longer one block it for ever."""
        return max(0, self.pool - self._headroom) // self.page_size * self.page_size

    @property
    def _headroom(self) -> int:
        # The scheduler admits a prompt if it, one page, one new token and one spare stay below the pool.
        return self.reserved if self.role == Role.DECODE else self.page_size + 3

    @cached_property
    def input_limit(self) -> int:
        """The longest prompt that is served."""
        return min(self.engine_limit, self.queue_limit)

    @property
    def capacity(self) -> int:
        """The longest request that the empty pool can admit."""
        if self.role == Role.DECODE or self.queue_limit < self.engine_limit:
            return self.queue_limit
        return self.pool

    @property
    def short(self) -> bool:
        return self.capacity < self.context

    @property
    def pool_needed(self) -> int:
        """A pool, in whole pages, that is not short."""
        return self._whole_pages(self.context) + self._whole_pages(self._headroom)

    def _whole_pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size) * self.page_size


def tightest(ranks: Iterable[Limits]) -> Limits:
    return min(ranks, key=lambda limits: (limits.capacity, limits.input_limit))


def explain_shortfall(limits: Limits) -> str:
    """The pool, the context, the prompts at risk and the flags that fix it."""
    pool = f"{limits.pool} tokens"
    fixes = [f"--max-total-tokens {limits.pool_needed} or more (raise --mem-fraction-static if memory limits the pool)"]
    if limits.capacity != limits.pool:
        reserved = f" and {limits.reserved} reserved decode tokens" if limits.reserved else ""
        pool += f"; with pages of {limits.page_size}{reserved} it admits {limits.capacity}"
    if limits.capacity > 0:
        fixes.append(f"--context-length {limits.capacity} or less, on every worker")
    if limits.reserved:
        fixes.append("a lower --num-reserved-decode-tokens")
    return "\n".join(
        [
            f"the KV pool of this {Role(limits.role).value} worker is smaller than its context.",
            f"  pool:     {pool}",
            f"  context:  {limits.context} tokens",
            f"  at risk:  prompts of {limits.input_limit + 1} to {limits.context} tokens",
            "  fix:      " + "\n        or  ".join(fixes),
        ]
    )
