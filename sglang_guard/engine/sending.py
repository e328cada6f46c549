"""Prefill's side of the receipt: count what goes to the back end, and send that with the last chunk."""

from __future__ import annotations

import time
from typing import Any

from sglang_guard import events
from sglang_guard.engine import compat, pages, run
from sglang_guard.engine.compat import transfer
from sglang_guard.engine.patching import Function, Patch
from sglang_guard.engine.rows import Part, prompt_checksum, rows_of
from sglang_guard.events import logger
from sglang_guard.policy import receipt
from sglang_guard.policy.receipt import Receipt

OUTGROWN = "Decode already holds more tokens than prefill's prompt has."


def _refuse_outgrown(queue: Any, req: Any) -> None:
    """SGLang would send nothing, not even a receipt, and both legs would wait for their time-outs."""
    enforced = run.current().settings.enforces("receipt")
    if enforced:
        req.disagg_kv_sender.abort()
        queue.kv_manager.record_failure(req.bootstrap_room, OUTGROWN)  # the ticket makes it a 400
    if queue.scheduler._guard_door.speaks:
        counts = {"held": req.disagg_decode_prefix_len, "prompt": len(req.origin_input_ids)}
        events.report(events.Refusal("count_mismatch", enforced, req.rid, req.bootstrap_room, None, counts))


def _check_held(original: Function) -> Function:
    def finalize_bootstrap(self: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
        finalized = original(self, req, *args, **kwargs)
        try:
            if finalized and req.disagg_decode_prefix_len > len(req.origin_input_ids):
                _refuse_outgrown(self, req)
        except Exception:  # decode still judges whatever is sent
            logger.exception("sglang-guard: cannot check decode's prefix")
        return finalized

    return finalize_bootstrap


def _draft_receipt(original: Function) -> Function:
    def set_buf(self: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, req, *args, **kwargs)
        try:
            rows, row = rows_of(self), req.metadata_buffer_index
            rows.write(row, receipt.UNREADABLE)  # until the receipt is complete
            flags = 0 if req.multimodal_inputs is None else receipt.PADS_MASKED
            checksum = prompt_checksum(flags, req.origin_input_ids)
            req.disagg_kv_sender._guard_draft = rows, row, req.disagg_decode_prefix_len, checksum, flags
        except Exception:
            logger.exception("sglang-guard: cannot draft a receipt")
        return result

    return set_buf


def _digest_so_far(sender: Any, kv_indices: Any, state_indices: Any = None, **kwargs: Any) -> int:
    """Each chunk is digested as it is handed over: later, the cache may swap its pages for a twin's."""
    began = time.perf_counter()
    first, digest = getattr(sender, "_guard_digest", (0, 0))
    transfer.await_source(sender, kwargs.get("indices_event"))
    assert pages.digested is not None
    digest += pages.digested.digests([Part(kv_indices, first, state_indices)])[0]
    sender._guard_digest = first + len(kv_indices), digest
    events.time_step("digest", began)
    return int(digest)


def _count_sent(original: Function) -> Function:
    def send(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            sent = self._guard_sent = getattr(self, "_guard_sent", 0) + kwargs["num_kv_tokens"]
            digest = _digest_so_far(self, *args, **kwargs) if pages.digested else 0
            draft = getattr(self, "_guard_draft", None)
            if draft is not None:  # the last chunk, which takes the row with it
                rows, row, start, checksum, flags = draft
                made = Receipt(start, sent, checksum, flags, digest, pages.layout)
                rows.write(row, receipt.encode(self.bootstrap_room, made))
        except Exception:
            logger.exception("sglang-guard: cannot write a receipt")
        return original(self, *args, **kwargs)

    return send


def backend_patch(sender: type) -> Patch:
    return Patch(
        f"{sender.__module__}:{sender.__name__}.send",
        _count_sent,
        "Count the tokens handed to the back end; digest their bytes; write the receipt",
        ("self",),
        ("num_kv_tokens",),
        called_in=compat.PREFILL,
    )


PATCHES = [
    Patch(
        f"{compat.PREFILL}:PrefillBootstrapQueue.finalize_bootstrap",
        _check_held,
        "Refuse when decode holds more than prefill's whole prompt",
        ("self", "req"),
        called_in=compat.PREFILL,
    ),
    Patch(
        f"{compat.PD}:MetadataBuffers.set_buf",
        _draft_receipt,
        "Take the checksum of the prompt",
        ("self", "req"),
        called_in=compat.PREFILL,
    ),
]
