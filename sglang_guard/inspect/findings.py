"""What every operator tool reports: findings, as a table or JSON, and the exit code that follows from them."""

from __future__ import annotations

import enum
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from sglang_guard import __version__

FORMAT = 1  # of the JSON report; later releases only add keys
EXIT_CODES = {"pass": 0, "finding": 1, "inconclusive": 3}


class BadInput(Exception):
    """Bad usage or input. The command prints the message and exits with 2."""


class Result(str, enum.Enum):
    PASS = "pass"
    FINDING = "finding"
    INCONCLUSIVE = "inconclusive"  # should have been checked, and could not be
    NOT_RUN = "not run"  # cannot apply here
    NOTE = "note"  # advice that changes no verdict


@dataclass(frozen=True)
class Finding:
    check: str
    result: Result
    detail: str
    remedy: str = ""
    target: str = ""
    data: Mapping[str, Any] = field(default_factory=dict)
    leak: bool = False  # whether it is a finding that lets one tenant's data reach another, or opens the way to that


class Stopped(Exception):
    """A check cannot go on. The message holds no key."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason)
        self.remedy = remedy

    def row(self, check: str, target: str = "") -> Finding:
        return Finding(check, Result.INCONCLUSIVE, str(self), self.remedy, target)


def as_leak(finding: Finding, leak: bool = True) -> Finding:
    """The same row, ranked as a leak if it is a finding."""
    return replace(finding, leak=leak and finding.result is Result.FINDING)


def by_target(findings: Sequence[Finding]) -> list[Finding]:
    """Each target's rows together. Targets whose rows read the same share them."""
    rows: dict[str, list[Finding]] = {}
    for finding in findings:
        rows.setdefault(finding.target, []).append(finding)
    alike: dict[str, list[str]] = {}
    for target, own in rows.items():
        alike.setdefault(repr([(row.check, row.result, row.detail, row.remedy) for row in own]), []).append(target)
    return [replace(row, target=", ".join(targets)) for targets in alike.values() for row in rows[targets[0]]]


def verdict(findings: Sequence[Finding]) -> Result:
    """A pass needs something that passed, and nothing left in doubt."""
    results = {finding.result for finding in findings}
    if Result.FINDING in results:
        return Result.FINDING
    return Result.PASS if Result.PASS in results and Result.INCONCLUSIVE not in results else Result.INCONCLUSIVE


def printable(text: object) -> str:
    """Text from a server or a file, with whatever a terminal would act on spelled out."""
    text = str(text)
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def as_table(findings: Sequence[Finding]) -> str:
    checks = max((len(printable(finding.check)) for finding in findings), default=0)
    width = max(shutil.get_terminal_size((120, 24)).columns, checks + 60)
    lines, target = [], ""
    for finding in findings:
        if finding.target != target:
            target = finding.target
            lines += ["", printable(target)]
        label = finding.result.value.upper() if finding.result is Result.FINDING else finding.result.value
        head = f"  {label:<12}  {printable(finding.check):<{checks}}  "
        for text in filter(None, [finding.detail or "-", finding.remedy and f"Remedy: {finding.remedy}"]):
            indent = " " * len(head)
            lines += textwrap.wrap(
                printable(text),
                width,
                initial_indent=head,
                subsequent_indent=indent,
                break_on_hyphens=False,
                break_long_words=False,
            )
            head = indent
    return "\n".join([*lines, "", f"Result: {verdict(findings).value}"]).lstrip("\n")


def as_json(command: str, findings: Sequence[Finding], **more: Any) -> str:
    head = {"format": FORMAT, "command": command, "version": __version__, "result": verdict(findings)}
    return json.dumps({**head, "findings": [asdict(finding) for finding in findings], **more}, indent=2)


def emit(lines: Iterable[str]) -> None:
    """Print, whatever the terminal's encoding, and stop quietly when a reader such as `head` has had enough."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        for line in lines:
            sys.stdout.write(f"{line}\n".encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def finish(command: str, findings: Sequence[Finding], json_output: bool, **more: Any) -> int:
    """Print the report and return the exit code. `more` goes into the JSON only."""
    emit([as_json(command, findings, **more) if json_output else as_table(findings)])
    return EXIT_CODES[verdict(findings).value]
