"""The launcher's watcher and a front end in one process, on real files. tests/e2e/test_watch.py has real workers."""

import functools
import hmac
import os
from types import SimpleNamespace

import pytest

from sglang_guard import config
from sglang_guard.engine.frontends import relayed
from sglang_guard.engine.hooks import commands, run
from sglang_guard.engine.processes.watcher import Watcher
from sglang_guard.engine.tenants import setup
from sglang_guard.policy.identity import BadSignature, Identifier
from sglang_guard.policy.revision import fingerprint
from tests.lab.cluster.mount import Mount

OLD, NEW = "made-up-old-signing-key-0123456789", "made-up-new-signing-key-0123456789"
FLAGS = {"config": "settings", "tenant-signing-key-file": "keys", "tenant-groups-file": "groups"}
FLAGS["tenant-revoked-file"] = "revoked"
BROKEN = {
    "not YAML": {"settings": "mode: [observe\n"},
    "needs a restart": {"settings": "mode: observe\nscrub: on\n"},
    "groups": {"groups": "not a hash\n"},
    "both": {"settings": "mode: [observe\n", "groups": "not a hash\n"},
}


@pytest.fixture
def worker(tmp_path, monkeypatch):
    mount = Mount(tmp_path / "mount", settings="mode: observe\n", keys=OLD, groups="", revoked="cedar\n")
    flags = [f"--guard-{flag}={mount.folder / name}" for flag, name in FLAGS.items()]
    read = functools.partial(config.load, [*flags, "--guard-tenant-source=header:x-tenant"], {})
    monkeypatch.setattr(run, "_current", run.Run(settings=read()[0], folder=str(tmp_path)))
    monkeypatch.setattr(run, "_revision", 0)
    monkeypatch.setattr(run, "_reports", {})
    monkeypatch.setattr(setup, "current", functools.cache(setup.current.__wrapped__))
    run.publish(report := run.Report(kind="tokenizer"))
    monkeypatch.setattr(commands, "relay", lambda _, text: relayed.revise(text, report))
    watcher = Watcher(lambda: read(again=True)[0], lambda _: None)

    def change(**files):
        mount.update(**files)
        return settle()

    def settle():
        for _ in range(2):
            watcher.step()
        return run.reports("launcher")[0].problem

    assert change() == ""
    return SimpleNamespace(change=change, settle=settle, report=report, folder=mount.folder)


def accepts(name, key=OLD):
    signature = hmac.digest(key.encode(), name.encode(), "sha256").hex()
    try:
        return bool(setup.current().identifier.tenant([f"{name}.{signature}"]))
    except BadSignature:
        return False


@pytest.mark.parametrize("files", BROKEN.values(), ids=BROKEN)
def test_another_files_state_holds_back_no_revocation_and_no_key(worker, files):
    worker.change(settings="mode: enforce\n")
    problem = worker.change(**{"settings": "mode: enforce\n", **files})
    assert worker.change(revoked="birch\n") == problem != ""
    assert [accepts(name) for name in ("aster", "birch")] == [True, False]
    worker.change(keys=NEW)
    assert [accepts("aster", key) for key in (OLD, NEW)] == [False, True]
    assert (run.current().settings.mode, run.current().settings.scrub) == ("enforce", False)
    assert worker.report.tenant_fingerprint == fingerprint(setup.current().identifier)
    assert worker.change(settings="mode: enforce\n", groups="") == ""


def test_a_broken_tenant_file_keeps_its_old_content_and_holds_back_nothing_else(worker):
    assert "too short" in worker.change(keys="short", revoked="birch\n", settings="mode: enforce\n")
    assert [accepts(name) for name in ("aster", "birch", "cedar")] == [True, False, True]
    assert worker.report.revision.values["mode"] == "enforce"


@pytest.mark.parametrize("name", FLAGS.values())
def test_a_file_that_becomes_a_pipe_keeps_its_old_content_and_blocks_nothing(worker, name):
    (path := (worker.folder / name).resolve()).unlink()
    os.mkfifo(path)
    assert "it is a pipe" in worker.settle()
    assert [accepts(tenant) for tenant in ("aster", "cedar")] == [True, False]
    assert run.current().settings.mode == "observe"


def test_a_fingerprint_follows_each_list_and_not_its_order():
    keys, groups = [OLD.encode(), NEW.encode()], {b"hash": b"team"}
    changed = [
        (groups, keys, {b"a"}),
        ({}, keys, {b"a"}),
        (groups, keys[:1], {b"a"}),
        (groups, keys, {b"b"}),
        ({}, [], []),
    ]
    found = [fingerprint(Identifier("cache-salt", *lists)) for lists in changed]
    assert len(set(found)) == len(changed)
    assert fingerprint(Identifier("cache-salt", groups, keys[::-1], [b"a"])) == found[0]
