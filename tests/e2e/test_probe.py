"""`sglang-guard probe` against real clusters behind the real router."""

import json
import random
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests

from sglang_guard.inspect.probe import prompts, replies
from tests.lab.probe_trials import KEYS, SETUPS, probe, serve


@pytest.fixture(autouse=True)
def seeded_prompts(request, monkeypatch):
    """A seed for each test, since those that share a cluster must not find each other's prompts cached."""
    monkeypatch.setattr(prompts, "_random", random.Random(request.node.name))


def results(report):
    return {finding["check"]: finding["result"] for finding in report["findings"]}


@contextmanager
def gateway(router, throttle=0, key=None):
    """A proxy that notes what it passes on. It answers the `throttle`th request with 429, and may swap the key."""
    passed, arrivals = [], []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            arrivals.append(time.monotonic())
            status, content = 429, b""
            if len(arrivals) != throttle:
                headers = {"Authorization": key or self.headers["Authorization"], "Content-Type": "application/json"}
                reply = requests.request(self.command, router.url + self.path, data=body, headers=headers, timeout=120)
                passed.append(reply)
                status, content = reply.status_code, reply.content
            self.send_response(status)
            self.send_header("Retry-After", "2")
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", passed, arrivals
        finally:
            server.shutdown()


def test_the_incident_is_found_without_quoting_an_answer(tmp_path):
    with serve(SETUPS["incident"]) as router, gateway(router) as (url, passed, _):
        report = probe(url, *KEYS, "--html", str(tmp_path / "report.html"))
    found = results(report)
    assert (report["exit_code"], found["ownership-repeat"], found["cache-count"]) == (1, "finding", "finding"), report
    written = json.dumps(report, ensure_ascii=False) + (tmp_path / "report.html").read_text()
    answers = [
        replies.parse(reply.status_code, reply.content, 0).text for reply in passed if b'"choices"' in reply.content
    ]
    # A random model also writes runs of one character, such as spaces, which any page may hold.
    assert len(long := [start for answer in answers if len(set(start := answer.strip()[:30])) > 6]) > 10
    assert [text for text in (*long, *KEYS[1::2]) if text in written] == []


class TestGuarded:
    @pytest.fixture(scope="class")
    @classmethod
    def router(cls):
        with serve(SETUPS["guarded"]) as router:
            yield router

    def test_it_passes(self, router):
        report = probe(router.url, *KEYS, "--limit", "505", "--timing-samples", "12")
        found = results(report)
        assert found.pop("cache-timing") in ("pass", "not run"), report
        assert (report["exit_code"], found.pop("ownership-recall"), *set(found.values())) == (0, "not run", "pass")
        assert report["findings"][0]["data"]["accepted_tokens"] == 505

    def test_a_429_is_waited_out_and_the_budget_is_kept(self, router):
        with gateway(router, throttle=3) as (url, passed, arrivals):
            report = probe(url, *KEYS, "--budget", "9000")
        assert arrivals[3] - arrivals[2] >= 2
        counted = sum(reply.json().get("usage", {}).get("total_tokens", 0) for reply in passed if reply.ok)
        assert 0 < counted <= report["run"]["tokens"] <= 9000
        found = results(report)
        assert (report["exit_code"], found["window-refusal"], found["ownership-repeat"]) == (3, "pass", "inconclusive")

    @pytest.mark.full
    def test_a_gateway_that_gives_every_tenant_one_key_is_found(self, router):
        with gateway(router, key="Bearer made-up-gateway") as (url, _, _):
            report = probe(url, *KEYS)
        assert (report["exit_code"], results(report)["cache-count"]) == (1, "finding"), report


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
