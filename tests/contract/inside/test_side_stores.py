"""Every store that this release indexes by KV slot is judged, and the stamps work on its real capturer."""

import dataclasses
import importlib
import inspect
import re
from array import array
from pathlib import Path
from types import SimpleNamespace

import pytest
import sglang
import torch

from sglang_guard.engine import compat
from sglang_guard.engine.compat import side_stores
from sglang_guard.engine.compat.side_stores import BATCHES, CAPTURE, RESULTS, RUNNER
from sglang_guard.engine.ownership.side_stores import SideStores, _Stamper
from tests.lab.rig import runtime

# A store is written at an index that is named like a slot, or is sized like the pool, with its page of padding.
SLOT = r"(?:[\w.]+\()?(?:[\w.]*\.)?(?:\w*(?:cache_loc|slot_indices|kv_indices|token_slots)\w*|\w*_locs?|locs?|slots)\b"
SIGNS = [
    re.compile(rf"\[{SLOT}[^\n=]*\] = "),
    re.compile(rf"\.(?:index_copy_|index_put_|scatter_|index_fill_)\(\s*(?:\d, *)?\(?{SLOT}"),
    re.compile(r"\.size(?:_full|_swa)? \+ (?:2 \* )?[\w.]*page_size"),
    re.compile(r"max_(?:token_pool_size|total_num_tokens \+)"),
]
# The classes and functions that show such a sign, by our verdict.
JUDGED = {
    "stamped": "BaseTopkCapturer TopkCaptureOutput",
    "reported as unavailable on decode": "FlashIndexPool _MRopePositionStore",
    "SGLang refuses it beside every kind of copy": "KvWeightVersionTracker UnlimitedOCRV2AttnBackend",
    "a pool of KV or of state, which is the write check's concern": """
        CPUFP8KVCacheMethod CompressStatePool DSAIndexerPoolHost DSV41NPUSingleKVPool DSV4NPUTokenToKVPool
        DeepSeekV4IndexerPool DeepSeekV4SingleKVPool DeepSeekV4TokenToKVPool DraftMLAView FP4MXBlock16KVCacheMethod
        KDAAttnBackend LayerSplitDSATokenToKVPool LayerSplitDSV4NPUTokenToKVPool MHATokenToKOnlyPool MHATokenToKVPool
        MHATokenToKVPoolFP4 MHATokenToKVPoolMXFP8 MHAView MLATokenToKVPool MLATokenToKVPoolFP4 MLAView
        MLUMLATokenToKVPool MiniMaxM3Nvfp4KVPool MiniMaxM3Nvfp4MainKVPool MlxAttentionKVPool NPUDeepSeekV4SingleKVPool
        NVFP4KVCacheMethod NvidiaKDAKernel PageMajorMHATokenToKVPool QSATokenToKVPool SdsaTokenToKVPool StateStorage
        UnifiedMambaPool _compress_forward_c128_fallback _write_dsv41_bf16_rows
    """,
    "its slots are requests, not tokens": """
        CorrectorContext DFlashDraftKVRing LogitBiasStore NgramEmbeddingManager RequestWindow SamplingParamsPool
        SynthIDStatePool
    """,
    "it holds only sizes or addresses": """
        DecodePreallocQueue DeepseekSparseAttnBackend HiSparseCoordinator HiSparseSpecSwapManager KVCacheConfigurator
        KVIndexTranslator ModelRunner RunnerIds _nvfp4_main_host_size build_minimax_sparse_hicache_stack
    """,
}
LAYERS, TOP_K = 2, 4


@pytest.fixture(scope="module")
def sources():
    return {file: file.read_text() for file in (Path(sglang.__file__).parent / "srt").rglob("*.py")}


def test_every_store_that_is_indexed_by_slot_is_judged(sources):
    found = {}
    for file, text in sources.items():
        for sign in (match for pattern in SIGNS for match in pattern.finditer(text)):
            start = max(text.rfind("\nclass ", 0, sign.start()), text.rfind("\ndef ", 0, sign.start()))
            found[re.match(r"\n\w+ (\w+)", text[start:])[1] if start >= 0 else file.name] = str(file)
    assert set(JUDGED["stamped"].split()) <= found.keys()
    judged = {name for names in JUDGED.values() for name in names.split()}
    assert {name: file for name, file in found.items() if name not in judged} == {}


