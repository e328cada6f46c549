"""The one listing of a rank's KV buffers, taken from its pool objects.

`listed(rank)` gives the listing. Its `groups` hold one kv.pool.Pool for each kind of buffer of the served model, and
one for each kind of the draft model's. A group takes the numbers of its own kind, as a numpy array in token order:

    Kind.PAGES   slots[::page_size] // page_size, for slots of req_to_token that start at a page's first token
    Kind.WINDOW  the same, after the slots have been translated into the window pool's
    Kind.MAMBA   the request's slot in the Mamba pool; page_size is 1

`page_size` is `group.pool.page_size`. Around a copy:

    group.pool.scrub(pages, wait=False)                # first, if scrub is on
    marked = group.pool.mark([(pages, tokens), ...])   # tokens is None where the copy writes whole pages
    ...                                                # wait=True if a peer or another stream copies
    group.pool.marks_left(marked)                      # once the copy has ended: a bool for each span

Scrubbing and marking destroy what a page held, so leave out a page that the copy shares with a cached prefix. Leave out
the draft's groups too, unless the copy is known to carry them. Under decode context parallelism a slot of req_to_token
is not a slot of the pool, and the first rule does not hold.

`unlisted` names each part of the rank's KV that is in no group, in words that can follow "cannot cover". A protection
that meets one reports itself as unavailable, and may still check the groups.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from sglang_guard.engine.boot.patching import StartupRefused
from sglang_guard.engine.compat import pools
from sglang_guard.engine.compat.pools import Array, Kind
from sglang_guard.engine.rank import Rank
from sglang_guard.kv.marks import MARK_BYTES
from sglang_guard.kv.pool import Kernel, Pool, Unsupported
from sglang_guard.kv.self_test import SelfTestFailed, self_test

__all__ = ["Buffers", "Group", "Kind", "listed", "require_sound"]


@dataclass(frozen=True, slots=True, eq=False)
class Group:
    kind: Kind
    draft: bool
    pool: Pool


@dataclass(slots=True)
class Buffers:
    groups: list[Group] = field(default_factory=list)
    unlisted: list[str] = field(default_factory=list)

    def add(self, found: Iterable[Array | str], draft: bool = False) -> None:
        """Enter one model's buffers."""
        whose = " (the draft model's)" if draft else ""
        kinds: dict[Kind, list[Array]] = {}
        for array in found:
            if isinstance(array, str):
                self.unlisted.append(array + whose)
            elif array.tensor.numel():  # a layer may lack a buffer
                kinds.setdefault(array.kind, []).append(array)
        for kind, arrays in kinds.items():
            try:
                self.groups.append(Group(kind, draft, _pool(arrays)))
            except Unsupported as why:
                self.unlisted.append(f"{kind.value}{whose}: {why}")


@functools.cache
def listed(rank: Rank) -> Buffers:
    """The rank's buffers, with the kernels that its settings need tested on them. Call it at start-up."""
    buffers = Buffers()
    buffers.add(pools.of_target(rank.scheduler))
    buffers.add(pools.of_draft(rank.scheduler), draft=True)
    used = {Kernel.MARKS: rank.settings.write_check, Kernel.SCRUB: rank.settings.scrub}
    require_sound([group.pool for group in buffers.groups], [kernel for kernel, on in used.items() if on])
    return buffers


def require_sound(found: Iterable[Pool], kernels: Collection[Kernel]) -> None:
    """Refuse to start unless these kernels agree with the reference, on scratch memory of the pools' device."""
    try:
        for pool in found:
            self_test(pool, kernels)
    except SelfTestFailed as failure:
        raise StartupRefused(f"{failure}. Turn off the setting that needs it.") from failure


def _pool(arrays: Sequence[Array]) -> Pool:
    tensors = [array.tensor for array in arrays]
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise Unsupported("a buffer is not contiguous")
    pool = Pool(
        tensors[0].device,
        [tensor.data_ptr() for tensor in tensors],
        [tensor.nbytes for tensor in tensors],
        [array.tensor[:1].nbytes * array.rows for array in arrays],
        page_size=arrays[0].page_size,
        rows=[array.rows for array in arrays],
        step=[max(array.step, MARK_BYTES) for array in arrays],
    )
    if pool.unmarked:
        raise Unsupported("a page is too small for a mark")
    return pool
