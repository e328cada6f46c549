"""A prompt that fills a sliding window's pool between two chunks waits for ever, and every later request behind it."""

from __future__ import annotations

from typing import Any

from sglang_guard.engine import compat
from sglang_guard.engine.compat import windows
from sglang_guard.engine.compat.protocols import Req, Scheduler
from sglang_guard.engine.hooks.patching import Function, hook, on_error


class StalledChunks:
    """Frees the slots that have left a stalled prompt's window.

    A prefix cache frees them after each chunk. Without a cache, only the next chunk does, and for a request that stays
    out of the cache nothing does.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._given_up: object = None  # a request for which making room has failed; the scheduler asks in every loop

    @hook(f"{compat.SCHEDULER}:PrefillAdder.add_chunked_req", called_in=compat.SCHEDULER)
    def add_chunked_req(self, original: Function, adder: Any, req: Req, *args: object, **kwargs: object) -> object:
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
