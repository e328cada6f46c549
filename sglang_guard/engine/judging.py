"""Decode's side of the receipt: a verdict before the first token.

Ranks agree without a collective of our own. SGLang takes the minimum of each rank's poll state, so a rank
that is ready polls SUCCESS + verdict: the result is "not yet" until all are ready, then the worst verdict.
A bare SUCCESS means that a rank did not check, and reads as GUARD_ERROR.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from sglang_guard import events, metrics
from sglang_guard.engine import compat, run
from sglang_guard.engine.compat import SUCCESS, TRANSFERRING
from sglang_guard.engine.patching import Function, Patch
from sglang_guard.engine.rows import prompt_checksum, rows_of
from sglang_guard.events import logger
from sglang_guard.policy import receipt
from sglang_guard.policy.receipt import Receipt, Verdict

REFUSED = "KV hand-off refused:"
_EXPLANATIONS = {
    Verdict.GUARD_ERROR: "it could not be checked.",
    Verdict.UNREADABLE_RECEIPT: "prefill's receipt is unreadable.",
    Verdict.MISSING_RECEIPT: "prefill sent no receipt.",
    Verdict.CHECKSUM_MISMATCH: "prefill computed a different prompt.",
    Verdict.COUNT_MISMATCH: "prefill sent another number of tokens than decode reserved.",
}
_VERDICTS = tuple(Verdict)
_LABELS = tuple(verdict.label for verdict in Verdict)
TORN_ROW_S = 0.05  # a remote write of 64 bytes need not land at once
LATE_ROW_S = 5.0  # the row may travel apart from "done"; without a bound SGLang waits for it for ever


def _note_held(original: Function) -> Function:
    def send_metadata(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._guard_held = kwargs.get("decode_prefix_len") or 0
        return original(self, *args, **kwargs)

    return send_metadata


def _reserved(entry: Any) -> tuple[int, int, Sequence[int]]:
    """How many tokens decode held, how many it needs in all, and the outputs among them."""
    req = entry.req
    outputs = req.output_ids
    if outputs:
        outputs = outputs[: compat.reserved_length(req) - len(req.origin_input_ids)]
    return getattr(entry.kv_receiver, "_guard_held", 0), len(req.origin_input_ids) + len(outputs), outputs


def _waited(entry: Any, seconds: float) -> bool:
    now = time.monotonic()
    return bool(now - vars(entry).setdefault("_guard_since", now) >= seconds)


def _judge(original: Function) -> Function:
    settings = run.current().settings
    optional, enforced = settings.receipts == "optional", settings.enforces("receipt")
    fake_host = compat.upstream(compat.PD, "FAKE_BOOTSTRAP_HOST")

    def verdict_for(entry: Any, buffers: Any, landed: bool) -> Verdict | None:
        """This rank's verdict, or None to look again."""
        req = entry.req
        if req.bootstrap_host == fake_host or (req.bootstrap_host is None and settings.allow_fake_transfer):
            return Verdict.SKIPPED  # the door let it in
        if not landed:
            return Verdict.MISSING_RECEIPT if enforced and _waited(entry, LATE_ROW_S) else None
        found = receipt.decode(req.bootstrap_room, rows_of(buffers).read(entry.metadata_buffer_index))
        if isinstance(found, Receipt):
            entry._guard_receipt = found
            held, length, outputs = _reserved(entry)
            parts = (req.origin_input_ids, outputs) if outputs else (req.origin_input_ids,)
            return receipt.judge(found, held, length, prompt_checksum(found.flags, *parts))
        if found is Verdict.MISSING_RECEIPT and optional:
            return Verdict.UNVERIFIED
        return found if not enforced or _waited(entry, TORN_ROW_S) else None

    def _apply_metadata_gate(polls: list[int], decode_reqs: Any, metadata_buffers: Any, *args: Any) -> None:
        if SUCCESS not in polls:
            original(polls, decode_reqs, metadata_buffers, *args)
            return
        done = [i for i, poll in enumerate(polls) if poll == SUCCESS]
        original(polls, decode_reqs, metadata_buffers, *args)
        for i in done:
            entry = decode_reqs[i]
            verdict = getattr(entry, "_guard_own_verdict", None)
            if verdict is None:
                try:
                    verdict = verdict_for(entry, metadata_buffers, landed=polls[i] == SUCCESS)
                except Exception:  # it would kill the scheduler
                    logger.exception("sglang-guard: cannot check a receipt")
                    verdict = Verdict.GUARD_ERROR
                entry._guard_own_verdict = verdict
            polls[i] = TRANSFERRING if verdict is None else SUCCESS + verdict

    return _apply_metadata_gate


