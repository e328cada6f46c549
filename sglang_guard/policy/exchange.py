"""The exchange between the legs' schedulers: which rooms have ended, and which may still be written.

A prefill worker has one *hub*, and every rank of both legs has a *link* to it. A link sends *updates*, and the hub
sends an *answer* to each update and whenever it has news. Each message says all that the other side may have missed, so
any may be lost, late or repeated, and either side may restart. A request that goes well causes no message.

A *notice* says that rooms have ended. When decode sends one with no status, it gives up those rooms' pages. Each
prefill rank then *fences* the rooms: it begins no further write for them.

A decode that cannot reach prefill cannot ask for a fence, so a prefill rank begins a write for a decode only while it
has a *lease* from it. A lease runs for LEASE_S from a *stamp*, a reading of the hub's clock that decode sends back. An
update that lay in a buffer while prefill was frozen therefore grants no lease. Every update has all the notices that
some rank may lack, and a rank fences their rooms before it takes the lease. So no lease permits a write for a room for
longer than LEASE_S after decode gave it up.
"""

from __future__ import annotations

import itertools
import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from sglang_guard.policy.refusal import Cause, Refusal
from sglang_guard.policy.table import BoundedTable, Clock

LEASE_S = 15.0
RENEW_S = 3.0  # the longest time between two updates from a decode rank
# A notice is kept this long, so that it outlives each lease that was granted with it and can end a request that arrives
# late. A router must not reuse a room within that time.
LIFETIME_S = 2 * LEASE_S
RETRY_S = 0.5
MAX_LINKS = 2**16
MAX_ROOMS = 2**16  # a link keeps this many rooms of unacknowledged refusals, and at least as many that were given up
_RANK_EVERY_S = 1.0  # between a prefill rank's updates. Its leases are up to twice this much shorter than the hub's.
_WHILE_WRITING_S = 0.05
_RANK_SILENCE_S = 5.0
_MAX_LOGGED_ROOMS = 2**21  # beyond this, the hub ignores decode's updates, and so renews no lease

Room = Annotated[int, Meta(gt=0, le=2**63 - 1)]
_Name = Annotated[str, Meta(max_length=256)]
_Count = Annotated[int, Meta(ge=0)]


def is_room(value: object) -> bool:
    """Zero means "not written yet" in the metadata row, and SGLang cannot store more than 63 bits there."""
    return type(value) is int and 0 < value < 2**63


class Notice(Struct, omit_defaults=True):
    """A refusal on its way to the other leg. It holds no text, since a message may quote the request."""

    rooms: list[Room]
    status: Literal[0, 400, 500, 503] = 0  # 0 refuses nothing, and gives up the rooms' pages
    cause: _Name = ""  # the name of a Cause
    lengths: tuple[_Count, _Count] | None = None  # of a prompt, and the limit that it is over
    most_new_tokens: _Count | None = None  # the limit, if the request asked for too many new tokens

    @classmethod
    def of(cls, refusal: Refusal, rooms: list[int]) -> Notice:
        """Routers turn every 4xx but 400 and 404 into a 500, so a client's fault travels as 400."""
        status, counts = refusal.status_code, refusal.counts
        lengths = (counts["prompt"], max(0, counts["limit"])) if counts.keys() >= {"prompt", "limit"} else None
        most = counts.get("most_new_tokens")
        return cls(rooms, 400 if status < 500 else 503 if status == 503 else 500, refusal.cause.name, lengths, most)

    def refusal(self, leg: str) -> Refusal:
        """The refusal for the receiving leg, which looks up the cause's words itself. `leg` names the sender."""
        if self.most_new_tokens is not None:
            return Refusal.of_long_output(self.most_new_tokens)
        cause, verb = (
            Cause.__members__.get(self.cause, Cause.PEER_REFUSED),
            "refused" if self.status == 400 else "failed",
        )
        unknown = f"The {leg} worker {verb} this request; its log gives the reason."
        return Refusal(cause, cause.message or unknown, self.status)


