"""The shapes that large fleets run. Each gives stock's answers, refuses faults promptly, and returns its pages.

test_other_leg.py has late allocation and optimistic prefill.
"""

from dataclasses import dataclass, field

import pytest

from sglang_guard.policy.refusal import Cause
from tests.e2e import checks, tenants
from tests.e2e.checks import BYTES, PAGED, REFUSED_S, TWO_CORES, digests, handoffs, refuses, states, status
from tests.lab import home
from tests.lab.cluster.client import HUNG, PATIENCE_S, Pair, greedy, post, prompt, together
from tests.lab.cluster.processes import STOCK, Cluster
from tests.lab.faults import scenarios
from tests.lab.faults.copy_faults import CopyFault
from tests.lab.faults.injected import Fault
from tests.lab.faults.local_copies import HICACHE, Faults
from tests.lab.faults.slip_traffic import flush
from tests.lab.install import extra_weights

ROOMY = "--max-total-tokens 1400 --max-running-requests 8"
LOSSES = [(Fault.LOSE_KV, 500), (Fault.LOSE_METADATA, 500)]
full = pytest.mark.full


@dataclass(frozen=True)
class Caller(Pair):
    """A pair as one customer reaches it, with fields and headers on every request."""

    fields: dict = field(default_factory=dict)
    headers: dict | None = None

    def legs(self, body, decode_body=None, path="/generate", timeout=PATIENCE_S):
        common = {**self.room(), **self.fields}
        sends = [(self.prefill, body), (self.decode, decode_body or body)]
        return together(lambda send: post(send[0].url + path, common | send[1], timeout, self.headers), sends)


def exercise(pair, answers, faults=LOSSES, **options):
    checks.exercise(pair, answers, faults, within=REFUSED_S, **options)


def only_model(release, name):
    """Importing the code of all the other models takes seconds."""
    files = (home.release_folder(release) / "sglang/srt/models").glob("*.py")
    return {"SGLANG_DISABLED_MODEL_ARCHS": ",".join(file.stem for file in files if file.stem != name)}


@pytest.mark.parametrize(
    ("release", "dp_attention"),
    [
        pytest.param("0.5.19", "--dp-size 2 --enable-dp-attention --enable-dp-lm-head", marks=full, id="0.5.19"),
        pytest.param("1.0.1", "--attn-dp-size 2", id="1.0.1"),
    ],
)
def test_mla_from_tensor_parallel_to_dp_attention(release, dp_attention):
    env = {"GUARD_LAB_SHIMS": "mla dp_attention", **only_model(release, "deepseek_v2")}
    with Cluster(release, model="mla", env=env | TWO_CORES, fork=release == "1.0.1") as cluster:
        flags = f"{ROOMY} {BYTES} --tp-size 2"
        pair = Pair(
            cluster.worker("prefill", flags),
            cluster.worker("decode", f"{flags} {dp_attention} --guard-checks kv_digest=observe"),
        )
        reference = cluster.worker("ordinary", f"{ROOMY} --skip-server-warmup", launcher=STOCK, env=env, fork=True)
        cluster.wait()
        exercise(pair, scenarios.honest_answers(reference), [], streams=[False])
        assert digests(pair.decode, "verified") == handoffs(pair.decode, "verified") > 0
        assert [known["bytes_comparable"] for known in status(pair.decode)["prefills"]] == [True]
        assert status(pair.prefill)["kv_layout"] == status(pair.decode)["kv_layout"]
        for pool in range(2):
            body = greedy(prompt(60, pool, Fault.LOSE_KV))
            assert "never written" in refuses(pair, 500, body, body | {"routed_dp_rank": pool}).text
        assert digests(pair.decode, "mismatch") == 2
        assert checks.is_idle(pair.prefill, pair.decode)


