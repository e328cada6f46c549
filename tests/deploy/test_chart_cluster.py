"""The chart on a real Kubernetes API server, and its pods' commands as a real fleet that the router discovers there."""

import contextlib
import dataclasses
import itertools
import json
import random
import re
import secrets
import shutil
import threading
import time
from collections import Counter, defaultdict

import pytest
import requests

from sglang_guard.inspect import audit, client, ready, rollout, smoke
from sglang_guard.inspect.endpoint import ROUTER_KEY_VARIABLE
from sglang_guard.inspect.findings import Result
from tests.deploy.chart_helm import CHART, EVERYTHING, EXAMPLES, Refused, container, pods, render, selects
from tests.deploy.chart_kubernetes import ControlPlane
from tests.deploy.chart_node import Node, pod_status
from tests.deploy.prometheus import RULES, Prometheus
from tests.e2e.checks import status
from tests.lab import home
from tests.lab.cluster import stranger
from tests.lab.cluster.client import HUNG, Reply, eventually, greedy, metric, post, prompt
from tests.lab.cluster.processes import free_port

CPU = EVERYTHING.with_name("chart_cpu.yaml")
CUSTOM_KINDS = {"LeaderWorkerSet", "PodMonitor", "PrometheusRule"}  # their operators define them
KEYS = {"api": f"-{secrets.token_hex(16)}", **{name: secrets.token_hex(32) for name in ("admin", "secret", "signing")}}
PAIR = {  # the incident's set-up: prefill's pool cannot hold the context
    "prefill": {"args": {"max-total-tokens": 512}, "guard": {"pool": "clamp"}},
    "decode": {"args": {"num-reserved-decode-tokens": 32, "disaggregation-decode-retraction-backup": "cpu_tensor"}},
}
HARDLY_EVER = {"enabled": True, "schedule": "0 0 29 2 *"}
full = pytest.mark.full


def key(name):
    return {"name": "keys", "key": name}


def bearer(text):
    return {"Authorization": f"Bearer {text}"}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")).running() as plane:
        yield plane


def try_out(plane, namespace, found):
    """The API server's answer to creating the object, which it does not keep."""
    group = "api" if found["apiVersion"] == "v1" else "apis"
    plural = found["kind"].lower().replace("policy", "policie") + "s"
    found = {**found, "metadata": {**found["metadata"], "namespace": namespace}}
    path = f"/{group}/{found['apiVersion']}/namespaces/{namespace}/{plural}"
    return plane.call("POST", path, found, dryRun="All", fieldValidation="Strict")


def as_pod(template, name):
    return {"apiVersion": "v1", "kind": "Pod", **template, "metadata": {**template["metadata"], "name": name}}


@pytest.mark.parametrize("file", [CHART / "values.yaml", *EXAMPLES, EVERYTHING], ids=lambda file: file.name)
def test_the_api_server_accepts_every_built_in_object_and_pod_without_a_warning(plane, file):
    namespace = file.stem.replace("_", "-")
    # All but these two must also meet the baseline of Kubernetes' pod security standards.
    level = "privileged" if file.stem in ("million-tokens", EVERYTHING.stem) else "baseline"
    plane.add_namespace(namespace, **{"pod-security.kubernetes.io/enforce": level})
    objects = render(file, release="a-name-of-the-most-letters-it-allows")
    for account in (objects.pop(f"ServiceAccount/{name}") for name in ("router", "workers")):
        del account["metadata"]["namespace"]
        plane.must("POST", f"/api/v1/namespaces/{namespace}/serviceaccounts", account)
    built_in = [found for found in objects.values() if found["kind"] not in CUSTOM_KINDS]
    for found in [*built_in, *(as_pod(pod, name) for name, pod in pods(objects).items())]:
        response = try_out(plane, namespace, found)
        assert (response.status_code, response.headers.get("Warning")) == (201, None), response.text