def test_the_stamped_stores_are_these_two_and_have_no_other_reader(sources):
    everything = "\n".join(text for text in sources.values() if "apturer" in text)
    kinds = re.findall(r"class (\w+)\(\w*(?:Topk|Experts)Capturer\)", everything)
    assert sorted(kinds) == ["IndexerTopkCapturer", "RoutedExpertsCapturer"]
    outputs = dataclasses.fields(compat.upstream(RUNNER, "ModelRunnerOutput"))
    assert [field.name for field in outputs if "TopkCapture" in str(field.type)] == [*side_stores.STORES.values()]
    assert everything.count(".get_topk(") == compat.source_of(RESULTS).count(".get_topk(") == 2
    assert everything.count("host_cache.buffer") == compat.source_of(CAPTURE).count("host_cache.buffer[") == 3


def test_what_the_other_verdicts_rest_on_still_holds(sources):
    def source(name):
        return next((text for file, text in sources.items() if file.match(name)), "")

    if source("kv_weight_version_tracker.py"):
        refusals = source("kv_cache_hook.py").partition("if cfg.enable_prefill_weight_versions:")[2].partition("\n\n")
        assert all(word in refusals[0] for word in ("enable_hierarchical_cache", "disaggregation_mode", "lmcache"))
    if source("unlimited_ocr_v2_backend.py"):
        refusals = source("model_overrides/unlimited_ocr_v2.py")
        assert all(word in refusals for word in ("does not support PD", 'overrides["disable_radix_cache"] = True'))
    if model := source("models/hunyuan_v4_flash.py"):
        assert "def _raw_key_buffer(" in model
    fixed = side_stores._keeps_halves_apart("sglang.srt.state_capturer.routed_experts")
    assert fixed == (compat.version() == "1.0.1")


class Store:
    """The real capturer, in the place of the indexer's, which SGLang builds only for a GPU. A row is its token."""

    def __init__(self, monkeypatch, deferred):
        runtime()
        module, zeros = importlib.import_module(CAPTURE), torch.zeros
        monkeypatch.setattr(torch, "zeros", lambda *args, pin_memory=False, **kwargs: zeros(*args, **kwargs))
        unpinned = {"cpu": lambda shape, dtype, **_: zeros(shape, dtype=dtype)}
        monkeypatch.setattr(module, "ALLOC_MEMORY_FUNCS", unpinned, raising=False)
        mode = {"no_copy_to_cpu": deferred}
        at_start, self._at_end = (mode, {}) if compat.version() == "1.0.1" else ({}, mode)
        self.capturer = module.BaseTopkCapturer(64, 16, LAYERS, TOP_K, "cpu", "test", **at_start)
        monkeypatch.setattr(f"{RESULTS}.get_global_indexer_capturer", lambda: self.capturer)
        self.guard = SideStores([self.capturer], has_public_prefixes=False)

    def compute(self, req, slots, tokens=None, positions=None, layers=range(LAYERS), draft=False, split=None):
        modes, tokens = compat.upstream(BATCHES, "ForwardMode"), torch.tensor(tokens or req.origin_input_ids)
        batch = compat.upstream(BATCHES, "ForwardBatch")(
            forward_mode=modes.TARGET_VERIFY if positions else modes.EXTEND,
            batch_size=1,
            input_ids=tokens,
            out_cache_loc=torch.tensor(slots),
            positions=torch.tensor(positions or range(len(slots))),
            extend_seq_lens_cpu=[len(slots)],
            tbo_split_seq_index=split,
            **dict.fromkeys(("req_pool_indices", "seq_lens", "seq_lens_sum")),
        )
        self.guard.init_new(lambda *_: batch, None, SimpleNamespace(reqs=[req]))

        def model(runner, batch):
            for layer in layers:
                self.capturer.capture(layer, tokens[:, None].expand(-1, TOP_K))
            captured = self.capturer.on_forward_end(batch, False, None, **self._at_end)
            return SimpleNamespace(routed_experts_output=None, indexer_topk_output=captured)

        captured = self.guard.forward(model, SimpleNamespace(is_draft_worker=draft), batch).indexer_topk_output
        if captured is not None:
            self.guard.map_device_tensors(type(captured).map_device_tensors, captured, torch.clone)
            captured.finalize()

    def read(self, req, slots, layer=0):
        pool = SimpleNamespace(req_to_token=torch.tensor([slots], dtype=torch.int32))
        req.kv = SimpleNamespace(req_pool_idx=0)
        req.req_pool_idx = 0
        collect = inspect.unwrap(compat.upstream(RESULTS, "SchedulerBatchResultProcessor._maybe_collect_indexer_topk"))
        self.guard.collect(collect, SimpleNamespace(req_to_token_pool=pool), req)
        return req.indexer_topk[:, layer, 0].tolist()


