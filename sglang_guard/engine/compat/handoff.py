"""What one leg of a hand-off can learn of the other from SGLang, and what SGLang has already waited for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from sglang_guard.engine import compat
from sglang_guard.engine.compat import transfer
from sglang_guard.engine.compat.protocols import Receiver, Scheduler, Sender

STAGING = "sglang.srt.disaggregation.common.staging_handler"
NEXT_EVENT = "_next_send_wait_event"  # from 1.0.1, what a sender's transfer thread awaits before the next chunk
MOVING_PAGES = "unified memory, which may move a hand-off's pages before decode has looked at them"


class Decode(NamedTuple):
    """A decode rank, as it has registered with prefill."""

    tp_size: int
    kv_buffers: int
    dcp_size: int
    pages: int = 0  # how many it has reserved for the request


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


def goes_to_host(arguments: Mapping[str, Any]) -> bool:
    """Whether these keyword arguments of send_metadata ask for a hand-off into host memory (from 0.5.23)."""
    return getattr(arguments.get("destination"), "name", "") == "HOST"


def before_addresses(receiver: Any) -> None:
    """Prepare a receiver whose send_metadata is put off.

    Before 1.0.1 only that method sets this list, which the staging handler reads when it frees a request.
    """
    receiver.chunk_staging_infos = []


def reserved_tokens(scheduler: Scheduler, receiver: Receiver) -> int:
    queues = scheduler.disagg_decode_transfer_queue, scheduler.disagg_decode_prealloc_queue
    entries = (entry for queue in queues for entry in compat.entries(queue))
    return compat.reserved_length(next(entry.req for entry in entries if entry.kv_receiver is receiver))


def has_one_row_writer(receiver: Receiver) -> bool:
    """Whether one prefill rank alone writes this metadata row. Before 1.0.1, each that sends pages writes it too."""
    chosen = compat.has(compat.CONN, "CommonKVManager._is_aux_writer") and not _has_stages(receiver)
    return chosen or getattr(receiver, "required_prefill_response_num", 1) == 1


def _has_stages(receiver: Receiver) -> bool:
    return len(getattr(receiver, "target_pp_ranks", ())) > 1


def waits_for_last_owner() -> bool:
    """From 1.0.1, SGLang itself gives prefill no address while the pages' last owner may still write them."""
    return compat.has(compat.DECODE, "DecodePreallocQueue._send_waits_for_forward")


def staging_allocator(scheduler: Scheduler) -> Any:
    """What hands out the regions of decode's staging buffer, or None if it has none."""
    return getattr(getattr(transfer.manager(scheduler), "_staging_ctx", None), "allocator", None)


def source_events(sender: Sender, indices_event: object) -> list[Any]:
    """What the transfer thread will wait for before it reads this chunk."""
    events = (indices_event, getattr(sender, "_early_send_wait_event", None), getattr(sender, NEXT_EVENT, None))
    return [event for event in events if event is not None]


def stage_ranks(scheduler: Scheduler) -> list[int]:
    """This rank and its counterparts in the other pipeline stages, by their numbers in torch, first stage first."""
    return list(scheduler.pp_group.ranks)  # type: ignore[attr-defined]
