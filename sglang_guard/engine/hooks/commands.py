"""Commands from a front end to its schedulers.

A command travels as the id in an AbortReq, which SGLang already delivers to every rank. Clients choose ids too, so a
command begins with the key of this launch.
"""

from __future__ import annotations

import contextlib
import enum
import os
import socket
from collections.abc import Callable

from sglang_guard.engine import compat
from sglang_guard.engine.compat.protocols import AbortReq
from sglang_guard.engine.hooks import run

Send = Callable[[AbortReq], object]


class Command(enum.Enum):
    BATCH = "batch"  # a list, in JSON, of ids to abort and of other commands
    TELL = "tell"  # pass this notice on to the other leg
    WITHDRAW = "withdraw"  # end the requests in these rooms
    ABORT_PREFIX = "abort-prefix"  # TAG:START ends each request of that tenant, or of any for *, whose id begins so
    RELEASE = "release"  # free the pages held for the prefill at this address
    WITHHOLD = "withhold"  # withhold one write in this room of a drill
    DISOWN = "disown"  # have the ledger fail the drill's request whose id begins so
    REVISE = "revise"  # put this revision of the settings into force


def mark() -> str:
    """A string that only the guard's own messages to a scheduler hold, because it has the key of this launch."""
    return f"sglang-guard-{run.current().key}"


def abort_message(rid: str) -> AbortReq:
    message: AbortReq = compat.upstream(compat.SCHEDULER, "AbortReq")(rid=rid)
    return message


def send(to_schedulers: Send, command: Command, argument: object) -> None:
    to_schedulers(abort_message(spelled(command, argument)))


def relay(command: Command, argument: object) -> None:
    """Send a command from the launcher. It has no socket to the schedulers, so each front-end process passes it on."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
        line.setblocking(False)
        for report in run.reports("tokenizer"):
            with contextlib.suppress(ConnectionRefusedError):  # that process has ended, or does not listen yet
                line.sendto(spelled(command, argument).encode(), address(report.pid))


def address(pid: int) -> str:
    return f"\0{os.path.basename(run.current().folder)}-{pid}"  # abstract, so no cleaner of files can remove it


def spelled(command: Command, argument: object) -> str:
    return f"{mark()}:{command.value}:{argument}"


def reads_as_one(rid: object) -> bool:
    """With elastic ranks on several nodes the launch has no key, so a client could choose such an id."""
    return str(rid).startswith(f"{mark()}:")


def parse(rid: str) -> tuple[Command, str] | None:
    if not rid.startswith(start := f"{mark()}:"):
        return None
    name, _, argument = rid.removeprefix(start).partition(":")
    return next(((command, argument) for command in Command if command.value == name), None)
