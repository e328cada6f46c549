"""`python -m tests.lab.faults.sabotage`: a guarded worker in which a test can break one protection unnoticed.

The file in $GUARD_LAB_SABOTAGE names what is broken, and may change while the worker runs. The worker must fork.
"""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from sglang_guard import launch
from sglang_guard.policy.receipt import Passed

LAUNCHER = ("-m", "tests.lab.faults.sabotage")
VARIABLE = "GUARD_LAB_SABOTAGE"

# A step of the guard, the protections whose sabotage replaces it, and what it then returns.
_STEPS: list[tuple[str, tuple[str, ...], Callable[..., object]]] = [
    ("engine.frontends.intake:Intake.measure", ("admission",), lambda *_: None),
    ("engine.frontends.intake:Intake.pair", ("skip",), lambda *_: None),
    ("engine.capacity.admission:Admission._refusal", ("admission",), lambda *_: None),
    ("engine.capacity.admission:Admission._skips_without_leave", ("skip",), lambda *_: False),
    ("policy.exchange:Link.tell", ("notices",), lambda *_: None),
    ("policy.receipt:judge", ("receipt",), lambda *_: Passed.VERIFIED),
    ("policy.receipt:same_bytes", ("kv_digest",), lambda *_: True),
    (
        "engine.copies.kv_bytes.write_check:WriteCheck._queue_check",
        ("write_check",),
        lambda _, due: lambda: [False] * len(due),
    ),
    ("engine.copies.kv_bytes.write_check:WriteCheck.prepare", ("scrub",), lambda *_: None),
    ("engine.ownership.findings:Findings._found", ("ownership",), lambda *_: None),
    ("engine.peers.holds:DecodeHolds._keeps", ("hold_pages",), lambda *_: False),
    ("policy.namespace:Secret.namespace", ("tenants",), lambda *_: "0" * 32),
]


def _replace(path: str, protections: tuple[str, ...], broken: Callable[..., object], module: ModuleType) -> None:
    holder, _, name = path.rpartition(".")
    owner = operator.attrgetter(holder)(module) if holder else module
    sound = getattr(owner, name)

    @functools.wraps(sound)
    def step(*args: Any, **kwargs: Any) -> object:
        return broken(*args) if Path(os.environ[VARIABLE]).read_text() in protections else sound(*args, **kwargs)

    setattr(owner, name, step)


if __name__ == "__main__":
    for target, protections, broken in _STEPS:
        module, _, path = target.partition(":")
        register_post_import_hook(functools.partial(_replace, path, protections, broken), f"sglang_guard.{module}")
    launch.main()
