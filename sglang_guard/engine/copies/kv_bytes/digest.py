"""The KV digest: prefill digests the bytes that it sends, and decode compares that with the bytes that it holds.

It finds bytes that arrived but are wrong or misplaced. It cannot show that prefill's own KV was right. It travels in
the receipt, and so in other cells than SGLang's --disaggregation-enable-kv-checksum; the two have not run together.
"""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy

from sglang_guard import events
from sglang_guard.engine.compat import handoff, transfer
from sglang_guard.engine.compat.protocols import Sender
from sglang_guard.engine.copies.kv_bytes.coverage import require_sound
from sglang_guard.engine.copies.kv_bytes.looks import Looks
from sglang_guard.engine.hooks.patching import on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.records import Part, ReceiverRecord, SenderRecord
from sglang_guard.engine.hooks.stream import Stream
from sglang_guard.events import logger
from sglang_guard.kv.layout import Later
from sglang_guard.kv.pool import Kernel, PageNumbers, Pool, Unsupported
from sglang_guard.policy import receipt
from sglang_guard.policy.handoff import Judge
from sglang_guard.policy.protections import by_mode, unavailable


class Digest:
    def __init__(self, rank: Rank, stream: Stream) -> None:
        self._stream, self._looks = stream, Looks(stream, self._of_reserved)
        self._lock = threading.Lock()  # prefill has several transfer threads
        self.layout, self.layout_name = receipt.UNSUPPORTED_LAYOUT, None
        scheduler, self._manager = rank.scheduler, transfer.manager(rank.scheduler)
        args = self._manager.kv_args
        try:
            if reason := handoff.why_not_whole(scheduler) or transfer.why_not_in_place(scheduler):
                raise Unsupported(reason)
            self._pages = Pool(scheduler.device, args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens)
            tables = zip(args.state_data_ptrs, args.state_data_lens, args.state_item_lens, strict=True)
            self._states = [Pool(scheduler.device, *table) for table in tables]
        except Unsupported as why:
            self.state = unavailable(f"The digest cannot apply with {why}.")
            logger.warning("sglang-guard: --guard-kv-digest cannot apply with %s; hand-offs count as unsupported.", why)
            return
        require_sound([self._pages, *self._states], [Kernel.DIGEST], stream)
        # With replicated KV, any two tensor-parallel sizes hold the same bytes.
        self._tp_size = None if handoff.is_replicated(scheduler) else self._manager.attn_tp_size
        windows = [tail for tail in getattr(args, "state_window_tails", ()) if tail]  # the legs' may differ in length
        shape = [self._tp_size, args.page_size, args.kv_item_lens, args.state_item_lens, windows]
        self.layout = receipt.short_hash(json.dumps(shape, default=int).encode())
        self.layout_name = f"{self.layout:08x}"
        self.state = by_mode(rank.settings, "kv_digest", "Decode compares a digest of the KV bytes with prefill's.")

    @on_error("digest a chunk", None)
    def add_chunk(
        self, sender: Sender, sent: SenderRecord, part: Part, indices_event: object, amend: Callable[[], None] | None
    ) -> None:
        """Add a chunk to `sent.digest` before it is sent: later, prefill's cache may swap the pages for identical ones.

        If the device has yet to finish the chunk, the transfer thread does this in place of its own wait, where the
        release allows (from 1.0.1). The receipt has been written by then, so the last chunk comes with `amend`.
        """
        if sent.layout is None:
            is_wasted = self.layout != receipt.UNSUPPORTED_LAYOUT and not self._can_be_compared(sender)
            sent.layout = receipt.NOT_TAKEN if is_wasted else self.layout
        if sent.layout in (receipt.UNSUPPORTED_LAYOUT, receipt.NOT_TAKEN):
            return
        awaited = handoff.source_events(sender, indices_event)
        sent.deferred = sent.deferred or (bool(awaited) and hasattr(sender, handoff.NEXT_EVENT))
        if sent.deferred:
            step = SimpleNamespace(synchronize=lambda: self._add(sent, part, awaited, amend))
            setattr(sender, handoff.NEXT_EVENT, step)
        else:
            self._add(sent, part, awaited, None)

    def _can_be_compared(self, sender: Sender) -> bool:
        """Whether any decode rank could have the same layout. Prefill cannot see whether decode has the digest on."""
        readers, buffers = self._readers(sender), len(self._manager.kv_args.kv_data_ptrs)
        return readers is None or any(
            (reader.kv_buffers, reader.dcp_size) == (buffers, 1) and self._tp_size in (None, reader.tp_size)
            for reader in readers
        )

    @on_error("find a hand-off's decode ranks", None)
    def _readers(self, sender: Sender) -> list[handoff.Decode] | None:
        if getattr(self._manager, "is_dummy_cp_rank", False):
            return []
        # Another back end, or a room whose addresses are not there yet, says nothing of its readers.
        infos = transfer.can_fence(sender) and getattr(self._manager, "transfer_infos", {}).get(sender.bootstrap_room)
        return handoff.readers(sender) if infos else None

    def _add(self, sent: SenderRecord, part: Part, awaited: list[Any], amend: Callable[[], None] | None) -> None:
        for event in awaited:
            event.synchronize()
        sent.digest += self._of_chunk(part)
        if amend is not None:
            amend()

    @on_error("digest a chunk", 1)
    def _of_chunk(self, part: Part) -> int:
        with self._lock, self._stream.current():
            digests = self._queue([part])
            self._pages.wait()
        return digests()[0]

    def compare(self, judge: Judge, arrived: Sequence[ReceiverRecord]) -> None:
        """Decode digests all the hand-offs that finish in one step together."""
        for incoming, digest in self._looks.advance(judge, arrived):
            judge.bytes_digested(incoming.handoff, digest)

    def _of_reserved(self, due: Sequence[ReceiverRecord]) -> Later[list[int]]:
        return self._queue([incoming.reserved or Part((), 0, None) for incoming in due])

    def _queue(self, parts: Sequence[Part]) -> Later[list[int]]:
        """Queue the digest of each part. The digests of a hand-off's chunks add up to that of the whole."""
        began = time.perf_counter()
        queued = [self._pages.queue_digest([(numpy.asarray(part.pages), part.first) for part in parts])]
        for i, (pool, kind) in enumerate(zip(self._states, self._manager.kv_args.state_types, strict=True)):
            queued.append(pool.queue_digest([(_own_slots(part, i, kind.value != "mamba"), 0) for part in parts]))
        events.time_step("kv_digest", began)
        return lambda: [
            sum((2 * i + 1) * digest for i, digest in enumerate(of_one))
            for of_one in zip(*(read() for read in queued), strict=True)
        ]


def _own_slots(part: Part, state: int, paged: bool) -> PageNumbers:
    """A state's indices. Some releases list a paged state from the prompt's start: a shared prefix is left out."""
    indices = part.states[state] if part.states and state < len(part.states) else None
    flat = numpy.asarray(() if indices is None else indices, dtype="int64").ravel()
    return flat[max(0, len(flat) - part.first - len(part.pages)) :] if paged else flat
