"""Which local copies a rank makes, and how far the write check and scrub can cover each."""

from __future__ import annotations

from collections.abc import Sequence

from sglang_guard.engine.boot import patching
from sglang_guard.engine.compat import local_copies as sglang
from sglang_guard.engine.kv_bytes.buffers import Kind, listed
from sglang_guard.engine.kv_bytes.loads import Loads
from sglang_guard.engine.kv_bytes.local_copies import LocalCopies
from sglang_guard.engine.kv_bytes.restores import Restores
from sglang_guard.engine.kv_bytes.storage_reads import StorageReads
from sglang_guard.engine.rank import Rank
from sglang_guard.events import logger
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.local_copies import Copy, scrub_state, unless
from sglang_guard.policy.protections import Protection, by_mode, off

_NOT_MADE = {Copy.RESTORE: "This worker restores no retracted request.", Copy.LOAD: "This worker has no HiCache."}
_DOES = {
    Copy.RESTORE: "A restore after retraction must overwrite every mark.",
    Copy.LOAD: "A load of a cached prefix must overwrite every mark.",
}


def protect(rank: Rank, states: dict[str, Protection]) -> list[patching.Wrapper]:
    """Put the write check and scrub into effect for restores and loads, and enter their states."""
    made = [Copy.RESTORE] if rank.role is Role.DECODE and sglang.backup_kind() != "none" else []
    made += [Copy.LOAD] if sglang.makes_loads(rank.scheduler) else []
    stages = ["pipeline parallelism"] if sglang.is_pipelined(rank.scheduler) else []
    attached, unscrubbed = [], []
    for copy in Copy:
        state = off(_NOT_MADE[copy])
        if copy in made:
            protections, gaps = _cover(rank, copy, checks=rank.settings.write_check and not stages)
            attached += patching.attach(*protections)
            unscrubbed += [f"{copy.value}s with {gap}" for gap in gaps]
            state = unless([*stages, *gaps], by_mode(rank.settings, "write", _DOES[copy]))
            if gaps:
                logger.warning("sglang-guard: %ss cannot be checked or scrubbed with %s.", copy.value, "; ".join(gaps))
        if rank.settings.write_check:
            states[copy.protection] = state
    if rank.settings.scrub:
        states["scrub"] = scrub_state(states["scrub"], made, unscrubbed)
    return attached


def _cover(rank: Rank, copy: Copy, checks: bool) -> tuple[Sequence[object], list[str]]:
    """The protections for one kind of copy, and what they leave out."""
    scheduler = rank.scheduler
    obstacles = [*sglang.slot_obstacles(scheduler), *_moved(Restores if copy is Copy.RESTORE else Loads)]
    obstacles += sglang.load_obstacles(scheduler) if copy is Copy.LOAD else []
    if obstacles:
        return [], obstacles
    buffers = listed(rank)
    groups = [group for group in buffers.groups if not group.draft]
    drafts = [group for group in buffers.groups if group.draft]
    gaps = list(buffers.unlisted)
    # A backup in CPU tensors leaves the draft model out. Its guesses get worse, but the served model verifies them.
    if drafts and (copy is Copy.LOAD or sglang.backup_kind() == "host_pool"):
        if {group.kind for group in drafts} == {Kind.PAGES} and sglang.carries_draft(scheduler):
            groups += drafts
        else:
            gaps.append("a draft model whose pages HiCache does not keep with the served model's")
    copies = LocalCopies(rank, copy, groups, checks)
    if copy is Copy.RESTORE:
        return [Restores(copies)], gaps
    # Storage can be attached later, so its hooks go in now.
    storage = None if _moved(StorageReads) else StorageReads(copies)
    if sglang.has_storage(scheduler):
        gaps += ["this release's reads from storage"] if storage is None else storage.gaps
    return [Loads(copies, storage), *([] if storage is None else [storage])], gaps


def _moved(kind: type) -> list[str]:
    """Why the hooks do not fit this SGLang. Unlike the default protections, that does not stop the start."""
    patches = patching.patches_of(kind)
    problems = [problem for patch in patches if (problem := patch.problem())] if patches else ["the copy has moved"]
    return [f"an SGLang in which {problem}" for problem in problems]
