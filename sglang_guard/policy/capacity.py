"""What a KV pool can really admit, against the context that the server promises."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

_MEMORY = "(raise --mem-fraction-static if memory limits the pool)"


class Role(str, enum.Enum):
    PREFILL = "prefill"
    DECODE = "decode"
    ORDINARY = "ordinary"  # does both, and has no hand-off


@dataclass(frozen=True)
class Window:
    """The second pool of a model whose sliding-window layers have their own, if that rules out some prompts."""

    pool: int
    limit: int  # the longest prompt that it admits
    needed: int  # a size, in whole pages, that admits the context
    full_pool: int  # the other layers' pool
    ratio: float | None  # --swa-full-tokens-ratio, if that is what sizes it


@dataclass(frozen=True)
class Limits:
    """One rank's sizes, in tokens."""

    role: Role
    pool: int
    context: int
    page_size: int
    reserved: int  # what decode sets aside for each request
    engine_limit: int  # the longest prompt that SGLang's own length check passes
    window: Window | None = None

    @cached_property
    def queue_limit(self) -> int:
        """The longest prompt that can leave the queue. SGLang lets a longer one block it for ever."""
        limit = max(0, self.pool - self._headroom) // self.page_size * self.page_size
        return limit if self.window is None else min(limit, self.window.limit)

    @property
    def _headroom(self) -> int:
        # The scheduler admits a prompt if it, one page, one new token and one spare stay below the pool.
        return self.reserved if self.role == Role.DECODE else self.page_size + 3

    @cached_property
    def input_limit(self) -> int:
        """The longest prompt that is served. SGLang's own limit is 7 below the pool or context, or 6 from 1.0.1."""
        return min(self.engine_limit, self.queue_limit)

    @property
    def capacity(self) -> int:
        """The longest request that the empty pool can admit. With two pools, the one that admits less decides."""
        if self.role == Role.DECODE or self.queue_limit < self.engine_limit:
            return self.queue_limit
        return self.pool

    @property
    def short(self) -> bool:
        """Whether the server promises a longer context than its pool can admit."""
        return self.capacity < self.context

    @property
    def pool_needed(self) -> int:
        """A pool, in whole pages, that is not short."""
        return self.whole_pages(self.context) + self.whole_pages(self._headroom)

    def whole_pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size) * self.page_size


def tightest(ranks: Iterable[Limits]) -> Limits:
    """A request must fit on every rank, so the one with the least room decides for the worker."""
    return min(ranks, key=lambda limits: (limits.capacity, limits.input_limit))


def explain_shortfall(limits: Limits) -> str:
    """The pool, the context, the prompts at risk and the flags that fix it."""
    pool = f"{limits.pool} tokens"
    if limits.window is not None:
        pool = f"{limits.window.full_pool} tokens, and {limits.window.pool} for the sliding window"
    if limits.capacity != limits.pool:
        reserved = f" and {limits.reserved} reserved decode tokens" if limits.reserved else ""
        pool += f"; with pages of {limits.page_size}{reserved} it admits {limits.capacity}"
    return "\n".join(
        [
            f"the KV pool of this {Role(limits.role).value} worker is smaller than its context.",
            f"  pool:     {pool}",
            f"  context:  {limits.context} tokens",
            f"  at risk:  prompts of {limits.input_limit + 1} to {limits.context} tokens",
            "  fix:      " + "\n        or  ".join(_fixes(limits)),
        ]
    )


def _fixes(limits: Limits) -> Iterator[str]:
    """The changes of flags that would end the shortfall. Each is enough by itself."""
    if limits.window is None:
        yield f"--max-total-tokens {limits.pool_needed} or more {_MEMORY}"
    else:
        yield from _larger_windows(limits, limits.window)
    if limits.capacity > 0:
        yield f"--context-length {limits.capacity} or less, on every worker"
    spare = limits.pool - limits.whole_pages(limits.context)
    if limits.window is None and 0 < spare < limits.reserved:
        yield f"--num-reserved-decode-tokens {spare} or less"


def _larger_windows(limits: Limits, window: Window) -> Iterator[str]:
    """The flags that enlarge the window's pool. SGLang multiplies the full pool by the ratio, and rounds down."""
    full = replace(limits, pool=window.full_pool, window=None)
    total = max(full.pool_needed if full.short else full.pool, window.needed)
    if window.ratio is not None:
        enough = limits.whole_pages(math.ceil(window.needed / window.ratio))
        enough += limits.page_size if int(enough * window.ratio) < window.needed else 0
        yield f"--max-total-tokens {max(total, enough)} or more {_MEMORY}"
    ratio = next(step / 1000 for step in range(1, 1001) if int(total * (step / 1000)) >= window.needed)
    flags = f"--swa-full-tokens-ratio {ratio} or more, with --max-total-tokens {total}"
    yield f"{flags}{'' if window.ratio else ' and without --max-running-requests'} {_MEMORY}"