@pytest.fixture(params=[False, True], ids=["at once", "overlapped"])
def store(request, monkeypatch):
    return Store(monkeypatch, request.param)


def request_for(*prompt, outputs=(9,), **fields):
    sampling = compat.upstream("sglang.srt.sampling.sampling_params", "SamplingParams")()
    req = compat.upstream(compat.SCHEDULER, "Req")("id", "", array("q", prompt), sampling, **fields)
    req.output_ids.extend(outputs)
    return req


def test_a_request_gets_a_row_only_if_it_was_computed_for_the_same_prefix(store):
    store.compute(owner := request_for(11, 12, 13), [1, 2, 3])
    assert store.read(owner, [1, 2, 3]) == store.read(request_for(11, 12, 13), [1, 2, 3]) == [11, 12, 13]
    assert store.read(request_for(11, 22, 13), [1, 2, 3]) == [11, 0, 0]
    assert store.read(request_for(12, 13), [2, 3]) == [0, 0]
    for apart in ({"cache_salt": "birch"}, {"extra_key": "birch"}, {"lora_id": "birch"}):
        assert store.read(request_for(11, 12, 13, **apart), [1, 2, 3]) == [0, 0, 0]


def test_requests_with_embeddings_share_no_rows(store):
    first, second = (request_for(1, 1, input_embeds=[[value], [value]]) for value in (0.5, 0.25))
    store.compute(first, [1, 2])
    assert (store.read(first, [1, 2]), store.read(second, [1, 2])) == ([1, 1], [0, 0])


def test_a_layer_that_captures_nothing_leaves_no_row_of_the_batch_before(store):
    store.compute(request_for(11, 12), [1, 2])
    store.compute(later := request_for(21, 22), [3, 4], layers=[0])
    assert [store.read(later, [3, 4], layer) for layer in range(LAYERS)] == [[21, 22], [0, 0]]


def test_a_slot_that_an_accepted_draft_moved_to_does_not_give_another_branchs_row(store):
    store.compute(req := request_for(11, outputs=[12]), [1])
    store.compute(req, [2, 3, 4, 5], tokens=[12, 13, 14, 14], positions=[1, 2, 2, 3])
    req.output_ids.extend([13, 14, 15])  # SGLang moves the KV of slot 5 to slot 4
    assert store.read(req, [1, 2, 3, 4]) == [11, 12, 13, 0]


def test_a_batch_whose_halves_overwrite_each_other_gives_zeros(store):
    store.compute(req := request_for(11, 12), [1, 2], split=0)
    assert store.read(req, [1, 2]) == [0, 0]


def test_a_draft_model_leaves_the_rows_alone(store):
    store.compute(req := request_for(11, 12), [1, 2])
    store.compute(req, [1, 2], tokens=[12, 9], draft=True)
    assert store.read(req, [1, 2]) == [11, 12]


@pytest.mark.parametrize("broken", ["before the pass", "in the write", "in the read"])
def test_an_error_in_the_guard_gives_zeros(store, monkeypatch, broken):
    store.compute(req := request_for(11, 12), [1, 2])
    with monkeypatch.context() as patch:
        step = (side_stores, "rows_per_request") if broken == "before the pass" else (_Stamper, "stamps")
        patch.setattr(*step, None)
        if broken == "in the read":
            assert store.read(req, [1, 2]) == [0, 0]
        store.compute(request_for(21, 22), [1, 2])
    assert store.read(req, [1, 2]) == [0, 0]
