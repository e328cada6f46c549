"""`python3 -m tests.lab.install.deploy_tools`: install what the chart's tests run. Needs only the standard library."""

from __future__ import annotations

import shutil
import subprocess

from tests.lab.home import HOME
from tests.lab.install.releases import run, step

BIN = HOME / "kubernetes" / "bin"
_PACKAGES = ("kubernetes-helm=4.2.0", "kubernetes-server=1.34.3", "etcd=3.4.16")


def _install() -> None:
    installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if installer is None:
        raise SystemExit(
            "The chart's tests need Helm, kube-apiserver and etcd from conda-forge. "
            "Put micromamba, mamba or conda on PATH, and run this again."
        )
    shutil.rmtree(BIN.parent, ignore_errors=True)  # what an interrupted run left
    run(installer, "create", "-q", "-y", "-p", BIN.parent, "--override-channels", "-c", "conda-forge", *_PACKAGES)


def main() -> None:
    try:
        step("Helm and Kubernetes", str(_PACKAGES), BIN / "helm", _install)
    except subprocess.CalledProcessError:
        raise SystemExit(f"Could not install {', '.join(_PACKAGES)} from conda-forge.") from None


if __name__ == "__main__":
    main()
