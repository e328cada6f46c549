"""A hand-off's wait for its verdict on decode, while its row and its bytes land in any order."""

import itertools

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule

from sglang_guard.config import Settings
from sglang_guard.policy.handoff import PATIENCE_S, UNCHECKED, Finding, Handoff, Judge, Marks, Wait
from sglang_guard.policy.receipt import NO_DIGEST, Bytes, Passed, Receipt
from sglang_guard.policy.refusal import Cause
from tests.unit.clock import Clock, Timed, case

LAYOUT, DIGEST = 6, 77
RECEIPT = Receipt(0, 1, 2, 0, DIGEST, LAYOUT)
SOUND = Finding(Passed.VERIFIED, Bytes.VERIFIED)
GIVING_UP = {
    Wait.ROW: Finding(Cause.MISSING_RECEIPT),
    Wait.REST_OF_ROW: Finding(Cause.UNREADABLE_RECEIPT),
    Wait.METADATA: Finding(Cause.METADATA_MISMATCH),
    Wait.BYTES: Finding(Cause.DIGEST_MISMATCH, Bytes.MISMATCH, Marks.LEFT),
}


def look(judge, handoff, missing):
    """What decode does in one step, given the parts that have yet to land. Returns its finding, if it has one."""
    if Wait.ROW in missing:
        judge.row_absent(handoff)
    elif Wait.REST_OF_ROW in missing:
        judge.row_without_receipt(handoff, Cause.UNREADABLE_RECEIPT)
    elif handoff.receipt is None:
        judge.receipt_read(handoff, RECEIPT, Cause.METADATA_MISMATCH if Wait.METADATA in missing else Passed.VERIFIED)
    if judge.awaits_marks(handoff):
        judge.marks_checked(handoff, Marks.LEFT if Wait.BYTES in missing else Marks.NONE_LEFT)
    if judge.awaits_digest(handoff):
        judge.bytes_digested(handoff, DIGEST + (Wait.BYTES in missing))
    code = judge.code(handoff)
    return None if code is None else judge.findings[code]


class Landing(Timed):
    @initialize()
    def next_handoff(self):
        self.judge, self.handoff = Judge(Settings(), LAYOUT, self.clock), Handoff(marks=None)
        self.missing, self.missed_at = list(Wait), {}

    @precondition(lambda self: self.missing)
    @rule(part=st.sampled_from(Wait))
    def land(self, part):
        self.missing.remove(part if part in self.missing and part is not Wait.REST_OF_ROW else self.missing[0])

    @rule()
    def step(self):
        expected = SOUND
        if self.missing:
            awaited = self.missing[0]
            overdue = self.clock() - self.missed_at.setdefault(awaited, self.clock()) >= PATIENCE_S[awaited]
            expected = GIVING_UP[awaited] if overdue else None
        assert look(self.judge, self.handoff, self.missing) == expected
        if expected:
            self.next_handoff()


TestLanding = case(Landing)


def test_a_row_that_is_late_and_then_torn_gets_both_waits():
    judge, handoff = Judge(Settings(), LAYOUT, clock := Clock()), Handoff()
    for missing, seconds in [(list(Wait), 1), ([Wait.REST_OF_ROW], 0.04), ([Wait.BYTES], 0.04)]:
        look(judge, handoff, missing)
        clock.now += seconds
        look(judge, handoff, missing)
        assert handoff.finding is None
    look(judge, handoff, [])
    assert handoff.finding.verdict is Passed.VERIFIED


@pytest.mark.parametrize(
    "observed",
    [each for n in range(4) for each in itertools.combinations(("receipt", "kv_digest", "write_check"), n)],
    ids=str,
)
def test_no_ranks_finding_hides_anothers_refusal(observed):
    judge = Judge(Settings(checks=dict.fromkeys(observed, "observe")), LAYOUT)
    assert (judge.findings[0], len(judge.findings) < 250) == (UNCHECKED, True)  # ranks compare single bytes
    for pair in itertools.combinations(judge.findings[1:], 2):
        agreed = judge.findings[min(map(judge.codes.get, pair))]
        assert judge.refuses(agreed) == any(map(judge.refuses, pair))


def test_bytes_that_land_late_are_looked_for_ever_more_rarely_and_for_two_seconds():
    judge, handoff, looks = Judge(Settings(), NO_DIGEST, clock := Clock()), Handoff(marks=None), 0
    began = clock()
    while handoff.marks is None:
        clock.now += 0.001
        if judge.is_due(handoff):
            judge.marks_checked(handoff, Marks.LEFT)
            looks += 1
    assert (round(clock() - began, 2), looks < 25) == (2, True)


@pytest.mark.parametrize(("marks", "label"), [*zip(Marks, ("guard_error", "write_check", "verified"), strict=True)])
def test_only_a_hand_off_that_passed_every_check_counts_as_verified(marks, label):
    assert Finding(Passed.VERIFIED, marks=marks).label == label


def test_an_enforcing_digest_refuses_a_receipt_that_it_cannot_read():
    settings = Settings(checks={"receipt": "observe"})
    assert {Cause.UNREADABLE_RECEIPT, Cause.RECEIPT_ERROR} <= Judge(settings, LAYOUT).refused
    assert not {Cause.UNREADABLE_RECEIPT, Cause.RECEIPT_ERROR} & Judge(settings, NO_DIGEST).refused


def test_an_observed_receipt_does_not_excuse_the_write_check():
    judge, handoff = Judge(Settings(checks={"receipt": "observe"}), NO_DIGEST), Handoff(marks=None)
    judge.receipt_read(handoff, RECEIPT, Cause.COUNT_MISMATCH)
    assert (judge.awaits_marks(handoff), judge.code(handoff)) == (True, None)
    judge.marks_checked(handoff, Marks.ERROR)
    assert judge.refuses(judge.findings[judge.code(handoff)])
