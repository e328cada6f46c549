"""A drill's requests, where the front end has no HTTP route that could take them: under gRPC and Dynamo.

The status server passes each on to a process that takes requests in, which treats it like any other. Whoever names a
decode's prefill can make it connect there, so this takes the admin key, as the drill's other commands do.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import json
import os
import socket
from collections.abc import AsyncGenerator, Callable
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from sglang_guard import drill_rooms
from sglang_guard.engine import compat
from sglang_guard.engine.compat.messages import IO
from sglang_guard.engine.frontends.intake import Output
from sglang_guard.engine.frontends.operator_routes import require_drills
from sglang_guard.engine.hooks import commands, run

_PATH = "/guard/drill/generate"
_MAX_BYTES = 1 << 30  # an over-long prompt has millions of tokens
_Name = Annotated[str, Field(pattern=f"^{drill_rooms.NAME}", max_length=128)]


class Sampling(BaseModel):
    max_new_tokens: int = Field(ge=1, le=16)
    temperature: float = 0
    ignore_eos: bool = True


class Request(BaseModel):
    """Some of the fields of /generate. Its salt is a drill's, so its hits say nothing of a real tenant's prompts."""

    rid: _Name
    cache_salt: _Name
    input_ids: list[int]
    sampling_params: Sampling
    bootstrap_room: int
    bootstrap_host: str | None = None
    bootstrap_port: int | None = None
    routed_dp_rank: int | None = Field(default=None, ge=0)
    disagg_prefill_dp_rank: int | None = Field(default=None, ge=0)


Generate = Callable[[Request], AsyncGenerator[Output, None]]


def add_to(app: FastAPI) -> None:
    compat.require_admin_key(_PATH, _pass_on)
    app.add_api_route(_PATH, _pass_on, methods=["POST"])


async def _pass_on(request: Request, seconds: Annotated[float, Query(gt=0)] = 120) -> JSONResponse:
    """Answers with a status and counts, and never with a token. The request ends after `seconds` at the latest."""
    require_drills()
    if not drill_rooms.is_drill(request.bootstrap_room):
        raise HTTPException(422, "This route takes only a drill's rooms.")
    for report in run.live_tokenizers():
        # That process may have ended, or have a route of its own.
        with contextlib.suppress(ConnectionError, ValueError), socket.socket(socket.AF_UNIX) as line:
            line.connect(_address(report.pid))  # uvloop cannot connect to an abstract address
            reader, writer = await asyncio.open_unix_connection(sock=line.dup())
            with contextlib.closing(writer):
                writer.write(f"{run.current().token} {seconds} {request.model_dump_json()}\n".encode())
                status, counts = json.loads(await reader.read())
            return JSONResponse({"meta_info": counts}, status)
    raise HTTPException(503, "No process takes a drill's requests in.")


def listen(generate: Generate, loop: asyncio.AbstractEventLoop) -> None:
    """In a process that takes requests in, whose front end runs on this loop."""

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ValueError, asyncio.TimeoutError):
            token, seconds, body = (await reader.readline()).split(b" ", 2)
            if hmac.compare_digest(token, run.current().token.encode()):  # any local process can connect
                outcome = _outcome(generate, Request.model_validate_json(body))
                writer.write(json.dumps(await asyncio.wait_for(outcome, float(seconds))).encode())

    if run.current().settings.drills:
        (line := socket.socket(socket.AF_UNIX)).bind(_address(os.getpid()))
        asyncio.run_coroutine_threadsafe(asyncio.start_unix_server(serve, sock=line, limit=_MAX_BYTES), loop)


def through_tokenizer(manager: Any, request: Request) -> AsyncGenerator[Output, None]:
    obj = compat.upstream(IO, "GenerateReqInput")(**request.model_dump())
    outputs: AsyncGenerator[Output, None] = manager.generate_request(obj, None)
    return outputs


async def _outcome(generate: Generate, request: Request) -> tuple[int, dict[str, object]]:
    try:
        *_, last = [output async for output in generate(request)]
    except Exception as error:  # as SGLang's own handler would answer
        return getattr(error, "status_code", 400 if isinstance(error, ValueError) else 500), {}
    info = last.get("meta_info", {})
    if "error" in last or (info.get("finish_reason") or {}).get("type") == "abort":
        return int((info.get("finish_reason") or {}).get("status_code") or 500), {}
    return 200, {name: info.get(name) for name in ("completion_tokens", "cached_tokens", "dp_rank")}


def _address(pid: int) -> str:
    return f"{commands.address(pid)}-drill"
