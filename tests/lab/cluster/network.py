"""A private network on which a worker can be cut off.

Each host is a network namespace, and one more namespace, the hub, routes between them. None has a link to the machine's
own network. They have no names, so Linux removes them when the last process in them ends, however it ends.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

_CLONE_NEWNET = 0x40000000
CURRENT = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result != 0:
        raise RuntimeError(
            f"The lab cannot use a network namespace: {os.strerror(ctypes.get_errno())}. "
            "Partitions need root with CAP_SYS_ADMIN and CAP_NET_ADMIN; in a container, that is --privileged."
        )


def _run(tool: str, script: str) -> None:
    command = {"ip": ["ip", "-batch", "-"], "nft": ["nft", "-f", "-"]}[tool]
    done = subprocess.run(command, input=f"{script}\n", text=True, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"{tool} failed; it needs CAP_NET_ADMIN, and veth and nftables in Linux:\n{done.stderr}")


def enter(namespace: int) -> None:
    """Put this thread into the namespace of this file descriptor. That needs no privilege if it is there already."""
    if not os.path.samestat(os.fstat(namespace), os.stat(CURRENT)):
        _check(_libc.setns(namespace, _CLONE_NEWNET))


@contextlib.contextmanager
def _returning() -> Iterator[None]:
    """Afterwards, put this thread back into the namespace that it is in now."""
    with open(CURRENT) as before:
        try:
            yield
        finally:
            enter(before.fileno())


class _Namespace:
    def __init__(self, exits: contextlib.ExitStack) -> None:
        with _returning():
            _check(_libc.unshare(_CLONE_NEWNET))
            self._handle = os.open(CURRENT, os.O_RDONLY)
            exits.callback(os.close, self._handle)
            _run("ip", "link set lo up")
        self.path = f"/proc/{os.getpid()}/fd/{self._handle}"

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Move this thread in. The threads, processes and sockets that it makes meanwhile stay inside."""
        with _returning():
            _check(_libc.setns(self._handle, _CLONE_NEWNET))
            yield

    def run(self, tool: str, script: str) -> None:
        with self.entered():
            _run(tool, script)


class Host(_Namespace):
    def __init__(self, exits: contextlib.ExitStack, hub: _Namespace, number: int) -> None:
        super().__init__(exits)
        self.address, gateway = f"10.0.{number}.2", f"10.0.{number}.1"
        self._hub, self._link = hub, f"host{number}"
        hub.run("ip", f"link add name {self._link} type veth peer name {self._link} netns {self.path}")
        for side, address in ((hub, gateway), (self, self.address)):
            side.run("ip", f"address add {address}/24 dev {self._link}\nlink set {self._link} up")
        self.run("ip", f"route add default via {gateway}")

    def cut_off(self) -> None:
        """Drop its packets in both directions. Each end drops what arrives, so that no sender gets an error."""
        rule = f"type filter hook prerouting priority 0; iifname {self._link} drop;"
        for side in (self._hub, self):
            side.run("nft", f"table ip {self._link} {{ chain cut {{ {rule} }}; }}")

    def reconnect(self) -> None:
        for side in (self._hub, self):
            side.run("nft", f"delete table ip {self._link}")


class Network:
    """Within the `with` block this thread is in the hub, so it and what it starts can reach the hosts alone."""

    def __enter__(self) -> Network:
        self._hosts = 0
        with contextlib.ExitStack() as exits:
            self._hub = _Namespace(exits)
            exits.enter_context(self._hub.entered())
            Path("/proc/sys/net/ipv4/ip_forward").write_text("1")  # each namespace has its own
            exits.enter_context(mock.patch.dict(os.environ, no_proxy="*", NO_PROXY="*"))
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def host(self) -> Host:
        self._hosts += 1
        return Host(self._exits, self._hub, self._hosts)
