"""The probe against servers that misbehave. None of them has a model."""

import json
import socket
import subprocess
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_guard.inspect import client
from sglang_guard.inspect.findings import BadInput, Stopped
from sglang_guard.inspect.probe import CHECKS, main, options, replies
from sglang_guard.inspect.probe.identities import VARIABLES
from sglang_guard.inspect.probe.prompts import Prompt
from sglang_guard.inspect.probe.service import Service
from tests.unit.http_server import DRIPS, serving


@pytest.fixture
def server(monkeypatch):
    for name in (*VARIABLES, "REQUESTS_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    with serving() as server:
        yield server


def send(server, times=1, *flags):
    """The last reply. The identities take turns."""

    async def work(http):
        service = Service(options.parse([server.url, *map(str, flags)], {}))
        service.http = http
        return [await service.send(Prompt.of(1), 1, turn) for turn in range(times)][-1]

    return client.run(work)


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_no_redirect_is_followed(server, status):
    server.act = lambda request: request.reply(status, Location=f"{server.url}/elsewhere")
    with pytest.raises(BadInput, match=f"redirects .HTTP {status}"):
        main([server.url])
    assert [path for path, *_ in server.seen] == ["/v1/models"]


def test_each_identity_sends_its_own_headers_and_no_cookie(server):
    server.act = lambda request: request.reply(400, Set_Cookie="tenant=aster")
    send(server, 3, "--header", "X-Tenant: aster", "--header", "X-Tenant: birch")
    sent = [(headers["X-Tenant"], headers["Cookie"]) for _, headers, *_ in server.seen]
    assert sent == [("aster", None), ("birch", None), ("aster", None)]


def test_a_service_that_misses_a_header_is_not_blamed_on_the_model(server):
    server.act = lambda request: request.reply(400, b"A request needs exactly one x-request-id-tenant header.")
    with pytest.raises(BadInput, match="check --api-key and --header"):
        main([server.url])


def test_a_missing_ca_bundle_is_bad_input(monkeypatch, tmp_path):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "missing"))
    with pytest.raises(BadInput, match="does not exist"):
        main(["https://127.0.0.1:1"])


@pytest.mark.parametrize("status", [429, 503])
def test_a_service_that_sheds_load_is_waited_for_and_its_pool_is_not_blamed(server, monkeypatch, capsys, status):
    def act(request):
        if len(request.body) > 1500:
            return request.reply(status, Retry_After="0")
        usage = {"prompt_tokens": len(request.body.split())}
        return request.reply(200, json.dumps({"choices": [{}], "usage": usage}).encode())

    monkeypatch.setattr(client, "BACK_OFF_S", (0.01, 0.01))
    server.act = act
    assert main([server.url, "--limit", "4096", "--json"]) == 3
    out, err = capsys.readouterr()
    assert (f"keeps answering HTTP {status}" in out, "Enlarge" in out, "waiting" in err) == (True, False, True)


def test_nothing_is_sent_beyond_the_budget_or_after_three_faults(server):
    server.act = lambda request: request.reply(400)
    with pytest.raises(Stopped, match="of 1,000 are spent"):
        send(server, 9, "--budget", 1000)
    assert len(server.seen) == 4  # of 203 tokens each, by the first guess
    server.act = lambda request: request.reply(500)
    with pytest.raises(Stopped, match="spare the service"):
        send(server, 9)
    assert len(server.seen) == 4 + 3


@pytest.mark.parametrize("part", ["headers", "body with a length"])
def test_a_server_that_drips_ends_the_run_on_time(server, capsys, part):
    server.act, began = DRIPS[part], time.monotonic()
    assert main([server.url, "--timeout", "1"]) == 3
    assert time.monotonic() - began < 5
    assert "no whole reply in 1 s" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("act", "timeout", "fault"),
    [
        (lambda request: request.rfile.read(1), 1, "no whole reply in 1 s"),
        (DRIPS["chunks"], 1, "no whole reply in 1 s"),
        (lambda request: request.connection.shutdown(socket.SHUT_RDWR), 60, "broken connection"),
        (lambda request: request.reply(200, b" " * (client.MAX_BYTES + 1)), 60, "over 32 MiB"),
        (lambda request: request.reply(200, b"[" * 100000), 60, "no chat completion"),
        (lambda request: request.reply(200, b'{"error": {"message": "too long"}}'), 60, "an error inside"),
    ],
)
def test_a_malformed_reply_is_a_fault(server, act, timeout, fault):
    server.act = act
    assert fault in send(server, 1, "--timeout", timeout).fault


