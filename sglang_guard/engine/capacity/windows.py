"""Requests that would wait for ever for room in a sliding window's pool, with every later request behind them.

The pool check covers what depends only on a prompt's length. This covers what depends on the request's other fields,
and on where its chunks end.
"""

from __future__ import annotations

from typing import Any

from sglang_guard.engine import compat
from sglang_guard.engine.compat import windows
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.objection import Objection
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.refusal import Cause


def objection(rank: Rank, size: int, req: Any) -> Objection | None:
    """Why a window pool of this size would not admit the request even when it is empty."""
    scheduler: Any = rank.scheduler
    length = len(req.origin_input_ids)
    if rank.role is Role.DECODE:
        most = windows.most_new_tokens(scheduler, size, length)
        if most is not None and req.sampling_params.max_new_tokens > most:
            message = f"Requested token count exceeds the sliding window's pool. Ask for at most {most} new tokens."
            return Objection(Cause.TOO_LONG, message)
    elif windows.needs_a_whole_chunk(scheduler, req):
        limit = size - rank.limits.page_size
        if min(length, scheduler.chunked_prefill_size or length) > limit:
            return Objection(Cause.TOO_LONG, compat.length_error(length, limit))
    return None


class StalledChunks:
    """A prefix cache lets go of what has left the window after each chunk. Without one, the next chunk does that, and
    for a request that stays out of the cache nothing does."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._given_up: object = None  # a request for which making room has failed; the scheduler asks in every loop

    @hook(f"{compat.SCHEDULER}:PrefillAdder.add_chunked_req", called_in=compat.SCHEDULER)
    def add_chunked_req(self, original: Function, adder: Any, req: Any, *args: Any, **kwargs: Any) -> object:
        """Serve a prompt that has filled a sliding window's pool. SGLang frees its slots only with its next chunk."""
        unfinished = original(adder, req, *args, **kwargs)
        is_uncached = self._scheduler.tree_cache.disable or req.skip_radix_cache_insert
        if is_uncached and req not in adder.can_run_list and req is not self._given_up and not self._make_room(req):
            self._given_up = req
        return unfinished

    @on_error("free the slots before a prompt's window", False)
    def _make_room(self, req: object) -> bool:
        if not windows.is_being_computed(req):  # a running chunk still reads them
            windows.free_before_window(self._scheduler, req)
        return True
