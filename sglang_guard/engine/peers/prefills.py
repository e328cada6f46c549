"""A decode rank's lines: one to each prefill that its requests name."""

from __future__ import annotations

import socket
import threading
import time
import weakref
from collections.abc import Callable
from urllib.parse import urlsplit

from sglang_guard.engine.compat import transfer
from sglang_guard.engine.compat.protocols import Req
from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.patching import on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.peers import wire
from sglang_guard.engine.peers.line import Deliver, Line
from sglang_guard.events import logger
from sglang_guard.policy.exchange import LIFETIME_S, Answer, Link, Notice, PrefillLimits, differences
from sglang_guard.policy.holds import PrefillHolds, protection
from sglang_guard.policy.protections import Protection

_IDLE_S = 600.0
_MAX_LINES = 512  # ZeroMQ allows a process's default context 1,023 sockets
_OTHER_KEY = (
    "sglang-guard: prefill %r has an --api-key that this worker lacks, so neither hears of the other's refusals. "
    "Give both legs the same key."
)


class Prefills:
    def __init__(self, rank: Rank, deliver: Deliver, report: Callable[[], None] = lambda: None) -> None:
        """`report` is called, on any thread, when `state` may have changed."""
        self.rank, self.deliver, self.report = rank, deliver, report
        self.lines: dict[str, ToPrefill] = {}  # by address
        self.lock = threading.Lock()  # so that no line ends just as it is used

    def line(self, address: str, req: Req | None = None) -> ToPrefill:
        """The line to this prefill, which runs at least as long as `req` lives.

        If a line cannot be started, its prefill counts as having no fences.
        """
        with self.lock:
            if (line := self.lines.get(address)) is None:
                line = ToPrefill(address, self)
                if len(self.lines) < _MAX_LINES and _start(line):
                    self.lines[address] = line
                else:
                    line.holds.has_fences = False
            line.used_at = time.monotonic()
            if req is not None:
                line.requests.add(req)
        return line

    def state(self) -> Protection:
        unfenced = {address: each for address, each in self.lines.copy().items() if not each.holds.has_fences}
        return protection(unfenced, [address for address, each in unfenced.items() if each.has_other_key])


class ToPrefill(Line):
    def __init__(self, address: str, prefills: Prefills) -> None:
        self._prefills, self._rank, rank = prefills, prefills.rank, prefills.rank
        name = transfer.decode_name(transfer.manager(rank.scheduler)) if rank.settings.hold_pages else ""
        super().__init__(address, Link(name, rank.speaks), prefills.deliver)
        timeout, unlimited = transfer.release_timeout(rank.scheduler), rank.settings.hold_until == "confirmed"
        self.holds = PrefillHolds(self.link, timeout, unlimited)
        self.requests: weakref.WeakSet[Req] = weakref.WeakSet()
        self.limits: PrefillLimits | None = None
        self.used_at = 0.0
        self.has_other_key = self._was_refused = False
        self._patience, self._reported = LIFETIME_S, (True, False)  # a mistaken address is not called for long

    def is_wanted(self) -> bool:
        with self._prefills.lock:
            wanted = bool(self.requests or self.holds.holds) or time.monotonic() < self.used_at + self._patience
            if not wanted:
                del self._prefills.lines[self.address]
                self._rank.differences.pop(self.address, None)
        if not wanted:
            self._report(has_ended=True)  # outside the lock, since it writes a file
        return wanted

    def heard(self, answer: Answer, notices: list[Notice]) -> None:
        self.has_other_key, self._was_refused, self._patience = False, False, _IDLE_S
        self.holds.heard(answer)
        if answer.limits != self.limits and self._rank.speaks:
            self._compare(answer.limits)
        self.limits = answer.limits
        self._report()

    def found_no_hub(self, has_other_key: bool) -> None:
        if has_other_key and not self.has_other_key and self._rank.speaks:
            logger.warning(_OTHER_KEY, self.address)
        self.has_other_key, self.limits, self._patience = has_other_key, None, _IDLE_S
        self.holds.heard(None)
        self._report()

    def missed(self, asked_at: float, is_reachable: bool) -> None:
        """A prefill is gone when its bootstrap port is refused twice running, and its ranks' ports too."""
        self.holds.missed(asked_at)
        self._report()
        if not is_reachable:
            self.limits = None  # it may come back with another
        if not is_reachable and (ports := {port for hold in self.holds.open() for port in hold.writers}):
            parts = urlsplit(f"//{self.address}")
            before, self._was_refused = self._was_refused, _refuses(parts.hostname or "", parts.port or 80)
            if before and self._was_refused:
                self.holds.note_closed({port for port in ports if _refuses(*port)})

    def _report(self, has_ended: bool = False) -> None:
        state = (True, False) if has_ended else (self.holds.has_fences, self.has_other_key)
        if state != self._reported:
            self._reported = state
            self._prefills.report()

    def _compare(self, limits: PrefillLimits | None) -> None:
        own = next((report.traits for report in run.reports("tokenizer")), {})
        found = differences(limits.traits, own) if limits else ""
        if found and found != self._rank.differences.get(self.address):
            logger.warning("sglang-guard: %s Prefill is %r.", found, self.address)
        self._rank.differences[self.address] = found


@on_error("start a line to a prefill; its holds last until the time-out", False)
def _start(line: Line) -> bool:
    line.start()
    return True


def _refuses(host: str, port: int) -> bool:
    """Whether the host itself says that nothing listens there. Silence says nothing."""
    try:
        socket.create_connection((host, port), wire.TIMEOUT_S).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
