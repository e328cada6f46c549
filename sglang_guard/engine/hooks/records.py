"""What the guard remembers on SGLang's objects: at most one record on each, in the attribute `_guard`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from sglang_guard.config import Settings
from sglang_guard.engine.compat.protocols import Indices, Req
from sglang_guard.events import NO_TRACE, Trace
from sglang_guard.policy.handoff import Handoff
from sglang_guard.policy.holds import Hold, PrefillHolds
from sglang_guard.policy.receipt import UNKNOWN, Receipt
from sglang_guard.policy.refusal import Cause, Refusal

if TYPE_CHECKING:
    from sglang_guard.engine.hooks.stream import Event
    from sglang_guard.kv.pool import Marked

_R = TypeVar("_R")
_T = TypeVar("_T")
_BLANK = Receipt(0, 0, 0)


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


@dataclass(frozen=True, slots=True)
class Look(Generic[_T]):
    """A kernel that is reading the pages of several hand-offs, and one hand-off's place in its results."""

    event: Event
    results: Callable[[], Sequence[_T]]
    place: int


@dataclass(slots=True)
class RequestRecord:
    """On a scheduler's Req."""

    refusal: Refusal | None = None  # why the guard is ending it
    trace: Trace = NO_TRACE
    owner: str = ""  # the tag of its tenant
    retained: bool = True  # whether its KV may stay in a cache
    media: int = UNKNOWN  # the short hash of its media as the client sent them
    settings: Settings | None = None  # those in force when it arrived, if they have changed since start-up
    lost: Cause | None = None  # why its slots do not hold its KV
    attempts: int = 0  # how often it has failed the ownership ledger's check, lost restores aside
    is_observed: bool = False  # whether the ledger has reported it in observe mode
    is_drill: bool = False  # whether a drill has had the ledger fail it


@dataclass(slots=True)
class SenderRecord:
    """On prefill's KV sender: the receipt so far."""

    tokens: int = 0
    pages: int = 0
    digest: int = 0
    row: int | None = None  # the metadata row, once SGLang has filled it for the last chunk
    draft: Receipt = _BLANK  # once `row` is set: the receipt without its count and digest
    layout: int | None = None  # chosen with the first chunk, when decode's layout is known
    deferred: bool = False  # whether the transfer thread takes the digest


@dataclass(slots=True)
class ReceiverRecord:
    """On decode's KV receiver."""

    cached: int = 0  # the leading tokens that decode already has
    reserved: Part | None = None  # from when prefill may be given its addresses until SGLang frees it
    device_pages: Indices | None = None  # with HiSparse, whose `reserved` pages are in host memory
    ready: Event | None = None  # fires when prefill may write
    handoff: Handoff = field(default_factory=Handoff)
    marked: Sequence[Marked] = ()
    look: Look[Any] | None = None
    published: bool = False  # whether the other pipeline stages can read this rank's finding
    of_all_stages: int | None = None  # the code of the worst finding of any pipeline stage
    req: Req | None = None  # once a hold has needed it
    hold: Hold | None = None
    holds: PrefillHolds | None = None  # the holds of its prefill, which include `hold`
    client_answered: bool = False
    unconfirmed: bool = False  # whether its hold has ended without prefill's confirmation, on any rank
    at_limit_since: float | None = None  # since when the bound on held pages has kept it from getting pages
    past_limit: bool = False  # whether that wait is over
