"""Tenants by credential behind sglang-router, with pages of 16, chunked prefill, lpm and a decode cache."""

import hashlib
import re
from types import SimpleNamespace

import pytest
import requests

from tests.e2e import tenants
from tests.e2e.checks import EVERY_RELEASE, PAGED, handoffs
from tests.e2e.tenants import LONGER, PUBLIC, SYSTEM, TEXT, bearer, body_for, cached
from tests.lab.cluster.client import Pair, busy, eventually, greedy, metric, post, prompt, together
from tests.lab.cluster.processes import STOCK, Cluster

ROUTES = ["/generate", "/v1/completions", "/v1/chat/completions"]


@pytest.fixture(scope="module", params=EVERY_RELEASE)
def fleet(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    digests = [hashlib.sha256(key).hexdigest() for key in (b"made-up-key-1", b"made-up-key-2")]
    (folder / "groups").write_text("".join(f"{digest} made-up-team\n" for digest in digests))
    flags = (
        f"{PAGED} {tenants.files(folder)} --guard-tenant-source authorization --guard-tenant-missing reject "
        f"--guard-tenant-groups-file {folder}/groups --log-requests --log-requests-level 2"
    )
    # Before 0.5.21, a re-bootstrap with a decode cache ends the scheduler, on stock too.
    decode_cache = (
        "" if request.param in ("0.5.18", "0.5.19", "0.5.20") else "--disaggregation-decode-enable-radix-cache"
    )
    with Cluster(request.param) as cluster:
        prefill = cluster.worker("prefill", f"{flags} --guard-pool clamp --schedule-policy lpm")
        decode = cluster.worker("decode", f"{flags} {decode_cache} --admin-api-key made-up")
        stock = cluster.worker("ordinary", f"{PAGED} --enable-cache-report", launcher=STOCK)
        router = cluster.router("sglang-router", prefill, decode)
        yield SimpleNamespace(router=router, prefill=prefill, decode=decode, stock=stock, pair=Pair(prefill, decode))


def legs(fleet, body, prefill_headers, decode_headers):
    """Past the router, which drops a salt and cannot give the legs different headers."""
    body = {**fleet.pair.room(), **body}
    sends = [(fleet.prefill, prefill_headers), (fleet.decode, decode_headers)]
    return together(lambda send: post(f"{send[0].url}/generate", body, headers=send[1]), sends)


def cached_on_prefill(fleet, body, headers):
    replies = legs(fleet, body, headers, headers)
    assert [reply.status for reply in replies] == [200, 200], replies
    return tenants.cached_in(replies[0].json())


@pytest.mark.parametrize("path", ROUTES)
def test_a_tenant_hits_as_on_stock_and_another_misses(fleet, path):
    # Not whole pages: of those, decode's cache would find one more than an ordinary server does.
    body, one, other = body_for(path, f"{path} is where the rain falls today. " * 9), bearer(), bearer()
    _, stocks_own, stocks_other = (cached(fleet.stock, body, headers, path) for headers in (one, one, other))
    assert stocks_other == stocks_own >= 64  # the fault
    assert [cached(fleet.router, body, headers, path) for headers in (one, one, other)] == [0, stocks_own, 0]


def test_a_batch_is_its_tenants(fleet):
    body, one = greedy([prompt(50, "first"), prompt(70, "second")]), bearer()
    assert [cached(fleet.router, body, headers) for headers in (one, one, bearer())] == [[0, 0], [48, 64], [0, 0]]


def test_grouped_credentials_are_one_tenant_and_its_name_is_no_credential(fleet):
    keys = ["made-up-key-1", "made-up-key-2", "made-up-team", "group made-up-team"]
    assert [cached(fleet.router, greedy(prompt(50, "team")), bearer(key)) for key in keys] == [0, 48, 0, 0]


def test_a_clients_salt_only_subdivides(fleet):
    callers = [("ab", "c"), ("ab", "c"), ("a", "bc"), ("abc", ""), ("ab", ""), ("ab", None), ("other", "c")]
    found = [cached_on_prefill(fleet, greedy(prompt(40), cache_salt=salt), bearer(key)) for key, salt in callers]
    assert found == [0, 32, 0, 0, 0, 32, 0]


def test_tenants_share_the_longest_whole_public_prefix_and_nothing_else(fleet):
    tenants.share_only_the_public_prefix(fleet.router, 16)
    for start, shared in [(LONGER, 160), (LONGER[:150], 96), (PUBLIC[:90], 0)]:
        body = greedy(start + prompt(40, "private"))
        cached(fleet.router, body, bearer())
        assert cached(fleet.router, body, bearer()) == shared
    keyed = greedy(PUBLIC + prompt(9), extra_key="made-up")
    assert [cached_on_prefill(fleet, keyed, bearer()) for _ in range(2)] == [0, 0]


def test_text_and_chat_prefixes_are_shared(fleet):
    question = "Which is the longest, and where does it begin? " * 4
    chat = body_for("/v1/chat/completions", question)
    chat["messages"].insert(0, SYSTEM)
    for path, body in [("/v1/completions", body_for("/v1/completions", TEXT + question)), (ROUTES[2], chat)]:
        cached(fleet.router, body, bearer(), path)
        assert cached(fleet.router, body, bearer(), path) == (64 if body is chat else 48)
    assert tenants.status(fleet.prefill)["public_prefix_tokens"] == [160, 96, 64, 48]
    assert metric(fleet.prefill.url, "sglang_guard_public_prefixes") == 4


def test_outputs_are_stocks_under_eviction(fleet):
    tenants.churn(fleet.router, fleet.stock, [fleet.prefill, fleet.decode])


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_without_a_tenant_is_a_400_that_opens_no_breaker(fleet, stream):
    for path in ROUTES * 4:
        reply = post(fleet.router.url + path, {**body_for(path, "rain"), "stream": stream})
        assert (reply.status, "bearer credential" in reply.text) == (400, True), reply
    assert cached(fleet.router, greedy(prompt(20)), bearer()) == 0
    assert metric(fleet.prefill.url, "sglang_guard_rejections_total", reason="no_tenant") > 0


def test_one_legs_refusal_ends_the_other(fleet):
    for headers in [(bearer(), {}), ({}, bearer())]:
        assert [reply.status for reply in legs(fleet, greedy(prompt(40)), *headers)] == [400, 400]
    assert eventually(lambda: not busy(fleet.prefill) and not busy(fleet.decode), 20)


def test_a_rebootstrap_stays_in_its_tenants_namespace(fleet):
    tenants.share_only_the_public_prefix(fleet.router, 16)
    one, ids, before = bearer(), PUBLIC + prompt(28, "again"), handoffs(fleet.decode, "verified")

    def step(what):
        if what == "ask":
            return post(f"{fleet.router.url}/generate", greedy(ids, 300), 120, one).tokens
        assert eventually(lambda: handoffs(fleet.decode, "verified") > before, 60)
        post(f"{fleet.decode.url}/pause_generation", {"mode": "retract"}, headers=bearer("made-up"))
        return post(f"{fleet.decode.url}/continue_generation", {}, headers=bearer("made-up")).status

    hits = metric(fleet.prefill.url, "sglang:cached_tokens_total")
    tokens, resumed = together(step, ["ask", "pause"])
    assert (len(tokens), resumed, handoffs(fleet.decode, "verified")) == (300, 200, before + 2)
    assert tokens[:8] == post(f"{fleet.stock.url}/generate", greedy(ids, 8)).tokens
    # The first hand-off can hit 96 public tokens at most. The second found more: the tenant's own.
    assert metric(fleet.prefill.url, "sglang:cached_tokens_total") - hits in (112, 128, 96 + 112, 96 + 128)

    # Prefill's request log shows the pass. It is of no use for another room or prompt.
    (seen,) = set(re.findall(r"guard-pass:[\w:-]+", fleet.prefill.log()))
    replayed, _ = legs(fleet, greedy(ids, cache_salt=seen), {}, bearer())
    assert tenants.cached_in(replayed.json()) == 0


def test_health_checks_need_no_tenant_and_nothing_shows_a_secret(fleet):
    for worker in (fleet.prefill, fleet.decode):
        assert requests.get(f"{worker.url}/health_generate").ok
        shown = [requests.get(worker.url + path).text for path in ("/guard/status", "/metrics", "/server_info")]
        shown += [worker.log(), *(str(process.environ()) for process in worker.family())]
        assert not re.search(f"{tenants.SECRET}|made-up-team|made-up-key|(?<!pass:)guard-t[0-9a-f]{{32}}", str(shown))


@pytest.mark.full
def test_a_storage_tier_that_ignores_the_salt_stops_the_server(tmp_path):
    flags = f"{tenants.files(tmp_path)} --guard-tenant-source authorization"
    with Cluster("0.5.19") as cluster:
        worker = cluster.launch("ordinary", f"{flags} --enable-hierarchical-cache --hicache-storage-backend file")
        assert worker.child.wait(200) == 1
    assert "on SGLang 0.5.19 with --hicache-storage-backend file" in worker.log().splitlines()[-1]
    assert "Load weight" not in worker.log()