def test_that_api_server_refuses_a_mistyped_field(plane):
    plane.add_namespace("mistyped")
    objects = render(workers={"tolerations": [{"operater": "Exists"}]})
    assert "unknown field" in try_out(plane, "mistyped", objects["Deployment/decode"]).text


def test_an_upgrade_keeps_the_routers_key(plane):
    def upgrade(**values):
        plane.helm("upgrade", "--install", "fleet", CHART, "--namespace", "kept", values=values)
        return plane.read_key("kept", "secrets", "fleet-router", "key")

    plane.add_namespace("kept")
    first = upgrade()
    assert (len(first), upgrade(image={"tag": "next"})) == (48, first)


class Fleet:
    """A release of the chart, and the node that runs it."""

    def __init__(self, plane, node):
        self.plane, self.node = plane, node
        ports = {name: free_port() for name in ("http", "bootstrap", "distributed", "routerMetrics")}
        self.values = {"model": {"path": str(home.model_folder("llama"))}, "ports": ports}

    def helm(self, *arguments, **options):
        return self.plane.helm(*arguments, "--namespace", self.node.namespace, **options)

    def upgrade(self, *files, **values):
        given = [f"--values={file}" for file in (CPU, *files)]
        self.helm("upgrade", "--install", "fleet", CHART, *given, values={**self.values, **values})

    def router_key(self):
        return self.plane.read_key(self.node.namespace, "secrets", "fleet-router", "key").decode()

    def listed(self, router):
        answer = requests.get(f"{router.url}/workers", headers=bearer(self.router_key()), timeout=60)
        return {worker["url"] for worker in answer.json()["workers"]}

    def wait(self, condition):
        assert eventually(lambda: self.node.check() or condition(), 600), self.node.describe()

    def settle(self):
        def rolled_out():
            self.node.closing.wait(0.5)
            listed = self.plane.must("GET", f"/apis/apps/v1/namespaces/{self.node.namespace}/deployments")["items"]
            counts = ("replicas", "updatedReplicas", "readyReplicas")
            return all(
                found["status"].get("observedGeneration") == found["metadata"]["generation"]
                and {found["status"].get(count, 0) for count in counts} == {found["spec"]["replicas"]}
                for found in listed
            )

        self.wait(rolled_out)

    @contextlib.contextmanager
    def traffic(self, body=lambda number: greedy(prompt(20, number))):
        """The replies to steady requests, each sent to any router that is ready, as the Service would."""
        replies, done = [], threading.Event()

        def send():
            while not done.wait(0.3):
                try:
                    routers = [pod for pod in list(self.node.pods.values()) if pod.component == "router" and pod.ready]
                    url = f"{routers[len(replies) % len(routers)].url}/generate"
                    replies.append(post(url, {"model": "lab", **body(len(replies))}, 120))
                except (requests.RequestException, ZeroDivisionError) as error:
                    replies.append(Reply(HUNG, repr(error), 0))

        (sender := threading.Thread(target=send)).start()
        try:
            yield replies
        finally:
            done.set()
            sender.join()
        print(f"{len(replies)} requests")

    def test(self):
        """Whether `helm test` passed, and what its pods printed."""
        before, passed = set(self.node.pods), True
        try:
            self.helm("test", "fleet", "--timeout=10m")
        except Refused:
            passed = False
        return passed, "".join(pod.process.log() for uid, pod in list(self.node.pods.items()) if uid not in before)

    def run_now(self, cron_job):
        """The pod of a Job that is made from the CronJob, once it has ended."""
        batch = f"/apis/batch/v1/namespaces/{self.node.namespace}"
        job = self.plane.must("GET", f"{batch}/cronjobs/{cron_job}")["spec"]["jobTemplate"]
        self.plane.must("POST", f"{batch}/jobs", {**job, "metadata": {"name": cron_job}})
        self.wait(lambda: {"succeeded", "failed"} & set(self.plane.must("GET", f"{batch}/jobs/{cron_job}")["status"]))
        return list(self.node.pods.values())[-1].process


