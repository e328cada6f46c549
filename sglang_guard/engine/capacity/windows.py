"""Requests that would wait for ever for room in a sliding window's pool, with every later request behind them.

The pool check covers what depends only on a prompt's length. This covers what depends on the request's other fields.
"""

from __future__ import annotations

from sglang_guard.engine import compat
from sglang_guard.engine.compat import windows
from sglang_guard.engine.compat.protocols import Req
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.refusal import Cause, Refusal


def refusal(rank: Rank, size: int, req: Req) -> Refusal | None:
    """Why a window pool of this size would not admit the request even when it is empty."""
    scheduler = rank.scheduler
    length = len(req.origin_input_ids)
    if rank.role is Role.DECODE:
        most = windows.most_new_tokens(scheduler, size, length)
        if most is not None and req.sampling_params.max_new_tokens > most:
            return Refusal.of_long_output(max(0, most))
    elif windows.needs_a_whole_chunk(scheduler, req):
        limit = size - rank.limits.page_size
        if min(length, scheduler.chunked_prefill_size or length) > limit:
            return Refusal(Cause.PROMPT_OUTGROWS_WINDOW, compat.length_error(length, limit), prompt=length, limit=limit)
    return None
