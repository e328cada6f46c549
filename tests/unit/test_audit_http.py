"""Where the key goes, and what odd replies do. tests/e2e/test_audit.py has the real workers and routers."""

import contextlib
import json
import socket
import threading
import time
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from sglang_guard import ports
from sglang_guard.inspect import audit, client, ready, smoke
from sglang_guard.inspect.endpoint import KEY_VARIABLE, ROUTER_KEY_VARIABLE
from sglang_guard.inspect.findings import BadInput, verdict
from sglang_guard.inspect.status import Status
from tests.unit.audit_logs import SETTINGS, protections

BEARER = "Bearer made-up-key"


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "made-up-key")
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


def helm_test(url):
    return client.run(lambda http: smoke.examine(http, smoke.parse([url])))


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


@pytest.mark.parametrize("variable", [KEY_VARIABLE, "API_KEY"])
def test_helm_tests_command_too_gives_it_only_on_request(serve, monkeypatch, capsys, variable):
    monkeypatch.delenv(KEY_VARIABLE)
    monkeypatch.setenv(variable, "made-up-key")
    worker = serve({}, 401)
    router = serve(listing(worker.url))
    assert (smoke.main([router.url]), router.keys, worker.keys) == (1, [BEARER], [None])
    assert "--send-key-to-workers" in capsys.readouterr().out
    smoke.main([router.url, "--send-key-to-workers"])
    assert worker.keys == [None, BEARER]


def test_no_worker_gets_the_routers_key(serve, run, monkeypatch):
    monkeypatch.setenv(ROUTER_KEY_VARIABLE, "made-up-router-key")
    named, listed = serve({}, 401), serve({}, 401)
    run(named.url, serve(listing(listed.url)).url, "--send-key-to-workers")
    assert named.keys == listed.keys == [BEARER]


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
    with pytest.raises(BadInput, match="one word of printable ASCII"):
        run(server.url, "--api-key-file", path)


@pytest.mark.parametrize(
    "routes",
    [
        {},
        listing(),
        listing("ftp://worker:1", "http://user:made-up-key@worker", None),
        {"/workers": [1], "/server_info": "text"},
        {"/server_info": {"disaggregation_mode": [], "api_key": "made-up-key"}, "/guard/status": {"settings": 1}},
    ],
)
def test_odd_replies_are_inconclusive(serve, run, routes):
    assert run(serve(routes).url)[0] == 3


def test_odd_arguments_leave_only_the_missing_guard_certain(serve, run):
    info = {"disaggregation_mode": "null", "page_size": "1", "internal_states": [3], "version": []}
    rows = {row["check"]: row["result"] for row in run(serve({"/server_info": info}).url)[1]["findings"]}
    assert [rows[check] for check in ("guard", "pool", "release")] == ["finding", "inconclusive", "inconclusive"]


def test_a_reply_has_a_limit(serve, run):
    assert "over 32 MiB" in run(serve({"/workers": "x" * 2**25}).url)[1]["findings"][0]["detail"]


def test_a_port_that_refuses_and_one_that_never_answers(run):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        assert "a failed or broken connection" in run(url)[1]["findings"][0]["detail"]
        port.listen()
        assert "no whole reply in 0.2 s" in run(url, "--timeout", 0.2)[1]["findings"][0]["detail"]


@pytest.fixture(params=[b"HTTP/1.1 200 OK\r\nX-Slow: ", b"HTTP/1.1 200 OK\r\n\r\n"], ids=["headers", "body"])
def trickling_port(request):
    """A server that sends a byte at a time until its client hangs up, for at most 20 s."""

    def trickle():
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(request.param)
            for _ in range(400):
                connection.sendall(b"x")
                time.sleep(0.05)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=trickle, daemon=True).start()
        yield listener.getsockname()[1]


