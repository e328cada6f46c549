"""A front-end process takes a revision. It alone uses the tenants' files, and reads them itself."""

from __future__ import annotations

from sglang_guard.engine.boot import run
from sglang_guard.engine.boot.patching import StartupRefused
from sglang_guard.policy.revision import Revision


def revise(text: str, report: run.Report) -> None:
    if (revision := Revision.model_validate_json(text)).number <= report.revision.number:
        return
    run.adopt(revision)
    if run.current().settings.tenant_source != "none":
        from sglang_guard.engine.tenants import setup

        try:
            setup.current().identifier = setup.load_identifier(run.current().settings, setup.current().secret)
        except StartupRefused:
            return  # the files have changed again. The launcher reports that, and repeats this revision.
    report.revision = revision
    run.publish(report)
