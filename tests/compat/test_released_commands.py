"""The release's commands keep their flags, and their reports keep their keys. These tests need no cluster."""

import json
import re

import pytest

from tests.compat.released import keys, lost, python, tool
from tests.lab.home import CHECKOUT

COMMANDS = {
    "sglang-guard": ["-m", "sglang_guard.cli"],
    **{name: ["-m", "sglang_guard.cli", name] for name in ("audit", "probe", "exposure")},
    **{name: ["-m", f"sglang_guard.{name}"] for name in ("inspect.ready", "inspect.smoke", "kv.bench")},
    "launch": ["-c", "from sglang_guard import config; print(config.help_text())"],  # without SGLang's own flags
}


def offered(help_text):
    """The flags and commands that a help text lists, and each flag's choices."""
    found = set(re.findall(r"^ {2,4}(?:-\w, )?(--[\w-]+|[a-z]+(?=  ))", help_text, re.M))
    for flag, choices in re.findall(r"(--[\w-]+) \{(.*?)\}", help_text):
        found |= {f"{flag}={choice}" for choice in choices.split(",")}
    return found


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag(released, name):
    old, new = (offered(python(code, *COMMANDS[name], "--help")) for code in (released, CHECKOUT))
    assert lost(old, new) == []


def test_the_kernel_benchmark_runs():
    assert "GB/s" in python(CHECKOUT, "-m", "sglang_guard.kv.bench", "--device=cpu", "--tokens=256")


def test_the_keys_of_an_audit_of_logs(released):
    logs = sorted(released.glob("tests/unit/fixtures/audit/*"))
    old, new = (json.loads(tool(code, "audit", "--json", *logs)) for code in (released, CHECKOUT))
    assert (new["format"], lost(keys(old), keys(new))) == (old["format"], [])


def test_the_keys_and_columns_of_an_exposure_report(released, tmp_path):
    def run(code, table):
        logs = sorted(released.glob("tests/unit/fixtures/exposure/*"))
        report = tool(code, "exposure", "--json", "--pool=512", f"--csv={table}", *logs)
        return json.loads(report), table.read_text("utf-8-sig").splitlines()[0].split(",")

    (old, old_columns), (new, columns) = run(released, tmp_path / "old.csv"), run(CHECKOUT, tmp_path / "new.csv")
    assert old["requests"]
    assert (new["format"], lost(keys(old), keys(new))) == (old["format"], [])
    assert columns[: len(old_columns)] == old_columns
