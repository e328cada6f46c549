"""`sglang-guard probe` against real clusters behind the real router."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import requests

from sglang_guard.inspect import client
from sglang_guard.inspect.findings import BadInput
from sglang_guard.inspect.probe import prompts, replies
from tests.lab.cluster.client import Pair, eventually, greedy, post, prompt
from tests.lab.cluster.processes import Cluster
from tests.lab.measure.probe_trials import KEYS, SETUPS, probe, serve
from tests.unit.http_server import serving

TENANT = "x-request-id-tenant"
TENANTS = ("--header", f"{TENANT}: made-up-aster", "--header", f"{TENANT}: made-up-birch")


@pytest.fixture(autouse=True)
def seeded_prompts(request, monkeypatch):
    """A seed for each test, since those that share a cluster must not find each other's prompts cached."""
    monkeypatch.setattr(prompts, "_random", random.Random(request.node.name))


def results(report):
    return {finding["check"]: finding["result"] for finding in report["findings"]}


def leak_start(report):
    return next(finding["data"] for finding in report["findings"] if finding["check"] == "leak-start")


@contextmanager
def gateway(router, throttle=0, tenant=None, max_bytes=2**20, cache_key=None):
    """A proxy whose `passed` lists the router's replies.

    It answers the `throttle`th request with 429, and a body over `max_bytes` with 413. It may name the tenant itself,
    and replay its answer to an earlier body with the same `cache_key`.
    """
    answers = {}

    def forward(request):
        if len(server.seen) == throttle:
            return request.reply(429, Retry_After=2)
        if len(request.body) > max_bytes:
            return request.reply(413)
        key = cache_key(request.body) if cache_key and request.body else object()
        if (reply := answers.get(key)) is None:
            headers = {name: request.headers[name] for name in ("Authorization", "Content-Type", TENANT)}
            headers[TENANT] = tenant or headers[TENANT]
            url = router.url + request.path
            reply = requests.request(request.command, url, data=request.body, headers=headers, timeout=120)
            server.passed.append(reply)
            answers[key] = reply if reply.ok else None
        wait = {"Retry_After": reply.headers["Retry-After"]} if "Retry-After" in reply.headers else {}
        return request.reply(reply.status_code, reply.content, **wait)

    with serving(forward) as server:
        server.passed = []
        yield server


class TestTheIncident:
    """Prefill cannot hold a prompt of 506 tokens or more, and decode answers it from other requests' pages."""

    @pytest.fixture(scope="class")
    @classmethod
    def router(cls):
        with serve(SETUPS["incident"]) as router:
            yield router

    def test_it_is_found_through_an_answer_cache_without_quoting_an_answer(self, router, tmp_path):
        budget = ("--budget", "76000")  # enough for the first half of the search for the leak's start
        with gateway(router, cache_key=lambda body: body) as front:
            report = probe(front.url, *KEYS, *budget, "--html", str(tmp_path / "report.html"))
        found = results(report)
        assert (report["exit_code"], found["ownership-repeat"], found["cache-count"]) == (1, *["finding"] * 2), report
        assert leak_start(report)["cap_tokens"] < 506 <= leak_start(report)["shortest_leak_tokens"] < 600
        assert report["run"]["tokens"] <= 76000
        written = json.dumps(report, ensure_ascii=False) + (tmp_path / "report.html").read_text()
        bodies = [reply.content.decode() for reply in front.passed if b'"choices"' in reply.content]
        answers = [replies.parse(200, body, 0).text for body in bodies]
        # A random model also writes runs of one character, such as spaces, which any page may hold.
        assert len(long := [start for answer in answers if len(set(start := answer.strip()[:30])) > 6]) > 10
        assert [text for text in (*long, *KEYS[1::2]) if text in written] == []

    @pytest.mark.full
    def test_the_advised_cap_is_where_the_leak_starts(self, router):
        assert leak_start(probe(router.url)) == {"shortest_leak_tokens": 506, "cap_tokens": 505}

    @pytest.mark.full
    def test_it_does_not_pass_behind_a_body_limit(self, router):
        with gateway(router, max_bytes=2400) as front:
            report = probe(front.url)
        found = results(report)
        assert (report["exit_code"], found["window-refusal"], found["ownership-repeat"]) == (3, "inconclusive", "pass")

    @pytest.mark.full
    def test_it_does_not_pass_behind_a_cache_that_looks_only_at_the_messages(self, router):
        with gateway(router, cache_key=lambda body: str(json.loads(body)["messages"])) as front:
            report = probe(front.url)
        assert results(report)["ownership-repeat"] == "inconclusive", report


