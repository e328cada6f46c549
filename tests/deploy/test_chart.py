"""What real Helm renders from the chart, and what it refuses."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import yaml

from sglang_guard import __version__, config
from tests.deploy.chart_helm import (
    CHART,
    EVERYTHING,
    EXAMPLES,
    Refused,
    command_line,
    container,
    helm,
    pods,
    render,
    selects,
)
from tests.lab import home
from tests.lab.cluster.client import eventually
from tests.lab.cluster.processes import chart_router_flags, free_port
from tests.lab.home import CHECKOUT

SCHEMA = json.loads((CHART / "values.schema.json").read_text())
SECRET = {"name": "made-up", "key": "made-up"}


@pytest.fixture(scope="module")
def defaults():
    return render()


@pytest.fixture(scope="module")
def everything():
    return render(EVERYTHING)


def settings(objects, name):
    return command_line(objects, name)[0]


def flag(pod, name):
    arguments = container(pod)["args"]
    assert arguments.count(name) == 1
    return arguments[arguments.index(name) + 1]


@pytest.mark.parametrize("file", [CHART / "values.yaml", *EXAMPLES, EVERYTHING], ids=lambda file: file.name)
def test_strict_lint(file):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, f"--values={file}")
    assert "Deployment/router" in render(file)  # lint takes a template's own refusal for a note


def test_the_defaults_need_no_operator_and_are_the_guards_own(defaults):
    assert not [key for key, found in defaults.items() if re.search("coreos|x-k8s", found["apiVersion"])]
    assert settings(defaults, "prefill") == settings(defaults, "decode") == config.Settings(watch=True)
    assert {container(pod)["image"] for pod in pods(defaults).values()} == {f"sglang-guard:{__version__}"}


@pytest.mark.parametrize(("value", "setting"), [("writeCheck", "write_check"), ("ownership", "ownership")])
def test_a_default_protection_is_on_unless_a_value_turns_it_off(value, setting):
    given = [{}, {value: None}, {value: False}]
    assert [getattr(settings(render(guard=guard), "decode"), setting) for guard in given] == [True, True, False]


@pytest.mark.parametrize(
    ("values", "source", "note"),
    [
        ({"guard": {"tenantMissing": "reject", "publicPrefix": {"a.txt": "A"}}}, "auto", "Each API key has"),
        ({"secrets": {"apiKey": SECRET, "tenantSecret": SECRET}}, "auto", "x-request-id-tenant, or all are one tenant"),
        ({"sglang": {"frontEnd": "rust"}}, "auto", "sglang-router drops cache_salt"),
        (
            {"sglang": {"frontEnd": "grpc"}, "workers": {"args": {"enable-flexkv": True}}},
            "auto",
            "helm test fails until",
        ),
        ({"guard": {"tenantSource": "header:x-request-id-org"}}, "header:x-request-id-org", "can name any tenant"),
        ({"guard": {"tenantSource": "none"}, "workers": {"args": {"enable-flexkv": True}}}, "none", "share one prefix"),
    ],
)
def test_tenants_need_no_secret_and_the_notes_say_what_tells_them_apart(values, source, note):
    assert settings(render(**values), "prefill").tenant_source == source
    assert note in helm("install", "fleet", CHART, "--dry-run=client", values=values).partition("NOTES:")[2]


def test_every_guard_setting_is_a_value(everything):
    rendered = settings(everything, "prefill")
    assert [name for name, value in config.Settings() if getattr(rendered, name) == value] == []
    assert rendered.checks == {"skip": "enforce", "pool": "enforce"}
    assert rendered.weights_name == "made up: fp8, and bf16"
    assert (rendered.held_percent, rendered.tenant_source) == (40, "header:x-request-id-tenant")


def test_the_schema_has_the_guards_choices():
    guard = SCHEMA["properties"]["guard"]["properties"]
    for name, setting in config.Settings.model_json_schema()["properties"].items():
        if choices := setting.get("enum"):
            key = re.sub("_(.)", lambda match: match[1].upper(), name)
            assert SCHEMA["definitions"].get(key, guard[key])["enum"] == list(choices)
    assert tuple(SCHEMA["definitions"]["checks"]["properties"]) == (*config.CHECKS, "digest", "write")  # older names


def test_each_file_that_a_flag_names_is_mounted(everything):
    for name in ("prefill", "prefill-follower", "decode", "test"):
        pod = pods(everything)[name]
        (volume,) = [volume["projected"] for volume in pod["spec"]["volumes"] if volume["name"] == "guard"]
        items = [item for source in volume["sources"] for files in source.values() for item in files["items"]]
        named = re.findall(r"=/etc/sglang-guard/(\S+)", " ".join(container(pod)["args"]))
        assert sorted(named) == sorted(item["path"] for item in items) != []


def test_the_roles_share_the_model_and_numbers_stay_whole(everything):
    for name in ("prefill", "prefill-follower", "decode"):
        pod = pods(everything)[name]
        assert [flag(pod, name) for name in ("--context-length", "--page-size")] == ["1048576", "64"]
        assert flag(pod, "--max-total-tokens") == "20000000"
        assert {"name": "BYTES", "value": "4294967296"} in container(pod)["env"]
        assert flag(pod, "--kv-canary") == "log"
        assert "--disaggregation-enable-kv-checksum" in container(pod)["args"]


def test_a_role_overrides_the_shared_values_even_with_false_zero_and_empty(everything):
    prefill, decode = (pods(everything)[role] for role in ("prefill", "decode"))
    assert ["--trust-remote-code" in container(pod)["args"] for pod in (prefill, decode)] == [True, False]
    assert [bool(pod["spec"]["tolerations"]) for pod in (prefill, decode)] == [True, False]
    assert [settings(everything, role).scrub for role in ("prefill", "decode")] == [True, False]
    assert settings(everything, "decode").checks == {"skip": "observe", "pool": "enforce"}
    assert everything["Deployment/decode"]["spec"]["replicas"] == 0
    assert container(decode)["image"] == "sglang-guard@sha256:" + "0" * 64


@pytest.mark.parametrize("text", ['a: "b" #c', "two\nlines\n", "{{ .Values }}", "naïve 世界 <b>&", "true", "0x1F", ""])
def test_text_stays_text(text):
    values = {"workers": {"args": {"chat-template": text}, "env": {"TEXT": text}, "podAnnotations": {"text": text}}}
    objects = render(**values, decode={"annotations": {"text": text}})
    pod = pods(objects)["decode"]
    assert objects["Deployment/decode"]["metadata"]["annotations"] == {"text": text}
    assert flag(pod, "--chat-template") == pod["metadata"]["annotations"]["text"] == text
    assert {"name": "TEXT", "value": text} in container(pod)["env"]


def test_annotations_go_on_the_workload_and_sidecars_into_each_of_its_pods(everything):
    for key in ("LeaderWorkerSet/prefill", "Deployment/decode"):
        assert everything[key]["metadata"]["annotations"] == {"leaderworkerset.sigs.k8s.io/exclusive-topology": "rack"}
    names = {name: [each["name"] for each in pod["spec"]["containers"]] for name, pod in pods(everything).items()}
    assert names["prefill"] == names["prefill-follower"] == names["decode"] == ["sglang", "logs", "rollout-gate"]
    assert names["router"] == ["router", "rollout-gate"]


def test_lists_and_maps_pass_through(everything):
    arguments = container(pods(everything)["prefill"])["args"]
    assert "--bucket-time-to-first-token 0.5 2 --" in " ".join(arguments)
    assert json.loads(flag(pods(everything)["prefill"], "--json-model-override-args")) == {"sliding_window": 2097152}


def test_a_changed_setting_or_prefix_rolls_only_the_pods_that_have_it(everything):
    def rolled(**values):
        return {name for name, pod in pods(render(EVERYTHING, **values)).items() if pod != pods(everything)[name]}

    live = {"mode": "enforce", "checks": {"write_check": "observe"}, "receipts": "require", "tenantMissing": "isolate"}
    assert tuple(re.sub("[A-Z]", r"_\g<0>", key).lower() for key in live) == config.LIVE
    assert rolled(guard=live) == set()
    assert rolled(prefill={"guard": {"scrub": False}}) == {"prefill", "prefill-follower"}
    assert rolled(guard={"publicPrefix": {"system.txt": "Changed."}}) == {"prefill", "prefill-follower", "decode"}
    assert rolled(prefill={"replicas": 9}, decode={"replicas": 9}) == set()
    assert rolled(decode={"resources": {"requests": {"cpu": 9}}, "nodeSelector": {"rack": "9"}}) == {"decode"}


def discovered(router, workers):
    """The names of the workers that this router's pod would send requests to."""
    selectors = re.findall("--(?:prefill|decode)-selector (.*?) --", " ".join(container(router)["args"]))
    labels = [dict(pair.split("=") for pair in selector.split()) for selector in selectors]
    return [name for wanted in labels for name, pod in workers.items() if selects({"matchLabels": wanted}, pod)]


