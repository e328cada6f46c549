"""Starts `python -m MODULE` as a fork of a process that has already imported torch and the other large libraries.

Those imports are two thirds of a worker's start. SGLang and the guard are never preloaded, so each worker still imports
them itself, in the usual order and with its own environment.
"""

from __future__ import annotations

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from tests.lab import home
from tests.lab.cluster import network

_LIBRARIES = (
    *("torch", "torch._dynamo", "torch._inductor.compile_fx", "torch.distributed.tensor", "torchvision", "triton"),
    *("transformers.modeling_utils", "transformers.processing_utils", "transformers.models.auto.processing_auto"),
    *("transformers.models.auto.modeling_auto", "scipy.optimize", "openai.types.responses", "fastapi", "aiohttp"),
)
_MAX_MESSAGE = 1 << 17
_lock = threading.Lock()


class Child:
    """The part of Popen that the lab uses. The process has a session of its own, and the caller's network."""

    def __init__(self, release: str, args: Sequence[str], env: Mapping[str, str], cwd: Path, log: IO[bytes]) -> None:
        self.args = args
        self.returncode: int | None = None
        self._reports, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, _lock, open(network.CURRENT) as namespace:
            message = json.dumps({"args": args, "env": env, "cwd": str(cwd)}).encode()
            files = [log.fileno(), theirs.fileno(), namespace.fileno()]
            socket.send_fds(_parent(tuple(home.libraries(release))), [message], files)
        self.pid = int(self._reports.recv(32))

    def poll(self, timeout: float | None = 0) -> int | None:
        if self.returncode is None and select.select([self._reports], [], [], timeout)[0]:
            with self._reports:
                self.returncode = int(self._reports.recv(32))
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        if (code := self.poll(timeout)) is None:
            raise subprocess.TimeoutExpired(self.args, timeout or 0)
        return code

    def terminate(self) -> None:
        os.kill(self.pid, signal.SIGTERM)


def warm_up(release: str) -> None:
    with _lock:
        _parent(tuple(home.libraries(release)))


@functools.cache
def _parent(libraries: tuple[Path, ...]) -> socket.socket:
    """One for each set of libraries. It ends when this process does."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        parent = subprocess.Popen(
            [home.PYTHON, "-m", __name__],
            env=home.variables([home.CHECKOUT, *libraries]),
            cwd=home.HOME,
            stdin=theirs.fileno(),
            start_new_session=True,
        )
    atexit.register(parent.terminate)
    return ours


def _serve() -> None:
    gc.disable()
    for name in _LIBRARIES:
        importlib.import_module(name)
    gc.freeze()  # or a child's first collection would copy every page
    gc.enable()
    requests = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while (received := socket.recv_fds(requests, _MAX_MESSAGE, 3))[0]:
        message, (log, reports, namespace) = received[:2]
        if os.fork() == 0:  # this one only waits, to report the exit code
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.dup2(os.open(os.devnull, os.O_RDONLY), requests.detach())
            os.dup2(log, 1)
            os.dup2(log, 2)
            if (pid := os.fork()) == 0:
                os.setsid()
                network.enter(namespace)
                os.write(reports, b"%d" % os.getpid())
                os.close(reports)
                return _run(**json.loads(message))
            os.write(reports, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)
        for file in (log, reports, namespace):
            os.close(file)


def _run(args: list[str], env: dict[str, str], cwd: str) -> None:
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:1] = [cwd, *env["PYTHONPATH"].split(os.pathsep)]
    for name in [name for name in sys.modules if name.partition(".")[0] == "sglang_guard"]:
        del sys.modules[name]  # the lab imported these, and the worker's path may lead to another version
    sys.argv = args[2:]
    runpy.run_path(str(home.SITE / "sitecustomize.py"))
    runpy.run_module(args[2], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _serve()
