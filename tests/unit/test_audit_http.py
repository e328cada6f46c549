"""Where the key goes, and what odd replies do. tests/e2e/test_audit.py has the real workers and routers."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from sglang_guard.inspect import audit
from sglang_guard.inspect.audit import live
from sglang_guard.inspect.findings import BadInput

BEARER = "Bearer made-up-key"


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setenv(live.KEY_VARIABLE, "made-up-key")
    servers = []

    def serve(routes, otherwise=404, location=""):
        keys = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                keys.append(self.headers["Authorization"])
                self.send_response(200 if self.path in routes else otherwise)
                self.send_header("Location", location)
                self.end_headers()
                self.wfile.write(json.dumps(routes.get(self.path)).encode())

            def log_message(self, *_):
                pass

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        return SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", keys=keys)

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def run(capsys):
    def run(*argv):
        code = audit.main([*map(str, argv), "--json"])
        out = capsys.readouterr().out
        assert "made-up-key" not in out
        return code, json.loads(out)

    return run


def listing(*urls):
    return {"/workers": {"workers": [{"url": url} for url in urls]}}


def test_a_listed_worker_gets_the_key_only_on_request(serve, run, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login user password made-up")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    worker = serve({}, 401)
    router = serve(listing(f"{worker.url}@0", f"{worker.url}@1"))
    code, report = run(f"{router.url}/v1/")
    assert (code, router.keys, worker.keys) == (3, [BEARER], [None])
    assert "--send-key-to-workers" in report["findings"][-1]["remedy"]
    for more in ("--send-key-to-workers", worker.url):
        worker.keys.clear()
        run(router.url, more)
        assert worker.keys == [BEARER]


def test_neither_a_redirect_nor_a_proxy_gets_the_key(serve, run, monkeypatch):
    other = serve({})
    monkeypatch.setenv("http_proxy", other.url)
    monkeypatch.setenv("no_proxy", "")
    code, report = run(serve({}, 307, other.url).url)
    assert (code, other.keys) == (3, [])
    assert "redirects" in report["findings"][0]["detail"]


def test_a_key_file(serve, run, tmp_path):
    server, path = serve({}, 401), tmp_path / "key"
    path.write_text("another-key\r\n", "utf-16")
    run(server.url, "--api-key-file", path)
    assert server.keys == ["Bearer another-key"]
    path.write_text("one\ntwo\n")
    with pytest.raises(BadInput, match=r"one key of printable ASCII, and nothing else$"):
        run(server.url, "--api-key-file", path)


@pytest.mark.parametrize(
    "routes",
    [
        {},
        listing(),
        listing("grpc://worker:1", "http://user:made-up-key@worker", None),
        {"/workers": [1], "/server_info": "text"},
        {"/server_info": {"disaggregation_mode": "null", "page_size": "1", "internal_states": [3], "version": []}},
        {"/server_info": {"disaggregation_mode": [], "api_key": "made-up-key"}, "/guard/status": {"settings": 1}},
    ],
)
def test_odd_replies_are_inconclusive(serve, run, routes):
    assert run(serve(routes).url)[0] == 3


def test_a_reply_has_a_limit(serve, run, monkeypatch):
    monkeypatch.setattr(live, "MAX_REPLY_BYTES", 1000)
    assert "larger than the limit" in run(serve({"/workers": "x" * 9000}).url)[1]["findings"][0]["detail"]


def test_a_port_that_refuses_and_one_that_never_answers(run):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        assert run(url)[1]["findings"][0]["detail"] == "The connection failed."
        port.listen()
        assert run(url, "--timeout", 0.2)[1]["findings"][0]["detail"] == "No answer to /workers in 0.2 s."


@pytest.mark.parametrize(
    ("info", "pool", "limit"),
    [
        ({"max_total_num_tokens": 2048, "max_req_input_len": 1018, "ranks": [2048, 900]}, 900, 893),
        ({"max_total_num_tokens": 200, "max_req_input_len": 794, "ranks": [200], "dcp_size": 4}, 800, 793),
        ({"max_total_num_tokens": 2048, "max_req_input_len": 594, "ranks": [2048]}, 600, 593),
    ],
    ids=["a smaller second rank", "ranks that share a request", "a pool that is smaller than reported"],
)
def test_shapes_that_the_lab_cannot_start(serve, run, info, pool, limit):
    states = [{"memory_usage": {"token_capacity": tokens}} for tokens in info["ranks"]]
    routes = {
        "/server_info": {**info, "version": "0.5.19", "disaggregation_mode": "prefill", "internal_states": states},
        "/v1/models": {"data": [{"max_model_len": 1024}]},
    }
    [worker] = run(serve(routes).url)[1]["workers"]
    assert (worker["pool_tokens"], worker["input_limit_tokens"]) == (pool, limit)
