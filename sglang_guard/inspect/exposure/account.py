"""What the user asks, what a reader gives to the review, and the account that is kept of each file."""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import tzinfo
from typing import Any, NamedTuple

from sglang_guard.inspect.exposure import values
from sglang_guard.inspect.exposure.period import Timeline
from sglang_guard.inspect.exposure.values import Outcome
from sglang_guard.inspect.files import TextFile

_EXAMPLES = 5


@dataclass(frozen=True)
class Question:
    limit: int  # the longest prompt that the pool took
    chosen: Mapping[str, str]  # column names, by role
    zone: tzinfo | None = None
    order: str | None = None
    since: float = -math.inf
    until: float = math.inf
    where: Mapping[str, frozenset[str]] = field(default_factory=dict)  # by field, as `values.comparable` gives them
    kept: Sequence[str] = ()  # fields to show, those of `groups` among them
    groups: Sequence[str] = ()

    @property
    def has_period(self) -> bool:
        return math.isfinite(self.since) or math.isfinite(self.until)

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys([*self.where, *self.kept]))

    def selects(self, fields: Mapping[str, Any]) -> bool | None:
        """Whether --where takes a record with these values. None if that hangs on one that is blank or missing."""
        selected: bool | None = True
        for name, wanted in self.where.items():
            value = values.comparable(fields.get(name))
            if value not in wanted:
                if value:
                    return False
                selected = None
        return selected


class Origin(str, enum.Enum):
    """The kind of record that tells of a request. One request may leave several."""

    EXPORT = "export"  # a gateway's, or an ordinary server's
    DECODE = "decode"  # decode's record of its end
    PREFILL = "prefill"  # prefill's record of its end
    REJECTION = "rejection"  # a scheduler's line that the prompt is too long
    REFUSAL = "refusal"  # proof that the client got an error; it is never listed or counted


class Request(NamedTuple):
    """A request that may belong on the list. Nothing here is content, unless the user asked for such a field."""

    line: int
    id: object
    time: object  # as the file has it
    tokens: int | None
    outcome: Outcome
    fields: Mapping[str, Any]  # those that the question names
    origin: Origin = Origin.EXPORT
    room: str | None = None  # pairs the records of SGLang's two legs
    source: str = ""


@dataclass
class Lines:
    """How many lines had some trouble, and the first few."""

    count: int = 0
    first: list[int] = field(default_factory=list)

    def add(self, line: int, count: int = 1) -> None:
        self.count += count
        if line not in self.first and (len(self.first) < _EXAMPLES or line < self.first[-1]):
            self.first = sorted([*self.first, line])[:_EXAMPLES]

    def merge(self, other: Lines) -> None:
        self.count += other.count
        self.first = sorted({*self.first, *other.first})[:_EXAMPLES]

    def __str__(self) -> str:
        more = ", ..." * (self.count > len(self.first) == _EXAMPLES)
        return f"line{'s' * (len(self.first) > 1)} {', '.join(map(str, self.first))}{more}"


@dataclass
class Worker:
    """What one source's lines show of the SGLang worker that wrote them."""

    roles: set[str] = field(default_factory=set)  # prefill, decode or null; several if the file names no sources
    model: str | None = None
    started: bool = False  # it has a start-up line
    scheduler: bool = False  # it has the scheduler's lines about requests, so it would have a rejection too
    served: bool = False  # it has the HTTP server's line about a request
    silent_ranks: bool = False  # under DP attention, ranks that take requests and log no rejection
    prefill_records: int = 0  # of finished requests
    other_records: int = 0
    first: str = ""  # time stamps
    last: str = ""

    def fields(self, source: str) -> dict[str, str | None]:
        """SGLang's lines do not say whose they are, so these stand in for --where and the like."""
        return {"source": source or None, "model": self.model}

    @property
    def logs_rejections(self) -> bool:
        return "prefill" in self.roles and (self.scheduler or (self.started and self.served)) and not self.silent_ranks

    @property
    def refuses(self) -> bool:
        """Whether its rejection reaches the client as an error."""
        return bool(self.roles) and "prefill" not in self.roles

    @property
    def judged(self) -> bool:
        return bool(self.logs_rejections or self.prefill_records or self.other_records)


@dataclass
class Account:
    """What became of one file."""

    file: TextFile
    timeline: Timeline
    kind: str = ""  # blank if the file is empty
    records: int = 0
    requests: int = 0
    excluded: int = 0  # of those requests, by --where
    columns: dict[str, str] = field(default_factory=dict)  # the names in use, by role
    fields: set[str] = field(default_factory=set)  # those of the question that some record has
    workers: dict[str, Worker] = field(default_factory=dict)  # by source
    unjudged: list[str] = field(default_factory=list)  # sources that were seen and tell of no request
    unreadable: defaultdict[str, Lines] = field(default_factory=lambda: defaultdict(Lines))  # by cause
    uncounted: Lines = field(default_factory=Lines)  # not refused, and without a token count
    unselected: Lines = field(default_factory=Lines)  # too long, and without a value for --where
    doubtful: Lines = field(default_factory=Lines)  # listed for a count such as 700.000
    promised: int = 0  # the records that an API's page says there are in all
    more_pages: bool | None = None  # whether each page says that another follows

    def has_selection(self, question: Question) -> bool:
        """Whether --where takes a request of this file, or a prefill whose default log it holds."""
        return self.requests > self.excluded or any(
            worker.logs_rejections and question.selects(worker.fields(name)) is not False
            for name, worker in self.workers.items()
        )