@pytest.mark.parametrize("tool", ["audit", "ready", "smoke"])
def test_the_time_out_bounds_the_whole_request(trickling_port, tool, monkeypatch, capsys):
    monkeypatch.setenv("POD_IP", "127.0.0.1")
    monkeypatch.setattr(ready, "_TIMEOUT_S", 0.3)
    url, began = f"http://127.0.0.1:{trickling_port}", time.monotonic()
    main, argv, code = {
        "audit": (audit.main, [url, "--timeout", "0.3"], 3),
        "ready": (ready.main, [str(trickling_port)], 1),
        "smoke": (smoke.main, [url, "--timeout", "0.3"], 1),
    }[tool]
    assert (main(argv), time.monotonic() - began < 5) == (code, True)
    assert "no whole reply in 0.3 s" in " ".join("".join(capsys.readouterr()).split())


def status(role, layout="a", **states):
    """/guard/status with the digest on, and scrub on decode."""
    found = {"version": "0.2.0", "role": role, "settings": SETTINGS, "processes": [{"hooks": ["made up"]}]}
    found |= {f"{name}_tokens": 1000 for name in ("pool", "capacity", "context", "input_limit")}
    states = {"kv_digest": "active", "scrub": "active" if role == "decode" else "off", **states}
    return found | {"protections": protections(**states), "kv_layout": layout}


PAIRS = {
    "one layout": ([status("prefill"), status("decode")], "pass"),
    "two layouts": ([status("prefill", "b"), status("decode")], "finding"),
    "one prefill of two differs": ([status("prefill"), status("prefill", "b"), status("decode")], "finding"),
    "no usable digest": ([status("prefill", None, kv_digest="unavailable"), status("decode")], "finding"),
    "off on one side": ([status("prefill", None, kv_digest="off"), status("decode")], "finding"),
    "observing": ([status("prefill"), status("decode", receipt="observing")], "finding"),
}


@pytest.mark.parametrize(("statuses", "result"), PAIRS.values(), ids=PAIRS)
def test_audit_and_helm_test_pass_only_a_digest_that_both_legs_can_compare(serve, run, statuses, result):
    info = {"version": "1.0.1", "disaggregation_transfer_backend": "mooncake", "kv_canary": "none"}
    info |= dict.fromkeys(["allow_auto_truncate", "disable_radix_cache", "disaggregation_enable_kv_checksum"], False)
    info |= dict.fromkeys(["hicache_storage_backend", "enable_lmcache", "enable_flexkv"])
    info["disaggregation_decode_retraction_backup"] = "none"  # no digest sees a lost restore
    routes = [
        {"/server_info": {**info, "disaggregation_mode": each["role"]}, "/guard/status": each} for each in statuses
    ]
    urls = [serve(each).url for each in routes]
    assert run(*urls)[1]["result"] == result
    assert verdict([row for row in helm_test(serve(listing(*urls)).url) if row.check == "protections"]) == result


@pytest.mark.parametrize(
    ("prefill", "rows"),
    [
        ({"format": 2, "weights": "0a1b2c3d"}, {}),
        ({"format": 2, "weights": None}, {}),
        ({"format": 2, "weights": "ffffffff"}, {"weights": "ffffffff on"}),
        ({}, {"format": "1 on"}),
        ({"format": 3, "weights": "0a1b2c3d"}, {"format": "3 on"}),
    ],
    ids=["equal", "unknown weights", "other weights", "the first format", "a later format"],
)
def test_legs_that_would_refuse_each_other_are_found_before_any_traffic(serve, run, prefill, rows):
    statuses = status("prefill") | prefill, status("decode") | {"format": 2, "weights": "0a1b2c3d"}
    urls = [serve({"/server_info": {"disaggregation_mode": s["role"]}, "/guard/status": s}).url for s in statuses]
    findings = run(*urls)[1]["findings"]
    found = {row["check"]: row for row in findings if row["check"] in ("format", "weights")}
    assert found.keys() == rows.keys()
    for name, text in rows.items():
        assert (found[name]["result"], f"{text} {urls[0]};" in found[name]["detail"]) == ("finding", True)
    assert any("hold_pages is unavailable" in row["detail"] for row in findings) == ("format" in rows)
    by_helm_test = helm_test(serve(listing(*urls)).url)
    assert [row.check for row in by_helm_test if row.check in ("format", "weights")] == [*rows]


