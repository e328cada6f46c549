"""Tenants by header on ordinary servers: every release and route, and the shapes that cache differently."""

import contextlib
import hmac
import json
import secrets

import pytest
import requests

from sglang_guard.policy.releases import TESTED
from tests.e2e import tenants
from tests.e2e.tenants import PUBLIC, SYSTEM, TEXT, body_for, cached
from tests.e2e.test_shapes import SHAPES, TWO_CORES, picture
from tests.lab.cluster.client import eventually, greedy, metric, post, prompt
from tests.lab.cluster.processes import STOCK, Cluster, free_port

pytestmark = pytest.mark.full

HEADER = "X-Request-Id-Tenant"
KEY = "made-up-signing-key-0123456789abcdef"
SOURCE = f"--guard-tenant-source header:{HEADER} --guard-pool clamp"


def named():
    return {HEADER: secrets.token_hex(8)}


def signed():
    name = secrets.token_hex(8)
    return {HEADER: f"{name}.{hmac.new(KEY.encode(), name.encode(), 'sha256').hexdigest()}"}


def signing(folder):
    (folder / "key").write_text(KEY)
    return f"--guard-tenant-signing-key-file {folder}/key"


@pytest.fixture(scope="module")
def stock():
    with Cluster("0.5.19", launcher=STOCK) as cluster:
        server = cluster.worker("ordinary")
        cluster.wait()
        yield server


def hits(server, path, body, headers):
    """By the server's own count, since not every route reports it."""

    def total():
        with contextlib.suppress(KeyError):  # no sample before the first hit
            return metric(server.url, "sglang:cached_tokens_total")
        return 0

    before = total()
    reply = post(server.url + path, body, headers=headers)
    assert reply.status == 200, (path, reply)
    return total() - before


@pytest.mark.parametrize("release", TESTED)
def test_every_route_of_every_release(release, stock, tmp_path):
    def text():
        return f"{secrets.token_hex()} is where the rain falls today."

    paths = ["/generate", "/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"]
    routes = [(path, body_for(path, text())) for path in paths] + [
        ("/invocations", body_for("/v1/chat/completions", text())),
        (
            "/vertex_generate",
            {"instances": [{"text": text()}], "parameters": {"sampling_params": {"max_new_tokens": 1}}},
        ),
        ("/api/generate", {"model": "lab", "prompt": text(), "stream": False, "options": {"num_predict": 1}}),
        ("/api/chat", {**body_for("/v1/messages", text()), "stream": False, "options": {"num_predict": 1}}),
        ("/v1/score", {"model": "lab", "query": text(), "items": ["yes"], "label_token_ids": [5, 6]}),
    ]
    if TESTED.index(release) < TESTED.index("0.5.23"):  # SGLang's own /api/chat fails there with these transformers
        routes = [route for route in routes if route[0] != "/api/chat"]
    with Cluster(release) as cluster:
        flags = f"{SOURCE} {tenants.files(tmp_path)} {signing(tmp_path)} --chunked-prefill-size 64"
        server = cluster.worker("ordinary", flags)
        cluster.wait()
        for path, body in routes:
            one = signed()
            found = [hits(server, path, body, headers) for headers in (one, one, signed(), {}, {})]
            assert (found[0], found[1] > 30, found[2:]) == (0, True, [0, 0, 0]), (path, found)

        one, sampled = signed(), greedy(prompt(40), sampling={"n": 2})
        cached(server, sampled, one)
        assert [cached(server, greedy(prompt(40)), headers) for headers in (one, signed())] == [39, 0]

        tenants.share_only_the_public_prefix(server, 1, signed)
        assert cached(server, greedy(PUBLIC + prompt(9)), {}) == 0
        chat = body_for("/v1/chat/completions", text())
        chat["messages"].insert(0, SYSTEM)
        for path, body in [("/generate", body_for("/generate", TEXT + text())), ("/v1/chat/completions", chat)]:
            cached(server, body, signed(), path)
            assert cached(server, body, signed(), path) in tenants.status(server)["public_prefix_tokens"][2:]
        tenants.churn(server, stock, [server], signed)

        forged = post(f"{server.url}/generate", greedy(prompt(9), stream=True), headers=named())
        assert (forged.status, "no valid signature" in forged.text) == (400, True)
        assert metric(server.url, "sglang_guard_rejections_total", reason="bad_tenant_signature") == 1


