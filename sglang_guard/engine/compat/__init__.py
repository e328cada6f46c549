"""Every difference between SGLang releases, told apart by structure so that vendor builds work too."""

from __future__ import annotations

import bisect
import functools
import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from sglang_guard.engine.compat.protocols import Finish, Queue, Req, Scheduler, ServerArgs, TokenizerManager
from sglang_guard.policy.capacity import Limits, Role

SCHEDULER = "sglang.srt.managers.scheduler"
TOKENIZER = "sglang.srt.managers.tokenizer_manager"
ENGINE = "sglang.srt.entrypoints.engine"
HTTP = "sglang.srt.entrypoints.http_server"
ARGS = "sglang.srt.server_args"
PREFILL = "sglang.srt.disaggregation.prefill"
DECODE = "sglang.srt.disaggregation.decode"
PD = "sglang.srt.disaggregation.utils"
CONN = "sglang.srt.disaggregation.common.conn"
WEIGHTS = "sglang.srt.managers.scheduler_components.weight_updater"
FAKE = "sglang.srt.disaggregation.fake.conn"
QUEUES = "sglang.srt.disaggregation.common.utils"
RECEIVER = "sglang.srt.managers.scheduler_components.request_receiver"
OUTPUTS = "sglang.srt.managers.scheduler_components.output_sender"
LOADS = "sglang.srt.managers.scheduler_components.load_inquirer"
_AUTH = "sglang.srt.utils.auth"
_LENGTHS = "sglang.srt.managers.utils"

FAILED, BOOTSTRAPPING, WAITING, TRANSFERRING, SUCCESS = range(5)  # KVPoll; ranks agree on the minimum
FIRST_PAD_ID = 1_000_000  # multimodal placeholders start here


@functools.cache
def upstream(module: str, name: str) -> Any:
    return pkgutil.resolve_name(f"{module}:{name}")


@functools.cache
def has(module: str, name: str) -> bool:
    try:
        upstream(module, name)
    except (ImportError, AttributeError):
        return False
    return True


def source_of(module: str) -> str:
    return inspect.getsource(importlib.import_module(module))


def broken_assumptions() -> Iterator[str]:
    """What the guard relies on besides its hook targets, and no longer finds."""
    for module, name in [
        (PD, "FAKE_BOOTSTRAP_HOST"),
        (PD, "KVPoll"),
        (PD, "get_kv_class"),
        (PD, "is_aborted"),
        (PD, "prepare_abort"),
        (DECODE, "DecodePreallocQueue._allocatable_token_budgets"),
        (SCHEDULER, "Req.set_finish_with_abort"),
        (SCHEDULER, "AbortReq"),
        (_LENGTHS, "validate_input_length"),
    ]:
        if not has(module, name):
            yield f"{module}:{name} is gone"
    if not (has(PD, "pre_alloc_fill_len") or has(DECODE, "DecodePreallocQueue._pre_alloc_fill_len")):
        yield f"{PD}:pre_alloc_fill_len is gone"
    if has(PD, "KVPoll"):
        states = {name: value for name, value in vars(upstream(PD, "KVPoll")).items() if type(value) is int}
        if states != {"Failed": 0, "Bootstrapping": 1, "WaitingForInput": 2, "Transferring": 3, "Success": 4}:
            yield f"KVPoll has other states: {states}"
    for module in (PD, PREFILL, DECODE):
        # Cell 0 of the row is SGLang's; the receipt needs the other seven.
        for row, cell in re.findall(r"\.bootstrap_room\[([^\]]*)\](?:\[([^\]]*)\])?", source_of(module)):
            if (cell or row.partition(",")[2]).strip() not in ("", "0"):
                yield f"{module} now uses the spare cells of MetadataBuffers.bootstrap_room"
    if "disagg_decode_prefix_len =" not in source_of(PREFILL):
        yield f"{PREFILL} no longer sets Req.disagg_decode_prefix_len"
    if not re.search(r"\.bootstrap_room\[\w+\] = 0", source_of(PD) + source_of(DECODE)):
        yield "decode no longer clears MetadataBuffers.bootstrap_room between requests"


def version() -> str:
    return str(importlib.import_module("sglang").__version__)


def role(process: Scheduler | TokenizerManager) -> Role:
    mode = process.disaggregation_mode.value
    return Role.ORDINARY if mode == "null" else Role(mode)


