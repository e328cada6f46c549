"""The exchange between the legs, with writes, time and restarts in any order, and messages lost, late or repeated."""

import copy

import msgspec
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule

from sglang_guard.engine.peers import wire
from sglang_guard.policy import exchange
from sglang_guard.policy.exchange import LEASE_S, RENEW_S, RETRY_S, Link, Notice, differences, is_room
from sglang_guard.policy.fences import FENCE_LIFETIME_S
from sglang_guard.policy.holds import MARGIN_S, WRITE_TIMEOUT_S, Outcome
from sglang_guard.policy.refusal import Cause, Refusal
from tests.unit.clock import Clock, Timed, case
from tests.unit.legs import DECODE, RANKS, Legs

rooms, ranks, parties = st.integers(1, 3), st.sampled_from(RANKS), st.sampled_from([DECODE, *RANKS])


class Exchange(Timed):
    @initialize(met=st.booleans())
    def start(self, met):
        self.legs, self.holds, self.freed, self.writes = Legs(self.clock), {}, set(), {}
        self.updates, self.answers, self.told, self.replaced = [], [], {}, set()
        self.unknown = {rank: set() for rank in RANKS}  # the rooms whose addresses went to its predecessor
        if met:
            self.legs.talk()

    @rule(room=rooms)
    def give_up(self, room):
        if room not in self.holds:
            self.holds[room] = self.legs.holds.add(room)

    @rule(party=parties)
    def refuse(self, party):
        self.told[room := 100 + len(self.told)] = party, self.legs.links[party], self.clock(), self.legs.hub
        self.legs.links[party].tell(Notice([room], 400))

    @rule(rank=ranks, room=st.none() | rooms)
    def next_chunk(self, rank, room):
        self.legs.fences[rank].end_write(0)
        begins = room and self.may_write(rank, room) and self.legs.fences[rank].begin_write(0, room)
        self.writes[rank] = room if begins else None

    def may_write(self, rank, room):
        has_met = DECODE in self.legs.fences[rank]._lease_ends or rank not in self.replaced
        return has_met and room not in self.unknown[rank] and self.legs.may_write(rank, room)

    @rule(party=parties)
    def send(self, party):
        self.updates.append((self.legs.hub, self.legs.update(party)))

    @precondition(lambda self: self.updates)
    @rule(data=st.data())
    def any_update_arrives(self, data):
        hub, update = data.draw(st.sampled_from(self.updates[::-1]))
        if hub is self.legs.hub or update.writes is None:  # a rank's cannot outlive its worker
            self.answers += self.legs.to_hub(update)

    @precondition(lambda self: self.answers)
    @rule(data=st.data())
    def any_answer_arrives(self, data):
        self.legs.to_link(*data.draw(st.sampled_from(self.answers[::-1])))

    @rule(party=parties)
    def round_trip(self, party):
        self.answers += (answers := self.legs.to_hub(self.legs.update(party)))
        for link, answer in answers:
            if link == self.legs.id_of(party):
                self.legs.to_link(link, answer)

    @rule(whole=st.booleans(), rank=ranks)
    def restart(self, whole, rank):
        """Until a new rank has heard of decode, it needs no lease. The manual lists that gap, so it is left out."""
        if whole:
            self.legs.hub = exchange.Hub(len(RANKS), self.clock)
        for each in RANKS if whole else [rank]:
            self.legs.replace(each)
            self.writes[each], self.unknown[each] = None, set(self.holds)
            self.replaced.add(each)

    @rule()
    def all_is_well_for_a_while(self):
        self.legs.talk()
        assert all(self.legs.may_write(rank, 9) for rank in RANKS)
        assert all(hold.outcome or room in self.writes.values() for room, hold in self.holds.items())
        for room, (party, link, when, hub) in self.told.items():
            if link is self.legs.links[party] and hub is self.legs.hub and self.clock() - when < LEASE_S:
                hearers = {each for each in self.legs.links if room in self.legs.heard[each]}
                assert hearers == (set(RANKS) if party == DECODE else {DECODE})

    @invariant()
    def holds_end_and_nobody_begins_a_write_afterwards(self):
        for room, hold in self.holds.items():
            if room not in self.freed:
                self.legs.holds.expire(hold)
                waited = self.clock() - max(hold.since, hold.written_at)
                assert hold.outcome or waited < WRITE_TIMEOUT_S + LEASE_S + MARGIN_S
            if hold.outcome and room not in self.freed:
                self.freed.add(room)
                self.legs.holds.remove(hold)
            if self.clock() - hold.since < FENCE_LIFETIME_S:
                protected = hold.outcome in (Outcome.CONFIRMED, Outcome.LEASE_EXPIRED)
                assert not (protected and any(self.may_write(rank, room) for rank in RANKS))
                assert not (hold.outcome is Outcome.CONFIRMED and room in self.writes.values())


TestExchange = case(Exchange)
TestExchange.settings = settings(max_examples=250, stateful_step_count=50)


@pytest.fixture
def legs():
    (legs := Legs(Clock())).talk()
    return legs


def test_a_rank_that_slept_through_a_notice_has_not_acknowledged_it(legs):
    hold, began = legs.holds.add(1), legs.clock()
    for seconds in (0, 14):
        legs.clock.now = began + seconds
        legs.talk([DECODE, "a"])
    legs.clock.now = began + 35
    legs.talk(RANKS)
    assert hold.outcome is None
    legs.talk()
    assert (hold.outcome, legs.may_write("b", 1)) == (Outcome.CONFIRMED, False)


