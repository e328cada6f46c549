"""The upgrade that CHANGELOG.md gives from commit 8abe923, whose legs have another format, and the way back."""

import subprocess
from types import SimpleNamespace

import pytest
import requests

from sglang_guard.policy.refusal import Cause
from tests.e2e.checks import BYTES, handoffs
from tests.lab import home
from tests.lab.cluster.client import Pair, busy, eventually, greedy, prompt
from tests.lab.cluster.processes import Cluster
from tests.lab.faults import scenarios
from tests.lab.faults.injected import Fault

RELEASED = "8abe923"
DURING = {"receipt": "observe", "digest": "observe"}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASED, "sglang_guard"], cwd=home.CHECKOUT, capture_output=True)
    assert archive.returncode == 0, f"This test needs {RELEASED}. Try `git fetch --unshallow`. {archive.stderr}"
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    (file := folder / "guard.yaml").write_text("checks: {}")
    flags = f"--max-total-tokens 1400 {BYTES} --guard-write-check on --guard-config {file} --guard-watch on"
    with Cluster("1.0.1") as cluster:
        old, new = (
            Pair(*(cluster.worker(role, flags, path=path) for role in ("prefill", "decode"))) for path in ([folder], [])
        )
        cluster.wait()
        yield SimpleNamespace(old=old, new=new, file=file)


def set_checks(fleet, checks):
    def in_effect(worker):
        return requests.get(f"{worker.url}/guard/status").json()["protections"]["receipt"]["state"]

    fleet.file.write_text(f"checks: {checks}")
    wanted = "observing" if checks else "active"
    assert eventually(lambda: {in_effect(fleet.old.decode), in_effect(fleet.new.decode)} == {wanted}, 30)


def test_no_honest_request_fails_in_any_pairing(fleet, answers):
    set_checks(fleet, DURING)
    for prefill in (fleet.old.prefill, fleet.new.prefill):
        for decode in (fleet.old.decode, fleet.new.decode):
            assert scenarios.honest_answers(Pair(prefill, decode)) == answers
            assert eventually(lambda prefill=prefill, decode=decode: not busy(prefill) + busy(decode), 10)
    counts = [handoffs(fleet.new.decode, result) for result in ("verified", "other_format")]
    assert counts == [scenarios.HONEST_HANDOFFS] * 2
    lost = Pair(fleet.old.prefill, fleet.new.decode).ask(greedy(prompt(60, first=Fault.LOSE_KV)))
    assert (lost.status, Cause.UNWRITTEN_HANDOFF.message in lost.text) == (500, True)

    set_checks(fleet, {})
    assert scenarios.honest_answers(fleet.new) == answers


def test_a_prefill_of_another_format_counts_as_unguarded(fleet):
    set_checks(fleet, {})
    refused = Pair(fleet.old.prefill, fleet.new.decode).ask(greedy(prompt(30)))
    assert (refused.status, "another format, so it counts as unguarded" in refused.text) == (500, True)
