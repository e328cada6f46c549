"""A prefill worker's hub, in a thread of its launcher. Only decode knows its peer's address, so both legs call here."""

from __future__ import annotations

import contextlib
import threading

import msgspec
import zmq

from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.patching import on_error
from sglang_guard.engine.peers import wire
from sglang_guard.policy.exchange import LIFETIME_S, MAX_LINKS, Hub, PrefillLimits
from sglang_guard.policy.table import BoundedTable

_BATCH = 256  # updates between two rounds of answers


class HubServer:
    def __init__(self, host: str) -> None:
        self._socket, endpoint = wire.open_socket(zmq.ROUTER, host or "0.0.0.0")
        self._socket.bind(f"{endpoint}:0")
        self.port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._routes: BoundedTable[str, bytes] = BoundedTable(MAX_LINKS, LIFETIME_S)  # by link
        self._front_end: run.Report | None = None

    def start(self, ranks: int) -> None:
        def serve(hub: Hub) -> None:
            while True:
                self._step(hub)

        threading.Thread(target=serve, args=(Hub(ranks),), name="sglang-guard-hub", daemon=True).start()

    @on_error("pass messages between the legs", None)
    def _step(self, hub: Hub) -> None:
        self._socket.poll()
        with contextlib.suppress(zmq.Again):
            for _ in range(_BATCH):
                route, *_, message = self._socket.recv_multipart(zmq.NOBLOCK)
                with contextlib.suppress(ValueError, RecursionError):  # not an update, and not worth a line in the log
                    if (update := wire.unseal(message, run.current().peer_key)) is None:
                        self._socket.send_multipart([route, wire.OTHER_KEY])
                    else:
                        self._routes.put(update.link, route)
                        hub.hear(update)
        hub.limits = self._limits()
        for link, answer in hub.answers().items():
            self._socket.send_multipart([self._routes.get(link) or b"", msgspec.msgpack.encode(answer)])

    def _limits(self) -> PrefillLimits | None:
        """Prefill's input limit and traits, which are known once a front end has reported."""
        if self._front_end is None:
            self._front_end, self._limit = next(iter(run.reports("tokenizer")), None), run.limits().input_limit
        if self._front_end is None:
            return None
        refuses = run.current().settings.enforces("admission") and not self._front_end.truncates
        return PrefillLimits(self._limit if refuses else None, self._front_end.traits)
