"""Servers that must not start, and the command line."""

import re
import signal
import socket
import subprocess
import time

import psutil
import pytest

from tests.e2e.tenants import files
from tests.lab import home
from tests.lab.cluster import dynamo
from tests.lab.cluster.client import together
from tests.lab.cluster.processes import GUARD, STOCK, Cluster

PLUGIN = {"launcher": STOCK, "env": {"SGLANG_GUARD_ENABLE": "1"}}


def command(launcher, *arguments, release="0.5.19", **variables):
    env = home.environment(release) | variables
    return subprocess.run([home.PYTHON, *launcher, *arguments], env=env, capture_output=True, text=True, timeout=120)


def last_words(worker):
    """The guard's message, which must end the log of a server that left nothing running."""
    assert worker.child.wait(200) == 1, worker.log()[-3000:]
    message = worker.log().rpartition("sglang-guard:")[2]
    message = re.split(r"Exception in thread .*\(monitor\)", message)[0]  # SGLang's own, if it wakes during the exit
    assert len(message.splitlines()) < 10
    assert "fired up" not in worker.log()
    return message


@pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])
def test_a_short_pool_stops_the_server_with_the_fix(release):
    limit = 505 if release == "0.5.19" else 506
    with Cluster(release) as cluster:
        prefill = cluster.launch("prefill")
        # This pool is larger than the context. What it can admit is not.
        decode = cluster.launch("decode", "--max-total-tokens 1056 --page-size 16 --num-reserved-decode-tokens 40")
        on_prefill, on_decode = last_words(prefill), last_words(decode)
    for part in (
        "pool:     512",
        "context:  1024",
        f"prompts of {limit + 1} to 1024",
        "--context-length 512",
    ):
        assert part in on_prefill
    assert f"--guard-pool clamp, to serve prompts of up to {limit} tokens" in on_prefill
    for part in (
        "it admits 1008",
        "prompts of 1009 to 1024",
        "--max-total-tokens 1072",
        "--num-reserved-decode",
    ):
        assert part in on_decode


UNGUARDABLE = [
    ("--use-ray", {}, "Ray's scheduler actors"),
    ("--smg-grpc-mode --servicer-impl rust", {"release": "0.5.21", "front_end": "grpc"}, "smg's Rust servicer"),
    ("--enable-pd-role-switch", {"release": "1.0.1"}, "for one role"),
    ("--enable-http2 --tokenizer-worker-num 2", {}, "several tokenizer workers"),
    ("", {"env": {"SGLANG_RUST_SERVER": "1"}}, "SGLANG_RUST_SERVER before SGLang 0.5.23"),
    ("--disaggregation-transfer-backend fake", {}, "--guard-allow-fake-transfer"),
    ("--disaggregation-transfer-backend fake", PLUGIN, "--guard-allow-fake-transfer"),
    ("", {**PLUGIN, "env": {**PLUGIN["env"], "SGLANG_GUARD_POL": "x"}}, "'SGLANG_GUARD_POOL'"),
]


@pytest.mark.parametrize(
    "cases", [UNGUARDABLE[-2:], pytest.param(UNGUARDABLE[:-2], marks=pytest.mark.full)], ids=["plugin", "launcher"]
)
def test_what_cannot_be_guarded_stops_before_the_model_loads(cases):
    with Cluster("0.5.19") as cluster:
        for worker, reason in [(cluster.launch("decode", flags, **how), reason) for flags, how, reason in cases]:
            assert reason in last_words(worker)
            assert "Load weight" not in worker.log()


@pytest.mark.full
def test_the_other_front_ends_check_their_pool_their_tenant_source_and_their_port(tmp_path):
    tenants = f"{files(tmp_path, public=False)} --guard-tenant-source"
    rust, grpc = {"front_end": "rust", "release": "1.0.1"}, {"front_end": "grpc"}
    unsigned = {"SGLANG_GUARD_TENANT_SOURCE": "cache-salt"}
    with Cluster(dynamo.RELEASE) as cluster, socket.create_server((home.LOOPBACK, 0)) as taken:
        for start, reason in [
            (lambda: cluster.launch("prefill", **rust), "pool:     512"),
            (lambda: cluster.launch("prefill", **grpc), "pool:     512"),
            (lambda: cluster.start(dynamo.DynamoWorker("prefill", "", tmp_path, True, {})), "pool:     512"),
            (lambda: cluster.start(dynamo.DynamoWorker("decode", "", tmp_path, True, unsigned)), "x-tenant-id"),
            (lambda: cluster.launch("decode", f"{tenants} authorization", **rust), "--guard-tenant-source cache-salt"),
            (lambda: cluster.launch("decode", f"{tenants} cache-salt", **grpc), "--disable-radix-cache"),
            (
                lambda: cluster.launch("decode", f"--guard-status-port {taken.getsockname()[1]}", **rust),
                "cannot listen",
            ),
        ]:
            worker = start()
            assert (worker.child.wait(400), reason in worker.log()) == (1, True), worker.log()[-3000:]
            assert "is active" not in worker.log()


