"""A decode rank and a prefill of two ranks, as state machines. Each message is made and delivered in separate steps."""

import msgspec

from sglang_guard.policy.exchange import Answer, Hub, Link, Update
from sglang_guard.policy.fences import RankFences
from sglang_guard.policy.holds import PrefillHolds

DECODE, RANKS = "decode", ("a", "b")


def carried(message, kind):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=kind)


class Legs:
    def __init__(self, clock, unlimited=False):
        self.clock, self.hub = clock, Hub(len(RANKS), clock)
        self.links, self.fences, self.heard = {DECODE: Link(DECODE, True, clock)}, {}, {DECODE: []}
        self.holds = PrefillHolds(self.links[DECODE], 30, unlimited, clock)
        for rank in RANKS:
            self.replace(rank)

    def replace(self, rank):
        self.links[rank], self.fences[rank] = Link(rank, True, self.clock), RankFences(self.clock)
        self.heard.setdefault(rank, [])

    def id_of(self, party):
        return self.links[party]._id

    def update(self, party):
        return carried(self.links[party].update(None if party == DECODE else self.fences[party].writes()), Update)

    def to_hub(self, update):
        self.hub.hear(update)
        return [(link, carried(answer, Answer)) for link, answer in self.hub.answers().items()]

    def to_link(self, link, answer, parties=(DECODE, *RANKS)):
        for party in parties:
            if self.id_of(party) == link:
                notices = self.links[party].hear(answer)
                self.heard[party] += [room for notice in notices for room in notice.rooms]
                self.holds.heard(answer) if party == DECODE else self.fences[party].take(notices, answer)

    def talk(self, parties=(DECODE, *RANKS)):
        for party in parties * 3:
            for answer in self.to_hub(self.update(party)):
                self.to_link(*answer, parties)

    def may_write(self, rank, room):
        return self.fences[rank].has_leases([DECODE]) and not self.fences[rank].is_fenced(room)
