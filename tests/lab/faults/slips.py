"""Slips in SGLang's own bookkeeping of slots, injected beneath the guard.

A file names the slip, which strikes once for each new content of that file, on the last tensor-parallel rank alone.
Each leaves SGLang's counts of pages as they were, so that its own check when idle finds nothing.
"""

from __future__ import annotations

import enum
import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from wrapt import register_post_import_hook

from tests.lab.faults import injected

VARIABLE = "GUARD_LAB_SLIP"  # the file
STRUCK = "The lab's slip has struck:"
SPAN = 64  # the tokens that a slip touches. Shorter prompts, such as a warm-up's, are left alone.


class Slip(enum.Enum):
    DANGLING = "a finished request's pages stay in the prefix cache, and are freed too"
    ALIAS = "a new prompt gets the pages of a running request"
    DOUBLE_FREE = "pages are in the free list twice"
    WRONG_MATCH = "a prefix hit gets another prompt's slots"
    STALE_ROW = "a running request's row of req_to_token points at another prompt's slots"
    WRONG_WINDOW = "a running request's slots map to another's slots of the sliding window"
    WRONG_STATE = "a prefix hit gets another prompt's Mamba state"
    WRONG_HOST_PAGE = "HiCache loads a prefix from other host pages"


_now = SimpleNamespace(
    scheduler=None, struck="", finished=[]
)  # the last two finished prompts: first token, slots, state


def arm() -> None:
    def around(module: str, *hooks: tuple[str, Any]) -> None:
        def install(found: Any) -> None:
            for target, hook in hooks:
                owner, name = target.split(".")
                if hasattr(getattr(found, owner), name):
                    _wrap(getattr(found, owner), name, hook)

        register_post_import_hook(install, f"sglang.srt.{module}")

    around("managers.scheduler", ("Scheduler.run_batch", _run), ("Scheduler.process_batch_result", _result))
    around("managers.schedule_batch", ("ScheduleBatch.release_req", _retract))
    around("mem_cache.allocator.token", ("TokenToKVPoolAllocator.alloc", _allocate))
    around("mem_cache.allocator.paged", ("PagedTokenToKVPoolAllocator.alloc_extend", _allocate))
    around("managers.cache_controller", ("HiCacheController.load", _load))
    around("mem_cache.hybrid_cache.hybrid_cache_controller", ("HybridCacheController.load", _load))


def _wrap(owner: type, name: str, hook: Any) -> None:
    injected.around(owner, name)(lambda original, self, *args, **kw: hook(partial(original, self), self, args, kw))


def _named() -> str:
    file = Path(os.environ[VARIABLE])
    return file.read_text() if file.exists() else ""


def _strikes(slip: Slip, content: str | None = None) -> bool:
    content = _named() if content is None else content
    if content.partition(" ")[0] != slip.name or content == _now.struck or _now.scheduler is None:
        return False
    _now.struck, group = content, _now.scheduler.attn_tp_group
    print(STRUCK, content, flush=True)
    return bool(group.rank_in_group == group.world_size - 1)


def _held(req: Any) -> Any:
    return req.kv if hasattr(req.kv, "req_pool_idx") else req


def _row(req: Any) -> Any:
    return _now.scheduler.req_to_token_pool.req_to_token[_held(req).req_pool_idx]


def _long(reqs: Any) -> list[Any]:
    holding = (req for req in reqs if not req.finished() and _held(req).req_pool_idx is not None)
    return [req for req in holding if len(req.origin_input_ids) > SPAN]


def _of_another(req: Any) -> Any:
    return next((each for each in _now.finished if each.first != req.origin_input_ids[0]), None)


def _allocator() -> Any:
    both = _now.scheduler.token_to_kv_pool_allocator
    return getattr(both, "full_attn_allocator", both)


def _put_first(pages: Any, after: int = 0) -> None:
    """These pages take the places of as many in the free list."""
    allocator = _allocator()
    allocator.merge_and_sort_free()
    if len(allocator.free_pages) >= after + len(pages):
        allocator.free_pages = allocator.free_pages.clone()
        allocator.free_pages[after : after + len(pages)] = pages


def _pages(slots: Any) -> Any:
    return slots[:: _allocator().page_size].long() // _allocator().page_size


def _run(wrapped: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
    _now.scheduler, batch = scheduler, args[0]
    for req in _long(batch.reqs):
        if (other := _of_another(req)) is None:
            continue
        length = len(req.origin_input_ids) + len(req.output_ids) - 2
        if batch.forward_mode.is_decode() and len(req.output_ids) > 8:
            if _strikes(Slip.STALE_ROW):
                _row(req)[:SPAN] = other.slots
            elif _strikes(Slip.WRONG_WINDOW):
                mapping = scheduler.token_to_kv_pool_allocator.full_to_swa_index_mapping
                own = _row(req)[length - 16 : length].long()
                mapping[own] = mapping[own].roll(1) - 24
        elif batch.forward_mode.is_extend() and batch.prefix_lens[batch.reqs.index(req)] >= SPAN:
            if _strikes(Slip.WRONG_MATCH):
                _row(req)[:SPAN] = other.slots
            elif batch.mamba_cow_src_indices is not None and _strikes(Slip.WRONG_STATE):
                batch.mamba_cow_src_indices = batch.mamba_cow_src_indices.new_full([1], other.state)
    return wrapped(*args, **kwargs)


def _retract(wrapped: Any, batch: Any, args: Any, kwargs: Any) -> Any:
    """On decode the wrong slots then go into the request's backup, before any forward pass has read them."""
    for req in _long([batch.reqs[args[0]]]) if _now.scheduler.disaggregation_mode.value == "decode" else ():
        if (other := _of_another(req)) is not None and _strikes(Slip.STALE_ROW):
            _row(req)[:SPAN] = other.slots
    return wrapped(*args, **kwargs)


def _result(wrapped: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
    before = [(req, _row(req)[:SPAN].clone(), _held(req).mamba_pool_idx) for req in _long(args[0].reqs)]
    named = _named()  # once the reply has left, a client may name the next
    result = wrapped(*args, **kwargs)
    is_prefill = scheduler.disaggregation_mode.value == "prefill"
    for req, slots, state in before:
        if req.finished() or (is_prefill and len(req.output_ids)):
            done = SimpleNamespace(first=req.origin_input_ids[0], slots=slots, state=state is not None and int(state))
            _now.finished = [done, *(each for each in _now.finished if each.first != done.first)][:2]
            if _strikes(Slip.DANGLING, named):
                _put_first(_pages(slots))
    return result


def _allocate(wrapped: Any, allocator: Any, args: Any, kwargs: Any) -> Any:
    tokens = max((each for each in (*args, *kwargs.values()) if type(each) is int), default=0)
    if _now.scheduler is not None and allocator is _allocator() and tokens >= SPAN:
        if (running := _long(_now.scheduler.running_batch.reqs)) and _strikes(Slip.ALIAS):
            _put_first(_pages(_row(running[0])[:SPAN]))
        elif _strikes(Slip.DOUBLE_FREE):
            allocator.merge_and_sort_free()
            _put_first(allocator.free_pages[: (half := SPAN // 2 // allocator.page_size)].clone(), after=half)
    return wrapped(*args, **kwargs)


def _load(wrapped: Any, controller: Any, args: Any, kwargs: Any) -> Any:
    if len(kwargs["host_indices"]) >= SPAN and _strikes(Slip.WRONG_HOST_PAGE):
        kwargs["host_indices"] = kwargs["host_indices"] + 4 * SPAN
    return wrapped(*args, **kwargs)
