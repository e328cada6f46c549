"""Real SGLang workers and real routers as child processes, on loopback or on the hosts of a private network."""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

import psutil
import requests
import yaml

from sglang_guard import ports
from tests.lab import home
from tests.lab.cluster import preloaded
from tests.lab.cluster.network import Host
from tests.lab.install import smollm

GUARD = ("-m", "sglang_guard.launch")
STOCK = ("-m", "sglang.launch_server")
Child = subprocess.Popen[bytes] | preloaded.Child

# The incident's set-up in small: a context of 1024 that prefill's pool cannot hold.
_COMMON = (
    "--device cpu --dtype float32 --attention-backend torch_native --sampling-backend pytorch "
    "--context-length 1024 --enable-metrics --sleep-on-idle --disable-custom-all-reduce --mem-fraction-static 0.5"
)
_ROLES = {
    "prefill": "--disaggregation-mode prefill --max-total-tokens 512",
    "decode": "--disaggregation-mode decode --max-total-tokens 1400 --num-reserved-decode-tokens 32 "
    "--disaggregation-decode-retraction-backup cpu_tensor",
    "ordinary": "--max-total-tokens 512",
}
_ports = itertools.cycle(range(20000 + random.randrange(4000), 30000, 7))  # below the ephemeral range


def free_port() -> int:
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := next(_ports)))
            return port


class Process:
    """A command in a process group of its own, with its output in a file.

    Linux may share the cores evenly between sessions, so priorities count only among processes without `own_session`.
    """

    def __init__(
        self,
        name: str,
        port: int,
        command: Sequence[str | Path],
        env: Mapping[str, str],
        own_session: bool = True,
        host: Host | None = None,
    ) -> None:
        self.address = host.address if host else home.LOOPBACK
        self.name, self.port, self.url = name, port, f"http://{self.address}:{port}"
        self.log_file = home.HOME / "logs" / f"{name}-{port}.log"
        self.log_file.parent.mkdir(parents=True, exist_ok=True)
        with self.log_file.open("wb") as log, host.entered() if host else contextlib.nullcontext():
            self.child = self._start(command, env, log, own_session)

    def _start(self, command: Sequence[str | Path], env: Mapping[str, str], log: IO[bytes], own_session: bool) -> Child:
        return subprocess.Popen(
            command,
            env=env,
            cwd=self.log_file.parent,  # outside the checkout
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=own_session,
            process_group=None if own_session else 0,
        )

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def is_ready(self) -> bool:
        raise NotImplementedError

    def wait(self, seconds: float = 400) -> None:
        deadline = time.monotonic() + seconds
        while not self.is_ready():
            if self.child.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{self.name} did not start; {self.log_file} ends:\n{self.log()[-3000:]}")
            time.sleep(0.2)

    def family(self) -> list[psutil.Process]:
        parent = psutil.Process(self.child.pid)
        return [parent, *parent.children(recursive=True)]

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.child.pid, number)

    def stop(self) -> None:
        family = []
        with contextlib.suppress(psutil.NoSuchProcess):  # it may be ending by itself
            family = self.family() if self.child.poll() is None else []
        self.signal(signal.SIGKILL)
        self.child.wait()
        deadline = time.monotonic() + 10  # until its ports are free again
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.02)


class Worker(Process):
    def __init__(
        self,
        role: str,
        flags: str = "",
        *,
        release: str,
        launcher: Sequence[str] = GUARD,
        model: str = "llama",
        env: Mapping[str, str] | None = None,
        path: Sequence[Path] = (),
        overlap: bool = False,
        fork: bool = True,
        replaces: Worker | None = None,
        own_session: bool = True,
        host: Host | None = None,
        front_end: str = "http",
    ) -> None:
        self.role, self.front_end = role, front_end
        address = host.address if host else home.LOOPBACK
        port = replaces.port if replaces else free_port()
        self.bootstrap_port: int = replaces.bootstrap_port if replaces else free_port()
        if front_end == "rust":
            self.bootstrap_port, env = port, {"SGLANG_RUST_SERVER": "1", **(env or {})}
        elif front_end == "grpc":
            # Before 0.5.21 the servicer tells the router of no tokenizer unless it is given one.
            flags = f"--smg-grpc-mode --tokenizer-path {home.model_folder(model)} {flags}"
            path, fork = [*path, home.grpc_servicer(release)], False
        folder = smollm.fetch() if model == "smollm" else home.model_folder(model)
        command = [
            *(str(home.PYTHON), *launcher, "--model-path", str(folder)),
            *("--served-model-name", "lab", "--host", address, "--port", str(port)),
            *("--disaggregation-bootstrap-port", str(self.bootstrap_port)),
            # SGLang would take an ephemeral port, which a client can get first. Each data-parallel group needs its own.
            *([] if "--dp-size" in flags else ["--nccl-port", str(free_port())]),
            *([] if overlap else ["--disable-overlap-schedule"]),
            *shlex.split(f"{_COMMON} {_ROLES[role]} {flags}"),
        ]
        variables = {**home.environment(release, *path, address=address), "GUARD_LAB_FAULTS": "1", **(env or {})}
        variables["GUARD_LAB_FORK"] = "1" if fork else ""
        if model in ("llama", "smollm"):  # importing every other model's code takes seconds
            others = (home.release_folder(release) / "sglang/srt/models").glob("*.py")
            unused = ",".join(file.stem for file in others if file.stem not in ("llama", "llama_eagle"))
            variables["SGLANG_DISABLED_MODEL_ARCHS"] = unused
        name = f"{release}-{'stock' if launcher == STOCK else 'guarded'}-{role}"
        variables = {key: value for key, value in variables.items() if value is not None}
        # Pages shared with a preloaded parent would look like growth to the soaks, which ask for the stock collector.
        is_measured = "GUARD_LAB_STOCK_GC" in variables and replaces is None
        plain = fork and launcher in (GUARD, STOCK) and not is_measured and "SGLANG_PLUGINS" not in variables
        self.may_slip = "GUARD_LAB_SLIP" in variables
        self._release, self._preloaded = release, plain and own_session
        super().__init__(name, port, command, variables, own_session, host)
        self.guard_url = self.url if front_end == "http" else f"http://{address}:{ports.default_status_port(port)}"

    def _start(self, command: Sequence[str | Path], env: Mapping[str, str], log: IO[bytes], own_session: bool) -> Child:
        if self._preloaded:
            return preloaded.Child(self._release, list(map(str, command)), env, self.log_file.parent, log)
        return super()._start(command, env, log, own_session)

    def is_ready(self) -> bool:
        log = self.log()
        return "The server is fired up" in log and (
            self.front_end == "http" or "-stock-" in self.name or "is active" in log
        )