@pytest.mark.parametrize(
    ("decode", "rows"),
    [
        ({}, []),
        ({"tenant_fingerprints": ["ffffffff"]}, ["tenant files"]),
        ({"tenant_fingerprints": ["0a1b2c3d", "ffffffff"]}, ["tenant files"]),
        ({"tenant_fingerprints": ["none"]}, ["tenant files"]),
        ({"tenant_fingerprints": ["none"], "settings": SETTINGS}, []),
        ({"settings_problem": "scrub cannot change without a restart."}, ["settings"]),
    ],
    ids=["equal", "it lags", "one of its processes lags", "its list is empty", "it has no files", "a refused file"],
)
def test_a_worker_that_lags_behind_its_files_is_found(serve, run, decode, rows):
    files = {"settings": {**SETTINGS, "tenant_groups_file": "groups"}, "tenant_fingerprints": ["0a1b2c3d"]}
    statuses = status("prefill") | files, status("decode") | files | decode
    urls = [serve({"/server_info": {"disaggregation_mode": s["role"]}, "/guard/status": s}).url for s in statuses]
    checks = "settings", "tenant files"
    found = [row for row in run(*urls)[1]["findings"] if row["check"] in checks]
    assert [(row["check"], row["result"], urls[1] in row["detail"]) for row in found] == [
        (r, "finding", True) for r in rows
    ]
    assert [row.check for row in helm_test(serve(listing(*urls)).url) if row.check in checks] == rows


def sound_pair(serve, **fields):
    info = {"version": "1.0.1", "disaggregation_transfer_backend": "mooncake", "kv_canary": "log"}
    info |= dict.fromkeys(["allow_auto_truncate", "disable_radix_cache"], False)
    info |= dict.fromkeys(["hicache_storage_backend", "enable_lmcache", "enable_flexkv"])
    statuses = [status(role, tenants="active") | fields for role in ("prefill", "decode")]
    return [
        serve({"/server_info": {**info, "disaggregation_mode": s["role"]}, "/guard/status": s}).url for s in statuses
    ]


@pytest.mark.parametrize(
    ("source", "front_end", "remedy"),
    [
        ("auto", "http", "the header x-request-id-tenant for"),
        ("auto", "rust", "a cache_salt for"),
        ("authorization", "http", "x-request-id-tenant, with --guard-tenant-source auto"),
        ("header:x-request-id-org", "http", "the header x-request-id-org for"),
    ],
)
def test_one_tenant_fails_nothing_and_no_report_says_that_tenants_are_apart(
    serve, run, tmp_path, source, front_end, remedy
):
    urls = sound_pair(serve, settings={**SETTINGS, "tenant_source": source}, front_end=front_end, tenants_seen="one")
    code, report = run(*urls, "--require", "tenants", "--html", page := tmp_path / "report.html")
    rows = [row for row in report["findings"] if row["check"] in ("prefix cache", "require tenants")]
    rows += [asdict(row) for row in helm_test(serve(listing(*urls)).url) if row.check == "one tenant"]
    assert (code, [row["result"] for row in rows]) == (0, ["note"] * 4)
    assert all("nobody can be told apart" in row["detail"] and remedy in row["remedy"] for row in rows)
    assert ("Passed, for one tenant" in page.read_text(), "no leak that we know of" in page.read_text()) == (
        True,
        False,
    )


@pytest.mark.parametrize(("seen", "words"), [("several", "has seen several"), ("none", "Only traffic shows")])
def test_tenants_count_as_apart_once_several_have_been_seen(serve, run, seen, words):
    code, report = run(*sound_pair(serve, settings={**SETTINGS, "tenant_source": "auto"}, tenants_seen=seen))
    rows = [(row["result"], words in row["detail"]) for row in report["findings"] if row["check"] == "prefix cache"]
    assert (code, rows) == (0, [("pass", True)] * 2)


def test_a_status_without_protections_is_not_judged():
    assert Status.read({**status("decode"), "protections": {}}) is None


