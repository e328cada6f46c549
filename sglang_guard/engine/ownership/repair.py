"""After a finding, neither the prefix cache nor the free lists can be trusted. This mends both, with no pause.

To evict only the wrong node would free slots that somebody else owns. So everything that is not in use is evicted, and
each free list then loses its duplicates and the pages that a request still holds. That is repeated between steps until
no page has two owners. Pages that are lost meanwhile come back with a flush, when the worker is next idle.
"""

from __future__ import annotations

import collections
import time
from collections.abc import Callable
from typing import Any

import torch

from sglang_guard import events, metrics
from sglang_guard.engine import compat
from sglang_guard.engine.compat import cache, local_copies, slots
from sglang_guard.engine.compat.protocols import Tensor
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.events import logger
from sglang_guard.kv.ledger import Ledger

MAX_REPAIRS, WITHIN_S = 20, 600.0


class Repair:
    def __init__(self, rank: Rank, ledger: Ledger, report: Callable[[int, bool], None]) -> None:
        """`report` gets the number of repairs, and whether they are past their bound."""
        self._rank, self._book, self._report = rank, ledger.book, report
        self.is_under_way = self.is_past_bound = self._needs_flush = False
        self._began: collections.deque[float] = collections.deque(maxlen=MAX_REPAIRS)
        self._count = 0
        self._copies: set[object] = set()  # HiCache's copies that were under way at a finding, and still are

    def begin(self) -> None:
        """Begin a repair, unless there have been too many. Every rank calls this in the same step."""
        scheduler, now = self._rank.scheduler, time.monotonic()
        self._copies |= slots.copies_under_way(scheduler)
        if self.is_under_way or self.is_past_bound:
            return
        is_too_soon = len(self._began) == MAX_REPAIRS and now - self._began[0] < WITHIN_S
        self.is_past_bound = bool(local_copies.largest(scheduler, [is_too_soon])[0])  # the ranks' clocks differ
        if not self.is_past_bound:
            self._began.append(now)
            self.is_under_way, self._needs_flush, self._count = True, True, self._count + 1
        if self._rank.speaks and self.is_past_bound:
            logger.error("sglang-guard: unhealthy, after %d repairs in %d s. Restart it.", MAX_REPAIRS, WITHIN_S)
            events.show(metrics.OWNERSHIP_UNHEALTHY, 1)
        elif self._rank.speaks:
            events.count(metrics.OWNERSHIP_REPAIRS)
        self._report(self._count, self.is_past_bound)

    def go_on(self, is_awaited: bool) -> None:
        """Do one round of the repair. `is_awaited` says that a struck request still holds slots."""
        scheduler = self._rank.scheduler
        self._copies &= slots.copies_under_way(scheduler)
        is_shared = self._sweep()
        pools = [pool for pool in slots.allocators(scheduler) if pool is not None]
        # A fault on one rank leaves it fewer free pages, and ranks that admit different requests would hang.
        found = [is_awaited or is_shared or bool(self._copies), *(-len(_free(pool)) for pool in pools)]
        is_unfinished, *shortest = local_copies.largest(scheduler, found)
        for pool, length in zip(pools, shortest, strict=True):
            _set_free(pool, _free(pool)[:-length])
        self.is_under_way = bool(is_unfinished)

    @hook(f"{compat.SCHEDULER}:Scheduler.on_idle", called_in=compat.SCHEDULER)
    def on_idle(self, original: Function, scheduler: Any) -> object:
        """After a repair, flush the cache to get lost pages back. SGLang's idle check would end the worker."""
        if self._needs_flush and not local_copies.largest(scheduler, [not scheduler.is_fully_idle()])[0]:
            self._needs_flush = not scheduler.flush_cache(empty_cache=False)
        return original(scheduler)

    @hook(f"{cache.UNIFIED}:UnifiedRadixCache.write_backup_storage")
    @hook(f"{local_copies.HIRADIX}:HiRadixCache.write_backup_storage", optional=True)
    def write_backup_storage(self, original: Function, *args: object, **kwargs: object) -> None:
        """Write nothing to storage during a repair. Storage keeps no tags, so a wrong page there would stay unseen."""
        if not (self.is_under_way or self.is_past_bound):
            original(*args, **kwargs)

    @on_error("repair the cache and the free lists", False)
    def _sweep(self) -> bool:
        """Evict what is unused, and clean the free lists. Returns whether a page still has two owners."""
        scheduler, table = self._rank.scheduler, self._book.table
        slots.evict_all(scheduler)
        (full, window, states), holdings = slots.allocators(scheduler), slots.holdings(scheduler, self._rank.requests)
        shared = _joined([table[each.row, : each.shared : full.page_size] for each in holdings], table).unique()
        own = _joined([table[each.row, each.shared : each.length : full.page_size] for each in holdings], table)
        held = torch.cat([shared, own]).clamp(0, full.size + full.page_size - 1)
        pages = [(full, held // full.page_size)]
        pages += [] if window is None else [(window, self._book.to_window[held] // full.page_size)]
        pages += [] if states is None else [(states, _joined([each.state for each in holdings], table))]
        for pool, taken in pages:
            free = _free(pool).unique()
            _set_free(pool, free[~torch.isin(free, taken) & (free > 0)])
        return any(len(taken[taken > 0].unique()) < len(taken[taken > 0]) for _, taken in pages)


def _joined(parts: list[Tensor | None], like: Tensor) -> Tensor:
    return torch.cat([like.new_zeros(0).long(), *(part.reshape(-1).long() for part in parts if part is not None)])


def _free(pool: object) -> Tensor:
    getattr(pool, "merge_and_sort_free", lambda: None)()
    return getattr(pool, slots.FREE_LISTS[type(pool).__name__])


def _set_free(pool: object, free: Tensor) -> None:
    setattr(pool, slots.FREE_LISTS[type(pool).__name__], free)