class Router(Process):
    """`kind` is sglang-router (0.3.2, which waits for both legs) or smg."""

    def __init__(self, kind: str, *workers: Worker, flags: str = "", own_session: bool = True) -> None:
        port = free_port()
        self._workers, self._tokenizes = len(workers), workers[0].front_end == "grpc"
        command: list[str | Path] = [home.SMG, "launch"] if kind == "smg" else [home.PYTHON, "-m", _OLD_ROUTER]
        command += ["--pd-disaggregation", "--host", "127.0.0.1", "--port", str(port), *shlex.split(flags)]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port := free_port())]
        for worker in workers:
            command += [
                f"--{worker.role}",
                worker.url.replace("http", "grpc") if worker.front_end == "grpc" else worker.url,
            ]
            command += [str(worker.bootstrap_port)] if worker.role == "prefill" else []
        command += ["--model-path", home.model_folder("llama")] if self._tokenizes else []
        self.metrics_url = f"http://127.0.0.1:{metrics_port}"
        super().__init__(kind, port, command, {**os.environ, "HF_HUB_OFFLINE": "1"}, own_session)

    def is_ready(self) -> bool:
        try:
            listed = requests.get(f"{self.url}/workers", timeout=2).json()["workers"]
            has_tokenizer = not self._tokenizes or requests.get(f"{self.url}/readiness", timeout=2).ok
        except (requests.RequestException, KeyError):
            return False
        return has_tokenizer and sum(worker["is_healthy"] for worker in listed) >= self._workers


def chart_router_flags(kind: str) -> str:
    """What the chart gives a router by default. A test of the chart compares them."""
    args = yaml.safe_load((home.CHECKOUT / "launch/helm/sglang-guard/values.yaml").read_bytes())["router"]["args"]
    args |= {"disable-worker-overload-protection": True} if kind == "smg" else {}
    return " ".join(f"--{name}" if value is True else f"--{name} {value}" for name, value in args.items())


_OLD_ROUTER = "sglang_router.launch_router"
_ALARM = re.compile(r'"reason": "ownership"(?!.*"drill": true).*|ownership is unavailable. (?!It has never run).*')
_P = TypeVar("_P", bound=Process)


class Cluster:
    """Stops whatever it started on leaving the `with` block, also after Ctrl-C or SIGTERM."""

    def __init__(self, release: str, own_sessions: bool = True, **defaults: Any) -> None:
        self.release = release
        self._defaults = {"release": release, "own_session": own_sessions, **defaults}
        self._exits = contextlib.ExitStack()
        self._starting: list[Process] = []
        self._workers: list[Worker] = []

    def __enter__(self) -> Cluster:
        for number in (signal.SIGTERM, signal.SIGHUP):
            previous = signal.signal(number, lambda number, _: sys.exit(128 + number))
            self._exits.callback(signal.signal, number, previous)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        previous = signal.signal(signal.SIGINT, signal.SIG_IGN)  # a second Ctrl-C must not cut this short
        try:
            self._exits.close()
        finally:
            signal.signal(signal.SIGINT, previous)
        # A struck request is computed again, so no answer would show a false alarm.
        for worker in self._workers if error is None else ():
            if not worker.may_slip and worker.log_file.exists() and (alarm := _ALARM.search(worker.log())):
                raise AssertionError(f"{worker.log_file} has a false alarm: {alarm[0]}")

    def start(self, process: _P) -> _P:
        """Take over a process of another kind. `wait` waits for it."""
        self._starting.append(self._own(process))
        return process

    def _own(self, process: _P) -> _P:
        self._exits.callback(process.stop)
        return process

    def launch(self, role: str, flags: str = "", **options: Any) -> Worker:
        """Start a worker that is not expected to become ready."""
        self._workers.append(worker := self._own(Worker(role, flags, **{**self._defaults, **options})))
        return worker

    def worker(self, role: str, flags: str = "", **options: Any) -> Worker:
        """Start a worker. `wait` waits for it."""
        self._starting.append(worker := self.launch(role, flags, **options))
        return worker

    def router(self, kind: str, *workers: Worker, flags: str = "") -> Router:
        self.wait()
        router = self._own(Router(kind, *workers, flags=flags, own_session=self._defaults["own_session"]))
        router.wait()
        return router

    def wait(self) -> None:
        while self._starting:
            self._starting.pop().wait()
