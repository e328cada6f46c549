"""The listing of buffers, against this release's own pool classes."""

import inspect
from types import SimpleNamespace

import numpy
import pytest
import torch

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.boot.patching import StartupRefused
from sglang_guard.engine.compat import pools
from sglang_guard.engine.kv_bytes.buffers import Buffers, Kind, listed
from sglang_guard.kv.cpu import CpuPath
from sglang_guard.policy.capacity import Role
from tests.lab import rig

POOLS = "sglang.srt.mem_cache.memory_pool"
PAGE = 64


def build(name, module=POOLS, **more):
    rig.runtime()
    kind = compat.upstream(module, name)
    given = {"size": 4 * PAGE, "page_size": PAGE, "dtype": torch.bfloat16, "layer_num": 2, "device": "cpu"}
    given |= {"head_num": 2, "head_dim": 16, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "enable_memory_saver": False}
    return kind(**{key: value for key, value in given.items() if key in inspect.signature(kind).parameters} | more)


def window():
    layers = {"swa_attention_layer_ids": [0], "full_attention_layer_ids": [1, 2]}
    return build("SWAKVPool", "sglang.srt.mem_cache.swa_memory_pool", size_swa=2 * PAGE, **layers)


def mamba():
    configs = "sglang.srt.configs.mamba_utils"
    sizes = {"intermediate_size": 64, "n_groups": 1, "num_heads": 4, "head_dim": 16, "state_size": 8, "conv_kernel": 4}
    shape = compat.upstream(configs, "Mamba2StateShape").create(tp_world_size=1, **sizes)
    params = compat.upstream(configs, "Mamba2CacheParams")(shape=shape, layers=[0, 1])
    return build("MambaPool", size=4, spec_state_size=4, cache_params=params, mamba_layer_ids=[0, 1])


def listing(found):
    buffers = Buffers()
    buffers.add(found)
    return buffers


def pages_of(buffers, kind):
    (group,) = (group for group in buffers.groups if group.kind is kind)
    return [(buffer.address, buffer.page_bytes) for buffer in group.pool.buffers]


def registered(*infos):
    return [pair for addresses, _, sizes in infos for pair in zip(addresses, sizes, strict=True)]


@pytest.mark.parametrize("name", ["MHATokenToKVPool", "MLATokenToKVPool"])
def test_plain_pools_are_listed_whole(name):
    pool = build(name)
    buffers = listing(pools.of_kv_pool(pool))
    assert (pages_of(buffers, Kind.PAGES), buffers.unlisted) == (registered(pool.get_contiguous_buf_infos()), [])


def test_the_dsa_index_shares_the_numbers_of_the_kv_pages():
    pool = build("DSATokenToKVPool", index_head_dim=128, kv_cache_dim=48)
    buffers = listing(pools.of_kv_pool(pool))
    assert pages_of(buffers, Kind.PAGES) == registered(pool.get_contiguous_buf_infos(), pool.get_state_buf_infos())
    assert [buffer.rows for buffer in buffers.groups[0].pool.buffers] == [PAGE, PAGE, 1, 1]


def test_a_window_has_numbers_of_its_own():
    pool = window()
    buffers = listing(pools.of_kv_pool(pool))
    assert pages_of(buffers, Kind.PAGES) == registered(pool.get_contiguous_buf_infos())
    assert pages_of(buffers, Kind.WINDOW) == registered(pool.get_state_buf_infos())


def test_mamba_state_is_listed_by_layer():
    pool = mamba()
    assert pages_of(listing(pools.of_mamba_pool(pool)), Kind.MAMBA) == registered(pool.get_contiguous_buf_infos())


def test_one_heads_slice_that_was_not_written_leaves_a_mark():
    pool = build("MHATokenToKVPool")
    (group,) = listing(pools.of_kv_pool(pool)).groups
    marked = group.pool.mark([(numpy.array([2]), None)])
    for tensor in (*pool.k_buffer, *pool.v_buffer):
        tensor[2 * PAGE : 3 * PAGE, 1] = 1
    assert group.pool.marks_left(marked) == [True]
    for tensor in (*pool.k_buffer, *pool.v_buffer):
        tensor[2 * PAGE : 3 * PAGE, 0] = 1
    assert group.pool.marks_left(marked) == [False]


def test_a_subclass_is_named_and_not_guessed_at():
    pool = build("MHATokenToKVPool")
    pool.__class__ = type("VendorPool", (type(pool),), {})
    assert listing(pools.of_kv_pool(pool)) == Buffers([], ["a pool of the class VendorPool"])


def test_a_kernel_that_disagrees_stops_the_start_only_if_it_is_used(monkeypatch):
    runner = SimpleNamespace(token_to_kv_pool=build("MHATokenToKVPool"), req_to_token_pool=None)
    scheduler = SimpleNamespace(tp_worker=SimpleNamespace(model_runner=runner))
    monkeypatch.setattr(CpuPath, "mark", rig.ignore)
    assert len(listed(rig.rank_of(scheduler, Role.DECODE, Settings(scrub=True))).groups) == 1
    with pytest.raises(StartupRefused, match="the marks kernel failed its self-test on cpu"):
        listed(rig.rank_of(scheduler, Role.DECODE, Settings(write_check=True)))
