"""Runs tests/contract/inside in each real release. One process can import only one."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sglang_guard.policy.releases import TESTED
from tests.lab import home

CONTRACT = Path(__file__).with_name("inside")


def check(release):
    return subprocess.run(
        [home.PYTHON, "-m", "pytest", "-q", "--tb=short", "--noconftest", "-W", "ignore", CONTRACT],
        env={**home.environment(release), "GUARD_LAB_RELEASE": release},
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def runs(request):
    chosen = [item.callspec.params["release"] for item in request.session.items if item.path == Path(__file__)]
    with ThreadPoolExecutor(2) as pool:
        yield {release: pool.submit(check, release) for release in chosen}


@pytest.mark.parametrize("release", TESTED)
def test_the_release_keeps_the_contract(runs, release):
    result = runs[release].result()
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
