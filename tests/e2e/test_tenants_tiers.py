"""What callers leave outside the prefix tree: in HiCache's storage, in KV events and in the cache of encoded media."""

import contextlib
import time

import msgspec
import pytest
import zmq

from tests.e2e.checks import is_idle, picture
from tests.e2e.tenants import bearer, cached
from tests.e2e.test_default_tenants import NO_RETENTION, generate
from tests.e2e.test_production_shapes import Caller
from tests.lab.cluster.client import greedy, prompt
from tests.lab.cluster.processes import GUARD, STOCK, Cluster
from tests.lab.faults.local_copies import HICACHE, Faults

pytestmark = pytest.mark.full


@pytest.mark.parametrize("release", ["0.5.21", "1.0.1"])
def test_no_tier_of_either_leg_keeps_a_request_without_retention(release, answers, tmp_path):
    storage = tmp_path / "storage"
    env = Faults(tmp_path).env(SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR=str(storage))
    flags = f"--max-total-tokens 1400 {HICACHE} --hicache-storage-backend file --chunked-prefill-size 64"
    with Cluster(release, env=env) as cluster:
        workers = (
            cluster.worker("prefill", flags),
            cluster.worker("decode", f"{flags} --disaggregation-decode-enable-radix-cache"),
        )
        cluster.wait()

        def stored():
            time.sleep(2)
            return len(list(storage.rglob("*")))

        before, body = stored(), greedy(prompt(203))
        for _ in range(2):
            legs = Caller(*workers, headers=bearer("aster") | NO_RETENTION).legs(body)
            assert legs[1].tokens == answers["several chunks"]
            assert [leg.json()["meta_info"]["cached_tokens"] for leg in legs] == [0, 0]
        assert (stored(), is_idle(*workers)) == (before, True)
        Caller(*workers, headers=bearer("aster")).ask(body)
        assert stored() > before


@pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])
def test_callers_without_an_identity_keep_stocks_hashes_in_kv_events(release, tmp_path):
    def hashes(socket):
        found = []
        while socket.poll(1500):
            found += [
                event[1] if isinstance(event, list) else event.get("block_hashes")
                for event in msgspec.msgpack.decode(socket.recv_multipart()[-1])[1]
                if "BlockStored" in str(event)[:40]
            ]
        return found

    published = []
    with Cluster(release) as cluster, contextlib.closing(zmq.Context.instance().socket(zmq.SUB)) as socket:
        socket.subscribe(b"")
        for i, launcher in enumerate((STOCK, GUARD)):
            socket.connect(address := f"ipc://{tmp_path}/{i}")
            flags = (
                f"""--page-size 16 --api-key one --kv-events-config '{{"publisher": "zmq", "endpoint": "{address}"}}'"""
            )
            server = cluster.worker("ordinary", f"--max-total-tokens 1400 {flags}", launcher=launcher)
            cluster.wait()
            hashes(socket)
            for fields in ({}, {"cache_salt": "own"}):
                generate(server, greedy(prompt(64), 1, **fields), bearer("one")).tokens  # noqa: B018
            published.append(hashes(socket))
    assert published[0] == published[1] != []


@pytest.mark.parametrize("release", ["0.5.22", "1.0.1"])
def test_an_image_is_not_taken_for_one_of_another_shape(release):
    wide, tall = picture("red", (112, 56)), picture("red", (56, 112))
    with Cluster(release, model="multimodal", env={"GUARD_LAB_SHIMS": "operators streams"}) as cluster:
        guarded, stock = (
            cluster.worker("ordinary", "--max-total-tokens 1400", launcher=each) for each in (GUARD, STOCK)
        )
        cluster.wait()
        for server in (guarded, stock):
            cached(server, wide, {})
        assert (cached(stock, tall, {}) > 5) == (release == "0.5.22")
        assert (cached(guarded, tall, {}) <= 1, cached(guarded, tall, {}) > 5) == (True, True)


@pytest.mark.parametrize(
    ("release", "model"),
    [
        *((release, "sliding_window") for release in ("0.5.19", "0.5.22", "1.0.1")),
        ("0.5.23", "mamba"),
        ("1.0.1", "mamba"),
    ],
)
def test_no_retention_on_models_that_cache_more_than_kv(release, model):
    """The prompt is twice as long as the window's pool."""
    shims = "streams sliding_window" if model == "sliding_window" else "operators streams"
    flags = "--max-total-tokens 2048 --max-running-requests 4 --chunked-prefill-size 64"
    flags += " --page-size 16 --swa-full-tokens-ratio 0.2" if model == "sliding_window" else ""
    with Cluster(release, model=model, env={"GUARD_LAB_SHIMS": shims, "SGLANG_MAMBA_CONV_DTYPE": "float32"}) as cluster:
        server = cluster.worker("ordinary", f"{flags} --guard-pool clamp", overlap=model == "sliding_window")
        cluster.wait()
        body = greedy(prompt(900))
        replies = [generate(server, body, headers) for headers in (NO_RETENTION, NO_RETENTION, {})]
        assert replies[0].tokens == replies[1].tokens == replies[2].tokens
        assert [reply.json()["meta_info"]["cached_tokens"] for reply in replies] == [0, 0, 0]
        assert is_idle(server)
