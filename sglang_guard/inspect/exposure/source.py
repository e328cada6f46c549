"""What every kind of input gives to the review."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_EXAMPLES = 5
# Reading a time costs more than the rest of a row. These lines, and the last, give the period and the date order.
SAMPLE_FIRST, SAMPLE_EVERY = 1000, 1999


class Request(NamedTuple):
    """Values as the file has them. Nothing here is content."""

    id: object
    time: object
    status: object
    output: object
    room: str | None = None  # pairs the records of SGLang's two legs
    on_prefill: bool = False


@dataclass
class Lines:
    """How many lines had some trouble, and the first few."""

    count: int = 0
    first: list[int] = field(default_factory=list)

    def add(self, line: int, count: int = 1) -> None:
        self.count += count
        if len(self.first) < _EXAMPLES or line < self.first[-1]:
            self.first = sorted([*self.first, line])[:_EXAMPLES]

    def __str__(self) -> str:
        more = ", ..." * (self.count > len(self.first))
        return f"line{'s' * (self.count > 1)} {', '.join(map(str, self.first))}{more}"


class Source:
    kind = ""

    def __init__(self) -> None:
        self.columns: dict[str, str] = {}  # the names in use, by role
        self.unreadable: dict[str, Lines] = {}  # by cause
        self.requests = 0

    def skip(self, line: int, cause: str, count: int = 1) -> None:
        self.unreadable.setdefault(cause, Lines()).add(line, count)

    def rows(self, limit: int) -> Iterator[tuple[int, Any, Any]]:
        """Each request's line, prompt tokens and record. Unsampled ones within the limit are only counted."""
        raise NotImplementedError

    def describe(self, record: Any) -> Request | None:
        """None if the record is no request after all."""
        raise NotImplementedError
