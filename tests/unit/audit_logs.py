"""Start-up logs for the tests of `audit`, made from lines that real workers wrote."""

import gzip
import json
from pathlib import Path

import pytest

from sglang_guard.inspect import audit

FIXTURES = Path(__file__).parent / "fixtures/audit"
SETTINGS = {"mode": "enforce", "pool": "clamp", "tenant_source": "auto"}
DEFAULTS = ("pool", "admission", "receipt", "weights", "skip", "hold_pages", "write_check", "write_check_restores")
DEFAULTS += ("tenants", "ownership")
PROTECTIONS = (*DEFAULTS, "write_check_loads", "side_stores", "scrub", "kv_digest", "public_prefixes")


def log(name, **arguments):
    """A fixture's text, with some server arguments changed."""
    text = gzip.decompress((FIXTURES / f"{name}.log.gz").read_bytes()).decode()
    for key, value in arguments.items():
        before, found, after = text.partition(f"'{key}': ")
        assert found
        text = f"{before}{found}{value!r}{after[after.index(',') :]}"
    return text


def protections(**states):
    """As a decode reports them, with the defaults unless stated."""
    states = dict.fromkeys(DEFAULTS, "active") | states
    return {name: {"state": state, "reason": f"Because of {name}."} for name, state in states.items()}


def guarded(role, settings=(), **states):
    """The log of a guarded worker with these settings, and its protections in these states."""
    states = states if role == "decode" else {"write_check": "off", "write_check_restores": "off", **states}
    added = f" settings={json.dumps({**SETTINGS, **dict(settings)})}\n"
    reported = f"sglang-guard protections: {json.dumps(protections(**states))}\n"
    return "".join(
        line.rstrip() + added + line[:22] + reported if "is active" in line else line
        for line in log(f"guarded-{role}").splitlines(True)
    )


def ordinary():
    """The log of a guarded server that passes by itself."""
    text = guarded("decode").replace("role=decode", "role=ordinary")
    return text.replace("'disaggregation_mode': 'decode'", "'disaggregation_mode': 'null'")


class Report:
    def __init__(self, code, text):
        self.code, self.text = code, text
        self.findings, self.workers = (json.loads(text)[key] for key in ("findings", "workers"))

    def __getitem__(self, check):
        [row] = [row for row in self.findings if row["check"] == check]
        return row

    def having(self, result):
        return {row["check"] for row in self.findings if row["result"] == result}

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
