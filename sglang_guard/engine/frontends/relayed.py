"""The launcher's commands, which reach the schedulers through a front end, and revisions of the settings among them."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Callable, Collection

from sglang_guard.engine.hooks import commands, run
from sglang_guard.engine.hooks.commands import Command
from sglang_guard.engine.hooks.patching import StartupRefused, on_error
from sglang_guard.engine.tenants import setup
from sglang_guard.policy.identity import Identifier
from sglang_guard.policy.revision import Revision, fingerprint

_MAX_BYTES = 4096


def listen(to_schedulers: commands.Send, report: run.Report, in_loop: Callable[..., object] | None) -> None:
    """`in_loop` calls a function in the front end's own thread. A listener in a scheduler's process has none.

    It also leaves the settings to that scheduler, which must change them in the same step as its other ranks.
    """

    @on_error("pass a command on", None)
    def pass_on(rid: str) -> None:
        if (found := commands.parse(rid)) is not None:
            to_schedulers(commands.abort_message(rid))
            if found[0] is Command.REVISE:
                revise(found[1], report, adopt=in_loop is not None)

    def serve() -> None:
        while True:
            rid = line.recv(_MAX_BYTES).decode(errors="replace")
            pass_on(rid) if in_loop is None else in_loop(pass_on, rid)

    line = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    line.bind(commands.address(os.getpid()))
    threading.Thread(target=serve, name="sglang-guard-commands", daemon=True).start()


def read_files(skipped: Collection[str] = ()) -> tuple[Identifier, dict[str, str]]:
    """The identifier with each file that can be used, and by setting why the others cannot."""
    identifier, problems = setup.current().identifier, {}
    for setting, path in setup.identifiers_files(run.current().settings).items():
        if setting not in skipped:
            try:
                identifier = setup.with_file(identifier, setting, path, setup.current().secret)
            except StartupRefused as refusal:
                problems[setting] = refusal.reason
    return identifier, problems


def revise(text: str, report: run.Report, adopt: bool = True) -> None:
    """A front end alone uses the tenants' files, and reads them itself."""
    if (revision := Revision.model_validate_json(text)).number <= report.revision.number:
        return
    if adopt:
        run.adopt(revision)
    identifier, problems = read_files(revision.broken_files)
    if identifier != setup.current().identifier:
        setup.current().identifier, report.tenant_fingerprint = identifier, fingerprint(identifier)
    if not problems:  # otherwise a file has changed again, and the launcher repeats this revision or sends the next
        report.revision = revision
    run.publish(report)
