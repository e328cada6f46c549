"""What the processes of one server share: the settings, and each one's report that it is guarded.

Children inherit the settings through a private variable, so that all use what the launcher resolved.
Reports are files in a private folder, because SGLang's own channel drops them behind a DP controller.
"""

from __future__ import annotations

import atexit
import os
import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from sglang_guard.config import Settings
from sglang_guard.policy.capacity import Limits, tightest
from sglang_guard.policy.protections import KnownPrefill, Protection
from sglang_guard.policy.revision import Revision

_VARIABLE = "_SGLANG_GUARD_RUN"
Kind = Literal["launcher", "scheduler", "tokenizer"]  # a tokenizer is any process that takes requests in


class FrontEnd(BaseModel, frozen=True):
    """All that the protections know of what takes requests in. frontends/adapters.py has one for each front end."""

    name: str = "http"
    title: str = "SGLang's HTTP server"  # in messages
    # What it tells us of a caller. With "a replaceable salt", a client can put its own in place of the gateway's.
    identity: Literal["headers", "a salt", "a replaceable salt", "nothing"] = "headers"
    has_our_routes: bool = True  # if not, the status server has them, and the front end advertises the whole context
    checks_lengths: bool = True  # if not, the scheduler is the first to see a request


class Run(BaseModel):
    settings: Settings
    token: str = Field(default_factory=secrets.token_hex, repr=False)  # proves that a warm-up request is ours
    key: str = Field(default_factory=secrets.token_hex, repr=False)  # proves a message to a scheduler is ours
    peer_key: str = Field(default="", repr=False)  # proves a message to a prefill is from a worker with its API key
    folder: str = ""  # empty until the schedulers are launched
    front_end: FrontEnd = FrontEnd()
    port: int = 0  # the worker's own
    status_port: int = 0  # of the guard's status server, if this node runs one
    hub_port: int = 0  # on the first node of a prefill
    launcher: int = Field(default_factory=os.getpid)
    tokenizers: int = 1
    has_admin_key: bool = False
    worker_app: str = "sglang.srt.entrypoints.http_server:app"


class Report(BaseModel):
    """What one process tells the others of its hooks and protections. A scheduler's has no hooks until it is ready."""

    kind: Kind
    pid: int = Field(default_factory=os.getpid)
    node: int = 0  # 0 for this node; otherwise its --node-rank plus 1
    hooks: list[str] = []
    problem: str = ""  # why the server must not start or, from the launcher, why changed files are not used
    revision: Revision = Field(default_factory=lambda: Revision.of(0, _current.settings) if _current else Revision())
    # What the two legs, or the nodes of one worker, should have in common.
    traits: dict[str, int | str] = {}

    # From a scheduler.
    limits: Limits | None = None
    protections: dict[str, Protection] = {}
    prefills: list[KnownPrefill] = []
    kv_layout: str | None = None
    weights: str | None = None
    repairs: int = 0  # after findings of the ownership ledger
    is_past_bound: bool = False
    public_page: int = 0  # the prefix cache's page size, or 0 if it cannot share public prefixes

    # From a tokenizer.
    truncates: bool = False
    tenant_fingerprint: str = ""  # of the signing keys, groups and revoked names that it has in force
    tenants_seen: list[str] = []  # hashes of the namespaces of its recent requests, up to two
    prefix_tokens: list[int] = []  # the length of each declared public prefix


read_again: Callable[[], Settings] | None = None  # in the launcher
_current: Run | None = None
_revision = 0  # in force in this process
_reports: dict[str, Report] = {}
_publishing = threading.Lock()


def start(run: Run) -> None:
    global _current
    _current = run
    os.environ[_VARIABLE] = run.model_dump_json()


def update(**changes: object) -> None:
    start(current().model_copy(update=changes))


def resume() -> bool:
    """Join the run of this process or its parent, if there is one."""
    if _current is None and _VARIABLE in os.environ:
        start(Run.model_validate_json(os.environ[_VARIABLE]))
    return _current is not None


def current() -> Run:
    if _current is None:
        raise RuntimeError("the guard is not active in this process")
    return _current


def open_folder(tokenizers: int) -> None:
    folder = tempfile.mkdtemp(prefix="sglang-guard-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    _reports.clear()
    update(folder=folder, tokenizers=tokenizers)


def publish(report: Report) -> None:
    folder = Path(current().folder)
    folder.mkdir(mode=0o700, exist_ok=True)
    with _publishing:  # so that an older state cannot replace a newer one
        (draft := folder / f"{os.getpid()}.draft").write_text(report.model_dump_json(), "utf-8")
        draft.replace(folder / f"{report.kind}-{report.node}-{report.pid}.json")


def reports(kind: Kind) -> list[Report]:
    """Reports are remembered once read, so a cleaner of temporary files cannot take a server down."""
    for path in Path(current().folder).glob(f"{kind}-*.json"):
        _reports[path.name] = Report.model_validate_json(path.read_bytes())
    return [report for _, report in sorted(_reports.copy().items()) if report.kind == kind]


def live_tokenizers() -> list[Report]:
    import psutil  # only a worker has it

    return [report for report in reports("tokenizer") if psutil.pid_exists(report.pid)]


def local_schedulers() -> list[Report]:
    """The reports of this node's schedulers. Those of other nodes report only once, at start-up."""
    return [report for report in reports("scheduler") if report.node == 0]


def adopt(revision: Revision) -> bool:
    """Put newer settings into force in this process. Its protections share one Settings, which changes in place."""
    global _revision
    if is_newer := revision.number > _revision:
        vars(current().settings).update(revision.values)
        _revision = revision.number
    return is_newer


def limits() -> Limits:
    return tightest(report.limits for report in reports("scheduler") if report.limits)
