"""What ties a refusal to the gateway's records: the request's id and trace there, and a pseudonym of its tenant."""

from __future__ import annotations

import contextvars
import re
from collections.abc import Iterable
from typing import Any

from sglang_guard.events import NO_TRACE, Trace
from sglang_guard.policy.receipt import UNKNOWN

_KEY = "sglang_guard_trace"
_TRACEPARENT = re.compile(r"\s*[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-")
_MAX_ID = 128

current = contextvars.ContextVar("guard_trace", default=NO_TRACE)  # in a front end


def from_headers(headers: Iterable[tuple[bytes, bytes]]) -> Trace:
    request_id = trace_id = None
    for name, value in headers:
        if name == b"x-request-id":
            request_id = value[:_MAX_ID].decode("latin-1")
        elif name == b"traceparent" and (found := _TRACEPARENT.match(value.decode("latin-1"))):
            trace_id = found[1]
    return Trace(request_id, trace_id)


def attach(message: Any, trace: Trace, media: int = UNKNOWN) -> None:
    """Let the trace and the media's hash ride to the scheduler in the one field of a message that is free in form."""
    own = message.sampling_params.custom_params
    if isinstance(own, dict) or (own is None and (trace != NO_TRACE or media)):  # what a client made up is replaced
        message.sampling_params.custom_params = {**(own or {}), _KEY: [*trace, media]}


def detach(message: Any) -> tuple[Trace, int]:
    """The message is left as its client made it, before SGLang reads it."""
    params = message.sampling_params.custom_params
    match params.pop(_KEY, None) if isinstance(params, dict) else None:
        case [request_id, trace_id, tenant, media]:
            message.sampling_params.custom_params = params or None
            return Trace(request_id, trace_id, tenant), media
    return NO_TRACE, UNKNOWN
