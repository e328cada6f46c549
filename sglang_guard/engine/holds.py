"""The pages that one decode rank holds for one prefill, and the thread that asks that prefill about them."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import requests

from sglang_guard.engine.fence_board import ROUTE, WAIT_S
from sglang_guard.events import logger
from sglang_guard.policy.notice import MAX_ROOMS

OUTCOMES = ("confirmed", "prefill_gone", "timed_out", "released")
_RETRY_S = 0.5
_CONNECT_S = 2.0


@dataclass(eq=False)
class Hold:
    room: int
    pages: int
    writers: Sequence[tuple[str, int]]  # the ports of the prefill ranks that have the pages' addresses
    since: float = field(default_factory=time.monotonic)
    outcome: str = ""  # set by the asking thread, acted on by the scheduler


def _refuses(host: str, port: int) -> bool:
    """Whether the host itself says that nothing listens there. Silence says nothing."""
    try:
        socket.create_connection((host, port), _CONNECT_S).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


class Holds:
    def __init__(self, address: str, on_empty: Callable[[str], object]) -> None:
        self.address = address
        self.pages = 0
        self.unguarded = False  # it has answered, and has no fences
        self._holds: dict[Hold, None] = {}
        self._on_empty = on_empty
        self._asking = False
        self._refused = False

    def __len__(self) -> int:
        return len(self._holds)

    def add(self, hold: Hold) -> None:
        self._holds[hold] = None
        self.pages += hold.pages

    def keep_asking(self) -> None:
        if not self._asking:
            threading.Thread(target=self._ask_until_done, name="sglang-guard-holds", daemon=True).start()
            self._asking = True

    def remove(self, hold: Hold) -> None:
        del self._holds[hold]
        self.pages -= hold.pages
        if not self._holds:
            self._on_empty(self.address)  # which also ends the thread: nothing is added to this object again

    def end_all(self, outcome: str) -> None:
        for hold in self._open():
            hold.outcome = outcome

    def _open(self) -> list[Hold]:
        return [hold for hold in list(self._holds) if not hold.outcome]

    def _ask_until_done(self) -> None:
        with requests.Session() as session:
            session.trust_env = False
            while self._holds:
                holds = self._open()
                try:
                    answered = [self._ask(session, holds[i : i + MAX_ROOMS]) for i in range(0, len(holds), MAX_ROOMS)]
                except Exception:
                    logger.exception("sglang-guard: cannot ask prefill about held pages")
                    answered = [False]
                time.sleep(0.005 if all(answered) else _RETRY_S)

    def _ask(self, session: requests.Session, holds: list[Hold]) -> bool:
        url, rooms = f"http://{self.address}{ROUTE}", [hold.room for hold in holds]
        try:
            response = session.post(url, json={"rooms": rooms}, timeout=(_CONNECT_S, WAIT_S + 5), allow_redirects=False)
        except requests.RequestException:
            self._look_for_death(holds)
            return False
        self._refused, self.unguarded = False, response.status_code == 404
        if response.status_code != 200:
            return False
        stopped = set(response.json()["stopped"])
        for hold in holds:
            if hold.room in stopped:
                hold.outcome = "confirmed"
        return True

    def _look_for_death(self, holds: list[Hold]) -> None:
        """A prefill is gone when its bootstrap port is refused twice running, and its writers' ports too."""
        parts = urlsplit(f"//{self.address}")
        before, self._refused = self._refused, _refuses(parts.hostname or "", parts.port or 80)
        if before and self._refused:
            gone = {writer for writer in {writer for hold in holds for writer in hold.writers} if _refuses(*writer)}
            for hold in holds:
                if gone.issuperset(hold.writers):
                    hold.outcome = "prefill_gone"
