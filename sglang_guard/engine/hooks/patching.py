"""Wrapping SGLang's functions with the methods of a protection.

A hook is a method marked with `@hook(target)`. It takes the original function, then that function's own arguments.
There are two steps. First, `install` wraps the targets before SGLang builds its objects, some of which keep references
to their methods. `attach` later gives the wrappers the protection to call. Until then they call the original. Of two
hooks on one target, the one that is installed later runs first.
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, TypeVar

from sglang_guard.engine import compat
from sglang_guard.events import logger
from sglang_guard.policy.releases import TESTED

Function = Callable[..., Any]  # one of SGLang's, whose signature differs between releases
_F = TypeVar("_F", bound=Function)
_P = ParamSpec("_P")
_R = TypeVar("_R")
_Fallback = TypeVar("_Fallback")


class StartupRefused(SystemExit):
    """The server must not start. SystemExit, because SGLang's plugin loader swallows any Exception."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"sglang-guard: {reason}")
        self.reason = reason


@dataclass(frozen=True)
class Patch:
    target: str  # module:Class.attribute; {sender} and {receiver} stand for the transfer back end's classes
    method: Function
    called_in: str  # a module that must still call the target, if there is one to name
    optional: bool  # whether some releases lack the target
    fixed_in: str  # for an upstream bug: the first release without it, if there is one

    @property
    def name(self) -> str:
        return self.target.rpartition(":")[2]

    def locate(self) -> tuple[object, str]:
        module, _, path = self.target.partition(":")
        owner, _, attribute = path.rpartition(".")
        return pkgutil.resolve_name(f"{module}:{owner}" if owner else module), attribute

    def applies(self) -> bool:
        """Whether this release needs the hook. A build that is not a tested release gets every fix."""
        if self.fixed_in and compat.version() in TESTED[TESTED.index(self.fixed_in) :]:
            return False
        return "{" not in self.target and (not self.optional or self.exists())

    def exists(self) -> bool:
        try:
            return hasattr(*self.locate())
        except (ImportError, AttributeError):
            return False

    def problem(self) -> str | None:
        """Why the hook does not fit its target. Each parameter that the hook names must be the target's too."""
        try:
            owner, attribute = self.locate()
            theirs = list(inspect.signature(_plain(inspect.getattr_static(owner, attribute))).parameters)
            callers = compat.source_of(self.called_in) if self.called_in else ""
        except (ImportError, AttributeError, TypeError, OSError) as error:
            return f"{self.target} is gone ({error})"
        ours = list(inspect.signature(self.method).parameters.values())[2:]
        leading = [each.name for each in ours if each.kind is each.POSITIONAL_OR_KEYWORD]
        if leading and inspect.isclass(owner):
            leading[0] = theirs[0]  # the hook has a name of its own for self
        keywords = [each.name for each in ours if each.kind is each.KEYWORD_ONLY]
        # Where a decorator hides the signature, only the caller shows which keywords are passed.
        leading = leading[: theirs.index("args")] if "args" in theirs else leading
        passed = [name for name in keywords if "kwargs" in theirs and f"{name}=" in callers]
        if theirs[: len(leading)] != leading or not set(keywords) <= {*theirs, *passed}:
            return f"{self.target} takes ({', '.join(theirs)}), expected ({', '.join(leading + keywords)})"
        if callers and not re.search(rf"^[^#\n]*(?<!def )\b{attribute}\(", callers, re.M):
            return f"{self.called_in} no longer calls {self.name}"
        return None


