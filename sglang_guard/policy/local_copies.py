"""What the write check makes of a local copy: one that a worker makes into its own pool, with no peer."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from sglang_guard.policy.protections import Protection, State, unavailable
from sglang_guard.policy.refusal import Cause


class Copy(enum.Enum):
    """The value is the label in metrics."""

    RESTORE = "restore"  # of a retracted request, from its backup
    LOAD = "load"  # of a cached prefix, from HiCache's host memory or storage

    @property
    def protection(self) -> str:
        return f"write_check_{self.value}s"


class Found(enum.IntEnum):
    """What one rank found. Ranks agree on the largest."""

    NO_COPY = 0
    WRITTEN = 1
    ERROR = 2  # the guard's own code failed
    UNWRITTEN = 3
    UNDER_WAY = 4  # the copy has not ended, so the ranks must ask again


COUNTED = {Found.WRITTEN: "written", Found.UNWRITTEN: "unwritten"}


def cause_of(copy: Copy, found: Found) -> Cause | None:
    if found is Found.UNWRITTEN:
        return Cause.UNWRITTEN_RESTORE if copy is Copy.RESTORE else Cause.UNWRITTEN_LOAD
    return Cause.WRITE_CHECK_ERROR if found is Found.ERROR else None


def scrub_state(of_handoffs: Protection, copies: Sequence[Copy], gaps: Sequence[str]) -> Protection:
    """The state of scrub on a worker that makes these local copies, given its state for hand-offs."""
    if not copies or of_handoffs.state is State.UNAVAILABLE:
        return of_handoffs
    names = ["hand-off"] * (of_handoffs.state is State.ACTIVE) + [copy.value for copy in copies]
    if gaps:
        return unavailable(f"It cannot cover {'; '.join(gaps)}.")
    return Protection(State.ACTIVE, f"Pages are zeroed before each {' and each '.join(names)}.")