@contextlib.contextmanager
def new_fleet(plane, namespace, release, *libraries):
    plane.add_namespace(namespace)
    plane.must("POST", f"/api/v1/namespaces/{namespace}/secrets", {"metadata": {"name": "keys"}, "stringData": KEYS})
    with Node(plane, namespace, release, *libraries) as node:
        yield Fleet(plane, node)


class TestAPairWithKeysAndSignedTenants:
    @pytest.fixture(scope="class")
    @classmethod
    def fleet(cls, plane):
        guard = {"tenantSource": "header:x-request-id-tenant", "drills": True}
        guard |= {"publicPrefix": {"system.txt": "You are a made-up assistant. " * 8}}
        given = {"apiKey": "api", "adminApiKey": "admin", "tenantSecret": "secret", "tenantSigningKey": "signing"}
        with new_fleet(plane, "pair", "1.0.1") as fleet:
            references = {value: key(name) for value, name in given.items()}
            fleet.upgrade(**PAIR, guard=guard, secrets=references, probe=HARDLY_EVER, drill=HARDLY_EVER)
            fleet.settle()
            yield fleet

    @pytest.fixture
    def seen(self, fleet, monkeypatch, tmp_path):
        """Runs a check of the test command, with each worker's status as `change` makes it."""
        monkeypatch.setenv("API_KEY", KEYS["api"])
        monkeypatch.setenv(ROUTER_KEY_VARIABLE, fleet.router_key())
        (file := tmp_path / "signing").write_text(KEYS["signing"])
        flags = ["--send-key-to-workers", f"--tenant-signing-key-file={file}"]
        options = smoke.parse([fleet.node.newest("router").url, *flags])

        async def check(http, work, change):
            router, _ = await smoke.discover(http, options)
            return (await work(dataclasses.replace(router, statuses=list(map(change, router.statuses)))))[0]

        return lambda work, change=lambda status: status: client.run(lambda http: check(http, work, change))

    def test_it_passes_helm_test(self, fleet):
        passed, output = fleet.test()
        print(output)
        assert passed
        for check in ("workers", "protections", "generation", "over-long", "tenants", "swapped", "withheld write"):
            assert f"pass {check} " in " ".join(output.split())
        assert metric(fleet.node.newest("decode").url, "sglang_guard_handoffs_total", result="verified") > 0
        assert metric(fleet.node.newest("prefill").url, "sglang_guard_rejections_total", reason="too_long") > 0

    def test_no_secret_is_in_the_release_or_a_log(self, fleet):
        texts = [fleet.helm("get", "all", "fleet"), *(pod.process.log() for pod in list(fleet.node.pods.values()))]
        assert [name for name, secret in KEYS.items() if any(secret in text for text in texts)] == []
        assert not any(fleet.router_key() in text for text in texts[1:])

    def test_the_hub_answers_only_workers(self, fleet):
        prefill = fleet.node.newest("prefill")
        assert stranger.tell(prefill.address, prefill.ports["bootstrap"]) is None

    def test_the_test_finds_a_shared_cache_a_lost_header_and_a_prompt_that_is_not_refused(self, seen, monkeypatch):
        def dropped(status):
            return status.model_copy(
                update={"settings": status.settings.model_copy(update={"tenant_source": "header:x-lost"})}
            )

        assert seen(smoke.tenant_cache, dropped) is Result.INCONCLUSIVE
        assert seen(smoke.over_long, lambda each: each.model_copy(update={"input_limit_tokens": 100})) is Result.FINDING
        monkeypatch.setattr(smoke.secrets, "token_hex", lambda _: "one")
        assert seen(smoke.tenant_cache) is Result.FINDING

    @pytest.mark.parametrize(
        ("component", "api_key", "message"),
        [
            ("router", KEYS["api"], "runs without the guard"),
            ("decode", "", "answered 401; is API_KEY its key?"),
            ("decode", KEYS["api"] + "\n", "end with a line break?"),
        ],
        ids=["no guard", "no key", "line break"],
    )
    def test_the_start_up_probe_fails_with_the_cause(self, fleet, monkeypatch, capsys, component, api_key, message):
        pod = fleet.node.newest(component)
        monkeypatch.setenv("POD_IP", pod.address)
        monkeypatch.setenv("API_KEY", api_key)
        assert ready.main([str(pod.ports["http"])]) == 1
        error = capsys.readouterr().err
        assert message in error
        assert KEYS["api"] not in error

    @pytest.mark.parametrize("account", ["fleet-router", "fleet-workers"])
    def test_an_account_may_only_read_pods_of_its_namespace(self, fleet, plane, account):
        token = plane.token("pair", account)
        pod = f"{fleet.node.path}/pods/{fleet.node.newest('decode').name}"
        assert plane.call("GET", pod, token=token).status_code == 200
        for method, path in [("DELETE", pod), ("GET", f"{fleet.node.path}/secrets"), ("GET", "/api/v1/pods")]:
            assert plane.call(method, path, token=token).status_code == 403

    def test_each_budget_counts_its_own_role(self, plane, fleet):
        def counts():
            budgets = plane.must("GET", "/apis/policy/v1/namespaces/pair/poddisruptionbudgets")["items"]
            return [(found["status"]["expectedPods"], found["status"]["disruptionsAllowed"]) for found in budgets]

        fleet.wait(lambda: counts() == [(1, 1)] * 3)

    @full
    @pytest.mark.parametrize("cron_job", ["fleet-probe", "fleet-guard-drill"])
    def test_the_scheduled_jobs_run_and_find_nothing(self, fleet, cron_job):
        job = fleet.run_now(cron_job)
        assert job.child.returncode == 0, job.log()


