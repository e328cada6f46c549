"""Decode's side of the receipt: a verdict on each hand-off, before its first token.

Ranks agree without a collective of our own. SGLang takes the minimum of the ranks' poll states, so a rank that has a
finding reports SUCCESS plus that finding's code. The minimum is then "not yet" until every rank has one, and after
that the worst. A bare SUCCESS means that a rank did not check, and is an error.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import TYPE_CHECKING

from sglang_guard import drill_rooms, events, metrics
from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat import FAILED, SUCCESS, TRANSFERRING
from sglang_guard.engine.compat import handoff as legs
from sglang_guard.engine.compat.protocols import DecodeRequest, MetadataBuffers, Queue, Req
from sglang_guard.engine.copies.receipt import inputs
from sglang_guard.engine.copies.receipt.first_token import FirstToken
from sglang_guard.engine.copies.receipt.metadata_row import ReceiptCells, prompt_checksum
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.records import ReceiverRecord, RequestRecord, record
from sglang_guard.engine.ownership.weights import Weights
from sglang_guard.engine.peers.holds import HELD, DecodeHolds
from sglang_guard.policy import receipt
from sglang_guard.policy.handoff import MARK_CAUSES, UNCHECKED, Finding, Judge, Marks
from sglang_guard.policy.protections import KnownPrefill, KnownPrefills
from sglang_guard.policy.receipt import Bytes, Passed, Receipt, Verdict
from sglang_guard.policy.refusal import Cause, Refusal

if TYPE_CHECKING:
    from sglang_guard.engine.copies.kv_bytes.digest import Digest
    from sglang_guard.engine.copies.kv_bytes.write_check import WriteCheck
    from sglang_guard.engine.copies.receipt.stages import Stages

_QUEUE = f"{compat.DECODE}:DecodeTransferQueue"
_TIMED_ONE_IN = 16  # timing a receipt costs as much as checking it
_WITH_PREFILLS_LAYOUT = (Passed.VERIFIED, Passed.UNVERIFIED, Cause.DIGEST_MISMATCH)


class DecodeReceipts:
    def __init__(
        self,
        rank: Rank,
        weights: Weights,
        holds: DecodeHolds | None,
        digest: Digest | None,
        report_prefills: Callable[[list[KnownPrefill]], None],
        write_check: WriteCheck | None = None,
        stages: Stages | None = None,
    ) -> None:
        self._rank, self._weights, self._holds, self.digest = rank, weights, holds, digest
        self._cells = ReceiptCells(rank.scheduler.disagg_metadata_buffers)
        self.write_check, self._stages = write_check, stages
        self._first_token = FirstToken(rank.scheduler.disagg_metadata_buffers)
        self._drafts = getattr(rank.scheduler, "draft_worker", None) is not None
        self.judge = Judge(rank.settings, receipt.NO_DIGEST if digest is None else digest.layout)  # as at start-up
        self._latest_judge: tuple[Settings | None, Judge] = None, self.judge
        self._prefills, self._report_prefills = KnownPrefills(), report_prefills
        self._receipts_read = itertools.count()

    @hook(f"{compat.PD}:_apply_metadata_gate", called_in=compat.PD)
    def apply_metadata_gate(
        self,
        original: Function,
        polls: list[int],
        decode_reqs: Sequence[DecodeRequest],
        metadata_buffers: MetadataBuffers,
        *args: object,
    ) -> None:
        """Find this rank's verdict on each finished transfer, just before the ranks compare their poll states."""
        if polls and min(polls) <= HELD and self._holds is not None:
            self._holds.before_agreement(polls, decode_reqs)
        done = [i for i, poll in enumerate(polls) if poll == SUCCESS] if SUCCESS in polls else []
        original(polls, decode_reqs, metadata_buffers, *args)  # holds SUCCESS back until the row has landed
        if not done:
            return
        arrived = []
        for i in done:
            entry = decode_reqs[i]
            incoming, judge = record(entry.kv_receiver, ReceiverRecord), self._judge_of(entry.req)
            undecided = incoming.handoff.finding is None and incoming.handoff.receipt is None
            if undecided and not self._check_receipt(entry, incoming, judge, landed=polls[i] == SUCCESS):
                incoming.handoff.finding = UNCHECKED
            arrived.append((i, incoming, judge))
        if self.write_check is not None:
            self.write_check.check(
                self.judge, [incoming for _, incoming, judge in arrived if judge.awaits_marks(incoming.handoff)]
            )
        if self.digest is not None:
            self.digest.compare(
                self.judge, [incoming for _, incoming, _ in arrived if self.judge.awaits_digest(incoming.handoff)]
            )
        for i, incoming, judge in arrived:
            code = judge.code(incoming.handoff)
            if self._stages is not None and code is not None and not compat.skips_transfer(decode_reqs[i].req):
                code = self._stages.worst(decode_reqs[i].req, incoming, code)
            polls[i] = TRANSFERRING if code is None else SUCCESS + code

    @hook(f"{_QUEUE}._poll_with_metadata_gate", f"{_QUEUE}._poll_with_staging", called_in=compat.DECODE)
    def poll(self, original: Function, queue: Queue) -> list[int]:
        """Refuse or pass each finished hand-off, by the verdict that the ranks have agreed on."""
        polls: list[int] = original(queue)
        if polls and (max(polls) >= SUCCESS or min(polls) <= HELD):
            for i, entry in enumerate(compat.entries(queue)):
                if polls[i] >= SUCCESS:
                    self._settle(entry, self._judge_of(entry.req).findings[polls[i] - SUCCESS])
                    polls[i] = SUCCESS
                elif polls[i] <= HELD and self._holds is not None:
                    self._holds.after_agreement(entry, polls[i])
                if polls[i] == FAILED and self._stages is not None:
                    self._stages.forget(entry.req, record(entry.kv_receiver, ReceiverRecord), failed=True)
        return polls

    @hook(f"{_QUEUE}._commit_transfer_to_req", called_in=compat.DECODE)
    def commit(
        self, original: Function, queue: Queue, decode_req: DecodeRequest, *args: object, **kwargs: object
    ) -> object:
        """Let SGLang take over a hand-off's first token only after a good verdict."""
        if self._stages is not None:
            self._stages.forget(decode_req.req, record(decode_req.kv_receiver, ReceiverRecord), failed=False)
        if not self._settle(decode_req, UNCHECKED):
            return original(queue, decode_req, *args, **kwargs)
        # Not even the first token is taken over: prefill sampled it from another prompt.
        decode_req.kv_receiver.clear()
        decode_req.kv_receiver = None  # type: ignore[assignment]  # as the original leaves it
        return None

    def _judge_of(self, req: Req) -> Judge:
        """A request is judged by the settings in force when it arrived, which are the same on every rank."""
        if (settings := record(req, RequestRecord).settings) is None:
            return self.judge
        if settings is not self._latest_judge[0]:
            self._latest_judge = settings, Judge(settings, self.judge.layout)
        return self._latest_judge[1]

    @on_error("check a receipt", False)
    def _check_receipt(self, entry: DecodeRequest, incoming: ReceiverRecord, judge: Judge, landed: bool) -> bool:
        req, handoff, began = entry.req, incoming.handoff, time.perf_counter()
        if compat.skips_transfer(req):  # admission has let it in
            handoff.finding = Finding(Passed.SKIPPED)
        elif not landed:
            judge.row_absent(handoff)
        elif isinstance(
            found := receipt.decode(req.bootstrap_room, self._cells.read(entry.metadata_buffer_index)), Receipt
        ):
            verdict = self._judge_prompt(req, incoming.cached, found)
            verdict = self._judge_metadata(entry, found) if verdict is Passed.VERIFIED else verdict
            judge.receipt_read(handoff, found, verdict)
            if next(self._receipts_read) % _TIMED_ONE_IN == 0:
                events.time_step("receipt", began)
        else:
            judge.row_without_receipt(handoff, found)
        return True

    def _judge_prompt(self, req: Req, cached: int, found: Receipt) -> Verdict:
        outputs, media = _outputs_sent_again(req), receipt.UNKNOWN
        if found.flags & receipt.MEDIA_AS_SENT:
            media = record(req, RequestRecord).media
        elif found.media != receipt.UNKNOWN:
            media = inputs.media_as_processed(req)
        length, checksum = len(req.origin_input_ids) + len(outputs), prompt_checksum(found.flags, req, outputs)
        return receipt.judge(found, cached, length, checksum, media, self._weights.identity)

    def _judge_metadata(self, entry: DecodeRequest, found: Receipt) -> Verdict:
        ids, rest = self._first_token.checksums(entry.metadata_buffer_index, found.flags)
        # Several writers may mix their buffers in one row. Without a draft model, decode has no hidden states.
        lacks_states = found.flags & receipt.HIDDEN_STATES and not self._drafts
        comparable = legs.has_one_row_writer(entry.kv_receiver) and not lacks_states
        return receipt.judge_metadata(found, self._weights.adapter_of(entry.req), ids, rest if comparable else None)

    def _settle(self, entry: DecodeRequest, finding: Finding) -> bool:
        """Act on the first finding that the ranks share, and say whether the request is refused."""
        incoming = record(entry.kv_receiver, ReceiverRecord)
        if incoming.handoff.refused is None:
            incoming.handoff.refused = self._judge_of(entry.req).refuses(finding)
            cause = finding.verdict if isinstance(finding.verdict, Cause) else None
            if cause is Cause.CHECKSUM_MISMATCH and entry.req.session is not None:
                cause = Cause.SESSION_MISMATCH
            if incoming.handoff.refused:  # SGLang frees an aborted request's pages uncached
                refusal, req = self._refusal(entry, finding, cause), entry.req
                compat.upstream(compat.PD, "prepare_abort")(req, str(refusal), HTTPStatus(refusal.status_code))
                assert req.finished_reason is not None
                req.finished_reason.err_type = refusal.cause.label
            if self._rank.speaks:
                self._report(entry, incoming, finding, cause)
        return incoming.handoff.refused

    def _refusal(self, entry: DecodeRequest, finding: Finding, cause: Cause | None) -> Refusal:
        """The refusal for a finding. What a tenant can repeat is a 400, whichever check has refused it."""
        req, refused = entry.req, self._judge_of(entry.req).refused
        if cause is None or (finding.verdict not in refused and cause.status != HTTPStatus.BAD_REQUEST):
            cause = MARK_CAUSES[finding.marks]
        # A session's turns, and a request that decode has had computed again, can lose their adapter on one leg.
        repeatable = cause is Cause.ADAPTER_MISMATCH and (req.session is not None or len(req.output_ids) > 0)
        differences = self._rank.differences.get(getattr(entry.kv_receiver, "bootstrap_addr", ""), "")
        return Refusal(cause, f"{cause.message} {differences}".strip(), HTTPStatus.BAD_REQUEST if repeatable else 0)

    @on_error("report a verdict", None)
    def _report(self, entry: DecodeRequest, incoming: ReceiverRecord, finding: Finding, cause: Cause | None) -> None:
        req, handoff, judge = entry.req, incoming.handoff, self._judge_of(entry.req)
        drill = drill_rooms.is_drill(req.bootstrap_room)
        self._count(finding, bool(incoming.marked) and handoff.marks is not None, drill)
        by_verdict = finding.verdict in judge.refused
        # If the verdict has refused, marks that are left are not counted again, except that a drill must see both.
        of_marks = None if by_verdict and not drill else MARK_CAUSES.get(finding.marks)
        for found, enforced in ((cause, by_verdict), (of_marks, finding.marks in judge.refused_marks)):
            if found is not None:
                reserved = len(req.origin_input_ids) + len(_outputs_sent_again(req)) - incoming.cached
                counts = {"held": incoming.cached, "reserved": reserved}
                counts |= {"sent": handoff.receipt.sent} if handoff.receipt else {}
                self._rank.report(
                    req, Refusal(found, "", 0, **counts), enforced, f"{req.bootstrap_host}:{req.bootstrap_port}"
                )
        shows_layout = finding.verdict in _WITH_PREFILLS_LAYOUT
        if shows_layout and self._prefills.note(entry.kv_receiver.bootstrap_addr, finding.of_bytes):
            self._report_prefills(self._prefills.list())

    def _count(self, finding: Finding, marks_checked: bool, drill: bool) -> None:
        """Alerts watch these counters, so a drill's deliberate failures stay out of them."""
        verified, unwritten = finding.verdict is Passed.VERIFIED, finding.marks is Marks.LEFT
        if drill:
            result = drill_rooms.UNWRITTEN if verified and unwritten else finding.verdict.label
            events.count(metrics.DRILL_HANDOFFS, result)
            if not verified or finding.marks is not Marks.NONE_LEFT:
                return
        events.count(metrics.HANDOFFS, finding.label)
        if finding.of_bytes is Bytes.VERIFIED or not (drill or finding.of_bytes is Bytes.NOT_ASKED):
            events.count(metrics.DIGESTS, finding.of_bytes.value)
        if marks_checked and finding.marks is not Marks.ERROR:
            metrics.WRITE_CHECKS.add("handoff", "unwritten" if unwritten else "written")


def _outputs_sent_again(req: Req) -> Sequence[int]:
    """When decode asks prefill to compute a request again, the outputs so far are part of the prompt."""
    outputs = req.output_ids
    return outputs[: compat.reserved_length(req) - len(req.origin_input_ids)] if outputs else ()
