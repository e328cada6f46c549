"""One hand-off as one decode rank sees it, from the transfer engine's "done" to a verdict that all ranks share."""

from __future__ import annotations

import enum
import itertools
import math
import time
from dataclasses import dataclass
from typing import NamedTuple

from sglang_guard.config import Settings
from sglang_guard.policy import receipt
from sglang_guard.policy.receipt import Bytes, Passed, Receipt, Verdict
from sglang_guard.policy.refusal import Cause
from sglang_guard.policy.table import Clock

# What the receipt and the digest can find, worst first. Faults of the fleet come before a tenant's.
CAUSES = (
    *(Cause.RECEIPT_ERROR, Cause.SCRUB_ERROR, Cause.DIGEST_ERROR, Cause.DIGEST_MISMATCH),
    *(Cause.UNREADABLE_RECEIPT, Cause.OTHER_FORMAT, Cause.MISSING_RECEIPT, Cause.WEIGHTS_MISMATCH),
    *(Cause.METADATA_MISMATCH, Cause.ADAPTER_MISMATCH, Cause.CHECKSUM_MISMATCH, Cause.COUNT_MISMATCH),
)
_VERDICTS: tuple[Verdict, ...] = (*CAUSES, *Passed)


class Marks(enum.Enum):
    """What the write check found, worst first."""

    ERROR = enum.auto()
    LEFT = enum.auto()
    NONE_LEFT = enum.auto()  # or none were made

    __hash__ = object.__hash__


MARK_CAUSES = {Marks.ERROR: Cause.WRITE_CHECK_ERROR, Marks.LEFT: Cause.UNWRITTEN_HANDOFF}
# With these the legs still have the same prompt. So if one is only observed, the bytes are still compared.
_DESPITE_EQUAL_PROMPTS = (Cause.WEIGHTS_MISMATCH, Cause.METADATA_MISMATCH, Cause.ADAPTER_MISMATCH)
_WITH_A_DIGEST_RESULT = (Cause.DIGEST_MISMATCH, *_DESPITE_EQUAL_PROMPTS, Passed.UNVERIFIED, Passed.VERIFIED)
_FROM_AN_UNGUARDED_PREFILL = (Cause.MISSING_RECEIPT, Cause.OTHER_FORMAT)


class Finding(NamedTuple):
    """All that one rank has found in a hand-off: by the receipt, by the digest and by the write check."""

    verdict: Verdict
    of_bytes: Bytes = Bytes.NOT_ASKED
    marks: Marks = Marks.NONE_LEFT

    @property
    def label(self) -> str:
        """The hand-off's result in the metrics. It is a good one only if every check has passed."""
        if isinstance(self.verdict, Cause) or self.marks is Marks.NONE_LEFT:
            return self.verdict.label
        return MARK_CAUSES[self.marks].label


UNCHECKED = Finding(Cause.RECEIPT_ERROR)
_FINDINGS = [
    Finding(verdict, of_bytes, marks)
    for marks, verdict, of_bytes in itertools.product(Marks, _VERDICTS, Bytes)
    if of_bytes is Bytes.NOT_ASKED or verdict in _WITH_A_DIGEST_RESULT
]
RESULTS = tuple(dict.fromkeys(finding.label for finding in _FINDINGS))


class Wait(enum.Enum):
    """What may still be on its way after "done". Each has a deadline of its own, from when it is first missed."""

    ROW = enum.auto()  # the metadata row travels apart from "done", and SGLang would wait for it for ever
    REST_OF_ROW = enum.auto()  # a remote write of 64 bytes need not land all at once
    METADATA = enum.auto()  # the other metadata buffers may land after the row
    BYTES = enum.auto()  # so may the KV, for which the write check and the digest share one deadline


# Some of Mooncake's transports say "done" before the bytes have landed. Only a hand-off that lacks some has to wait.
PATIENCE_S = {Wait.ROW: 5.0, Wait.REST_OF_ROW: 0.05, Wait.METADATA: 2.0, Wait.BYTES: 2.0}


@dataclass(slots=True)
class Handoff:
    waiting: tuple[Wait, float] | None = None  # for what, and since when
    look_again: float = -math.inf  # the time before which another look at the KV would be wasted
    receipt: Receipt | None = None  # once a whole one has been read
    verdict: Verdict = Passed.VERIFIED  # on that receipt, while the bytes are compared
    finding: Finding | None = None  # this rank's own; the marks are added in Judge.code()
    marks: Marks | None = Marks.NONE_LEFT  # None from when decode marks until it has checked
    refused: bool | None = None  # None until the ranks have agreed


