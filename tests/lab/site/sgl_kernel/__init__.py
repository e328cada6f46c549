"""Stands in for sgl_kernel, which has no CPU wheel. SGLang imports its names; calling one is an error."""

from collections.abc import Callable
from typing import Any


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"sgl_kernel.{name} does not exist on this CPU")

    return missing
