"""What one kind of copy gets in each component: marks where they work, and zeros where they do not.

A component is marked only if the copy is known to fill it, so that no request is refused on a guess. Only the items
that the copy names are marked or zeroed, so a shared prefix is never touched.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from sglang_guard.engine.copies.kv_bytes.buffers import Buffer, Buffers, Component
from sglang_guard.engine.hooks.patching import StartupRefused
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.stream import Stream
from sglang_guard.kv.marks import MARK_BYTES
from sglang_guard.kv.pool import Kernel, Marked, PageNumbers, Pool, Unsupported
from sglang_guard.kv.self_test import SelfTestFailed, self_test
from sglang_guard.policy.protections import Protection, by_mode, unavailable

Span = tuple[PageNumbers, int | None]  # the items that a copy names, and its tokens unless it writes whole items


class Treatment(enum.Enum):
    MARK = enum.auto()  # a lost copy is found
    ZERO = enum.auto()  # after a lost copy the answer may be wrong, but holds nothing of the pages' last owner
    LEAVE = enum.auto()  # a draft model's buffer whose numbering is not certain; the served model verifies every draft
    GAP = enum.auto()  # such a buffer of the served model: the answer may come from the last owner's bytes


@dataclass(frozen=True, slots=True, eq=False)
class Group:
    """The buffers of one component that get the same treatment."""

    component: Component
    pool: Pool
    marks: bool

    def prepare(self, spans: Sequence[Span], scrub: bool, mark: int | None = None) -> Sequence[Marked | None]:
        """Queue the marks or zeros for copies that have not started, and return each span's marks."""
        for items, tokens in spans:
            if scrub or not self.marks:
                self.pool.scrub(items)
            elif tokens is not None:  # a copy by token may fill no row of its last page, which then has no mark
                self.pool.scrub(items[-1:])
        return self.pool.mark(spans, mark=mark) if self.marks else [None] * len(spans)


class Coverage:
    def __init__(self, rank: Rank, buffers: Buffers, stream: Stream, treat: Callable[[Buffer], Treatment]) -> None:
        """Group the buffers by their treatment. Refuses to start if a kernel fails its self-test."""
        self._settings = settings = rank.settings
        self.groups: list[Group] = []
        self.zeroed: list[str] = []
        self.gaps, self._left_alone = list(buffers.gaps), list(buffers.left_alone)
        chosen: dict[tuple[Component, Treatment], list[Buffer]] = {}
        for buffer in buffers.found:
            treatment = treat(buffer)
            if treatment is Treatment.MARK and (buffer.item_bytes < MARK_BYTES or not settings.write_check):
                treatment = Treatment.ZERO
            chosen.setdefault((buffer.component, treatment), []).append(buffer)
        for (component, treatment), each in chosen.items():
            if treatment in (Treatment.LEAVE, Treatment.GAP):
                (self._left_alone if treatment is Treatment.LEAVE else self.gaps).append(str(component))
                continue
            try:
                pool = _pool("cpu" if component.on_host else rank.scheduler.device, each, buffers.page_size)
            except Unsupported as why:
                self.gaps.append(f"{component}: {why}")
                continue
            self.groups.append(Group(component, pool, treatment is Treatment.MARK))
            self.zeroed += [] if treatment is Treatment.MARK else [str(component)]
            require_sound([pool], [Kernel.SCRUB, *[Kernel.MARKS] * (treatment is Treatment.MARK)], stream)

    def state(self, does: str) -> Protection:
        """The write check's state. A protection that leaves out a part of its job is unavailable."""
        if self.gaps:
            return unavailable(f"It cannot cover {'; '.join(dict.fromkeys(self.gaps))}.")
        sentences = [does] if any(group.marks for group in self.groups) else []
        if self.zeroed:
            sentences.append(f"Zeroed first, and not checked: {', '.join(dict.fromkeys(self.zeroed))}.")
        if self._left_alone:
            sentences.append(f"Left as it is: {', '.join(dict.fromkeys(self._left_alone))}.")
        return by_mode(self._settings, "write_check", " ".join(sentences))


def require_sound(pools: Iterable[Pool], kernels: Collection[Kernel], stream: Stream) -> None:
    """Refuse to start unless these kernels agree with the reference, on the stream and the pools that they will use."""
    try:
        with stream.at_start_up():
            for pool in pools:
                self_test(pool, kernels)
    except SelfTestFailed as failure:
        raise StartupRefused(f"{failure}. Please report this, with the device and Triton's version.") from failure


def _pool(device: str, buffers: Sequence[Buffer], page_size: int) -> Pool:
    _, addresses, sizes, item_bytes, rows, steps, _ = zip(*buffers, strict=True)
    return Pool(device, addresses, sizes, item_bytes, page_size=page_size, rows=rows, step=steps)
