"""Decode's holds and prefill's fences together, with writes, messages and time in any order."""

from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule

from sglang_guard.policy.fences import FENCE_LIFETIME_S, FenceRequests, RankFences
from sglang_guard.policy.holds import Outcome, PrefillHolds
from tests.unit.clock import Clock, Timed, case

rooms, ranks = st.integers(1, 3), st.sampled_from("ab")


class Fleet(Timed):
    def __init__(self):
        super().__init__()
        self.decode, self.server = PrefillHolds(30, self.clock), FenceRequests(self.clock)
        self.ranks = {name: RankFences(self.clock, limit=2) for name in "ab"}
        self.holds, self.writes = {}, {}

    @rule(room=rooms)
    def abort(self, room):
        if room not in self.holds:
            self.holds[room] = self.decode.add(room, 10)

    @rule(rank=ranks, room=st.none() | rooms)
    def next_chunk(self, rank, room):
        self.ranks[rank].end_write(0)
        self.writes[rank] = room if room and self.ranks[rank].begin_write(0, room) else None

    @rule(rank=ranks)
    def rank_answers(self, rank):
        fences = self.ranks[rank]
        asked = self.server.open_for(rank)
        self.server.answer(rank, [room for room in asked if fences.fence(room) and not fences.is_writing(room)])

    @rule()
    def decode_asks(self):
        asked = [hold.room for hold in self.decode.open()]
        self.server.ask(asked)
        self.decode.confirm(self.server.stopped(asked, len(self.ranks)))

    @invariant()
    def nobody_writes_for_a_confirmed_room(self):
        for hold in self.holds.values():
            self.decode.expire(hold)
            assert hold.outcome in (None, Outcome.CONFIRMED)
            if hold.outcome and self.clock() - hold.since < FENCE_LIFETIME_S:
                assert hold.room not in self.writes.values()


TestFleet = case(Fleet)


def test_without_fences_a_hold_ends_at_the_time_out():
    holds = PrefillHolds(30, clock := Clock())
    hold, holds.has_fences = holds.add(1, 10), False
    for outcome in (None, Outcome.TIMED_OUT):
        clock.now += 15
        holds.expire(hold)
        assert hold.outcome is outcome
