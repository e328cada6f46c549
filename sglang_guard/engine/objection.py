"""How a tokenizer's protections refuse a request."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from sglang_guard import events
from sglang_guard.config import Settings
from sglang_guard.engine.compat.protocols import ApiRequest
from sglang_guard.engine.hooks import tracing
from sglang_guard.events import Trace
from sglang_guard.policy.refusal import Cause


class Objection(NamedTuple):
    cause: Cause
    message: str = ""  # if the cause has none
    counts: Mapping[str, int] = {}


class Refused(ValueError):
    """SGLang's handlers expect a ValueError, and /generate reads its status_code."""

    def __init__(self, status_code: int, message: str) -> None:
        super().__init__(message)
        self.status_code = status_code

    def as_finish(self) -> dict[str, Any]:
        """As the finish_reason of an output, which is how a scheduler refuses."""
        return {"type": "abort", "message": str(self), "status_code": self.status_code}


def each(field: Any) -> list[Any]:
    """A request's field, with one value for each item."""
    return field if isinstance(field, list) else [field]


def report(
    obj: object, cause: Cause, enforced: bool, counts: Mapping[str, int] | None = None, trace: Trace | None = None
) -> None:
    fields = (each(getattr(obj, name, None)) for name in ("rid", "bootstrap_room", "bootstrap_host"))
    rid, room, host = (next(iter(values), None) for values in fields)
    events.report(events.Refusal(cause.label, enforced, rid, room, host, counts or {}, trace or tracing.current.get()))


def refuse(settings: Settings, obj: ApiRequest | None, objection: Objection | None) -> None:
    """Report the objection, if there is one, and raise it unless its check only observes."""
    if objection is not None:
        cause, message, counts = objection
        report(obj, cause, enforced := settings.enforces(cause.check), counts)
        if enforced:
            raise Refused(cause.status, message or cause.message)
