"""KV from other weights misses in every cache tier, and KV from the same weights still hits."""

import shutil

import pytest

from tests.e2e.checks import states
from tests.lab import home
from tests.lab.cluster.client import greedy, post, prompt
from tests.lab.cluster.processes import STOCK, Cluster
from tests.lab.faults.local_copies import HICACHE, Faults, ask
from tests.lab.faults.slip_traffic import ADMIN, flush
from tests.lab.install import extra_weights

ROOMY = "--max-total-tokens 2048 --admin-api-key made-up"
BODY = greedy(prompt(400, "stored"))
pytestmark = pytest.mark.full


def answer(server, body=BODY):
    reply = ask(server, body)
    return reply.tokens, reply.json()["meta_info"]["cached_tokens"] > 0


def update(server, folder, **fields):
    assert (
        post(f"{server.url}/update_weights_from_disk", {"model_path": str(folder), **fields}, 120, ADMIN).status == 200
    )


@pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])
def test_a_live_update_without_a_flush(release, tmp_path):
    tuned = extra_weights.fine_tune(tmp_path / "tuned")
    with Cluster(release) as cluster:
        flags = f"{ROOMY} --enable-streaming-session"
        guarded, stock = cluster.worker("ordinary", flags), cluster.worker("ordinary", flags, launcher=STOCK)
        cluster.wait()
        turns = {}
        for server in (guarded, stock):
            old, _ = answer(server)
            session = post(f"{server.url}/open_session", {"capacity_of_str_len": 1000, "streaming": True}).json()
            said, _ = answer(server, greedy(prompt(50), session_params={"id": session}))
            update(server, tuned, flush_cache=False)
            turns[server] = answer(server, greedy(prompt(5), session_params={"id": session}))
        new, _ = answer(stock, BODY | {"extra_key": "apart"})
        continued, _ = answer(stock, greedy([*prompt(50), *said, *prompt(5)], extra_key="apart"))
        assert answer(stock)[0] != new != old
        assert [answer(guarded), answer(guarded)] == [(new, False), (new, True)]
        assert turns[stock][0] != continued
        assert turns[guarded] == (continued, False)
        update(guarded, tuned, flush_cache=False)
        assert (answer(guarded), states(guarded)["weights"]) == ((new, True), "active")


@pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])
def test_shared_storage(release, tmp_path):
    tuned = extra_weights.fine_tune(tmp_path / "tuned")
    copy = shutil.copytree(home.model_folder("llama"), tmp_path / "copy")
    flags = f"{ROOMY} {HICACHE} --hicache-storage-backend file --hicache-storage-prefetch-policy wait_complete"
    with Cluster(release) as cluster:

        def worker(storage, more="", **options):
            env = Faults(tmp_path).env(SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR=str(tmp_path / storage))
            return cluster.worker("ordinary", f"{flags} {more}", env=env, **options)

        stock = worker("of stock", launcher=STOCK)
        first = worker("shared", "--guard-tenant-source none")
        second = worker("shared", f"--guard-tenant-source none --model-path {copy}")
        cluster.wait()
        old, _ = answer(first)
        assert answer(stock) == (old, False)
        flush(first, stock)  # which succeeds only once storage has been written
        assert answer(second) == (old, True)
        for server in (stock, first, second):
            flush(server)
            update(server, tuned)
        new, hit = answer(first)
        assert (new != old, hit) == (True, False)
        assert answer(first, greedy(BODY["input_ids"], extra_key="apart")) == (new, False)
        stale, hit = answer(stock)
        assert (stale != new, hit) == (True, True)
        flush(first)
        assert answer(second) == (new, True)
