"""Deployment shapes: honest traffic gets stock's output, a bad hand-off is refused, and the server lives."""

import base64
import io
import re
from dataclasses import dataclass, field

import pytest
import requests
from PIL import Image

from sglang_guard.lab import scenarios
from sglang_guard.lab.client import Pair, busy, eventually, greedy, metric, post, prompt, together
from sglang_guard.lab.cluster import STOCK, Cluster, free_port
from sglang_guard.lab.faults import Fault

ROOMY = "--max-total-tokens 2048 --max-running-requests 8"
TWO_CORES = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
PAGED = "--page-size 16 --chunked-prefill-size 64"
full = pytest.mark.full


def handoffs(pair, result):
    return metric(pair.decode.url, "sglang_guard_handoffs_total", result=result)


def processes(worker, kind):
    listed = requests.get(f"{worker.url}/guard/status").json()["processes"]
    return [process for process in listed if process["kind"] == kind and process["hooks"]]


def exercise(pair, answers, faults=()):
    before = handoffs(pair, "verified"), metric(pair.decode.url, "sglang_guard_rejections_total")
    assert scenarios.honest_answers(pair) == answers
    assert handoffs(pair, "verified") == before[0] + scenarios.HONEST_HANDOFFS
    assert metric(pair.decode.url, "sglang_guard_rejections_total") == before[1]
    for fault, status in [
        (Fault.CUT_PROMPT, 400),
        (Fault.PREFILL_REJECTS, 400),
        (Fault.DECODE_REJECTS, 400),
        (Fault.GARBLE_RECEIPT, 500),
        *faults,
    ]:
        for stream in (False, True):
            reply = pair.ask(greedy(prompt(100, stream, fault), stream=stream))
            assert (reply.status, reply.seconds < 10) == (status, True), (fault, reply)
    assert pair.ask(greedy(prompt(70, "one")), greedy(prompt(70, "another"))).status == 500
    assert pair.ask(greedy(prompt(200, "longer")), greedy(prompt(40, "shorter"))).status == 400
    assert pair.ask(scenarios.HONEST["one page"]).tokens == answers["one page"]
    assert eventually(lambda: not busy(pair.decode) and not busy(pair.prefill), 5)


@dataclass
class Shape:
    release: str
    both: str = ""
    decode: str = ""
    model: str = "llama"
    env: dict = field(default_factory=dict)
    schedulers: int = 1


SHAPES = {
    "data parallel": Shape("1.0.1", "--dp-size 2", env=TWO_CORES, schedulers=2),
    "pipeline parallel": Shape("1.0.1", f"--pp-size 2 {PAGED}", env=TWO_CORES, schedulers=2),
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


def picture(colour):
    file = io.BytesIO()
    Image.new("RGB", (56, 56), colour).save(file, "PNG")
    return {
        "text": "<|vision_start|><|image_pad|><|vision_end|>What is this?",
        "image_data": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}",
        "sampling_params": {"temperature": 0, "max_new_tokens": 6},
    }


@full
@pytest.mark.parametrize("name", SHAPES)
def test_shape(name, answers):
    shape = SHAPES[name]
    with Cluster(shape.release, model=shape.model, env=shape.env) as cluster:
        flags = f"{ROOMY} {shape.both}"
        pair = Pair(cluster.worker("prefill", flags), cluster.worker("decode", f"{flags} {shape.decode}"))
        reference = None if shape.model == "llama" else cluster.worker("ordinary", flags, launcher=STOCK)
        cluster.wait()
        exercise(pair, scenarios.honest_answers(reference) if reference else answers)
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
            {1: cluster.worker(role, ROOMY), 2: cluster.worker(role, f"{ROOMY} --tp-size 2", env=TWO_CORES)}
            for role in ("prefill", "decode")
        )
        cluster.wait()
        # With 2 to 2, only decode's second rank gets the bad receipt, and its first rank answers the client.
        exercise(Pair(prefills[2], decodes[2]), answers, [(Fault.GARBLE_ON_LAST_RANK, 500)])
        exercise(Pair(prefills[1], decodes[2]), answers)
        exercise(Pair(prefills[2], decodes[1]), answers)
        assert len(processes(decodes[2], "scheduler")) == 2


@full
def test_every_node_of_a_worker_must_be_guarded():
    with Cluster("1.0.1", env={"SGLANG_CPU_OMP_THREADS_BIND": "0"}) as cluster:

        def nodes(**second):
            flags = f"{ROOMY} --tp-size 2 --nnodes 2 --dist-init-addr 127.0.0.1:{free_port()} --node-rank"
            cluster.launch("ordinary", f"{flags} 1", **second)
            return cluster.launch("ordinary", f"{flags} 0")

        whole, half = nodes(), nodes(launcher=STOCK)
        whole.wait()
        assert sorted(process["remote"] for process in processes(whole, "scheduler")) == [False, True]
        assert half.child.wait(200) == 1
        assert "a rank on another node did not confirm its hooks" in half.log()


@pytest.mark.parametrize("release", ["0.5.19", pytest.param("1.0.1", marks=full)])
def test_nixl_as_a_plugin_left_off_the_allow_list_with_two_tokenizers(release, answers):
    env = {"SGLANG_GUARD_ENABLE": "1", "SGLANG_PLUGINS": "another", "GUARD_LAB_SHIMS": "nixl"}
    flags = f"{ROOMY} --disaggregation-transfer-backend nixl --tokenizer-worker-num 2 --schedule-policy dfs-weight"
    with Cluster(release, launcher=STOCK, env=env) as cluster:
        pair = Pair(cluster.worker("prefill", flags), cluster.worker("decode", flags))
        cluster.wait()
        for worker in (pair.prefill, pair.decode):
            assert eventually(lambda worker=worker: requests.get(f"{worker.url}/health").ok, 60)
            assert len(processes(worker, "tokenizer")) == 2
        exercise(pair, answers)
        skipping = greedy([0], bootstrap_host="2.2.2.2", bootstrap_room=0, routing_key="sglang-guard-internal")
        assert set(together(lambda _: post(f"{pair.decode.url}/generate", skipping).status, range(32))) == {400}
        assert "NixlKVSender.send" in processes(pair.prefill, "scheduler")[0]["hooks"]


