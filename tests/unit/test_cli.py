import sys

import pytest

from sglang_guard import cli
from sglang_guard.inspect.findings import BadInput


@pytest.mark.parametrize("tool", ["audit", "drill", "probe", "exposure"])
@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (BadInput("no such column"), 2, "no such column"),
        (MemoryError(), 2, "out of memory"),
        (KeyError("made-up secret"), 3, "internal error (KeyError)"),
        (RecursionError(), 3, "internal error (RecursionError)"),
    ],
)
def test_a_crash_is_never_a_finding(tool, error, code, message, monkeypatch, capsys):
    def main(_):
        raise error

    monkeypatch.setattr(f"sglang_guard.inspect.{tool}.main", main)
    with pytest.raises(SystemExit) as ended:
        cli.main([tool])
    said = capsys.readouterr().err
    assert (ended.value.code, f"sglang-guard {tool}: {message}" in said, "secret" in said) == (code, True, False)


def test_nor_is_a_missing_package(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sglang_guard.inspect.audit", None)
    with pytest.raises(SystemExit) as ended:
        cli.main(["audit"])
    assert (ended.value.code, "ModuleNotFoundError" in capsys.readouterr().err) == (3, True)
