"""Start-up logs for the tests of `audit`, made from lines that real workers wrote."""

import gzip
import json
from pathlib import Path

import pytest

from sglang_guard.inspect import audit

FIXTURES = Path(__file__).parent / "fixtures/audit"
# As version 0.1.0 logs them.
SETTINGS = {"mode": "enforce", "pool": "clamp", "receipts": "require", "checks": {}, "allow_fake_transfer": False}
SETTINGS |= {"hold_pages": True, "scrub": False, "kv_digest": False, "tenant_source": "none"}


def log(name, **arguments):
    """A fixture's text, with some server arguments changed."""
    text = gzip.decompress((FIXTURES / f"{name}.log.gz").read_bytes()).decode()
    for key, value in arguments.items():
        before, found, after = text.partition(f"'{key}': ")
        assert found
        text = f"{before}{found}{value!r}{after[after.index(',') :]}"
    return text


def guarded(role, arguments=None, **settings):
    """The log of a worker with version 0.1.0 of the guard."""
    shown = {**SETTINGS, **settings}
    lines = log(f"guarded-{role}", **arguments or {}).replace("mode=enforce", f"mode={shown['mode']}").splitlines()
    return "".join(f"{line} settings={json.dumps(shown)}\n" if "is active" in line else f"{line}\n" for line in lines)


def protections(**states):
    """As a prefill or decode reports them, with the defaults unless stated."""
    states = dict.fromkeys(("pool", "admission", "receipt", "skip", "hold_pages"), "active") | states
    return {name: {"state": state, "reason": f"Because of {name}."} for name, state in states.items()}


def reporting(role, **states):
    """The log of a worker that reports its protections."""
    added = f"sglang-guard protections: {json.dumps(protections(**states))}\n"
    return "".join(
        line.replace("0.1.0", "0.2.0") + line[:22] + added if "is active" in line else line
        for line in guarded(role).splitlines(True)
    )


class Report:
    def __init__(self, code, text):
        self.code, self.text = code, text
        self.findings, self.workers = (json.loads(text)[key] for key in ("findings", "workers"))

    def __getitem__(self, check):
        [row] = [row for row in self.findings if row["check"] == check]
        return row

    def result(self, check):
        return self[check]["result"]


@pytest.fixture(name="run")
def run_on_logs(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*contents, flags=()):
        for number, content in enumerate(contents):
            Path(f"{number}.log").write_bytes(content if isinstance(content, bytes) else content.encode())
        code = audit.main([*(f"{number}.log" for number in range(len(contents))), "--json", *flags])
        return Report(code, capsys.readouterr().out)

    return run
