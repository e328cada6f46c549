import functools
import importlib
import sys

import pytest

from sglang_guard.engine import patching
from sglang_guard.engine.patching import Patch, StartupRefused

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


def plus_one(original):
    return lambda *args: original(*args) + 1


def patch(name, **expectations):
    return Patch(f"sample:Thing.{name}", plus_one, "why", **expectations)


@pytest.fixture
def thing(tmp_path, monkeypatch):
    (tmp_path / "sample.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(patching, "_active", {})
    yield importlib.import_module("sample").Thing
    del sys.modules["sample"]


def test_a_patch_is_applied_once(thing):
    patches = [patch("used", params=("self", "x"), keywords=("key",), called_in="sample"), patch("made")]
    patching.apply(patches)
    patching.apply(patches)
    assert (thing().used(0), thing.made(0)) == (1, 2)
    assert patching.confirm(patches) == ["Thing.used", "Thing.made"]


@pytest.mark.parametrize(
    ("moved", "message"),
    [
        (patch("renamed"), "sample:Thing.renamed is gone"),
        (patch("made", params=("cls", "y")), r"takes \(cls, x\), expected \(cls, y\)"),
        (patch("made", keywords=("key",)), r"expected \(key\)"),
        (patch("unused", called_in="sample"), "sample no longer calls Thing.unused"),
    ],
)
def test_one_moved_target_means_nothing_is_patched(thing, moved, message):
    with pytest.raises(StartupRefused, match=message):
        patching.apply([patch("used"), moved])
    assert thing().used(0) == 0


def test_another_plugin_may_wrap_a_hook_but_not_replace_it(thing):
    original = thing.used
    patching.apply([patch("used")])
    thing.used = functools.wraps(thing.used)(plus_one(thing.used))
    assert patching.confirm([patch("used")]) == ["Thing.used"]
    thing.used = original
    with pytest.raises(StartupRefused, match="not in place"):
        patching.confirm([patch("used")])
