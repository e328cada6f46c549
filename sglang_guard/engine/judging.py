"""Decode's side of the receipt: a verdict before the first token.

Ranks agree without a collective of our own. SGLang takes the minimum of each rank's poll state, so a rank
that is ready polls SUCCESS + verdict: the result is "not yet" until all are ready, then the worst verdict.
A bare SUCCESS means that a rank did not check, and reads as GUARD_ERROR.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Any

from sglang_guard import events, metrics
from sglang_guard.engine import compat, holding, pages, run
from sglang_guard.engine.compat import FAILED, SUCCESS, TRANSFERRING
from sglang_guard.engine.patching import Function, Patch
from sglang_guard.engine.rows import Part, prompt_checksum, rows_of
from sglang_guard.events import logger
from sglang_guard.policy import receipt
from sglang_guard.policy.receipt import Bytes, Receipt, Verdict

REFUSED = "KV hand-off refused:"
_EXPLANATIONS = {
    Verdict.GUARD_ERROR: "it could not be checked.",
    Verdict.DIGEST_MISMATCH: "the KV bytes differ from prefill's.",
    Verdict.UNREADABLE_RECEIPT: "prefill's receipt is unreadable.",
    Verdict.MISSING_RECEIPT: "prefill sent no receipt.",
    Verdict.CHECKSUM_MISMATCH: "prefill computed a different prompt.",
    Verdict.COUNT_MISMATCH: "prefill sent another number of tokens than decode reserved.",
}
_FINDINGS = {
    **{int(verdict): (verdict, Bytes.NOT_ASKED) for verdict in Verdict},
    **{Verdict.VERIFIED + of_bytes: (Verdict.VERIFIED, of_bytes) for of_bytes in Bytes},
    **dict.fromkeys(
        (Verdict.DIGEST_MISMATCH, Verdict.VERIFIED + Bytes.MISMATCH), (Verdict.DIGEST_MISMATCH, Bytes.MISMATCH)
    ),
}
_BYTES_DECIDE = -1
_TIMED_ONE_IN = 16  # timing a receipt costs as much as checking it
_LABELS = tuple(verdict.label for verdict in Verdict)
TORN_ROW_S = 0.05  # a remote write of 64 bytes need not land at once
LATE_ROW_S = 5.0  # the row may travel apart from "done"; without a bound SGLang waits for it for ever


def _note_reserved(original: Function) -> Function:
    def send_metadata(self: Any, kv_indices: Any, aux_index: Any = None, state_indices: Any = None, **rest: Any) -> Any:
        self._guard_held, self._guard_pages = rest.get("decode_prefix_len") or 0, len(kv_indices)
        if pages.scrubbed or pages.digested:
            self._guard_part = Part(kv_indices, 0, state_indices)
            if pages.scrubbed and not pages.scrub(self._guard_part):
                return self.abort()
        return original(self, kv_indices, aux_index, state_indices, **rest)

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


class _Judge:
    """One rank's findings. Each is a Verdict, plus a Bytes if it is VERIFIED, or None to look again."""

    def __init__(self) -> None:
        self._settings = settings = run.current().settings
        self._optional, self._enforced = settings.receipts == "optional", settings.enforces("receipt")
        self._mismatch: int = Verdict.DIGEST_MISMATCH
        if not settings.enforces("digest"):  # then it must not hide another rank's finding
            self._mismatch = Verdict.VERIFIED + Bytes.MISMATCH
        self._seen = itertools.count()

    def of_receipt(self, entry: Any, buffers: Any, landed: bool) -> int | None:
        req = entry.req
        if compat.skips_transfer(req, self._settings.allow_fake_transfer):
            return Verdict.SKIPPED  # the door let it in
        if not landed:
            return Verdict.MISSING_RECEIPT if self._enforced and _waited(entry, LATE_ROW_S) else None
        began = time.perf_counter()
        found = receipt.decode(req.bootstrap_room, rows_of(buffers).read(entry.metadata_buffer_index))
        if not isinstance(found, Receipt):
            if found is Verdict.MISSING_RECEIPT and self._optional:
                return Verdict.UNVERIFIED
            return found if not self._enforced or _waited(entry, TORN_ROW_S) else None
        entry._guard_receipt = found
        held, length, outputs = _reserved(entry)
        verdict = receipt.judge(found, held, length, prompt_checksum(found.flags, req.origin_input_ids, outputs))
        if next(self._seen) % _TIMED_ONE_IN == 0:
            events.time_step("receipt", began)
        if verdict is not Verdict.VERIFIED or found.layout == pages.layout == receipt.NO_DIGEST:
            return verdict
        why_not = receipt.why_not_comparable(found.layout, pages.layout)
        return _BYTES_DECIDE if why_not is None else verdict + why_not

    def of_bytes(self, entries: Sequence[Any]) -> Iterator[int | None]:
        began = time.perf_counter()
        assert pages.digested is not None
        digests = pages.digested.digests([entry.kv_receiver._guard_part for entry in entries])
        events.time_step("digest", began)
        for entry, digest in zip(entries, digests, strict=True):
            if receipt.same_bytes(entry._guard_receipt, digest):
                yield Verdict.VERIFIED + Bytes.VERIFIED
            else:  # "done" and the bytes travel apart, so they get the time that a torn row gets
                yield self._mismatch if _waited(entry, TORN_ROW_S) else None

    def decide_by_bytes(self, entries: Sequence[Any]) -> None:
        try:
            findings = list(self.of_bytes(entries))
        except Exception:
            logger.exception("sglang-guard: cannot digest the KV bytes")
            findings = [Verdict.GUARD_ERROR] * len(entries)
        for entry, finding in zip(entries, findings, strict=True):
            entry._guard_own_verdict = finding


