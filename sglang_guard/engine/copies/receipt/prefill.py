"""Prefill's side of the receipt: count what goes to the transfer back end, and send that with the last chunk."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from sglang_guard.engine import compat
from sglang_guard.engine.compat import handoff, transfer
from sglang_guard.engine.compat.protocols import Indices, MetadataBuffers, Queue, Req, Sender
from sglang_guard.engine.copies.receipt import inputs
from sglang_guard.engine.copies.receipt.first_token import FirstToken
from sglang_guard.engine.copies.receipt.metadata_row import ReceiptCells, prompt_checksum
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.records import Part, RequestRecord, SenderRecord, record
from sglang_guard.engine.ownership.weights import Weights
from sglang_guard.policy import receipt
from sglang_guard.policy.receipt import Receipt
from sglang_guard.policy.refusal import Cause, Refusal

if TYPE_CHECKING:
    from sglang_guard.engine.copies.kv_bytes.digest import Digest


class PrefillReceipts:
    def __init__(self, rank: Rank, weights: Weights, digest: Digest | None) -> None:
        self._rank, self._weights, self.digest = rank, weights, digest
        self._cells = ReceiptCells(rank.scheduler.disagg_metadata_buffers)
        self._first_token = FirstToken(rank.scheduler.disagg_metadata_buffers)

    @hook(f"{compat.PREFILL}:PrefillBootstrapQueue.finalize_bootstrap", called_in=compat.PREFILL)
    def finalize_bootstrap(self, original: Function, queue: Queue, req: Req, *args: object, **kwargs: object) -> object:
        """Refuse a request whose legs differ so in length that its transfer would never end."""
        if finalized := original(queue, req, *args, **kwargs):
            self._check_lengths(req)
        return finalized

    @hook(f"{compat.PD}:MetadataBuffers.set_buf", called_in=compat.PREFILL)
    def set_buf(
        self, original: Function, buffers: MetadataBuffers, req: Req, *args: object, **kwargs: object
    ) -> object:
        """Take the checksums of the prompt and of the metadata row, which SGLang fills just before the last chunk."""
        flags = self._prepare_row(req)
        result = original(buffers, req, *args, **kwargs)
        if flags is not None:
            self._draft(req, flags)
        return result

    @hook("{sender}.send", called_in=compat.PREFILL)
    def send(
        self,
        original: Function,
        sender: Sender,
        kv_indices: Indices,
        state_indices: list[Indices] | None = None,
        *args: object,
        num_kv_tokens: int | None = None,
        **kwargs: object,
    ) -> object:
        """Count the tokens of each chunk and digest its bytes; with the last chunk, write the receipt."""
        sent = record(sender, SenderRecord)
        sent.tokens += num_kv_tokens or 0
        if self.digest is not None:
            # A chunk that cannot be digested leaves the sum wrong, so decode's digest check decides, in its own mode.
            part = Part(kv_indices, sent.pages, state_indices)
            amend = None if sent.row is None else functools.partial(self._amend, sender.bootstrap_room, sent.row, sent)
            self.digest.add_chunk(sender, sent, part, kwargs.get("indices_event"), amend)
            sent.pages += len(kv_indices)
        if sent.row is not None:
            self._write(sender.bootstrap_room, sent.row, sent)
        return original(sender, kv_indices, state_indices, *args, num_kv_tokens=num_kv_tokens, **kwargs)

    @on_error("compare the prompt with what decode has reserved", None)  # decode still judges whatever is sent
    def _check_lengths(self, req: Req) -> None:
        """Refuse the cases in which decode would never get to read a receipt, and would wait for its time-out."""
        cached, length = req.disagg_decode_prefix_len, len(req.origin_input_ids)
        if cached > length:  # SGLang would send nothing
            cause = Cause.PREFIX_OUTGROWS_PROMPT
        elif handoff.misses_staged_pages(req.disagg_kv_sender):  # one leg would wait for a chunk that the other lacks
            cause = Cause.COUNT_MISMATCH
        else:
            return
        refusal = Refusal(cause, held=cached, prompt=length)
        if enforced := self._rank.settings.enforces(cause.check):
            record(req, RequestRecord).refusal = refusal
            # From 1.0.1, the sender's abort() would tell decode ahead of our notice, and decode would answer 500.
            transfer.fail_room(transfer.manager(self._rank.scheduler), req.bootstrap_room, str(refusal))
        self._rank.report(req, refusal, enforced, None)

    @on_error("prepare a metadata row", None)  # the row stays unreadable, so decode refuses
    def _prepare_row(self, req: Req) -> int | None:
        self._cells.write(req.metadata_buffer_index, receipt.UNREADABLE)
        return self._first_token.prepare(req)

    @on_error("draft a receipt", None)  # the row stays unreadable
    def _draft(self, req: Req, flags: int) -> None:
        sent, media = record(req.disagg_kv_sender, SenderRecord), receipt.UNKNOWN
        metadata = receipt.pack(
            self._weights.adapter_of(req), *self._first_token.checksums(req.metadata_buffer_index, flags)
        )
        if req.multimodal_inputs is not None:
            as_sent = record(req, RequestRecord).media
            flags |= receipt.PADS_MASKED | (receipt.MEDIA_AS_SENT if as_sent else 0)
            media = as_sent or inputs.media_as_processed(req)
        start, checksum = req.disagg_decode_prefix_len, prompt_checksum(flags, req)
        sent.draft = Receipt(start, 0, checksum, flags, metadata=metadata, weights=self._weights.identity, media=media)
        sent.row = req.metadata_buffer_index

    @on_error("write a receipt", None)  # the row stays unreadable
    def _write(self, room: int, row: int, sent: SenderRecord) -> None:
        start, _, checksum, flags, _, _, *rest = sent.draft
        made = Receipt(start, sent.tokens, checksum, flags, sent.digest, sent.layout or receipt.NO_DIGEST, *rest)
        self._cells.write(row, receipt.encode(room, made))

    @on_error("add the digest to a receipt", None)  # decode's digest check decides
    def _amend(self, room: int, row: int, sent: SenderRecord) -> None:
        """Add the digest to the receipt, on the transfer thread. If the request has ended, the row may be another's."""
        if isinstance(written := receipt.decode(room, self._cells.read(row)), Receipt):
            self._cells.write(row, receipt.encode(room, written._replace(digest=sent.digest)))
