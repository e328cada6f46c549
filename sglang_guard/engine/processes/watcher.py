"""The launcher reads the files again, and sends each usable change to the other processes as a numbered revision.

A revision travels as a command: to each front-end process, and from there, among the requests, to every rank. So the
first node's copy of the files counts, and all ranks and nodes take a change at the same step. With the Rust front end
and DP attention, each node that has a listener follows its own copy.

Each file is used whole or not at all, whatever state the others are in, so a broken settings file holds back no
revocation. What an unusable file held before stays in force. The tenant secret and the public prefixes are read only at
start-up, and a program that embeds SGLang's Engine, other than Dynamo, follows no file.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable

from sglang_guard import events, metrics
from sglang_guard.config import Settings
from sglang_guard.engine.frontends.relayed import read_files
from sglang_guard.engine.hooks import commands, run
from sglang_guard.engine.hooks.patching import StartupRefused, on_error
from sglang_guard.engine.tenants import setup
from sglang_guard.events import logger
from sglang_guard.policy.revision import Revision

_POLL_S = 1.5


class Watcher:
    def __init__(self, read: Callable[[], Settings], check_pool: Callable[[Settings], None]) -> None:
        """`read` reads the settings again. `check_pool` raises if this worker would not start with them."""
        self._read, self._check_pool = read, check_pool
        self._started_with = self._usable = run.current().settings.model_copy()
        self._tenant_files = list(setup.identifiers_files(self._started_with).values())
        self._wanted, self._report = Revision(), run.Report(kind="launcher")
        self._seen: object = None
        # What the tenant files held when the processes read them is not known, so they count as changed once.
        self._handled: object = None if self._tenant_files else (self._started_with, [])

    def start(self) -> None:
        def watch() -> None:
            while True:
                self.step()
                time.sleep(_POLL_S)

        events.show(metrics.SETTINGS_REJECTED, 0)
        threading.Thread(target=watch, name="sglang-guard-watch", daemon=True).start()

    @on_error("watch the settings", None)
    def step(self) -> None:
        found = self._read_settings()
        # A file that is being written may be empty or cut short, and still be valid. So a change must stand for a step.
        before, self._seen = self._seen, (found, list(map(_file_version, self._tenant_files)))
        if self._seen == before != self._handled:
            self._handled = self._seen
            self._show(self._accept(found))
        # Repeat the revision until every process has it: one may have been restarted, or its socket may have been full.
        reports = [*run.live_tokenizers(), *run.local_schedulers()]
        if any(report.revision.number < self._wanted.number for report in reports):
            commands.relay(commands.Command.REVISE, self._wanted.model_dump_json())

    def _read_settings(self) -> Settings | str:
        try:
            return self._read()
        except Exception as error:  # whatever it is, it must not keep a revocation back
            return str(error) or type(error).__name__

    def _accept(self, found: Settings | str) -> str:
        """Make a revision of each file that can be used, and say why the others cannot."""
        problem = found if isinstance(found, str) else self._why_unusable(found)
        if isinstance(found, Settings) and not problem:
            self._usable = found
        _, broken = read_files()
        if not problem or len(broken) < len(self._tenant_files):
            revision = Revision.of(self._wanted.number + 1, self._usable)
            self._wanted = revision.model_copy(update={"broken_files": list(broken)})
        return " ".join(filter(None, [problem, *broken.values()]))

    def _why_unusable(self, settings: Settings) -> str:
        if fixed := settings.fixed_differences(self._started_with):
            return f"{', '.join(fixed)} cannot change without a restart."
        try:
            self._check_pool(settings)
        except StartupRefused as refusal:
            return refusal.reason
        return ""

    def _show(self, problem: str) -> None:
        if problem:
            logger.error(
                "sglang-guard: a changed file is not used, and what it held before stays in force: %r", problem
            )
        self._report.problem = problem
        run.publish(self._report)
        events.show(metrics.SETTINGS_REJECTED, bool(problem))


def _file_version(path: str) -> object:
    """What changes when a file is written or replaced, also if a link on its path is swapped."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
