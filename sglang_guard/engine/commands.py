"""Commands from a front end to its schedulers.

A command travels as the id in an AbortReq, which SGLang already delivers to every rank. Clients choose ids too, so a
command begins with the key of this launch.
"""

from __future__ import annotations

import enum

from sglang_guard.engine import compat
from sglang_guard.engine.boot import run
from sglang_guard.engine.compat.protocols import AbortReq, TokenizerManager


class Command(enum.Enum):
    WITHDRAW = "withdraw"  # end the request in this room
    ABORT_PREFIX = "abort-prefix"  # end every request whose id begins with this, as SGLang does
    RELEASE = "release"  # free the pages held for the prefill at this address
    WITHHOLD = "withhold"  # withhold one write in this room of a drill


def mark() -> str:
    """What only the guard's own messages to a scheduler hold."""
    return f"sglang-guard-{run.current().key}"


def abort_message(rid: str) -> AbortReq:
    message: AbortReq = compat.upstream(compat.SCHEDULER, "AbortReq")(rid=rid)
    return message


def send(manager: TokenizerManager, command: Command, argument: object) -> None:
    manager._dispatch_to_scheduler(abort_message(f"{mark()}:{command.value}:{argument}"))


def parse(rid: str) -> tuple[Command, str] | None:
    for command in Command:
        if rid.startswith(start := f"{mark()}:{command.value}:"):
            return command, rid.removeprefix(start)
    return None
