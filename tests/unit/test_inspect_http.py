"""The operator tools' request helper, against servers that misbehave."""

import gzip
import socket
import ssl
import subprocess
import threading
import time

import pytest

from sglang_guard.inspect import client
from sglang_guard.inspect.findings import BadInput, Stopped
from tests.unit.http_server import DRIPS, serving


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A server's TLS context, and the file that a client must trust."""
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key -out certificate"
    command += " -subj /CN=made-up -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "certificate", folder / "key")
    return context, str(folder / "certificate")


def request(*arguments, **options):
    return client.run(lambda http: http.request(*arguments, **options))


def times_out(url, body=None):
    began = time.monotonic()
    with pytest.raises(client.TimedOut, match=r"no whole reply in 0\.3 s"):
        request(url, 0.3, body)
    return time.monotonic() - began


def test_a_body_makes_a_post_and_any_status_is_a_reply():
    with serving(
        lambda request: request.reply(418, b"\xef\xbb\xbf" + request.body, X_Method=request.command)
    ) as server:
        posted = request(server.url, 5, {"a": "é"}, {"X-Tenant": "aster"})
        got = request(server.url, 5)
    assert (posted.status, posted.headers["x-method"], posted.json()) == (418, "POST", {"a": "é"})
    assert (got.headers["x-method"], got.text, got.json()) == ("GET", "", None)
    assert [server.seen[0][1][name] for name in ("X-Tenant", "Content-Type")] == ["aster", "application/json"]


@pytest.mark.parametrize("part", DRIPS)
def test_the_time_out_ends_a_reply_that_drips_and_hangs_up(part):
    with serving(DRIPS[part]) as server:
        assert times_out(server.url) < 3
        assert server.hung_up.wait(5)


def test_the_time_out_ends_a_drip_under_tls(certificate, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", certificate[1])
    with serving(DRIPS["headers"], certificate[0]) as server:
        assert times_out(server.url) < 3


@pytest.mark.parametrize(("scheme", "body"), [("http", None), ("https", None), ("http", "x" * 2**23)], ids=range(3))
def test_the_time_out_ends_a_request_that_the_server_never_reads(scheme, body):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        assert times_out(f"{scheme}://127.0.0.1:{deaf.getsockname()[1]}", body) < 3


def test_the_time_out_covers_the_look_up_of_the_name(monkeypatch):
    async def look_up(http):
        with pytest.raises(client.TimedOut):
            await http.request("http://localhost:1", 0.3)
        ended.set()

    ended, began = threading.Event(), time.monotonic()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: ended.wait(30) and [])
    client.run(look_up)
    assert time.monotonic() - began < 3


@pytest.mark.parametrize("status", [200, 302, 500])
@pytest.mark.parametrize(("pack", "encoding"), [(bytes, "identity"), (gzip.compress, "gzip")])
def test_the_size_limit_counts_unpacked_bytes(status, pack, encoding, monkeypatch):
    body = pack(b" " * (2**20 + 1))
    with serving(lambda request: request.reply(status, body, Content_Encoding=encoding, Location="/")) as server:
        monkeypatch.setattr(client, "MAX_BYTES", 2**20 + 1)
        assert len(request(server.url, 30).text) == 2**20 + 1
        monkeypatch.setattr(client, "MAX_BYTES", 2**20)
        with pytest.raises(client.NoReply, match="over 1 MiB"):
            request(server.url, 30)


@pytest.mark.parametrize(
    "act",
    [
        lambda request: request.connection.shutdown(socket.SHUT_RDWR),
        lambda request: request.wfile.write(b"SSH-2.0\r\n"),
        lambda request: request.reply(200, b"junk", Content_Encoding="gzip"),
    ],
)
def test_a_broken_reply_is_no_reply(act):
    with serving(act) as server, pytest.raises(client.NoReply, match="broken connection"):
        request(server.url, 30)


@pytest.mark.parametrize("value", ["hunter2\n", "hunter2\r\nX: y"])
def test_a_header_that_cannot_be_sent_is_not_repeated(value):
    with serving() as server, pytest.raises(client.NoReply) as error:
        request(server.url, 30, headers={"Authorization": value})
    assert ("hunter2" in str(error.value), server.seen) == (False, [])


@pytest.mark.parametrize("target", ["/elsewhere", "http://[::1"])
def test_a_redirect_is_returned_and_not_followed(target):
    with serving(lambda request: request.reply(307, Location=target)) as server:
        assert (request(server.url, 30).status, len(server.seen)) == (307, 1)


def test_a_client_keeps_its_connection_but_uses_no_proxy_netrc_or_cookie(monkeypatch, tmp_path):
    (netrc := tmp_path / "netrc").write_text("default login me password hunter2")

    def act(request):
        request.reply(200, str(request.client_address).encode(), Set_Cookie="tenant=aster")

    async def thrice(http):
        return {(await http.request(f"{server.url.replace('127.0.0.1', 'localhost')}/path", 30)).text for _ in range(3)}

    with serving(act) as server:
        for name, value in {"NETRC": str(netrc), "http_proxy": server.url, "no_proxy": "", "NO_PROXY": ""}.items():
            monkeypatch.setenv(name, value)
        assert len(client.run(thrice)) == 1
    path, headers, *_ = server.seen[-1]
    assert (path, headers["Authorization"], headers["Cookie"]) == ("/path", None, None)


def test_a_private_ca_is_trusted_only_when_it_is_named(certificate, monkeypatch, tmp_path):
    with serving(lambda request: request.reply(204), certificate[0]) as server:
        monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
        with pytest.raises(client.NoReply, match="TLS"):
            request(server.url, 30)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", certificate[1])
        assert request(server.url, 30).status == 204
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "missing"))
        with pytest.raises(BadInput, match="missing, which does not exist"):
            request(server.url, 30)


@pytest.mark.parametrize("status", [429, 503])
def test_a_server_that_sheds_load_is_waited_for_as_long_as_it_asks(status, monkeypatch):
    monkeypatch.setattr(client, "BACK_OFF_S", (0.01, 0.2))
    answers = iter([(status, "1"), (status, "soon"), (400, "0")])
    with serving(lambda request: request.reply((answer := next(answers))[0], Retry_After=answer[1])) as server:
        assert request(server.url, 30).status == 400
    first, second, third = (at for *_, at in server.seen)
    assert (second - first >= 1, third - second >= 0.2) == (True, True)


@pytest.mark.parametrize(
    ("wait", "tries"), [("0", 3), ("9" * 400, 1), ("Fri, 01 Jan 2100 00:00:00 GMT", 1)], ids=range(3)
)
def test_but_not_for_ever(wait, tries, monkeypatch):
    monkeypatch.setattr(client, "BACK_OFF_S", (0.01, 0.01))
    with serving(lambda request: request.reply(429, Retry_After=wait)) as server, pytest.raises(Stopped, match="429"):
        request(server.url, 30)
    assert len(server.seen) == tries


def test_a_503_that_asks_for_no_wait_is_a_reply():
    with serving(lambda request: request.reply(503)) as server:
        assert (request(server.url, 30).status, len(server.seen)) == (503, 1)
