"""Namespaces and public prefixes on the real requests and trees of the release on the path.

The hooks are put in place for each test, since the other files here run without tenants.
"""

import functools
import importlib
import inspect
import os
import random
from array import array
from types import SimpleNamespace

import pytest

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat import cache
from sglang_guard.engine.hooks import patching, run
from sglang_guard.engine.tenants import scheduler as tenants
from sglang_guard.engine.tenants import setup
from sglang_guard.policy import namespace
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.prefixes import Boundaries
from sglang_guard.policy.releases import TESTED
from tests.lab.rig import ROOM, Rig, rank_of

RELEASE = os.environ["GUARD_LAB_RELEASE"]
PARAMS = "sglang.srt.mem_cache.base_prefix_cache"


def since(release):
    return TESTED.index(RELEASE) >= TESTED.index(release)


@pytest.fixture
def secret(monkeypatch, tmp_path):
    importlib.import_module(compat.HTTP)
    Rig()
    (tmp_path / "secret").write_text("made-up" * 5)
    (tmp_path / "prefix").write_text("[1]")
    settings = Settings(
        tenant_source="authorization", tenant_secret_file=f"{tmp_path}/secret", public_prefix=(f"{tmp_path}/prefix",)
    )
    monkeypatch.setattr(run, "_current", run.Run(settings=settings))
    monkeypatch.setattr(setup, "current", functools.cache(setup.current.__wrapped__))
    others = dict(patching.wrappers)
    calls = {wrapper: wrapper.call for wrapper in others.values()}
    attached = patching.attach(tenants.Namespaces(), *(kind() for kind in tenants.protections_for(settings)))
    yield setup.current().secret
    for wrapper in attached:
        if wrapper in calls:  # a default worker's, which another file has installed
            wrapper.call = calls[wrapper]
        else:
            setattr(*wrapper.patch.locate(), wrapper.original)
    patching.wrappers = others


def stamp(*claim):
    return setup.stamps().stamp(namespace.Claim(*claim))


def request(ids, salt=None, custom_params=None):
    sampling = compat.upstream("sglang.srt.sampling.sampling_params", "SamplingParams")()
    sampling.custom_params = custom_params
    return compat.upstream(compat.SCHEDULER, "Req")(
        "r", "", array("q", ids), sampling, cache_salt=salt, bootstrap_room=ROOM
    )


def test_every_method_of_the_trees_is_forked():
    methods = [patch.name.partition(".")[2] for patch in patching.patches_of(tenants.ForkedTrees)]
    assert (len(methods), set(methods) <= set(cache.FORKED)) == (7 if since("0.5.22") else 4, True)
    assert "target=_wait_and_warmup" in compat.source_of(compat.HTTP)


def test_only_a_stamp_gives_a_shared_namespace(secret):
    name = secret.namespace(b"acme")
    assert request([1], stamp(name)).cache_salt == name
    assert request([1], custom_params={tenants.STAMP: stamp(name)}).cache_salt == name
    bypassing = [None, "", "own", name, f"{name}/1/1", f"{name}:0:{'0' * 32}", "guard-public"]
    salts = [request([1], salt, "not a mapping").cache_salt for salt in bypassing * 2]
    assert (len(set(salts)), any(map(namespace.is_tenants, salts))) == (len(salts), False)


def test_a_rebootstrap_carries_a_pass_for_the_namespace(secret):
    name = secret.namespace(b"acme")
    req = request([1, 2, 3], stamp(name, 2))
    req.output_ids.extend([7, 8])
    payload = req.build_rebootstrap_payload()
    assert secret.read_pass(payload["cache_salt"], ROOM, payload["input_ids"]) == name


def make_tree(kind, page, eagle, monkeypatch):
    params = compat.upstream("sglang.srt.mem_cache.cache_init_params", "CacheInitParams")(
        False, None, None, page, eagle
    )
    if kind == "plain":
        return compat.upstream(cache.RADIX, "RadixCache")(params)
    if hasattr(params, "tree_slots"):
        plan = importlib.import_module("sglang.srt.mem_cache.kv.plan")
        params.tree_slots = (plan.TreeSlot(component="FULL", family=plan.TREE_TOKEN),)
    else:
        params.tree_components = (compat.upstream(cache.UNIFIED, "ComponentType").FULL,)
    monkeypatch.setenv("SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND", kind)
    tree = compat.upstream(cache.UNIFIED, "UnifiedRadixCache")(params)
    assert ("Rust" in type(tree.tree_core).__name__) == (kind == "rust")
    return tree


def common(one, other):
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


