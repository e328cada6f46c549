"""Decode's side of held pages. A hold keeps a failed transfer's pages out of use while prefill may still write them."""

from __future__ import annotations

import enum
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from sglang_guard.policy.table import Clock

Port = tuple[str, int]


class Outcome(enum.Enum):
    CONFIRMED = "confirmed"  # prefill said that it has stopped writing
    PREFILL_GONE = "prefill_gone"  # its host says that its processes have ended
    TIMED_OUT = "timed_out"  # nothing is known, so these pages were not protected
    RELEASED = "released"  # an operator said that prefill is dead


@dataclass(eq=False, slots=True)
class Hold:
    room: int
    pages: int
    since: float
    writers: Sequence[Port] = ()  # the prefill ranks that have the pages' addresses
    outcome: Outcome | None = None


class PrefillHolds:
    """What one decode rank holds for one prefill. The scheduler adds and removes holds; a thread reports answers."""

    def __init__(self, timeout: float, clock: Clock = time.monotonic) -> None:
        self.pages = 0
        self.has_fences = True  # until prefill says otherwise
        self._timeout, self._clock = timeout, clock
        self._holds: dict[Hold, None] = {}

    def __len__(self) -> int:
        return len(self._holds)

    def add(self, room: int, pages: int) -> Hold:
        hold = Hold(room, pages, self._clock())
        self._holds[hold] = None
        self.pages += pages
        return hold

    def remove(self, hold: Hold) -> None:
        del self._holds[hold]
        self.pages -= hold.pages

    def open(self) -> list[Hold]:
        return [hold for hold in list(self._holds) if hold.outcome is None]

    def confirm(self, rooms: Collection[int]) -> None:
        end((hold for hold in self.open() if hold.room in rooms), Outcome.CONFIRMED)

    def note_closed(self, ports: set[Port]) -> None:
        """These ports and prefill's bootstrap port refuse connections."""
        end((hold for hold in self.open() if hold.writers and ports.issuperset(hold.writers)), Outcome.PREFILL_GONE)

    def expire(self, hold: Hold) -> None:
        """A prefill without fences will never confirm, so its holds end when SGLang's own would."""
        if not self.has_fences and self._clock() - hold.since >= self._timeout:
            end([hold], Outcome.TIMED_OUT)


def end(holds: Iterable[Hold], outcome: Outcome) -> None:
    for hold in holds:
        hold.outcome = hold.outcome or outcome
