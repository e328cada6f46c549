"""A worker's facts, from what it says of itself over HTTP."""

from __future__ import annotations

import re
from typing import Any

from sglang_guard.inspect import limits
from sglang_guard.inspect.audit.worker import Worker
from sglang_guard.inspect.discovery import Server
from sglang_guard.inspect.endpoint import Unanswered, at


def read(server: Server) -> Worker:
    info = server.info
    worker = Worker.of(server.endpoint.url, str(info.get("version") or "")[:80], info)
    if re.search("mla|^[dn]sa$", worker.args.get("attention_backend") or ""):  # these read only an MLA pool
        worker.fits_canary = False
    if isinstance(variables := at(info, "internal_states", 0, "env_vars"), dict):
        worker.variables = variables
    if server.doubt:
        worker.guard_doubt, worker.guard_remedy = server.doubt.detail.rstrip("."), server.doubt.remedy
    elif server.status is not None and not worker.take_status(server.status):
        worker.guard_doubt = "/guard/status is not in a known format"
    try:
        if not worker.sizes:
            models = server.endpoint.get("/v1/models") if server.serves_http else None
            _read_sizes(worker, info, at(models, "data", 0, "max_model_len"))
    except Unanswered as error:
        worker.sizes_doubt = error.detail.rstrip(".")
    return worker


def _counts(*values: Any) -> bool:
    return all(type(value) is int and 0 < value < 2**53 for value in values)


def _read_sizes(worker: Worker, info: dict[str, Any], context: Any) -> None:
    states = info.get("internal_states")
    ranks = [at(state, "memory_usage", "token_capacity") for state in states] if isinstance(states, list) else []
    first, reported = at(info, "max_total_num_tokens"), at(info, "max_req_input_len")
    if not _counts(context, first, reported, *ranks):
        raise Unanswered("/server_info and /v1/models do not give the pool, the limit and the context.")
    pool = worker.logical(first)
    if not worker.args.get("dllm_algorithm"):  # its block size is part of the margin, and is not shown
        # The limit has SGLang's own scaling of the pool in it, but only while the pool is what binds.
        bound = reported + worker.margin
        if bound < context:
            pool = bound
        elif pool < context:
            pool = context + (worker.args.get("page_size") or 1) + 2
    # The limit is the first data-parallel rank's. Another may have less.
    pool = pool * min([first, *ranks]) // first
    accepted = limits.longest_accepted(min(reported, pool - worker.margin), worker.version)
    worker.measure(pool, context, accepted)
