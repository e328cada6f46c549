"""The chart refuses a worker that SGLang or the guard would refuse, and lets its nearest working neighbour through."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from sglang_guard import config
from sglang_guard.policy.releases import TESTED
from tests.deploy.chart_helm import CHART, EVERYTHING, Refused, container, helm, pods, render
from tests.lab import home
from tests.lab.cluster.processes import free_port

CPU = EVERYTHING.with_name("chart_cpu.yaml")
RUST = {"sglang": {"frontEnd": "rust"}}
TENANTS = {"guard": {"tenantSource": "authorization"}, "secrets": {"tenantSecret": {"name": "made-up", "key": "any"}}}
HICACHE, DECODE_CACHE = "enable-hierarchical-cache", "disaggregation-decode-enable-radix-cache"


class Case(NamedTuple):
    role: str
    values: dict
    chart_says: str = ""
    engine_says: str = ""  # a pattern
    since: str = TESTED[0]


def case(role, args, *rest, nodes=1, env=None, values=None, **more):
    return Case(role, {**(values or {}), role: {"args": args, "nodes": nodes, "env": env or {}}}, *rest, **more)


def backend(name):
    return {"sglang": {"transferBackend": name}}


BY_SGLANG = {
    "ranks over nodes": case("prefill", {"tp-size": 4}, "is 4, which 3 nodes", "number of nodes", nodes=3),
    "a long spelling": case("decode", {"tensor-parallel-size": "1"}, "is 1, which 2 nodes", "number of nodes", nodes=2),
    "groups": case("decode", {"tp-size": 4, "attn-dp-size": 3}, "3 groups", "assertion|divisible", since="0.5.22"),
    "replicas over nodes": case("decode", {"tp-size": 2, "dp-size": 2}, "whole replicas", "multi-node data", nodes=2),
    "replicas of groups": case(
        "decode", {"tp-size": 2, "dp-size": 2, "attn-dp-size": 2}, "whole replicas", "combined with", since="0.5.22"
    ),
    "HiCache on decode": case("decode", {HICACHE: True}, "put it in prefill.args", "mutually exclusive"),
    "HiCache alone": case("prefill", {HICACHE: True, "disable-radix-cache": True}, "not go with", "mutually exclusive"),
    "HiSparse": case("decode", {DECODE_CACHE: True, "enable-hisparse": True}, "enable-hisparse does not", "hisparse"),
    "a backup on prefill": case(
        "prefill", {"disaggregation-decode-retraction-backup": "host_pool"}, "belongs in decode.args", "host_pool"
    ),
    "staging": case(
        "decode", {}, "needs Mooncake", "STAGING", env={"SGLANG_DISAGG_STAGING_BUFFER": 1}, values=backend("mori")
    ),
    "fake prefill": case("prefill", {}, "for decode alone", "'fake'", values=backend("fake")),
    "late allocation in Rust": case(
        "decode",
        {"disaggregation-decode-allocation-policy": "prefill_complete"},
        "does not support disaggregation-decode-allocation-policy",
        "Rust bootstrap",
        values=RUST,
        since="1.0.1",
    ),
    **{
        f"{flag} in Rust": case("prefill", {flag: value}, f"support {flag}", f"--{flag}", values=RUST, since="1.0.1")
        for flag, value in {
            "enable-lora": True,
            "lora-paths": "/made-up",
            "enable-trace": True,
            "enable-custom-logit-processor": True,
            "completion-template": "deepseek_coder",
        }.items()
    },
}
BY_THE_GUARD = {
    "Ray": case("prefill", {"use-ray": True}, "with use-ray", "Ray"),
    "role switch": case("decode", {"enable-pd-role-switch": True}, "with enable-pd-role-switch", "role-switch"),
    "HTTP/2": case("decode", {"enable-http2": True, "tokenizer-worker-num": 2}, "with enable-http2", "enable-http2"),
    "fake decode": case(
        "decode", {}, "allowFakeTransfer", "fake transfer", values={**backend("fake"), "prefill": {"replicas": 0}}
    ),
    "FlexKV": case("prefill", {"enable-flexkv": True}, "apart with enable-flexkv", "tenants apart"),
    "another cache": case(
        "prefill", {"radix-cache-backend": "flexkv"}, "apart with radix-cache", "tenants apart", values=TENANTS
    ),
}
BY_THE_CHART = {
    "an abbreviation": case("prefill", {"tp": 4}, "is 4, which 3 nodes", nodes=3),
    "old groups": case("decode", {"tp-size": 4, "dp-size": 3, "enable-dp-attention": True}, "3 groups"),
    "Rust by variable": case("decode", {}, "sglang.frontEnd", env={"SGLANG_RUST_SERVER": True}),
    "gRPC by flag": case("decode", {"smg-grpc-mode": True}, "sglang.frontEnd"),
    "groups in Rust": case("decode", {"tp-size": 2, "attn-dp-size": 2}, "only the first", values=RUST),
    "nodes in gRPC": case("decode", {"tp-size": 2}, "one node only", nodes=2, values={"sglang": {"frontEnd": "grpc"}}),
    "headers in Rust": Case("prefill", {**RUST, **TENANTS}, "Use guard.tenantSource=cache-salt"),
    "tenants in gRPC": Case("prefill", {"sglang": {"frontEnd": "grpc"}, **TENANTS}, "no request can name its tenant"),
    "a status port in use": Case("prefill", {**RUST, "guard": {"statusPort": 20000}}, "cannot have port 20000"),
    "no such status port": Case("prefill", {**RUST, "ports": {"http": 65000}}, "cannot have port 66100"),
}
ACCEPTED = {
    "defaults": case("prefill", {}),
    "stages over nodes": case("prefill", {"pp-size": 2}, nodes=2),
    "groups over nodes": case("decode", {"tp-size": 4, "attn-dp-size": 2}, nodes=2, since="0.5.22"),
    "replicas on one node": case("decode", {"dp-size": 2}),
    "HiCache on prefill": case("prefill", {HICACHE: True}),
    "HiCache with decode's cache": case("decode", {HICACHE: True, DECODE_CACHE: True}),
    "Rust, switched off": case("decode", {"smg-grpc-mode": False}, env={"SGLANG_RUST_SERVER": 0}),
    "Rust": case("prefill", {}, values={**RUST, "ports": {"bootstrap": 9000}}),
}
REFUSED = BY_SGLANG | BY_THE_GUARD | BY_THE_CHART


@pytest.mark.parametrize("name", REFUSED)
def test_the_chart_refuses(name):
    with pytest.raises(Refused, match=re.escape(REFUSED[name].chart_says)):
        render(**REFUSED[name].values)


@pytest.mark.parametrize(
    "worker",
    [
        {"nodes": 3, "args": {"tp-size": "$(RANKS)"}},
        {"nodes": 3, "args": {"tp-size": 2, "config": "/etc/more-flags.yaml"}},
        {"nodes": 3, "args": {"tp-size": 2}, "replicas": 0},
        {"nodes": 2, "args": {"tp": 16, "dp": 16, "enable-dp-attention": True}},
    ],
    ids=["a variable", "a file", "no replica", "an older release's flags"],
)
def test_the_chart_refuses_nothing_that_may_start(worker):
    assert "LeaderWorkerSet/decode" in render(decode=worker)


def test_several_nodes_without_a_size_get_a_warning():
    def notes(**worker):
        return helm("install", "fleet", CHART, "--dry-run=client", values={"decode": {"nodes": 2, **worker}})

    assert ["have several nodes and one rank" in text for text in (notes(), notes(args={"tp": 2}))] == [True, False]


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """What a case's worker would be started with, by a chart that does not refuse it: its words and variables."""
    folder = tmp_path_factory.mktemp("lenient")
    chart = shutil.copytree(CHART, folder / "chart")
    (chart / "templates/worker-refusals.yaml").unlink()
    (folder / "tenant-secret").write_text("a made-up secret, long enough for the lab")
    (folder / "settings.yaml").touch()
    here = {"$(POD_IP)": home.LOOPBACK, "$(LWS_LEADER_ADDRESS)": home.LOOPBACK, "$(LWS_WORKER_INDEX)": "0"}
    here["/etc/sglang-guard"] = str(folder)

    def fill(text):
        return re.sub("|".join(map(re.escape, here)), lambda found: here[found[0]], text)

    def command(case, *files, model=None):
        values = {**case.values, "model": {"path": str(model or home.model_folder("llama"))}}
        main = container(pods(render(*files or [CPU], chart=chart, **values))[case.role])
        variables = {entry["name"]: fill(entry["value"]) for entry in main["env"] if "value" in entry}
        return [fill(word) for word in main["args"]], variables

    return command


