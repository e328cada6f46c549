"""One server without PD, from an installed package, beside a stock one."""

import re
import signal
import subprocess
from types import SimpleNamespace

import pytest
import requests

from tests.lab import home
from tests.lab.cluster.client import Pair, greedy, metric, post, prompt
from tests.lab.cluster.processes import STOCK, Cluster
from tests.lab.faults.injected import Fault

KEY = {"Authorization": "Bearer made-up-key"}
LONG_TEXT = "rain " * 700
CHAT = {"model": "lab", "max_tokens": 2}


def uv(*arguments):
    return subprocess.run([home.UV, *arguments], check=True, capture_output=True, text=True).stderr


def install(source, folder):
    """Into folder/site. Returns what the same command would change in SGLang's environment."""
    package = f"git+file://{home.CHECKOUT}"
    if source == "wheel":
        uv("build", "--wheel", "--python", home.PYTHON, "--out-dir", folder, home.CHECKOUT)
        (package,) = folder.glob("*.whl")
    uv("pip", "install", "--python", home.PYTHON, "--no-deps", "--target", folder / "site", package)
    return uv("pip", "install", "--python", home.PYTHON, "--dry-run", package)


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_guards_a_pair(source, tmp_path):
    install(source, tmp_path)
    launcher = [str(tmp_path / "site/bin/sglang-guard"), "serve"]
    with Cluster("1.0.1", fork=False) as cluster:
        options = {"launcher": launcher, "path": [tmp_path / "site"]}
        pair = Pair(*(cluster.worker(role, "--guard-pool clamp", **options) for role in ("prefill", "decode")))
        cluster.wait()
        bodies = [greedy(prompt(100)), greedy(prompt(700)), greedy(prompt(100, first=Fault.LOSE_KV))]
        assert [pair.ask(body).status for body in bodies] == [200, 400, 500]
    assert (tmp_path / "site/sglang_guard/engine/copies/__pycache__").exists()  # this copy is the one that ran


@pytest.fixture(
    scope="module", params=[("0.5.19", "wheel"), pytest.param(("1.0.1", "git"), marks=pytest.mark.full)], ids=str
)
def servers(request, tmp_path_factory):
    release, source = request.param
    changes = install(source, folder := tmp_path_factory.mktemp("installed"))
    (folder / "sglang.yaml").write_text("api-key: made-up-key\n")
    (folder / "guard.yaml").write_text("pool: warn\n")
    with Cluster(release, fork=False) as cluster:
        flags = f"--config {folder}/sglang.yaml --abort-on-priority-when-disabled"
        stock = cluster.worker("ordinary", flags, launcher=STOCK)
        guarded = cluster.worker(
            "ordinary",
            f"{flags} --guard-config {folder}/guard.yaml",
            launcher=[str(folder / "site/bin/sglang-guard"), "serve", str(home.model_folder("llama"))],
            path=[folder / "site"],
        )
        cluster.wait()
        yield SimpleNamespace(stock=stock, guarded=guarded, site=folder / "site", changes=changes, release=release)


def test_installing_changes_no_other_package(servers):
    assert set(re.findall(r"^ [-+] ([\w-]+)", servers.changes, re.M)) == {"sglang-guard"}
    assert (servers.site / "sglang_guard.pth").exists()
    assert (servers.site / "sglang_guard/engine/__pycache__").exists()  # this copy is the one that runs


def test_answers_are_stocks(servers):
    for body in (greedy(prompt(1)), greedy(prompt(300), stream=True)):
        ours, theirs = (
            post(f"{server.url}/generate", body, headers=KEY) for server in (servers.guarded, servers.stock)
        )
        assert ours.tokens == theirs.tokens


def test_warn_advertises_the_context_and_says_so(servers):
    assert requests.get(f"{servers.guarded.url}/v1/models", headers=KEY).json()["data"][0]["max_model_len"] == 1024
    assert "smaller than its context" in servers.guarded.log()
    assert metric(servers.guarded.url, "sglang_guard_pool_tokens") == 512


def test_status_is_behind_the_api_key_and_holds_no_secret(servers):
    assert requests.get(f"{servers.guarded.url}/guard/status").status_code == 401
    status = requests.get(f"{servers.guarded.url}/guard/status", headers=KEY)
    assert (status.json()["role"], status.json()["settings"]["pool"]) == ("ordinary", "warn")
    assert not re.search("made-up-key|[0-9a-f]{32}", status.text)


def route(name, text):
    messages = [{"role": "user", "content": text}]
    return {
        "/generate": {"text": text, "sampling_params": {"max_new_tokens": 2}},
        "/v1/completions": {**CHAT, "prompt": text},
        "/v1/chat/completions": {**CHAT, "messages": messages},
        "/v1/messages": {**CHAT, "messages": messages},
        "/v1/responses": {"model": "lab", "input": text, "max_output_tokens": 16},
    }[name]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "path", ["/generate", "/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"]
)
def test_each_route_serves_what_fits_and_refuses_the_rest_in_stocks_words(servers, path, stream):
    def ask(server, text, stream=stream):
        return post(server.url + path, {**route(path, text), "stream": stream}, headers=KEY)

    assert ask(servers.guarded, "rain").status == 200
    refusal, stocks = ask(servers.guarded, LONG_TEXT), ask(servers.stock, LONG_TEXT, stream=False)
    assert refusal.status == 400
    assert re.search(r"Input length \(.*auto-truncate\.", stocks.text)[0] in refusal.text


def test_stock_opens_a_stream_and_then_refuses(servers):
    body = greedy(prompt(700), stream=True)
    assert post(f"{servers.stock.url}/generate", body, headers=KEY).status == 200
    assert post(f"{servers.guarded.url}/generate", body, headers=KEY).status == 400


def test_a_refusal_that_a_tenant_can_repeat_is_no_503(servers):
    body = greedy(prompt(9), priority=1)
    replies = [post(f"{server.url}/generate", body, headers=KEY) for server in (servers.stock, servers.guarded)]
    assert [(reply.status, "priority" in reply.text) for reply in replies] == [(503, True), (400, True)]


def test_sigterm_ends_it_as_it_ends_stock(servers):
    families = servers.guarded.family()
    for server in (servers.stock, servers.guarded):
        server.child.send_signal(signal.SIGTERM)
    assert servers.guarded.child.wait(60) == servers.stock.child.wait(60)
    assert not [process for process in families[1:] if "sglang::" in name_if_alive(process)]


def name_if_alive(process):
    return " ".join(process.cmdline()) if process.is_running() and process.status() != "zombie" else ""
