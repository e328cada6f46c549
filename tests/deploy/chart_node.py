"""In place of a Kubernetes node: runs each pod's command as a local process, on a loopback address of its own.

The lab's environment stands for the image, and text replacement for mounts and for the router's DNS name.
Start-up and readiness probes, preStop hooks and SIGTERM are as in the pod's spec. Of the roll-out's gate, only the
probe runs. Nothing else is applied.
"""

import contextlib
import itertools
import os
import random
import re
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import requests

from tests.deploy.chart_helm import container, selects
from tests.lab import home
from tests.lab.cluster.mount import Mount
from tests.lab.cluster.processes import Process

_addresses = itertools.count(2)
_NETWORK = f"127.{random.randrange(1, 255)}.{random.randrange(255)}"
_GRPC_PROBE = """
import sys, grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
health = health_pb2_grpc.HealthStub(grpc.insecure_channel(sys.argv[1]))
reply = health.Check(health_pb2.HealthCheckRequest(service=sys.argv[2]), timeout=25)
sys.exit(reply.status != reply.SERVING)
"""


def pod_status(pod, started, ready, seconds_ago=0):
    """As the kubelet reports it. The gate has started if the pod is ready."""
    since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - seconds_ago))
    names = [each["name"] for each in pod["spec"]["containers"]]
    return {
        "conditions": [{"type": "Ready", "status": str(ready), "lastTransitionTime": since}],
        "containerStatuses": [
            {"name": name, "started": ready if name == "rollout-gate" else started} for name in names
        ],
    }


class Pod:
    def __init__(self, node, pod):
        self._node, self._plane, self._spec = node, node.plane, pod["spec"]
        self.manifest, self.name = pod, pod["metadata"]["name"]
        self.component = pod["metadata"]["labels"]["app.kubernetes.io/component"]
        self._path, self._container = f"{node.path}/pods/{self.name}", container(pod)
        self._folder = self._plane.folder / pod["metadata"]["uid"]
        self.address = f"{_NETWORK}.{next(_addresses)}"
        self.ports = {port["name"]: port["containerPort"] for port in self._container.get("ports", [])}
        self.url = f"http://{self.address}:{self.ports.get('http')}"
        self.deleted = threading.Event()
        self.revision = pod["metadata"]["labels"].get("sglang-guard/revision")
        self.process, self.started, self.ready, self.probe_output = None, False, False, ""

    def run(self):
        binding = {"metadata": {"name": self.name}, "target": {"kind": "Node", "name": "lab"}}
        self._plane.must("POST", f"{self._path}/binding", binding)
        variables = self._variables(self._container)
        self._env = {**self._node.image, **variables, **self._credentials()}
        places = {**self._mount(), **self._services()}
        command = [_expand(word, variables) for word in self._container["command"] + self._container.get("args", [])]
        for inside, here in places.items():
            command = [word.replace(inside, here) for word in command]
        self.process = Process(f"pod-{self.component}", int(self.address.split(".")[-1]), command, self._env)
        try:
            self._gate = self._gate_probe()
            self._report("Running")
            self._watch()
        finally:
            self.process.stop()

    def _watch(self):
        child = self.process.child
        while child.poll() is None and not self.deleted.is_set():
            if not self.started and self._passes(self._container.get("startupProbe")):
                self.started = True
                self._report("Running")
            if self.started and self._gate and self._passes(*self._gate):
                self._gate = None
            if self.started and not (self._gate or self.ready) and self._passes(self._container.get("readinessProbe")):
                self.ready = True
                self._report("Running")
            if self._node.closing.wait(0.3 if self.ready else 2):
                return
        self.ready = False
        if not self.deleted.is_set():
            self._report("Failed" if child.returncode else "Succeeded")
            return
        self._passes(self._container.get("lifecycle", {}).get("preStop"))
        child.terminate()
        while child.poll() is None and not self._node.closing.wait(0.3):
            pass
        self._plane.call("DELETE", self._path, gracePeriodSeconds=0)

    def _passes(self, action, env=None):
        if action is None:
            return True
        if "exec" in action:
            done = subprocess.run(action["exec"]["command"], env=env or self._env, capture_output=True, text=True)
            self.probe_output = done.stderr
            return done.returncode == 0
        if "grpc" in action:
            target = [f"{self.address}:{action['grpc']['port']}", action["grpc"]["service"]]
            return subprocess.run(["python3", "-c", _GRPC_PROBE, *target], env=self._env).returncode == 0
        with contextlib.suppress(requests.RequestException):
            url = f"http://{self.address}:{self.ports[action['httpGet']['port']]}{action['httpGet']['path']}"
            return requests.get(url, timeout=action["timeoutSeconds"]).ok
        return False

    def _gate_probe(self):
        """The gate's probe and its variables, if the pod has one."""
        gate = self._spec["containers"][-1]
        if gate["name"] != "rollout-gate":
            return None
        ((inside, files),) = self._projected(gate).items()
        here = str(Mount(self._folder / "gate", **files).folder)
        api = {"KUBERNETES_SERVICE_HOST": home.LOOPBACK, "KUBERNETES_SERVICE_PORT": str(self._plane.port)}
        variables = {name: value.replace(inside, here) for name, value in self._variables(gate).items()}
        command = [word.replace(inside, here) for word in gate["startupProbe"]["exec"]["command"]]
        return {"exec": {"command": command}}, {**self._node.image, **api, **variables}

    def _report(self, phase):
        status = {"phase": phase, "podIP": self.address, "podIPs": [{"ip": self.address}]}
        status |= pod_status(self.manifest, self.started, self.ready)
        self._plane.must("PATCH", f"{self._path}/status", {"status": status})

    def _variables(self, container):
        variables, fields = {}, {"status.podIP": self.address, "metadata.name": self.name}
        for entry in container["env"]:
            if "value" in entry:
                variables[entry["name"]] = _expand(entry["value"], variables)
            elif secret := entry["valueFrom"].get("secretKeyRef"):
                variables[entry["name"]] = self._read("secrets", secret["name"], secret["key"]).decode()
            else:
                variables[entry["name"]] = fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
        return variables

    def _read(self, *where):
        return self._plane.read_key(self._node.namespace, *where)

    def _credentials(self):
        if self._spec.get("automountServiceAccountToken") is False:
            return {}
        return {"KUBECONFIG": str(self._plane.kubeconfig(self.name, self._token()))}

    def _token(self):
        return self._plane.token(self._node.namespace, self._spec["serviceAccountName"])

    def _projected(self, container):
        """The files of the projected volumes that the chart makes, by where they are mounted."""
        volumes = {volume["name"]: volume for volume in self._spec.get("volumes", [])}
        return {
            mount["mountPath"]: {
                item["path"]: self._read(f"{kind.lower()}s", files["name"], item["key"]).decode()
                if "items" in files
                else self._token()
                for source in volumes[mount["name"]]["projected"]["sources"]
                for kind, files in source.items()
                for item in files.get("items", [files])
            }
            for mount in container.get("volumeMounts", [])
            if "projected" in volumes[mount["name"]] and not mount["name"].startswith("kube-api-access")
        }

    def _mount(self):
        self._files = self._projected(self._container)
        self._mounts = {path: Mount(self._folder / path.strip("/"), **files) for path, files in self._files.items()}
        return {path: str(mount.folder) for path, mount in self._mounts.items()}

    def sync_files(self):
        """What the kubelet does about once a minute."""
        before, self._files = self._files, self._projected(self._container)
        for path, files in self._files.items():
            if files != before[path]:
                self._mounts[path].update(**files)

    def _services(self):
        return {
            f"//{service['metadata']['name']}:{port['port']}": f"//{pod.address}:{pod.ports[port['targetPort']]}"
            for service in self._plane.must("GET", f"{self._node.path}/services")["items"]
            for port in service["spec"]["ports"]
            for pod in list(self._node.pods.values())
            if pod.ready and selects({"matchLabels": service["spec"]["selector"]}, pod.manifest)
        }


