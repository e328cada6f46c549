"""Commands from a front end to its schedulers.

A command travels as the id in an AbortReq, which SGLang already delivers to every rank. Clients choose ids too, so a
command begins with the key of this launch.
"""

from __future__ import annotations

import asyncio
import contextlib
import enum
import os
import socket
from collections.abc import Callable

from sglang_guard.engine import compat
from sglang_guard.engine.compat.protocols import AbortReq
from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.patching import on_error

Send = Callable[[AbortReq], object]
_MAX_BYTES = 4096


class Command(enum.Enum):
    WITHDRAW = "withdraw"  # end the request in this room
    ABORT_PREFIX = "abort-prefix"  # TAG:START ends each request of that tenant, or of any for *, whose id begins so
    RELEASE = "release"  # free the pages held for the prefill at this address
    WITHHOLD = "withhold"  # withhold one write in this room of a drill
    REVISE = "revise"  # put this revision of the settings into force


def mark() -> str:
    """What only the guard's own messages to a scheduler hold."""
    return f"sglang-guard-{run.current().key}"


def abort_message(rid: str) -> AbortReq:
    message: AbortReq = compat.upstream(compat.SCHEDULER, "AbortReq")(rid=rid)
    return message


def send(to_schedulers: Send, command: Command, argument: object) -> None:
    to_schedulers(abort_message(_spelled(command, argument)))


def relay(command: Command, argument: object) -> None:
    """From the launcher, which has no line to the schedulers, through each front-end process that has one."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
        line.setblocking(False)
        for report in run.reports("tokenizer"):
            with contextlib.suppress(ConnectionRefusedError):  # that process has ended, or does not listen yet
                line.sendto(_spelled(command, argument).encode(), _address(report.pid))


def take_relayed(to_schedulers: Send, loop: asyncio.AbstractEventLoop, report: run.Report) -> None:
    """Called in a front-end process, with its report. A revision is for that process too."""

    @on_error("pass a command on", None)
    def pass_on() -> None:
        if (found := parse(rid := line.recv(_MAX_BYTES).decode(errors="replace"))) is None:
            return
        to_schedulers(abort_message(rid))
        if found[0] is Command.REVISE:
            from sglang_guard.engine.frontends import revisions as tokenizer

            tokenizer.revise(found[1], report)

    line = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    line.bind(_address(os.getpid()))
    loop.call_soon_threadsafe(loop.add_reader, line, pass_on)


def _address(pid: int) -> str:
    return f"\0{os.path.basename(run.current().folder)}-{pid}"  # abstract, so no cleaner of files can remove it


def _spelled(command: Command, argument: object) -> str:
    return f"{mark()}:{command.value}:{argument}"


def parse(rid: str) -> tuple[Command, str] | None:
    for command in Command:
        if rid.startswith(start := _spelled(command, "")):
            return command, rid.removeprefix(start)
    return None
