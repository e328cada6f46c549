"""SGLang's length arithmetic, for a worker that cannot be asked. Tests hold it equal to the guard's own."""

from __future__ import annotations

from dataclasses import dataclass

from packaging.version import Version

MARGIN = 6  # between the pool or context and SGLang's max_req_input_len


def release_number(version: str) -> tuple[int, ...]:
    """(0, 5, 19) for 0.5.19 and for builds such as 0.5.19+acme.1; () if there is no number."""
    try:
        numbers = Version(version).release
    except ValueError:
        return ()
    return numbers[:3] if len(numbers) >= 3 else ()


def longest_accepted(max_req_input_len: int, version: str) -> int:
    """That length itself is refused before 1.0.1. An unknown release gets the lower limit."""
    return max_req_input_len - (release_number(version) < (1, 0, 1))


@dataclass(frozen=True)
class Sizes:
    """Of a worker's tightest rank, in tokens."""

    pool: int
    context: int
    capacity: int  # the longest request that the empty pool admits
    input_limit: int  # the longest prompt that is served
    pool_needed: int

    @property
    def short(self) -> bool:
        return self.capacity < self.context


def sizes(pool: int, context: int, accepted: int, page: int, reserved: int | None) -> Sizes:
    """`accepted` passes SGLang's length check. `reserved` is set on decode only."""
    kept_free = page + 3 if reserved is None else reserved
    leaves_queue = max(pool - kept_free, 0)
    leaves_queue -= leaves_queue % page
    capacity = pool if reserved is None and leaves_queue >= accepted else leaves_queue
    needed = sum(tokens + -tokens % page for tokens in (context, kept_free))
    return Sizes(pool, context, capacity, min(accepted, leaves_queue), needed)
