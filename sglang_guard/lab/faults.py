"""Faults injected into real SGLang, beneath the guard. A prompt selects one with its first token.

A router picks rooms and ids itself, so the prompt is the only thing that reaches both legs unchanged.
"""

from __future__ import annotations

import enum
import functools
import time
from array import array
from collections.abc import Callable
from typing import Any

from wrapt import register_post_import_hook

STALL_S = 2.0


class Fault(enum.IntEnum):
    PREFILL_REJECTS = 49001  # as a grammar time-out does on one node
    DECODE_REJECTS = 49002
    CUT_PROMPT = 49003  # prefill computes only half
    WRONG_TOKEN_ONCE = 49004  # prefill changes a token, the first time that it sees the prompt
    ERASE_RECEIPT = 49005
    GARBLE_RECEIPT = 49006
    GARBLE_ON_LAST_RANK = 49007
    LOSE_ROW = 49008  # "done" arrives, the metadata row never does
    LOSE_KV = 49009  # Mooncake only, like the next
    STALL_KV = 49010


_seen: set[bytes] = set()
_kv_faults: list[int] = []


def arm() -> None:
    """Call before the guard starts, so that its wrappers go around ours."""
    register_post_import_hook(_at_intake, "sglang.srt.managers.scheduler")
    register_post_import_hook(_in_mooncake, "sglang.srt.disaggregation.mooncake.conn")
    register_post_import_hook(lambda module: _in_row(module.NixlKVSender), "sglang.srt.disaggregation.nixl.conn")


def _around(owner: Any, name: str) -> Callable[[Any], None]:
    original = getattr(owner, name)

    def install(hook: Any) -> None:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        setattr(owner, name, wrapper)

    return install


def _at_intake(module: Any) -> None:
    @_around(module.Scheduler, "init_req_max_new_tokens")
    def _(original: Any, scheduler: Any, req: Any) -> Any:
        ids, role = req.origin_input_ids, scheduler.disaggregation_mode.value
        fault = ids[0] if len(ids) else 0
        if (role, fault) in (("prefill", Fault.PREFILL_REJECTS), ("decode", Fault.DECODE_REJECTS)):
            req.set_finish_with_abort("Grammar preprocessing timed out")
        elif (role, fault) == ("prefill", Fault.CUT_PROMPT):
            req.origin_input_ids = ids[: len(ids) // 2]  # a copy: the next pipeline stage gets the original
        elif (role, fault) == ("prefill", Fault.WRONG_TOKEN_ONCE) and bytes(ids) not in _seen:
            _seen.add(bytes(ids))
            req.origin_input_ids = ids[:-1] + array("q", [ids[-1] + 1])
        return original(scheduler, req)

    @_around(module.MetadataBuffers, "set_buf")
    def _(original: Any, buffers: Any, req: Any, *args: Any) -> Any:
        req.disagg_kv_sender.lab = req.origin_input_ids[0], buffers.bootstrap_room[req.metadata_buffer_index]
        return original(buffers, req, *args)


def _in_row(sender_class: Any) -> None:
    @_around(sender_class, "send")
    def _(original: Any, sender: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(sender, "lab"):  # not the last chunk
            return original(sender, *args, **kwargs)
        fault, row = sender.lab
        last_rank = sender.kv_mgr.attn_tp_rank == sender.kv_mgr.attn_tp_size - 1
        if fault == Fault.GARBLE_RECEIPT or (fault == Fault.GARBLE_ON_LAST_RANK and last_rank):
            row.numpy()[3] ^= 1
        elif fault in (Fault.ERASE_RECEIPT, Fault.LOSE_ROW):
            row.numpy()[int(fault == Fault.ERASE_RECEIPT) :] = 0
        elif fault in (Fault.LOSE_KV, Fault.STALL_KV):
            _kv_faults.append(fault)
        return original(sender, *args, **kwargs)


def _in_mooncake(module: Any) -> None:
    _in_row(module.MooncakeKVSender)

    @_around(module.MooncakeKVManager, "send_kvcache")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        fault = _kv_faults.pop() if _kv_faults else 0
        if fault == Fault.STALL_KV:
            time.sleep(STALL_S)
        return 0 if fault == Fault.LOSE_KV else original(*args, **kwargs)
