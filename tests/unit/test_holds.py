"""How long decode's holds last, against prefill's fences and leases. test_exchange.py tries every order of events."""

import pytest

from sglang_guard.policy.exchange import Link
from sglang_guard.policy.fences import ParkedChunks
from sglang_guard.policy.holds import Bound, Hold, Outcome, PrefillHolds, protection
from sglang_guard.policy.protections import State
from tests.unit.clock import Clock
from tests.unit.legs import DECODE, Legs


@pytest.fixture
def pair():
    pair = Legs(Clock())
    pair.talk()
    return pair


def seconds_until_end(pair, hold, each_second=lambda: None):
    while hold.outcome is None and pair.clock() - hold.since < 1000:
        pair.clock.now += 1
        each_second()
        pair.holds.expire(hold)
    return pair.clock() - hold.since, hold.outcome


def test_a_renewal_that_lay_in_a_buffer_gives_a_thawed_prefill_no_lease(pair):
    buffered, hold = pair.update(DECODE), pair.holds.add(1)
    assert seconds_until_end(pair, hold) == (20, Outcome.LEASE_EXPIRED)
    pair.holds.remove(hold)
    pair.to_hub(buffered)
    pair.talk(["a"])
    assert not pair.may_write("a", 2)
    pair.talk()
    assert ([pair.may_write("a", room) for room in (1, 2)], pair.update(DECODE).notices) == ([False, True], [])


def test_a_request_may_wait_on_a_healthy_prefill_for_an_hour(pair):
    for second in range(3600):
        pair.clock.now += 1
        for party in [DECODE] * (second % 3 == 0) + ["a"]:
            for answer in pair.to_hub(pair.update(party)):
                pair.to_link(*answer)
        assert pair.may_write("a", 1)


def test_a_hold_lasts_for_as_long_as_a_living_prefill_is_writing(pair):
    pair.fences["b"].begin_write(0, 1)
    hold = pair.holds.add(1)
    assert seconds_until_end(pair, hold, pair.talk) == (1000, None)
    pair.holds.give_up(hold)
    assert hold.outcome is None
    pair.fences["b"].end_write(0)
    pair.talk()
    assert hold.outcome is Outcome.CONFIRMED


@pytest.mark.parametrize(("silent", "seconds"), [("the worker", 30), ("the rank", 34)])
def test_it_ends_when_that_prefill_goes_silent(pair, silent, seconds):
    pair.fences["b"].begin_write(0, 1)
    hold = pair.holds.add(1)
    pair.talk()
    each_second = (
        (lambda: pair.talk([DECODE, "a"])) if silent == "the rank" else lambda: pair.holds.missed(pair.clock())
    )
    assert seconds_until_end(pair, hold, each_second) == (seconds, Outcome.TIMED_OUT)


def test_a_failed_write_that_may_still_land_is_held_and_ends_as_not_protected(pair):
    pair.fences["b"].begin_write(0, 1)
    pair.fences["b"].write_failed(0)
    pair.fences["b"].end_write(0)
    assert seconds_until_end(pair, pair.holds.add(1), pair.talk) == (30, Outcome.TIMED_OUT)


def test_without_fences_a_hold_ends_at_the_time_out_which_counts_from_the_silence(pair):
    pair.holds.heard(None)
    pair.holds.missed(pair.clock())
    pair.clock.now += 16
    assert seconds_until_end(pair, pair.holds.add(1)) == (14, Outcome.TIMED_OUT)


@pytest.mark.parametrize(("was_writing", "outcome"), [(False, Outcome.LEASE_EXPIRED), (True, Outcome.TIMED_OUT)])
def test_a_hold_within_the_bound_waits_five_minutes_for_a_silent_prefill(pair, was_writing, outcome):
    if was_writing:
        pair.fences["b"].begin_write(0, 1)
    (hold := pair.holds.add(1)).outlasts_silence = True
    if was_writing:
        pair.talk()
    assert seconds_until_end(pair, hold, lambda: pair.holds.missed(pair.clock())) == (300, outcome)


def test_a_write_that_failed_during_a_partition_gets_its_time_out_from_when_that_heals(pair):
    pair.fences["b"].begin_write(0, 1)
    (hold := pair.holds.add(1)).outlasts_silence = True
    pair.holds.missed(pair.clock())
    pair.clock.now += 40
    pair.fences["b"].write_failed(0)
    pair.fences["b"].end_write(0)
    pair.holds.expire(hold)
    pair.talk()
    assert seconds_until_end(pair, hold, pair.talk) == (70, Outcome.TIMED_OUT)


def test_an_unlimited_hold_outlasts_the_lease():
    (pair := Legs(Clock(), unlimited=True)).talk()
    assert seconds_until_end(pair, pair.holds.add(1)) == (1000, None)


def test_a_replaced_rank_confirms_in_its_predecessors_place(pair):
    pair.replace("b")
    hold = pair.holds.add(1)
    pair.talk()
    assert hold.outcome is Outcome.CONFIRMED


def test_a_prefill_is_known_to_have_no_fences_until_it_is_silent_and_has_no_holds():
    holds = PrefillHolds(Link("", True), 30, False, Clock())
    holds.heard(None)
    hold = holds.add(1)
    holds.missed(0)
    assert not holds.has_fences
    holds.remove(hold)
    holds.missed(0)
    assert holds.has_fences


def test_the_state_of_held_pages_names_the_prefills_without_fences():
    found = protection(["c:1", "b:1"])
    assert (found.state, "b:1 (and 1 more) has no fences" in found.reason) == (State.UNAVAILABLE, True)


def test_parked_chunks_keep_their_order_and_do_not_wait_for_ever():
    parked = ParkedChunks(clock := Clock())
    for room, chunk in [(1, "a"), (2, "b"), (2, "c")]:
        parked.park(room, chunk)
    assert [parked.take(lambda room: room == 2, 10) for _ in range(3)] == [(2, "b"), (2, "c"), None]
    clock.now += 10
    assert (parked.take(lambda room: False, 10), parked.rooms) == ((1, "a"), {})


@pytest.mark.parametrize("occupies", [(250, 1, 0), (1, 5, 0), (1, 1, 2)], ids=["pages", "rows", "state slots"])
def test_the_bound_is_reached_by_whatever_runs_out_first(occupies):
    bound, hold = Bound([1000, 20, 8], 25), Hold(1, 1, 0, occupies)
    bound.count(hold, +1)
    assert bound.is_reached
    bound.count(hold, -1)
    assert not bound.is_reached
