"""Decode's side of held pages. A hold keeps a failed transfer's pages out of use while prefill may still write them.

SGLang frees such pages at once up to 0.5.20, and after at most 30 s from 0.5.21. A write that lands later changes
another request's answer. A healthy prefill confirms within milliseconds that it has stopped. For one that is frozen,
killed or unreachable, the lease (see exchange.py) says when it can begin no further write.

A lease does not stop a write that has begun. That can still land if a freeze or a partition ends, and has either
outlasted SILENCE_S or left more holds than the bound. Also, a prefill that has just restarted knows of no lease until
decode has reached it again, which takes up to 4 s.
"""

from __future__ import annotations

import enum
import math
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from sglang_guard.policy.exchange import LEASE_S, Answer, Link
from sglang_guard.policy.protections import Protection, active, unavailable
from sglang_guard.policy.table import Clock

MARGIN_S = 5.0  # after a lease's end, for a write that began just before it
WRITE_TIMEOUT_S = 30.0  # after which Mooncake reports a write as failed
# Mooncake over TCP can send a write again when a partition heals, though it has reported the write as failed and the
# lease has run out. So the holds that fit within the bound wait this long for a silent prefill. The others end with the
# lease, or one vanished prefill would stop every decode.
SILENCE_S = 300.0
_STILL_WRITING_S = 5.0  # how long prefill's report that it is writing counts as current
OVERDUE_S = 2.0  # a healthy prefill confirms long before
Port = tuple[str, int]


class Outcome(enum.Enum):
    CONFIRMED = "confirmed"  # prefill said that it has stopped writing
    PREFILL_GONE = "prefill_gone"  # its host says that its processes have ended
    LEASE_EXPIRED = "lease_expired"  # it is silent, and has promised to begin no write by now
    TIMED_OUT = "timed_out"  # it has promised nothing, or may still be writing: these pages were not protected
    RELEASED = "released"  # an operator said that prefill is dead


@dataclass(eq=False, slots=True)
class Hold:
    room: int
    notice: int  # the number of the notice that gives the room up
    since: float
    occupies: Sequence[int] = ()  # how much of each thing that can run out: pages, request rows, each kind of state
    writers: Sequence[Port] = ()  # the prefill ranks that have the pages' addresses
    outlasts_silence: bool = False  # whether it waits SILENCE_S for a silent prefill
    unsettled: bool = False  # whether prefill's last answer said that a write may yet land
    written_at: float = -math.inf  # when prefill last said that it was writing
    outcome: Outcome | None = None


