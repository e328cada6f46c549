"""What a Pool hands to a fast path."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Pages = NDArray[np.int64]


class Unsupported(ValueError):
    """No fast path can serve this pool."""


class Buffer(NamedTuple):
    address: int
    page_bytes: int


class FastPath(Protocol):
    """Follows raw pointers and checks nothing: `pages` is never empty, and lies within every buffer."""

    def digest(self, pages: Pages, counts: Sequence[int], firsts: Sequence[int]) -> list[int]:
        """Span i is the next counts[i] of `pages`, from position firsts[i]."""

    def scrub(self, pages: Pages) -> None: ...

    def warm_up(self) -> None: ...
