"""One hand-off as one decode rank sees it, from the transfer engine's "done" to a verdict that all ranks share."""

from __future__ import annotations

import enum
import itertools
import time
from dataclasses import dataclass
from typing import NamedTuple

from sglang_guard.config import Settings
from sglang_guard.policy import receipt
from sglang_guard.policy.causes import Cause
from sglang_guard.policy.receipt import Bytes, Receipt, Verdict
from sglang_guard.policy.table import Clock

CAUSES = {
    Verdict.GUARD_ERROR: Cause.RECEIPT_ERROR,
    Verdict.SCRUB_ERROR: Cause.SCRUB_ERROR,
    Verdict.DIGEST_ERROR: Cause.DIGEST_ERROR,
    Verdict.DIGEST_MISMATCH: Cause.DIGEST_MISMATCH,
    Verdict.UNREADABLE_RECEIPT: Cause.UNREADABLE_RECEIPT,
    Verdict.MISSING_RECEIPT: Cause.MISSING_RECEIPT,
    Verdict.CHECKSUM_MISMATCH: Cause.CHECKSUM_MISMATCH,
    Verdict.COUNT_MISMATCH: Cause.COUNT_MISMATCH,
}


class Finding(NamedTuple):
    verdict: Verdict
    of_bytes: Bytes = Bytes.NOT_ASKED


UNCHECKED = Finding(Verdict.GUARD_ERROR)


class Wait(enum.Enum):
    """What may still be on its way after "done". Each has a deadline of its own, from when it is first missed."""

    ROW = enum.auto()  # the metadata row travels apart from "done", and SGLang would wait for it for ever
    REST_OF_ROW = enum.auto()  # a remote write of 64 bytes need not land all at once
    BYTES = enum.auto()  # nor need the KV have landed before the row


PATIENCE_S = {Wait.ROW: 5.0, Wait.REST_OF_ROW: 0.05, Wait.BYTES: 0.05}


@dataclass(slots=True)
class Handoff:
    waiting: tuple[Wait, float] | None = None  # for what, and since when
    receipt: Receipt | None = None  # once a whole one has been read
    finding: Finding | None = None  # this rank's own
    refused: bool | None = None  # None until the ranks have agreed


class Judge:
    """Moves hand-offs towards a finding. A hand-off that has none after a call is looked at again in the next step."""

    def __init__(self, settings: Settings, layout: int, clock: Clock = time.monotonic) -> None:
        self.layout, self._clock = layout, clock
        self._receipts_optional = settings.receipts == "optional"
        self.refused = {verdict for verdict, cause in CAUSES.items() if settings.enforces(cause.check)}
        self.refused.add(Verdict.SCRUB_ERROR)  # scrub has no observe mode
        if layout > receipt.UNSUPPORTED_LAYOUT and settings.enforces("digest"):
            # The digest travels in the receipt. So these two leave the bytes unchecked, whatever the receipt's mode.
            self.refused |= {Verdict.GUARD_ERROR, Verdict.UNREADABLE_RECEIPT}
        # Ranks agree on the lowest code. One rank's finding that is only observed must not hide another's refusal.
        findings = map(Finding._make, itertools.product(Verdict, Bytes))
        self.findings = sorted(findings, key=lambda found: (found != UNCHECKED, found.verdict not in self.refused))
        self.codes = {finding: code for code, finding in enumerate(self.findings)}

    def row_absent(self, handoff: Handoff) -> None:
        if Verdict.MISSING_RECEIPT in self.refused and self._has_waited(handoff, Wait.ROW):
            handoff.finding = Finding(Verdict.MISSING_RECEIPT)

    def row_without_receipt(self, handoff: Handoff, verdict: Verdict) -> None:
        if verdict is Verdict.MISSING_RECEIPT and self._receipts_optional:
            handoff.finding = Finding(Verdict.UNVERIFIED, Bytes.ONE_SIDE_OFF if self.layout else Bytes.NOT_ASKED)
        elif verdict not in self.refused or self._has_waited(handoff, Wait.REST_OF_ROW):
            handoff.finding = Finding(verdict)

    def receipt_read(self, handoff: Handoff, found: Receipt, verdict: Verdict) -> None:
        """A hand-off that is left with a receipt and no finding needs its bytes compared."""
        handoff.receipt = found
        if verdict is not Verdict.VERIFIED:
            handoff.finding = Finding(verdict)
        elif (why_not := receipt.why_not_comparable(found.layout, self.layout)) is not None:
            handoff.finding = Finding(verdict, why_not)

    def bytes_digested(self, handoff: Handoff, digest: int | None) -> None:
        """`digest` is None if this rank failed to take one."""
        if digest is None or handoff.receipt is None:
            handoff.finding = Finding(Verdict.DIGEST_ERROR)
        elif receipt.same_bytes(handoff.receipt, digest):
            handoff.finding = Finding(Verdict.VERIFIED, Bytes.VERIFIED)
        elif self._has_waited(handoff, Wait.BYTES):
            handoff.finding = Finding(Verdict.DIGEST_MISMATCH, Bytes.MISMATCH)

    def _has_waited(self, handoff: Handoff, wait: Wait) -> bool:
        now = self._clock()
        if handoff.waiting is None or handoff.waiting[0] is not wait:
            handoff.waiting = wait, now
        return now - handoff.waiting[1] >= PATIENCE_S[wait]