@pytest.mark.parametrize("kind", ["sglang-router", "smg"])
def test_a_client_cannot_register_itself_as_a_worker(plane, kind, monkeypatch, capsys):
    """The chart's router, beside a copy of it that lacks the key. The client's address has nothing behind it."""
    with new_fleet(plane, f"door-{kind}", "1.0.1") as fleet:
        fleet.values |= {"topology": "ordinary", "ordinary": {"replicas": 0}, "secrets": {"apiKey": key("api")}}
        fleet.values |= {"router": {"command": [str(home.SMG), "launch"]}} if kind == "smg" else {}
        fleet.upgrade()
        copy = pods(render(CPU, **fleet.values))["router"]
        container(copy)["args"] = [word for word in container(copy)["args"] if not re.search("control-|_KEY.$", word)]
        container(copy)["args"] += ["--api-key=$(API_KEY)"]
        copy["metadata"]["labels"]["app.kubernetes.io/component"] = "keyless"
        plane.must("POST", f"{fleet.node.path}/pods", as_pod(copy, "keyless"))
        fleet.wait(lambda: sum(pod.started for pod in list(fleet.node.pods.values())) == 2)
        router, keyless = map(fleet.node.newest, ("router", "keyless"))

        def register(pod, headers):
            return post(f"{pod.url}/workers", {"url": f"http://127.0.0.1:{free_port()}"}, headers=headers).status

        assert register(keyless, bearer(KEYS["api"])) == 202
        assert [register(router, headers) for headers in (None, bearer(KEYS["api"]))] == [401, 401]
        monkeypatch.setenv("SGLANG_API_KEY", KEYS["api"])
        for given, words in [("", ROUTER_KEY_VARIABLE), ("wrong", "role admin"), (fleet.router_key(), "no workers")]:
            monkeypatch.setenv(ROUTER_KEY_VARIABLE, given)
            assert (audit.main([router.url, "--json"]), words in capsys.readouterr().out) == (3, True)
        assert register(router, bearer(fleet.router_key())) == 202


def enforce_in_place(fleet):
    workers = [fleet.node.newest(role) for role in PAIR]
    fleet.upgrade(**PAIR)
    fleet.settle()
    for pod in workers:
        pod.sync_files()
    assert eventually(lambda: all(status(pod)["settings"]["mode"] == "enforce" for pod in workers), 15)
    assert [fleet.node.newest(role) for role in PAIR] == workers