def refusals(release, commands):
    cases = {name: (config.load(words, {})[1], variables) for name, (words, variables) in commands.items()}
    script = [home.PYTHON, Path(__file__).with_name("chart_resolve.py")]
    env = home.environment(release)
    done = subprocess.run(script, input=json.dumps(cases), env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.full
@pytest.mark.parametrize("release", ["0.5.18", "0.5.22", "1.0.1"])
def test_sglang_refuses_and_accepts_the_same(command, release):
    for each in ACCEPTED.values():
        render(**each.values)
    cases = {
        name: each for name, each in (BY_SGLANG | ACCEPTED).items() if each.since in TESTED[: TESTED.index(release) + 1]
    }
    said = refusals(release, {name: command(each) for name, each in cases.items()})
    patterns = {name: each.engine_says or "^None$" for name, each in cases.items()}
    assert {name: text for name, text in said.items() if not re.search(patterns[name], str(text))} == {}


@pytest.mark.full
@pytest.mark.parametrize("name", BY_THE_GUARD)
def test_the_guard_refuses_the_same(command, name):
    words, variables = command(BY_THE_GUARD[name])
    launch = [home.PYTHON, "-m", "sglang_guard.launch", *words, f"--port={free_port()}"]
    done = subprocess.run(
        launch, env=home.environment("1.0.1") | variables, capture_output=True, text=True, timeout=300
    )
    assert done.returncode != 0
    assert re.search(BY_THE_GUARD[name].engine_says, done.stderr.splitlines()[-1]), done.stderr[-2000:]


@pytest.mark.full
def test_sglang_accepts_the_million_token_example(command, tmp_path):
    """For a model of that kind. SGLang reads only its configuration here."""
    script = "import sys, transformers; transformers.GlmMoeDsaConfig(architectures=['GlmMoeDsaForCausalLM'], "
    script += "max_position_embeddings=1 << 20, num_nextn_predict_layers=1).save_pretrained(sys.argv[1])"
    subprocess.run([home.PYTHON, "-c", script, tmp_path], env=home.environment("1.0.1"), check=True)
    example = CHART / "examples/million-tokens.yaml"
    no_cards = {"workers": {"args": {"disaggregation-ib-device": None}}}  # SGLang looks for those on this machine
    commands = {role: command(Case(role, no_cards), example, model=tmp_path) for role in ("prefill", "decode")}
    assert refusals("1.0.1", commands) == {"prefill": None, "decode": None}
