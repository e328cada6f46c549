"""Tags for KV that no forward pass of this worker writes: hand-offs and restores, and HiCache's copies.

Receipts and the write check vouch for the bytes of a copy. The ledger only follows whose they are.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from sglang_guard.engine import compat
from sglang_guard.engine.compat import local_copies, slots
from sglang_guard.engine.compat.protocols import DecodeRequest, Req, Tensor
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.records import RequestRecord, record
from sglang_guard.engine.ownership.steps import Steps
from sglang_guard.engine.tenants import retention
from sglang_guard.kv.ledger_reference import ERASED, ON_TRUST

_CONTROLLER = f"{local_copies.CONTROLLER}:HiCacheController"


class _Reserved(NamedTuple):
    places: Tensor
    state: Tensor | None
    start: int
    stop: int


class _Backup(NamedTuple):
    length: int
    tags: list[Tensor]  # of its slots and of any state, once the queued changes before it have run


class DecodeArrivals:
    """Reserves slots in the ledger until their copy has ended.

    Any other request that writes such a slot fails the check, because the copy may land on top of its KV.
    """

    def __init__(self, steps: Steps) -> None:
        self._steps, self._ledger = steps, steps.ledger
        self._reserved: dict[int | None, _Reserved] = {}  # by row
        self._backups: weakref.WeakKeyDictionary[Req, _Backup] = weakref.WeakKeyDictionary()

    @hook(f"{compat.DECODE}:DecodePreallocQueue._pre_alloc", called_in=compat.DECODE)
    def pre_alloc(
        self,
        original: Function,
        queue: object,
        req: Req,
        prefix_indices: Tensor = None,
        prefix_len: int | None = None,
        total_prefix_len: int | None = None,
    ) -> object:
        """Reserve the slots of a hand-off or a restore in the ownership ledger."""
        result = original(queue, req, prefix_indices, prefix_len, total_prefix_len)
        if self._steps.is_on:
            self._reserve(req, total_prefix_len or prefix_len or 0)
        return result

    @hook(f"{compat.DECODE}:DecodeTransferQueue._commit_transfer_to_req", called_in=compat.DECODE)
    def commit(
        self, original: Function, queue: object, decode_req: DecodeRequest, *args: object, **kw: object
    ) -> object:
        """Tag the slots of a hand-off that has passed its checks."""
        result = original(queue, decode_req, *args, **kw)
        if compat.abort_of(decode_req.req) is None:
            self._deliver(decode_req.req)
        return result

    @hook(*slots.BACKUPS, optional=True)
    def back_up(self, original: Function, req: Req, *args: object, **kwargs: object) -> object:
        """Keep a retracted request's tags with its backup. Its slots may have been spoiled since its last step."""
        if self._steps.is_on:
            self._keep_tags(req)
        return original(req, *args, **kwargs)

    @hook(f"{compat.DECODE}:restore_kv_cache", f"{compat.DECODE}:retraction_restore", optional=True)
    def restore(self, original: Function, req: Req, *args: object, **kwargs: object) -> None:
        """Tag the slots of a restore. If it is lost, or its backup was wrong, the request fails its first step."""
        original(req, *args, **kwargs)
        backup = self._backups.pop(req, None)
        if record(req, RequestRecord).lost is None and backup is not None and backup.length >= slots.committed(req):
            self._deliver(req, backup)
        elif (row := slots.row_of(req)) is not None:
            self._cancel(row)
            retention.keep_out(req)
            self._steps.arrived[row] = req, slots.committed(req)

    @hook(f"{compat.DECODE}:DecodeReqToTokenPool.free", f"{slots.POOLS}:ReqToTokenPool.free")
    def free(self, original: Function, pool: object, req: object, /) -> object:
        """End the ledger's reservation for a request that never got its KV."""
        self._cancel(row := slots.row_of(req))
        self._steps.arrived.pop(row or 0, None)
        return original(pool, req)

    @on_error("reserve slots in the ledger", None)  # the request then fails its first step
    def _reserve(self, req: Req, start: int) -> None:
        row, stop, state = slots.row_of(req) or 0, slots.committed(req), slots.held_by(req).mamba_pool_idx
        self._cancel(row)
        places = self._ledger.places(row, start, stop)
        self._reserved[row] = _Reserved(places, state if state is None else self._steps.of_states(state), start, stop)
        self._each(row, lambda places, _: partial(self._ledger.reserve, places))

    @on_error("tag the slots of a copy", None)  # the request then fails its first step
    def _deliver(self, req: Req, backup: _Backup | None = None) -> None:
        if (row := slots.row_of(req)) is not None and (reserved := self._reserved.get(row)) is not None:
            tags, _ = self._steps.implied(req, reserved.stop)
            if backup is None:
                self._each(row, lambda places, part: partial(self._ledger.deliver, places, tags[part]))
            else:
                self._steps.queued.append(partial(self._put_back, reserved, backup, tags[-1:]))
            self._steps.arrived[row] = req, self._reserved.pop(row).stop

    @on_error("keep the tags of a backup", None)  # the request then fails its first step
    def _keep_tags(self, req: Req) -> None:
        backup, state = (
            _Backup(len(req.origin_input_ids) + len(req.output_ids) - 1, []),
            slots.held_by(req).mamba_pool_idx,
        )
        places = [self._ledger.places(slots.row_of(req) or 0, 0, backup.length)]
        places += [] if state is None else [self._steps.of_states(state)]
        self._steps.queued.append(lambda: backup.tags.extend(map(self._ledger.read, places)))
        self._backups[req] = backup

    def _put_back(self, reserved: _Reserved, backup: _Backup, last: Tensor) -> None:
        self._ledger.deliver(reserved.places, backup.tags[0][:, reserved.start : reserved.stop])
        if reserved.state is not None:  # Under the overlap scheduler, its tag may be that of a step which was dropped.
            self._ledger.deliver(
                reserved.state, torch.where(backup.tags[1] == ERASED, ERASED, self._ledger.upload(last))
            )

    def _cancel(self, row: int | None) -> None:
        if row in self._reserved:
            self._each(row, lambda places, _: partial(self._ledger.fill, places, ERASED))
            del self._reserved[row]

    def _each(self, row: int | None, change: Callable[[Tensor, slice], Callable[[], None]]) -> None:
        """Queue a change for a reservation's slots, and for its state, which has the tag of its last token."""
        places, state, start, _ = self._reserved[row]
        if self._steps.is_on:
            self._steps.queued.append(change(places, slice(start, None)))
            self._steps.queued.extend([] if state is None else [change(state, slice(-1, None))])