class Writes(Struct, frozen=True):
    """The fenced rooms for which a write has begun and may yet land, on one prefill rank or on all.

    A room is settled once it is marked as failed and no transfer thread has a chunk of it. After a failed write that
    may still land, it stays unsettled.
    """

    can_fence: bool = True
    unsettled: frozenset[Room] = frozenset()
    writing: frozenset[Room] = frozenset()  # the unsettled rooms that a living rank is still writing


class PrefillLimits(Struct, frozen=True):
    input_limit: _Count | None  # None unless prefill refuses longer prompts
    traits: dict[str, int | str]  # what the two legs should have in common


class Update(Struct):
    link: _Name
    name: _Name  # a prefill rank's place, or the name under which a decode rank offers a lease
    listens: bool  # whether this rank wants the other leg's notices
    writes: Writes | None  # from prefill's ranks alone
    notices: list[Notice]  # all that have not been acknowledged
    last: _Count  # the number of the last notice
    boot: _Name  # which start of the hub `entry` and decode's `stamp` belong to
    entry: _Count  # the last entry of the hub's log that this rank has acted on
    stamp: float  # decode sends back the hub's last stamp; a prefill rank sends its own clock


class Answer(Struct):
    boot: _Name  # changes when prefill restarts
    entry: _Count  # the last entry of the hub's log
    notices: list[tuple[int, Notice]]  # the other leg's, with their entries
    acknowledged: int  # every prefill rank has acted on the notices up to this one; -1 until all know this link
    stamp: float  # for decode, the hub's clock; for a prefill rank, the stamp that it sent
    writes: Writes
    leases: dict[str, float]  # for a prefill rank: the seconds left, from that stamp
    limits: PrefillLimits | None


class Link:
    """One rank's end. The scheduler tells it of ended rooms, and a thread carries its messages."""

    def __init__(self, name: str, listens: bool, clock: Clock = time.monotonic) -> None:
        self._id, self._name, self._listens, self._clock = secrets.token_hex(8), name, listens, clock
        self._notices: deque[Notice] = deque()
        self._rooms = self._last = 0
        self._boot, self._entry, self._stamp = "", 0, 0.0
        self._sent: Update | None = None
        self._sent_at = self._due_at = -math.inf
        self._lock = threading.Lock()

    def tell(self, notice: Notice) -> None:
        """Queue a refusal. It is dropped if too many are waiting, and the other leg then ends by SGLang's time-out."""
        with self._lock:
            if rooms := notice.rooms[: max(0, MAX_ROOMS - self._rooms)]:
                self._append(replace(notice, rooms=rooms))

    def give_up(self, room: int) -> int:
        """Queue a notice that gives up this room's pages, and return the notice's number.

        A full queue drops its oldest notices. That is safe, because they are far older than any lease.
        """
        with self._lock:
            if self._notices and not self._notices[-1].status and self._last > self._last_sent:
                self._notices[-1].rooms.append(room)
                self._rooms += 1
            else:
                self._append(Notice([room]))
            while self._rooms > 2 * MAX_ROOMS:
                self._drop_first()
            return self._last

    def due_in(self) -> float:
        """The seconds until the next update. New notices wait a little for the last ones to be acknowledged."""
        unsent, due_at = self._last - self._last_sent, self._due_at
        if unsent:
            due_at = min(due_at, self._sent_at + (RETRY_S if len(self._notices) > unsent else 0))
        return max(0.0, due_at - self._clock())

    def update(self, writes: Writes | None = None) -> Update:
        """The next update. A prefill rank passes its writes, read after it has acted on all that `hear` returned."""
        now = self._sent_at = self._clock()
        self._due_at = now + (RENEW_S if writes is None else _WHILE_WRITING_S if writes.writing else _RANK_EVERY_S)
        place = self._boot, self._entry, self._stamp if writes is None else now
        with self._lock:
            self._sent = Update(self._id, self._name, self._listens, writes, list(self._notices), self._last, *place)
            return self._sent

    def hear(self, answer: Answer) -> list[Notice]:
        """Take the hub's answer, and return the notices that are new to this rank."""
        with self._lock:
            while self._notices and self._last - len(self._notices) < answer.acknowledged:
                self._drop_first()
        seen, sent = self._entry if answer.boot == self._boot else 0, self._sent
        news = [notice for entry, notice in answer.notices if entry > seen]
        self._boot, self._entry, self._stamp = answer.boot, max(seen, answer.entry), answer.stamp
        # If the last update had an old stamp, it granted little or no lease. So the new stamp goes back at once.
        is_stale = sent is None or sent.boot != answer.boot or answer.stamp - sent.stamp > 2 * RENEW_S
        if news or is_stale or (sent is not None and sent.writes is not None and self._entry > seen):
            self._due_at = -math.inf
        return news

    @property
    def _last_sent(self) -> int:
        return 0 if self._sent is None else self._sent.last

    def _append(self, notice: Notice) -> None:
        self._notices.append(notice)
        self._rooms, self._last = self._rooms + len(notice.rooms), self._last + 1

    def _drop_first(self) -> None:
        self._rooms -= len(self._notices.popleft().rooms)