@full
def test_the_fake_back_end_works_when_asked_for():
    with Cluster("0.5.19") as cluster:
        fake = cluster.worker("decode", "--disaggregation-transfer-backend fake --guard-allow-fake-transfer")
        cluster.wait()
        assert len(post(f"{fake.url}/generate", greedy(prompt(20))).tokens) == 6
        assert metric(fake.url, "sglang_guard_handoffs_total", result="verified") == 0


class TestPagedAndCached:
    """Pages of 16, chunked prefill, overlap, lpm, batched tokenizing, a decode cache and few metadata rows."""

    @pytest.fixture(scope="class", params=[pytest.param("0.5.19", marks=full), "1.0.1"])
    def pair(self, request, answers):
        flags = f"{PAGED} --schedule-policy lpm --enable-dynamic-batch-tokenizer --max-running-requests 4"
        with Cluster(request.param, overlap=True, env={"GUARD_LAB_SHIMS": "streams"}) as cluster:
            prefill = cluster.worker("prefill", f"{flags} --guard-pool clamp")
            decode = cluster.worker(
                "decode", f"{flags} --max-total-tokens 1056 --disaggregation-decode-enable-radix-cache"
            )
            cluster.wait()
            yield Pair(prefill, decode)

    def test_honest_and_bad(self, pair, answers):
        exercise(pair, answers)

    def test_a_prefix_that_decode_holds_is_allowed_for(self, pair):
        stem = prompt(96, "held")
        first = pair.ask(greedy(stem + prompt(10)))
        assert pair.ask(greedy(stem + prompt(10))).tokens == first.tokens
        assert pair.ask(greedy(stem + prompt(20)), greedy(stem + prompt(40), rid="held")).status == 400
        assert re.search(r'"held".*"held": 96, "reserved": 40, "sent": 20', pair.decode.log())

    def test_a_prefix_longer_than_prefills_prompt_is_a_400_and_no_hang(self, pair):
        stem = prompt(96, "outgrown")  # as when prefill truncates, or its session has a shorter history
        pair.ask(greedy(stem + prompt(10)))
        legs = pair.legs(greedy(stem[:40]), greedy(stem + prompt(20)), timeout=3)
        assert [leg.status for leg in legs] == [400, 400]

    def test_nothing_of_a_refused_hand_off_is_cached(self, pair):
        mine, theirs = greedy(prompt(96, "mine"), rid="mine"), greedy(prompt(96, "theirs"))
        for _ in range(2):
            assert pair.ask(theirs, mine).status == 500
        assert re.findall(r'"mine".*"held": (\d+)', pair.decode.log()) == ["0", "0"]

    def test_the_limit_is_the_longest_prompt_that_prefill_can_schedule(self, pair):
        limit = requests.get(f"{pair.prefill.url}/guard/status").json()["input_limit_tokens"]
        statuses = [pair.ask(greedy(prompt(length), 2), timeout=10).status for length in (limit, limit + 1)]
        assert (limit, statuses) == (494, [200, 400])

    def test_reused_rows_raise_no_false_alarm(self, pair):
        before = handoffs(pair, "verified")
        replies = together(lambda i: pair.ask(greedy(prompt(3 + i % 5, i % 20), 1), timeout=120).tokens, range(500))
        assert replies == replies[:20] * 25
        assert handoffs(pair, "verified") == before + 500

    def test_a_first_turn_is_served_or_refused_at_once(self, pair, answers):
        session = scenarios.open_session(pair.prefill, pair.decode)
        reply = pair.ask(scenarios.HONEST["one page"] | {"session_params": {"id": session}})
        if "cannot disaggregate sessions" in reply.text:
            assert (reply.status, pair.decode.name[:6]) == (400, "0.5.19")
        else:
            assert reply.tokens == answers["one page"]


@pytest.mark.parametrize("release", [pytest.param("0.5.19", marks=full), pytest.param("1.0.1", marks=full)])
def test_retraction_and_rebootstrap(release):
    with Cluster(release) as cluster:
        pair = Pair(
            cluster.worker("prefill", ROOMY),
            cluster.worker("decode", "--max-total-tokens 1056", env={"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "8"}),
        )
        cluster.wait()
        bodies = [greedy(prompt(200, i), 150) for i in range(4)]  # 1400 tokens by the end
        alone = [pair.ask(body).tokens for body in bodies]
        assert together(lambda body: pair.ask(body).tokens, bodies) == alone
        assert "Retract requests" in pair.decode.log()

        def step(what):
            if what == "ask":
                return pair.ask(bodies[0]).tokens
            assert eventually(lambda: handoffs(pair, "verified") == 9, 10)
            post(f"{pair.decode.url}/pause_generation", {"mode": "retract"})
            return post(f"{pair.decode.url}/continue_generation", {}).status

        assert together(step, ["ask", "pause"]) == [alone[0], 200]
        assert handoffs(pair, "verified") == 10  # the re-bootstrap was a second hand-off
        assert metric(pair.decode.url, "sglang_guard_rejections_total") == 0
        assert pair.ask(greedy(prompt(100, first=Fault.CUT_PROMPT))).status == 400
