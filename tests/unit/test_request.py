"""One leg's wait in the front end, and the notices that end it, with their events in any order."""

from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule

from sglang_guard.policy.notice import LIFETIME_S, Inbox, Notice, NoticeLog
from sglang_guard.policy.refusal import Cause
from sglang_guard.policy.request import ABORTED, OWN_WORDS_S, Failure, HangUp, Leg
from tests.unit.clock import Timed, case

OWN, TRANSFER, VERDICT = Failure(400, "own"), Failure(500, "transfer"), Failure(500, Cause.DIGEST_MISMATCH.message)
# Found before the hand-off is over. The other leg then fails too, and its notice must not replace the cause.
EARLY = [Failure(cause.status, cause.message) for cause in (Cause.UNWRITTEN_LOAD, Cause.HELD_LIMIT)]
# How a leg ends because the other has.
ECHOES = [TRANSFER, ABORTED, Failure(400, Cause.PEER_REFUSED.message)]


class Waiting(Timed):
    @initialize(enforced=st.booleans(), rooms=st.integers(0, 3))
    def arrive(self, enforced, rooms):
        self.leg, self.enforced, self.notice, self.answered = Leg(enforced, self.clock), enforced, None, set()
        self.leg.rooms = rooms

    def ended(self):
        assert not self.leg.waiting
        assert (self.leg.hear(Notice("decode", (1,), 400)), self.leg.interrupt_in()) == (False, None)
        assert self.leg.hang_up(True) is HangUp.NOTHING
        self.arrive(self.enforced, self.leg.rooms)

    @precondition(lambda self: self.leg.rooms)
    @rule(status=st.sampled_from([400, 503]), message=st.sampled_from(["", "too long"]))
    def hear(self, status, message):
        notice = Notice("decode", (1,), status, message)
        assert self.leg.hear(notice) == (self.notice is None)
        if self.notice is None:
            self.notice, self.due = notice, self.clock() + (0 if message else OWN_WORDS_S)

    @rule(item=st.integers(0, 2))
    def stream(self, item):
        self.answered.add(item % max(1, self.leg.rooms))
        self.leg.answer(item % max(1, self.leg.rooms))
        assert self.leg.waiting == (len(self.answered) < self.leg.rooms)
        if not self.leg.waiting:
            self.ended()

    @rule(own=st.sampled_from([OWN, VERDICT, *EARLY, *ECHOES]))
    def fail(self, own):
        binding = self.notice is not None and self.enforced
        assert self.leg.notice_is_due(own) == bool(own in ECHOES and self.enforced and self.leg.rooms and not binding)
        ending = self.leg.end(own)
        assert ending.failure == ((self.notice.status, self.notice.text) if binding and own in ECHOES else own)
        # The other leg ends too: it has refused, it is told, or its only hand-off was over.
        assert ending.by_peer != ending.tell_peer or (own is VERDICT and self.leg.rooms <= 1)
        assert ending.withdraw == (binding or (self.enforced and self.leg.rooms > 1))
        self.ended()

    @precondition(lambda self: self.leg.interrupt_in() == 0)
    @rule()
    def interrupt(self):
        assert self.leg.end(None) == ((self.notice.status, self.notice.text), True, False, True)
        self.ended()

    @rule(safe=st.booleans())
    def hang_up(self, safe):
        expected = HangUp.WITHDRAW if self.notice else HangUp.END_BOTH if safe else HangUp.LISTEN
        assert self.leg.hang_up(safe) is (expected if self.enforced and self.leg.rooms else HangUp.NOTHING)
        self.ended()

    @invariant()
    def a_notice_ends_the_leg_in_time(self):
        assert self.leg.interrupt_in() == (max(0, self.due - self.clock()) if self.notice and self.enforced else None)


class Notices(Timed):
    """A decode follows one prefill's log, while requests and notices for a few rooms come and go."""

    rooms = st.integers(1, 3)

    def __init__(self):
        super().__init__()
        self.log, self.inbox, self.cursor = NoticeLog(self.clock), Inbox("decode", self.clock), 0
        self.unfetched, self.early, self.listening, self.heard, self.expected = [], {}, set(), [], []

    @rule(room=rooms, leg=st.sampled_from(["prefill", "decode"]))
    def post(self, room, leg):
        self.log.post(notice := Notice(leg, (room,), 400, str(self.log.last)))
        self.unfetched.append((self.clock(), notice))

    @rule()
    def follow(self):
        fetched, self.cursor = self.log.after(self.cursor), self.log.last
        assert fetched == [notice for posted, notice in self.unfetched if self.clock() - posted < LIFETIME_S]
        self.unfetched = []
        for notice in fetched:
            self.inbox.deliver(notice)
            if notice.leg == "prefill" and notice.rooms[0] in self.listening:
                self.expected.append(notice)
            elif notice.leg == "prefill":
                self.early[notice.rooms[0]] = self.clock(), notice

    @rule(room=rooms)
    def arrive_or_leave(self, room):
        assert self.inbox.in_use(room) == (room in self.listening)
        self.listening ^= {room}
        if room not in self.listening:
            return self.inbox.stop_listening(room)
        self.inbox.listen(room, self.heard.append)
        delivered, notice = self.early.pop(room, (0, None))
        self.expected += [notice] if self.clock() - delivered < LIFETIME_S else []

    @invariant()
    def each_request_hears_the_other_legs_recent_notices_once(self):
        assert self.heard == self.expected


TestWaiting, TestNotices = case(Waiting), case(Notices)
