"""`python3 -m tests.lab.install.releases [RELEASE...]`: set the lab up. Needs only the standard library."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from sglang_guard.policy.releases import TESTED
from tests.lab import home
from tests.lab.home import HOME, PYTHON

_REQUIREMENTS = Path(__file__).with_name("requirements.txt")
_NEWER = (
    "transformers==5.19.0",
    "tokenizers==0.23.2",
    "xgrammar==0.2.9",
    "openai==2.8.0",
    "meteorjson==3.13.0",
)
_STACKS = {
    "dynamo": ("ai-dynamo==1.6.1", "ai-dynamo-runtime==1.6.1", "redis==8.2.1"),
    "grpc": ("smg-grpc-servicer==0.14.1", "smg-grpc-proto==0.4.28"),
    "grpc-0.5.18": ("smg-grpc-servicer==0.12.0", "smg-grpc-proto==0.4.20"),
    "grpc-0.5.20": ("smg-grpc-servicer==0.13.0", "smg-grpc-proto==0.4.22"),
    "ray": ("ray==2.61.0",),
}
_TOOLS = {"g++": "g++"}
_TEST_TOOLS = {"patch": "patch", "git": "git", "promtool": "prometheus", "ip": "iproute2", "nft": "nftables"}
# Mooncake links these even when it only uses TCP.
_LIBRARIES = {"libibverbs.so.1": "libibverbs1", "libnuma.so.1": "libnuma1", "libcurl.so.4": "libcurl4"}


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, cwd=home.CHECKOUT)


def step(name: str, recipe: str, result: Path, work: Callable[[], None]) -> None:
    """Do the work unless it was finished before, from the same recipe."""
    stamp = HOME / "stamps" / name.replace(" ", "-")
    digest = hashlib.sha256(recipe.encode()).hexdigest()
    if result.exists() and stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Installing {name} ...", flush=True)
    began = time.monotonic()
    stamp.unlink(missing_ok=True)
    work()
    stamp.parent.mkdir(parents=True, exist_ok=True)
    stamp.write_text(digest)
    print(f"  done in {time.monotonic() - began:.0f} s", flush=True)


def _system_packages(tools: dict[str, str]) -> None:
    path = f"{os.environ.get('PATH', '')}:/usr/sbin"  # which only root has on its path
    missing = [package for tool, package in tools.items() if shutil.which(tool, path=path) is None]
    for library, package in _LIBRARIES.items():
        try:
            ctypes.CDLL(library)
        except OSError:
            missing.append(package)
    if not missing:
        return
    if shutil.which("apt-get") is None:
        raise SystemExit(f"Install your distribution's equivalent of: {' '.join(missing)}")
    print(f"Installing system packages: {' '.join(missing)} ...", flush=True)
    root = [] if os.geteuid() == 0 else ["sudo"]
    run(*root, "apt-get", "update", "-qq")
    run(*root, "apt-get", "install", "-y", "-qq", "--no-install-recommends", *missing)
    if "prometheus" in missing and Path("/run/systemd/system").exists():  # the tests start their own
        run(*root, "systemctl", "disable", "--now", "prometheus")


def _install_uv() -> None:
    run(sys.executable, "-m", "pip", "install", "-q", "--upgrade", "--target", HOME / "uv", "uv")


def _environment(name: str, *packages: str | Path) -> None:
    run(home.UV, "venv", "-q", "--allow-existing", "--python", "3.11", HOME / name)
    run(home.UV, "pip", "install", "--python", HOME / name, *packages)


def _folder(target: Path, *packages: str) -> None:
    run(home.UV, "pip", "install", "-q", "--python", PYTHON, "--no-deps", "--target", target, *packages)


def main(releases: list[str]) -> None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise SystemExit("The lab needs Linux on x86-64.")
    if unknown := set(releases) - set(TESTED):
        raise SystemExit(f"Not a tested release: {', '.join(sorted(unknown))}. Choose from {', '.join(TESTED)}.")
    for_demo = releases == ["0.5.19"]
    _system_packages(_TOOLS if for_demo else _TOOLS | _TEST_TOOLS)
    step("uv", "", home.UV, _install_uv)
    pins = _REQUIREMENTS.read_text()
    step(
        "torch and the other libraries",
        pins,
        PYTHON,
        partial(_environment, "base", "--no-deps", "-r", _REQUIREMENTS),
    )
    project = f"{home.CHECKOUT}{pins}{(home.CHECKOUT / 'pyproject.toml').read_text()}"
    install_project = partial(_environment, "base", "-q", "--no-deps", "--reinstall", "-e", home.CHECKOUT)
    step("sglang-guard", project, PYTHON.with_name("sglang-guard"), install_project)
    for release in releases:
        folder = home.release_folder(release)
        step(f"SGLang {release}", "", folder, partial(_folder, folder, f"sglang=={release}"))
    if not for_demo:
        step("libraries for later releases", str(_NEWER), home.NEWER, partial(_folder, home.NEWER, *_NEWER))
        step("smg", "1.13.0", home.SMG, partial(_environment, "smg", "-q", "smg==1.13.0"))
        for name, packages in _STACKS.items():
            step(name, str(packages), home.STACKS / name, partial(_folder, home.STACKS / name, *packages))
        # The second has words to learn.
        sources = "tests/lab/install/models.py", "sglang_guard/inspect/probe/prompts.py"
        recipe = pins + "".join((home.CHECKOUT / source).read_text() for source in sources)
        make = partial(run, PYTHON, "-m", "tests.lab.install.models")
        step("the tiny models", recipe, home.model_folder("llama"), make)


if __name__ == "__main__":
    try:
        main(sys.argv[1:] or list(TESTED))
    except subprocess.CalledProcessError as error:
        raise SystemExit(f"Set-up failed at: {' '.join(map(str, error.cmd))}") from None