def host_slots(scheduler: Any) -> dict[str, int]:
    """The sizes of HiCache's pools that have numbers of their own."""
    if not scheduler.enable_hierarchical_cache:
        return {}
    pools = local_copies.host_pools(local_copies.controller(scheduler))
    return {name: pools[name].size + pools[name].page_size for name in ("kv", "swa", "mamba") if name in pools}


class HostTags:
    """Tags travel with the KV to host memory and back. Computing them afresh at a load would hide a wrong page."""

    def __init__(self, steps: Steps, scheduler: Any) -> None:
        self._steps, self._ledger, self._controller = steps, steps.ledger, local_copies.controller(scheduler)
        sizes = steps.ledger.sizes
        self._on_device = {"kv": 0, "swa": sizes.slots, "mamba": sizes.slots + sizes.window_slots}
        self._on_host, first = {}, sum(sizes[:3])
        for name, size in host_slots(scheduler).items():
            self._on_host[name], first = first, first + size

    @hook(f"{_CONTROLLER}.start_writing")
    def start_writing(self, original: Function, controller: Any) -> object:
        """Copy the ledger's tags along with the KV that HiCache writes to host memory."""
        self._follow(controller, controller.write_queue, lambda device, host: self._ledger.copy(device, host))
        return original(controller)

    @hook(f"{_CONTROLLER}.start_loading")
    def start_loading(self, original: Function, controller: Any) -> object:
        """Copy the ledger's tags along with the KV that HiCache loads from host memory."""
        self._follow(controller, controller.load_queue, lambda device, host: self._ledger.copy(host, device))
        return original(controller)

    @hook(f"{_CONTROLLER}._page_transfer")
    def read_storage(self, original: Function, controller: Any, operation: Any) -> object:
        """Have the ledger trust the pages that come from storage, which keeps no tags."""
        self._follow(controller, [operation], lambda _, host: self._ledger.fill(host, ON_TRUST))
        return original(controller, operation)

    @on_error("follow one of HiCache's copies", None)  # whoever reads those slots then fails
    def _follow(self, controller: object, operations: list[Any], change: Callable[[Tensor, Tensor], None]) -> None:
        for operation in operations if self._steps.is_on and controller is self._controller else ():
            self._steps.queued.extend(partial(change, *places) for places in self._places(operation))

    def _places(self, operation: Any) -> Iterator[tuple[Tensor | None, Tensor]]:
        others = [(str(each.name), each) for each in getattr(operation, "pool_transfers", None) or ()]
        for name, part in [("kv", operation), *others]:
            if name in self._on_host and part.host_indices is not None:
                device: torch.Tensor | None = getattr(part, "device_indices", None)
                yield (
                    device if device is None else device + self._on_device[name],
                    part.host_indices + self._on_host[name],
                )
