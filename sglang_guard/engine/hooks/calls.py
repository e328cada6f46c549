"""The call that a front end is serving: whether it is SGLang's own, its trace, and how it is refused.

A trace ties a refusal to the gateway's records: the request's id and trace there, and a pseudonym of its tenant.
"""

from __future__ import annotations

import contextvars
import re
from collections.abc import Iterable
from typing import Any

from sglang_guard import events
from sglang_guard.config import Settings
from sglang_guard.engine.compat.messages import Message
from sglang_guard.events import NO_TRACE, Trace
from sglang_guard.policy.receipt import UNKNOWN
from sglang_guard.policy.refusal import Refusal

_KEY = "sglang_guard_trace"
_TRACEPARENT = re.compile(r"\s*[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-")
_MAX_ID = 128

trace = contextvars.ContextVar("guard_trace", default=NO_TRACE)
# True while SGLang itself is the caller. Nothing in a request's body can set it.
is_internal = contextvars.ContextVar("guard_internal", default=False)


def each(field: Any) -> list[Any]:
    """A request's field, with one value for each item."""
    return field if isinstance(field, list) else [field]


def report(obj: object, refusal: Refusal, enforced: bool) -> None:
    fields = (each(getattr(obj, name, None)) for name in ("rid", "bootstrap_room", "bootstrap_host"))
    rid, room, host = (next(iter(values), None) for values in fields)
    events.report(refusal, enforced, rid, room, host, trace.get())


def refuse(settings: Settings, obj: object, refusal: Refusal) -> None:
    """Report the refusal, and raise it unless its check only observes."""
    report(obj, refusal, enforced := settings.enforces(refusal.cause.check))
    if enforced:  # a copy, since a constant would keep each request that it has passed through alive
        raise Refusal(refusal.cause, str(refusal), refusal.status_code, **refusal.counts)


def trace_of(headers: Iterable[tuple[bytes, bytes]]) -> Trace:
    request_id = trace_id = None
    for name, value in headers:
        if name == b"x-request-id":
            request_id = value[:_MAX_ID].decode("latin-1")
        elif name == b"traceparent" and (found := _TRACEPARENT.match(value.decode("latin-1"))):
            trace_id = found[1]
    return Trace(request_id, trace_id)


def attach_trace(message: Message, media: int = UNKNOWN) -> None:
    """Let the trace and the media's hash ride to the scheduler in the one field of a message that is free in form."""
    own, current = message.sampling_params.custom_params, trace.get()
    if isinstance(own, dict) or (own is None and (current != NO_TRACE or media)):  # a client's own is replaced
        message.sampling_params.custom_params = {**(own or {}), _KEY: [*current, media]}


def detach_trace(message: Message) -> tuple[Trace, int]:
    """The message is left as its client made it, before SGLang reads it."""
    params = message.sampling_params.custom_params
    match params.pop(_KEY, None) if isinstance(params, dict) else None:
        case [request_id, trace_id, tenant, media]:
            message.sampling_params.custom_params = params or None
            return Trace(request_id, trace_id, tenant), media
    return NO_TRACE, UNKNOWN
