"""The HTML page that audit, drill and probe share, and `audit --require`."""

import json
import re
from datetime import datetime, timezone
from html.parser import HTMLParser
from pathlib import Path

import pytest

from sglang_guard import __version__
from sglang_guard.inspect import audit, report_page
from sglang_guard.inspect.audit import between
from sglang_guard.inspect.audit.overview import Overview
from sglang_guard.inspect.findings import Finding, Result, Stopped, by_target
from sglang_guard.inspect.worker import Worker
from tests.unit.audit_logs import FIXTURES, SETTINGS, guarded, protections

STARTED = datetime(2030, 1, 2, 3, 4, tzinfo=timezone.utc)
HOSTILE = '"><script>alert(1)</script><img src=x>{{ 7 * 7 }}\x1b[2J\u202e\ud800'


def sections(page):
    return dict(re.findall(r'<section id="(\w+)"(.*?)</section>', page, re.S))


@pytest.mark.parametrize("command", ["audit", "drill", "probe"])
def test_foreign_text_stays_text(command):
    def elements(text):
        rows = [Finding(text, result, text, text, f"{text}.") for result in Result]
        worker = dict.fromkeys(("target", "role", "sglang_version", "guard_version"), text)
        drawings = {"workers": [worker], "overview": Overview({text: text}, {text: ["off"]})}
        page, found = report_page.render(command, rows, STARTED, {text: text}, **drawings), []
        parser = HTMLParser()
        parser.handle_starttag = lambda *tag: found.append(tag)
        parser.feed(page)
        assert page.replace("\n", "").isprintable()
        assert ("{{ 7 * 7 }}" in page) == (text == HOSTILE)
        return found

    assert elements(HOSTILE) == (plain := elements("plain"))
    assert not [
        tag for tag, attributes in plain if tag in ("script", "link") or {"src", "href"} & dict(attributes).keys()
    ]


@pytest.mark.parametrize(
    ("results", "summary"),
    [
        (["pass", "not run"], "Passed."),
        (["pass", "inconclusive"], "Inconclusive."),
        (["not run"], "Inconclusive."),
        (["inconclusive", "finding"], "no leak was found"),
    ],
)
def test_the_summary_follows_the_verdict(results, summary):
    page = report_page.render("drill", [Finding("check", Result(each), "") for each in results], STARTED, {})
    assert summary in sections(page)["summary"]
    assert f"2030-01-02 03:04 UTC</time>, sglang-guard {__version__}" in page


def test_an_audit_ranks_leaks_before_quirks(tmp_path, capsys):
    page = tmp_path / "report.html"
    assert audit.main([str(FIXTURES / "0.5.19-prefill.log.gz"), "--html", str(page), "--json"]) == 1
    found = sections(page.read_text())
    assert [*found][:4] == ["summary", "fleet", "leaks", "quirks"]
    checks = {name: re.findall(r'"check">(.*?)\s*<', found[name]) for name in ("leaks", "quirks")}
    assert checks == {"leaks": ["guard", "pool", "faults", "prefix cache"], "quirks": ["checksum", "canary"]}
    assert ("may reach another" in found["summary"], "0.5.19" in found["run"]) == (True, True)
    assert [row["check"] for row in json.loads(capsys.readouterr().out)["findings"] if row["leak"]] == checks["leaks"]


def test_targets_share_rows_only_if_all_of_them_are_equal():
    rows = [Finding(check, Result.PASS, "", target=target) for check in ("one", "two") for target in "abc"][:-1]
    assert [(row.target, row.check) for row in by_target(rows)] == [("a, b", "one"), ("a, b", "two"), ("c", "one")]


def worker(role, hicache=False, **states):
    found = Worker.of(role, "1.0.1", {"enable_hierarchical_cache": hicache})
    sizes = {f"{name}_tokens": 1000 for name in ("pool", "context", "input_limit")}
    status = {"version": "0.2.0", "role": role, "settings": SETTINGS, "protections": protections(**states), **sizes}
    found.take_status(status)
    assert found.guard
    return found


CHECKING = worker("decode")


@pytest.mark.parametrize(
    ("workers", "result", "named"),
    [
        ([worker("prefill"), CHECKING], "pass", []),
        ([worker("decode", write_check="off")], "finding", ["decode"]),
        ([worker("decode", write_check="observing")], "finding", ["decode"]),
        ([worker("prefill", hicache=True), CHECKING], "finding", ["prefill"]),
        ([worker("ordinary", hicache=True, write_check_loads="active")], "pass", []),
        ([Worker("stock", {}, "decode"), CHECKING], "finding", ["stock"]),
        ([Worker("silent", {}, "decode", guard_doubt=Stopped("No reply.")), CHECKING], "inconclusive", ["silent"]),
        ([worker("prefill", write_check="off", write_check_restores="off")], "inconclusive", []),
    ],
)
def test_a_required_protection_must_be_in_effect_wherever_it_has_work(workers, result, named):
    row = between.require("write_check", workers)
    assert (row.result, row.data["workers"]) == (result, named)


def test_require_on_the_command_line(tmp_path, capsys):
    logs = [str(tmp_path / role) for role in ("prefill", "decode")]
    for path in map(Path, logs):
        path.write_text(guarded(path.name, write_check="off"))
    assert audit.main([*logs, "--json", "--require", "Receipt, write_check", "--require", "receipt"]) == 1
    rows = json.loads(capsys.readouterr().out)["findings"][-2:]
    assert {row["check"]: row["result"] for row in rows} == {
        "require receipt": "pass",
        "require write-check": "finding",
    }
    with pytest.raises(SystemExit, match="2"):
        audit.main([*logs, "--require", "receipt,everything"])
    assert "write-check" in capsys.readouterr().err
