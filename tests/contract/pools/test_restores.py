"""The write check on a restore from SGLang's own backup in CPU tensors, for every kind of pool that has one."""

import inspect
from types import SimpleNamespace

import numpy
import pytest
import torch

from sglang_guard.config import Settings
from sglang_guard.engine.compat import local_copies
from sglang_guard.engine.copies.kv_bytes import local_setup
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.local_copies import Copy, Found
from sglang_guard.policy.protections import State
from tests.contract.pools import link, zoo
from tests.lab import rig

OWN, LAST_OWNERS, ROW = 0x3A, 0x15, 2
MARKED = ["MHA", "MLA", "DSA", "DSA, FP8", "window", "Mamba", "Mamba, MLA"]


@pytest.fixture(autouse=True)
def _cpu_tensors(monkeypatch):
    link.runtime()
    monkeypatch.setattr(local_copies, "backup_kind", lambda: "cpu_tensor")
    monkeypatch.setattr(torch.cuda, "synchronize", rig.ignore)


class Restore:
    def __init__(self, name, **options):
        self.leg = link.Leg("decode", zoo.POOLS[name](), **options)
        rank = rig.rank_of(self.leg.scheduler, Role.DECODE, Settings())
        (restores,), self.coverage = local_setup._cover(rank, Copy.RESTORE, None)
        self.copies = restores._copies
        self.buffers = [buffer for _, buffers in self.leg.components for buffer in buffers]

    def run(self, tokens, lost=False):
        scheduler, pool = self.leg.scheduler, self.leg.queue.token_to_kv_pool
        self.leg.reserve(ROW, [7, 3, 9], tokens, 0)
        slots, state = scheduler.req_to_token_pool.req_to_token[ROW, :tokens].long(), torch.tensor(ROW)
        held = SimpleNamespace(req_pool_idx=ROW, mamba_pool_idx=state if hasattr(pool, "mamba_pool") else None)
        where = {"mamba_indices": held.mamba_pool_idx if held.mamba_pool_idx is None else state[None]}
        where |= {"req_pool_index": ROW} if "req_pool_index" in inspect.signature(pool.get_cpu_copy).parameters else {}
        self.leg.fill(OWN)
        backup = None if lost else pool.get_cpu_copy(slots, **where)
        backup = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, backup)
        self.leg.fill(LAST_OWNERS)
        marked = self.copies.prepare(local_copies.of_restore(scheduler, SimpleNamespace(kv=held, seqlen=tokens + 1)))
        if not lost:
            pool.load_cpu_copy(backup, slots, **where)
        return self.copies.inspect(marked)


@pytest.mark.parametrize("name", [*MARKED, *(name for name in zoo.POOLS if name == "Mamba, pooled DSA")])
def test_an_honest_restore_passes_and_a_lost_one_does_not(name):
    restore = Restore(name)
    page = restore.leg.scheduler.token_to_kv_pool_allocator.page_size
    assert restore.coverage.state("").state is State.ACTIVE
    for tokens in (1, page, 2 * page + 3):
        assert [restore.run(tokens), restore.run(tokens, lost=True)] == [Found.WRITTEN, Found.UNWRITTEN], tokens


@pytest.mark.parametrize(
    ("name", "options"),
    [("MHA, block scales", {}), ("window, block scales", {}), ("MiniMax", {}), ("MLA", {"dcp_size": 2})],
    ids=str,
)
def test_where_marks_cannot_work_a_lost_restore_leaves_zeros_in_its_own_pages_alone(name, options):
    restore = Restore(name, **options)
    state = restore.coverage.state("")
    assert (state.state, "not checked: KV pages" in state.reason) == (State.ACTIVE, True)
    assert restore.run(restore.leg.scheduler.token_to_kv_pool_allocator.page_size + 1, lost=True) is Found.NO_COPY
    for component, buffers in restore.leg.components:
        own = [6, 10] if "swa" in component else [3, 7]
        for buffer in buffers:
            assert numpy.flatnonzero((buffer != LAST_OWNERS).any(1)).tolist() == own, component
            assert not buffer[own].any()


def test_a_pool_without_such_a_backup_makes_no_restores():
    made = [
        local_copies.makes_restores(zoo.scheduler_of(zoo.POOLS[name](), "decode")) for name in ("DeepSeek-V4", "DSA")
    ]
    assert made == [False, True]