def _settle(queue: Any, entry: Any, verdict: Verdict) -> None:
    """Act on the verdict that all ranks share. SGLang frees an aborted request's pages uncached."""
    req = entry.req
    entry._guard_refused = False
    speaks = queue.scheduler._guard_door.speaks
    if speaks:
        events.count(metrics.HANDOFFS, _LABELS[verdict])
    if verdict >= Verdict.UNVERIFIED:
        return
    entry._guard_refused = run.current().settings.enforces("receipt")
    if entry._guard_refused:
        # A session's history differs between the legs by design, so its tenant can repeat either mismatch.
        repeatable = verdict is Verdict.COUNT_MISMATCH or (
            verdict is Verdict.CHECKSUM_MISMATCH and req.session is not None
        )
        status = HTTPStatus.BAD_REQUEST if repeatable else HTTPStatus.INTERNAL_SERVER_ERROR
        compat.upstream(compat.PD, "prepare_abort")(req, f"{REFUSED} {_EXPLANATIONS[verdict]}", status)
    if speaks:
        counts = {}
        with contextlib.suppress(Exception):  # it may be what failed
            held, length, _ = _reserved(entry)
            counts = {"held": held, "reserved": length - held}
        if hasattr(entry, "_guard_receipt"):
            counts["sent"] = entry._guard_receipt.sent
        peer = f"{req.bootstrap_host}:{req.bootstrap_port}"
        events.report(events.Refusal(verdict.label, entry._guard_refused, req.rid, req.bootstrap_room, peer, counts))


def _agree(original: Function) -> Function:
    def poll(self: Any) -> list[int]:
        polls: list[int] = original(self)
        if polls and max(polls) >= SUCCESS:
            for i, entry in enumerate(compat.entries(self.queue)):
                if polls[i] >= SUCCESS:
                    if not hasattr(entry, "_guard_refused"):
                        _settle(self, entry, _VERDICTS[polls[i] - SUCCESS])
                    polls[i] = SUCCESS
        return polls

    return poll


def _commit(original: Function) -> Function:
    def _commit_transfer_to_req(self: Any, decode_req: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(decode_req, "_guard_refused"):
            _settle(self, decode_req, Verdict.GUARD_ERROR)
        if not decode_req._guard_refused:
            return original(self, decode_req, *args, **kwargs)
        # Not even the first token is taken over: prefill sampled it from another prompt.
        decode_req.kv_receiver.clear()
        decode_req.kv_receiver = None
        return None

    return _commit_transfer_to_req


def backend_patch(receiver: type) -> Patch:
    return Patch(
        f"{receiver.__module__}:{receiver.__name__}.send_metadata",
        _note_held,
        "Note the prefix that decode already holds",
        ("self",),
        ("decode_prefix_len",),
        called_in=compat.DECODE,
    )


_QUEUE = f"{compat.DECODE}:DecodeTransferQueue"
PATCHES = [
    Patch(
        f"{compat.PD}:_apply_metadata_gate",
        _judge,
        "Judge the receipt on each rank",
        ("polls", "decode_reqs", "metadata_buffers"),
        called_in=compat.PD,
    ),
    *(
        Patch(f"{_QUEUE}.{name}", _agree, "Act on the ranks' common verdict", ("self",), called_in=compat.DECODE)
        for name in ("_poll_with_metadata_gate", "_poll_with_staging")
    ),
    Patch(
        f"{_QUEUE}._commit_transfer_to_req",
        _commit,
        "Commit nothing without a good verdict",
        ("self", "decode_req"),
        called_in=compat.DECODE,
    ),
]