@pytest.mark.parametrize("eagle", [False, True], ids=["tokens", "bigrams"])
@pytest.mark.parametrize("page", [1, 4])
@pytest.mark.parametrize("kind", ["plain", "python", *(["rust"] if since("0.5.19") else [])])
def test_a_tree_shares_the_public_prefix_and_nothing_after_it(secret, monkeypatch, kind, page, eagle):
    """Random prompts over two tokens, so that tenants often send the same, entered in chunks as prefill does."""
    import torch

    tree, dice = make_tree(kind, page, eagle, monkeypatch), random.Random(0)
    assert cache.sharing_obstacle(SimpleNamespace(tree_cache=tree, server_args=None)) == ""
    short, long = [1, 0] * 4, [1, 0] * 4 + [1] * 8
    boundaries, entered = Boundaries([short, long]), []
    for _ in range(60):
        tenant = dice.choice([b"a", b"b", b"c", b"d"])
        ids = dice.choice([short, long, long[:12], short[:5]]) + dice.choices([0, 1], k=dice.randrange(12))
        boundary = boundaries.of(array("q", ids))
        salt = request(ids, stamp(secret.namespace(tenant), boundary)).cache_salt
        for end in sorted({dice.randrange(1, len(ids)), len(ids)}):
            reach = [
                min(common(ids[:end], theirs), end if (owner, edge) == (tenant, boundary) else min(edge, boundary))
                for owner, edge, theirs in entered
            ]
            expected = max(0, max(reach, default=0) - eagle) // page * page
            key = compat.upstream(cache.RADIX, "RadixKey")(array("q", ids[:end]), is_bigram=eagle, cache_salt=salt)
            match = tree.match_prefix(lookup := compat.upstream(PARAMS, "MatchPrefixParams")(key))
            found = match.device_prefix_len if hasattr(match, "device_prefix_len") else len(match.device_indices)
            assert found == expected
            assert getattr(tree, "_match_tree", tree.match_prefix)(lookup).last_device_node == match.last_device_node
            getattr(tree, "touch_prefix", len)(key)
            if len(whole := key.page_aligned(page)):
                insert = compat.upstream(PARAMS, "InsertParams")(whole, torch.arange(len(whole)), prev_prefix_len=found)
                assert (tree.insert(insert).prefix_len, insert.key) == (found, whole)
            assert (list(key.token_ids), key.cache_salt) == (ids[:end], salt)
            entered.append((tenant, boundary, ids[:end]))


def test_a_tree_with_a_walk_that_is_not_forked_turns_sharing_off(secret, monkeypatch):
    """0.5.22 inserts a chunk and looks it up again through _match_tree. If only one is forked, its scheduler exits."""
    scheduler = SimpleNamespace(tree_cache=make_tree("python", 1, False, monkeypatch), server_args=None)
    walk = "_match_tree" if since("0.5.22") else "match_prefix"
    monkeypatch.setattr(cache, "FORKED", tuple(name for name in cache.FORKED if name != walk))
    assert f"also searched by {walk}," in cache.sharing_obstacle(scheduler)


def refusal(**arguments):
    try:
        setup.check(SimpleNamespace(**{"api_key": None, **arguments}))
    except patching.StartupRefused as error:
        return str(error)
    return ""


def test_what_would_lose_the_salt_is_refused_with_its_name_and_the_release(secret, monkeypatch):
    assert refusal() == refusal(enable_hierarchical_cache=True) == ""
    assert "all would be one tenant" in refusal(api_key="made-up")
    for arguments, words, mended_in in [
        ({"hicache_storage_backend": "file"}, "--hicache-storage-backend file", "0.5.20"),
        ({"enable_lmcache": True}, "--enable-lmcache", "0.5.21"),
        ({"enable_flexkv": True}, "--enable-flexkv", None),
        ({"radix_cache_backend": "flexkv"}, "--radix-cache-backend flexkv", None),
    ]:
        assert set(arguments) <= set(dir(Rig().queue.scheduler.server_args))
        assert (f"SGLang {RELEASE} with {words}" in refusal(**arguments)) == (not (mended_in and since(mended_in)))
    monkeypatch.setenv("SGLANG_EXPERIMENTAL_CPP_RADIX_TREE", "1")
    assert ("CPP_RADIX_TREE" in refusal()) == (not since("0.5.21"))


def test_a_storage_tier_keeps_the_salt_or_cannot_be_attached(secret):
    if since("0.5.20"):
        seed = compat.upstream("sglang.srt.mem_cache.utils", "storage_namespace_seed")
        assert seed(None, "one") != seed(None, "other")
        assert tenants.NoStorage not in tenants.protections_for(run.current().settings)
    else:
        answer = compat.upstream(compat.SCHEDULER, "Scheduler").attach_hicache_storage_wrapped(None, None)
        assert (answer.success, RELEASE in answer.message) == (False, True)


@pytest.mark.parametrize(
    "name", ["enable_hierarchical_cache", "kv_events_config", "disaggregation_decode_enable_offload_kvcache"]
)
def test_keys_that_leave_the_process_turn_sharing_off(secret, monkeypatch, caplog, name):
    assert hasattr(Rig().queue.scheduler.server_args, name)
    scheduler = SimpleNamespace(tree_cache=make_tree("plain", 4, False, monkeypatch), server_args=SimpleNamespace())

    def sharing():
        tenants.protections(
            rank_of(scheduler, Role.ORDINARY, run.current().settings), report := run.Report(kind="scheduler")
        )
        return report.public_page, report.protections["public_prefixes"].state

    assert sharing() == (4, "active")
    setattr(scheduler.server_args, name, True)
    assert sharing() == (0, "unavailable")
    assert f"fully isolated: --{name.replace('_', '-')}" in caplog.text


def test_only_a_plain_generation_may_use_a_public_prefix():
    def blank(name, **fields):
        kind = compat.upstream(compat.TOKENIZER, name)
        parameters = inspect.signature(kind).parameters.values()
        return kind(**{each.name: None for each in parameters if each.default is each.empty} | fields)

    assert cache.is_plain(blank("TokenizedGenerateReqInput", lora_id="adapter"))
    assert not cache.is_plain(blank("TokenizedEmbeddingReqInput"))
    for field in ("input_embeds", "positional_embed_overrides", "mm_inputs", "session_params", "extra_key"):
        assert not cache.is_plain(blank("TokenizedGenerateReqInput", **{field: "given"}))
