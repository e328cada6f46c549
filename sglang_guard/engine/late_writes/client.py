"""The thread with which a decode rank asks one prefill about the pages that it holds."""

from __future__ import annotations

import socket
import threading
import time
from urllib.parse import urlsplit

import requests

from sglang_guard import http
from sglang_guard.engine.boot.patching import on_error
from sglang_guard.engine.late_writes.server import PATH, WAIT_S
from sglang_guard.policy.holds import Hold, PrefillHolds
from sglang_guard.policy.notice import MAX_ROOMS

_RETRY_S = 0.5
_CONNECT_S = 2.0


class FenceClient:
    def __init__(self, address: str, holds: PrefillHolds) -> None:
        self.holds, self._address = holds, address
        self._asking = self._refused = False

    def keep_asking(self) -> None:
        """The thread ends when the last hold has."""
        if not self._asking:
            threading.Thread(target=self._ask_until_done, name="sglang-guard-holds", daemon=True).start()
            self._asking = True

    def _ask_until_done(self) -> None:
        with http.session() as session:
            while len(self.holds):
                holds = self.holds.open()
                answered = [self._ask(session, holds[i : i + MAX_ROOMS]) for i in range(0, len(holds), MAX_ROOMS)]
                time.sleep(0.005 if all(answered) else _RETRY_S)

    @on_error("ask prefill about held pages", False)
    def _ask(self, session: requests.Session, holds: list[Hold]) -> bool:
        url, rooms = f"http://{self._address}{PATH}", [hold.room for hold in holds]
        try:
            response = session.post(url, json={"rooms": rooms}, timeout=(_CONNECT_S, WAIT_S + 5), allow_redirects=False)
        except requests.RequestException:
            self._look_for_death(holds)
            return False
        self._refused, self.holds.has_fences = False, response.status_code != 404
        if response.status_code == 200:
            self.holds.confirm(set(response.json()["stopped"]))
        return response.status_code == 200

    def _look_for_death(self, holds: list[Hold]) -> None:
        """A prefill is gone when its bootstrap port is refused twice running, and its ranks' ports too."""
        parts = urlsplit(f"//{self._address}")
        before, self._refused = self._refused, _refuses(parts.hostname or "", parts.port or 80)
        if before and self._refused:
            ports = {port for hold in holds for port in hold.writers}
            self.holds.note_closed({port for port in ports if _refuses(*port)})


def _refuses(host: str, port: int) -> bool:
    """Whether the host itself says that nothing listens there. Silence says nothing."""
    try:
        socket.create_connection((host, port), _CONNECT_S).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
