"""The report of `audit`, `drill` and `probe`, printed and as one page with no script and nothing to fetch."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2

from sglang_guard import __version__
from sglang_guard.inspect.findings import FORMAT, BadInput, Finding, by_target, finish, printable, verdict


def parser(command: str, description: str, epilog: str = "") -> argparse.ArgumentParser:
    epilog += " Exit codes: 0 pass, 1 finding, 2 bad usage or input, 3 inconclusive."
    made = argparse.ArgumentParser(f"sglang-guard {command}", None, description, epilog.strip(), allow_abbrev=False)
    made.add_argument("--json", action="store_true", help="print JSON instead of the table")
    made.add_argument("--html", metavar="FILE", type=_writable, help="also write a self-contained report")
    return made


def _writable(text: str) -> Path:
    """Checked before anything is sent, and without touching an earlier report."""
    if os.path.isdir(path := Path(text)):
        raise BadInput(f"--html: {path} is a folder")
    if not (os.path.isdir(path.parent) and os.access(path if os.path.exists(path) else path.parent, os.W_OK)):
        raise BadInput(f"--html: cannot write {path}")
    return path


def render(command: str, findings: Sequence[Finding], started: datetime, facts: Mapping[str, str], **more: Any) -> str:
    """`more` may have `workers`, as in the JSON report, the audit's `overview` and the probe's `plot`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    head = {"command": command, "format": FORMAT, "version": __version__, "result": verdict(findings).value}
    more = {"workers": (), "overview": None, "plot": None, **more}
    return environment.get_template("report.html").render(head | more, findings=findings, started=started, facts=facts)


def publish(
    command: str,
    options: argparse.Namespace,
    findings: Sequence[Finding],
    started: datetime,
    facts: Mapping[str, str],
    keys: Mapping[str, Any],
    **drawings: Any,
) -> int:
    """Print the report, write the page if one was asked for, and return the exit code. `keys` are the JSON's own."""
    code = finish(command, findings if options.json else by_target(findings), options.json, **keys)
    if options.html:
        page = render(command, by_target(findings), started, facts, **keys, **drawings)
        try:
            options.html.write_text(page, encoding="utf-8")
        except OSError as error:
            raise BadInput(f"--html: cannot write {options.html}: {error.strerror}") from None
    return code