def reachable(host: str) -> str:
    """An address at which a process finds a server of its own machine that listens on `host`."""
    return {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


@functools.cache
def fake_host() -> str:
    """The bootstrap_host with which a request selects SGLang's fake receiver, which writes nothing."""
    return str(upstream(PD, "FAKE_BOOTSTRAP_HOST"))


def skips_transfer(req: Req) -> bool:
    return req.bootstrap_host == fake_host()


def abort_of(req: Req) -> Finish | None:
    """The abort with which SGLang has ended this request, or is about to."""
    ending = req.finished_reason or req.to_finish
    return ending if ending is not None and upstream(PD, "is_aborted")(req) else None


def _ranks(scheduler: Scheduler) -> Any:
    # On the scheduler up to 0.5.20, in the process's context since.
    return getattr(scheduler, "ps", None) or upstream("sglang.srt.runtime_context", "get_parallel")()


def speaks_for_ranks(scheduler: Scheduler) -> bool:
    """Whether this is the one rank that counts and logs a request which several ranks handle."""
    ranks = _ranks(scheduler)
    return bool(ranks.attn_tp_rank == 0 and ranks.attn_cp_rank == 0 and ranks.pp_rank == 0)


def _limit_offset() -> int:
    """1 where max_req_input_len is the first length refused (before 1.0.1), and 0 where it is the last one accepted."""
    return 0 if has(_LENGTHS, "get_input_length_error") else 1


def limits(scheduler: Scheduler) -> Limits:
    from sglang_guard.engine.compat import windows

    context = scheduler.model_config.context_len
    page_size, reserved = scheduler.page_size, 0
    if role(scheduler) is Role.DECODE:
        queue: Any = scheduler.disagg_decode_prealloc_queue
        # Decode reserves its allocator's pages, which decode context parallelism makes larger than the scheduler's.
        page_size, reserved = queue.token_to_kv_pool_allocator.page_size, queue.num_reserved_decode_tokens
        if getattr(queue, "_budgets_count_from_zero", lambda: False)():
            pool = _longest_in_shared_memory(queue, max(context, scheduler.max_total_num_tokens)) + reserved
        else:
            pool = queue._allocatable_token_budgets(count_retracted=False)
    else:
        # max_req_len gives the pool exactly, after SGLang's own scaling, whenever the pool is what binds.
        pool = scheduler.max_req_len + _limit_offset()
        if pool >= context:
            # Where ranks share a request's tokens, one rank's pool says little: report what is known to fit.
            logical = scheduler.max_total_num_tokens
            pool = logical if logical >= context else context + scheduler.page_size + 2
    engine_limit = scheduler.max_req_input_len - _limit_offset()
    return Limits(role(scheduler), int(pool), context, page_size, reserved, engine_limit, windows.shortfall(scheduler))


def _longest_in_shared_memory(queue: Any, at_most: int) -> int:
    """From 1.0.1, unified memory has no budget of tokens. It only says whether a request would fit when it is empty."""

    def is_too_long(length: int) -> bool:
        req = SimpleNamespace(origin_input_ids=range(length), output_ids=(), kv=SimpleNamespace(req_pool_idx=None))
        slots = queue._state_slots(req, upstream(DECODE, "DemandPurpose").CEILING)
        demand = queue._prealloc_demand(req, queue._prealloc_required(req)[0], reserved=True, state_slots=slots)
        return not queue.token_to_kv_pool_allocator.prealloc_ceiling_fits(demand)

    return bisect.bisect_left(range(1, at_most + 1), True, key=is_too_long)


def truncated_length(length: int, engine_limit: int) -> int:
    """How long --allow-auto-truncate leaves a prompt."""
    return min(length, engine_limit + _limit_offset())


def length_error(length: int, limit: int) -> str:
    """SGLang's own words for a prompt over a limit. Gateways match on them."""
    if _limit_offset() == 0:
        return str(upstream(_LENGTHS, "get_input_length_error")(length, limit, is_multimodal=False))
    prompt = SimpleNamespace(origin_input_ids=range(length))
    return str(upstream(_LENGTHS, "validate_input_length")(prompt, limit + 1, False))


def refuses_priority(scheduler: Any, req: Any) -> bool:
    """Whether SGLang would refuse this request's priority. It answers 503, which routers charge to the worker."""
    return (
        req.priority is not None
        and scheduler.abort_on_priority_when_disabled
        and not scheduler.enable_priority_scheduling
    )


def is_elastic(args: ServerArgs) -> bool:
    return bool(getattr(args, "elastic_ep_backend", None))


def prefill_answers_alone() -> bool:
    """From 1.0.1 prefill may answer a request that names no peer."""
    return has(PD, "answered_by_prefill")


def queues_refuse_rejected() -> bool:
    """From 0.5.21 the PD queues turn an aborted request away themselves."""
    return has(PD, "is_unadmitted_reject")


def retire(scheduler: Scheduler, req: Req) -> None:
    """Answer an aborted request that holds nothing yet, where the queues would not."""
    req.finished_reason = req.finished_reason or req.to_finish
    req.to_finish = None
    if req.finished_reason is not None and req.session is not None and req.session.streaming:
        # A turn that the session itself refused never held it; another turn may.
        if not req.finished_reason.message.startswith("Streaming session"):
            req.session.abort_req()
        req.session = None
    scheduler.output_streamer.stream_output([req], req.return_logprob)


def entries(queue: Queue) -> list[Any]:
    """The entries of a PD queue, which is a plain list only before 1.0.1."""
    return queue.queue if isinstance(queue.queue, list) else list(queue.queue.items())


def worker_app_variable() -> Any:
    """From 0.5.23 a variable names the app that tokenizer workers import."""
    return getattr(upstream("sglang.srt.environ", "envs"), "SGLANG_HTTP_SERVER_APP_PATH", None)


def require_admin_key(path: str, endpoint: object) -> None:
    """Put a route behind --admin-api-key or, without one, --api-key. From 1.0.1 a table says so, not a decorator."""
    level = upstream(_AUTH, "AuthLevel").ADMIN_OPTIONAL
    if has(_AUTH, "AUTH_LEVELS"):
        upstream(_AUTH, "AUTH_LEVELS")[path] = level
    else:
        upstream(_AUTH, "auth_level")(level)(endpoint)


def reserved_length(req: Req) -> int:
    """The tokens that decode reserves: the prompt and, on re-bootstrap, the outputs so far."""
    if has(PD, "pre_alloc_fill_len"):
        return int(upstream(PD, "pre_alloc_fill_len")(req))
    return int(upstream(DECODE, "DecodePreallocQueue._pre_alloc_fill_len")(req))
