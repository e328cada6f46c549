"""The write check on every kind of pool, through SGLang's own transfer code and Mooncake over TCP."""

from types import SimpleNamespace

import numpy
import pytest
import torch

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat import pools
from sglang_guard.engine.copies.kv_bytes import buffers
from sglang_guard.engine.hooks.patching import StartupRefused
from sglang_guard.kv.cpu import CpuPath
from sglang_guard.policy.handoff import Marks
from sglang_guard.policy.protections import State
from tests.contract.pools import link, zoo
from tests.contract.pools.link import Leg, Link

PREFILLS, LAST_OWNERS = 0x7A, 0x55
UNSENT = [("window over DSA", "index"), ("MLA, FP4", "scales")]


@pytest.fixture(autouse=True)
def _runtime():
    link.runtime()


def linked(build, on_prefill=None, **on_decode):
    made = Link(Leg("prefill", (on_prefill or build)()), Leg("decode", build(), **on_decode))
    made.prefill.fill(PREFILLS)
    return made


def hand_off(pair, *args, **options):
    pair.decode.fill(LAST_OWNERS)
    return pair.hand_off(*args, **options)


def buffers_of(leg):
    return [buffer for _, each in leg.components for buffer in each]


@pytest.mark.parametrize("name", zoo.POOLS)
def test_an_honest_copy_passes_and_the_loss_of_any_buffer_does_not(name):
    pair = linked(zoo.POOLS[name])
    page = pair.decode.scheduler.token_to_kv_pool_allocator.page_size
    assert pair.write_check.state.state is State.ACTIVE
    for tokens, cached in [(1, 0), (page, 0), (2 * page + 3, 0), (4 * page + 5, 2 * page)]:
        assert hand_off(pair, tokens, cached) is Marks.NONE_LEFT, tokens
        # So the guard has touched nothing that the copy did not write.
        assert all(numpy.isin(buffer, (PREFILLS, LAST_OWNERS)).all() for buffer in buffers_of(pair.decode)), tokens
    for component, each in pair.decode.components:
        for buffer in each:
            assert (hand_off(pair, 2 * page + 3, lose=buffer), pair.lost > 0) == (Marks.LEFT, True), component


def test_a_draft_model_that_prefill_lacks_is_zeroed_and_refuses_nothing():
    draft = zoo.dsa(layer_num=1)
    pair = linked(zoo.dsa, draft=draft)
    assert hand_off(pair, 70) is Marks.NONE_LEFT
    assert "not checked: the draft model's KV pages, the draft model's dsa." in pair.write_check.state.reason
    for tensor in (draft.kv_buffer[0].view(torch.uint8).view(zoo.PAGES + 1, -1), draft.index_k_with_scale_buffer[0]):
        assert [page for page in range(len(tensor)) if not tensor[page].any()] == sorted(pair.pages)
    assert hand_off(pair, 70, lose=buffers_of(pair.decode)[0]) is Marks.LEFT


def test_a_draft_with_other_heads_beside_mla_refuses_nothing():
    """As between unequal tensor-parallel sizes, where 0.5.19 writes it with prefill's stride. 1.0.1 refuses that."""
    heads = 1 if compat.version() == "0.5.19" else 2
    prefill = Leg("prefill", zoo.POOLS["MLA"](), draft=zoo.build("MHATokenToKVPool", layer_num=1, head_num=heads))
    pair = Link(prefill, Leg("decode", zoo.POOLS["MLA"](), draft=zoo.build("MHATokenToKVPool", layer_num=1)))
    assert [hand_off(pair, 70, lose=lose) for lose in (None, buffers_of(pair.decode)[-1])] == [Marks.NONE_LEFT] * 2


def test_the_index_of_a_layer_that_shares_its_top_k_need_not_arrive():
    pair = linked(zoo.dsa, index_topk_pattern="FS")
    own, shared = pair.decode.components[1][1]
    assert [hand_off(pair, 70, lose=index) for index in (shared, own)] == [Marks.NONE_LEFT, Marks.LEFT]


@pytest.mark.parametrize(("name", "unsent"), [each for each in UNSENT if each[0] in zoo.POOLS])
def test_a_buffer_that_sglang_does_not_register_is_zeroed(name, unsent):
    pair = linked(zoo.POOLS[name])
    arrays = [
        array.tensor.view(torch.uint8) for array in pools.of_target(pair.decode.scheduler) if array.name == unsent
    ]
    for array in arrays:
        array.fill_(LAST_OWNERS)
    assert (hand_off(pair, 70), f"not checked: {unsent}." in pair.write_check.state.reason) == (Marks.NONE_LEFT, True)
    zeroed = [(array.view(zoo.PAGES + 1, -1) == 0).all(1).nonzero().ravel().tolist() for array in arrays]
    assert zeroed == [sorted(pair.pages)] * 2


