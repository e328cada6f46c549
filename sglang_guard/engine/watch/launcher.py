"""The launcher reads the files again, and sends each usable change to the other processes as a numbered revision.

A revision travels as a command: to each front-end process, and from there, among the requests, to every rank. So all
ranks and nodes take it at the same step, whenever their own copies of the files change.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable

from sglang_guard import events, metrics
from sglang_guard.config import Settings
from sglang_guard.engine import commands
from sglang_guard.engine.boot import run
from sglang_guard.engine.boot.patching import StartupRefused, on_error
from sglang_guard.events import logger
from sglang_guard.policy.revision import Revision

_POLL_S = 1.5
_TENANT_FILES = ("tenant_signing_key_file", "tenant_groups_file", "tenant_revoked_file")


class Watcher:
    def __init__(self, read: Callable[[], Settings], check_pool: Callable[[Settings], None]) -> None:
        """`read` reads the settings again. `check_pool` raises if this worker would not start with them."""
        self._read, self._check_pool = read, check_pool
        self._started_with = run.current().settings.model_copy()
        self._wanted, self._report = Revision(), run.Report(kind="launcher")
        self._seen: object = None
        # What the tenant files held when the processes read them is not known, so they count as changed once.
        self._handled: object = None if self._tenant_files() else (self._started_with, [])

    def start(self) -> None:
        def watch() -> None:
            while True:
                self.step()
                time.sleep(_POLL_S)

        events.show(metrics.SETTINGS_REJECTED, 0)
        threading.Thread(target=watch, name="sglang-guard-watch", daemon=True).start()

    @on_error("watch the settings", None)
    def step(self) -> None:
        try:
            found: Settings | str = self._read()
        except ValueError as error:
            found = str(error)
        # A file that is being written may be empty or cut short, and still be valid. So a change must stand for a step.
        before, self._seen = self._seen, (found, list(map(_identity, self._tenant_files())))
        if self._seen == before != self._handled:
            self._handled = self._seen
            self._show(found if isinstance(found, str) else self._accept(found))
        # Until each has it: a process may have been restarted, or its line may have been full.
        reports = [*run.live_tokenizers(), *run.local_schedulers()]
        if any(report.revision.number < self._wanted.number for report in reports):
            commands.relay(commands.Command.REVISE, self._wanted.model_dump_json())

    def _tenant_files(self) -> list[str]:
        return [path for name in _TENANT_FILES if (path := getattr(self._started_with, name))]

    def _accept(self, settings: Settings) -> str:
        """Make a revision of these settings, or say why not."""
        if fixed := settings.fixed_differences(self._started_with):
            return f"{', '.join(fixed)} cannot change without a restart."
        try:
            self._check_pool(settings)
            if settings.tenant_source != "none":
                from sglang_guard.engine.tenants import setup

                setup.load_identifier(settings, setup.current().secret)
        except StartupRefused as refusal:
            return refusal.reason
        self._wanted = Revision.of(self._wanted.number + 1, settings)
        return ""

    def _show(self, problem: str) -> None:
        if problem:
            logger.error(
                "sglang-guard: the changed files are not used, and the old settings stay in force: %r", problem
            )
        self._report.problem = problem
        run.publish(self._report)
        events.show(metrics.SETTINGS_REJECTED, bool(problem))


def _identity(path: str) -> object:
    """What changes when a file is written or replaced, also if a link on its path is swapped."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
