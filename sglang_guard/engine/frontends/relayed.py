"""Passing the launcher's commands on to the schedulers, through a front end. Some are revisions of the settings."""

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
    """Start a thread that passes the launcher's commands on.

    `in_loop` calls a function in the front end's own thread. The Rust front end, in a scheduler's process, has none.
    There the scheduler adopts new settings itself, since it must do so in the same step as its other ranks.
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
    """Read the tenants' files again. Returns the new identifier and, by setting, why a file could not be used."""
    identifier, problems = setup.current().identifier, {}
    for setting, path in setup.identifiers_files(run.current().settings).items():
        if setting not in skipped:
            try:
                identifier = setup.with_file(identifier, setting, path, setup.current().secret)
            except StartupRefused as refusal:
                problems[setting] = refusal.reason
    return identifier, problems


def revise(text: str, report: run.Report, adopt: bool = True) -> None:
    """Take a revision in a front end. Only front ends use the tenants' files, so each reads them again itself."""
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
