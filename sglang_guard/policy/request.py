"""One leg of a request in a front end, from its arrival until every item has an output or either leg refuses it."""

from __future__ import annotations

import enum
import time
from typing import NamedTuple

from sglang_guard.policy.notice import Notice
from sglang_guard.policy.refusal import MESSAGES, VERDICT_MESSAGES, Cause
from sglang_guard.policy.table import Clock

# Most notices give no reason, because it may quote the request. If the request is at fault, this leg will find the same
# reason. So it is left to finish its own checks, and its scheduler ends the request. This is the longest wait for that.
OWN_WORDS_S = 10.0
# Meanwhile the scheduler is told this often, since the request may not have reached it yet.
WITHDRAW_EVERY_S = 0.3
# The other leg's abort reaches our scheduler by a shorter way than its notice reaches this process.
NOTICE_LAG_S = 0.2


class Failure(NamedTuple):
    status: int
    message: str

    @property
    def is_verdict(self) -> bool:
        """Whether decode refused a finished hand-off. Prefill's leg is then over already."""
        return self.message in VERDICT_MESSAGES

    @property
    def may_be_peers(self) -> bool:
        """When the other leg refuses, this one ends with a transfer error of SGLang's, or because it is withdrawn."""
        return (self.status >= 500 and self.message not in MESSAGES) or self.message == Cause.PEER_REFUSED.message


# SGLang has aborted a leg before its hand-off was over, and gives that no status.
ABORTED = Failure(500, "This request was aborted.")
HUNG_UP = Failure(400, "")


class Ending(NamedTuple):
    failure: Failure  # what the client gets
    by_peer: bool  # whether that is the other leg's refusal
    tell_peer: bool
    withdraw: bool  # whether the scheduler may still hold items, and must be told to end them


class HangUp(enum.Enum):
    NOTHING = enum.auto()
    WITHDRAW = enum.auto()  # the other leg has refused, so end this one
    END_BOTH = enum.auto()  # SGLang may end this leg, and tells the other only if their transfer has begun
    LISTEN = enum.auto()  # a router hangs up on one leg when the other refuses, so a notice may still come


class Leg:
    def __init__(self, enforced: bool, clock: Clock = time.monotonic) -> None:
        self.waiting = True
        self.rooms = 0  # one for each item, once the request is known to have a peer
        self._enforced, self._clock = enforced, clock
        self._notice: Notice | None = None
        self._interrupt_at = 0.0
        self._answered: set[int] = set()

    def hear(self, notice: Notice) -> bool:
        """Note that the other leg has ended the request, and say whether that is news."""
        if self._notice is not None or not self.waiting:
            return False
        self._notice, self._interrupt_at = notice, self._clock() + (0 if notice.message else OWN_WORDS_S)
        return True

    def interrupt_in(self) -> float | None:
        """The seconds left until this leg is ended on the other's notice, or None if it is not to be."""
        if self._notice is None or not (self._enforced and self.waiting):
            return None
        return max(0.0, self._interrupt_at - self._clock())

    def answer(self, item: int | None) -> None:
        """Note an output of one item, or with None of the whole request."""
        if item is not None:
            self._answered.add(item)
        if item is None or len(self._answered) >= self.rooms:
            self.waiting = False

    def notice_is_due(self, own: Failure) -> bool:
        """Whether to wait NOTICE_LAG_S before ending with this failure."""
        return bool(self.rooms and self._enforced and self._notice is None and own.may_be_peers)

    def end(self, own: Failure | None) -> Ending:
        """End with this leg's own failure, or with None on the other leg's notice."""
        self.waiting = False
        notice = self._notice if self._enforced else None
        withdraw = self._enforced and (notice is not None or self.rooms > 1)
        if notice is not None and (own is None or own.may_be_peers):
            return Ending(Failure(notice.status, notice.text), by_peer=True, tell_peer=False, withdraw=withdraw)
        assert own is not None
        return Ending(own, by_peer=False, tell_peer=not own.is_verdict or self.rooms > 1, withdraw=withdraw)

    def hang_up(self, safe_to_end: bool) -> HangUp:
        """It is not `safe_to_end` a leg whose pages would be freed while the other may still write to them."""
        was_waiting, self.waiting = self.waiting, False
        if not (was_waiting and self.rooms and self._enforced):
            return HangUp.NOTHING
        if self._notice is not None:
            return HangUp.WITHDRAW
        return HangUp.END_BOTH if safe_to_end else HangUp.LISTEN
