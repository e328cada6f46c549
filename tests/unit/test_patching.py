import functools
import importlib
import sys

import pytest

from sglang_guard.engine.hooks import patching
from sglang_guard.engine.hooks.patching import StartupRefused, hook

SOURCE = """
class Thing:
    def used(self, x, *, key=0):
        return x

    def unused(self):  # unused(
        pass

    @classmethod
    def made(cls, x):
        return Thing().used(x)
"""


def protection(name, method=None, **options):
    """An object with one hook, which by default adds 1 to the result."""
    method = method or (lambda self, original, *args: original(*args) + 1)
    return type("Protection", (), {"method": hook(f"sample:Thing.{name}", **options)(method)})()


@pytest.fixture
def thing(tmp_path, monkeypatch):
    (tmp_path / "sample.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(patching, "wrappers", {})
    yield importlib.import_module("sample").Thing
    del sys.modules["sample"]


def test_a_hook_does_nothing_until_it_is_attached_and_is_applied_once(thing):
    used = protection("used", lambda self, original, thing, x, *, key=0: original(thing, x) + 1, called_in="sample")
    made = protection("made")
    patching.install(type(used))
    kept = thing().used  # as SGLang's dispatcher keeps a method
    assert kept(0) == 0
    patching.attach(used, made)
    attached = patching.attach(used, made, protection("absent", optional=True))
    assert (kept(0), thing.made(0)) == (1, 2)
    assert patching.confirm(attached) == ["Thing.used", "Thing.made"]


@pytest.mark.parametrize(
    ("moved", "message"),
    [
        (protection("renamed"), "sample:Thing.renamed is gone"),
        (protection("made", lambda self, original, kind, y: 0), r"takes \(cls, x\), expected \(cls, y\)"),
        (protection("made", lambda self, original, *args, key: 0), r"expected \(key\)"),
        (protection("unused", called_in="sample"), "sample no longer calls Thing.unused"),
    ],
)
def test_one_unusable_target_means_nothing_is_patched(thing, moved, message):
    original = thing.used
    with pytest.raises(StartupRefused, match=message):
        patching.install(type(protection("used")), type(moved))
    assert thing.used is original


@pytest.mark.parametrize("name", ["used", "Same.used"])
def test_of_two_hooks_on_one_target_the_later_runs_first(thing, name):
    thing.Same = thing
    attached = patching.attach(protection("used"), protection(name, lambda self, original, *args: original(*args) * 10))
    assert (thing().used(1), len(patching.confirm(attached))) == (20, 2)


def test_another_plugin_may_wrap_a_hook_but_not_replace_it(thing):
    original = thing.used
    attached = patching.attach(protection("used"))
    thing.used = functools.wraps(thing.used)(lambda *args: None)
    assert patching.confirm(attached) == ["Thing.used"]
    thing.used = original
    with pytest.raises(StartupRefused, match="not in place"):
        patching.confirm(attached)


@pytest.mark.parametrize(("release", "result"), [("0.5.20", 1), ("0.5.21", 0), ("1.0.1", 0), ("0.5.21+vendor", 1)])
def test_a_fix_is_left_out_only_on_tested_releases_that_need_none(thing, monkeypatch, release, result):
    monkeypatch.setattr(patching.compat, "version", lambda: release)
    patching.attach(protection("used", fixed_in="0.5.21"))
    assert thing().used(0) == result


def test_a_step_that_fails_yields_its_declared_result_and_is_logged(caplog):
    step = patching.on_error("divide", "refused")(lambda by: 6 // by)
    assert (step(2), step(0), caplog.messages) == (3, "refused", ["sglang-guard: cannot divide"])
