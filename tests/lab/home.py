"""Where the lab keeps what it installs, and how a process finds one release in it."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from sglang_guard.policy.releases import TESTED

HOME = Path(os.environ.get("GUARD_LAB") or Path.home() / ".cache" / "sglang-guard").absolute()
PYTHON = HOME / "base" / "bin" / "python"
UV = HOME / "uv" / "bin" / "uv"
SMG = HOME / "smg" / "bin" / "smg"
NEWER = HOME / "newer"  # packages that later releases need in newer versions than the base has
STACKS = HOME / "stacks"  # Dynamo, smg's gRPC servicer and Ray, each in a folder of its own
SITE = Path(__file__).with_name("site")
CHECKOUT = Path(__file__).parents[2]
LOOPBACK = "127.0.0.1"

_CPU = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "MOONCAKE_PROTOCOL": "tcp",
    "MC_FORCE_TCP": "1",
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "tcp,self",
    "TRITON_INTERPRET": "1",
    "SGLANG_NCCL_SO_PATH": "/nonexistent",
    "CUDA_VISIBLE_DEVICES": "",
    "SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT": "300",  # on two cores, imports outlast the default
    "HF_HUB_OFFLINE": "1",
    "NO_PROXY": "127.0.0.1",
}


def release_folder(release: str) -> Path:
    return HOME / "sglang" / release


def model_folder(name: str) -> Path:
    return HOME / "models" / name


def libraries(release: str) -> list[Path]:
    return [NEWER] if TESTED.index(release) >= TESTED.index("0.5.22") else []


def grpc_servicer(release: str) -> Path:
    return STACKS / ("grpc" if TESTED.index(release) >= TESTED.index("0.5.21") else f"grpc-{release}")


def variables(path: list[Path]) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        # Without cached bytecode a worker takes twice as long to start.
        if name != "PYTHONDONTWRITEBYTECODE" and not name.lstrip("_").startswith("SGLANG_")
    }
    return {**inherited, **_CPU, "PYTHONPATH": os.pathsep.join(map(str, path))}


def environment(release: str, *first: Path, address: str = LOOPBACK) -> dict[str, str]:
    """The variables for a process that runs this release on a CPU, with `first` ahead of it on the path."""
    shims = {"GUARD_LAB_RELEASE_SHIMS": "plain_indices"} if release == "0.5.23" else {}
    addresses = {"SGLANG_HOST_IP": address, "MC_TCP_BIND_ADDRESS": address}
    return variables([*first, release_folder(release), SITE, CHECKOUT, *libraries(release)]) | addresses | shims


def copy_release(release: str, parent: Path) -> Path:
    """A copy to alter. Put it first on a worker's path."""
    return Path(shutil.copytree(release_folder(release), parent / release))