def test_a_service_that_is_down_passes_nothing(capsys):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert main([f"http://127.0.0.1:{deaf.getsockname()[1]}", "--json"]) == 3
    out, err = capsys.readouterr()
    results = {finding["check"]: finding["result"] for finding in json.loads(out)["findings"]}
    assert results == dict.fromkeys(("service", *CHECKS), "inconclusive")
    assert "Budget: 5,000,000 tokens" in err.splitlines()[0]


def test_each_dialect_is_tried_before_the_request_is_called_bad(server):
    server.act = lambda request: request.reply(400)
    with pytest.raises(BadInput, match=r"HTTP 400\. Check --model"):
        main([server.url])
    assert [set(json.loads(body)) - {"model", "messages"} for _, _, body, _ in server.seen[1:]] == [
        {"max_tokens", "temperature", "logprobs"},
        {"max_tokens", "temperature"},
        {"max_completion_tokens", "temperature"},
        {"max_completion_tokens"},
    ]


def test_among_several_models_the_operator_chooses(server):
    server.act = lambda request: request.reply(200, b'{"data": [{"id": "aster"}, {"id": "birch"}, {"id": []}, 7]}')
    with pytest.raises(BadInput, match="2 models, such as aster, birch; choose one with --model"):
        main([server.url])


@pytest.mark.parametrize("show", [[], ["--show-text"]])
def test_the_services_words_appear_only_on_request_as_text_and_without_the_key(server, capsys, tmp_path, show):
    body = json.dumps({"data": [{"id": "<i>\x1b[2J"}]}).encode()
    server.act = lambda request: (
        request.reply(200, body)
        if request.command == "GET"
        else request.reply(500, b"<script>\x1b[2J tulip hunter2 hunter3")
    )
    credentials = ("--api-key", "hunter2", "--header", "X-Token: Basic hunter3")
    assert main([server.url, *credentials, "--html", str(tmp_path / "report.html"), *show]) == 3
    page = (tmp_path / "report.html").read_text()
    for output in (page, "".join(capsys.readouterr())):
        assert ("tulip" in output, "hunter" in output, "\x1b" in output) == (bool(show), False, False)
    assert ("<script" in page, "<i>" in page, "&lt;i&gt;" in page) == (False, False, True)


def test_a_stream_is_read_like_a_whole_reply():
    def event(**fields):
        return f"data: {json.dumps(fields)}\r\n\r\n"

    usage = {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 4}}
    logprobs = {"content": [{"logprob": -0.5}]}
    whole = json.dumps({"choices": [{"message": {"content": "ab"}, "logprobs": logprobs}], "usage": usage})
    first = event(choices=[{"delta": {"content": "a"}, "logprobs": logprobs}])
    stream = ": hello\n\n" + first + event(choices=[{"delta": {"content": "b"}}]) + event(choices=[], usage=usage)
    expected = replies.Reply(200, 1.0, "", "ab", (-0.5,), 9, 4)
    assert replies.parse(200, whole, 1.0) == replies.parse(200, stream + "data: [DONE]\n\n", 1.0) == expected
    assert "error inside" in replies.parse(200, first + event(error={"code": 400}), 1.0).fault
    assert "no chat completion" in replies.parse(200, first + "data: {'error': 1}", 1.0).fault


NAMES = st.sampled_from(["message", "delta", "content", "logprobs", "logprob", "prompt_tokens", "cached_tokens"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60)
@given(JUNK, JUNK)
def test_any_json_is_an_answer_or_a_fault(choice, usage):
    reply = replies.parse(200, json.dumps({"choices": [choice], "usage": usage}), 0.0)
    assert reply.answered == (isinstance(choice, dict) and not reply.fault)
    assert reply.prompt_tokens is None or reply.prompt_tokens > 0


def test_the_probe_starts_without_the_heavy_libraries():
    code = "import sys, sglang_guard.inspect.probe; print(*{'torch', 'sglang', 'scipy', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