@pytest.mark.parametrize("front_end", ["http", "rust", "grpc", "dynamo"])
def test_no_advice_is_given_that_the_front_end_cannot_take(serve, run, front_end):
    own = status("ordinary", pool="observing", tenants="off", kv_digest="off") | {"capacity_tokens": 500}
    own |= {"front_end": front_end, "settings": {"pool": "warn", "tenant_source": "none"}, "server_args": {}}
    advice = " ".join(row["remedy"] for row in run(serve({"/guard/status": own}).url)[1]["findings"])
    found = [flag in advice for flag in ("--guard-pool clamp", "--guard-tenant-source", "--disable-radix-cache")]
    assert found == [front_end == "http", front_end != "grpc", front_end == "grpc"]


@pytest.mark.parametrize(("field", "check"), [("weights", "weights"), ("has_api_key", "keys")])
def test_workers_of_one_role_must_agree_too(serve, run, field, check):
    values = {"weights": ["0a1b2c3d", "ffffffff"], "has_api_key": [True, False]}[field]
    urls = [serve({"/guard/status": status("prefill") | {"server_args": {}, field: each}}).url for each in values]
    assert [row["result"] for row in run(*urls)[1]["findings"] if row["check"] == check] == ["finding"]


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


@pytest.fixture
def rust_worker(serve, monkeypatch):
    """A prefill with no /guard/status, and a second server where its status server belongs."""
    routes, beside = {}, {}
    worker, status_server = serve(routes), serve(beside)
    port, status_port = (int(each.url.rpartition(":")[2]) for each in (worker, status_server))
    monkeypatch.setattr(ports, "default_status_port", {port: status_port}.__getitem__)
    arguments = {"disaggregation_mode": "prefill", "port": port}
    routes["/server_info"] = {**arguments, "version": "1.0.1", "frontend": "rust"}
    own = {"front_end": "rust", "port": port, "sglang_version": "1.0.1", "server_args": arguments}
    beside["/guard/status"] = status("prefill") | own
    return SimpleNamespace(url=worker.url, info=routes["/server_info"], beside=beside, status_server=status_server)


def guard_row(report):
    [row] = [row for row in report["findings"] if row["check"] in ("guard", "access")]
    return row


def test_a_worker_is_found_through_its_status_server_and_counted_once(serve, run, rust_worker):
    grpc, status_url = rust_worker.url.replace("http", "grpc"), rust_worker.status_server.url
    routers = [serve(listing(url)).url for url in (rust_worker.url, grpc)]
    for targets in ([rust_worker.url], [grpc], [status_url], routers[:1], routers[1:], [status_url, routers[0]]):
        [worker] = run(*targets)[1]["workers"]
        assert (worker["guard_version"], worker["sglang_version"], worker["role"]) == ("0.2.0", "1.0.1", "prefill")
    assert worker["target"] == rust_worker.url


def test_a_status_server_gets_the_key_only_if_its_worker_does(serve, run, rust_worker):
    run(serve(listing(rust_worker.url)).url)
    run(rust_worker.url)
    assert rust_worker.status_server.keys == [None, BEARER]


@pytest.mark.parametrize("other", [{"port": 1}, {"server_args": {"disaggregation_mode": "decode"}}, None])
def test_a_rust_worker_without_a_status_of_its_own_is_neither_guarded_nor_unguarded(serve, run, rust_worker, other):
    own = rust_worker.beside.pop("/guard/status")
    rust_worker.beside.update({"/guard/status": own | other} if other else {})
    row = guard_row(run(rust_worker.url)[1])
    assert (row["result"], "--status-port" in row["remedy"]) == ("inconclusive", True)
    assert f"Port {rust_worker.status_server.url.rpartition(':')[2]} has" in row["detail"]
    moved = serve({"/guard/status": own}).url.rpartition(":")[2]
    assert run(rust_worker.url, "--status-port", moved)[1]["workers"][0]["front_end"] == "rust"


def test_no_other_port_is_asked_about_a_worker_with_the_python_front_end(run, rust_worker):
    del rust_worker.info["frontend"]
    assert (guard_row(run(rust_worker.url)[1])["result"], rust_worker.status_server.keys) == ("finding", [])


@pytest.mark.parametrize("port", ["0", "65536", "x"])
def test_a_bad_status_port(run, port, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("http://127.0.0.1:1", "--status-port", port)
    assert "from 1 to 65,535" in capsys.readouterr().err
