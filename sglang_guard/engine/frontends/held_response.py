"""One HTTP response whose status is held back until the request has an output or a refusal.

SGLang starts a stream with 200 before it knows anything, and a router would then treat a refusal as a success.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable

from fastapi import HTTPException, Request
from starlette.types import Message, Receive, Scope, Send

from sglang_guard.policy.request import Failure

# A batch's stream waits for the verdict on every item, but only until this much output has piled up.
MAX_HELD_BYTES = 1 << 20

current: contextvars.ContextVar[HeldResponse | None] = contextvars.ContextVar("guard_response", default=None)


class HeldResponse:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, hold: bool, tell_peer: Callable[[bytes, int], None]
    ) -> None:
        self.request_body: list[bytes] | None = []  # kept only until the request reaches the tokenizer
        self.holding = hold
        self.refusal: Failure | None = None
        self.replaced = self.hung_up = False
        self._scope, self._receive, self._send, self._tell_peer = scope, receive, send, tell_peer
        self._status = self._held_bytes = 0
        self._held: list[Message] | None = []  # None once the status has gone out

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
        self._status = message.get("status", self._status)
        if self.refusal is not None and self._status != self.refusal.status:
            await self.answer_refusal()
            return
        self._held.append(message)
        if self.holding and (message["type"] == "http.response.start" or message.get("more_body")):
            self._held_bytes += len(message.get("body", b""))
            if self._held_bytes <= MAX_HELD_BYTES:
                return
        held, self._held = self._held, None
        if self._status >= 400:
            self.tell_peer(self._status)
        for item in held:
            await self._pass_on(item)

    async def _pass_on(self, message: Message) -> None:
        """An error goes without its length. For a streamed request both routers wrap its body in a longer one and keep
        its headers, so the client would get only the start."""
        if message.get("status", 0) >= 400:
            headers = [(name, value) for name, value in message.get("headers", ()) if name != b"content-length"]
            message = {**message, "headers": headers}
        await self._send(message)

    def tell_peer(self, status: int) -> None:
        """End the other leg, unless the request reached the tokenizer, which does that itself."""
        if self.request_body is not None:
            body, self.request_body = b"".join(self.request_body), None
            self._tell_peer(body, status)

    async def answer_refusal(self) -> None:
        """Send the refusal in place of the handler's response, unless that is already on its way."""
        if self.refusal is not None and self._held is not None:
            self._held, self.replaced = None, True
            render = self._scope["app"].exception_handlers[HTTPException]  # it knows each route's error format
            response = await render(Request(self._scope), HTTPException(*self.refusal))
            await response(self._scope, self._receive, self._pass_on)
