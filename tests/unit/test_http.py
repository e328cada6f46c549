import requests

from sglang_guard import http

URL = "http://worker.invalid/guard/status"


def test_a_session_takes_no_proxy_and_no_credential_from_the_environment(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine worker.invalid login made password up\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", "http://proxy.invalid")

    def would_use(session):
        headers = session.prepare_request(requests.Request("GET", URL)).headers
        proxies = session.merge_environment_settings(URL, {}, None, None, None)["proxies"]
        return "Authorization" in headers, "http" in proxies

    assert would_use(requests.Session()) == (True, True)
    assert would_use(http.session()) == (False, False)
