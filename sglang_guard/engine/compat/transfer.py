"""How SGLang's releases differ in their transfer back ends and in the pools that those write."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from sglang_guard.engine import compat
from sglang_guard.engine.compat.protocols import Indices, KVManager, Receiver, Scheduler
from sglang_guard.policy.capacity import Role

_UNGUARDED_TIMEOUT_S = 30.0
# The states that the digest knows. The first is one slot a request; the others are paged.
KNOWN_STATES = ("mamba", "swa", "dsa")


def manager(scheduler: Scheduler) -> KVManager:
    prefill = compat.role(scheduler) is Role.PREFILL
    return (scheduler.disagg_prefill_bootstrap_queue if prefill else scheduler.disagg_decode_prealloc_queue).kv_manager


def classes(scheduler: Scheduler) -> dict[str, type]:
    """The back end's sender and receiver."""
    find, kinds = compat.upstream(compat.PD, "get_kv_class"), compat.upstream(compat.PD, "KVClassType")
    return {kind: find(scheduler.transfer_backend, kinds[kind.upper()]) for kind in ("sender", "receiver")}


def can_fence(backend: object) -> bool:
    """Whether a back end's transfer threads work as peers/fences.py assumes, told by one of its objects."""
    return any(part in ("mooncake", "nixl", "ascend") for part in type(backend).__module__.split("."))


def broken_assumptions(scheduler: Scheduler) -> Iterator[str]:
    """What holding and fencing read from the back end, and no longer find."""
    found = manager(scheduler)
    names = ["request_status", "failure_records", "record_failure", "update_status", "kv_args", "rank_port"]
    if compat.role(scheduler) is Role.PREFILL and can_fence(found):
        names += ["dist_init_addr", "bootstrap_host", "bootstrap_port", "transfer_infos"]
        queues = getattr(found, "transfer_queues", ())
        if {type(queue) for queue in queues} != {compat.upstream(compat.QUEUES, "FastQueue")}:
            yield f"{type(found).__name__} no longer takes its work from FastQueues"
        if "room" not in compat.upstream(compat.QUEUES, "TransferKVChunk").__annotations__:
            yield "TransferKVChunk.room is gone"
    yield from (f"{type(found).__name__}.{name} is gone" for name in names if not hasattr(found, name))


@functools.lru_cache(1024)
def address(host: str, port: int) -> str:
    """A host and port, spelled as in a receiver's bootstrap_addr."""
    return str(compat.upstream(compat.CONN, "NetworkAddress")(host, port).to_host_port_str())


def own_address(scheduler: Any) -> str:
    """Where a prefill rank finds its bootstrap server. Each Rust listener of the first node is one."""
    found, listener = manager(scheduler), getattr(scheduler, "rust_server", None)
    if listener is not None and scheduler.server_args.node_rank == 0:
        return address(compat.reachable(found.bootstrap_host), listener.http_port)
    if found.dist_init_addr:
        first_node = compat.upstream(compat.CONN, "NetworkAddress").parse(found.dist_init_addr).resolved()
        return address(first_node.host, found.bootstrap_port)
    return address(compat.reachable(found.bootstrap_host), found.bootstrap_port)


def is_first_to_hear(scheduler: Scheduler) -> bool:
    """Whether this data-parallel group acts on a front end's command to all. A Rust listener has only one group."""
    return replica(scheduler) == 0 or getattr(scheduler, "rust_server", None) is not None


def place(manager: KVManager) -> str:
    """A prefill rank's place in its worker, which a rank that replaces it has too."""
    ranks = manager.system_dp_rank, manager.attn_dp_rank, manager.pp_rank, manager.attn_cp_rank, manager.attn_tp_rank
    return ".".join(map(str, ranks))


def decode_name(found: KVManager) -> str:
    """This decode rank's name as decodes_of() gives it on prefill. Without one it does not use leases."""
    name = (
        getattr(found, "get_session_id", lambda: None)()  # Mooncake
        or getattr(getattr(found, "agent", None), "name", None)  # NIXL
        or getattr(getattr(found, "transport", None), "agent_name", None)  # NIXL from 1.0.1
    )
    return f"{name}/{found.rank_port}" if name else ""


def decodes_of(manager: KVManager, room: int) -> list[str]:
    """The decode ranks to which this prefill rank writes for a room."""
    return [f"{name}/{info.dst_port}" for name, info in list(manager.transfer_infos.get(room, {}).items())]


