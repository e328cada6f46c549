"""A caller of a prefill's hub that is no worker."""

from __future__ import annotations

import msgspec
import zmq

from sglang_guard.engine.peers import wire
from sglang_guard.policy.exchange import Answer, Link, Notice


def send(host: str, bootstrap_port: int, message: bytes, patience: float = 5) -> bytes | None:
    """The hub's first answer, if it gives one."""
    line, endpoint = wire.open_socket(zmq.DEALER, host)
    with line:
        line.connect(f"{endpoint}:{wire.locate(f'{host}:{bootstrap_port}')}")
        line.send(message)
        return line.recv() if line.poll(int(patience * 1000)) else None


def tell(host: str, bootstrap_port: int, *notices: Notice) -> Answer | None:
    """As a decode without an API key. None if the hub wants one."""
    link = Link("", listens=True)
    for notice in notices:
        link.tell(notice)
    answer = send(host, bootstrap_port, wire.seal(link.update(), ""))
    assert answer is not None
    return None if answer == wire.OTHER_KEY else msgspec.msgpack.decode(answer, type=Answer)