def _judge(original: Function) -> Function:
    judge = _Judge()

    def _apply_metadata_gate(polls: list[int], decode_reqs: Any, metadata_buffers: Any, *args: Any) -> None:
        if FAILED in polls:
            holding.intercept(polls, decode_reqs)
        if SUCCESS not in polls:
            original(polls, decode_reqs, metadata_buffers, *args)
            return
        done = [(i, decode_reqs[i]) for i, poll in enumerate(polls) if poll == SUCCESS]
        original(polls, decode_reqs, metadata_buffers, *args)
        undecided = []
        for i, entry in done:
            if getattr(entry, "_guard_own_verdict", None) is None:
                try:
                    entry._guard_own_verdict = judge.of_receipt(entry, metadata_buffers, polls[i] == SUCCESS)
                except Exception:  # it would kill the scheduler
                    logger.exception("sglang-guard: cannot check a receipt")
                    entry._guard_own_verdict = Verdict.GUARD_ERROR
                if entry._guard_own_verdict == _BYTES_DECIDE:
                    undecided.append(entry)
        if undecided:
            judge.decide_by_bytes(undecided)
        for i, entry in done:
            finding = entry._guard_own_verdict
            polls[i] = TRANSFERRING if finding is None else SUCCESS + finding

    return _apply_metadata_gate


def _settle(queue: Any, entry: Any, finding: int) -> None:
    """Act on the finding that all ranks share. SGLang frees an aborted request's pages uncached."""
    req = entry.req
    entry._guard_refused = False
    verdict, of_bytes = _FINDINGS[finding]
    speaks = queue.scheduler._guard_door.speaks
    if speaks:
        events.count(metrics.HANDOFFS, _LABELS[verdict])
        if of_bytes:
            events.count(metrics.DIGESTS, of_bytes.label)
        elif verdict is Verdict.UNVERIFIED and pages.layout:
            events.count(metrics.DIGESTS, Bytes.ONE_SIDE_OFF.label)
    if verdict >= Verdict.UNVERIFIED:
        return
    entry._guard_refused = run.current().settings.enforces("digest" if of_bytes else "receipt")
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
        if polls and (max(polls) >= SUCCESS or FAILED in polls):
            for i, entry in enumerate(compat.entries(self.queue)):
                if polls[i] == FAILED and holding.keeper:
                    holding.keeper.note_stopped(entry.req.bootstrap_room)
                elif polls[i] >= SUCCESS:
                    if not hasattr(entry, "_guard_refused"):
                        _settle(self, entry, polls[i] - SUCCESS)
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
        _note_reserved,
        "Note what decode reserved, and scrub it",
        ("self",),
        ("decode_prefix_len",),
        called_in=compat.DECODE,
    )


_QUEUE = f"{compat.DECODE}:DecodeTransferQueue"
PATCHES = [
    Patch(
        f"{compat.PD}:_apply_metadata_gate",
        _judge,
        "Judge the receipt and the digest on each rank",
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
