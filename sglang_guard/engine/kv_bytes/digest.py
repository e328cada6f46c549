"""The KV digest: prefill digests the bytes that it sends, and decode compares that with the bytes that it holds."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any

from sglang_guard import events
from sglang_guard.engine.boot.patching import on_error
from sglang_guard.engine.compat import handoff, transfer
from sglang_guard.engine.compat.protocols import Sender
from sglang_guard.engine.kv_bytes.registered import Registered
from sglang_guard.engine.rank import Rank
from sglang_guard.engine.records import Part, ReceiverRecord, SenderRecord
from sglang_guard.events import logger
from sglang_guard.kv.pool import Kernel, Unsupported
from sglang_guard.policy import receipt
from sglang_guard.policy.handoff import Judge
from sglang_guard.policy.protections import by_mode, unavailable

_TP_SIZES = range(1, 257)


class Digest:
    def __init__(self, rank: Rank) -> None:
        self._buffers: Registered | None = None
        self._lock = threading.Lock()  # prefill has several transfer threads
        self.layout, self.layout_name = receipt.UNSUPPORTED_LAYOUT, None
        self.aliases: Collection[int] = ()
        try:
            if reason := handoff.why_not_whole(rank.scheduler):
                raise Unsupported(reason)
            self._buffers = Registered(rank.scheduler, Kernel.DIGEST)
        except Unsupported as why:
            self.state = unavailable(f"The digest cannot apply with {why}.")
            logger.warning("sglang-guard: --guard-kv-digest cannot apply with %s; hand-offs count as unsupported.", why)
            return
        self._manager = transfer.manager(rank.scheduler)
        # A receipt's layout includes a tensor-parallel size. With replicated KV any size will do. Prefill then names
        # decode's, which a decode of release 0.1 accepts too.
        sizes = _TP_SIZES if handoff.is_replicated(rank.scheduler) else [self._manager.attn_tp_size]
        self._layouts = {size: self._buffers.layout(size) for size in sizes}
        self.layout, self.aliases = self._layouts[sizes[0]], frozenset(self._layouts.values())
        self.layout_name = f"{self.layout:016x}"
        self.state = by_mode(rank.settings, "digest", "Decode compares a digest of the KV bytes with prefill's.")

    @on_error("digest a chunk", None)
    def add_chunk(
        self, sender: Sender, sent: SenderRecord, part: Part, indices_event: object, amend: Callable[[], None] | None
    ) -> None:
        """Add a chunk to `sent.digest` before it is sent: later, prefill's cache may swap the pages for identical ones.

        If the device has yet to finish the chunk, the transfer thread does this in place of its own wait, where the
        release allows. The receipt has been written by then, so the last chunk comes with `amend`.
        """
        if sent.layout is None:
            sent.layout = self.layout if self._buffers is None else self._layout_for(sender)
        if sent.layout in (receipt.UNSUPPORTED_LAYOUT, receipt.NOT_TAKEN):
            return
        awaited = handoff.source_events(sender, indices_event)
        sent.deferred = sent.deferred or (bool(awaited) and hasattr(sender, handoff.NEXT_EVENT))
        if sent.deferred:
            step = SimpleNamespace(synchronize=lambda: self._add(sent, part, awaited, amend))
            setattr(sender, handoff.NEXT_EVENT, step)
        else:
            self._add(sent, part, awaited, None)

    def _layout_for(self, sender: Sender) -> int:
        """The layout under which decode can compare this hand-off, or NOT_TAKEN."""
        readers = self._readers(sender)
        if readers is None:
            return self._layouts[self._manager.attn_tp_size]
        for reader in readers:
            if reader.kv_buffers == len(self._manager.kv_args.kv_data_ptrs) and reader.dcp_size == 1:
                return self._layouts.get(reader.tp_size, receipt.NOT_TAKEN)
        return receipt.NOT_TAKEN

    @on_error("find a hand-off's decode ranks", None)
    def _readers(self, sender: Sender) -> list[handoff.Decode] | None:
        if getattr(self._manager, "is_dummy_cp_rank", False):
            return []
        # Another back end, or a room whose addresses are not there yet, says nothing of its readers.
        known = transfer.can_fence(sender) and getattr(self._manager, "transfer_infos", {}).get(sender.bootstrap_room)
        return handoff.readers(sender) if known else None

    def _add(self, sent: SenderRecord, part: Part, awaited: list[Any], amend: Callable[[], None] | None) -> None:
        for event in awaited:
            event.synchronize()
        sent.digest += self._of_chunk(part)
        if amend is not None:
            amend()

    @on_error("digest a chunk", 1)
    def _of_chunk(self, part: Part) -> int:
        with self._lock:
            return self._timed([part])[0]

    def compare(self, judge: Judge, arrived: Sequence[ReceiverRecord]) -> None:
        """Decode digests all the hand-offs that finish in one step together."""
        if arrived:
            digests = self._of_reserved(arrived) or [None] * len(arrived)
            for known, digest in zip(arrived, digests, strict=True):
                judge.bytes_digested(known.handoff, digest)

    @on_error("digest the KV bytes", None)
    def _of_reserved(self, arrived: Sequence[ReceiverRecord]) -> Sequence[int | None]:
        return self._timed([known.reserved or Part((), 0, None) for known in arrived])

    def _timed(self, parts: Sequence[Part]) -> list[int]:
        assert self._buffers is not None
        began = time.perf_counter()
        digests = self._buffers.digests(parts)
        events.time_step("digest", began)
        return digests
