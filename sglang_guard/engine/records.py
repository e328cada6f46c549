"""What the guard remembers on SGLang's objects: at most one record on each, in the attribute `_guard`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from sglang_guard.config import Settings
from sglang_guard.engine.compat.protocols import Indices
from sglang_guard.events import NO_TRACE, Trace
from sglang_guard.policy.causes import Cause
from sglang_guard.policy.handoff import Handoff
from sglang_guard.policy.holds import Hold

if TYPE_CHECKING:
    from sglang_guard.engine.kv_bytes.buffers import Group
    from sglang_guard.kv.pool import Marked

_R = TypeVar("_R")


def record(owner: object, kind: type[_R]) -> _R:
    """The object's record, which starts with its defaults."""
    found: _R | None = getattr(owner, "_guard", None)
    if found is None:
        attach_guard(owner, found := kind())
    return found


def attach_guard(owner: object, guard: object) -> None:
    owner._guard = guard  # type: ignore[attr-defined]


class Part(NamedTuple):
    """The memory that one chunk, or one whole hand-off, covers."""

    pages: Indices
    first: int  # the position of its first page in the hand-off
    states: Sequence[Indices | None] | None


@dataclass(slots=True)
class RequestRecord:
    """On a scheduler's Req."""

    cause: Cause | None = None  # why the guard is ending it
    trace: Trace = NO_TRACE
    settings: Settings | None = None  # those in force when it arrived, if they have changed since start-up


@dataclass(slots=True)
class SenderRecord:
    """On prefill's KV sender: the receipt so far."""

    tokens: int = 0
    pages: int = 0
    digest: int = 0
    row: int | None = None  # the metadata row, once SGLang has filled it for the last chunk
    start: int = 0
    checksum: int = 0
    flags: int = 0
    metadata: int = 0
    layout: int | None = None  # once the first chunk has shown who reads it
    deferred: bool = False  # whether the transfer thread takes the digest


@dataclass(slots=True)
class ReceiverRecord:
    """On decode's KV receiver."""

    cached: int = 0  # the leading tokens that decode already has
    reserved: Part | None = None  # from when prefill is given its addresses until SGLang frees it
    handoff: Handoff = field(default_factory=Handoff)
    marked: Sequence[tuple[Group, Marked]] = ()
    published: bool = False  # whether the other pipeline stages can read this rank's finding
    of_all_stages: int | None = None  # the code of the worst stage's
    hold: Hold | None = None
    client_answered: bool = False
    at_limit_since: float | None = None  # since when it has waited, for pages, on the bound on held pages
    past_limit: bool = False  # whether that wait is over
