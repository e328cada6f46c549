"""One HTTP request and its response, whose status is held back until the request has a verdict."""

from __future__ import annotations

import contextvars
from collections.abc import Callable

from fastapi import HTTPException, Request
from starlette.types import Message, Receive, Scope, Send

# A batch's stream waits for the verdict on every item, but only while this much output has piled up.
MAX_HELD_BYTES = 1 << 20

current: contextvars.ContextVar[Exchange | None] = contextvars.ContextVar("guard_exchange", default=None)
# Set while SGLang itself is the caller. Nothing in a request's body can set it.
internal: contextvars.ContextVar[bool] = contextvars.ContextVar("guard_internal", default=False)


class Refused(ValueError):
    """SGLang's handlers expect a ValueError, and /generate reads its status_code."""

    def __init__(self, message: str, status_code: int = 400) -> None:
        super().__init__(message)
        self.status_code = status_code


class Exchange:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, on_error: Callable[[Exchange, int], None], hold: bool
    ) -> None:
        self.body: list[bytes] | None = []  # kept only until the request reaches the engine
        self.status = 0
        self.cleared = not hold
        self.refusal: Refused | None = None
        self.replaced = self.hung_up = False
        self._scope, self._receive, self._send, self._on_error = scope, receive, send, on_error
        self._held: list[Message] | None = []
        self._held_bytes = 0

    async def receive(self) -> Message:
        message = await self._receive()
        if self.body is not None:
            self.body.append(message.get("body", b""))
            self.hung_up = message["type"] == "http.disconnect"
        return message

    async def send(self, message: Message) -> None:
        if self._held is None:
            if not self.replaced:
                await self._send(message)
            return
        self.status = message.get("status", self.status)
        if self.refusal is not None and self.status != self.refusal.status_code:
            await self.answer_refusal()
            return
        self._held.append(message)
        if not self.cleared and (message["type"] == "http.response.start" or message.get("more_body")):
            self._held_bytes += len(message.get("body", b""))
            if self._held_bytes <= MAX_HELD_BYTES:
                return
        held, self._held = self._held, None
        if self.status >= 400:
            self._on_error(self, self.status)
        for item in held:
            await self._send(item)

    async def answer_refusal(self) -> None:
        """Send the refusal in place of the handler's response, unless that is already on its way."""
        if self.refusal is not None and self._held is not None:
            self._held, self.replaced = None, True
            render = self._scope["app"].exception_handlers[HTTPException]  # it knows each route's error format
            response = await render(Request(self._scope), HTTPException(self.refusal.status_code, str(self.refusal)))
            await response(self._scope, self._receive, self._send)
