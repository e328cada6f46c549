"""With no setting, every caller is a tenant. A stock server beside the guarded one shows each fault."""

import json
import secrets
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import requests

from sglang_guard.policy.releases import TESTED
from tests.e2e import tenants
from tests.e2e.checks import EVERY_RELEASE, is_idle, status
from tests.e2e.tenants import PUBLIC, bearer, body_for, cached
from tests.lab.cluster.client import busy, eventually, greedy, metric, post, prompt
from tests.lab.cluster.processes import STOCK, Cluster
from tests.lab.install import extra_weights

ASTER, BIRCH, ADMIN = bearer("aster"), bearer("birch"), bearer("made-up-admin")
NO_RETENTION = {"x-request-id-no-retention": "1"}


@pytest.fixture(scope="module", params=EVERY_RELEASE)
def servers(request, tmp_path_factory):
    folder, release = tmp_path_factory.mktemp("tenants"), request.param
    adapter = extra_weights.adapter(folder / "a", 0)
    flags = (
        "--max-total-tokens 4096 --chunked-prefill-size 64 --enable-cache-report "
        f"--enable-lora --lora-backend torch_native --lora-paths a={adapter}"
    )
    flags += " --enable-response-store" if TESTED.index(release) >= TESTED.index("0.5.20") else ""
    (folder / "public.json").write_text(json.dumps(PUBLIC))
    with Cluster(release, env={"GUARD_LAB_SHIMS": "streams lora"}) as cluster:
        guarded = cluster.worker("ordinary", f"{flags} --guard-public-prefix {folder}/public.json")
        stock = cluster.worker("ordinary", flags, launcher=STOCK)
        cluster.wait()
        yield SimpleNamespace(guarded=guarded, stock=stock, adapter=adapter, release=release, cluster=cluster)
        assert is_idle(guarded)


def new_prompt(length=40, **fields):
    return greedy(prompt(length, secrets.token_hex()), **fields)


def generate(server, body, headers=None):
    return post(f"{server.url}/generate", body, headers=headers)


def test_a_worker_says_when_it_has_seen_only_one_tenant(servers):
    server = servers.guarded
    assert requests.get(f"{server.url}/health_generate").ok
    assert status(server)["tenants_seen"] == "none"
    for headers, seen in ((ASTER, "one"), (ASTER, "one"), (BIRCH, "several")):
        cached(server, new_prompt(), headers)
        found = status(server)
        assert (found["tenants_seen"], found["protections"]["tenants"]["state"]) == (seen, "active")
        assert ("x-request-id-tenant" in found["protections"]["tenants"]["reason"]) == (seen == "one")
        assert eventually(lambda seen=seen: metric(server.url, "sglang_guard_single_tenant") == (seen == "one"), 10)


def test_requests_share_a_cache_only_if_every_identity_agrees(servers):
    chat, messages = "/v1/chat/completions", "/v1/messages"
    callers = [
        (chat, {}, {}),
        (chat, ASTER, {}),
        (chat, BIRCH, {}),
        (chat, {"x-request-id-tenant": "aster"}, {}),
        (chat, ASTER | {"x-request-id-tenant": "birch"}, {}),
        (chat, ASTER, {"user": "one"}),
        (chat, ASTER, {"safety_identifier": "one"}),
        (chat, ASTER, {"cache_salt": "one"}),
        (chat, {}, {"user": "aster"}),
        (chat, {}, {"cache_salt": "aster"}),
        (messages, ASTER, {"metadata": {"user_id": "one"}}),
        (messages, {"x-api-key": "cedar"}, {}),
    ]
    text = "The rain falls on the hills today, and on the coast tomorrow. " * 3

    def hits(server):
        return [cached(server, body_for(path, text) | more, headers, path) > 20 for path, headers, more in callers]

    assert hits(servers.stock)[1:7] == [True] * 6
    assert (hits(servers.guarded), hits(servers.guarded)) == ([False] * len(callers), [True] * len(callers))


def test_a_public_prefix_is_shared_with_and_without_an_identity(servers):
    tenants.share_only_the_public_prefix(servers.guarded, 1)
    body = greedy(PUBLIC + prompt(30, "nobody's"))
    assert [cached(servers.guarded, body, headers) for headers in ({}, {}, ASTER)] == [100, 129, 100]