@pytest.mark.full
@pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])
def test_a_ray_engine_is_refused_though_it_does_not_set_use_ray(release):
    program = "import sys; from sglang.srt.ray.engine import RayEngine; RayEngine(model_path=sys.argv[1], device='cpu')"
    path = home.environment(release, home.STACKS / "ray")["PYTHONPATH"]
    model = str(home.model_folder("llama"))
    result = command(("-c", program), model, release=release, PYTHONPATH=path, SGLANG_GUARD_ENABLE="1")
    assert (result.returncode, "cannot guard a server with RayEngine" in result.stderr) == (1, True), result.stderr[
        -2000:
    ]


def test_a_release_whose_hook_has_moved_stops_and_names_it(tmp_path):
    fork = home.copy_release("0.5.19", tmp_path)
    source = fork / "sglang/srt/disaggregation/utils.py"
    source.write_text(source.read_text().replace("_apply_metadata_gate", "_hold_until_landed"))
    with Cluster("0.5.19", path=[fork]) as cluster:
        for worker in [cluster.launch("decode"), cluster.launch("decode", **PLUGIN)]:
            assert "utils:_apply_metadata_gate is gone" in last_words(worker)
            assert "Load weight" not in worker.log()


def test_a_mistyped_setting_stops_at_once():
    result = command(GUARD, "--model-path", "unread", "--guard-pol", "clamp", PYTHONPATH="")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "sglang-guard: unknown flag '--guard-pol'; the nearest valid one is '--guard-pool'\n"


def test_without_sglang_the_launcher_says_so():
    result = command(GUARD, "--help", PYTHONPATH="")
    assert (result.returncode, "SGLang is not installed" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    "arguments",
    [["--help"], pytest.param(["--model-path", "unread", "--tp-size", "two"], marks=pytest.mark.full)],
    ids=str,
)
def test_help_and_usage_errors_are_sglangs(arguments):
    stock, guarded = together(lambda launcher: command(launcher, *arguments, PYTHONHASHSEED="0"), (STOCK, GUARD))
    assert guarded.returncode == stock.returncode == (0 if "--help" in arguments else 2)
    assert guarded.stdout.startswith(stock.stdout)
    assert ("--guard-pool" in guarded.stdout) == ("--help" in arguments)
    assert guarded.stderr.partition("usage:")[2] == stock.stderr.partition("usage:")[2]


def test_the_plugin_is_inert_unless_enabled():
    script = "import sys, sglang_guard.plugin as p; p.register(); print('sglang_guard.engine' in sys.modules)"
    assert command(["-c", script]).stdout == "False\n"
    assert command(["-c", script], SGLANG_GUARD_ENABLE="1").stdout == "True\n"


OFFLINE = """
import sys
import sglang

if __name__ == "__main__":
    engine = sglang.Engine(
        model_path=sys.argv[1], device="cpu", attention_backend="torch_native", sampling_backend="pytorch",
        context_length=1024, max_total_tokens=2048, disaggregation_mode="decode", disable_overlap_schedule=True,
        disaggregation_decode_retraction_backup="cpu_tensor",
    )
    try:
        engine.generate(input_ids=[5, 6], bootstrap_host="2.2.2.2", bootstrap_room=1)
    except ValueError as error:
        print("refused:", error)
    engine.shutdown()
"""


@pytest.mark.full
def test_the_offline_engine_is_guarded_by_the_plugin(tmp_path):
    (tmp_path / "offline.py").write_text(OFFLINE)
    result = command([tmp_path / "offline.py"], home.model_folder("llama"), SGLANG_GUARD_ENABLE="1")
    assert "refused: This bootstrap_host is reserved" in result.stdout, result.stderr[-3000:]


@pytest.mark.full
def test_a_loading_worker_that_is_a_containers_first_process_stops_on_sigterm():
    """It needs the same privileges as the partitions."""
    worker = [home.PYTHON, "-m", "sglang_guard.launch", "--model-path", home.model_folder("llama"), "--device", "cpu"]
    with subprocess.Popen(["unshare", "--pid", "--kill-child", *worker], env=home.environment("1.0.1")) as outer:
        time.sleep(3)
        (first,) = psutil.Process(outer.pid).children()
        first.terminate()
        try:
            assert outer.wait(5) == 128 + signal.SIGTERM
        finally:
            outer.kill()


LOADED = """
import sys
from sglang_guard.config import Settings
from sglang_guard.engine.processes import activation

activation.begin(Settings())
import sglang.srt.entrypoints.http_server

print(*(name for name in sys.modules if name.startswith("sglang_guard")))
"""


def test_a_default_worker_imports_no_kernel_until_a_scheduler_needs_it():
    loaded = command(["-c", LOADED]).stdout.split()
    assert "sglang_guard.engine.copies.receipt.decode" in loaded
    assert [name for name in loaded if re.search(r"\.kv", name)] == []
