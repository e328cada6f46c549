"""Routed experts, which SGLang keeps by KV slot: a request gets its own rows or blank ones."""

import pytest

from sglang_guard.policy.releases import TESTED
from tests.e2e.checks import TWO_CORES, states
from tests.e2e.tenants import PUBLIC, bearer, files
from tests.lab.cluster.client import Pair, greedy, post, prompt, together
from tests.lab.cluster.processes import GUARD, STOCK, Cluster
from tests.lab.faults import experts
from tests.lab.faults.experts import BLANK, FLAG, routed, rows_of
from tests.lab.faults.local_copies import HICACHE, RETRACTING, Faults, ask, evict

full = pytest.mark.full
FLAGS = {STOCK: FLAG, GUARD: f"{FLAG} --guard-pool clamp --guard-write-check off"}
SHIMS = {"GUARD_LAB_SHIMS": "streams experts"}
ASKING = {"return_routed_experts": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return experts.build(tmp_path_factory.mktemp("experts"))


def foreign(rows, own):
    return [row for row, right in zip(rows, own, strict=True) if row not in (right, BLANK)]


@pytest.mark.parametrize("release", [each if each == "0.5.19" else pytest.param(each, marks=full) for each in TESTED])
def test_a_hand_off_and_a_restore(release, model):
    with Cluster(release, model=model, overlap=True) as cluster:
        env = SHIMS | experts.only_this_model(release)
        prefill = cluster.worker("prefill", "--guard-pool clamp", env=env)
        small = "--max-total-tokens 128 --num-reserved-decode-tokens 4"
        stock, guarded = (
            Pair(prefill, cluster.worker("decode", f"{flags} {small}", launcher=launcher, env=env | RETRACTING))
            for launcher, flags in FLAGS.items()
        )
        cluster.wait()
        assert [states(worker)["side_stores"] for worker in (prefill, guarded.decode)] == ["off", "active"]
        neighbours = set(routed(stock, prompt(2, "aster"), 120)) - {BLANK}
        assert set(routed(guarded, prompt(2, "aster"), 120)) - {BLANK} <= neighbours
        leaked, rows = (routed(pair, prompt(100, "birch")) for pair in (stock, guarded))
        assert rows[-5:] == leaked[-5:]
        assert BLANK not in rows[-5:]
        if release == "1.0.1":  # where decode leaves the prompt's rows to prefill
            assert len(rows) == 5
        else:
            assert sum(row in neighbours for row in leaked[:100]) > 50
            assert rows[:100] == [BLANK] * 100

        prompts = [prompt(length) for length in (20, 9)]
        own = [routed(guarded, ids, 30)[-29:] for ids in prompts]
        for pair in (stock, guarded):
            restored = [rows[-29:] for rows in together(lambda ids, pair=pair: routed(pair, ids, 30), prompts)]
            assert restored != own
            assert any(map(foreign, restored, own)) == (pair is stock)


@full
@pytest.mark.parametrize("release", TESTED)
@pytest.mark.parametrize("overlap", [False, True], ids=["at once", "overlapped"])
def test_prefix_hits_keep_their_rows_and_a_load_brings_no_others(release, overlap, model, tmp_path):
    with Cluster(release, model=model, overlap=overlap, env=Faults(tmp_path).env("experts")) as cluster:
        stock, guarded = (
            cluster.worker("ordinary", f"{flags} {HICACHE} --chunked-prefill-size 64", launcher=launcher)
            for launcher, flags in FLAGS.items()
        )
        cluster.wait()
        ids, twin = prompt(203), prompt(150, "twin")
        own, of_twin = routed(stock, ids), routed(stock, twin, extra_key="apart")
        assert BLANK not in own
        for server in (stock, guarded):
            assert routed(server, ids) == own
            hit = ask(server, greedy(ids, **ASKING))
            assert (hit.json()["meta_info"]["cached_tokens"], rows_of(hit)) == (192, own)
            assert routed(server, ids, routed_experts_start_len=100) == own[100:]
            # The cache keeps one copy of what these compute side by side, and gives the others its slots.
            assert together(lambda _, server=server: routed(server, twin), range(3)) == [of_twin] * 3
            evict(server, "aster")
            loaded, hit_on_loaded = routed(server, ids), routed(server, ids)
            for rows in (loaded, hit_on_loaded):
                assert (len(foreign(rows, own)) > 100) if server is stock else foreign(rows, own) == []
                assert rows[192:] == own[192:]


@full
def test_a_prefix_hit_on_pages_that_a_hand_off_filled(model):
    with Cluster("0.5.19", model=model, env=SHIMS) as cluster:
        prefill = cluster.worker("prefill", "--guard-pool clamp")
        cache = "--disaggregation-decode-enable-radix-cache --max-total-tokens 256"
        stock, guarded = (
            Pair(prefill, cluster.worker("decode", f"{flags} {cache}", launcher=launcher))
            for launcher, flags in FLAGS.items()
        )
        cluster.wait()
        for pair in (stock, guarded):
            neighbours = set(routed(pair, prompt(8, "aster"), 200)) - {BLANK}
            first = pair.ask(greedy(prompt(150), 20, **ASKING))
            second = routed(pair, prompt(150) + first.tokens + prompt(10))
            assert second[150:169] == rows_of(first)[150:]
            assert BLANK not in second[150:169]
            assert neighbours & set(second[:150]) if pair is stock else second[:150] == [BLANK] * 150


@full
@pytest.mark.parametrize("breadth", [1, 3], ids=["chain", "tree"])
def test_speculation(breadth, model):
    """A tree's accepted tokens move to other slots. On a CPU, SGLang speculates only without overlap."""
    ngram = (
        "--speculative-algorithm NGRAM --speculative-num-draft-tokens 6 --attention-backend triton "
        f"--speculative-ngram-max-bfs-breadth {breadth} --max-total-tokens 64"
    )
    with Cluster("1.0.1", model=model, env={"GUARD_LAB_SHIMS": "ngram streams experts"}) as cluster:
        stock, guarded = (cluster.worker("ordinary", f"{flags} {ngram}", launcher=how) for how, flags in FLAGS.items())
        cluster.wait()
        ids = prompt(6)
        for server in (stock, guarded):
            url = f"{server.url}/generate"
            answer = post(url, greedy(ids, 10), 200).tokens
            own = rows_of(post(url, greedy(ids + answer[:-1], 1, extra_key="apart", **ASKING), 200))
            for decoy in (5, 5, 5):  # NGRAM learns another continuation, which comes first in a tree
                post(url, greedy([*ids, *answer[:2], decoy, decoy], 2), 200)
            again = post(url, greedy(ids, 10, extra_key="again", **ASKING), 200)
            assert (again.tokens, again.json()["meta_info"]["spec_verify_ct"] < 9) == (answer, True)
            rows = rows_of(again)
            assert rows[:6] == own[:6]
            if breadth == 1:
                assert rows == own
            else:
                assert bool(foreign(rows, own)) == (server is stock)


@full
def test_tenants_keep_the_rows_of_a_public_prefix(model, tmp_path):
    with Cluster("1.0.1", model=model, env=SHIMS) as cluster:
        server = cluster.worker(
            "ordinary", f"{FLAGS[GUARD]} {files(tmp_path)} --guard-tenant-source header:Authorization"
        )
        cluster.wait()
        body = greedy(PUBLIC + prompt(30), **ASKING)
        first, second = (post(f"{server.url}/generate", body, headers=bearer()) for _ in range(2))
        assert second.json()["meta_info"]["cached_tokens"] == len(PUBLIC)
        assert rows_of(second) == rows_of(first)
        assert BLANK not in rows_of(first)


@full
@pytest.mark.parametrize("shape", ["--tp-size 2", "--pp-size 2"])
def test_several_ranks_give_stocks_rows(shape, model):
    """On 1.0.1 only one rank keeps the rows, and a pipeline sends them back to its first stage."""
    answers = []
    for launcher, flags in FLAGS.items():
        with Cluster("1.0.1", model=model, env=SHIMS | TWO_CORES, fork=False) as cluster:
            server = cluster.worker("ordinary", f"{flags} {shape} --chunked-prefill-size 64", launcher=launcher)
            cluster.wait()
            answers.append(together(lambda length, server=server: routed(server, prompt(length)), [150, 20, 7]))
    assert answers[0] == answers[1]
    assert not any(BLANK in rows for rows in answers[1])
