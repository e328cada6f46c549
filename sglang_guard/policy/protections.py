"""The state of each protection: what is in effect, as opposed to what the settings ask for."""

from __future__ import annotations

import enum
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from sglang_guard.config import Check, Settings
from sglang_guard.policy.receipt import Bytes
from sglang_guard.policy.table import BoundedTable, Clock

_PREFILL_LIFETIME_S = 600.0
_MAX_PREFILLS = 1024
_WHY_NOT_COMPARABLE = {
    Bytes.NOT_ASKED: "Neither worker has --guard-kv-digest on.",
    Bytes.ONE_SIDE_OFF: "Only one of the two workers has --guard-kv-digest on.",
    Bytes.UNEQUAL_LAYOUT: "The two workers differ in page size, buffers or, without MLA, tensor-parallel size.",
    Bytes.UNSUPPORTED: "The digest is unavailable on one of the two workers.",
}


class State(str, enum.Enum):
    """Weakest first."""

    UNAVAILABLE = "unavailable"  # asked for, and not in effect
    OFF = "off"  # not asked for, or meaningless in this worker's role
    OBSERVING = "observing"  # looks for faults, and lets some or all of them through
    ACTIVE = "active"


@dataclass(frozen=True)
class Protection:
    state: State
    reason: str
    # If the state follows a check's mode: the check, and the protection while that enforces.
    follows: tuple[Check, State, str] | None = field(default=None, compare=False)

    def under(self, settings: Settings) -> Protection:
        """The state that these settings give it."""
        if self.follows is None:
            return self
        check, state, reason = self.follows
        if not settings.enforces(check):
            state, reason = State.OBSERVING, f"The check '{check}' is in observe mode, and refuses nothing."
        return Protection(state, reason, self.follows)


@dataclass(frozen=True)
class KnownPrefill:
    address: str
    bytes_comparable: bool
    reason: str


def off(reason: str) -> Protection:
    return Protection(State.OFF, reason)


def unavailable(reason: str) -> Protection:
    return Protection(State.UNAVAILABLE, reason)


def active(reason: str) -> Protection:
    return Protection(State.ACTIVE, reason)


def by_mode(settings: Settings, check: Check, does: str, leniency: str = "") -> Protection:
    """The state of a check whose hooks are in place. `leniency` says what a setting lets through even so."""
    state = State.OBSERVING if leniency else State.ACTIVE
    return Protection(state, leniency or does, (check, state, leniency or does)).under(settings)


def weakest(processes: Iterable[Mapping[str, Protection]]) -> dict[str, Protection]:
    """A worker is only as protected as its least protected process."""
    merged: dict[str, Protection] = {}
    for protections in processes:
        for name, protection in protections.items():
            merged[name] = min(merged.get(name, protection), protection, key=lambda p: list(State).index(p.state))
    return merged


class KnownPrefills:
    """For each prefill that has sent a hand-off lately, whether its bytes could be compared with decode's."""

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self._reasons: BoundedTable[str, str] = BoundedTable(_MAX_PREFILLS, _PREFILL_LIFETIME_S, clock)
        self._count, self._clock = 0, clock
        self._last: object = None

    def note(self, address: str, of_bytes: Bytes) -> bool:
        """Note one hand-off, and say whether that changed the list."""
        last, self._last = self._last, (address, of_bytes, int(self._clock()))
        if last == self._last:  # the usual case: the same prefill and result within one second
            return False
        before, reason = (self._reasons.get(address), self._count), _WHY_NOT_COMPARABLE.get(of_bytes, "")
        self._reasons.put(address, reason)
        self._count = len(self._reasons)
        return before != (reason, self._count)

    def list(self) -> list[KnownPrefill]:
        return [
            KnownPrefill(address, not reason, reason or "Both workers digest the same layout.")
            for address, reason in sorted(self._reasons.items())
        ]