@pytest.mark.full
def test_a_public_conversation_may_end_inside_its_last_message(tmp_path):
    (tmp_path / "open.json").write_text(json.dumps({"messages": [SYSTEM], "open_ended": True}))
    with Cluster("1.0.1") as cluster:
        flags = f"{SOURCE} {tenants.files(tmp_path, public=False)} --guard-public-prefix {tmp_path}/open.json"
        server = cluster.worker("ordinary", flags)
        cluster.wait()
        (public,) = tenants.status(server)["public_prefix_tokens"]
        assert (public > 60, metric(server.url, "sglang_guard_public_prefix_hits_total")) == (True, 0)
        found = []
        for added in ("Today is Monday.", "Today is Monday.", ""):
            chat = body_for("/v1/chat/completions", "Hello")
            chat["messages"].insert(0, SYSTEM | {"content": SYSTEM["content"] + added})
            found.append(cached(server, chat, named(), "/v1/chat/completions"))
        cached(server, greedy(prompt(100)), named())
        assert (found, metric(server.url, "sglang_guard_public_prefix_hits_total")) == ([0, public, public], 3)


def test_observe_refuses_nothing_and_still_isolates(tmp_path):
    flags = f"{SOURCE} {tenants.files(tmp_path)} {signing(tmp_path)} --guard-tenant-missing reject --guard-mode observe"
    with Cluster("0.5.19") as cluster:
        server = cluster.worker("ordinary", flags)
        cluster.wait()
        one, forged = signed(), named()
        found = [
            cached(server, greedy(prompt(40)), headers) for headers in (one, one, signed(), forged, forged, {}, {})
        ]
        assert found == [0, 39, 0, 0, 0, 0, 0]
        for reason in ("no_tenant", "bad_tenant_signature"):
            assert metric(server.url, "sglang_guard_would_reject_total", reason=reason) == 2
        counts = [
            metric(server.url, "sglang_guard_tenant_requests_total", identity=label)
            for label in ("identified", "anonymous")
        ]
        assert counts == [3, 4]


def test_two_tokenizers_and_two_ranks_warm_up_under_reject(stock, tmp_path):
    flags = f"{SOURCE} {tenants.files(tmp_path)} --guard-tenant-missing reject --tokenizer-worker-num 2 --tp-size 2"
    with Cluster("0.5.19", env=TWO_CORES) as cluster:
        server = cluster.worker("ordinary", flags)
        cluster.wait()
        assert eventually(lambda: server.log().count("fired up") == 2, 120)
        assert post(f"{server.url}/generate", greedy(prompt(9))).status == 400
        tenants.share_only_the_public_prefix(server, 1, named)
        tenants.churn(server, stock, [server], named)


def test_the_nodes_of_a_worker_must_have_one_secret(tmp_path):
    (tmp_path / "other").write_text(KEY)
    flags = f"{SOURCE} {tenants.files(tmp_path)} --tp-size 2 --nnodes 2 --dist-init-addr 127.0.0.1:{free_port()}"
    with Cluster("1.0.1", env={"SGLANG_CPU_OMP_THREADS_BIND": "0"}) as cluster:
        cluster.launch("ordinary", f"{flags} --node-rank 1 --guard-tenant-secret-file {tmp_path}/other")
        first = cluster.launch("ordinary", f"{flags} --node-rank 0")
        assert first.child.wait(200) == 1
    assert "the nodes of this worker differ in the tenant source, its secret" in first.log()


