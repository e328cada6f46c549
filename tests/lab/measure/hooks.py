"""`make hooks`: write the table of hooks in docs/internals.md from each process's list, and the hooks themselves."""

from __future__ import annotations

import importlib
import inspect
import pkgutil

from sglang_guard import engine
from sglang_guard.engine.hooks import patching
from sglang_guard.engine.processes import hook_lists
from sglang_guard.policy.releases import TESTED
from tests.lab.measure import figures

PROCESSES = {"Launcher": hook_lists.LAUNCHER, "Tokenizer": hook_lists.TOKENIZER, "Scheduler": hook_lists.SCHEDULER}
_STARTS_A_WORKER = "sglang_guard.engine.processes.tokenizer_worker"  # importing it does


def protections() -> list[type]:
    """Every class of the engine that has hooks."""
    names = [found.name for found in pkgutil.walk_packages(engine.__path__, f"{engine.__name__}.")]
    modules = [importlib.import_module(name) for name in names if name != _STARTS_A_WORKER]
    classes = [kind for module in modules for kind in vars(module).values() if inspect.isclass(kind)]
    return [kind for kind in dict.fromkeys(classes) if patching.declared(kind)]


def render() -> str:
    tables = []
    for process, listed in PROCESSES.items():
        rows = []
        for each in listed:
            file, patches = each.name.partition(":")[0].replace(".", "/"), patching.declared(each.load())
            for method, first in {patch.method: patch for patch in patches}.items():
                names = dict.fromkeys(f"`{patch.name}`" for patch in patches if patch.method is method)
                purpose = str(method.__doc__).splitlines()[0]
                if first.fixed_in:
                    purpose += f" Needed up to {TESTED[TESTED.index(first.fixed_in) - 1]}."
                elif file.startswith("upstream_fixes"):
                    purpose += " Needed by every release."
                rows.append([f"`{file}.py`", ", ".join(names), purpose])
        tables.append(figures.table([process, "Wrapped", "Purpose"], rows))
    return "\n\n".join(tables)


if __name__ == "__main__":
    figures.publish("internals.md", "hooks", render())
