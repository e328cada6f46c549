import pytest

from sglang_guard.policy.local_copies import Copy, Found, cause_of, scrub_state
from sglang_guard.policy.protections import State, active, off, unavailable
from sglang_guard.policy.refusal import Cause


@pytest.mark.parametrize(
    ("copy", "ranks", "cause"),
    [
        (Copy.LOAD, [Found.NO_COPY, Found.WRITTEN], None),
        (Copy.LOAD, [Found.WRITTEN, Found.UNWRITTEN], Cause.UNWRITTEN_LOAD),
        (Copy.RESTORE, [Found.ERROR, Found.UNWRITTEN], Cause.UNWRITTEN_RESTORE),
        (Copy.RESTORE, [Found.ERROR, Found.WRITTEN], Cause.WRITE_CHECK_ERROR),
    ],
)
def test_the_worst_rank_decides(copy, ranks, cause):
    assert cause_of(copy, max(ranks)) is cause


@pytest.mark.parametrize(
    ("of_handoffs", "copies", "gaps", "state", "words"),
    [
        (off("none"), [], [], State.OFF, "none"),
        (off("none"), [Copy.LOAD], [], State.ACTIVE, "before each load."),
        (active("yes"), [Copy.RESTORE], [], State.ACTIVE, "before each hand-off and each restore."),
        (active("yes"), [Copy.LOAD], ["a vendor's cache"], State.UNAVAILABLE, "a vendor's cache"),
        (unavailable("no"), [Copy.LOAD], [], State.UNAVAILABLE, "no"),
    ],
)
def test_scrub_is_active_only_if_it_covers_every_copy(of_handoffs, copies, gaps, state, words):
    found = scrub_state(of_handoffs, copies, gaps)
    assert (found.state, words in found.reason) == (state, True)
