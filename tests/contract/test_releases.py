"""Runs tests/contract/inside in each real release. One process can import only one."""

import subprocess
from pathlib import Path

import pytest

from sglang_guard.lab import home
from sglang_guard.policy.releases import TESTED

CONTRACT = Path(__file__).with_name("inside") / "contract.py"


@pytest.mark.parametrize("release", TESTED)
def test_the_release_keeps_the_contract(release):
    result = subprocess.run(
        [home.PYTHON, "-m", "pytest", "-q", "--tb=short", "--noconftest", "-W", "ignore", CONTRACT],
        env={**home.environment(release), "GUARD_LAB_RELEASE": release},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
