"""What one leg of a hand-off can learn of the other from SGLang, and what SGLang has already waited for."""

from __future__ import annotations

from typing import Any, NamedTuple

from sglang_guard.engine import compat
from sglang_guard.engine.compat import messages, transfer
from sglang_guard.engine.compat.protocols import Receiver, Req, Scheduler, Sender

STAGING = "sglang.srt.disaggregation.common.staging_buffer"
NEXT_EVENT = "_next_send_wait_event"  # from 1.0.1, what a sender's transfer thread awaits before the next chunk
MOVING_PAGES = "unified memory, which may move a hand-off's pages before decode has looked at them"


class Decode(NamedTuple):
    """A decode rank, as it has registered with prefill."""

    tp_size: int
    kv_buffers: int
    dcp_size: int
    pages: int = 0  # that it has reserved


def readers(sender: Sender) -> list[Decode]:
    """The decode ranks that get this sender's pages. With replicated KV, most prefill ranks have none."""
    manager: Any = sender.kv_mgr  # type: ignore[attr-defined]
    found = []
    for name, info in list(manager.transfer_infos.get(sender.bootstrap_room, {}).items()):
        if not (info.is_dummy() if callable(info.is_dummy) else info.is_dummy):
            peer = manager.decode_kv_args_table[name]
            tp_size = getattr(peer, "dst_attn_tp_size", None) or peer.decode_tp_size  # Mooncake's name, or NIXL's
            dcp_size = getattr(peer, "dst_dcp_size", 1)
            found.append(Decode(tp_size, len(peer.dst_kv_ptrs), dcp_size, len(info.dst_kv_indices)))
    return found


def misses_staged_pages(sender: Sender) -> bool:
    """Whether this sender has another number of pages than a decode that gets them through its staging buffer."""
    manager = getattr(sender, "kv_mgr", None)
    if manager is None or not getattr(manager, "enable_staging", False) or not transfer.can_fence(sender):
        return False
    staged = (each for each in readers(sender) if each.tp_size != manager.attn_tp_size and each.dcp_size == 1)
    return any(each.pages != sender.num_kv_indices for each in staged)  # type: ignore[attr-defined]


def moves_pages(scheduler: Scheduler) -> bool:
    """From 1.0.1, unified memory may move a hand-off's pages as soon as its transfer has ended, and waits for that."""
    return bool(getattr(scheduler, "enable_unified_memory", False)) and compat.has(compat.PD, "NetworkTransferWaiter")


def is_replicated(scheduler: Scheduler) -> bool:
    """Whether every tensor-parallel rank holds the same KV, which is then copied whole. That is so with MLA."""
    manager: Any = transfer.manager(scheduler)
    return bool(manager.is_mla_backend) and all(kind.value == "dsa" for kind in manager.kv_args.state_types)


def why_not_whole(scheduler: Scheduler) -> str:
    """Why one rank's pages would not arrive whole at one rank of the other leg, or nothing."""
    manager: Any = transfer.manager(scheduler)
    # Under plain context parallelism the first rank sends everything, and SGLang calls the others dummies.
    split = getattr(manager, "enable_all_cp_ranks_for_transfer", False)
    split = split or getattr(scheduler.server_args, "enable_dsa_cache_layer_split", False)
    reasons = {
        "pipeline parallelism": manager.pp_size > 1,
        "context parallelism in which each rank sends a share": manager.attn_cp_size > 1 and split,
        "a draft model's window": getattr(manager.kv_args, "draft_window_pages", 0),
        MOVING_PAGES: moves_pages(scheduler),
    }
    return next((reason for reason, present in reasons.items() if present), "")


def sends_draft(scheduler: Scheduler) -> bool:
    """Whether this prefill sends a draft model's KV for every page."""
    queue = getattr(scheduler, "disagg_prefill_bootstrap_queue", None)
    return getattr(queue, "draft_token_to_kv_pool", None) is not None and not why_not_whole(scheduler)


def prefill_tp_size(receiver: Receiver) -> int:
    return int(receiver.prefill_info.attn_tp_size)  # type: ignore[attr-defined]


def has_one_row_writer(receiver: Receiver) -> bool:
    """Before 1.0.1, each prefill rank that sends pages to a decode rank also writes its metadata row."""
    chosen = compat.has(compat.CONN, "CommonKVManager._is_aux_writer") and not _has_stages(receiver)
    return chosen or getattr(receiver, "required_prefill_response_num", 1) == 1


def _has_stages(receiver: Receiver) -> bool:
    return len(getattr(receiver, "target_pp_ranks", ())) > 1


def adapter_name(scheduler: Scheduler, req: Req) -> str:
    """The name of the request's LoRA adapter, or nothing. Each worker makes up its own id for an adapter."""
    adapter = req.lora_id  # type: ignore[attr-defined]
    if adapter is None or (loaded := messages.adapters(scheduler)) is None:
        return ""
    return str(loaded[adapter].lora_name)


def running_forward(scheduler: Scheduler) -> Any:
    """The stream of a step that may still write for a page's last owner. From 1.0.1 SGLang has waited for it."""
    waited = compat.has(compat.DECODE, "DecodePreallocQueue._send_waits_for_forward")
    return None if waited or scheduler.device == "cpu" else getattr(scheduler, "forward_stream", None)


def staging_allocator(scheduler: Scheduler) -> Any:
    """What hands out the regions of decode's staging buffer, or None if it has none."""
    return getattr(getattr(transfer.manager(scheduler), "_staging_ctx", None), "allocator", None)


def own_stream(scheduler: Scheduler) -> Any:
    """A stream for kernels that touch a hand-off's pages when a peer could: SGLang's streams owe them nothing by then.

    The scheduler's stream waits for the running forward, so reading a result back from it would stall the overlap.
    """
    return scheduler.device_module.Stream()


def source_events(sender: Sender, indices_event: object) -> list[Any]:
    """What the transfer thread will wait for before it reads this chunk."""
    events = (indices_event, getattr(sender, "_early_send_wait_event", None), getattr(sender, NEXT_EVENT, None))
    return [event for event in events if event is not None]


def stage_ranks(scheduler: Scheduler) -> list[int]:
    """This rank and its counterparts in the other pipeline stages, by their numbers in torch, first stage first."""
    return list(scheduler.pp_group.ranks)  # type: ignore[attr-defined]