@pytest.mark.parametrize("headers", [{}, ASTER], ids=["nobody", "one tenant"])
def test_an_extra_key_cannot_stand_for_an_adapter(servers, headers):
    adapters_id = uuid.uuid5(uuid.NAMESPACE_URL, f"a\0{servers.adapter}").hex
    body = new_prompt(lora_path="a")
    right = generate(servers.stock, body | {"cache_salt": "apart"}).tokens

    def after_a_plain_request(server):
        generate(server, body | {"lora_path": None, "extra_key": adapters_id}, headers)
        return generate(server, body, headers).tokens

    assert after_a_plain_request(servers.stock) != right
    assert after_a_plain_request(servers.guarded) == right


def test_overridden_embeddings_leave_no_kv_under_their_tokens(servers):
    query = [7, *prompt(30, "scored")]
    plain = {"model": "lab", "query": query, "items": [[9, 10]], "label_token_ids": [5, 6], "apply_softmax": True}
    overridden = plain | {"embed_override_token_id": 7, "query_embed_overrides": extra_weights.embeddings([4242])}

    def scores(server, *bodies):
        assert eventually(lambda: post(f"{server.url}/flush_cache", {}).status == 200, 20)
        return [post(f"{server.url}/v1/score", body).json()["scores"][0] for body in bodies]

    (right,), (own, afterwards) = scores(servers.stock, plain), scores(servers.stock, overridden, plain)
    assert own != pytest.approx(right)
    assert afterwards != pytest.approx(right) or servers.release not in ("0.5.18", "0.5.19")
    assert scores(servers.guarded, overridden, plain) == [pytest.approx(own), pytest.approx(right)]


def test_a_stored_response_belongs_to_its_tenant(servers):
    def create(server, headers, text, **fields):
        return post(f"{server.url}/v1/responses", body_for("/v1/responses", text) | fields, headers=headers)

    def get(server, headers, name="resp_1"):
        return requests.get(f"{server.url}/v1/responses/{name}", headers=headers)

    create(servers.stock, ASTER, "Aster's words", request_id="resp_1")
    assert get(servers.stock, BIRCH).ok

    server = servers.guarded
    asters = create(server, ASTER, "Aster's words", request_id="resp_1").json()
    assert (asters["id"], get(server, BIRCH).status_code, get(server, {}).status_code) == ("resp_1", 404, 404)
    assert "'resp_1'" in get(server, BIRCH).text
    assert create(server, BIRCH, "And then?", previous_response_id="resp_1").status in (400, 404)
    assert post(f"{server.url}/v1/responses/resp_1/cancel", {}, headers=BIRCH).status == 404
    birchs = create(server, BIRCH, "Birch says something else", request_id="resp_1").json()
    assert [get(server, headers).json()["output"] for headers in (ASTER, BIRCH)] == [asters["output"], birchs["output"]]

    chained = create(server, ASTER, "And then?", previous_response_id="resp_1", stream=True)
    last = chained.json()["response"]
    assert (last["previous_response_id"], "~" in chained.text.replace(last["output"][0]["content"][0]["text"], "")) == (
        "resp_1",
        False,
    )
    assert [get(server, headers, last["id"]).status_code for headers in (ASTER, BIRCH)] == [200, 404]

    unkept = create(server, ASTER | NO_RETENTION, "Keep nothing").json()
    assert get(server, ASTER, unkept["id"]).status_code == 404
    assert create(server, ASTER | NO_RETENTION, "Keep nothing", background=True).status == 400


def test_a_session_belongs_to_its_tenant(servers):
    def begin(server, headers, name):
        opened = post(f"{server.url}/open_session", {"capacity_of_str_len": 999, "session_id": name}, headers=headers)
        first = generate(server, new_prompt(session_params={"id": opened.json()}), headers)
        return new_prompt(5, session_params={"id": opened.json(), "rid": first.json()["meta_info"]["id"]})

    def length(reply):
        return reply.status == 200 and reply.json()["meta_info"]["prompt_tokens"]

    assert length(generate(servers.stock, begin(servers.stock, ASTER, "talk"), BIRCH)) == 51
    server = servers.guarded
    for name in ("talk", None):
        turn = begin(server, ASTER, name)
        assert turn["session_params"]["id"] == name or name is None
        stolen = generate(server, turn, BIRCH)
        assert (stolen.status, f"{turn['session_params']['id']} does not exist" in stolen.text) == (400, True)
        post(f"{server.url}/close_session", {"session_id": turn["session_params"]["id"]}, headers=BIRCH)
        assert length(generate(server, turn, ASTER)) == 51
    assert length(generate(server, begin(server, BIRCH, "talk"), BIRCH)) == 51
    for headers, name in ((BIRCH, "talk"), (ASTER, "talk"), (ASTER, turn["session_params"]["id"])):
        post(f"{server.url}/close_session", {"session_id": name}, headers=headers)


