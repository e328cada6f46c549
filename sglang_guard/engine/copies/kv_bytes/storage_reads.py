"""The write check and scrub for HiCache's reads from storage into host memory, on the thread that makes them.

A read that leaves a mark is handed to SGLang as one that found nothing, so its pages enter no cache on any rank. Host
pages that marks cannot cover are zeroed first.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from sglang_guard.engine.compat import local_copies as sglang
from sglang_guard.engine.compat.local_copies import Controller
from sglang_guard.engine.compat.pools import Kind
from sglang_guard.engine.compat.protocols import Indices
from sglang_guard.engine.copies.kv_bytes.buffers import Component
from sglang_guard.engine.copies.kv_bytes.coverage import Group, require_sound
from sglang_guard.engine.copies.kv_bytes.local_copies import LocalCopies
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.stream import Stream
from sglang_guard.kv.marks import MARK_BYTES
from sglang_guard.kv.pool import Kernel, Marked, Pool, Unsupported
from sglang_guard.policy.local_copies import Found
from sglang_guard.policy.table import BoundedTable

_HYBRID = f"{sglang.HYBRID}:HybridCacheController"
_STEP = 4096  # storage moves runs of bytes, whatever layer or head they belong to
_MAX_FINDINGS = 4096  # a request that is aborted meanwhile never collects its finding
_FINDING_LIFETIME_S = 600.0


class _Reading(threading.local):
    marks: dict[object, Marked] | None = None  # of this thread's read, by host pool


class StorageReads:
    def __init__(self, copies: LocalCopies) -> None:
        self._copies, self._reading, self._lock = copies, _Reading(), threading.Lock()
        self._findings: BoundedTable[str, Found] = BoundedTable(_MAX_FINDINGS, _FINDING_LIFETIME_S)
        self.checks, self._hosts = copies.checks, sglang.host_pools(sglang.controller(copies.rank.scheduler))
        self.groups: dict[str, Group] = {}
        for name, host in self._hosts.items():
            with contextlib.suppress(Unsupported):
                if (table := sglang.host_buffers(name, host)) is not None:
                    pool = Pool("cpu", *table, page_size=host.page_size, rows=1, step=_STEP)
                    self.groups[name] = Group(Component(name, Kind.PAGES, host.page_size), pool, self.checks)
        pools = [group.pool for group in self.groups.values()]
        require_sound(pools, [Kernel.SCRUB, Kernel.MARKS], Stream(copies.rank.scheduler))

    @hook(f"{sglang.CONTROLLER}:HiCacheController._page_transfer_kv_batch")
    def read(
        self,
        original: Function,
        controller: Controller,
        operation: Any,
        batch_hashes: Sequence[str],
        batch_host_indices: Indices,
        extra_info: object,
        kv_derived_transfers: Sequence[sglang.Transfer],
    ) -> int:
        """Mark or zero the host pages of a read from storage, and drop the read if it leaves a mark."""
        names = ["kv", *(str(transfer.name) for transfer in kv_derived_transfers)]
        self._reading.marks = marks = self._prepare(names, batch_host_indices)
        try:
            pages: int = original(
                controller, operation, batch_hashes, batch_host_indices, extra_info, kv_derived_transfers
            )
        finally:
            self._reading.marks = None
        if not pages or marks == {}:
            return pages
        read = None if marks is None else [replace(span, pages=span.pages[:pages]) for span in marks.values()]
        found = self._copies.inspect(read)
        with self._lock:
            self._findings.put(operation.request_id, max(found, self._findings.get(operation.request_id) or found))
        return pages if found is Found.WRITTEN or not self._copies.rank.settings.enforces("write_check") else 0

    @hook(
        f"{sglang.HOST_POOLS}.mha:MHATokenToKVPoolHost.get_dummy_flat_data_page",
        f"{sglang.HOST_POOLS}.mla:MLATokenToKVPoolHost.get_dummy_flat_data_page",
    )
    @hook(f"{sglang.HOST_POOLS}.dsa:DSAIndexerPoolHost.get_dummy_flat_data_page", optional=True)
    def blank_page(self, original: Function, host: object) -> torch.Tensor:
        """Fill with marks the blank page that some storage back ends read into, or its zeros would erase the marks."""
        page: torch.Tensor = original(host)
        if (span := (self._reading.marks or {}).get(host)) is not None and page.nbytes % MARK_BYTES == 0:
            page.view(torch.int64).fill_(span.mark)
        return page

    def take_finding(self, rid: str) -> Found:
        """The worst that this rank has found in the reads for a request."""
        with self._lock:
            return self._findings.pop(rid) or Found.NO_COPY

    @on_error("prepare the pages of a read from storage", None)
    def _prepare(self, names: Sequence[str], slots: Indices) -> dict[object, Marked]:
        marked: dict[object, Marked] = {}
        for name in names:
            if name in self.groups:
                for span in self._copies.prepare_group(self.groups[name], slots):
                    marked[self._hosts[name]] = span
            else:
                sglang.zero_host_pages(self._hosts[name], slots)
        return marked


class UncheckedReads:
    """The reads that do not pass through StorageReads. On 0.5.18 that is all of them."""

    def __init__(self, copies: LocalCopies, checked: StorageReads | None) -> None:
        self._hosts, self._reads_kv = sglang.host_pools(sglang.controller(copies.rank.scheduler)), checked is None
        marked = checked.groups if checked is not None and checked.checks else ()
        self.names = [f"the pool '{name}' as it is read from storage" for name in self._hosts if name not in marked]

    @hook(f"{sglang.CONTROLLER}:HiCacheController._page_transfer")
    def read_kv(self, original: Function, controller: Controller, operation: Any) -> object:
        """Zero the host pages of a read from storage on 0.5.18, which publishes each page as soon as it is read."""
        if self._reads_kv and not self._zero([("kv", operation.host_indices)]):
            operation.mark_terminate()
        return original(controller, operation)

    @hook(f"{_HYBRID}._resolve_sidecar_nonkv_derived_pool_transfers", optional=True)
    @hook(f"{_HYBRID}._resolve_sidecar_derived_pool_transfers", optional=True)
    def read_others(self, original: Function, controller: Controller, operation: Any) -> None:
        """Zero the host pages of a window or a state, which SGLang is about to read from storage."""
        original(controller, operation)
        transfers: Sequence[sglang.Transfer] = operation.pool_transfers
        unread = [each for each in transfers if self._reads_kv or str(each.indices_from_pool) != "kv"]
        if not self._zero([(str(each.name), each.host_indices) for each in unread]):
            operation.mark_terminate()

    @on_error("zero the pages of a read from storage", False)
    def _zero(self, spans: Sequence[tuple[str, Indices]]) -> bool:
        for name, slots in spans:
            sglang.zero_host_pages(self._hosts[name], slots)
        return True
