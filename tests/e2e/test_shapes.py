"""Deployment shapes: honest traffic gets stock's output, a bad hand-off is refused, and the server lives."""

from dataclasses import dataclass, field

import pytest
import requests

from sglang_guard.policy.refusal import Cause
from tests.e2e.checks import (
    BYTES,
    PAGED,
    TWO_CORES,
    digests,
    exercise,
    handoffs,
    holds_until_confirmed,
    is_idle,
    picture,
    refuses_faults,
    states,
)
from tests.lab.cluster.client import HUNG, Pair, eventually, greedy, metric, post, prompt, together
from tests.lab.cluster.processes import STOCK, Cluster, free_port
from tests.lab.faults import scenarios
from tests.lab.faults.injected import SLOW_START, Fault

ROOMY = "--max-total-tokens 2048 --max-running-requests 8"
full = pytest.mark.full


def processes(worker, kind):
    listed = requests.get(f"{worker.url}/guard/status").json()["processes"]
    return [process for process in listed if process["kind"] == kind and process["hooks"]]


@dataclass
class Shape:
    release: str
    both: str = ""
    decode: str = ""
    model: str = "llama"
    env: dict = field(default_factory=dict)
    schedulers: int = 1
    digest: str = "verified"


SHAPES = {
    "data parallel": Shape("1.0.1", "--dp-size 2", env=TWO_CORES, schedulers=2),
    "pipeline parallel": Shape("1.0.1", f"--pp-size 2 {PAGED}", env=TWO_CORES, schedulers=2, digest="unsupported"),
    "kv canary": Shape("1.0.1", "--kv-canary log", env={"GUARD_LAB_SHIMS": "streams"}),
    "speculative": Shape(
        "1.0.1",
        decode="--speculative-algorithm NGRAM --speculative-num-draft-tokens 4 "
        "--speculative-ngram-max-bfs-breadth 1 --attention-backend triton",
        env={"GUARD_LAB_SHIMS": "ngram streams"},
    ),
    "mla": Shape("0.5.19", model="mla", env={"GUARD_LAB_SHIMS": "mla"}),
    "sliding window": Shape("1.0.1", PAGED, model="sliding_window", env={"GUARD_LAB_SHIMS": "sliding_window"}),
    "mamba": Shape(
        "1.0.1",
        "--max-mamba-cache-size 64",
        model="mamba",
        env={"GUARD_LAB_SHIMS": "operators streams", "SGLANG_MAMBA_CONV_DTYPE": "float32"},
    ),
    "multimodal": Shape("1.0.1", model="multimodal", env={"GUARD_LAB_SHIMS": "operators streams"}),
}


def lost_states_are_noticed_and_blank(pair):
    outputs = []
    for tenant in ("aster", "birch"):
        together(lambda i, tenant=tenant: pair.ask(greedy(prompt(40, (tenant, i)), 1)).tokens, range(70), 4)
        reply = pair.ask(greedy(prompt(40, first=Fault.LOSE_STATE), return_logprob=True))
        outputs.append(reply.json()["meta_info"]["output_token_logprobs"][1:])
    assert outputs[0] == outputs[1]
    assert metric(pair.decode.url, "sglang_guard_would_reject_total", reason="kv_digest") == 2


