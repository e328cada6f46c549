"""A real Kubernetes control plane on loopback: etcd, kube-apiserver and the controllers. It has no node."""

import base64
import contextlib
import json
import secrets
import signal

import requests
from Cryptodome.PublicKey import RSA

from tests.deploy.chart_helm import helm
from tests.lab.cluster.processes import Process, free_port
from tests.lab.install.deploy_tools import BIN

_CONTROLLERS = "deployment,replicaset,serviceaccount,disruption,job,root-ca-cert-publisher"


class ControlPlane:
    def __init__(self, folder):
        self.folder, self.port, self._token = folder, free_port(), secrets.token_hex()
        self._certificate = folder / "apiserver.crt"

    def call(self, method, path, body=None, token=None, **query):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        with requests.Session() as session:
            session.trust_env = False
            return session.request(
                method,
                f"https://127.0.0.1:{self.port}{path}",
                data=None if body is None else json.dumps(body),
                params=query,
                headers={"Authorization": f"Bearer {token or self._token}", "Content-Type": kind},
                verify=str(self._certificate),
                timeout=120,
            )

    def must(self, *arguments, **query):
        response = self.call(*arguments, **query)
        assert response.ok, response.text
        return response.json()

    def helm(self, *arguments, **options):
        return helm(*arguments, kubeconfig=self.kubeconfig("admin", self._token), **options)

    def kubeconfig(self, name, token):
        cluster = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": str(self._certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "current-context": "lab",
        }
        path = self.folder / f"{name}.kubeconfig"
        if not path.exists():
            path.touch(0o600)
            path.write_text(json.dumps(config))
        return path

    def token(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.must("POST", path, {"spec": {"expirationSeconds": 7200}})["status"]["token"]

    def add_namespace(self, name, **labels):
        self.must("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        # The controller adds it too, but a pod must not come first.
        self.call("POST", f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}})

    def read_key(self, namespace, kind, name, key):
        found = self.must("GET", f"/api/v1/namespaces/{namespace}/{kind}/{name}")
        if kind == "configmaps" and "data" in found:
            return found["data"][key].encode()
        return base64.b64decode(found["data" if kind == "secrets" else "binaryData"][key])

    @contextlib.contextmanager
    def running(self):
        with contextlib.ExitStack() as exits:
            # As after Ctrl-C, so that nothing is left running.
            exits.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))

            def start(name, port, flags):
                process = Process(name, port, [BIN / name, *(f"--{k}={v}" for k, v in flags.items())], {})
                exits.callback(process.stop)
                return process

            store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
            etcd = {"listen-client-urls": store, "advertise-client-urls": store, "listen-peer-urls": peer}
            etcd |= {"initial-advertise-peer-urls": peer, "initial-cluster": f"default={peer}"}
            start("etcd", self.port, {**etcd, "data-dir": self.folder / "etcd", "unsafe-no-fsync": "true"})
            (self.folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
            (self.folder / "accounts.key").write_bytes(RSA.generate(2048).export_key())
            server = start("kube-apiserver", self.port, self._flags(store))
            server.is_ready = self._is_ready
            server.wait()
            controllers = {"kubeconfig": self.kubeconfig("admin", self._token), "controllers": _CONTROLLERS}
            controllers["root-ca-file"] = self._certificate
            start("kube-controller-manager", self.port, {**controllers, "secure-port": 0, "leader-elect": "false"})
            yield self

    def _flags(self, store):
        return {
            "etcd-servers": store,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self.port,
            "endpoint-reconciler-type": "none",  # it refuses a loopback address
            "cert-dir": self.folder,
            "token-auth-file": self.folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": self.folder / "accounts.key",
            "service-account-signing-key-file": self.folder / "accounts.key",
            "service-cluster-ip-range": "10.0.0.0/24",
        }

    def _is_ready(self):
        with contextlib.suppress(OSError):  # also before it has written its certificate
            return self.call("GET", "/readyz").ok
        return False
