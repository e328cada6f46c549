"""What the processes of one server share: the settings, and each one's proof that it is guarded.

Children inherit the settings through a private variable, so that all use what the launcher resolved.
Reports are files in a private folder, because SGLang's own channel drops them behind a DP controller.
"""

from __future__ import annotations

import atexit
import json
import os
import secrets
import shutil
import tempfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from sglang_guard.config import Settings
from sglang_guard.policy.capacity import Limits, tightest

_VARIABLE = "_SGLANG_GUARD_RUN"


@dataclass(frozen=True)
class Run:
    settings: Settings
    token: str = field(default_factory=secrets.token_hex, repr=False)  # proves a warm-up request is ours
    folder: str = ""  # empty until the schedulers are launched
    tokenizers: int = 1
    worker_app: str = "sglang.srt.entrypoints.http_server:app"


@dataclass(frozen=True)
class Report:
    """One process's account of itself. A scheduler's has no hooks until it is ready."""

    kind: str  # scheduler or tokenizer
    pid: int
    node: int = 0
    hooks: list[str] = field(default_factory=list)
    limits: Limits | None = None
    traits: dict[str, Any] = field(default_factory=dict)  # what both legs should have in common
    truncates: bool = False
    problem: str = ""

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str | bytes) -> Report:
        data = json.loads(text)
        return cls(**{**data, "limits": data["limits"] and Limits(**data["limits"])})


_current: Run | None = None
_reports: dict[str, Report] = {}


def start(run: Run) -> None:
    global _current
    _current = run
    os.environ[_VARIABLE] = json.dumps({**vars(run), "settings": run.settings.model_dump(mode="json")})


def resume() -> bool:
    """Join the run of this process or its parent, if there is one."""
    if _current is None and _VARIABLE in os.environ:
        data = json.loads(os.environ[_VARIABLE])
        start(Run(**{**data, "settings": Settings.model_validate(data["settings"])}))
    return _current is not None


def current() -> Run:
    if _current is None:
        raise RuntimeError("the guard is not active in this process")
    return _current


def open_folder(tokenizers: int) -> None:
    folder = tempfile.mkdtemp(prefix="sglang-guard-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    _reports.clear()
    start(replace(current(), folder=folder, tokenizers=tokenizers))


def publish(report: Report) -> None:
    folder = Path(current().folder)
    folder.mkdir(mode=0o700, exist_ok=True)
    draft = folder / f"{os.getpid()}.draft"
    draft.write_text(report.dumps())
    draft.replace(folder / f"{report.kind}-{report.node}-{report.pid}.json")


def reports(kind: str) -> list[Report]:
    """Reports are remembered once read, so a cleaner of temporary files cannot take a server down."""
    for path in Path(current().folder).glob("*.json"):
        _reports[path.name] = Report.loads(path.read_text())
    return [report for name, report in sorted(_reports.items()) if report.kind == kind]


def limits() -> Limits:
    return tightest(report.limits for report in reports("scheduler") if report.limits)