def enforce_by_restarts(fleet):
    observing = {**PAIR["prefill"], "guard": {**PAIR["prefill"]["guard"], "mode": "observe"}}
    for role, values in {"decode": {**PAIR, "prefill": observing}, "prefill": PAIR}.items():
        old = fleet.node.newest(role)
        fleet.upgrade(**values)
        fleet.settle()
        fleet.wait(lambda old=old: old.process.child.poll() is not None)


@full
@pytest.mark.parametrize("watch", [True, False], ids=["in one upgrade, with no restart", "with restarts"])
def test_from_observing_to_enforcing_under_traffic_no_request_fails(plane, watch):
    with new_fleet(plane, "watch" if watch else "restart", "0.5.19") as fleet:
        fleet.values |= {} if watch else {"guard": {"watch": False}}
        fleet.upgrade(CHART / "examples/observe-first.yaml", **PAIR)
        fleet.settle()
        passed, output = fleet.test()
        assert (passed, "observing" in output, output.count("FINDING")) == (False, True, output.count("  protections"))
        with fleet.traffic() as replies:
            (enforce_in_place if watch else enforce_by_restarts)(fleet)
        assert {reply.status for reply in replies} == {200}
        replaced = [pod.component for pod in fleet.node.pods.values() if pod.ports and pod.deleted.is_set()]
        assert sorted(replaced) == ([] if watch else ["decode", "prefill"])
        passed, output = fleet.test()
        assert (passed, "observing" in output, "swapped" in output) == (True, False, True), output
        assert " ".join(output.split()).count("pass tenants ") == 2, output


def fine_tuned(folder):
    """The lab's model, with other keys and values."""
    from safetensors.numpy import load_file, save_file

    file = shutil.copytree(home.model_folder("llama"), folder) / "model.safetensors"
    save_file({name: -tensor if "v_proj" in name else tensor for name, tensor in load_file(file).items()}, file)
    return str(folder)


@full
@pytest.mark.parametrize(("router", "late"), [("sglang-router", "decode"), ("smg", "prefill")])
def test_a_new_model_rolls_out_with_no_mixed_pair_and_no_failed_request_though_one_role_is_late(
    plane, tmp_path, router, late
):
    with new_fleet(plane, f"late-{late}", "0.5.19") as fleet:
        fleet.values |= {"router": {"command": [str(home.SMG), "launch"]}} if router == "smg" else {}
        fleet.upgrade(**PAIR)
        fleet.settle()
        old, (early,) = list(fleet.node.pods.values()), PAIR.keys() - {late}
        fleet.values["model"] = {"path": fine_tuned(tmp_path / "model")}
        fleet.node.has_room_for = lambda pod: pod["metadata"]["labels"]["app.kubernetes.io/component"] != late
        known = defaultdict(set)

        def look_and_ask(_):
            for pod in (pod for pod in list(fleet.node.pods.values()) if pod.component == "router"):
                with contextlib.suppress(requests.ConnectionError):  # it is starting, or has stopped
                    known[pod] |= fleet.listed(pod)
            return greedy(prompt(20))

        with fleet.traffic(look_and_ask) as replies:
            fleet.upgrade(**PAIR)
            fleet.wait(lambda: f"waiting for {late} (0 of 1 up)." in fleet.node.newest(early).probe_output)
            assert not eventually(lambda: fleet.node.newest(early).ready, 10)
            fleet.node.has_room_for = lambda pod: True
            fleet.settle()
            fleet.wait(lambda: all(pod.process.child.poll() is not None for pod in old))
        assert {reply.status for reply in replies} == {200}
        # A mixed pair would be refused, or give a third answer.
        answers = [tuple(reply.tokens) for reply in replies]
        assert (len(set(answers)), answers[0] != answers[-1]) == (2, True)
        revisions = {pod.url: pod.revision for pod in fleet.node.pods.values()}
        assert [[revisions[url] == pod.revision for url in urls] for pod, urls in known.items()] == [[True, True]] * 2
        passed, output = fleet.test()
        assert passed, output