def _expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda match: variables.get(match[1], match[0]), text)


class Node:
    """Runs the pods of one namespace until the `with` block ends."""

    def __init__(self, plane, namespace, release, *libraries):
        self.plane, self.namespace, self.path = plane, namespace, f"/api/v1/namespaces/{namespace}"
        variables = home.environment(release, *libraries)
        lab = {name: value for name, value in variables.items() if not name.startswith("KUBE")}
        path = f"{home.PYTHON.parent}{os.pathsep}{os.environ['PATH']}"
        self.image = {**lab, "PATH": path, "GUARD_LAB_FORK": "1", "NO_PROXY": "*", "no_proxy": "*"}
        self.pods, self.closing = {}, threading.Event()
        self.has_room_for = lambda pod: True  # a test may keep pods pending
        self._threads = ThreadPoolExecutor(32)

    def __enter__(self):
        self._work = [self._threads.submit(self._schedule)]
        return self

    def __exit__(self, *_):
        self.closing.set()
        for work in self._work:  # the scheduler is first, so the list is whole before the rest is read
            work.exception()
        for work in self._work:
            work.result()

    def _schedule(self):
        while not self.closing.wait(0.5):
            for pod in self.plane.must("GET", f"{self.path}/pods")["items"]:
                uid, deleted = pod["metadata"]["uid"], "deletionTimestamp" in pod["metadata"]
                if uid not in self.pods and not self.has_room_for(pod):
                    continue
                if uid not in self.pods:
                    self.pods[uid] = Pod(self, pod)
                    self._work.append(self._threads.submit(self.pods[uid].run))
                if deleted:
                    self.pods[uid].deleted.set()

    def newest(self, component):
        return [pod for pod in list(self.pods.values()) if pod.component == component][-1]

    def describe(self):
        pods = [pod for pod in list(self.pods.values()) if pod.process and not pod.ready]
        return "\n".join(f"{pod.name} is not ready. {pod.probe_output}{pod.process.log()[-1500:]}" for pod in pods)

    def check(self):
        """Raise what went wrong in the node, or in a server that has ended unasked."""
        for work in list(self._work):
            if work.done():
                work.result()
        for pod in list(self.pods.values()):
            if pod.ports and pod.process and pod.process.child.poll() is not None and not pod.deleted.is_set():
                raise AssertionError(f"{pod.name} ended; its log ends:\n{pod.process.log()[-3000:]}")
