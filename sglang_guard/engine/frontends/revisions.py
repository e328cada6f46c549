"""A front-end process takes a revision. It alone uses the tenants' files, and reads them itself."""

from __future__ import annotations

from collections.abc import Collection

from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.patching import StartupRefused
from sglang_guard.engine.tenants import setup
from sglang_guard.policy.identity import Identifier
from sglang_guard.policy.revision import Revision, fingerprint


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


def revise(text: str, report: run.Report) -> None:
    if (revision := Revision.model_validate_json(text)).number <= report.revision.number:
        return
    run.adopt(revision)
    identifier, problems = read_files(revision.broken_files)
    if identifier != setup.current().identifier:
        setup.current().identifier, report.tenant_fingerprint = identifier, fingerprint(identifier)
    if not problems:  # otherwise a file has changed again, and the launcher repeats this revision or sends the next
        report.revision = revision
    run.publish(report)
