"""A hand-off's wait for its verdict on decode, while its row and its bytes land in any order."""

import itertools

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule

from sglang_guard.config import Settings
from sglang_guard.policy.handoff import PATIENCE_S, UNCHECKED, Finding, Handoff, Judge, Marks, Wait
from sglang_guard.policy.receipt import NO_DIGEST, Bytes, Receipt, Verdict
from tests.unit.clock import Clock, Timed, case

LAYOUT, DIGEST = 6, 77
RECEIPT = Receipt(0, 1, 2, 0, DIGEST, LAYOUT)
GIVING_UP = {
    Wait.ROW: Verdict.MISSING_RECEIPT,
    Wait.REST_OF_ROW: Verdict.UNREADABLE_RECEIPT,
    Wait.BYTES: Verdict.DIGEST_MISMATCH,
}


def look(judge, handoff, missing):
    """What decode does in one step, given the parts that have yet to land."""
    if Wait.ROW in missing:
        judge.row_absent(handoff)
    elif Wait.REST_OF_ROW in missing:
        judge.row_without_receipt(handoff, Verdict.UNREADABLE_RECEIPT)
    else:
        judge.receipt_read(handoff, RECEIPT, Verdict.VERIFIED)
        judge.bytes_digested(handoff, DIGEST + (Wait.BYTES in missing))


class Landing(Timed):
    @initialize()
    def next_handoff(self):
        self.judge, self.handoff = Judge(Settings(), LAYOUT, self.clock), Handoff()
        self.missing, self.missed_at = list(Wait), {}

    @precondition(lambda self: self.missing)
    @rule(bytes_first=st.booleans())
    def land(self, bytes_first):
        self.missing.remove(Wait.BYTES if bytes_first and Wait.BYTES in self.missing else self.missing[0])

    @rule()
    def step(self):
        look(self.judge, self.handoff, self.missing)
        expected = Finding(Verdict.VERIFIED, Bytes.VERIFIED)
        if self.missing:
            awaited = self.missing[0]
            overdue = self.clock() - self.missed_at.setdefault(awaited, self.clock()) >= PATIENCE_S[awaited]
            of_bytes = Bytes.MISMATCH if awaited is Wait.BYTES else Bytes.NOT_ASKED
            expected = Finding(GIVING_UP[awaited], of_bytes) if overdue else None
        assert self.handoff.finding == expected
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
    assert handoff.finding.verdict is Verdict.VERIFIED


@pytest.mark.parametrize(
    "observed", [each for n in range(4) for each in itertools.combinations(("receipt", "digest", "write"), n)], ids=str
)
def test_no_ranks_finding_hides_anothers_refusal(observed):
    judge = Judge(Settings(checks=dict.fromkeys(observed, "observe")), LAYOUT)
    assert (judge.findings[0], len(judge.findings) < 250) == (UNCHECKED, True)  # ranks compare single bytes
    for pair in itertools.combinations(judge.findings[1:], 2):
        agreed = judge.findings[min(map(judge.codes.get, pair))]
        assert judge.refuses(agreed) == any(map(judge.refuses, pair))


def test_an_enforcing_digest_refuses_a_receipt_that_it_cannot_read():
    settings = Settings(checks={"receipt": "observe"})
    assert {Verdict.UNREADABLE_RECEIPT, Verdict.GUARD_ERROR} <= Judge(settings, LAYOUT).refused
    assert not {Verdict.UNREADABLE_RECEIPT, Verdict.GUARD_ERROR} & Judge(settings, NO_DIGEST).refused


@pytest.mark.parametrize(("lands_after", "marks"), [(0.04, Marks.NONE_LEFT), (0.06, Marks.LEFT)])
def test_a_write_that_lands_just_after_done_is_no_false_alarm(lands_after, marks):
    judge, handoff = Judge(Settings(), NO_DIGEST, clock := Clock()), Handoff(marks=None)
    judge.receipt_read(handoff, RECEIPT, Verdict.VERIFIED)
    landing = clock.now + lands_after
    while judge.code(handoff) is None:
        judge.marks_checked(handoff, Marks.LEFT if clock.now < landing else Marks.NONE_LEFT)
        clock.now += 0.003
    assert judge.findings[judge.code(handoff)].marks is marks


def test_metadata_that_lands_just_after_its_row_is_no_false_alarm():
    judge, handoff = Judge(Settings(), NO_DIGEST, clock := Clock()), Handoff()
    for _ in range(2):
        judge.receipt_read(handoff, RECEIPT, Verdict.METADATA_MISMATCH)
        assert handoff.finding is None
        clock.now += 0.04
    judge.receipt_read(handoff, RECEIPT, Verdict.METADATA_MISMATCH)
    assert handoff.finding.verdict is Verdict.METADATA_MISMATCH


def test_an_observed_receipt_does_not_excuse_the_write_check():
    judge, handoff = Judge(Settings(checks={"receipt": "observe"}), NO_DIGEST), Handoff(marks=None)
    judge.receipt_read(handoff, RECEIPT, Verdict.COUNT_MISMATCH)
    assert (judge.awaits_marks(handoff), judge.code(handoff)) == (True, None)
    judge.marks_checked(handoff, Marks.ERROR)
    assert judge.refuses(judge.findings[judge.code(handoff)])
