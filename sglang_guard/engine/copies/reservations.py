"""Decode's reservations, from when SGLang would give prefill their addresses until it frees their pages.

Prefill gets the addresses only when the pages' last owner has stopped writing, and their marks or zeros are in place.
That work is queued for all reservations of a step together. SGLang polls each receiver in every step, and the addresses
go out at the first poll that finds the work done. Until then the request looks to SGLang as if prefill were slow.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang_guard.engine import compat
from sglang_guard.engine.compat import FAILED, SUCCESS, handoff
from sglang_guard.engine.compat.protocols import DecodeRequest, Indices, Queue, Receiver
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.records import Part, ReceiverRecord, record
from sglang_guard.engine.hooks.stream import Event, Stream
from sglang_guard.engine.peers.holds import DecodeHolds
from sglang_guard.policy.handoff import Finding, Judge, Marks
from sglang_guard.policy.receipt import NO_DIGEST
from sglang_guard.policy.refusal import Cause

if TYPE_CHECKING:
    from sglang_guard.engine.copies.kv_bytes.write_check import WriteCheck


class Reservations:
    def __init__(self, rank: Rank, stream: Stream, holds: DecodeHolds | None, write_check: WriteCheck | None) -> None:
        self._stream, self._holds, self.write_check = stream, holds, write_check
        self._staging = None if write_check is None else write_check.staging
        self._judge = Judge(rank.settings, NO_DIGEST)  # used only for its deadline on marks
        self._new: list[Receiver] = []  # for which nothing has been queued yet
        self._unsent: dict[Receiver, Callable[[], object]] = {}

    @hook("{receiver}.send_metadata", called_in=compat.DECODE)
    def send_metadata(
        self,
        original: Function,
        receiver: Receiver,
        kv_indices: Indices,
        aux_index: int | None = None,
        state_indices: list[Indices] | None = None,
        *,
        decode_prefix_len: int | None = None,
        **kwargs: object,
    ) -> None:
        """Note what decode has reserved, and keep the addresses back until the pages are ready."""
        incoming = record(receiver, ReceiverRecord)
        incoming.cached, incoming.reserved = decode_prefix_len or 0, Part(kv_indices, 0, state_indices)
        incoming.device_pages = kwargs.get("device_kv_indices")
        args = receiver, kv_indices, aux_index, state_indices
        send = functools.partial(original, *args, decode_prefix_len=decode_prefix_len, **kwargs)
        if handoff.goes_to_host(kwargs):
            send()
        else:
            handoff.before_addresses(receiver)
            self._new.append(receiver)
            self._unsent[receiver] = send

    @hook(f"{compat.FAKE}:FakeKVReceiver.send_metadata")
    def skip_transfer(
        self,
        original: Function,
        receiver: Receiver,
        kv_indices: Indices,
        aux_index: int | None = None,
        state_indices: list[Indices] | None = None,
        **kwargs: Any,
    ) -> object:
        """With scrub, zero the pages of a request that skips the transfer."""
        if self.write_check is not None and self.write_check.scrubs:
            incoming = record(receiver, ReceiverRecord)
            incoming.cached, incoming.reserved = (
                kwargs.get("decode_prefix_len") or 0,
                Part(kv_indices, 0, state_indices),
            )
            if not self._run(functools.partial(self.write_check.zero, receiver)):
                incoming.handoff.finding = Finding(Cause.SCRUB_ERROR)
        return original(receiver, kv_indices, aux_index, state_indices, **kwargs)

    @hook("{receiver}.poll")
    def poll(self, original: Function, receiver: Receiver) -> int:
        """Send the addresses of pages that are ready; keep a failed transfer's pages."""
        state: int = original(receiver)
        if self._new:
            self._prepare()
        if self._unsent and receiver in self._unsent and state != FAILED and _is_ready(receiver):
            self._unsent.pop(receiver)()
        if self._staging is not None:
            self._staging.release()
        return state if self._holds is None else self._holds.polled(receiver, state)

    @hook("{receiver}.clear", called_in=compat.DECODE)
    def clear(self, original: Function, receiver: Receiver) -> object:
        """End a reservation and its hold when SGLang frees the request, whichever rank decided that."""
        if self._unsent.pop(receiver, None) is not None and receiver in self._new:
            self._new.remove(receiver)
        if self._holds is not None:
            self._holds.freed(receiver)
        return original(receiver)

    @hook(f"{compat.DECODE}:DecodeTransferQueue._receive_done", optional=True)
    def receive_done(self, original: Function, queue: Queue, decode_req: DecodeRequest) -> bool:
        """Let unified memory move a hand-off's pages only when their hold has ended, or they have been checked."""
        done = bool(original(queue, decode_req))
        if (receiver := decode_req.kv_receiver) is None:
            return done
        incoming = record(receiver, ReceiverRecord)
        if incoming.hold is not None and incoming.holds is not None and self._holds is not None:
            done = self._holds.lets_pages_move(incoming.holds, incoming.hold)
        elif done and incoming.handoff.marks is None and self.write_check is not None and receiver.poll() == SUCCESS:
            self.write_check.check(self._judge, [incoming])
            done = incoming.handoff.marks is not None
        return done and _is_ready(receiver)

    def _prepare(self) -> None:
        batch, self._new = self._new, []
        write_check = self.write_check
        prepared = self._run(None if write_check is None else functools.partial(write_check.prepare, batch))
        ready = self._event()
        for receiver in batch:
            incoming = record(receiver, ReceiverRecord)
            incoming.ready = ready
            if ready is None:  # work may still be running in its pages, so prefill must not write them
                del self._unsent[receiver]
                receiver.abort()
            elif not prepared and write_check is not None and write_check.scrubs:
                incoming.handoff.finding = Finding(Cause.SCRUB_ERROR)
            elif not prepared:
                incoming.handoff.marks = Marks.ERROR

    @on_error("prepare a request's pages", False)
    def _run(self, work: Callable[[], None] | None) -> bool:
        self._stream.follow_last_owner()
        if work is not None:
            try:
                with self._stream.current():
                    work()
            finally:
                self._stream.lead_next_owner()
        return True

    @on_error("record an event", None)
    def _event(self) -> Event | None:
        return self._stream.event()


def _is_ready(receiver: Receiver) -> bool:
    ready = record(receiver, ReceiverRecord).ready
    return ready is None or ready.query()
