"""What the write check on restores and loads relies on, in this release's own code."""

import inspect
import os
from types import SimpleNamespace

import pytest
import torch

from sglang_guard.engine import compat
from sglang_guard.engine.compat import cache, local_copies
from sglang_guard.engine.compat.pools import Kind
from sglang_guard.engine.copies.kv_bytes.loads import Loads
from sglang_guard.engine.copies.kv_bytes.restores import Restores
from sglang_guard.engine.copies.kv_bytes.storage_reads import StorageReads, UncheckedReads
from sglang_guard.engine.hooks import patching

PAGE = 16


def problems(kind):
    return [problem for patch in patching.patches_of(kind) if (problem := patch.problem())]


def test_the_hooks_fit():
    assert (len(patching.patches_of(Restores)), problems(Restores), problems(Loads)) == (1, [], [])
    assert (len(patching.patches_of(UncheckedReads)), problems(UncheckedReads)) == (2, [])
    # 0.5.18 publishes a page from storage as soon as it has read it, so its reads are only zeroed.
    assert bool(problems(StorageReads)) == (os.environ["GUARD_LAB_RELEASE"] == "0.5.18")


@pytest.mark.parametrize(
    ("module", "words"),
    [
        (cache.UNIFIED, ["extra_pools=aux_xfers", "if device_indices is None:"]),
        (compat.SCHEDULER, [f"self.{name} =" for name in ("enable_decode_hicache", "enable_hicache_storage")]),
        (compat.SCHEDULER, ["FINISH_ABORT", "self.sliding_window_size =", "self.attn_cp_cpu_group ="]),
        (compat.DECODE, ["get_disagg().disaggregation_decode_retraction_backup"]),
        ("sglang.srt.mem_cache.common", ["skip_radix_cache_insert"]),
        (local_copies.DECODE_LOADS, ["hicache_restore_status = HiCacheRestoreResult.FAILED"]),
    ],
)
def test_sglang_still_has(module, words):
    assert [word for word in words if word not in compat.source_of(module)] == []


def test_every_load_from_the_host_names_its_request():
    assert "req" in inspect.signature(compat.upstream(cache.UNIFIED, "InitLoadBackParams")).parameters


def test_an_undone_load_gives_back_all_that_it_took():
    """Through the controller's own allocation, for a prefix with a sliding window and a draft model."""
    allocator = compat.upstream("sglang.srt.mem_cache.allocator", "TokenToKVPoolAllocator")
    full, window = (allocator(64, torch.float32, "cpu", None, False) for _ in range(2))
    names, transfer = (compat.upstream(local_copies.HYBRID, name) for name in ("PoolName", "PoolTransfer"))
    pool_entry = compat.upstream(local_copies.HYBRID, "PoolEntry")
    entry = pool_entry(names.SWA, None, None, None, device_alloc_fn=window.alloc, device_free_fn=window.free)
    controller = object.__new__(compat.upstream(local_copies.HYBRID, "HybridCacheController"))
    vars(controller).update(mem_pool_device_allocator=full, load_queue=[], ack_load_queue=["ack"], kv_storage=None)
    controller.mem_pool_host = SimpleNamespace(entry_map={names.SWA: entry})
    transfers = [transfer(names.SWA, torch.arange(PAGE)), transfer(names.DRAFT, indices_from_pool=names.KV)]

    slots = controller.load(host_indices=torch.arange(2 * PAGE), extra_pools=transfers)
    spans = [(span.kind, len(span.slots)) for span in local_copies.of_load(slots, transfers)]
    assert spans == [(Kind.PAGES, 2 * PAGE), (Kind.WINDOW, PAGE)]
    assert (full.available_size(), window.available_size()) == (64 - 2 * PAGE, 64 - PAGE)
    local_copies.undo_load(controller, slots, transfers, started=True)
    assert (full.available_size(), window.available_size(), controller.ack_load_queue) == (64, 64, [])
