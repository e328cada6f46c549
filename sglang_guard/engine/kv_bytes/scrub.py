"""Scrub: decode zeroes a request's pages, so that whatever prefill fails to write holds nothing of another tenant."""

from __future__ import annotations

import time
from collections.abc import Sequence

from sglang_guard import events
from sglang_guard.engine.boot.patching import StartupRefused, on_error
from sglang_guard.engine.compat.protocols import Scheduler
from sglang_guard.engine.kv_bytes.registered import Registered
from sglang_guard.engine.records import Part
from sglang_guard.kv.pool import Kernel, Unsupported


class Scrub:
    def __init__(self, scheduler: Scheduler) -> None:
        try:
            self._buffers = Registered(scheduler, Kernel.SCRUB)
        except Unsupported as reason:
            raise StartupRefused(f"--guard-scrub cannot be used with {reason}.") from None

    @on_error("scrub a request's pages", False)
    def clear(self, parts: Sequence[Part]) -> bool:
        began = time.perf_counter()
        self._buffers.scrub(parts)
        events.time_step("scrub", began)
        return True
