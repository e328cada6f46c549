"""Decode's staging buffer, into which prefill writes when the legs differ in tensor-parallel size.

Decode copies from there into its pages whether or not prefill's write arrived, so a lost write would replace marks or
zeros with an earlier request's KV. Each region is therefore filled, with marks or zeros, before it is used again.
"""

from __future__ import annotations

from typing import Any

import torch

from sglang_guard.engine.boot.patching import Function, hook, on_error
from sglang_guard.engine.compat import handoff
from sglang_guard.engine.compat.protocols import Scheduler


class Staging:
    def __init__(self, scheduler: Scheduler, allocator: Any, word: int) -> None:
        """`word` is the 8 bytes with which to fill."""
        self._device, self._stream = scheduler.device_module, handoff.own_stream(scheduler)
        self._memory, self._word = allocator.buffer.buffer, word
        self._fill(0, len(self._memory) // 8 * 8)

    @hook(f"{handoff.STAGING}:StagingAllocator.free")
    def free(self, original: Function, allocator: Any, alloc_id: int) -> object:
        """Fill a region of the staging buffer before prefill may write it for another request."""
        self._refill(dict(allocator.allocations), alloc_id)
        return original(allocator, alloc_id)

    @on_error("fill a region of the staging buffer", None)
    def _refill(self, regions: dict[int, tuple[int, int, int]], own: int) -> None:
        """SGLang promises a region while an earlier request still has it. Until then, nothing was written for `own`."""
        if own in regions:
            start, size, _ = regions[own]
            earlier = (region for number, region in regions.items() if number < own)
            if not any(start < other + length and other < start + size for other, length, _ in earlier):
                self._fill(start, size)

    def _fill(self, start: int, size: int) -> None:
        with self._device.stream(self._stream):
            words = self._memory[start : start + size].view(torch.int64).fill_(self._word)
            words[:1].cpu()  # waits for the fill, since a peer follows no stream