@pytest.mark.full
class TestGuardedWithTenantsNamedByAHeader:
    @pytest.fixture(scope="class")
    @classmethod
    def router(cls):
        flags = SETUPS["guarded"].flags.replace("authorization", f"header:{TENANT}") + " --guard-tenant-missing reject"
        with serve(SETUPS["guarded"]._replace(flags=flags)) as router:
            yield router

    def test_it_passes(self, router):
        report = probe(router.url, *TENANTS, "--limit", "505", "--timing-samples", "12")
        found = results(report)
        assert found.pop("cache-timing") in ("pass", "not run"), report
        assert (report["exit_code"], found.pop("ownership-recall"), *set(found.values())) == (0, "not run", "pass")
        assert report["findings"][0]["data"]["accepted_tokens"] == 505

    def test_a_missing_header_is_named_as_the_cause(self, router):
        with pytest.raises(BadInput, match="check --api-key and --header"):
            probe(router.url, *KEYS)

    def test_a_429_is_waited_out_and_the_budget_is_kept(self, router):
        with gateway(router, throttle=3) as front:
            report = probe(front.url, *TENANTS, "--budget", "9000")
        assert front.seen[3][-1] - front.seen[2][-1] >= 2
        counted = sum(reply.json().get("usage", {}).get("total_tokens", 0) for reply in front.passed if reply.ok)
        assert 0 < counted <= report["run"]["tokens"] <= 9000
        found = results(report)
        assert (report["exit_code"], found["window-refusal"], found["ownership-repeat"]) == (3, "pass", "inconclusive")

    def test_a_body_limit_is_not_blamed_on_the_pool(self, router):
        with gateway(router, max_bytes=2400) as front:
            report = probe(front.url, *TENANTS[:2], "--limit", "505")
        assert (report["exit_code"], results(report)["window-limit"]) == (3, "inconclusive"), report

    def test_a_gateway_that_makes_everyone_one_tenant_is_found(self, router):
        with gateway(router, tenant="made-up-gateway") as front:
            report = probe(front.url, *TENANTS)
        assert (report["exit_code"], results(report)["cache-count"]) == (1, "finding"), report


@pytest.mark.full
def test_a_router_that_sheds_load_is_waited_for_and_no_pool_is_blamed(monkeypatch, capsys):
    monkeypatch.setattr(client, "BACK_OFF_S", (0.1, 0.1))
    shedding = "--worker-overload-shed --worker-overload-token-usage 0.1 --load-monitor-interval 1"
    with Cluster("1.0.1") as cluster, ThreadPoolExecutor() as pool:
        pair = Pair(*(cluster.worker(role, "--guard-pool clamp") for role in ("prefill", "decode")))
        router = cluster.router("smg", pair.prefill, pair.decode, flags=shedding)

        def overload_at_the_first_long_prompt(body):
            if len(body) > 1500 and not waiting:  # decode reserves pages for a request whose other leg never comes
                waiting.append(pool.submit(post, f"{pair.decode.url}/generate", greedy(prompt(450), **pair.room()), 15))
                assert eventually(lambda: post(f"{router.url}/generate", greedy([7], model="lab")).status == 503, 10)
            return object()

        waiting = []
        with gateway(router, cache_key=overload_at_the_first_long_prompt) as front:
            report = probe(front.url, "--limit", "505")
    assert (report["exit_code"], results(report)["window-limit"]) == (3, "inconclusive"), report
    assert ("HTTP 503: waiting 1 s" in capsys.readouterr().err, "Enlarge" in str(report)) == (True, False)


@pytest.mark.full
def test_truncation_is_found():
    with serve(SETUPS["truncating"]) as router:
        report = probe(router.url)
    found = results(report)
    assert (report["exit_code"], found["window-refusal"], found["ownership-repeat"]) == (1, "finding", "finding"), (
        report
    )


@pytest.mark.full
def test_a_hang_is_found_and_the_service_is_spared():
    with serve(SETUPS["truncating"]._replace(flags="")) as router:
        report = probe(router.url, "--timeout", "10")
    found = results(report)
    assert (found["window-refusal"], found["ownership-repeat"]) == ("finding", "pass"), report
    assert "no whole reply" in report["findings"][1]["detail"]


@pytest.mark.full
@pytest.mark.parametrize("name", ["incident", "guarded"])
def test_a_model_that_can_recall(name):
    with serve(SETUPS[name], "smollm") as router:
        report = probe(router.url, *KEYS)
    expected = SETUPS[name].expected
    assert (report["result"], results(report)["cache-timing"]) == (expected, expected), report
    recall = next(finding["data"] for finding in report["findings"] if finding["check"] == "ownership-recall")
    assert (recall["long_failed"] == recall["trials"]) == (name == "incident"), report
    assert recall["short_failed"] < recall["trials"]