class Rehearsal:
    """A roll-out by the real controllers and the gate's rule. No pod runs: the test says when each one is up."""

    def __init__(self, plane, namespace):
        self.plane, self.namespace, self.path = plane, namespace, f"/api/v1/namespaces/{namespace}/pods"
        self.let_through = set()
        plane.add_namespace(namespace)

    def upgrade(self, **values):
        self.plane.helm("upgrade", "--install", "fleet", CHART, "--namespace", self.namespace, values=values)
        self.quorum = json.loads(self.plane.read_key(self.namespace, "configmaps", "fleet-rollout", "quorum.json"))

    def pods(self):
        time.sleep(0.2)  # for the controllers
        self.manifests = {pod["metadata"]["name"]: pod for pod in self.plane.must("GET", self.path)["items"]}
        return [rollout.Pod.of(pod) for pod in self.manifests.values()]

    def report(self, pod, ready, seconds_ago=0):
        status = pod_status(self.manifests[pod.name], True, ready, seconds_ago)
        self.plane.call("PATCH", f"{self.path}/{pod.name}/status", {"status": status})  # it may be gone

    def run_probes(self):
        """What happens within seconds. Says whether a pod has become ready."""
        pods = self.pods()
        self.let_through |= {pod.name for pod in pods if pod.up and not rollout.obstacle(pod, pods, self.quorum)}
        passing = [pod for pod in pods if pod.name in self.let_through and not pod.ready]
        passing = [pod for pod in passing if pod.component != "router" or len(ready_workers(pods, pod.revision)) == 2]
        for pod in passing:
            self.report(pod, True)
        return bool(passing)

    def steps(self, choose):
        """Yields the pods, and then brings up the one that `choose` picks of those that wait, until all are ready."""
        for _ in range(200):
            while self.run_probes():
                pass
            for pod in self.pods():
                if pod.ready:
                    self.report(pod, True, seconds_ago=3600)  # minReadySeconds is shorter than a start
            yield (pods := self.pods())
            if waiting := [pod for pod in pods if not pod.up]:
                if chosen := choose(waiting, pods):
                    self.report(chosen, False)
            elif all(pod.ready for pod in pods) and len({pod.revision for pod in pods}) == 1 and pods == self.pods():
                return
        raise AssertionError(f"The roll-out is stuck at {pods}")


def ready_workers(pods, revision):
    return Counter(
        pod.component for pod in pods if pod.revision == revision and pod.ready and pod.component != "router"
    )