class Judge:
    """Moves hand-offs towards a finding. A hand-off that has none after a call is looked at again in the next step."""

    def __init__(self, settings: Settings, layout: int, clock: Clock = time.monotonic) -> None:
        self.layout, self._clock = layout, clock
        self.refused_marks = set(MARK_CAUSES) if settings.enforces("write_check") else set()
        self._receipts_optional = settings.receipts == "optional"
        self.refused = {cause for cause in CAUSES if settings.enforces(cause.check)}
        self.refused.add(Cause.SCRUB_ERROR)  # scrub has no observe mode
        if layout > receipt.UNSUPPORTED_LAYOUT and settings.enforces("kv_digest"):
            # The digest travels in the receipt. So these two leave the bytes unchecked, whatever the receipt's mode.
            self.refused |= {Cause.RECEIPT_ERROR, Cause.UNREADABLE_RECEIPT}
        # Ranks agree on the lowest code. One rank's finding that is only observed must not hide another's refusal.
        self.findings = sorted(
            _FINDINGS,
            key=lambda found: (found != UNCHECKED, found.verdict not in self.refused, not self.refuses(found)),
        )
        self.codes = {finding: code for code, finding in enumerate(self.findings)}

    def refuses(self, finding: Finding) -> bool:
        return finding.verdict in self.refused or finding.marks in self.refused_marks

    def awaits_marks(self, handoff: Handoff) -> bool:
        """Whether the write check is next. It follows the receipt, unless the receipt has refused the hand-off."""
        if handoff.marks is not None:
            return False
        return handoff.receipt is not None if handoff.finding is None else handoff.finding.verdict not in self.refused

    def awaits_digest(self, handoff: Handoff) -> bool:
        """Whether the digest is next. It costs most, so it waits until the write check has seen the bytes land."""
        return handoff.finding is None and handoff.receipt is not None and handoff.marks is not None

    def is_due(self, handoff: Handoff) -> bool:
        return handoff.waiting is None or self._clock() >= handoff.look_again

    def code(self, handoff: Handoff) -> int | None:
        """The code of this rank's finding, for the other ranks. None until it has finished looking."""
        if handoff.finding is None or self.awaits_marks(handoff):
            return None
        if handoff.marks in MARK_CAUSES:
            return self.codes[handoff.finding._replace(marks=handoff.marks)]
        return self.codes[handoff.finding]

    def marks_checked(self, handoff: Handoff, marks: Marks) -> None:
        if marks is not Marks.LEFT or self._has_waited(handoff, Wait.BYTES):
            handoff.marks = marks

    def row_absent(self, handoff: Handoff) -> None:
        if Cause.MISSING_RECEIPT in self.refused and self._has_waited(handoff, Wait.ROW):
            handoff.finding = Finding(Cause.MISSING_RECEIPT)

    def row_without_receipt(self, handoff: Handoff, verdict: Verdict) -> None:
        if verdict in _FROM_AN_UNGUARDED_PREFILL and self._receipts_optional:
            handoff.finding = Finding(Passed.UNVERIFIED, Bytes.ONE_SIDE_OFF if self.layout else Bytes.NOT_ASKED)
        elif verdict not in self.refused or self._has_waited(handoff, Wait.REST_OF_ROW):
            handoff.finding = Finding(verdict)

    def receipt_read(self, handoff: Handoff, found: Receipt, verdict: Verdict) -> None:
        """Note a whole receipt. If that leaves the hand-off without a finding, its bytes are compared next."""
        if verdict is Cause.METADATA_MISMATCH and not self._has_waited(handoff, Wait.METADATA):
            return
        handoff.receipt, handoff.verdict = found, verdict
        if verdict is not Passed.VERIFIED and (verdict in self.refused or verdict not in _DESPITE_EQUAL_PROMPTS):
            handoff.finding = Finding(verdict)
        elif (why_not := receipt.why_not_comparable(found.layout, self.layout)) is not None:
            handoff.finding = Finding(verdict, why_not)

    def bytes_digested(self, handoff: Handoff, digest: int | None) -> None:
        """`digest` is None if this rank failed to take one."""
        if digest is None or handoff.receipt is None:
            handoff.finding = Finding(Cause.DIGEST_ERROR)
        elif receipt.same_bytes(handoff.receipt, digest):
            handoff.finding = Finding(handoff.verdict, Bytes.VERIFIED)
        elif self._has_waited(handoff, Wait.BYTES):
            handoff.finding = Finding(Cause.DIGEST_MISMATCH, Bytes.MISMATCH)

    def _has_waited(self, handoff: Handoff, wait: Wait) -> bool:
        """Whether this wait's deadline has passed. It also sets the next look, at growing intervals."""
        now = self._clock()
        if handoff.waiting is None or handoff.waiting[0] is not wait:
            handoff.waiting = wait, now
        since = handoff.waiting[1]
        handoff.look_again = min(now + (now - since) / 2, since + PATIENCE_S[wait])
        return now >= since + PATIENCE_S[wait]