class Wrapper:
    """What stands in place of one target."""

    def __init__(self, patch: Patch) -> None:
        owner, attribute = patch.locate()
        found = inspect.getattr_static(owner, attribute)
        self.patch = patch
        self.original: Function = _plain(found)
        self.call = self.original

        def plain(*args: object, **kwargs: object) -> Any:
            return self.call(*args, **kwargs)

        async def awaited(*args: object, **kwargs: object) -> Any:
            return await self.call(*args, **kwargs)

        # Servers look at the kind of a function to learn how to call it.
        function = awaited if inspect.iscoroutinefunction(self.original) else plain
        self.function = function = functools.wraps(self.original)(function)
        setattr(owner, attribute, function if found is self.original else type(found)(function))

    def is_in_place(self) -> bool:
        """Another plugin may wrap our function, but may not replace it."""
        current = _plain(inspect.getattr_static(*self.patch.locate()))
        return inspect.unwrap(current, stop=lambda function: function is self.function) is self.function


wrappers: dict[tuple[object, str, Function], Wrapper] = {}  # of this process, by owner, attribute and hook


def hook(*targets: str, called_in: str = "", optional: bool = False, fixed_in: str = "") -> Callable[[_F], _F]:
    """Mark a method as the hook of these targets. Patch describes the options.

    The first line of the method's docstring is printed in the table of hooks, so it must stand alone.
    """

    def mark(method: _F) -> _F:
        vars(method).setdefault("patches", []).extend(
            Patch(target, method, called_in, optional, fixed_in) for target in targets
        )
        return method

    return mark


def on_error(doing: str, result: _Fallback) -> Callable[[Callable[_P, _R]], Callable[_P, _R | _Fallback]]:
    """Declare what a step yields if our own code fails. An exception that left a hook would kill the scheduler."""

    def contain(step: Callable[_P, _R]) -> Callable[_P, _R | _Fallback]:
        @functools.wraps(step)
        def contained(*args: _P.args, **kwargs: _P.kwargs) -> _R | _Fallback:
            try:
                return step(*args, **kwargs)
            except Exception:
                logger.exception("sglang-guard: cannot %s", doing)
                return result

        return contained

    return contain


def declared(kind: type) -> list[Patch]:
    return [patch for method in vars(kind).values() for patch in getattr(method, "patches", ())]


def patches_of(kind: type, **classes: type) -> list[Patch]:
    """The patches that apply to this release, less those for a back end's class that is not given."""
    names = {f"{{{role}}}": f"{found.__module__}:{found.__name__}" for role, found in classes.items()}
    patches = []
    for patch in declared(kind):
        owner, dot, attribute = patch.target.rpartition(".")
        patches.append(replace(patch, target=names.get(owner, owner) + dot + attribute))
    return [patch for patch in patches if patch.applies()]


def require(problems: Iterable[str | None]) -> None:
    if found := [problem for problem in problems if problem]:
        raise StartupRefused("\n  ".join(["cannot guard this SGLang, because its code has moved:", *found]))


def install(*kinds: type, **classes: type) -> list[Wrapper]:
    """Check every target of these protections, then wrap all of them or none."""
    patches = [patch for kind in kinds for patch in patches_of(kind, **classes)]
    installed = {wrapper.patch for wrapper in wrappers.values()}
    require(patch.problem() for patch in patches if patch not in installed)
    places = [(*patch.locate(), patch.method) for patch in patches]
    for place, patch in zip(places, patches, strict=True):
        if place not in wrappers:
            wrappers[place] = Wrapper(patch)
    return [wrappers[place] for place in places]


def attach(*protections: object, **classes: type) -> list[Wrapper]:
    """Put these objects' hooks into effect."""
    attached = []
    for protection in protections:
        for wrapper in install(type(protection), **classes):
            wrapper.call = functools.partial(wrapper.patch.method, protection, wrapper.original)
            attached.append(wrapper)
    return attached


def confirm(attached: Iterable[Wrapper]) -> list[str]:
    """Name the hooks, having checked that nothing has displaced one."""
    names = []
    for wrapper in attached:
        if not wrapper.is_in_place():
            raise StartupRefused(f"the hook on {wrapper.patch.target} is not in place: other code has replaced it")
        names.append(wrapper.patch.name)
    return names


def _plain(attribute: Any) -> Any:
    return attribute.__func__ if isinstance(attribute, classmethod | staticmethod) else attribute