@pytest.mark.parametrize(
    "values",
    [
        {"image": {"tag": "next"}},
        {"decode": {"image": {"repository": "another"}}},
        {"model": {"path": "/models/another"}},
        {"model": {"pageSize": 32}},
        {"sglang": {"transferBackend": "nixl"}},
        {"guard": {"weightsName": "another"}},
        {"secrets": {"apiKey": SECRET}},
        {"prefill": {"args": {"kv-cache-dtype": "fp8_e4m3"}}},
        {"decode": {"env": {"SGLANG_DISAGG_STAGING_BUFFER": 1}}},
        {"workers": {"volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "another"}}]}},
        {"workers": {"podAnnotations": {"checkpoint": "2"}}},
    ],
    ids=json.dumps,
)
def test_no_router_discovers_a_worker_of_another_revision(defaults, values):
    changed = render(**values)
    old, new = pods(defaults), pods(changed)
    assert discovered(old["router"], new) == discovered(new["router"], old) == []
    assert discovered(new["router"], new) == ["decode", "prefill"]
    for key in ("Deployment/router", "Deployment/prefill", "Deployment/decode", "Service/router"):
        assert changed[key]["spec"]["selector"] == defaults[key]["spec"]["selector"]  # a Deployment's cannot change


def test_ordinary_workers_roll_out_behind_the_same_router():
    old, new = (pods(render(topology="ordinary", image={"tag": "same"}, model={"path": path})) for path in "ab")
    assert old["router"] == new["router"]
    assert [len(new[name]["spec"]["containers"]) for name in ("router", "ordinary")] == [1, 1]


def test_on_a_worker_only_the_gate_has_a_token_and_its_account_may_list_pods(defaults, everything):
    for objects, account in ((defaults, "fleet-workers"), (everything, "default")):
        spec = pods(objects)["decode"]["spec"]
        assert (spec["serviceAccountName"], spec["automountServiceAccountToken"]) == (account, False)
        assert [each["name"] for each in objects["RoleBinding/router"]["subjects"]] == ["fleet-router", account]
        holders = [each for each in spec["containers"] if "rollout-gate" in str(each.get("volumeMounts"))]
        assert [each["name"] for each in holders] == ["rollout-gate"]


def test_the_gate_ends_when_it_is_told_to(defaults):
    """Or its pod would keep the GPUs for the whole grace period."""
    command = pods(defaults)["decode"]["spec"]["containers"][-1]["command"]
    with subprocess.Popen(command, start_new_session=True) as gate:
        try:
            assert eventually(psutil.Process(gate.pid).children, 10)
            gate.terminate()
            assert gate.wait(10) == 0
        finally:
            os.killpg(gate.pid, signal.SIGKILL)  # as the end of a container does


@pytest.mark.parametrize(
    ("values", "watches", "drills"),
    [
        ({"image": {"tag": "main"}}, True, True),
        ({"guard": {"watch": False}}, False, True),
        ({"decode": {"guard": {"watch": False}}, "drill": {"inTest": False}}, False, False),
        ({"sglang": {"frontEnd": "grpc"}}, True, False),
    ],
)
def test_workers_watch_and_helm_test_drills_unless_told_otherwise(values, watches, drills):
    objects = render(**values)
    assert (settings(objects, "decode").watch, "Pod/drill" in objects) == (watches, drills)


def test_the_alerts_lead_to_the_operators_copy_of_the_runbook_and_know_the_drills_name():
    url = "https://wiki.example/runbook?a=1&b=2"
    objects = render(monitoring={"rules": {"enabled": True, "runbookUrl": url}}, drill={"enabled": True})
    (group,) = objects["PrometheusRule/alerts"]["spec"]["groups"]
    rules = {rule["alert"]: rule for rule in group["rules"]}
    assert [rule["annotations"]["runbook_url"] for rule in rules.values()] == [f"{url}#{n.lower()}" for n in rules]
    (pattern,) = re.findall('cronjob=~"(.+?)"', rules["SGLangGuardDrillFailed"]["expr"])
    assert re.fullmatch(pattern, objects["CronJob/guard-drill"]["metadata"]["name"])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gaurd": {}}, "gaurd"),
        ({"guard": {"kvdigest": True}}, "kvdigest"),
        ({"guard": {"mode": "enforcing"}}, "'enforce', 'observe'"),
        ({"guard": {"checks": {"reciept": "observe"}}}, "reciept"),
        ({"guard": {"heldPercent": 0}}, "heldPercent"),
        ({"model": {"contextLength": "8k"}}, "contextLength"),
        ({"decode": {"replica": 2}}, "replica"),
        ({"decode": {"model": {"pageSize": 1}}}, "model"),
        ({"decode": {"guard": {"tenantSource": "none"}}}, "tenantSource"),
        ({"decode": {"guard": {"weightsName": "fp8"}}}, "weightsName"),
        ({"workers": {"guard": {"mode": "observe"}}}, "/workers/guard"),
        ({"workers": {"resources": {"limit": {}}}}, "limit"),
        ({"workers": {"args": {"--tp-size": 2}}}, "--tp-size"),
        ({"workers": {"podLabels": {"app.kubernetes.io/component": "router"}}}, "app.kubernetes.io/component"),
        ({"secrets": {"apiKey": "made-up"}}, "apiKey"),
        ({"secrets": {"apiKey": {"name": "made-up"}}}, "key"),
        ({"networkPolicy": {"scrapers": [{"podSelector": {"app": "prometheus"}}]}}, "app"),
        ({"prefill": {"args": {"context-length": 512}}}, "use `model.contextLength`"),
        ({"workers": {"args": {"guard-mode": "observe"}}}, "use `guard`"),
        ({"workers": {"env": {"SGLANG_GUARD_MODE": "observe"}}}, "use `guard`"),
        ({"router": {"args": {"api-key": "made-up"}}}, "use `secrets.apiKey`"),
        ({"topology": "ordinary", "decode": {"replicas": 2}}, "has no such workers"),
        (
            {"guard": {"tenantSource": "none"}, "secrets": {"tenantSecret": SECRET}},
            "do nothing with guard.tenantSource",
        ),
        ({"secrets": {"tenantGroups": SECRET}}, "other than auto"),
        ({"secrets": {"tenantSigningKey": SECRET}}, "other than auto"),
        ({"sglang": {"frontEnd": "grpc"}, "guard": {"publicPrefix": {"a.txt": "A"}}}, "no request can name its tenant"),
        (
            {"guard": {"tenantSource": "authorization"}, "secrets": {"tenantSecret": SECRET, "apiKey": SECRET}},
            "would see one tenant",
        ),
        ({"sglang": {"frontEnd": "dynamo"}}, "'http', 'rust', 'grpc'"),
        ({"decode": {"guard": {"statusPort": 31000}}}, "statusPort"),
        ({"decode": {"sidecars": [{"name": "logs"}]}}, "image"),
        ({"sglang": {"frontEnd": "grpc"}, "drill": {"enabled": True}}, "which gRPC workers lack"),
        ({"monitoring": {"rules": {"runbookUrl": "https://wiki.example/{{ . }}"}}}, "runbookUrl"),
        (
            {"guard": {"tenantSource": "cache-salt"}, "secrets": {"tenantSecret": SECRET, "tenantRevoked": SECRET}},
            "needs secrets.tenantSigningKey",
        ),
        ({"release": "1.fleet"}, "must start with a letter"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_values_are_refused_with_their_cause(values, message):
    with pytest.raises(Refused, match=re.escape(message)):
        render(**values)


def test_only_the_router_peers_scrapers_and_the_test_reach_a_worker(everything):
    ours = pods(everything)
    theirs = {
        f"other {name}": pod
        for name, pod in pods(
            render(EVERYTHING, release="other"),
        ).items()
    }
    everyone = {**ours, **theirs}
    policy = everything["NetworkPolicy/workers"]["spec"]
    workers = {"prefill", "prefill-follower", "decode"}

    def chosen(*selectors):
        return {name for name, pod in everyone.items() if any(selects(selector, pod) for selector in selectors)}

    def neighbours(rule):
        return chosen(*(peer["podSelector"] for peer in rule["from"] if set(peer) == {"podSelector"}))

    any_port, http = policy["ingress"]
    assert chosen(policy["podSelector"]) == neighbours(any_port) == workers
    assert (http["ports"], neighbours(http)) == ([{"port": 30000}], {"router", "test", "drill", "guard-drill"})
    scrapers = yaml.safe_load((CHART / "values.yaml").read_text())["networkPolicy"]["scrapers"]
    assert [peer for rule in policy["ingress"] for peer in rule["from"] if set(peer) != {"podSelector"}] == scrapers
    assert neighbours(everything["NetworkPolicy/router"]["spec"]["ingress"][0]) == {
        "test",
        "drill",
        "guard-drill",
        "probe",
    }


def test_the_policy_is_on_by_default_and_no_rule_admits_everybody(defaults):
    assert "NetworkPolicy/workers" in defaults
    objects = render(EVERYTHING, networkPolicy={"scrapers": []})
    assert all(
        rule["from"] for name in ("workers", "router") for rule in objects[f"NetworkPolicy/{name}"]["spec"]["ingress"]
    )


def test_the_router_sees_only_leaders_and_prometheus_every_node(everything):
    found = pods(everything)
    assert discovered(found["router"], found) == ["decode", "prefill"]
    monitor = everything["PodMonitor/workers"]["spec"]
    ((rule,),) = [endpoint["relabelings"] for endpoint in monitor["podMetricsEndpoints"]]
    assert rule["targetLabel"] == "sglang_role"
    roles = {
        name: value
        for name, pod in found.items()
        for label, value in pod["metadata"]["labels"].items()
        if selects(monitor["selector"], pod)
        and [f"__meta_kubernetes_pod_label_{re.sub('[./-]', '_', label)}"] == rule["sourceLabels"]
    }
    assert roles == {"prefill": "prefill", "prefill-follower": "prefill", "decode": "decode"}


def test_the_grace_period_covers_the_drain(everything):
    drain = int(flag(pods(everything)["router"], "--shutdown-grace-period-secs"))
    waits = {}
    for name in ("router", "decode", "prefill", "prefill-follower"):
        pod = pods(everything)[name]
        waits[name] = int(container(pod)["lifecycle"]["preStop"]["exec"]["command"][-1])
        assert pod["spec"]["terminationGracePeriodSeconds"] > waits["router"] + drain
    assert waits["prefill-follower"] >= waits["prefill"] + drain


@pytest.mark.parametrize(("kind", "values"), [("sglang-router", {}), ("smg", {"command": ["smg", "launch"]})])
def test_the_routers_settings_are_those_that_the_soak_measures(kind, values):
    words = " ".join(container(pods(render(router=values))["router"])["args"]).replace("=", " ")
    assert all(f"--{each.strip()}" in words for each in chart_router_flags(kind).split("--")[1:])
    assert ("overload" in words) == (kind == "smg")


def test_a_follower_waits_only_while_its_leader_lives(everything):
    _, *command, _, _ = container(pods(everything)["prefill-follower"])["lifecycle"]["preStop"]["exec"]["command"]
    port = free_port()
    command = [sys.executable, *command, str(port), "60"]
    subprocess.run(command, timeout=10, check=True)  # the leader has crashed
    store = f"import torch, time; store = torch.distributed.TCPStore('127.0.0.1', {port}, 1, True); print(flush=True)"
    with subprocess.Popen([sys.executable, "-c", f"{store}; time.sleep(60)"], stdout=subprocess.PIPE) as leader:
        leader.stdout.readline()
        follower = subprocess.Popen(command)
        with pytest.raises(subprocess.TimeoutExpired):
            follower.wait(2)
        leader.kill()
    assert follower.wait(10) == 0


def test_probes_and_jobs_follow_the_routers_tls_and_a_worker_takes_none():
    objects = render(router={"args": {"tls-cert-path": "/tls/crt", "tls-key-path": "/tls/key"}})
    router = container(pods(objects)["router"])
    assert {router[f"{kind}Probe"]["httpGet"]["scheme"] for kind in ("startup", "readiness", "liveness")} == {"HTTPS"}
    assert set(re.findall(r"(https?)://[\w-]+-router", json.dumps(objects))) == {"https"}
    with pytest.raises(Refused, match="plain HTTP"):
        render(workers={"args": {"ssl-certfile": "/tls/crt"}})


def test_the_large_example_waits_as_long_as_its_router_and_joins_no_tenants():
    found = pods(render(CHART / "examples/million-tokens.yaml"))
    variables = {entry["name"]: entry.get("value") for entry in container(found["decode"])["env"]}
    waits = {variables[f"SGLANG_DISAGGREGATION_{name}_TIMEOUT"] for name in ("BOOTSTRAP", "WAITING")}
    assert (waits, flag(found["router"], "--policy")) == (
        {flag(found["router"], "--request-timeout-secs")},
        "round_robin",
    )


def test_the_probe_takes_the_fleets_key_only_to_its_own_router():
    def keys(**probe):
        pod = pods(render(probe={"enabled": True, **probe}, secrets={"apiKey": SECRET}))["probe"]
        return [entry["name"] for entry in container(pod)["env"] if "KEY" in entry["name"]]

    assert (keys(), keys(url="https://gateway.example")) == (["PROBE_API_KEY"], [])


def test_the_router_has_a_key_that_only_the_test_and_the_drill_share(defaults):
    def holders(objects, secret):
        return {name for name, pod in pods(objects).items() if str(secret) in str(container(pod)["env"])}

    own = render(secrets={"routerKey": SECRET}, probe={"enabled": True})
    made = {"key": "key", "name": "fleet-router"}
    assert holders(defaults, made) == holders(own, dict(sorted(SECRET.items()))) == {"router", "test", "drill"}
    assert defaults["Secret/router"]["data"] != render()["Secret/router"]["data"]
    assert "Secret/router" not in own
    assert own == render(secrets={"routerKey": SECRET}, probe={"enabled": True})  # as GitOps needs


@pytest.mark.parametrize("given", ["ops:ops:admin:$(OPS)", ["ops:ops:admin:$(OPS)"]])
def test_the_operators_own_router_keys_stay(given):
    router = pods(render(router={"args": {"control-plane-api-keys": given}}))["router"]
    assert flag(router, "--control-plane-api-keys") == "ops:ops:admin:$(OPS)"
    assert "$(OPS) sglang-guard:sglang-guard:admin:$(ROUTER_KEY) --" in " ".join(container(router)["args"])


def test_a_package_holds_the_one_source_of_alerts_and_dashboards(tmp_path):
    helm("package", CHART, "--destination", tmp_path)
    objects = render(EVERYTHING, chart=next(tmp_path.glob("*.tgz")))
    assert objects["PrometheusRule/alerts"]["spec"] == yaml.safe_load(
        (CHECKOUT / "launch/alerts/rules.yaml").read_text()
    )
    dashboards = {path.name: path.read_text() for path in CHECKOUT.glob("launch/dashboards/*.json")}
    assert objects["ConfigMap/dashboard"]["data"] == dashboards


@pytest.mark.parametrize("name", ["rules.yaml", "dashboard.json"])
def test_a_checkout_without_symbolic_links_is_refused(tmp_path, name):
    copy = shutil.copytree(CHART, tmp_path / "chart")
    (copy / "files" / name).write_text(str((CHART / "files" / name).readlink()))  # as Git writes it on Windows
    with pytest.raises(Refused, match=f"files/{name} is missing"):
        render(EVERYTHING, chart=copy)


def variants():
    return [render(), render(topology="ordinary"), render(EVERYTHING), *map(render, EXAMPLES)]


def parse(python, module, arguments, env=None):
    """Give each command line to the real parser, which takes no abbreviation here."""
    script = (
        f"import argparse, json, sys; from {module} as Args; parser = argparse.ArgumentParser(allow_abbrev=False);"
        "Args.add_cli_args(parser); print(len([parser.parse_args(words) for words in json.load(sys.stdin)]))"
    )
    done = subprocess.run([python, "-c", script], input=json.dumps(arguments), env=env, capture_output=True, text=True)
    assert done.stdout.split()[-1:] == [str(len(arguments))], done.stderr[-1000:]


@pytest.mark.parametrize("release", ["1.0.1", *(pytest.param(r, marks=pytest.mark.full) for r in ("0.5.18", "0.5.21"))])
def test_sglang_knows_every_flag(release):
    lines = [
        [word.replace("$(LWS_WORKER_INDEX)", "0") for word in command_line(objects, name)[1]]
        for objects in variants()
        for name in pods(objects)
        if name.startswith(("prefill", "decode", "ordinary"))
    ]
    if release != "1.0.1":  # the million-token example is written for that release
        lines = [words for words in lines if "--attn-dp-size" not in words]
        lines += [command_line(render(sglang={"frontEnd": "grpc"}), "prefill")[1]]
    if release == "0.5.18":
        lines = [[word for word in words if word != "--disaggregation-enable-kv-checksum"] for words in lines]
    parse(home.PYTHON, "sglang.srt.server_args import ServerArgs", lines, home.environment(release))


def test_both_routers_know_every_flag():
    lines = [container(pods(objects)["router"])["args"] for objects in variants()]
    parse(home.PYTHON, "sglang_router.router_args import RouterArgs", lines)
    parse(home.SMG.with_name("python"), "smg.router_args import RouterArgs", lines)


def test_the_dockerfile_copies_what_the_package_is_built_from():
    dockerfile = (CHECKOUT / "launch/Dockerfile").read_text()
    copied = {path for line in re.findall(r"^COPY (?!--from)(.+) \S+$", dockerfile, re.M) for path in line.split()}
    project = (CHECKOUT / "pyproject.toml").read_text()
    needed = re.findall(r'^(?:readme = |packages = \[|force-include = \{ |license = \{ file = )"(.+?)"', project, re.M)
    assert (
        copied
        == {"pyproject.toml", *needed}
        == set(re.findall("^!(.+)", (CHECKOUT / ".dockerignore").read_text(), re.M))
    )
    assert f"-t sglang-guard:{__version__} " in dockerfile


def test_the_image_keeps_the_user_of_its_base():
    *_, last = re.split("^FROM ", (CHECKOUT / "launch/Dockerfile").read_text(), flags=re.M)
    assert last.startswith("${BASE}\n")
    assert not re.search("^USER ", last, re.M)