class _Entry(NamedTuple):
    number: int
    expires: float
    of_prefill: bool
    notices: list[Notice]


@dataclass(slots=True)
class _Caller:
    """What the hub knows of one link."""

    update: Update
    heard_at: float = -math.inf
    lease_end: float = -math.inf
    logged: int = 0  # the number of its last notice that has been put into the log
    logged_since: float = -math.inf  # since then, every earlier notice that a rank may lack has been logged too
    pending: deque[tuple[int, int]] = field(default_factory=deque)  # an entry, and the last notice that it covers
    passed: tuple[int, int] | None = None  # the latest of those that every rank has passed
    told: object = None  # what its last answer said, so that only news is sent unasked


class Hub:
    """One prefill worker's log of recent notices, and how far each of its ranks has got with it."""

    def __init__(self, ranks: int, clock: Clock = time.monotonic) -> None:
        self.limits: PrefillLimits | None = None
        self._boot = secrets.token_hex(8)  # a stamp or an entry means nothing to a restarted prefill
        self._started_ranks, self._clock = ranks, clock  # more may join
        self._log: deque[_Entry] = deque()
        self._last = self._last_of_prefill = self._logged_rooms = 0
        self._callers: BoundedTable[str, _Caller] = BoundedTable(MAX_LINKS, LIFETIME_S, clock)
        self._ranks: dict[str, _Caller] = {}  # by place, so that a rank's replacement takes over
        self._asked: dict[str, _Caller] = {}
        self._state: object = None

    def hear(self, update: Update) -> None:
        """Take a link's update. While the log is full, decode's updates are ignored, and so renew no lease."""
        now = self._clock()
        while self._log and self._log[0].expires <= now:
            self._logged_rooms -= _rooms_in(self._log.popleft().notices)
        if update.writes is None and self._logged_rooms > _MAX_LOGGED_ROOMS:
            return
        caller = self._asked[update.link] = self._callers.get(update.link) or _Caller(update)
        caller.update, caller.heard_at = update, now
        self._callers.put(update.link, caller)
        if now - caller.logged_since >= LEASE_S:
            caller.logged, caller.logged_since, caller.pending = 0, now, deque()
        fresh = update.notices[max(0, len(update.notices) - (update.last - caller.logged)) :]
        caller.logged = max(caller.logged, update.last)
        was_lapsing = False
        if update.writes is not None:
            self._ranks[update.name] = caller
        elif update.name and update.boot == self._boot:
            was_lapsing = caller.lease_end < now + LEASE_S / 2  # the ranks must then hear of it at once
            caller.lease_end = max(caller.lease_end, min(now, update.stamp) + LEASE_S)
        if fresh or was_lapsing or not (caller.pending or (caller.passed and caller.passed[1] >= update.last)):
            self._last += 1
            self._last_of_prefill = self._last if fresh and update.writes is not None else self._last_of_prefill
            self._log.append(_Entry(self._last, now + LIFETIME_S, update.writes is not None, fresh))
            self._logged_rooms += _rooms_in(fresh)
            caller.pending.append((self._last, update.last))

    def answers(self) -> dict[str, Answer]:
        """The answers to send, by link: to each that has sent an update since the last call, or has news waiting."""
        entries = [self._entry_of(rank.update) for rank in self._ranks.values()]
        passed, writes = min(entries) if len(entries) >= self._started_ranks else 0, self._writes()
        asked, self._asked, answers = self._asked, {}, {}
        before, self._state = self._state, (self._last, passed, writes)
        for link, caller in asked.items() if before == self._state else self._callers.items():
            acknowledged, update = self._acknowledged(caller, passed), caller.update
            news = self._last if update.writes is not None else (self._last_of_prefill * update.listens, writes)
            if link in asked or caller.told != (acknowledged, news):
                caller.told, answers[link] = (acknowledged, news), self._answer(update, acknowledged, writes)
        return answers

    def _entry_of(self, update: Update) -> int:
        return update.entry if update.boot == self._boot else 0

    def _acknowledged(self, caller: _Caller, passed: int) -> int:
        # A rank also passes an entry that has expired, without having seen it.
        while caller.pending and caller.pending[0][0] <= passed and self._clock() - caller.logged_since < LIFETIME_S:
            caller.passed = caller.pending.popleft()
        return caller.passed[1] if caller.passed and caller.passed[0] <= passed else -1

    def _writes(self) -> Writes:
        """All ranks' writes. A silent rank counts as not writing, or a dead one would hold pages for ever."""
        found = [(rank.update.writes or Writes(), self._clock() - rank.heard_at) for rank in self._ranks.values()]
        return Writes(
            all(writes.can_fence for writes, _ in found),
            frozenset(room for writes, _ in found for room in writes.unsettled),
            frozenset(room for writes, silence in found if silence < _RANK_SILENCE_S for room in writes.writing),
        )

    def _answer(self, update: Update, acknowledged: int, writes: Writes) -> Answer:
        now, seen, to_prefill = self._clock(), self._entry_of(update), update.writes is not None
        unseen = itertools.takewhile(lambda entry: entry.number > seen, reversed(self._log) if update.listens else ())
        entries = [entry for entry in unseen if entry.of_prefill != to_prefill]
        notices = [(entry.number, notice) for entry in reversed(entries) for notice in entry.notices]
        if not to_prefill:
            return Answer(self._boot, self._last, notices, acknowledged, now, writes, {}, self.limits)
        decodes = (each for _, each in self._callers.items() if each.update.name and each.update.writes is None)
        leases = {each.update.name: max(0.0, each.lease_end - now) for each in decodes}
        return Answer(self._boot, self._last, notices, acknowledged, update.stamp, Writes(), leases, None)


def _rooms_in(notices: list[Notice]) -> int:
    return sum(len(notice.rooms) + 1 for notice in notices)


def differences(prefill: Mapping[str, object], decode: Mapping[str, object]) -> str:
    """A sentence that names the traits in which the legs differ, or nothing. It quotes only numbers from prefill.

    A difference refuses nothing. Decode logs it once, and adds it to the message when it refuses a hand-off.
    """
    names = [
        f"{name} ({prefill[name]} and {value})" if type(value) is type(prefill[name]) is int else name
        for name, value in decode.items()
        if prefill.get(name, value) != value
    ]
    return f"Prefill and decode differ in: {', '.join(names)}." if names else ""
