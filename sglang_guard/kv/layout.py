"""What a Pool hands to a fast path."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from sglang_guard.kv.marks import DEFAULT_STEP

Pages = NDArray[np.int64]
_T = TypeVar("_T")
Later = Callable[[], _T]  # Gives the result of queued work. Call it only after the stream has finished that work.


class Unsupported(ValueError):
    """No fast path can serve this pool."""


class Kernel(Enum):
    """A job that a pool can do. MARKS is both the marking and the check."""

    DIGEST = "digest"
    SCRUB = "scrub"
    MARKS = "marks"


class Buffer(NamedTuple):
    """One array of a pool. Pool's docstring describes `rows` and `step`, which only the marks use."""

    address: int
    page_bytes: int
    rows: int = 1
    step: int = DEFAULT_STEP


class MarkedSpans(NamedTuple):
    """Span i is the next counts[i] pages and has the mark marks[i]. Its last page receives last_tokens[i] tokens."""

    counts: Sequence[int]
    last_tokens: Sequence[int]
    marks: Sequence[int]


class FastPath(Protocol):
    """Follows raw pointers and checks nothing: `pages` is never empty, and lies within every buffer."""

    def digest(self, pages: Pages, counts: Sequence[int], firsts: Sequence[int]) -> Later[list[int]]:
        """Span i is the next counts[i] of `pages`, from position firsts[i]."""

    def scrub(self, pages: Pages) -> None: ...

    def mark(self, pages: Pages, spans: MarkedSpans) -> None: ...

    def marks_left(self, pages: Pages, spans: MarkedSpans) -> Later[list[bool]]: ...
