"""Pages whose hold has ended unconfirmed are the last to be reused, since a write may yet land in them.

They stay in SGLang's own list of free pages, and only its order changes. So every count is as it was, and a request
that needs them gets them. Unified memory and HiSparse have no such list, and keep their own order.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy
import torch

from sglang_guard.engine.compat import transfer
from sglang_guard.engine.compat.protocols import Indices, Scheduler
from sglang_guard.engine.compat.slots import FREE_LISTS
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.records import Part

_ALLOCATORS = "sglang.srt.mem_cache.allocator"
_PAGED = f"{_ALLOCATORS}.paged:PagedTokenToKVPoolAllocator"
_ALLOCATIONS = 100_000  # the order is kept for this many allocations, since ranks would disagree on a time


@dataclass(slots=True)
class _Doubtful:
    pages: torch.Tensor
    allocations_left: int = _ALLOCATIONS
    in_order: torch.Tensor | None = None  # the free list as the last allocation left it, with these pages at its end


class LastInLine:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._doubtful: dict[object, _Doubtful] = {}  # by allocator

    @hook(f"{_ALLOCATORS}.token:TokenToKVPoolAllocator.alloc", f"{_PAGED}.alloc")
    @hook(f"{_ALLOCATORS}.mamba:MambaSlotAllocator._do_alloc", optional=True)
    def alloc(self, original: Function, allocator: object, need_size: int) -> object:
        """Hand out the pages of a hold that ended unconfirmed only when no others are free."""
        if not self._doubtful:
            return original(allocator, need_size)
        return self._allocate(original, allocator, need_size, 0, need_size)

    @hook(f"{_PAGED}.alloc_extend", f"{_PAGED}.alloc_decode")
    def alloc_for_batch(self, original: Function, allocator: object, *args: Any, **kwargs: Any) -> object:
        """Give a batch the pages of a hold that ended unconfirmed only when no others are free."""
        if not self._doubtful:
            return original(allocator, *args, **kwargs)
        given = [*args, *kwargs.values()]
        tokens = max((each for each in given if isinstance(each, int)), default=0)  # the new tokens, if the call says
        return self._allocate(original, allocator, tokens, len(given[0]), *args, **kwargs)

    @on_error("put pages last in line", None)
    def add(self, freed: Part) -> None:
        allocator, states = self._scheduler.token_to_kv_pool_allocator, freed.states or ()
        if type(allocator).__name__ == "SWATokenToKVPoolAllocator":
            self._add(allocator.full_attn_allocator, freed.pages)
        else:
            self._add(allocator, freed.pages)
        for kind, indices in zip(transfer.manager(self._scheduler).kv_args.state_types, states, strict=False):
            if kind.value == "swa":
                self._add(getattr(allocator, "swa_attn_allocator", None), indices)
            elif kind.value == "mamba":
                self._add(getattr(self._scheduler.req_to_token_pool, "mamba_allocator", None), indices)

    def _add(self, allocator: object, indices: Indices | None) -> None:
        if indices is not None and type(allocator).__name__ in FREE_LISTS:
            pages = torch.from_numpy(numpy.array(indices, dtype="int64").ravel()).to(_free_list(allocator).device)
            earlier = [self._doubtful[allocator].pages] if allocator in self._doubtful else []
            self._doubtful[allocator] = _Doubtful(torch.cat([*earlier, pages]))

    def _allocate(
        self, original: Function, allocator: Any, tokens: int, requests: int, /, *args: object, **kwargs: object
    ) -> object:
        doubtful = self._doubtful.pop(allocator, None)
        # Each request may begin one more page. If that reaches the doubtful pages, others may have been freed since.
        ordered = doubtful is not None and _order(
            allocator, doubtful, tokens // getattr(allocator, "page_size", 1) + requests + 1
        )
        taken = original(allocator, *args, **kwargs)
        if ordered and doubtful is not None:
            doubtful.in_order = _free_list(allocator)
            doubtful.pages = min(doubtful.pages, _free_list(allocator), key=len)  # it may have taken some of them
            doubtful.allocations_left -= 1
            if len(doubtful.pages) and doubtful.allocations_left:
                self._doubtful[allocator] = doubtful
        return taken


def _free_list(allocator: object) -> torch.Tensor:
    free: torch.Tensor = getattr(allocator, FREE_LISTS[type(allocator).__name__])
    return free


@on_error("keep pages last in line", False)
def _order(allocator: Any, doubtful: _Doubtful, needed: int) -> bool:
    free = _free_list(allocator)
    if len(free) < needed + len(doubtful.pages) or free is not doubtful.in_order:
        getattr(allocator, "merge_and_sort_free", lambda: None)()  # or SGLang would, and so undo the order
        free = _free_list(allocator)
        last = torch.isin(free, doubtful.pages).to(torch.uint8).argsort(stable=True)  # a mask would wait for the device
        setattr(allocator, FREE_LISTS[type(allocator).__name__], free[last])
    return True