@full
@pytest.mark.parametrize("name", SHAPES)
def test_shape(name, answers):
    shape = SHAPES[name]
    with Cluster(shape.release, model=shape.model, env=shape.env, fork=shape.schedulers == 1) as cluster:
        flags = f"{ROOMY} {shape.both}"
        hybrid = name in ("mamba", "sliding window")
        observing = f"{flags} {BYTES} --guard-checks kv_digest=observe"
        unmarked = cluster.worker("decode", f"{observing} --guard-write-check off") if hybrid else None
        pair = Pair(
            cluster.worker("prefill", f"{flags} {BYTES}"),
            cluster.worker("decode", observing if hybrid else f"{flags} {BYTES} {shape.decode}"),
        )
        reference = None if shape.model == "llama" else cluster.worker("ordinary", flags, launcher=STOCK)
        cluster.wait()
        exercise(pair, scenarios.honest_answers(reference) if reference else answers)
        assert digests(pair.decode, shape.digest) == handoffs(pair.decode, "verified")
        if hybrid:
            refused = pair.ask(greedy(prompt(40, first=Fault.LOSE_STATE)))
            assert (refused.status, Cause.UNWRITTEN_HANDOFF.message in refused.text) == (500, True)
            lost_states_are_noticed_and_blank(Pair(pair.prefill, unmarked))
        elif shape.digest == "verified":
            assert pair.ask(greedy(prompt(60, first=Fault.FLIP_BIT))).status == 500
        assert len(processes(pair.prefill, "scheduler")) == len(processes(pair.decode, "scheduler")) == shape.schedulers
        if name == "multimodal":
            for colour in ("red", "blue"):
                assert pair.ask(picture(colour)).tokens == post(f"{reference.url}/generate", picture(colour)).tokens
            assert pair.ask(picture("red"), picture("red") | {"text": picture("red")["text"][:-1] + "!"}).status == 500


@full
@pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])
def test_tensor_parallel(release, answers):
    with Cluster(release) as cluster:
        prefills, decodes = (
            {
                size: cluster.worker(role, f"{ROOMY} {BYTES} --tp-size {size}", env=TWO_CORES if size > 1 else {})
                for size in (1, 2)
            }
            for role in ("prefill", "decode")
        )
        cluster.wait()
        # With 2 to 2, only decode's second rank gets the bad receipt, and its first rank answers the client.
        exercise(Pair(prefills[2], decodes[2]), answers, [(Fault.GARBLE_ON_LAST_RANK, 500), (Fault.FLIP_BIT, 500)])
        assert digests(decodes[2], "verified") == handoffs(decodes[2], "verified")
        exercise(Pair(prefills[1], decodes[2]), answers)
        exercise(Pair(prefills[2], decodes[1]), answers)
        assert digests(decodes[1], "unequal_layout") == handoffs(decodes[1], "verified")
        assert [states(decode)["kv_digest"] for decode in decodes.values()] == ["unavailable"] * 2
        assert len(processes(decodes[2], "scheduler")) == 2


@full
def test_every_node_of_a_worker_must_be_guarded_and_may_be_slow():
    with Cluster("1.0.1") as cluster:

        def nodes(late_s=0, **options):
            flags = f"{ROOMY} --tp-size 2 --nnodes 2 --dist-init-addr 127.0.0.1:{free_port()} --node-rank"
            env = {"SGLANG_CPU_OMP_THREADS_BIND": "0"}
            second = cluster.launch("ordinary", f"{flags} 1", env=env | {SLOW_START: str(late_s)}, **options)
            return cluster.launch("ordinary", f"{flags} 0", env=env), second

        (whole, _), (half, _), (bereft, dying) = nodes(late_s=75), nodes(launcher=STOCK), nodes(late_s=900)
        assert eventually(lambda: "The lab delays this scheduler" in dying.log(), 400)
        dying.stop()
        assert (half.child.wait(200), bereft.child.wait(200)) == (1, 1)
        assert "a rank on another node did not confirm its hooks" in half.log()
        assert "a rank on another node ended before it was ready" in bereft.log()
        whole.wait()
        assert sorted(process["remote"] for process in processes(whole, "scheduler")) == [False, True]


@full
def test_unified_memory():
    """It needs Triton's attention, which is interpreted here, so the prompts are short."""
    flags = "--enable-unified-memory --attention-backend triton --max-running-requests 2 --skip-server-warmup"
    with Cluster("1.0.1", model="sliding_window", env={"GUARD_LAB_SHIMS": "operators streams"}) as cluster:
        prefill = cluster.worker("prefill", f"{flags} {BYTES} --guard-pool clamp")
        flags += " --max-total-tokens 256"
        pair = Pair(prefill, cluster.worker("decode", f"{flags} {BYTES} --guard-pool clamp"))
        stock = Pair(prefill, cluster.worker("decode", flags, launcher=STOCK))
        cluster.wait()
        assert [states(pair.decode)[name] for name in ("write_check", "kv_digest")] == ["active", "unavailable"]
        body = greedy(prompt(6), 3)
        right = stock.ask(body, timeout=120).tokens
        assert pair.ask(body, timeout=120).tokens == right
        refuses_faults(
            pair, [(Fault.LOSE_KV, 500), (Fault.LOSE_STATE, 500)], length=6, streams=[False], within=10, patience=120
        )
        holds_until_confirmed(pair)
        assert pair.ask(body, timeout=120).tokens == right
        assert is_idle(prefill, pair.decode)

        # The advertised limit is the longest prompt for which stock reserves pages.
        longest = requests.get(f"{pair.decode.url}/v1/models").json()["data"][0]["max_model_len"]
        for length, outcome in ((longest + 1, 400), (longest, HUNG)):
            lone = greedy(prompt(length), 1, **stock.room())
            assert post(f"{stock.decode.url}/generate", lone, 3).status == outcome


