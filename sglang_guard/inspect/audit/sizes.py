"""The longest prompt that a worker can hold, where no guard has measured that: from its routes or from its log."""

from __future__ import annotations

from dataclasses import replace

from sglang_guard.inspect import limits
from sglang_guard.inspect.client import at, count
from sglang_guard.inspect.findings import Stopped
from sglang_guard.inspect.worker import Worker


async def from_routes(worker: Worker) -> None:
    assert worker.endpoint is not None
    try:
        info = await worker.endpoint.get("/server_info") or await worker.endpoint.get("/get_server_info")
        context = count(at(await worker.endpoint.get("/v1/models"), "data", 0, "max_model_len"))
    except Stopped as stopped:
        worker.sizes_doubt = str(stopped).rstrip(".")
        return
    states = info["internal_states"] if isinstance(info.get("internal_states"), list) else []
    ranks = [count(at(state, "memory_usage", "token_capacity")) for state in states]
    first, reported = count(info.get("max_total_num_tokens")), count(info.get("max_req_input_len"))
    if not all((context, first, reported, *ranks)):
        worker.sizes_doubt = "/server_info and /v1/models do not give the pool, the limit and the context"
        return
    pool = _logical(worker, first)
    if not worker.args.get("dllm_algorithm"):  # its block size is part of the margin, and is not shown
        # The limit has SGLang's own scaling of the pool in it, but only while the pool is what binds.
        if reported + worker.margin < context:
            pool = reported + worker.margin
        elif pool < context:
            pool = context + worker.number("page_size") + 2
    # The limit is the first data-parallel rank's. Another may have less.
    pool = pool * min([first, *ranks]) // first
    worker.measure(pool, context, limits.longest_accepted(min(reported, pool - worker.margin), worker.version))
    apply_window(worker, min((count(at(state, "memory_usage", "token_capacity_swa")) for state in states), default=0))


def from_log(worker: Worker, pool: int, context: int) -> None:
    if worker.measure(_logical(worker, pool), context).short:
        if worker.args.get("enable_hisparse") or worker.args.get("enable_kv_cache_sharding"):
            worker.sizes, worker.sizes_doubt = None, "with HiSparse or a sharded cache the logged pool is not the limit"
    elif not worker.role:
        worker.sizes, worker.sizes_doubt = None, "the pool covers the context, but the role and page size are unknown"


def apply_window(worker: Worker, window: int) -> None:
    """A model's sliding-window layers may have a pool of their own, of this size. SGLang's length check ignores it."""
    if not window or (sizes := worker.sizes) is None:
        return
    page, is_decode = worker.number("page_size"), worker.role == "decode"
    kept_free = (worker.args.get("num_reserved_decode_tokens") or 0) if is_decode else 2 * page
    if (limit := max(window - kept_free, 0)) >= min(sizes.capacity, sizes.context):
        return
    if worker.guard:
        limit = sizes.input_limit
        if limit >= min(sizes.capacity, sizes.context) - worker.margin - 1:
            return
    elif not (is_decode and page == 1):  # only there does a prompt take a slot for each token
        if not sizes.short:
            worker.sizes, worker.sizes_doubt = None, "it depends on the model's sliding window, which a guard measures"
        return
    worker.sizes, worker.window_binds = replace(sizes, capacity=limit, input_limit=min(limit, sizes.input_limit)), True


def _logical(worker: Worker, pool: int) -> int:
    """Up to 0.5.20 the reported pool is one rank's share under decode context parallelism."""
    return pool * (worker.number("dcp_size") if worker.release < (0, 5, 21) else 1)
