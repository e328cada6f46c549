"""Decode's staging buffer, into which prefill writes when the legs differ in tensor-parallel size.

Decode copies from there into its pages whether or not prefill's write arrived, so a lost write would replace marks or
zeros with an earlier request's KV. Each region is therefore filled, with marks or zeros, before it is used again.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch

from sglang_guard.engine.compat import handoff
from sglang_guard.engine.compat.protocols import DecodeRequest
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.records import ReceiverRecord, record
from sglang_guard.engine.hooks.stream import DONE, Event, Stream
from sglang_guard.policy.handoff import Marks


class Staging:
    def __init__(self, stream: Stream, allocator: Any, word: int) -> None:
        """`word` is the 8 bytes with which to fill."""
        self._stream, self._allocator, self._word = stream, allocator, word
        self._memory = allocator.buffer.buffer
        self._stale: list[range] = []  # the bytes that an error of ours has left unfilled
        self.filling: collections.deque[tuple[Event, Callable[[], object]]] = collections.deque()
        with stream.at_start_up():
            self._memory[: len(self._memory) // 8 * 8].view(torch.int64).fill_(word)[:1].cpu()

    @hook(f"{handoff.STAGING}:DecodeStagingHandler._free_and_send_watermark", called_in=handoff.STAGING)
    def free(self, original: Function, handler: object, alloc_id: int, *args: DecodeRequest) -> None:
        """Fill a region of the staging buffer before prefill may write it for another request."""
        regions = {
            number: range(start, start + size)
            for number, (start, size, _) in self._allocator.allocations.copy().items()
        }
        own = regions.get(alloc_id, range(0))
        event: Event | None = DONE
        if any(_overlap(own, stale) for stale in self._stale) and (receiver := args[0].kv_receiver) is not None:
            record(receiver, ReceiverRecord).handoff.marks = Marks.ERROR
        # SGLang assigns a region while an earlier request still has it. If so, this request has written nothing there.
        if not any(_overlap(own, region) for number, region in regions.items() if number < alloc_id):
            ends = (
                (range(old.start, min(old.stop, own.start)), range(max(old.start, own.stop), old.stop))
                for old in self._stale
            )
            self._stale = [part for parts in ends for part in parts if part]
            if (event := self._fill(own)) is None:
                self._stale.append(own)
        self.filling.append((event or DONE, functools.partial(original, handler, alloc_id, *args)))
        self.release()

    def release(self) -> None:
        """Give back the regions whose filling has ended. Prefill's writes wait for no stream of ours."""
        while self.filling and self.filling[0][0].query():
            self.filling.popleft()[1]()

    @on_error("fill a region of the staging buffer", None)
    def _fill(self, region: range) -> Event | None:
        with self._stream.current():
            self._memory[region.start : region.stop].view(torch.int64).fill_(self._word)
        return self._stream.event()


def _overlap(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)
