"""`python -m sglang_guard.inspect.linger PORT SECONDS`: a follower's wait for its leader to end, before it stops."""

from __future__ import annotations

import argparse
import contextlib
import os
import socket
from collections.abc import Sequence

_CONNECT_S = 5.0


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m sglang_guard.inspect.linger",
        description="Wait for as long as the leader at $LWS_LEADER_ADDRESS runs its first rank.",
    )
    parser.add_argument("port", type=int, help="that of --dist-init-addr, which stays open while a worker drains")
    parser.add_argument("seconds", type=float, help="the longest wait")
    args = parser.parse_args(argv)
    # Kubernetes does not expand variables in a hook's command. Torch's store says nothing, until it closes.
    address = os.environ.get("LWS_LEADER_ADDRESS") or "127.0.0.1", args.port
    with contextlib.suppress(OSError), socket.create_connection(address, _CONNECT_S) as leader:
        leader.settimeout(args.seconds)
        leader.recv(1)


if __name__ == "__main__":
    main()
