"""The thread with which a decode rank renews one prefill's lease, and asks it about the pages that it holds."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Callable
from urllib.parse import urlsplit

import requests
from pydantic import ValidationError

from sglang_guard import http
from sglang_guard.engine import peer_key
from sglang_guard.engine.hooks.patching import on_error
from sglang_guard.engine.late_writes.server import PATH, WAIT_S
from sglang_guard.engine.peer_port import PeerRoute
from sglang_guard.policy.holds import Answer, PrefillHolds
from sglang_guard.policy.notice import MAX_ROOMS

RENEW_S = 3.0
_RETRY_S = 0.5
_ASK_AGAIN_S = 0.005
_CONNECT_S = 2.0
_IDLE_S = 600.0


class FenceClient:
    def __init__(self, address: str, decode: str | None, holds: PrefillHolds, report: Callable[[], None]) -> None:
        """`decode` is this rank's name, as prefill knows it from the hand-offs.

        `report` is called when decode learns that this prefill has no fences, and when it no longer knows that.
        """
        self.holds, self._address, self._decode = holds, address, decode
        self._report, self._route = report, PeerRoute(f"http://{address}{PATH}")
        self.running = False
        self.has_other_key = False  # such a prefill has no fences for this decode
        self._used = self._refused = False
        self._wake = threading.Event()

    def keep_running(self, at_once: bool = False) -> None:
        """Called in each step in which a request waits for this prefill. The thread ends when that has long ceased."""
        self._used = True
        if not self.running:
            threading.Thread(target=self._run, name="sglang-guard-holds", daemon=True).start()
            self.running = True
        if at_once:
            self._wake.set()

    def _run(self) -> None:
        last_used = heard_at = -_IDLE_S
        with http.session() as session:
            while self._used or self.holds.holds or time.monotonic() < last_used + _IDLE_S:
                began = time.monotonic()
                if self._used:
                    self._used, last_used = False, began
                self._wake.clear()
                before = self.holds.has_fences, self.has_other_key
                if not (answered := self._ask_all(session)):
                    self.holds.missed(began)
                if (self.holds.has_fences, self.has_other_key) != before:
                    self._report()
                if not answered:
                    time.sleep(_RETRY_S if self.holds.holds or began < heard_at + _IDLE_S / 10 else RENEW_S)
                    continue
                # An old stamp gave little or no lease, so send the new one straight back.
                stale, heard_at = began - heard_at > 2 * RENEW_S, time.monotonic()
                urgent = self.holds.has_fences and (stale or self.holds.open())
                self._wake.wait(_ASK_AGAIN_S if urgent else RENEW_S)
        self.holds.has_fences, self.running = True, False
        self._report()

    @on_error("ask prefill about held pages", False)
    def _ask_all(self, session: requests.Session) -> bool:
        stamp, rooms = self.holds.stamp, self.holds.rooms_to_fence()
        batches = [rooms[i : i + MAX_ROOMS] for i in range(0, len(rooms), MAX_ROOMS)] or [[]]
        # Only the last batch renews the lease, so that prefill has heard of every room by then.
        return all(self._ask(session, batch, stamp if batch is batches[-1] else None) for batch in batches)

    def _ask(self, session: requests.Session, rooms: list[int], stamp: tuple[str, float] | None) -> bool:
        body = {"rooms": rooms, "decode": self._decode, "stamp": stamp}
        try:
            response = self._route.post(session, body, (_CONNECT_S, WAIT_S + 5))
        except requests.RequestException:
            self._look_for_death()
            return False
        self._refused = False
        if response.status_code not in (200, 401, 404):
            return False
        self.has_other_key = peer_key.is_refusal(response.headers)
        try:
            self.holds.heard(rooms, Answer.model_validate_json(response.content) if response.ok else None)
        except ValidationError:  # which would quote the answer in the log
            return False
        return True

    def _look_for_death(self) -> None:
        """A prefill is gone when its bootstrap port is refused twice running, and its ranks' ports too."""
        if ports := {port for hold in self.holds.open() for port in hold.writers}:
            parts = urlsplit(f"//{self._address}")
            before, self._refused = self._refused, _refuses(parts.hostname or "", parts.port or 80)
            if before and self._refused:
                self.holds.note_closed({port for port in ports if _refuses(*port)})


def _refuses(host: str, port: int) -> bool:
    """Whether the host itself says that nothing listens there. Silence says nothing."""
    try:
        socket.create_connection((host, port), _CONNECT_S).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
