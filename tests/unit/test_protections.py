from hypothesis import given
from hypothesis import strategies as st

from sglang_guard.config import Settings
from sglang_guard.policy.protections import KnownPrefills, State, active, by_mode, unavailable, weakest
from sglang_guard.policy.receipt import Bytes
from sglang_guard.policy.table import BoundedTable
from tests.unit.clock import Clock


def test_a_check_that_lets_a_fault_through_is_not_active():
    assert by_mode(Settings(), "receipt", "does").state is State.ACTIVE
    assert by_mode(Settings(), "receipt", "does", "but lets some pass").state is State.OBSERVING
    assert by_mode(Settings(checks={"receipt": "observe"}), "receipt", "does").state is State.OBSERVING


def test_the_weakest_process_decides():
    ranks = [{"scrub": active("")}, {"scrub": unavailable("why")}, {"scrub": active(""), "skip": active("")}]
    assert weakest(ranks) == {"scrub": unavailable("why"), "skip": active("")}


def test_a_prefill_is_reported_when_it_changes_and_forgotten_when_it_has_gone():
    prefills = KnownPrefills(clock := Clock())
    notes = [("a", Bytes.VERIFIED), ("a", Bytes.MISMATCH), ("b", Bytes.VERIFIED), ("b", Bytes.UNEQUAL_LAYOUT)]
    assert [prefills.note(*note) for note in notes] == [True, False, True, True]
    assert [prefill.bytes_comparable for prefill in prefills.list()] == [True, False]
    for changed in (False, True):
        clock.now += 400
        assert prefills.note("a", Bytes.VERIFIED) == changed
    assert [prefill.address for prefill in prefills.list()] == ["a"]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 6))))
def test_a_bounded_table_keeps_the_newest_live_entries(steps):
    table, put_at = BoundedTable(3, 10, clock := Clock()), {}
    for key, seconds in steps:
        table.put(key, clock())
        put_at.pop(key, None)
        put_at[key] = clock()
        clock.now += seconds
        live = [(key, time) for key, time in list(put_at.items())[-3:] if clock() - time < 10]
        assert [key for key in put_at if key in table] == [key for key, _ in live]
        assert (table.items(), table.has_room_for(9)) == (live, len(live) < 3)
