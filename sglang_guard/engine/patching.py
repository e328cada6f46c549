"""Wrapping SGLang's functions: check every target first, then patch all or none."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

Function = Callable[..., Any]

_active: dict[str, tuple[Patch, Function]] = {}


class StartupRefused(SystemExit):
    """The server must not start. SystemExit, because SGLang's plugin loader swallows any Exception."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"sglang-guard: {reason}")


@dataclass(frozen=True)
class Patch:
    target: str  # module:Class.attribute
    wrap: Callable[[Function], Function]
    why: str
    params: tuple[str, ...] = ()  # the leading parameters that the wrapper relies on
    keywords: tuple[str, ...] = ()  # those it reads by name
    called_in: str = ""  # a module that must still call the target

    @property
    def name(self) -> str:
        return self.target.partition(":")[2]

    def locate(self) -> tuple[Any, str]:
        module, _, path = self.target.partition(":")
        owner, _, attribute = path.rpartition(".")
        return pkgutil.resolve_name(f"{module}:{owner}" if owner else module), attribute

    def problem(self) -> str | None:
        try:
            owner, attribute = self.locate()
            found = list(inspect.signature(_plain(inspect.getattr_static(owner, attribute))).parameters)
            callers = source_of(self.called_in) if self.called_in else None
        except (ImportError, AttributeError, TypeError, OSError) as error:
            return f"{self.target} is gone ({error})"
        # Where a decorator hides the signature, the caller shows which keywords are passed.
        passed = [name for name in self.keywords if "kwargs" in found and f"{name}=" in (callers or "")]
        if tuple(found[: len(self.params)]) != self.params or not set(self.keywords) <= {*found, *passed}:
            expected = ", ".join(self.params + self.keywords)
            return f"{self.target} takes ({', '.join(found)}), expected ({expected})"
        if callers is not None and not re.search(rf"^[^#\n]*(?<!def )\b{attribute}\(", callers, re.M):
            return f"{self.called_in} no longer calls {self.name}"
        return None


def source_of(module: str) -> str:
    return inspect.getsource(importlib.import_module(module))


def require(problems: Iterable[str | None]) -> None:
    found = [problem for problem in problems if problem]
    if found:
        raise StartupRefused("\n  ".join(["cannot guard this SGLang, because its code has moved:", *found]))


def apply(patches: Sequence[Patch]) -> None:
    pending = [patch for patch in patches if patch.target not in _active]
    require(patch.problem() for patch in pending)
    for patch in pending:
        owner, attribute = patch.locate()
        original = inspect.getattr_static(owner, attribute)
        wrapper = functools.wraps(_plain(original))(patch.wrap(_plain(original)))
        setattr(owner, attribute, classmethod(wrapper) if isinstance(original, classmethod) else wrapper)
        _active[patch.target] = patch, wrapper


def active() -> list[tuple[Patch, Function]]:
    """Each patch of this process, with its wrapper."""
    return list(_active.values())


def confirm(patches: Iterable[Patch]) -> list[str]:
    """Name the patches, having checked that nothing (another plugin, say) has displaced one."""
    names = []
    for patch in patches:
        _, wrapper = _active.get(patch.target, (None, None))
        current = _plain(inspect.getattr_static(*patch.locate()))
        if inspect.unwrap(current, stop=lambda f, ours=wrapper: f is ours) is not wrapper:  # type: ignore[misc]
            raise StartupRefused(f"the hook on {patch.target} is not in place: other code has replaced it")
        names.append(patch.name)
    return names


def _plain(attribute: Any) -> Any:
    return attribute.__func__ if isinstance(attribute, classmethod) else attribute