@full
@pytest.mark.parametrize("release", ["0.5.23", "1.0.1"])
def test_eagle(release, answers, tmp_path):
    """Its attention is interpreted, so the prefill that has the draft model gets only short prompts."""
    learnt = ["one token", "one page", "a page and a token", "several chunks", "a stem", "the same stem", "a stream"]
    draft = extra_weights.draft(tmp_path / "draft", [answers[name] for name in learnt])
    eagle = (
        f"--speculative-algorithm EAGLE --speculative-draft-model-path {draft} --speculative-num-steps 2 "
        "--speculative-eagle-topk 1 --speculative-num-draft-tokens 3 --attention-backend triton --skip-server-warmup"
    )
    env = {"GUARD_LAB_SHIMS": "ngram streams eagle"}
    with Cluster(release) as cluster:
        decode = cluster.worker("decode", f"{ROOMY} {BYTES} {eagle}", env=env)
        drafting = Pair(cluster.worker("prefill", f"{ROOMY} {BYTES} {eagle}", env=env), decode)
        plain = Pair(cluster.worker("prefill", ROOMY), decode)
        cluster.wait()
        for pair in (drafting, plain):
            for name in ("one token", "one page", "a stream"):
                reply = pair.ask(scenarios.HONEST[name], timeout=300)
                assert (reply.tokens, reply.json()["meta_info"]["spec_accept_rate"] > 0) == (answers[name], True)
        assert (checks.write_checks(decode, "written"), states(decode)["write_check"]) == (6, "active")
        assert digests(decode, "verified") == 3
        lost = [*LOSSES, (Fault.LOSE_LAYER, 500)]  # the last layer of all is the draft's
        checks.refuses_faults(drafting, lost, length=6, streams=[False], patience=120)
        checks.refuses_faults(plain, LOSSES)
        checks.holds_until_confirmed(drafting)
        assert drafting.ask(scenarios.HONEST["one token"], timeout=300).tokens == answers["one token"]
        assert checks.is_idle(decode, drafting.prefill, plain.prefill)


def forget_all_but_storage(pair):
    """A flush is refused while a worker still writes to storage."""
    flush(pair.prefill, pair.decode)


@full
@pytest.mark.parametrize("release", ["0.5.21", "1.0.1"])
def test_hicache_with_file_storage_and_tenants(release, answers, tmp_path):
    flags = (
        f"{ROOMY} {BYTES} {HICACHE} --hicache-storage-backend file --hicache-storage-prefetch-policy wait_complete "
        f"--guard-tenant-source authorization {tenants.files(tmp_path, public=False)}"
    )
    storage = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(tmp_path / "storage")}  # both legs use the one
    faults = {"prefill": Faults(tmp_path), "decode": Faults(tmp_path)}
    with Cluster(release) as cluster:
        workers = (
            cluster.worker("prefill", flags, env=faults["prefill"].env(**storage)),
            cluster.worker(
                "decode", f"{flags} --disaggregation-decode-enable-radix-cache", env=faults["decode"].env(**storage)
            ),
        )
        cluster.wait()
        assert [states(worker)["write_check_loads"] for worker in workers] == ["active"] * 2
        aster, birch = (Caller(*workers, headers=tenants.bearer(name)) for name in ("aster", "birch"))
        exercise(aster, answers)

        def loads(result):
            return [checks.write_checks(worker, result, "load") for worker in workers]

        body = greedy(prompt(400, "stored"))
        right = aster.ask(body).tokens
        for caller, hits in ((birch, False), (aster, True)):
            forget_all_but_storage(caller)
            before, reply = loads("written"), caller.ask(body)
            assert (reply.tokens, tenants.cached_in(reply.json()) > 0) == (right, hits)
            assert [now > then for now, then in zip(loads("written"), before, strict=True)] == [hits] * 2
        for leg in faults:
            for fault in (CopyFault.LOSE_READ, CopyFault.LOSE_LAYER):
                forget_all_but_storage(aster)
                with faults[leg].striking(fault):
                    replies = dict(zip(faults, aster.legs(body), strict=True))
                if (leg, fault) == ("decode", CopyFault.LOSE_READ):  # it has told prefill not to send that prefix
                    assert (replies[leg].status, Cause.UNWRITTEN_LOAD.message in replies[leg].text) == (500, True)
                else:
                    assert replies["decode"].tokens == right
                assert aster.ask(body).tokens == right
        assert loads("unwritten") == [2, 2]
        checks.recovers(birch, answers)


