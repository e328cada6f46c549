"""Each key that a caller chooses gets its tenant's tag on the way in, and loses it in the answer."""

from __future__ import annotations

import uuid
from typing import Any

from starlette.types import Message, Send

from sglang_guard.engine import compat
from sglang_guard.engine.compat.messages import OPENAI
from sglang_guard.engine.hooks.patching import Function, hook
from sglang_guard.engine.tenants import callers, retention
from sglang_guard.engine.tenants.callers import Caller
from sglang_guard.policy import identity

_MANAGER = f"{compat.TOKENIZER}:TokenizerManager"
_RESPONSES = f"{OPENAI}.serving_responses:OpenAIServingResponses"


def own(key: Any) -> Any:
    """The key, or each key of a batch, with the caller's tag. Whatever is no key is left for SGLang to refuse."""
    if isinstance(key, list):
        return list(map(own, key))
    caller = callers.current.get()
    return caller.own(key) if caller is not None and isinstance(key, str) else key


def tag_request(obj: Any, chose_id: bool) -> None:
    """Tag a request's ids. One that SGLang made up is unique, and is tagged only if a later turn may name it."""
    session = getattr(obj, "session_params", None)
    if chose_id or session is not None:
        obj.rid = own(obj.rid)
    if isinstance(session, dict):
        obj.session_params = {name: own(value) if name in ("id", "rid") else value for name, value in session.items()}
    if getattr(obj, "session_id", None) is not None:
        obj.session_id = own(obj.session_id)


def untagging(caller: Caller, send: Send) -> Send:
    """Take the tag out of an answer. A key lies whole in one body or event, so no tag is split between two messages."""

    async def pass_on(message: Message) -> None:
        if caller.ending and "body" in message:
            message = {**message, "body": bytes(message["body"]).replace(caller.ending, b"")}
        elif caller.ending and message["type"] == "http.response.start":
            message = {**message, "headers": [line for line in message["headers"] if line[0] != b"content-length"]}
        await send(message)

    return pass_on


class HttpKeys:
    @hook(f"{compat.HTTP}:ORJSONRequest.json")
    async def parse_body(self, original: Function, request: object) -> object:
        """Note the end user that a request names, even in a field that SGLang drops."""
        body = await original(request)
        if (caller := callers.current.get()) is not None:
            caller.end_user = identity.end_user(body)
        return body

    @hook(f"{_MANAGER}.open_session", f"{_MANAGER}.close_session", called_in=compat.HTTP)
    async def session(self, original: Function, manager: object, obj: Any, *args: object, **kwargs: object) -> object:
        """Tag a session's id, so that only the tenant who opens it can use or close it."""
        obj.session_id = own(uuid.uuid4().hex if obj.session_id is None else obj.session_id)
        return await original(manager, obj, *args, **kwargs)

    @hook(f"{_RESPONSES}.create_responses", called_in=compat.HTTP)
    async def create_response(
        self, original: Function, serving: Any, request: Any, *args: object, **kw: object
    ) -> object:
        """Tag a stored response's id with its tenant, and store none for a request without retention."""
        request.request_id, request.previous_response_id = own([request.request_id, request.previous_response_id])
        if retention.is_refused(callers.current.get() or Caller(), getattr(request, "cache_salt", None)):
            if request.background:
                return serving.create_error_response("A request without retention cannot run in the background.")
            request.store = False
        return await original(serving, request, *args, **kw)

    @hook(f"{_RESPONSES}.retrieve_responses", f"{_RESPONSES}.cancel_responses", called_in=compat.HTTP)
    async def stored_response(self, original: Function, serving: object, response_id: str) -> object:
        """Find only the caller's own stored responses."""
        return await original(serving, own(response_id))

    @hook("sglang.srt.utils.auth:decide_request_auth", called_in="sglang.srt.utils.auth")
    def authorize(self, original: Function, *, path: str, auth_level: Any, **kwargs: object) -> object:
        """Let the admin key use /abort_request. From 1.0.1, SGLang takes only the API key on that route."""
        if path == "/abort_request":
            as_admin = original(path=path, auth_level=type(auth_level).ADMIN_FORCE, **kwargs)
            if as_admin.allowed:
                return as_admin
        return original(path=path, auth_level=auth_level, **kwargs)
