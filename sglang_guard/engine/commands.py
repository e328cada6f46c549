"""Commands from a front end to its schedulers.

A command travels as the id in an AbortReq, which SGLang already delivers to every rank. Clients choose ids too, so a
command begins with the key of this launch.
"""

from __future__ import annotations

import enum

from sglang_guard.engine import compat
from sglang_guard.engine.boot import run
from sglang_guard.engine.compat.protocols import TokenizerManager


class Command(enum.Enum):
    WITHDRAW = "withdraw"  # end the request in this room
    RELEASE = "release"  # free the pages held for the prefill at this address


def mark() -> str:
    """What only the guard's own messages to a scheduler hold."""
    return f"sglang-guard-{run.current().key}"


def send(manager: TokenizerManager, command: Command, argument: object) -> None:
    message = compat.upstream(compat.SCHEDULER, "AbortReq")(rid=f"{mark()}:{command.value}:{argument}")
    manager._dispatch_to_scheduler(message)


def parse(rid: str) -> tuple[Command, str] | None:
    for command in Command:
        if rid.startswith(start := f"{mark()}:{command.value}:"):
            return command, rid.removeprefix(start)
    return None
