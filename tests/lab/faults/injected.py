"""Faults injected into real SGLang, beneath the guard. A prompt selects one with its first token.

A router picks rooms and ids itself, so the prompt is the only thing that reaches both legs unchanged.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import inspect
import os
import time
from array import array
from collections.abc import Callable
from typing import Any

from wrapt import register_post_import_hook

STALL_S, LONG_STALL_S = 2.0, 45.0
SLOW_START = "GUARD_LAB_SLOW_START_S"  # the seconds by which this worker's schedulers are late in becoming ready
LOSSY = "GUARD_LAB_LOSSY"  # this prefill erases every receipt
_IN_METADATA = -1  # LOSE_METADATA, while the metadata is being written


class Fault(enum.IntEnum):
    PREFILL_REJECTS = 49001  # as a grammar time-out does on one node
    DECODE_REJECTS = 49002
    CUT_PROMPT = 49003  # prefill computes only half
    WRONG_TOKEN_ONCE = 49004  # prefill changes a token, the first time that it sees the prompt
    ERASE_RECEIPT = 49005
    GARBLE_RECEIPT = 49006
    GARBLE_ON_LAST_RANK = 49007
    LOSE_ROW = 49008  # "done" arrives, the metadata row never does
    LOSE_KV = 49009  # every write of pages and states; Mooncake only, like all that follow
    STALL_KV = 49010
    LOSE_STATE = 49011
    LOSE_LAYER = 49012
    FAIL_KV = 49040  # the engine gives the write up, as after its time-out, without knowing that it has ended
    STALL_KV_LONG = 49041  # for longer than any time-out
    # These strike the last rank alone, and only the first time that it sees the prompt.
    TEAR_LAYER = 49013
    LOSE_PAGE = 49014
    SWAP_PAGES = 49015
    FLIP_BIT = 49016
    # These strike every time.
    LOSE_RANK = 49031  # the last rank's writes of pages
    LOSE_METADATA = 49032  # every metadata write but that of the room's row
    LOSE_LAST_STAGE = 49033  # the last pipeline stage's writes of pages


_seen: set[bytes] = set()
_kv_faults: list[int] = []
_striking = 0  # the fault of the chunk that is being written
_last_layer = range(0)  # the addresses of its values
_room_rows = range(0)  # the addresses of the metadata buffer that holds the room and the receipt


def arm() -> None:
    """Call before the guard starts, so that its wrappers go around ours."""
    if SLOW_START in os.environ:
        register_post_import_hook(_at_start, "sglang.srt.managers.scheduler")
    register_post_import_hook(_at_intake, "sglang.srt.managers.scheduler")
    register_post_import_hook(_in_mooncake, "sglang.srt.disaggregation.mooncake.conn")
    register_post_import_hook(_in_engine, "sglang.srt.distributed.device_communicators.mooncake_transfer_engine")
    register_post_import_hook(_in_nixl, "sglang.srt.disaggregation.nixl.conn")


def around(owner: Any, name: str) -> Callable[[Any], Any]:
    original = getattr(owner, name)

    def install(hook: Any) -> Any:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        setattr(owner, name, wrapper)
        return hook

    return install


def _at_start(module: Any) -> None:
    @around(module.Scheduler, "__init__")
    def _(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        print("The lab delays this scheduler.", flush=True)
        time.sleep(float(os.environ[SLOW_START]))


def _at_intake(module: Any) -> None:
    @around(module.Scheduler, "init_req_max_new_tokens")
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

    @around(module.MetadataBuffers, "set_buf")
    def _(original: Any, buffers: Any, req: Any, *args: Any) -> Any:
        global _room_rows
        rooms = buffers.bootstrap_room
        _room_rows = range(rooms.data_ptr(), rooms.data_ptr() + rooms.nbytes)
        req.disagg_kv_sender.lab = req.origin_input_ids, buffers.bootstrap_room[req.metadata_buffer_index]
        return original(buffers, req, *args)


def _in_row(sender_class: Any) -> None:
    @around(sender_class, "send")
    def _(original: Any, sender: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(sender, "lab"):  # not the last chunk
            return original(sender, *args, **kwargs)
        ids, row = sender.lab
        fault = Fault.ERASE_RECEIPT if LOSSY in os.environ else ids[0]
        last_rank = sender.kv_mgr.attn_tp_rank == sender.kv_mgr.attn_tp_size - 1
        last_stage = sender.kv_mgr.pp_rank == sender.kv_mgr.pp_size - 1
        if fault == Fault.GARBLE_RECEIPT or (fault == Fault.GARBLE_ON_LAST_RANK and last_rank):
            row.numpy()[3] ^= 1
        elif fault in (Fault.ERASE_RECEIPT, Fault.LOSE_ROW):
            row.numpy()[int(fault == Fault.ERASE_RECEIPT) :] = 0
        elif Fault.LOSE_KV <= fault <= Fault.LOSE_LAYER or fault == Fault.LOSE_METADATA:
            _kv_faults.append(fault)
        elif (fault == Fault.LOSE_RANK and last_rank) or (fault == Fault.LOSE_LAST_STAGE and last_stage):
            _kv_faults.append(Fault.LOSE_RANK)
        elif Fault.TEAR_LAYER <= fault <= Fault.FLIP_BIT and last_rank and bytes(ids) not in _seen:
            _seen.add(bytes(ids))
            _kv_faults.append(fault)
        elif fault in (Fault.FAIL_KV, Fault.STALL_KV_LONG):
            _kv_faults.append(fault)
        return original(sender, *args, **kwargs)


def _in_nixl(module: Any) -> None:
    """Of the faults in the KV, only LOSE_PAGE: decode waits for a notification with each write."""
    _in_row(module.NixlKVSender)

    @around(module.NixlKVManager, "send_kvcache")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        if _kv_faults and _kv_faults.pop() == Fault.LOSE_PAGE:
            for name in ("prefill_kv_indices", "dst_kv_indices"):
                call.arguments[name] = call.arguments[name][:-1]
        return original(*call.args, **call.kwargs)


def _in_mooncake(module: Any) -> None:
    _in_row(module.MooncakeKVSender)

    @around(module.MooncakeKVManager, "send_aux")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        global _striking
        try:
            _striking = _striking if _striking != Fault.LOSE_METADATA else _IN_METADATA
            return original(*args, **kwargs)
        finally:
            _striking = _striking if _striking != _IN_METADATA else Fault.LOSE_METADATA

    @around(module.MooncakeKVManager, "send_kvcache")
    @around(module.MooncakeKVManager, "send_kvcache_slice")
    def _(original: Any, manager: Any, session: Any, source: Any, base: Any, target: Any, *args: Any, **kw: Any) -> Any:
        global _striking, _last_layer
        start = manager.kv_args.kv_data_ptrs[-1]
        _last_layer = range(start, start + manager.kv_args.kv_data_lens[-1])
        _striking = _kv_faults.pop() if _kv_faults else 0
        if _striking == Fault.FAIL_KV:
            return -1
        if _striking in (Fault.STALL_KV, Fault.STALL_KV_LONG):
            time.sleep(STALL_S if _striking == Fault.STALL_KV else LONG_STALL_S)
        elif _striking == Fault.LOSE_PAGE:
            source, target = source[:-1], target[:-1]
        elif _striking == Fault.SWAP_PAGES:
            target = target[[1, 0, *range(2, len(target))]]
        lost = _striking in (Fault.LOSE_KV, Fault.LOSE_RANK)
        return 0 if lost else original(manager, session, source, base, target, *args, **kw)

    @around(module.MooncakeKVManager, "send_kvcache_staged")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        return 0 if _kv_faults and _kv_faults.pop() == Fault.LOSE_RANK else original(*args, **kwargs)

    @around(module.MooncakeKVManager, "maybe_send_extra")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        return 0 if _striking in (Fault.LOSE_KV, Fault.LOSE_STATE) else original(*args, **kwargs)


def _in_engine(module: Any) -> None:
    @around(module.MooncakeTransferEngine, "batch_transfer_sync")
    def _(
        original: Any, engine: Any, session: Any, sources: Any, targets: Any, sizes: Any, *args: Any, **kw: Any
    ) -> Any:
        if _striking == _IN_METADATA:
            kept = [block for block in zip(sources, targets, sizes, strict=True) if block[0] in _room_rows]
            return original(engine, session, *map(list, zip(*kept, strict=True)), *args, **kw) if kept else 0
        in_layer = Fault.LOSE_LAYER <= _striking <= Fault.FLIP_BIT
        struck = [i for i, source in enumerate(sources) if source in _last_layer] if in_layer else []
        if struck and _striking == Fault.FLIP_BIT:
            byte = ctypes.c_uint8.from_address(sources[struck[0]])
            byte.value ^= 1
            try:
                return original(engine, session, sources, targets, sizes, *args, **kw)
            finally:
                byte.value ^= 1
        if struck and _striking in (Fault.LOSE_LAYER, Fault.TEAR_LAYER):
            share = 0.5 if _striking == Fault.TEAR_LAYER else 0
            sizes = [int(size * share) if i in struck else size for i, size in enumerate(sizes)]
            blocks = [block for block in zip(sources, targets, sizes, strict=True) if block[2]]
            if not blocks:
                return 0
            sources, targets, sizes = map(list, zip(*blocks, strict=True))
        return original(engine, session, sources, targets, sizes, *args, **kw)