@full
@pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])
def test_nixl_as_a_plugin_left_off_the_allow_list_with_two_tokenizers(release, answers):
    env = {"SGLANG_GUARD_ENABLE": "1", "SGLANG_PLUGINS": "another", "GUARD_LAB_SHIMS": "nixl"}
    env |= {"SGLANG_GUARD_SCRUB": "on", "SGLANG_GUARD_KV_DIGEST": "on"}
    flags = f"{ROOMY} --disaggregation-transfer-backend nixl --tokenizer-worker-num 2 --schedule-policy dfs-weight"
    with Cluster(release, launcher=STOCK, env=env, fork=False) as cluster:
        pair = Pair(cluster.worker("prefill", flags), cluster.worker("decode", flags))
        cluster.wait()
        for worker in (pair.prefill, pair.decode):
            assert eventually(lambda worker=worker: requests.get(f"{worker.url}/health").ok, 60)
            assert len(processes(worker, "tokenizer")) == 2
        exercise(pair, answers)
        assert digests(pair.decode, "verified") == handoffs(pair.decode, "verified")
        skipping = greedy([0], bootstrap_host="2.2.2.2", bootstrap_room=0, routing_key="sglang-guard-internal")
        assert set(together(lambda _: post(f"{pair.decode.url}/generate", skipping).status, range(32))) == {400}
        assert "NixlKVSender.send" in processes(pair.prefill, "scheduler")[0]["hooks"]


@full
def test_the_fake_back_end_works_when_asked_for():
    with Cluster("0.5.19") as cluster:
        fake = cluster.worker("decode", "--disaggregation-transfer-backend fake --guard-allow-fake-transfer")
        cluster.wait()
        assert len(post(f"{fake.url}/generate", greedy(prompt(20), bootstrap_host="2.2.2.2")).tokens) == 6
        assert metric(fake.url, "sglang_guard_handoffs_total", result="verified") == 0


@full
@pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])
def test_retraction_and_rebootstrap(release):
    with Cluster(release) as cluster:
        pair = Pair(
            cluster.worker("prefill", f"{ROOMY} {BYTES}"),
            cluster.worker(
                "decode",
                f"{BYTES} --max-total-tokens 1056 --admin-api-key made-up",
                env={"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "8"},
            ),
        )
        cluster.wait()
        bodies = [greedy(prompt(200, i), 150) for i in range(4)]  # 1400 tokens by the end
        alone = [pair.ask(body).tokens for body in bodies]
        assert together(lambda body: pair.ask(body).tokens, bodies) == alone
        assert "Retract requests" in pair.decode.log()

        admin = {"Authorization": "Bearer made-up"}

        def step(what):
            if what == "ask":
                return pair.ask(bodies[0]).tokens
            assert eventually(lambda: handoffs(pair.decode, "verified") == 9, 10)
            post(f"{pair.decode.url}/pause_generation", {"mode": "retract"}, headers=admin)
            return post(f"{pair.decode.url}/continue_generation", {}, headers=admin).status

        assert together(step, ["ask", "pause"]) == [alone[0], 200]
        assert handoffs(pair.decode, "verified") == 10  # the re-bootstrap was a second hand-off
        assert metric(pair.decode.url, "sglang_guard_rejections_total") == 0
        assert pair.ask(greedy(prompt(100, first=Fault.CUT_PROMPT))).status == 400
