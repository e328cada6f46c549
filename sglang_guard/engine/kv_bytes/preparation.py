"""Decode scrubs and marks all that it reserves in one step together, and then gives prefill their addresses."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang_guard.engine import compat
from sglang_guard.engine.boot.patching import Function, hook
from sglang_guard.engine.compat import handoff
from sglang_guard.engine.compat.protocols import Receiver
from sglang_guard.engine.records import ReceiverRecord, record
from sglang_guard.policy.handoff import Finding, Marks
from sglang_guard.policy.receipt import Verdict

if TYPE_CHECKING:
    from sglang_guard.engine.kv_bytes.scrub import Scrub
    from sglang_guard.engine.kv_bytes.write_check import WriteCheck


class Preparation:
    def __init__(self, scrub: Scrub | None, write_check: WriteCheck | None) -> None:
        self._scrub, self._write_check = scrub, write_check
        self._waiting: list[tuple[Receiver, Callable[[], object]]] = []
        self._collecting = False

    @hook(
        f"{compat.DECODE}:DecodePreallocQueue.pop_preallocated",
        f"{compat.DECODE}:DecodePreallocQueue.move_preallocated",
        f"{compat.DECODE}:DecodeTransferQueue.publish_pending_metadata",
        optional=True,
    )
    def collect(self, original: Function, queue: Any, *args: Any, **kwargs: Any) -> object:
        """Scrub and mark all that one step reserves in one launch. The first target is replaced in 1.0.1."""
        # A page move for a later request of the step would wait for a transfer whose addresses are still kept back.
        self._collecting = not handoff.moves_pages(queue.scheduler)
        try:
            return original(queue, *args, **kwargs)
        finally:
            self._collecting = False
            self._finish()

    def before(self, send_addresses: Callable[[], object], receiver: Receiver) -> None:
        self._waiting.append((receiver, send_addresses))
        if not self._collecting:
            self._finish()

    def _finish(self) -> None:
        if not self._waiting:
            return
        batch, self._waiting = self._waiting, []
        records = [record(receiver, ReceiverRecord) for receiver, _ in batch]
        if self._scrub is not None and not self._scrub.clear([known.reserved for known in records if known.reserved]):
            for known in records:
                known.handoff.finding = Finding(Verdict.SCRUB_ERROR)
        written = [receiver for receiver, _ in batch if type(receiver).__module__ != compat.FAKE]
        if self._write_check is not None and not self._write_check.mark(written):
            for receiver in written:
                record(receiver, ReceiverRecord).handoff.marks = Marks.ERROR
        for _, send_addresses in batch:
            send_addresses()
