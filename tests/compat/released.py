"""The released code, taken from git's history, and ways to compare what it gives with what today's gives."""

import subprocess
import sys

import pytest

from tests.lab import home
from tests.lab.home import CHECKOUT

COMMIT = "171a111"
# Not all of tests/: on a worker's path, its __init__.py would hide today's lab.
_PATHS = ("sglang_guard", "launch", "docs", "tests/deploy/chart_everything.yaml", "tests/unit/fixtures")


def unpack(folder):
    archive = subprocess.run(["git", "archive", COMMIT, *_PATHS], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        pytest.fail(
            f"These tests need commit {COMMIT} from git's history. Use a full clone, or run `git fetch --unshallow`. "
            f"git said: {archive.stderr.decode().strip()}",
            pytrace=False,
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def python(code, *arguments, stdin="", exits=(0,)):
    """The output of Python with the package in the folder `code`, which is the released one or this checkout."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=code,
        env=home.environment("1.0.1", code),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode in exits, "Traceback" in done.stderr) == (True, False), done.stdout + done.stderr
    return done.stdout


def tool(code, *arguments):
    """The output of `sglang-guard`, whatever its verdict."""
    return python(code, "-m", "sglang_guard.cli", *arguments, exits=(0, 1, 3))


def keys(value, path=""):
    """Every key in a JSON value, as a path. The name of a finding's check is a part of its keys' paths."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, f"{path}[]")}
    if isinstance(value, dict):
        path += value.get("check", "")
        return {key for name, item in value.items() for key in (f"{path}.{name}", *keys(item, f"{path}.{name}"))}
    return set()


def lost(old, new):
    """What the released code has and today's has not."""
    assert old, "nothing was found in the released code"
    return sorted(set(old) - set(new))