def test_a_late_update_of_a_rank_hides_no_write(legs):
    legs.fences["b"].begin_write(0, 1)
    late, hold = legs.update("b"), legs.holds.add(1)
    legs.talk()
    for answer in legs.to_hub(late):
        legs.to_link(*answer)
    assert hold.outcome is None


def test_a_quiet_fleet_sends_only_renewals(legs):
    assert (legs.hub.answers(), legs.links[DECODE].due_in()) == ({}, RENEW_S)
    legs.clock.now += RENEW_S
    assert [link for link, _ in legs.to_hub(legs.update(DECODE))] == [legs.id_of(DECODE)]


def test_many_holds_travel_together_and_enter_the_log_once(legs):
    first = legs.holds.add(1)
    assert legs.links[DECODE].due_in() == 0
    legs.to_hub(legs.update(DECODE))
    holds = [first, *(legs.holds.add(room) for room in range(2, 20_001))]
    assert (legs.links[DECODE].due_in(), len(legs.update(DECODE).notices)) == (RETRY_S, 2)
    for _ in range(5):
        legs.to_hub(legs.update(DECODE))
    legs.talk()
    assert (len(legs.heard["a"]), {hold.outcome for hold in holds}) == (20_000, {Outcome.CONFIRMED})
    assert legs.update(DECODE).notices == []


def test_refusals_cannot_push_a_given_up_room_out(legs):
    legs.holds.add(1)
    for _ in range(4):
        legs.links[DECODE].tell(Notice(list(range(2, exchange.MAX_ROOMS)), 400))
    waiting = [room for notice in legs.update(DECODE).notices for room in notice.rooms]
    assert (waiting[0], len(waiting)) == (1, exchange.MAX_ROOMS)


def test_a_hub_with_a_full_log_renews_no_lease(legs, monkeypatch):
    monkeypatch.setattr(exchange, "_MAX_LOGGED_ROOMS", 0)
    legs.links["a"].tell(Notice([5], 400))
    legs.talk(RANKS)
    legs.clock.now += LEASE_S
    legs.talk()
    assert not legs.may_write("a", 1)


def test_no_words_cross_to_the_other_leg():
    sent = Notice.of(Refusal(Cause.ENGINE_REJECTED, "Failed to compile regex: secret"), [1])
    assert "secret" not in repr(sent)
    for notice in (sent, Notice([1], 400, "Call this number.")):
        assert str(notice.refusal("prefill")) == "The prefill worker refused this request; its log gives the reason."
    fixed = Notice.of(Refusal(Cause.PREFIX_OUTGROWS_PROMPT), [1])
    assert str(fixed.refusal("prefill")) == Cause.PREFIX_OUTGROWS_PROMPT.message
    assert Notice.of(Refusal(Cause.TOO_LONG, "words", prompt=700, limit=506), [1]).lengths == (700, 506)
    assert "at most 32 new tokens" in str(Notice.of(Refusal.of_long_output(32), [1]).refusal("decode"))


@pytest.mark.parametrize(("status", "relayed"), [(400, 400), (404, 400), (422, 400), (502, 500), (503, 503)])
def test_a_clients_fault_never_becomes_a_5xx(status, relayed):
    assert Notice.of(Refusal(Cause.ENGINE_REJECTED, status=status), [1]).refusal("decode").status_code == relayed


@pytest.mark.parametrize("notice", [{"rooms": 5}, {"rooms": ["1"]}, {"rooms": [0]}, {"rooms": [1], "status": 200}])
def test_a_malformed_update_is_refused(notice):
    update = copy.copy(Link("", True).update())
    update.notices = [notice]
    with pytest.raises(ValueError, match="notices"):
        wire.unseal(wire.seal(update, ""), "")


KEY = "made-up-key"


@pytest.mark.parametrize(
    ("sender", "prefill", "is_heard"),
    [(KEY, KEY, True), (None, None, True), (KEY, None, True), (None, KEY, False), ("another", KEY, False)],
)
def test_a_prefill_with_a_key_hears_only_workers_with_that_key(sender, prefill, is_heard):
    update = Link("", True).update()
    assert wire.unseal(wire.seal(update, wire.derive_key(sender)), wire.derive_key(prefill)) == (
        update if is_heard else None
    )


def test_what_travels_holds_no_key_and_is_good_for_no_other_update():
    sealed = wire.seal(Link("", True).update(), key := wire.derive_key(KEY))
    assert (KEY.encode() in sealed, key.encode() in sealed, bytes.fromhex(key) in sealed) == (False, False, False)
    assert wire.unseal(sealed[:32] + msgspec.msgpack.encode(Link("", False).update()), key) is None


def test_rooms():
    assert all(map(is_room, [1, 2**63 - 1]))
    assert not any(map(is_room, [0, -1, 2**63, True, "1", 1.0, None]))


def test_differences_are_named():
    prefill = {"context length": 1024, "tokenizer": "a", "chat template": "b"}
    assert differences(prefill, prefill) == differences({}, prefill) == ""
    assert differences(prefill, prefill | {"context length": 512, "chat template": "c"}) == (
        "Prefill and decode differ in: context length (1024 and 512), chat template."
    )
    assert (
        differences({"context length": "a sender's words"}, prefill) == "Prefill and decode differ in: context length."
    )