@full
@pytest.mark.parametrize("release", ["0.5.23", "1.0.1"])
def test_the_staging_buffer_between_unequal_sizes(release, answers):
    env = {"SGLANG_DISAGG_STAGING_BUFFER": "1", "SGLANG_DISAGG_STAGING_POOL_SIZE_MB": "1"}
    env |= {"SGLANG_STAGING_USE_TORCH": "1", "GUARD_LAB_SHIMS": "streams staging"}
    with Cluster(release) as cluster:

        def worker(role, size, **options):
            flags = f"{ROOMY} {PAGED} --tp-size {size}"
            return cluster.worker(role, flags, env=env | (TWO_CORES if size > 1 else {}), **options)

        narrowing = Pair(worker("prefill", 2), worker("decode", 1))
        widening = Pair(worker("prefill", 1), worker("decode", 2))
        stock = Pair(worker("prefill", 2, launcher=STOCK), worker("decode", 1, launcher=STOCK))
        cluster.wait()
        assert checks.depends_on_the_neighbour(stock, greedy(prompt(60, first=Fault.LOSE_RANK)))
        assert stock.ask(greedy(prompt(100, first=Fault.CUT_PROMPT)), timeout=5).status == HUNG  # a chunk is missing
        for pair in (narrowing, widening):
            exercise(pair, answers, [])
            refuses(pair, 400, greedy(prompt(50)), greedy(prompt(60)))  # as many pages, so decode reads the receipt
            for seed in range(3):  # when it widens, the write for one of decode's two ranks is lost
                assert "never written" in refuses(pair, 500, greedy(prompt(60, seed, Fault.LOSE_RANK))).text
                checks.serves_honestly(pair, answers)  # the buffer is a ring, and this goes round it
            assert checks.is_idle(pair.prefill, pair.decode)


@full
@pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])
def test_lora(release, answers, tmp_path):
    paths = " ".join(f"{name}={extra_weights.adapter(tmp_path / name, seed)}" for seed, name in enumerate(["a", "b"]))
    flags = f"{ROOMY} --enable-lora --lora-backend torch_native --lora-paths {paths}"
    with Cluster(release, env={"GUARD_LAB_SHIMS": "streams lora"}) as cluster:
        guarded = [cluster.worker(role, f"{flags} {BYTES}") for role in ("prefill", "decode")]
        stock = [cluster.worker(role, flags, launcher=STOCK) for role in ("prefill", "decode")]
        cluster.wait()
        adapted = scenarios.honest_answers(Caller(*stock, {"lora_path": "a"}))
        assert adapted != answers
        exercise(Caller(*guarded, {"lora_path": "a"}), adapted)

        guarded, stock = Pair(*guarded), Pair(*stock)
        bodies = {name: greedy(prompt(40), lora_path=name) for name in (None, "a", "b")}
        right = {name: stock.ask(body).tokens for name, body in bodies.items()}
        assert {name: guarded.ask(body).tokens for name, body in bodies.items()} == right
        for on_prefill, on_decode in (("a", "b"), ("a", None), (None, "b")):
            assert stock.ask(bodies[on_prefill], bodies[on_decode]).tokens != right[on_decode]
            assert "another LoRA adapter" in refuses(guarded, 500, bodies[on_prefill], bodies[on_decode]).text
        unknown = guarded.legs(greedy(prompt(40), lora_id="rain"))
        assert [(reply.status, "lora_id" in reply.text) for reply in unknown] == [(400, True)] * 2
        checks.recovers(guarded, answers)