@pytest.mark.parametrize(
    ("replicas", "surge", "unavailable", "last"),
    [
        pytest.param((4, 3), 1, 0, "decode", marks=full),
        pytest.param((4, 3), 1, 0, "router", marks=full),
        pytest.param((1, 6), 1, 0, "prefill", marks=full),
        pytest.param((2, 2), 0, 1, "decode", marks=full),
        pytest.param((5, 5), 0, 1, None, marks=full),
        pytest.param((4, 4), 1, "75%", "prefill", marks=full),
        pytest.param((6, 4), "100%", 0, "decode", marks=full),
    ],
    ids=str,
)
def test_each_router_has_both_roles_throughout_a_roll_out_of_many_replicas(plane, replicas, surge, unavailable, last):
    """`last` comes up only when nothing else can. The GPUs have room for one more replica of each role."""
    sizes, dice = dict(zip(PAIR, replicas, strict=True)), random.Random(0)
    values = {role: {"replicas": count} for role, count in sizes.items()}
    values |= {"workers": {"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}}}

    def choose(waiting, pods):
        up = Counter(pod.component for pod in pods if pod.up)
        waiting = [pod for pod in waiting if up[pod.component] <= sizes.get(pod.component, 99)]
        return dice.choice([pod for pod in waiting if pod.component != last] or waiting or [None])

    fleet = Rehearsal(plane, f"rehearsal-{secrets.token_hex(4)}")
    fleet.upgrade(**values)
    *_, before = fleet.steps(choose)
    fleet.upgrade(**values, image={"tag": "next"})
    for now in fleet.steps(choose):
        routers = [pod for pod in now if pod.component == "router" and pod.ready]
        assert routers
        for router in routers:
            workers = ready_workers(now, router.revision)
            least = {role: 1 if unavailable else (count + 1) // 2 for role, count in sizes.items()}
            assert workers >= Counter(least), now
    assert (ready_workers(now, now[0].revision), now[0].revision != before[0].revision) == (sizes, True)


@full
def test_a_revision_that_cannot_start_leaves_the_old_one_serving_and_can_be_rolled_back(plane):
    def choose(waiting, _):
        return next((pod for pod in waiting if pod.component != "decode" or pod.revision == old), None)

    fleet, values = Rehearsal(plane, "stalled"), {"workers": {"replicas": 4}}
    fleet.upgrade(**values)
    old = list(fleet.steps(lambda waiting, _: waiting[0]))[-1][0].revision
    fleet.upgrade(**values, image={"tag": "broken"})
    stalled = list(itertools.islice(fleet.steps(choose), 10))
    assert ready_workers(stalled[-1], old) == {"prefill": 3, "decode": 4}
    plane.helm("rollback", "fleet", "--namespace", "stalled")
    for now in [*stalled, *fleet.steps(choose)]:
        assert [pod.revision for pod in now if pod.component == "router" and pod.ready] == [old]
        assert ready_workers(now, old) >= Counter(prefill=3, decode=4)
    assert ready_workers(now, old) == {"prefill": 4, "decode": 4}


@full
def test_an_ordinary_worker_on_two_nodes_behind_smg_and_none_without_the_guard(plane):
    with new_fleet(plane, "two-nodes", "1.0.1") as fleet:
        fleet.values |= {"topology": "ordinary", "router": {"command": [str(home.SMG), "launch"]}}
        fleet.upgrade(ordinary={"replicas": 0})

        def create(template, name, **variables):
            container(template)["env"] += [{"name": name, "value": value} for name, value in variables.items()]
            plane.must("POST", f"{fleet.node.path}/pods", as_pod(template, name))
            fleet.wait(lambda: name in [pod.name for pod in list(fleet.node.pods.values())])
            return fleet.node.newest("ordinary")

        stock = pods(render(CPU, **fleet.values))["ordinary"]
        container(stock)["command"][-1] = "sglang.launch_server"
        container(stock)["args"] = [word for word in container(stock)["args"] if not word.startswith("--guard-")]
        stock = create(stock, "stock")
        # In place of the LeaderWorkerSet controller: its pods, with the variables that it adds.
        sizes = {"nodes": 2, "args": {"tp-size": 2}, "env": {"SGLANG_CPU_OMP_THREADS_BIND": "0"}}
        group = pods(render(CPU, **fleet.values, ordinary=sizes))
        for index, name in enumerate(["ordinary", "ordinary-follower"]):
            create(group[name], name, LWS_LEADER_ADDRESS="127.0.0.1", LWS_WORKER_INDEX=str(index))
        fleet.settle()
        passed, output = fleet.test()
        assert (passed, "The router has 1." in output) == (True, True), output
        fleet.wait(lambda: "runs without the guard" in stock.probe_output)
        assert not stock.ready


def scrape_jobs(monitor, running):
    """What the Prometheus operator makes of a PodMonitor: one job name, and a scrape for each port that a pod has."""

    def rules(written):
        return [{re.sub("[A-Z]", r"_\g<0>", name).lower(): value for name, value in rule.items()} for rule in written]

    def target(pod, port):
        labels = pod.manifest["metadata"]["labels"].items()
        meta = {f"__meta_kubernetes_pod_label_{re.sub('[./-]', '_', name)}": value for name, value in labels}
        own = {"job": "workers", "namespace": "lab", "pod": pod.component, "endpoint": port}
        return {"targets": [f"{pod.address}:{pod.ports[port]}"], "labels": meta | own}

    chosen = [pod for pod in running if selects(monitor["selector"], pod.manifest)]
    return [
        {
            "job_name": each["port"],
            "static_configs": [target(pod, each["port"]) for pod in chosen if each["port"] in pod.ports],
            "relabel_configs": rules(each["relabelings"]),
            "metric_relabel_configs": rules(each.get("metricRelabelings", [])),
        }
        for each in monitor["podMetricsEndpoints"]
    ]


def check_monitoring(fleet, folder):
    """Each worker's two ports are one guarded worker to the alerts, and each of the guard's series is there once."""
    monitor = render(CPU, **fleet.values, monitoring={"podMonitor": {"enabled": True}})["PodMonitor/workers"]["spec"]
    prometheus = Prometheus(folder, scrape_jobs(monitor, list(fleet.node.pods.values())))
    try:
        prometheus.wait()
        at = prometheus.moment()

        def by_role(expr):
            return sorted(series["metric"]["sglang_role"] for series in prometheus.query(expr, at))

        assert by_role("sglang_guard_info") == by_role("sglang:context_len") == ["decode", "prefill"]
        assert by_role("sglang_guard_info and on (job, instance) sglang:context_len") == ["decode", "prefill"]
        assert by_role('sglang_guard_handoffs_total{result="verified"} > 0') == ["decode"]
        assert [rule["alert"] for rule in RULES if prometheus.query(rule["expr"], at)] == []
    finally:
        prometheus.stop()


@full
def test_a_rust_pair_with_keys_and_signed_salts_passes_helm_test_and_is_monitored(plane, tmp_path):
    given = {"apiKey": "api", "adminApiKey": "admin", "tenantSecret": "secret", "tenantSigningKey": "signing"}
    with new_fleet(plane, "rust", "1.0.1") as fleet:
        del fleet.node.image["GUARD_LAB_FORK"]  # a Rust prefill's forked scheduler exports no metrics, also on stock
        fleet.values |= {"sglang": {"frontEnd": "rust"}, "router": {"command": [str(home.SMG), "launch"]}}
        references = {value: key(name) for value, name in given.items()}
        fleet.upgrade(decode=PAIR["decode"], guard={"tenantSource": "cache-salt"}, secrets=references)
        fleet.settle()
        passed, output = fleet.test()
        print(output)
        assert passed
        for check in ("workers", "protections", "generation", "over-long", "tenants"):
            assert f"pass {check} " in " ".join(output.split())
        check_monitoring(fleet, tmp_path)


@full
@pytest.mark.parametrize(("router", "result"), [("smg", "pass"), ("sglang-router", "note")])
def test_a_rust_worker_with_the_default_tenants_passes_and_is_told_if_its_router_drops_the_salt(plane, router, result):
    with new_fleet(plane, f"rust-{router}", "1.0.1") as fleet:
        del fleet.node.image["GUARD_LAB_FORK"]
        fleet.values |= {"router": {"command": [str(home.SMG), "launch"]}} if router == "smg" else {}
        fleet.upgrade(topology="ordinary", sglang={"frontEnd": "rust"})
        fleet.settle()
        passed, output = fleet.test()
        assert (passed, f"{result} tenants " in " ".join(output.split())) == (True, True), output


@full
def test_a_grpc_pair_passes_helm_test_and_is_monitored(plane, tmp_path):
    with new_fleet(plane, "grpc", "0.5.21", home.grpc_servicer("0.5.21")) as fleet:
        fleet.values |= {"sglang": {"frontEnd": "grpc"}, "router": {"command": [str(home.SMG), "launch"]}}
        uncached = {"args": {"disable-radix-cache": True}}  # or tenants would share it, and the test would fail
        fleet.upgrade(prefill=uncached, decode=PAIR["decode"], secrets={"apiKey": key("api")})
        fleet.settle()
        passed, output = fleet.test()
        print(output)
        assert passed
        for check in ("workers", "protections", "generation", "over-long"):
            assert f"pass {check} " in " ".join(output.split())
        check_monitoring(fleet, tmp_path)
