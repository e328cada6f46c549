"""A *line* is the thread that carries one rank's link to one hub. It keeps working while the scheduler is busy."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable
from urllib.parse import urlsplit

import msgspec
import zmq

from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.patching import on_error
from sglang_guard.engine.peers import wire
from sglang_guard.policy.exchange import RENEW_S, RETRY_S, Answer, Link, Notice, Update

Deliver = Callable[[Notice], None]  # called on a line's thread, with each notice of the other leg that has a status

_RECONNECT_S = 5.0  # after a partition, TCP would take long to try an old connection again


class Line:
    """Each leg has a subclass, which says what an update holds and what comes of an answer."""

    def __init__(self, address: str, link: Link, deliver: Deliver) -> None:
        self.address, self.link, self._deliver = address, link, deliver
        self._bell = open(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "rb", buffering=0)  # noqa: SIM115
        self._socket: zmq.Socket[bytes] | None = None
        self._port, self._connected_at = 0, -math.inf
        self._asked_at = math.inf  # when the oldest unanswered update was sent
        self._retry_at = -math.inf  # when to look the hub up again, unless it answers

    def start(self) -> None:
        threading.Thread(target=self._run, name="sglang-guard-line", daemon=True).start()

    def tell(self, notice: Notice) -> None:
        self.link.tell(notice)
        self.wake()

    def wake(self) -> None:
        os.eventfd_write(self._bell.fileno(), 1)

    def is_wanted(self) -> bool:
        return True

    def update(self) -> Update:
        return self.link.update()

    def heard(self, answer: Answer, notices: list[Notice]) -> None:
        """Called with each answer, and with those of its notices that are new."""

    def found_no_hub(self, has_other_key: bool) -> None:
        """Called if prefill is stock, has another format or has an API key that this worker lacks."""

    def missed(self, asked_at: float, is_reachable: bool) -> None:
        """Called if the hub has not answered since `asked_at`."""

    def _run(self) -> None:
        while self.is_wanted():
            if pause := self._step():
                time.sleep(pause)
        self._close()

    @on_error("exchange messages with the other leg", RENEW_S)
    def _step(self) -> float:
        """Send an update if one is due, and wait for an answer. Returns how long to pause."""
        if (is_retry := time.monotonic() >= self._retry_at) and (pause := self._connect()):
            return pause
        assert self._socket is not None
        if is_retry or self.link.due_in() == 0:
            self._socket.send(wire.seal(self.update(), run.current().peer_key), zmq.NOBLOCK)
            if is_retry or self._asked_at == math.inf:
                self._asked_at, self._retry_at = min(self._asked_at, now := time.monotonic()), now + RETRY_S
        wait = max(0.0, min(self.link.due_in(), self._retry_at - time.monotonic()))
        if self._socket not in zmq.select([self._socket, self._bell.fileno()], [], [], wait + 0.001)[0]:
            self._bell.read(8)
            return 0
        self._asked_at = self._retry_at = math.inf
        if (message := self._socket.recv()) == wire.OTHER_KEY:
            self.found_no_hub(has_other_key=True)
            return RENEW_S
        try:
            answer = msgspec.msgpack.decode(message, type=Answer)
        except ValueError:  # which could quote the message in the log
            self.found_no_hub(has_other_key=False)
            return RENEW_S
        notices = self.link.hear(answer)
        for notice in notices:
            if notice.status:
                self._deliver(notice)
        self.heard(answer, notices)
        return 0

    def _connect(self) -> float:
        """Look the hub up, at first and whenever it is silent, since prefill may have restarted. Returns the pause."""
        began = time.monotonic()
        try:
            port = wire.locate(self.address)
        except OSError:
            self.missed(min(began, self._asked_at), is_reachable=False)
            return RETRY_S
        if port is None:
            self._close()
            self.found_no_hub(has_other_key=False)
            return RENEW_S
        if self._asked_at < began:
            self.missed(self._asked_at, is_reachable=True)
        if port != self._port or began >= max(self._connected_at, self._asked_at) + _RECONNECT_S:
            self._close()
            self._socket, endpoint = wire.open_socket(zmq.DEALER, urlsplit(f"//{self.address}").hostname or "")
            self._socket.conflate = True  # each message makes the one before it needless
            self._socket.connect(f"{endpoint}:{port}")
            self._port, self._connected_at = port, began
        return 0

    def _close(self) -> None:
        if self._socket is not None:
            self._socket.close()
        self._socket, self._port = None, 0