def survivors(server, callers, abort, rid="job-10"):
    """Each caller starts a long request under one id, and `abort` strikes once they all run."""

    def running():
        return sum(
            load["num_running_reqs"]
            for load in requests.get(f"{server.url}/v1/loads", headers=ADMIN | callers[0]).json()["loads"]
        )

    assert eventually(lambda: not running(), 20)
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(generate, server, greedy(prompt(5), 600, rid=rid), headers) for headers in callers]
        assert eventually(lambda: running() + sum(reply.done() for reply in replies) == len(callers), 20)
        abort()
        found = [reply.result() for reply in replies]
    assert all(reply.json()["meta_info"]["id"] == rid for reply in found if reply.status == 200 and rid)
    return [reply.status == 200 and len(reply.tokens) == 600 for reply in found]


def aborting(server, headers, **body):
    return lambda: post(f"{server.url}/abort_request", body, headers=headers)


def test_a_tenant_has_its_own_ids_and_aborts_only_its_own_requests(servers):
    assert survivors(servers.stock, [ASTER], aborting(servers.stock, BIRCH, rid="job-10")) == [False]
    server, callers = servers.guarded, [ASTER, BIRCH, {}]
    assert survivors(server, callers, aborting(server, BIRCH, rid="job-10")) == [True, False, True]
    assert survivors(server, callers, aborting(server, {}, abort_all=True), rid=None) == [True, True, False]
    stream = generate(server, new_prompt(rid="job-11", stream=True), ASTER)
    assert stream.text.count('"id":"job-11"') == stream.text.count("data: {") > 0
    batch = generate(server, greedy([prompt(5), prompt(6)], rid=["one", "two"]), ASTER)
    assert [item["meta_info"]["id"] for item in batch.json()] == ["one", "two"]


@pytest.mark.parametrize(
    ("headers", "fields"),
    [
        (ASTER | NO_RETENTION, {}),
        ({"x-request-id-tenant": "aster+no-retention"}, {}),
        ({}, {"cache_salt": "+no-retention"}),
    ],
    ids=["a header", "a name", "a salt"],
)
def test_nothing_of_a_request_without_retention_stays(servers, headers, fields):
    server, body = servers.guarded, greedy(PUBLIC + prompt(200, "unkept"), **fields)
    assert eventually(lambda: post(f"{server.url}/flush_cache", {}).status == 200, 20)
    cached(server, greedy(PUBLIC + prompt(1), 1), BIRCH)
    replies = [generate(server, body, headers) for _ in range(2)]
    assert [reply.tokens for reply in replies] == [generate(servers.stock, body).tokens] * 2
    assert [tenants.cached_in(reply.json()) for reply in replies] == [100, 100]
    assert eventually(lambda: not busy(server), 10)


@pytest.mark.full
@pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])
def test_the_admin_key_aborts_anybodys_request_through_any_tokenizer(release):
    with Cluster(release, fork=False) as cluster:
        flags = "--max-total-tokens 4096 --admin-api-key made-up-admin"
        keyed = cluster.worker("ordinary", f"{flags} --api-key made-up")
        several = cluster.worker("ordinary", "--max-total-tokens 4096 --tokenizer-worker-num 2")
        cluster.wait()
        callers = [bearer("made-up") | {"x-request-id-tenant": name} for name in ("aster", "birch")]
        for body in ({"rid": "job-10"}, {"abort_all": True}):
            assert survivors(keyed, callers, aborting(keyed, ADMIN, **body)) == [False, False]
            for _ in range(3):  # the abort reaches either tokenizer
                assert survivors(several, [ASTER, BIRCH], aborting(several, BIRCH, **body)) == [True, False]
