"""The second pool of a model whose sliding-window layers have their own. SGLang's length check ignores it."""

from __future__ import annotations

import bisect
from types import SimpleNamespace
from typing import Any

from sglang_guard.engine import compat
from sglang_guard.policy.capacity import Role, Window

_CONTEXT_PARALLEL = "sglang.srt.layers.cp.base", "is_cp_sharded_padded"


def pool_size(scheduler: Any) -> int:
    """The window pool's tokens. 0 if there is none, or if requests do not take its slots token by token."""
    if not getattr(scheduler, "is_hybrid_swa", False):
        return 0
    allocator = scheduler.token_to_kv_pool_allocator
    # The other allocators have one pool, or share memory between the two. A ring gives each request a fixed part.
    if type(allocator).__name__ != "SWATokenToKVPoolAllocator" or getattr(allocator, "swa_req_ring", False):
        return 0
    if compat.has(*_CONTEXT_PARALLEL) and compat.upstream(*_CONTEXT_PARALLEL)():
        return 0
    return int(allocator.size_swa)


def shortfall(scheduler: Any) -> Window | None:
    """The window pool, if it cannot admit every prompt up to the context."""
    if not (size := pool_size(scheduler)):
        return None
    allocator, context = scheduler.token_to_kv_pool_allocator, scheduler.model_config.context_len
    page = allocator.page_size
    if compat.role(scheduler) is Role.DECODE:
        # Of the prompts that end in one page, the shortest has the window that touches the most pages.
        lengths = range(1, context + 1, page)
        limit = page * bisect.bisect_right(lengths, size, key=lambda length: _reservation(scheduler, length))
        needed = _reservation(scheduler, lengths[-1])
    else:
        # Between chunks the pool keeps only a window. A pass needs a page for new tokens, and one to spare.
        held = context if scheduler.chunked_prefill_size is None else min(context, scheduler.sliding_window_size)
        limit, needed = max(0, size - 2 * page), held + 2 * page
    if (needed := -(-needed // page) * page) <= size:
        return None
    ratio = compat.upstream("sglang.srt.runtime_context", "get_schedule")().swa_full_tokens_ratio
    in_effect = ratio is not None and int(allocator.size_full * ratio) // page * page == size
    return Window(size, limit, needed, int(allocator.size_full), ratio if in_effect else None)


def _reservation(scheduler: Any, length: int) -> int:
    """What decode needs of the window pool to admit a prompt: room for its tail or, with pages of 1, for all of it."""
    queue, req = scheduler.disagg_decode_prealloc_queue, SimpleNamespace(origin_input_ids=range(length), output_ids=())
    if hasattr(queue, "_prealloc_required"):  # from 1.0.1 there may be several windows
        whole, tails = queue._prealloc_required(req)
        tail = max(tails.values())
    else:
        whole, tail = queue._prealloc_required_tokens(req)
    return int(tail if queue._uses_swa_tail_prealloc() else whole)


def most_new_tokens(scheduler: Any, size: int, length: int) -> int | None:
    """The largest max_new_tokens with which decode admits a prompt, or None if any will do."""
    queue = scheduler.disagg_decode_prealloc_queue
    tail = max(queue._window_tails(length).values()) if hasattr(queue, "_window_tails") else queue._swa_tail_len(length)
    return size - tail if size - tail < compat.upstream(compat.DECODE, "CLIP_MAX_NEW_TOKEN") else None


def needs_a_whole_chunk(scheduler: Any, req: Any) -> bool:
    """Whether SGLang admits this request by a path that does not shorten its first chunk to fit (before 1.0.1)."""
    has_other_path = compat.has(compat.SCHEDULER, "PrefillAdder.add_one_req_ignore_eos")
    return bool(has_other_path and req.sampling_params.ignore_eos and scheduler.tree_cache.disable)


def can_stall_between_chunks(scheduler: Any) -> bool:
    return bool(pool_size(scheduler) and compat.role(scheduler) is not Role.DECODE)


def is_being_computed(req: Any) -> bool:
    return bool(req.inflight_steps if hasattr(req, "inflight_steps") else req.inflight_middle_chunks)


def free_before_window(scheduler: Any, req: Any) -> None:
    """Free the slots that have left a request's window. SGLang's method wants a batch, but a scheduler serves too."""
    computed = req.prefix_len if hasattr(req, "prefix_len") else len(req.prefix_indices)
    compat.upstream(compat.SCHEDULER, "ScheduleBatch")._evict_swa(scheduler, req, computed)
