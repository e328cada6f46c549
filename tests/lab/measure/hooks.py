"""`make hooks`: print every function of SGLang that the guard wraps, by process and file, and why."""

from __future__ import annotations

import importlib
import inspect
import pkgutil

from sglang_guard import engine
from sglang_guard.engine.hooks import patching
from sglang_guard.engine.processes import hook_lists
from sglang_guard.policy.releases import TESTED

PROCESSES = {"Launcher": hook_lists.LAUNCHER, "Tokenizer": hook_lists.TOKENIZER, "Scheduler": hook_lists.SCHEDULER}
_STARTS_A_WORKER = "sglang_guard.engine.processes.tokenizer_worker"  # importing it does


def protections() -> list[type]:
    """Every class of the engine that has hooks."""
    names = [found.name for found in pkgutil.walk_packages(engine.__path__, f"{engine.__name__}.")]
    modules = [importlib.import_module(name) for name in names if name != _STARTS_A_WORKER]
    classes = [kind for module in modules for kind in vars(module).values() if inspect.isclass(kind)]
    return [kind for kind in dict.fromkeys(classes) if patching.declared(kind)]


def render() -> str:
    lines = []
    for process, listed in PROCESSES.items():
        lines.append(f"\n{process}")
        for each in listed:
            lines.append(f"\n  engine/{each.name.partition(':')[0].replace('.', '/')}.py")
            patches = patching.declared(each.load())
            for method, first in {patch.method: patch for patch in patches}.items():
                names = dict.fromkeys(patch.name for patch in patches if patch.method is method)
                needed = f" Needed up to {TESTED[TESTED.index(first.fixed_in) - 1]}." if first.fixed_in else ""
                lines += [f"    {', '.join(names)}", f"        {str(method.__doc__).splitlines()[0]}{needed}"]
    return "\n".join(lines).strip()


if __name__ == "__main__":
    print(render())
