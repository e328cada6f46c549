"""What the user asks, and the account that is kept of each file."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sglang_guard.inspect.files import TextFile


@dataclass(frozen=True)
class Question:
    limit: int  # the longest prompt that the pool took
    chosen: Mapping[str, str]  # column names, by role
    since: float
    until: float
    where: Mapping[str, list[str]]  # the values that are wanted, by field
    kept: Sequence[str]  # fields to show, those of `groups` among them
    groups: Sequence[str]

    @property
    def has_period(self) -> bool:
        return math.isfinite(self.since) or math.isfinite(self.until)

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys([*self.where, *self.kept]))


@dataclass
class Source:
    """What the lines of one pod or host show of the program that wrote them."""

    number: int
    name: str
    gateway: bool = False  # it has a record with a column of token counts
    objects: bool = False  # it has JSON without one
    worker: bool = False  # it has SGLang's lines; the rest is about those
    roles: set[str] = field(default_factory=set)  # prefill, decode or null; several if the file names no sources
    model: str | None = None
    started: bool = False  # it has a start-up line
    scheduler: bool = False  # it has the scheduler's lines about requests, so it would have a rejection too
    served: bool = False  # it has the HTTP server's line about a request
    silent_ranks: bool = False  # under DP attention, ranks that take requests and log no rejection
    finished: bool = False  # it has records of finished requests
    handoffs: int = 0  # how many of those are prefill's
    last: tuple[int, Any] = (0, None)  # a line and its time

    @property
    def logs_rejections(self) -> bool:
        return "prefill" in self.roles and (self.scheduler or (self.started and self.served)) and not self.silent_ranks

    @property
    def refuses(self) -> bool:
        """Whether its rejection reaches the client as an error. Only prefill goes on after one."""
        return bool(self.roles) and "prefill" not in self.roles

    @property
    def judged(self) -> bool:
        return self.gateway or self.finished or self.logs_rejections


@dataclass
class Account:
    """What became of one file."""

    number: int
    file: TextFile
    kind: str = ""  # blank if the file is empty
    records: int = 0
    requests: int = 0
    selected: int = 0  # of those requests, by --where
    columns: dict[str, list[str]] = field(default_factory=dict)  # the names in use, by role, best first
    sources: list[Source] = field(default_factory=list)
    left_out: set[int] = field(default_factory=set)  # the numbers of the sources that --where rules out
    missing: set[str] = field(default_factory=set)  # the fields of the question that none of SGLang's records has
    promised: int = 0  # the records that an API's page says there are in all
    more_pages: bool | None = None  # whether each page says that another follows
    day_numbers: bool = False  # some times could be a spreadsheet's days
    relative: bool = False  # they could as well count seconds from some start
    spans: list[tuple[float, float]] = field(default_factory=list)  # the stretches of time that it covers
    slack: float = 0  # how long it may plausibly be silent