def test_an_embedding_server_keeps_tenants_apart(tmp_path):
    flags = f"{SOURCE} {tenants.files(tmp_path, public=False)} --is-embedding --guard-tenant-missing reject"
    with Cluster("1.0.1") as cluster:
        server = cluster.worker("ordinary", flags)
        cluster.wait()
        for path, body in [("/encode", {"input_ids": prompt(40)}), ("/v1/embeddings", {"input": prompt(40, "v1")})]:
            one = named()
            assert [hits(server, path, body, headers) for headers in (one, one, named())] == [0, 39, 0]
            assert post(server.url + path, body).status == 400


def test_with_kv_events_tenants_are_fully_isolated_and_the_log_says_so(tmp_path):
    events = f"""--kv-events-config '{{"publisher": "zmq", "endpoint": "ipc://{tmp_path}/events"}}'"""
    with Cluster("1.0.1") as cluster:
        server = cluster.worker("ordinary", f"{SOURCE} {tenants.files(tmp_path)} {events}")
        cluster.wait()
        assert "public prefixes are off and tenants are fully isolated: --kv-events-config" in server.log()
        one = named()
        assert [cached(server, greedy(PUBLIC + prompt(9)), headers) for headers in (one, one, named())] == [0, 108, 0]
        assert tenants.status(server)["public_prefix_tokens"] == []
        assert metric(server.url, "sglang_guard_public_prefixes") == 0


def test_a_prefix_that_the_model_cannot_read_stops_the_server(tmp_path):
    flags = f"{SOURCE} {tenants.files(tmp_path)}"
    (tmp_path / "ids.json").write_text("[5, 49152]")
    with Cluster("1.0.1") as cluster:
        server = cluster.launch("ordinary", flags)
        assert server.child.wait(200) == 1
    assert "ids.json': it has a token id beyond this model's 49152 tokens" in server.log().splitlines()[-1]


@pytest.mark.parametrize("name", ["sliding window", "mamba", "multimodal"])
def test_models_that_cache_more_than_kv(name, tmp_path):
    shape = SHAPES[name]
    with Cluster(shape.release, model=shape.model, env=shape.env) as cluster:
        flags = f"{shape.both} --max-total-tokens 2048 --max-running-requests 8"
        server = cluster.worker("ordinary", f"{flags} {SOURCE} {tenants.files(tmp_path)}")
        reference = cluster.worker("ordinary", flags, launcher=STOCK)
        cluster.wait()
        tenants.churn(server, reference, [server], named)
        # What other tenants reuse is what stock reuses of prompts that part where the public prefix ends.
        for worker in (server, reference):
            assert requests.post(f"{worker.url}/flush_cache").ok
        ours = [cached(server, greedy(PUBLIC + prompt(93)), named()) for _ in range(3)]
        assert ours == [cached(reference, greedy(PUBLIC + prompt(93, seed)), {}) for seed in range(3)]
        if name == "multimodal":
            one, body = named(), picture("red")
            assert [cached(server, body, headers) > 0 for headers in (one, one, named())] == [False, True, False]


def test_a_callers_hash_selects_no_other_tenants_image(tmp_path):
    """Up to 0.5.23 the encoder's cache trusts the hash."""

    def answer(server, colour, **fields):
        return post(f"{server.url}/generate", {**picture(colour), **fields}, headers=named()).tokens

    with Cluster("0.5.22", model="multimodal", env=SHAPES["multimodal"].env) as cluster:
        guarded = cluster.worker("ordinary", f"{SOURCE} {tenants.files(tmp_path, public=False)}")
        stock = cluster.worker("ordinary", "--disable-radix-cache", launcher=STOCK)
        cluster.wait()
        red, blue = answer(stock, "red"), answer(stock, "blue")
        assert red != blue
        assert [answer(stock, colour, mm_hashes=["01"]) for colour in ("red", "blue")] == [red, red]
        assert [answer(guarded, colour, mm_hashes=["01"]) for colour in ("red", "blue")] == [red, blue]
        for colour, expected in [("red", red), ("blue", blue)]:
            one = picture(colour)
            batch = {**one, "text": [one["text"]], "image_data": [[one["image_data"]]], "mm_hashes": [["02"]]}
            assert post(f"{guarded.url}/generate", batch, headers=named()).json()[0]["output_ids"] == expected
