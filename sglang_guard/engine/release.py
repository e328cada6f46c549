"""POST /guard/release: an operator's word that a prefill which no longer answers is dead."""

from __future__ import annotations

from fastapi import FastAPI, HTTPException

from sglang_guard.engine import compat, holding, run

_ROUTE = "/guard/release"


def install(app: FastAPI) -> None:
    compat.require_admin_key(_ROUTE, release)
    app.add_api_route(_ROUTE, release, methods=["POST"], status_code=202, response_model=None)


async def release(prefill: str) -> dict[str, str]:
    """Free the pages held for the prefill at this bootstrap address (HOST:PORT)."""
    if run.limits().role != "decode":
        raise HTTPException(400, "Only a decode worker holds pages.")
    if not prefill.rpartition(":")[2].isdecimal() or len(prefill) > 300:
        raise HTTPException(400, "prefill must be a bootstrap address, HOST:PORT, as decode's log gives it.")
    message = compat.upstream(compat.SCHEDULER, "AbortReq")(rid=f"{holding.RELEASE}{run.current().token}:{prefill}")
    compat.upstream(compat.HTTP, "get_global_state")().tokenizer_manager._dispatch_to_scheduler(message)
    return {"prefill": prefill}
