"""The routes that an operator calls, on SGLang's HTTP server or on the guard's status server."""

from __future__ import annotations

from collections.abc import Callable

from fastapi import FastAPI, HTTPException

from sglang_guard import drill_rooms
from sglang_guard.engine import compat, status
from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.commands import Command
from sglang_guard.policy.capacity import Role


def require_drills() -> None:
    if not (run.current().settings.drills and run.current().has_admin_key):
        raise HTTPException(403, "This worker was not started with --guard-drills on and an --admin-api-key.")


def add(
    app: FastAPI, send: Callable[[Command, object], None], describe: Callable[[], object] = status.describe
) -> None:
    """`send` gives a command to the schedulers."""

    async def release(prefill: str) -> dict[str, str]:
        """Free the pages held for the prefill at this bootstrap address (HOST:PORT), which is known to be dead."""
        if run.limits().role is not Role.DECODE:
            raise HTTPException(400, "Only a decode worker holds pages.")
        if not prefill.rpartition(":")[2].isdecimal() or len(prefill) > 300:
            raise HTTPException(400, "prefill must be a bootstrap address, HOST:PORT, as decode's log gives it.")
        send(Command.RELEASE, prefill)
        return {"prefill": prefill}

    async def withhold(room: int) -> dict[str, int]:
        """Withhold one KV write of the drill's request in this room."""
        require_drills()
        if run.limits().role is not Role.PREFILL or not drill_rooms.is_drill(room):
            raise HTTPException(400, "Only a prefill worker withholds a write, and only in a drill's room.")
        send(Command.WITHHOLD, room)
        return {"room": room}

    async def disown(request: str) -> dict[str, str]:
        """Have the ownership ledger fail, once, the drill's next request whose id begins so."""
        require_drills()
        if not request.startswith(drill_rooms.NAME) or len(request) > 128:
            raise HTTPException(
                400, f"The id of a drill's request begins with {drill_rooms.NAME}, and has up to 128 characters."
            )
        send(Command.DISOWN, request)
        return {"request": request}

    app.add_api_route("/guard/status", describe, methods=["GET"], response_model=None)
    of_admins: dict[str, Callable[..., object]] = {"/guard/release": release, "/guard/drill/withhold": withhold}
    of_admins["/guard/drill/disown"] = disown
    for path, endpoint in of_admins.items():
        compat.require_admin_key(path, endpoint)
        app.add_api_route(path, endpoint, methods=["POST"], status_code=202, response_model=None)
