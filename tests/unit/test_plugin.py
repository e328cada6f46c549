"""The plugin before it starts the guard. tests/e2e/test_shapes.py has it in a server."""

import os
import subprocess
import sys

import pytest

from sglang_guard import plugin
from tests.lab.home import CHECKOUT


def test_a_plugin_that_is_off_needs_no_library():
    """`-S` leaves out site-packages, as when Python reads sglang_guard.pth before the other site folders."""
    script = "import os; from sglang_guard import plugin; plugin.register(); plugin._stay_listed()"
    command = [sys.executable, "-S", "-c", f"{script}; print(os.environ['SGLANG_PLUGINS'])"]
    done = subprocess.run(command, cwd=CHECKOUT, env={"SGLANG_PLUGINS": "another"}, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("another,sglang_guard\n", "")


def test_a_switch_that_says_off_starts_nothing(monkeypatch):
    monkeypatch.setenv("SGLANG_GUARD_ENABLE", "off")
    monkeypatch.setenv("SGLANG_GUARD_POOL", "not read")
    before = dict(os.environ)
    plugin.register()
    assert dict(os.environ) == before


@pytest.mark.parametrize(("enable", "named"), [("ture", "SGLANG_GUARD_ENABLE"), ("on", "SGLANG_GUARD_POOL")])
def test_a_bad_variable_stops_the_server(monkeypatch, enable, named):
    monkeypatch.setenv("SGLANG_GUARD_ENABLE", enable)
    monkeypatch.setenv("SGLANG_GUARD_POOL", "clam")
    with pytest.raises(SystemExit, match=f"sglang-guard: {named}: unknown value"):
        plugin.register()
