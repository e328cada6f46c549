"""Run `sglang-guard probe` again and again on leaking and guarded clusters, and count its verdicts."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import os
import re
import secrets
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from sglang_guard.inspect import probe as command
from sglang_guard.inspect.probe.identities import VARIABLES
from tests.lab.cluster.processes import GUARD, STOCK, Cluster, Router
from tests.lab.measure import figures

KEYS = ("--api-key", "made-up-aster", "--api-key", "made-up-birch")
_HEADER = ("Cluster", "Model", "Keys", "Verdicts", "Checks with a finding (runs)", "Slowest run", "Most tokens")


class Setup(NamedTuple):
    title: str
    release: str
    launcher: Sequence[str]
    flags: str
    expected: str


SETUPS = {
    "incident": Setup("Stock 0.5.19, the incident", "0.5.19", STOCK, "", "finding"),
    "truncating": Setup("Stock 1.0.1, auto-truncation", "1.0.1", STOCK, "--allow-auto-truncate", "finding"),
    "guarded": Setup(
        "Guarded 0.5.19, tenant namespaces",
        "0.5.19",
        GUARD,
        "--guard-pool clamp --guard-tenant-source authorization --guard-tenant-secret-file {secret}",
        "pass",
    ),
}


@contextlib.contextmanager
def serve(setup: Setup, model: str = "llama") -> Iterator[Router]:
    with (
        Cluster(setup.release, launcher=setup.launcher, model=model) as cluster,
        tempfile.TemporaryDirectory() as place,
    ):
        (secret := Path(place, "secret")).write_text(secrets.token_hex(32))
        # A hit saves the tiny model so little time that a busy machine needs hundreds of samples to show it.
        flags = setup.flags.format(secret=secret) + (" --enable-cache-report" if model == "llama" else "")
        yield cluster.router("sglang-router", cluster.worker("prefill", flags), cluster.worker("decode", flags))


def probe(url: str, *arguments: str) -> dict[str, Any]:
    """The command's JSON report, with its `exit_code`."""
    printed = io.StringIO()
    with mock.patch.dict(os.environ, dict.fromkeys(VARIABLES, "")), contextlib.redirect_stdout(printed):
        code = command.main([url, "--json", *arguments])
    return {**json.loads(printed.getvalue()), "exit_code": code}


def _trials(url: str, keys: Sequence[str], runs: int) -> list[dict[str, Any]]:
    reports = []
    for _ in range(runs):
        reports.append(report := probe(url, *keys))
        print(f"{report['result']} in {report['run']['seconds']} s", flush=True)
        for finding in report["findings"]:
            print(f"    {finding['result']:<12} {finding['check']}: {finding['detail']}", flush=True)
    return reports


def _summary(reports: Sequence[dict[str, Any]]) -> list[str]:
    verdicts = Counter(report["result"] for report in reports)
    found = Counter(
        check
        for report in reports
        for check in sorted({each["check"] for each in report["findings"] if each["result"] == "finding"})
    )
    return [
        ", ".join(f"{verdict} in {count} of {len(reports)}" for verdict, count in verdicts.most_common()),
        ", ".join(f"{check} ({count})" for check, count in found.items()) or "none",
        f"{max(report['run']['seconds'] for report in reports):.0f} s",
        f"{max(report['run']['tokens'] for report in reports):,}",
    ]


def _publish(row: list[str]) -> None:
    """Replace the row of this cluster, model and keys, and keep the others."""
    lines = (figures.FOLDER / "probe-trials.txt").read_text().partition("\n\n")[0].splitlines()
    old = [re.split(f"{figures.GAP} *", line) for line in lines[2:]]
    rows = {tuple(each[:3]): each for each in [*old, row]}
    figures.publish(
        "probe-trials", f"{figures.table(_HEADER, sorted(rows.values()))}\n\nMeasured on {figures.machine()}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cluster", choices=SETUPS, action="append", help="default: all")
    parser.add_argument("--model", choices=("llama", "smollm"), default="llama")
    parser.add_argument("--keys", choices=("none", "two"), action="append", help="default: both")
    parser.add_argument("--runs", type=int, default=10)
    arguments = parser.parse_args()
    wrong = 0
    for setup in (SETUPS[name] for name in arguments.cluster or SETUPS):
        with serve(setup, arguments.model) as router:
            for keys in arguments.keys or ("none", "two"):
                reports = _trials(router.url, KEYS if keys == "two" else (), arguments.runs)
                wrong += sum(report["result"] != setup.expected for report in reports)
                _publish([setup.title, arguments.model, keys, *_summary(reports)])
    if wrong:
        raise SystemExit(f"{wrong} runs had the wrong verdict")


if __name__ == "__main__":
    main()