@pytest.mark.parametrize("rank", [0, 1])
def test_decode_context_parallelism_copies_by_token(rank):
    pair = linked(zoo.POOLS["MLA"], dcp_size=2, dcp_rank=rank)
    pair.prefill.manager._init_dcp_pack_buffers_once = lambda *args, **kwargs: None  # packing needs a GPU
    for tokens, cached in [(1, 0), (2, 0), (128, 0), (129, 0), (130, 0), (300, 128)]:
        assert hand_off(pair, tokens, cached) is Marks.NONE_LEFT, tokens
        lost = hand_off(pair, tokens, cached, lose=buffers_of(pair.decode)[1])
        assert lost is (Marks.LEFT if tokens > rank else Marks.NONE_LEFT), tokens


def test_hisparse_receives_its_kv_in_host_memory_and_its_index_on_the_device(monkeypatch):
    monkeypatch.setattr(f"{zoo.MEMORY}.pool_host.common._cuda_host_register", lambda *args, **kwargs: None)
    pool = zoo.TESTED_APART["HiSparse"]()
    described, later = pool, {}
    if compat.version() == "1.0.1":
        described = pool.get_device_pool_infos()[0].buffer_info
        later = {"device_capacity_tokens": pool.size, "start_layer": 0, "end_layer": 2, "target_layer_num": 2}
    kind = zoo.kind("MLATokenToKVPoolHost", "pool_host.mla")
    host = kind(described, 2, 0, zoo.PAGE, "layer_first", pin_memory=False, **later)
    pair = Link(Leg("prefill", zoo.dsa()), Leg("decode", pool, host=host))
    assert [group.component.on_host for group in pair.write_check._groups] == [True, False]
    assert hand_off(pair, 70) is Marks.NONE_LEFT
    assert [hand_off(pair, 70, lose=buffer) for buffer in buffers_of(pair.decode)] == [Marks.LEFT] * 4


def test_a_buffer_that_is_registered_larger_than_it_is_is_not_touched():
    found = buffers.of_rank(zoo.scheduler_of(zoo.mla_fp4(), "null"))
    names = {buffer.component.name for buffer in found.found}
    overstated = compat.version() == "1.0.1"
    assert ("larger size than their memory" in "".join(found.gaps), "KV pages" in names) == (overstated, not overstated)


def with_unknown_state(settings=None):
    decode = Leg("decode", zoo.POOLS["MiniMax"]())
    prefill = Leg("prefill", zoo.POOLS["MiniMax"]())
    known = decode.manager.kv_args.state_types[0]
    decode.manager.kv_args.state_types[0] = SimpleNamespace(value="vendors_own")
    try:
        return Link(prefill, decode, settings)
    finally:
        decode.manager.kv_args.state_types[0] = known


def test_an_unknown_state_is_reported_and_the_rest_is_still_checked():
    pair = with_unknown_state()
    state = pair.write_check.state
    assert (state.state, state.reason) == (State.UNAVAILABLE, "It cannot cover state of the kind vendors_own.")
    assert [hand_off(pair, 70, lose=lose) for lose in (None, buffers_of(pair.decode)[0])] == [
        Marks.NONE_LEFT,
        Marks.LEFT,
    ]
    with pytest.raises(StartupRefused, match="--guard-scrub cannot be used with state of the kind vendors_own"):
        with_unknown_state(Settings(scrub=True))


@pytest.mark.parametrize("name", ["MHA", "MHA, block scales"])
def test_one_heads_slice_that_was_not_written_leaves_a_mark(name):
    """Between unequal tensor-parallel sizes each rank writes its own heads, whether or not the guard knows the pool."""
    pair = linked(zoo.POOLS[name])
    group, pool = pair.write_check._groups[0], pair.decode.queue.token_to_kv_pool
    marked = group.pool.mark([(numpy.array([2]), None)])
    for head, left in ((1, True), (0, False)):
        for tensor in (*pool.k_buffer, *pool.v_buffer):
            tensor.view(torch.uint8)[2 * pool.page_size : 3 * pool.page_size, head] = 0
        assert group.pool.marks_left(marked) == [left]


def test_a_worker_whose_kernel_disagrees_does_not_start(monkeypatch):
    monkeypatch.setattr(CpuPath, "mark", lambda *args: None)
    with pytest.raises(StartupRefused, match="the marks kernel failed its self-test on cpu"):
        linked(zoo.dsa)


def test_every_pool_class_is_run_or_has_a_reason_not_to_be():
    def parts(pool):
        inner = (each for each in vars(pool).values() if isinstance(each, zoo.kind("KVCache")))
        return {kind.__name__ for kind in type(pool).__mro__}.union(*map(parts, inner))

    run = set().union(*(parts(build()) for build in (zoo.POOLS | zoo.TESTED_APART).values()))
    assert sorted(zoo.every_class() - run - zoo.NOT_RUN.keys()) == []
