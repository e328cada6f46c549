"""`make hooks`: write the table of hooks in docs/internals.md from the hooks themselves."""

from __future__ import annotations

import importlib
import inspect
import pkgutil

from sglang_guard import engine
from sglang_guard.engine.hooks import patching
from tests.lab.measure import figures

_STARTS_A_WORKER = "sglang_guard.engine.processes.tokenizer_worker"  # importing it does


def protections() -> list[type]:
    """Every class of the engine that has hooks."""
    names = [found.name for found in pkgutil.walk_packages(engine.__path__, f"{engine.__name__}.")]
    modules = [importlib.import_module(name) for name in names if name != _STARTS_A_WORKER]
    classes = [kind for module in modules for kind in vars(module).values() if inspect.isclass(kind)]
    return [kind for kind in dict.fromkeys(classes) if patching.declared(kind)]


def render() -> str:
    rows = []
    for kind in sorted(protections(), key=lambda kind: kind.__module__):
        file = kind.__module__.removeprefix(f"{engine.__name__}.").replace(".", "/")
        patches = patching.declared(kind)
        for method in dict.fromkeys(patch.method for patch in patches):
            names = dict.fromkeys(f"`{patch.name}`" for patch in patches if patch.method is method)
            rows.append([f"`{file}.py`", ", ".join(names), str(method.__doc__).splitlines()[0]])
    return figures.table(["File", "Wrapped", "Purpose"], rows)


if __name__ == "__main__":
    figures.publish("internals.md", "hooks", render())