def other_capacities(scheduler: Scheduler) -> list[int]:
    """Besides pages, how much an empty decode has of what a hold occupies: rows, then each kind of state."""
    args = manager(scheduler).kv_args
    rows = (scheduler.req_to_token_pool, scheduler.req_to_metadata_buffer_idx_allocator)
    tables = zip(args.state_data_lens, args.state_item_lens, strict=True)
    states = [
        min((size // item for size, item in zip(*table, strict=False) if item), default=2**40) for table in tables
    ]
    return [min(pool.available_size() for pool in rows), *states]


def state_sizes(states: Sequence[Indices | None] | None) -> list[int]:
    """How many items each state has. Its indices are a flat list, or a list that holds one."""
    return [0 if each is None else sum(getattr(item, "size", 1) for item in each) for each in states or ()]


def waits_only_for(scheduler: Scheduler, transfers: int) -> bool:
    """Whether decode has this many requests in its transfer queue, and none anywhere else."""
    reserving: Any = scheduler.disagg_decode_prealloc_queue
    others = (
        scheduler.waiting_queue,
        scheduler.grammar_manager.grammar_queue,
        reserving.queue,
        reserving.retracted_queue,
    )
    is_idle = scheduler.running_batch.is_empty() and not any(map(len, others))
    return bool(is_idle and len(scheduler.disagg_decode_transfer_queue.queue) == transfers)


def poll_transfers(scheduler: Scheduler) -> None:
    """One step of decode's transfer queue, outside its event loop. Only for a queue that can complete nothing."""
    queue: Any = scheduler.disagg_decode_transfer_queue
    if hasattr(queue, "move_transferred"):
        queue.move_transferred(scheduler.waiting_queue)
    else:
        queue.pop_transferred()
    getattr(queue, "resolve_deferred_releases", lambda: None)()


def on_any_rank(scheduler: Scheduler, found: bool) -> bool:
    """Over the decode ranks that compare their poll states. All of them must call this."""
    import torch
    import torch.distributed as dist

    flag = torch.tensor([int(found)], device="cpu")
    dist.all_reduce(flag, dist.ReduceOp.MAX, scheduler.disagg_decode_transfer_queue.gloo_group)  # type: ignore[attr-defined]
    return bool(flag.item())


def fail_room(manager: KVManager, room: int, reason: str) -> None:
    if manager.request_status.get(room) not in (None, compat.FAILED, compat.SUCCESS):
        manager.record_failure(room, reason)
        manager.update_status(room, compat.FAILED)


def may_still_land(manager: KVManager) -> list[int]:
    """The rooms whose write has failed without being known to have ended. A back end keeps these from 0.5.22."""
    return list(getattr(manager, "_deferred_ack_poisoned_rooms", ()))


def _marks_failed_rooms(manager: Any) -> bool:
    return hasattr(manager, "_deferred_ack_poisoned_rooms") and getattr(
        manager, "enable_deferred_decode_kv_release", False
    )


def failed_writes(manager: KVManager) -> int:
    """A count that changes when a Mooncake write fails, even for a room that SGLang has already forgotten."""
    return 0 if _marks_failed_rooms(manager) else sum(list(getattr(manager, "session_failures", {}).values()))


def fails_by_record(manager: KVManager) -> bool:
    """Whether the only sign of a failed write is that its transfer thread records a failure, as with NIXL."""
    return not (_marks_failed_rooms(manager) or hasattr(manager, "session_failures"))


def writers(receiver: Receiver) -> list[tuple[str, int]]:
    return [(info["rank_ip"], int(info["rank_port"])) for info in receiver.bootstrap_infos or ()]


def acknowledged(receiver: Receiver) -> bool:
    """Whether SGLang's own deferred release is on, and has every writer's acknowledgement."""
    found: Any = receiver.kv_mgr
    if not getattr(found, "enable_deferred_decode_kv_release", False):
        return False
    if hasattr(receiver, "ensure_abort_notified"):
        receiver.ensure_abort_notified(force_arm=True)
    return bool(found.is_abort_release_safe(receiver.bootstrap_room, len(receiver.bootstrap_infos or ())))


def release_timeout(scheduler: Scheduler) -> float:
    return float(getattr(scheduler.disagg_decode_transfer_queue, "deferred_kv_release_timeout", _UNGUARDED_TIMEOUT_S))


def replica(scheduler: Scheduler) -> int:
    """Which of a worker's data-parallel pools this is."""
    found = manager(scheduler)
    return int(found.system_dp_rank or found.attn_dp_rank or 0)


def why_not_in_place(scheduler: Scheduler) -> str:
    """Why the indices of a hand-off do not simply name pages of the registered buffers, or nothing."""
    found = manager(scheduler)
    args = found.kv_args
    unknown = [kind.value for kind in args.state_types if kind.value not in KNOWN_STATES]
    reasons = {
        "a pool without KV pages": not any(args.kv_item_lens),
        "HiSparse": getattr(scheduler, "enable_hisparse", False),
        "receiving into host memory": getattr(args, "host_kv_data_ptrs", None),
        "decode context parallelism": found.dcp_size > 1,
        "a sharded KV cache": getattr(found, "kv_shard_size", 1) > 1,
        f"state of the kind {', '.join(unknown)}": unknown,
    }
    return next((reason for reason, present in reasons.items() if present), "")