class PrefillHolds:
    """What one decode rank holds for one prefill. The scheduler adds and removes holds; a thread reports answers."""

    def __init__(self, link: Link, timeout: float, unlimited: bool, clock: Clock = time.monotonic) -> None:
        """`timeout` is how long SGLang itself would wait. If `unlimited`, only a prefill without fences times out."""
        self.holds: dict[int, Hold] = {}  # by id()
        self.has_fences = True  # false for a prefill that is stock, has another format, holds no pages or uses Mori
        self._link = link
        self._timeout, self._unlimited, self._clock = timeout, unlimited, clock
        self._leased_since: float | None = None
        self._silent_since: float | None = None
        self._back_at = -math.inf  # when the last silence ended

    def add(self, room: int) -> Hold:
        hold = Hold(room, self._link.give_up(room), self._clock())
        self.holds[id(hold)] = hold
        return hold

    def remove(self, hold: Hold) -> None:
        del self.holds[id(hold)]

    def open(self) -> list[Hold]:
        return [hold for hold in list(self.holds.values()) if hold.outcome is None]

    def heard(self, answer: Answer | None) -> None:
        """Take prefill's answer, which is None if it has no hub for this decode."""
        if answer is not None and self._silent_since is not None:
            self._back_at = self._clock()
        self.has_fences, self._silent_since = answer is not None and answer.writes.can_fence, None
        if answer is None or not self.has_fences:
            self._leased_since = None
            return
        self._leased_since = (self._leased_since or self._clock()) if answer.acknowledged >= 0 else None
        for hold in self.open():
            hold.unsettled = hold.room in answer.writes.unsettled
            if hold.room in answer.writes.writing:
                hold.written_at = self._clock()
            if hold.notice <= answer.acknowledged and not hold.unsettled:
                end([hold], Outcome.CONFIRMED)

    def missed(self, asked_at: float) -> None:
        self._silent_since = self._silent_since or asked_at
        if not self.holds:  # a prefill without fences may come back with them, as in an upgrade
            self.has_fences = True

    def note_closed(self, ports: set[Port]) -> None:
        """End the holds whose writers are all among these ports. They and the bootstrap port refuse connections."""
        end((hold for hold in self.open() if hold.writers and ports.issuperset(hold.writers)), Outcome.PREFILL_GONE)

    def expire(self, hold: Hold) -> None:
        """End the hold if it has waited for a confirmation for long enough.

        While a living prefill says that it is writing, the hold does not end, however long the write stalls.
        """
        now, leased_since = self._clock(), self._leased_since
        if self._unlimited and self.has_fences:
            return
        if hold.outlasts_silence and leased_since is not None and now < hold.since + SILENCE_S:
            was_silent_lately = self._silent_since is not None or now < self._back_at + WRITE_TIMEOUT_S
            if was_silent_lately or not hold.unsettled:  # a prefill that answers gets only the time-out for a write
                return
        if leased_since is not None and not hold.unsettled:
            if now >= max(hold.since, leased_since) + LEASE_S + MARGIN_S:
                end([hold], Outcome.LEASE_EXPIRED)
            return
        # SGLang takes some 15 s to fail the requests of a silent prefill, and that counts towards the time-out.
        began = max(min(hold.since, self._silent_since or hold.since), hold.written_at)
        if now >= began + (max(self._timeout, WRITE_TIMEOUT_S) if self.has_fences else self._timeout):
            end([hold], Outcome.TIMED_OUT)

    def give_up(self, hold: Hold) -> None:
        """End a hold for which the whole worker has waited for too long, unless prefill is still writing."""
        if self._clock() - hold.written_at >= _STILL_WRITING_S:
            end([hold], Outcome.TIMED_OUT)

    def outcome_of(self, hold: Hold) -> Outcome:
        """How a hold has ended. If another rank ended it, this one was a moment from doing so, for the same reason."""
        if hold.outcome is not None or self._clock() - hold.since < LEASE_S:
            return hold.outcome or (Outcome.CONFIRMED if self.has_fences else Outcome.TIMED_OUT)
        return Outcome.LEASE_EXPIRED if self._leased_since and not hold.unsettled else Outcome.TIMED_OUT

    def is_overdue(self) -> bool:
        oldest = next(iter(self.holds.values()), None)
        return oldest is not None and self._clock() - oldest.since >= OVERDUE_S


class Bound:
    """How much the holds of one decode rank occupy, over all prefills, against a share of what there is.

    The share applies to the pages, to the rows and to each kind of state slot. It only stops new reservations, so
    requests that already have pages can take the total past it. A tenant who cancels in a loop cannot reach it with a
    guarded prefill, which confirms at once. With a stock one before 0.5.21, each cancellation holds for the whole
    time-out.
    """

    def __init__(self, capacities: Sequence[int], percent: int) -> None:
        self.limits = [max(1, capacity * percent // 100) for capacity in capacities]
        self.occupied, self.is_reached = [0] * len(capacities), False

    def count(self, hold: Hold, sign: int) -> None:
        for i, amount in enumerate(hold.occupies):
            self.occupied[i] += sign * amount
        self.is_reached = any(occupied >= limit for occupied, limit in zip(self.occupied, self.limits, strict=True))


def protection(unfenced: Collection[str] = (), with_other_key: Collection[str] = ()) -> Protection:
    """The state of held pages, given the addresses of the prefills that give this decode no fences."""
    if unfenced:
        more = f" (and {len(unfenced) - 1} more)" if len(unfenced) > 1 else ""
        lack = (
            "has an --api-key that this worker lacks"
            if min(unfenced) in with_other_key
            else "has no fences, or those of another format"
        )
        return unavailable(f"Prefill {min(unfenced)}{more} {lack}, so its holds end by time-out, unprotected.")
    return active("Decode keeps an ended request's pages while prefill may write them.")


def end(holds: Iterable[Hold], outcome: Outcome) -> None:
    for hold in holds:
        hold.outcome = hold.outcome or outcome
