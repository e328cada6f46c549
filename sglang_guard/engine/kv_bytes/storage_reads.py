"""The write check and scrub for HiCache's reads from storage into host memory, on the thread that makes them.

A read that leaves a mark is handed to SGLang as one that found nothing, so its pages enter no cache on any rank.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from sglang_guard.engine.boot.patching import Function, hook, on_error
from sglang_guard.engine.compat import local_copies as sglang
from sglang_guard.engine.compat.local_copies import Controller
from sglang_guard.engine.compat.protocols import Indices
from sglang_guard.engine.kv_bytes.buffers import require_sound
from sglang_guard.engine.kv_bytes.local_copies import LocalCopies
from sglang_guard.kv.marks import MARK_BYTES
from sglang_guard.kv.pool import Kernel, Marked, Pool, Unsupported
from sglang_guard.policy.local_copies import Found
from sglang_guard.policy.table import BoundedTable

_STEP = 4096  # storage moves runs of bytes, whatever layer or head they belong to
_MAX_FINDINGS = 4096  # a request that is aborted meanwhile never collects its own
_FINDING_LIFETIME_S = 600.0


class _Reading(threading.local):
    marks: dict[object, Marked] | None = None  # of this thread's read, by host pool


class StorageReads:
    def __init__(self, copies: LocalCopies) -> None:
        self._copies, self._reading, self._lock = copies, _Reading(), threading.Lock()
        self._findings: BoundedTable[str, Found] = BoundedTable(_MAX_FINDINGS, _FINDING_LIFETIME_S)
        self._pools: dict[str, tuple[object, Pool]] = {}
        self.gaps: list[str] = []
        for name, host in sglang.host_pools(sglang.controller(copies.rank.scheduler)).items():
            try:
                if isinstance(table := sglang.host_buffers(name, host), str):
                    self.gaps.append(table)
                else:
                    self._pools[name] = host, Pool("cpu", *table, page_size=host.page_size, rows=1, step=_STEP)
            except Unsupported as why:
                self.gaps.append(f"reads from storage: {why}")
        used = {Kernel.MARKS: copies.checks, Kernel.SCRUB: copies.rank.settings.scrub}
        require_sound([pool for _, pool in self._pools.values()], [kernel for kernel, on in used.items() if on])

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
        """Scrub and mark the host pages of a read from storage, and drop the read if it leaves a mark."""
        names = ["kv", *(str(transfer.name) for transfer in kv_derived_transfers)]
        self._reading.marks = marks = self._prepare(names, batch_host_indices)
        try:
            pages: int = original(
                controller, operation, batch_hashes, batch_host_indices, extra_info, kv_derived_transfers
            )
        finally:
            self._reading.marks = None
        if not (pages and self._copies.checks) or marks == {}:
            return pages
        read = None if marks is None else [replace(span, pages=span.pages[:pages]) for span in marks.values()]
        found = self._copies.inspect(read)
        with self._lock:
            self._findings.put(operation.request_id, max(found, self._findings.get(operation.request_id) or found))
        return pages if found is Found.WRITTEN or not self._copies.rank.settings.enforces("write") else 0

    @hook(
        f"{sglang.HOST_POOLS}.mha:MHATokenToKVPoolHost.get_dummy_flat_data_page",
        f"{sglang.HOST_POOLS}.mla:MLATokenToKVPoolHost.get_dummy_flat_data_page",
    )
    @hook(f"{sglang.HOST_POOLS}.dsa:DSAIndexerPoolHost.get_dummy_flat_data_page", optional=True)
    def blank_page(self, original: Function, host: object) -> torch.Tensor:
        """Mark the page that some back ends read into. It is then copied whole, and its zeros would erase the marks."""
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
        pools = [self._pools[name] for name in names if name in self._pools]
        return {host: span for host, pool in pools for span in self._copies.prepare_pool(pool, slots)}
