"""Which local copies a rank makes, and what the write check and scrub do in each component."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from sglang_guard.engine.compat import local_copies as sglang
from sglang_guard.engine.compat.pools import Kind
from sglang_guard.engine.compat.protocols import Scheduler
from sglang_guard.engine.copies.kv_bytes import buffers
from sglang_guard.engine.copies.kv_bytes.buffers import Buffer
from sglang_guard.engine.copies.kv_bytes.coverage import Coverage, Treatment
from sglang_guard.engine.copies.kv_bytes.loads import Loads
from sglang_guard.engine.copies.kv_bytes.local_copies import LocalCopies
from sglang_guard.engine.copies.kv_bytes.restores import Restores
from sglang_guard.engine.copies.kv_bytes.storage_reads import StorageReads, UncheckedReads
from sglang_guard.engine.hooks import patching
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.stream import Stream
from sglang_guard.engine.ownership.findings import Findings
from sglang_guard.events import logger
from sglang_guard.policy.local_copies import Copy, scrub_state
from sglang_guard.policy.protections import Protection, off

_PADDING_PAGES = 256
_NOT_MADE = {Copy.RESTORE: "This worker restores no retracted request.", Copy.LOAD: "This worker has no HiCache."}
_DOES = {
    Copy.RESTORE: "A restore after retraction must overwrite every mark.",
    Copy.LOAD: "A load of a cached prefix must overwrite every mark.",
}


def protections(rank: Rank, states: dict[str, Protection], findings: Findings | None) -> list[object]:
    """Build the write check and scrub for restores and loads, and enter their states."""
    made = [Copy.RESTORE] if sglang.makes_restores(rank.scheduler) else []
    made += [Copy.LOAD] if sglang.makes_loads(rank.scheduler) else []
    built: list[object] = []
    unscrubbed = []
    for copy in Copy:
        state = off(_NOT_MADE[copy])
        if copy in made:
            parts, coverage = _cover(rank, copy, findings)
            built += parts
            unscrubbed += [f"{copy.value}s with {gap}" for gap in coverage.gaps]
            state = coverage.state(_DOES[copy])
            if coverage.gaps:
                logger.warning("sglang-guard: %ss are not protected. %s", copy.value, state.reason)
        if rank.settings.write_check:
            states[copy.protection] = state
    if rank.settings.scrub:
        states["scrub"] = scrub_state(states["scrub"], made, unscrubbed)
    return built


def _cover(rank: Rank, copy: Copy, findings: Findings | None) -> tuple[Sequence[object], Coverage]:
    scheduler = rank.scheduler
    obstacles = [*sglang.slot_obstacles(scheduler), *_moved(Restores if copy is Copy.RESTORE else Loads)]
    obstacles += sglang.load_obstacles(scheduler) if copy is Copy.LOAD else []
    found = buffers.Buffers(1, gaps=obstacles) if obstacles else buffers.of_rank(scheduler)
    if copy is Copy.LOAD:  # a cached prefix is whole pages, so it has none of the state of an unfinished page
        found.found = [each for each in found.found if each.component.kind not in (Kind.REQUEST, Kind.OWN)]
    coverage = Coverage(rank, found, Stream(scheduler), functools.partial(_treat, rank, copy))
    if obstacles:
        return [], coverage
    copies = LocalCopies(rank, copy, coverage.groups, findings)
    if copy is Copy.RESTORE:
        return [Restores(copies)], coverage
    # Storage can be attached later, so its hooks go in now. The reported state stays the one at start-up.
    storage = None if _moved(StorageReads) else StorageReads(copies)
    unchecked = None if (moved := _moved(UncheckedReads)) else UncheckedReads(copies, storage)
    if sglang.has_storage(scheduler):
        coverage.gaps += moved
        coverage.zeroed += [] if unchecked is None else unchecked.names
    return [Loads(copies, storage), *filter(None, [storage, unchecked])], coverage


def _treat(rank: Rank, copy: Copy, buffer: Buffer) -> Treatment:
    """Mark only a buffer that the copy is known to fill. Zeroing a new page of any other does no harm.

    Not every kind of backup carries block scales, or the pools of DeepSeek-V4, MiniMax and QSA, so those are zeroed.
    """
    component, scheduler = buffer.component, rank.scheduler
    if not _is_numbered(scheduler, buffer):
        return Treatment.LEAVE if component.draft else Treatment.GAP
    if component.draft:
        return Treatment.ZERO
    # Pipeline stages take up a request one after another, so they cannot meet to agree on it.
    if buffer.listed is None or not component.registered or sglang.is_pipelined(scheduler):
        return Treatment.ZERO
    is_filled = buffer.listed.name == "KV" or (buffer.listed.name == "index" and sglang.carries_index(scheduler, copy))
    return Treatment.MARK if is_filled and not sglang.deals_tokens_out(scheduler) else Treatment.ZERO


def _is_numbered(scheduler: Scheduler, buffer: Buffer) -> bool:
    """Whether a request's slots say which items of this buffer are its own. No hand-off's indices say so here."""
    component = buffer.component
    if component.draft and (component.kind is not Kind.PAGES or sglang.deals_tokens_out(scheduler)):
        return False
    if (slots := sglang.slots_of(scheduler, component.kind)) is None or buffer.listed is not None:
        return component.kind is not Kind.OWN
    # A buffer with many more items than the allocator has pages must have items of another size.
    pages = slots // component.page_tokens
    return pages < buffer.size // buffer.item_bytes < 1.5 * pages + _PADDING_PAGES


def _moved(kind: type) -> list[str]:
    """Why the hooks do not fit this SGLang. That makes the protection unavailable, and does not stop the start."""
    patches = patching.patches_of(kind)
    problems = [problem for patch in patches if (problem := patch.problem())] if patches else ["the copy has moved"]
    return [f"an SGLang in which {problem}" for problem in problems]
