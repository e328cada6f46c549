"""One HTTP response, whose status waits until the front end has checked the request.

SGLang starts some streams with 200 before it has even counted their tokens. The status must not wait for the
schedulers too: a router charges a connection that breaks before its status to both workers' circuit breakers, so one
worker's death would take its healthy peers out. On /generate and responses, a later refusal is therefore the last event
of a stream that began with 200, and a router does not retry it.
"""

from __future__ import annotations

import contextvars
import json
from collections.abc import Callable

from fastapi import HTTPException, Request, Response
from starlette.types import Message, Receive, Scope, Send

from sglang_guard.policy.refusal import Refusal

# On these, SGLang itself gives a stream no status until it has an output or an error.
_WAITING_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/messages")

current: contextvars.ContextVar[HeldResponse | None] = contextvars.ContextVar("guard_response", default=None)


class HeldResponse:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, hold: bool, tell_peer: Callable[[bytes, int], None]
    ) -> None:
        self.request_body: list[bytes] | None = []  # kept only until the request reaches the tokenizer
        self.unchecked = int(hold)  # the items that the front end has yet to check
        self.replaced = self.hung_up = self._as_event = False
        self._refusal: Refusal | None = None
        self._scope, self._receive, self._send, self._tell_peer = scope, receive, send, tell_peer
        self._held: list[Message] | None = []  # None once the status has gone out

    @property
    def is_open(self) -> bool:
        return self._held is not None

    async def receive(self) -> Message:
        message = await self._receive()
        if self.request_body is not None:
            self.request_body.append(message.get("body", b""))
            self.hung_up = message["type"] == "http.disconnect"
        return message

    async def send(self, message: Message) -> None:
        if self._held is None:
            if not self.replaced:
                await self._send(message)
            return
        self._held.append(message)
        if self._refusal is not None and (self._as_event or self._held[0]["status"] != self._refusal.status_code):
            await self.answer_refusal()
        elif self.unchecked <= 0 or not (message["type"] == "http.response.start" or message.get("more_body")):
            await self._flush(self._held)

    async def checked(self, items: int) -> None:
        self.unchecked -= items
        if self.unchecked <= 0 and self._held:
            await self._flush(self._held)

    def refuse(self, refusal: Refusal, is_prefills_too: bool = False) -> None:
        """Answer with this refusal. `is_prefills_too` says that this is decode, and that prefill gives the same status.

        sglang-router and smg wrap decode's refusal of a stream in a body that no client library parses, but pass
        prefill's on as JSON. So behind them decode answers 200 with an error event, and the client gets prefill's
        status. They are the only callers that send no User-Agent.
        """
        self._refusal = refusal
        is_from_router = all(name != b"user-agent" for name, _ in self._scope["headers"])
        self._as_event = is_prefills_too and is_from_router and self._scope["path"].endswith(_WAITING_ROUTES)

    def tell_peer(self, status: int) -> None:
        """End the other leg, unless the request reached the tokenizer, which does that itself."""
        if self.request_body is not None:
            body, self.request_body = b"".join(self.request_body), None
            self._tell_peer(body, status)

    async def answer_refusal(self) -> None:
        """Send the refusal in place of the handler's response, unless that is already on its way."""
        if self._refusal is not None and self._held is not None:
            self._held, self.replaced = None, True
            render = self._scope["app"].exception_handlers[HTTPException]  # it knows each route's error format
            response = await render(Request(self._scope), HTTPException(self._refusal.status_code, str(self._refusal)))
            if self._as_event:
                body = json.loads(response.body)
                event = json.dumps(body if "error" in body else {"error": body})
                response = Response(f"event: error\ndata: {event}\n\n", media_type="text/event-stream")
            await response(self._scope, self._receive, self._pass_on)

    async def _flush(self, held: list[Message]) -> None:
        self._held = None
        if (status := held[0]["status"]) >= 400:
            self.tell_peer(status)
        for message in held:
            await self._pass_on(message)

    async def _pass_on(self, message: Message) -> None:
        """Send a message, but drop the Content-Length of an error.

        For a streamed request, the routers wrap an error in a longer body and keep that header, which cuts it short.
        """
        if message.get("status", 0) >= 400:
            headers = [(name, value) for name, value in message.get("headers", ()) if name != b"content-length"]
            message = {**message, "headers": headers}
        await self._send(message)
