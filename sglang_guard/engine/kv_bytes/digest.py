"""The KV digest: prefill digests the bytes that it sends, and decode compares that with the bytes that it holds."""

from __future__ import annotations

import time
from collections.abc import Sequence

from sglang_guard import events
from sglang_guard.engine.boot.patching import on_error
from sglang_guard.engine.compat import transfer
from sglang_guard.engine.compat.protocols import Sender
from sglang_guard.engine.kv_bytes.registered import Registered
from sglang_guard.engine.rank import Rank
from sglang_guard.engine.records import Part, ReceiverRecord
from sglang_guard.events import logger
from sglang_guard.kv.pool import Kernel, Unsupported
from sglang_guard.policy import receipt
from sglang_guard.policy.handoff import Judge
from sglang_guard.policy.protections import by_mode, unavailable


class Digest:
    def __init__(self, rank: Rank) -> None:
        self._buffers: Registered | None = None
        self.layout, self.layout_name = receipt.UNSUPPORTED_LAYOUT, None
        try:
            if reason := transfer.why_not_whole(rank.scheduler):
                raise Unsupported(reason)
            self._buffers = Registered(rank.scheduler, Kernel.DIGEST)
            self.layout, self.layout_name = self._buffers.layout, f"{self._buffers.layout:016x}"
            self.state = by_mode(rank.settings, "digest", "Decode compares a digest of the KV bytes with prefill's.")
        except Unsupported as why:
            self.state = unavailable(f"The digest cannot apply with {why}.")
            logger.warning("sglang-guard: --guard-kv-digest cannot apply with %s; hand-offs count as unsupported.", why)

    @on_error("digest a chunk", 1)
    def of_chunk(self, sender: Sender, part: Part, indices_event: object) -> int:
        """Prefill digests each chunk as it hands it over: later, its cache may swap the pages for identical ones."""
        if self._buffers is None:
            return 0
        transfer.await_source(sender, indices_event)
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
